"""From a source's path to its rows: the catalog of named sets, MELRL_DATA_DIR, local paths and the hub."""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple

from melrl.errors import MelrlError, require
from melrl.problems import hub
from melrl.problems.columns import Rows
from melrl.problems.files import SUFFIXES, read_file, stem_and_suffix
from melrl.problems.files.folders import Folder, listed, scan_folder
from melrl.problems.generated import arithmetic, as_problem, countdown, guessing
from melrl.problems.source import Source
from melrl.problems.splits import choose_split, find_split

logger = logging.getLogger("melrl")

DATA_DIR = "MELRL_DATA_DIR"
GENERATED = ("arithmetic", "countdown", "guess")


class Entry(NamedTuple):
    hub_id: str
    splits: tuple[str, ...]
    config: str | None = None


CATALOG = {
    "math500": Entry("HuggingFaceH4/MATH-500", ("test",)),
    "aime24": Entry("HuggingFaceH4/aime_2024", ("train",)),
    "aime25": Entry("math-ai/aime25", ("test",)),
    "amc23": Entry("math-ai/amc23", ("test",)),
    "olympiadbench": Entry("math-ai/olympiadbench", ("test",)),
    "gsm8k": Entry("openai/gsm8k", ("train", "test"), config="main"),
    "dapo-math-17k": Entry("BytedTsinghua-SIA/DAPO-Math-17k", ("train",)),
    "math": Entry("DigitalLearningGmbH/MATH-lighteval", ("train", "test")),
    "svamp": Entry("ChilleD/SVAMP", ("train", "test")),
}
NAMES = (*CATALOG, *GENERATED)


class Table(NamedTuple):
    """An opened source: its default name, its origin as messages give it, and by origin the rows of each file."""

    name: str
    origin: str
    parts: dict[str, Rows]


def open_source(source: Source, preferred: str) -> Table:
    given = str(source.path)
    name, path = given.lower(), Path(given).expanduser()
    if name in GENERATED:
        return _open_generated(name, source, preferred)
    if name in CATALOG:
        return _open_entry(name, source, preferred)._replace(name=name)
    # A file comes before MELRL_DATA_DIR, and a name before a folder that happens to share it.
    places = [path] if path.is_file() else [*_in_data_dir(given), path]
    for place in places:
        if place.is_file():
            sheet = source.split if place.suffix.lower() == ".xlsx" else None
            require(
                source.split == sheet and not source.config,
                f"{place} is one file: it has no `split` or `config` to set.",
            )
            return _open_file(place, source, preferred)
        if place.is_dir():
            return _open_folder(place, source, preferred)
    require(stem_and_suffix(path)[1] not in SUFFIXES, f"There is no file {path.absolute()}.")
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", given):
        return _open_dataset(given, source, preferred, _offline_advice(f"{given}/{source.split or preferred}"))
    hint = "".join(f" Did you mean {close}?" for close in get_close_matches(name, NAMES, n=1))
    raise MelrlError(
        f"{source.path} is not a file, a Hugging Face id (owner/name), a set in {DATA_DIR} or a catalog name.{hint} "
        f"The catalog has {', '.join(NAMES)}."
    )


def _open_generated(name: str, source: Source, preferred: str) -> Table:
    """A generated set. Each difficulty has a name of its own, so that a run can be validated on several."""
    split = choose_split(("train", "test"), source, preferred)
    rows: Sequence[object]
    if name != "countdown":
        if source.config:
            logger.warning("%s has one difficulty, so its `config` has no effect.", name)
        rows = arithmetic(split) if name == "arithmetic" else guessing(split)
    else:
        puzzles = countdown(split, source.config)
        names_columns = source.exact or source.question or source.answer
        rows = puzzles if names_columns else list(map(as_problem, puzzles))
        name = f"{name}-{source.config}" if source.config else name
    origin = f"generated, split {split}"
    return Table(name, origin, {origin: enumerate(rows, start=1)})


def _open_entry(name: str, source: Source, preferred: str) -> Table:
    entry = CATALOG[name]
    single = len(entry.splits) == 1
    if single and source.split in ("train", "test"):  # few people know that AIME's only split is called train
        source = replace(source, split=None)
    # The catalog, not the folder, says which splits exist: a lone math/train.jsonl must not serve as the test split.
    splits = [source.split] if source.split else ["test", "train"] if single else [preferred]
    if source.config in (None, entry.config):
        places = _in_data_dir(name)
        if places and places[-1].is_dir():
            folder = _scan(places[-1], entry.config if hub.has_card(places[-1]) else None, guess=False)
            for split in splits:
                if files := folder.splits.get(find_split(folder.splits, split) or "") or folder.named(split):
                    return _open_files(folder, files, source, preferred)
        for place in places:
            if place.is_file() and source.split in (None, *entry.splits):
                return _open_file(place, replace(source, split=None), preferred)
    advice = _offline_advice(name if single else f"{name}/{splits[0]}")
    split = choose_split(entry.splits, source, preferred)
    source = replace(source, split=split, config=source.config or entry.config)
    return _open_dataset(entry.hub_id, source, split, advice)


def _in_data_dir(stem: str) -> list[Path]:
    if not (setting := os.environ.get(DATA_DIR)) or stem.startswith((".", "/", "~")):
        return []
    folder = Path(setting).expanduser()
    require(folder.is_dir(), f"{DATA_DIR} is {folder}, which is not a folder.")
    return [folder / f"{stem}{suffix}" for suffix in (*SUFFIXES, "")]


def _offline_advice(stem: str) -> str:
    folder = os.environ.get(DATA_DIR) or "unset"
    return f"To work offline, save the set as {stem}.jsonl or .parquet in the folder {DATA_DIR} (now {folder})."


def _open_file(path: Path, source: Source, preferred: str) -> Table:
    return Table(stem_and_suffix(path)[0], str(path), {str(path): read_file(path, source, preferred)})


def _open_folder(path: Path, source: Source, preferred: str) -> Table:
    """A folder's split. `datasets` would convert its cells, so it reads only the formats that melrl does not."""
    folder = None if hub.is_saved_dataset(path) else _scan(path, source.config)
    if folder is None or not folder.splits:
        return _open_dataset(str(path.resolve()), source, preferred, "Name one of its files instead.")
    alone = None if find_split(folder.splits, source.split or preferred) else folder.named(source.split)
    files = alone or folder.splits[choose_split(folder.splits, source, preferred)]
    return _open_files(folder, files, source, preferred)


def _scan(path: Path, config: str | None, guess: bool = True) -> Folder:
    """A folder's splits, by its card or else by file names. With `guess`, names that say nothing make one split."""
    folder = scan_folder(path, guess)
    if not hub.has_card(path):
        require(config is None, f"{path} has no README.md that lists configurations, so it has no `config` to set.")
        return folder
    splits, other_configs = hub.card_files(path, config)
    in_card = [file for files in splits.values() for file in files]
    if not all(stem_and_suffix(file)[1] in SUFFIXES for file in in_card):
        return Folder(path, [], {})
    resolved = {file.resolve() for file in in_card}
    unlisted = [] if other_configs else [file for file in folder.files if file.resolve() not in resolved]
    return Folder(path, unlisted, splits)


def _open_files(folder: Folder, files: Sequence[Path], source: Source, preferred: str) -> Table:
    folder.report_unread(files)
    parts = {str(file): read_file(file, replace(source, split=None), source.split or preferred) for file in files}
    origin = str(files[0]) if len(files) == 1 else f"{folder.path} ({listed(files, folder.path)})"
    return Table(folder.path.resolve().name, origin, parts)


def _open_dataset(path: str, source: Source, preferred: str, advice: str) -> Table:
    splits = hub.load_splits(path, source.config, advice)
    split = choose_split(splits, source, preferred)
    config = f", config {source.config}" if source.config else ""
    origin = f"{path}{config}, split {split}"
    return Table(Path(path).name, origin, {origin: hub.dataset_rows(splits[split])})
