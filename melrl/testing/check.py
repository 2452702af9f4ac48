"""Runs an objective through the real update, on a tiny random model with scripted replies."""

import copy
import json
import math
import random
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle

import torch
from torch import Tensor

from melrl.engine.actor import PolicyActor
from melrl.engine.teachers import Teachers
from melrl.engine.update import Update
from melrl.objectives import Objective
from melrl.objectives.base import make_plan
from melrl.policy.backend import Continuation
from melrl.policy.kinds import load_policy
from melrl.policy.policy import Policy, PolicySettings
from melrl.policy.readout import Details
from melrl.policy.settings import Compute
from melrl.policy.tiny import write_tiny_model
from melrl.records import Completion, Problem
from melrl.rewards import MathReward
from melrl.testing.scripted import ScriptedSampler

PROBLEMS = [Problem(str(a), f"What is {a} + {70 - a}?", "70") for a in range(11, 19)]
# Whether each of the first rollouts is right, in turn, and the probability that any later reply is.
BATCHES: dict[str, tuple[Sequence[bool], float]] = {
    "mixed groups": ([True, False, False, True, True, False, False], 0.7),
    "groups that are all right": ([True], 1.0),
    "groups that are all wrong": ([False], 0.0),
    "a mixed, a right and a wrong group": ([True, False, False, False] + [True] * 4 + [False] * 4, 0.7),
}


def check_objective(objective: Objective) -> None:
    """Raise AssertionError, with the cause, unless the objective is sound on groups of every kind.

    It needs a finite loss and gradient, some gradient, the same gradient for any micro-batch split and on a second
    call from the same `state_dict`, and records that JSON can hold. Another tiny model stands in for a teacher.
    """
    state = copy.deepcopy(objective.state_dict())
    try:
        _check(objective)
    finally:
        objective.load_state_dict(state)


def _check(objective: Objective) -> None:
    with tempfile.TemporaryDirectory() as folder:
        name = write_tiny_model(folder)
        whole, split = (_StandIns(_policy(name, tokens, 0), _policy(name, tokens, 1)) for tokens in (100_000, 1))
    learns = False
    for batch in BATCHES:
        state, gradients = copy.deepcopy(objective.state_dict()), []
        for models in (whole, whole, split):
            objective.load_state_dict(copy.deepcopy(state))
            gradients.append(_gradient(objective, models, batch))
        first, again, in_pieces = gradients
        if not _same(first, again):
            raise AssertionError(
                f"On {batch}, a second call gave another gradient. Keep all state in state_dict; use actor.random."
            )
        if not _same(first, in_pieces):
            raise AssertionError(f"On {batch}, the gradient depends on the micro-batch split.")
        learns = learns or bool(first.any())
    if not learns:
        raise AssertionError("The gradient was zero on every batch, so the objective learns nothing.")


def _same(first: Tensor, second: Tensor) -> bool:
    return bool((first - second).norm() <= 1e-3 * first.norm() + 1e-6)


def _policy(name: str, micro_batch_tokens: int, seed: int) -> Policy:
    settings = PolicySettings(name, dtype="float32", compute=Compute(micro_batch_tokens=micro_batch_tokens))
    policy = load_policy(settings, torch.device("cpu"))
    generator = torch.Generator().manual_seed(seed)
    for weight in policy.parameters.values():  # away from the reference, so that a KL term has a gradient
        weight.data.normal_(std=0.02, generator=generator)
    return policy


class _StandIns(Teachers):
    """A teacher with weights of its own gets `other`'s, so that it differs from the policy as it would in a run."""

    def __init__(self, policy: Policy, other: Policy) -> None:
        super().__init__(policy)
        self._other = other

    def _load(self, name: str) -> Policy:
        return self._other

    def _first_average(self) -> dict[str, Tensor]:
        return {name: weight.detach().clone() for name, weight in self._other.parameters.items()}


class _ScoredScript(ScriptedSampler):
    """With the log-probs and the entropy that the policy would have sampled the replies with."""

    policy: Policy

    @torch.no_grad()
    def _scored(self, completion: Completion, temperature: float) -> Completion:
        details, item = Details(entropy=True), Continuation(completion.prompt_tokens, completion.tokens, temperature)
        (columns,) = self.policy.logprobs([item], details)
        return replace(completion, logprobs=tuple(columns[:, 0].tolist()), entropy=columns[:, 1].mean().item())


def _gradient(objective: Objective, teachers: Teachers, batch: str) -> Tensor:
    policy = teachers.policy
    pattern, later_rate = BATCHES[batch]
    rng, problems, group_size = random.Random(0), PROBLEMS[:3], 4
    scripted = iter([right for right, _ in zip(cycle(pattern), range(len(problems) * group_size))])

    def reply(prompt: str) -> str:
        answer = 70 if next(scripted, rng.random() < later_rate) else rng.randrange(20, 60)
        return f"{'So ' * rng.randrange(4)}it is {answer}."

    sampler = _ScoredScript(reply, policy.prompter, policy.context_length)
    sampler.policy = policy
    actor = PolicyActor(
        policy, sampler, MathReward("last_number"), "", (0,), 1, group_size, 64, 0.8, cycle(PROBLEMS[3:])
    )
    groups, plan = make_plan(objective, actor.attempt(problems), actor)
    try:
        json.dumps([list(rows) for rows in plan.records.values()])
    except TypeError as error:
        raise AssertionError(f"On {batch}, the plan's records are not JSON: {error}") from error
    update = Update(policy, actor.temperature, teachers=teachers)
    policy.model.zero_grad()
    loss = update.backward(update.micro_batches(plan.terms, range(len(groups))))
    weights = policy.parameters.values()
    gradient = torch.cat([(torch.zeros_like(w) if w.grad is None else w.grad).flatten() for w in weights])
    if not (math.isfinite(loss) and gradient.isfinite().all()):
        raise AssertionError(f"On {batch}, the loss ({loss}) or its gradient is not finite.")
    return gradient
