"""A model's sizes, from its config alone."""

from dataclasses import dataclass
from typing import Any

import torch

from melrl.policy import fast, loading, published
from melrl.policy.backend import kv_shape
from melrl.policy.settings import Lora


@dataclass(frozen=True)
class Footprint:
    """The sizes of a model, as counts of numbers and not as bytes.

    Attributes:
        weights: All of the base's, with tied ones counted once.
        outside_layers: Those of the embeddings and the head.
        largest_layer: Those of one layer.
        adapter: The adapter's, or 0.
        cached: For one token in the KV cache.
        kept_by_layer: For one token, what a layer keeps for the backward pass.
    """

    weights: int
    outside_layers: int
    largest_layer: int
    adapter: int
    layers: int
    width: int
    vocabulary: int
    cached: int
    kept_by_layer: int
    fast: bool

    @classmethod
    def of(cls, name: str, lora: Lora | None, adapter: str | None, fast_path: bool) -> "Footprint":
        model = loading.load_outline(name, torch.float32, published.architecture_of(name))
        config = model.config.get_text_config()
        weights = _count(model)
        by_layer = [_count(layer) for layer in loading.layers_of(model)]
        if lora is not None:
            loading.add_outline_of_adapter(model, lora, adapter)
        is_fast = fast_path and fast.obstacle(model) is None
        layers, kv_heads, head_size = kv_shape(config)
        width, keys = config.hidden_size, kv_heads * head_size
        queries = (getattr(config, "num_attention_heads", None) or 1) * head_size
        wide = getattr(config, "intermediate_size", None) or 4 * width
        # Each norm's output, and its input if it is trained; attention's inputs and output; the MLP's gate and up.
        norms = (2 * width) * (1 if lora else 2) + (queries + keys if config.model_type == "qwen3" else 0)
        kept = norms + 3 * queries + 2 * keys + 2 * wide
        return cls(
            weights=weights,
            outside_layers=weights - sum(by_layer),
            largest_layer=max(by_layer, default=0),
            adapter=_count(model) - weights,
            layers=layers,
            width=width,
            vocabulary=config.vocab_size,
            cached=2 * layers * keys,
            kept_by_layer=kept if is_fast else 2 * kept,  # transformers' own MLP and norms keep about twice as much
            fast=is_fast,
        )


def _count(module: Any) -> int:
    return sum(weight.numel() for weight in module.parameters())
