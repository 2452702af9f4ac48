"""Opening a run's folder: a new one, or an old one rewound to its last checkpoint."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import WandbLogger

from melrl.errors import require
from melrl.runs import Run, layout
from melrl.runs.writer import RunWriter, check_logs, files_in_the_way, new_folder, records_of
from melrl.training import history, internals
from melrl.training.checkpoints import (
    checkpoint_path,
    copy_checkpoint,
    find_checkpoint,
    holds_all_weights,
    policy_state,
    read_checkpoint,
    saved_steps,
    shards,
)
from melrl.training.describe import defaults_of, environment, evaluation_of
from melrl.training.fingerprints import of_code
from melrl.training.module import RunStart
from melrl.training.processes import ranks_of
from melrl.training.typed import PolicyModule, RolloutDataModule, Trainer

logger = logging.getLogger("melrl")


class RunFolder:
    """The folder of one call of a Trainer. Only rank 0 touches it, so the others need no shared file system."""

    path: Path  # once it has begun

    def __init__(self, root: Path | None) -> None:
        self.root = root
        self.writer: RunWriter | None = None

    def open(self, trainer: Trainer, stage: str, ckpt_path: str | None, config: Mapping[str, Any]) -> None:
        """Take the folder and choose the `checkpoint`, before anything is loaded, so that a mistake shows at once."""
        choose = self._open_to_fit if stage == "fit" else self._open_to_score
        ranks = ranks_of(trainer)
        self.checkpoint, self.continuing = ranks.from_first(lambda: choose(ckpt_path))
        scored = {"ckpt_path": str(self.checkpoint.resolve())} if self.checkpoint and stage != "fit" else {}
        self.config = {**config, **scored}
        if self.continuing and self.writer is not None and (run_id := Run(self.writer.path).info.get("wandb_run")):
            for each in _wandb_loggers(trainer):
                internals.continue_wandb_run(each, each.version or run_id)

    def run_start(self, trainer: Trainer, data: RolloutDataModule, place: Callable[[], Path | None]) -> RunStart:
        """What `setup` needs to know of the checkpoint, since Lightning reads that only afterwards."""
        file, ranks = self.checkpoint, ranks_of(trainer)
        data.only_questions = False
        if file is None:
            return RunStart(self.config, None, place)
        checkpoint: dict[str, Any] = ranks.from_first(lambda: read_checkpoint(file) | _NOT_YET)
        data.only_questions = checkpoint.get("only_questions", True)
        policy = checkpoint["policy"] if holds_all_weights(checkpoint) else policy_state(checkpoint)  # read those once
        return RunStart(self.config, policy, place)

    def place(self, trainer: Trainer, module: PolicyModule) -> Path | None:
        """The folder, on rank 0. One that was not given is created as late as it can be."""
        if self.writer is None and trainer.is_global_zero:
            label = type(module.objective).__name__.lower() if trainer.state.fn == "fit" else "validate"
            self.writer = RunWriter(new_folder(label))
        return None if self.writer is None else self.writer.path

    def begin(self, trainer: Trainer, module: PolicyModule) -> None:
        if not self.continuing:  # a new folder starts with scores of its own
            module.counters = replace(module.counters, validated_step=None)
        self.path = module.engine.ranks.from_first(lambda: self._begin(trainer, module))

    def close(self) -> None:
        if self.writer is not None:
            self.writer.close()
            self.writer = None

    def _open_to_fit(self, which: str | None) -> tuple[Path | None, bool]:
        folder = self.root
        require(which != "last" or folder is not None, _NEEDS_FOLDER.format(which))
        file = None if which in (None, "last") else self._checkpoint_file(str(which))
        if folder is not None:
            self.writer = RunWriter(folder)
        if not layout.is_run(folder):
            self._require_no_clash(folder)
            return file, False
        assert folder is not None
        require(
            which is not None,
            f"{folder} already holds a run. Add --ckpt_path=last to resume it, or choose another folder.",
        )
        layout.put_back(folder / layout.CHECKPOINTS)
        run, saved = Run(folder), saved_steps(folder)
        check_logs(run)
        latest = saved[max(saved)] if saved else None
        require(
            file is None or (latest is not None and file.exists() and file.samefile(latest)),
            f"Resuming from {file} would overwrite what {folder} holds. To branch off, give a new "
            "--trainer.default_root_dir.",
        )
        require(
            latest is not None or not any(run.metrics().index > 0),
            f"{folder} holds trained steps but no checkpoint to resume from. Choose another folder.",
        )
        require(
            latest is not None or run.info.get("stage") == "fit" or not run.validation_steps(),
            f"{folder} holds scores and no checkpoint, as `melrl validate` leaves it. Train into another folder.",
        )
        return latest, latest is not None

    def _open_to_score(self, which: str | None) -> tuple[Path | None, bool]:
        """Choose the checkpoint to score. Scores go to a folder of their own, never into the run that is scored."""
        file = None if which is None else self._checkpoint_file(which)
        if self.root is not None and not layout.is_run(self.root):
            self._require_no_clash(self.root)
            self.writer = RunWriter(self.root)
        return file, False

    def _checkpoint_file(self, which: str) -> Path:
        if which in ("last", "best"):
            require(self.root is not None, _NEEDS_FOLDER.format(which))
            return find_checkpoint(self.root, which)  # type: ignore[arg-type]
        path = Path(which).expanduser()
        return find_checkpoint(path, "last") if path.is_dir() and not shards.is_checkpoint(path) else path

    @staticmethod
    def _require_no_clash(folder: Path | None) -> None:
        clashes = [] if folder is None else files_in_the_way(folder)
        require(
            not clashes, f"{folder} already has a {', '.join(clashes)}, which a run would overwrite. Choose another."
        )

    def _begin(self, trainer: Trainer, module: PolicyModule) -> Path:
        step = module.counters.step
        trains = step < trainer.max_steps and not trainer.should_stop
        require(
            trains or self.continuing or not step or trainer.state.fn != "fit",
            f"{self.checkpoint} is at step {step}, after {module.counters.generated_tokens:,} tokens, so this branch "
            "would train nothing. trainer.max_steps and trainer.max_generated_tokens count from step 0: raise them.",
        )
        self.place(trainer, module)
        assert self.writer is not None
        path, info = self.writer.path, _info(trainer, module)
        if layout.is_run(path):
            info |= records_of(Run(path))
        if self.continuing:
            logger.info("Resuming %s from step %d", path, step)
            info |= history.after_resume(Run(path), self.config, info, trainer.datamodule, step, trains)
        else:
            logger.info("Writing to %s", path)
            if self.checkpoint is not None and trainer.state.fn == "fit":
                info |= history.after_branch(self.checkpoint, self.config, info, trainer.datamodule, module.counters)
            elif step == 0 and self.checkpoint is None and trainer.state.fn != "fit":
                scored = f"the adapter {module.adapter} as it is" if module.adapter else "the untrained model"
                logger.warning("No checkpoint is given, so this scores %s. For a run's, add --ckpt_path=last.", scored)
        with layout.naming_the_disk(path):
            self.writer.write_info(info)  # first: it marks the folder as a run
            self.writer.rewind(step if self.continuing else -1)
            if self.checkpoint is not None and not self.continuing and trainer.state.fn == "fit":
                # At once, or a branch that is killed in its first validation would resume as a fresh run.
                copy_checkpoint(self.checkpoint, checkpoint_path(path, step), counters=asdict(module.counters))
            self.writer.write_config(self.config)
        return path


_NOT_YET: dict[str, Any] = {"optimizer_states": [], shards.AVERAGES: {}}
_NEEDS_FOLDER = "--ckpt_path={} needs a run folder: give --trainer.default_root_dir=RUN, or --config RUN/config.yaml."


def _info(trainer: Trainer, module: PolicyModule) -> dict[str, Any]:
    data, policy = trainer.datamodule, module.policy
    weights = {f"model.objective.teachers.{name}": each for name, each in module.teachers.fingerprints.items()}
    weights |= {"model.adapter": policy.adapter_fingerprint, "model.loaded_from": module.loader.origin.fingerprint}
    fingerprints = (
        {key: each for key, each in weights.items() if each} | of_code(module, "model") | of_code(data, "data")
    )
    fingerprints = {
        key: each for key, each in fingerprints.items() if not key.startswith(("data.train.", "data.validation."))
    }
    for number, each in enumerate(data.training_sets):
        fingerprints |= each.fingerprints(f"data.train.{number}")
    for name, each in data.validation_sets.items():
        fingerprints |= each.fingerprints(f"data.validation.{name}")
    return {
        "stage": "fit" if trainer.state.fn == "fit" else "validate",
        **environment(policy.device, trainer.world_size),
        "model": {
            "fingerprint": policy.base_fingerprint,
            "dtype": policy.settings.dtype,
            **policy.settings.compute.budgets(),
            "path": policy.path,
        },
        "data": data.summary(),
        "fingerprints": fingerprints,
        "evaluation": evaluation_of(data),
        "loaded_from": module.loader.origin.path,
        "wandb_run": next((each.version for each in _wandb_loggers(trainer)), None),
        "changes": [],
        "kept_checkpoints": [],
        "defaults": defaults_of(module, data, trainer),
    }


def _wandb_loggers(trainer: Trainer) -> list[WandbLogger]:
    return [each for each in trainer.loggers if isinstance(each, WandbLogger)]
