"""`compare`, and the tables, charts and files that it gives."""

import json
import math
import re
import textwrap
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from melrl.errors import require
from melrl.report import charts, drawing, page, rates, sweep, tables
from melrl.report.analysis import Analysis
from melrl.report.scores import AVERAGE, REWARD, CurvePoint, differing
from melrl.runs import Run, layout

SUMMARY_VERSION = 1
DETECT_POINTS = 4.0  # MEL's lead in its paper
X_TITLES = {"step": "step", "tokens": "generated tokens", "time": "training time"}


def compare(
    runs: Iterable[Run | str | Path],
    out: str | Path | None = None,
    *,
    baseline: str | None = None,
    names: Mapping[str, str] | None = None,
    primary: str = "pass@1",
    step: int | None = None,
    x: str = "step",
    pair_seeds: bool = True,
    detect: float | None = None,
) -> "Comparison":
    """Compare methods over their seeds.

    Args:
        runs: Run folders. Those that differ only in seed form one method.
        out: A folder for the charts, the tables, `report.html` and `summary.json`.
        baseline: A method's name, after renaming, or one of its run folders. By default GRPO, or else the first.
        names: New names for methods, each keyed by its automatic name or by one of its run folders.
        primary: The score that gets the verdict, such as `avg@k` (on the Average), `MATH500/pass@1` or `reward`.
            With `:curve` after it, scores are means over the validation curve.
        step: The step of the table. By default the last that the runs share.
        x: What the single charts in `out` are drawn against: `step`, `tokens` or `time`.
        pair_seeds: Compare runs seed by seed, where two methods share their seeds and their order of problems.
        detect: Say how many seeds and problems this difference would need. In points (by default 4), or as a reward.
    """
    require(detect is None or 0 < detect < math.inf, f"The difference to detect must be positive, not {detect}.")
    runs = [runs] if isinstance(runs, Run | str | Path) else list(runs)
    opened = [Run(run) for run in runs if not _is_study_output(Path(run).expanduser())]
    require(bool(opened), "There are no runs to compare. Give one or more run folders.")
    comparison = Comparison(Analysis(opened, names or {}, baseline, primary, step, pair_seeds), detect)
    if out is not None:
        comparison.save(out, x=x)
    return comparison


def _is_study_output(folder: Path) -> bool:
    """Whether it is a study's report, its sweep or a job that has not begun, all of which `study/*` includes."""
    return any(
        (folder / name).is_file() for name in ("report.html", sweep.TABLE, layout.JOB_LOG)
    ) and not layout.is_run(folder)


class Comparison:
    """What `compare` returns. In the data frames, scores but the reward are shares from 0 to 1, and times are seconds.

    Attributes:
        table: Each method's scores by benchmark, at the last shared step.
        best_table: The same at each method's best step, which is selected on the validation set.
        differences: Paired differences with their 95% intervals and verdicts.
        sizes_needed: The problems that a study with more and more seeds would need, to detect a given difference.
        curves: Validation scores at each step, with their standard errors.
        training: Training metrics at each step, with their standard errors.
        verdicts: The differences in the primary score, in words.
        notes: What was left out, and why.
    """

    def __init__(self, analysis: Analysis, detect: float | None = None) -> None:
        self._analysis = analysis
        self._styles = charts.styles({method.name: method.kind for method in analysis.methods})
        self.table = analysis.table(analysis.reported)
        self.best_table = analysis.table(analysis.best_points())
        self.differences = analysis.differences()
        size = detect if analysis.primary[1] == REWARD else (detect or DETECT_POINTS) / 100
        self.sizes_needed = analysis.sizes_needed(size)
        self.curves = analysis.curves()
        self.training = analysis.training()
        self.notes = analysis.notes
        self.verdicts = self._verdicts()

    def chart(self, benchmark: str = AVERAGE, *, metric: str | None = None, x: str = "step") -> drawing.Chart:
        """One benchmark's curves, by default of the primary metric, against `step`, `tokens` or `time`."""
        return self._score_chart([self._analysis.find_benchmark(benchmark)], metric, x)

    def overview(self, *, metric: str | None = None, x: str = "step") -> drawing.Chart:
        """Every benchmark and the Average in one figure."""
        benchmarks = list(self._analysis.benchmarks)
        return self._score_chart(benchmarks[:1] if len(benchmarks) == 2 else benchmarks, metric, x)

    def training_chart(self, metric: str | None = None, *, x: str = "step") -> drawing.Chart:
        """One logged metric, such as `train/reward`, or by default the main ones in one figure."""
        metrics = self._main_training_metrics() if metric is None else [metric]
        logged = list(self.training["metric"].unique())
        require(
            bool(metrics) and set(metrics) <= set(logged),
            f"The runs did not log {', '.join(metrics) or 'any training'}. They logged: {', '.join(logged) or 'none'}.",
        )
        rows = self._pooled_training
        panels = [
            charts.Panel(*drawing.TRAINING_CHARTS.get(name, (name, "")), rows[rows["metric"] == name])
            for name in metrics
        ]
        footnote = "Band: ±1 standard error over seeds." if rows["seeds"].max() > 1 else "One seed."
        footnote = f"{footnote} {rates.footnote(metrics)}".rstrip()
        return charts.draw(panels, x, self._styles, footnote)

    def save(self, out: str | Path, *, x: str = "step") -> None:
        """Write the charts, the tables, `report.html` and `summary.json`."""
        analysis, out = self._analysis, Path(out).expanduser()
        files: dict[str, Any] = {}
        sections = {}

        def add(name: str, chart: drawing.Chart, against: str) -> bytes:
            stem = re.sub(r"[^\w.]+", "-", name if against == "step" else f"{name}-{against}")
            while f"{stem}.svg".lower() in map(str.lower, files):  # two benchmarks can have one safe spelling
                stem += "_"
            files.update({f"{stem}.{format}": chart.render(format) for format in ("png", "svg")})
            return files[f"{stem}.svg"]

        for benchmark in analysis.benchmarks:
            add(f"benchmark-{benchmark}", self.chart(benchmark, x=x), x)
        for against, title in X_TITLES.items():
            sections[f"Validation by {title}"] = add("overview", self.overview(x=against), against)
        if logged := self._main_training_metrics():
            sections["Training"] = add("training", self.training_chart(x=x), x)
        for metric in logged:
            add(metric, self.training_chart(metric, x=x), x)

        experiences = page.meta_experiences(analysis.reported)
        texts = {
            "report.html": self._html(sections, whole_page=True, experiences=experiences),
            "summary.json": json.dumps(self._summary(experiences), allow_nan=False, default=str) + "\n",
            "differences.csv": tables.csv(self.differences),
        }
        for best, stem, table in ((False, "table", self.table), (True, "table-best", self.best_table)):
            caption = self._caption(best)
            texts[f"{stem}.md"] = tables.markdown(tables.scores_as_text(table, analysis.metrics), caption)
            texts[f"{stem}.tex"] = tables.latex(table, analysis.metrics, caption, show_caption=best)
            texts[f"{stem}.csv"] = tables.csv(table.assign(selected_on_validation=True) if best else table)
        for name, content in (files | texts).items():
            layout.write(out / name, content)

    def text(self, *, best: bool = False) -> str:
        """What `melrl compare` prints. `best` adds the table of best steps."""
        parts = []
        for is_best, table in [(False, self.table), (True, self.best_table)][: 1 + best]:
            cells = tables.scores_as_text(table, self._analysis.metrics)
            parts += [textwrap.fill(self._caption(is_best), 100), tables.terminal(cells)]
        if len(differences := self._primary_differences()):
            metric = self._analysis.primary[1]
            parts.append(
                f"Differences in {metric.capitalize()}, {'in points, ' * (metric != REWARD)}paired by problem."
            )
            parts.append(tables.terminal(tables.differences_as_text(differences).drop(columns="Metric")))
        return "\n\n".join([*parts, *(textwrap.fill(verdict, 100) for verdict in self.verdicts)])

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        return self._html({"Validation by step": self.overview().render("svg")}, whole_page=False)

    def _score_chart(self, benchmarks: list[str], metric: str | None, x: str) -> drawing.Chart:
        metric = self._analysis.find_metric(metric or self._analysis.primary[1])
        rows = self.curves[self.curves["metric"] == metric]
        unit = "Mean Reward" if metric == REWARD else drawing.SCORE_LABEL
        panels = [charts.Panel(f"Benchmark: {name}", unit, rows[rows["benchmark"] == name]) for name in benchmarks]
        sources = "seeds and problems" if rows["seeds"].max() > 1 else "problems, for one seed"
        footnote = f"{metric.capitalize()}. Band: ±1 standard error over {sources}."
        return charts.draw(panels, x, self._styles, footnote)

    @cached_property
    def _pooled_training(self) -> pd.DataFrame:
        return self._analysis.training(pool_rates=True)

    def _main_training_metrics(self) -> list[str]:
        return [name for name in drawing.TRAINING_CHARTS if (self.training["metric"] == name).any()]

    def _headline_benchmark(self) -> str:
        benchmarks = list(self._analysis.benchmarks)  # the Average of one benchmark goes by that benchmark's name
        return benchmarks[0] if len(benchmarks) == 2 else self._analysis.primary[0]

    def _primary_differences(self) -> pd.DataFrame:
        """The primary metric: between methods on every benchmark, and over the untrained model on the primary one."""
        rows = self.differences[self.differences["metric"] == self._analysis.primary[1]]
        between_methods = rows["against"].isin([method.name for method in self._analysis.methods])
        return rows[between_methods | (rows["benchmark"] == self._headline_benchmark())]

    def _verdicts(self) -> list[str]:
        rows = self._primary_differences()
        if len(self._analysis.methods) > 1:  # a lone method is set against its own start
            rows = rows[~rows["against"].isin([start.name for start in self._analysis.starts])]
        tokens = self.table.groupby("method")["tokens"].first().replace(0, math.nan)
        sizes = dict(list(self.sizes_needed.groupby(["method", "against"])))
        return [
            tables.verdict_in_words(
                row,
                tokens[row.method] / tokens[row.against],
                sizes.get((row.method, row.against)),
                self._analysis.over_curve,
            )
            for row in rows[rows["benchmark"] == self._headline_benchmark()].itertuples()
        ]

    def _caption(self, best: bool) -> str:
        benchmark, metric = self._analysis.primary
        scores = "Rewards, and other scores in %," if metric == REWARD else "Scores in %"
        if best:
            return (
                f"{scores} at each method's best step by {benchmark} {metric.capitalize()}: selected on the "
                "validation set, and so too high."
            )
        methods = self._analysis.methods
        stepped = any(method.trained and not method.budgeted for method in methods)
        when = f" at step {self._analysis.step}" if stepped else ""
        if self._analysis.over_curve:
            when = f" averaged over the validations after step 0{when.replace(' at', ' and up to')}"
        caption = f"{(scores + when).rstrip(',')}, as the mean over seeds."
        read = "averaged over all its own" if self._analysis.over_curve else "read at its end"
        return caption + f" A run with a token budget is {read}." * any(one.budgeted for one in methods)

    def _html(self, images: Mapping[str, bytes], **content: Any) -> str:
        return page.render(
            "comparison",
            title=" vs ".join(method.name for method in self._analysis.methods),
            images=images,
            methods=self._analysis.methods,
            verdicts=self.verdicts,
            notes=self.notes,
            caption=self._caption(best=False),
            best_caption=self._caption(best=True),
            scores=tables.scores_as_text(self.table, self._analysis.metrics),
            best_scores=tables.scores_as_text(self.best_table, self._analysis.metrics),
            primary_differences=tables.differences_as_text(self._primary_differences()),
            differences=tables.differences_as_text(self.differences),
            **content,
        )

    def _summary(self, experiences: Mapping[str, Any]) -> dict[str, Any]:
        """The content of `summary.json`: only numbers and names, so it can be published where the problems cannot."""
        analysis = self._analysis
        keys = differing([method.settings for method in analysis.methods])
        methods = {
            method.name: {
                "settings": {key: method.settings[key] for key in keys if key in method.settings},
                "runs": self._run_summaries(analysis.reported[method]),
                "experiences": experiences.get(method.name, {}).get("counts"),
            }
            for method in analysis.methods
        }
        names = ("table", "best_table", "differences", "sizes_needed", "curves", "training")
        frames = {name: getattr(self, name) for name in names}
        return {
            "format_version": SUMMARY_VERSION,
            "primary": dict(zip(("benchmark", "metric"), analysis.primary, strict=True)),
            "over_curve": analysis.over_curve,
            "baseline": analysis.baseline.name,
            "step": analysis.step,
            "benchmarks": {name: analysis.baseline.trials[0].benchmarks[name] for name in analysis.benchmarks[AVERAGE]},
            "verdicts": self.verdicts,
            "notes": self.notes,
            "methods": methods,
            **{name: json.loads(one.to_json(orient="records", double_precision=12)) for name, one in frames.items()},
        }

    def _run_summaries(self, point: CurvePoint) -> list[dict[str, Any]]:
        benchmarks, metrics, runs = self._analysis.benchmarks[AVERAGE], self._analysis.metrics, []
        for row, (trial, step) in enumerate(point.readings):
            scores = {name: {m: float(point.scores([name], m)[0][row].mean()) for m in metrics} for name in benchmarks}
            run = {"folder": str(trial), "seed": trial.seed, "step": step, "hardware": trial.info.get("hardware")}
            runs.append(run | {"scores": scores})
        return runs
