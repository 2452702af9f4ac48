"""Advice for a run that has nothing to learn from."""

import logging
from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Callback

from melrl.objectives import MEL, RFT, SDPO
from melrl.objectives.base import teachers_of, with_parts
from melrl.records import Group
from melrl.training.data import Rollouts
from melrl.training.typed import PolicyModule, Trainer

logger = logging.getLogger("melrl")

STEPS_TO_WARN = 5


class StallWarning(Callback):
    steps = 0
    _told_of_threshold = False

    def on_train_batch_end(
        self, trainer: Trainer, module: PolicyModule, outputs: Any, batch: Rollouts, batch_idx: int
    ) -> None:
        self._check_threshold(module, batch.groups)
        has_signal = any(group.mixed or len(set(group.rewards)) > 1 for group in batch.groups)
        has_signal &= batch.result.metrics["train/groups"] != 0
        lack = "No group has had both a right and a wrong rollout"
        if all(part.min_group_size == 1 for part in with_parts(module.objective)) or teachers_of(module.objective):
            has_signal = batch.result.metrics["train/grad_norm"] != 0  # it may learn from groups of one kind
            lack = "The gradient has been zero"
        self.steps = 0 if has_signal else self.steps + 1
        if self.steps and self.steps % STEPS_TO_WARN == 0:
            advice = (
                "Try harder problems, or a higher data.temperature."
                if any(group.right for group in batch.groups)
                else "If train/finished is low, raise data.max_new_tokens. If train/no_answer is high, try another "
                "data.reward.answer_format. Otherwise try easier problems, a larger model or a larger data.group_size."
            )
            logger.warning("%s for %d steps, so there is nothing to learn from. %s", lack, self.steps, advice)

    def _check_threshold(self, module: PolicyModule, groups: Sequence[Group]) -> None:
        """Warn if a reward ranks the rollouts but calls all or none right, which MEL, RFT and SDPO cannot use."""
        names = [type(part).__name__ for part in with_parts(module.objective) if isinstance(part, MEL | RFT | SDPO)]
        all_alike = len({each.correct for group in groups for each in group.completions}) == 1
        if names and all_alike and any(group.varied for group in groups) and not self._told_of_threshold:
            self._told_of_threshold = True
            logger.warning(
                "The rewards differ, but %s rollout counts as right, so %s cannot tell the better ones from the worse. "
                "Set the reward's `threshold`, as with --data.reward.threshold, to a score that only some reach.",
                "every" if groups[0].right else "no",
                names[0],
            )
