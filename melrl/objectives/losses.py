"""The token losses that the shipped objectives share."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from melrl.errors import require
from melrl.objectives.teacher import Teacher
from melrl.objectives.terms import LogProbs, Loss

CLIP_FRACTION = "train/clip_fraction"


def check_settings(clip: float, kl_weight: float = 0.0) -> None:
    require(clip > 0, f"The objective's clip must be positive, not {clip}.")
    require(kl_weight >= 0, f"The objective's kl_weight must not be negative, and is {kl_weight}.")


@dataclass(frozen=True)
class ClippedLoss(Loss):
    """PPO's surrogate: -min(ratio * A, clip(ratio, 1 - low, 1 + high) * A)."""

    low: float = 0.2
    high: float = 0.2

    zero_without_advantage = True

    def __call__(self, logprobs: LogProbs, advantage: Tensor) -> Tensor:
        ratio = self.log_ratio(logprobs).exp()
        return -torch.minimum(ratio * advantage, ratio.clamp(1 - self.low, 1 + self.high) * advantage)

    def token_metrics(self, logprobs: LogProbs, advantage: Tensor) -> Mapping[str, Tensor]:
        ratio = self.log_ratio(logprobs).exp()
        return {CLIP_FRACTION: (ratio > 1 + self.high) & (advantage > 0) | (ratio < 1 - self.low) & (advantage < 0)}

    def log_ratio(self, logprobs: LogProbs) -> Tensor:
        return logprobs.new - logprobs.old


class KLLoss(Loss):
    """The k3 estimate of KL(policy || reference), which is never negative."""

    uses_old = uses_advantage = False
    uses_reference = True
    policy_gradient = False

    def __call__(self, logprobs: LogProbs, advantage: Tensor) -> Tensor:
        assert logprobs.reference is not None
        difference = logprobs.reference - logprobs.new
        return difference.expm1() - difference


class NLLLoss(Loss):
    """Supervised learning on the target, at temperature 1. It ignores the advantage."""

    uses_old = uses_advantage = False
    at_sampling_temperature = False

    def __call__(self, logprobs: LogProbs, advantage: Tensor) -> Tensor:
        return -logprobs.new


@dataclass(frozen=True)
class DistillationLoss(Loss):
    """A divergence of the student s from the term's teacher t, times min(ratio, ratio_cap). It ignores the advantage.

    With the teacher's `top_k`, that is (1 - alpha) KL(s || m) + alpha KL(t || m) for m = (1 - alpha) s + alpha t, where
    an alpha of 0 means KL(t || s), and 1 means KL(s || t). Without, it has the sampled token's gradient of KL(s || t).
    """

    alpha: float = 1.0
    ratio_cap: float = math.inf

    uses_advantage = False

    def __post_init__(self) -> None:
        require(0 <= self.alpha <= 1, f"The objective's alpha must be from 0 to 1, not {self.alpha}.")
        require(self.ratio_cap >= 1, f"The objective's ratio_cap must be at least 1, not {self.ratio_cap}.")

    def check_teacher(self, teacher: Teacher | None) -> None:
        require(teacher is not None, "DistillationLoss needs a Term with a teacher.")
        sampled = teacher is not None and not teacher.top_k
        require(not sampled or self.alpha == 1, f"With top_k=0, alpha must be 1, not {self.alpha}. Set one of them.")

    def __call__(self, logprobs: LogProbs, advantage: Tensor) -> Tensor:
        assert logprobs.teacher is not None
        ratio = (logprobs.new - logprobs.old).detach().exp().clamp(max=self.ratio_cap)
        if logprobs.top is None or logprobs.teacher_top is None:
            return ratio * (logprobs.new - logprobs.teacher).detach() * logprobs.new
        return ratio * self._divergence(logprobs.top, logprobs.teacher_top)

    def token_metrics(self, logprobs: LogProbs, advantage: Tensor) -> Mapping[str, Tensor]:
        assert logprobs.teacher is not None
        return {"train/teacher_kl": logprobs.new - logprobs.teacher}

    def _divergence(self, student: Tensor, teacher: Tensor) -> Tensor:
        if self.alpha in (0, 1):
            return _kl(student, teacher) if self.alpha else _kl(teacher, student)
        mixture = torch.logaddexp(student + math.log(1 - self.alpha), teacher + math.log(self.alpha))
        return (1 - self.alpha) * _kl(student, mixture) + self.alpha * _kl(teacher, mixture)


def _kl(first: Tensor, second: Tensor) -> Tensor:
    return (first.exp() * (first - second)).sum(-1)
