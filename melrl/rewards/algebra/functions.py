"""The functions that an answer may use, as sympy's."""

from collections.abc import Callable
from functools import reduce

import sympy


def _deferred(name: str, compute: Callable[..., sympy.Expr]) -> type[sympy.Function]:
    """A function that waits for numbers. Of polynomials, sympy would take gcd(m, n) to be 1 at once."""

    def evaluate(_: type, *arguments: sympy.Expr) -> sympy.Expr | None:
        return compute(*arguments) if all(argument.is_number for argument in arguments) else None

    return type(name, (sympy.Function,), {"eval": classmethod(evaluate)})


def _of_integers(pairwise: Callable[[int, int], int]) -> Callable[..., sympy.Expr]:
    return lambda *numbers: (
        sympy.Integer(reduce(pairwise, numbers)) if all(n.is_Integer for n in numbers) else sympy.nan
    )


def _real_power(base: sympy.Expr, exponent: sympy.Rational) -> sympy.Expr:
    """A power with a real odd root. sympy takes the complex cube root of -8, where a contest means -2."""
    return (-1) ** (exponent.p % 2) * (-base) ** exponent if base.is_negative else base**exponent


Gcd = _deferred("Gcd", _of_integers(sympy.igcd))
Lcm = _deferred("Lcm", _of_integers(sympy.ilcm))
Log = _deferred("Log", sympy.log)  # with its base, so that the floor of log2(8) is exactly 3
OddRoot = _deferred("OddRoot", _real_power)

_TRIGONOMETRIC = ["sin", "cos", "tan", "cot", "sec", "csc", "sinh", "cosh", "tanh", "coth"]
INVERSES = {name: getattr(sympy, f"a{name}") for name in _TRIGONOMETRIC}
FUNCTIONS: dict[str, Callable[..., sympy.Expr]] = {
    **{name: getattr(sympy, name) for name in _TRIGONOMETRIC},
    **{f"{prefix}{name}": inverse for name, inverse in INVERSES.items() for prefix in ("arc", "ar")},
    "ln": lambda number: Log(number, sympy.E),
    "lg": lambda number: Log(number, 10),
    "log": lambda number: Log(number, 10),
    "exp": sympy.exp,
    "sqrt": lambda number: sympy.sqrt(number),
    "abs": sympy.Abs,
    "floor": sympy.floor,
    "ceil": sympy.ceiling,
    "max": sympy.Max,
    "min": sympy.Min,
    "gcd": Gcd,
    "lcm": Lcm,
}
