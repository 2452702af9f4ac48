"""The end of a step, which the callbacks that write it down wait for."""

from lightning.pytorch import Callback

from melrl.errors import Interrupted
from melrl.training.typed import PolicyModule, Trainer


def is_clean_stop(module: PolicyModule, exception: BaseException) -> bool:
    """Whether the weights are those of the last whole step, and every rank is here to save them."""
    engine = module.engine
    failed_cleanly = exception is engine.monitor.failure and engine.ranks.all_raised(exception)
    return failed_cleanly or isinstance(exception, Interrupted)


class StepCallback(Callback):
    """A callback with one more hook, which `melrl.Trainer` calls once a step and its validation are over."""

    def on_step_end(self, trainer: Trainer, module: PolicyModule) -> None:
        """All that the step logged has reached the loggers. A second call for one step must change nothing.

        The loop calls this for the step that a run starts from, and for each later one but the last, which ends below.
        """

    def on_train_end(self, trainer: Trainer, module: PolicyModule) -> None:
        self.on_step_end(trainer, module)

    def teardown(self, trainer: Trainer, module: PolicyModule, stage: str) -> None:
        """End the step of a `validate`, or of a `fit` that had no step left."""
        self.on_step_end(trainer, module)
