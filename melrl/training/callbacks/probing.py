"""Handing the rollouts of the predict loop to a probe."""

from typing import Any, Protocol

from lightning.pytorch import Callback

from melrl.engine.ranks import Ranks
from melrl.training.data import Rollouts
from melrl.training.typed import PolicyModule, Trainer


class Prober(Protocol):
    def open(self, ranks: Ranks) -> None:
        """Before the model is loaded."""

    def take(self, rollouts: Rollouts) -> None: ...


class Probing(Callback):
    def __init__(self, prober: Prober) -> None:
        self._prober = prober

    def setup(self, trainer: Trainer, module: PolicyModule, stage: str) -> None:
        self._prober.open(Ranks(trainer.global_rank, trainer.world_size))

    def on_predict_batch_end(
        self, trainer: Trainer, module: PolicyModule, outputs: Any, batch: Rollouts, *_: Any
    ) -> None:
        self._prober.take(batch)
