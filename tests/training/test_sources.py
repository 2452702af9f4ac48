import json
import random
from collections import Counter
from itertools import islice

import pytest

import melrl
from melrl import MelrlError
from melrl.cli import main
from melrl.config.cli import parse, to_arguments
from melrl.engine.streams import turns
from melrl.sampling.builtin import LocalSampler
from melrl.training.describe import choices_in, describe
from melrl.training.sources import Shared, TaskSet
from tests.support import SELF_TAUGHT, last_adapter

WITH_MATH = {"class_path": "WeightedReward", "init_args": {"rewards": {"answer": "MathReward"}}}


def has_letter(problem, text):
    return problem.extra["letter"] in text


def half(problem, text):
    return 0.5


@pytest.fixture
def chats(tmp_path):
    """A source with a system message, a worked example and a prefill, and no answers."""
    roles = ["system", "user", "assistant", "user", "assistant"]
    with (tmp_path / "chats.jsonl").open("w") as file:
        for size in range(1, 6):
            texts = ["bb", "a.", "b.", "b" + ".a" * size, "ab"]
            messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]
            print(json.dumps({"messages": messages, "letter": "b"}), file=file)
    return {"path": str(tmp_path / "chats.jsonl"), "verbatim": True, "reward": f"{__name__}.has_letter"}


@pytest.fixture
def mixture(toy, chats):
    reward = {"class_path": "FunctionReward", "init_args": {"function": f"{__name__}.half", "require_finished": False}}
    prompt = {"template": "..{prompt}..", "stop": ["b"]}
    plain = {"path": str(toy.parent / "problems.jsonl"), "limit": 5, "weight": 1, "reward": reward, "prompt": prompt}
    return [chats | {"weight": 2}, plain]


@pytest.fixture
def sampled(monkeypatch):
    """Each prompt's text, and its completion."""
    seen, sample = [], LocalSampler.sample

    def spy(self, *arguments):
        completions = sample(self, *arguments)
        seen.extend((self.policy.prompter.decode(each.prompt_tokens), each) for each in completions)
        return completions

    monkeypatch.setattr(LocalSampler, "sample", spy)
    return seen


def test_turns_keep_to_the_shares_and_can_start_anywhere():
    rng = random.Random(0)
    for _ in range(30):
        weights = [rng.choice([1, 3, 0.1, rng.random() + 0.01]) for _ in range(rng.randint(1, 5))]
        order, start = list(islice(turns(weights, 0), 200)), rng.randrange(150)
        assert list(islice(turns(weights, start), 50)) == order[start : start + 50]
        counts = Counter(source for source, _ in order)
        for source, weight in enumerate(weights):
            assert abs(counts[source] - 200 * weight / sum(weights)) <= len(weights) / 2
            assert [turn for of, turn in order if of == source] == list(range(counts[source]))


@pytest.mark.slow
def test_each_source_of_a_mixture_has_its_own_prompt_reward_and_metrics_and_a_resume_is_exact(
    fit, mixture, sampled, tmp_path
):
    whole = fit("whole", data__train=mixture)
    metrics = whole.metrics().loc[1:]
    assert set(metrics["train/source/chats/problems"]) == {2}
    assert set(metrics["train/source/problems/reward"]) == {0.5}
    assert metrics["train/source/chats/reward"].equals(metrics["train/source/chats/right"])
    assert metrics["train/source/chats/right"].sum() > 0
    stopped = [each.text for prompt, each in sampled if prompt.startswith("<s>..ab")]
    assert stopped and not any("b" in text for text in stopped)
    assert any("b" in each.text for prompt, each in sampled if prompt.endswith("ab"))

    fit("parts", data__train=mixture, trainer__max_steps=2, trainer__val_check_interval=2)
    again = melrl.fit(tmp_path / "parts" / "config.yaml", {"trainer.max_steps": 4}, "last")
    assert again.metrics().filter(like="train/").equals(whole.metrics().filter(like="train/"))
    assert_same_weights(whole, again)

    mixture[0]["weight"] = 3
    changed = fit("parts", "last", data__train=mixture, trainer__max_steps=5, trainer__val_check_interval=2)
    assert any("train.fingerprint" in line for line in changed.info["changes"][-1]["changed"])


def assert_same_weights(first, second):
    weights, other = (last_adapter(run.path) for run in (first, second))
    assert all(weights[name].equal(other[name]) for name in weights)


def test_mel_replays_a_verbatim_problem_among_its_other_turns(fit, chats, sampled):
    run = fit(data__train=chats, data__validation=[], trainer__max_steps=3)
    replayed = [row for row in run.records("experiences").to_dict("records") if row["replays"]]
    assert replayed and all(row["leak"] is None for row in replayed)
    prompts = {prompt.replace("<unk>", "") for prompt, _ in sampled}
    for row in replayed:
        assert any(
            prompt.startswith("<s>bb<turn>a.<turn>ab.<turn>") and prompt.endswith(f"b.{row['question']}<turn>aab")
            for prompt in prompts
        )
    assert melrl.load(run)._policy.prompter.render("a").startswith("<s>s:bb<turn>")


def test_sdpo_teaches_a_verbatim_problem_among_its_other_turns(toy, chats):
    from melrl.objectives import SDPO

    plans = []

    class Watched(SDPO):
        def plan(self, groups, actor):
            plan = super().plan(groups, actor)
            plans.extend(sample for samples in plan.terms[0].samples for sample in samples)
            return plan

    cli = parse("fit", to_arguments(toy, {"data.train": chats, "data.validation": [], "trainer.max_steps": 2}, None))
    cli.model.objective = Watched(**SELF_TAUGHT["init_args"])
    cli.trainer.fit(cli.model, cli.datamodule)
    assert plans
    for sample in plans:
        assert sample.teacher_prompt[:18] == sample.prompt[:18] and sample.teacher_prompt[-8:] == sample.prompt[-8:]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda chats: {"data.train": [chats, chats]}, "a `name` of its own"),
        (lambda chats: {"data.train": [chats | {"weight": 2}, "arithmetic"]}, "every training source a `weight`"),
        (lambda chats: {"data.train": chats | {"weight": 2}}, "is for a list"),
        (lambda chats: {"data.validation": [chats | {"weight": 2}]}, "is for a list"),
        (lambda chats: {"data.train": chats | {"reward": "MathReward"}}, "no answers for MathReward"),
        (lambda chats: {"data.train": chats | {"reward": WITH_MATH}}, "no answers for WeightedReward"),
        (lambda chats: {"data.train": chats, "data.prompt.template": "{prompt}."}, "needs the chat template"),
    ],
)
def test_sources_that_cannot_work_are_refused(toy, chats, change, cause):
    with pytest.raises(MelrlError, match=cause):
        melrl.fit(toy, change(chats))


def test_settings_that_reach_no_problem_are_reported(parts, chats, caplog):
    train, test = chats | {"limit": 3}, {"path": chats["path"], "verbatim": True, "skip": 3}
    flags = [f"--data.train={json.dumps(train)}", "--data.prompt.system=a", "--data.keep_overlap=true"]
    parts(*flags, f"--data.validation={json.dumps([test])}")[1].setup("fit")
    assert "data.prompt.system reaches no problem" in caplog.text
    assert "`reward` set for training, and not for validation" in caplog.text
    parts(*flags, "--data.validation=[]")[1].setup("fit")
    assert "data.reward reaches no problem" in caplog.text


def test_melrl_data_shows_the_prompts_that_training_samples_from(fit, toy, mixture, sampled, tmp_path, capsys):
    (tmp_path / "mix.yaml").write_text(json.dumps({"data": {"train": mixture, "validation": []}}))
    fit(data__train=mixture, data__validation=[], model__objective="GRPO", trainer__max_steps=1)
    capsys.readouterr()
    assert main(["data", "--prompt", str(toy), "--prompt", "mix.yaml", "--jsonl"]) == 0
    shown = {json.loads(line)["prompt"] for line in capsys.readouterr().out.splitlines()}
    assert len(shown) == 10 and {prompt for prompt, _ in sampled} < shown
    assert main(["data", "arithmetic", "--prompt", str(toy)]) == 0
    assert "<turn>a<unk>[REPLY]" in capsys.readouterr().out


def test_a_list_of_sources_replaces_an_earlier_one_whole(parts, tmp_path):
    (tmp_path / "mix.yaml").write_text("data: {train: [{path: b, skip: 1}], validation: [{path: c}]}")
    first, last = "--data.train=[{path: a, limit: 1}]", "[{path: d}]"
    data = parts(first, "--config=mix.yaml")[1]
    assert (data.train, data.validation) == ([melrl.Source("b", skip=1)], [melrl.Source("c")])
    for flags in ([f"--data.train={last}"], ["--data.train", last]):
        data = parts(first, *flags, f"--data.validation={last}")[1]
        assert data.train == data.validation == [melrl.Source("d")]


def test_a_sources_fingerprint_holds_its_own_choices_and_no_default():
    def fingerprint(**settings):
        source = melrl.Source("arithmetic", **settings)
        return TaskSet.load(source, "test", Shared(melrl.MathReward())).summary()["fingerprint"]

    choices = [{}, {"reward": half}, {"reward": has_letter}, {"prompt": melrl.PromptFormat(instruction="")}]
    assert len({fingerprint(**each) for each in choices}) == 4
    spec = describe(melrl.MathReward("last_number"))
    assert choices_in(spec)["init_args"] == {"answer_format": "last_number"}
