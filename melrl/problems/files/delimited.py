"""CSV and TSV files, with any of the usual delimiters."""

import csv
import logging
import re
from collections.abc import Iterator
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

from melrl.errors import MelrlError, require
from melrl.problems.columns import KnownColumns, Rows
from melrl.problems.files.grids import HEADER_SEARCH_ROWS, header_likelihood, named_rows
from melrl.problems.source import Source

logger = logging.getLogger("melrl")

HEADER_CHARACTERS = 100_000

# The rest of a sentence, and not a whole one.
_SENTENCE_END = re.compile(r"[a-z]++ .*[?.]\Z|[\d$].*\?\Z|[\d$]\S*+ \S++ .*\.\Z")
_AFTER_THOUSANDS = re.compile(r"000(?!\w)")
_DECIMAL_COMMA = re.compile(r"-?[\d.]+,\d+")


class _Header(NamedTuple):
    delimiter: str
    number: int  # of its line
    names: list[str]


def csv_rows(lines: list[str], path: Path, source: Source) -> Rows:
    csv.field_size_limit(2**31 - 1)  # a worked solution can pass the default
    known = KnownColumns(source)
    if not lines:
        return
    header = _find_header(lines, known)
    place = f"{path}, line {header.number}"
    require(
        len(lines[header.number - 1]) <= HEADER_CHARACTERS,
        f"{place} is taken for the header, and has more than {HEADER_CHARACTERS:,} characters, which is the limit.",
    )
    yield from named_rows(header.names, _records(lines, path, header, known), place)


def _find_header(lines: list[str], known: KnownColumns) -> _Header:
    """The delimiter and line that give the most known column names. LaTeX's commas would mislead `csv.Sniffer`."""
    candidates = (
        _Header(delimiter, number, [name.strip() for name in names])
        for number, line in enumerate(lines[:HEADER_SEARCH_ROWS], start=1)
        for delimiter in ",\t;|"
        for names in csv.reader([line[:HEADER_CHARACTERS]], delimiter=delimiter, skipinitialspace=True)
    )
    return max(candidates, key=lambda each: header_likelihood(each.names, known))


def _parse(lines: list[str], path: Path, header: _Header) -> Iterator[tuple[int, list[str], str]]:
    """Each record below the header: the line that it starts on, its cells, and its text as written."""
    start = header.number
    reader = csv.reader(islice(lines, start, None), delimiter=header.delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            end = header.number + reader.line_num
            yield start + 1, cells, "".join(lines[start:end])
            start = end
    except csv.Error as error:
        raise MelrlError(
            f"{path}, line {start + 1} has a double quote out of place ({error}). "
            'Put quotes around the whole cell, and write each one inside it as "".'
        ) from error


def _records(lines: list[str], path: Path, header: _Header, known: KnownColumns) -> Iterator[tuple[int, list[str]]]:
    """The records that hold something. It stops at one that a delimiter inside an unquoted cell has shifted."""
    delimiter = header.delimiter
    roles = [known.role(name) for name in header.names]
    width = max((index for index, name in enumerate(header.names, start=1) if name), default=0)
    # A shift pushes out the last cell, which may be an empty one. Only a row's only answer or question never is.
    last_role = roles[width - 1] if width else None
    may_end_empty = last_role is None or roles.count(last_role) > 1
    advice = f"Put double quotes around a cell that holds {delimiter!r}."
    warned = False
    for number, raw_cells, written in _parse(lines, path, header):
        cells = raw_cells if known.exact else [cell.strip(" ") for cell in raw_cells]
        if not any(cells):
            continue
        pushed_out_empty = may_end_empty and len(cells) > len(header.names) and cells[width - 1]
        if pushed_out_empty or any(cells[width:]):
            raise MelrlError(f"{path}, line {number} has {len(cells)} cells, and the header has {width}. {advice}")
        for (role, left), (next_role, right) in pairwise(zip(roles, cells, strict=False)):
            if role and next_role != "question" and (whole := _rejoined(left, right, role, delimiter, written)):
                raise MelrlError(f"{path}, line {number}: {whole[-80:]!r} is read as two cells. {advice}")
        if delimiter == ";" and not warned and any(map(_DECIMAL_COMMA.fullmatch, cells)):
            warned = True
            logger.warning("%s, line %d: a comma in a number is not read as a decimal mark. Use 0.5.", path, number)
        yield number, cells


def _rejoined(left: str, right: str, role: str, delimiter: str, written: str) -> str | None:
    """Two neighbouring cells as written, if they read as one. A row that leaves out its last cells can hide that."""
    if delimiter == "\t" or not (left and right):
        return None
    in_brackets = _unclosed_brackets(right) < 0 < _unclosed_brackets(left)
    in_sentence = role == "question" and not left.endswith(("?", ".", "!", ":")) and _SENTENCE_END.match(right)
    in_question = in_sentence and right.endswith("?")
    in_number = delimiter == "," and left[-1].isdigit() and _AFTER_THOUSANDS.match(right)
    if (in_brackets or in_sentence) and (spaced := f"{left}{delimiter} {right}") in written:
        return spaced
    if (in_brackets or in_question or in_number) and (tight := f"{left}{delimiter}{right}") in written:
        return tight
    return None


def _unclosed_brackets(text: str) -> int:
    return sum(map(text.count, "([{")) - sum(map(text.count, ")]}"))
