"""From any source to a clean problem set."""

import json
import logging
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from melrl.errors import require
from melrl.problems import hub
from melrl.problems.catalog import NAMES, Table, open_source
from melrl.problems.cells import UnreadableCell, answer_text, same_answer
from melrl.problems.columns import Rows, cell_at
from melrl.problems.curriculum import Curriculum
from melrl.problems.listed_options import with_letter
from melrl.problems.problem_set import Dropped, ProblemSet, digest
from melrl.problems.reading import Needs, Reader, prompt_id
from melrl.problems.source import Source
from melrl.problems.splits import choose_split
from melrl.records import Problem
from melrl.rewards.extraction import AnswerFormat
from melrl.rewards.kinds import is_math
from melrl.rewards.math_reward import can_be_won
from melrl.rewards.weighted import as_reward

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
    own = replace(source, **settings) if isinstance(source, Source) else SimpleNamespace(**settings)
    reward, episodes = getattr(own, "reward", None), getattr(own, "environment", None) is not None
    needs = Needs(not episodes if reward is None else is_math(as_reward(reward)), episodes)
    problems = read_problems(source, split, needs, **settings)
    given_whole = isinstance(source, ProblemSet) or (isinstance(source, list | tuple) and Problem in map(type, source))
    if given_whole or not (needs.math if problems.source.clean_up is None else problems.source.clean_up):
        return problems
    return for_math(problems, None if problems.source.exact else "boxed")  # such a set may be no maths


def read_problems(source: Any, split: str, needs: Needs, **settings: Any) -> ProblemSet:
    """`load_problems`, for a caller that knows the task. The answers of a source that is `as_is` stay as written."""
    if isinstance(source, ProblemSet):
        require(not settings, f"{source.name} has been read already, so {', '.join(settings)} would have no effect.")
        return source.with_only_questions() if needs.only_questions else source
    is_made = isinstance(getattr(source, "path", source), Curriculum)
    require(not is_made, "A Curriculum has no fixed problems to load. Call its `draw`, or give it to the DataModule.")
    in_memory = not isinstance(source, str | Path | Source)
    no_file = in_memory and settings.keys() & {"config", "encoding"}
    require(not no_file, "Data in memory has no `config` or `encoding` to set.")
    given = source if isinstance(source, Source) else Source(IN_MEMORY if in_memory else source)
    given = replace(given, **settings)
    if given.clean_up is None and not given.exact:  # a catalog name stands for its problems, however they are stored
        name = str(given.path).lower()
        given = replace(given, clean_up=name != "guess" and (needs.math or needs.only_questions or name in NAMES))
    origin = "the given data"
    table = Table(IN_MEMORY, origin, {origin: _rows_in_memory(source, given, split)}) if in_memory else None
    return _take_part(_distinct(table or open_source(given, split), given, needs), given)


def for_math(problems: ProblemSet, answer_format: AnswerFormat | None) -> ProblemSet:
    """The set with its answers cleaned up. For a `MathReward` of this format, those that it cannot pay are reported."""
    answers = {each.id: each.answer for each in problems}
    if problems.source.as_is and problems.answer_column:
        answers = {each.id: _final_answer(each, problems.answer_column) for each in problems}
    if answer_format is None:
        return problems.with_answers(answers)
    if ids := [key for key, answer in answers.items() if answer and not can_be_won(answer, answer_format)]:
        rows = problems.rows_of(ids, f"with an answer that no reply can match under answer_format={answer_format}")
        logger.warning(
            "%s: %s, such as %r. They will always be scored wrong.", problems.name, rows, answers[ids[0]][:80]
        )
    return problems.with_answers({each.id: with_letter(each.question, answers[each.id]) for each in problems})


def _final_answer(problem: Problem, column: str) -> str:
    cell = problem.extra.get(column, cell_at(problem.extra, tuple(column.split("."))))
    with suppress(UnreadableCell):
        return answer_text(problem.answer if cell is None else cell)
    return ""


def _rows_in_memory(data: Any, settings: Source, split: str) -> Rows:
    library = sys.modules.get("datasets")  # whoever holds a Dataset has imported it
    if library and isinstance(data, library.DatasetDict):
        data = data[choose_split(data, settings, split)]
    if library and isinstance(data, library.Dataset):
        return hub.dataset_rows(data)
    require(
        isinstance(data, Sequence),
        f"Cannot read problems from a {type(data).__name__}. Give a name, path, Source, Dataset or list of rows. "
        "To generate problems as the run goes on, write a melrl.Curriculum.",
    )
    return enumerate(data, start=1)


def _distinct(table: Table, source: Source, needs: Needs) -> ProblemSet:
    """The table's distinct problems, in one pass that keeps only the numbers of the other rows."""
    reader, name = Reader(source, needs), re.sub(r"[^\w.-]+", "_", source.name or table.name)
    by_all_columns = source.as_is or needs.episodes  # one prompt with other tests or secrets is another problem
    seen: dict[str, tuple[Problem, list[int]]] = {}
    conflicts: set[str] = set()
    dropped: defaultdict[str, list[int]] = defaultdict(list)
    for number, problem in reader.read(table):
        if isinstance(problem, str):
            dropped[problem].append(number)
        elif (key := problem.id if source.exact else (_content_id if by_all_columns else prompt_id)(problem)) in seen:
            first, numbers = seen[key]
            numbers.append(number)
            if not same_answer(first.answer, problem.answer):
                conflicts.add(key)
        else:
            seen[key] = replace(problem, source=name), [number]
    for key in conflicts:
        dropped["with conflicting answers"] += seen.pop(key)[1]
    dropped["repeated"] = [number for _, numbers in seen.values() for number in numbers[1:]]
    if by_all_columns and not source.exact and not reader.given_whole:
        seen = _with_short_ids(seen)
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


def _content_id(problem: Problem) -> str:
    cells = sorted(
        json.dumps([str(name), cell], default=repr) for name, cell in problem.extra.items() if cell is not None
    )
    return digest(json.dumps([problem.question, problem.answer, problem.messages, cells], default=repr))


def _with_short_ids(seen: Mapping[str, tuple[Problem, list[int]]]) -> dict[str, tuple[Problem, list[int]]]:
    """A prompt that stands once has the id that it has under any reward, and so its place under `limit` and `skip`."""
    ids = {key: prompt_id(problem) for key, (problem, _) in seen.items()}
    counts = Counter(ids.values())
    return {
        key: (replace(problem, id=ids[key] if counts[ids[key]] == 1 else key), rows)
        for key, (problem, rows) in seen.items()
    }


def _take_part(problems: ProblemSet, source: Source) -> ProblemSet:
    """Apply `skip` and `limit`, in the order of the ids: a shuffle that no seed, library or row order changes."""
    require(
        source.skip < len(problems), f"{source.path} has {len(problems):,} problems; skip: {source.skip} leaves none."
    )
    order = sorted(problem.id for problem in problems)
    beyond = order[source.skip + source.limit :] if source.limit else []
    return problems.without(order[: source.skip], "by `skip`").without(beyond, "by `limit`")
