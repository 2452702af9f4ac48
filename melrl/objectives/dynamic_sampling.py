"""DAPO's dynamic sampling (Yu et al., 2025, arXiv 2503.14476), for any objective."""

from collections.abc import Sequence

from melrl import limits
from melrl.objectives.base import Actor, Objective, Plan
from melrl.objectives.grpo import GRPO
from melrl.records import Group


def refill(groups: Sequence[Group], actor: Actor, max_refills: int) -> list[Group]:
    """As many varied groups as the batch had groups, or those that were found when the refills ran out."""
    varied = [group for group in groups if group.varied]
    with actor.phase("refill"):
        for _ in range(max_refills):
            if len(varied) < len(groups):
                varied += [group for group in actor.attempt(actor.draw(len(groups))) if group.varied]
    return varied[: len(groups)]


class DynamicSampling(Objective):
    """Replaces groups whose deciding rewards are all equal with groups of new problems where they differ.

    Args:
        base: The objective that learns from the refilled batch. By default, GRPO.
        max_refills: The most further batches of problems that a step rolls out.
    """

    min_group_size = 2

    def __init__(self, base: Objective | None = None, max_refills: int = 3) -> None:
        limits.require_within("max_refills", max_refills, 0, limits.REFILLS)
        self.base = base or GRPO()
        self.max_refills = max_refills

    def select(self, groups: Sequence[Group], actor: Actor) -> Sequence[Group]:
        return self.base.select(refill(groups, actor, self.max_refills), actor)

    def plan(self, groups: Sequence[Group], actor: Actor) -> Plan:
        return self.base.plan(groups, actor)
