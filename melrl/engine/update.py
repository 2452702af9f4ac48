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

from melrl.engine.actor import PolicyActor
from melrl.engine.agreement import check_rollouts
from melrl.engine.micro_batch import LOGPROB_GAP, RATIO_CLIPPED, Measured, MicroBatch, TermShare
from melrl.engine.monitor import Monitor
from melrl.engine.settings import Optimization
from melrl.engine.teachers import Score, Teachers
from melrl.errors import require
from melrl.objectives.terms import Term
from melrl.policy.backend import PADDING, Continuation
from melrl.policy.memory import naming_the_budget, release_memory
from melrl.policy.policy import Policy
from melrl.policy.readout import Likeliest
from melrl.policy.sharding import whole
from melrl.ranks import Ranks
from melrl.records import Completion, Group

logger = logging.getLogger("melrl")

OUT_OF_MEMORY = "lower model.compute.micro_batch_tokens, or set model.compute.gradient_checkpointing"


@dataclass
class Update:
    """One step's updates.

    Attributes:
        backpropagate: Adds a micro-batch's gradient to the parameters.
        ratio_cap: If set, a policy gradient weights each token by min(old policy / sampler, this).
        teachers: Those of earlier steps, if there were any.
        actor: The one that sampled `rollouts`, whose log-probs the policy's must then match.
        wait: Called before the last update, for work that goes on meanwhile and belongs to the step.
        trained_tokens: Target tokens that got a gradient, once for each pass.
    """

    policy: Policy
    temperature: float
    ranks: Ranks = field(default_factory=Ranks)
    monitor: Monitor = field(default_factory=Monitor)
    backpropagate: Callable[[Tensor], object] = Tensor.backward
    ratio_cap: float | None = None
    teachers: Teachers | None = None
    actor: PolicyActor | None = None
    rollouts: Sequence[Completion] = ()
    wait: Callable[[], None] = lambda: None

    def __post_init__(self) -> None:
        self.trained_tokens = 0
        self._teachers = self.teachers or Teachers(self.policy)
        self._parameters = list(self.policy.parameters.values())
        self._per_token: defaultdict[str, list[tuple[float, int]]] = defaultdict(list)

    @classmethod
    def from_rollouts(
        cls, groups: Sequence[Group], actor: PolicyActor, teachers: Teachers, backpropagate: Callable[[Tensor], object]
    ) -> "Update":
        """The update of the policy whose `actor` sampled these groups. Those of older weights cannot be checked."""
        rollouts = [] if actor.lag else [completion for group in groups for completion in group.completions]
        policy, temperature, cap = actor.policy, actor.temperature, actor.sampler.ratio_cap
        return cls(policy, temperature, actor.ranks, actor.monitor, backpropagate, cap, teachers, actor, rollouts)

    def run(
        self, terms: Sequence[Term], group_count: int, settings: Optimization, apply: Callable[[bool], None]
    ) -> dict[str, float | None]:
        """Make the step's updates, and return their metrics.

        `apply(last)` steps the optimiser and clears the gradients. Its last call may find no gradient.
        """
        sampled_gap = None
        if self.actor and self.actor.sampler.remote and self.rollouts:  # also if the step learns from none of them
            self._check_gap(sampled_gap := self.actor.logprob_gap(self.rollouts[:2]))
        minibatches = self._minibatches(terms, group_count, settings.minibatches)
        self._score_before_any_update(terms, minibatches)
        updates = minibatches * settings.passes
        losses, norms = self._update_in_turn(updates, settings.max_grad_norm, apply)
        self._teachers.follow_the_policy()
        if minibatches:
            release_memory(self.policy.device)

        # With nothing to learn from, loss and norm are 0. If every update was skipped, they are undefined.
        without_updates = None if minibatches else 0.0
        metrics: dict[str, float | None] = {
            "train/loss": fmean(losses) if losses else without_updates,
            "train/grad_norm": fmean(norms) if norms else without_updates,
            "train/skipped_updates": len(updates) - len(losses),
            LOGPROB_GAP: sampled_gap,
        }
        metrics |= {term.metric: None for term in terms if term.metric}
        if self.ratio_cap is not None:
            metrics[RATIO_CLIPPED] = None
        return metrics | self._token_means()

    def _minibatches(self, terms: Sequence[Term], group_count: int, count: int) -> list[list[MicroBatch]]:
        """Split the groups into `count` parts, and leave out a part that has nothing to learn from."""
        parts = np.array_split(np.arange(group_count), min(count, max(1, group_count)))
        minibatches = [self.micro_batches(terms, part.tolist()) for part in parts]
        return [batches for batches in minibatches if batches]

    def _score_before_any_update(self, terms: Sequence[Term], minibatches: Sequence[list[MicroBatch]]) -> None:
        """Take the teachers' and the old policy's log-probs, while the weights are still those that sampled."""
        self._teachers.prepare(term.teacher for term in terms if term.teacher)
        for batches in minibatches:
            self._ask_teachers(batches)
        for batches in minibatches[1:]:  # the first one's own forward pass is its old policy
            self._score_ahead(batches, "old", self.policy.logprobs, always=self.ratio_cap is not None)

    def _update_in_turn(
        self, updates: Sequence[list[MicroBatch]], max_norm: float | None, apply: Callable[[bool], None]
    ) -> tuple[list[float], list[float]]:
        """One optimiser step for each mini-batch whose gradient is finite. Returns their losses and gradient norms."""
        losses, norms = [], []
        applied_last = False
        for number, batches in enumerate(updates, start=1):
            loss = self.backward(batches)
            if not self.monitor.weights_moved and LOGPROB_GAP in self._per_token:
                self._check_gap(self._token_means()[LOGPROB_GAP])
            norm = self._clip(max_norm)
            if not np.isfinite([loss, norm]).all():
                logger.warning("An update was skipped: its loss is %g, and its gradient norm %g.", loss, norm)
                for parameter in self._parameters:
                    parameter.grad = None
                continue
            applied_last = number == len(updates)
            if applied_last:
                self.wait()
            self.monitor.weights_moved = True
            apply(applied_last)
            self.policy.refresh()
            losses.append(loss)
            norms.append(norm)
        if not applied_last:  # Lightning counts a step by this call
            self.wait()
            apply(True)
        self.monitor.weights_moved = False
        return losses, norms

    def _check_gap(self, gap: float) -> None:
        """The objective may learn from older samples, so after a large gap this step's own decide."""
        if self.actor and self.rollouts and gap > self.actor.sampler.largest_gap:
            check_rollouts(self.actor, self.rollouts)

    def _token_means(self) -> dict[str, float]:
        return {name: sum(s for s, _ in sums) / sum(n for _, n in sums) for name, sums in self._per_token.items()}

    def micro_batches(self, terms: Sequence[Term], groups: Sequence[int]) -> list[MicroBatch]:
        """All ranks' micro-batches for the mini-batch of these groups."""
        uses: defaultdict[Continuation, list[TermShare]] = defaultdict(list)
        for term in terms:
            temperature = self.temperature if term.loss.at_sampling_temperature else 1.0
            for sample, share in term.shares(groups):
                require(self.policy.fits(sample.prompt, len(sample.target)), "A Sample exceeds the model's context.")
                uses[Continuation(sample.prompt, sample.target, temperature)].append(TermShare(term, sample, share))
        return [MicroBatch({item: uses[item] for item in batch}) for batch in self.policy.micro_batches(list(uses))]

    def backward(self, batches: Sequence[MicroBatch]) -> float:
        """Leave the mini-batch's gradient on the parameters, on every rank, and return its loss."""
        sampled_at = None if self.monitor.weights_moved else self.temperature

        def work(batch: MicroBatch | None) -> tuple[float, list[tuple[str, float, int]]]:
            with naming_the_budget("training", OUT_OF_MEMORY), torch.enable_grad():
                if batch is None:  # a sharded model needs a pass from every rank
                    loss, sums = 0 * self.policy.logprobs(PADDING)[0].sum(), list[Measured]()
                else:
                    loss, sums = batch.loss(self.policy.logprobs, self.ratio_cap, sampled_at)
                self.backpropagate(loss)
            return loss.item(), [(name, value.item(), tokens) for name, value, tokens in sums]

        # The reference sees the same micro-batches as the policy, so equal weights give a KL of exactly 0.
        self._score_ahead(batches, "reference", self.policy.reference_logprobs)
        self._ask_teachers(batches)
        results = self.ranks.each(work, batches, self.monitor.tick, self.policy.sharded)
        self.ranks.sum_gradients(self._parameters)
        for name, value, tokens in (entry for _, measured in results for entry in measured):
            self._per_token[name].append((value, tokens))
        self.trained_tokens += sum(batch.trained_tokens for batch in batches)
        return sum(total for total, _ in results)

    def _clip(self, max_norm: float | None) -> float:
        """Clip the gradient, and return its norm before that, over the shards of all ranks."""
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
        """Store the `kind` log-probs on each micro-batch whose losses use them."""

        def store(batch: MicroBatch) -> None:
            setattr(batch, kind, score(list(batch.uses), None))

        wanted = [batch for batch in batches if always or batch.needs(f"uses_{kind}")]
        self._precompute(batches, wanted, kind, score, store)

    def _ask_teachers(self, batches: Sequence[MicroBatch]) -> None:
        """Store the teachers' log-probs. A teacher's top k are the policy's likeliest tokens, so those come first."""
        policy, teachers = self.policy, self._teachers
        pending = dict.fromkeys(each for batch in batches for each in batch.teachers if each not in batch.done)
        teachers.prepare(pending)
        likeliest = Likeliest(max((teacher.top_k for teacher in pending), default=0), teachers.shared_vocabulary)

        def choose(batch: MicroBatch) -> None:
            batch.top_ids = [ids.cpu() for ids in policy.logprobs(list(batch.uses), likeliest)]

        with_top = [batch for batch in batches if any(teacher.top_k for teacher in batch.teachers)]
        self._precompute(batches, with_top, "top", policy.logprobs, choose)
        for teacher in pending:
            taught = [batch for batch in batches if teacher in batch.teachers]
            for batch in taught:
                for _, item in batch.teacher_inputs(teacher):
                    teachers.require_readable(teacher, item)
            with teachers.scoring(teacher) as score:
                self._precompute(batches, taught, teacher, score, partial(MicroBatch.ask, teacher=teacher, score=score))

    @torch.no_grad()
    def _precompute(
        self,
        batches: Sequence[MicroBatch],
        wanted: Sequence[MicroBatch],
        what: object,
        score: Score,
        store: Callable[[MicroBatch], None],
    ) -> None:
        """Call `store` for each `wanted` micro-batch that lacks `what`, on the rank that will train on it.

        `store` makes one pass of `score`. A sharded model needs that pass from every rank, so the others score padding.
        """
        chosen = {batch for batch in wanted if what not in batch.done}

        def work(batch: MicroBatch | None) -> None:
            with naming_the_budget("training", OUT_OF_MEMORY):
                if batch is not None and batch in chosen:
                    store(batch)
                elif self.policy.sharded:
                    score(PADDING, None)

        if chosen:
            self.ranks.each(work, batches, self.monitor.tick, self.policy.sharded)
        for batch in chosen:
            batch.done.add(what)
