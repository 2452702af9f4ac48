"""From any source to a clean problem set."""

import logging
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from melrl.errors import require
from melrl.problems import hub
from melrl.problems.catalog import Table, open_source
from melrl.problems.cells import same_answer
from melrl.problems.columns import Rows
from melrl.problems.exact import ExactLayout
from melrl.problems.problem_set import Dropped, ProblemSet, digest
from melrl.problems.reading import Reader, Reading
from melrl.problems.source import Source
from melrl.problems.splits import choose_split
from melrl.records import Problem
from melrl.rewards.extraction import AnswerFormat
from melrl.rewards.math_reward import can_be_won

if TYPE_CHECKING:
    import datasets

logger = logging.getLogger("melrl")

IN_MEMORY = "problems"


def load_problems(
    source: "str | Path | Source | datasets.Dataset | Sequence[Problem | Mapping[str, Any]] | ProblemSet",
    split: str = "train",
    **settings: Any,
) -> ProblemSet:
    """Read a problem set. Repeated and unusable rows are left out, and listed in the result's `dropped`.

    Args:
        source: A catalog name, Hugging Face id or path, a `Source`, a `datasets.Dataset`, or a list of `Problem`
            objects or of rows.
        split: The split to prefer where the source names none. A set with one split gives that one.
        **settings: Fields of `Source`, such as `verbatim=True`, which data in memory has no other place for.
    """
    if isinstance(source, ProblemSet):
        require(not settings, f"{source.name} has been read already, so {', '.join(settings)} would have no effect.")
        return source
    if isinstance(source, str | Path):
        source = Source(str(source))
    if isinstance(source, Source):
        source = replace(source, **settings)
        return _read(open_source(source, split), source)
    require(not settings.keys() & {"config", "encoding"}, "Data in memory has no `config` or `encoding` to set.")
    given = Source(IN_MEMORY, **settings)
    are_problems = isinstance(source, list | tuple) and any(isinstance(row, Problem) for row in source[:1])
    return _read(Table.of(IN_MEMORY, "the given data", _rows_in_memory(source, given, split)), given, are_problems)


def report_unwinnable(problems: ProblemSet, answer_format: AnswerFormat) -> None:
    if ids := [each.id for each in problems if each.answer and not can_be_won(each.answer, answer_format)]:
        example = next(each.answer for each in problems if each.id == ids[0])
        rows = problems.rows_of(ids, f"with an answer that no reply can match under answer_format={answer_format}")
        logger.warning("%s: %s, such as %r. They will always be scored wrong.", problems.name, rows, example[:80])


def _read(table: Table, source: Source, are_problems: bool = False) -> ProblemSet:
    problems = _take_part(_clean(table, source), source)
    if source.exact or are_problems:  # which may be no maths
        return problems
    report_unwinnable(problems, "boxed")
    return problems.with_letters()


def _rows_in_memory(data: Any, settings: Source, split: str) -> Rows:
    library = sys.modules.get("datasets")  # whoever holds a Dataset has imported it
    if library and isinstance(data, library.DatasetDict):
        data = data[choose_split(data, settings, split)]
    if library and isinstance(data, library.Dataset):
        return hub.dataset_rows(data)
    require(
        isinstance(data, Sequence),
        f"Cannot read problems from a {type(data).__name__}. Give a name, path, Source, Dataset or list of rows.",
    )
    return enumerate(data, start=1)


def _clean(table: Table, source: Source) -> ProblemSet:
    reader, name = Reader(source), re.sub(r"[^\w.-]+", "_", source.name or table.name)
    problems, row_of, dropped = _distinct(reader.read(table), name)
    require(bool(reader.layouts), f"{table.origin} has no rows.")
    question_name, answer_name = reader.column_names()
    require(len(row_of) == len(problems), f"{table.origin}: different problems share an id. Give each its own.")
    loaded = ProblemSet(
        name=name,
        origin=table.origin,
        question_column=question_name,
        answer_column=answer_name,
        rows_read=len(problems) + sum(each.count for each in dropped),
        dropped=dropped,
        source=source,
        _problems=problems,
        _row_of=row_of,
    )
    require(
        bool(problems),
        f"{table.origin} has no usable problem in the columns `{question_name}` and `{answer_name}`: "
        f"dropped {', '.join(map(str, dropped))}. If these are the wrong columns, set `question` and `answer`.",
    )
    return loaded


def _distinct(rows: Iterable[Reading], name: str) -> tuple[tuple[Problem, ...], dict[str, int], tuple[Dropped, ...]]:
    """One pass, which holds the distinct problems and only the numbers of the other rows."""
    seen: dict[str, tuple[Problem, list[int]]] = {}
    conflicts: set[str] = set()
    dropped: defaultdict[str, list[int]] = defaultdict(list)
    for number, row, layout, question, answer, fault in rows:
        exact = isinstance(layout, ExactLayout)
        if fault or not (question.strip() if exact else question and answer):
            dropped[fault or ("with no answer" if question and not exact else "with no question")].append(number)
            continue
        key = row.id if exact else _identity(question)
        if key in seen:
            first, numbers = seen[key]
            numbers.append(number)
            if not same_answer(first.answer, answer):
                conflicts.add(key)
        elif isinstance(row, Problem) or isinstance(layout, ExactLayout):
            seen[key] = replace(row, id=str(row.id), answer=answer, source=name), [number]
        else:
            seen[key] = Problem(key, question, answer, layout.extra(row), name), [number]
    for key in conflicts:
        dropped["with conflicting answers"] += seen.pop(key)[1]
    dropped["repeated"] = [number for _, numbers in seen.values() for number in numbers[1:]]
    return (
        tuple(problem for problem, _ in seen.values()),
        {problem.id: numbers[0] for problem, numbers in seen.values()},
        tuple(Dropped(reason, tuple(sorted(numbers))) for reason, numbers in dropped.items() if numbers),
    )


def _identity(question: str) -> str:
    return digest(" ".join(question.split()))


def _take_part(problems: ProblemSet, source: Source) -> ProblemSet:
    """Ids are hashes of the questions, so their order is a shuffle that no seed, library or row order changes."""
    require(
        source.skip < len(problems), f"{source.path} has {len(problems):,} problems; skip: {source.skip} leaves none."
    )
    order = sorted(problem.id for problem in problems)
    beyond = order[source.skip + source.limit :] if source.limit else []
    return problems.without(order[: source.skip], "by `skip`").without(beyond, "by `limit`")
