"""The seam between what is learned and how: an objective turns graded rollouts into a plan."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from melrl.errors import require
from melrl.objectives.teacher import Teacher
from melrl.objectives.terms import Sample, Term
from melrl.records import Completion, Group, Problem, Tokens

# A string is a user's message, and a list of messages a chat, which get the template. Tokens are read as they are.
Prompt = str | Tokens | Sequence[Mapping[str, Any]]


class Actor(Protocol):
    """The current policy, the reward and the training set, seeded for this step."""

    step: int
    max_new_tokens: int
    random: random.Random  # the only source of random numbers that is the same on every rank and after a resume

    def complete(
        self, prompts: Sequence[Prompt], *, max_new_tokens: int | None = None, stop: Sequence[str] = ()
    ) -> list[Completion]:
        """One ungraded completion for each prompt, as one batch. `encode(p) + tokenize(s)` continues a prefix s."""

    def attempt(
        self, problems: Sequence[Problem], *, prompts: Sequence[Prompt] | None = None, count: int | None = None
    ) -> list[Group]:
        """`count` graded episodes (by default the group size) at each problem, optionally under other prompts."""

    def demonstrate(self, problem: Problem, reply: str | Sequence[Mapping[str, Any]]) -> Completion:
        """A given reply as if the model had written it, end token included, for `Sample.of`.

        It may be messages: those after the problem's prompt, or a whole chat. Only the assistant's are unmasked.
        """

    def draw(self, count: int) -> list[Problem]:
        """More training problems, from a stream that leaves later steps' problems as they are."""

    def prompt(self, problem: Problem) -> str:
        """The problem's usual message: its question and the answer instruction."""

    def encode(self, prompt: str | Sequence[Mapping[str, Any]], problem: Problem | None = None) -> Tokens:
        """A user's message, or a list of messages, in the model's prompt format, up to where the reply starts.

        Give the `problem` that it poses, so that it gets that one's format and its other turns.
        """

    def tokenize(self, text: str) -> Tokens:
        """Plain text, with no special tokens added."""

    def decode(self, tokens: Sequence[int]) -> str: ...

    def fits(self, prompt: Prompt, new_tokens: int | None = None) -> bool:
        """Whether the prompt and that many new tokens (by default the length cap) fit the model's context."""

    def logprobs(self, completions: Sequence[Completion], *, reference: bool = False) -> list[Tensor]:
        """Each completion's token log-probs under the policy or the reference, with no gradient. Masked ones are 0."""

    def states_answer(self, text: str, answer: str, problem: Problem | None = None) -> bool:
        """Whether the text states the answer in any spelling that the reward, or that `problem`'s own, knows."""

    def call(self, function: Callable[..., Any], arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """A plain or async function's result for each tuple of arguments. One rank makes a call, and all get it."""

    def phase(self, name: str) -> AbstractContextManager[None]:
        """Names the work inside it, in the progress display and as the metric `time/<name>`."""


@dataclass(frozen=True)
class Plan:
    """What a step learns from. Plans add up.

    Attributes:
        terms: The loss is their sum.
        metrics: Values for this step's row of `metrics.csv`. None is an undefined value.
        records: JSON rows to append to `<name>.jsonl` in the run folder.
    """

    terms: Sequence[Term] = ()
    metrics: Mapping[str, float | None] = field(default_factory=dict)
    records: Mapping[str, Sequence[Mapping[str, Any]]] = field(default_factory=dict)

    def __add__(self, other: "Plan") -> "Plan":
        names = {**self.records, **other.records}
        records = {name: [*self.records.get(name, ()), *other.records.get(name, ())] for name in names}
        return Plan([*self.terms, *other.terms], {**self.metrics, **other.metrics}, records)


class Objective(ABC):
    """Says what to learn from. It sees the whole batch, on every rank, and keeps any state in `state_dict`."""

    min_group_size: ClassVar[int] = 1  # 2 for one that compares a problem's attempts
    needs_rollouts: ClassVar[bool] = True  # if not, a step samples nothing, and its groups have no completions

    def check(self, problems: Sequence[Problem]) -> None:  # noqa: B027
        """Refuse a training set that it cannot learn from, before the model is loaded."""

    def select(self, groups: Sequence[Group], actor: Actor) -> Sequence[Group]:
        """Choose the step's groups. The default keeps them all."""
        return groups

    @abstractmethod
    def plan(self, groups: Sequence[Group], actor: Actor) -> Plan:
        """Turn graded rollouts into loss terms. Runs once a step, without gradients, before any update."""

    def needs_reference(self) -> bool:
        """Whether to keep memory free for the reference. By default, if any part has a KL weight or that teacher."""
        taught = any(teacher.model == "reference" for teacher in teachers_of(self))
        return bool(taught or getattr(self, "kl_weight", 0)) or any(p.needs_reference() for p in _parts(self).values())

    def state_dict(self) -> dict[str, Any]:
        """Plain values and tensors, for a checkpoint. By default, those of the objectives among its attributes."""
        return {name: state for name, part in _parts(self).items() if (state := part.state_dict())}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, part in _parts(self).items():
            if name in state:
                part.load_state_dict(state[name])


def unaided(completion: Completion, problem: Problem, actor: Actor) -> Sample:
    """An attempt that had help in its prompt, as if it had been made under the problem's usual one."""
    usual = actor.prompt(problem) if completion.opening is None else completion.opening
    return Sample.of(replace(completion, prompt_tokens=actor.encode(usual, problem), logprobs=()))


def _parts(objective: Objective) -> dict[str, Objective]:
    return {name: value for name, value in vars(objective).items() if isinstance(value, Objective)}


def with_parts(objective: Objective) -> list[Objective]:
    """The objective and all the objectives that it wraps."""
    return [objective, *(each for part in _parts(objective).values() for each in with_parts(part))]


def teachers_of(objective: Objective) -> list[Teacher]:
    """The teachers among an objective's attributes, which can be loaded and counted before the first step."""
    values = (value for part in with_parts(objective) for value in vars(part).values())
    return [value for value in values if isinstance(value, Teacher)]


@torch.no_grad()
def make_plan(objective: Objective, groups: Sequence[Group], actor: Actor) -> tuple[Sequence[Group], Plan]:
    """The selected groups and their plan, checked against each other."""
    name = type(objective).__name__
    groups = objective.select(groups, actor)
    plan = objective.plan(groups, actor)
    require(isinstance(plan, Plan), f"{name}.plan must return a Plan, not {plan!r:.80}.")
    for term in plan.terms:
        require(
            len(term.samples) == len(groups),
            f"{name} made a Term with {len(term.samples)} lists of samples for {len(groups)} groups. Give each one.",
        )
    samples = [sample for term in plan.terms for group in term.samples for sample in group]
    episodes = {each.tokens for group in groups for each in group.completions if not all(each.mask)}
    require(
        not (episodes and any(sample.mask is None and sample.target in episodes for sample in samples)),
        f"{name} made a Sample of an episode with no mask, and would train on the environment's text. Use "
        "Sample.of, or give mask=completion.mask.",
    )
    teachers = [term.teacher for term in plan.terms if term.teacher]
    prompted = any(sample.teacher_prompt for sample in samples)
    require(bool(teachers) or not prompted, f"{name} gave a Sample a teacher_prompt, and no Term a teacher to read it.")
    sizes = {teacher.top_k for teacher in teachers} - {0}
    require(len(sizes) <= 1, f"{name}'s teachers must share one top_k, and have {sorted(sizes)}.")
    return groups, plan
