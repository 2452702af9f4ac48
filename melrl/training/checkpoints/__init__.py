"""Checkpoints: Lightning's, with plain values and tensors only, written atomically, without any frozen weights."""

import logging
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch.plugins.io import TorchCheckpointIO

from melrl.credentials import hidden
from melrl.engine.step import Counters
from melrl.errors import require
from melrl.policy.policy import lora_of
from melrl.ranks import Ranks
from melrl.runs import Run, layout
from melrl.runs.reader import comparable_metrics
from melrl.training.checkpoints import files, shards
from melrl.training.checkpoints.shards import TRAINED
from melrl.training.typed import Trainer

logger = logging.getLogger("melrl")


class AtomicCheckpointIO(TorchCheckpointIO):
    """Only rank 0 reads an adapter, so the others need no shared file system. A URL is left to Lightning."""

    def __init__(self, ranks: Ranks) -> None:
        super().__init__()
        self.ranks = ranks

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        require("policy" in checkpoint, "A module's on_save_checkpoint must call super().on_save_checkpoint.")
        require(
            bool(policy_state(checkpoint)["weights"]), "A hook took the weights out of the checkpoint's state_dict."
        )
        states = checkpoint.get("callbacks", {})
        for key in [key for key, state in states.items() if files.unloadable(files.serialized(state))]:
            logger.warning("The state of %s is not saved: it must hold only plain values and tensors.", key)
            del states[key]
        remote = "://" in str(path) or storage_options is not None
        if holds_all_weights(checkpoint):
            require(not remote, f"A checkpoint of all weights needs a path that is mounted, and {path} is not.")
            shards.write(Path(path), checkpoint, self.ranks)
        elif remote:
            super().save_checkpoint(checkpoint, path, storage_options)
        else:
            files.write(Path(path), checkpoint)

    def load_checkpoint(self, path: str | Path, *_: Any, **__: Any) -> dict[str, Any]:
        if "://" in str(path):
            return super().load_checkpoint(path, weights_only=True)
        return self.ranks.from_first(lambda: read_checkpoint(Path(path)))

    def remove_checkpoint(self, path: str | Path) -> None:
        if "://" in str(path):
            super().remove_checkpoint(path)
        else:
            layout.remove(Path(path))


def install_io(trainer: Trainer, ranks: Ranks) -> None:
    if type(trainer.strategy.checkpoint_io) in (TorchCheckpointIO, AtomicCheckpointIO):  # a user's own stays
        trainer.strategy.checkpoint_io = AtomicCheckpointIO(ranks)


def own_entries(policy: Mapping[str, Any], counters: Counters) -> dict[str, Any]:
    """What melrl adds to Lightning's checkpoint, whose `state_dict` already holds the trained weights."""
    return {"format_version": layout.FORMAT_VERSION, "policy": dict(policy), "counters": asdict(counters)}


def holds_all_weights(checkpoint: Mapping[str, Any]) -> bool:
    return "policy" in checkpoint and lora_of(checkpoint["policy"]) is None


def policy_state(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """What `Policy.restore` takes."""
    saved = checkpoint["state_dict"].items()
    weights = {name.removeprefix(TRAINED): weight for name, weight in saved if name.startswith(TRAINED)}
    reader = {"read": partial(shards.read_weights, checkpoint["shards"])} if "shards" in checkpoint else {}
    return {**checkpoint["policy"], "weights": weights, **reader}


def copy_checkpoint(source: Path, path: Path, **changes: Any) -> None:
    checkpoint = read_checkpoint(source) | changes
    checkpoint["hyper_parameters"] = hidden(checkpoint["hyper_parameters"])  # format 2 wrote secrets down
    if "shards" in checkpoint:
        shards.copy(path, checkpoint)
    else:
        files.write(path, checkpoint)


def read_checkpoint(path: Path) -> dict[str, Any]:
    """In the current format, whichever wrote it. The tensors of a folder's shards are left where they are."""
    contents = shards.read_outline(path) if path.is_dir() else files.read(path)
    require(isinstance(contents, dict) and "format_version" in contents, f"{path} is not a melrl checkpoint.")
    layout.check_format(contents["format_version"], path)
    return _from_format_1(contents, path) if contents["format_version"] == 1 else dict(contents)


def _from_format_1(old: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Format 1 was not Lightning's, and left the module's arguments to the config of its run folder."""
    run, policy = path.resolve().parent.parent, dict(old["policy"])
    adapter = policy.pop("adapter")
    return {
        **own_entries(policy, Counters(**old["counters"])),
        "pytorch-lightning_version": "2.6.6",
        "epoch": 0,
        "global_step": old["counters"]["step"],
        "state_dict": {TRAINED + name: weight for name, weight in adapter.items()},
        "optimizer_states": [old["optimizer"]],
        "lr_schedulers": [{}],
        "callbacks": {},
        "hyper_parameters": Run(run).config["model"] if layout.is_run(run) else {},
        "prompt": old["prompt"],
        "max_new_tokens": old["max_new_tokens"],
    }


def checkpoint_path(folder: Path, step: int) -> Path:
    return layout.step_file(folder / layout.CHECKPOINTS, step, layout.CHECKPOINT_SUFFIX)


def saved_steps(folder: Path) -> dict[int, Path]:
    return layout.step_files(folder / layout.CHECKPOINTS, layout.CHECKPOINT_SUFFIX)


def best_step(run: Run, metric: str, *unsaved: int) -> int | None:
    """Of the saved steps and these, the earliest with the highest score. A resume needs no record of it."""
    scores = comparable_metrics(run).reindex(sorted({*saved_steps(run.path), *unsaved})).get(metric)
    return None if scores is None or scores.isna().all() else int(scores.idxmax())


def find_checkpoint(folder: Path, which: str | int) -> Path:
    """A run's checkpoint: "last", "best", or a step."""
    run, saved = Run(folder), saved_steps(folder)
    require(bool(saved), f"{folder} has no checkpoint.")
    step: int | None
    if which == "last":
        step = max(saved)
    elif which == "best":
        metric = run.config["trainer"]["checkpoints"]["best_by"]
        require(metric is not None, f"{folder} kept no best checkpoint: trainer.checkpoints.best_by was not set.")
        step = best_step(run, metric)
    else:
        step = int(which) if str(which).isdigit() else None
    require(step in saved, f"{folder} has no checkpoint {which!r}. It has last, and steps {list(saved)}.")
    assert step is not None
    return saved[step]
