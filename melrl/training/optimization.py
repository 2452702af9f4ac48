"""Manual optimisation that still uses whatever `configure_optimizers` returns, and fires Lightning's hooks."""

import logging
from typing import Any

from lightning.pytorch import Callback
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from melrl.engine.settings import Optimization
from melrl.errors import require
from melrl.training.typed import PolicyModule, Trainer

logger = logging.getLogger("melrl")


def backward(module: PolicyModule, loss: Tensor) -> None:
    """Run `manual_backward` without its DDP part, which would hang on ranks with unequal numbers of micro-batches."""
    precision = module.trainer.precision_plugin
    precision.backward(precision.pre_backward(loss, module), module, None)
    precision.post_backward(loss, module)


def step(module: PolicyModule, last: bool) -> None:
    """One update. Lightning counts each step of a wrapped optimiser, so only a step's very last call is wrapped."""
    trainer, wrapped = module.trainer, module.optimizers()
    wrapped = wrapped if isinstance(wrapped, list) else [wrapped]
    for optimizer in wrapped:
        # torch's clipping by value fails where there is no gradient, as in a step with nothing to learn from.
        if any(weight.grad is not None for group in optimizer.param_groups for weight in group["params"]):
            module.configure_gradient_clipping(
                optimizer.optimizer, gradient_clip_val=None, gradient_clip_algorithm=None
            )
        if last and optimizer is wrapped[-1]:
            optimizer.step()
        else:
            trainer.strategy.optimizer_step(optimizer.optimizer, lambda: None)
    for plain in trainer.optimizers:
        for callback in trainer.callbacks:
            callback.on_before_zero_grad(trainer, module, plain)
        module.on_before_zero_grad(plain)
        module.optimizer_zero_grad(trainer.current_epoch, trainer.fit_loop.batch_idx, plain)
    module.zero_grad()  # also of weights that no optimiser holds, which would add up in the gradient's norm


def step_schedulers(module: PolicyModule) -> None:
    """Step the schedulers that are due: those on a val/ metric after a validation, and the others after a step."""
    trainer = module.trainer
    for config in trainer.lr_scheduler_configs:
        monitor = getattr(config.scheduler, "monitor", "")
        if monitor.startswith("val/") == trainer.validating and module.counters.step % config.frequency == 0:
            metrics = trainer.callback_metrics
            require(not monitor or monitor in metrics, f"The scheduler monitors {monitor}, which was not logged.")
            module.lr_scheduler_step(config.scheduler, metrics.get(monitor))


class Schedulers(Callback):
    """Fits the schedulers to a run that has steps and no epochs."""

    def setup(self, trainer: Trainer, module: PolicyModule, stage: str) -> None:
        self._saved: Any = None  # model.optimizer in the checkpoint

    def on_load_checkpoint(self, trainer: Trainer, module: PolicyModule, checkpoint: dict[str, Any]) -> None:
        self._saved = checkpoint["hyper_parameters"].get("optimizer")

    def on_fit_start(self, trainer: Trainer, module: PolicyModule) -> None:
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        for config in trainer.lr_scheduler_configs:
            config.interval = "step"  # LearningRateMonitor logs by it
        require(
            all(hasattr(each, "monitor") for each in schedulers if isinstance(each, ReduceLROnPlateau)),
            "Lightning drops a scheduler's `monitor` key under manual optimisation. Use "
            "lightning.pytorch.cli.ReduceLROnPlateau(optimizer, monitor=...).",
        )
        if any(isinstance(each, Schedule) for each in schedulers):
            return
        rate = self._saved and self._saved["learning_rate"]
        require(
            rate in (None, module.optimizer.learning_rate),
            f"A subclass's optimiser is restored whole, so a new learning rate would have no effect. Keep {rate}, or "
            "start a new run from load_from_checkpoint.",
        )
        if module.optimizer.warmup_steps or module.optimizer.schedule != "constant":
            logger.warning("configure_optimizers replaces model.optimizer.schedule and warmup_steps: they are unused.")

    def on_validation_end(self, trainer: Trainer, module: PolicyModule) -> None:
        step_schedulers(module)


class Schedule(LRScheduler):
    """`model.optimizer`'s rate. It is a function of the step, so settings that change at a resume take effect."""

    def __init__(self, optimizer: Optimizer, settings: Optimization, max_steps: int, done: int) -> None:
        require(
            settings.schedule == "constant" or max_steps >= 0,
            f"model.optimizer.schedule={settings.schedule} needs trainer.max_steps, where it ends.",
        )
        self.settings, self.max_steps, self.done = settings, max_steps, done
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        rate = self.settings.rate_at(self.done + self.last_epoch + 1, self.max_steps)
        return [rate] * len(self.optimizer.param_groups)

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Apply the current settings, since Lightning has just restored the checkpoint's into the optimiser."""
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            group.update(lr=rate, betas=self.settings.betas, weight_decay=self.settings.weight_decay)
