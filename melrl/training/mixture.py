"""Which problems a step trains on. That depends on the seed, the step, and the state of any curriculum."""

import json
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from random import Random
from typing import Any, cast

from melrl.engine.step import SUMMARY, rollout_metrics
from melrl.engine.streams import Stream, index_at, spare_indices, turns
from melrl.errors import MelrlError, naming_failures, require
from melrl.problems import Curriculum
from melrl.problems.problem_set import digest
from melrl.ranks import Ranks
from melrl.records import Group, Problem
from melrl.rewards.base import is_finite
from melrl.training.curricula import Revisits, checked_draw
from melrl.training.sources import TaskSet
from melrl.training.tracked_state import TrackedState

logger = logging.getLogger("melrl")

MOST_REFUSED = 1000  # of a curriculum's problems in a row


def check_mixture(sets: Sequence[TaskSet]) -> None:
    names, weighted = [each.name for each in sets], {each.source.weight is not None for each in sets}
    require(
        len(set(names)) == len(names),
        f"The training sources are called {', '.join(names)}. Give each a `name` of its own.",
    )
    require(len(weighted) == 1, "Give every training source a `weight`, or none, to mix them by size.")


def weights_of(sets: Sequence[TaskSet]) -> list[float]:
    """By default the sets' sizes. A curriculum has none, so with one the shares are equal."""
    has_sizes = not any(each.curriculum for each in sets)
    return [each.source.weight or (len(each.problems) if has_sizes else 1) for each in sets]


def summary_of(sets: Sequence[TaskSet], reveal: bool = False) -> dict[str, Any]:
    summaries, weights = [each.summary(reveal) for each in sets], weights_of(sets)
    if len(sets) == 1:
        return summaries[0]
    shares, sizes = [round(weight / sum(weights), 12) for weight in weights], [each["problems"] for each in summaries]
    return {
        "name": "+".join(each.name for each in sets),
        "problems": None if None in sizes else sum(sizes),
        "fingerprint": digest(json.dumps([shares, [each["fingerprint"] for each in summaries]])),
    }


class Mixture:
    """The training sets of one run. `too_long` gives the ids of a set's problems that leave no room for a reply."""

    def __init__(
        self, sets: Sequence[TaskSet], seed: int, ranks: Ranks, revisit: float, too_long: Callable[[TaskSet], list[str]]
    ) -> None:
        self.sets, self.seed, self.ranks, self._too_long = sets, seed, ranks, too_long
        self.names, self.weights = [each.name for each in sets], weights_of(sets)
        self._states: dict[int, TrackedState] = {}  # by the set's place
        for at, each in enumerate(sets):
            if each.curriculum or revisit:
                order = partial(self._index_at, at)
                self._states[at] = each.curriculum or TrackedState(Revisits(each.problems, revisit, order))
        self._reported: set[str] = set()

    def step(self, count: int, step: int) -> tuple[list[Problem], Iterator[Problem]]:
        """A step's problems, and spare ones without end."""
        order = turns(self.weights, (step - 1) * count)
        chosen = list(islice(order, count))
        streams = [self._stream(at, [turn for of, turn in chosen if of == at], step) for at in range(len(self.sets))]

        def take(at: int) -> Problem:
            problem = next(streams[at])
            return replace(problem, id=self._prefix(at) + problem.id)

        return [take(at) for at, _ in chosen], (take(at) for at, _ in order)

    def observe(self, groups: Sequence[Group]) -> None:
        for at, state in self._states.items():
            own = [
                replace(group, problem=replace(group.problem, id=group.problem.id.removeprefix(self._prefix(at))))
                for group in groups
                if group.problem.source == self.names[at]
            ]
            if own:
                self._call(state, "observe", partial(cast(Curriculum, state.owner).observe, own))

    def metrics(self, groups: Sequence[Group]) -> dict[str, float | None]:
        metrics: dict[str, float | None] = {}
        for name in self.names if len(self.sets) > 1 else ():
            own = [group for group in groups if group.problem.source == name]
            values = rollout_metrics(own)
            metrics[f"train/source/{name}/problems"] = len(own)
            metrics |= {f"train/source/{name}/{key}": values.get(key) for key in SUMMARY}
        for at, state in self._states.items():
            given = self._call(state, "metrics", cast(Curriculum, state.owner).metrics)
            are_numbers = isinstance(given, Mapping) and all(v is None or is_finite(v) for v in given.values())
            require(are_numbers, f"{type(state.owner).__name__}.metrics must map names to finite numbers, or None.")
            metrics |= {f"train/curriculum/{self.names[at]}/{key}": value for key, value in given.items()}
        return metrics

    def saved(self) -> dict[str, Any]:
        return {self.names[at]: state.saved() for at, state in self._states.items()}

    def load(self, saved: Mapping[str, Any] | None) -> None:
        """Take what `saved` gave, or with None start afresh."""
        for at, state in self._states.items():
            state.load((saved or {}).get(self.names[at]), trains=saved is not None)

    def _prefix(self, at: int) -> str:
        """What tells a set's ids from the others', since two sources may pose one question differently."""
        return f"{self.names[at]}/" if len(self.sets) > 1 else ""

    def _key(self, at: int) -> tuple[int, ...]:
        return (at,) if len(self.sets) > 1 else ()

    def _index_at(self, at: int, drawn: int) -> int:
        return index_at(len(self.sets[at].problems), drawn, self.seed, *self._key(at))

    def _stream(self, at: int, own_turns: Sequence[int], step: int) -> Iterator[Problem]:
        """A set's problems for its turns in this step, and then its spare ones."""
        problems = self.sets[at].problems
        if at not in self._states:
            used = [self._index_at(at, turn) for turn in own_turns]
            yield from (problems[index] for index in used)
            yield from (problems[i] for i in spare_indices(len(problems), used, self.seed, step, *self._key(at)))
        random = Random(str([self.seed, int(Stream.CURRICULUM), step, at]))
        while True:
            yield from self._draw(at, max(1, len(own_turns)), random)

    def _draw(self, at: int, count: int, random: Random) -> list[Problem]:
        """Draw from a curriculum until `count` problems may be trained on."""
        state, name, kept, refused = self._states[at], self.names[at], list[Problem](), Counter[str]()
        while len(kept) < count:
            draw = partial(checked_draw, cast(Curriculum, state.owner), count - len(kept), random, name)
            drawn = self._call(state, "draw", draw)
            reasons = self._refusals(self.sets[at], drawn) if self.sets[at].curriculum else {}
            kept += [problem for index, problem in enumerate(drawn) if str(index) not in reasons]
            refused = refused + Counter(reasons.values()) if len(reasons) == len(drawn) else Counter()
            if refused.total() >= MOST_REFUSED:
                raise MelrlError(f"{name} has drawn {refused.total()} problems in a row that {' or '.join(refused)}.")
            for message in {f"{name} draws problems that {each}" for each in reasons.values()} - self._reported:
                self._reported.add(message)
                logger.warning("%s. Others are drawn in their place.", message)
        return kept

    def _refusals(self, of: TaskSet, drawn: Sequence[Problem]) -> dict[str, str]:
        """By index, why a problem cannot be trained on."""
        numbered = (replace(problem, id=str(index)) for index, problem in enumerate(drawn))
        these = replace(of, problems=of.problems.with_problems(numbered))
        reasons = dict.fromkeys(self._too_long(these), "are too long for the model")
        for benchmark in of.kept_out:
            reasons |= dict.fromkeys(these.overlap(benchmark), f"stand in {benchmark.name}")
        return reasons

    def _call(self, state: TrackedState, method: str, call: Callable[[], Any]) -> Any:
        """Rank 0's result, so that a curriculum with random numbers of its own cannot set the ranks apart."""
        with state.one_step():
            return self.ranks.gather(naming_failures(f"{type(state.owner).__name__}.{method}")(call))[0]
