"""Each method's score against the settings of a grid."""

import logging
from collections.abc import Mapping, Sequence
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from matplotlib.axes import Axes

from melrl.errors import require
from melrl.report import charts, drawing, statistics, tables
from melrl.report.analysis import Analysis
from melrl.report.scores import REWARD
from melrl.runs import Run, layout

log = logging.getLogger("melrl")
TABLE = "sweep.csv"


class Candidate(NamedTuple):
    method: str
    setting: Mapping[str, str]
    folders: Sequence[Path]

    @property
    def label(self) -> str:
        setting = ", ".join(f"{key}={value}" for key, value in self.setting.items())
        return f"{self.method} with {setting}" if setting else self.method


class Sweep:
    def __init__(self, candidates: Sequence[Candidate], primary: str) -> None:
        self.candidates, rows = candidates, []
        for candidate in candidates:
            analysis = Analysis([*map(Run, candidate.folders)], {}, None, primary, None)
            names = ", ".join(f"{method.trials[0]} is {method.name}" for method in analysis.methods)
            require(len(analysis.methods) == 1, f"The seeds of {candidate.label} were trained differently: {names}.")
            (benchmark, self.metric), (method,) = analysis.primary, analysis.methods
            scores = analysis.reported[method].scores(analysis.benchmarks[benchmark], self.metric)
            found = {
                "seeds": len(scores[0]),
                "step": analysis.reported[method].position()["step"],
                "score": statistics.mean(scores),
                "error": statistics.standard_error(scores),
            }
            rows.append({"method": candidate.method, **candidate.setting, **found})
        curve = " over the curve" * analysis.over_curve
        self.score = f"{self.metric.capitalize()}{curve} on {', '.join(analysis.benchmarks[benchmark])}"
        self.keys = list(dict.fromkeys(key for candidate in candidates for key in candidate.setting))
        self.table = pd.DataFrame(rows, columns=["method", *self.keys, "seeds", "step", "score", "error"])
        self.best: list[int] = self.table.groupby("method", sort=False)["score"].idxmax().tolist()  # a tie: the first
        self.table["best"] = self.table.index.isin(self.best)

    def warn_of_ties_and_edges(self) -> None:
        for index in self.best:
            best, scores = self.candidates[index], self.table.groupby("method")["score"]
            if (scores.get_group(best.method) == self.table["score"][index]).sum() > 1:
                log.warning("%s's best settings tie, so the first of them is taken.", best.method)
            for key, value in best.setting.items():
                tried = pd.to_numeric(self.table[key].dropna().drop_duplicates(), errors="coerce")
                if len(tried) > 2 and tried.notna().all() and float(value) in (tried.min(), tried.max()):
                    log.warning("%s's best %s is at the grid's edge, so a better one may lie beyond.", best.method, key)

    def chart(self) -> drawing.Chart:
        others = " Other settings: each method's best." * (len(self.keys) > 1)
        chart, grid = drawing.panels(len(self.keys), f"{self.score}. Bars: ±1 standard error.{others}")
        for axes, key in zip(grid, self.keys, strict=True):
            self._draw(axes, key)
        return chart

    def save(self, out: Path) -> None:
        layout.write(out / TABLE, tables.csv(self.table))
        self.chart().save(out / "sweep")

    def _draw(self, axes: Axes, key: str) -> None:
        values, lines = list(self.table[key].dropna().unique()), {}
        looks = charts.styles({self.candidates[index].method: self.candidates[index].method for index in self.best})
        for best, shift in zip((self.candidates[index] for index in self.best), cycle((-0.03, 0.03, 0.09, -0.09))):
            rows = self.table[self.table["method"] == best.method]
            for other in best.setting.keys() - {key}:
                rows = rows[rows[other] == best.setting[other]]
            color, marker = looks[best.method]
            if key in best.setting:
                at = [values.index(value) + shift for value in rows[key]]
                (lines[best.method],) = axes.plot(at, rows["score"], color=color, marker=marker)
                axes.vlines(at, rows["score"] - rows["error"], rows["score"] + rows["error"], color=color, alpha=0.5)
            else:  # it has no such setting
                ends, level = [0, len(values) - 1], [rows["score"].iloc[0]] * 2
                (lines[best.method],) = axes.plot(ends, level, color=color, linestyle="--")
        drawing.label(
            axes, key.rpartition(".")[2], key, "Mean Reward" if self.metric == REWARD else drawing.SCORE_LABEL
        )
        axes.set_xticks(range(len(values)), [value if len(value) <= 16 else f"…{value[-15:]}" for value in values])
        for text in axes.get_xticklabels():
            drawing.show_as_typed(text)
        drawing.legend(axes, lines)
