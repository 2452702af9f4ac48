"""Stopping the sampler, however a run ends."""

from lightning.pytorch import Callback

from melrl.training.typed import PolicyModule, Trainer


class SamplerStop(Callback):
    def teardown(self, trainer: Trainer, module: PolicyModule, stage: str) -> None:
        module.engine.stop()

    def on_exception(self, trainer: Trainer, module: PolicyModule, exception: BaseException) -> None:
        module.engine.stop()
