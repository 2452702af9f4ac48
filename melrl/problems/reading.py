"""From each row of a table to its problem."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

from melrl.errors import MelrlError, require
from melrl.inputs.sizes import MAX_CHARACTERS, check_length
from melrl.problems.catalog import CATALOG, Table
from melrl.problems.cells import SEVERAL_QUESTIONS, UnreadableCell, is_list, is_message
from melrl.problems.columns import Layout, Rows, choose_layout
from melrl.problems.exact import ExactLayout
from melrl.problems.instructions import split_instruction
from melrl.problems.problem_set import digest
from melrl.problems.source import Source
from melrl.records import Problem

logger = logging.getLogger("melrl")

SAMPLE_ROWS = 1000
SAMPLE_CHARACTERS = 50 * MAX_CHARACTERS
_KEEP_ROWS = (
    "as in any later row. To give the model each row as it is, set `verbatim: true` in the source (--verbatim in "
    "`melrl data`)."
)
_KEEP_INSTRUCTIONS = (
    "as is its like in later rows. The prompt adds its own instruction, which `data.prompt.instruction` sets. "
    "`verbatim: true` keeps rows as they are."
)


def question_id(question: str) -> str:
    return digest(" ".join(question.split()))


class Reader:
    """Reads a table. Each part has its columns chosen as if it stood alone, and row numbers run on through them."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.layouts: list[Layout | ExactLayout] = []
        self._advised = {_KEEP_ROWS} if source.path.lower() in CATALOG else set()  # the clean-up suits those sets

    def read(self, table: Table) -> Iterator[tuple[int, Problem | str]]:
        """Each row's number, with its problem or the reason to drop it."""
        offset = 0
        for origin, unchecked in table.parts.items():
            rows = _records(unchecked, origin)
            if not (sample := _sample(rows)):
                if len(table.parts) > 1:
                    logger.warning("%s has no rows.", origin)
                continue
            layout = self._layout([row for _, row in sample if not isinstance(row, UnreadableCell)], origin)
            self.layouts.append(layout)
            for number, row in chain(sample, rows):
                place = f"{origin}, row {number}"
                try:
                    yield offset + number, self._problem(row, layout, place)
                except UnreadableCell as reason:
                    if str(reason) == SEVERAL_QUESTIONS:
                        self._warn_once(f"{place}: a row {reason} is dropped", _KEEP_ROWS)
                    yield offset + number, str(reason)
            offset += number

    def _layout(self, rows: list[Any], origin: str) -> Layout | ExactLayout:
        if not self.source.exact:
            return choose_layout(rows, origin, self.source.question, self.source.answer)
        require(not any(isinstance(row, Problem) for row in rows), "`verbatim` and `template` read rows, not Problems.")
        return ExactLayout.choose(rows, origin, self.source)

    def _problem(self, row: Any, layout: Layout | ExactLayout, place: str) -> Problem:
        if isinstance(row, UnreadableCell):
            raise row
        if isinstance(row, Problem):
            problem = replace(row, id=str(row.id), answer=str(row.answer))
        else:
            problem = layout.problem(row) if isinstance(layout, ExactLayout) else self._cleaned(row, layout, place)
        for turn in problem.verbatim.messages if problem.verbatim else ():
            check_length(turn["content"], f"{place}: a message")
        check_length(problem.question, f"{place}: the question")
        check_length(problem.answer, f"{place}: the answer")
        if not problem.question.strip():
            raise UnreadableCell("with no question")
        if not (problem.answer or self.source.exact):
            raise UnreadableCell("with no answer")
        return problem

    def _cleaned(self, row: Any, layout: Layout, place: str) -> Problem:
        question, answer = layout.read(row)
        if _KEEP_ROWS not in self._advised and (left_out := layout.left_out(row, question)):
            self._warn_once(f"{place}: {left_out}", _KEEP_ROWS)
        question, instruction = split_instruction(question)
        if instruction:
            self._warn_once(f"{place}: {instruction!r} is taken out of the question", _KEEP_INSTRUCTIONS)
        if layout.choices:
            question, answer = layout.choices.apply(row, question, answer)
        return Problem(question_id(question), question, answer, layout.extra(row))

    def _warn_once(self, what: str, advice: str) -> None:
        if advice not in self._advised:
            self._advised.add(advice)
            logger.warning("%s, %s", what, advice)


def _records(rows: Rows, origin: str) -> Rows:
    for number, row in rows:
        if isinstance(row, dict) and "0" in row and all(map(is_message, row.values())):
            row = list(row.values())  # how `datasets` stores a row that was a list
        if not isinstance(row, dict | Mapping | Problem | UnreadableCell):
            if not (is_list(row) and len(row) and all(map(is_message, row))):
                raise MelrlError(f"{origin}, row {number} is not a record with named fields: {row!r:.60}")
            row = _from_turns(row)
        yield number, row


def _from_turns(turns: Any) -> dict[str, Any]:
    """A row that is a chat, in which a turn holds the `ground_truth`."""
    truth = next((turn["ground_truth"] for turn in turns if turn.get("ground_truth") is not None), None)
    return {"messages": turns, "ground_truth": truth.get("value", truth) if isinstance(truth, Mapping) else truth}


def _sample(rows: Rows) -> list[tuple[int, Any]]:
    """The rows that decide the columns. Huge rows are fewer, so that they are refused before they fill the memory."""
    sample, characters = [], 0
    for number, row in rows:
        sample.append((number, row))
        characters += _characters(row)
        if len(sample) == SAMPLE_ROWS or characters > SAMPLE_CHARACTERS:
            break
    return sample


def _characters(cell: Any) -> int:
    if isinstance(cell, dict | list):
        return sum(map(_characters, cell.values() if isinstance(cell, dict) else cell))
    return len(cell) if isinstance(cell, str) else 0
