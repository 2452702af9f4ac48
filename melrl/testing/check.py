"""Runs an objective through the real update, on a tiny random model with scripted replies."""

import copy
import json
import math
import random
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import cycle, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from melrl.engine.actor import PolicyActor
from melrl.engine.tasks import Task
from melrl.engine.teachers import Teachers
from melrl.engine.update import Update
from melrl.environments.base import check_settings
from melrl.errors import require
from melrl.objectives import Objective
from melrl.objectives.base import make_plan
from melrl.policy.backend import Continuation
from melrl.policy.kinds import load_policy
from melrl.policy.policy import Policy, PolicySettings
from melrl.policy.readout import Details
from melrl.policy.settings import Compute
from melrl.policy.tiny import write_tiny_model
from melrl.problems.loading import read_problems
from melrl.problems.reading import Needs
from melrl.prompt_format import PromptFormat
from melrl.records import Completion, Problem, Status, Verdict
from melrl.rewards import MathReward, Reward
from melrl.rewards.base import paid_if_right
from melrl.testing.scripted import ScriptedSampler

PROBLEMS = [Problem(str(a), f"What is {a} + {70 - a}?", "70") for a in range(11, 19)]
# Whether each of the first rollouts is right, in turn, and the probability that any later reply is.
BATCHES: dict[str, tuple[Sequence[bool], float]] = {
    "mixed groups": ([True, False, False, True, True, False, False], 0.7),
    "groups that are all right": ([True], 1.0),
    "groups that are all wrong": ([False], 0.0),
    "a mixed, a right and a wrong group": ([True, False, False, False] + [True] * 4 + [False] * 4, 0.7),
}


def check_objective(
    objective: Objective,
    problems: Any = None,
    *,
    environment: Callable[[], Any] | None = None,
    max_turns: int | None = None,
    replies: Sequence[str] | None = None,
) -> None:
    """Raise AssertionError, with the cause, unless the objective is sound on groups of every kind.

    It needs a finite loss and gradient, some gradient, the same gradient for any micro-batch split and on a second
    call from the same `state_dict`, and records that JSON can hold. Another tiny model stands in for a teacher.

    Args:
        objective: It is left in the state that it had.
        problems: Your own, in any form that `data.train` takes. A script then decides which attempts count as right.
        environment: Plays each attempt, for up to `max_turns` replies.
        max_turns: By default 3.
        replies: What the model says, in a seeded order. By default, sentences that end in an answer of the problems.
    """
    check_settings("", environment, None, max_turns)
    require(environment is not None or max_turns is None, "max_turns has no effect without an environment.")
    task = Task.of(MathReward("last_number"), PromptFormat(instruction=""))
    if any(each is not None for each in (problems, environment, replies)):
        task = Task.of(_Ungraded(), PromptFormat(), environment=environment, max_turns=max_turns or 3)
    own = PROBLEMS if problems is None else read_problems(problems, "train", Needs(False, environment is not None))
    state = copy.deepcopy(objective.state_dict())
    try:
        _check(objective, _Setting(task, own[: len(PROBLEMS)], replies))
    finally:
        objective.load_state_dict(state)


class _Setting(NamedTuple):
    task: Task
    problems: Sequence[Problem]
    replies: Sequence[str] | None


class _Ungraded(Reward):
    def grade(self, problems: Sequence[Problem], completions: Sequence[Completion]) -> list[Verdict]:
        return paid_if_right(Status.WRONG for _ in completions)


class _ScriptedGrades(PolicyActor):
    """Overrides each grade, since no script could win a stranger's task as often as a batch needs."""

    is_right: Callable[[], bool]

    def _grade(self, problems: list[Problem], completions: list[Completion], count: int) -> list[Completion]:
        verdicts = paid_if_right(Status.RIGHT if self.is_right() else Status.WRONG for _ in completions)
        return list(map(Completion.graded, completions, verdicts))


def _check(objective: Objective, setting: _Setting) -> None:
    with tempfile.TemporaryDirectory() as folder:
        name = write_tiny_model(folder, max_position_embeddings=2**16)  # a token is one character
        whole, split = (_StandIns(_policy(name, tokens, 0), _policy(name, tokens, 1)) for tokens in (100_000, 1))
    learns = False
    for batch in BATCHES:
        state, gradients = copy.deepcopy(objective.state_dict()), []
        for models in (whole, whole, split):
            objective.load_state_dict(copy.deepcopy(state))
            gradients.append(_gradient(objective, models, batch, setting))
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


def _gradient(objective: Objective, teachers: Teachers, batch: str, setting: _Setting) -> Tensor:
    policy = teachers.policy
    pattern, later_rate = BATCHES[batch]
    rng, endless, group_size = random.Random(0), cycle(setting.problems), 4
    problems = list(islice(endless, 3))
    scripted = islice(cycle(pattern), len(problems) * group_size)
    by_script = isinstance(setting.task.reward, _Ungraded)

    def is_right() -> bool:
        return next(scripted, rng.random() < later_rate)

    def reply(prompt: str) -> str:
        if by_script:
            answer = rng.choice(setting.problems).answer[:20] or rng.randrange(20, 60)
        else:
            answer = 70 if is_right() else rng.randrange(20, 60)
        return rng.choice(setting.replies) if setting.replies else f"{'So ' * rng.randrange(4)}it is {answer}."

    sampler = _ScoredScript(reply, policy.prompter, policy.context_length)
    sampler.policy, task, cap = policy, setting.task, max(map(len, setting.replies or [""])) + 64
    kind = _ScriptedGrades if by_script else PolicyActor
    actor: Any = kind(policy, sampler, {"": task}, (0,), 1, group_size, cap, 0.8, endless)
    actor.is_right = is_right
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
