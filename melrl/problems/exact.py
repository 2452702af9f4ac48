"""Rows as a task wrote them, with no clean-up: for a reward of one's own, verbatim, or through a template."""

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
    is_list,
    messages_in,
    plain_name,
    text_as_is,
    up_to_the_question,
)
from melrl.problems.choices import Choices, find_choices, with_reading
from melrl.problems.columns import CHATS, PROMPTS, Column, Row, TableHead, cell_at
from melrl.problems.problem_set import digest
from melrl.problems.source import SLOT, Source
from melrl.records import Messages, Problem, Verbatim


@dataclass(frozen=True)
class ExactLayout:
    """The columns to read as they are. `columns` has the prompt's parts, or those of the template by their slots."""

    source: Source
    columns: Mapping[str, Column]
    answer: Column
    choices: Choices | None = None

    @classmethod
    def choose(cls, rows: Sequence[Row], origin: str, source: Source, needs_question: bool = True) -> "ExactLayout":
        table = TableHead(rows, origin)
        if source.template is not None:
            columns = {name: _slot_column(table, name) for name in source.slots}
        elif source.verbatim:
            columns = {"": table.named(source.question) if source.question else _prompt_column(table, source.answer)}
        else:
            columns = {".".join(column): column for column in _question_columns(table, source, needs_question)}
        is_whole = source.exact or not columns or any(plain_name(name) in ("prompt", "messages") for name in columns)
        choices = None if is_whole else find_choices(rows, taken=list(columns))
        answer = table.named(source.answer) if source.answer else ()
        with suppress(MelrlError):  # a task needs no answer, and what an answer means is its reward's business
            answer = answer or table.answer(choices.columns if choices else ())
            if choices:
                choices = with_reading(choices, list(zip(rows, table.texts(answer, answer_text), strict=True)), origin)
        return cls(source, columns, answer, choices if answer else None)

    @property
    def question_name(self) -> str:
        return "+".join(".".join(column) for column in self.columns.values())

    @property
    def answer_name(self) -> str:
        return ".".join(self.answer)

    def problem(self, row: Row) -> Problem:
        """The row's problem. Its id covers every column, since one prompt with other tests is another problem."""
        source, extra = self.source, dict(row)
        messages: Messages = ()
        if source.template is not None:
            question = SLOT.sub(lambda slot: slot[1] or self._slot_text(row, slot[2]), source.template)
        else:
            cells = [cell_at(row, column) for column in self.columns.values()]
            messages = messages_in(cells[-1]) if cells else ()
            last = up_to_the_question(messages)[-1]["content"] if messages else "".join(map(text_as_is, cells[-1:]))
            question = " ".join(filter(None, [*map(text_as_is, cells[:-1]), last]))
            question = self.choices.listed(row, question) if self.choices else question
            extra.pop(".".join(self.columns[""]) if source.verbatim else "prompt", None)
        prompt = _json([question, messages])
        check_cell(prompt)
        identity = digest(prompt + "".join(sorted(_json([*cell]) for cell in extra.items() if cell[1] is not None)))
        answer = ""
        with suppress(UnreadableCell):  # the reward has the cell itself
            answer = _as_text(cell_at(row, self.answer)) if self.answer else ""
        if source.verbatim:
            asked = len(up_to_the_question(messages)) - 1 if messages else 0
            return Problem(identity, question, answer, extra, verbatim=Verbatim(messages, asked, source.special_tokens))
        # A prompt may end with the start of its reply. What follows the question in any other chat is the reply itself.
        chat = up_to_the_question(messages) if messages and self.question_name != "prompt" else messages
        return Problem(identity, question, answer, extra, chat=chat)

    def _slot_text(self, row: Row, slot: str) -> str:
        cell = cell_at(row, self.columns[slot])
        if cell is None:
            raise UnreadableCell(f"with no `{slot}`")
        return _as_text(cell)


def _question_columns(table: TableHead, source: Source, needed: bool) -> Sequence[Column]:
    """A row that has both a prompt and its bare question means the prompt."""
    if source.question:
        return table.joined(source.question)
    if whole := table.matching(["prompt"]) or table.matching(["messages"]):
        return whole[:1]
    if not table.has_question(source.answer) and (table.matching(["text"]) or not needed):
        return table.matching(["text"])[:1]
    return table.question(source.answer)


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


def _as_text(cell: Any) -> str:
    return _json(cell) if is_list(cell) or isinstance(cell, Mapping) else text_as_is(cell)


def _json(cell: Any) -> str:
    return json.dumps(cell, ensure_ascii=False, default=lambda other: getattr(other, "tolist", other.__str__)())


def _json_or_nothing(cell: Any) -> str:
    return "" if cell is None or (isinstance(cell, str) and not cell) else _json(cell)
