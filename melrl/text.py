"""Bytes to text, for every file that a user saves."""

import io
from pathlib import Path

from melrl.errors import MelrlError

# Left to choose among all code pages, a detector takes a few Western accents for Baltic or Central European ones.
ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_ADVICE = "Save it as UTF-8, or for a problem file set its `encoding`."


def read_text(path: Path) -> str:
    try:
        return "".join(decode_lines(path.read_bytes(), path))
    except OSError as error:
        raise MelrlError(f"Cannot read {path}: {error.strerror or error}.") from error


def detect_encoding(content: bytes, path: Path) -> str:
    import chardet

    whole = len(content) + 1  # a file's only accent may stand in its last row
    found = chardet.detect(
        content, max_bytes=whole, include_encodings=ENCODINGS, no_match_encoding=None, compat_names=False
    )
    if found["encoding"] is None:
        raise MelrlError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. {_ADVICE}")
    return found["encoding"]


def decode_lines(content: bytes, path: Path, encoding: str | None = None) -> list[str]:
    """A file's lines, without the byte-order mark that can open any line of files that were joined."""
    encoding = encoding or detect_encoding(content, path)
    try:
        return [line.lstrip("\ufeff") for line in io.TextIOWrapper(io.BytesIO(content), encoding)]
    except UnicodeError as error:
        raise MelrlError(f"{path} is not {encoding} text throughout. {_ADVICE}") from error
