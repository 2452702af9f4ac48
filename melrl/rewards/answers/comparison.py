"""Decides whether two answers are the same: shape against shape, then value against value.

The rule is that every part of both answers is either matched or known to be harmless. What is not understood is never
dropped, so it has to be the same text on both sides.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from melrl.rewards.answers.brackets import split
from melrl.rewards.answers.names import VARIABLE, arguments, letters, with_arguments_of
from melrl.rewards.answers.numerals import read_number
from melrl.rewards.answers.remarks import Domain, split_choice, split_domain, without_announcement
from melrl.rewards.answers.sets import is_compound, same_members
from melrl.rewards.answers.spelling import compact, normalize, unmarked
from melrl.rewards.answers.structure import Node, inequality, read, readings
from melrl.rewards.answers.units import split_reference
from melrl.rewards.answers.values import Algebra, Values

MAX_LENGTH = 1000  # characters; this bounds all the work that is done outside the workers


def same_answer(gold: str, guess: str, algebra: Algebra) -> bool:
    if gold == guess:
        return True
    if max(len(gold), len(guess)) > MAX_LENGTH:
        return False
    if any(same_answer(spelling, guess, algebra) for spelling in _spellings(gold, algebra)):
        return True
    gold, guess = normalize(gold), normalize(guess)
    if gold == guess:
        return bool(gold)
    if max(len(gold), len(guess)) > 2 * MAX_LENGTH:  # one Unicode character can stand for 18
        return False
    return _Comparison(Values(algebra)).same_texts(gold, without_announcement(guess))


def _spellings(gold: str, algebra: Algebra) -> list[str]:
    r"""The items of a reference that writes one value in several ways, as `\frac12, 0.5` does and `2, 2` does not."""
    first, *others = items = list(dict.fromkeys(split(gold, ", ")))
    return items if others and all(same_answer(first, other, algebra) for other in others) else []


def same_without_algebra(gold: str, guess: str) -> bool | None:
    """Whether two answers are the same, as far as text shows. None means that the pair needs a worker."""
    algebra = Algebra()
    return same_answer(gold, guess, algebra) or (None if algebra.was_needed else False)


def is_one_number(gold: str) -> bool:
    """Whether it may be a constant, perhaps with a name, a unit or an option's letter."""
    for node in readings(split_choice(normalize(gold[:MAX_LENGTH]))[1]):
        value = node.parts[-1] if node.kind in ("equation", "rounded") else node
        amount = split_reference(value.text)[0]
        if value.kind == "value" and (read_number(unmarked(amount)) is not None or not letters(amount)):
            return read_number(unmarked(amount)) is not None or bool(re.search(r"\d|\\pi|^e$", amount))
    return False


@dataclass(frozen=True)
class _Comparison:
    values: Values

    def same_texts(self, gold: str, guess: str) -> bool:
        (gold_letter, gold_option), (guess_letter, guess_option) = split_choice(gold), split_choice(guess)
        if gold_letter and guess_letter:
            if gold_letter != guess_letter or not (gold_option and guess_option):
                return gold_letter == guess_letter
        elif not (gold_option and guess_option):  # a lone letter may be a variable
            gold_option, guess_option = gold, guess
        (gold, gold_domain), (guess, guess_domain) = split_domain(gold_option), split_domain(guess_option)
        guesses = readings(guess)
        return any(
            _domains_agree(ours, theirs, gold_domain, guess_domain) and self.same(ours, theirs)
            for ours in readings(gold)
            for theirs in guesses
        )

    def same(self, gold: Node, guess: Node) -> bool:
        if gold.kind == "rounded":
            return self.same(gold.parts[0], guess)
        if guess.kind == "rounded":
            return self.same(gold, guess.parts[0]) and self.values.rounds_to(*(part.text for part in guess.parts))
        if self._same_shapes(gold, guess):
            return True
        if guess.joint == "or" and gold.kind == "value":  # `1/2 or 0.5` offers nothing else
            return all(self.same(gold, part) for part in guess.parts)
        if is_compound(gold) or is_compound(guess):
            return same_members(gold, guess, self.values.evaluate)
        return self._same_inequalities(gold, guess)

    def _same_shapes(self, gold: Node, guess: Node) -> bool:
        if "list" in (gold.kind, guess.kind) and not any(_names_a_set(node) for node in (gold, guess)):
            return self._same_lists(gold, guess)
        if gold.kind == guess.kind == "equation":
            return self._same_equations(gold, guess)
        if gold.name and guess.name and gold.name != guess.name:
            return False
        # Every side counts, so that `3 = 4` is neither 3 nor 4.
        if gold.kind == "equation":
            return bool(gold.name) and all(self.same(side, guess) for side in _stated_sides(gold))
        if guess.kind == "equation":
            return all(self.same(gold, side) for side in _stated_sides(guess))
        if gold.kind == guess.kind == "value":
            return self.values.same(gold.text, guess.text)
        if gold.kind == guess.kind and gold.kind in ("union", "intersection"):
            return self._in_any_order(gold.parts, guess.parts)
        if gold.kind == guess.kind:
            return self._in_order(gold.parts, guess.parts)
        if {gold.kind, guess.kind} == {"matrix", "()"} and not gold.name + guess.name:
            return self._in_order(_coordinates(gold), _coordinates(guess))
        return False

    def _same_lists(self, gold: Node, guess: Node) -> bool:
        if len({_joint(gold), _joint(guess)} - {""}) > 1:
            return False
        if {gold.kind, guess.kind} == {"union", "list"} and all(map(is_compound, (gold, guess))):
            return self._in_any_order(gold.parts, guess.parts)  # `x < a or x > b`, whose ends have no values
        golds, guesses = (node.parts if node.kind == "list" else (node,) for node in (gold, guess))
        # `x = 1, y = 2` is the point (1, 2).
        if gold.is_point and not any(part.name for part in guesses):
            return self._in_order(golds, guess.parts if guess.kind == "()" else guesses)
        if guess.is_point and len(golds) == 1:
            point = gold.parts[-1] if gold.kind == "equation" else gold
            return point.kind == "()" and not point.name and self._in_order(point.parts, _by_name(guesses))
        if len(golds) == len(guesses) == 1 and _is_collection(golds[0]) != _is_collection(guesses[0]):
            return False  # `\{\emptyset\}` is not empty, and `\{(1, 2)\}` is no interval
        if _is_disjunction_of_variables(gold) != _is_disjunction_of_variables(guess):
            return False  # `x = 1 or y = 2` claims less than any plain list does
        if len(golds) > 1 and sum(part.is_set for part in golds) != sum(part.is_set for part in guesses):
            return False
        is_ordered = _is_sequence(golds) or (_is_labelled(golds) and not _is_labelled(guesses))
        return (self._in_order if is_ordered else self._in_any_order)(golds, guesses)

    def _same_equations(self, gold: Node, guess: Node) -> bool:
        if gold.name != guess.name and (renamed := with_arguments_of(gold.name, guess.name, guess.text)):
            guess = read(renamed)
        if gold.name and gold.name == guess.name:
            return all(self.same(gold.parts[-1], side) for side in _stated_sides(guess))
        if self._in_order(gold.parts, guess.parts) or self._in_order(gold.parts, guess.parts[::-1]):
            return True
        if not len(gold.parts) == len(guess.parts) == 2:
            return False
        ours, theirs = (f"({node.parts[0].text})-({node.parts[1].text})" for node in (gold, guess))
        if gold.name and not letters(gold.parts[1].text):
            # Where the reference solves for x, `2x + 1 = 7` only repeats the question. `x - 3 = 0` is a line.
            return guess.parts[1].text == "0" and self.values.algebra.equal(ours, theirs)
        return self.values.algebra.proportional(ours, theirs, positive=False)

    def _same_inequalities(self, gold: Node, guess: Node) -> bool:
        """Compare inequalities that are no interval, such as `x + y \\le 3`. `2x > 4` leaves `x > 2` unsolved."""
        if any(node.kind != "value" and not node.is_range for node in (gold, guess)):
            return False
        ours, theirs = inequality(gold.text), inequality(guess.text)
        if not ours or not theirs or ours[1] != theirs[1] or (gold.is_range and len(letters(gold.text)) < 2):
            return False
        gaps = ([f"({high})-({low})" for low, high in pairwise(sides)] for sides, _ in (ours, theirs))
        return all(self.values.algebra.proportional(a, b, positive=True) for a, b in zip(*gaps, strict=True))

    def _in_order(self, golds: Sequence[Node], guesses: Sequence[Node]) -> bool:
        return len(golds) == len(guesses) and all(map(self.same, golds, guesses))

    def _in_any_order(self, golds: Sequence[Node], guesses: Sequence[Node]) -> bool:
        if len(golds) != len(guesses):
            return False
        unmatched = list(guesses)
        for gold in golds:
            match = next((guess for guess in unmatched if self.same(gold, guess)), None)
            if match is None:
                return False
            unmatched.remove(match)
        return True


def _domains_agree(gold: Node, guess: Node, ours: Domain | None, theirs: Domain | None) -> bool:
    if ours and theirs:
        return ours.numbers == theirs.numbers or {ours.numbers, theirs.numbers} == {"", "real"}
    if not (domain := ours or theirs) or (domain.numbers in ("", "real") and domain.is_implied):
        return True
    if ours:  # the question gives a function's domain, but the k of `k\pi, k \in \mathbb{Z}` is part of the answer
        return ours.variable in arguments(gold.name)
    is_bounded = guess.is_range or is_compound(guess)  # the integers above 2 are no interval
    return domain.is_implied and not is_bounded


def _joint(node: Node) -> str:
    """The conjunction of a list. A comma means "and" between bounds, choices and variables, and else either."""
    if node.kind == "union":
        return "or"
    if node.kind != "list":
        return ""
    is_conjunction = node.is_point or any(part.is_range or inequality(part.text) for part in node.parts)
    is_selection = bool(node.parts) and all(re.fullmatch("[A-J]", compact(part.text)) for part in node.parts)
    return node.joint or ("and" if is_conjunction or is_selection else "")


def _is_disjunction_of_variables(node: Node) -> bool:
    return node.joint == "or" and len({part.name[0] for part in node.parts if part.name}) > 1


def _is_sequence(parts: Sequence[Node]) -> bool:
    """Whether order matters: with dots, or with truth values, each of which answers a question of its own."""
    return any(re.fullmatch(r"\\[lc]?dots|\.\.\.|(?i:true|false|yes|no)", compact(part.text)) for part in parts)


def _is_labelled(parts: Sequence[Node]) -> bool:
    """Whether the values count different things, as in `5 cats, 3 dogs`. Without the labels, their order tells."""
    return len({split_reference(part.text)[1] for part in parts if part.kind == "value"} - {None}) > 1


def _is_collection(node: Node) -> bool:
    return node.kind == "list" or node.is_range


def _by_name(coordinates: Sequence[Node]) -> Sequence[Node]:
    is_alphabetical = all(re.fullmatch(VARIABLE, part.name) and part.name[0].isalpha() for part in coordinates)
    return sorted(coordinates, key=lambda part: part.name) if is_alphabetical else coordinates


def _names_a_set(node: Node) -> bool:
    return node.kind == "equation" and node.parts[-1].kind == "list"


def _stated_sides(equation: Node) -> Sequence[Node]:
    return equation.parts[1:] if equation.name else equation.parts


def _coordinates(node: Node) -> Sequence[Node]:
    """The entries of a tuple, or of a matrix with one row or one column."""
    if node.kind != "matrix":
        return node.parts
    is_vector = len(node.parts) == 1 or all(len(row.parts) == 1 for row in node.parts)
    return [entry for row in node.parts for entry in row.parts] if is_vector else []
