"""The plain path: padded batches through the model's own forward and cache. It suits any causal LM."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from melrl.errors import MelrlError, require
from melrl.policy.backend import Backend, Continuation, flatten_targets, memory_costs, require_room, tokens_at_once
from melrl.policy.memory import is_out_of_memory
from melrl.policy.readout import Readout, of_targets, read_in_chunks
from melrl.policy.sharding import is_sharded
from melrl.records import Tokens


def _run(model: Any, ids: Tensor, **options: Any) -> Any:
    if getattr(model.config.get_text_config(), "output_router_logits", False):  # for a balancing loss that goes unused
        options["output_router_logits"] = False
    return model(input_ids=ids, **options)


class PlainBackend(Backend):
    def __init__(self, model: Any, micro_batch_tokens: int) -> None:
        self.model = model
        self.micro_batch_tokens = micro_batch_tokens

    def decoder(self, prompts: Sequence[Tokens], max_new_tokens: int, budget_bytes: int) -> "PlainDecoder":
        token_bytes, logits_bytes = memory_costs(self.model)
        row_bytes = (max(map(len, prompts)) + max_new_tokens) * token_bytes + logits_bytes
        require_room(row_bytes, budget_bytes)
        return PlainDecoder(self.model, budget_bytes // row_bytes)

    def split(self, sequences: Sequence[Tokens]) -> list[list[int]]:
        batches: list[list[int]] = []
        for index in sorted(range(len(sequences)), key=lambda index: -len(sequences[index])):
            if batches and (len(batches[-1]) + 1) * len(sequences[batches[-1][0]]) <= self.micro_batch_tokens:
                batches[-1].append(index)
            else:
                batches.append([index])
        return batches

    def logprobs(self, batch: Sequence[Continuation], read: Readout | None = None) -> list[Tensor]:
        device = self.model.device
        width = max(len(item.inputs) for item in batch)
        ids = torch.tensor([item.inputs + (0,) * (width - len(item.inputs)) for item in batch], device=device)
        real = torch.arange(width, device=device) < torch.tensor([[len(item.inputs)] for item in batch], device=device)

        def predicting(states: Tensor) -> Tensor:
            return torch.cat([states[row, len(item.prompt) - 1 : len(item.inputs)] for row, item in enumerate(batch)])

        if is_sharded(self.model):  # in one pass, since the ranks' numbers of chunks would differ
            head = self.model.get_output_embeddings()
            with head.register_forward_pre_hook(lambda _, inputs: (predicting(inputs[0])[None],)):
                states = _run(self.model, ids, attention_mask=real.long(), use_cache=False).logits[0]
        else:
            states = predicting(self._head_inputs(ids, real))
        logits_of = Tensor.float if is_sharded(self.model) else self._logits
        targets, size = flatten_targets(batch, device), tokens_at_once(self.model)
        values = read_in_chunks(logits_of, states, *targets, read or of_targets, size)
        return list(values.split([len(item.target) for item in batch]))

    def _head_inputs(self, ids: Tensor, real: Tensor) -> Tensor:
        """What the output head would read [rows, width, hidden], without computing its logits."""
        captured = []

        def capture(_: Any, inputs: tuple[Tensor]) -> tuple[Tensor]:
            captured.append(inputs[0])
            return (inputs[0][:, :1].detach(),)

        with self.model.get_output_embeddings().register_forward_pre_hook(capture):
            _run(self.model, ids, attention_mask=real.long(), use_cache=False)
        require(bool(captured), f"melrl cannot train a {self.model.config.model_type}: it bypasses its output head.")
        return captured[0]

    def _logits(self, hidden: Tensor) -> Tensor:
        """A chunk's logits, through the model's own last lines, since some models cap or scale them."""
        with self.model.get_output_embeddings().register_forward_pre_hook(lambda *_: (hidden[None],)):
            one_token = torch.ones(1, 1, dtype=torch.long, device=hidden.device)
            return _run(self.model, one_token, attention_mask=one_token, use_cache=False).logits[0]


class PlainDecoder:
    """Generates in waves: rows leave as they finish, and new ones enter when all have left."""

    def __init__(self, model: Any, capacity: int) -> None:
        self.model = model
        self.capacity = capacity
        self.cache: Any = None
        takes = inspect.signature(model.forward).parameters  # older releases of transformers use the later names
        self.cache_name = next((name for name in ("cache", "cache_params") if name in takes), "past_key_values")
        self.real = torch.empty(0)  # [rows, cached]: 0 at the left padding

    def admit(self, prompts: Sequence[Tokens]) -> Tensor | None:
        if self.cache is not None:
            return None
        wave = prompts[: self.capacity]
        distinct = {prompt: index for index, prompt in enumerate(dict.fromkeys(wave))}
        width = max(map(len, distinct))
        self.real = self._tensor([(0,) * (width - len(prompt)) + (1,) * len(prompt) for prompt in distinct])
        logits = self._forward(self._tensor([(0,) * (width - len(prompt)) + prompt for prompt in distinct]))
        rows = self._tensor([distinct[prompt] for prompt in wave])
        self._select(rows)
        return logits[rows]

    def advance(self, rows: list[int], tokens: list[int]) -> Tensor | None:
        if not rows:
            self.cache = None
            return None
        if len(rows) < len(self.real):
            self._select(self._tensor(rows))
        self.real = torch.nn.functional.pad(self.real, (0, 1), value=1)
        return self._forward(self._tensor(tokens)[:, None])

    def _select(self, rows: Tensor) -> None:
        with self._naming_failures():
            self.cache.reorder_cache(rows)  # unlike the batch_* methods, this also works on hybrid models
        self.real = self.real[rows]

    def _forward(self, ids: Tensor) -> Tensor:
        positions = (self.real.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        # A model with no attention keeps its past in a state, and masks only the tokens that it is given.
        attends = getattr(self.model.config.get_text_config(), "num_attention_heads", None)
        mask = self.real if attends else self.real[:, -ids.shape[1] :]
        with self._naming_failures():
            cache = {self.cache_name: self.cache, "use_cache": True}
            output = _run(self.model, ids, attention_mask=mask, position_ids=positions, logits_to_keep=1, **cache)
        self.cache = getattr(output, self.cache_name, None)
        require(self.cache is not None, f"melrl cannot sample from a {self.model.config.model_type}: it has no cache.")
        return output.logits[:, -1]

    @contextmanager
    def _naming_failures(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise MelrlError(
                f"melrl cannot sample from a {self.model.config.model_type}: transformers fails to run it on a padded "
                f"batch with a cache ({type(error).__name__}: {error})."
            ) from error

    def _tensor(self, values: Sequence[Any]) -> Tensor:
        return torch.tensor(values, device=self.model.device)
