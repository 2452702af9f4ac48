"""Each use that `melrl.training.internals` makes of Lightning's private parts, against the installed Lightning."""

import json
from datetime import timedelta
from pathlib import Path

import lightning
import pytest
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint, Timer
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger, WandbLogger
from lightning.pytorch.strategies import DDPStrategy

import melrl
from melrl.config.cli import parse, to_arguments
from melrl.errors import Interrupted
from melrl.training import internals
from melrl.training.describe import describe
from tests.support import SHORT


class Interrupting(lightning.Callback):
    def on_before_backward(self, trainer, module, loss):
        if trainer.global_step == 1 and Path("armed").exists():
            Path("armed").unlink()
            raise Interrupted(143)


def test_a_step_that_was_cut_short_does_not_move_the_later_validations(fit):
    Path("armed").touch()
    with pytest.raises(SystemExit):
        fit(**SHORT, trainer__callbacks=[Interrupting()])
    assert fit(**SHORT, trainer__callbacks=[Interrupting()], ckpt_path="last").validation_steps() == [0, 3, 4]


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_ranks_that_are_not_programs_of_their_own_are_refused(method):
    with pytest.raises(melrl.MelrlError, match="spawned or forked"):
        melrl.Trainer(accelerator="cpu", devices=2, strategy=DDPStrategy(start_method=method))


def test_the_sharded_strategy_takes_its_size_from_the_devices_and_nodes():
    strategy = lightning.Trainer(accelerator="cpu", devices=3, num_nodes=2, strategy=melrl.ShardedStrategy()).strategy
    assert strategy._data_parallel_size == "auto"  # which would be the number of nodes
    internals.shard_over_all_ranks(strategy)
    assert strategy._data_parallel_size == 6


@pytest.mark.parametrize(
    ("key", "make", "given"),
    [
        ("logger", TensorBoardLogger, {"save_dir": "a", "name": "b", "log_graph": True, "default_hp_metric": False}),
        ("logger", CSVLogger, {"save_dir": "a", "flush_logs_every_n_steps": 3}),
        ("logger", WandbLogger, {"name": "a", "project": "b", "offline": True, "entity": "c"}),
        ("callbacks", ModelCheckpoint, {"every_n_train_steps": 3, "save_top_k": -1, "enable_version_counter": False}),
        ("callbacks", EarlyStopping, {"monitor": "a", "min_delta": 0.5, "mode": "min"}),
        ("callbacks", Timer, {"duration": {"seconds": 90}}),
        ("callbacks", LearningRateMonitor, {"log_momentum": True}),
        ("strategy", DDPStrategy, {"timeout": timedelta(hours=3)}),
    ],
)
def test_one_of_lightnings_objects_from_python_reaches_a_config_with_its_arguments(key, make, given):
    spec = describe(make(**given))
    assert describe(given).items() <= (spec["init_args"] | spec.get("dict_kwargs", {})).items()
    overrides = {"model.name": "x", f"trainer.{key}": [spec] if key == "callbacks" else spec}
    cli = parse("fit", to_arguments((), overrides, None))
    saved = json.dumps(cli.trainer.config_of(cli.model, cli.datamodule)["trainer"][key])
    assert all(json.dumps({name: value})[1:-1] in saved for name, value in describe(given).items())


@pytest.mark.slow
def test_wandb_gets_the_config_and_a_resumed_run_continues_its_run(fit, tmp_path, monkeypatch):
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    settings = {"model__objective": "GRPO", "data__validation": []}
    settings |= {"trainer__logger": WandbLogger(project="mel"), "trainer__callbacks": [WandbWatcher()]}
    fit(trainer__max_steps=1, **settings)
    run = fit(trainer__max_steps=2, ckpt_path="last", **settings)
    fit("other", trainer__max_steps=1, **settings)
    first, resumed, other = map(json.loads, Path("seen").read_text().splitlines())
    assert first["id"] == resumed["id"] == run.info["wandb_run"] != other["id"]
    assert resumed["config"] == run.config


class WandbWatcher(lightning.Callback):
    def on_train_end(self, trainer, module):
        run = trainer.logger.experiment
        with Path("seen").open("a") as file:
            print(json.dumps({"id": run.id, "config": dict(run.config)}), file=file)
