"""Sharding a model with FSDP2. Each of its passes is then a collective call, which every rank must make."""

import copy
import operator
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn import Parameter

from melrl.policy.loading import layers_of


def shard(
    model: Any, mesh: DeviceMesh, device: torch.device, held: torch.dtype, used: torch.dtype, leave: Collection[Any]
) -> None:
    """Shard all weights but `leave`. They are `held` in one dtype, and gathered in the one that is `used`."""
    precision = MixedPrecisionPolicy(used, reduce_dtype=torch.float32, cast_forward_inputs=False)
    whole_weights = set(leave)
    for unit in [*layers_of(model), model]:  # one at a time, so that only one is ever whole on the device
        for weight in unit.parameters():
            if not isinstance(weight, DTensor):
                weight.data = weight.data.to(device, None if weight in whole_weights else held)
        fully_shard(unit, mesh=mesh, mp_policy=precision, reshard_after_forward=True, ignored_params=whole_weights)
        # A micro-batch's loss already has its share of the whole, so the ranks' gradients are summed.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
    model.melrl_call = operator.call
    register_fsdp_forward_method(model, "melrl_call")


def is_sharded(model: Any) -> bool:
    return isinstance(model, FSDPModule)


def as_forward(model: Any, work: Callable[[], Tensor]) -> Tensor:
    """Run `work` as the model's forward, so that FSDP gathers the embeddings and the head for it."""
    return model.melrl_call(work) if is_sharded(model) else work()


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


@torch.no_grad()
def copy_into(target: Tensor, source: Tensor) -> None:
    """Copy `source` into `target`. Either may be sharded."""
    if not isinstance(target, DTensor):
        source = whole(source)
    elif not isinstance(source, DTensor):
        source = distribute_tensor(source, target.device_mesh, target.placements, src_data_rank=None)
    target.copy_(source)


@torch.no_grad()
def bit_sums(tensors: Iterable[Tensor], device: torch.device) -> list[int]:
    """The sum of each tensor's bits, which rounds no change away, and is the same however the tensor is sharded."""
    tensors = list(tensors)
    words = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    sums = torch.stack([local(each).view(words[each.itemsize]).sum(dtype=torch.int32).to(device) for each in tensors])
    if any(isinstance(each, DTensor) for each in tensors):
        counted = [isinstance(each, DTensor) or distributed.get_rank() == 0 for each in tensors]
        sums *= torch.tensor(counted, device=device)
        distributed.all_reduce(sums)
    return sums.tolist()


class GatheredCopy:
    """A whole model to generate from, since rows of unequal length cannot keep the ranks in step."""

    def __init__(self, model: Any, device: torch.device, dtype: torch.dtype, shared: Collection[Any]) -> None:
        """`model` is not yet sharded. The copy uses the `shared` weights themselves, and has no others until `fill`."""
        kept = {id(weight): weight for weight in shared}
        self._shapes = {name: weight.shape for name, weight in model.named_parameters() if id(weight) not in kept}
        empty = {id(w): Parameter(torch.empty(0, dtype=dtype), requires_grad=False) for w in model.parameters()}
        self.model = copy.deepcopy(model, empty | kept).to(device).eval()
        self._weights = {name: self.model.get_parameter(name) for name in self._shapes}

    def allocate(self) -> None:
        for name, weight in self._weights.items():
            weight.data = weight.new_empty(self._shapes[name])

    @torch.no_grad()
    def fill(self, sharded: Mapping[str, Tensor]) -> None:
        for name, weight in self._weights.items():
            weight.copy_(whole(sharded[name].to(weight.dtype)))

    def free(self) -> None:
        for weight in self._weights.values():
            weight.data = weight.new_empty(0)
