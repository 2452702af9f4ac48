"""From each row of a table to its problem."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

from melrl.errors import MelrlError, require
from melrl.inputs.sizes import MAX_CHARACTERS, check_length
from melrl.problems.catalog import CATALOG, Table
from melrl.problems.cells import UnreadableCell, is_list, is_message
from melrl.problems.columns import Layout, Rows, choose_layout
from melrl.problems.exact import ExactLayout
from melrl.problems.instructions import split_instruction
from melrl.problems.problem_set import question_id
from melrl.problems.source import Source
from melrl.records import Problem

logger = logging.getLogger("melrl")

SAMPLE_ROWS = 1000
SAMPLE_CHARACTERS = 50 * MAX_CHARACTERS
_KEEP_ROWS = "as in any later row. `clean_up: false` in the source keeps rows as they are."
_KEEP_INSTRUCTIONS = (
    "as is its like in later rows. The prompt adds its own instruction, which `data.prompt.instruction` sets. "
    "`clean_up: false` in the source keeps rows as they are."
)


class Needs(NamedTuple):
    """What a task needs of its rows.

    Attributes:
        math: Its reward wants the maths clean-up.
        episodes: An environment plays them. It may read any column, and give the opening itself.
        only_questions: As formats 1 and 2 read them: cleaned up for any reward, and a chat as its one question.
    """

    math: bool = True
    episodes: bool = False
    only_questions: bool = False


def prompt_id(problem: Problem) -> str:
    """A hash of the question, and of the chat's other messages if it has any."""
    others = [(each["role"], each["content"]) for each in problem.chat] if len(problem.chat) > 1 else ""
    return question_id(f"{problem.question}{others}")


class Reader:
    """Reads a table. Each part has its columns chosen as if it stood alone, and row numbers run on through them."""

    def __init__(self, source: Source, needs: Needs) -> None:
        self.source, self.needs = source, needs
        self.given_whole = False  # whether the rows are Problems, with ids of their own
        self.layouts: list[Layout | ExactLayout] = []
        self._advised = {_KEEP_ROWS} if str(source.path).lower() in CATALOG else set()  # the clean-up suits those sets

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
                    yield offset + number, str(reason)
            offset += number

    def _layout(self, rows: list[Any], origin: str) -> Layout | ExactLayout:
        source, self.given_whole = self.source, any(isinstance(row, Problem) for row in rows)
        require(not (self.given_whole and source.exact), "`verbatim` and `template` read rows, not Problems.")
        if self.given_whole or not source.as_is:
            return choose_layout(rows, origin, source.question, source.answer)
        return ExactLayout.choose(rows, origin, source, needs_question=not self.needs.episodes)

    def _problem(self, row: Any, layout: Layout | ExactLayout, place: str) -> Problem:
        if isinstance(row, UnreadableCell):
            raise row
        if isinstance(row, Problem):
            problem = replace(row, id=str(row.id), answer=str(row.answer))
        else:
            problem = layout.problem(row) if isinstance(layout, ExactLayout) else self._cleaned(row, layout, place)
        for turn in problem.messages:
            check_length(turn["content"], f"{place}: a message")
        check_length(problem.question, f"{place}: the question")
        check_length(problem.answer, f"{place}: the answer")
        if not (problem.question.strip() or self.needs.episodes):
            raise UnreadableCell("with no question")
        if not (problem.answer or self.source.as_is):
            raise UnreadableCell("with no answer")
        return problem

    def _cleaned(self, row: Any, layout: Layout, place: str) -> Problem:
        question, answer = layout.read(row)
        if _KEEP_ROWS not in self._advised and layout.is_rewritten(row, question):
            self._warn_once(f"{place}: a control character is read as the start of a LaTeX command", _KEEP_ROWS)
        question, instruction = split_instruction(question)
        if instruction:
            self._warn_once(f"{place}: {instruction!r} is taken out of the question", _KEEP_INSTRUCTIONS)
        if layout.choices:
            question, answer = layout.choices.apply(row, question, answer)
        chat = layout.chat(row)
        if self.needs.only_questions and sum(each["role"] == "user" for each in chat) > 1:
            raise UnreadableCell("with several user messages")
        chat = () if self.needs.only_questions or not chat else (*chat[:-1], {"role": "user", "content": question})
        problem = Problem(question_id(question), question, answer, layout.extra(row), chat=chat)
        return replace(problem, id=prompt_id(problem)) if len(chat) > 1 else problem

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
