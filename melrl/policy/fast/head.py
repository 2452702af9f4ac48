"""Log-probs of target tokens from hidden states, without ever holding all the logits."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from melrl.policy.backend import logits_chunk


def target_logprobs(hidden: Tensor, head: Tensor, targets: Tensor, temperatures: Tensor) -> Tensor:
    """fp32 log-probs [n], from hidden [n, size], the head [vocabulary, size], targets and temperatures [n]."""
    if not torch.is_grad_enabled():  # a weight would still ask for its gradient
        hidden, head = hidden.detach(), head.detach()
    return _TargetLogProbs.apply(hidden, head, targets[:, None], temperatures[:, None])


def _blocks(hidden: Tensor, head: Tensor, targets: Tensor) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """Each block of the vocabulary, its logits [n, block], each target's column [n, 1], and whether it is in there."""
    size = logits_chunk(len(hidden), head.device)
    for start in range(0, len(head), size):
        block = slice(start, start + size)
        logits = linear(hidden, head[block]).float()
        column = (targets - start).clamp(0, logits.shape[1] - 1)
        yield block, logits, column, column == targets - start


class _TargetLogProbs(torch.autograd.Function):
    """Log-softmax at the targets, a block of the vocabulary at a time.

    A log-prob is one number, so its whole gradient is one vector: head[target] less the expected head row.
    That vector is summed up while each block of the vocabulary is at hand, so only a trained head needs its logits
    again. The target is left out of the sums: for a near-certain token, the difference would be rounding noise.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, temperatures: Tensor) -> Tensor:
        # The target's logit, the largest so far, and relative to that, the other tokens' weight and weighted rows.
        own, top = torch.zeros_like(temperatures), torch.full_like(temperatures, -torch.inf)
        others, other_rows = torch.zeros_like(own), torch.zeros_like(hidden, dtype=torch.float32)
        for block, logits, column, is_here in _blocks(hidden, head, targets):
            own = logits.gather(1, column).where(is_here, own)
            earlier_top, top = top, top.maximum(logits.amax(1, keepdim=True))
            shrink = ((earlier_top - top) / temperatures).exp()
            weights = logits.sub_(top).div_(temperatures).exp_()
            weights.scatter_(1, column, weights.gather(1, column).masked_fill(is_here, 0))
            others = others * shrink + weights.sum(1, keepdim=True)
            if ctx.needs_input_grad[0]:
                other_rows.mul_(shrink).add_(weights.to(head.dtype) @ head[block])
        own = (own - top) / temperatures
        total = own.exp() + others
        if ctx.needs_input_grad[0]:
            slopes = (head[targets[:, 0]] * others).sub_(other_rows).div_(total * temperatures)
            for_head = (hidden, head, targets, temperatures, top, others, total) if ctx.needs_input_grad[1] else ()
            ctx.save_for_backward(slopes, *for_head)
        return own[:, 0] - total[:, 0].log()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        slopes, *for_head = ctx.saved_tensors
        of_head = _head_gradient(gradient[:, None], *for_head) if for_head else None
        return gradient[:, None] * slopes, of_head, None, None


def _head_gradient(
    gradient: Tensor,
    hidden: Tensor,
    head: Tensor,
    targets: Tensor,
    temperatures: Tensor,
    top: Tensor,
    others: Tensor,
    total: Tensor,
) -> Tensor:
    """The head's gradient: a row gets each hidden state, times 1 - p where it is the target, and -p elsewhere."""
    result, factor = torch.empty_like(head), gradient / (total * temperatures)
    for block, logits, column, is_here in _blocks(hidden, head, targets):
        weights = logits.sub_(top).div_(temperatures).exp_().neg_()
        weights.scatter_(1, column, others.where(is_here, weights.gather(1, column)))
        torch.mm(weights.mul_(factor).to(head.dtype).T, hidden, out=result[block])
    return result
