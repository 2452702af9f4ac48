"""All that melrl needs of Lightning and cannot reach by a public name. tests/training/test_internals.py holds each."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import lightning.pytorch as lightning
from lightning.pytorch.callbacks import EarlyStopping, Timer
from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger
from lightning.pytorch.loops import _TrainingEpochLoop


class StepLoop(_TrainingEpochLoop):
    """Lightning's training loop, with the hook that it lacks: after both a step and its validation."""

    def __init__(self, trainer: lightning.Trainer, on_step_end: Callable[[], None]) -> None:
        super().__init__(trainer, trainer.min_steps, trainer.max_steps)
        self._on_step_end = on_step_end

    def on_run_start(self, data_fetcher: Any) -> None:
        super().on_run_start(data_fetcher)
        self._on_step_end()  # of the step that the run starts from

    def on_advance_end(self, data_fetcher: Any) -> None:
        super().on_advance_end(data_fetcher)
        if not self.done:  # the last step ends in `on_train_end`, after the hooks of the epoch's end
            self._on_step_end()


def place_loops(trainer: lightning.Trainer, step: int, validate_first: bool) -> None:
    """Start Lightning's loops afresh, after `step` whole steps.

    Its own restart would count a step that a signal cut short, drift by one after a validation, and leave out the
    sanity pass, which is the only place to score the step that a run starts from.
    """
    loop = trainer.fit_loop.epoch_loop
    for progress in (loop.batch_progress, loop.manual_optimization.optim_step_progress):
        progress.reset()
        progress.increment_by(step)
    loop.on_load_checkpoint({"_batches_that_stepped": step})
    loop.val_loop.restarting = not validate_first


def starts_ranks_as_programs(strategy: Any) -> bool:
    return bool(strategy._start_method == "popen")


def shard_over_all_ranks(strategy: Any) -> None:
    """Set ModelParallelStrategy's size, since it is built before the number of devices is known."""
    strategy._data_parallel_size = strategy.num_nodes * strategy.num_processes


def saves_by_time(checkpoint: Any) -> bool:
    return checkpoint._train_time_interval is not None


def continue_wandb_run(logger: WandbLogger, run_id: str) -> None:
    """Give the logger its run's id. WANDB_RUN_ID would do, but wandb reads its environment only once."""
    logger._wandb_init["id"] = run_id


def kept_arguments(instance: Any) -> dict[str, Any]:
    """The arguments of one of Lightning's loggers, callbacks or strategies, which it mostly keeps as `_name`."""
    if not type(instance).__module__.startswith("lightning."):
        return {}
    kept = {name.removeprefix("_"): value for name, value in vars(instance).items()}
    if isinstance(instance, EarlyStopping):
        kept["min_delta"] = abs(instance.min_delta)  # it flips the sign for mode="min"
    if isinstance(instance, Timer) and kept["duration"] is not None:
        kept["duration"] = {"seconds": round(kept["duration"])}
    if isinstance(instance, TensorBoardLogger):
        kept["log_graph"] = bool(kept["log_graph"])
    if isinstance(instance, WandbLogger):
        own = ("name", "project", "dir", "id", "anonymous")
        kept |= {"experiment": None, "kwargs": {k: v for k, v in kept["wandb_init"].items() if k not in own}}
    return kept


def timeout_of(strategy: Any) -> timedelta | None:
    """How long a rank waits for the others."""
    return strategy._timeout
