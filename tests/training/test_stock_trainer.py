"""Lightning's own Trainer, with none of melrl's."""

from pathlib import Path

import lightning
import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import (
    EarlyStopping,
    EMAWeightAveraging,
    LearningRateMonitor,
    ModelCheckpoint,
    RichProgressBar,
    TQDMProgressBar,
)
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.profilers import SimpleProfiler

import melrl
from melrl import MelrlError
from tests.support import last_adapter, slow

GRPO = "--model.objective=GRPO"  # where the objective is beside the point, since it takes half of MEL's time


def logged(trainer, name):
    rows = pd.read_csv(f"{trainer.logger.log_dir}/metrics.csv")
    return rows.dropna(subset=name).set_index("step")[name].to_dict()


def assert_same_weights(model, expected):
    assert model.state_dict().keys() == expected.keys()
    assert all(torch.equal(weight.cpu(), expected[name]) for name, weight in model.state_dict().items())


def test_it_trains_and_logs_as_melrls_does(stock, parts, finished):
    model, data = parts()
    trainer = stock(max_steps=4, val_check_interval=3, logger=CSVLogger("logs"), log_every_n_steps=1)
    trainer.fit(model, datamodule=data)
    assert trainer.global_step == 4
    assert_same_weights(model, last_adapter(finished.path))
    for name in ("train/reward", "tokens/generated", "mel/nll", "val/toy/avg@4"):
        assert logged(trainer, name) == pytest.approx(finished.metrics()[name].dropna().to_dict(), rel=1e-12)
    assert "group_size: 6" in Path(trainer.logger.log_dir, "hparams.yaml").read_text()


@pytest.mark.parametrize("bar", [slow(RichProgressBar), TQDMProgressBar])
def test_its_defaults_validate_both_ends_and_save_the_last_step(parts, tmp_path, bar):
    model, data = parts(GRPO)
    trainer = lightning.Trainer(max_steps=2, devices=1, callbacks=[bar()])
    trainer.fit(model, data)
    assert "val/toy/pass@1" in trainer.callback_metrics
    (saved,) = tmp_path.glob("lightning_logs/*/checkpoints/*.ckpt")
    assert torch.load(saved, weights_only=True)["counters"]["validated_step"] == 2


@pytest.mark.slow
def test_log_every_n_steps_thins_the_log_and_does_not_drift_after_a_resume(stock, parts):
    flags = {"val_check_interval": 2, "log_every_n_steps": 3}
    first = stock(max_steps=2, **flags)
    first.fit(*parts(GRPO))
    first.save_checkpoint("two.ckpt", weights_only=False)
    second = stock(max_steps=7, logger=CSVLogger("logs"), **flags)
    second.fit(*parts(GRPO), ckpt_path="two.ckpt")
    assert list(logged(second, "train/reward")) == [3, 6, 7]
    assert list(logged(second, "val/toy/pass@1")) == [4, 6, 7]


def test_a_resume_with_another_seed_says_so(stock, parts, finished, caplog):
    lightning.seed_everything(3)
    stock(max_steps=4).fit(*parts(), ckpt_path=finished.path / "checkpoints/step-000004.ckpt")
    assert "trained with seed_everything(0), and the seed is 3" in caplog.text


def test_fast_dev_run_takes_one_step_and_a_few_problems_and_keeps_nothing(parts, tmp_path):
    class Sizes(lightning.Callback):
        def on_validation_batch_end(self, trainer, module, outputs, *_):
            self.problems = len(outputs["toy"].greedy)

    for kind in (lightning.Trainer, melrl.Trainer):
        trainer = kind(fast_dev_run=True, devices=1, callbacks=[sizes := Sizes()])
        trainer.fit(*parts(GRPO, "--data.problems_per_step=2"))
        assert (trainer.global_step, sizes.problems) == (1, 2)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_checkpoint_saved_before_its_validation_resumes_exactly_and_is_scored(stock, parts, finished):
    saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=3)
    stock(max_steps=3, val_check_interval=3, callbacks=[saver], enable_checkpointing=True).fit(*parts())
    model, data = parts()
    trainer = stock(max_steps=4, val_check_interval=3, logger=CSVLogger("logs"))
    with pytest.warns(UserWarning, match="add the following callbacks.*ModelCheckpoint"):
        trainer.fit(model, data, ckpt_path=saver.best_model_path)
    assert_same_weights(model, last_adapter(finished.path))
    assert logged(trainer, "val/toy/avg@4") == pytest.approx(finished.metrics()["val/toy/avg@4"].loc[3:].to_dict())


@pytest.mark.slow
def test_model_checkpoint_keeps_the_best_validation(stock, parts):
    saver = ModelCheckpoint("saved", monitor="val/toy/avg@4", mode="max")
    flags = {"callbacks": [saver], "enable_checkpointing": True, "logger": CSVLogger("logs")}
    trainer = stock(max_steps=4, val_check_interval=1, **flags)
    trainer.fit(*parts())
    scores = pd.Series(logged(trainer, "val/toy/avg@4")).loc[1:]
    assert scores.nunique() > 1
    assert torch.load(saver.best_model_path, weights_only=True)["global_step"] == scores.idxmax()
    (best,) = trainer.validate(ckpt_path="best", datamodule=parts()[1], verbose=False)
    assert best["val/toy/avg@4"] == pytest.approx(scores.max())


@pytest.mark.parametrize(
    ("monitor", "flags", "steps"),
    [("val/toy/avg@4", {}, 2), slow("train/reward", {}, 3), slow("val/toy/avg@4", {"min_steps": 4}, 4)],
)
def test_early_stopping_acts_on_each_validation(stock, parts, monitor, flags, steps):
    stopper = EarlyStopping(monitor, mode="max", min_delta=1, patience=2)
    trainer = stock(max_steps=9, val_check_interval=1, callbacks=[stopper], **flags)
    trainer.fit(*parts(GRPO))
    assert trainer.global_step == steps


def test_the_rate_monitor_and_the_profiler_report(stock, parts):
    profiler = SimpleProfiler()
    flags = {"logger": CSVLogger("logs"), "log_every_n_steps": 1, "profiler": profiler}
    trainer = stock(max_steps=3, callbacks=[LearningRateMonitor()], **flags)
    trainer.fit(*parts(GRPO))
    assert list(logged(trainer, "lr-AdamW").values()) == [0.0015, 0.003, 0.003]
    assert all(part in profiler.summary() for part in ("training_step", "validation_step", "optimizer_step"))


@pytest.mark.slow
def test_a_module_goes_on_from_its_weights_after_a_validation_in_inference_mode(stock, parts, finished):
    model, data = parts()
    (scores,) = stock().validate(model, data, verbose=False)
    assert scores["val/toy/avg@4"] == pytest.approx(finished.metrics()["val/toy/avg@4"][0])
    stock(max_steps=4).fit(model, data)
    assert_same_weights(model, last_adapter(finished.path))
    stock(max_steps=0).fit(model, data)
    assert_same_weights(model, last_adapter(finished.path))


@pytest.mark.parametrize(
    ("flags", "instead"),
    [
        ({"max_epochs": 2}, "trainer.max_steps"),
        ({"limit_train_batches": 1}, "trainer.max_steps"),
        ({"check_val_every_n_epoch": 2}, "trainer.val_check_interval"),
        ({"gradient_clip_val": 1.0}, "model.optimizer.max_grad_norm"),
        ({"accumulate_grad_batches": 2}, "data.problems_per_step"),
        ({"callbacks": [EMAWeightAveraging()]}, "Average the checkpoints"),
        ({"precision": "bf16-true"}, "model.dtype"),
        ({"callbacks": [ModelCheckpoint(train_time_interval=pd.Timedelta("1h"))]}, "every_n_train_steps"),
    ],
)
def test_a_flag_that_cannot_work_is_refused_with_the_setting_to_use(parts, flags, instead):
    with pytest.raises(MelrlError, match=instead):
        lightning.Trainer(devices=1, max_steps=1, **flags).fit(*parts("--model.name=never-loaded"))


@pytest.mark.parametrize("kind", [lightning.Trainer, melrl.Trainer])
@pytest.mark.parametrize(("tasks", "devices"), [(1, 2), (2, 1)])
def test_slurm_tasks_that_are_not_devices_times_nodes_stop_the_run(parts, monkeypatch, kind, tasks, devices):
    model, data = parts("--model.name=never-loaded")
    job = {"NTASKS": tasks, "JOB_NAME": "mel", "PROCID": 0, "LOCALID": 0, "NODEID": 0}
    for name, value in (job | ({"NTASKS_PER_NODE": tasks} if tasks > 1 else {})).items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    with pytest.raises(MelrlError, match=f"SLURM launched {tasks} tasks, .* is {devices} x 1"):
        kind(max_steps=1, accelerator="cpu", devices=devices).fit(model, data)
