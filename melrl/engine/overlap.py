"""The next step's rollouts, which a server samples while the policy is updated."""

import signal
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from typing import NamedTuple

import msgspec

from melrl.awaiting import POLL_SECONDS
from melrl.engine.actor import Episodes, PolicyActor
from melrl.engine.monitor import Monitor
from melrl.problems.problem_set import digest
from melrl.records import Problem


class Ahead(NamedTuple):
    """Episodes that wait for their step, which grades them. `key` tells what was asked for."""

    key: str
    episodes: list[Episodes]

    def to_bytes(self) -> bytes:
        return msgspec.msgpack.encode(self, enc_hook=str)

    @classmethod
    def from_bytes(cls, saved: bytes) -> "Ahead":
        return msgspec.msgpack.decode(saved, type=cls)


def key_of(actor: PolicyActor, problems: Sequence[Problem]) -> str:
    """A hash of what decides a step's rollouts, weights aside, since a resume may change any of it."""
    posed = [(problem.id, problem.answer, actor.encode(actor.prompt(problem))) for problem in problems]
    return digest(repr([actor.seed, actor.step, actor.group_size, actor.max_new_tokens, actor.temperature, posed]))


class InFlight:
    """Plays this rank's share of the episodes on a thread. The ranks meet only in `collect`."""

    def __init__(self, actor: PolicyActor, problems: Sequence[Problem]) -> None:
        self._actor, self._key, self._indices = actor, key_of(actor, problems), range(len(problems))
        self._monitor, self._done = Monitor(), 0.0
        self._monitor.listener = lambda _, done: setattr(self, "_done", done)
        play = replace(actor, monitor=self._monitor).rollout_player(problems)
        self._thread = ThreadPoolExecutor(1, "melrl-overlap")
        self._future = self._thread.submit(play, actor.ranks.mine(self._indices))

    def collect(self) -> Ahead:
        def mine(_: Sequence[int]) -> list[Episodes]:
            while not wait([self._future], POLL_SECONDS).done:
                self._actor.monitor.tick(self._done)
            self._actor.monitor.tick(1.0)  # a step with no wait and no gradient has no other place to stop
            return self._future.result()

        return Ahead(self._key, self._actor.ranks.map(mine, self._indices))

    def close(self) -> None:
        """Abandon whatever is left, and wait until its environments are closed."""
        self._monitor.stop_signal = signal.SIGTERM
        self._thread.shutdown()
