"""Saying what has gone wrong, once, at the step where it shows."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
from lightning.pytorch import Callback

from melrl.objectives import ERL, MEL, RFT, SDPO
from melrl.objectives.base import with_parts
from melrl.records import Group
from melrl.report.health import Finding, findings
from melrl.runs import Run, layout
from melrl.runs.reader import comparable_metrics
from melrl.training.data import Rollouts
from melrl.training.typed import PolicyModule, Trainer

logger = logging.getLogger("melrl")


class Warnings(Callback):
    _told_of_threshold = False

    def on_fit_start(self, trainer: Trainer, module: PolicyModule) -> None:
        """Take up a resumed run's log, whose findings have been said."""
        folder = module.run_folder() if module.counters.step else None
        logged = comparable_metrics(Run(folder)) if folder and layout.is_run(folder) else pd.DataFrame()
        self._rows: dict[int, dict[str, Any]] = logged.to_dict("index")
        self._said = {finding.check for finding in self._findings(trainer)}

    def on_train_batch_end(
        self, trainer: Trainer, module: PolicyModule, outputs: Any, batch: Rollouts, batch_idx: int
    ) -> None:
        self._check_threshold(module, batch.groups)
        self._add(trainer, module.counters.step, batch.result.metrics)

    def on_validation_end(self, trainer: Trainer, module: PolicyModule) -> None:
        if trainer.state.fn == "fit":
            scores = {name: float(value) for name, value in trainer.callback_metrics.items() if name.startswith("val/")}
            self._add(trainer, module.counters.step, scores)

    def _add(self, trainer: Trainer, step: int, metrics: Mapping[str, Any]) -> None:
        self._rows[step] = {**self._rows.get(step, {}), **metrics}
        for finding in self._findings(trainer):
            if finding.check not in self._said:
                self._said.add(finding.check)
                logger.warning("%s", finding.text)

    def _findings(self, trainer: Trainer) -> list[Finding]:
        sizes = {name: len(problems) for name, problems in trainer.datamodule.benchmarks.items()}
        checks = self._rows and trainer.is_global_zero
        return findings(pd.DataFrame.from_dict(self._rows, orient="index"), sizes) if checks else []

    def _check_threshold(self, module: PolicyModule, groups: Sequence[Group]) -> None:
        """Warn if a reward ranks the rollouts but calls all or none right, which is of no use to these objectives."""
        parts = with_parts(module.objective)
        names = [type(part).__name__ for part in parts if isinstance(part, ERL | MEL | RFT | SDPO)]
        all_alike = len({each.correct for group in groups for each in group.completions}) == 1
        if names and all_alike and any(group.varied for group in groups) and not self._told_of_threshold:
            self._told_of_threshold = True
            logger.warning(
                "The rewards differ, but %s rollout counts as right, so %s cannot tell the better ones from the worse. "
                "Set the reward's `threshold`, as with --data.reward.threshold, to a score that only some reach.",
                "every" if groups[0].right else "no",
                names[0],
            )
