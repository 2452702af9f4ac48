"""A reward made of several named ones."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from melrl.errors import require
from melrl.records import Completion, Problem, Verdict
from melrl.rewards.base import Reward, checked_grades, is_finite
from melrl.rewards.function import as_reward

_NAME = re.compile(r"(?!(class_path|init_args)$)[\w-]+")  # a part of a metric's name, and of a flag


class WeightedReward(Reward):
    """The weighted sum of several rewards. Each is logged, before its weight, as `train/reward/<name>`.

    Args:
        rewards: Each `Reward` or function, by its name.
        weights: By name, and 1 where none is given. A reward of weight 0 is only logged.
        correct_by: The one that says which completions are right. By default the first.
    """

    def __init__(
        self,
        rewards: dict[str, Reward | Callable[[Problem, str], Any]],
        weights: dict[str, float] | None = None,
        correct_by: str | None = None,
    ) -> None:
        require(
            isinstance(rewards, Mapping) and bool(rewards),
            "WeightedReward's rewards are given by name, as in {answer: MathReward, short: my_file.is_short}.",
        )
        for name in rewards:
            require(
                bool(_NAME.fullmatch(str(name))), f"A reward cannot be named {name!r}. Use letters, digits, _ or -."
            )
        self.rewards = {name: as_reward(reward) for name, reward in rewards.items()}
        self.weights = dict.fromkeys(rewards, 1.0) | dict(weights or {})
        self.correct_by = next(iter(rewards)) if correct_by is None else correct_by
        for name in (*self.weights, self.correct_by):
            require(name in rewards, f"No reward is named {name!r}. They are: {', '.join(rewards)}.")
        for name, weight in self.weights.items():
            require(is_finite(weight), f"The weight of the reward {name} must be a finite number, not {weight!r}.")
        instructions = (self.rewards[name].instruction for name in (self.correct_by, *rewards))
        self.instruction = "\n".join(filter(None, dict.fromkeys(instructions)))

    def grade(self, problems: Sequence[Problem], completions: Sequence[Completion]) -> list[Verdict]:
        graded = [self._grade_by(name, problems, completions) for name in self.rewards]
        return [self._sum(dict(zip(self.rewards, verdicts, strict=True))) for verdicts in zip(*graded, strict=True)]

    def close(self) -> None:
        with ExitStack() as closing:  # all of them, even if one raises
            for reward in self.rewards.values():
                closing.callback(reward.close)

    def states_answer(self, text: str, answer: str) -> bool:
        return self.rewards[self.correct_by].states_answer(text, answer)

    def _grade_by(self, name: str, problems: Sequence[Problem], completions: Sequence[Completion]) -> list[Verdict]:
        """One reward's verdicts. Under a negative weight, an unfinished completion pays as if it had finished."""
        verdicts = checked_grades(self.rewards[name], problems, completions)
        rows = [row for row, each in enumerate(completions) if not each.is_whole]
        if rows and self.weights[name] < 0:
            as_finished = [replace(completions[row], finished=True, opened_think=False) for row in rows]
            penalties = checked_grades(self.rewards[name], [problems[row] for row in rows], as_finished)
            for row, penalty in zip(rows, penalties, strict=True):
                verdicts[row] = replace(verdicts[row], reward=max(verdicts[row].reward, penalty.reward))
        return verdicts

    def _sum(self, verdicts: Mapping[str, Verdict]) -> Verdict:
        parts = {name: verdict.reward for name, verdict in verdicts.items()}
        # Exactly rounded, so that the order of the rewards changes nothing.
        total = math.fsum(self.weights[name] * value for name, value in parts.items())
        inner = {f"{name}/{part}": value for name, one in verdicts.items() for part, value in one.parts.items()}
        decider = verdicts[self.correct_by]
        deciding = decider.reward if decider.deciding_reward is None else decider.deciding_reward
        return Verdict(decider.status, total, parts | inner, deciding)
