"""One decode step, as a function of tensors alone, so that it can be compiled."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from melrl.policy.fast.stack import Stack


class Row(NamedTuple):
    """One completion in a step."""

    token: int  # to feed
    prompt_slot: int
    prompt_length: int
    length: int  # of what it has in the cache, after its prompt
    index_in_group: int  # among the live rows of its prompt


class Step(NamedTuple):
    """One token for every row, which attends to its group's prompt and to its own earlier tokens.

    Attention is batched by KV head: `heads` is rows x kv_heads. To attend to the prompts, the heads are regrouped as
    [prompts x kv_heads, group_size], so that one product serves a whole group and its prompt is read once.
    """

    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]
    heads: Tensor  # [heads]: 0, 1, 2, ...
    lengths: Tensor  # [heads]: where the new token goes in the row's cache
    to_rows: Tensor  # [heads]: where each head is in the grouped layout
    to_groups: Tensor  # [prompts x kv_heads x group_size]: the inverse. Padding points at head 0, and is dropped
    mask: Tensor  # [heads, 1, prompt width + row width]: 0, or -inf past the end of either


def make_step(
    rows: Sequence[Row], live: int, group_size: int, kv_heads: int, prompt_cache: Tensor, row_cache: Tensor
) -> Step:
    """A step's tensors. The rows after the first `live` only keep the shapes static. The caches are one layer's."""
    device = row_cache.device
    _, prompt_heads, prompt_width, _ = prompt_cache.shape
    row_width = row_cache.shape[2]
    fields = torch.tensor(list(zip(*rows, strict=True)), device=device)
    token, prompt_slot, prompt_length, length, index_in_group = fields[..., None]  # each [rows, 1]

    heads = torch.arange(len(rows) * kv_heads, device=device)
    prompt_head = prompt_slot * kv_heads + heads[:kv_heads]  # [rows, kv_heads]
    to_rows = (prompt_head * group_size + index_in_group).flatten()
    to_groups = heads.new_zeros(prompt_heads * group_size)
    live_heads = live * kv_heads
    to_groups[to_rows[:live_heads]] = heads[:live_heads]

    past_prompt = torch.arange(prompt_width, device=device) >= prompt_length
    past_row = torch.arange(row_width, device=device) > length
    mask = torch.where(torch.cat([past_prompt, past_row], 1), -torch.inf, 0.0)
    return Step(
        tokens=token[:, 0].clone(),
        positions=(prompt_length + length)[:, 0],
        heads=heads,
        lengths=length.repeat_interleave(kv_heads),
        to_rows=to_rows,
        to_groups=to_groups,
        mask=mask.repeat_interleave(kv_heads, 0)[:, None],
    )


def decode(stack: Stack, step: Step, prompt_caches: Sequence[Tensor], row_caches: Sequence[Tensor]) -> Tensor:
    """Logits [rows, vocabulary]. Each layer's caches are [key or value, slots x kv_heads, width, head_size]."""

    def by_group(values: Tensor) -> Tensor:
        """[heads, queries, n] to [prompts x kv_heads, group_size x queries, n]"""
        return values.index_select(0, step.to_groups).view(prompt_caches[0].shape[1], -1, values.shape[-1])

    def by_row(values: Tensor) -> Tensor:
        """The inverse of `by_group`."""
        return values.view(len(step.to_groups), -1, values.shape[-1]).index_select(0, step.to_rows)

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        prompts, rows = prompt_caches[layer], row_caches[layer]
        rows[:, step.heads, step.lengths] = torch.stack([key, value]).flatten(1, 2)
        prompt_keys, prompt_values = prompts[0], prompts[1]
        row_keys, row_values = rows[0], rows[1]
        queries = query.reshape(len(step.heads), -1, query.shape[-1])  # by KV head, so that none is repeated

        prompt_scores = by_row(_scores(by_group(queries), prompt_keys))
        scores = torch.cat([prompt_scores, _scores(queries, row_keys)], -1)
        weights = torch.add(step.mask, scores, alpha=scale).softmax(-1).to(rows.dtype)
        prompt_weights, row_weights = weights.split([prompts.shape[2], rows.shape[2]], -1)

        output = by_row(by_group(prompt_weights).bmm(prompt_values))
        return output.baddbmm_(row_weights, row_values).view(query.shape)

    return stack.logits(stack.hidden_states(step.tokens, step.positions, attend))


def _scores(queries: Tensor, keys: Tensor) -> Tensor:
    """Queries times keys, in fp32: a score can be in the thousands, where bf16 has no digit for its differences."""
    if keys.is_cuda and keys.dtype != torch.float32:
        return torch.bmm(queries, keys.mT, out_dtype=torch.float32)
    return queries.float().bmm(keys.float().mT)
