"""A reward made of several named ones."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain, count
from typing import Any

from melrl.errors import require
from melrl.records import Completion, Problem, Verdict
from melrl.rewards.base import Reward, checked_grades, is_finite, name_of
from melrl.rewards.function import FunctionReward
from melrl.rewards.trl import TRLReward, is_trls

_NAME = re.compile(r"(?!(class_path|init_args)$)[\w-]+")  # a part of a metric's name, and of a flag


RewardLike = Reward | Callable[[Problem, str], Any]


class WeightedReward(Reward):
    """The weighted sum of several rewards. Each is logged, before its weight, as `train/reward/<name>`.

    Args:
        rewards: Each `Reward` or function, by its name.
        weights: By name, and 1 where none is given. A reward of weight 0 is only logged.
        correct_by: The one that says which completions are right. By default the first. Where it does not
            apply, the first that does.
    """

    def __init__(
        self,
        rewards: dict[str, RewardLike],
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
        extra = {key: value for verdict in verdicts.values() for key, value in verdict.extra.items()}
        decider = next((each for each in (verdicts[self.correct_by], *verdicts.values()) if each.applies), None)
        if decider is None:
            return verdicts[self.correct_by]
        parts = {name: verdict.reward for name, verdict in verdicts.items() if verdict.applies}
        # Exactly rounded, so that the order of the rewards changes nothing.
        total = math.fsum(self.weights[name] * value for name, value in parts.items())
        inner = {f"{name}/{part}": value for name, one in verdicts.items() for part, value in one.parts.items()}
        deciding = decider.reward if decider.deciding_reward is None else decider.deciding_reward
        feedback = "\n".join(dict.fromkeys(each.feedback for each in (decider, *verdicts.values()) if each.feedback))
        return Verdict(decider.status, total, parts | inner, deciding, feedback=feedback, extra=extra)


def as_reward(reward: Any) -> Reward:
    """A `Reward` from whatever a user gives as one: also a function of either kind, or a list to sum."""
    is_class = isinstance(reward, type) and issubclass(reward, Reward)
    require(not is_class, f"The reward {getattr(reward, '__name__', '')} is a class. Give an instance of it.")
    if isinstance(reward, list | tuple):
        require(bool(reward), "The list of rewards is empty.")
        return WeightedReward(by_name(reward))
    return reward if isinstance(reward, Reward) else TRLReward(reward) if is_trls(reward) else FunctionReward(reward)


def by_name(rewards: Sequence[Any]) -> dict[str, Any]:
    """Each under its function's or class's name. A name that comes again gets a number."""
    named: dict[str, Any] = {}
    for reward in rewards:
        stem = re.sub(r"[^\w-]", "", name_of(getattr(reward, "function", reward)))
        named[next(name for name in chain([stem], (f"{stem}-{n}" for n in count(2))) if name not in named)] = reward
    return named
