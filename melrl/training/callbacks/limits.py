"""Limits that end a run before `max_steps`."""

from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import Timer

from melrl.errors import require
from melrl.training.typed import PolicyModule, Trainer


class TokenBudget(Callback):
    def __init__(self, tokens: int) -> None:
        self.tokens = tokens

    def setup(self, trainer: Trainer, module: PolicyModule, stage: str) -> None:
        name, samples = type(module.objective).__name__, module.objective.needs_rollouts
        require(samples or stage != "fit", f"{name} samples nothing, so trainer.max_generated_tokens has no effect.")

    def on_fit_start(self, trainer: Trainer, module: PolicyModule) -> None:
        trainer.should_stop |= module.counters.generated_tokens >= self.tokens

    def on_train_batch_end(self, trainer: Trainer, module: PolicyModule, *_: Any) -> None:
        self.on_fit_start(trainer, module)


class JobTimer(Timer):
    """Lightning's Timer with no saved state, so that a job that is queued again has all of `max_time` again."""

    def state_dict(self) -> dict[str, Any]:
        return {}
