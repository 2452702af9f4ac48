"""Choosing the columns that hold the question and the answer."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NoReturn

from melrl.errors import MelrlError, require
from melrl.inputs.escapes import restore_commands
from melrl.problems.cells import (
    UnreadableCell,
    answer_text,
    is_list,
    marked_answer,
    messages_in,
    plain_name,
    question_text,
    same_answer,
    unquoted,
    up_to_the_question,
)
from melrl.problems.choices import OPTIONS, Choices, find_choices, lacks_options, with_reading
from melrl.problems.instructions import shared_instruction
from melrl.problems.source import Source
from melrl.records import Messages, Problem

logger = logging.getLogger("melrl")

SIGN_ROWS = 20

Row = Mapping[str, Any]
Rows = Iterator[tuple[int, Any]]  # each with its number. An `UnreadableCell` stands for a row that is no problem
Column = tuple[str, ...]  # the keys that lead to a cell

QUESTIONS = ("question", "problem", "problem_statement", "question_text", "question.stem")
PROMPTS = ("prompt", "input", "query", "instruction", "messages")
BODIES = ("body", "context", "passage")
ANSWERS = (
    *("answer", "final_answer", "ground_truth", "reward_model.ground_truth", "target", "answers"),
    *("gold", "gold_answer", "expected_answer", "correct_answer", "reference_answer"),
)
SOLUTIONS = ("solution", "label", "output")  # read only where no column is named as the answer
# The rest are read only where none of the names above is found.
MORE_QUESTIONS = (*(f"{name}s" for name in (*QUESTIONS, *PROMPTS)), "question_stem")
CHATS = ("queries", "conversation", "conversations")
MORE_ANSWERS = tuple(f"{name}s" for name in ANSWERS)
MORE_SOLUTIONS = tuple(f"{name}s" for name in SOLUTIONS)
KEYS = (  # and these only beside options
    *("correct", "correct_option", "correct_choice", "correct_letter", "correct_index", "cop"),
    *("answer_key", "answer_letter", "answer_index", "answer_idx", "key", "label"),
)
# Columns about a problem, which are never its question. One with a solution would give the answer away.
_METADATA = re.compile(r"^(\w*u|\w{4,})?id$|solution|step|reason|rationale|explanation|response|note|hint|source|url")
_ALTERNATIVES = {
    "question": "FIRST+SECOND joins two columns, and `template` builds a question from several.",
    "answer": "A task with a reward or an environment of its own needs none.",
}


class KnownColumns:
    """The column names that are known or that the source gives. By them a reader finds a file's header."""

    def __init__(self, source: Source) -> None:
        asked = (*QUESTIONS, *PROMPTS, *MORE_QUESTIONS, *CHATS, *(source.question or "").split("+"))
        self.exact, self.as_is = source.exact, source.as_is
        asked += (*source.slots, "text") if self.as_is else ()
        answered = (*ANSWERS, *SOLUTIONS, *MORE_ANSWERS, *MORE_SOLUTIONS, *KEYS[:-2], source.answer or "")
        self._roles = {plain_name(name): "answer" for name in answered if name}
        self._roles |= {plain_name(name): "question" for name in asked if name}
        self._read = {name.partition(".")[0] for name in (*self._roles, *map(plain_name, (*BODIES, *OPTIONS)))}

    def is_read(self, name: str) -> bool:
        """Whether the column, or a field inside it, can become part of a problem."""
        return plain_name(name).partition(".")[0] in self._read

    def role(self, name: str) -> str | None:
        return self._roles.get(plain_name(name))

    def count(self, names: Iterable[str]) -> int:
        return len(self._roles.keys() & map(plain_name, names))


@dataclass(frozen=True)
class Layout:
    """The columns to read. `worked` says that the answer's column holds solutions."""

    question: tuple[Column, ...]
    answer: Column
    worked: bool
    choices: Choices | None = None

    @property
    def question_name(self) -> str:
        return "+".join([*map(".".join, self.question), *(self.choices.columns if self.choices else ())])

    @property
    def answer_name(self) -> str:
        return ".".join(self.answer)

    def read(self, row: Row) -> tuple[str, str]:
        parts = [question_text(cell_at(row, column)) for column in self.question]
        if not parts[-1] and plain_name(self.question[-1][-1]) in map(plain_name, (*QUESTIONS, "questions")):
            parts = []  # a story with its question missing cannot be answered
        return " ".join(filter(None, parts)), answer_text(cell_at(row, self.answer), self.worked)

    def chat(self, row: Row) -> Messages:
        """The question's messages, up to the user's last. What follows that is a reply, and no part of the prompt."""
        cell = unquoted(cell_at(row, self.question[-1]))
        return up_to_the_question(messages_in(cell)) if is_list(cell) and question_text(cell) else ()

    def is_rewritten(self, row: Row, question: str) -> bool:
        cell = cell_at(row, self.question[-1])
        return isinstance(cell, str) and question not in cell and restore_commands(cell) != cell

    def extra(self, row: Row) -> dict[str, Any]:
        return {key: value for key, value in row.items() if (key,) not in self.question}


def choose_layout(sample: Sequence[Row | Problem], origin: str, question: str | None, answer: str | None) -> Layout:
    """Take the columns that the user named, and recognise the others from a sample of the rows."""
    table = TableHead([row for row in sample if not isinstance(row, Problem)], origin)
    if not table.rows:
        return Layout((("question",),), ("answer",), worked=False)
    questions = table.question(answer) if question is None else table.joined(question)
    choices = find_choices(table.rows, taken=[".".join(column) for column in questions])
    column = table.answer(choices.columns if choices else ()) if answer is None else table.named(answer)
    if choices and ".".join(column) not in choices.columns:
        choices = with_reading(choices, list(zip(table.rows, table.texts(column, answer_text), strict=True)), origin)
        if not choices and answer is None:
            column = table.answer(options=())
    else:
        choices = None
    require(column not in questions, f"{origin}: `{'.'.join(column)}` cannot be both the question and the answer.")
    cells = [cell for row in table.rows if isinstance(cell := cell_at(row, column), str)]
    mostly_marked = 2 * sum(marked_answer(cell.strip()) is not None for cell in cells) > len(table.rows)
    _warn_of_unrecognised(table, questions[-1], column, choices)
    worked = mostly_marked or plain_name(column[-1]).removesuffix("s") in ("solution", "output")
    return Layout(questions, column, worked, choices)


class TableHead:
    """The first rows of a table, by which its columns are chosen."""

    def __init__(self, rows: Sequence[Row], origin: str) -> None:
        self.rows = rows
        self.origin = origin
        self.columns = list(dict.fromkeys(column for row in rows for column in _columns(row)))
        self._by_name: dict[str, list[Column]] = {}
        for column in self.columns:
            self._by_name.setdefault(plain_name(".".join(column)), []).append(column)

    def matching(self, names: Iterable[str]) -> list[Column]:
        return [column for name in map(plain_name, names) for column in self._by_name.get(name, ())]

    def filled(self, names: Iterable[str]) -> list[Column]:
        return [column for column in self.matching(names) if any(self.texts(column, answer_text))]

    def named(self, name: str) -> Column:
        found = self.matching([name])
        require(bool(found), f"{self.origin} has no column `{name.strip()}`. Its columns are {_listed(self.columns)}.")
        return next((column for column in found if ".".join(column) == name), found[0])

    def joined(self, names: str) -> tuple[Column, ...]:
        return tuple(map(self.named, [names] if self.matching([names]) else names.split("+")))

    def has_question(self, answer: str | None) -> bool:
        return bool(self.matching((*QUESTIONS, *PROMPTS, *MORE_QUESTIONS, *CHATS)) or self.only_text(answer))

    def question(self, answer: str | None) -> tuple[Column, ...]:
        questions, prompts = self.filled(QUESTIONS), self.filled(PROMPTS)
        found = questions + prompts or self.filled(MORE_QUESTIONS) or self.filled(CHATS)
        found = found or self.matching(QUESTIONS + PROMPTS + MORE_QUESTIONS) or self.only_text(answer)
        chosen, *others = found or self.refuse("question")
        # A prompt is often the question with an instruction around it.
        same = {other: _within if questions and other in prompts else _alike for other in others}
        if differing := [other for other in others if not self.agree(chosen, other, question_text, same[other])]:
            self.refuse("question", [chosen, *differing])
        bodies = [
            body
            for body in self.matching(BODIES)
            if any(self.texts(body, question_text)) and not self.agree(body, chosen, question_text, _within)
        ]
        return (*bodies, chosen)

    def only_text(self, answer: str | None) -> list[Column]:
        """Beside an answer, the one other column whose text differs from row to row, if there is just one."""
        answers = self.matching([answer] if answer else (*ANSWERS, *SOLUTIONS, *MORE_ANSWERS, *MORE_SOLUTIONS))
        others = {*answers, *self.matching((*SOLUTIONS, *OPTIONS))}
        found = []
        for column in (
            each for each in self.columns if each not in others and not _METADATA.search(plain_name(each[-1]))
        ):
            texts = {cell for row in self.rows if isinstance(cell := cell_at(row, column), str) and cell.strip()}
            numbers_rows = all(len(text) <= 8 and text.isalnum() and text[-1].isdigit() for text in texts)
            if 2 * len(texts) > len(self.rows) and not numbers_rows:
                found.append(column)
        return found if answers and len(found) == 1 else []

    def answer(self, options: Sequence[str]) -> Column:
        ranks = (ANSWERS, KEYS if options else (), SOLUTIONS, MORE_ANSWERS, MORE_SOLUTIONS)
        filled = ([column for column in self.filled(rank) if column[0] not in options] for rank in ranks)
        found = next(filter(None, filled), None) or self.matching(ANSWERS + SOLUTIONS)
        if options and found == self.filled(KEYS):
            found = found[:1]  # a letter and an index say the same in two ways
        chosen, *others = found or self.refuse("answer")
        if differing := [other for other in others if not self.agree(chosen, other, answer_text, same_answer)]:
            self.refuse("answer", [chosen, *differing])
        return chosen

    def texts(self, column: Column, read: Callable[[Any], str]) -> Iterable[str]:
        for row in self.rows:
            try:
                yield read(cell_at(row, column))
            except UnreadableCell as reason:  # the row is reported if this column is chosen
                yield str(reason)

    def agree(self, one: Column, other: Column, read: Callable[[Any], str], same: Callable[[str, str], bool]) -> bool:
        return all(map(same, self.texts(one, read), self.texts(other, read)))

    def refuse(self, role: str, candidates: Sequence[Column] = ()) -> NoReturn:
        """Stop, since no column or several could hold the question or the answer."""
        if candidates:
            what = f"the {role} could be in any of {_listed(candidates)}, and they differ"
        else:
            what = f"cannot tell which column holds the {role}. Its columns are {_listed(self.columns)}"
        raise MelrlError(
            f"{self.origin}: {what}. Name it with `{role}: COLUMN` in the source (--{role} COLUMN in `melrl data`). "
            + _ALTERNATIVES[role]
        )


def _warn_of_unrecognised(table: TableHead, question: Column, answer: Column, choices: Choices | None) -> None:
    """Warns of options and instructions in a form that is not recognised. The first rows are enough to show them."""
    questions = list(islice(table.texts(question, question_text), SIGN_ROWS))
    if shared := shared_instruction(questions):
        logger.warning(
            "%s: the questions share %r. It stays, and the prompt adds its own instruction unless "
            "`data.prompt.instruction` is empty.",
            *(table.origin, shared),
        )
    answers = list(islice(table.texts(answer, answer_text), SIGN_ROWS))
    if not choices and lacks_options(questions, answers, (column[-1] for column in table.columns)):
        logger.warning(
            "%s looks like multiple choice, but the model is shown no options. List them in a column `options`.",
            table.origin,
        )


def _alike(one: str, other: str) -> bool:
    return one.split() == other.split()


def _within(part: str, whole: str) -> bool:
    return " ".join(part.split()) in " ".join(whole.split())


def _listed(columns: Sequence[Column]) -> str:
    return ", ".join(f"`{'.'.join(column)}`" for column in columns[:40]) + (", ..." if len(columns) > 40 else "")


def _columns(row: Row) -> Iterable[Column]:
    for key, value in row.items():
        if isinstance(key, str):
            inner = _columns(value) if isinstance(value, Mapping) and value else [()]
            yield from ((key, *rest) for rest in inner)


def cell_at(row: Any, column: Column) -> Any:
    for key in column:
        row = row.get(key) if isinstance(row, dict | Mapping) else None
    return row
