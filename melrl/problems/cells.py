"""From one cell of a table to the text of a question or an answer."""

import ast
import math
import re
import unicodedata
import warnings
from collections.abc import Mapping
from decimal import Decimal
from functools import lru_cache
from typing import Any

from melrl.inputs.escapes import restore_commands
from melrl.inputs.sizes import MAX_CHARACTERS
from melrl.records import Messages
from melrl.rewards.extraction import last_boxed

# DAPO wraps each problem in an instruction to end with "Answer:", which would fight the prompt's own instruction.
_DAPO_OPENING = re.compile(r"Solve the following math problem step by step\. The last line [^\n]*? to the problem\.")
_DAPO_CLOSING = 'Remember to put your answer on its own line after "Answer:".'

_SURROGATE = re.compile(r"[\ud800-\udfff]")

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"}
_AFTER_HASHES = re.compile(r"####([^#\n]*)\Z")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_PLAIN_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?")
_PROSE = re.compile(r"\n|(?<![\\\w])[^\W\d_]{2,},? [^\W\d_]{2,},? [^\W\d_]{2,}|\A\S*+\s.*\.\Z")
_LONG_HEX = re.compile(r"\b0[xob]\w{500}", re.IGNORECASE)
_STRING_OR_RECORD_END = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|\})(\s+(?=['"{]))?|['"].*""", re.DOTALL)


class UnreadableCell(Exception):
    """The cell holds something, but no question or answer. The message is the reason for dropping its row."""


class CorruptCell(str):
    """A cell that a spreadsheet has changed. As a question or an answer it drops its row; elsewhere it is text."""

    reason: str

    def __new__(cls, text: str, reason: str = "") -> "CorruptCell":
        cell = super().__new__(cls, text)
        cell.reason = reason
        return cell


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    """A column's name without its styling: `Final Answer:`, `final-answer` and `finalAnswer` are one name."""
    return re.sub(r"[\s_-]|\(s\)|[:*]\Z", "", name.lower())


def question_text(cell: Any) -> str:
    """A plain question, or the user's last message of a chat. Empty where there is none."""
    cell = unquoted(cell)
    if is_list(cell):
        cell = _user_message(cell)
    text = cell_text(cell)
    opening = _DAPO_OPENING.match(text)
    return text[opening.end() if opening else 0 :].removesuffix(_DAPO_CLOSING).strip()


def answer_text(cell: Any, worked: bool = False) -> str:
    """The final answer in a cell. In a column of `worked` solutions, prose that marks no answer is refused."""
    cell = unquoted(cell)
    if is_list(cell):
        answers = [answer for item in cell if (answer := _list_item(item, worked))]
        # Different texts that come to one answer are solutions or spellings of it. Any other list is the parts of one.
        return answers[0] if len(set(answers)) == 1 < len(set(map(str, cell))) else ", ".join(answers)
    text = cell_text(cell)
    if (marked := marked_answer(text)) is not None:
        return marked
    if worked and _PROSE.search(text):
        raise UnreadableCell(r"with a solution that has no \boxed{} or ####")
    return text


def marked_answer(text: str) -> str | None:
    """What follows a closing `####`, or else stands in the last box."""
    if "####" in text and (hashes := _AFTER_HASHES.search(text)):
        answer = hashes[1].strip()
        return answer.replace(",", "") if _THOUSANDS.fullmatch(answer) else (last_boxed(answer) or answer).strip()
    if r"\boxed" in text or r"\fbox" in text:
        return (last_boxed(text) or "").strip()
    return None


def same_answer(first: str, second: str) -> bool:
    """Whether two answers are equal but for spacing, `$` signs or the spelling of a plain number (025, 25, 25.0)."""
    if first == second:
        return True
    first, second = (re.sub(r"[\s$]", "", answer) for answer in (first, second))
    if _PLAIN_NUMBER.fullmatch(first) and _PLAIN_NUMBER.fullmatch(second):
        return Decimal(first) == Decimal(second)
    return first == second


def _list_item(item: Any, worked: bool) -> str:
    answer = answer_text(item, worked)
    return f"({answer})" if is_list(item) and len(item) > 1 else answer


def is_list(cell: Any) -> bool:
    return isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) > 0  # pandas gives lists as NumPy arrays


def is_message(item: Any) -> bool:
    return isinstance(item, Mapping) and role_of(item) in ("user", "assistant", "system", "tool")


def role_of(message: Mapping[str, Any]) -> str:
    role = str(message.get("role") or message.get("from")).lower()
    return _ROLES.get(role, role)


def unquoted(cell: Any, any_literal: bool = False) -> Any:
    """A list of strings or messages that was written into a text cell, as on export to CSV. `[1, 2]` is an interval."""
    openings = ("[", "{") if any_literal else ("['", '["', "[{'", '[{"')
    if not (isinstance(cell, str) and cell.startswith(openings) and len(cell) <= MAX_CHARACTERS):
        return cell
    if _LONG_HEX.search(cell):  # Python limits only decimal integers, and would take minutes to write this one
        return cell
    # NumPy writes no commas between items, and Python would join `'21' '27'` into one string.
    with_commas = _STRING_OR_RECORD_END.sub(lambda match: f"{match[1]}," if match[2] else match[0], cell)
    try:
        with warnings.catch_warnings(action="ignore"):  # of the single backslash in '\sqrt'
            return ast.literal_eval(with_commas)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):  # the last two for deep nesting
        return cell


def _user_message(messages: Any) -> Any:
    if not all(isinstance(message, Mapping) for message in messages):
        raise UnreadableCell("with a list for a question")
    asked = [message for message in messages if role_of(message) == "user"]
    return content_of(asked[-1], "\n") if asked else None


def messages_in(cell: Any) -> Messages:
    """A cell's chat messages, or none for a cell that is text."""
    turns = unquoted(cell)
    if not (is_list(turns) and all(isinstance(turn, Mapping) and {"role", "from"} & turn.keys() for turn in turns)):
        if is_list(cell):
            raise UnreadableCell("with a list for a question")
        return ()
    messages = [*map(_message, turns)]
    # An empty last turn only marks where the reply goes.
    if (
        messages
        and messages[-1]["role"] == "assistant"
        and not (messages[-1]["content"] or "tool_calls" in messages[-1])
    ):
        messages.pop()
    if not messages:
        raise UnreadableCell("with no question")
    return tuple(messages)


def _message(turn: Mapping[str, Any]) -> dict[str, Any]:
    # Parquet fills in the fields that only other turns have.
    others = {key: value for key, value in turn.items() if value is not None and key not in ("from", "value")}
    return others | {"role": role_of(turn), "content": text_as_is(content_of(turn, ""))}


def up_to_the_question(messages: Messages) -> Messages:
    asked = max((at for at, each in enumerate(messages) if each["role"] == "user"), default=-1)
    if asked < 0:
        raise UnreadableCell("with no user message")
    return messages[: asked + 1]


def text_as_is(cell: Any) -> str:
    check_cell(cell)
    return "" if cell is None else str(cell)


def content_of(message: Mapping[str, Any], separator: str) -> Any:
    """A message's content. One that comes in parts must be all text, and is joined by `separator`."""
    content: Any = message.get("content") or message.get("value")
    if not is_list(content):
        return content
    for part in content:
        if not (
            isinstance(part, Mapping)
            and isinstance(part.get("text"), str)
            and "text" in str(part.get("type") or "text")
        ):
            raise UnreadableCell("with a message that is not all text")
    return separator.join(part["text"] for part in content)


def check_cell(cell: Any) -> None:
    """Raises unless the cell is a value that a model can be given as text."""
    if isinstance(cell, CorruptCell):
        raise UnreadableCell(cell.reason)
    if isinstance(cell, Mapping | bytes):
        raise UnreadableCell("with a record or bytes in place of text")
    if isinstance(cell, str) and not cell.isascii() and _SURROGATE.search(cell):  # no tokenizer takes one
        raise UnreadableCell("with half of a Unicode character")


def cell_text(cell: Any) -> str:
    check_cell(cell)
    if isinstance(cell, str):
        # A form feed that began no command is what is left of the "fi" ligature in text copied from a PDF.
        text = restore_commands(cell).replace("\f", "").replace("\0", "")
        return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n")).strip()
    if type(cell) is int:
        return str(Decimal(cell))  # `str` refuses an int of thousands of digits
    if cell is None or str(cell) in ("nan", "NaN", "<NA>"):  # the missing values of NumPy and pandas
        return ""
    if isinstance(cell, float) and math.isinf(cell):
        return r"\infty" if cell > 0 else r"-\infty"
    if isinstance(cell, float | Decimal):
        digits = format(Decimal(str(cell)), "f")  # never 1e-07, where a grader would see Euler's number
        return digits.rstrip("0").removesuffix(".") if "." in digits else digits
    return str(cell)
