"""DAPO (Yu et al., 2025, arXiv 2503.14476)."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from melrl import limits
from melrl.errors import require
from melrl.objectives.advantages import standardized
from melrl.objectives.base import Actor
from melrl.objectives.dynamic_sampling import refill
from melrl.objectives.grpo import GRPO
from melrl.objectives.losses import ClippedLoss
from melrl.objectives.terms import Sample, Term
from melrl.records import Completion, Group


@dataclass
class DAPO(GRPO):
    """GRPO with a higher upper clip, one mean over all tokens, an overlong penalty and dynamic sampling.

    Args:
        clip: The ratio is clipped below at 1 - clip.
        clip_high: The ratio is clipped above at 1 + clip_high.
        overlong_share: Over this last share of the length cap, a penalty grows from 0 to `overlong_penalty`.
        overlong_penalty: The paper takes 1 from rewards of -1 and 1, which is 0.5 on our rewards of 0 and 1.
        max_refills: The most further batches of problems that a step rolls out to find groups whose rewards differ.
    """

    clip_high: float = 0.28
    overlong_share: float = 0.2
    overlong_penalty: float = 0.5
    max_refills: int = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.clip_high > 0, f"The objective's clip_high must be positive, not {self.clip_high}.")
        require(0 <= self.overlong_share <= 1, f"overlong_share must be from 0 to 1, not {self.overlong_share}.")
        require(self.overlong_penalty >= 0, f"overlong_penalty must not be negative, and is {self.overlong_penalty}.")
        limits.require_within("max_refills", self.max_refills, 0, limits.REFILLS)

    def select(self, groups: Sequence[Group], actor: Actor) -> Sequence[Group]:
        return refill(groups, actor, self.max_refills)

    def samples(self, group: Group, actor: Actor) -> list[Sample]:
        rewards = [c.reward - self._penalty(c, actor.max_new_tokens) for c in group.completions]
        return list(map(Sample.of, group.completions, standardized(rewards)))

    def term(self, samples: list[list[Sample]]) -> Term:
        return Term(samples, ClippedLoss(self.clip, self.clip_high), per="token")

    def _penalty(self, completion: Completion, cap: int) -> float:
        """The cap is each reply's, so an episode pays for its longest."""
        length = max((len(list(run)) for written, run in groupby(completion.mask) if written), default=0)
        zone = self.overlong_share * cap
        return self.overlong_penalty * max(0.0, 1 - (cap - length) / zone) if zone else 0.0
