"""Forwards for transformers' own modules that give the same values, and keep less for the backward pass."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from melrl.policy.fast.linear import adapted_linear, is_dense, is_ordinary_lora


def install_lean_forwards(model: Any) -> None:
    norm_class = type(model.model.norm)
    for module in model.modules():
        if type(module) is norm_class:
            function = _NormFromOutput if _is_invertible(module.weight) else _NormFromInput
            module.forward = partial(_norm, function, module)
    for block in model.model.layers:
        for module in (*block.self_attn.children(), *block.mlp.children()):
            if is_ordinary_lora(module):
                module.forward = partial(adapted_linear, module)
        if is_dense(block.mlp.down_proj):
            block.mlp.forward = partial(_gated_mlp, block.mlp)


def _gated_mlp(mlp: Any, inputs: Tensor) -> Tensor:
    """The MLP's forward. It keeps two of its four wide activations, most of an update's memory, and redoes the rest.

    That costs no matrix product: recomputing stops at the last saved tensor, just before the base's product runs.
    """

    def project_down(gate: Tensor, up: Tensor) -> Tensor:
        return mlp.down_proj(mlp.act_fn(gate) * up)

    halves = mlp.gate_proj(inputs), mlp.up_proj(inputs)
    if not torch.is_grad_enabled():
        return project_down(*halves)
    return checkpoint(project_down, *halves, use_reentrant=False, preserve_rng_state=False)


def _is_invertible(gain: Tensor) -> bool:
    return not gain.requires_grad and bool((gain.abs() > 1e-12).all())


def _norm(function: Any, norm: Any, inputs: Tensor) -> Tensor:
    if torch.is_grad_enabled():
        return function.apply(inputs, norm.weight, norm.variance_epsilon)
    return _normalise(inputs, norm.weight, norm.variance_epsilon)[0]


def _normalise(inputs: Tensor, gain: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    length = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True, dtype=torch.float32)
    factor = length.square_().div_(len(gain)).add_(epsilon).rsqrt_()
    return (inputs * factor).to(inputs.dtype).mul_(gain), factor


class _NormFromOutput(torch.autograd.Function):
    """RMSNorm whose backward reads its output, which the LoRA layers after it keep anyway, and not its input."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, gain: Tensor, epsilon: float) -> Tensor:
        outputs, factor = _normalise(inputs, gain, epsilon)
        ctx.save_for_backward(outputs, gain, factor)
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        outputs, gain, factor = (saved.float() for saved in ctx.saved_tensors)
        along = (gradient * outputs).mean(-1, keepdim=True)
        return (gradient * gain).addcmul_(outputs / gain, along, value=-1).mul_(factor), None, None


class _NormFromInput(torch.autograd.Function):
    """RMSNorm for a gain that is trained or holds a zero. It keeps its input, and not two fp32 copies of it."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, gain: Tensor, epsilon: float) -> Tensor:
        outputs, factor = _normalise(inputs, gain, epsilon)
        ctx.save_for_backward(inputs, gain, factor)
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        inputs, gain, factor = ctx.saved_tensors
        unit, scaled = inputs * factor, gradient * gain.float()
        along = (scaled * unit).mean(-1, keepdim=True)
        return scaled.addcmul_(unit, along, value=-1).mul_(factor), (gradient * unit).flatten(0, -2).sum(0), None
