"""One run's own curves, drawn from `metrics.csv` alone so that every fit can afford them."""

from pathlib import Path

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from melrl.report import drawing, rates
from melrl.runs import Run, layout
from melrl.runs.reader import comparable_metrics


def plot_run(run: Run | str | Path, out: str | Path | None = None) -> Figure:
    """Draw a run's validation scores and training metrics in one figure, saved as `out/curves.png` if asked."""
    metrics = comparable_metrics(Run(run)).dropna(axis="columns", how="all")
    metrics = rates.pooled(metrics)
    benchmarks: dict[str, dict[str, pd.Series]] = {}
    for column in metrics.columns:
        benchmark, _, metric = column.removeprefix("val/").rpartition("/")
        if column.startswith("val/") and "@" in metric:
            benchmarks.setdefault(benchmark, {})[metric.capitalize()] = metrics[column]
    average = benchmarks.pop("average", None)
    if average and len(benchmarks) != 1:
        benchmarks["Average"] = average
    training = [name for name in drawing.TRAINING_CHARTS if name in metrics]

    chart, grid = drawing.panels(max(len(benchmarks) + len(training), 1), rates.footnote(training))
    for axes, (benchmark, scores) in zip(grid, benchmarks.items(), strict=False):
        _draw(axes, dict(sorted(scores.items(), key=lambda item: item[0] != "Pass@1")), legend=True)
        drawing.label(axes, f"Benchmark: {benchmark}", drawing.STEP_LABEL, drawing.SCORE_LABEL)
    for axes, name in zip(grid[len(benchmarks) :], training, strict=False):
        title, unit = drawing.TRAINING_CHARTS[name]
        _draw(axes, {title: metrics[name]}, legend=False)
        drawing.label(axes, title, drawing.STEP_LABEL, unit)
    if not benchmarks and not training:
        drawing.label(grid[0], "Nothing is logged yet", drawing.STEP_LABEL, "")
    if out is not None:
        layout.write(Path(out).expanduser() / "curves.png", chart.render("png", dpi=110))
    return chart


def _draw(axes: Axes, curves: dict[str, pd.Series], legend: bool) -> None:
    lines = {}
    for (name, curve), color, marker in zip(curves.items(), drawing.COLORS, drawing.MARKERS, strict=False):
        points = curve.dropna()
        (lines[name],) = axes.plot(points, color=color, marker=marker if len(points) <= 30 else "", markersize=4)
    if legend:
        drawing.legend(axes, lines)
