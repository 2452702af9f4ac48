"""What an objective keeps between steps: its own state, and a teacher's average."""

import signal
from dataclasses import dataclass
from pathlib import Path

import pytest

import melrl
from melrl import MelrlError
from melrl.objectives import GRPO, Plan
from tests.support import ONE_STEP, SELF_TAUGHT, TOY_CHARACTERS, assert_same_run, last_checkpoint


@pytest.fixture(autouse=True)
def examples(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "docs" / "examples")


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"model__objective": "anchored.Anchored", "data__group_size": 1},
        {"model__objective__base": "anchored.Anchored"},
        {"model__objective": SELF_TAUGHT, "data__max_new_tokens": 10},
        {"model__objective": SELF_TAUGHT, "model__lora": None, "model__optimizer__minibatches": 2},
        {"model__objective": "Distillation", "data__group_size": 1},
        {"model__objective": "CISPO", "model__optimizer__passes": 2},
    ],
    ids=["own", "under-mel", "sdpo", "sdpo-all-weights", "distillation", "cispo"],
)
def test_a_resume_is_exact(fit, tiny_model, caplog, settings):
    if settings.get("model__objective") == "Distillation":
        settings = settings | {"model__objective__teacher": tiny_model(characters=TOY_CHARACTERS, seed=1)}
    whole = fit("whole", **settings)
    fit("half", trainer__max_steps=3, **settings)
    resumed = melrl.fit("half/config.yaml", {"trainer.max_steps": 4}, "last")
    assert whole.metrics()["train/grad_norm"].gt(0).sum() >= 3
    assert_same_run(resumed.path, whole.path)
    assert "afresh" not in caplog.text
    assert "would lose" not in caplog.text


def test_the_average_trails_the_policy(fit):
    fit(**ONE_STEP | {"model__objective": SELF_TAUGHT})
    saved = last_checkpoint(Path("run"))
    name, average = next((name, each) for name, each in saved["averages"]["0.05"].items() if "lora_B" in name)
    assert average.any()
    assert average == pytest.approx(0.05 * saved["state_dict"][f"trainable.{name}"])


@dataclass
class Counting(GRPO):
    stop_at: int = 0

    def __post_init__(self):
        self.steps = 0

    def plan(self, groups, actor):
        self.steps += 1
        if self.steps == self.stop_at:
            signal.raise_signal(signal.SIGTERM)
            actor.complete(["a"])
        return super().plan(groups, actor)


class SavedCounting(Counting):
    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def test_an_abandoned_step_leaves_no_trace_in_the_state(fit):
    with pytest.raises(SystemExit):
        fit(model__objective=SavedCounting(stop_at=2), data__validation=[])
    saved = last_checkpoint(Path("run"))
    assert saved["counters"]["step"] == saved["objective"]["state"]["steps"] == 1


def test_a_second_fit_starts_from_the_first_state(parts):
    model, data = parts(f"--model.objective={__name__}.SavedCounting", "--data.validation=[]")
    trainer = melrl.Trainer(2)
    for _ in range(2):
        trainer.fit(model, data)
        assert model.objective.steps == 2


class Forgetful(Counting):
    def plan(self, groups, actor):
        self.seen, self.last = [*getattr(self, "seen", []), actor.step], groups[0]
        return super().plan(groups, actor) + Plan(metrics={"seen": sum(self.seen)})


def test_plain_attributes_are_saved_with_no_state_dict_and_others_are_reported_once(fit, caplog):
    with pytest.raises(SystemExit):
        fit(model__objective=Forgetful(stop_at=3), data__validation=[])
    assert caplog.text.count("Forgetful changed its last, which a resume would lose") == 1
    assert last_checkpoint(Path("run"))["objective"]["attributes"] == [{"steps": 2, "seen": [1, 2]}]
    resumed = fit(model__objective=Forgetful(), data__validation=[], ckpt_path="last")
    assert list(resumed.metrics()["seen"].loc[1:]) == [1, 3, 6, 10]


def test_state_that_no_checkpoint_can_hold_is_refused_before_training(fit, monkeypatch):
    monkeypatch.setattr(SavedCounting, "state_dict", lambda self: {"steps": Path()})
    with pytest.raises(MelrlError, match=r"state_dict holds pathlib"):
        fit(model__objective=SavedCounting())


def test_the_clip_fraction_counts_the_tokens_that_lose_their_gradient(fit):
    settings = ONE_STEP | {"model__optimizer__learning_rate": 0.1}
    assert fit("one", **settings).metrics()["train/clip_fraction"][1] == 0
    assert 0 < fit("two", model__optimizer__passes=2, **settings).metrics()["train/clip_fraction"][1] <= 0.5
