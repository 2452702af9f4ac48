"""Sharing work between processes. Every rank makes the same calls in the same order, with work or without."""

import ctypes
import os
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed
from torch.distributed.tensor import DTensor

from melrl.errors import Interrupted, MelrlError

Item = TypeVar("Item")
Result = TypeVar("Result")
BUCKET_ELEMENTS = 2**24
_SHARED = "raised_on_every_rank"
_LAUNCHER = re.compile("(LOCAL_|NODE_|GROUP_)?(RANK|WORLD_SIZE)|MASTER_|TORCHELASTIC_")
_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None


@dataclass(frozen=True)
class Ranks:
    """Objects travel on `object_group`, which is gloo's: a wait on NCCL would spin on the GPUs that vLLM is using."""

    rank: int = 0
    count: int = 1
    object_group: distributed.ProcessGroup | None = None

    def mine(self, items: Sequence[Item]) -> Sequence[Item]:
        return items[self.rank :: self.count]

    def gather(self, work: Callable[[], Result]) -> list[Result]:
        """Every rank's result. If one rank is interrupted or refuses its input, all raise, at this same point."""
        if self.count == 1:
            return [work()]
        outcomes: list[Any] = [None] * self.count
        distributed.all_gather_object(outcomes, _outcome(work), group=self.object_group)
        return list(map(_result, outcomes))

    def map(self, work: Callable[[Sequence[Item]], Sequence[Result]], items: Sequence[Item]) -> list[Result]:
        """`work` on each rank's share, with the results back in the items' order. No item is repeated as padding."""
        shares = self.gather(lambda: work(self.mine(items)))
        return [shares[index % self.count][index // self.count] for index in range(len(items))]

    def each(
        self,
        work: Callable[[Item | None], Result],
        items: Sequence[Item],
        progress: Callable[[float], None],
        in_step: bool,
    ) -> list[Result]:
        """`map`, item by item. Work on a sharded model is done `in_step`: a rank that has no item gets None.

        The other ranks are then inside a collective call, so an error of `work` cannot be told to them, and is raised
        on its own rank alone.
        """

        def share(mine: Sequence[Item]) -> list[Result]:
            results = []
            for done, item in enumerate(mine):
                progress(done / len(mine))
                results.append(work(item))
            return results

        if not in_step:
            return self.map(share, items)
        results = []
        for start in range(0, len(items), self.count):
            self.gather(partial(progress, start / len(items)))
            results.append(work(items[start + self.rank] if start + self.rank < len(items) else None))
        return self.map(lambda _: results, items)

    def from_first(self, work: Callable[[], Result]) -> Result:
        """`work` on rank 0 alone, and its result on all."""
        if self.count == 1:
            return work()
        outcomes = [_outcome(work) if self.rank == 0 else None]
        distributed.broadcast_object_list(outcomes, src=0, group=self.object_group)
        return _result(outcomes[0])

    def all_raised(self, error: BaseException) -> bool:
        """Whether every rank raised this at the same point, so that they can still act together."""
        return self.count == 1 or hasattr(error, _SHARED)

    def sum_gradients(self, parameters: Sequence[Tensor]) -> None:
        """Sum the gradients that FSDP has not. DDP's own all-reduce would hang on unequal numbers of micro-batches."""
        bucket: list[Tensor] = []
        whole = [parameter for parameter in parameters if self.count > 1 and not isinstance(parameter, DTensor)]
        for parameter in whole:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            bucket.append(parameter.grad)
            if parameter is whole[-1] or sum(map(torch.numel, bucket)) >= BUCKET_ELEMENTS:
                flat = torch.cat([gradient.flatten() for gradient in bucket])
                distributed.all_reduce(flat)
                for gradient, total in zip(bucket, flat.split(list(map(torch.numel, bucket))), strict=True):
                    gradient.copy_(total.view_as(gradient))
                bucket = []


def unranked_environment() -> dict[str, str]:
    """For a program that starts its own ranks. It would take a launcher's variables for its own, and wait for peers.

    Lightning leaves them behind after a run, so a process that is no rank may have them too.
    """
    return {name: value for name, value in os.environ.items() if not _LAUNCHER.match(name)}


def signal_when_parent_dies(number: int) -> None:
    """Have Linux send this process a signal when its parent dies, however that dies. 0 withdraws it."""
    if _prctl is not None:
        _prctl(_PR_SET_PDEATHSIG, number)


def _outcome(work: Callable[[], Any]) -> Any:
    try:
        return work()
    except (Interrupted, MelrlError) as error:
        return error


def _result(outcome: Any) -> Any:
    if isinstance(outcome, Interrupted | MelrlError):
        vars(outcome)[_SHARED] = True
        raise outcome
    return outcome
