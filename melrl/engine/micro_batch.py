"""The sequences of one forward pass, what was scored for them ahead of it, and their loss."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import torch
from torch import Tensor

from melrl.engine.teachers import Score
from melrl.errors import require
from melrl.objectives import LogProbs, Sample, Teacher, Term
from melrl.policy.backend import Continuation
from melrl.policy.readout import Details, Scores

LOGPROB_GAP, RATIO_CLIPPED = "train/logprob_gap", "train/sampler_ratio_clipped"


class TermShare(NamedTuple):
    """One term's claim on a sequence. Several terms share one forward pass."""

    term: Term
    sample: Sample
    share: float


class Measured(NamedTuple):
    name: str
    total: Tensor
    tokens: int


@dataclass(eq=False)
class MicroBatch:
    """The sequences of one forward pass. Scores taken ahead of it are kept only on the rank that trains on it."""

    uses: dict[Continuation, list[TermShare]]
    old: list[Tensor] | None = None
    reference: list[Tensor] | None = None
    top_ids: list[Tensor] | None = None  # [tokens, top_k]
    taught: dict[tuple[Teacher, int, Continuation], Scores] = field(default_factory=dict)
    done: set[object] = field(default_factory=set)  # which of those have been scored, as every rank knows

    def needs(self, flag: str) -> bool:
        return any(getattr(use.term.loss, flag) for uses in self.uses.values() for use in uses)

    @property
    def teachers(self) -> list[Teacher]:
        return list(dict.fromkeys(use.term.teacher for uses in self.uses.values() for use in uses if use.term.teacher))

    @property
    def trained_tokens(self) -> int:
        """A sample counts once, however many terms use it."""
        return sum(sum({id(use.sample): use.sample.length for use in uses}.values()) for uses in self.uses.values())

    def teacher_inputs(self, teacher: Teacher) -> list[tuple[int, Continuation]]:
        """Each sequence that this teacher scores: its index here, and its tokens after the teacher's prompt."""
        rows = enumerate(self.uses.items())
        found = (
            (at, _as_taught(item, use)) for at, (item, uses) in rows for use in uses if use.term.teacher == teacher
        )
        return list(dict.fromkeys(found))

    def ask(self, teacher: Teacher, score: Score) -> None:
        """Store the teacher's scores, on the CPU, since a step's can be gigabytes."""
        inputs = self.teacher_inputs(teacher)
        ids = torch.cat([self.top_ids[at] for at, _ in inputs]) if teacher.top_k and self.top_ids else None
        for (at, item), scores in zip(inputs, _scores(score, [item for _, item in inputs], False, ids), strict=True):
            self.taught[teacher, at, item] = Scores(
                scores.sampled.cpu(), None, None if ids is None else cast(Tensor, scores.top).cpu()
            )

    def loss(self, score: Score, ratio_cap: float | None, sampled_at: float | None) -> tuple[Tensor, list[Measured]]:
        """The loss and its metrics. `sampled_at` is the sampler's temperature, until the weights have moved."""
        ids = torch.cat(self.top_ids) if self.top_ids else None
        scored = _scores(score, list(self.uses), self.needs("uses_entropy"), ids)
        self.old = self.old or [scores.sampled.detach() for scores in scored]
        losses, measured = [], list[Measured]()
        for at, (item, uses) in enumerate(self.uses.items()):
            for use in uses:
                term, sample, logprobs = use.term, use.sample, self._logprobs(at, item, use, scored[at])
                advantage = _unmasked(sample, logprobs.new.new_tensor(sample.advantage).expand(len(item.target)))
                by_token = _token_losses(term, logprobs, advantage)
                measured += _token_metrics(term, logprobs, advantage, by_token)
                if ratio_cap is not None and logprobs.sampler is not None and _is_weighted(term):
                    ratios = (logprobs.old - logprobs.sampler).exp()
                    by_token = by_token * ratios.clamp(max=ratio_cap)
                    measured.append(Measured(RATIO_CLIPPED, (ratios > ratio_cap).sum(), sample.length))
                losses.append(by_token.sum() * use.share)
            sampled = next((use.sample for use in uses if len(use.sample.sampler_logprobs)), None)
            if sampled and item.temperature == sampled_at:
                gap = _unmasked(sampled, self.old[at] - self.old[at].new_tensor(sampled.sampler_logprobs))
                measured.append(Measured(LOGPROB_GAP, gap.abs().sum(), len(gap)))
        return torch.stack(losses).sum(), measured

    def _logprobs(self, at: int, item: Continuation, use: TermShare, scores: Scores) -> LogProbs:
        assert self.old is not None
        sample, teacher, new = use.sample, use.term.teacher, scores.sampled
        taught = self.taught[teacher, at, _as_taught(item, use)] if teacher else None
        parts = {
            "new": new,
            "old": self.old[at],
            "reference": self.reference[at] if self.reference else None,
            "sampler": new.new_tensor(sample.sampler_logprobs) if len(sample.sampler_logprobs) else None,
            "entropy": scores.entropy,
            "teacher": taught and taught.sampled,
            "top": scores.top if teacher and teacher.top_k else None,
            "teacher_top": taught and taught.top,
        }
        present = {name: _unmasked(sample, part.to(new.device)) for name, part in parts.items() if part is not None}
        return LogProbs(**present)


def _scores(score: Score, items: list[Continuation], entropy: bool, ids: Tensor | None) -> list[Scores]:
    if not entropy and ids is None:
        return [Scores(values, None, None) for values in score(items, None)]
    details = Details(entropy, ids)
    return list(map(details.unpack, score(items, details)))


def _as_taught(item: Continuation, use: TermShare) -> Continuation:
    return item._replace(prompt=use.sample.teacher_prompt or item.prompt)


def _is_weighted(term: Term) -> bool:
    return term.loss.policy_gradient and term.loss.at_sampling_temperature


def _unmasked(sample: Sample, values: Tensor) -> Tensor:
    return values if sample.mask is None else values[torch.tensor(sample.mask, dtype=torch.bool, device=values.device)]


def _token_losses(term: Term, logprobs: LogProbs, advantage: Tensor) -> Tensor:
    losses, name = term.loss(logprobs, advantage), type(term.loss).__name__
    require(losses.shape == advantage.shape, f"{name} must return one loss for each token, not shape {losses.shape}.")
    require(losses.requires_grad, f"{name} has no gradient: it must depend on logprobs.new.")
    return losses


def _token_metrics(term: Term, logprobs: LogProbs, advantage: Tensor, losses: Tensor) -> Iterator[Measured]:
    with torch.no_grad():
        metrics = {**term.loss.token_metrics(logprobs, advantage), **({term.metric: losses} if term.metric else {})}
    for name, values in metrics.items():
        by_token = isinstance(values, Tensor) and values.shape == advantage.shape
        require(by_token, f"{type(term.loss).__name__}'s metric {name} must be a tensor with a value for each token.")
        yield Measured(name, values.detach().float().sum(), len(advantage))
