"""Turning a plan's terms into gradients and optimiser steps."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from melrl.engine.micro_batch import LOGPROB_GAP, RATIO_CLIPPED, MicroBatch, Use
from melrl.engine.monitor import Monitor
from melrl.engine.ranks import Ranks
from melrl.engine.settings import Optimization
from melrl.engine.teachers import Score, Teachers
from melrl.errors import require
from melrl.objectives.terms import Term
from melrl.policy.backend import PADDING, Continuation
from melrl.policy.memory import naming_the_budget, release_memory
from melrl.policy.policy import Policy
from melrl.policy.readout import Likeliest
from melrl.policy.sharding import whole

logger = logging.getLogger("melrl")

OUT_OF_MEMORY = "lower model.compute.micro_batch_tokens, or set model.compute.gradient_checkpointing"


@dataclass
class Update:
    """One step's updates.

    Attributes:
        backpropagate: Adds a micro-batch's gradient to the parameters.
        ratio_cap: If set, a policy gradient weights each token by min(old policy / sampler, this).
        teachers: Those of earlier steps, if there were any.
        check_gap: Gets `train/logprob_gap` while the weights are still the sampler's, and may raise.
        trained_tokens: Target tokens that got a gradient, once for each pass.
    """

    policy: Policy
    temperature: float
    ranks: Ranks = field(default_factory=Ranks)
    monitor: Monitor = field(default_factory=Monitor)
    backpropagate: Callable[[Tensor], object] = Tensor.backward
    ratio_cap: float | None = None
    teachers: Teachers | None = None
    check_gap: Callable[[float], None] = lambda _: None

    def __post_init__(self) -> None:
        self.trained_tokens = 0
        self._teachers = self.teachers or Teachers(self.policy)
        self._parameters = list(self.policy.parameters.values())
        self._per_token: defaultdict[str, list[tuple[float, int]]] = defaultdict(list)
        self._weights_moved = False

    def run(
        self, terms: Sequence[Term], group_count: int, settings: Optimization, apply: Callable[[bool], None]
    ) -> dict[str, float | None]:
        """`apply(last)` steps the optimiser and clears the gradients. Its last call may find no gradient."""
        parts = np.array_split(np.arange(group_count), min(settings.minibatches, max(1, group_count)))
        minibatches = [batches for part in parts if (batches := self.micro_batches(terms, part.tolist()))]
        self._teachers.prepare(term.teacher for term in terms if term.teacher)
        for batches in minibatches:
            self._ask_teachers(batches)
        for batches in minibatches[1:]:  # the first one's own forward pass is its old policy
            self._score_ahead(batches, "old", self.policy.logprobs, always=self.ratio_cap is not None)
        updates, losses, norms, applied_last = minibatches * settings.passes, [], [], False
        for number, batches in enumerate(updates, start=1):
            loss = self.backward(batches)
            if not self._weights_moved and LOGPROB_GAP in self._per_token:
                self.check_gap(self._token_means()[LOGPROB_GAP])
            norm = self._clip(settings.max_grad_norm)
            if np.isfinite([loss, norm]).all():
                self._weights_moved, applied_last = True, number == len(updates)
                apply(applied_last)
                self.policy.refresh()
                losses.append(loss)
                norms.append(norm)
            else:
                logger.warning("An update was skipped: its loss is %g, and its gradient norm %g.", loss, norm)
                for parameter in self._parameters:
                    parameter.grad = None
        if not applied_last:
            apply(True)
        self._teachers.follow_the_policy()
        if minibatches:
            release_memory(self.policy.device)
        nothing = None if minibatches else 0.0
        return {
            "train/loss": fmean(losses) if losses else nothing,
            "train/grad_norm": fmean(norms) if norms else nothing,
            "train/skipped_updates": len(updates) - len(losses),
            **dict.fromkeys([LOGPROB_GAP, *(term.metric for term in terms if term.metric)]),
            **dict.fromkeys([] if self.ratio_cap is None else [RATIO_CLIPPED]),
            **self._token_means(),
        }

    def _token_means(self) -> dict[str, float]:
        return {name: sum(s for s, _ in sums) / sum(n for _, n in sums) for name, sums in self._per_token.items()}

    def micro_batches(self, terms: Sequence[Term], groups: Sequence[int]) -> list[MicroBatch]:
        """All ranks' micro-batches for the mini-batch of these groups."""
        uses: defaultdict[Continuation, list[Use]] = defaultdict(list)
        for term in terms:
            temperature = self.temperature if term.loss.at_sampling_temperature else 1.0
            for sample, share in term.shares(groups):
                require(self.policy.fits(sample.prompt, len(sample.target)), "A Sample exceeds the model's context.")
                uses[Continuation(sample.prompt, sample.target, temperature)].append(Use(term, sample, share))
        return [MicroBatch({item: uses[item] for item in batch}) for batch in self.policy.micro_batches(list(uses))]

    def backward(self, batches: Sequence[MicroBatch]) -> float:
        """Leave the mini-batch's gradient on the parameters, on every rank, and return its loss."""

        sampled_at = None if self._weights_moved else self.temperature
        loss_of = partial(MicroBatch.loss, score=self.policy.logprobs, ratio_cap=self.ratio_cap, sampled_at=sampled_at)

        def work(batch: MicroBatch | None) -> tuple[float, list[tuple[str, float, int]]]:
            with naming_the_budget("training", OUT_OF_MEMORY), torch.enable_grad():
                loss, sums = (0 * self.policy.logprobs(PADDING)[0].sum(), []) if batch is None else loss_of(batch)
                self.backpropagate(loss)
            return loss.item(), [(name, value.item(), tokens) for name, value, tokens in sums]

        # The reference sees the same micro-batches as the policy, so equal weights give a KL of exactly 0.
        self._score_ahead(batches, "reference", self.policy.reference_logprobs)
        self._ask_teachers(batches)
        results = self.ranks.each(work, batches, self._progress, self.policy.sharded)
        self.ranks.sum_gradients(self._parameters)
        for name, value, tokens in (entry for _, measured in results for entry in measured):
            self._per_token[name].append((value, tokens))
        self.trained_tokens += sum(batch.trained_tokens for batch in batches)
        return sum(total for total, _ in results)

    @property
    def _progress(self) -> Callable[[float], None]:
        """Once the weights have moved, the step must be finished before the run can stop."""
        return self.monitor.report if self._weights_moved else self.monitor.tick

    def _clip(self, max_norm: float | None) -> float:
        """Gives the norm before clipping, over the shards of all ranks."""
        norm = torch.nn.utils.get_total_norm([each.grad for each in self._parameters if each.grad is not None])
        if max_norm is not None:
            torch.nn.utils.clip_grads_with_norm_(self._parameters, max_norm, norm)
        return whole(norm).item()

    def _score_ahead(
        self,
        batches: Sequence[MicroBatch],
        kind: Literal["old", "reference"],
        score: Score,
        always: bool = False,
    ) -> None:
        wanted = [batch for batch in batches if always or batch.needs(f"uses_{kind}")]
        self._ahead(batches, wanted, kind, score, lambda batch: setattr(batch, kind, score(list(batch.uses), None)))

    def _ask_teachers(self, batches: Sequence[MicroBatch]) -> None:
        """A top k is the policy's, so it takes a pass of its own to tell the teachers which tokens those are."""
        policy, teachers = self.policy, self._teachers
        pending = dict.fromkeys(each for batch in batches for each in batch.teachers if each not in batch.done)
        teachers.prepare(pending)
        likeliest = Likeliest(max((teacher.top_k for teacher in pending), default=0), teachers.shared_vocabulary)

        def choose(batch: MicroBatch) -> None:
            batch.top_ids = [ids.cpu() for ids in policy.logprobs(list(batch.uses), likeliest)]

        with_top = [batch for batch in batches if any(teacher.top_k for teacher in batch.teachers)]
        self._ahead(batches, with_top, "top", policy.logprobs, choose)
        for teacher in pending:
            taught = [batch for batch in batches if teacher in batch.teachers]
            for _, item in (lesson for batch in taught for lesson in batch.lessons(teacher)):
                teachers.require_readable(teacher, item)
            with teachers.scoring(teacher) as score:
                self._ahead(batches, taught, teacher, score, partial(MicroBatch.ask, teacher=teacher, score=score))

    @torch.no_grad()
    def _ahead(
        self,
        batches: Sequence[MicroBatch],
        wanted: Sequence[MicroBatch],
        what: object,
        score: Score,
        keep: Callable[[MicroBatch], None],
    ) -> None:
        """Call `keep`, which makes one pass of `score`, once for each wanted one, on the rank that will train on it."""
        chosen = {batch for batch in wanted if what not in batch.done}

        def work(batch: MicroBatch | None) -> None:
            with naming_the_budget("training", OUT_OF_MEMORY):
                if batch is not None and batch in chosen:
                    keep(batch)
                elif self.policy.sharded:
                    score(PADDING, None)

        if chosen:
            self.ranks.each(work, batches, self._progress, self.policy.sharded)
        for batch in chosen:
            batch.done.add(what)
