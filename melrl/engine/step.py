"""What a run has done so far, and what one step reports."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

from melrl.objectives import Plan
from melrl.records import Completion, Group, Status


@dataclass(frozen=True)
class Counters:
    step: int = 0  # whole steps so far
    generated_tokens: int = 0
    trained_tokens: int = 0
    validated_step: int | None = None

    def after_step(self, generated: int, trained: int) -> "Counters":
        tokens = (self.generated_tokens + generated, self.trained_tokens + trained)
        return Counters(self.step + 1, *tokens, self.validated_step)

    def metrics(self) -> dict[str, int]:
        return {"step": self.step, "tokens/generated": self.generated_tokens, "tokens/trained": self.trained_tokens}


class StepResult(NamedTuple):
    metrics: Mapping[str, float | None]
    records: Mapping[str, Sequence[Mapping[str, Any]]]


def step_result(
    rollouts: Sequence[Group], plan: Plan, others: Mapping[str, float | None], earlier_names: Sequence[str] = ()
) -> StepResult:
    """A step's metrics and records. Rollouts count as they were before any selection, so that objectives compare.

    A name of earlier steps that this one lacks is None, since Lightning would repeat its last value.
    """
    metrics = {**{f"train/{name}": value for name, value in rollout_metrics(rollouts).items()}, **others}
    whole = Plan(metrics=metrics) + plan
    values = {name: None if value is None else float(value) for name, value in whole.metrics.items()}
    return StepResult(dict.fromkeys(earlier_names) | values, whole.records)


def rollout_metrics(groups: Sequence[Group]) -> dict[str, float]:
    """Means over the rollouts. That of a reward's part is over those that have it, which in a mixture are not all."""
    completions = [completion for group in groups for completion in group.completions]
    if not completions:
        return {}
    lengths = [completion.length for completion in completions]
    parts = [completion.reward_parts for completion in completions]
    names = dict.fromkeys(name for each in parts for name in each)
    return {
        "reward": fmean(completion.reward for completion in completions),
        **{f"reward/{name}": fmean(each[name] for each in parts if name in each) for name in names},
        "finished": fmean(completion.finished for completion in completions),
        "length": fmean(lengths),
        "entropy": fmean([completion.entropy for completion in completions], lengths),
        "mixed_groups": fmean(group.mixed for group in groups),
        **{str(status): fmean(completion.status is status for completion in completions) for status in Status},
        **_episode_metrics(completions),
    }


def _episode_metrics(completions: Sequence[Completion]) -> dict[str, float]:
    turns = [each.turns for each in completions if each.opening is not None]
    tools = [(each.tool_calls, each.tool_errors) for each in completions if each.tool_calls is not None]
    values = {"turns": turns, "tool_calls": [calls for calls, _ in tools], "tool_errors": [bad for _, bad in tools]}
    return {name: fmean(each) for name, each in values.items() if each}
