"""Which settings decide what a run learns or how it is scored, and whether a run has changed them on its way."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from melrl.credentials import without_secrets
from melrl.runs.defaults import Defaults, with_defaults

UNKNOWN_HISTORY = "branched from a checkpoint of unknown history"
_REWARD_PLUMBING = r"(\.rewards\.[\w-]+)*\.(workers|memory_mb|concurrency)$"
# These change how a run is computed or watched, not what it learns.
INCIDENTAL = re.compile(
    rf"(ckpt_path|trainer|model\.compute|data\.validation|data\.evaluation|data\.reward{_REWARD_PLUMBING}"
    r"|data\.step_(timeout|concurrency)|model\.sampler\.(url|command|devices|arguments|sleep|concurrency|timeout|folder))(\.|$)"
)
# A file or folder may move, so the model and the problems are told by their fingerprints, and the dtype by what it was.
_TRAINING = re.compile(
    r"seed_everything|dtype|schedule\.|problems\.train\.fingerprint|model\.(?!name$|dtype$)|data\.(?!train(\.|$))"
    rf"|contents\.(?!data\.validation\.)|{UNKNOWN_HISTORY}"
)
_SCORING = re.compile(
    r"evaluation\.max_new_tokens|data\.evaluation\.(samples|temperature|top_p|top_k)|data\.(prompt|environment|tools|max_turns)"
    rf"|data\.reward(?!{_REWARD_PLUMBING})|problems\.validation\.(?!.*\.(name|problems)$)"
    r"|contents\.data\.(reward|environment|tools|validation\.)"
)


def changes(before: Any, after: Any, key: str = "") -> list[str]:
    """Each setting that differs, as "key: old -> new"."""
    if isinstance(before, Mapping) and isinstance(after, Mapping):
        before, after = ({**each, **each.get("init_args", {}), "init_args": None} for each in (before, after))
        keys = {**before, **after}
        return [line for k in keys for line in changes(before.get(k), after.get(k), f"{key}.{k}" if key else k)]
    return [] if before == after else [f"{key}: {before!r:.60} -> {after!r:.60}"]


def config_changes(before: Mapping[str, Any], after: Mapping[str, Any], defaults: Defaults) -> list[str]:
    before, after = (without_secrets(with_defaults(config, defaults)) for config in (before, after))
    ends = [schedule_end(config) for config in (before, after)]
    return changes(before, after) + ([] if None in ends else changes(ends[0], ends[1], "schedule.last_step"))


def schedule_end(config: Mapping[str, Any]) -> int | None:
    """The step at which a decaying learning rate ends, which affects every step. None for a constant rate."""
    model = config.get("model", {})
    schedule = (model.get("init_args", model).get("optimizer") or {}).get("schedule", "constant")
    return None if schedule == "constant" else config["trainer"]["max_steps"]


def key_of(line: str) -> str:
    return line.partition(": ")[0]


def of_training(lines: Iterable[str]) -> list[str]:
    return [line for line in lines if _TRAINING.match(key_of(line)) and not INCIDENTAL.match(key_of(line))]


def of_scoring(lines: Iterable[str]) -> list[str]:
    """The changes that alter validation scores. Dropping a benchmark leaves the others' as they are."""
    dropped = re.compile(r"problems\..* -> None$")
    return [line for line in lines if _SCORING.match(key_of(line)) and not dropped.match(line)]


def training_changes(info: Mapping[str, Any]) -> dict[int, list[str]]:
    """Changes to training, by the step after which they took effect. One undone at the same step is left out."""
    by_key: dict[tuple[int, str], list[str]] = {}
    for entry in info.get("changes", ()):
        for line in of_training(entry["changed"]) if entry["step"] > 0 else ():
            by_key.setdefault((entry["step"], key_of(line)), []).append(line)
    found: dict[int, list[str]] = {}
    for (step, key), lines in by_key.items():
        if len(lines) == 1 or not lines[0].startswith(f"{key}: {lines[-1].rpartition(' -> ')[2]} -> "):
            found.setdefault(step, []).extend(lines)
    return found


def last_outdated_validation(info: Mapping[str, Any], benchmark: str | None = None) -> int:
    """The last step at which a benchmark, by default any, was validated in another way than it is now, or -1."""
    another = re.compile(rf"(problems|contents\.data)\.validation\.(?!{re.escape(benchmark or '')}[.:])")
    steps = (
        entry.get("validated", entry["step"])
        for entry in info.get("changes", ())
        if any(benchmark is None or not another.match(line) for line in of_scoring(entry["changed"]))
    )
    return max(steps, default=-1)
