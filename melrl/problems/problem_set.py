"""A loaded problem set, with the account of what was left out of it."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, overload

from melrl.errors import require
from melrl.problems.listed_options import with_letter
from melrl.problems.source import Source
from melrl.records import Problem

ROWS_SHOWN = 5


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]


@dataclass(frozen=True)
class Dropped:
    """The rows that were left out for one reason. Rows count from 1, and are line numbers in JSONL, CSV and TSV."""

    reason: str
    rows: tuple[int, ...] = field(repr=False)

    @property
    def count(self) -> int:
        return len(self.rows)

    def __str__(self) -> str:
        first = ", ".join(map(str, self.rows[:ROWS_SHOWN])) + (", ..." if self.count > ROWS_SHOWN else "")
        return f"{self.count:,} {self.reason} ({'row' if self.count == 1 else 'rows'} {first})"


@dataclass(frozen=True, eq=False, repr=False)
class ProblemSet(Sequence[Problem]):
    """An immutable sequence of distinct problems, as `load_problems` returns it.

    Attributes:
        name: The set's name in metrics.
        origin: The file, or the dataset and split, that was read.
        question_column: The column that the questions came from.
        answer_column: The column that the answers came from.
        dropped: The rows left out, by reason.
        source: The settings that it was read with.
    """

    name: str
    origin: str
    question_column: str
    answer_column: str
    dropped: tuple[Dropped, ...]
    source: Source
    _problems: tuple[Problem, ...]
    _row_of: Mapping[str, int]
    _as_written: Mapping[str, Problem] = field(default_factory=dict)  # by id, before `with_letters`
    _corpus: list[Any] = field(default_factory=list)  # what `find_overlap` made of this set, or of one that holds it

    @overload
    def __getitem__(self, index: int) -> Problem: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Problem]: ...
    def __getitem__(self, index: int | slice) -> Problem | Sequence[Problem]:
        return self._problems[index]

    def __len__(self) -> int:
        return len(self._problems)

    def __iter__(self) -> Iterator[Problem]:
        return iter(self._problems)

    def __repr__(self) -> str:
        return f"<ProblemSet {self.summary()}>"

    @property
    def rows_read(self) -> int:
        """How many rows the source holds."""
        return len(self) + sum(each.count for each in self.dropped)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the questions and answers, in order. Where cells are taken as they are, it covers every column."""
        if self.source.exact:
            reading = [self.source.verbatim, self.source.special_tokens, self.answer_column]
            return digest(json.dumps(reading) + "".join(problem.id for problem in self))
        return digest("".join(digest(json.dumps([problem.question, problem.answer])) for problem in self.as_written()))

    def with_letters(self) -> "ProblemSet":
        """Where a question lists its options, an option's text becomes `(B) text`, so that `MathReward` pays both."""
        problems = tuple(replace(each, answer=with_letter(each.question, each.answer)) for each in self)
        return replace(self, _problems=problems, _as_written={each.id: each for each in self})

    def as_written(self) -> "ProblemSet":
        """The set without the letters that `with_letters` added, for any other reward."""
        return replace(self, _problems=tuple(self._as_written.get(each.id, each) for each in self), _as_written={})

    def rows_of(self, ids: Iterable[str], reason: str) -> Dropped:
        return Dropped(reason, tuple(sorted(self._row_of[each] for each in ids)))

    def summary(self) -> str:
        """One line that accounts for every row."""
        counts = f"{self.name}: {len(self):,} problems from {self.rows_read:,} rows"
        return f"{counts}; dropped {', '.join(map(str, self.dropped))}" if self.dropped else counts

    def without(self, ids: Iterable[str], reason: str) -> "ProblemSet":
        """The set less these problems. `reason` follows their count in the summary, as in "3 too long"."""
        unwanted = set(ids)
        if not unwanted:
            return self
        kept = tuple(problem for problem in self if problem.id not in unwanted)
        unknown = sorted(unwanted - {problem.id for problem in self})
        require(not unknown, f"{self.name} has no problems with the ids {unknown[:ROWS_SHOWN]}.")
        dropped = self.rows_of(unwanted, reason)
        return replace(self, _problems=kept, dropped=(*self.dropped, dropped), _corpus=[*self._corpus])
