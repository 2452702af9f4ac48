"""Chooses the points at which two formulas are compared: wherever they could part.

Smooth formulas that agree at a few arbitrary points agree everywhere. An absolute value, a maximum or a root has kinks,
so each side of each is tried. A floor or a gcd has steps, so runs of small numbers are tried, and those near its
constants.
"""

import random
from collections.abc import Iterator
from itertools import combinations, pairwise

import sympy

from melrl.rewards.algebra.functions import Gcd, Lcm, Log

Point = dict[sympy.Symbol, sympy.Rational]
_KINKED = (sympy.Abs, sympy.Max, sympy.Min)
_ROUNDING = (sympy.floor, sympy.ceiling)
_STEPPED = (*_ROUNDING, sympy.Mod, Gcd, Lcm)
_COUNTING = (sympy.factorial, sympy.binomial, sympy.Mod, Gcd, Lcm)
_LARGE_PRIME = 10_007  # as a denominator, it keeps a point off the poles and zeros that answers have


def points(formulas: sympy.Tuple) -> Iterator[Point]:
    symbols = sorted(formulas.free_symbols, key=str)
    if not symbols:
        yield {}
        return
    generator, whole, reach = random.Random(0), _whole_numbers(formulas), _reach(formulas)
    signed = set(symbols) - whole if _is_signed(formulas) else set()

    def draw(symbol: sympy.Symbol, scale: int) -> sympy.Rational:
        if symbol in whole:
            return sympy.Integer(generator.randint(1, min(reach, 10 + scale)))
        sign = generator.choice((1, -1)) if symbol in signed else 1
        return sympy.Rational(sign * min(scale, reach) * generator.randrange(1000, _LARGE_PRIME), _LARGE_PRIME)

    is_smooth = not whole and not formulas.has(*_KINKED, *_STEPPED)
    bases = [{symbol: draw(symbol, scale) for symbol in symbols} for scale in (1, 4, 20) * (1 if is_smooth else 6)]
    yield from bases
    if len(symbols) > 1 and not is_smooth:  # min(a, b, 100) and gcd(m, n, 97) part only where all variables move
        for size in [1, 2, 6, *(mark for mark in _marks(formulas) if mark <= reach)]:
            for sign in (1, -1) if signed else (1,):
                yield {symbol: sympy.Integer(sign * size if symbol in signed else size) for symbol in symbols}
    for symbol in symbols:
        for base in bases[:3] if len(symbols) > 1 else bases[:1]:
            values = [*_around_kinks(formulas, symbol, base), *_around_steps(formulas, symbol in whole)]
            values += _first_steps(formulas, symbol, base)
            values += [sign * abs(bases[i][symbol]) for i in range(3) for sign in (1, -1) if symbol in signed]
            for value in dict.fromkeys(map(sympy.ceiling, values) if symbol in whole else values):
                if abs(value) <= reach and (value > 0 or symbol in signed):
                    yield base | {symbol: value}


def limits_of_domain(formula: sympy.Expr) -> list[sympy.Expr]:
    """What must not be negative for the formula to mean anything among the reals."""
    roots = [power.base for power in formula.atoms(sympy.Pow) if not power.exp.is_integer]
    others = [argument for call in formula.atoms(Log, sympy.factorial, sympy.binomial) for argument in call.args]
    return [part for part in roots + others if part.free_symbols and part.free_symbols <= formula.free_symbols]


def _is_signed(formulas: sympy.Tuple) -> bool:
    """Whether variables may be negative: only with a kink, or as a function's usual variable. Others are sizes."""
    names = {symbol.name for symbol in formulas.free_symbols}
    return formulas.has(*_KINKED) or (len(names) == 1 and names <= {"x", "y", "z", "t", r"\theta"})


def _whole_numbers(formulas: sympy.Tuple) -> set[sympy.Symbol]:
    counted = [
        *formulas.atoms(*_COUNTING),
        *(power.exp for power in formulas.atoms(sympy.Pow) if power.base.is_negative),
    ]
    counted += [
        end for total in formulas.atoms(sympy.Sum, sympy.Product) for limit in total.limits for end in limit[1:]
    ]
    whole = {symbol for part in counted for symbol in part.free_symbols}
    # The n of floor(n/2) is whole. That of floor(n) is not, or there would be nothing to round.
    rounded = [call.args[0] for call in formulas.atoms(*_ROUNDING)]
    is_idle = [part.is_polynomial() and all(n.is_Integer for n in part.atoms(sympy.Number)) for part in rounded]
    real = {symbol for part, idle in zip(rounded, is_idle, strict=True) if idle for symbol in part.free_symbols}
    usual = {symbol for symbol in formulas.free_symbols if rounded and symbol.name[0] in "djklmnpqrKMN"}
    return whole | (usual - real)


def _reach(formulas: sympy.Tuple) -> int:
    """The largest value at which the formulas are still quick to work out."""

    def grows(part: sympy.Basic) -> bool:
        counts = isinstance(part, (sympy.factorial, sympy.binomial, sympy.Sum, sympy.Product, sympy.exp))
        return bool(part.exp.free_symbols if part.is_Pow else counts and part.free_symbols)

    growing = formulas.find(grows)
    if any(argument.find(grows) for part in growing for argument in (part.args[1:] if part.is_Pow else part.args)):
        return 8
    counted = sympy.Tuple(*formulas.atoms(sympy.factorial, sympy.binomial))  # binom(n, 500) is 0 until n is 500
    return max([300, *(2 * constant for constant in _constants(counted))]) if growing else 10**30


def _around_kinks(formulas: sympy.Tuple, symbol: sympy.Symbol, base: Point) -> list[sympy.Rational]:
    """A value between each two neighbouring kinks, and beyond the outermost."""
    turning = [call.args[0] for call in formulas.atoms(sympy.Abs)]
    turning += [a - b for call in formulas.atoms(sympy.Max, sympy.Min) for a, b in combinations(call.args, 2)]
    turning += [limit for formula in formulas for limit in limits_of_domain(formula)]
    others = {other: value for other, value in base.items() if other != symbol}
    kinks, far = {sympy.Integer(0)}, []
    for part in turning:
        for factor in part.xreplace(others).as_numer_denom():
            polynomial = factor.as_poly(symbol) if factor.has(symbol) else None
            if polynomial is not None and 0 < polynomial.degree() <= 12:
                kinks.update(_roots(polynomial))
            elif factor.has(symbol):  # with no formula for its kinks, try every size
                far = [sympy.Rational(13, 10) * sympy.Rational(10) ** power for power in range(-6, 13)]
    if len(kinks) == 1 and not far:
        return []
    edges = sorted(kinks)
    between = [low + (high - low) * sympy.Rational(3, 7) for low, high in pairwise(edges)]
    return [edges[0] * 2 - 1, *between, edges[-1] + 1, edges[-1] * 2 + 1, *far, *(-value for value in far)]


def _roots(polynomial: sympy.Poly) -> list[sympy.Rational]:
    coefficients = [c if c.is_Rational else sympy.Rational(sympy.re(c).evalf(30)) for c in polynomial.all_coeffs()]
    exact = sympy.Poly(coefficients, polynomial.gen)
    return [(low + high) / 2 for (low, high), _ in exact.intervals(eps=sympy.Rational(1, 10**12))]


def _constants(formulas: sympy.Tuple) -> set[int]:
    """The integers that place the kinks and steps."""
    calls = [call for call in formulas.atoms(*_KINKED, *_STEPPED, *_COUNTING) if call.free_symbols]
    return {abs(n) for call in calls for number in call.atoms(sympy.Rational) for n in (number.p, number.q)}


def _marks(formulas: sympy.Tuple) -> list[int]:
    return sorted({mark for n in _constants(formulas) if n > 6 for mark in (n, 2 * n, n**2)})


def _around_steps(formulas: sympy.Tuple, is_whole: bool) -> list[sympy.Rational]:
    marks = _marks(formulas)
    near_marks = [mark + step for mark in marks for step in (-1, 0, 1)]
    if not formulas.has(*_STEPPED):
        return list(map(sympy.Integer, [*range(1, 5), *near_marks])) if is_whole else []
    values = [*range(1, 25), 64, 1000, 10**6 + 3, *near_marks]
    parts = [] if is_whole else [sympy.Rational(twelfths, 12) for twelfths in range(-12, 13)]
    return [*map(sympy.Integer, values), *parts, *(sympy.Rational(1, mark) for mark in marks if not is_whole)]


def _first_steps(formulas: sympy.Tuple, symbol: sympy.Symbol, base: Point) -> list[sympy.Rational]:
    """Where a rounded line first reaches a whole number, on either side of 0."""
    others = {other: value for other, value in base.items() if other != symbol}
    steps = []
    for call in formulas.atoms(*_ROUNDING):
        line = call.args[0].xreplace(others).as_poly(symbol)
        if line is not None and line.degree() == 1 and all(c.is_Rational for c in line.all_coeffs()):
            slope, start = line.all_coeffs()
            steps += [(sympy.floor(start) + rise - start) / slope for rise in (-1, 0, 1, 2)]
    return sorted({*steps, *map(sympy.floor, steps)})
