"""Writing each whole step to the run folder: its records first, then its row of all that was logged."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from lightning.pytorch.loggers import Logger
from torch.utils.tensorboard import SummaryWriter

from melrl.credentials import hide
from melrl.engine.step import rollout_records
from melrl.errors import MelrlError, Stopped
from melrl.runs import layout
from melrl.training.callbacks.base import StepCallback, is_clean_stop
from melrl.training.data import Rollouts
from melrl.training.folder import RunFolder
from melrl.training.typed import PolicyModule, Trainer

SAVED_GROUPS = 2  # of a step, unless all are


class RowLogger(Logger):
    """Gathers what Lightning logs during one step and its validation. `experiment` is the folder's TensorBoard."""

    name = version = ""

    def __init__(self, save_dir: str) -> None:
        self._save_dir = str(save_dir)
        self.row: dict[str, float] = {}
        self.experiment: SummaryWriter | None = None

    @property
    def save_dir(self) -> str:
        """What Lightning gives as `trainer.log_dir`."""
        return self._save_dir

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Add to the row. `step` goes unused, since each of Lightning's callers counts it in its own way."""
        for name in metrics.keys() - {"step", *(["epoch"] if type(metrics.get("epoch")) is int else [])}:  # Lightning's
            value = math.nan if metrics[name] is None else float(metrics[name])
            self.row[name] = int(value) if name.startswith("tokens/") and value.is_integer() else value

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """Do nothing, since config.yaml holds them."""


class Recorder(StepCallback):
    def __init__(self, folder: RunFolder, logger: RowLogger, save_all_rollouts: bool) -> None:
        self.folder = folder
        self.saved_groups = None if save_all_rollouts else SAVED_GROUPS
        self.logger = logger
        self._clear()

    def setup(self, trainer: Trainer, module: PolicyModule, stage: str) -> None:
        self._clear()

    def _clear(self) -> None:
        self._records: Mapping[str, Any] = {}
        self._validation: list[dict[str, Any]] = []
        self.logger.row = {}

    def on_fit_start(self, trainer: Trainer, module: PolicyModule) -> None:
        """Begin writing the folder. The model is loaded by now, so a run that cannot start changes nothing."""
        self.folder.begin(trainer, module)
        if trainer.is_global_zero:  # purge_step hides the events of steps that a killed run logged and this one repeats
            self.logger.experiment = SummaryWriter(str(self.folder.path), purge_step=module.counters.step + 1)

    def on_validation_start(self, trainer: Trainer, module: PolicyModule) -> None:
        if trainer.state.fn == "validate":
            self.on_fit_start(trainer, module)

    def on_train_batch_end(
        self, trainer: Trainer, module: PolicyModule, outputs: Any, batch: Rollouts, *_: Any
    ) -> None:
        sampled = batch.actor.rollouts or batch.groups  # a subclass of the DataModule may have made its own
        rollouts = rollout_records(sampled, batch.result, batch.actor.decode, self.saved_groups)
        planned = batch.result.plan.records
        self._records = {**planned, "rollouts": [*rollouts, *planned.get("rollouts", ())]}
        self.logger.log_metrics(batch.result.metrics)  # whatever log_every_n_steps is: `compare` adds them up

    def on_validation_batch_end(self, trainer: Trainer, module: PolicyModule, outputs: Any, *_: Any) -> None:
        for name in trainer.datamodule.benchmarks if outputs else ():
            self._validation += [{"benchmark": name, **row} for row in outputs[name].to_records()]

    def on_step_end(self, trainer: Trainer, module: PolicyModule) -> None:
        # The other ranks wait here, so that none exits in mid-write, and all hear of a full disk.
        module.engine.ranks.from_first(lambda: self._write(module.counters.step))
        self._clear()

    def on_exception(self, trainer: Trainer, module: PolicyModule, exception: BaseException) -> None:
        if is_clean_stop(module, exception) and self._records:  # the step is whole, though its validation is not
            self.on_step_end(trainer, module)
        by_signal = isinstance(exception, Stopped | KeyboardInterrupt)
        with suppress(MelrlError):  # the failure may be a full disk, and must be the one that is reported
            self._note_the_end(
                "a signal asked it to." if by_signal else hide(f"{type(exception).__name__}: {exception}")
            )

    def on_fit_end(self, trainer: Trainer, module: PolicyModule) -> None:
        self._note_the_end(None)

    def _note_the_end(self, failure: str | None) -> None:
        if self.folder.writer is not None and self.logger.experiment is not None:  # on rank 0, once it has begun
            self.folder.writer.add_info(failure=failure and failure[:2000])

    def close(self) -> None:
        if self.logger.experiment is not None:
            self.logger.experiment.close()
            self.logger.experiment = None

    def _write(self, step: int) -> None:
        writer, board, row = self.folder.writer, self.logger.experiment, self.logger.row
        assert writer is not None and board is not None
        with layout.naming_the_disk(writer.path):
            for name, rows in self._records.items():
                writer.append_records(name, step, rows)
            if self._validation:
                writer.write_validation(step, self._validation)
            if row:
                writer.write_metrics(step, row)
            for name in (name for name in row if not math.isnan(row[name])):
                board.add_scalar(name, row[name], step)
            board.flush()
