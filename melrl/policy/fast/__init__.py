"""The fast path: transformers' own Llama and Qwen layers, with our attention layout and output head."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from melrl.policy.backend import Backend, Continuation, flatten_targets, tokens_at_once
from melrl.policy.fast.attention import hidden_states, install_attention
from melrl.policy.fast.cache import Block
from melrl.policy.fast.decoder import FastDecoder
from melrl.policy.fast.head import target_logprobs
from melrl.policy.fast.layers import install_lean_forwards
from melrl.policy.fast.pack import Pack, split_into_packs
from melrl.policy.fast.stack import Stack
from melrl.policy.fast.step import decode
from melrl.policy.memory import largest_block, release_memory
from melrl.policy.readout import Readout, read_in_chunks
from melrl.policy.sharding import as_forward
from melrl.records import Tokens

FAMILIES = ("llama", "qwen2", "qwen3")


def obstacle(model: Any) -> str | None:
    """Why the fast path would not be exact for this model, if it would not."""
    config, head = model.config, model.get_output_embeddings()
    if config.model_type not in FAMILIES:
        return f"it is a {config.model_type} model, and the fast path knows {', '.join(FAMILIES)}"
    if set(getattr(config, "layer_types", None) or ()) - {"full_attention"}:
        return "it has sliding-window layers"
    if config.rope_parameters["rope_type"] in ("dynamic", "longrope"):
        return "its rotary frequencies depend on the batch's length"
    if type(head) is not torch.nn.Linear or head.bias is not None:
        return "its output head is adapted or has a bias"
    return None


class FastBackend(Backend):
    def __init__(self, model: Any, micro_batch_tokens: int, compile_decoder: bool = False) -> None:
        self.model = model
        self.micro_batch_tokens = micro_batch_tokens
        self._compiles = compile_decoder
        install_attention(model)
        install_lean_forwards(model)
        self._block: Block | None = None
        self._stack: Stack | None = None
        self._decoder: FastDecoder | None = None

    @cached_property
    def _compiled(self) -> Callable[..., Tensor] | None:
        """Made at its first use, since the weights may reach their device only after `__init__`."""
        mode = "reduce-overhead" if self.model.device.type == "cuda" else None  # CUDA graphs
        return torch.compile(decode, mode=mode) if self._compiles else None

    @torch.no_grad()
    def decoder(self, prompts: Sequence[Tokens], max_new_tokens: int, budget_bytes: int) -> FastDecoder:
        self._block = self._block or Block(self.model, min(budget_bytes, largest_block(self.model.device)))
        if self._stack is None or self._stack.is_stale():
            self.forget_weights()
            self._stack = Stack(self.model, may_pack=self._compiled is None)
        earlier = self._decoder if self._decoder and self._decoder.is_idle else None
        self._decoder = FastDecoder(
            self._stack, self._block, prompts, max_new_tokens, self.micro_batch_tokens, earlier, self._compiled
        )
        return self._decoder

    def split(self, sequences: Sequence[Tokens]) -> list[list[int]]:
        return split_into_packs(sequences, self.micro_batch_tokens)

    def logprobs(self, batch: Sequence[Continuation], read: Readout | None = None) -> list[Tensor]:
        if torch.is_grad_enabled():
            self.release()  # so that the cache and the activations never share the peak
        picked = as_forward(self.model, partial(self._score, batch, read))
        return list(picked.split([len(item.target) for item in batch]))

    def forget_weights(self) -> None:
        self._stack = self._decoder = None

    def release(self) -> None:
        self.forget_weights()
        if self._block is not None:
            self._block = None
            release_memory(self.model.device)

    def _score(self, batch: Sequence[Continuation], read: Readout | None) -> Tensor:
        pack = Pack([item.inputs for item in batch], self.model.device)
        hidden = hidden_states(self.model, pack.ids, pack.positions, pack.attend)
        predicting = torch.cat([path[len(item.prompt) - 1 :] for path, item in zip(pack.paths, batch, strict=True)])
        hidden, head = hidden.index_select(0, predicting), self.model.lm_head.weight
        targets = flatten_targets(batch, hidden.device)
        if read is None:
            return target_logprobs(hidden, head, *targets)
        return read_in_chunks(lambda part: part @ head.T, hidden, *targets, read, tokens_at_once(self.model))
