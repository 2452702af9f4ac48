"""REINFORCE++ (Hu et al., 2025, arXiv 2501.03262)."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from melrl.objectives.advantages import standardized
from melrl.objectives.base import Actor, Objective, Plan
from melrl.objectives.losses import ClippedLoss, check_settings
from melrl.objectives.terms import Sample, Term
from melrl.records import Completion, Group


@dataclass
class ReinforcePlusPlus(Objective):
    """A clipped policy gradient on each token's return, standardised over all tokens of the batch.

    Args:
        clip: A token's ratio to the sampling policy is clipped to 1 +- clip.
        kl_weight: A token's return loses this much of the log-ratio to the reference, summed from there to the end.
    """

    clip: float = 0.2
    kl_weight: float = 0.0

    def __post_init__(self) -> None:
        check_settings(self.clip, self.kl_weight)

    def plan(self, groups: Sequence[Group], actor: Actor) -> Plan:
        completions = [completion for group in groups for completion in group.completions]
        returns = [torch.full([len(completion.tokens)], completion.reward) for completion in completions]
        metrics = {}
        if self.kl_weight and completions:
            with actor.phase("reference"):
                pairs = zip(actor.logprobs(completions), actor.logprobs(completions, reference=True), strict=True)
            kls = [policy - reference for policy, reference in pairs]
            returns = [r - self.kl_weight * kl.flip(0).cumsum(0).flip(0) for r, kl in zip(returns, kls, strict=True)]
            metrics["train/kl"] = torch.cat(kls)[_masks(completions)].mean().item()
        advantages = iter(standardized(torch.cat(returns)[_masks(completions)].tolist()) if completions else ())
        samples = [
            [Sample.of(c, [next(advantages) if written else 0.0 for written in c.mask]) for c in group.completions]
            for group in groups
        ]
        return Plan([Term(samples, ClippedLoss(self.clip, self.clip), per="token")], metrics)


def _masks(completions: Sequence[Completion]) -> torch.Tensor:
    return torch.tensor([written for completion in completions for written in completion.mask], dtype=torch.bool)
