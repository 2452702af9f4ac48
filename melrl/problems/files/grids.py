"""What CSV files and sheets share: a header somewhere near the top, and rows that are not problems."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import filterfalse

from melrl.errors import require
from melrl.problems.cells import CorruptCell, UnreadableCell
from melrl.problems.columns import KnownColumns, Rows

HEADER_SEARCH_ROWS = 30

_TOTAL = re.compile(
    r"(?:(?:grand |sub-?|overall )?totals?|sum|summe|gesamt|average|mean|count|合计|总计)"
    r"(?: (?:(?:number )?of )?(?:rows|questions|problems|answers|items|points|marks|score|count))?"
    r"\W*+(?:\d++(?: [a-z]++)?\W*+)?",
    re.IGNORECASE,
)
_FIGURE = re.compile(r"[-–—+$€£]?[\d.,' ]*+(?:%|€| [a-z]++)?|=.*|n/a", re.IGNORECASE)
_RULE = re.compile(r":?-{3,}:?")  # under the header of a Markdown table
_ERROR_VALUES = {"#N/A", "#NAME?", "#VALUE!", "#REF!", "#DIV/0!", "#NUM!", "#NULL!", "#SPILL!", "#ERROR!"}


def header_likelihood(cells: Sequence[str], known: KnownColumns) -> tuple[bool, int]:
    names = [name for name in cells if name]
    count = known.count(names)
    return len(names) > 1 or (known.as_is and count > 0), count  # such a prompt may be the only column


def named_rows(header: list[str], records: Iterable[tuple[int, list[str]]], place: str) -> Rows:
    """The records below a header, which stands at `place`."""
    repeated = ", ".join(sorted(name for name, count in Counter(header).items() if name and count > 1))
    require(not repeated, f"{place}: several columns are called {repeated:.400}. Rename them.")
    for number, cells in records:
        filled = [cell for cell in cells if cell]
        if cells == header or all(map(_RULE.fullmatch, filled)):
            continue
        if _is_total(filled):
            yield number, UnreadableCell("with the sheet's totals")
            continue
        if not _ERROR_VALUES.isdisjoint(filled):
            cells = [
                CorruptCell(cell, "with a spreadsheet's error value") if cell in _ERROR_VALUES else cell
                for cell in cells
            ]
        yield number, {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _is_total(filled: list[str]) -> bool:
    """Whether a row is one such label among figures. It need not come first, since rows are often numbered."""
    words = filterfalse(_FIGURE.fullmatch, filled)
    return _TOTAL.fullmatch(next(words, "")) is not None and next(words, None) is None
