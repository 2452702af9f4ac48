"""A reward made of one Python function."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

from melrl import limits
from melrl.awaiting import in_parallel, wait_for
from melrl.errors import MelrlError, naming_failures, require
from melrl.records import Completion, Problem, Status, Verdict
from melrl.rewards.base import Reward, checked_verdict, is_finite, name_of

CONCURRENCY = 16


class FunctionReward(Reward):
    """Scores each completion with your own function, which may be async.

    Args:
        function: Called as `function(problem, text)`. It returns a number, a bool or a `Verdict`.
        instruction: The sentence appended to each question.
        require_finished: A completion that the length cap cut off, or that never closes the `<think>` which its prompt
            opened, is not right and scores at most 0. A penalty still applies to it.
        threshold: A completion is right when its score reaches this.
        batched: Call it once for many completions, as `function(problems, texts)`. It returns a score for each.
        concurrency: The most calls of an async function that a rank has in progress. By default 16.
    """

    def __init__(
        self,
        function: Callable[[Problem, str], Any],
        instruction: str = "",
        require_finished: bool = True,
        threshold: float = 1.0,
        batched: bool = False,
        concurrency: int | None = None,
    ) -> None:
        require(callable(function), f"The reward {function!r} is not a function. Give function(problem, text).")
        require(is_finite(threshold), f"The reward's threshold must be a finite number, not {threshold}.")
        self.function: Callable[..., Any] = function
        self.instruction = instruction
        self.require_finished = require_finished
        self.threshold = threshold
        self.batched = batched
        self.concurrency = concurrency
        if concurrency is not None:
            limits.require_within("The reward's concurrency", concurrency, 1, limits.ROLLOUTS_PER_STEP)
            require(not batched, f"{self._source} is batched, so its concurrency has no effect.")

    def grade(self, problems: Sequence[Problem], completions: Sequence[Completion]) -> list[Verdict]:
        asked = [(problem, each.text) for problem, each in zip(problems, completions, strict=True)]
        values = self._score_batch(asked) if self.batched and asked else self._call_with_each(asked)
        verdicts = map(self._verdict, values, problems)
        return [
            replace(verdict, status=Status.NO_ANSWER, reward=min(verdict.reward, 0.0))
            if self.require_finished and not completion.is_whole
            else verdict
            for verdict, completion in zip(verdicts, completions, strict=True)
        ]

    @property
    def _source(self) -> str:
        return f"The reward function {name_of(self.function)}"

    def _score_batch(self, asked: list[tuple[Problem, str]]) -> list[Any]:
        (values,) = self._call_with_each([tuple(map(list, zip(*asked, strict=True)))])
        values = values.tolist() if hasattr(values, "tolist") else values
        require(
            isinstance(values, Sequence) and not isinstance(values, str | bytes),
            f"{self._source} is batched, and must return a list of scores, not {values!r:.200}.",
        )
        require(len(values) == len(asked), f"{self._source} returned {len(values)} scores for {len(asked)} texts.")
        return list(values)

    def _call_with_each(self, calls: list[tuple[Any, ...]]) -> list[Any]:
        """Make each call, and await the results that need it. A decorator may hide that a function is async."""
        values: list[Any] = []
        try:
            for call in calls:
                with self._naming_the_call(*call):
                    values.append(self.function(*call))
            if values and not any(map(inspect.isawaitable, values)):
                require(self.concurrency is None, f"{self._source} is not async, so its concurrency has no effect.")
                return values
            jobs = [partial(self._await, value, *call) for value, call in zip(values, calls, strict=True)]
            return wait_for(in_parallel(jobs, self.concurrency or CONCURRENCY))
        except MelrlError:
            for value in filter(inspect.iscoroutine, values):
                value.close()  # or Python warns of each that was never awaited
            raise

    async def _await(self, value: Any, problem: Any, text: Any) -> Any:
        with self._naming_the_call(problem, text):
            return await value if inspect.isawaitable(value) else value

    def _naming_the_call(self, problem: Any, text: Any) -> AbstractContextManager[None]:
        if self.batched:
            case, usage = f" on a batch of {len(text)}", "function(problems, texts), and must score any texts."
        else:
            case = f" on problem {problem.id}"
            usage = f"function(problem, text), and must score any text; this was {text[:200]!r}"
        return naming_failures(self._source, case, f"It is called as {usage}")

    def _verdict(self, value: Any, problem: Problem) -> Verdict:
        if isinstance(value, Verdict):
            return checked_verdict(value, self._source, problem)
        require(
            is_finite(value),
            f"{self._source} returned {value!r:.200} for problem {problem.id}. Return a finite number, a bool or a "
            "Verdict.",
        )
        return Verdict(Status.RIGHT if value >= self.threshold else Status.WRONG, float(value))
