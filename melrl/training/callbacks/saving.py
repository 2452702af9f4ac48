"""The run folder's checkpoints: when one is saved, and which are kept."""

import logging
import shlex
import shutil
from dataclasses import dataclass

from lightning.pytorch.callbacks import Checkpoint

from melrl.errors import require, require_at_least
from melrl.objectives.base import teachers_of
from melrl.runs import Run, layout
from melrl.training import checkpoints
from melrl.training.callbacks.base import StepCallback, is_clean_stop
from melrl.training.callbacks.validation import score_names
from melrl.training.folder import RunFolder
from melrl.training.typed import PolicyModule, Trainer

logger = logging.getLogger("melrl")

BYTES_PER_WEIGHT = 12  # in fp32, with Adam's two moments


@dataclass(frozen=True)
class Checkpoints:
    """When to save, besides the first and the last step, and the last whole one after a signal or a failed reward.

    Attributes:
        every: Save after every this many steps.
        keep_last: How many of the latest to keep. -1 keeps all.
        best_by: Also keep the step where this validation metric is highest, such as val/average/pass@1.
    """

    every: int = 5
    keep_last: int = 2
    best_by: str | None = None

    def __post_init__(self) -> None:
        require_at_least("trainer.checkpoints.every", self.every, 1)
        require(self.keep_last >= 1 or self.keep_last == -1, "trainer.checkpoints.keep_last must be at least 1, or -1.")

    def most_on_disk(self, steps: int) -> int:
        """How many checkpoints lie on disk at the peak. An old one is removed only when the next is whole."""
        saved = 1 + -(-max(0, steps) // self.every)
        return (saved if self.keep_last == -1 else min(saved, self.keep_last + 1)) + (self.best_by is not None)


class Saver(StepCallback, Checkpoint):
    """Saves the run's checkpoints. Lightning runs it last, so none is ahead of the logs or of a callback's state."""

    def __init__(self, folder: RunFolder, settings: Checkpoints) -> None:
        self.folder = folder
        self.settings = settings
        self._first_step: int | None = None  # of a fit that has begun

    def setup(self, trainer: Trainer, module: PolicyModule, stage: str) -> None:
        self._first_step = None
        if stage == "fit" and self.settings.best_by is not None:
            names = score_names(trainer.datamodule)
            require(self.settings.best_by in names, f"trainer.checkpoints.best_by must be one of {names}.")

    def on_fit_start(self, trainer: Trainer, module: PolicyModule) -> None:
        self._first_step = module.counters.step
        self._saved = module.counters if self.folder.continuing else None
        if module.policy.trains_all_weights and module.policy.sharded:
            unseen = f"Each rank writes into {self.folder.path}, and not all see it. Use a shared file system."
            module.engine.ranks.gather(lambda: require(layout.is_run(self.folder.path), unseen))
        if trainer.is_global_zero:
            self._warn_of_a_small_disk(trainer, module)

    def _warn_of_a_small_disk(self, trainer: Trainer, module: PolicyModule) -> None:
        averages = len({each.rate for each in teachers_of(module.objective) if each.model == "average"})
        size = (BYTES_PER_WEIGHT + 4 * averages) * sum(weight.numel() for weight in module.policy.parameters.values())
        count = self.settings.most_on_disk(trainer.max_steps - module.counters.step)
        replaced = (self.folder.path / layout.CHECKPOINTS).rglob("*") if self.settings.keep_last > 0 else ()
        room = shutil.disk_usage(self.folder.path).free + sum(path.stat().st_size for path in replaced)
        if count * size > room:
            logger.warning(
                "The disk has %.3g GB for checkpoints, and needs %.3g GB for %d at once. Lower "
                "trainer.checkpoints.keep_last, or choose another trainer.default_root_dir.",
                *(room / 1e9, count * size / 1e9, count),
            )

    def on_step_end(self, trainer: Trainer, module: PolicyModule) -> None:
        step = module.counters.step
        self._save(trainer, module, due=step % self.settings.every == 0 or step == self._first_step)

    def on_train_end(self, trainer: Trainer, module: PolicyModule) -> None:
        self._save(trainer, module, due=True)

    def teardown(self, trainer: Trainer, module: PolicyModule, stage: str) -> None:
        if self._first_step is not None:
            self._save(trainer, module, due=True)

    def on_exception(self, trainer: Trainer, module: PolicyModule, exception: BaseException) -> None:
        if is_clean_stop(module, exception) and self._first_step is not None:
            self._save(trainer, module, due=True)
            logger.warning(
                "Interrupted, and saved at step %d. Resume with:\n  melrl fit --config %s --ckpt_path=last",
                module.counters.step,
                shlex.quote(str(self.folder.path / layout.CONFIG)),
            )

    def _save(self, trainer: Trainer, module: PolicyModule, due: bool) -> None:
        counters, folder, metric = module.counters, self.folder.path, self.settings.best_by
        if counters == self._saved or not (due or counters.validated_step == counters.step):
            return
        best = metric and module.engine.ranks.from_first(
            lambda: checkpoints.best_step(Run(folder), metric, counters.step)
        )
        if due or best == counters.step:
            trainer.save_checkpoint(checkpoints.checkpoint_path(folder, counters.step), weights_only=False)
            self._saved = counters
            if trainer.is_global_zero and self.settings.keep_last > 0:
                kept = {best, *Run(folder).info["kept_checkpoints"]}
                for step, old in list(checkpoints.saved_steps(folder).items())[: -self.settings.keep_last]:
                    if step not in kept:
                        layout.remove(old)
