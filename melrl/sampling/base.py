"""What training asks of a sampler, and the rule by which every sampler ends a completion."""

import asyncio
import sys
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from melrl.awaiting import in_parallel, in_waiting_thread, wait_for
from melrl.errors import MelrlError
from melrl.policy.policy import Policy
from melrl.policy.prompts import Prompter
from melrl.ranks import Ranks
from melrl.records import Completion, Tokens

# Called often, with the share of the work that is done. It may raise, to abandon the work.
Tick = Callable[[float], None]


class SamplerError(MelrlError):
    """The engine behind a sampler failed."""


class Request(NamedTuple):
    """One reply. Its random numbers come from its own seed, so they do not depend on the batch or the rank."""

    prompt: Tokens
    seed: tuple[int, ...]
    turn: int = 0  # replies before it in its episode, which its prompt goes on from
    room: int = sys.maxsize  # a length cap of its own, where the context is nearly full


Generate = Callable[[Request], Awaitable[Completion]]
Player = Callable[[Generate], Awaitable[Completion]]  # plays one episode, and asks for its replies one by one


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float  # 0 is greedy
    stop: tuple[str, ...] = ()
    top_p: float = 1.0
    top_k: int | None = None


@dataclass(frozen=True)
class SamplerContext:
    """What a sampler needs to know of the run.

    Attributes:
        ranks: Every rank makes each call to its sampler, apart from `sample`, `play` and `stop`.
        node: This rank's machine.
        gpus: The indices of the trainer's GPUs on it.
        run_folder: Creates the run's folder and gives it, or None for a run or a rank that writes none.
        tick: For the waits outside `sample`.
        bytes_reserved: Device memory that training will allocate later, and that the sampler must leave free.
    """

    ranks: Ranks
    node: int = 0
    gpus: Sequence[int] = ()
    run_folder: Callable[[], Path | None] = lambda: None
    tick: Tick = lambda _: None
    bytes_reserved: int = 0


class Sampler(ABC):
    """Turns requests into completions. `RolloutEngine` starts, syncs, pauses and stops it.

    Attributes:
        remote: Whether it computes with a copy of the weights and kernels of its own.
        ratio_cap: If set, the update weights each token by its ratio of trainer to sampler, truncated at this value.
        overlap: Whether it samples the next step during the update.
        context_length: The most tokens in a prompt and its completion. A server may allow fewer than the model.
    """

    remote = overlap = False
    ratio_cap: float | None = None
    context_length: int
    policy: Policy

    @property
    def largest_gap(self) -> float:
        """The largest `train/logprob_gap` that rounding explains."""
        return rounding_gap(self.policy)

    def check(self, all_weights: bool = False, gpus: Sequence[int] = ()) -> None:  # noqa: B027 (optional)
        """Refuse what can be refused before the model is loaded. `gpus` are the trainer's."""

    def start(self, policy: Policy, context: SamplerContext) -> None:
        self.policy, self._context, self.context_length = policy, context, policy.context_length

    def sync(self, changed: bool = True) -> None:  # noqa: B027
        """Get ready to sample from the policy's weights, which may have `changed` since the last call."""

    @abstractmethod
    def sample(self, requests: Sequence[Request], sampling: Sampling, tick: Tick) -> list[Completion]: ...

    def play(self, players: Sequence[Player], sampling: Sampling, tick: Tick) -> list[Completion]:
        """Play episodes. A batch is sampled when all have asked, so it never depends on who was quickest."""
        asked: dict[int, tuple[Request, asyncio.Future[Completion]]] = {}
        playing, progress = set(range(len(players))), [0.0]

        def report(done: float) -> None:
            progress[0] = done
            tick(done)

        async def sample_if_all_have_asked() -> None:
            if asked and len(asked) == len(playing):
                waiting = sorted(asked, key=lambda index: (-asked[index][0].turn, index))
                count = self.at_once([asked[index][0] for index in waiting], sampling)
                requests, futures = zip(*map(asked.pop, waiting[:count]), strict=True)
                replies = await in_waiting_thread(partial(self.sample, requests, sampling, report))
                for future, reply in zip(futures, replies, strict=True):
                    future.set_result(reply)

        async def generate(index: int, request: Request) -> Completion:
            asked[index] = request, (future := asyncio.get_running_loop().create_future())
            await sample_if_all_have_asked()
            return await future

        async def play(index: int) -> Completion:
            episode = await players[index](partial(generate, index))
            playing.remove(index)
            await sample_if_all_have_asked()
            return episode

        jobs = [partial(play, index) for index in playing]
        return wait_for(in_parallel(jobs, len(jobs)), lambda: tick(progress[0]))

    def at_once(self, requests: Sequence[Request], sampling: Sampling) -> int:
        """How many of the first requests `play` samples together. The others wait for these episodes to go on."""
        return len(requests)

    def pause(self) -> None:  # noqa: B027
        """Leave the device to the update, until the next `sync`."""

    def stop(self) -> None:
        """Free all that `start` took, even if that failed half-way."""
        vars(self).pop("policy", None)


def rounding_gap(policy: Policy, served_in: str | None = None) -> float:
    """The largest mean gap in nats between the policy and its sampler, or a server: some ten times what is seen."""
    if getattr(policy.base.config, "quantization_config", None) is not None:
        return 1.0
    if {served_in or "float32", policy.settings.dtype} != {"float32"}:
        return 0.25
    return 0.0005 if served_in is None and policy.device.type == "cpu" else 0.005  # a GPU may round products to TF32


def text_of(prompter: Prompter, tokens: Sequence[int], stops: Sequence[str]) -> tuple[str, bool]:
    """The text before the end token or the first stop string, and whether the tokens have either."""
    ended = tokens[-1] in prompter.stop_ids
    text = prompter.decode(tokens[:-1] if ended else tokens)
    cut = min((text.index(stop) for stop in stops if stop in text), default=None)
    return text[:cut], ended or cut is not None
