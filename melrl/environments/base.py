"""The interface of an environment, and the settings that go with one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from melrl import limits
from melrl.errors import require
from melrl.records import Problem

MAX_TURNS = 10  # unless a source or the data sets it
STEP_TIMEOUT, STEP_CONCURRENCY = 300.0, 64


class Environment(ABC):
    """Answers the replies of one episode, which gets an instance of its own. Any method may be async."""

    def reset(self, problem: Problem) -> Any:  # noqa: B027 (optional, like `close`)
        """Begin the episode. It may return the opening message, in place of the problem's question."""

    @abstractmethod
    def step(self, reply: str) -> Any:
        """Answer a reply, given without its thinking.

        Returns:
            The next message, as text or as a list of messages with roles. Or a `Verdict`, which ends the episode with
            that grade. Or None, which ends it and leaves the last reply to the reward.
        """

    def close(self) -> Any:  # noqa: B027
        """Free what the episode holds. It runs however the episode ends."""


# A config names a class with its arguments, which the parser's `Environment` stands for. It then arrives as a partial.
MakeEnvironment = Environment | Callable[[], Any]
Tools = list[Callable[..., Any]]


def check_settings(key: str, environment: object, tools: object, max_turns: int | None) -> None:
    require(
        environment is None or (callable(environment) and not isinstance(environment, Environment)),
        f"{key}environment makes a new environment for each episode. Give its class, as in environment=Guess, or "
        f"functools.partial(Guess, ...), not {environment!r:.80}.",
    )
    require(
        tools is None or (isinstance(tools, Sequence) and all(map(callable, tools))),
        f"{key}tools is a list of functions, not {tools!r:.80}.",
    )
    if max_turns is not None:
        limits.require_within(f"{key}max_turns", max_turns, 1, limits.TURNS)
