"""Rows as a task wrote them, with no clean-up: verbatim prompts, and questions from a template."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from melrl.errors import MelrlError, require
from melrl.problems.cells import (
    UnreadableCell,
    answer_text,
    check_cell,
    content_of,
    is_list,
    plain_name,
    role_of,
    unquoted,
)
from melrl.problems.columns import CHATS, PROMPTS, Column, Row, TableHead, cell_at
from melrl.problems.problem_set import digest
from melrl.problems.source import SLOT, Source
from melrl.records import Problem, Verbatim


@dataclass(frozen=True)
class ExactLayout:
    """The columns to read as they are. `columns` has the prompt's, or those of the template by their slots."""

    source: Source
    columns: Mapping[str, Column]
    answer: Column

    @classmethod
    def choose(cls, rows: Sequence[Row], origin: str, source: Source) -> "ExactLayout":
        table = TableHead(rows, origin)
        if source.template is not None:
            columns = {name: _slot_column(table, name) for name in source.slots}
        else:
            columns = {"": table.named(source.question) if source.question else _prompt_column(table, source.answer)}
        answer = table.named(source.answer) if source.answer else ()
        if not answer:
            with suppress(MelrlError):  # a task needs none, and a reward that does asks for it by name
                answer = table.answer(options=())
        return cls(source, columns, answer)

    @property
    def question_name(self) -> str:
        return "+".join(".".join(column) for column in self.columns.values())

    @property
    def answer_name(self) -> str:
        return ".".join(self.answer)

    def problem(self, row: Row) -> Problem:
        """The row's problem. Its id covers every column, since one prompt with other tests is another problem."""
        source, asked, extra = self.source, 0, dict(row)
        messages: tuple[dict[str, Any], ...] = ()
        if source.template is not None:
            question = SLOT.sub(lambda slot: slot[1] or self._slot_text(row, slot[2]), source.template)
        else:
            cell, column = cell_at(row, self.columns[""]), self.columns[""]
            if messages := _messages(cell):
                asked = max((at for at, each in enumerate(messages) if each["role"] == "user"), default=-1)
                if asked < 0:
                    raise UnreadableCell("with no user message")
            question = messages[asked].get("content", "") if messages else _text(cell)
            extra = {name: cell for name, cell in row.items() if (name,) != column}
        verbatim = Verbatim(messages, asked, source.special_tokens) if source.verbatim else None
        answer = ""
        if self.answer:
            with suppress(UnreadableCell):  # the reward has the cell itself
                answer = answer_text(cell_at(row, self.answer))
        prompt = _json([question, messages])
        check_cell(prompt)
        cells = sorted(_json([name, cell]) for name, cell in extra.items() if cell is not None)
        return Problem(digest(prompt + "".join(cells)), question, answer, extra, verbatim=verbatim)

    def _slot_text(self, row: Row, slot: str) -> str:
        cell = cell_at(row, self.columns[slot])
        if cell is None:
            raise UnreadableCell(f"with no `{slot}`")
        return _json(cell) if is_list(cell) or isinstance(cell, Mapping) else _text(cell)


def _prompt_column(table: TableHead, answer: str | None) -> Column:
    """The column of a verbatim prompt. A row that has both a prompt and its bare question means the prompt."""
    for names in ((*PROMPTS, *CHATS), ("text",)):
        if filled := [each for each in table.matching(names) if any(table.texts(each, _json_or_nothing))]:
            chosen, *others = filled
            if differing := [other for other in others if not table.agree(chosen, other, _json_or_nothing, str.__eq__)]:
                table.refuse("question", [chosen, *differing])
            return chosen
    *bodies, chosen = columns = table.question(answer)
    slots = " ".join(f"{{{'.'.join(column)}}}" for column in columns)
    require(not bodies, f'{table.origin} has its question in parts. Join them, as with `template: "{slots}"`.')
    return chosen


def _slot_column(table: TableHead, slot: str) -> Column:
    """The column that a template's slot names, which may be a whole record."""
    if not table.matching([slot]):
        for column in table.columns:
            if plain_name(column[0]) == plain_name(slot):
                return column[:1]
    try:
        return table.named(slot)
    except MelrlError as error:
        raise MelrlError(f"{error} For a template to keep {{{slot}}} as it is, write {{{{{slot}}}}}.") from None


def _messages(cell: Any) -> tuple[dict[str, Any], ...]:
    """A cell's chat messages, or none for a cell that is text."""
    turns = unquoted(cell)
    if not (is_list(turns) and all(isinstance(turn, Mapping) and {"role", "from"} & turn.keys() for turn in turns)):
        if is_list(cell):
            raise UnreadableCell("with a list for a question")
        return ()
    messages = [*map(_message, turns)]
    # An empty last turn only marks where the reply goes.
    if messages and messages[-1]["role"] == "assistant" and not messages[-1]["content"]:
        messages.pop()
    if not messages:
        raise UnreadableCell("with no question")
    return tuple(messages)


def _message(turn: Mapping[str, Any]) -> dict[str, Any]:
    # Parquet fills in the fields that only other turns have.
    others = {key: value for key, value in turn.items() if value is not None and key not in ("from", "value")}
    return others | {"role": role_of(turn), "content": _text(content_of(turn, ""))}


def _text(cell: Any) -> str:
    check_cell(cell)
    return "" if cell is None else str(cell)


def _json(cell: Any) -> str:
    return json.dumps(cell, ensure_ascii=False, default=lambda other: getattr(other, "tolist", other.__str__)())


def _json_or_nothing(cell: Any) -> str:
    return "" if cell is None or (isinstance(cell, str) and not cell) else _json(cell)
