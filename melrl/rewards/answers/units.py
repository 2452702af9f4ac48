"""Splits a unit off a value. Only what is known to be one comes off: anything else stays, and has to match."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice, pairwise

from melrl.rewards.answers.names import letters
from melrl.rewards.answers.numerals import read_number
from melrl.rewards.answers.spelling import DOLLAR, TEXT, compact, phrase, unmarked
from melrl.rewards.answers.words import is_note_of_things, is_plain_word, is_plural, singular, unit_of

PERCENT = r"\%"
MAX_WORDS = 8

_CURRENCY = re.compile(rf"[{DOLLAR}€£¥](?= ?[-\d.\\])")
_WORD = (
    rf"\\mu ?{TEXT}[a-zA-Z]|(?:{TEXT}[kM] ?)?\\Omega|[°¢{DOLLAR}€£¥]|\\%"
    rf"|(?<![^\W\d_]|[\\{TEXT}]){TEXT}?(?:[A-Z]-{TEXT}?)?[^\W\d_]+(?:'{TEXT}?s?)?"
)
_TERM = re.compile(rf" ?(?P<over>/ ?)?(?:\\cdot ?|(?<=[a-z])-)?(?P<word>{_WORD})\.?(?: ?\^\{{(?P<power>-?[1-3])\}})?")
_BRACKETED = re.compile(r"(.*?\S)(?: \(|\((?=[a-z]{4})) ?([^()]*?) ?\)")
_STACKED = re.compile(rf"\\frac ?\{{ ?({TEXT}[^{{}}]+)\}} ?\{{ ?({TEXT}(?:[^{{}}]|\{{\d\}})+)\}}$")
_FILLER = re.compile(
    " " + phrase("in total|in all|total|altogether|each|apiece|remaining|left over|old|long|wide|tall|high|away") + "$"
)
_LEFT = re.compile(rf"([^\W\d_]+) {TEXT}?left$")
_RATES = {"mph": {"mi": 1, "h": -1}, "kph": {"km": 1, "h": -1}}
_POWERS = {"square": 2, "sq": 2, "squared": 2, "cubic": 3, "cu": 3, "cubed": 3}
_MONEY = {DOLLAR, "¢", "€", "¥", "lb"}


@dataclass(frozen=True)
class Unit:
    """What a number measures or counts.

    Attributes:
        powers: The known units in it, such as km to the 1 and h to the -1.
        label: The stems of the words that name what is counted.
        per: The same, below the line.
    """

    powers: frozenset[tuple[str, int]] = frozenset()
    label: frozenset[str] = frozenset()
    per: frozenset[str] = frozenset()

    def agrees_with(self, other: "Unit") -> bool:
        """Whether the two are the same, or one only says more: dollars an hour, degrees Celsius, red apples."""
        return self == other or self._is_short_for(other) or other._is_short_for(self)

    def _is_short_for(self, other: "Unit") -> bool:
        if not self.powers <= other.powers or not self.per <= other.per:
            return False
        added = other.powers - self.powers
        if not self.powers:
            return self.label <= other.label and all(power < 0 for _, power in added)
        if self.powers == {("°", 1)} and added in ({("C", 1)}, {("F", 1)}):
            return True
        is_price = all(name in _MONEY for name, _ in self.powers) and all(power < 0 for _, power in added)
        is_same_thing = self.label == other.label or (not self.label and "of" in other.label)
        return is_same_thing and (is_price or not added)


@dataclass(frozen=True)
class _Term:
    word: str
    is_text: bool
    over: bool
    power: int


def split_unit(text: str, *, is_guess: bool = False, expected: Unit | None = None) -> tuple[str, Unit | None]:
    """The value and its unit.

    Args:
        text: A normalized value.
        is_guess: Whether it answers a reference with no variable in it, so that the m of `6 m` is likely a metre.
        expected: The unit of the answer that it is compared with, which is evidence for reading the same one here.
    """
    currencies = set(_CURRENCY.findall(text))
    currency = unit_of(currencies.pop()) if len(currencies) == 1 else None
    text = _STACKED.sub(r" \1/\2", _CURRENCY.sub("", text).strip() if currency else text)
    value, unit = _split(_without_filler(text), is_guess, expected)
    if currency:
        return value, Unit(unit.powers | {(currency, 1)}, unit.label, unit.per) if unit else _known(currency)
    return value, unit


def split_reference(text: str, expected: Unit | None = None) -> tuple[str, Unit | None]:
    """As `split_unit`. But a note in a reference's brackets, as in `9 (apples)`, is known to say what was asked for."""
    note = _BRACKETED.fullmatch(text)
    if note and _is_plain(note[1]) and (unit := _read_note(note[2])):
        return note[1], unit
    return split_unit(text, expected=expected)


def is_percent(unit: Unit | None) -> bool:
    return unit is not None and (PERCENT, 1) in unit.powers


def _known(symbol: str) -> Unit:
    return Unit(frozenset([(symbol, 1)]))


def _without_filler(text: str) -> str:
    """Drop the last word of `5 apples left` or `5 years old`. `5 m left` may be a direction, and keeps it."""
    if (left := _LEFT.search(text)) and is_plural(left[1]) and unit_of(left[1]) in (None, *_MONEY):
        return text[: left.end(1)]
    shorter = _FILLER.sub("", text)
    return shorter if re.search(r"\d", shorter) else text


def _split(text: str, is_guess: bool, expected: Unit | None) -> tuple[str, Unit | None]:
    if read_number(unmarked(text)) is not None:
        return text, None
    aside = _BRACKETED.fullmatch(text)
    if aside and _is_plain(aside[1]) and (unit := _read_bracketed_unit(aside[2], aside[1] == "1", expected)):
        return aside[1], unit
    starts = [word.start() for word in re.finditer(_WORD, text)]
    for start in starts[-MAX_WORDS:]:
        value, terms = text[:start].strip(), _terms(text[start:])
        if terms and _can_have_unit(value, terms[0]) and _is_set_apart(text, start, terms, is_guess, expected):
            unit = _read_unit(terms, any_noun=read_number(unmarked(value)) == 1, expected=expected)
            if unit:
                return value, unit
    return text, None


def _is_plain(value: str) -> bool:
    return read_number(unmarked(value)) is not None or bool(re.fullmatch(r"\d+:\d\d", value))


def _read_note(text: str) -> Unit | None:
    if text in ("dozen", "dozens", "quarters"):  # what was asked for, here, and no factor
        return Unit(label=frozenset([singular(text)]))
    if unit := _read_bracketed_unit(text, any_noun=True, expected=None):
        return unit
    words = unmarked(text).split()
    if all(re.fullmatch(r"[\w&'-]+", word) for word in words) and is_note_of_things(words):
        return Unit(label=frozenset(singular(part) for word in words for part in word.split("-")))
    return None


def _read_bracketed_unit(text: str, any_noun: bool, expected: Unit | None) -> Unit | None:
    """The unit in a pair of brackets, which set it apart as `\\text{}` does."""
    text = re.sub(r"(?<=[mnt])([23])$", r"^{\1}", _FILLER.sub("", text)) or DOLLAR  # a bare $ is gone by now
    terms = _terms(text)
    return _read_unit(terms, any_noun, expected) if terms else None


def _terms(text: str) -> list[_Term] | None:
    text = re.sub(r"/ ?\( ?([^()]+?) ?\)$", r"/\1", text)
    matches = list(islice(_TERM.finditer(text), MAX_WORDS))
    if "".join(match[0] for match in matches) != text:
        return None
    terms = [_Term(compact(m["word"]), m["word"][0] == TEXT, bool(m["over"]), int(m["power"] or 1)) for m in matches]
    if [term.word.lower() for term in terms] in (["a", "m"], ["p", "m"]) and "." in text:
        return [_Term(f"{terms[0].word.lower()}m", True, False, 1)]
    return terms


def _can_have_unit(value: str, first: _Term) -> bool:
    if read_number(unmarked(value)) is not None:
        return True
    if first.word == PERCENT and re.search(r".[-+/]|\\cdot", value):  # `100 - 20\%` is not 80 percent
        return False
    if first.word == "°" and re.search(r"\\(?:sin|cos|tan|cot|sec|csc)", value):
        return False
    if re.fullmatch("[a-zA-Z]", first.word) and letters(unmarked(value)):  # an upright letter is one more variable
        return False
    return bool(re.search(rf"(?:[\d}})!]|\\pi|(?<![\\a-zA-Z{TEXT}])[a-zA-Z])$", value))


def _is_set_apart(text: str, start: int, terms: list[_Term], is_guess: bool, expected: Unit | None) -> bool:
    """Whether letters outside `\\text{}` are a unit, where they could be a product of variables."""
    value, spaced, first = text[:start].strip(), text[:start].endswith(" "), terms[0]
    for before, term in pairwise(terms):
        if before.word == "°" and len(term.word) == 1:
            return term.word in "CFK" and len(terms) == 2  # any other is a bearing
        if not term.is_text and re.fullmatch("[b-zA-Z]", term.word) and not term.over:
            return False
    if len(terms) > 1 and all(re.fullmatch("[a-z]", t.word) and not t.over and t.power > 0 for t in terms):
        return False
    if first.is_text or not first.word.isascii() or not first.word.isalpha():
        return True
    if first.word in ("cm", "km", "mm", "kg", "ft", "mph"):
        return not letters(value)
    if len(first.word) > 2:
        return spaced or unit_of(first.word) is not None
    if not re.fullmatch(r"-?[\d.:]+", value):
        return False
    if expected or ":" in value:
        return True
    is_speed = [(term.word, term.over) for term in terms] == [("m", False), ("s", True)]
    return spaced and (len(first.word) == 2 or is_speed or (is_guess and first.word in "mgshlLNKJWV"))


def _read_unit(terms: list[_Term], any_noun: bool, expected: Unit | None) -> Unit | None:
    powers: Counter[str] = Counter()
    labels: dict[int, set[str]] = {1: set(), -1: set()}
    for sign, phrase_terms in _noun_phrases(terms):
        words, power = _without_power(phrase_terms)
        units = [unit_of(term.word) for term in words]
        if words and all(units):
            for term, unit in zip(words, units, strict=True):
                for symbol, own in _RATES.get(unit or "", {unit or "": 1}).items():
                    powers[symbol] += sign * own * term.power * power
        elif _names_things([term.word for term in words], any_noun or sign < 0, expected):
            labels[sign] |= {singular(term.word) for term in words}
            if units[0] and words[1:] and words[1].word == "of":  # pounds of flour are pounds
                powers[units[0]] += sign * power
                labels[sign].remove(singular(words[0].word))
        else:
            return None
    if ("C" in powers or "F" in powers) and terms[-1].word.lower() in ("celsius", "centigrade", "fahrenheit"):
        powers["°"] = 1
    return Unit(frozenset(powers.items()), frozenset(labels[1]), frozenset(labels[-1]))


def _noun_phrases(terms: list[_Term]) -> list[tuple[int, list[_Term]]]:
    """`cups of flour per day` as cups and flour above the line, and day below it."""
    phrases: list[tuple[int, list[_Term]]] = [(1, [])]
    for term in terms:
        is_per = term.word in ("per", "a", "an", "each", "every")
        if is_per or term.over:
            phrases.append((-1, []))
        if not is_per:
            phrases[-1][1].append(term)
    return phrases if phrases[0][1] or len(phrases) == 1 else phrases[1:]


def _without_power(terms: list[_Term]) -> tuple[list[_Term], int]:
    if len(terms) > 1 and terms[0].word.lower() in ("square", "sq", "cubic", "cu"):
        return terms[1:], _POWERS[terms[0].word.lower()]
    if len(terms) > 1 and terms[-1].word in ("squared", "cubed"):
        return terms[:-1], _POWERS[terms[-1].word]
    return terms, 1


def _names_things(words: list[str], any_noun: bool, expected: Unit | None) -> bool:
    """Whether this is a plural noun, perhaps after adjectives and before `of` something."""
    cut = words.index("of") if "of" in words else len(words)
    *adjectives, noun = words[:cut] or [""]
    if words[cut:] == ["of"] or not all(map(is_plain_word, words[cut + 1 :])):
        return False
    # After a unit, a word says more about it, as in `40 dollars short`. `dollar bills` is one noun.
    if any(unit_of(word) and not (is_plural(noun) and word[-1] != "s") for word in adjectives):
        return False
    if "times" in adjectives or not all(w in ("more", "right", "negative") or is_plain_word(w) for w in adjectives):
        return False
    if expected and singular(noun) in expected.label:
        return True
    return is_plural(noun) or (any_noun and is_plain_word(noun))
