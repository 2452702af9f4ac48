"""A run at a glance: what was run, how it ended, what went wrong, and its curves."""

from datetime import timedelta
from typing import Any

import pandas as pd
import yaml

from melrl.report import drawing, page, single_run, tables
from melrl.report.health import findings_of
from melrl.report.scores import flatten
from melrl.runs import Run


def overview_html(run: Run) -> str:
    """For a notebook."""
    return page.render("overview", whole_page=False, previous=None, following=None, filters=None, **overview(run))


def overview(run: Run) -> dict[str, Any]:
    """The content of its template."""
    metrics, images = single_run.drawn_metrics(run), {}
    for curves in (*single_run.main_curves(metrics), *single_run.other_curves(metrics)):
        chart, (axes,) = drawing.panels(1)
        single_run.draw(axes, curves)
        images[curves.title] = chart.render("svg")
    return {
        "ending": _ending(run, max(metrics.index, default=0)),
        "findings": findings_of(run),
        "facts": _facts(run, metrics),
        "scores": scores_table(metrics),
        "images": images,
        "config": yaml.safe_dump(run.config, sort_keys=False, allow_unicode=True),
    }


def scores_table(metrics: pd.DataFrame) -> pd.DataFrame:
    """Each benchmark's scores at the first validation and the last, as text."""
    scores = metrics.filter(regex=r"^val/.+/(pass@\d+|avg@\d+|finished)$").dropna(how="all")
    names = [column.removeprefix("val/").rsplit("/", 1) for column in scores.columns]
    benchmarks = sorted({benchmark for benchmark, _ in names} - {"average"})
    kinds = sorted({kind for _, kind in names}, key=lambda kind: (kind == "finished", kind != "pass@1", kind))
    rows = []
    for benchmark in benchmarks + ["average"] * (len(benchmarks) > 1):
        for step in dict.fromkeys([*scores.index[:1], *scores.index[-1:]]):
            values = scores.loc[step].dropna()
            cells = {kind: values.get(f"val/{benchmark}/{kind}") for kind in kinds}
            shown = {kind: "" if cell is None else f"{cell:.1%}" for kind, cell in cells.items()}
            rows.append({tables.NAME_COLUMNS[0]: benchmark, "step": str(step), **shown})
    return pd.DataFrame(rows)


def _ending(run: Run, step: int) -> str:
    info, last = run.info, run.config["trainer"]["max_steps"]
    if info.get("stage") == "validate":
        return "It scored a model, and trained nothing."
    if failure := info.get("failure"):
        return f"It stopped after step {step} of {last}: {failure}"
    if step >= last:
        return f"It finished all {last} steps."
    if "failure" in info:
        return f"It ended at step {step} of {last}, at a limit on tokens or time, or because a callback asked."
    return f"It has reached step {step} of {last}, and is still running or was killed."


def _facts(run: Run, metrics: pd.DataFrame) -> dict[str, str]:
    settings, info = flatten(run.config), run.info
    train, tokens = info.get("data", {}).get("train") or {}, metrics.get("tokens/generated", pd.Series([0]))
    classes = {"objective": "model.objective", "reward": "data.reward", "environment": "data.environment"}
    size = train.get("problems")  # None for a curriculum
    facts = {
        "model": settings.get("model.name"),
        **{label: str(settings.get(key, "")).rpartition(".")[2] for label, key in classes.items()},
        "trained on": train and train["name"] + ("" if size is None else f" ({size:,} problems)"),
        "seed": str(settings.get("seed_everything")),
        "generated": f"{tokens.max():,.0f} tokens",
        "training time": timedelta(seconds=round(metrics.get("time/step", pd.Series([0])).sum())),
        "changed after step": ", ".join(str(change["step"]) for change in info.get("changes", ())),
    }
    return {label: str(value) for label, value in facts.items() if value}
