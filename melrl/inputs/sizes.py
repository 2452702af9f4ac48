"""The limits on what a file may hold, and reading a file within them."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from melrl.errors import MelrlError, require

MAX_CHARACTERS = 1_000_000  # of a question or an answer
MAX_CELLS = 20_000_000  # of a table that is held whole
MAX_BYTES = 4 * 2**30
MAX_RATIO = 200  # text packs about 5 to 1, and a set that repeats each row a hundred times about 100 to 1
ANY_RATIO_BYTES = 16 * 2**20
BLOCK_BYTES = 2**20

UNPACKERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


def check_length(text: str, what: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise MelrlError(
            f"{what} has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}. Shorten it or remove its row."
        )


def check_size(path: Path, size: int, packed: int, ratio: int = MAX_RATIO) -> None:
    """Refuses `size` bytes of content that came from `packed` bytes of the file, if either is past its limit."""
    require(
        size <= max(ANY_RATIO_BYTES, ratio * packed),
        f"{path} unpacks to more than {ANY_RATIO_BYTES >> 20} MiB and {ratio:,} times its size, which is the limit. "
        "If it is a real data file, save it uncompressed.",
    )
    require(size <= MAX_BYTES, f"{path} holds more than {MAX_BYTES >> 30} GiB, which is the limit. Split it up.")


@contextmanager
def open_binary(path: Path, damage: str, *errors: type[Exception]) -> Iterator[BinaryIO]:
    """Open a file for a library to read. Any of its `errors` becomes a message that the file has this `damage`."""
    try:
        with path.open("rb") as file:
            yield file
    except MelrlError:
        raise
    except errors as error:
        if isinstance(error, OSError) and error.filename:
            raise MelrlError(f"Cannot read {path}: {error.strerror}.") from error
        raise MelrlError(f"{path} {damage}. Save, copy or download it again. ({error!s:.200})") from error


def read_bytes(path: Path) -> bytes:
    """A file's content, unpacked if its suffix names a compression."""
    unpack, content = UNPACKERS.get(path.suffix.lower()), io.BytesIO()
    with open_binary(path, f"is not a whole {path.suffix} file", OSError, EOFError, zlib.error, lzma.LZMAError) as file:
        size = path.stat().st_size
        check_size(path, size, size)
        stream = unpack(file) if unpack else file
        while block := stream.read(BLOCK_BYTES):
            content.write(block)
            check_size(path, content.tell(), (file if unpack else content).tell())
    return content.getvalue()
