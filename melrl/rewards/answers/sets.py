"""Compares sets of real numbers by their members, whether written as intervals, inequalities or set algebra."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise

from melrl.rewards.answers.spelling import compact
from melrl.rewards.answers.structure import INTERVALS, Node

Evaluate = Callable[[str], Fraction | None]
_INFINITIES = {r"\infty": math.inf, r"+\infty": math.inf, r"-\infty": -math.inf}


class _NotASet(Exception):
    pass


@dataclass(frozen=True)
class _Set:
    """A set of real numbers. Whether it `holds` a number can change only at the `edges`."""

    holds: Callable[[Fraction], bool]
    edges: frozenset[Fraction]
    names: frozenset[str] = frozenset()

    def probes(self) -> list[Fraction]:
        edges = sorted(self.edges) or [Fraction(0)]
        return [edges[0] - 1, *edges, *((low + high) / 2 for low, high in pairwise(edges)), edges[-1] + 1]

    @property
    def is_empty(self) -> bool:
        return not any(map(self.holds, self.probes()))


def is_compound(node: Node) -> bool:
    """Whether it can only be a set, and is more than one interval."""
    if node.kind == "list":
        return any(part.is_range or is_compound(part) for part in node.parts) or (
            node.joint == "or" and all(part.kind == "equation" and r"\in" in part.text for part in node.parts)
        )
    return node.kind in ("union", "intersection", "difference")


def same_members(gold: Node, guess: Node, evaluate: Evaluate) -> bool:
    try:
        sets = [_read(node, evaluate) for node in (gold, guess)]
        return not sets[0].is_empty and _combined(sets, lambda members: members[0] != members[1]).is_empty
    except _NotASet:
        return False


def _read(node: Node, evaluate: Evaluate) -> _Set:
    names = frozenset([node.name] if node.name else [])
    if node.kind in INTERVALS and len(node.parts) == 2:
        return _interval(node.kind, [_end(part, evaluate) for part in node.parts], names)
    if node.kind == "value":
        return _interval("[]", [_end(node, evaluate)] * 2, names)
    if node.kind == "equation" and node.name and len(node.parts) == 2:
        return _combined([_read(node.parts[1], evaluate)], any, names)
    if node.kind not in ("list", "union", "intersection", "difference"):
        raise _NotASet
    if node.is_set and any(part.kind != "value" for part in node.parts):
        raise _NotASet  # `\{(1, 2)\}` holds a point
    if node.kind != "list" and any(part.kind == "value" for part in node.parts):
        raise _NotASet
    sets = [_read(part, evaluate) for part in node.parts]
    if node.kind == "difference":
        return _combined(sets, lambda members: members[0] and not any(members[1:]), names)
    if node.kind == "union":  # a set-builder's variable is its own
        union = _combined(sets, any)
        return _Set(union.holds, union.edges)
    if node.kind == "intersection":
        return _combined(sets, all)
    return _read_list(node, sets)


def _read_list(node: Node, sets: list[_Set]) -> _Set:
    """A list of conditions as one set. `x > 0, x \\ne 1` means both, and `x < 0, x > 1` either."""
    if not is_compound(node):
        if node.joint != "or" and any(part.kind in INTERVALS for part in node.parts):
            raise _NotASet  # a list of points
        return _combined(sets, any)
    if not all(members.names for members in sets):
        raise _NotASet
    both = _combined(sets, all)
    return both if node.joint == "and" or (not node.joint and not both.is_empty) else _combined(sets, any)


def _combined(sets: list[_Set], rule: Callable[[list[bool]], bool], names: frozenset[str] = frozenset()) -> _Set:
    names = names.union(*(members.names for members in sets))
    if len(names) > 1:
        raise _NotASet
    edges = frozenset(edge for members in sets for edge in members.edges)
    return _Set(lambda number: rule([members.holds(number) for members in sets]), edges, names)


def _interval(kind: str, ends: list[Fraction | float], names: frozenset[str]) -> _Set:
    low, high = ends
    included = [end for end, bracket in zip(ends, kind, strict=True) if bracket in "[]"]
    if low > high or (low == high and kind != "[]") or any(isinstance(end, float) for end in included):
        raise _NotASet
    edges = frozenset(end for end in ends if isinstance(end, Fraction))
    return _Set(lambda number: low < number < high or number in included, edges, names)


def _end(node: Node, evaluate: Evaluate) -> Fraction | float:
    end = (_INFINITIES.get(compact(node.text)) or evaluate(node.text)) if node.kind == "value" else None
    if end is None:
        raise _NotASet
    return end
