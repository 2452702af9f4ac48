"""Writing a run folder, so that a kill at any moment leaves it readable and resumable."""

import csv
import io
import json
import math
import os
from collections import deque
from collections.abc import Iterable, Mapping
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from melrl.errors import MelrlError, require
from melrl.runs import layout
from melrl.runs.reader import Run, read_rows, whole_lines

Row = Mapping[str, Any]
_USUAL_RECORDS = ("rollouts", "experiences")


def new_folder(label: str, parent: Path = Path("runs")) -> Path:
    """Create a folder that no other run has, even one that starts in the same second."""
    stem = f"{datetime.now():%Y%m%d-%H%M%S}-{label}"
    attempts = count(2)
    path = parent / stem
    while True:
        try:
            path.mkdir(parents=True)
        except FileExistsError:
            path = parent / f"{stem}-{next(attempts)}"
        else:
            return path


class RunWriter:
    """The only writer of a run folder. The system frees its lock when the process dies, however it dies."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock = FileLock(path / layout.LOCK, blocking=False, thread_local=False)
            self._lock.acquire()
        except Timeout as error:
            raise MelrlError(f"Another process is training into {path}. Stop it, or choose another folder.") from error
        except OSError as error:
            raise MelrlError(f"Cannot write the run folder {path}: {error.strerror}.") from error
        self._info: dict[str, Any] = {}
        self._columns: list[str] = []
        self._last_step = -1

    def close(self) -> None:
        self._lock.release()

    def write_config(self, config: Row) -> None:
        layout.write(self.path / layout.CONFIG, yaml.safe_dump(dict(config), sort_keys=False, allow_unicode=True))

    def write_info(self, info: Row) -> None:
        self._info = {"records": [], **info, "format_version": layout.FORMAT_VERSION}
        layout.write(self.path / layout.INFO, json.dumps(self._info, indent=2) + "\n")

    def add_info(self, **entries: Any) -> None:
        self.write_info(self._info | entries)

    def write_validation(self, step: int, rows: Iterable[Row]) -> None:
        layout.write(layout.step_file(self.path / layout.VALIDATION, step, ".jsonl"), _json_lines(step, rows))

    def append_records(self, name: str, step: int, rows: Iterable[Row]) -> None:
        require(name.isidentifier(), f"A plan's records are named like Python variables, and {name!r} is not.")
        path = self.path / f"{name}.jsonl"
        if name not in self._info["records"]:  # listed before it is written, so that a resume knows it for the run's
            if name in self._info.get("unlisted_records", ()) and path.exists():
                _truncate_after(path, step - 1)
            else:
                require(not path.exists(), f"The run keeps records in {path}, and did not write that file. Move it.")
            self.add_info(records=[*self._info["records"], name])
        _append(path, _json_lines(step, rows))

    def write_metrics(self, step: int, values: Mapping[str, float | None]) -> None:
        """Add values to a step's row. Only a new column, or a row that is already there, rewrites the file."""
        defined = {name: value for name, value in values.items() if value is not None and math.isfinite(value)}
        row = {"step": step, **dict.fromkeys(values), **defined}
        if step > self._last_step and row.keys() <= set(self._columns):
            _append(self.path / layout.METRICS, _csv_lines([[row.get(name) for name in self._columns]]))
            self._last_step = step
        else:
            rows = self._read_metrics()
            self._replace_metrics({**rows, step: {**rows.get(step, {}), **row}})

    def rewind(self, step: int) -> None:
        """Forget all that came after `step`, which a resumed run is about to write again. -1 forgets everything."""
        for folder, suffix in ((layout.CHECKPOINTS, layout.CHECKPOINT_SUFFIX), (layout.VALIDATION, ".jsonl")):
            for written_at, path in reversed(layout.step_files(self.path / folder, suffix).items()):
                if written_at > step:
                    layout.remove(path)
            for partial in list((self.path / folder).glob(f".step-*{suffix}{layout.PARTIAL_SUFFIX}")):
                layout.remove(partial)
        for path in _record_files(self.path, self._info):
            _truncate_after(path, step)
        self._replace_metrics(
            {written_at: row for written_at, row in self._read_metrics().items() if written_at <= step}
        )

    def _read_metrics(self) -> dict[int, Row]:
        path = self.path / layout.METRICS
        lines = (line.decode() for line in whole_lines(path)) if path.is_file() else ()
        return {int(row["step"]): row for row in csv.DictReader(lines)}

    def _replace_metrics(self, rows: Mapping[int, Row]) -> None:
        columns = ["step", *sorted({name for row in rows.values() for name in row} - {"step"})]
        cells = [[row.get(name) for name in columns] for row in rows.values()]
        layout.write(self.path / layout.METRICS, _csv_lines([columns, *cells]))
        self._columns, self._last_step = columns, max(rows, default=-1)


def _csv_lines(rows: Iterable[Iterable[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()


def _append(path: Path, text: str) -> None:
    with path.open("a", encoding="utf-8", newline="") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())  # a checkpoint must never be ahead of the logs


def _json_lines(step: int, rows: Iterable[Row]) -> str:
    # The step comes first, and a row's own "step" cannot replace it: rewinding relies on both.
    return "".join(json.dumps({"step": step, **row} | {"step": step}) + "\n" for row in rows)


def check_logs(run: Run) -> None:
    """Refuse a run whose logs are damaged, so that its resume does not stop halfway through rewinding them."""
    run.metrics()
    for path in _record_files(run.path, records_of(run)):
        deque(read_rows(path), maxlen=0)


def records_of(run: Run) -> dict[str, list[str]]:
    """The entries of run.json that name the run's record files.

    Formats 1 and 2 listed none, so an unusual file there counts as the run's only once the run writes it again.
    """
    if (info := run.info)["format_version"] >= 3:
        return {key: info[key] for key in ("records", "unlisted_records") if key in info}
    names = sorted(path.stem for path in run.path.glob("*.jsonl"))
    return {"records": [*_USUAL_RECORDS], "unlisted_records": [name for name in names if name not in _USUAL_RECORDS]}


def files_in_the_way(folder: Path) -> list[str]:
    """What a new run would overwrite or add to, in a folder that is no run."""
    ours = (layout.CONFIG, layout.METRICS, layout.VALIDATION, layout.CHECKPOINTS, layout.CURVES)
    return [name for name in (*ours, *(f"{name}.jsonl" for name in _USUAL_RECORDS)) if (folder / name).exists()]


def _record_files(folder: Path, info: Row) -> list[Path]:
    return [path for path in folder.glob("*.jsonl") if path.stem in info["records"]]


def _truncate_after(path: Path, step: int) -> None:
    size = 0
    for line in whole_lines(path):
        if json.loads(line)["step"] > step:
            break
        size += len(line)
    os.truncate(path, size)
