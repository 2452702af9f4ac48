"""Problems that are made or chosen as a run goes on."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from random import Random
from typing import Any

from melrl.records import Group, Problem
from melrl.rewards import Reward


class Curriculum(ABC):
    """Hands out problems, and sees how they went. Every rank has a copy, and makes the same calls.

    Attributes:
        name: The set's name in metrics. By default, the class's.
        default_reward: What grades its problems, in place of data.reward.
    """

    name: str = ""
    default_reward: Reward | None = None

    def __str__(self) -> str:
        return self.name or type(self).__name__

    @abstractmethod
    def draw(self, count: int, random: Random) -> Sequence[Problem]:
        """`count` problems. `random` is the only source of random numbers that a resume repeats."""

    def observe(self, groups: Sequence[Group]) -> None:  # noqa: B027 (optional, like the methods below)
        """See a step's graded groups of its own problems, before the next step's are drawn."""

    def metrics(self) -> Mapping[str, float | None]:
        """Values to log for a step, before it is observed, as `train/curriculum/<name>/<key>`."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """Plain values and tensors, for a checkpoint. Without it, the plain attributes that change are saved."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:  # noqa: B027
        """Take what `state_dict` gave."""
