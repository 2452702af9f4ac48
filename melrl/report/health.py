"""Checks on a run's logged metrics. Each names a fault, its likely cause, and the setting to try."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import pandas as pd

from melrl.runs import Run
from melrl.runs.reader import comparable_metrics

WINDOW = 3  # steps that a metric is averaged over, since one step's problems may be unusual
STALLED_STEPS = 5
LONG_WINDOW = 10  # for what a healthy run also shows now and then


class Finding(NamedTuple):
    check: str
    step: int  # the first at which it held
    text: str


def findings_of(run: Run) -> list[Finding]:
    benchmarks = run.info.get("data", {}).get("validation") or {}
    return findings(comparable_metrics(run), {name: each["problems"] for name, each in benchmarks.items()})


def findings(metrics: pd.DataFrame, benchmarks: Mapping[str, int]) -> list[Finding]:
    """What has gone wrong so far, in order. `benchmarks` gives each one's number of problems.

    A finding depends only on the steps up to its own, so a later step neither changes nor repeats it.
    """
    names = ("reward", "right", "length", "turns", "finished", "entropy", "mixed_groups", "grad_norm", "kl")
    train = metrics.reindex(columns=[f"train/{name}" for name in names]).set_axis(names, axis="columns")
    train = train[train.index > 0].astype(float)
    found = [*_of_rollouts(train), *_of_stalling(train), *_of_validation(metrics, benchmarks)]
    return sorted(found, key=lambda finding: finding.step)


def _first(holds: pd.Series) -> list[int]:
    return [int(step) for step in holds.index[holds][:1]]


def _of_rollouts(train: pd.DataFrame) -> Iterator[Finding]:
    now = train.rolling(WINDOW).mean()
    peak = now.cummax()
    reward_at_best = now["reward"].where(now["right"] == peak["right"]).ffill()
    fell = peak["right"] - now["right"] >= (peak["right"] / 2).clip(0.1, 0.25)
    for step in _first(fell & (now["reward"] > reward_at_best)):
        yield Finding(
            "reward",
            step,
            f"The reward has risen while the share right fell from {peak['right'][step]:.0%} to "
            f"{now['right'][step]:.0%}, so it pays for something else, such as shortness or a format. See which "
            "train/reward/<name> rose, and lower its weight.",
        )
    is_empty = now["length"] / now["turns"].fillna(1) < 1.5  # an end token, and hardly ever more
    for step in _first((is_empty & (now["right"] < 0.5)) | (fell & (now["length"] < peak["length"] / 5))):
        yield Finding(
            "short",
            step,
            f"Replies have shrunk to {now['length'][step]:.1f} tokens, and {now['right'][step]:.0%} are right. Saying "
            "nothing may score above trying: weaken any length penalty, or lower model.optimizer.learning_rate.",
        )
    always_capped = train["finished"].rolling(LONG_WINDOW).max() < 0.5
    for step in _first((now["finished"] < 0.5) & (peak["finished"] - now["finished"] >= 0.25) | always_capped):
        yield Finding(
            "capped",
            step,
            f"Replies crowd the length cap: only {now['finished'][step]:.0%} finish, and a cut-off one is not right. "
            "Raise data.max_new_tokens. If they repeat themselves, lower model.optimizer.learning_rate.",
        )
    seldom_mixed = train["mixed_groups"].rolling(LONG_WINDOW).mean() < 0.15
    is_certain = (now["entropy"] < (peak["entropy"] / 10).clip(upper=0.05)) & seldom_mixed
    for step in _first(is_certain & (now["right"] < 0.8)):  # a task that is solved leaves nothing to explore
        yield Finding(
            "entropy",
            step,
            f"Entropy has collapsed from {peak['entropy'][step]:.2f} to {now['entropy'][step]:.2g} nats, so a group's "
            "rollouts are alike and nothing new is tried. Lower model.optimizer.learning_rate, raise data.temperature, "
            "or give the objective a kl_weight.",
        )


def _of_stalling(train: pd.DataFrame) -> Iterator[Finding]:
    only_kl = train["kl"].notna() & (train["mixed_groups"] == 0) & (train["reward"] == train["right"])
    idle = ((train["grad_norm"] == 0) | only_kl).rolling(STALLED_STEPS).sum() == STALLED_STEPS
    for step in _first(idle):
        advice = (
            "Try harder problems, or a higher data.temperature."
            if train["right"][step] > 0
            else "If train/finished is low, raise data.max_new_tokens. If train/no_answer is high, try another "
            "data.reward.answer_format. Otherwise try easier problems, a larger model or a larger data.group_size."
        )
        lack = "No group has had both a right and a wrong rollout"
        lack = lack if train["mixed_groups"][step] == 0 else "The gradient has been zero"
        yield Finding("stalled", step, f"{lack} for {STALLED_STEPS} steps, so there is nothing to learn from. {advice}")


def _of_validation(metrics: pd.DataFrame, benchmarks: Mapping[str, int]) -> list[Finding]:
    """The first benchmark to fall by 15 points, and by three standard errors of a difference."""
    found = []
    for name, problems in benchmarks.items():
        scores = metrics.reindex(columns=[f"val/{name}/pass@1"]).iloc[:, 0].dropna().astype(float)
        best = scores.cummax()
        error = ((best * (1 - best) + scores * (1 - scores)) / problems) ** 0.5
        for step in _first((best - scores > (3 * error).clip(lower=0.15)) & ((best - scores) * problems > 3)):
            text = (
                f"Pass@1 on {name} has fallen from {best[step]:.1%} at step {scores.loc[:step].idxmax()} to "
                f"{scores[step]:.1%}. Read the problems that were lost, lower model.optimizer.learning_rate, and keep "
                "the best step with trainer.checkpoints.best_by."
            )
            found.append(Finding("validation", step, text))
    return sorted(found, key=lambda finding: finding.step)[:1]
