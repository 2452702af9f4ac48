"""Attention over sequences that lie end to end, and the hook by which a forward pass brings its own."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

# (layer, query [tokens, heads, size], key and value [tokens, kv_heads, size], scale) -> [tokens, heads, size]
Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]

_NAME = "melrl"
FEW_KEYS = 512  # up to which a sequence's weights take no more memory than its other activations


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, attend: Attend | None = None, **kwargs: Any
) -> tuple[Tensor, None]:
    if attend is None:  # an ordinary call, such as `generate`
        return sdpa_attention_forward(module, query, key, value, mask, **kwargs)
    # squeeze, unlike indexing, needs no zero-filled copy in the backward pass.
    query, key, value = (part.squeeze(0).transpose(0, 1) for part in (query, key, value))
    return attend(module.layer_idx, query, key, value, kwargs["scaling"]), None


def install_attention(model: Any) -> None:
    AttentionInterface.register(_NAME, _attention)
    AttentionMaskInterface.register(_NAME, sdpa_mask)
    model.set_attn_implementation(_NAME)


def hidden_states(model: Any, ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
    """The last hidden states [tokens, hidden] of a flat list of tokens. `attend` decides who sees whom."""
    ready_mask = torch.empty(1, 1, 0, 0, device=ids.device)  # given four dimensions, transformers builds no mask
    output = model.model(
        input_ids=ids[None], position_ids=positions[None], attention_mask=ready_mask, use_cache=False, attend=attend
    )
    return output.last_hidden_state.squeeze(0)


class Branches:
    """Sequences whose last `counts` tokens are queries. `paths` say where all their keys are, one entry a token.

    Each is attended to on its own, so that the cost is not quadratic in their sum. Each is padded to one of a few
    lengths, since cuDNN plans anew for every shape. A padding token repeats a real one, and no real query sees it.
    """

    # A shared token's keys are copied for each sequence, at about this share of a whole token's memory.
    SHARED_TOKEN_COST = 1 / 16

    def __init__(self, paths: Sequence[Tensor], counts: Sequence[int]) -> None:
        device = paths[0].device
        self._masks: list[Tensor | None] = []
        key_index, query_index, output_index = [], [], []
        first_query = first_row = 0
        for path, count in zip(paths, counts, strict=True):
            prefix, keys = len(path) - count, padded_length(len(path))
            if device.type == "cpu" and prefix > count // 4:
                rows, dummies = padded_length(count), 0
                self._masks.append(torch.full((rows, keys), -torch.inf).triu(prefix + 1))
            else:  # the causal kernel aligns the first query with the first key, so the prefix gets dummy queries
                rows, dummies = keys, prefix
                self._masks.append(None)
            key_index.append(torch.cat([path, path[-1:].expand(keys - len(path), *path.shape[1:])]))
            query_index.append(first_query + (torch.arange(rows) - dummies).clamp(0, count - 1))
            output_index.append(first_row + dummies + torch.arange(count))
            first_query, first_row = first_query + count, first_row + rows
        self._key_counts, self._row_counts = list(map(len, key_index)), list(map(len, query_index))
        self.key_index = torch.cat(key_index).to(device)
        self._query_index = torch.cat(query_index).to(device)
        self._output_index = torch.cat(output_index).to(device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Causal attention within each sequence. `key` and `value` are those at `key_index`."""
        queries = query.index_select(0, self._query_index).split(self._row_counts)
        parts = zip(queries, key.split(self._key_counts), value.split(self._key_counts), self._masks, strict=True)
        return torch.cat([_attend(*each, scale) for each in parts]).index_select(0, self._output_index)


def padded_length(length: int) -> int:
    """The length rounded up: to multiples of 32, and from 256 on, four lengths to each doubling."""
    step = max(32, 2 ** (length.bit_length() - 3))
    return -(-length // step) * step


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    if query.is_cpu and query.dtype != torch.float32:
        # A CPU's fused kernel takes twice as long in bf16 as in fp32, and that twice as long as plain products.
        if len(key) <= FEW_KEYS:
            mask = torch.full((len(key), len(key)), -torch.inf).triu_(1) if mask is None else mask
            return _ShortAttention.apply(query, key, value, mask, scale)
        return _attend(query.float(), key.float(), value.float(), mask, scale).to(query.dtype)
    if query.is_cuda and query.dtype == torch.float32:  # its one kernel that is not quadratic in memory needs this
        key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
    grouped = key.shape[1] < query.shape[1]
    query, key, value = (part.transpose(0, 1)[None] for part in (query, key, value))
    output = scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=grouped
    )
    return output.squeeze(0).transpose(0, 1)


class _ShortAttention(torch.autograd.Function):
    """Attention with its scores in fp32 and every other product in bf16. A KV head's queries are one matrix."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
        ctx.scale, ctx.shape = scale, query.shape
        query, key, value = _by_kv_head(query, key.shape[1]), key.transpose(0, 1), value.transpose(0, 1).contiguous()
        scores = query.float().bmm(key.float().mul_(scale).mT)
        scores.unflatten(1, (len(mask), -1)).add_(mask[:, None])
        weights = scores.softmax(-1).to(value.dtype)
        ctx.save_for_backward(query, key.contiguous(), value, weights)
        return _by_token(weights.bmm(value), ctx.shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        query, key, value, weights = ctx.saved_tensors
        gradient = _by_kv_head(gradient, len(key))
        of_scores = torch.ops.aten._softmax_backward_data(gradient.bmm(value.mT), weights, -1, weights.dtype)
        of_query, of_key = of_scores.bmm(key).mul_(ctx.scale), query.mT.bmm(of_scores).mul_(ctx.scale)
        of_value = gradient.mT.bmm(weights)
        return _by_token(of_query, ctx.shape), of_key.permute(2, 0, 1), of_value.permute(2, 0, 1), None, None


def _by_kv_head(values: Tensor, kv_heads: int) -> Tensor:
    """[tokens, heads, size] to [kv_heads, tokens x its query heads, size]"""
    return values.unflatten(1, (kv_heads, -1)).transpose(0, 1).flatten(1, 2)


def _by_token(values: Tensor, shape: torch.Size) -> Tensor:
    return values.unflatten(1, (shape[0], -1)).transpose(0, 1).reshape(shape)
