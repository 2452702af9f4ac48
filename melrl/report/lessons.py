"""What a probe found: the replays' accuracy with each kind of lesson, paired by problem."""

import json
import math
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.ticker import PercentFormatter

from melrl.report import drawing, statistics, tables
from melrl.runs import layout

SUMMARY_VERSION = 1
ARMS = {"own": "Own lesson", "none": "No lesson", "other": "Another's lesson", "clean": "Own, no leak"}
CONTRASTS = (("own", "none"), ("other", "none"), ("clean", "none"), ("own", "other"))


class LessonReport:
    """What `probe` returns. `summary` is the content of `summary.json`, where accuracies are shares from 0 to 1."""

    def __init__(self, batches: Sequence[Mapping[str, Any]], subject: Mapping[str, Any]) -> None:
        self._heading = ", ".join(f"{key}: {value}" for key, value in subject.items())
        self._lessons = lessons = [lesson for batch in batches for lesson in batch["lessons"]]
        counts = {key: sum(batch[key] for batch in batches) for key in ("problems", "mixed", "rollouts", "right")}
        counts |= {"lessons": len(lessons), "unusable": Counter(one for batch in batches for one in batch["unusable"])}
        leaks = Counter(lesson["leak"] for lesson in lessons)
        counts |= {"leaking": leaks[True], "clean": leaks[False], "leak_undecided": leaks[None]}
        tokens = {key: round(sum(batch["tokens"][key] for batch in batches)) for key in batches[0]["tokens"]}

        scores = pd.DataFrame(map(_accuracies, lessons), columns=["problem", *ARMS])
        arms = {arm: _compare(scores.assign(zero=0.0), arm, "zero") for arm in ARMS}
        self.summary: dict[str, Any] = {
            "format_version": SUMMARY_VERSION,
            **subject,
            "counts": counts,
            "accuracy": {
                arm: found and {key: max(found[key], 0) for key in ("problems", "estimate", "low", "high")}
                for arm, found in arms.items()
            },
            "differences": {f"{arm} - {other}": _compare(scores, arm, other) for arm, other in CONTRASTS},
            "kept": fmean(scores["own"]) if lessons else None,
            "kept_by_chance": {control: _kept_by_chance(scores, control) for control in ("none", "other")},
            "tokens": tokens | {"added": (tokens["analyses"] + tokens["replays"]) / max(tokens["rollouts"], 1)},
        }
        self.summary["verdict"] = _verdict(self.summary)

    def text(self) -> str:
        """What `melrl probe` prints."""
        parts = [textwrap.fill(self.summary["verdict"], 100)]
        if self._lessons:
            accuracies = {ARMS[arm]: found for arm, found in self.summary["accuracy"].items()}
            parts[:0] = [_table("Replay", "Right (%)", accuracies, ""), _table("Against", "Points", self._gains(), "+")]
        return "\n\n".join([self._heading, *parts])

    def __repr__(self) -> str:
        return self.text()

    def chart(self) -> drawing.Chart:
        """Each kind of replay's accuracy, and its gain over none."""
        footnote = "Bars: 95% intervals over problems. A gain is paired by problem, on the problems that have both."
        chart, (left, right) = drawing.panels(2, footnote)
        gains = {arm: self.summary["differences"].get(f"{arm} - none") for arm in ARMS if arm != "none"}
        drawing.label(left, "Replay Accuracy" if self._lessons else "No Lesson Was Written", "", "Share Right")
        drawing.label(right, "Gain over No Lesson", "", "Points")
        right.yaxis.set_major_formatter(PercentFormatter(1, symbol=""))
        right.axhline(0, color="#555555", linewidth=0.8)
        colors = dict(zip(ARMS, (drawing.PINK, drawing.BLUE, *drawing.COLORS[2:]), strict=False))
        for axes, values in ((left, self.summary["accuracy"]), (right, gains)):
            for place, (arm, found) in enumerate(values.items()):
                if found:
                    axes.plot(place, found["estimate"], marker="o", color=colors[arm])
                    axes.vlines(place, found["low"], found["high"], color=colors[arm])
            axes.set_xticks(range(len(values)), [ARMS[arm].replace(" ", "\n", 1) for arm in values])
            axes.set_xlim(-0.5, len(values) - 0.5)
        return chart

    def save(self, out: Path) -> None:
        self.chart().save(out / "probe")
        layout.write(out / "lessons.jsonl", "".join(json.dumps(lesson) + "\n" for lesson in self._lessons))
        layout.write(out / "summary.json", json.dumps(self.summary, indent=2, allow_nan=False) + "\n")

    def _gains(self) -> dict[str, Any]:
        differences = self.summary["differences"]
        return {f"{ARMS[arm]} - {ARMS[other].lower()}": differences[f"{arm} - {other}"] for arm, other in CONTRASTS}


def _accuracies(lesson: Mapping[str, Any]) -> dict[str, Any]:
    shares = {arm: fmean(each["correct"] for each in lesson[arm]) for arm in ("own", "none", "other") if lesson[arm]}
    return {"problem": lesson["problem_id"], **shares, "clean": shares["own"] if lesson["leak"] is False else math.nan}


def _compare(scores: pd.DataFrame, arm: str, other: str) -> dict[str, Any] | None:
    """The difference of two arms, on the lessons that have both. A problem counts once, however many it has."""
    both = scores[["problem", arm, other]].dropna().groupby("problem").mean()
    if both.empty:
        return None
    sides = [both[arm].to_numpy(float)[None]], [both[other].to_numpy(float)[None]]
    found = statistics.Contrast(*sides, trained=(False, False)).difference()
    return {"problems": len(both)} | {
        key: getattr(found, key) for key in ("estimate", "low", "high", "detectable", "verdict")
    }


def _kept_by_chance(scores: pd.DataFrame, control: str) -> dict[str, float] | None:
    """How many lessons one right replay would keep under the control, as a share of how many it does keep."""
    both = scores[["problem", "own", control]].dropna().groupby("problem").sum()
    own, chance = both["own"].to_numpy(float), both[control].to_numpy(float)
    if not own.any():
        return None
    shares = statistics.ratio(chance, own)
    return dict(zip(("estimate", "low", "high"), np.clip(shares, 0, 1).tolist(), strict=True))


def _table(name: str, unit: str, rows: Mapping[str, Any], sign: str) -> str:
    cells = [
        {name: label, "Problems": str(found["problems"]), unit: tables.percent(found["estimate"], sign)}
        | {"95% interval": _interval(found, sign)}
        | ({"Verdict": found["verdict"]} if sign else {})
        for label, found in rows.items()
        if found
    ]
    return tables.terminal(pd.DataFrame(cells))


def _interval(found: Mapping[str, Any], sign: str = "+") -> str:
    return f"{tables.percent(found['low'], sign)} to {tables.percent(found['high'], sign)}"


def _verdict(summary: Mapping[str, Any]) -> str:
    counts, differences = summary["counts"], summary["differences"]
    if not counts["mixed"]:
        return (
            f"No group of {counts['problems']:,} has both a right and a wrong rollout ({counts['right']:,} of "
            f"{counts['rollouts']:,} rollouts are right), so MEL would write no lesson. Try problems that this model "
            "solves some of the time."
        )
    if not counts["lessons"]:
        why = ", ".join(f"{count} {outcome.replace('_', ' ')}" for outcome, count in counts["unusable"].items())
        return (
            f"{counts['mixed']:,} groups are mixed, but the model wrote no whole lesson that could be replayed "
            f"({why or 'no pair'}). Try GuidedAnalyst, or give the analyst more tokens."
        )
    gain, specific, chance = differences["own - none"], differences["own - other"], summary["kept_by_chance"]["none"]
    claims = {"better": "This model's lessons help it", "worse": "This model's lessons harm its replays"}
    if not (specific and specific["verdict"] == "better"):  # the prompt around a lesson can give a gain by itself
        claims["better"] = "Replays do better with a lesson, but the replay's prompt may be the cause"
    sentences = [
        f"{claims.get(gain['verdict'], 'Cannot tell whether the lessons help this model')}: "
        f"{tables.percent(gain['estimate'], '+')} points over no lesson (95% interval {_interval(gain)}, on "
        f"{gain['problems']:,} problem{'s' * (gain['problems'] > 1)}).",
        f"The probe could detect {100 * gain['detectable']:.1f} points."
        if gain["detectable"] < 1
        else "That is too few problems to detect any difference.",
    ]
    if specific:
        how = {"better": "better than", "worse": "worse than"}.get(specific["verdict"], "not clearly different from")
        sentences.append(f"A problem's own lesson is {how} another problem's.")
    clean = differences["clean - none"]
    if gain["verdict"] == "better" and not (clean and clean["verdict"] == "better"):
        sentences.append("The gain is not shown for lessons that are known to leak no answer.")
    sentences.append(f"{counts['leaking']:,} of {counts['lessons']:,} lessons state the answer.")
    kept = f"One right replay would keep {summary['kept']:.0%} of the lessons"
    if chance:
        kept += f", and chance alone {chance['estimate']:.0%} of those ({chance['low']:.0%} to {chance['high']:.0%})"
    sentences.append(
        f"{kept}. With one replay a lesson, MEL would generate {summary['tokens']['added']:.0%} more tokens than GRPO."
    )
    return " ".join(sentences)
