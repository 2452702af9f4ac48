"""Experiential Reinforcement Learning (arXiv 2602.13949)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, NamedTuple

from melrl import limits
from melrl.errors import require
from melrl.objectives.base import Actor, Plan, unaided
from melrl.objectives.grpo import GRPO
from melrl.objectives.losses import NLLLoss
from melrl.objectives.terms import Term
from melrl.prompt_format import fill, require_slots
from melrl.records import Completion, Group, Problem

REFLECTION = """\
Your attempt at the task below failed. Say briefly what went wrong, and what you will do differently next time.

Notes that helped on an earlier task, if there are any:
{memory}

Task:
{question}

Your attempt, which got a reward of {reward}:
{attempt}"""

RETRY = """\
You tried this task before, and noted:
{reflection}

{prompt}"""


class _Retry(NamedTuple):
    group: int
    first: Completion
    reflection: Completion
    second: Completion


@dataclass
class ERL(GRPO):
    """After each wrong attempt the policy reflects and tries again. It needs no right attempt to learn from.

    GRPO's loss is applied three times: to a problem's first attempts, its reflections and its second attempts.

    Args:
        weight: The weight of the NLL of right second attempts, under the problem's usual prompt.
        max_tokens: A reflection is cut off there.
        reflection_prompt: With `{question}` and `{attempt}`, which ends with its feedback. It may also have `{reward}`,
            and `{memory}` for the latest reflection that led to a right attempt.
        retry_prompt: With `{reflection}`, and `{prompt}` for the question and its instruction.
    """

    weight: float = 1.0
    max_tokens: int = 256
    reflection_prompt: str = REFLECTION
    retry_prompt: str = RETRY

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.weight >= 0, f"ERL's weight must not be negative, and is {self.weight}.")
        limits.require_within("ERL's max_tokens", self.max_tokens, 1, limits.NEW_TOKENS)
        require_slots(self.reflection_prompt, "reflection", "question", "attempt")
        require_slots(self.retry_prompt, "retry", "reflection", "prompt")
        self.memory = ""

    def plan(self, groups: Sequence[Group], actor: Actor) -> Plan:
        retries = self._retries(groups, actor)
        reflections, seconds = ([Group(group.problem, ()) for group in groups] for _ in range(2))
        for at, _, reflection, second in retries:
            graded = replace(reflection, status=second.status, reward=second.reward)
            reflections[at] = replace(reflections[at], completions=(*reflections[at].completions, graded))
            seconds[at] = replace(seconds[at], completions=(*seconds[at].completions, second))
            if second.correct:
                self.memory = reflection.reply.strip() or self.memory
        taught = [[unaided(each, group.problem, actor) for each in group.right] for group in seconds]
        metrics = {
            "erl/retries": len(retries),
            "erl/too_long": sum(len(group.wrong) for group in groups) - len(retries),
            "erl/cut_off": sum(not each.reflection.finished for each in retries),
            "erl/retry_pass": fmean(each.second.correct for each in retries) if retries else None,
        }
        records = {"reflections": [_record(groups[each.group].problem, each) for each in retries]}
        own = Plan([Term(taught, NLLLoss(), weight=self.weight, metric="erl/nll")], metrics, records)
        return super().plan(groups, actor) + super().plan(reflections, actor) + super().plan(seconds, actor) + own

    def state_dict(self) -> dict[str, Any]:
        return {"memory": self.memory}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.memory = state["memory"]

    def _retries(self, groups: Sequence[Group], actor: Actor) -> list[_Retry]:
        """One for each wrong attempt whose prompts fit the context."""
        asked = [
            (at, first, context)
            for at, group in enumerate(groups)
            for first in group.wrong
            if actor.fits(context := actor.encode(self._asking(group.problem, first)), self.max_tokens)
        ]
        with actor.phase("reflection"):
            written = actor.complete([context for _, _, context in asked], max_new_tokens=self.max_tokens)
        begun, problems, messages = [], [], []
        for (at, first, _), reflection in zip(asked, written, strict=True):
            problem = groups[at].problem
            message = fill(self.retry_prompt, reflection=reflection.reply.strip(), prompt=actor.prompt(problem))
            if actor.fits(actor.encode(message, problem)):
                begun.append((at, first, reflection))
                problems.append(problem)
                messages.append(message)
        with actor.phase("retry"):
            played = actor.attempt(problems, prompts=messages, count=1)
        return [_Retry(*start, group.completions[0]) for start, group in zip(begun, played, strict=True)]

    def _asking(self, problem: Problem, first: Completion) -> str:
        question, attempt = first.opening or problem.question, first.transcript
        if first.opening is None and first.feedback:  # an episode's transcript has it already
            attempt += f"\nFeedback: {first.feedback}"
        texts = {"question": question, "attempt": attempt, "reward": f"{first.reward:g}", "memory": self.memory}
        return fill(self.reflection_prompt, **texts)


def _record(problem: Problem, retry: _Retry) -> dict[str, Any]:
    _, first, reflection, second = retry
    texts = {"attempt": first.transcript, "reflection": reflection.text, "retry": second.transcript}
    return {**problem.to_record(), **texts, "correct": second.correct, "reward": second.reward}
