"""Multiple choice: the options join the question under letters, and the answer becomes its letter."""

import logging
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from string import ascii_uppercase as LETTERS
from typing import Any, NamedTuple

from melrl.errors import require
from melrl.problems.cells import UnreadableCell, cell_text, is_list, plain_name, same_answer, unquoted
from melrl.rewards.answers.brackets import split

logger = logging.getLogger("melrl")

Row = Mapping[str, Any]

OPTIONS = ("choices", "options", "answer_choices", "answer_options", "mc_options", "choice", "option", "alternatives")
_OPTIONS = {plain_name(name) + plural for name in (*OPTIONS, "multiple_choice_targets") for plural in ("", "s")}
_MAYBE_OPTIONS = re.compile(r"option|choice|candidate|alternative|possible")  # taken only if the answers are letters
_WRONG_ANSWER = re.compile(r"(?:incorrectanswer|wronganswer|distractor)s?\d?")
_LISTED = re.compile(r"(?<![A-Za-z])[Bb](?![A-Za-z])")
_ONE_OPTION = re.compile(r"(options?|choices?|opt|op|answer|ans|)\(?([a-j]|\d)[.)]?")
_LABELLED = re.compile(r"\(?([A-Za-z]|\d{1,2}(?=\)|[.:]\s)) ?[).:：、．]\s*(.*)", re.DOTALL)
_LETTER = re.compile(
    r"(?i:option|choice|answer)?[\s:_]*+\$?(?:\\(?:text|mathrm)\w*\{)?[(\[]? ?([A-Za-z]) ?[)\].:]?\}?\$?"
)
_SEVERAL = re.compile(r"[A-Z](?:(?:[,;]? ?| and )[A-Z]){1,25}")


class Option(NamedTuple):
    label: str  # the file's own, in upper case; empty if it gives none
    text: str


Reading = Callable[[str, list[Option]], list[int]]  # the indices of the options that an answer names


@dataclass(frozen=True)
class Choices:
    """The columns that hold the options, and how an answer names one, once that is decided."""

    columns: tuple[str, ...]
    reading: Reading | None = None

    def options(self, row: Row) -> list[Option]:
        if len(self.columns) == 1:
            return _options_in(_cell(row, self.columns[0]))
        labelled = [Option(plain_name(name).strip(".)")[-1].upper(), cell_text(row.get(name))) for name in self.columns]
        return _without_empty_end(labelled)

    def apply(self, row: Row, question: str, answer: str) -> tuple[str, str]:
        """The question with its options, and the answer as their letters. A row with no options stays as it is."""
        options = self.options(row)
        if not (options and question and answer):
            return question, answer
        listed = self.listed(row, question)
        readings = filter(None, (self.reading, _by_letter, _by_text))
        named = next(filter(None, (read(answer, options) for read in readings)), None)
        if not named:
            raise UnreadableCell("with an answer that names none of the options")
        letters = ", ".join(LETTERS[index] for index in named)
        return listed, answer if listed == question and self.reading in (_by_letter, _by_text) else letters

    def listed(self, row: Row, question: str) -> str:
        """The question with its options under letters, unless it shows them already."""
        options = self.options(row)
        if options and not (2 <= len(options) <= len(LETTERS) and all(option.text for option in options)):
            raise UnreadableCell("with an empty option, or too few or too many options")
        lines = (f"{letter}. {option.text}" for letter, option in zip(LETTERS, options, strict=False))
        return question if _already_listed(options, question) else "\n".join([question, *lines])


def find_choices(rows: Sequence[Row], taken: Sequence[str]) -> Choices | None:
    """The columns that hold options, other than those `taken` by the question."""
    cells = [{name: cell for name, cell in row.items() if isinstance(name, str)} for row in rows]
    names = [name for name in dict.fromkeys(name for row in cells for name in row) if name not in taken]
    inner = dict.fromkeys(
        f"{name}.{key}" for row in cells for name, cell in row.items() if isinstance(cell, Mapping) for key in cell
    )
    found = [Choices((name,)) for name in [*names, *inner] if _last_name(name) in _OPTIONS]
    families: dict[str, dict[str, str]] = {}
    for name in names:
        if match := _ONE_OPTION.fullmatch(plain_name(name)):
            families.setdefault(match[1], {})[match[2]] = name
    for prefix, family in families.items():
        labels = "".join(sorted(family))
        if len(labels) > 1 and (
            "abcdefghij".startswith(labels) or (prefix and labels[0] in "01" and labels in "0123456789")
        ):
            found.append(Choices(tuple(family[label] for label in labels)))
    keys = [name for name in names if plain_name(name).startswith("correct")]
    for name in names:
        maybe, plain = Choices((name,)), plain_name(name)
        if _MAYBE_OPTIONS.search(plain) or (plain == "answers" and keys and _keyed(maybe, rows, keys[0])):
            found.append(maybe)
    return next((choices for choices in found if any(len(_readable_options(choices, row)) > 1 for row in rows)), None)


def lacks_options(questions: Sequence[str], answers: Sequence[str], names: Iterable[str]) -> bool:
    """Whether most answers are letters that their questions do not list, or columns hold wrong answers."""
    unlisted = [
        answer.strip("()") in tuple("ABCDE") and not _LISTED.search(question)
        for question, answer in zip(questions, answers, strict=True)
    ]
    return 2 * sum(unlisted) > len(unlisted) or any(_WRONG_ANSWER.fullmatch(plain_name(name)) for name in names)


def with_reading(choices: Choices, answered: Sequence[tuple[Row, str]], origin: str) -> Choices | None:
    """Decides from all the sampled answers whether `2` is an option's text, the second option or the third."""
    cases = [
        (answer, options) for row, answer in answered if answer and len(options := _readable_options(choices, row)) > 1
    ]
    named = {reading: [reading(*case) for case in cases] for reading in _READINGS}
    fits = {reading: sum(map(bool, each)) for reading, each in named.items()}
    best = [reading for reading in _READINGS if fits[reading] == max(fits.values())]
    columns = ", ".join(f"`{name}`" for name in choices.columns)
    # Columns a, b and c are as often a formula's numbers, and answer_1 and answer_2 two models' attempts.
    doubtful = choices.columns[0] == "a" or plain_name(choices.columns[0]).startswith("ans")
    unusual = len(choices.columns) == 1 and _last_name(choices.columns[0]) not in {*_OPTIONS, "answers"}
    if unusual and 2 * fits[_by_letter] <= len(cases):
        return None
    if doubtful and 1 < len(choices.columns) < 4 and _by_letter not in best:
        return None
    if 2 * fits[best[0]] <= len(cases):
        if not doubtful:
            logger.warning(
                "%s: most answers name none of the options in %s, so the model is not shown them.", origin, columns
            )
        return None
    differing = [reading for reading in best if named[reading] != named[best[0]]]
    if best[0] not in (_by_letter, _by_label) or _by_text in differing:
        meanings = " or ".join(_READINGS[reading] for reading in [best[0], *differing])
        require(
            not differing,
            f"{origin}: an answer such as `{cases[0][0]:.40}` may be {meanings}. Write the answers as letters.",
        )
    return replace(choices, reading=best[0])


def _by_letter(answer: str, options: list[Option]) -> list[int]:
    labels = [
        option.label if option.label.isalpha() else letter for option, letter in zip(options, LETTERS, strict=False)
    ]
    if one := _LETTER.fullmatch(answer):
        letters = [one[1].upper()]
    elif (both := _LABELLED.fullmatch(answer)) and (indices := _by_text(both[2], options)):
        letters = [both[1].upper()] if both[1].upper() in labels[indices[0] : indices[0] + 1] else []
    else:
        letters = re.findall("[A-Z]", answer) if _SEVERAL.fullmatch(answer) else []
    known = set(letters) <= set(labels) and len(set(letters)) == len(letters)
    return sorted(map(labels.index, letters)) if known else []


def _by_label(answer: str, options: list[Option]) -> list[int]:
    return [index for index, option in enumerate(options) if option.label == answer and answer.isdigit()]


def _by_text(answer: str, options: list[Option]) -> list[int]:
    texts = [option.text for option in options]
    alike = [index for index, text in enumerate(texts) if same_answer(text.lower(), answer.lower())]
    return [texts.index(answer)] if answer in texts else alike[:1]


def _by_position(answer: str, options: list[Option], first: int) -> list[int]:
    parts = answer.split(", ")
    indices = [int(part) - first for part in parts if re.fullmatch(r"\d{1,2}", part)]
    return sorted(indices) if len(indices) == len(parts) and all(0 <= i < len(options) for i in indices) else []


_READINGS: dict[Reading, str] = {
    _by_letter: "an option's letter",
    _by_label: "an option's number",
    _by_text: "an option's text",
    partial(_by_position, first=0): "a position counted from 0",
    partial(_by_position, first=1): "a position counted from 1",
}


def _already_listed(options: list[Option], question: str) -> bool:
    def squeezed(text: str) -> str:
        return re.sub(r"[\W_]", "", text.lower())

    asked = squeezed(question)
    return all(
        squeezed((option.label or letter) + option.text) in asked
        for option, letter in zip(options, LETTERS, strict=False)
    )


def _last_name(column: str) -> str:
    return plain_name(column).rpartition(".")[2]


def _keyed(choices: Choices, rows: Sequence[Row], key: str) -> bool:
    """Whether the column `key` names an option in most rows, as `correct` does beside a quiz's `answers`."""
    cases = [(str(row[key]), _readable_options(choices, row)) for row in rows if type(row.get(key)) in (str, int)]
    return 2 * sum(any(read(*case) for read in _READINGS) for case in cases) > len(rows)


def _readable_options(choices: Choices, row: Row) -> list[Option]:
    try:
        return choices.options(row)
    except UnreadableCell:  # the row is reported if these columns are chosen
        return []


def _cell(row: Row, name: str) -> Any:
    outer, _, inner = name.partition(".")
    return row[outer].get(inner) if name not in row and isinstance(row.get(outer), Mapping) else row.get(name)


def _options_in(cell: Any) -> list[Option]:
    cell = unquoted(cell, any_literal=True)
    if isinstance(cell, Mapping) and is_list(cell.get("text")):  # a list of texts beside a list of labels
        labels = cell["label"] if is_list(cell.get("label")) else []
        cell = dict(zip(labels, cell["text"], strict=True)) if len(labels) == len(cell["text"]) else cell["text"]
    if isinstance(cell, Mapping):
        options = [Option(_label(str(label)), cell_text(text)) for label, text in cell.items()]
        if not all(re.fullmatch(r"[A-Z]|\d{1,2}", option.label) for option in options):
            return []  # settings, and not options
        return _without_empty_end(sorted(options, key=lambda option: option.label.zfill(2)))
    if not is_list(cell):
        cell = _split_options(cell_text(cell))
    items = [item[0] if is_list(item) and len(item) == 1 else item for item in cell[: len(LETTERS) + 1]]
    if items and all(isinstance(item, Mapping) or _is_pair(item) for item in items):
        return [Option(_label(cell_text(label)), cell_text(text)) for label, text in map(_label_and_text, items)]
    texts = [cell_text(item) for item in items]
    matches = [match for text in texts if (match := _LABELLED.fullmatch(text))]
    found = "".join(match[1].upper() for match in matches)
    if len(matches) == len(texts) and (LETTERS.startswith(found) or "12345678910".startswith(found)):
        return [Option(match[1].upper(), match[2]) for match in matches]
    return _without_empty_end([Option("", text) for text in texts])


def _label(name: str) -> str:
    match = _ONE_OPTION.fullmatch(plain_name(name))
    return (match[2] if match else name.strip("(). ")).upper()


def _is_pair(item: Any) -> bool:
    return is_list(item) and len(item) == 2 and str(item[0]) in tuple(LETTERS)


def _label_and_text(item: Any) -> tuple[Any, Any]:
    if not isinstance(item, Mapping):
        return item[0], item[1]
    filled = {name: cell for name, cell in item.items() if cell is not None}  # Parquet gives every record every field
    label, text = (
        next((filled[name] for name in names if name in filled), None)
        for names in (("label", "key", "letter"), ("text", "value", "content", "option"))
    )
    return next(iter(filled.items())) if text is None and label is None and len(filled) == 1 else (label, text)


def _without_empty_end(options: list[Option]) -> list[Option]:
    """The options without the empty last ones, which pad a row to a table's width."""
    while options and not options[-1].text:
        options.pop()
    return options


def _split_options(text: str) -> list[str]:
    """Options in one string: at their letters if it has them, or else at the strongest separator."""
    starts: list[int] = []
    if first := re.match(r"(\(?)([Aa1])( ?[).:：、．])", text):
        for label in {"A": LETTERS, "a": LETTERS.lower(), "1": "123456789"}[first[2]]:
            mark = re.compile(rf"(?<![^\s,;|]){re.escape(first[1] + label + first[3])}{'(?![0-9])' * label.isdigit()}")
            if not (match := mark.search(text, starts[-1] + 1 if starts else 0)):
                break
            starts.append(match.start())
    if len(starts) > 1:
        return [text[start:end].strip(" \t\n,;|") for start, end in zip(starts, [*starts[1:], len(text)], strict=True)]
    if "\n" in text:
        return text.split("\n")
    for separator in (" | ", "|", ";", ", ", ",", " / "):  # outside brackets: `(1, 2), (3, 4)` is two options
        if not text.startswith(separator) and len(parts := split(text, re.escape(separator))) > 1:
            return parts
    return [text] * bool(text)
