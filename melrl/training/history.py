"""What a resume or a branch changes, and the changes that a run folder cannot take."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from melrl.engine.step import Counters
from melrl.errors import require
from melrl.runs import Run, layout
from melrl.runs.changes import UNKNOWN_HISTORY, changes, config_changes, key_of, of_scoring, of_training
from melrl.runs.defaults import known_defaults
from melrl.runs.fingerprints import UNKNOWN, conflict, fingerprints
from melrl.training.checkpoints import best_step, saved_steps
from melrl.training.data import RolloutDataModule

logger = logging.getLogger("melrl")

_NOT_WORTH_NAMING = ("trainer.default_root_dir", "trainer.enable_progress_bar")


def after_resume(
    run: Run, config: Mapping[str, Any], info: Mapping[str, Any], data: RolloutDataModule, step: int, trains: bool
) -> dict[str, Any]:
    """What run.json takes over from the earlier start. `trains` is false if the run has no step left."""
    earlier, changed = run.info, _changed(run, config, info, data)
    validated = max((each for each in run.validation_steps() if each <= step), default=-1)
    for name in earlier["data"]["validation"] if validated >= 0 else ():
        keys = (f"problems.validation.{name}.fingerprint", f"contents.data.validation.{name}.columns")
        require(
            not any(key_of(line) in keys for line in changed),
            f"The problems of {name} have changed since {run.path} was validated on them, or its own reward or prompt "
            "has, and one curve cannot hold both. Put the old ones back, or give the source another `name`.",
        )
    unearned = dict.fromkeys(of_training(changed) + of_scoring(changed))
    require(
        trains or step == 0 or not unearned,
        f"{run.path} has no step left, so its results would pass for those of other settings ({'; '.join(unearned)}). "
        "Train in a new folder, raise trainer.max_steps to go on with them, or score with `melrl validate`.",
    )
    inherited = _lineage(earlier, info) | {
        "wandb_run": info["wandb_run"] or earlier.get("wandb_run"),
        "kept_checkpoints": _kept_for_good(run, config, changed),
        "changes": earlier["changes"],
    }
    if not changed:
        return inherited
    logger.warning("Changed since this run last ran: %s", "; ".join(changed))
    if step and of_training(changed):
        logger.warning("Reports will label this run as changed at step %d, and pool it with no other.", step)
    if validated >= 0 and of_scoring(changed):
        logger.warning("Validation changes too, so reports will leave out the scores up to step %d.", validated)
    return inherited | {"changes": [*earlier["changes"], {"step": step, "changed": changed, "validated": validated}]}


def after_branch(
    checkpoint: Path, config: Mapping[str, Any], info: Mapping[str, Any], data: RolloutDataModule, counters: Counters
) -> dict[str, Any]:
    """The parent's changes, and those from it. Its later ones count as made at this step, and so may cancel out."""
    step, parent = counters.step, _parent(checkpoint.resolve(), counters)
    if parent is None:
        return {"changes": [{"step": step, "changed": [f"{UNKNOWN_HISTORY}: {checkpoint.name}"], "validated": -1}]}
    entries: list[Any] = [*parent.info["changes"], {"step": step, "changed": _changed(parent, config, info, data)}]
    changed = [
        {"step": min(step, entry["step"]), "changed": lines, "validated": -1}
        for entry in entries
        if (lines := of_training(entry["changed"]))
    ]
    return _lineage(parent.info, info) | {"changes": changed}


def _parent(checkpoint: Path, counters: Counters) -> Run | None:
    """The run that it lies in, if that run's log confirms it for its own."""
    if not layout.is_run(folder := checkpoint.parent.parent):
        return None
    counts = counters.metrics()
    logged = Run(folder).metrics().reindex([counts.pop("step")], columns=list(counts), fill_value=0)
    return Run(folder) if logged.iloc[0].to_dict() == counts else None


def _lineage(earlier: Mapping[str, Any], info: Mapping[str, Any]) -> dict[str, Any]:
    """The checkpoint that `load_from_checkpoint` gave the first start, of which a later one knows nothing."""
    loaded = {key: each for key, each in fingerprints(earlier).items() if key == "model.loaded_from"}
    return {"loaded_from": earlier.get("loaded_from"), "fingerprints": info["fingerprints"] | loaded}


def _kept_for_good(run: Run, config: Mapping[str, Any], changed: list[str]) -> list[int]:
    """The checkpoints that earlier settings meant to keep, and that the new ones might remove."""
    before, after = (each["trainer"]["checkpoints"] for each in (run.config, config))
    kept = set(run.info.get("kept_checkpoints", ()))
    if after["keep_last"] != -1 and not 0 < before["keep_last"] <= after["keep_last"]:
        kept |= saved_steps(run.path).keys()
    rescored = of_scoring(changed) or any(line.startswith("problems.validation.") for line in changed)
    if before["best_by"] and (rescored or before["best_by"] != after["best_by"]):
        kept.add(best_step(run, before["best_by"]))
    return sorted(kept - {None})


def _changed(run: Run, config: Mapping[str, Any], info: Mapping[str, Any], data: RolloutDataModule) -> list[str]:
    earlier = run.info
    changed = config_changes(run.config, config, known_defaults([info, earlier]))
    changed += changes(earlier["data"], data.summary(reveal=earlier["format_version"] < 3), "problems")
    before, after = fingerprints(earlier), fingerprints(info)
    for key in (key for key in before if key in after):
        if conflict([before[key], after[key]]) or (before[key] == UNKNOWN) != (after[key] == UNKNOWN):
            changed += changes(before[key], after[key], f"contents.{key}")
    changed += changes(earlier["model"]["dtype"], info["model"]["dtype"], "dtype")
    caps = (each["evaluation"]["max_new_tokens"] for each in (earlier, info))
    changed += changes(next(caps), next(caps), "evaluation.max_new_tokens")
    changed += [line for key in ("versions", "hardware") for line in changes(earlier[key], info[key], key)]
    return [line for line in changed if not line.startswith(_NOT_WORTH_NAMING)]
