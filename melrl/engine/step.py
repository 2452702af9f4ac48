"""What a run has done so far, and what one step reports."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import compress, repeat
from statistics import fmean
from typing import Any, NamedTuple

from melrl.objectives import Plan, Sample
from melrl.records import Completion, Group, Status, Tokens

SUMMARY = ("reward", "right", "finished", "length", "mixed_groups")  # logged for a part of the rollouts too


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
    """`selected` are the groups that `plan` was made of."""

    metrics: Mapping[str, float | None]
    plan: Plan
    selected: Sequence[Group]


def step_result(
    first: Sequence[Group],
    sampled: Sequence[Group],
    selected: Sequence[Group],
    plan: Plan,
    others: Mapping[str, float | None],
    earlier_names: Sequence[str] = (),
) -> StepResult:
    """A step's result. `train/` describes the `first` batch, whatever was selected, so that objectives compare.

    A name of earlier steps that this one lacks is None, since Lightning would repeat its last value.
    """
    metrics: dict[str, float | None] = {f"train/{name}": value for name, value in rollout_metrics(first).items()}
    if metrics:
        of_selected, kept = rollout_metrics(selected), _identities(selected)
        metrics |= {f"train/selected/{name}": of_selected.get(name) for name in SUMMARY}
        metrics["train/dropped"] = fmean(identity not in kept for identity in _identities([*first, *sampled]))
    merged = {**metrics, **others, **plan.metrics}
    values = {name: None if value is None else float(value) for name, value in merged.items()}
    return StepResult(dict.fromkeys(earlier_names) | values, plan, selected)


def rollout_records(
    sampled: Sequence[Group], result: StepResult, decode: Callable[[Tokens], str], limit: int | None
) -> list[dict[str, Any]]:
    """A row for each rollout that was sampled or selected, with its exact prompt and the advantage that it got."""
    kept, known = _identities(result.selected), _identities(sampled)
    groups = [*sampled, *(group for group in result.selected if not _identities([group]) <= known)]
    if limit is not None:  # of what was trained on, if anything was
        groups = sorted(groups, key=lambda group: kept.isdisjoint(_identities([group])))[:limit]
    terms = [term for term in reversed(result.plan.terms) if term.loss.uses_advantage]
    samples = {id(sample.target): sample for term in terms for group in term.samples for sample in group}
    prompt_of = cache(decode)
    return [
        row
        | {
            "group": number,
            "source": group.problem.source,
            "prompt": prompt_of(completion.prompt_tokens),
            "advantage": _mean_advantage(samples.get(id(completion.tokens))),
            "dropped": id(completion.tokens) not in kept,
        }
        for number, group in enumerate(groups)
        for completion, row in zip(group.completions, group.to_records(), strict=True)
    ]


def _identities(groups: Sequence[Group]) -> set[int]:
    """A rollout is known by its very tuple of tokens, which `replace` and `Sample.of` hand on."""
    return {id(completion.tokens) for group in groups for completion in group.completions}


def _mean_advantage(sample: Sample | None) -> float | None:
    if sample is None or not isinstance(sample.advantage, Sequence):
        return None if sample is None else float(sample.advantage)  # type: ignore[arg-type]
    return fmean(compress(sample.advantage, sample.mask or repeat(True))) if sample.length else None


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
