"""Drawing from a user's curriculum, and the one that `data.revisit` makes of a fixed set."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from random import Random
from typing import Any

from melrl.errors import naming_failures, require
from melrl.problems import Curriculum, ProblemSet, Source
from melrl.problems.problem_set import digest
from melrl.records import Group, Problem
from melrl.training.tracked_state import TrackedState

TEST_SIZE = 100
PREVIEW = 16  # problems that stand for a training curriculum in the checks before a run
PATIENCE = 3  # visits in a row with no right answer, after which a problem is let go


def checked_draw(curriculum: Curriculum, count: int, random: Random, name: str) -> list[Problem]:
    """`count` problems, as those of the source `name`."""
    method = f"{type(curriculum).__name__}.draw"
    with naming_failures(method):
        problems = list(curriculum.draw(count, random))
    require(len(problems) == count, f"{method} returned {len(problems)} problems, and was asked for {count}.")
    for each in problems:
        is_problem = isinstance(each, Problem) and isinstance(each.question, str)
        require(is_problem, f"{method} returned {each!r:.80}. Return melrl.Problem(id, question, answer).")
    return [
        replace(each, id=str(each.id), answer="" if each.answer is None else str(each.answer), source=name)
        for each in problems
    ]


def first_problems(state: TrackedState, source: Source, size: int, test: bool) -> ProblemSet:
    """Up to `size` distinct problems that a curriculum draws in its present state, whatever the run's seed.

    A `test` set takes from a fixed half of all problems, so that a task with few of them leaves some to train on.
    """
    curriculum = source.path
    assert isinstance(curriculum, Curriculum)
    name, random, found = source.name or str(curriculum), Random(f"test {test}"), dict[str, Problem]()
    while len(found) < size:
        before = len(found)
        with state.one_step():
            drawn = checked_draw(curriculum, max(size - before, PREVIEW), random, name)
        for each in drawn:
            key = digest(repr([each.id, each.question, each.answer]))
            if len(found) < size and not (test and int(key, 16) % 2):
                found.setdefault(key, replace(each, id=key))
        if len(found) == before:
            break
    require(bool(found), f"{name} makes too few different problems to spare any for validation.")
    rows = {key: row for row, key in enumerate(found, start=1)}
    return ProblemSet(name, "a curriculum", "question", "answer", (), source, tuple(found.values()), rows)


class Revisits(Curriculum):
    """A fixed set in its usual order. Problems whose rewards differed come back, in up to `share` of the places.

    Each stays until its right answers would fill one group, so the better it is known, the sooner it makes room.
    """

    def __init__(self, problems: ProblemSet, share: float, index_at: Callable[[int], int]) -> None:
        self._problems, self._share, self._index_at = problems, share, index_at
        self._by_id = {problem.id: problem for problem in problems}
        self._drawn = self._revisited = 0
        self._visits: dict[str, tuple[int, int]] = {}  # by id: right answers so far, and fruitless visits in a row
        self._waiting: list[str] = []

    def draw(self, count: int, random: Random) -> list[Problem]:
        places = int(self._share * count + random.random())
        back, self._waiting = self._waiting[:places], self._waiting[places:]
        new = range(self._drawn, self._drawn + count - len(back))
        self._drawn, self._revisited = new.stop, self._revisited + len(back)
        return [self._by_id[key] for key in back] + [self._problems[self._index_at(drawn)] for drawn in new]

    def observe(self, groups: Sequence[Group]) -> None:
        self._revisited, waiting = 0, set(self._waiting)
        for key, group in {group.problem.id: group for group in groups if group.problem.id not in waiting}.items():
            right, misses = self._visits.pop(key, (0, PATIENCE))
            right += max(len(group.right), group.varied)  # at least 1, or partial rewards would keep it for ever
            misses = 0 if group.varied else misses + 1
            if misses < PATIENCE and right < len(group.completions):
                self._visits[key] = right, misses
                self._waiting.append(key)

    def metrics(self) -> dict[str, float]:
        return {"revisited": self._revisited, "waiting": len(self._waiting)}

    def state_dict(self) -> dict[str, Any]:
        return {"drawn": self._drawn, "visits": self._visits, "waiting": self._waiting}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._drawn, self._visits, self._revisited = state["drawn"], state["visits"], 0
        self._waiting = [key for key in state["waiting"] if key in self._by_id]  # a resume may read other problems
