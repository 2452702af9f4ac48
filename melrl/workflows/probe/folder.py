"""A probe's folder: its settings, and a file for each whole batch, from which it resumes."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from melrl.errors import MelrlError, require
from melrl.runs import layout
from melrl.runs.changes import INCIDENTAL, changes, config_changes, key_of
from melrl.runs.defaults import Defaults
from melrl.runs.writer import RunWriter

FORMAT_VERSION = 1
SETTINGS, BATCHES = "probe.json", "batches"
RESULTS = ("summary.json", "lessons.jsonl", "probe.png", "probe.svg")
# Of the others, the model and the training set are told by their fingerprints.
_UNUSED = ("model.optimizer.", "model.name", "data.train", "schedule.")


class ProbeFolder:
    def __init__(self, path: Path, config: Mapping[str, Any], defaults: Defaults, attempts: int) -> None:
        """Takes the folder, unless it holds something else."""
        self.path, self._settings = path, {"format_version": FORMAT_VERSION, "attempts": attempts, "config": config}
        self._earlier = _read(path / SETTINGS) if (path / SETTINGS).is_file() else None
        if self._earlier is None:
            taken = [name for name in (layout.INFO, BATCHES, *RESULTS) if (path / name).exists()]
            require(not taken, f"{path} already has a {', '.join(taken)}, and is no probe's. Choose another folder.")
        else:
            require(self._earlier["format_version"] <= FORMAT_VERSION, f"{path} has a later format. Upgrade melrl.")
            lines = config_changes(self._earlier["config"], config, defaults)
            lines = [line for line in lines if not (INCIDENTAL.match(key_of(line)) or line.startswith(_UNUSED))]
            self._require_none(lines + changes(self._earlier["attempts"], attempts, "attempts"))
        self._lock = RunWriter(path)

    def begin(self, loaded: Mapping[str, Any]) -> int:
        """Records what tells the model and the problems apart, and gives the number of whole batches."""
        if self._earlier is not None:
            self._require_none(changes(self._earlier["loaded"], loaded))
        layout.write(self.path / SETTINGS, json.dumps(self._settings | {"loaded": loaded}, indent=1) + "\n")
        saved = layout.step_files(self.path / BATCHES, ".json")
        return next(count for count in range(len(saved) + 1) if count + 1 not in saved)

    def add(self, number: int, batch: Mapping[str, Any]) -> None:
        layout.write(layout.step_file(self.path / BATCHES, number, ".json"), json.dumps(batch, indent=1) + "\n")

    def batch(self, number: int) -> dict[str, Any]:
        return _read(layout.step_file(self.path / BATCHES, number, ".json"))

    def close(self) -> None:
        self._lock.close()

    def _require_none(self, lines: list[str]) -> None:
        require(
            not lines, f"{self.path} was made with other settings ({'; '.join(lines)}). Give the probe a new folder."
        )


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError, RecursionError) as error:
        advice = "Give the probe a new folder" if path.name == SETTINGS else "Delete it, and it is made again"
        raise MelrlError(f"{path} is damaged. {advice}.") from error
