"""CSV and TSV files, with any of the usual delimiters."""

import csv
import logging
import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from melrl.errors import MelrlError, require
from melrl.problems.cells import unclosed_brackets
from melrl.problems.columns import Rows, Vocabulary
from melrl.problems.files.grids import HEADER_SEARCH_ROWS, header_likelihood, named_rows
from melrl.problems.source import Source
from melrl.text import Text

logger = logging.getLogger("melrl")

HEADER_CHARACTERS = 100_000

# The rest of a sentence, and not a whole one.
_SENTENCE_END = re.compile(r"[a-z]++ .*[?.]\Z|[\d$].*\?\Z|[\d$]\S*+ \S++ .*\.\Z")
_AFTER_THOUSANDS = re.compile(r"000(?!\w)")


class _Header(NamedTuple):
    delimiter: str
    number: int
    names: list[str]
    characters: int = 0


class _Record(NamedTuple):
    number: int  # of the line that it starts on
    cells: list[str]
    written: str


def csv_rows(text: Text, source: Source) -> Rows:
    csv.field_size_limit(2**31 - 1)  # a worked solution can pass the default
    known = Vocabulary(source)
    header = _find_header(text, known)
    require(
        header.characters <= HEADER_CHARACTERS,
        f"{text.path}, line {header.number} is taken for the header, and has more than {HEADER_CHARACTERS:,} "
        "characters, which is the limit.",
    )
    return named_rows(header.names, _checked_records(text, header, known), f"{text.path}, line {header.number}")


def _find_header(text: Text, known: Vocabulary) -> _Header:
    """The delimiter and line that give the most known column names. LaTeX's commas would mislead `csv.Sniffer`."""
    candidates = (
        _Header(delimiter, number, [name.strip() for name in names], len(line))
        for number, line in enumerate(islice(text, HEADER_SEARCH_ROWS), start=1)
        for delimiter in ",\t;|"
        for names in csv.reader([line[:HEADER_CHARACTERS]], delimiter=delimiter, skipinitialspace=True)
    )
    return max(candidates, key=lambda each: header_likelihood(each.names, known), default=_Header(",", 0, []))


def _records(text: Text, header: _Header, exact: bool) -> Iterator[_Record]:
    taken: list[str] = []

    def lines() -> Iterator[str]:
        for line in islice(text, header.number, None):
            taken.append(line)
            yield line

    number = header.number + 1
    try:
        for cells in csv.reader(lines(), delimiter=header.delimiter, skipinitialspace=True, strict=True):
            yield _Record(number, cells if exact else [cell.strip(" ") for cell in cells], "".join(taken))
            number += len(taken)
            taken.clear()
    except csv.Error as error:
        raise MelrlError(
            f"{text.path}, line {number} has a double quote out of place ({error}). "
            'Put quotes around the whole cell, and write each one inside it as "".'
        ) from error


def _checked_records(text: Text, header: _Header, known: Vocabulary) -> Iterator[tuple[int, list[str]]]:
    """Stops at a row that a delimiter inside an unquoted cell has shifted."""
    delimiter, roles = header.delimiter, [known.role(name) for name in header.names]
    width = max((index for index, name in enumerate(header.names, start=1) if name), default=0)
    advice = f"Put double quotes around a cell that holds {delimiter!r}."
    # A shift pushes out the last cell, which may be an empty one. Only a row's only answer or question never is.
    ends_with_required = bool(roles[:width]) and roles.count(roles[width - 1]) == 1 and roles[width - 1] is not None
    warned = False
    for record in _records(text, header, known.exact):
        number, cells = record.number, record.cells
        if not any(cells):
            continue
        is_longer = len(cells) > len(header.names) and cells[width - 1] and not ends_with_required
        if is_longer or any(cells[width:]):
            raise MelrlError(f"{text.path}, line {number} has {len(cells)} cells, and the header has {width}. {advice}")
        for role, next_role, left, right in zip(roles, roles[1:], cells, cells[1:], strict=False):
            if role and next_role != "question" and (whole := _cut_cell(left, right, role, delimiter, record.written)):
                raise MelrlError(f"{text.path}, line {number}: {whole[-80:]!r} is read as two cells. {advice}")
        if delimiter == ";" and not warned and any(re.fullmatch(r"-?[\d.]+,\d+", cell) for cell in cells):
            warned = True
            logger.warning(
                "%s, line %d: a comma in a number is not read as a decimal mark. Use 0.5.", text.path, number
            )
        yield number, cells


def _cut_cell(left: str, right: str, role: str, delimiter: str, written: str) -> str | None:
    """The two cells as written, if they read as one. A row without its last cells has room for that."""
    if delimiter == "\t" or not (left and right):
        return None
    tight, spaced = f"{left}{delimiter}{right}", f"{left}{delimiter} {right}"
    in_a_sentence = role == "question" and not left.endswith(("?", ".", "!", ":")) and _SENTENCE_END.match(right)
    if spaced in written and (in_a_sentence or _in_brackets(left, right)):
        return spaced
    in_a_number = delimiter == "," and left[-1].isdigit() and _AFTER_THOUSANDS.match(right)
    if (in_a_number or _in_brackets(left, right) or (in_a_sentence and right.endswith("?"))) and tight in written:
        return tight
    return None


def _in_brackets(left: str, right: str) -> bool:
    return unclosed_brackets(right) < 0 < unclosed_brackets(left)
