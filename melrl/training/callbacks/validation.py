"""Scoring what `validation_step` returns: at the start, at each interval, and at the end."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping

from melrl.engine.rollouts import Attempts
from melrl.engine.settings import Evaluation
from melrl.errors import require
from melrl.records import Group
from melrl.training.callbacks.metrics import AvgAtK, PassAtK
from melrl.training.logs import as_float64_tensors
from melrl.training.typed import PolicyModule, RolloutDataModule, Trainer


class Validation(Callback):
    def on_sanity_check_start(self, trainer: Trainer, module: PolicyModule) -> None:
        """Makes the sanity pass a full validation, which loggers and callbacks then see."""
        trainer.validating = True
        self._strict = [each for each in trainer.callbacks if isinstance(each, EarlyStopping) and each.strict]
        for stopper in self._strict:  # it may monitor a training metric, and there is none yet
            stopper.strict = False

    def on_sanity_check_end(self, trainer: Trainer, module: PolicyModule) -> None:
        for stopper in self._strict:
            stopper.strict = True

    def on_train_batch_end(self, trainer: Trainer, module: PolicyModule, *_: Any) -> None:
        """Ask for a stop after the last step, since only then does Lightning validate off the interval."""
        trainer.should_stop = is_last_step(trainer, module.counters.step)

    def on_validation_batch_end(self, trainer: Trainer, module: PolicyModule, outputs: Any, *_: Any) -> None:
        require(isinstance(outputs, Mapping), "validation_step must return what super().validation_step does.")
        scores = {name: _scores(outputs[name], trainer.datamodule.evaluation) for name in trainer.datamodule.benchmarks}
        scores["average"] = {key: fmean(each[key] for each in scores.values()) for key in next(iter(scores.values()))}
        module.counters = replace(module.counters, validated_step=module.counters.step)
        metrics = {f"val/{name}/{key}": value for name in scores for key, value in scores[name].items()}
        # The next step samples from the weights that were just sent, so their sync is that step's.
        metrics["time/validation"] = sum(module.engine.monitor.take_times(but="sync").values())
        # Lightning wants them reduced over the ranks, which all agree. Their maximum, unlike their mean, is exact.
        module.log_dict(
            as_float64_tensors(metrics | module.counters.metrics(), module.device), reduce_fx="max", sync_dist=True
        )


def is_last_step(trainer: Trainer, step: int) -> bool:
    return bool(trainer.should_stop or 0 <= trainer.max_steps <= step)


def score_names(data: RolloutDataModule) -> list[str]:
    benchmarks = [*data.benchmarks, "average"] if data.benchmarks else []
    scores = ("pass@1", *_sampled_metrics(data.evaluation), "finished", "reward")
    return [f"val/{name}/{score}" for name in benchmarks for score in scores]


def _sampled_metrics(evaluation: Evaluation) -> dict[str, AvgAtK]:
    if not evaluation.samples:
        return {}
    passes = {f"pass@{k}": PassAtK(k) for k in sorted({*evaluation.pass_at, evaluation.samples})}
    return {f"avg@{evaluation.samples}": AvgAtK(), **passes}


def _scores(attempts: Attempts, evaluation: Evaluation) -> dict[str, float]:
    def measure(metric: AvgAtK, groups: Sequence[Group], flag: str = "correct") -> float:
        metric.update(torch.tensor([[getattr(c, flag) for c in group.completions] for group in groups]))
        return metric.compute().item()

    return {
        "pass@1": measure(AvgAtK(), attempts.greedy),
        **{name: measure(metric, attempts.sampled) for name, metric in _sampled_metrics(evaluation).items()},
        "finished": measure(AvgAtK(), attempts.greedy, "finished"),
        "reward": fmean(reward for group in attempts.greedy for reward in group.rewards),
    }
