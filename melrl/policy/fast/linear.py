"""Leaner forwards for the linear layers, with their LoRA updates. LoRA is never merged into a bf16 weight, whose
rounding would lose the small early updates."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor
from torch.nn.functional import linear

from melrl.policy.loading import has_bf16

# A CPU's kernels repack their right operand on every call. Below this many rows, that had better not be the weight.
FEW_ROWS = 96
MAX_PACKED_BYTES = 2 * 2**30


def is_ordinary_lora(layer: Any) -> bool:
    return (
        isinstance(layer, LoraLayer)
        and isinstance(layer.base_layer, torch.nn.Linear)
        and not layer.lora_variant
        and layer.lora_B["default"].bias is None
    )


def is_dense(layer: Any) -> bool:
    """Whether it is one matrix of floats, with an ordinary update or without."""
    return type(_base_of(layer)) is torch.nn.Linear


def adapted_linear(layer: Any, inputs: Tensor) -> Tensor:
    """The forward of an ordinary LoRA layer."""
    if layer.disable_adapters:
        base = layer.base_layer  # by the same product, so that a new adapter gives the very same numbers
        if not _is_bare_product(base):
            return base(inputs)
        return _product(inputs.flatten(0, -2), base.weight).view(*inputs.shape[:-1], -1)
    outputs = _adapted(layer.base_layer, *_factors(layer, inputs.dtype), inputs.flatten(0, -2))
    return outputs.view(*inputs.shape[:-1], -1)


def fixed_linear(layer: Any, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """For generation: the layer as its weights are now, with the update's factors cast once."""
    if is_ordinary_lora(layer):
        return partial(_adapted, layer.base_layer, *_factors(layer, dtype))
    return partial(_product, weight=layer.weight) if _is_bare_product(layer) else layer


def can_pack(model: Any) -> bool:
    weights = list(model.parameters())
    has_kernels = torch.backends.mkldnn.is_available() and (model.dtype == torch.float32 or has_bf16(model.device))
    return has_kernels and all(w.is_cpu for w in weights) and sum(w.nbytes for w in weights) <= MAX_PACKED_BYTES


def packed_linear(layers: Sequence[Any], scratch: Tensor) -> Callable[[Tensor], Sequence[Tensor]] | None:
    """For generation by a small model on a CPU: layers that share an input, as one matrix in oneDNN's layout.

    In fp32 the updates are merged into it. In bf16 their up factors are further columns, for the down factors' outputs.
    All of a model's use one `scratch`, since a temporary for each would riddle the heap with holes.
    """
    if not all(map(is_dense, layers)):
        return None
    bases = list(map(_base_of, layers))
    sizes, width = [base.out_features for base in bases], bases[0].in_features
    factors = [
        _factors(layer, scratch.dtype) if is_ordinary_lora(layer) else (layer.weight[:0], layer.weight[:, :0])
        for layer in layers
    ]
    down, up = torch.cat([down for down, _ in factors]), torch.block_diag(*(up for _, up in factors))
    apart = scratch.dtype != torch.float32 and len(down) > 0
    if apart and bases[0].bias is not None:  # the update rounds a bias in first, and a large one must round alike
        return None
    whole = scratch.resize_(sum(sizes), width + apart * len(down))
    for base, part in zip(bases, whole.split(sizes), strict=True):
        part[:, :width] = base.weight
    if apart:
        whole[:, width:] = up
    else:
        whole.addmm_(up, down)
    product = _packed(whole, None if bases[0].bias is None else torch.cat([base.bias for base in bases]))
    if not apart:
        return lambda rows: product(rows).split(sizes, 1)
    lower = _packed(down, None)
    return lambda rows: product(torch.cat([rows, lower(rows)], 1)).split(sizes, 1)


def _packed(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 64)
    return lambda rows: torch.ops.mkldnn._linear_pointwise(rows, packed, bias, "none", [], "")


def _base_of(layer: Any) -> Any:
    return layer.base_layer if is_ordinary_lora(layer) else layer


def _is_bare_product(layer: Any) -> bool:
    return type(layer) is torch.nn.Linear and layer.bias is None


def _factors(layer: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """A LoRA layer's scaled `down` and `up` matrices, whose product `up @ down` is its update."""
    down = layer.lora_A["default"].weight * layer.scaling["default"]
    return down.to(dtype), layer.lora_B["default"].weight.to(dtype)


def _adapted(base: Any, down: Tensor, up: Tensor, rows: Tensor) -> Tensor:
    low = _product(rows, down)
    if _is_bare_product(base):
        return _product(rows, base.weight, onto=_product(low, up))
    return torch.addmm(base(rows), low, up.T)


def _product(rows: Tensor, weight: Tensor, onto: Tensor | None = None) -> Tensor:
    """rows [n, in] times weight [out, in]. Added onto another product in one step, so bf16 rounds only their sum."""
    if rows.is_cpu and len(rows) < FEW_ROWS:
        return (weight @ rows.T if onto is None else onto.T.addmm_(weight, rows.T)).T
    return linear(rows, weight) if onto is None else onto.addmm_(rows, weight.T)
