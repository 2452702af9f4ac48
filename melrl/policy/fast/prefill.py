"""Reading new prompts into the cache. A prefix that is there already, or that two of them share, is computed once."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from melrl.policy.fast.attention import Branches
from melrl.policy.fast.cache import Block
from melrl.policy.fast.pack import common_length
from melrl.policy.fast.stack import Stack
from melrl.records import Tokens


class PrefillPrompt(NamedTuple):
    tokens: Tokens
    places: Tensor  # [tokens, key or value, kv_head]
    start: int  # the places before this one are filled


def prefill(stack: Stack, block: Block, prompts: Sequence[PrefillPrompt], budget: int) -> Tensor:
    """Each prompt's last hidden state [prompts, hidden]. The prompts are sorted, and `budget` is a pass's tokens."""
    borrowing: list[PrefillPrompt] = []  # each reads what it shares with the one before from that one's places
    for prompt in prompts:
        shared = common_length(borrowing[-1].tokens, prompt.tokens[:-1]) if borrowing else 0
        if shared > prompt.start:
            places = torch.cat([borrowing[-1].places[:shared], prompt.places[shared:]])
            borrowing.append(PrefillPrompt(prompt.tokens, places, shared))
        else:
            borrowing.append(prompt)
    ends = [_read(stack, block, batch) for batch in _batches(borrowing, budget)]
    pairs = zip(borrowing, prompts, strict=True)
    block.copy([(read.places[: read.start], own.places[: read.start]) for read, own in pairs if read is not own])
    return torch.cat(ends)


def _batches(prompts: Sequence[PrefillPrompt], budget: int) -> Iterator[list[PrefillPrompt]]:
    batch: list[PrefillPrompt] = []
    used = 0.0
    for prompt in prompts:
        cost = len(prompt.tokens) - prompt.start * (1 - Branches.SHARED_TOKEN_COST)
        if batch and used + cost > budget:
            yield batch
            batch, used = [], 0.0
        batch.append(prompt)
        used += cost
    yield batch


def _read(stack: Stack, block: Block, prompts: Sequence[PrefillPrompt]) -> Tensor:
    device = block.memory.device
    ids = torch.tensor([token for each in prompts for token in each.tokens[each.start :]], device=device)
    positions = torch.tensor([at for each in prompts for at in range(each.start, len(each.tokens))], device=device)
    new_places = torch.cat([each.places[each.start :] for each in prompts])
    counts = [len(each.tokens) - each.start for each in prompts]
    branches = Branches([each.places for each in prompts], counts)

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        block.write(layer, new_places, torch.stack([key, value], 1))
        keys, values = block.read(layer, branches.key_index).unbind(1)
        return branches.attend(query, keys, values, scale)

    return stack.hidden_states(ids, positions, attend)[torch.tensor(counts, device=device).cumsum(0) - 1]
