"""Decides whether two single values are the same: numbers, measures, ratios, times, words and expressions."""

import re
from dataclasses import dataclass
from fractions import Fraction

from melrl.rewards.answers.brackets import split
from melrl.rewards.answers.names import letters
from melrl.rewards.answers.numerals import read_number, tolerance
from melrl.rewards.answers.spelling import TEXT, compact, unmarked
from melrl.rewards.answers.units import Unit, is_percent, split_reference, split_unit

_BASE = re.compile(r"\(?(-?[\dA-F.]*\d[\dA-F.]*)\)?(?:_\{?\(?(\d+)\)?\}?|\(?base(\d+)\)?)")
_WORDS = re.compile(r"[^\W\d_]+(?:[ '-]+[^\W\d_]+)*")
_CLOCK = re.compile(r"(?:[01]?\d|2[0-4])(?::[0-5]\d){1,2}")
_LAST_WORD = re.compile(rf"(.*\S) (?:{TEXT}|(?=[^\W\d_]{{4}}))(?!squared|cubed|factorial)([^\W\d_]{{4,}}|ago|up|off)")


class Algebra:
    """The comparisons that need sympy. This class only notes that it was asked, and the workers' subclass answers.

    Each answer is no, or None, for a text that cannot be read.
    """

    was_needed = False

    def equal(self, gold: str, guess: str) -> bool:
        self.was_needed = True
        return False

    def proportional(self, gold: str, guess: str, positive: bool) -> bool:
        """Whether one formula is the other times a constant that is not zero."""
        return self.equal(gold, guess)

    def value(self, text: str) -> Fraction | None:
        """The value of a real constant, exactly or to 50 digits."""
        self.was_needed = True
        return None


@dataclass(frozen=True)
class Values:
    algebra: Algebra

    def same(self, gold: str, guess: str) -> bool:
        if compact(gold) == compact(guess):
            return True
        gold_value, gold_unit = split_reference(gold)
        guess_value, guess_unit = split_unit(guess, is_guess=not letters(gold_value), expected=gold_unit)
        if guess_unit and not gold_unit and split_unit(guess)[1]:  # `5 m` is metres, if the guess says `5 meters`
            gold_value, gold_unit = split_reference(gold, guess_unit)
        if self._same_measures(gold_value, gold_unit, guess_value, guess_unit):
            return True
        # A word that both end with means the same in both, whatever it means: `15\% increase`, `15 percent increase`.
        ours, theirs = _LAST_WORD.fullmatch(gold), _LAST_WORD.fullmatch(guess)
        if not ours or not theirs or ours[2].casefold() != theirs[2].casefold():
            return False
        return self.same(ours[1], theirs[1])

    def evaluate(self, text: str) -> Fraction | None:
        number = read_number(unmarked(text))
        return self.algebra.value(text) if number is None else number

    def rounds_to(self, exact: str, rounded: str) -> bool:
        """Whether the decimal of `\\frac{1}{3} \\approx 0.33` is near enough to be no second answer."""
        (exact, exact_unit), (rounded, unit) = (split_unit(text, is_guess=True) for text in (exact, rounded))
        value, shown = self.evaluate(exact), read_number(unmarked(rounded))
        if value is None or shown is None:
            return False
        value *= 100 if is_percent(unit) and not is_percent(exact_unit) else 1
        last_place = Fraction(1, 10 ** len(rounded.partition(".")[2]))
        return abs(value - shown) < max(last_place, abs(value) / 100)

    def _same_measures(self, gold: str, gold_unit: Unit | None, guess: str, guess_unit: Unit | None) -> bool:
        if gold_unit and guess_unit:
            return gold_unit.agrees_with(guess_unit) and self._same_amounts(gold, guess)
        if is_percent(gold_unit) or is_percent(guess_unit):  # 25% is both 25 and 0.25
            percent, share = (read_number(unmarked(text)) for text in ((gold, guess) if gold_unit else (guess, gold)))
            if share is not None and percent == 100 * share:
                return True
            if share is not None and guess_unit and abs(share) < 1:  # a share already, and 0.25% is not 0.25
                return False
        return self._same_amounts(gold, guess)

    def _same_amounts(self, gold: str, guess: str) -> bool:
        if compact(gold) == compact(guess):
            return True
        gold_number, guess_number = read_number(unmarked(gold)), read_number(unmarked(guess))
        if gold_number is not None and guess_number is not None:
            gap = abs(gold_number - guess_number)
            return gap == 0 or gap < max(tolerance(unmarked(gold)), tolerance(unmarked(guess)))
        gold_base, guess_base = _BASE.fullmatch(compact(gold)), _BASE.fullmatch(compact(guess))
        if gold_base or guess_base:
            return _same_in_base(gold_base or compact(gold), guess_base or compact(guess))
        if ":" in gold + guess:
            return self._same_ratios(gold, guess)
        if (_is_words(gold) and gold_number is None) or (_is_words(guess) and guess_number is None):
            return compact(gold).casefold() == compact(guess).casefold()  # as products, "east" would equal "seat"
        return self.algebra.equal(gold, guess)

    def _same_ratios(self, gold: str, guess: str) -> bool:
        """Compare ratios. What may be a time needs the same terms, or 4:30 would equal 2:15."""
        golds, guesses = (_terms(text) for text in (gold, guess))
        if len(golds) != len(guesses) or any(":" in term for term in golds + guesses):
            return False
        if all(map(self._same_amounts, golds, guesses)):
            return True
        if _CLOCK.fullmatch(compact(gold)) or _CLOCK.fullmatch(compact(guess)):
            return False
        crossed = zip(golds[1:], guesses[1:], strict=True)
        return all(self.algebra.equal(f"({a})/({golds[0]})", f"({b})/({guesses[0]})") for a, b in crossed)


def _terms(ratio: str) -> list[str]:
    """The terms of `4:9` or `\\frac{4}{9}`. Anything else is so many to one."""
    if ":" in ratio:
        return split(ratio, ":")
    fraction = re.fullmatch(r"\\frac\{(\d+)\}\{(\d+)\}|(\d+)/(\d+)", compact(ratio))
    return list(filter(None, fraction.groups())) if fraction else [ratio, "1"]


def _same_in_base(gold: re.Match[str] | str, guess: re.Match[str] | str) -> bool:
    """Whether the digits agree. The guess may leave out the base, which the question names, but not give another."""
    digits, base = (gold, "10") if isinstance(gold, str) else (gold[1], gold[2] or gold[3])
    return guess == digits if isinstance(guess, str) else (guess[1], guess[2] or guess[3]) == (digits, base)


def _is_words(text: str) -> bool:
    """Whether this is language or an order such as `ACB`, rather than a product of variables such as `ab` or `m n`."""
    plain = unmarked(text)
    looks_like_it = TEXT in text or re.search(r"[^\W\d_]{4}|^(?i:yes|no|odd)$|^[A-Z][a-zA-Z]{2}$", plain)
    return bool(looks_like_it and _WORDS.fullmatch(plain))
