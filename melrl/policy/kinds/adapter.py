"""A frozen base with a trainable LoRA adapter. The reference shares the base."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from melrl.policy import loading, sharding
from melrl.policy.backend import Continuation
from melrl.policy.policy import Policy
from melrl.policy.readout import Readout


class AdapterPolicy(Policy):
    """Trains a LoRA adapter. Only the base is ever sharded: each rank holds the whole adapter, as under DDP."""

    def _load_base(self) -> Any:
        if self.mesh is not None:
            return loading.load_stored(self.settings)
        return loading.load_base(self.settings, self.device)

    def _make_trainable(self, base: Any, seed: int, state: Mapping[str, Any] | None) -> Any:
        assert self.settings.lora is not None
        if state is not None:
            return loading.add_described_adapter(base, state["adapter_config"])
        if self.settings.adapter is not None:
            return loading.add_existing_adapter(base, self.settings.adapter)
        with loading.placeholder_weights(base, None if self.mesh is None else self.dtype):
            return loading.add_new_adapter(base, self.settings.lora, seed)

    def _replicated(self) -> dict[str, Any]:
        return {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}

    def _place(self, base: Any) -> dict[str, Any]:
        adapter, config = self._replicated(), self.model.active_peft_config
        self.adapter_rank = max([config.r, *config.rank_pattern.values()])
        if self.mesh is not None:
            sharding.shard(base, self.mesh, self.device, self.dtype, self.dtype, leave=adapter.values())
        # A new adapter starts as no change, so its reference is the bare base.
        self._reference = _copy(adapter, self.device) if self.settings.adapter is not None else None
        return adapter

    @torch.no_grad()
    def base_logprobs(self, batch: Sequence[Continuation]) -> list[Tensor]:
        with self.model.disable_adapter():
            return self.logprobs(batch)

    @torch.no_grad()
    def reference_logprobs(self, batch: Sequence[Continuation], read: Readout | None = None) -> list[Tensor]:
        if self._reference is None:
            with self.model.disable_adapter():
                return self.logprobs(batch, read)
        current = {name: weight.data for name, weight in self.parameters.items()}
        try:
            self._swap_in(self._reference)
            return self.logprobs(batch, read)
        finally:
            self._swap_in(current)

    @property
    def adapter_fingerprint(self) -> str:
        return loading.fingerprint(self._reference.items()) if self._reference else ""

    def describe(self) -> dict[str, Any]:
        reference = self._reference and _copy(self._reference, torch.device("cpu"))
        return {**super().describe(), "adapter_config": loading.describe_adapter(self.model), "reference": reference}

    def state(self) -> dict[str, Any]:
        return {**self.describe(), "weights": _copy(self.parameters, torch.device("cpu"))}

    def restore(self, state: Mapping[str, Any]) -> None:
        super().restore(state)
        self._reference = state["reference"] and _copy(state["reference"], self.device)

    def _swap_in(self, weights: Mapping[str, Tensor]) -> None:
        for name, parameter in self.parameters.items():
            parameter.data = weights[name]


def _copy(weights: Mapping[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    return {name: weight.detach().to(device, copy=True) for name, weight in weights.items()}
