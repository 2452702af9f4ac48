"""Finds an answer in free text, for the leak detector. All of it takes time linear in the text."""

import re
from collections.abc import Iterator
from fractions import Fraction

from melrl.rewards.answers.comparison import MAX_LENGTH
from melrl.rewards.answers.numerals import IN_WORDS, read_number, tolerance
from melrl.rewards.answers.remarks import split_choice
from melrl.rewards.answers.spelling import DOLLAR, TEXT, compact, normalize, unmarked
from melrl.rewards.answers.structure import Node, readings
from melrl.rewards.answers.units import split_reference
from melrl.rewards.base import has_words
from melrl.rewards.extraction import NUMBER

MAX_FORMULAS = 8  # the last so many in a text are compared by algebra
_PIECE = 400  # normalizing is quadratic at worst, so text is normalized in pieces of this many characters

_LABEL = "step|solution|attempt|response|option|part|case|method|approach|example|problem|question|equation|rule|line"
_ORDINAL = r"(?:\d{1,2}|one|two|three|four|five)(?!\w|[.,/]\d)"
_NOT_VALUES = re.compile(
    rf"\b(?:{_LABEL})(?: #?{_ORDINAL}|s {_ORDINAL}(?:(?:, | and | to |-){_ORDINAL}){{0,5}})"
    r"|^[ \t>#*-]{0,12}(?:\(\d{1,2}\)|\d{1,2}[.):])(?=\**[ \t]+\S|\**[a-z])"
    r"|\b(?:no|the|this|that|which|each|any|another) one\b|\bone (?:of|another|should|must|can|could|might|may)\b",
    re.IGNORECASE | re.MULTILINE,
)
# Beside these, a number is only a part of another value: x^2, a_2, \sqrt{2}, 2\pi, 2x, 2nd, 2:30.
_PART_BEFORE = re.compile(r"(?:[a-zA-Z√]|[_^]\{?|sqrt[{(]|frac\{|\}\{|\d[.:])$")
_PART_AFTER = re.compile(r" ?(?:\\sqrt|\\pi|[√π])|\^(?!\{?\\circ)|_[\d{]|[.:]\d|(?:st|nd|rd|th|[a-fi-kn-rt-z])\b")
_FORMULA = re.compile(r"\$\$?([^$]{1,200})\$|\\\((.{1,200}?)\\\)|\\\[(.{1,200}?)\\\]", re.DOTALL)


def spells_out(text: str, answer: str) -> bool:
    """Whether the text holds the answer, in a spelling that needs no algebra to recognise."""
    if len(answer) > MAX_LENGTH:
        return has_words(text, answer)
    text = _NOT_VALUES.sub(" ; ", text)
    stated = filter(None, split_choice(normalize(answer)))  # an option's letter, or its text
    return any(_holds(text, reading) for each in stated for reading in readings(each))


def formulas(text: str, answer: str) -> list[str]:
    """The results of the text's formulas, which are worth comparing with the answer by algebra.

    There are none for a plain number: `3 \\times 4` is working, and does not state 12.
    """
    if len(answer) > MAX_LENGTH or any(_number(node) is not None for node in readings(normalize(answer))):
        return []
    spans = (next(filter(None, formula.groups())) for formula in _FORMULA.finditer(text))
    results = dict.fromkeys(span.rpartition("=")[2].strip() for span in spans)
    return list(filter(None, results))[-MAX_FORMULAS:]


def _holds(text: str, answer: Node) -> bool:
    if answer.kind == "equation" and answer.name:
        return _holds(text, answer.parts[-1])
    if answer.kind == "rounded":
        return _holds(text, answer.parts[0])
    if answer.kind == "list" and answer.parts:
        return all(_holds(text, part) for part in answer.parts)
    if (value := _number(answer)) is not None:
        values = [value, value / 100] if answer.text.endswith("%") else [value]
        return any(abs(found - v) < allowed or found == v for found, allowed in _numbers(text) for v in values)
    plain = unmarked(answer.text)
    if re.fullmatch("[a-zA-Z]", plain):  # the choice (A) is not the article
        return bool(re.search(rf"\({plain}\)|[{{$]{plain}[}}$]|(?:\b(?:is|option|choice)|[:=]) {plain}\b", text))
    if re.fullmatch(r"[^\W\d_]+( [^\W\d_]+)*", plain):
        return has_words(text, plain)
    value_text = split_reference(answer.text)[0]
    spaced = " ?".join(map(re.escape, compact(value_text)))
    pattern = re.compile(rf"(?<![\w^{{/-])(?<!\d[. ]){spaced}(?![\w^}}/]|\.\d| ?[-+] ?[\d\\])")
    return any(pattern.search(piece) for piece in _normalized(text))


def _number(answer: Node) -> Fraction | None:
    if answer.kind == "equation" and answer.name:
        return _number(answer.parts[-1])
    return read_number(unmarked(split_reference(answer.text)[0]))


def _numbers(text: str) -> Iterator[tuple[Fraction, Fraction]]:
    """Each number that stands by itself, with its tolerance."""
    for words in IN_WORDS.finditer(text):
        if (value := read_number(words[0])) is not None:
            yield value, Fraction(0)
            if words[0].lower().startswith("minus"):  # as in "twenty minus twelve"
                yield -value, Fraction(0)
    for number in NUMBER.finditer(text):
        start, end = number.span()
        if end - start > 100 or _PART_BEFORE.search(text[max(0, start - 6) : start]) or _PART_AFTER.match(text, end):
            continue
        digits = number[0] if number[0].isdigit() else re.sub(f"[,{DOLLAR}]", "", normalize(number[0]))
        if (value := read_number(digits)) is not None and not IN_WORDS.match(text, start):
            yield value, tolerance(digits)
            if text.startswith(("%", r"\%", " percent"), end):
                yield value / 100, Fraction(0)


def _normalized(text: str) -> Iterator[str]:
    for start in range(0, len(text), _PIECE // 2):  # overlapping, so that no answer is lost to a cut
        piece = normalize(text[start : start + _PIECE].replace("\n", " ; ")).replace(TEXT, "")
        yield re.sub(r"([_^])\{(\w)\}(?!\d)", r"\1\2", piece)
