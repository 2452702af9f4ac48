"""The model's forward pass for generation, in as few operators as can be, since on a GPU their launches bound a step.

It rounds where the update's pass does: a query can be in the hundreds, where one bf16 digit moves a score by nats.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from melrl.policy.fast.attention import Attend
from melrl.policy.fast.linear import can_pack, fixed_linear, packed_linear

Projection = Callable[[Tensor], Sequence[Tensor]]  # the outputs of some linear layers that share an input


class _Layer(NamedTuple):
    module: Any
    query_key_value: Projection
    output: Projection
    gate_up: Projection
    down: Projection
    head_gains: Tensor | None  # [query and key heads, head_size], of Qwen3's norms


class Stack:
    """The decoder layers and the head, with fused copies of their weights. Make it again when those change."""

    def __init__(self, model: Any, may_pack: bool) -> None:
        self.model, self._made_from = model, _versions(model)
        self._scratch = torch.empty(0, dtype=model.dtype) if may_pack and can_pack(model) else None
        self.layers = [self._layer(module) for module in model.model.layers]
        self._head = self._projection(model.lm_head)
        self._scratch = None

    def is_stale(self) -> bool:
        return self._made_from != _versions(self.model)

    def hidden_states(self, ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """The last hidden states [tokens, hidden] of a flat list of tokens. `attend` decides who sees whom."""
        trunk = self.model.model
        hidden = trunk.embed_tokens(ids)
        cos, sin = (each[0, :, None] for each in trunk.rotary_emb(hidden, positions[None]))
        half = sin.shape[-1] // 2
        signed_sin = torch.cat([-sin[..., :half], sin[..., half:]], -1)
        for index, layer in enumerate(self.layers):
            module, attention = layer.module, layer.module.self_attn
            projected = layer.query_key_value(_norm(module.input_layernorm, hidden))
            query, key, value = (each.unflatten(1, (-1, 2 * half)) for each in projected)
            heads = torch.cat([query, key], 1)  # so that one operator serves both
            if layer.head_gains is not None:
                heads = _norm(attention.q_norm, heads, layer.head_gains)
            heads = (heads * cos).add_(heads.roll(half, -1).mul_(signed_sin))
            query, key = heads.split([query.shape[1], key.shape[1]], 1)
            hidden = hidden + layer.output(attend(index, query, key, value, attention.scaling).flatten(1))[0]
            gate, up = layer.gate_up(_norm(module.post_attention_layernorm, hidden))
            hidden = hidden + layer.down(module.mlp.act_fn(gate).mul_(up))[0]
        return _norm(trunk.norm, hidden)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(hidden)[0].contiguous()

    def _layer(self, module: Any) -> _Layer:
        attention, mlp, config, gains = module.self_attn, module.mlp, self.model.config, None
        if hasattr(attention, "q_norm"):
            of_queries = attention.q_norm.weight.expand(config.num_attention_heads, -1)
            gains = torch.cat([of_queries, attention.k_norm.weight.expand(config.num_key_value_heads, -1)])
        return _Layer(
            module,
            self._projection(attention.q_proj, attention.k_proj, attention.v_proj),
            self._projection(attention.o_proj),
            self._projection(mlp.gate_proj, mlp.up_proj),
            self._projection(mlp.down_proj),
            gains,
        )

    def _projection(self, *linears: Any) -> Projection:
        if self._scratch is not None and (packed := packed_linear(linears, self._scratch)):
            return packed
        forwards = [fixed_linear(linear, self.model.dtype) for linear in linears]
        return lambda inputs: [forward(inputs) for forward in forwards]


def _norm(norm: Any, inputs: Tensor, gain: Tensor | None = None) -> Tensor:
    """RMSNorm. The gain comes after the rounding, as in transformers."""
    return rms_norm(inputs, inputs.shape[-1:], eps=norm.variance_epsilon).mul_(norm.weight if gain is None else gain)


def _versions(model: Any) -> list[tuple[int, int]]:
    return [(weight.data_ptr(), weight._version) for weight in model.parameters()]
