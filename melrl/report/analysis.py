"""From run folders to numbers: the curves, the table and the differences between methods."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd

from melrl.errors import require
from melrl.report import statistics
from melrl.report.methods import UNTRAINED, Method, find_methods, select, starting_points, weights
from melrl.report.rates import pooled
from melrl.report.scores import AVERAGE, REWARD, CurvePoint, Primary, Trial, shared_benchmarks, unidentified
from melrl.runs import Run
from melrl.runs.defaults import known_defaults

log = logging.getLogger("melrl")
DIFFERENCE_COLUMNS = ["method", "against", "benchmark", "metric", "estimate", "low", "high", "verdict", "detectable"]
MORE_SEEDS = (3, 5, 8, 12, 20, 30, 50, 100)


class Analysis:
    def __init__(
        self,
        runs: Sequence[Run],
        names: Mapping[str, str],
        baseline: str | None,
        primary: str,
        step: int | None,
        pair_seeds: bool = True,
    ) -> None:
        self.notes: list[str] = []
        self.pair_seeds = pair_seeds
        defaults = known_defaults(run.info for run in runs)
        trials = [Trial(run, defaults) for run in runs]
        for trial in (trial for trial in trials if trial.outdated >= 0):
            self.notes.append(f"{trial} was validated in another way up to step {trial.outdated}: those are left out.")
        self.notes += [f"{trial} has no validation yet: left out." for trial in trials if not trial.steps]
        trials = [trial for trial in trials if trial.steps]
        require(bool(trials), "No run has been validated yet. Wait for step 0, or train with `data.validation` set.")
        # GRPO comes first, as in the paper's table, whatever order a shell's * gave.
        self.methods = sorted(
            find_methods(trials, names, self.notes),
            key=lambda one: (one.kind != UNTRAINED, one.budgeted, one.kind != "GRPO"),
        )
        trials = [trial for method in self.methods for trial in method.trials]
        benchmark, metric, self.over_curve = Primary.parse(primary)
        by_reward = metric == REWARD
        shared = shared_benchmarks(trials, self.notes, by_reward)
        self.benchmarks = {name: [name] for name in shared} | {AVERAGE: shared}
        columns = trials[0].scores(trials[0].steps[0], shared[0])
        self.metrics = [name for name in columns if "@" in name and ":" not in name] + [REWARD] * by_reward
        self.primary = self.find_benchmark(benchmark), self.find_metric(metric)
        self.baseline = self._default_baseline() if baseline is None else select(self.methods, baseline)
        self.starts = starting_points(self.methods)
        self.step = self._shared_step(step)
        self.reported = {start: start.at(0) for start in self.starts} | {
            method: method.at(self.step) if method.trained and not method.budgeted else method.end()
            for method in self.methods
        }
        self._last_points = dict(self.reported)
        for method in (one for one in self.methods if self.over_curve):
            require(method.trained, f"{method.trials[0]} only scores a model, so it has no curve to average over.")
            self.reported[method] = self.reported[method].over_curve(None if method.budgeted else self._shared_steps())
        if unknown := unidentified(trials):
            self.notes.append(
                f"Nothing shows whether {', '.join(unknown)} is the same in these runs, so those that have it get no "
                "verdict. Give a function, or a class that keeps its arguments as attributes, only plain values."
            )
        self._check_budgets()
        self._note_unpaired()
        for note in self.notes:
            log.warning(note)

    def find_benchmark(self, name: str) -> str:
        found = [one for one in self.benchmarks if one == name] or [
            one for one in self.benchmarks if one.lower() == name.lower()
        ]
        require(bool(found), f"The runs share no benchmark {name!r}. Choose from {', '.join(self.benchmarks)}.")
        return found[0]

    def find_metric(self, name: str) -> str:
        k = [metric for metric in self.metrics if metric != REWARD][-1].partition("@")[2]
        metric = name.lower().replace("@k", f"@{k}")
        choices = ", ".join(self.metrics) + ("" if REWARD in self.metrics else f", or {REWARD} as the primary one")
        require(metric in self.metrics, f"The runs have no metric {name!r}. Choose from {choices}.")
        return metric

    def curves(self) -> pd.DataFrame:
        rows = []
        for method in self.methods:
            for point in method.curve():
                position = point.position()
                for benchmark, parts in self.benchmarks.items():
                    for metric in self.metrics:
                        scores = point.scores(parts, metric)
                        where = {"method": method.name, "benchmark": benchmark, "metric": metric, **position}
                        rows.append(
                            where | {"mean": statistics.mean(scores), "error": statistics.standard_error(scores)}
                        )
        return pd.DataFrame(rows)

    def training(self, pool_rates: bool = False) -> pd.DataFrame:
        frames = []
        for method in self.methods:
            logs = (pooled(trial.metrics) if pool_rates else trial.metrics for trial in method.trials)
            with_costs = [log.join(trial.cost) for log, trial in zip(logs, method.trials, strict=True)]
            by_step = pd.concat(with_costs).groupby("step")
            means, errors, counts = by_step.mean(), by_step.sem(), by_step.size()
            for name in (name for name in means if "/" in name and not name.startswith(("val/", "tokens/", "time/"))):
                where = {"method": method.name, "metric": name, "seeds": counts, **means[["tokens", "time"]]}
                frame = pd.DataFrame(where | {"mean": means[name], "error": errors[name]})
                frames.append(frame.dropna(subset="mean").reset_index())
        columns = ["method", "metric", "step", "seeds", "tokens", "time", "mean", "error"]
        return pd.concat(frames, ignore_index=True)[columns] if frames else pd.DataFrame(columns=columns)

    def table(self, points: Mapping[Method, CurvePoint]) -> pd.DataFrame:
        rows = []
        for benchmark, parts in self.benchmarks.items():
            for method, point in points.items():
                row = {metric: statistics.mean(point.scores(parts, metric)) for metric in self.metrics}
                finished, both = (statistics.mean(point.scores(parts, f"pass@1:{one}")) for one in ("finished", "both"))
                row |= {"finished": finished, "correct_if_finished": both / finished if finished else math.nan}
                rows.append({"benchmark": benchmark, "method": method.name, **point.position(), **row})
        return pd.DataFrame(rows)

    def best_points(self) -> dict[Method, CurvePoint]:
        """Where each method's primary score peaks, among the steps that all its seeds have, up to the table's."""
        benchmark, metric = self.primary
        best = dict(self._last_points)
        for method in (one for one in self.methods if one.trained):
            last = self.reported[method].position()["step"]
            whole = [point for point in method.curve() if len(point.readings) == len(method.trials)]
            best[method] = max(
                (point for point in whole if point.position()["step"] <= last),
                key=lambda point: statistics.mean(point.scores(self.benchmarks[benchmark], metric)),
            )
        return best

    def pairs(self) -> list[tuple[Method, Method]]:
        """The pairs to compare: each method with the baseline, and those that may have generated equal tokens."""
        pairs = [(method, self.baseline) for method in self.methods if method is not self.baseline]
        rivals = [method for method, _ in pairs if not method.budgeted]
        # In a sweep, the baseline's objective with a method's own other settings is its fair rival.
        twins = [one for one in rivals if one.kind == self.baseline.kind and one.trained]
        fair = [
            (one, twin)
            for one in rivals
            for twin in twins
            if one.kind != twin.kind and one.differs_only_in_objective(twin)
        ]
        arms = [method for method, _ in pairs if method.budgeted]
        costly = [one for one in rivals if not any(arm.adds_a_budget_to(one) for arm in arms)]
        controls = [arm for arm in arms if arm.adds_a_budget_to(self.baseline)]
        among_arms = [(one, control) for control in controls for one in arms if one not in controls]
        return pairs + fair + [(method, arm) for arm in arms for method in costly] + among_arms

    def differences(self) -> pd.DataFrame:
        gains = [
            (method, start)
            for method in self.methods
            for start in self.starts
            if method.trained and start.settings == weights(method.settings)
        ]
        rows: list[dict[str, Any]] = []
        for method, other in self.pairs() + gains:
            ours, theirs = self.reported[method], self.reported[other]
            unknown = ", ".join(unidentified([*method.trials, *other.trials]))
            for benchmark, parts in self.benchmarks.items():
                for metric in self.metrics:
                    found = self.contrast(method, other, benchmark, metric).difference()
                    finishing = sum(_from_finishing(ours, theirs, part, metric) for part in parts) / len(parts)
                    where = {"method": method.name, "against": other.name, "benchmark": benchmark, "metric": metric}
                    verdict = {"verdict": "cannot tell" if unknown else found.verdict, "unidentified": unknown}
                    rows.append(where | asdict(found) | verdict | {"from_finishing": finishing})
        return pd.DataFrame(
            rows, columns=[*DIFFERENCE_COLUMNS, "seed_variance_known", "from_finishing", "seeds_paired", "unidentified"]
        )

    def contrast(self, method: Method, other: Method, benchmark: str, metric: str) -> statistics.Contrast:
        points = self.reported[method], self.reported[other]
        ours, theirs = (point.scores(self.benchmarks[benchmark], metric) for point in points)
        # A reward has no bounds, so it is measured by the span that it was seen to have.
        seen = float(np.ptp(np.concatenate([each.ravel() for each in (*ours, *theirs)]))) if metric == REWARD else 1.0
        paired = self.pair_seeds and points[0].pairs_with(points[1])
        trained = method.seeded, other.seeded and other not in self.starts
        return statistics.Contrast(ours, theirs, paired, trained, seen or 1.0)

    def sizes_needed(self, detect: float | None) -> pd.DataFrame:
        """For each pair of methods: with their own seeds and with more, the problems that `detect` would take."""
        rows = []
        for method, other in self.pairs():
            contrast = self.contrast(method, other, *self.primary)
            if detect and contrast.seeds > 1:
                where = {"method": method.name, "against": other.name, "difference": detect}
                for seeds in (contrast.seeds, *(count for count in MORE_SEEDS if count > contrast.seeds)):
                    rows.append(where | {"seeds": seeds, "problems": np.ceil(contrast.problems_needed(detect, seeds))})
        return pd.DataFrame(rows, columns=["method", "against", "difference", "seeds", "problems"])

    def _default_baseline(self) -> Method:
        return next((one for one in self.methods if "GRPO" in (one.kind, one.name)), self.methods[0])

    def _stepped_trials(self) -> list[Trial]:
        return [trial for one in self.methods if one.trained and not one.budgeted for trial in one.trials]

    def _shared_steps(self) -> list[int]:
        return sorted(set.intersection(*(set(trial.steps) for trial in self._stepped_trials())))

    def _shared_step(self, asked: int | None) -> int:
        trials = self._stepped_trials()
        if not trials:
            require(asked is None, "No step can be chosen: these runs only score a model, or end at a token budget.")
            return 0
        shared = self._shared_steps()
        require(bool(shared), "The runs were never validated at the same step. Compare them separately.")
        require(asked in (None, *shared), f"Not every run was validated at step {asked}. They share steps {shared}.")
        if asked is None and any(trial.steps[-1] > shared[-1] for trial in trials):
            shortest = min(trials, key=lambda trial: trial.steps[-1])
            self.notes.append(
                f"Step {shared[-1]} is the last at which every run was validated, though some went on to step "
                f"{max(trial.steps[-1] for trial in trials)}. The shortest is {shortest}."
            )
        return shared[-1] if asked is None else asked

    def _note_unpaired(self) -> None:
        for one, other in self.pairs() if self.pair_seeds else ():
            seeds = [[trial.seed for trial, _ in self.reported[each].readings] for each in (one, other)]
            if seeds[0] != seeds[1] and len({*seeds[0]} & {*seeds[1]}) > 1 and one.trained and other.trained:
                self.notes.append(
                    f"{one.name} has seeds {seeds[0]} and {other.name} {seeds[1]}, so they are not paired."
                )

    def _check_budgets(self) -> None:
        for trial in (trial for method in self.methods if method.budgeted for trial in method.trials):
            if (spent := trial.cost["tokens"][trial.steps[-1]]) < trial.budget:
                self.notes.append(f"{trial} was last validated after {spent:,.0f} of its {trial.budget:,} tokens.")


def _from_finishing(ours: CurvePoint, theirs: CurvePoint, benchmark: str, metric: str) -> float:
    """The part of a difference that the share of finished answers accounts for, at the two sides' mean accuracies."""
    if metric != "pass@1" and not metric.startswith("avg@"):
        return math.nan  # any-correct is not a mean over completions, and a reward is no accuracy
    shares, worths = [], []
    for point in (ours, theirs):
        columns = metric, f"{metric}:finished", f"{metric}:both"
        correct, finished, both = (statistics.mean(point.scores([benchmark], column)) for column in columns)
        shares.append(finished)
        if finished:  # a side that finished nothing has no accuracy among finished answers
            worths.append(both / finished - ((correct - both) / (1 - finished) if finished < 1 else 0.0))
    return (shares[0] - shares[1]) * sum(worths) / len(worths) if worths else 0.0
