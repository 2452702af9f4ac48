"""Starting Lightning's loops at the step that the module has reached."""

from dataclasses import asdict
from typing import Any

from lightning.pytorch import Callback

from melrl.errors import require
from melrl.training import internals
from melrl.training.callbacks.validation import is_last_step
from melrl.training.typed import PolicyModule, Trainer


class Resuming(Callback):
    def on_load_checkpoint(self, trainer: Trainer, module: PolicyModule, checkpoint: dict[str, Any]) -> None:
        """Refuse a module that did not restore its counters. It would rewind its run folder to step 0."""
        restored = asdict(module.counters) == checkpoint["counters"]
        require(restored, "A module's on_load_checkpoint must call super().on_load_checkpoint.")

    def on_fit_start(self, trainer: Trainer, module: PolicyModule) -> None:
        """Put the loops at the run's step, and validate that first if it is due and has no scores yet."""
        step, validated = module.counters.step, module.counters.validated_step
        interval = getattr(trainer, "val_check_interval", None)
        due = validated is None or is_last_step(trainer, step) or (type(interval) is int and step % interval == 0)
        internals.place_loops(trainer, step, validate_first=due and validated != step)
