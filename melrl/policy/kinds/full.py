"""A model whose every weight is trained. The optimiser's weights are fp32, since bf16 would lose a step of 1e-6."""

import gc
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from melrl.policy import loading, sharding
from melrl.policy.backend import Continuation
from melrl.policy.policy import Policy
from melrl.policy.readout import Readout


class FullPolicy(Policy):
    trains = True

    def _load_base(self) -> Any:
        return loading.load_stored(self.settings)

    def _make_trainable(self, base: Any, seed: int, state: Mapping[str, Any] | None) -> Any:
        return base.requires_grad_(self.trains)

    def _place(self, base: Any) -> dict[str, Any]:
        self._working: dict[str, Any] = {}  # the model's weights, where they are not the optimiser's
        held = torch.float32 if self.trains else self.dtype
        weights = self._move_to_device(base, held)
        if self.mesh is None and self.dtype != held:
            self._working = weights
            weights = {name: _master_of(weight, self.dtype) for name, weight in weights.items()}
        self._starting_checksum = sharding.bit_sums(weights.values(), self.device)
        return weights

    def _move_to_device(self, base: Any, dtype: torch.dtype) -> dict[str, Any]:
        if self.mesh is not None:
            sharding.shard(base, self.mesh, self.device, dtype, self.dtype, leave=())
        else:
            for weight in base.parameters():  # not `base.to(dtype)`, which would round the rotary frequencies too
                weight.data = weight.data.to(self.device, dtype, copy=True)
            base.to(self.device)
        return dict(base.named_parameters())

    @torch.no_grad()
    def refresh(self) -> None:
        for name, weight in self._working.items():
            weight.copy_(self.parameters[name])
        super().refresh()

    @torch.no_grad()
    def base_logprobs(self, batch: Sequence[Continuation]) -> list[Tensor]:
        if self.checksum() == self._starting_checksum:
            return self.logprobs(batch)
        values = self._load_initial_policy().logprobs(batch)
        gc.collect()  # a model is full of cycles
        return values

    @torch.no_grad()
    def reference_logprobs(self, batch: Sequence[Continuation], read: Readout | None = None) -> list[Tensor]:
        return self.reference.logprobs(batch, read)

    @cached_property
    def reference(self) -> Policy:
        """The initial model, loaded from the base's files when a loss first needs it, so no checkpoint holds it."""
        return self._load_initial_policy()

    def _load_initial_policy(self) -> Policy:
        """Load the base as this policy did. The description holds no weights, and proves the base unchanged."""
        return FrozenPolicy(self.settings, self.device, state=self.describe(), mesh=self.mesh, quiet=True)


class FrozenPolicy(FullPolicy):
    """A model that only scores and samples, and so needs no fp32 weights."""

    trains = False


def _master_of(weight: Parameter, dtype: torch.dtype) -> Parameter:
    """Rounds `weight` to `dtype`, and gives its fp32 values, on which its gradients then add up."""
    master = Parameter(weight.data)
    weight.data = weight.data.to(dtype)
    weight.register_post_accumulate_grad_hook(partial(_pass_gradient, master))
    return master


def _pass_gradient(master: Parameter, weight: Tensor) -> None:
    gradient, weight.grad = weight.grad, None
    if master.requires_grad and gradient is not None:
        master.grad = gradient.float() if master.grad is None else master.grad.add_(gradient)
