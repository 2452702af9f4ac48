"""What a job's tensors take on one device, by part. `benchmarks/sharding.py` holds these estimates to measurements."""

from dataclasses import dataclass
from typing import NamedTuple

from melrl.policy.backend import CPU_LOGITS_CHUNK, GPU_LOGITS_CHUNK
from melrl.policy.fast.linear import MAX_PACKED_BYTES
from melrl.policy.footprint import Footprint
from melrl.policy.memory import GPU_CACHE_SHARE
from melrl.sampling.vllm.server import TRAINERS_RESERVE

FP32 = 4
USABLE = 0.9  # of a device; the rest is for the driver, the communication library and the allocator's gaps
QUANTIZED_BYTES = {"4bit": 0.5 + FP32 / 64, "8bit": 1.0}


class PhaseBytes(NamedTuple):
    """Bytes in each phase of a step."""

    sampling: float = 0.0
    update: float = 0.0


@dataclass(frozen=True)
class JobSpec:
    """The settings that decide memory.

    Attributes:
        itemsize: Bytes of a number in the products.
        engines: vLLM's on a machine, and `server_gpus` the GPUs of each; 0 if it uses none of the trainer's.
        longest: Tokens in the longest sequence of an update.
        averages: Moving averages of the trained weights, and `teacher_weights` those of other models, for teachers.
    """

    model: Footprint
    on_gpu: bool
    device_bytes: float
    devices: int
    nodes: int
    sharded: bool
    all_weights: bool
    itemsize: int
    quantization: str | None
    reference: bool
    vllm: bool
    engines: int
    server_gpus: int
    server_sleeps: bool
    micro_batch_tokens: int
    kv_cache_gb: float
    gradient_checkpointing: bool
    problems: int
    group_size: int
    prompt_tokens: int
    max_new_tokens: int
    longest: int
    averages: int = 0
    teacher_weights: int = 0

    @property
    def ranks(self) -> int:
        return self.devices * self.nodes

    @property
    def trained(self) -> int:
        return self.model.weights if self.all_weights else self.model.adapter

    def parts(self) -> dict[str, PhaseBytes]:
        shards = self.ranks if self.sharded else 1
        trained = FP32 * self.trained / (shards if self.all_weights else 1)
        weights = trained + self._other_weights() / shards
        reference = self.reference * (self.itemsize * self.model.weights / shards if self.all_weights else trained)
        buckets = trained if self.ranks > 1 and not self.sharded else 0  # DDP allocates them, though they go unused
        teachers = self.averages * trained + self.itemsize * self.teacher_weights / shards
        stays = self.vllm and not self.server_sleeps
        held = {
            "weights": PhaseBytes(weights, weights),
            "gradients": PhaseBytes(buckets, trained + buckets + self._unreduced_gradients()),
            "optimiser": PhaseBytes(2 * trained, 2 * trained),
            "reference": PhaseBytes(reference, reference),
            **({"teachers": PhaseBytes(teachers, teachers)} if teachers else {}),
            "activations": PhaseBytes(update=self._activations()),
            "copies of weights": PhaseBytes(
                self._sampled_copy(), self._gathered_layers() + stays * self._sampled_copy()
            ),
        }
        cache = self._cache(sum(use.sampling for use in held.values()))
        return held | {"cache": PhaseBytes(cache, stays * cache)}

    def host_bytes(self) -> float:
        """Host memory: all weights during a sync, or under an adapter the base of each sleeping engine."""
        copies = self.vllm if self.all_weights else self.engines * self.server_sleeps
        return copies * self.itemsize * self.model.weights

    def cached_rows(self) -> int:
        """How many rollouts at full length the KV cache of one of vLLM's engines holds."""
        row = self.itemsize * self.model.cached * (self.prompt_tokens + self.max_new_tokens)
        return int(self.server_gpus * self.parts()["cache"].sampling / row)

    def total(self) -> PhaseBytes:
        return PhaseBytes(*map(sum, zip(*self.parts().values(), strict=True)))

    def excess(self) -> float:
        """Bytes over what the device can give, in both phases together."""
        return sum(max(0.0, phase - USABLE * self.device_bytes) for phase in self.total())

    def _other_weights(self) -> float:
        """Bytes of the frozen base, or of the rounded copy that an unsharded model computes with."""
        model = self.model
        if self.all_weights:
            return 0 if self.sharded or self.itemsize == FP32 else self.itemsize * model.weights
        in_layers = QUANTIZED_BYTES.get(str(self.quantization), self.itemsize)
        return self.itemsize * model.outside_layers + in_layers * (model.weights - model.outside_layers)

    def _unreduced_gradients(self) -> float:
        """Bytes of the gradients that are not yet reduced over the ranks.

        The head's is whole for all of a backward pass. At its end, FSDP widens it and the embeddings' to fp32.
        """
        if not self.all_weights:
            return 0
        head = self.itemsize * self.model.vocabulary * self.model.width
        if not self.sharded:
            return head + max(0, head - self._activations())
        layer = (self.itemsize + FP32) * self.model.largest_layer
        return head + layer + max(0, FP32 * self.model.outside_layers - self._activations())

    def _gathered_layers(self) -> float:
        """Bytes that FSDP holds gathered: the embeddings and head, the layer that runs, and the next one."""
        return self.sharded * self.itemsize * (self.model.outside_layers + 2 * self.model.largest_layer)

    def _activations(self) -> float:
        model, rows = self.model, self.problems * self.group_size
        all_tokens = self.problems * self.prompt_tokens + rows * self.max_new_tokens
        tokens = max(self.longest, min(self.micro_batch_tokens, all_tokens))
        # The backward pass of one layer holds about as much again as that layer kept.
        kept = model.layers * model.width + 2 * model.kept_by_layer
        if not self.gradient_checkpointing:
            kept = (model.layers + 1) * model.kept_by_layer
        logits = tokens * model.vocabulary
        if model.fast or not self.sharded:
            logits = min(logits, GPU_LOGITS_CHUNK if self.on_gpu else CPU_LOGITS_CHUNK * (1 if model.fast else 64))
        return tokens * (self.itemsize * kept + 2 * FP32 * model.width) + (2 if model.fast else 4) * FP32 * logits

    def _sampled_copy(self) -> float:
        whole = self.itemsize * self.model.weights
        if self.vllm:
            return whole / self.server_gpus if self.server_gpus else 0
        packs = self.model.fast and not self.on_gpu and not self.quantization
        return whole * (self.sharded + (packs and whole <= MAX_PACKED_BYTES))

    def _cache(self, others: float) -> float:
        token = self.itemsize * self.model.cached
        if self.vllm:  # it takes what is left, and needs one sequence
            left = (1 - TRAINERS_RESERVE) * self.device_bytes - others
            return max(left, token * self.longest / self.server_gpus) if self.server_gpus else 0
        row = token * self.max_new_tokens + 3 * FP32 * self.model.vocabulary
        wanted = -(-self.problems // self.ranks) * (token * self.prompt_tokens + self.group_size * row)
        block = self.kv_cache_gb * 2**30
        if not self.model.fast:
            return min(block, wanted)
        # As `largest_block` bounds it.
        largest = GPU_CACHE_SHARE * (self.device_bytes - others) if self.on_gpu else self.device_bytes / 2
        return min(block, max(largest, token * self.longest))
