"""Whether a model's lessons help it, measured with no training."""

import logging
import math
import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, cast

from melrl import limits
from melrl.config.cli import Configs, parse, to_arguments
from melrl.errors import require, require_at_least
from melrl.objectives import MEL, Replay
from melrl.objectives.base import with_parts
from melrl.report.lessons import LessonReport
from melrl.training.data import RolloutDataModule, Rollouts
from melrl.training.describe import defaults_of
from melrl.training.module import PolicyModule
from melrl.training.processes import ranks_of
from melrl.training.trainer import Trainer
from melrl.workflows.probe.folder import ProbeFolder
from melrl.workflows.probe.trial import ProblemHint, try_lessons

log = logging.getLogger("melrl")
PROBLEMS = 256
_UNUSED = re.compile(
    r"model\.(optimizer|objective\.(base|weight|unaided))|data\.evaluation"
    r"|trainer\.(val_check|checkpoints|logger|callbacks|max_time|max_generated|save_all|enable_checkpointing)"
)


def probe(
    config: Configs,
    out: str | Path,
    *,
    problems: int | None = None,
    attempts: int = 4,
    ckpt_path: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> LessonReport | None:
    """Try each lesson of MEL's next steps against no lesson and another problem's. Calling it again resumes.

    Args:
        config: As for `fit`. Its MEL objective gives the analyst and the replay's prompt.
        out: The probe's folder.
        problems: Training problems to roll out, rounded up to whole steps. By default 256, or the run's if fewer.
        attempts: Replays of each kind for a lesson.
        ckpt_path: A checkpoint to probe, as for `validate`.
        overrides: As for `fit`.

    Returns:
        The report, on rank 0.
    """
    limits.require_within("The probe's attempts", attempts, 1, limits.SAMPLES)
    require_at_least("The probe's problems", 1 if problems is None else problems, 1)
    for key in filter(_UNUSED.match, overrides or {}):
        log.warning("A probe trains and validates nothing, so %s is unused.", key)
    parsed = parse("probe", to_arguments(config, overrides, ckpt_path))
    model, data, trainer = parsed.model, parsed.datamodule, cast(Trainer, parsed.trainer)
    require(data.group_size >= 2, "A probe needs groups with a right and a wrong rollout: raise data.group_size.")
    mel = next((part for part in with_parts(model.objective) if isinstance(part, MEL)), None)
    if mel is None:
        log.warning("The objective is not MEL, so the probe takes MEL's defaults. To change them, make it MEL.")
    elif not isinstance(mel.validator, Replay):
        log.warning("%s has no replay prompt, so the probe takes Replay's.", type(mel.validator).__name__)
    if parsed.config.ckpt_path is None and parsed.run_folder is not None:
        log.warning(
            "No checkpoint is given, so this probes the run's starting model. For its own, add --ckpt_path=last."
        )
    steps = math.ceil((problems or PROBLEMS) / data.problems_per_step)
    steps = steps if problems else min(steps, trainer.max_steps or steps)

    out = Path(out).expanduser()
    settings = trainer.config_of(model, data), defaults_of(model, data, trainer), attempts
    with closing(_Prober(partial(ProbeFolder, out, *settings), mel or MEL(), steps, attempts)) as prober:
        data.steps_to_probe = partial(prober.steps_left, model, data)
        trainer.probe(model, data, parsed.config.ckpt_path, out, setup=prober.open, on_predict_batch_end=prober.take)
        return prober.report() if trainer.is_global_zero else None


class _Prober:
    """Takes each step's rollouts in place of an update, and tries their lessons. Only rank 0 has the folder."""

    def __init__(self, open_folder: Callable[[], ProbeFolder], mel: MEL, steps: int, attempts: int) -> None:
        self._open_folder, self._mel, self._steps, self._attempts = open_folder, mel, steps, attempts
        self._closing = ExitStack()

    def open(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        def take_folder() -> None:
            self._folder = self._closing.enter_context(closing(self._open_folder()))

        ranks_of(trainer).from_first(take_folder)

    def close(self) -> None:
        self._closing.close()

    def steps_left(self, module: PolicyModule, data: RolloutDataModule) -> range:
        """The steps still to probe: those that a run would take next, for at most one pass over its problems."""
        train, checkpoint, self._start = data.summary()["train"], module.trainer.ckpt_path, module.counters.step
        if train["problems"] is not None:  # a curriculum has no end
            self._steps = min(self._steps, math.ceil(train["problems"] / data.problems_per_step))
        self._subject = {"model": module.name, "step": self._start, "train": train["name"], "attempts": self._attempts}
        loaded = {
            "model": {"fingerprint": module.policy.base_fingerprint, "dtype": module.policy.settings.dtype},
            "train": train["fingerprint"],
            "checkpoint": _last_modified(checkpoint),
            "adapter": _last_modified(module.adapter),
            "step": self._start,
        }

        def resume() -> tuple[int, list[ProblemHint]]:
            done = min(self._folder.begin(loaded), self._steps)
            return done, [donor for number in range(done) for donor in _hints(self._folder.batch(number + 1))]

        done, self._hints = module.engine.ranks.from_first(resume)
        if done:
            log.info("Resuming after batch %d of %d", done, self._steps)
        return range(self._start + done + 1, self._start + self._steps + 1)

    def take(self, trainer: Trainer, module: PolicyModule, outputs: Any, rollouts: Rollouts, *_: Any) -> None:
        actor, number = rollouts.actor, rollouts.actor.step - self._start
        batch = try_lessons(self._mel, rollouts.groups, actor, self._attempts, self._hints)
        actor.ranks.from_first(lambda: self._folder.add(number, batch))
        self._hints += _hints(batch)
        log.info("batch %d/%d  mixed groups %d  lessons %d", number, self._steps, batch["mixed"], len(batch["lessons"]))

    def report(self) -> LessonReport:
        report = LessonReport([self._folder.batch(number + 1) for number in range(self._steps)], self._subject)
        report.save(self._folder.path)
        return report


def _last_modified(path: str | Path | None) -> str | None:
    """When weights were saved, which tells them from later ones at the same path without reading them."""
    if path is None or not Path(path).exists():
        return None
    times = [file.stat().st_mtime for file in (Path(path), *Path(path).rglob("*")) if file.is_file()]
    return f"saved {datetime.fromtimestamp(max(times, default=0), UTC):%Y-%m-%d %H:%M:%S}"


def _hints(batch: Mapping[str, Any]) -> list[ProblemHint]:
    return [(lesson["problem_id"], lesson["hint"]) for lesson in batch["lessons"]]
