"""Things are known by their contents, and not by their names."""

import json
import re
import shutil
import threading
from functools import partial
from pathlib import Path
from types import FunctionType

import pytest

import melrl
from melrl import MelrlError
from melrl.runs.fingerprints import UNKNOWN, conflict
from melrl.training.checkpoints import saved_steps
from melrl.training.fingerprints import of_code
from tests.support import SHORT, TOY_CHARACTERS

SMALL = SHORT | {"trainer__max_steps": 1}


def methods(*runs):
    return {name for name in melrl.compare(runs).table["method"] if not name.startswith("Untrained")}


def paying(problem, text, score=1.0, **others):
    return score


def closure(words):
    return lambda problem, text: text in words


def defined(source, **variables):
    """As a notebook's cell would define it."""
    names = {"__name__": "__main__", "melrl": melrl, **variables}
    exec(compile(source, "cell", "exec"), names)
    return names["f"]


def code(reward):
    reward = reward if isinstance(reward, melrl.Reward) else melrl.FunctionReward(reward)
    (fingerprint,) = of_code(reward, "reward").values()
    return fingerprint


A_CLASS = "class f(melrl.Reward):\n    def grade(self, problems, completions): return {}"


@pytest.mark.parametrize(
    "make",
    [
        lambda n: partial(paying, score=n),
        lambda n: partial(paying, pattern=re.compile("a" * 300 + str(n))),
        lambda n: closure([str(n)]),
        lambda n: defined(f"def f(problem, text): return len(text) > {n}"),
        lambda n: defined(f"def f(problem, text): return melrl.Verdict(**dict(name{n}=text[..., 1:]))"),
        lambda n: defined("f = lambda problem, text: helper()\ndef helper(): return limit", limit=n),
        lambda n: defined(A_CLASS.format(n))(),
    ],
)
def test_a_reward_is_told_by_its_code_and_the_values_that_it_holds(make, monkeypatch):
    monkeypatch.setattr("__main__.__file__", "script.py", raising=False)
    assert code(make(1)) == code(make(1)) != UNKNOWN
    assert conflict([code(make(1)), code(make(2))])


@pytest.mark.slow
def test_no_syntax_makes_code_unreadable():
    for path in Path(melrl.__file__).parent.rglob("*.py"):
        module = compile(path.read_text(), path, "exec")
        assert code(FunctionType(module, {"__name__": "mine"})) != UNKNOWN, path


def test_comments_counters_keys_and_another_python_make_no_difference(monkeypatch):
    monkeypatch.setattr("__main__.__file__", "script.py", raising=False)
    source = "def f(problem, text):\n    {}\n    global calls\n    calls += 1\n    return API_KEY"
    first = defined(source.format("# one"), calls=0, API_KEY="first")
    assert code(first) == code(defined(source.format('"""Two."""'), calls=7, API_KEY="second"))
    assert not conflict(["3.11/a", "3.12/b", None, UNKNOWN])


@pytest.fixture
def train(parts):
    def train(reward, seed, objective="GRPO"):
        model, data = parts(f"--model.objective={objective}", "--data.evaluation.samples=0")
        data.reward = melrl.FunctionReward(reward, require_finished=False)
        return melrl.Trainer(1, seed=seed).fit(model, data)

    return train


def test_partial_rewards_are_one_grader_only_with_the_same_arguments(train):
    low, again, high = (train(partial(paying, score=score), seed) for seed, score in enumerate((0, 0, 1)))
    assert methods(low, again) == {"GRPO"}
    assert not melrl.compare([low, again]).notes
    with pytest.raises(MelrlError, match=r"data\.reward\.function has other contents"):
        melrl.compare([low, high])
    for run in (low, high):  # as format 2 wrote them
        info = {key: value for key, value in run.info.items() if key != "fingerprints"}
        (run.path / "run.json").write_text(json.dumps(info | {"format_version": 2}))
    assert melrl.compare([low, high]).verdicts[0].startswith("No verdict")


@pytest.mark.slow
def test_graders_that_cannot_be_read_give_no_verdict(train):
    rewards = {
        "GRPO": partial(paying, score=0, lock=threading.Lock()),
        "DrGRPO": partial(paying, lock=threading.Lock()),
    }
    comparison = melrl.compare([train(rewards[name], seed, name) for name in rewards for seed in (0, 1)])
    assert comparison.verdicts == [
        "No verdict on DrGRPO against GRPO: data.reward.function may differ between their runs."
    ]
    assert set(comparison.differences["verdict"]) == {"cannot tell"}


def test_two_models_at_one_path_are_no_seeds_of_one_method(fit, tiny_model):
    runs = []
    for seed in (0, 1):
        shutil.copytree(tiny_model(characters=TOY_CHARACTERS, seed=seed), "model", dirs_exist_ok=True)
        runs.append(fit(str(seed), **SMALL, model__name="model", seed_everything=seed))
    assert set(melrl.compare(runs).table["seeds"]) == {1}
    assert len(methods(*runs)) == 2


@pytest.mark.slow
def test_two_adapters_at_one_path_are_no_seeds_of_one_method(fit, finished):
    runs = []
    for step in (2, 4):
        shutil.rmtree("adapter", ignore_errors=True)
        melrl.export(finished, "adapter", step=step)
        runs.append(fit(str(step), **SMALL, model__adapter="adapter", seed_everything=step))
    assert len(methods(*runs)) == 2


@pytest.mark.slow
@pytest.mark.parametrize("place", ["copy.ckpt", "other/checkpoints/copy.ckpt"])
def test_a_branch_from_a_copied_checkpoint_is_pooled_with_no_plain_run(fit, finished, place):
    other = fit("other", seed_everything=1)
    shutil.copy(saved_steps(finished.path)[2], place)
    assert methods(other, fit(ckpt_path=place, seed_everything=2)) == {"MEL", "MEL (changed after step 2)"}


@pytest.mark.slow
def test_a_column_that_the_reward_reads_is_part_of_the_problems(fit):
    def write(name, tests):
        Path(f"{name}.jsonl").write_text(json.dumps({"question": name, "answer": "a", "tests": tests}))

    settings = SMALL | {"data__train": "ab.jsonl", "data__validation": ["bb.jsonl"]}
    write("ab", [1]), write("bb", [1])
    first = fit(**settings)
    write("bb", [2])
    with pytest.raises(MelrlError, match="The problems of bb have changed"):
        fit(ckpt_path="last", **settings | {"trainer__max_steps": 2})
    with pytest.raises(MelrlError, match=r"bb\.columns has other contents"):
        melrl.compare([first, fit("other", **settings, seed_everything=1)])
    write("ab", [2]), write("bb", [1])
    assert methods(fit(ckpt_path="last", **settings | {"trainer__max_steps": 2})) == {"GRPO (changed after step 1)"}


@pytest.mark.slow
def test_a_teacher_with_other_weights_is_refused_at_a_resume_and_is_another_method(fit, tiny_model):
    settings = SMALL | {"model__objective": "Distillation", "model__objective__teacher": "teacher"}
    shutil.copytree(tiny_model(characters=TOY_CHARACTERS, seed=1), "teacher")
    first = fit(**settings)
    shutil.copytree(tiny_model(characters=TOY_CHARACTERS, seed=2), "teacher", dirs_exist_ok=True)
    with pytest.raises(MelrlError, match="The teacher teacher has other weights"):
        fit(ckpt_path="last", **settings | {"trainer__max_steps": 2})
    assert len(methods(first, fit("other", **settings, seed_everything=1))) == 2
