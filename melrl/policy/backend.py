"""What the fast and the plain path each provide."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from melrl.errors import require
from melrl.policy.readout import Readout
from melrl.records import Tokens

# fp32 logits are made this many at a time (2 MiB), which stay in the processor's cache.
CPU_LOGITS_CHUNK = 2**19
GPU_LOGITS_CHUNK = 2**27


class Continuation(NamedTuple):
    """Target tokens to score after a prompt."""

    prompt: Tokens
    target: Tokens
    temperature: float = 1.0

    @property
    def inputs(self) -> Tokens:
        """The tokens that the model reads: all but the last of the target, which predicts nothing."""
        return self.prompt + self.target[:-1]


# What a rank scores to stay in step with the others, when it has nothing of its own for a sharded model.
PADDING = [Continuation((0, 0), (0,))]


class Decoder(Protocol):
    """The rows that are being generated, with their KV cache."""

    def admit(self, prompts: Sequence[Tokens]) -> Tensor | None:
        """Append as many of the leading prompts as fit. Returns their logits [admitted, vocabulary], or None."""

    def advance(self, rows: list[int], tokens: list[int]) -> Tensor | None:
        """Keep only the rows from `fill_gaps`, and feed each its token. Returns their logits, or None for no row."""


class Backend(ABC):
    @abstractmethod
    def decoder(self, prompts: Sequence[Tokens], max_new_tokens: int, budget_bytes: int) -> Decoder:
        """A decoder sized for these rows, in which equal prompts are neighbours."""

    @abstractmethod
    def split(self, sequences: Sequence[Tokens]) -> list[list[int]]:
        """Indices of the sequences, in micro-batches within the token budget."""

    @abstractmethod
    def logprobs(self, batch: Sequence[Continuation], read: Readout | None = None) -> list[Tensor]:
        """fp32 log-probs [len(target)] of each continuation, or what `read` gives, in one forward pass."""

    def forget_weights(self) -> None:  # noqa: B027 (optional, like the next)
        """Drop whatever was computed from the weights."""

    def release(self) -> None:  # noqa: B027
        """Free all that is kept from one decoder to the next."""


def fill_gaps(alive: Sequence[bool]) -> list[int]:
    """The live slots, with the last ones moved into the gaps: the order in which the fewest caches are copied."""
    count = sum(alive)
    spare = [slot for slot in range(count, len(alive)) if alive[slot]]
    return [slot if alive[slot] else spare.pop() for slot in range(count)]


def logits_chunk(breadth: int, device: torch.device) -> int:
    """How many tokens to score at once over a vocabulary of this size, or the other way round."""
    fitting = max(1, (CPU_LOGITS_CHUNK if device.type == "cpu" else GPU_LOGITS_CHUNK) // breadth)
    return 2 ** (fitting.bit_length() - 1)  # matrix kernels are slower at odd sizes


def tokens_at_once(model: Any) -> int:
    """How many tokens get whole logits at once. On a CPU, more than its cache holds: a chunk reads the whole head."""
    chunk = logits_chunk(model.config.get_text_config().vocab_size, model.device)
    return 64 * chunk if model.device.type == "cpu" else chunk


def flatten_targets(batch: Sequence[Continuation], device: torch.device) -> tuple[Tensor, Tensor]:
    """Every target token [n] of the batch, and its temperature [n]."""
    targets = [token for item in batch for token in item.target]
    temperatures = [item.temperature for item in batch for _ in item.target]
    return torch.tensor(targets, device=device), torch.tensor(temperatures, device=device)


def kv_shape(config: Any) -> tuple[int, int, int]:
    """Layers, and the widest one's KV heads and head size. One without attention counts as having one wide head."""
    shapes = []
    for layer in config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]:
        heads = getattr(layer, "num_attention_heads", None) or 1
        kv_heads = getattr(layer, "num_key_value_heads", None) or heads
        shapes.append((kv_heads, getattr(layer, "head_dim", None) or layer.hidden_size // heads))
    return config.num_hidden_layers, *max(shapes, key=math.prod)


def memory_costs(model: Any) -> tuple[int, int]:
    """Bytes for one cached token, and for the logits and probabilities of one row."""
    config = model.config.get_text_config()
    layers, kv_heads, head_size = kv_shape(config)
    return 2 * layers * kv_heads * head_size * model.dtype.itemsize, 3 * 4 * config.vocab_size


def require_room(needed_bytes: int, budget_bytes: int) -> None:
    require(
        needed_bytes <= budget_bytes,
        f"One completion needs {needed_bytes / 2**30:.3g} GiB of KV cache, and there are {budget_bytes / 2**30:.3g}. "
        "Raise model.compute.kv_cache_gb if the device has room, or lower data.max_new_tokens.",
    )
