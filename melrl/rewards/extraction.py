"""Finds the final answer in a completion. This runs outside the workers, so all of it takes linear time."""

import re
from collections import deque
from collections.abc import Callable
from itertools import pairwise
from typing import Literal

AnswerFormat = Literal["boxed", "answer_line", "last_number"]

_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
MAX_BOXES = 16  # that can make up one answer
_MARKUP = re.compile(r"\\(?:text|q?quad|[()\[\],;: ])|[\s${}*]")
_JOINT = re.compile(r",?(and|or)|,")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_UNBRACED = re.compile(r"[^$\n]*")
_HEADING = r" ?\**(?:\d\. )?\**[A-Z][a-z]{2}[^\n]{0,200}+\n\s{0,20}\S"  # a Markdown title, with text under it
_ANSWER_MARK = re.compile(rf"\b(?i:answer)[*_ ]{{0,4}}[:：](?:\*\*|__)?|(?<!#)####(?!#|{_HEADING})")
NUMBER = re.compile(
    r"""
    (?: (?<![\w)\]}-]) [-−] (?:\\?\$)? )?                    # after a digit or a word, a minus is no sign
    (?! (?<=[a-z}]\^) [23] | (?<=[a-z}]\^\{) [23] )          # the power of a unit, as in cm^2
    (?: (?:\d++[ ]?)? \\[dt]?frac (?: \{-?\d++\}\{\d++\} | \d\d )
      | (?: \d{1,3} (?: (?:,|\{,\}|,\\!) \d{3} (?!\d) )++ | \d++ | (?<![\w.])(?=\.\d) )
        (?: \.\d++ )? (?: /\d++ | [eE][-+]?\d++ )?
    )""",
    re.VERBOSE,
)


def last_boxed(text: str) -> str | None:
    """What the last `\\boxed{}` holds. None if there is no box, or if the last one is empty or never closed."""
    box = _last(_BOX, text)
    return None if box is None else _content(text, box)


def final_boxes(text: str) -> str | None:
    """The last box, with those that only a comma, an "and" or an "or" joins to it: they are one answer."""
    boxes = deque(_BOX.finditer(text), maxlen=MAX_BOXES)
    if not boxes or (answer := _content(text, boxes[-1])) is None:
        return None
    values = {answer}
    for box, before in pairwise(reversed(boxes)):
        end = closing_brace(text, before.end()) if text.startswith("{", before.end()) else None
        joint = _JOINT.fullmatch(_MARKUP.sub("", text[end + 1 : box.start()])) if end and end < box.start() else None
        if not joint or (value := _content(text, before)) is None:
            break
        if value not in values:
            answer = f"{value} {joint[1] or ','} {answer}"
        values.add(value)
    return answer


def _content(text: str, box: re.Match[str]) -> str | None:
    if not text.startswith("{", box.end()):  # `$\boxed 5$`, as some MATH solutions have it
        rest = _UNBRACED.match(text, box.end())
        return rest[0].strip() or None if rest and text.startswith("$", rest.end()) else None
    end = closing_brace(text, box.end())
    return None if end is None else text[box.end() + 1 : end].strip() or None


def closing_brace(text: str, opening: int) -> int | None:
    depth = 0
    for token in _BRACE.finditer(text, opening):
        depth += (token[0] == "{") - (token[0] == "}")
        if depth == 0:
            return token.start()
    return None


def last_answer_line(text: str) -> str | None:
    """The rest of the line after the last `Answer:` or `####`, or else the next line that holds something."""
    mark = _last(_ANSWER_MARK, text)
    if mark is None:
        return None
    lines = (line.strip(" \t*`") for line in text[mark.end() :].splitlines())
    return next((line for line in lines if line not in ("", "$$", r"\[")), None)


def last_number(text: str) -> str | None:
    number = _last(NUMBER, text)
    return number[0] if number else None


EXTRACTORS: dict[str, Callable[[str], str | None]] = {
    "boxed": final_boxes,
    "answer_line": last_answer_line,
    "last_number": last_number,
}


def _last(pattern: re.Pattern[str], text: str) -> re.Match[str] | None:
    matches = deque(pattern.finditer(text), maxlen=1)
    return matches[0] if matches else None
