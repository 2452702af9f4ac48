"""More of a token's distribution than its own log-prob. All the logits exist only for one chunk of tokens at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

# (log-probs [n, vocabulary], targets [n], which of the batch's targets these are) -> one row for each
Readout = Callable[[Tensor, Tensor, slice], Tensor]


def of_targets(logprobs: Tensor, targets: Tensor, _: slice | None = None) -> Tensor:
    return logprobs.gather(1, targets[:, None])[:, 0]


@dataclass(frozen=True)
class Likeliest:
    """Reads the ids [n, count] of the likeliest of the first `vocabulary` tokens. One is always left for the rest."""

    count: int
    vocabulary: int

    def __call__(self, logprobs: Tensor, targets: Tensor, rows: slice) -> Tensor:
        return logprobs[:, : self.vocabulary].topk(min(self.count, self.vocabulary - 1)).indices.int()


class Scores(NamedTuple):
    sampled: Tensor  # [n]
    entropy: Tensor | None  # [n]
    top: Tensor | None  # [n, k + 1]: the log-probs of k given tokens, and of all the others together


@dataclass(frozen=True)
class Details:
    """Reads `Scores`, as columns. `ids` are [all the batch's targets, k]."""

    entropy: bool = False
    ids: Tensor | None = None

    def __call__(self, logprobs: Tensor, targets: Tensor, rows: slice) -> Tensor:
        columns = [of_targets(logprobs, targets)[:, None]]
        if self.entropy:
            finite = logprobs.clamp(min=torch.finfo(logprobs.dtype).min)
            columns.append(-(finite.exp() * finite).sum(1, keepdim=True))
        if self.ids is not None:
            ids = self.ids[rows].to(logprobs.device, torch.long)
            # The rest is summed, since 1 less the top's sum would be rounding noise for a near-certain token.
            columns += [logprobs.gather(1, ids), logprobs.scatter(1, ids, -torch.inf).logsumexp(1, keepdim=True)]
        return torch.cat(columns, 1)

    def unpack(self, columns: Tensor) -> Scores:
        top = None if self.ids is None else columns[:, 1 + self.entropy :]
        return Scores(columns[:, 0], columns[:, 1] if self.entropy else None, top)


def read_in_chunks(
    logits_of: Callable[[Tensor], Tensor],
    states: Tensor,
    targets: Tensor,
    temperatures: Tensor,
    read: Readout,
    size: int,
) -> Tensor:
    """Apply `read` to the log-probs of `size` of the states [n, width] at a time. The backward pass redoes each."""

    def chunk(part: Tensor, rows: slice) -> Tensor:
        return read((logits_of(part).float() / temperatures[rows, None]).log_softmax(-1), targets[rows], rows)

    parts = enumerate(states.split(size))
    return torch.cat(
        [checkpoint(chunk, part, slice(i * size, (i + 1) * size), use_reentrant=False) for i, part in parts]
    )
