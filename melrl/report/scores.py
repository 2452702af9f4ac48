"""A run as the report sees it: its settings, its log, and a score for each problem from its saved completions."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from melrl.credentials import without_secrets
from melrl.errors import require
from melrl.runs import Run
from melrl.runs.changes import INCIDENTAL, last_outdated_validation, training_changes
from melrl.runs.defaults import Defaults, with_defaults
from melrl.runs.fingerprints import IN_PYTHON, NAMELESS, UNKNOWN, conflict, fingerprints, python_of

AVERAGE = "Average"
REWARD = "reward"  # the one score that is no share
UNSET = "unset"
CURVE = ":curve"
_SETS = ("data.train", "data.validation")


class Trial:
    """A snapshot of one run, so that a run still in training looks the same to every part of a report."""

    def __init__(self, run: Run, defaults: Defaults) -> None:
        self.run = run
        self.config, self.info = without_secrets(with_defaults(run.config, defaults)), run.info
        self.fingerprints = fingerprints(self.info)
        asked = with_defaults(self.info.get("evaluation") or {}, defaults, "data.evaluation")
        self._evaluation = asked | {"prompt": with_defaults(asked.get("prompt"), defaults, "data.prompt")}
        self.seed = self.config.get("seed_everything")
        self.budget = (self.config.get("trainer") or {}).get("max_generated_tokens")
        self.benchmarks: dict[str, Any] = self.info.get("data", {}).get("validation") or {}
        self.metrics = run.metrics()
        # A step's completions are saved before its row, which holds the tokens and the time.
        self.outdated, self.changes = last_outdated_validation(self.info), training_changes(self.info)
        self.steps = [step for step in run.validation_steps() if step in self.metrics.index and step > self.outdated]
        spent = self.metrics.reindex(columns=["tokens/generated", "time/step"])
        self.cost = pd.DataFrame({"tokens": spent["tokens/generated"], "time": spent["time/step"].fillna(0).cumsum()})
        # A scored checkpoint stands at its own step, though nothing was trained here.
        self.trained = any(self.steps) and bool(spent["time/step"].notna().any())
        self._scores: dict[int, dict[str, pd.DataFrame]] = {}

    def __str__(self) -> str:
        return str(self.run.path)

    @property
    def data_order(self) -> tuple[Any, Any]:
        """The training set and batch size, which with the seed decide each step's problems.

        A scored checkpoint knows its training set by name only.
        """
        data = self.config.get("data") or {}
        data = data.get("init_args", data)
        train = self.info.get("data", {}).get("train") or {}
        return train.get("fingerprint", data.get("train")), data.get("problems_per_step")

    def evaluation(self, by_reward: bool) -> dict[str, Any]:
        return scoring(self._evaluation, by_reward)

    def graders(self, benchmarks: Sequence[str], by_reward: bool) -> dict[str, str]:
        """The fingerprints of the code and the columns that its scores on these benchmarks come from."""
        reward, _ = _scoring_reward(self._evaluation.get("reward") or {}, by_reward)
        others = ["data.environment.", "data.tools.", *map("data.validation.{}.".format, benchmarks)]
        starts = {f"data.{reward}.": "data.reward."} | {key: key for key in others}
        return {
            f"{key}.".replace(start, name, 1).rstrip("."): each
            for start, name in starts.items()
            for key, each in self.fingerprints.items()
            if f"{key}.".startswith(start)
        }

    def scores(self, step: int, benchmark: str) -> pd.DataFrame:
        """One row a problem, in the order of their ids."""
        if step not in self._scores:
            completions = self.run.validation(step)
            groups = completions.groupby("benchmark") if len(completions) else []
            self._scores[step] = {name: _by_problem(rows) for name, rows in groups}
        require(benchmark in self._scores[step], f"{self} has no completions for {benchmark} at step {step}.")
        return self._scores[step][benchmark]


def scoring(evaluation: Mapping[str, Any], by_reward: bool) -> dict[str, Any]:
    """The settings that scores depend on. Rewards that do not decide correctness count only `by_reward`."""
    _, reward = _scoring_reward(evaluation.get("reward") or {}, by_reward)
    flat = flatten(without_secrets({**evaluation, "reward": reward}))
    return {key: value for key, value in flat.items() if not INCIDENTAL.match(f"data.{key}")}


def _scoring_reward(reward: Mapping[str, Any], by_reward: bool, key: str = "reward") -> tuple[str, Mapping[str, Any]]:
    """The reward that scores come from, with its dotted key."""
    if by_reward or reward.get("class_path") != "melrl.rewards.WeightedReward":
        return key, reward
    name = reward["init_args"]["correct_by"]
    return _scoring_reward(reward["init_args"]["rewards"][name], by_reward, f"{key}.rewards.{name}")


def unidentified(trials: Sequence[Trial]) -> list[str]:
    """The settings of which nothing can show whether they are the same in these runs."""
    if len(set(trials)) == 1:
        return []
    found = {key for trial in trials for key, each in trial.fingerprints.items() if each == UNKNOWN}
    # A name proves nothing of these, so they need fingerprints that compare.
    pythons = {python_of(each) for trial in trials for each in trial.fingerprints.values() if each} - {""}
    for trial in (trial for trial in trials if len(pythons) > 1 or "fingerprints" not in trial.info):
        for key, value in flatten({name: trial.config.get(name) for name in ("model", "data")}).items():
            # Rows in memory have a fingerprint of their own.
            items = value if isinstance(value, list) else [value]
            if any(NAMELESS.search(str(each)) for each in items if not (key in _SETS and each == IN_PYTHON)):
                found.add(key)
    return sorted(found)


def _by_problem(completions: pd.DataFrame) -> pd.DataFrame:
    grades = completions[["correct", "finished", "reward"]].astype(float)
    grades["both"] = grades["correct"] * grades["finished"]
    is_greedy = completions["sample"].isna()
    greedy, sampled = (grades[rows].groupby(completions["problem_id"][rows]) for rows in (is_greedy, ~is_greedy))
    decodings = {"pass@1": greedy.mean()}
    any_correct = {}
    if not is_greedy.all():
        k = completions["sample"].nunique()
        decodings[f"avg@{k}"] = sampled.mean()
        if k > 1:  # pass@1 is the greedy score
            any_correct[f"pass@{k}"] = sampled["correct"].max()
    return pd.DataFrame(
        {metric: means["correct"] for metric, means in decodings.items()}
        | any_correct
        | {REWARD: greedy["reward"].mean()}
        | {f"{metric}:{part}": means[part] for metric, means in decodings.items() for part in ("finished", "both")}
    )


@dataclass(frozen=True)
class CurvePoint:
    """A method at one moment: each of its runs with the step at which it is read."""

    readings: tuple[tuple[Trial, int], ...]
    curve: Sequence[Sequence[int]] = ()  # for each run, steps to average over in place of that one

    def over_curve(self, shared: Collection[int] | None) -> "CurvePoint":
        """The mean of the validations up to here, or of the `shared` ones. Step 0 says nothing of a method."""
        steps = [
            [step for step in trial.steps if 0 < step <= last and (shared is None or step in shared)] or [last]
            for trial, last in self.readings
        ]
        return CurvePoint(self.readings, steps)

    def pairs_with(self, other: "CurvePoint") -> bool:
        """Whether the two were trained with the same seeds, run for run, and so on the same problems."""
        ours, theirs = ([(trial.seed, trial.data_order) for trial, _ in each.readings] for each in (self, other))
        moved = all(step > 0 for _, step in (*self.readings, *other.readings))
        return moved and ours == theirs and len({seed for seed, _ in ours}) == len(ours) > 1

    def scores(self, benchmarks: Sequence[str], column: str) -> list[np.ndarray]:
        """One (seeds, problems) array a benchmark."""
        curve = self.curve or [[step] for _, step in self.readings]
        runs = [(trial, steps) for (trial, _), steps in zip(self.readings, curve, strict=True)]
        return [
            np.stack([np.mean([trial.scores(step, name)[column] for step in steps], axis=0) for trial, steps in runs])
            for name in benchmarks
        ]

    def position(self) -> dict[str, float]:
        """Where the point lies on each x axis, as the mean over its runs."""
        cost = pd.DataFrame([trial.cost.loc[step] for trial, step in self.readings]).mean()
        step = sum(step for _, step in self.readings) / len(self.readings)
        return {"step": int(step) if step.is_integer() else step, "seeds": len(self.readings), **cost}


class Primary(NamedTuple):
    """The score that gets the verdict, as `[BENCHMARK/]METRIC[:curve]` names it."""

    benchmark: str
    metric: str
    over_curve: bool

    @classmethod
    def parse(cls, text: str) -> "Primary":
        benchmark, _, metric = text.rpartition("/")
        metric = metric.lower()
        return cls(benchmark or AVERAGE, metric.removesuffix(CURVE), metric.endswith(CURVE))


def shared_benchmarks(trials: Sequence[Trial], notes: list[str], by_reward: bool) -> list[str]:
    """The benchmarks that every run has. Refuses runs that were asked other problems, or in another way."""
    first = trials[0]
    shared = [name for name in first.benchmarks if all(name in trial.benchmarks for trial in trials)]
    advice = "Compare them separately, or score them all in one way with `melrl validate`."
    listing = "; ".join(f"{trial} has {', '.join(trial.benchmarks)}" for trial in trials)
    require(bool(shared), f"The runs share no benchmark, so they cannot be paired: {listing}. {advice}")
    require(AVERAGE not in shared, f"A benchmark is named {AVERAGE}, like the mean over benchmarks. Rename it.")
    if others := sorted({name for trial in trials for name in trial.benchmarks} - set(shared)):
        notes.append(f"Not every run was validated on {', '.join(others)}: left out, also from the {AVERAGE}.")

    for trial in trials:
        refusal = f"{first} and {trial} cannot be pooled or paired"
        settings = [one.evaluation(by_reward) for one in (first, trial)]
        changes = [
            f"{key} is {' against '.join(repr(one.get(key, UNSET)) for one in settings)}" for key in differing(settings)
        ]
        graders = [one.graders(shared, by_reward) for one in trials[: trials.index(trial) + 1]]
        changes += [f"{key} has other contents" for key in graders[-1] if conflict(one.get(key) for one in graders)]
        require(not changes, f"{refusal}: their validation settings differ ({'; '.join(changes)}). {advice}")
        for name in shared:
            sets = [one.benchmarks[name] for one in (first, trial)]
            sizes = " against ".join(f"{one['problems']} with fingerprint {one['fingerprint']}" for one in sets)
            same = sets[0]["fingerprint"] == sets[1]["fingerprint"]
            require(same, f"{refusal}: their {name} problems differ ({sizes}). {advice}")
            expected = first.scores(first.steps[0], name)
            for step in trial.steps:
                found = trial.scores(step, name)
                require(
                    found.index.equals(expected.index)
                    and found.columns.equals(expected.columns)
                    and not found.isna().any(axis=None),
                    f"The {name} completions of {trial} at step {step} do not cover the same problems and samples as "
                    f"those of {first} at step {first.steps[0]}, so they cannot be paired. {advice}",
                )
    return shared


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Dotted keys as they are typed on the command line, where a class stands for its `class_path`."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        name = prefix if key in ("class_path", "init_args") else f"{prefix}.{key}".removeprefix(".")
        if isinstance(value, Mapping):
            flat |= flatten(value, name)
        elif value is not None:
            flat[name] = value
    return flat


def differing(settings: Sequence[Mapping[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for one in settings for key in one)
    return [key for key in keys if any(one.get(key) != settings[0].get(key) for one in settings)]


def format_setting(value: Any) -> str:
    return " ".join(value.split()) if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)
