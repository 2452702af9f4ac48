"""The policy: a model with the weights that are trained, and its reference. `kinds/` has the two ways to hold them."""

import logging
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from melrl.errors import require
from melrl.policy import fast, loading, memory, published, sharding
from melrl.policy.backend import Backend, Continuation, Decoder, memory_costs
from melrl.policy.memory import naming_the_budget
from melrl.policy.plain import PlainBackend
from melrl.policy.prompts import Prompter
from melrl.policy.readout import Readout
from melrl.policy.settings import Compute, Lora, PolicySettings, check_combination
from melrl.records import Tokens

logger = logging.getLogger("melrl")

_RESOLVED = ("architecture", "long_rope", "tokenizer")  # settings that `resolve` finds out


class Policy(ABC):
    """A model that samples and scores. It stays in eval mode, so that dropout never parts sampler from trainer.

    Args:
        settings: What to load.
        device: Where to load it.
        seed: Decides a new adapter's initial weights.
        state: An earlier policy's `state()`, to continue from.
        mesh: The ranks to shard it over. Every one of them must then make each call that scores or gives a checksum.
        quiet: Leave out the notice of the plain path, which another policy of the run has given.
    """

    adapter_rank: int  # only where there is an adapter

    def __init__(
        self,
        settings: PolicySettings,
        device: torch.device,
        seed: int = 0,
        state: Mapping[str, Any] | None = None,
        mesh: DeviceMesh | None = None,
        quiet: bool = False,
    ) -> None:
        self.settings = settings = resolve(settings, device, state)
        self.device, self.mesh = device, mesh
        self.dtype: torch.dtype = getattr(torch, settings.dtype)  # of the products
        check_combination(settings.lora, settings.adapter, settings.quantization, self.sharded)
        if state is not None:
            _check_settings(settings, state)
        tokenizer = published.load_tokenizer(settings.name, settings.tokenizer)
        with naming_the_budget("loading the model", "`melrl plan` shows what it needs, and which setting to change"):
            self.base = base = self._load_base()
            self.base_fingerprint = loading.fingerprint(base.named_parameters())
            self.prompter = Prompter(tokenizer, settings.prompt, base.config, base.generation_config)
            self.rope_switch = published.rope_switch(base.config)
            positions = max(getattr(base.config.get_text_config(), "max_position_embeddings", None) or 0, 0) or 2**31
            self.context_length: int = positions if settings.long_rope else self.rope_switch or positions
            self.model = self._make_trainable(base, seed, state).eval()
            self.gathered = None
            if mesh is not None:
                self.gathered = sharding.GatheredCopy(base, device, self.dtype, self._replicated().values())
            if settings.compute.gradient_checkpointing:
                loading.checkpoint_layers(base)
            self.path = _choose_path(base, settings.compute, quiet)
            self.backend = self._backend(base)
            self._generating = self.backend if self.gathered is None else self._backend(self.gathered.model)
            self.parameters = self._place(base)
        if state is not None:
            self.restore(state)

    @abstractmethod
    def _load_base(self) -> Any: ...

    @abstractmethod
    def _make_trainable(self, base: Any, seed: int, state: Mapping[str, Any] | None) -> Any: ...

    def _replicated(self) -> dict[str, Any]:
        """The weights that sharding leaves whole."""
        return {}

    @abstractmethod
    def _place(self, base: Any) -> dict[str, Any]:
        """Put the weights on the device, and give those that the optimiser steps, by name."""

    def _backend(self, model: Any) -> Backend:
        compute = self.settings.compute
        assert compute.micro_batch_tokens is not None
        if self.path == "fast":
            return fast.FastBackend(model, compute.micro_batch_tokens, compute.compile_decoder)
        require(not compute.compile_decoder, "model.compute.compile_decoder needs the fast path. Unset it.")
        return PlainBackend(model, compute.micro_batch_tokens)

    @property
    def sharded(self) -> bool:
        return self.mesh is not None

    @property
    def trains_all_weights(self) -> bool:
        return self.settings.lora is None

    def refresh(self) -> None:
        """Call after `parameters` have changed, so that no copy of them is stale."""
        self._generating.forget_weights()

    def decoder(self, prompts: Sequence[Tokens], max_new_tokens: int) -> Decoder:
        """A decoder for these rows, within the cache's budget. Equal prompts must be neighbours."""
        return self._generating.decoder(prompts, max_new_tokens, self._cache_bytes)

    def cached_rows(self, length: int) -> int:
        """How many sequences of this length the cache's budget holds."""
        token_bytes, logits_bytes = self._memory_costs
        return self._cache_bytes // (length * token_bytes + logits_bytes)

    @cached_property
    def _memory_costs(self) -> tuple[int, int]:
        return memory_costs(self.base if self.gathered is None else self.gathered.model)

    @property
    def _cache_bytes(self) -> int:
        assert self.settings.compute.kv_cache_gb is not None
        return int(min(self.settings.compute.kv_cache_gb * 2**30, sys.maxsize))  # it may be infinite

    def stop_generating(self) -> None:
        """Free all that only generation uses."""
        self._generating.release()
        if self.gathered is not None:
            self.gathered.free()

    def fits(self, prompt: Tokens, new_tokens: int) -> bool:
        return len(prompt) + new_tokens <= self.context_length

    def micro_batches(self, continuations: Sequence[Continuation]) -> list[list[Continuation]]:
        indices = self.backend.split([item.inputs for item in continuations])
        return [[continuations[index] for index in batch] for batch in indices]

    def logprobs(self, batch: Sequence[Continuation], read: Readout | None = None) -> list[Tensor]:
        """The log-probs of one micro-batch's targets, or what `read` gives, with gradients if they are on."""
        return self.backend.logprobs(batch, read)

    @abstractmethod
    def base_logprobs(self, batch: Sequence[Continuation]) -> list[Tensor]:
        """Log-probs under the model of `settings.name` alone."""

    @abstractmethod
    def reference_logprobs(self, batch: Sequence[Continuation], read: Readout | None = None) -> list[Tensor]:
        """Log-probs under the policy that training started from."""

    @property
    def adapter_fingerprint(self) -> str:
        """The fingerprint of the adapter that training started from, if any."""
        return ""

    def checksum(self) -> list[int]:
        """A checksum of the trained weights, which shows a change whoever made it."""
        return sharding.bit_sums(self.parameters.values(), self.device)

    def describe(self) -> dict[str, Any]:
        """All that is needed to rebuild this policy on its base, apart from the trained weights."""
        return {
            "name": self.settings.name,
            "base_fingerprint": self.base_fingerprint,
            "dtype": self.settings.dtype,
            "budgets": self.settings.compute.budgets(),
            "shape": _shape(self.settings),
            **{name: getattr(self.settings, name) for name in _RESOLVED},
        }

    def state(self) -> dict[str, Any]:
        return {**self.describe(), "weights": self.parameters}

    def can_restore(
        self, settings: PolicySettings, device: torch.device, state: Mapping[str, Any], mesh: DeviceMesh | None
    ) -> bool:
        """Whether `restore` gives what a new policy of these arguments would, without loading the base again."""
        return (resolve(settings, device, state), device, mesh) == (self.settings, self.device, self.mesh)

    def restore(self, state: Mapping[str, Any]) -> None:
        """Load an earlier `state()`. Large weights are left out of it, or filled in by its `read(parameters)`."""
        _check_settings(self.settings, state)
        require(
            state["base_fingerprint"] == self.base_fingerprint,
            f"The checkpoint was trained on {state['name']}, and {self.settings.name} has other weights.",
        )
        if (saved := state.get("weights")) is None:
            return
        require(
            {name: w.shape for name, w in saved.items()} == {name: w.shape for name, w in self.parameters.items()},
            "The checkpoint's weights are of other layers than this model's.",
        )
        if "read" in state:
            state["read"](self.parameters)
        else:
            for name, parameter in self.parameters.items():
                sharding.copy_into(parameter, saved[name])
        self.refresh()


def require_fit(prompt: Tokens, new_tokens: int, context_length: int) -> None:
    require(
        len(prompt) + new_tokens <= context_length,
        f"A prompt of {len(prompt)} tokens and {new_tokens} new ones do not fit the model's context of "
        f"{context_length}.",
    )


def resolve(settings: PolicySettings, device: torch.device, state: Mapping[str, Any] | None) -> PolicySettings:
    """Make the automatic choices. A resumed run keeps its earlier ones, even on other hardware."""
    if state is not None:
        dtype, budgets = state["dtype"], state["budgets"]
    else:
        dtype = loading.choose_dtype(settings.dtype, device)
        budgets = memory.default_budgets(device, dtype).budgets()
    compute = replace(
        settings.compute, **{name: given or budgets[name] for name, given in settings.compute.budgets().items()}
    )
    # Under LongRoPE a run stays below the switch, unless its replies alone would take up half of that.
    switch = published.rope_switch(loading.load_config(settings.name))
    found: dict[str, Any] = {"long_rope": switch is not None and 2 * settings.new_tokens > switch}
    if state is None:
        found["architecture"] = published.architecture_of(settings.name, settings.adapter)
        found["tokenizer"] = published.tokenizer_files(settings.name, settings.adapter)
    else:  # before format 3, every run took AutoModelForCausalLM's class and the base's tokenizer
        found |= {name: state[name] for name in _RESOLVED if name in state}
    return replace(settings, dtype=dtype if settings.dtype == "auto" else settings.dtype, compute=compute, **found)


def _shape(settings: PolicySettings) -> dict[str, Any]:
    lora = {} if settings.lora is None else {f"lora.{name}": value for name, value in vars(settings.lora).items()}
    return {"adapter": settings.adapter, "quantization": settings.quantization, **lora}


def lora_of(state: Mapping[str, Any]) -> Lora | None:
    shape = state["shape"]
    return Lora(shape["lora.rank"], shape["lora.alpha"], shape["lora.targets"]) if "lora.rank" in shape else None


def _check_settings(settings: PolicySettings, state: Mapping[str, Any]) -> None:
    saved, wanted = ("all weights" if lora is None else "an adapter" for lora in (lora_of(state), settings.lora))
    require(
        saved == wanted,
        f"The checkpoint trained {saved}, and model.lora now asks for {wanted}. To go on from its model, give the "
        "folder from `melrl export --merge` as the model.name of a new run.",
    )
    for key, value in _shape(settings).items():
        saved = state["shape"][key]
        require(saved == value, f"The checkpoint was trained with model.{key}={saved}, not {value}.")


def _choose_path(base: Any, compute: Compute, quiet: bool) -> str:
    obstacle = fast.obstacle(base) if compute.fast_path else None
    if obstacle is not None and not quiet:
        logger.warning("This model takes the slower, plain path: %s.", obstacle)
    return "fast" if compute.fast_path and obstacle is None else "plain"
