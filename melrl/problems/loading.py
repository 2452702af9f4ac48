"""From any source to a clean problem set."""

import logging
import re
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from melrl.errors import require
from melrl.problems import hub
from melrl.problems.catalog import Table, open_source
from melrl.problems.cells import same_answer
from melrl.problems.columns import Rows
from melrl.problems.problem_set import Dropped, ProblemSet
from melrl.problems.reading import Reader, question_id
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
    problems = read_problems(source, split, **settings)
    given_whole = isinstance(source, ProblemSet) or (isinstance(source, list | tuple) and Problem in map(type, source))
    return problems if problems.source.exact or given_whole else for_math(problems, "boxed")  # those may be no maths


def read_problems(source: Any, split: str, **settings: Any) -> ProblemSet:
    """`load_problems`, for a caller that knows the reward."""
    if isinstance(source, ProblemSet):
        require(not settings, f"{source.name} has been read already, so {', '.join(settings)} would have no effect.")
        return source
    if isinstance(source, str | Path | Source):
        source = replace(source if isinstance(source, Source) else Source(str(source)), **settings)
        return _take_part(_clean(open_source(source, split), source), source)
    require(not settings.keys() & {"config", "encoding"}, "Data in memory has no `config` or `encoding` to set.")
    given, origin = Source(IN_MEMORY, **settings), "the given data"
    return _take_part(_clean(Table(IN_MEMORY, origin, {origin: _rows_in_memory(source, given, split)}), given), given)


def for_math(problems: ProblemSet, answer_format: AnswerFormat) -> ProblemSet:
    """The set as `MathReward` needs it. Answers that no reply can match are reported."""
    if ids := [each.id for each in problems if each.answer and not can_be_won(each.answer, answer_format)]:
        example = next(each.answer for each in problems if each.id == ids[0])
        rows = problems.rows_of(ids, f"with an answer that no reply can match under answer_format={answer_format}")
        logger.warning("%s: %s, such as %r. They will always be scored wrong.", problems.name, rows, example[:80])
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
    """The table's distinct problems, in one pass that keeps only the numbers of the other rows."""
    reader, name = Reader(source), re.sub(r"[^\w.-]+", "_", source.name or table.name)
    seen: dict[str, tuple[Problem, list[int]]] = {}
    conflicts: set[str] = set()
    dropped: defaultdict[str, list[int]] = defaultdict(list)
    for number, problem in reader.read(table):
        if isinstance(problem, str):
            dropped[problem].append(number)
        elif (key := problem.id if source.exact else question_id(problem.question)) in seen:
            first, numbers = seen[key]
            numbers.append(number)
            if not same_answer(first.answer, problem.answer):
                conflicts.add(key)
        else:
            seen[key] = replace(problem, source=name), [number]
    for key in conflicts:
        dropped["with conflicting answers"] += seen.pop(key)[1]
    dropped["repeated"] = [number for _, numbers in seen.values() for number in numbers[1:]]
    loaded = ProblemSet(
        name=name,
        origin=table.origin,
        question_column=", ".join(dict.fromkeys(layout.question_name for layout in reader.layouts)),
        answer_column=", ".join(dict.fromkeys(layout.answer_name for layout in reader.layouts)),
        dropped=tuple(Dropped(reason, tuple(sorted(numbers))) for reason, numbers in dropped.items() if numbers),
        source=source,
        _problems=tuple(problem for problem, _ in seen.values()),
        _row_of={problem.id: numbers[0] for problem, numbers in seen.values()},
    )
    require(loaded.rows_read > 0, f"{table.origin} has no rows.")
    require(len(loaded._row_of) == len(loaded), f"{table.origin}: different problems share an id. Give each its own.")
    require(
        len(loaded) > 0,
        f"{table.origin} has no usable problem in the columns `{loaded.question_column}` and `{loaded.answer_column}`: "
        f"dropped {', '.join(map(str, loaded.dropped))}. If these are the wrong columns, set `question` and `answer`.",
    )
    return loaded


def _take_part(problems: ProblemSet, source: Source) -> ProblemSet:
    """Apply `skip` and `limit`, in the order of the ids: a shuffle that no seed, library or row order changes."""
    require(
        source.skip < len(problems), f"{source.path} has {len(problems):,} problems; skip: {source.skip} leaves none."
    )
    order = sorted(problem.id for problem in problems)
    beyond = order[source.skip + source.limit :] if source.limit else []
    return problems.without(order[: source.skip], "by `skip`").without(beyond, "by `limit`")
