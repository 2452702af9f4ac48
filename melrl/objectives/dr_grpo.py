"""Dr. GRPO (Liu et al., 2025, arXiv 2503.20783)."""

from dataclasses import dataclass

from melrl.objectives.advantages import centered
from melrl.objectives.base import Actor
from melrl.objectives.grpo import GRPO
from melrl.objectives.terms import Sample
from melrl.records import Group


@dataclass
class DrGRPO(GRPO):
    """GRPO that divides neither by the group's deviation nor by the completion's length, but by the length cap."""

    def samples(self, group: Group, actor: Actor) -> list[Sample]:
        return [
            Sample.of(completion, advantage, weight=completion.length / actor.max_new_tokens)
            for completion, advantage in zip(group.completions, centered(group.rewards), strict=True)
        ]
