"""Decides whether two expressions are equal, by working both out at chosen points."""

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction

import sympy

from melrl.rewards.algebra.points import Point, limits_of_domain, points
from melrl.rewards.algebra.reading import read
from melrl.rewards.answers.numerals import tolerance
from melrl.rewards.answers.values import Algebra

MAX_DIGITS = 2000
_GROWING = (sympy.exp, sympy.sinh, sympy.cosh)
_UNDEFINED = (sympy.nan, sympy.zoo, sympy.oo, -sympy.oo)


class SympyAlgebra(Algebra):
    def equal(self, gold: str, guess: str) -> bool:
        with _suppress_sympy_errors():
            ours, theirs = read(gold), read(guess)
            if allowed := max(tolerance(gold), tolerance(guess)):
                return bool(abs((ours - theirs).doit().evalf(50)) < sympy.Rational(allowed))
            return _equal_everywhere(ours, theirs)
        return False

    def proportional(self, gold: str, guess: str, positive: bool) -> bool:
        with _suppress_sympy_errors():
            ours, theirs = read(gold), read(guess)
            factor = _first_ratio(ours, theirs) if ours.free_symbols and theirs.free_symbols else sympy.S.Zero
            is_allowed = not _is_zero(factor) and (not positive or factor.evalf(30) > 0)
            return bool(is_allowed) and _equal_everywhere(ours, factor * theirs)
        return False

    def value(self, text: str) -> Fraction | None:
        with _suppress_sympy_errors():
            number = read(text).doit()
            if number.is_Rational:
                return Fraction(number.p, number.q)
            # Rounded from more digits than it keeps, so that two spellings of one number give the same.
            digits = number.evalf(80).evalf(50)
            return Fraction(str(digits)) if digits.is_Float else None
        return None


@contextmanager
def _suppress_sympy_errors() -> Iterator[None]:
    """Swallow whatever sympy raises on math that makes no sense, since such an answer is wrong.

    This hides no broken install: a worker proves that the libraries work before it takes any answer.
    """
    try:
        yield
    except (MemoryError, ImportError, OSError):
        raise
    except Exception:
        return


def _first_ratio(top: sympy.Expr, bottom: sympy.Expr) -> sympy.Expr:
    pairs = ((_at(top, point), _at(bottom, point)) for point in points(sympy.Tuple(top, bottom)))
    return next((a / b for a, b in pairs if a is not None and b is not None and not _is_zero(b)), sympy.S.Zero)


def _equal_everywhere(gold: sympy.Expr, guess: sympy.Expr) -> bool:
    """Whether two formulas agree at every test point, which is quicker and surer than `simplify`."""
    if gold == guess:
        return not gold.has(sympy.nan, sympy.zoo)
    if not gold.free_symbols | guess.free_symbols and (gold.has(*_UNDEFINED) or guess.has(*_UNDEFINED)):
        gold, guess = gold.doit(), guess.doit()
        if gold.is_infinite or guess.is_infinite:
            return gold == guess != sympy.zoo
    agreed = False
    for point in points(sympy.Tuple(gold, guess)):
        ours, theirs = _at(gold, point), _at(guess, point)
        if ours is not None and theirs is not None:
            if not _is_zero(ours - theirs):
                return False
            agreed = True
        # An absolute value is there to widen the domain, so `\ln|x|` is not `\ln x`.
        elif gold.has(sympy.Abs) != guess.has(sympy.Abs) and _is_outside(gold, point) != _is_outside(guess, point):
            return False
    return agreed


def _at(formula: sympy.Expr, point: Point) -> sympy.Expr | None:
    if _is_outside(formula, point):
        return None
    value = formula.subs(point).doit()
    return None if value.has(*_UNDEFINED) else value


def _is_outside(formula: sympy.Expr, point: Point) -> bool:
    return any(limit.xreplace(point).is_negative for limit in limits_of_domain(formula))


def _is_zero(number: sympy.Expr) -> bool:
    """Whether a constant is zero: its value is then rounding noise, which shrinks with more precision."""
    if number.is_Rational:
        return number == 0
    # A long number can hide a gap as small as its reciprocal's square, and so can a huge or tiny part: tanh 1000.
    bits = max((max(abs(part.p), part.q).bit_length() for part in number.atoms(sympy.Rational)), default=0)
    parts = number.replace(sympy.tanh, sympy.exp).replace(sympy.coth, sympy.exp).atoms(sympy.Function, sympy.Pow)
    sizes = (abs(part).evalf(15, chop=False) for part in parts if part.is_Pow or isinstance(part, _GROWING))
    scale = max((int(abs(sympy.log(size, 10).evalf())) for size in sizes if size.is_Float and size), default=0)
    if 2 * scale > MAX_DIGITS:
        return bool(number.expand() == 0)
    digits = min(100 + bits * 2 // 3, MAX_DIGITS) + 2 * scale
    rough, fine = (abs(number.evalf(precision, maxn=precision)) for precision in (digits, digits + 100))
    return bool(fine == 0 or fine < rough * sympy.Float("1e-30"))
