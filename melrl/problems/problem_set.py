"""A loaded problem set, with the account of what was left out of it."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, overload

from melrl.errors import require
from melrl.problems.source import Source
from melrl.records import Problem

ROWS_SHOWN = 5


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]


def question_id(question: str) -> str:
    return digest(" ".join(question.split()))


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
    _as_written: Mapping[str, Problem] = field(default_factory=dict)  # by id, before `with_answers`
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
        rows = ([each.question, each.answer, *each.chat * (len(each.chat) > 1)] for each in self.as_written())
        return digest("".join(digest(json.dumps(row, default=repr)) for row in rows))

    def with_answers(self, answers: Mapping[str, str]) -> "ProblemSet":
        """The set with these answers, by id, in a maths reward's form."""
        written = {each.id: each for each in self if each.answer != answers[each.id]}
        problems = tuple(replace(each, answer=answers[each.id]) if each.id in written else each for each in self)
        return replace(self, _problems=problems, _as_written=written)

    def as_written(self) -> "ProblemSet":
        """The set before `with_answers`, for any other reward."""
        return replace(self, _problems=tuple(self._as_written.get(each.id, each) for each in self), _as_written={})

    def with_problems(self, problems: Iterable[Problem]) -> "ProblemSet":
        return replace(self, _problems=tuple(problems), _corpus=[])

    def with_only_questions(self) -> "ProblemSet":
        """A set that was read already, as formats 1 and 2 read it: a chat was its one question."""
        several = [each.id for each in self if sum(turn["role"] == "user" for turn in each.chat) > 1]
        kept = self.as_written().without(several, "with several user messages")
        ids = {each.id: question_id(each.question) if each.chat else each.id for each in kept}
        plain = kept.with_problems({ids[each.id]: replace(each, id=ids[each.id], chat=()) for each in kept}.values())
        return replace(plain, _row_of={new: self._row_of[old] for old, new in ids.items()})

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
