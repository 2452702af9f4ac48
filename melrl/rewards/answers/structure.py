"""Reads the shape of a normalized answer: lists, tuples, sets, matrices, equations and inequalities."""

import re
from dataclasses import dataclass, replace
from itertools import product

from melrl.rewards.answers.brackets import depths, group_at, outside, split
from melrl.rewards.answers.names import CALL, VARIABLE, letters, name_in
from melrl.rewards.answers.numerals import read_number
from melrl.rewards.answers.spelling import END, REALS, compact, phrase, unmarked

MAX_DEPTH = 20
INTERVALS = ("()", "[]", "(]", "[)")

_THOUSANDS = re.compile(r"(?<![\d.])(?<!\d,)[1-9]\d{0,2}(?:,\d{3})+(?!\d|,\d)")
_MATRIX = re.compile(r"[(\[]? ?\\begin\{([pb]?matrix|array)\}(?: ?\{[lcr| ]+\})?(.*)\\end\{\1\} ?[)\]]?")
_SYSTEM = re.compile(r"\\begin\{cases\}((?:(?!&|\\begin|\\end).)+)\\end\{cases\}")  # with an &, it is piecewise
_INEQUALITY = rf"<|>|\\[lg]e{END}"
_JOINTS = {";": ";", "or": f",? ?{phrase('or')}", "and": f",? ?{phrase('and')}", ",": ","}  # the loosest first
_SET_OPERATIONS = {"union": rf"\\cup{END}", "difference": r"\\setminus", "intersection": rf"\\cap{END}"}
_CONDITION = rf"{phrase('for|if|when|where|unless|except|provided')}|\\forall"
_BUILDER = re.compile(rf"({VARIABLE})(?: ?\\in ?(?:{re.escape(REALS)}|R))? ?[|:](.+)")
_SETS_IN_WORDS = {
    "(?:all )?real numbers|all reals": REALS,
    "(?:there (?:is|are) )?no solutions?|(?:the )?empty set": r"\emptyset",
}


@dataclass(frozen=True)
class Node:
    """One part of an answer.

    Attributes:
        kind: "value" for a single expression; "list" (a set too), "matrix", "row" or "equation"; a set's "union",
            "intersection" or "difference"; a value that is "rounded" or has a "condition"; or the brackets of a tuple
            or interval, such as "(]".
        text: What it was read from.
        parts: Its elements, rows or sides.
        name: The `x` of `x = 3`, `x \\in [0, 1]`, `x > 2` or `x \\ne 2`.
        joint: The "and" or "or" between a list's parts, if it has one.
    """

    kind: str
    text: str
    parts: tuple["Node", ...] = ()
    name: str = ""
    joint: str = ""

    @property
    def is_range(self) -> bool:
        """Whether it is a bound on a variable, such as `x > 2` or `x \\ne 2`."""
        return bool(self.name) and self.kind in (*INTERVALS, "difference")

    @property
    def is_set(self) -> bool:
        """Whether it is a list in braces."""
        return self.kind == "list" and self.text.startswith(r"\{") and len(split(self.text, ",")) == 1

    @property
    def is_point(self) -> bool:
        """Whether it gives several variables a value each, as `x = 1, y = 2` does."""
        names = {part.name for part in self.parts if part.kind == "equation"} - {""}
        return self.kind == "list" and self.joint != "or" and len(names) == len(self.parts) > 1


def readings(text: str) -> list[Node]:
    """Every way to read an answer. There are two where a comma may group thousands or separate values."""
    if max(depths(text), default=0) > MAX_DEPTH:
        return []
    # Directly inside brackets a comma separates, unless the separators there are the commas with a space.
    listing = depths(re.sub(r"(?<!\\)[{}]", " ", text))

    def join(digits: re.Match[str]) -> str:
        is_alone = text[: digits.start()].endswith(("(", "[")) and text[digits.end() :].startswith((")", "]"))
        separates = listing[digits.start()] and (is_alone or ", " not in text)
        return digits[0] if separates else digits[0].replace(",", "")

    joined = _THOUSANDS.sub(join, text)
    spellings = [joined]
    if joined != text and not re.search(r",0\d|\d,\d+\.|, ", text):
        spellings.append(text)
    return list(map(read, spellings))


def read(text: str) -> Node:
    if read_number(unmarked(text)) is not None:  # the "and" of "two and a half" joins no list
        return Node("value", text)
    if system := _SYSTEM.fullmatch(text):
        rows = (row.rstrip(", ") for row in split(system[1], r"\\newline") if row)
        return _joined(text, list(map(read, rows)), "and")
    for joint, separator in _JOINTS.items():
        if len(pieces := split(text, separator)) > 1:
            return _joined(text, list(map(read, pieces)), joint if joint.isalpha() else "")
    items = tuple(map(_read_item, _both_signs(text)))
    return items[0] if len(items) == 1 else Node("list", text, items)


def inequality(text: str) -> tuple[list[str], list[bool]] | None:
    """The sides from least to greatest, and whether each neighbouring two may be equal."""
    signs = [sign[0] for sign in outside(text, _INEQUALITY)]
    directions = {sign in (">", r"\ge") for sign in signs}
    if len(directions) != 1:
        return None
    step = -1 if directions.pop() else 1
    return split(text, _INEQUALITY)[::step], [sign.startswith("\\") for sign in signs][::step]


def _joined(text: str, items: list[Node], joint: str) -> Node:
    """One flat list, apart from groups that belong together: `x = 1, y = 2 or x = 2, y = 1`."""
    is_grouped = all(item.kind == "list" and len(split(item.text, ",")) > 1 for item in items)
    parts: list[Node] = []
    for item in items:
        stays_whole = item.kind != "list" or is_grouped or item.joint not in ("", joint) or item.is_set
        has_ranges = joint == "or" and any(part.is_range for part in item.parts)
        parts += [item] if stays_whole or has_ranges else item.parts
    names = [part.name for part in parts]
    size = len(set(names))
    if not joint and all(names) and 1 < size < len(names) and names == names[:size] * (len(names) // size):
        parts = [Node("list", text, tuple(parts[start : start + size])) for start in range(0, len(parts), size)]
    return Node("list", text, tuple(parts), joint=joint)


def _read_item(text: str) -> Node:
    """Read what has no comma or conjunction outside its brackets."""
    if (condition := outside(text, _CONDITION)) and (start := condition[0].start()):
        return Node("condition", text, (_read_item(text[:start].strip()), Node("value", text[start:])))
    if len(sides := split(text, rf"=|\\in{END}")) > 1:
        return _read_equation(text, sides)
    exact, *rounded = split(text, r"\\approx")
    if len(rounded) == 1:
        if name_in(exact):
            return _read_equation(text, [exact, *rounded])
        shown = _read_item(rounded[0])
        return Node("rounded", text, (_read_item(exact), shown)) if exact else shown
    if bounds := _read_bounds(text):
        return bounds
    for kind, operator in _SET_OPERATIONS.items():
        if len(pieces := split(text, operator)) > 1:
            return Node(kind, text, tuple(map(_read_item, pieces)))
    if (matrix := _MATRIX.fullmatch(text)) and r"\begin" not in matrix[2]:
        rows = (row for row in split(matrix[2], r"\\newline") if row)
        return Node("matrix", text, tuple(Node("row", row, tuple(map(_read_item, split(row, "&")))) for row in rows))
    if (group := group_at(text, 0)) and group[2] == len(text):
        return _read_bracketed(text, *group[:2])
    for words, symbols in _SETS_IN_WORDS.items():
        if re.fullmatch(words, unmarked(text).lower()):
            return _read_item(symbols)
    return Node("list", text) if text == r"\emptyset" else Node("value", text)


def _read_equation(text: str, sides: list[str]) -> Node:
    *lefts, right = parts = tuple(map(_read_item, sides))
    is_plain = right.kind == "value" and not name_in(right.text)
    if len(lefts) > 1 and is_plain and all(re.fullmatch(VARIABLE, left.text) for left in lefts):  # a = b = 1
        each = (Node("equation", f"{left.text}={right.text}", (left, right), compact(left.text)) for left in lefts)
        return Node("list", text, tuple(each))
    name = name_in(sides[0])
    return Node("equation", text, parts, "" if name in letters(sides[-1]) else name)  # x = 2x + 3 names nothing


def _read_bracketed(text: str, kind: str, inside: str) -> Node:
    items = split(inside, "[,;]")
    if kind == r"\{\}":
        if builder := _BUILDER.fullmatch(inside):
            members = read(builder[2].strip())
            if {part.name for part in _conditions(members)} == {compact(builder[1])}:
                return replace(members, name="") if members.is_range else Node("union", text, (members,))
        if outside(inside, ":") or len(outside(inside, r"\|")) % 2:
            return Node("value", text.replace(":", "|"))
        return Node("list", text, tuple(_read_item(signed) for item in items for signed in _both_signs(item)))
    if kind == "{}" or (kind == "()" and len(items) == 1):
        return read(inside)
    if kind in INTERVALS and len(items) > 1:
        return Node(kind, text, tuple(map(_read_item, items)))
    return Node("value", text)


def _conditions(node: Node) -> list[Node]:
    return [leaf for part in node.parts for leaf in _conditions(part)] if node.kind == "list" else [node]


def _read_bounds(text: str) -> Node | None:
    """A bound on one variable as an interval, or as the line without a point."""
    if len(sides := split(text, rf"\\ne{END}")) == 2 and _is_bounded(sides[0], sides[1]):
        excluded = Node("list", sides[1], (Node("value", sides[1]),))
        return Node("difference", text, (_read_item(REALS), excluded), compact(sides[0]))
    if not (read_as := inequality(text)):
        return None
    sides, closed = read_as
    if len(sides) == 2 and _is_bounded(*sides) != _is_bounded(*sides[::-1]):
        below = _is_bounded(*sides)
        sides, closed = ([r"-\infty", *sides], [False, *closed]) if below else ([*sides, r"\infty"], [*closed, False])
    if len(sides) != 3 or not (_is_bounded(sides[1], sides[0]) and _is_bounded(sides[1], sides[2])):
        return None
    ends = (Node("value", sides[0]), Node("value", sides[2]))
    return Node("(["[closed[0]] + ")]"[closed[1]], text, ends, compact(sides[1]))


def _is_bounded(variable: str, bound: str) -> bool:
    """Whether `variable` is the one that `bound` bounds. In `x < a` that is x, and `a < b` has none."""
    if not re.fullmatch(f"{VARIABLE}|{CALL}", variable) or not name_in(variable) or not letters(variable):
        return False
    is_lone_letter = re.fullmatch(VARIABLE, bound) and letters(bound)
    return not letters(variable) & letters(bound) and (not is_lone_letter or variable in ("x", "t"))


def _both_signs(text: str) -> list[str]:
    r"""The values that `\pm` stands for. Signs vary freely, unless a `\mp` ties them together."""
    first, *rest = re.split(rf"\\(pm|mp){END}", text)
    marks, tails = rest[::2], rest[1::2]
    if not 0 < len(marks) <= 3 or r"\{" in text:
        return [text]
    tied = [["+-"[(mark == "pm") == flip] for mark in marks] for flip in (False, True)]
    choices = tied if "mp" in marks else [list(signs) for signs in product("+-", repeat=len(marks))]
    return [first + "".join(sign + tail for sign, tail in zip(signs, tails, strict=True)) for signs in choices]
