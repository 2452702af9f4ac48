"""What reaches the model and the reward of a row, under each kind of reward."""

import datasets
import pytest

import melrl
from melrl import MathReward, PromptFormat, load_problems
from melrl.policy.published import load_prompter
from melrl.problems.problem_set import question_id
from melrl.training.sources import Shared, TaskSet

INSTRUCTION = "Please reason step by step, and put your final answer within \\boxed{}."
CHAT = [("system", "S"), ("user", "1+1?"), ("assistant", "2"), ("user", f"Twice that? {INSTRUCTION}")]


def own(problem, text):
    return 0


def trls(completions):
    return [0] * len(completions)


def chat(turns):
    return [{"role": role, "content": content} for role, content in turns]


@pytest.fixture(scope="module")
def posed(tiny_model):
    """Each problem of some rows with its prompt's text."""
    prompter = load_prompter(tiny_model(), None, PromptFormat(), None)

    def posed(rows, reward, only_questions=False, **prompt):
        found = TaskSet.load(rows, "train", Shared(reward, PromptFormat(**prompt), only_questions=only_questions))
        shared = prompter.with_format(PromptFormat(**prompt))
        return [(each, prompter.decode(found.task.encode(shared, each))) for each in found.problems]

    return posed


def test_under_a_reward_of_ones_own_a_chat_and_its_answer_are_untouched(posed):
    rows = datasets.Dataset.from_list([{"prompt": chat(CHAT), "answer": each} for each in ("['-75.9']", None)])
    (first, prompt), (second, _) = posed(rows, own)
    assert prompt == f"<s>s:S<turn>u:1+1?<turn>a:2<turn>u:Twice that? {INSTRUCTION}<turn>a:"
    assert (first.answer, second.answer) == ("['-75.9']", "")


def test_an_answer_is_untouched_under_a_template_and_in_a_set_that_was_loaded_first(posed):
    problems = load_problems([{"x": 1, "answer": "['-75.9']"}], template="Task {x}")
    assert [posed(problems, reward)[0][0].answer for reward in (own, MathReward())] == ["['-75.9']", "-75.9"]


def test_a_maths_reward_keeps_the_system_message_and_earlier_turns_but_no_reply(posed):
    rows = [{"messages": chat([*CHAT, ("assistant", "4")]), "answer": "Double it.\n#### 4"}]
    ((problem, prompt),) = posed(rows, MathReward("last_number"), system="Other")
    assert prompt == "<s>s:S<turn>u:1+1?<turn>a:2<turn>u:Twice that?\nEnd with the number.<turn>a:"
    assert (problem.answer, problem.extra["answer"]) == ("4", "Double it.\n#### 4")


def test_one_question_under_two_system_messages_is_two_problems(posed):
    rows = [{"prompt": chat([("system", base), ("user", "10?")]), "answer": n} for n, base in enumerate("AB")]
    assert len(posed(rows, MathReward())) == 2


def test_a_clean_file_is_the_same_set_under_any_reward(posed):
    rows = [{"question": f"What is {n}?", "answer": n} for n in range(9)]
    sets = [TaskSet.load(rows, "train", Shared(reward)).problems for reward in (own, MathReward())]
    assert sets[0][:] == sets[1][:] and sets[0].fingerprint == sets[1].fingerprint


def test_a_question_keeps_its_story_and_options_and_the_clean_up_can_be_asked_for(posed):
    row = {"passage": "Story.", "question": " Who?", "options": ["Ann", "Bo"], "answer": "Bo"}
    ((problem, _),) = posed([row], own)
    assert (problem.question, problem.answer) == ("Story.  Who?\nA. Ann\nB. Bo", "Bo")
    assert posed(load_problems([row], reward=own, clean_up=True), None)[0][0].answer == "B"


def test_trls_prompt_of_text_gets_no_template_unless_a_setting_needs_one(posed):
    rows = [{"prompt": "u:Hi<turn>a:"}]
    ((problem, prompt),) = posed(rows, trls)
    assert prompt == "<s>u:Hi<turn>a:" and problem.verbatim.special_tokens
    assert posed(rows, trls, system="S")[0][1].startswith("<s>s:S<turn>u:u:Hi")


def test_earlier_formats_read_only_the_question(posed):
    rows = [{"prompt": chat(CHAT), "answer": 4}, {"prompt": chat(CHAT[::3]), "answer": "['4']"}]
    for given in (rows, load_problems(rows)):
        ((problem, prompt),) = posed(given, own, only_questions=True)
        assert (prompt, problem.answer, problem.id) == ("<s>u:Twice that?<turn>a:", "4", question_id("Twice that?"))


@pytest.mark.parametrize(
    ("flag", "ours"),
    [
        ("--data.num_generations=4", "data.group_size"),
        ("--model.objective.beta=0.1", "kl_weight"),
        ("--max_completion_length=9", "data.max_new_tokens"),
        ("--model.optimizer.lr=1e-4", "model.optimizer.learning_rate"),
        ("--actor_rollout_ref.rollout.n=4", "data.group_size"),
    ],
)
def test_another_trainers_name_gets_a_pointer(flag, ours):
    from melrl.config.cli import parse

    with pytest.raises(melrl.MelrlError, match=f"In melrl, that is .*{ours}"):
        parse("fit", ["--config=quickstart", flag])


def test_a_resume_says_what_was_given_in_python_and_how_to_go_on(tiny_model, tmp_path, no_curves):
    data = melrl.RolloutDataModule([{"question": "a"}], [], 1, 2, 2, reward=lambda problem, text: 0)
    melrl.Trainer(1, default_root_dir=str(tmp_path)).fit(melrl.PolicyModule(tiny_model(), melrl.GRPO()), data)
    (tmp_path / "rows.csv").write_text("question\na\n")
    overrides = {"trainer.max_steps": 2}
    for key, value in (("data.train", str(tmp_path / "rows.csv")), ("data.reward", f"{__name__}.own")):
        with pytest.raises(melrl.MelrlError, match=f"{key} was given in Python.*Run that script again.*--{key}"):
            melrl.fit(tmp_path / "config.yaml", overrides, "last")
        overrides[key] = value
    assert melrl.fit(tmp_path / "config.yaml", overrides, "last").metrics().index.max() == 2
