"""Continuous batching: which prompt and which row is in which slot of the cache."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from melrl.policy.backend import fill_gaps, memory_costs, require_room
from melrl.policy.fast.cache import Block, Slots
from melrl.policy.fast.pack import common_length
from melrl.policy.fast.prefill import PrefillPrompt, prefill
from melrl.policy.fast.stack import Stack
from melrl.policy.fast.step import Row, decode, make_step
from melrl.records import Tokens


@dataclass(eq=False)
class _Sequence:
    """The tokens in one slot: a prompt's, or those that a row has added to its `prompt`."""

    tokens: Any
    prompt: "_Sequence | None" = None
    slot: int = 0
    last_hidden: Tensor = field(init=False)  # of a prompt


class SlotTable:
    """Which sequence is in each slot. Live ones come first, so that a step reads plain slices of the cache.

    Finished ones stay until they are overwritten, and a later prompt may start from them.
    """

    def __init__(self, slots: Slots) -> None:
        self.slots = slots
        self.held: list[_Sequence] = []
        self.live_count = 0

    @property
    def live(self) -> list[_Sequence]:
        return self.held[: self.live_count]

    def add(self, sequence: _Sequence) -> None:
        sequence.slot = self.live_count
        self.held[sequence.slot : sequence.slot + 1] = [sequence]
        self.live_count += 1

    def keep(self, slots: Sequence[int]) -> list[tuple[Tensor, Tensor]]:
        """Make these the live slots, by swaps with finished ones. Returns the copies that the cache then needs."""
        moves = []
        for new, old in enumerate(slots):
            if new != old:
                self.held[new], self.held[old] = self.held[old], self.held[new]
                for slot in (new, old):
                    before = self.places(self.held[slot])
                    self.held[slot].slot = slot
                    moves.append((before, self.places(self.held[slot])))
        self.live_count = len(slots)
        return moves

    def places(self, sequence: _Sequence) -> Tensor:
        return self.slots.places(sequence.slot, len(sequence.tokens))


class FastDecoder:
    """Generates with continuous batching. A group's prompt is stored once, and each row has a slot for what it adds.

    Args:
        earlier: The block's last decoder, on the same weights. New prompts start from what it has left there.
        compiled: A compiled `decode`. With it, every step has the shapes of a full cache.
    """

    def __init__(
        self,
        stack: Stack,
        block: Block,
        prompts: Sequence[Tokens],
        max_new_tokens: int,
        prefill_tokens: int,
        earlier: "FastDecoder | None" = None,
        compiled: Callable[..., Tensor] | None = None,
    ) -> None:
        self.stack, self.block, self.prefill_tokens, self.compiled = stack, block, prefill_tokens, compiled
        longest = max(map(len, prompts))
        row_count, prompt_count = _capacity(stack.model, block, prompts, longest, max_new_tokens)
        self.prompts = SlotTable(Slots(block, 0, prompt_count, longest))
        self.rows = SlotTable(Slots(block, self.prompts.slots.end, row_count, max_new_tokens))
        self._largest_group = min(row_count, max(Counter(prompts).values()))
        self._reusable = (earlier or self).prompts, (earlier or self).rows

    @property
    def is_idle(self) -> bool:
        """Whether its generation has ended. After one that was cut short, a slot may not hold what it says."""
        return not self.prompts.live_count

    def admit(self, prompts: Sequence[Tokens]) -> Tensor | None:
        live = {prompt.tokens: prompt for prompt in self.prompts.live}
        new: dict[Tokens, _Sequence] = {}
        admitted = []
        for tokens in prompts[: self.rows.slots.count - self.rows.live_count]:
            if tokens not in live:
                if len(live) == self.prompts.slots.count:
                    break
                live[tokens] = new[tokens] = _Sequence(tokens)
            admitted.append(live[tokens])
        if new:
            self._prefill([new[tokens] for tokens in sorted(new)])
        for prompt in admitted:
            self.rows.add(_Sequence([], prompt))
        return self.stack.logits(torch.stack([prompt.last_hidden for prompt in admitted])) if admitted else None

    def advance(self, rows: list[int], tokens: list[int]) -> Tensor | None:
        if len(rows) < self.rows.live_count:
            moves = self.rows.keep(rows)
            read = {row.prompt for row in self.rows.live}
            self.block.copy(moves + self.prompts.keep(fill_gaps([prompt in read for prompt in self.prompts.live])))
        if not rows:
            return None
        logits = self._step(tokens)
        for row, token in zip(self.rows.live, tokens, strict=True):
            row.tokens.append(token)
        return logits

    def _prefill(self, prompts: list[_Sequence]) -> None:
        # The last token is read in any case, for its hidden state.
        cached = _cached_prefixes([prompt.tokens[:-1] for prompt in prompts], *self._reusable)
        self._reusable = self.prompts, self.rows
        for prompt in prompts:
            self.prompts.add(prompt)
        unread = [
            PrefillPrompt(prompt.tokens, self.prompts.places(prompt), start=len(old))
            for prompt, old in zip(prompts, cached, strict=True)
        ]
        self.block.copy([(old, new.places[: new.start]) for old, new in zip(cached, unread, strict=True) if new.start])
        for prompt, end in zip(prompts, prefill(self.stack, self.block, unread, self.prefill_tokens), strict=True):
            prompt.last_hidden = end

    def _step(self, tokens: list[int]) -> Tensor:
        group_sizes: Counter[int] = Counter()
        rows = []
        for row, token in zip(self.rows.live, tokens, strict=True):
            assert row.prompt is not None
            slot = row.prompt.slot
            rows.append(Row(token, slot, len(row.prompt.tokens), len(row.tokens), group_sizes[slot]))
            group_sizes[slot] += 1
        prompt_caches: Sequence[Tensor]
        row_caches: Sequence[Tensor]
        if self.compiled is None:
            group_size = max(group_sizes.values())
            prompt_caches = self.prompts.slots.by_layer(len(group_sizes), max(row.prompt_length for row in rows))
            row_caches = self.rows.slots.by_layer(len(rows), max(row.length for row in rows) + 1)
        else:
            # An idle row writes to its slot's last place, which no row fills: a row's last token is never fed.
            idle = Row(token=0, prompt_slot=0, prompt_length=1, length=self.rows.slots.width - 1, index_in_group=0)
            rows += [idle] * (self.rows.slots.count - len(rows))
            group_size = self._largest_group
            prompt_caches, row_caches = self.prompts.slots.static, self.rows.slots.static
        step = make_step(rows, len(tokens), group_size, self.block.kv_heads, prompt_caches[0], row_caches[0])
        return (self.compiled or decode)(self.stack, step, prompt_caches, row_caches)[: len(tokens)]


def _cached_prefixes(sequences: Sequence[Tokens], prompts: SlotTable, rows: SlotTable) -> list[Tensor]:
    """For each sequence, the places of its longest prefix that a prompt holds, with one of its rows or without."""
    held: dict[Tokens, tuple[_Sequence, _Sequence | None]] = {each.tokens: (each, None) for each in prompts.held}
    present = set(prompts.held)
    for each in rows.held:
        if each.prompt in present:
            held[each.prompt.tokens + tuple(each.tokens)] = each.prompt, each
    in_order, found = sorted(held), []
    for tokens in sequences:
        at = bisect_left(in_order, tokens)  # its neighbours share the most with it
        neighbours = in_order[max(0, at - 1) : at + 1]
        length, best = max(((common_length(tokens, each), each) for each in neighbours), default=(0, ()))
        prompt, row = held.get(best, (None, None))
        parts = [table.places(each) for table, each in ((prompts, prompt), (rows, row)) if each is not None]
        found.append(torch.cat(parts)[:length] if length else torch.empty(0))
    return found


def _capacity(model: Any, block: Block, prompts: Sequence[Tokens], longest: int, new_tokens: int) -> tuple[int, int]:
    """The most rows, and the prompts to go with them, that fit the block. Their logits count towards it."""
    budget = block.memory.nbytes
    token_bytes, logits_bytes = memory_costs(model)
    row_bytes, prompt_bytes = new_tokens * token_bytes + logits_bytes, longest * token_bytes
    require_room(row_bytes + prompt_bytes, budget)
    distinct = len(set(prompts))
    for rows in range(min(len(prompts), budget // row_bytes), 1, -1):
        # Twice a full batch's prompts, since each group's last row holds its prompt while new groups start.
        prompt_slots = min(distinct, rows, 2 * -(-rows * distinct // len(prompts)))
        if rows * row_bytes + prompt_slots * prompt_bytes <= budget:
            return rows, prompt_slots
    return 1, 1
