"""Reading a run folder, finished or still being written."""

import io
import json
import operator
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from melrl.credentials import hidden, is_secret
from melrl.errors import MelrlError, require
from melrl.runs import layout
from melrl.runs.changes import key_of, last_outdated_validation
from melrl.text import read_text

if TYPE_CHECKING:
    import pandas as pd


class Run:
    """A run folder. Each call reads the disk again, so a run in progress can be followed."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        require(layout.is_run(self.path), f"{self.path} is not a run folder: it has no {layout.INFO}.")
        with _reporting_corruption(self.path / layout.INFO):
            layout.check_format(self.info["format_version"], self.path)

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def _repr_html_(self) -> str:
        """The overview, for a notebook. By name, since reports are a layer above runs."""
        return str(import_module("melrl.report.overview").overview_html(self))

    @property
    def info(self) -> dict[str, Any]:
        """`run.json`: the format version, library versions, hardware and data fingerprints."""
        with _reporting_corruption(self.path / layout.INFO):
            info = dict(json.loads((self.path / layout.INFO).read_text(encoding="utf-8")))
            return _without_old_secrets(info) if info["format_version"] < 3 else info

    @property
    def config(self) -> dict[str, Any]:
        """`config.yaml`: every setting of the run. One that a later release added has the value that the run had."""
        with _reporting_corruption(self.path / layout.CONFIG):
            config = hidden(dict(yaml.safe_load(io.StringIO(read_text(self.path / layout.CONFIG)))))
        config.get("model", {}).get("optimizer", {}).setdefault("schedule", "constant")
        config.get("model", {}).get("compute", {}).setdefault("compile_decoder", False)
        return config

    def metrics(self) -> "pd.DataFrame":
        """One row a step, indexed by step. An undefined value is NaN."""
        import pandas as pd

        if not (self.path / layout.METRICS).is_file():
            return pd.DataFrame(index=pd.Index([], name="step", dtype=int))
        with _reporting_corruption(self.path / layout.METRICS):
            lines = io.BytesIO(b"".join(whole_lines(self.path / layout.METRICS)))
            table = pd.read_csv(lines, dtype={"step": int})
            return table.apply(pd.to_numeric).set_index("step")

    def validation_steps(self) -> list[int]:
        return list(layout.step_files(self.path / layout.VALIDATION, ".jsonl"))

    def validation(self, step: int | None = None) -> "pd.DataFrame":
        """One row for each graded validation completion of a step, by default the latest."""
        import pandas as pd

        files = layout.step_files(self.path / layout.VALIDATION, ".jsonl")
        step = max(files, default=0) if step is None else step
        require(step in files, f"{self.path} has no validation at step {step}. It has steps {list(files)}.")
        return pd.DataFrame(list(read_rows(files[step])))

    def records(self, name: str) -> "pd.DataFrame":
        """The rows of `<name>.jsonl`, such as `experiences` or `rollouts`. Empty if the run wrote none."""
        import pandas as pd

        path = self.path / f"{name}.jsonl"
        return pd.DataFrame(list(read_rows(path)) if path.is_file() else [])


def _without_old_secrets(info: dict[str, Any]) -> dict[str, Any]:
    """Hide the secrets that formats 1 and 2 wrote down, and drop the changes that were only a new secret."""
    info |= hidden({key: info[key] for key in ("evaluation", "defaults") if key in info})
    for entry in info.get("changes", ()):
        lines = ((line, line.rpartition(" -> ")[2].strip("'")) for line in entry["changed"])
        entry["changed"] = hidden([line for line, value in lines if not is_secret(key_of(line), value)])
    return info


def comparable_metrics(run: Run) -> "pd.DataFrame":
    """The metrics without the scores from before a resume changed validation. Averages cover today's benchmarks."""
    metrics, info = run.metrics(), run.info
    benchmarks = info.get("data", {}).get("validation") or {}
    for column in metrics.filter(regex="^val/"):
        until = last_outdated_validation(info, column.split("/")[1])
        metrics[column] = metrics[column].where(metrics.index > until)
    for column in metrics.filter(regex="^val/average/") if benchmarks else ():
        parts = [column.replace("/average/", f"/{name}/", 1) for name in benchmarks]
        metrics[column] = metrics.reindex(columns=parts).mean(axis="columns", skipna=False)
    return metrics


def whole_lines(path: Path) -> Iterator[bytes]:
    """The lines that end in a newline. A last one without is still being written, or was torn by a kill."""
    with path.open("rb") as lines:
        yield from (line for line in lines if line.endswith(b"\n"))


def read_rows(path: Path) -> Iterator[dict[str, Any]]:
    for number, line in enumerate(whole_lines(path), start=1):
        with _reporting_corruption(f"{path}, line {number}"):
            row = dict(json.loads(line))
            row["step"] = operator.index(row["step"])
        yield row


@contextmanager
def _reporting_corruption(place: Path | str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, KeyError, RecursionError, yaml.YAMLError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise MelrlError(f"{place} is damaged ({cause:.200}). Repair or remove that part.") from error
