"""Lightning's Trainer, with the callbacks of a run folder, and defaults that suit it."""

import inspect
import os
import signal
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any, cast

import lightning.pytorch as lightning
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import Checkpoint, LambdaCallback, ProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.strategies import Strategy

from melrl import limits
from melrl.errors import MelrlError, require, require_at_least
from melrl.report import plot_run
from melrl.runs import Run, layout
from melrl.training import flags, internals, logs, typed
from melrl.training.callbacks.base import StepCallback
from melrl.training.callbacks.limits import JobTimer, TokenBudget
from melrl.training.callbacks.progress import ProgressDisplay, print_summary
from melrl.training.callbacks.recorder import Recorder, RowLogger
from melrl.training.callbacks.saving import Checkpoints, Saver
from melrl.training.callbacks.signals import Signals
from melrl.training.data import RolloutDataModule
from melrl.training.describe import describe, global_seed, run_config
from melrl.training.folder import RunFolder
from melrl.training.module import PolicyModule, RunStart
from melrl.training.optimization import Schedulers
from melrl.training.strategy import ShardedStrategy

# SIGUSR1 is how SLURM warns of a job's end.
STOP_SIGNALS = tuple(getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name))
_LIGHTNINGS_DEFAULTS = {name: each.default for name, each in inspect.signature(lightning.Trainer).parameters.items()}


class Trainer(typed.Trainer):
    def __init__(
        self,
        max_steps: int = 100,
        val_check_interval: int = 10,
        default_root_dir: str | None = None,
        max_generated_tokens: int | None = None,
        checkpoints: Checkpoints = Checkpoints(),
        accelerator: str = "auto",
        devices: int | list[int] | str = 1,
        num_nodes: int = 1,
        strategy: str | Strategy = "auto",
        precision: int | str | None = None,
        logger: Logger | list[Logger] | bool = False,
        callbacks: list[lightning.Callback] | None = None,
        enable_progress_bar: bool = True,
        enable_checkpointing: bool = True,
        max_time: str | None = None,
        deterministic: bool | None = None,
        seed: int | None = None,
        save_all_rollouts: bool = True,
        **others: Any,
    ) -> None:
        """How long to train, where, and what to keep. One step is one batch of rollouts.

        Args:
            max_steps: Steps to train for. Raise it to extend a finished run.
            val_check_interval: Validate every this many steps, and also at step 0 and at the end.
            default_root_dir: The run folder itself. By default, a new one under runs/.
            max_generated_tokens: Also stop once training has generated this many tokens.
            checkpoints: When to save, and what to keep.
            accelerator: auto, cpu or gpu.
            devices: Processes on each machine, or a list of GPUs.
            num_nodes: Machines.
            strategy: auto, ddp, or fsdp to shard the weights over the devices.
            precision: 32-true, bf16-true or bf16-mixed: another way to set model.dtype.
            logger: Lightning loggers to send the metrics to, besides metrics.csv and TensorBoard.
            callbacks: Your own Lightning callbacks. They add to the built-in ones.
            enable_progress_bar: Show progress on standard error.
            enable_checkpointing: Save checkpoints. Without them a run cannot be resumed or exported.
            max_time: Stop after this long, as DD:HH:MM:SS.
            deterministic: Make torch use deterministic kernels, which matters on a GPU.
            seed: Decides the problems, the rollouts and the adapter's start. By default `seed_everything`'s, or 0.
            save_all_rollouts: Write every group of a step to rollouts.jsonl. False keeps two.
            **others: Lightning's other flags. One that cannot work here is refused, with what to use instead.
        """
        default_root_dir = default_root_dir and os.path.expanduser(default_root_dir)
        given = {name: value for name, value in locals().items() if name not in ("self", "seed", "others", "__class__")}
        others = {name: value for name, value in others.items() if value != _LIGHTNINGS_DEFAULTS.get(name, ...)}
        self._settings = describe(given | others) | {"default_root_dir": None}  # a run belongs where its config lies
        self._seed = global_seed() if seed is None else seed
        require_at_least("The seed", self._seed, 0)
        require_at_least("trainer.max_steps", max_steps, 0)
        require_at_least("trainer.val_check_interval", val_check_interval, 1)
        if str(devices).isdigit():
            limits.require_within("trainer.devices", int(str(devices)), 1, limits.DEVICES)
        flags.check_flags(others)
        flags.check_strategy(strategy)
        self._dtype = flags.dtype_of(precision)

        self._folder = RunFolder(None if default_root_dir is None else Path(default_root_dir))
        row = RowLogger(default_root_dir or os.getcwd())
        self._recorder = Recorder(self._folder, row, save_all_rollouts)
        self._display = ProgressDisplay(row, max_generated_tokens)
        theirs = [callbacks] if isinstance(callbacks, lightning.Callback) else list(callbacks or [])
        has_bar = any(isinstance(callback, ProgressBar) for callback in theirs)
        ours: list[lightning.Callback] = [Signals(STOP_SIGNALS), Schedulers()]  # whose refusals precede any write
        if max_generated_tokens is not None:
            require_at_least("trainer.max_generated_tokens", max_generated_tokens, 1)
            ours.append(TokenBudget(max_generated_tokens))
        if not others.get("fast_dev_run"):  # which keeps nothing
            ours += [self._display, self._recorder] if enable_progress_bar and not has_bar else [self._recorder]
            theirs += [Saver(self._folder, checkpoints)] if enable_checkpointing else []
        loggers = [] if isinstance(logger, bool | None) else [logger] if isinstance(logger, Logger) else list(logger)
        others = {"log_every_n_steps": 1, "enable_model_summary": False} | others
        try:
            with logs.quiet_libraries():
                super().__init__(
                    max_steps=max_steps,
                    val_check_interval=val_check_interval,
                    default_root_dir=default_root_dir,
                    accelerator=accelerator,
                    devices=devices,
                    num_nodes=num_nodes,
                    strategy=ShardedStrategy() if strategy == "fsdp" else strategy,
                    logger=[*loggers, row],
                    callbacks=[*ours, *([JobTimer(max_time)] if max_time else []), *theirs],
                    deterministic=deterministic,
                    enable_progress_bar=has_bar,
                    enable_checkpointing=any(isinstance(callback, Checkpoint) for callback in theirs),
                    **others,
                )
        except (MisconfigurationException, ValueError, TypeError, ModuleNotFoundError, RuntimeError) as error:
            raise MelrlError(f"The trainer settings do not fit this machine: {' '.join(str(error).split())}") from error
        flags.check_strategy(self.strategy)  # what "auto" became
        flags.check_launch(self)
        self.fit_loop.epoch_loop = internals.StepLoop(self, self._end_step)

    def fit(  # type: ignore[override]
        self, model: PolicyModule, datamodule: RolloutDataModule, ckpt_path: str | Path | None = None
    ) -> Run:
        """Train, and return the run folder. `ckpt_path` is "last" to resume, or a checkpoint to branch off from."""
        return self._in_run_folder("fit", model, datamodule, ckpt_path)

    def validate(  # type: ignore[override]
        self, model: PolicyModule, datamodule: RolloutDataModule, ckpt_path: str | Path | None = None
    ) -> Run:
        """Score the model, or a checkpoint of it, and return the folder that holds the scores."""
        require(self.limit_val_batches > 0, "trainer.limit_val_batches=0 leaves nothing to validate on.")
        return self._in_run_folder("validate", model, datamodule, ckpt_path)

    def probe(self, model: PolicyModule, data: RolloutDataModule, ckpt_path: Any, out: Path, **hooks: Any) -> None:
        """Run the predict loop with these callback hooks. It loads as `validate` does, and keeps no folder."""
        root, config = self._folder.root, self.config_of(model, data)
        folder = RunFolder(root if layout.is_run(root) else None)
        kept = [each for each in self.callbacks if isinstance(each, Signals | ProgressDisplay)]
        with logs.quiet_libraries(self.is_global_zero), closing(self._display), ExitStack() as stack:
            for name, value in (
                ("callbacks", [*kept, LambdaCallback(**hooks)]),
                ("loggers", []),
            ):  # for this call alone
                stack.callback(setattr, self, name, getattr(self, name))
                setattr(self, name, value)
            self._connect_ranks(model)
            folder.open(self, "predict", ckpt_path and str(ckpt_path), config)
            model.prepare(folder.run_start(self, data, lambda: out), afresh=False)
            checkpoint = folder.checkpoint and folder.checkpoint.absolute()
            super().predict(model, datamodule=data, ckpt_path=checkpoint, return_predictions=False)

    def config_of(self, model: PolicyModule, data: RolloutDataModule) -> dict[str, Any]:
        """What config.yaml will hold. `precision` becomes the model's dtype."""
        if self._dtype is not None:
            agrees = model.base_dtype in ("auto", self._dtype)
            require(agrees, f"trainer.precision means {self._dtype}, but model.dtype is {model.base_dtype}.")
            model.base_dtype = self._dtype
        return run_config(model, data, self._seed) | {"trainer": self._settings}

    def _end_step(self) -> None:
        """Show, record and save the step, in the callbacks' order."""
        for callback in self.callbacks:
            if isinstance(callback, StepCallback):
                callback.on_step_end(self, self.lightning_module)

    def _connect_ranks(self, model: PolicyModule) -> None:
        self.strategy.connect(model)
        if self.strategy.launcher is None:
            self.strategy.setup_environment()
        else:
            self.strategy.launcher.launch(self.strategy.setup_environment)

    def _in_run_folder(self, stage: str, model: PolicyModule, data: RolloutDataModule, ckpt_path: Any) -> Run:
        """Run Lightning's `stage` in the run folder. Returns None under fast_dev_run, or on a node that has none."""
        folder, config, checkpoint = self._folder, self.config_of(model, data), None
        trial = self.fast_dev_run
        require(not (trial and ckpt_path), "trainer.fast_dev_run opens no run folder: leave out ckpt_path.")
        with logs.quiet_libraries(self.is_global_zero), ExitStack() as stack:
            for part in (folder, self._recorder, self._display):
                stack.callback(part.close)
            if trial:
                model.prepare(RunStart(config), afresh=stage == "fit")
            else:
                self._connect_ranks(model)  # now, since only rank 0 knows whether there is a checkpoint
                folder.open(self, stage, ckpt_path and str(ckpt_path), config)
                checkpoint = folder.checkpoint and folder.checkpoint.absolute()
                model.prepare(folder.run_start(self, data, partial(folder.place, self, model)), afresh=stage == "fit")
            if stage == "fit":
                super().fit(model, datamodule=data, ckpt_path=checkpoint)
            else:
                super().validate(model, datamodule=data, ckpt_path=checkpoint, verbose=bool(trial))
        run = Run(folder.path) if not trial and layout.is_run(folder.path) else None
        if run is not None and self.is_global_zero:
            if stage == "fit":
                plot_run(run, run.path / layout.CURVES)
            print_summary(run)
        return cast(Run, run)
