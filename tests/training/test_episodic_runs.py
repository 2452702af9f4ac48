"""Whole runs on episodes."""

import json
import logging
from functools import partial

import pytest
import torch

import melrl
from melrl import MelrlError, Problem, Source
from melrl.config.cli import parse
from melrl.environments import Guess
from melrl.training.checkpoints import saved_steps
from tests.support import EPISODES, SHORT, TOY_ERL, ToyGame, assert_same_run, first_moments, fit_on_ranks


class Breaking(ToyGame):
    """Fails in the step that `Breaking.at` counts down to."""

    at = -1

    def __init__(self, level: int = 1):
        self.level = level

    def reset(self, problem):
        Breaking.at -= 1
        if Breaking.at == 0:
            raise ConnectionError("sandbox")


def test_a_failure_saves_the_last_whole_step_and_the_resume_equals_an_unbroken_run(fit, monkeypatch, tmp_path, caplog):
    settings = SHORT | EPISODES | {"data__environment": "tests.training.test_episodic_runs.Breaking"}
    settings |= {"data__environment__level": 2}
    whole = fit("whole", **settings)
    monkeypatch.setattr(Breaking, "at", 3 + 18 + 5)  # the validation, step 1, and a part of step 2
    with pytest.raises(MelrlError, match=r"Breaking\.reset raised ConnectionError"):
        fit(**settings)
    assert max(saved_steps(tmp_path / "run")) == 1
    with caplog.at_level(logging.WARNING):
        melrl.fit(tmp_path / "run/config.yaml", ckpt_path="last")
    assert_same_run(whole.path, tmp_path / "run")
    assert "Changed" not in caplog.text and whole.config["data"]["environment"]["init_args"] == {"level": 2}

    rows, metrics = whole.records("rollouts"), whole.metrics()
    assert whole.config["data"]["reward"] is None and rows["messages"].map(len).max() == 5
    assert set(rows[rows["correct"]]["feedback"]) == {"a."} and metrics["train/turns"].max() > 1
    assert metrics["train/logprob_gap"].max() < 1e-4
    assert metrics["tokens/generated"][4] == round(metrics["train/length"].sum() * 18)
    greedy = whole.validation(4)
    assert greedy["correct"].mean() == metrics["val/toy/pass@1"][4] and "messages" in greedy


def counted_lesson(problem, wrong, right):
    with open("calls", "a") as file:
        file.write(".")
    return right[-9:]


GIVEN = {"class_path": "GivenAnalyst", "init_args": {"lesson": f"{__name__}.counted_lesson"}}
# Each objective, with its records and a metric that shows that it learned from them.
REFLECTIVE = {
    "MEL": ({}, "experiences", "mel/nll"),
    "MELWithReplays": ({"analyst": GIVEN, "replay_weight": 0.5}, "experiences", "mel/replay_nll"),
    "ERL": (TOY_ERL, "reflections", "erl/nll"),
}


def reflective(name):
    objective = {"class_path": name, "init_args": REFLECTIVE[name][0]}
    return EPISODES | {"model__objective": objective, "data__max_new_tokens": 24}


@pytest.mark.parametrize("name", ["MELWithReplays", "ERL"])
def test_a_resume_equals_an_unbroken_run(fit, name, tmp_path):
    settings = reflective(name) | {"data__validation": []}
    whole = fit("whole", trainer__max_steps=2, **settings)
    fit(trainer__max_steps=1, **settings)
    melrl.fit(tmp_path / "run/config.yaml", {"trainer.max_steps": 2}, "last")
    assert_same_run(whole.path, tmp_path / "run")
    assert whole.metrics()[REFLECTIVE[name][2]][2] > 0


@pytest.mark.slow
def test_two_ranks_equal_one_under_objectives_that_play_again(fit, toy, tmp_path):
    settings = {name: reflective(name) | {"trainer__max_steps": 2} for name in REFLECTIVE}
    jobs = [each | {"trainer__default_root_dir": f"{name}-2"} for name, each in settings.items()]
    fit_on_ranks(2, toy, [{key.replace("__", "."): value for key, value in job.items()} for job in jobs])
    assert len((tmp_path / "calls").read_text()) == len(melrl.Run("MELWithReplays-2").records("experiences"))
    for name, (_, records, metric) in REFLECTIVE.items():
        one, two = fit(name, **settings[name]), melrl.Run(f"{name}-2")
        assert one.records("rollouts").equals(two.records("rollouts")) and one.metrics()[metric].sum() > 0
        assert one.records(records).equals(two.records(records))
        assert torch.allclose(first_moments(one.path), first_moments(two.path), atol=1e-6)


@pytest.mark.slow
def test_the_probe_plays_whole_episodes(toy, tmp_path):
    overrides = {key.replace("__", "."): value for key, value in EPISODES.items()}
    melrl.probe(toy, tmp_path / "probe", problems=3, attempts=2, overrides=overrides)
    lessons = [json.loads(line) for line in (tmp_path / "probe/lessons.jsonl").read_text().splitlines()]
    assert any("\nUser: b" in replay["text"] for lesson in lessons for replay in lesson["own"] + lesson["none"])


def loaded(train, *validation, **settings):
    data = melrl.RolloutDataModule(train, list(validation), **settings)
    data.setup("fit")
    return data


@pytest.mark.parametrize(
    "row",
    [
        lambda n: {"question": "Guess.", "answer": n},
        lambda n: {"question": "Guess.", "secret": n},
        lambda n: {"secret": n, "level": 1},
        lambda n: Problem(str(n), "Guess.", str(n)),
    ],
)
def test_problems_that_differ_in_their_secret_are_neither_repeats_nor_overlap(row):
    data = loaded([*map(row, [1, 2, 3, 4, 4])], [*map(row, [4, 5])], environment=Guess)
    assert len(data.training_sets[0].problems) == 3 and len(data.benchmarks["problems"]) == 2
    assert data.training_sets[0].task.instruction == ""


def test_a_benchmarks_question_stays_out_of_training_with_an_environment_too():
    rows = [{"question": f"What is {n} + 1?", "answer": n + 1, "id": n} for n in range(3)]
    data = loaded(rows, [rows[0] | {"id": 9}], environment=Guess, reward=melrl.MathReward())
    assert len(data.training_sets[0].problems) == 2 and "boxed" in data.training_sets[0].task.instruction


def test_a_source_has_its_own_environment_and_the_others_keep_the_maths_reward():
    game = "{path: guess, environment: melrl.environments.Guess, max_turns: 2}"
    data = parse("fit", ["--model.name=x", f"--data.train=[arithmetic, {game}]"]).datamodule
    data.setup("fit")
    sums, guess = (each.task for each in data.training_sets)
    assert ("boxed" in sums.instruction, sums.max_turns, guess.instruction, guess.max_turns) == (True, 1, "", 2)
    assert isinstance(guess.environment(), Guess)
    graded = parse("fit", ["--config=guess", "--data.reward.answer_format=last_number"]).datamodule
    assert graded.reward.answer_format == "last_number"


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"environment": Guess()}, "Give its class"),
        ({"tools": len}, "list of functions"),
        ({"max_turns": 3}, "no effect"),
        ({"environment": partial(Guess, hints=False), "max_turns": 0}, "at least 1"),
        ({"environment": Guess, "step_timeout": 0}, "positive"),
        ({"train": Source("arithmetic", max_turns=2)}, "no effect"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, named):
    with pytest.raises(MelrlError, match=named):
        loaded(**{"train": "guess"} | settings)
