"""The end of a step, which the callbacks that write it down wait for."""

from typing import Any

from lightning.pytorch import Callback

from melrl.engine.monitor import Interrupted


def is_clean_stop(module: Any, exception: BaseException) -> bool:
    """Whether the weights are those of the last whole step, and every rank is here to save them."""
    failed_cleanly = exception is module.monitor.failure and module.ranks.all_raised(exception)
    return failed_cleanly or isinstance(exception, Interrupted)


class StepCallback(Callback):
    """Lightning has no hook after both a step and its validation. This one may be called twice for one step."""

    def on_step_end(self, trainer: Any, module: Any) -> None:
        """Also for the step that a run starts from. All that the step logged has reached the loggers."""

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self.on_step_end(trainer, module)

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        """For `validate`, and for a `fit` that had no step left."""
        self.on_step_end(trainer, module)


def end_step(trainer: Any) -> None:
    """The DataModule calls this when Lightning asks it for the next step's batch."""
    for callback in trainer.callbacks:
        if isinstance(callback, StepCallback):
            callback.on_step_end(trainer, trainer.lightning_module)
