"""Refusing, at the start, whatever in a Trainer cannot work here."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.plugins.environments import SLURMEnvironment, TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy, Strategy

from melrl.errors import require
from melrl.policy.settings import Dtype
from melrl.training import internals
from melrl.training.strategy import ShardedStrategy
from melrl.training.typed import Trainer

_NO_EPOCHS = "A run has steps, and no epochs. Use trainer."
# Each flag's values that ask for nothing, and what to use instead.
_UNUSABLE = {
    "max_epochs": (["-1"], f"{_NO_EPOCHS}max_steps."),
    "min_epochs": (["0"], f"{_NO_EPOCHS}min_steps."),
    "limit_train_batches": ([], f"{_NO_EPOCHS}max_steps."),
    "check_val_every_n_epoch": (["1"], f"{_NO_EPOCHS}val_check_interval."),
    "reload_dataloaders_every_n_epochs": (["0"], f"{_NO_EPOCHS}max_steps, and a new run for other problems."),
    "limit_val_batches": (["0", "0.0"], "Give a validation source a `limit`, or set data.validation=[]."),
    "limit_test_batches": ([], "There is no test loop. Use validate, with a `limit` on a source."),
    "limit_predict_batches": ([], "There is no predict loop. Use melrl.load(run).ask."),
    "overfit_batches": (["0", "0.0"], "Give data.train a `limit`."),
    "accumulate_grad_batches": (["1"], "Raise data.problems_per_step: micro-batches already accumulate."),
    "gradient_clip_val": (["0", "0.0"], "Use model.optimizer.max_grad_norm."),
    "gradient_clip_algorithm": ([], "Use model.optimizer.max_grad_norm, or override configure_gradient_clipping."),
    "sync_batchnorm": (["False"], "The policy stays in eval mode. Leave it out."),
    "barebones": (["False"], "It turns self.log off. Use enable_progress_bar and enable_checkpointing."),
}
_DTYPES: dict[str, Dtype] = {
    "32": "float32",
    "32-true": "float32",
    "bf16": "bfloat16",
    "bf16-true": "bfloat16",
    "bf16-mixed": "bfloat16",
}


def check_flags(values: Mapping[str, Any]) -> None:
    for flag, (harmless, instead) in _UNUSABLE.items():
        value = values.get(flag)
        require(str(value) in ("None", *harmless), f"trainer.{flag}={value} cannot work. {instead}")


def check_trainer(trainer: Trainer) -> None:
    """Refuse the flags and callbacks that cannot work. For any Trainer, once it has its module."""
    if trainer.min_steps is not None:  # Lightning adds min_epochs=1 to it, which no endless epoch ever meets
        trainer.fit_loop.min_epochs = 0
    if not trainer.fast_dev_run:  # which sets limits of its own
        values = {flag: getattr(trainer, flag, None) for flag in _UNUSABLE}
        # What Lightning makes of flags that were not given.
        unset = [flag for flag, value in values.items() if flag.startswith("limit_") and str(value) == "1.0"]
        unset += ["max_epochs"] if (trainer.max_steps, trainer.max_epochs) == (-1, 1000) else []
        check_flags(values | dict.fromkeys(unset))
    check_strategy(trainer.strategy)
    check_launch(trainer)
    require(
        trainer.precision == "32-true",
        f"Lightning's precision={trainer.precision} would also cast the adapter and the rotary frequencies. Leave it "
        'out, and use model.dtype: PolicyModule(dtype="bfloat16").',
    )
    for callback in trainer.callbacks:
        require(
            not (isinstance(callback, ModelCheckpoint) and internals.saves_by_time(callback)),
            "ModelCheckpoint's train_time_interval saves nothing under manual optimisation. Use every_n_train_steps.",
        )
        require(
            not isinstance(callback, WeightAveraging | StochasticWeightAveraging),
            f"{type(callback).__name__} copies the module before it has an adapter, and would average nothing. "
            "Average the checkpoints' state_dict instead.",
        )
    require(
        type(trainer.lightning_module).optimizer_step is LightningModule.optimizer_step,
        "optimizer_step is never called under manual optimisation. Use on_before_optimizer_step, or a scheduler.",
    )


def dtype_of(precision: int | str | None) -> Dtype | None:
    """The model's dtype for a `precision`. Lightning stays at 32-true, since its bf16 would cast the adapter too."""
    require(
        precision is None or str(precision) in _DTYPES,
        f"trainer.precision={precision} cannot work: fp16 needs a loss scaler, which several updates a step would "
        "bypass, and the base loads only as fp32 or bf16. Use bf16-mixed or 32-true.",
    )
    return _DTYPES.get(str(precision))


def check_strategy(strategy: str | Strategy) -> None:
    if isinstance(strategy, str):
        name, supported = strategy, strategy in ("auto", "ddp", "fsdp")
    elif type(strategy) is DDPStrategy:
        name, supported = "DDPStrategy", internals.starts_ranks_as_programs(strategy)
    else:
        name, supported = type(strategy).__name__, isinstance(strategy, SingleDeviceStrategy | ShardedStrategy)
    require(
        supported,
        f"trainer.strategy={name} cannot work. Use one device, ddp, or fsdp, which for lightning.Trainer is "
        "melrl.ShardedStrategy(). Several ranks need a script or the command line: spawned or forked ones, as in a "
        "notebook, cannot hand back their run.",
    )


def check_launch(trainer: Trainer) -> None:
    """Refuse a launcher's wrong number of processes. Lightning would train on them, or run a lone copy in each."""
    chosen, wanted = getattr(trainer.strategy, "cluster_environment", None), trainer.num_devices * trainer.num_nodes
    for launcher, kind, remedy in (
        ("torchrun", TorchElasticEnvironment, "--nproc_per_node to trainer.devices and --nnodes"),
        ("SLURM", SLURMEnvironment, "--ntasks-per-node to trainer.devices and --nodes"),
    ):
        if isinstance(chosen, kind) or (chosen is None and kind.detect()):
            launched = kind().world_size()
            require(
                launched == wanted,
                f"{launcher} launched {launched} tasks, and trainer.devices x trainer.num_nodes is "
                f"{trainer.num_devices} x {trainer.num_nodes}. Set {remedy} to trainer.num_nodes.",
            )
            return
