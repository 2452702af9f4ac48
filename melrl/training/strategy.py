"""What `--trainer.strategy=fsdp` means."""

from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any, cast

from lightning.pytorch.strategies import ModelParallelStrategy, Strategy
from torch import distributed
from torch.distributed.device_mesh import DeviceMesh

from melrl.errors import require
from melrl.training import checkpoints, internals
from melrl.training.callbacks.base import is_clean_stop
from melrl.training.typed import PolicyModule


class ShardedStrategy(ModelParallelStrategy):
    """FSDP2 over all ranks.

    Its parent would write checkpoints that a kill can tear, and load them after `on_fit_start`. So they
    take the way of any other strategy: through the CheckpointIO, before the optimiser is built.
    """

    restore_checkpoint_after_setup = False
    lightning_restore_optimizer = True
    lightning_module_state_dict = Strategy.lightning_module_state_dict
    load_model_state_dict = Strategy.load_model_state_dict
    optimizer_state = Strategy.optimizer_state
    load_optimizer_state_dict = Strategy.load_optimizer_state_dict
    load_checkpoint = Strategy.load_checkpoint

    def __init__(self, timeout: timedelta = timedelta(minutes=30), process_group_backend: str | None = None) -> None:
        """Shards all weights, or the frozen base under an adapter.

        Args:
            timeout: How long a rank waits for the others.
            process_group_backend: By default nccl on GPUs, and gloo on a CPU.
        """
        super().__init__(tensor_parallel_size=1, process_group_backend=process_group_backend, timeout=timeout)
        self.timeout = timeout

    def setup_environment(self) -> None:
        internals.shard_over_all_ranks(self)
        super().setup_environment()

    def on_exception(self, exception: BaseException) -> None:
        """Abort the process groups. The other ranks may be inside a pass, and an orderly exit would wait for them."""
        module = cast(PolicyModule, self.lightning_module)
        if self.world_size > 1 and distributed.is_initialized() and not is_clean_stop(module, exception):
            for group in {self.device_mesh.get_group("data_parallel"), distributed.group.WORLD}:
                cast(Any, group).abort()

    def save_checkpoint(self, checkpoint: Mapping[str, Any], filepath: str | Path, storage_options: Any = None) -> None:
        if not checkpoints.holds_all_weights(checkpoint):
            Strategy.save_checkpoint(self, dict(checkpoint), filepath, storage_options)
            return
        ours = isinstance(self.checkpoint_io, checkpoints.AtomicCheckpointIO)
        require(ours, f"{type(self.checkpoint_io).__name__} cannot save sharded weights. Leave that plugin out.")
        self.checkpoint_io.save_checkpoint(dict(checkpoint), self.broadcast(filepath), storage_options)


def mesh_of(strategy: Strategy) -> DeviceMesh | None:
    return strategy.device_mesh["data_parallel"] if isinstance(strategy, ShardedStrategy) else None
