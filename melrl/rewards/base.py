"""The interface of a reward, and the check that every reward's verdicts pass."""

import inspect
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from melrl.awaiting import in_parallel, wait_for
from melrl.errors import MelrlError, naming_failures, require
from melrl.records import Completion, Problem, Status, Verdict

SCORE_ANY_TEXT = "A reward must score any text: catch it, or run such code in a process of its own."


class Reward(ABC):
    """Grades completions. A subclass needs only `grade`, which may be async.

    Attributes:
        instruction: The sentence that the trainer appends to each question, unless the user sets another.
    """

    instruction: str = ""

    @abstractmethod
    def grade(self, problems: Sequence[Problem], completions: Sequence[Completion]) -> list[Verdict]:
        """One verdict for each completion. `problems[i]` is the problem that `completions[i]` answers."""

    def close(self) -> None:  # noqa: B027 (optional: most rewards hold nothing)
        """Free any workers. The reward stays usable."""

    def states_answer(self, text: str, answer: str) -> bool:
        """Whether free text gives the answer away. The default looks for it as whole words, in any letter case."""
        return has_words(text, answer)


class NoReward(Reward):
    """Stands in where an environment gives the grades. It gets the episodes that end without one."""

    def grade(self, problems: Sequence[Problem], completions: Sequence[Completion]) -> list[Verdict]:
        return paid_if_right(Status.WRONG if each.finished else Status.NO_ANSWER for each in completions)


def paid_if_right(statuses: Iterable[Status]) -> list[Verdict]:
    return [Verdict(status, float(status is Status.RIGHT)) for status in statuses]


def name_of(reward: Any) -> str:
    """A function's or an object's name. Not its repr, which for a partial would show the arguments."""
    function = getattr(reward, "func", reward)
    return str(getattr(function, "__name__", type(function).__name__))


def has_words(text: str, words: str) -> bool:
    pattern = r"\s+".join(map(re.escape, words.split()))
    return bool(pattern and re.search(rf"(?<!\w){pattern}(?!\w)", text, re.IGNORECASE))


def checked_grades(reward: Reward, problems: Sequence[Problem], completions: Sequence[Completion]) -> list[Verdict]:
    """Call `reward.grade`, and stop unless it gives one finite verdict a completion."""
    name = f"{type(reward).__name__}.grade"
    with naming_failures(name, advice=SCORE_ANY_TEXT):
        verdicts = reward.grade(problems, completions)
        if inspect.isawaitable(pending := verdicts):
            (verdicts,) = wait_for(in_parallel([lambda: pending]))
    require(isinstance(verdicts, Sequence), f"{name} must return a list of Verdict, not {type(verdicts).__name__}.")
    require(
        len(verdicts) == len(completions),
        f"{name} returned {len(verdicts)} verdicts for {len(completions)} completions. Return one for each.",
    )
    return [checked_verdict(verdict, name, problem) for problem, verdict in zip(problems, verdicts, strict=True)]


def checked_verdict(verdict: object, source: str, problem: Problem) -> Verdict:
    """The verdict with a true Status and a plain float, which is what `correct` and the run's files rely on."""
    if not isinstance(verdict, Verdict):
        advice = "Return a melrl.records.Verdict."
    elif verdict.status not in list(Status):
        advice = f"Its status must be one of: {', '.join(Status)}."
    elif not is_finite(verdict.reward):
        advice = "Its reward must be a finite number."
    elif not isinstance(verdict.parts, Mapping) or not all(map(is_finite, verdict.parts.values())):
        advice = "Its parts must map names to finite numbers."
    elif not isinstance(verdict.feedback, str):
        advice = "Its feedback must be text."
    else:
        parts = {str(name): float(value) for name, value in verdict.parts.items()}
        return replace(verdict, status=Status(verdict.status), reward=float(verdict.reward), parts=parts)
    raise MelrlError(f"{source} returned {verdict!r:.200} for problem {problem.id}. {advice}")


def is_finite(value: Any) -> bool:
    try:
        return math.isfinite(value)  # takes NumPy's and torch's scalars too, and no string
    except (TypeError, ValueError, OverflowError):
        return False
