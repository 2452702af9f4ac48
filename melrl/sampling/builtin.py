"""The built-in sampler. It takes no top-k, top-p or penalty from the model's config."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from melrl.errors import require
from melrl.policy.backend import fill_gaps, logits_chunk
from melrl.policy.memory import naming_the_budget
from melrl.policy.policy import Policy, require_fit
from melrl.records import Completion, Tokens
from melrl.sampling.base import Request, Sampler, Sampling, Tick, text_of
from melrl.sampling.truncation import left_out

STRETCH = 128  # of tokens. A running sum over the whole vocabulary is serial, and slow


@dataclass
class _Row:
    index: int
    random: np.random.Generator
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    entropy: float = 0.0


class LocalSampler(Sampler):
    def __init__(self, policy: Policy | None = None) -> None:
        if policy is not None:  # otherwise `start` gives it
            self.policy, self.context_length = policy, policy.context_length
        self._has_whole_copy = False

    def sync(self, changed: bool = True) -> None:
        """Gather a sharded policy's weights into a whole copy. Any other policy is sampled from directly."""
        copy = self.policy.gathered
        if copy is None:
            return
        if not self._has_whole_copy:
            remedy = "the built-in sampler needs the whole model on each device. Sample on vLLM, with --config vllm"
            self._context.ranks.gather(naming_the_budget("gathering the weights", remedy)(copy.allocate))
        if changed or not self._has_whole_copy:
            copy.fill(dict(self.policy.base.named_parameters()))
            self._has_whole_copy = True

    def pause(self) -> None:
        self.policy.stop_generating()
        self._has_whole_copy = False

    def stop(self) -> None:
        self.pause()
        super().stop()

    @torch.no_grad()
    @naming_the_budget("generating", "lower model.compute.kv_cache_gb, or sample on vLLM")
    def sample(self, requests: Sequence[Request], sampling: Sampling, tick: Tick = lambda _: None) -> list[Completion]:
        if not requests:
            return []
        for request in requests:
            require_fit(request.prompt, min(sampling.max_new_tokens, request.room), self.policy.context_length)
        waiting = sorted(range(len(requests)), key=lambda index: requests[index].prompt)
        prompts = [requests[index].prompt for index in waiting]
        decoder = self.policy.decoder(prompts, sampling.max_new_tokens)
        stops = self.policy.prompter.stop_strings + sampling.stop
        done: dict[int, Completion] = {}
        rows: list[_Row] = []
        logits: Tensor | None = None
        while len(done) < len(requests):
            tick((len(done) + sum(len(row.tokens) for row in rows) / sampling.max_new_tokens) / len(requests))
            if waiting and (first := decoder.admit(prompts)) is not None:
                rows += [_Row(index, np.random.default_rng(requests[index].seed)) for index in waiting[: len(first)]]
                del waiting[: len(first)], prompts[: len(first)]
                logits = first if logits is None else torch.cat([logits, first])
            assert logits is not None
            uniforms = [row.random.random(dtype=np.float32) for row in rows]
            drawn = draw(logits, uniforms, sampling.temperature, sampling.top_p, sampling.top_k)
            for row, (token, logprob, entropy) in zip(rows, drawn, strict=True):
                row.tokens.append(int(token))
                row.logprobs.append(logprob)
                row.entropy += entropy
                finished = self._is_finished(row.tokens, stops)
                if finished or len(row.tokens) == min(sampling.max_new_tokens, requests[row.index].room):
                    done[row.index] = self._completion(requests[row.index].prompt, row, stops)
            kept = fill_gaps([row.index not in done for row in rows])
            rows = [rows[slot] for slot in kept]
            logits = decoder.advance(kept, [row.tokens[-1] for row in rows])
        return [done[index] for index in range(len(requests))]

    def at_once(self, requests: Sequence[Request], sampling: Sampling) -> int:
        """Of later turns, as many as the cache holds, since one that it drops has to be read again from its start."""
        if not requests[0].turn:
            return len(requests)
        longest = accumulate((len(request.prompt) + sampling.max_new_tokens for request in requests), max)
        return max(1, sum(count <= self.policy.cached_rows(length) for count, length in enumerate(longest, start=1)))

    def _is_finished(self, tokens: list[int], stops: tuple[str, ...]) -> bool:
        if tokens[-1] in self.policy.prompter.stop_ids:
            return True
        if not stops:
            return False
        # A token is at least one byte. One more keeps a leading space that decoding would strip.
        tail = self.policy.prompter.decode(tokens[-1 - max(len(stop.encode()) for stop in stops) :])
        return any(stop in tail for stop in stops)

    def _completion(self, prompt: Tokens, row: _Row, stops: tuple[str, ...]) -> Completion:
        text, finished = text_of(self.policy.prompter, row.tokens, stops)
        return Completion(text, finished, prompt, tuple(row.tokens), tuple(row.logprobs), row.entropy / len(row.tokens))


def draw(
    logits: Tensor, uniforms: Sequence[float], temperature: float, top_p: float = 1.0, top_k: int | None = None
) -> list[list[float]]:
    """(token, log-prob, entropy) for each row of logits [rows, vocabulary], by the inverse of the distribution."""
    size, levels = logits_chunk(logits.shape[1], logits.device), torch.tensor(uniforms, device=logits.device)[:, None]
    chunks = zip(logits.split(size), levels.split(size), strict=True)
    drawn = torch.cat([_draw(*chunk, temperature, top_p, top_k) for chunk in chunks]).cpu()  # waits for the device
    require(bool(drawn.isfinite().all()), "The model's logits are not finite. Check its weights and learning rate.")
    return drawn.tolist()


def _draw(logits: Tensor, levels: Tensor, temperature: float, top_p: float, top_k: int | None) -> Tensor:
    # In few passes, and in place: these are the largest tensors of a decode step.
    scaled = logits.float().clamp_(min=-1e9)
    if temperature not in (0, 1):
        scaled.sub_(scaled.amax(-1, keepdim=True)).div_(temperature).clamp_(min=-1e9)
    if top_p < 1 or top_k is not None:
        scaled.masked_fill_(left_out(scaled, top_k, top_p), -1e9)
    weights = scaled.softmax(-1)
    tokens = _inverse(weights, levels) if temperature else scaled.argmax(-1, keepdim=True)
    logprobs = weights.gather(1, tokens).log()
    entropy = -logprobs - scaled.sub_(scaled.gather(1, tokens)).mul_(weights).sum(-1, keepdim=True)
    return torch.cat([tokens, logprobs, entropy], 1)


def _inverse(weights: Tensor, levels: Tensor) -> Tensor:
    """Where each row's running sum passes its level [rows, 1]: first the stretch of the vocabulary, then the token."""
    stretches = pad(weights, (0, -weights.shape[1] % STRETCH)) if weights.shape[1] % STRETCH else weights
    stretches = stretches.unflatten(1, (-1, STRETCH))
    stretch, levels = _search(stretches.sum(-1), levels)
    within, _ = _search(stretches.take_along_dim(stretch[..., None], 1)[:, 0], levels)
    return (stretch * STRETCH + within).clamp_(max=weights.shape[1] - 1)


def _search(weights: Tensor, levels: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's column, and the level within that column's weight. A level is in [0, 1)."""
    sums = pad(weights.cumsum(-1), (1, 0))
    targets = levels * sums[:, -1:]
    columns = torch.searchsorted(sums, targets, right=True).clamp_(max=weights.shape[1]) - 1
    before, after = sums.gather(1, columns), sums.gather(1, columns + 1)
    return columns, ((targets - before) / (after - before)).clamp_(max=1 - 2**-24)
