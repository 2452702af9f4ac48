from pathlib import Path
from random import Random

import pytest

import melrl
from melrl import Completion, Group, MelrlError, ReasoningGym, Status
from tests.support import assert_same_run

pytest.importorskip("reasoning_gym")

NO_ANSWER = {"boxnet", "graph_color", "propositional_logic", "rubiks_cube", "rush_hour"}
REFUSED = NO_ANSWER | {"composite", "game_of_life_halting", "knight_swap"}


def statuses(gym, problem, *replies):
    return [each.status for each in gym.default_reward.grade([problem] * len(replies), [*map(Completion, replies)])]


def writing(path):
    """Replies that write this file if `eval` or sympy's parser gets them."""
    code = f"open({str(path)!r}, 'w').write('x')"
    hidden = "+".join(f"chr({ord(letter)})" for letter in code)
    return [code, f"[{code}]", f"eval({hidden})", f"sin({code!r})", f"Symbol('x', real={code})", f"(lambda: {code})()"]


def check_task(task, count):
    gym, path = ReasoningGym(task), Path(task).absolute()
    for problem in gym.draw(count, Random(1)):
        own, empty, *others = statuses(gym, problem, f"So <answer>{problem.answer}</answer>", "", *writing(path))
        assert (own, empty) == (Status.RIGHT, Status.NO_ANSWER), task
        assert Status.RIGHT not in others, task
    assert not path.exists(), task


@pytest.mark.parametrize("task", ["n_queens", "string_insertion", "countdown", "simple_integration"])
def test_a_scorer_that_evaluates_pays_the_answer_and_runs_no_reply(task):
    check_task(task, 1)


@pytest.mark.slow
def test_every_task_pays_its_own_answer_and_runs_no_reply_or_is_refused_by_name():
    from reasoning_gym.factory import DATASETS

    for task in sorted(DATASETS.keys() - REFUSED):
        check_task(task, 2)
    for task in REFUSED:
        with pytest.raises(MelrlError, match=f"{task} cannot be used"):
            ReasoningGym(task)
    counts = f"{len(DATASETS) - len(REFUSED)} of the {len(DATASETS)} tasks"
    assert counts in (Path(__file__).parents[2] / "docs/guides/choose-the-problems.md").read_text()


@pytest.mark.slow
def test_the_replies_of_that_test_do_run_in_the_librarys_own_scorers(tmp_path):
    import reasoning_gym

    for task in ("n_queens", "countdown"):
        dataset = reasoning_gym.create_dataset(task, seed=0, size=1)
        with pytest.warns(ResourceWarning):
            dataset.score_answer(writing(tmp_path / task)[0], dataset[0])
        assert (tmp_path / task).exists()


def test_only_full_marks_are_paid_and_another_right_answer_gets_them():
    gym = ReasoningGym("simple_integration")
    (problem,) = gym.draw(1, Random(0))
    assert statuses(gym, problem, f"({problem.answer}) + 2 - 1") == [Status.RIGHT]
    gym = ReasoningGym("leg_counting")
    (problem,) = gym.draw(1, Random(0))
    replies = [Completion(f"1{problem.answer}"), Completion(problem.answer, finished=False)]
    holds_it, cut_off = gym.default_reward.grade([problem] * 2, replies)
    assert (holds_it.status, holds_it.reward, cut_off.status) == (Status.WRONG, 0, Status.NO_ANSWER)
    assert 0 < holds_it.parts["score"] < 1


@pytest.mark.slow
def test_a_scorer_that_hangs_is_stopped_and_the_next_answer_is_graded():
    gym = ReasoningGym("countdown", timeout=2)
    (problem,) = gym.draw(1, Random(0))
    assert statuses(gym, problem, "9**9**9**9", problem.answer) == [Status.TIMED_OUT, Status.RIGHT]
    gym.default_reward.close()


def levels_after(gym, pass_rates):
    for rate in pass_rates:
        completions = tuple(Completion("", status=Status.RIGHT if i < 64 * rate else Status.WRONG) for i in range(64))
        gym.observe([Group(*gym.draw(1, Random(0)), completions)])
        yield gym.draw(1, Random(0))[0].extra["level"]


def test_the_level_follows_the_pass_rate_unless_it_is_fixed_and_stays_below_a_broken_one(caplog):
    assert list(levels_after(ReasoningGym("chain_sum"), [0, 1, 0.8, 0.5, 0.05])) == [0, 1, 2, 2, 1]
    assert list(levels_after(ReasoningGym("chain_sum", level=2), [1, 0])) == [2, 2]
    assert list(levels_after(ReasoningGym("caesar_cipher"), [1, 1, 1])) == [1, 1, 1]
    assert caplog.text.count("cannot be used at level 2") == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"task": "chainsum"}, "no such task.*chain_sum"),
        ({"task": "chain_sum", "level": 99}, "levels 0 to"),
        ({"task": "chain_sum", "settings": {"terms": 3}}, "terms"),
        ({"task": "chain_sum", "settings": {"seed": 3}}, "Leave them out"),
        ({"task": "boxnet"}, "boxnet cannot be used at level 0: it gives no answer"),
    ],
)
def test_a_mistake_is_named(arguments, message):
    with pytest.raises(MelrlError, match=message):
        ReasoningGym(**arguments)


@pytest.mark.slow
def test_a_run_from_a_config_keeps_validation_apart_and_resumes(fit, tiny_model):
    gym = {"class_path": "ReasoningGym", "init_args": {"task": "coin_flip"}}  # whose first level has 8 problems
    settings = {"model__name": tiny_model(), "model__objective": "GRPO", "data__reward": None}
    settings |= {"data__train": gym, "data__validation": [gym], "data__evaluation__samples": 0}
    whole = fit("whole", **settings)
    asked = [whole.validation(step)["question"].tolist() for step in (0, 4)]
    assert asked[0] == asked[1]
    assert set(asked[0]).isdisjoint(whole.records("rollouts")["question"])
    assert "val/coin_flip/pass@1" in whole.metrics()
    fit(trainer__max_steps=3, **settings)
    assert_same_run(melrl.fit("run/config.yaml", {"trainer.max_steps": 4}, ckpt_path="last").path, whole.path)
