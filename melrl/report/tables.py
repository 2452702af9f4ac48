"""Numbers as text: the tables in each format, and the verdicts in words. Names from users stay text in all of them."""

import io
import math
import re
from collections.abc import Sequence
from itertools import cycle
from typing import Any

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from melrl.report.scores import AVERAGE, REWARD

NAME_COLUMNS = ("Benchmark", "Method", "Against", "Replay", "Metric", "Seeds are", "Verdict")
LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "[": "{[}",
    "*": "{*}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "\n": " ",
}


def percent(share: float, sign: str = "") -> str:
    return "" if math.isnan(share) else f"{100 * share:{sign}z.2f}"


def format_score(value: float, metric: str, sign: str = "") -> str:
    return f"{value:{sign}z#.4g}" if metric == REWARD else percent(value, sign)


def scores_as_text(table: pd.DataFrame, metrics: Sequence[str]) -> pd.DataFrame:
    table = _without_repeated_average(table)
    columns = {"Benchmark": table["benchmark"], "Method": table["method"], "Seeds": table["seeds"].map(str)}
    columns["Step"] = table["step"].map(_step)
    columns |= {
        metric.capitalize(): table[metric].apply(format_score, args=(metric,)) for metric in [*metrics, "finished"]
    }
    return pd.DataFrame(columns | {"Right if finished": table["correct_if_finished"].map(percent)})


def differences_as_text(differences: pd.DataFrame) -> pd.DataFrame:
    rows = [
        {
            "Method": row.method,
            "Against": row.against,
            "Benchmark": row.benchmark,
            "Metric": row.metric.capitalize(),
            "Difference": format_score(row.estimate, row.metric, "+"),
            "95% interval": _interval(row),
            "Seeds are": "paired" if row.seeds_paired else "unpaired",
            "Verdict": row.verdict + ("" if row.seed_variance_known else " (one seed)"),
            "From finishing": percent(row.from_finishing, "+"),
        }
        for row in _without_repeated_average(differences).itertuples()
    ]
    return pd.DataFrame(rows)


def verdict_in_words(row: Any, token_ratio: float, sizes: pd.DataFrame | None, over_curve: bool) -> str:
    """One row of the differences, as a paragraph. `token_ratio` is the method's tokens over the other side's."""
    if row.unidentified:
        return f"No verdict on {row.method} against {row.against}: {row.unidentified} may differ between their runs."
    if row.verdict == "cannot tell":
        claim = f"Cannot tell whether {row.method} is better or worse than {row.against}"
    else:
        claim = f"{row.method} is {row.verdict} than {row.against}"
    score = f"{'in' if row.metric == REWARD else 'points of'} {row.benchmark} {row.metric.capitalize()}"
    sentences = [
        f"{claim}: {format_score(row.estimate, row.metric, '+')} {score}{' over the curve' * over_curve} "
        f"(95% interval {_interval(row)}, with {'paired' if row.seeds_paired else 'unpaired'} seeds)."
    ]
    if row.seed_variance_known:
        least = _size(row.detectable, row.metric)
        sentences.append(f"The smallest difference that this study could detect, with 80% power, is {least}.")
    else:
        sentences.append("With a single seed, seed variance is unknown and left out, so a verdict needs a second one.")
        if not row.low <= 0 <= row.high:
            sentences.append("These two runs do differ by more than the choice of problems explains.")
    if sizes is not None:
        sentences.append(_sizes_in_words(sizes, row.metric))
    if not math.isnan(row.from_finishing):
        sentences.append(f"The share of answers that finish accounts for {percent(row.from_finishing, '+')} points.")
    if not math.isnan(token_ratio):
        sentences.append(f"{row.method} generated {token_ratio:.2f} times as many tokens in training.")
    return " ".join(sentences)


def _size(difference: float, metric: str) -> str:
    return f"{difference:.3g}" if metric == REWARD else f"{100 * difference:.{1 if difference >= 0.001 else 3}f} points"


def _sizes_in_words(sizes: pd.DataFrame, metric: str) -> str:
    opening = f"Detecting {_size(sizes['difference'].iloc[0], metric)} would take"
    choices = [
        f"{row.seeds} seeds with {float(f'{row.problems:.2g}'):,.0f} problems"
        for row in sizes[sizes["problems"] < math.inf].iloc[:3:2].itertuples()
    ]
    return f"{opening} about {', or '.join(choices)}." if choices else f"{opening} over {sizes['seeds'].max()} seeds."


def terminal(cells: pd.DataFrame) -> str:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name in cells:
        table.add_column(name, justify="left" if name in NAME_COLUMNS else "right")
    for row in cells.itertuples(index=False):
        table.add_row(*map(Text, row))
    text = io.StringIO()
    Console(file=text, width=10_000, force_jupyter=False, color_system=None).print(table)  # never cut a figure short
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def markdown(cells: pd.DataFrame, caption: str) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|$&~])", r"\\\1", " ".join(text.split()))

    rule = ["---" if name in NAME_COLUMNS else "---:" for name in cells]
    rows = [list(cells), rule, *cells.itertuples(index=False)]
    return f"{escaped(caption)}\n\n" + "".join(f"| {' | '.join(map(escaped, row))} |\n" for row in rows)


def latex(table: pd.DataFrame, metrics: Sequence[str], caption: str, show_caption: bool) -> str:
    """The paper's layout: a row a method, and a group of columns a benchmark. Needs booktabs."""
    escapes = str.maketrans(LATEX)
    table = _without_repeated_average(table)
    benchmarks, size = list(table["benchmark"].unique()), len(metrics)
    groups = [rf"\multicolumn{{{size}}}{{c}}{{{name.translate(escapes)}}}" for name in benchmarks]
    lines = [
        f"% {' '.join(caption.split())}",
        rf"\begin{{tabular}}{{lr{'r' * size * len(benchmarks)}}}",
        r"\toprule",
        " & ".join(["", "", *groups]) + r" \\",
        " ".join(rf"\cmidrule(lr){{{3 + size * i}-{2 + size * (i + 1)}}}" for i in range(len(benchmarks))),
        " & ".join(["Method", "Step", *[metric.capitalize() for metric in metrics] * len(benchmarks)]) + r" \\",
        r"\midrule",
    ]
    for method, rows in table.groupby("method", sort=False):
        figures = map(format_score, rows[list(metrics)].to_numpy().ravel(), cycle(metrics))
        lines.append(" & ".join([method.translate(escapes), _step(rows["step"].iloc[0]), *figures]) + r" \\")
    lines += [r"\bottomrule", r"\end{tabular}"]
    if show_caption:  # as a row, it would stretch a narrow table to its own length
        lines.append(rf"\par{{\footnotesize {caption.translate(escapes)}\par}}")
    return "\n".join([*lines, ""])


def csv(frame: pd.DataFrame) -> str:
    def inert(cell: Any) -> Any:  # a spreadsheet would run such a cell as a formula
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell

    return str(frame.map(inert).to_csv(index=False, lineterminator="\n"))


def _interval(row: Any) -> str:
    return f"{format_score(row.low, row.metric, '+')} to {format_score(row.high, row.metric, '+')}"


def _step(step: float) -> str:
    return f"{step:.1f}".removesuffix(".0")


def _without_repeated_average(frame: pd.DataFrame) -> pd.DataFrame:
    others = frame[frame["benchmark"] != AVERAGE]
    return others if others["benchmark"].nunique() == 1 else frame
