"""Reading local files as numbered rows. No value is converted: `025` and `NA` stay text."""

import logging
from pathlib import Path

from melrl.errors import require
from melrl.inputs.sizes import UNPACKERS, read_bytes
from melrl.problems.columns import Rows
from melrl.problems.files.delimited import csv_rows
from melrl.problems.files.json_rows import json_rows
from melrl.problems.source import Source
from melrl.text import decode_lines, detect_encoding

logger = logging.getLogger("melrl")

_TEXT = (".jsonl", ".json", ".csv", ".tsv", ".ndjson")
# In this order, the files of one name are tried.
SUFFIXES = (".jsonl", ".parquet", *_TEXT[1:], ".xlsx", *(text + packed for packed in UNPACKERS for text in _TEXT))


def stem_and_suffix(path: Path) -> tuple[str, str]:
    """A file's stem, and its suffix in lower case, which may be a double one: `.csv.gz`."""
    inner = Path(path.stem) if path.suffix.lower() in UNPACKERS else path
    return inner.stem, path.name[len(inner.stem) :].lower()


def read_file(path: Path, source: Source, preferred: str) -> Rows:
    """A file's rows. The source's `split`, or else the `preferred` one, chooses among the sheets of a workbook."""
    suffix = stem_and_suffix(path)[1]
    require(
        suffix in SUFFIXES,
        f"{path}: cannot read this kind of file. Save it as one of {', '.join(_TEXT)}, which may be compressed "
        f"({', '.join(UNPACKERS)}), or as .parquet or .xlsx.",
    )
    if suffix == ".xlsx":
        from melrl.problems.files.sheets import sheet_rows

        yield from sheet_rows(path, source, preferred)
    elif suffix == ".parquet":
        from melrl.problems.files.arrow import parquet_rows

        yield from parquet_rows(path)
    else:
        read = csv_rows if suffix.startswith((".csv", ".tsv")) else json_rows
        yield from read(_lines(path, source), path, source)


def _lines(path: Path, source: Source) -> list[str]:
    content = read_bytes(path)
    encoding = source.encoding or detect_encoding(content, path)
    if encoding == "cp1252" and not (source.encoding or content.isascii()):
        logger.warning("%s is not UTF-8, and is read as Windows-1252. If that is wrong, set its `encoding`.", path)
    return decode_lines(content, path, encoding)
