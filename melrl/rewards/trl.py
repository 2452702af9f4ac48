"""A reward function that was written for TRL, called as TRL calls it."""

import inspect
import json
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

from melrl.awaiting import in_parallel, wait_for
from melrl.errors import naming_failures, require
from melrl.records import Completion, Problem, Status, Verdict
from melrl.rewards.base import Reward, is_finite, name_of


class TrainerState(NamedTuple):
    global_step: int = 0  # whole steps so far
    max_steps: int = 0


trainer_state = ContextVar("trainer_state", default=TrainerState())  # noqa: B039 (a tuple)


def is_trls(function: Any) -> bool:
    """Whether it has a parameter `completions`, or as TRL's length penalties do, `completion_ids`."""
    with suppress(TypeError, ValueError):  # of something with no signature
        return not {"completions", "completion_ids"}.isdisjoint(inspect.signature(function).parameters)
    return False


class TRLReward(Reward):
    """Scores a batch with a function of TRL's kind, plain or async. It also gets the completions that were cut off.

    Args:
        function: Called with the keywords `prompts`, `completions`, `completion_ids` and each other column. It returns
            a number for each completion, or None where it does not apply.
        instruction: The sentence appended to each question.
        threshold: A completion is right when its score reaches this.
    """

    def __init__(self, function: Callable[..., Any], instruction: str = "", threshold: float = 1.0) -> None:
        require(is_finite(threshold), f"The reward's threshold must be a finite number, not {threshold}.")
        self.function, self.instruction, self.threshold = function, instruction, threshold

    def grade(self, problems: Sequence[Problem], completions: Sequence[Completion]) -> list[Verdict]:
        source, count = f"The reward function {name_of(self.function)}", len(completions)
        metrics: dict[str, float] = {}
        extras: dict[str, Any] = {}
        given = _keywords(problems, completions) | {"log_metric": metrics.__setitem__, "log_extra": extras.__setitem__}
        parameters = inspect.signature(self.function).parameters
        if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            given = {name: value for name, value in given.items() if name in parameters}
        form = "lists of messages" if problems and problems[0].messages else "strings, since the rows are no chats"
        with naming_failures(source, advice=f"Its completions were {form}, and it got {', '.join(given)}."):
            scores = self.function(**given) if count else []
            if inspect.isawaitable(pending := scores):
                (scores,) = wait_for(in_parallel([lambda: pending]))
        scores = scores.tolist() if hasattr(scores, "tolist") else scores
        for what, values in (("scores", scores), *((f"values of {name}", each) for name, each in extras.items())):
            whole = isinstance(values, Sequence) and not isinstance(values, str) and len(values) == count
            require(
                whole, f"{source} must give a list of {count} {what}, one for each completion, not {values!r:.200}."
            )
        verdicts = []
        for row, (problem, score) in enumerate(zip(problems, scores, strict=True)):
            applies = not (score is None or (isinstance(score, float) and math.isnan(score)))
            require(not applies or is_finite(score), f"{source} returned {score!r:.80} for problem {problem.id}.")
            status = Status.RIGHT if applies and score >= self.threshold else Status.WRONG
            extra = json.loads(json.dumps({name: each[row] for name, each in extras.items()}, default=str))
            verdicts.append(Verdict(status, float(score) if applies else 0.0, metrics, extra=extra, applies=applies))
        return verdicts


def _keywords(problems: Sequence[Problem], completions: Sequence[Completion]) -> dict[str, Any]:
    """TRL's arguments. A chat's prompt and completion are lists of messages, and a row of text has strings."""
    rows = [{"answer": problem.answer, **problem.extra} for problem in problems]
    names = dict.fromkeys(name for row in rows for name in row if isinstance(name, str) and name != "completion")
    pairs = list(zip(problems, completions, strict=True))
    return {
        **{name: [row.get(name) for row in rows] for name in names},
        "prompts": [[*map(dict, problem.messages)] or problem.question for problem in problems],
        "completions": [[*map(dict, each.messages)] if problem.messages else each.text for problem, each in pairs],
        "completion_ids": [list(each.tokens) for each in completions],
        "trainer_state": trainer_state.get(),
    }
