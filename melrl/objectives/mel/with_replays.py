"""A MEL that keeps the right replays, which the paper's pays for and throws away."""

from collections.abc import Sequence
from typing import Any

from melrl.errors import require
from melrl.objectives.base import Actor, unaided
from melrl.objectives.losses import NLLLoss
from melrl.objectives.mel.experience import MetaExperience
from melrl.objectives.mel.objective import MEL
from melrl.objectives.mel.validators import NoReplay
from melrl.objectives.terms import Term


class MELWithReplays(MEL):
    """MEL, plus supervised learning on each right replay, under the problem's usual prompt with no lesson.

    Args:
        replay_weight: The weight of that term.
    """

    def __init__(self, *, replay_weight: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require(replay_weight >= 0, f"MELWithReplays' replay_weight must not be negative, and is {replay_weight}.")
        require(not isinstance(self.validator, NoReplay), "With NoReplay there are no replays to learn from. Use MEL.")
        self.replay_weight = replay_weight

    def terms(self, experiences: Sequence[Sequence[MetaExperience]], actor: Actor) -> list[Term]:
        right = [
            [unaided(replay, each.problem, actor) for each in of_group for replay in each.completions if replay.correct]
            for of_group in experiences
        ]
        own = Term(right, NLLLoss(), weight=self.replay_weight, metric="mel/replay_nll")
        return [*super().terms(experiences, actor), own]
