"""reasoning-gym's generated tasks (Stojanovski et al., 2025, arXiv 2505.24760), as curricula."""

import logging
from collections.abc import Mapping, Sequence
from random import Random
from typing import Any

from melrl.errors import MelrlError, require
from melrl.problems.curriculum import Curriculum
from melrl.problems.problem_set import question_id
from melrl.records import Group, Problem
from melrl.rewards.gym import GymReward

logger = logging.getLogger("melrl")

TRIES = 10  # seeds in a row that give no problem, after which a level counts as broken
WINDOW = 64  # the fewest rollouts that decide a change of level
RISE, FALL = 0.7, 0.1  # pass rates


class ReasoningGym(Curriculum):
    def __init__(
        self, task: str, level: int | None = None, settings: dict[str, Any] | None = None, timeout: float = 10.0
    ) -> None:
        """A reasoning-gym task, with its own scorer.

        Args:
            task: Its name in reasoning-gym, such as chain_sum.
            level: A fixed difficulty, from 0. By default, it starts at 0 and follows the pass rate.
            settings: Fields of the task's config, which replace those of every level.
            timeout: Seconds to make one problem, or to score one answer.
        """
        self.task, self.level, self.settings, self.timeout = task, level, settings, timeout
        require(0 < timeout <= 3600, f"ReasoningGym's timeout must be above 0 and at most 3600, not {timeout}.")
        require({"seed", "size"}.isdisjoint(settings or ()), "The run sets a task's seed and size. Leave them out.")
        self.name = task if level is None else f"{task}-{level}"
        self.default_reward = self._gym = GymReward(task, settings or {}, timeout)
        found = self._gym.ask("levels") or {"error": f"it gave no answer in {timeout:g} s"}
        require("error" not in found, f"reasoning-gym's {task} cannot be used: {found.get('error')}.")
        levels = range(found["levels"])
        require(level is None or level in levels, f"{task} has the levels 0 to {levels[-1]}, and not {level}.")
        self._lowest = self._current = level or 0
        self._highest = levels[-1] if level is None else level
        self._right = self._seen = 0
        self._problem(Random(0))  # so that a task which cannot be trained on is refused at once

    def draw(self, count: int, random: Random) -> list[Problem]:
        return [self._problem(random) for _ in range(count)]

    def observe(self, groups: Sequence[Group]) -> None:
        for group in (group for group in groups if group.problem.extra["level"] == self._current):
            self._right += len(group.right)
            self._seen += len(group.completions)
        if self._seen >= WINDOW:
            rate = self._right / self._seen
            self._go_to(self._current + (rate >= RISE) - (rate <= FALL))

    def metrics(self) -> dict[str, float]:
        return {"level": self._current}

    def state_dict(self) -> dict[str, Any]:
        return {"level": self._current, "highest": self._highest, "right": self._right, "seen": self._seen}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._current, self._highest = state["level"], state["highest"]
        self._right, self._seen = state["right"], state["seen"]

    def _go_to(self, level: int) -> None:
        self._current, self._right, self._seen = max(self._lowest, min(level, self._highest)), 0, 0

    def _problem(self, random: Random) -> Problem:
        """One whose own answer scores 1. Some levels are invalid or too slow, and the one below is then the highest."""
        level = self._current
        for _ in range(TRIES):
            seed = random.randrange(2**31)
            made = self._gym.ask("problem", level, seed) or {"error": f"it takes over {self.timeout:g} s or 4 GB"}
            if "error" not in made:
                question = made["question"]
                return Problem(question_id(question), question, made["answer"], {"level": level, "seed": seed})
        failure = f"reasoning-gym's {self.task} cannot be used at level {level}: {made['error']}."
        if level == self._lowest:
            raise MelrlError(failure)
        logger.warning("%s It stays below that level.", failure)
        self._highest = level - 1
        self._go_to(self._highest)
        return self._problem(random)
