"""How the policy is built and how much memory it may use."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from melrl import limits
from melrl.errors import require
from melrl.prompt_format import PromptFormat

Dtype = Literal["auto", "float32", "bfloat16"]
Quantization = Literal["4bit", "8bit"]


@dataclass(frozen=True)
class Lora:
    """The shape of a new LoRA adapter.

    Attributes:
        rank: The rank of each update.
        alpha: The update is scaled by alpha / rank.
        targets: Names of the layers to adapt. By default, the linear layers of the language model's blocks.
    """

    rank: int = 16
    alpha: float = 32.0
    targets: list[str] | None = None

    def __post_init__(self) -> None:
        limits.require_within("model.lora.rank", self.rank, 1, limits.LORA_RANK)
        require(self.alpha > 0, f"model.lora.alpha must be positive, not {self.alpha}.")


def check_combination(lora: Lora | None, adapter: str | None, quantization: Quantization | None, sharded: bool) -> None:
    require(
        lora is not None or quantization is None,
        f"model.lora=null trains all weights, and {quantization} ones take no gradient. Unset model.quantization, or "
        "train an adapter.",
    )
    require(
        lora is not None or adapter is None,
        "model.lora=null trains all weights, and has no place for model.adapter. Merge it into its base, as "
        "`melrl export --merge` does, and give that folder as model.name.",
    )
    require(
        not (sharded and quantization),
        "trainer.strategy=fsdp cannot shard quantised weights. Unset model.quantization, or use ddp.",
    )


def check_sampler(quantization: Quantization | None, remote: bool) -> None:
    require(
        not (remote and quantization),
        f"With model.quantization={quantization}, vLLM would sample from the unquantised model, which is another "
        "policy than the one that is trained. Set --model.sampler=null, or leave model.quantization out of a new run.",
    )


@dataclass(frozen=True)
class Compute:
    """Memory budgets. They change speed and peak memory, and results only by rounding.

    Attributes:
        micro_batch_tokens: Tokens in one forward pass; a longer sequence runs alone. By default 4096 on a GPU, and on
            a CPU 640, or 1280 in bf16.
        kv_cache_gb: GiB for the rows that are generated at once. By default 1 on a CPU, and a quarter of a GPU.
        gradient_checkpointing: Recompute each layer in the backward pass: a third slower, in far less memory.
        fast_path: Use shared prefixes and continuous batching where the model allows it.
        compile_decoder: Run the built-in sampler's step through torch.compile, and CUDA graphs. Not yet run on a GPU.
    """

    micro_batch_tokens: int | None = None
    kv_cache_gb: float | None = None
    gradient_checkpointing: bool = False
    fast_path: bool = True
    compile_decoder: bool = False

    def __post_init__(self) -> None:
        for name, budget in self.budgets().items():
            require(budget is None or budget > 0, f"model.compute.{name} must be positive, not {budget}.")

    def budgets(self) -> dict[str, Any]:
        return {"micro_batch_tokens": self.micro_batch_tokens, "kv_cache_gb": self.kv_cache_gb}


@dataclass(frozen=True)
class PolicySettings:
    """The module's settings, and then what `policy.resolve` finds out from the model's files or a checkpoint.

    Attributes:
        new_tokens: The longest length cap of the run.
        architecture: The model's class in transformers, where it is not `AutoModelForCausalLM`'s.
        long_rope: Use LongRoPE's long factors at every length, and not its short ones up to its switch.
        tokenizer: The files of a starting adapter's tokenizer.
    """

    name: str
    adapter: str | None = None
    quantization: Quantization | None = None
    dtype: Dtype = "auto"
    lora: Lora | None = field(default_factory=Lora)
    compute: Compute = field(default_factory=Compute)
    prompt: PromptFormat = field(default_factory=PromptFormat)
    new_tokens: int = field(default=0, compare=False)
    architecture: str | None = None
    long_rope: bool = False
    tokenizer: Mapping[str, bytes] = field(default_factory=dict, repr=False)
