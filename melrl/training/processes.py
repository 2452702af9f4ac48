"""A Trainer's ranks: how they talk, and that none outlives the others."""

import os
import signal
from datetime import timedelta
from functools import lru_cache

from lightning.pytorch import Callback
from torch import distributed

from melrl.ranks import Ranks, signal_when_parent_dies
from melrl.training import internals
from melrl.training.typed import PolicyModule, Trainer


def ranks_of(trainer: Trainer) -> Ranks:
    """Every rank calls this together, once the strategy has connected them."""
    if trainer.world_size == 1:
        return Ranks()
    group = _gloo_group(distributed.group.WORLD, internals.timeout_of(trainer.strategy))
    return Ranks(trainer.global_rank, trainer.world_size, group)


@lru_cache(maxsize=1)
def _gloo_group(world: distributed.ProcessGroup, timeout: timedelta | None) -> distributed.ProcessGroup:
    return distributed.new_group(distributed.get_process_group_ranks(world), timeout, backend="gloo")


class EndWithParent(Callback):
    """Kills a rank when the rank that started it dies, since NCCL would hold its GPU until the time-out.

    Lightning sees to the opposite case. Afterwards a script's ranks may end in any order.
    """

    _is_child = False

    def setup(self, trainer: Trainer, module: PolicyModule, stage: str) -> None:
        processes = ranks_of(trainer).gather(lambda: (trainer.node_rank, os.getpid()))
        self._is_child = (trainer.node_rank, os.getppid()) in processes
        if self._is_child:
            signal_when_parent_dies(signal.SIGKILL)

    def teardown(self, trainer: Trainer, module: PolicyModule, stage: str) -> None:
        if self._is_child:
            signal_when_parent_dies(0)

    def on_exception(self, trainer: Trainer, module: PolicyModule, exception: BaseException) -> None:
        self.teardown(trainer, module, "")
