"""The KV cache: one block of a fixed size, which each generation lays out in slots to suit its own lengths."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from melrl.policy.backend import kv_shape


class Block:
    """The cache's memory. A place holds one head's key or value for one token, and has one number in all layers."""

    def __init__(self, model: Any, size_bytes: int) -> None:
        layers, self.kv_heads, head_size = kv_shape(model.config)
        places = size_bytes // (layers * head_size * model.dtype.itemsize)
        self.memory = torch.empty(layers, places, head_size, dtype=model.dtype, device=model.device)
        self._cleared = 0

    def clear_up_to(self, end: int) -> None:
        """Zero each place once. Attention gives an unused one a weight of 0, so it may hold any number but NaN."""
        self.memory[:, self._cleared : end].zero_()
        self._cleared = max(self._cleared, end)

    def read(self, layer: int, places: Tensor) -> Tensor:
        return self.memory[layer].index_select(0, places.flatten()).unflatten(0, places.shape)

    def write(self, layer: int, places: Tensor, vectors: Tensor) -> None:
        self.memory[layer].index_copy_(0, places.flatten(), vectors.flatten(0, -2))

    def copy(self, moves: list[tuple[Tensor, Tensor]]) -> None:
        """Copy from each first set of places to the second, all at once, so they may overlap."""
        if moves:
            sources, targets = map(torch.cat, zip(*moves, strict=True))
            for layer in range(len(self.memory)):
                self.write(layer, targets, self.read(layer, sources))


class Slots:
    """The part of a block from the place `start`, as `count` sequences of up to `width` tokens."""

    def __init__(self, block: Block, start: int, count: int, width: int) -> None:
        self.count, self.width = count, width
        shape = (2, count, block.kv_heads, width)  # keys, then values
        self.end = start + 2 * count * block.kv_heads * width
        block.clear_up_to(self.end)
        self._vectors = block.memory[:, start : self.end].unflatten(1, shape)
        self._first_places = torch.arange(start, self.end, width, device=block.memory.device).view(shape[:3])

    def places(self, slot: int, length: int) -> Tensor:
        """The places [tokens, key or value, kv_head] of a slot's first tokens."""
        return self._first_places[:, slot] + torch.arange(length, device=self._vectors.device)[:, None, None]

    def by_layer(self, count: int, width: int) -> tuple[Tensor, ...]:
        """The first slots' first tokens, as views [key or value, slot x kv_head, width, head_size]."""
        return self._vectors[:, :, :count, :, :width].flatten(2, 3).unbind()

    @cached_property
    def static(self) -> list[Tensor]:
        """All slots by layer, for a compiler. It would copy a whole block to write into one of its known views."""
        tensors = [torch.from_dlpack(view) for view in self.by_layer(self.count, self.width)]
        for tensor in tensors:
            torch._dynamo.mark_static_address(tensor)  # so that a CUDA graph works on it in place
        return tensors
