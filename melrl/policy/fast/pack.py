"""Sequences laid end to end without padding, with each shared prefix stored once.

In sorted order, a sequence shares its longest prefix with the one before it. So a group's prompt, the system prompt
and MEL's instruction are each computed once, and their gradient is the sum over all that follow them.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from melrl.policy.fast.attention import Branches
from melrl.records import Tokens

# A pass reads every weight however few its tokens are, which takes about as long as this many more.
PACK_COST = 32


def common_length(first: Tokens, second: Tokens) -> int:
    differing = (at for at, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differing, min(len(first), len(second)))


def _in_prefix_order(sequences: Sequence[Tokens]) -> Iterator[tuple[int, int]]:
    """Each index, with the number of tokens that it shares with the one before."""
    previous: Tokens = ()
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):
        yield index, common_length(previous, sequences[index])
        previous = sequences[index]


def split_into_packs(sequences: Sequence[Tokens], budget: int) -> list[list[int]]:
    """The sequences' indices, in the packs that cost least. A pack computes its first prefix anew, so groups stay whole
    where they can."""
    order = list(_in_prefix_order(sequences))
    costs, starts = [0.0], [0]  # of the best split of the first n sequences, and where its last pack starts
    for end in range(1, len(order) + 1):
        choices: list[tuple[float, int]] = []
        after_first = 0.0
        for start in reversed(range(end)):
            index, shared = order[start]
            fullness = (len(sequences[index]) + after_first) / budget
            if choices and fullness > 1:
                break
            # The square breaks ties in favour of even packs, whose peak is lower.
            choices.append((costs[start] + shared + PACK_COST + fullness**2, start))
            after_first += len(sequences[index]) - shared * (1 - Branches.SHARED_TOKEN_COST)
        cost, start = min(choices)
        costs.append(cost)
        starts.append(start)
    packs, end = [], len(order)
    while end:
        packs.append([index for index, _ in order[starts[end] : end]])
        end = starts[end]
    return packs[::-1]


class Pack:
    """One micro-batch: the model reads `ids` and `positions` [tokens], and `paths[i]` says where sequence i lies."""

    def __init__(self, sequences: Sequence[Tokens], device: torch.device) -> None:
        ids: list[int] = []
        positions: list[int] = []
        path: list[int] = []
        paths: dict[int, Tensor] = {}
        branches: list[tuple[Tensor, int]] = []
        for index, shared in _in_prefix_order(sequences):
            own = sequences[index][shared:]
            path = [*path[:shared], *range(len(ids), len(ids) + len(own))]
            paths[index] = torch.tensor(path, device=device)
            ids += own
            positions += range(shared, len(path))
            if own:
                branches.append((paths[index], len(own)))
        self.ids = torch.tensor(ids, device=device)
        self.positions = torch.tensor(positions, device=device)
        self.paths = [paths[index] for index in range(len(sequences))]
        self._branches = Branches([path for path, _ in branches], [count for _, count in branches])

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        seen = self._branches.key_index
        return self._branches.attend(query, key.index_select(0, seen), value.index_select(0, seen), scale)
