"""Which files of a folder make up each split. Every file is then read as it would be alone."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from melrl.errors import require
from melrl.problems.files import SUFFIXES, stem_and_suffix
from melrl.problems.splits import is_usual_split, split_in_name

logger = logging.getLogger("melrl")

MAX_FILES = 100_000
_NOT_DATA = {"config.json", "dataset_info.json", "dataset_infos.json", "dummy_data.zip", "Thumbs.db", "desktop.ini"}
_NOT_DATA_SUFFIXES = {".md", ".py", ".sh", ".ipynb", ".png", ".jpg", ".jpeg", ".svg", ".pdf"}


@dataclass(frozen=True)
class Folder:
    """A folder's files: all that may hold data, and by split those that can be read."""

    path: Path
    files: list[Path]
    splits: dict[str, list[Path]]

    def named(self, stem: str | None) -> list[Path]:
        """The files with this stem, which can serve as a split of that name."""
        return [file for file in self.files if _stem(file, self.path) == stem and _readable(file)]

    def report_unread(self, read: Sequence[Path]) -> None:
        """Warns of each file that is passed over and is not plainly part of another split."""
        placed = {file for split, files in self.splits.items() if is_usual_split(split) for file in files}
        if unread := sorted(set(self.files) - placed - set(read)):
            logger.warning(
                "%s: not read: %s. A file joins a split if its name has `train`, `test` or `validation` in it, and "
                "it is a kind that melrl reads. Beside a plain `train.*` or `test.*`, subfolders are not read.",
                self.path,
                listed(unread, self.path),
            )


def scan_folder(path: Path, guess: bool) -> Folder:
    files = sorted(_walk(path), key=lambda file: (_stem(file, path), _rank(file)))
    readable = list(filter(_readable, files))
    # Beside `train.jsonl`, a subfolder more likely holds raw or older copies than more of the split.
    top = [file for file in readable if file.parent == path]
    candidates = top if any(is_usual_split(_stem(file, path)) for file in top) else readable
    splits: defaultdict[str, list[Path]] = defaultdict(list)
    for file in candidates:
        splits[split_in_name(_stem(file, path)) or _stem(file, path)].append(file)
    named = any(map(is_usual_split, splits)) or not (readable and guess)
    return Folder(path, files, dict(splits) if named else {"train": readable})


def listed(files: Sequence[Path], folder: Path) -> str:
    names = ", ".join(os.path.relpath(file, folder) for file in files[:10])
    return f"{names} and {len(files) - 10:,} more" if len(files) > 10 else names


def _walk(path: Path) -> Iterator[Path]:
    seen, visited = 0, set()
    for parent, folders, names in os.walk(path, followlinks=True):
        real = os.path.realpath(parent)
        if real in visited:  # a link that leads back
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__pycache__", "__MACOSX")))
        seen += len(folders) + len(names)
        require(seen <= MAX_FILES, f"{path} holds more than {MAX_FILES:,} files, which is the limit. Name one of them.")
        for name in names:
            file = Path(parent, name)
            is_notice = name.upper().startswith(("README", "LICENSE")) and not _readable(file)
            is_hidden = name.startswith((".", "~$"))
            if not (is_notice or is_hidden or name in _NOT_DATA or file.suffix.lower() in _NOT_DATA_SUFFIXES):
                yield file


def _stem(file: Path, folder: Path) -> str:
    return (file.parent.relative_to(folder) / stem_and_suffix(file)[0]).as_posix()


def _readable(file: Path) -> bool:
    return stem_and_suffix(file)[1] in SUFFIXES


def _rank(file: Path) -> int:
    return SUFFIXES.index(stem_and_suffix(file)[1]) if _readable(file) else len(SUFFIXES)
