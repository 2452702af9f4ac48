"""Types for the arguments of hooks. At run time they are Lightning's, since the module imports its callbacks."""

from typing import TYPE_CHECKING

import lightning.pytorch as lightning

__all__ = ["PolicyModule", "RolloutDataModule", "Trainer"]

if TYPE_CHECKING:
    from melrl.training.data import RolloutDataModule
    from melrl.training.module import PolicyModule

    class Trainer(lightning.Trainer):
        """Any Trainer, with the public attributes that Lightning sets from outside its class."""

        callbacks: list[lightning.Callback]
        datamodule: RolloutDataModule
        fast_dev_run: int
        val_check_interval: int | float

        @property
        def lightning_module(self) -> PolicyModule: ...

else:
    Trainer, PolicyModule, RolloutDataModule = (
        lightning.Trainer,
        lightning.LightningModule,
        lightning.LightningDataModule,
    )
