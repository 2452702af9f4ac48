"""What a Lightning user writes: a subclass, hooks, callbacks with state, and loggers."""

import math
from collections import Counter
from fractions import Fraction
from pathlib import Path

import lightning
import pandas as pd
import pytest
import torch
import yaml
from lightning.pytorch.callbacks import LearningRateMonitor
from lightning.pytorch.cli import ReduceLROnPlateau
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import melrl
from melrl import MelrlError
from melrl.cli import main
from melrl.training.checkpoints import saved_steps
from tests.support import ONE_STEP, SHORT, assert_same_run, last_adapter, last_checkpoint, slow


class Halving(melrl.PolicyModule):
    def __init__(self, momentum=0.9, **kwargs):
        super().__init__(**kwargs)
        self.momentum = momentum

    def configure_optimizers(self):
        downs, ups = ([w for name, w in self.named_parameters() if part in name] for part in ("lora_A", "lora_B"))
        optimizers = [torch.optim.SGD(ups, lr=0.08, momentum=self.momentum), torch.optim.Adam(downs)]
        return optimizers, [torch.optim.lr_scheduler.StepLR(optimizers[0], 1, 0.5)]


HALVING = f"{__name__}.Halving"


@pytest.mark.slow
def test_a_subclasss_optimisers_and_scheduler_are_used_logged_saved_and_resumed(fit, toy, caplog):
    settings = {"model": HALVING, "model__momentum": 0.5, "model__optimizer__minibatches": 2}
    settings["trainer__callbacks"] = [LearningRateMonitor()]
    whole, half = fit("whole", **settings), fit("half", trainer__max_steps=3, **settings)
    assert "schedule and warmup_steps: they are unused" in caplog.text
    assert half.config["model"]["class_path"] == HALVING
    assert half.config["model"]["init_args"]["momentum"] == 0.5
    assert main(["fit", "--config=half/config.yaml", "--ckpt_path=last", "--trainer.max_steps=4"]) == 0
    assert_same_run(half.path, whole.path)
    rates = whole.metrics().loc[1:]
    assert list(rates["train/learning_rate"]) == list(rates["lr-SGD"]) == [0.08, 0.04, 0.02, 0.01]
    assert all(state["state"] for state in last_checkpoint(whole.path)["optimizer_states"])
    assert set(melrl.compare([whole, fit("plain")]).table["method"]) == {"Untrained", "MEL", "MEL (model=Halving)"}


class Habits(melrl.PolicyModule):
    def setup(self, stage):
        super().setup(stage)
        for name, weight in self.named_parameters():
            weight.requires_grad = "lora_B" in name

    def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
        self.clip_gradients(optimizer, 1e-3, "value")

    def on_before_optimizer_step(self, optimizer):
        self.log("largest", max((w.grad.abs().max() for w in self.parameters() if w.grad is not None), default=0.0))

    def on_validation_epoch_end(self):
        self.log("val/loss", 3.0)
        Path(self.trainer.log_dir, "note.txt").touch()


@pytest.mark.slow
def test_a_subclasss_setup_has_the_adapter_also_at_a_resume_and_other_habits_work(fit):
    settings = {"model": f"{__name__}.Habits"} | SHORT
    fit(trainer__max_steps=3, **settings)
    run = fit(ckpt_path="last", **settings)
    assert_same_run(run.path, fit("whole", **settings).path)
    assert len(last_checkpoint(run.path)["optimizer_states"][0]["state"]) == len(last_adapter(run.path)) / 2
    assert run.metrics()["largest"].max() == pytest.approx(1e-3)
    assert (run.path / "note.txt").exists()
    assert melrl.compare(run, "report").text()


def test_a_step_with_nothing_to_learn_has_nothing_to_clip(fit):
    run = fit(model=f"{__name__}.Habits", data__max_new_tokens=1, **ONE_STEP)
    assert run.metrics().loc[1, "train/grad_norm"] == 0


def test_a_new_rate_that_a_subclasss_restored_optimiser_would_override_is_refused(fit):
    fit(model=HALVING, **ONE_STEP)
    with pytest.raises(MelrlError, match=r"no effect. Keep 0.003"):
        fit(
            model=HALVING, ckpt_path="last", model__optimizer__learning_rate=0.5, **ONE_STEP | {"trainer__max_steps": 2}
        )
    assert melrl.Run("run").config["model"]["init_args"]["optimizer"]["learning_rate"] == 0.003


class FixedData(melrl.RolloutDataModule):
    def __init__(self, size: int = 2, **kwargs):
        super().__init__(problems_per_step=size, **kwargs)
        self.size = size


def test_subclasses_made_in_python_are_in_the_config_and_resume_from_it(parts):
    model, data = parts()
    model = Halving(0.5, name=model.name, objective=melrl.GRPO())
    data = FixedData(1, train=data.train, reward=data.reward, max_new_tokens=4)
    melrl.Trainer(1, default_root_dir="run").fit(model, data)
    run = melrl.fit("run/config.yaml", {"trainer.max_steps": 2}, "last")
    assert run.info["changes"] == [{"step": 1, "changed": ["trainer.max_steps: 1 -> 2"], "validated": -1}]
    assert run.metrics().loc[2, ["train/groups", "train/learning_rate"]].tolist() == [1, 0.04]


class Forgetful(melrl.PolicyModule):
    def __init__(self, folder, rate):
        super().__init__(folder, melrl.GRPO(), optimizer=melrl.Optimization(rate))
        self.folder = folder


def test_an_argument_that_the_config_cannot_hold_is_named(parts, caplog):
    model, data = parts()
    run = melrl.Trainer(1).fit(Forgetful(model.name, 0.1), data)
    assert "cannot hold Forgetful's rate" in caplog.text
    assert "Forgetful" in melrl.compare(run).text()


@pytest.mark.parametrize(
    ("schedule", "shares"),
    [
        slow("constant", [1, 1, 1]),
        slow("linear", [0.75, 0.5, 0.25]),
        ("cosine", [(1 + math.sqrt(0.5)) / 2, 0.5, (1 - math.sqrt(0.5)) / 2]),
    ],
)
def test_a_schedule_follows_the_warm_up_also_in_a_branch(fit, schedule, shares):
    settings = ONE_STEP | {"model__optimizer__schedule": schedule, "trainer__max_steps": 5}
    run = fit(**settings)
    assert list(run.metrics()["train/learning_rate"] / 0.003) == pytest.approx([0.5, 1, *shares])
    branch = fit("branch", saved_steps(run.path)[4], **settings)
    assert branch.metrics()["train/learning_rate"][5] == run.metrics()["train/learning_rate"][5]


def test_a_falling_schedule_needs_a_last_step(stock, parts):
    with pytest.raises(MelrlError, match=r"needs trainer\.max_steps"):
        stock(max_epochs=-1).fit(*parts("--model.optimizer.schedule=cosine"))


class OnPlateau(melrl.PolicyModule):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.01)
        never_better = {"mode": "max", "patience": 0, "threshold": 9, "threshold_mode": "abs", "factor": 0.5}
        return [optimizer], [ReduceLROnPlateau(optimizer, "val/toy/avg@4", **never_better)]


@pytest.mark.slow
def test_a_plateau_scheduler_follows_the_validations(fit):
    run = fit(model=f"{__name__}.OnPlateau", model__objective="GRPO", trainer__val_check_interval=2)
    assert list(run.metrics()["train/learning_rate"].dropna()) == [0.01, 0.01, 0.005, 0.005]


class Logging:
    """Logs from each hook that Lightning allows it in, as a module or as a callback."""

    def note(self, hook, value=1.0):
        self.calls[hook] += 1
        self.log(f"{self.label}/{hook}", value)

    def on_before_optimizer_step(self, *arguments):
        weights = arguments[-1].param_groups[0]["params"]
        self.note("on_before_optimizer_step", torch.nn.utils.get_total_norm([w.grad for w in weights]))


HOOKS = [
    "on_train_start",
    "on_train_epoch_start",
    "on_train_batch_start",
    "on_before_backward",
    "on_after_backward",
    "on_before_zero_grad",
    "on_train_batch_end",
    "on_validation_start",
    "on_validation_batch_end",
    "on_validation_epoch_end",
    "on_train_epoch_end",
]
for name in HOOKS:
    setattr(Logging, name, lambda self, *_, name=name: self.note(name))


class LoggingModule(Logging, melrl.PolicyModule):
    label = "module"


class LoggingCallback(Logging, lightning.Callback):
    label = "callback"


def test_the_usual_hooks_fire_and_what_they_log_reaches_every_log(parts):
    model, data = parts(f"--model={__name__}.LoggingModule", "--model.objective=GRPO", "--model.optimizer.passes=2")
    callback, other = LoggingCallback(), CSVLogger("other")
    model.calls, callback.calls = Counter(), Counter()
    run = melrl.Trainer(2, callbacks=[callback], logger=other).fit(model, data)
    assert model.calls == callback.calls
    assert model.calls["on_before_optimizer_step"] == model.calls["on_before_zero_grad"] == 4
    names = {f"{label}/{hook}" for label in ("module", "callback") for hook in [*HOOKS, "on_before_optimizer_step"]}
    assert names <= set(run.metrics().dropna(axis=1, how="all"))
    assert names <= set(pd.read_csv(f"{other.log_dir}/metrics.csv"))
    assert names <= set(EventAccumulator(str(run.path)).Reload().Tags()["scalars"])
    assert (run.metrics()["module/on_before_optimizer_step"].loc[1:] > 0).all()
    assert list(run.metrics()["callback/on_validation_batch_end"].dropna().index) == [0, 2]


class Sometimes(melrl.GRPO):
    def plan(self, groups, actor):
        return super().plan(groups, actor) + melrl.objectives.Plan(metrics={"once": 1} if actor.step == 2 else {})


def test_a_metric_is_not_repeated_at_later_steps_and_the_folder_gets_every_step(fit):
    run = fit(model__objective=f"{__name__}.Sometimes", data__validation=[], trainer__log_every_n_steps=3)
    assert run.metrics()["once"].dropna().to_dict() == {2: 1}
    assert list(run.metrics()["time/step"].dropna().index) == [1, 2, 3, 4]
    assert run.config["trainer"]["log_every_n_steps"] == 3


class Counting(lightning.Callback):
    steps = 0

    def on_train_batch_end(self, *_):
        self.steps += 1
        self.log("counted", float(self.steps))

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


@pytest.mark.slow
def test_a_callbacks_state_survives_a_resume_and_max_time_starts_anew(fit):
    settings = SHORT | {"trainer__callbacks": [Counting()], "trainer__max_time": "00:00:10:00"}
    fit(trainer__max_steps=2, **settings)
    run = fit(ckpt_path="last", **settings)
    assert list(run.metrics()["counted"].dropna()) == [1, 2, 3, 4]
    assert list(last_checkpoint(run.path)["callbacks"]) == ["Counting"]


class Unplain(lightning.Callback):
    def state_dict(self):
        return {"share": Fraction(1, 3)}


def test_a_state_that_weights_only_would_refuse_is_named_and_left_out(fit, caplog):
    assert last_checkpoint(fit(trainer__callbacks=[Unplain()], **ONE_STEP).path)["callbacks"] == {}
    assert "The state of Unplain is not saved" in caplog.text


class WithHyperparameters(melrl.PolicyModule):
    def __init__(self, name, objective, note="none"):
        super().__init__(name, objective)
        self.save_hyperparameters()


@pytest.mark.slow
def test_load_from_checkpoint_rebuilds_the_module_with_its_objective(parts, finished, stock):
    (model, data), path = parts(), saved_steps(finished.path)[4]
    loaded = melrl.PolicyModule.load_from_checkpoint(path)
    assert (loaded.objective.analyst.max_tokens, loaded.lora, loaded.optimizer) == (16, model.lora, model.optimizer)
    assert melrl.Trainer().validate(loaded, data).validation().equals(finished.validation())
    run = melrl.Trainer(1).fit(loaded, data)  # a new run, from the loaded weights
    assert len(set(melrl.compare([run, finished]).table["method"])) == 3
    again = torch.load(saved_steps(run.path)[0])["state_dict"]
    assert all(torch.equal(weight, again[name]) for name, weight in last_adapter(finished.path).items())
    assert melrl.PolicyModule.load_from_checkpoint(path, objective=melrl.GRPO(0.3)).objective.clip == 0.3

    trainer = stock(max_steps=1)
    trainer.fit(WithHyperparameters(model.name, melrl.GRPO(0.4), "mine"), data)
    trainer.save_checkpoint("own.ckpt", weights_only=False)
    loaded = WithHyperparameters.load_from_checkpoint("own.ckpt")
    assert (loaded.objective, loaded.hparams.note) == (melrl.GRPO(0.4), "mine")


@pytest.mark.parametrize(
    ("hook", "cause"),
    [
        ("configure_callbacks", r"super\(\).configure_callbacks"),
        ("validation_step", r"super\(\).validation_step"),
        ("on_save_checkpoint", r"super\(\).on_save_checkpoint"),
        ("optimizer_step", "never called"),
    ],
)
def test_an_override_that_would_turn_something_off_is_refused(parts, hook, cause):
    model, data = parts()
    subclass = type("Mine", (melrl.PolicyModule,), {hook: lambda *_: None, "__module__": __name__})
    with pytest.raises(MelrlError, match=cause):
        melrl.Trainer(1).fit(subclass(model.name), data)


class Unloading(melrl.PolicyModule):
    def on_load_checkpoint(self, checkpoint):
        pass


@pytest.mark.slow
def test_an_override_that_forgets_the_step_is_refused_and_loses_nothing(fit):
    settings = {"model": f"{__name__}.Unloading", "model__objective": "GRPO", "data__validation": []}
    run = fit(**settings)
    with pytest.raises(MelrlError, match=r"super\(\).on_load_checkpoint"):
        fit(**settings, ckpt_path="last")
    assert list(saved_steps(run.path)) == [2, 4]


@pytest.mark.slow
def test_a_run_with_a_tensorboard_logger_from_python_resumes_from_its_config(parts):
    trainer = melrl.Trainer(1, default_root_dir="run", logger=TensorBoardLogger("board", version="v"))
    trainer.fit(*parts("--model.objective=GRPO"))
    run = melrl.fit("run/config.yaml", {"trainer.max_steps": 2}, "last")
    rewards = EventAccumulator("board/lightning_logs/v").Reload().Scalars("train/reward")
    assert [event.step for event in rewards] == [1, 2]
    assert yaml.safe_load(Path("board/lightning_logs/v/hparams.yaml").read_text())["data"] == run.config["data"]


def test_lightnings_other_flags_work_on_the_command_line(toy, tmp_path):
    flags = ["--trainer.profiler={class_path: SimpleProfiler, init_args: {dirpath: ., filename: times}}"]
    assert main(["fit", f"--config={toy}", "--trainer.fast_dev_run=true", *flags]) == 0
    assert [path.name for path in tmp_path.iterdir()] == ["fit-times.txt"]
