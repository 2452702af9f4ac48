"""`melrl view`: pages for reading a run. Its records are streamed, so memory does not grow with its steps."""

import base64
import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.resources import files
from itertools import chain, groupby, pairwise
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from markupsafe import Markup

from melrl.errors import MelrlError, require
from melrl.report import page
from melrl.report.overview import overview
from melrl.runs import Run, layout
from melrl.runs.reader import read_rows
from melrl.runs.writer import records_of

Row = dict[str, Any]
LISTING = ".pages.json"  # of the files that were written, which alone a later call may replace or remove
PAGE_CHARACTERS, PAGE_ROWS = 8_000_000, 1_500
_STEP_COLUMNS = ("reward", "right", "finished", "length", "mixed_groups", "dropped", "loss", "grad_norm")
_CHANGES = {(False, True): "gained", (True, False): "lost", (True, True): "kept", (False, False): "unsolved"}


class Page(NamedTuple):
    file: str
    title: str
    content: Mapping[str, Any]


def view(run: Run | str | Path, out: str | Path | None = None) -> Path:
    """Write pages for reading a run, finished or not, and return the first. They need no server and no network.

    Args:
        run: A run folder.
        out: The pages' folder, by default `view` in the run's. Calling it again brings them up to date.
    """
    run = Run(run)
    site = _Site(run, run.path / "view" if out is None else Path(out).expanduser())
    site.write_all()
    return site.out / "index.html"


class _Site:
    def __init__(self, run: Run, out: Path) -> None:
        self.run, self.out, self._written = run, out, set[str]()
        self._earlier = set(json.loads((out / LISTING).read_bytes())) if (out / LISTING).is_file() else set[str]()
        self._records = _record_files(run)
        self._validations = layout.step_files(run.path / layout.VALIDATION, ".jsonl")
        self._has_lessons = (
            "experiences" in self._records and next(read_rows(self._records["experiences"])).keys() >= page.FIELDS
        )
        self._tables = [
            name for name in self._records if name not in ("rollouts", *["experiences"] * self._has_lessons)
        ]
        self._sections = {"Overview": "index.html", "Steps": "steps.html"}
        self._sections |= {"Problems": "problems.html"} if self._validations else {}
        self._sections |= {"Lessons": "lessons.html"} if self._has_lessons else {}
        self._sections |= {f"Records: {name}": f"records-{number}.html" for number, name in enumerate(self._tables)}
        self._links: dict[int, dict[str, str]] = {}  # to each step's first pages
        self._later_pages: dict[tuple[int, str], str] = {}  # of the groups that a step's first page does not hold
        self._whole_steps: dict[int, bool] = {}

    def write_all(self) -> None:
        try:
            self._write("overview", "Overview", [Page("index.html", "Overview", overview(self.run))])
            self._write("groups", "Steps", self._training_pages())
            problems: dict[tuple[str, str], Row] = {}
            self._write("groups", "Steps", self._validation_pages(problems))
            self._write("problems", "Problems", _problem_pages(list(problems.values())))
            self._write("steps", "Steps", [self._list_of_steps()])
            self._write("lessons", "Lessons", self._lesson_pages())
            for name in self._tables:
                self._write("records", f"Records: {name}", self._table_pages(name))
            for file in self._earlier - self._written:  # of steps that a resume has dropped
                (self.out / Path(file).name).unlink(missing_ok=True)
            self._earlier = set()
        finally:
            if self._written:
                layout.write(self.out / LISTING, json.dumps(sorted(self._earlier | self._written)))

    def _write(self, template: str, section: str, pages: Iterable[Page]) -> None:
        """Write a sequence of pages, each with links to its neighbours."""
        script = files(__package__).joinpath("templates", "filter.js").read_text(encoding="utf-8")
        shared = {
            "whole_page": True,
            "name": self.run.path.resolve().name,
            "sections": self._sections,
            "section": section,
            "script": Markup(script),
            "script_hash": f"sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}",
        }
        previous = None
        for each, following in pairwise(chain(pages, [None])):
            assert each is not None
            path = self.out / each.file
            require(each.file in self._earlier or not path.exists(), f"{path} is not melrl's. Choose another folder.")
            neighbours = {"previous": previous, "following": following and following.file, "filters": None}
            layout.write(path, page.render(template, title=each.title, **shared | neighbours | dict(each.content)))
            self._written.add(previous := each.file)

    def _training_pages(self) -> Iterator[Page]:
        rows = read_rows(self._records["rollouts"]) if "rollouts" in self._records else ()
        source = (self.run.info.get("data", {}).get("train") or {}).get("name", "train")
        is_whole = self.run.config["trainer"].get("save_all_rollouts")
        for step, of_step in groupby(rows, itemgetter("step")):
            self._whole_steps[step] = bool(is_whole)
            groups = (
                list(group) for _, group in groupby(of_step, lambda row: (row.get("group"), row.get("problem_id")))
            )
            for number, each in enumerate(self._group_pages(groups, step, "rollouts", source)):
                if number or not is_whole:
                    self._later_pages |= {(step, group["anchor"]): each.file for group in each.content["items"]}
                yield each

    def _validation_pages(self, problems: dict[tuple[str, str], Row]) -> Iterator[Page]:
        """Also fills `problems` with the greedy replies that their page may show, and a mark for each step."""
        for step, path in self._validations.items():
            groups: dict[tuple[str, str], list[Row]] = {}
            for row in read_rows(path):
                groups.setdefault((row["benchmark"], row["problem_id"]), []).append(row | {"source": row["benchmark"]})
            for each in self._group_pages(groups.values(), step, "validation", ""):
                for group in each.content["items"]:
                    row = group["rows"][0]
                    seen = problems.setdefault((row["benchmark"], row["problem_id"]), {"before": row, "marks": []})
                    seen |= {"after": row, "last_right": row} if row["correct"] else {"after": row}
                    seen["marks"].append((step, row["correct"], each.file))
                yield each

    def _group_pages(self, groups: Iterable[list[Row]], step: int, kind: str, source: str) -> Iterator[Page]:
        for number, chunk in enumerate(_chunks(groups, len)):
            file, title = _named(f"{kind}-{step}", f"Step {step}: {kind}", number)
            self._links.setdefault(step, {}).setdefault(kind, file)
            rows = [row for group in chunk for row in group]
            for row in rows:
                row |= {"source": row.get("source") or source, "use": "dropped" if row.get("dropped") else "selected"}
            items = [
                {"rows": group, "anchor": _anchor(group[0]), "prompts": _values(group, "prompt")} for group in chunk
            ]
            keys = ["status", "source", *["use"] * any(row.get("dropped") for row in rows)]
            yield Page(file, title, {"items": items, "filters": {key: _values(rows, key) for key in keys}})

    def _list_of_steps(self) -> Page:
        metrics = self.run.metrics().reindex(columns=[f"train/{name}" for name in _STEP_COLUMNS])
        metrics = metrics.dropna(axis="columns", how="all").reindex(sorted({*metrics.index, *self._links}))
        steps = [(step, self._links.get(step, {}), values) for step, *values in metrics.itertuples()]
        return Page("steps.html", "Steps", {"steps": steps, "columns": list(metrics)})

    def _lesson_pages(self) -> Iterator[Page]:
        rows = read_rows(self._records["experiences"]) if self._has_lessons else ()
        for number, chunk in enumerate(_chunks(rows)):
            for row in chunk:
                step, anchor = row["step"], _anchor(row)
                first = self._links[step]["rollouts"] if self._whole_steps.get(step) else None
                file = self._later_pages.get((step, anchor), first)
                row |= {"leak": page.LEAKS.get(row["leak"], "undecided"), "link": file and f"{file}#{anchor}"}
            filters = {key: _values(chunk, key) for key in ("outcome", "leak", "step")}
            yield Page(*_named("lessons", "Lessons", number), {"items": chunk, "filters": filters})

    def _table_pages(self, name: str) -> Iterator[Page]:
        stem = self._sections[f"Records: {name}"].removesuffix(".html")
        for number, chunk in enumerate(_chunks(read_rows(self._records[name]))):
            content = {"items": chunk, "columns": list(dict.fromkeys(chain(*chunk)))}
            yield Page(
                *_named(stem, f"Records: {name}", number), content | {"filters": {"step": _values(chunk, "step")}}
            )


def _problem_pages(problems: Sequence[Row]) -> Iterator[Page]:
    """The problems that changed come first."""
    for each in problems:
        each["benchmark"] = each["after"]["benchmark"]
        if not each["after"]["correct"]:  # it is also lost if it was right only in between
            each["before"] = each.get("last_right", each["before"])
        each["change"] = _CHANGES[bool(each["before"]["correct"]), bool(each["after"]["correct"])]
    order, counts = ["lost", "gained", "kept", "unsolved"], Counter(each["change"] for each in problems)
    summary = f"At the last validation: {', '.join(f'{counts[k]:,} {k}' for k in order)}."
    for number, chunk in enumerate(_chunks(sorted(problems, key=lambda each: order.index(each["change"])))):
        items = [each | {"marks": _marks(each)} for each in chunk]
        filters = {key: _values(chunk, key) for key in ("change", "benchmark")}
        yield Page(*_named("problems", "Problems", number), {"items": items, "filters": filters, "summary": summary})


def _marks(problem: Row) -> list[tuple[int, bool, str]]:
    anchor = _anchor(problem["after"])
    return [(step, right, f"{file}#{anchor}") for step, right, file in problem["marks"]]


def _chunks(items: Iterable[Any], rows_in: Callable[[Any], int] = lambda _: 1) -> Iterator[list[Any]]:
    """As many items as a browser opens at once."""
    chunk: list[Any] = []
    characters = rows = 0
    for item in items:
        chunk.append(item)
        characters, rows = characters + len(str(item)), rows + rows_in(item)
        if characters >= PAGE_CHARACTERS or rows >= PAGE_ROWS:
            yield chunk
            chunk, characters, rows = [], 0, 0
    if chunk:
        yield chunk


def _named(stem: str, title: str, number: int) -> tuple[str, str]:
    return (f"{stem}-part-{number + 1}.html", f"{title}, part {number + 1}") if number else (f"{stem}.html", title)


def _anchor(row: Row) -> str:
    return "p" + hashlib.sha256(json.dumps([row.get("benchmark"), row.get("problem_id")]).encode()).hexdigest()[:12]


def _values(rows: Iterable[Row], key: str) -> list[str]:
    return list(dict.fromkeys(str(row[key]) for row in rows if row.get(key) is not None))


def _record_files(run: Run) -> dict[str, Path]:
    """Those that hold a row. Formats 1 and 2 did not list theirs, so a file there may be the user's own."""
    listed, found = records_of(run), {}
    for name in filter(str.isidentifier, chain(*listed.values())):
        with suppress(FileNotFoundError, *[MelrlError] * (name not in listed["records"])):
            if next(read_rows(path := run.path / f"{name}.jsonl"), None):
                found[name] = path
    return found
