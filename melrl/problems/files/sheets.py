"""Excel workbooks. A cell is read as the text that was typed into it, as far as the file still tells."""

import logging
import warnings
import zipfile
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import openpyxl
from openpyxl.utils.escape import unescape

from melrl.errors import MelrlError
from melrl.inputs.sizes import MAX_CELLS, check_size, open_binary
from melrl.problems.cells import CorruptCell
from melrl.problems.columns import KnownColumns, Rows
from melrl.problems.files.grids import HEADER_SEARCH_ROWS, header_likelihood, named_rows
from melrl.problems.source import Source
from melrl.problems.splits import choose_split

logger = logging.getLogger("melrl")

MAX_ROWS = 2**20  # Excel's own limit
DIGITS = 15  # all that Excel keeps of a number

Records = Iterator[tuple[int, list[str]]]


class _Sheet(NamedTuple):
    header_row: int
    header: list[str]
    records: Records


def sheet_rows(path: Path, source: Source, preferred: str) -> Rows:
    # openpyxl passes on whatever its zip, XML and number parsers raise, and warns of styles that it would not save.
    with (
        open_binary(path, "is not a whole .xlsx file, or has a password", Exception) as file,
        warnings.catch_warnings(action="ignore"),
    ):
        with zipfile.ZipFile(file) as archive:  # which never unpacks more than the size that it lists
            check_size(path, sum(member.file_size for member in archive.infolist()), path.stat().st_size)
        book = openpyxl.load_workbook(file, read_only=True, data_only=True, rich_text=True, keep_links=False)
        known = KnownColumns(source)
        shown = [each for each in book.worksheets if each.sheet_state == "visible" or each.title == source.split]
        sheets = {each.title: found for each in shown if (found := _open_sheet(_records(each, path), known))}
        if not sheets:
            return
        tables = [title for title, sheet in sheets.items() if known.count(sheet.header) > 1]
        title = choose_split(list(sheets) if source.split else tables or list(sheets), source, preferred, "sheet")
        if source.split is None and len(tables) < len(sheets) > 1:
            others = ", ".join(other for other in sheets if other != title)
            logger.warning("%s: the sheet %s is read, and not %s. `split` names a sheet.", path, title, others)
        sheet = sheets[title]
        records = list(sheet.records)
    yield from named_rows(sheet.header, records, f"{path}, row {sheet.header_row}")


def _open_sheet(records: Records, known: KnownColumns) -> _Sheet | None:
    top = list(islice(records, HEADER_SEARCH_ROWS))
    if not top:
        return None
    index = max(range(len(top)), key=lambda index: header_likelihood(top[index][1], known))
    return _Sheet(*top[index], chain(top[index + 1 :], records))


def _records(sheet: Any, path: Path) -> Records:
    """The rows that hold something."""
    sheet.reset_dimensions()  # some programs state too few rows, and a stray format makes Excel state a million
    cells = 0
    for number, row in enumerate(sheet.iter_rows(), start=1):
        cells += len(row)
        if number > MAX_ROWS or cells > MAX_CELLS:
            raise MelrlError(f"{path} spans more than {MAX_ROWS:,} rows or {MAX_CELLS:,} cells, which is the limit.")
        filled = {index: text for index, cell in enumerate(row) if cell.value is not None and (text := _as_typed(cell))}
        if filled:
            yield number, [filled.get(index, "") for index in range(max(filled) + 1)]


def _as_typed(cell: Any) -> str:
    value = cell.value
    if isinstance(value, list):  # runs of text, each with its own font
        value = "".join(map(_run_text, value))
    if isinstance(value, str | bool):
        return unescape(str(value)).strip(" ")  # Excel writes a pasted carriage return as `_x000D_`
    if not isinstance(value, int | float):
        return CorruptCell(str(value), "with a date or time, which a spreadsheet also makes of 1/2 or 3:4")
    number, style = Decimal(f"{value:.{DIGITS}g}").normalize(), cell.number_format or ""
    if number.adjusted() >= DIGITS and len(number.as_tuple().digits) > DIGITS - 3:
        return CorruptCell(str(value), f"with a number that the spreadsheet has cut to {DIGITS} digits")
    if style.endswith("%"):
        return f"{number.scaleb(2):f}%"
    if "?/" in style and abs((fraction := Fraction(value).limit_denominator(9999)) - value) < 1e-12:
        return str(fraction)
    return f"{number:f}".zfill(len(style) if set(style) == {"0"} else 0)


def _run_text(run: Any) -> str:
    mark = {"superscript": "^", "subscript": "_"}.get("" if isinstance(run, str) else run.font.vertAlign)
    return f"{mark}{{{run}}}" if mark else str(run)
