"""One run's own curves, drawn from `metrics.csv` alone so that every fit can afford them."""

from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from melrl.report import drawing, rates
from melrl.runs import Run, layout
from melrl.runs.reader import comparable_metrics


class Curves(NamedTuple):
    """One chart's lines, by their names in its legend. A lone line with no name gets no legend."""

    title: str
    unit: str
    lines: dict[str, pd.Series]


def plot_run(run: Run | str | Path, out: str | Path | None = None) -> Figure:
    """Draw a run's validation scores and main training metrics in one figure, saved as `out/curves.png` if asked."""
    metrics = drawn_metrics(Run(run))
    charts = main_curves(metrics) or [Curves("Nothing is logged yet", "", {})]
    chart, grid = drawing.panels(len(charts), rates.footnote(metrics))
    for axes, curves in zip(grid, charts, strict=True):
        draw(axes, curves)
    if out is not None:
        layout.write(Path(out).expanduser() / "curves.png", chart.render("png", dpi=110))
    return chart


def drawn_metrics(run: Run) -> pd.DataFrame:
    return rates.pooled(comparable_metrics(run).dropna(axis="columns", how="all"))


def main_curves(metrics: pd.DataFrame) -> list[Curves]:
    benchmarks: dict[str, dict[str, pd.Series]] = {}
    for column in sorted(metrics.columns, key=lambda name: not name.endswith("/pass@1")):
        benchmark, _, metric = column.removeprefix("val/").rpartition("/")
        if column.startswith("val/") and "@" in metric:
            benchmarks.setdefault(benchmark, {})[metric.capitalize()] = metrics[column]
    if (average := benchmarks.pop("average", None)) and len(benchmarks) != 1:
        benchmarks["Average"] = average
    charts = [Curves(f"Benchmark: {name}", drawing.SCORE_LABEL, lines) for name, lines in benchmarks.items()]
    if "train/reward" not in metrics and "train/loss" in metrics:  # nothing is sampled, as under SFT
        charts.append(Curves("Training Loss", "", {"": metrics["train/loss"]}))
    for name in (name for name in drawing.TRAINING_CHARTS if name in metrics):
        others = _under(metrics, f"{name}/")  # a reward's parts
        selected = metrics.get(name.replace("train/", "train/selected/")) if name.startswith("train/") else None
        if selected is not None and not selected.dropna().equals(metrics[name][selected.notna()]):
            others["trained on"] = selected
        charts.append(Curves(*drawing.TRAINING_CHARTS[name], {"sampled" if others else "": metrics[name], **others}))
    return charts


def other_curves(metrics: pd.DataFrame) -> list[Curves]:
    """The time by phase, and each metric that says something of the objective or the task."""
    phases = {name: line for name, line in _under(metrics, "time/").items() if name not in ("step", "validation")}
    longest = sorted(phases, key=lambda name: -phases[name].sum())[: len(drawing.COLORS)]
    charts = [Curves("Time by Phase", "Seconds", {name: phases[name] for name in longest})] if phases else []
    wanted = r"^(?!train/|val/|time/|tokens/)|^train/(kl|teacher_kl|turns|tool_\w+|source/.*/right)$"
    others = (name for name in metrics.filter(regex=wanted) if name not in drawing.TRAINING_CHARTS)
    return charts + [Curves(name, "", {"": metrics[name]}) for name in others]


def draw(axes: Axes, curves: Curves) -> None:
    lines = {}
    for (name, curve), color, marker in zip(curves.lines.items(), cycle(drawing.COLORS), cycle(drawing.MARKERS)):
        points = curve.dropna()
        (lines[name],) = axes.plot(points, color=color, marker=marker if len(points) <= 30 else "", markersize=4)
    if any(lines):
        drawing.legend(axes, lines)
    drawing.label(axes, curves.title, drawing.STEP_LABEL, curves.unit)


def _under(metrics: pd.DataFrame, prefix: str) -> dict[str, pd.Series]:
    return {name.removeprefix(prefix): metrics[name] for name in metrics if name.startswith(prefix)}
