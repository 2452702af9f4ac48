"""Loading a base model and putting a LoRA adapter on it."""

import hashlib
import json
import logging
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model, load_peft_weights, set_peft_model_state_dict
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D
from transformers.utils import logging as transformers_logging

from melrl.errors import MelrlError, require
from melrl.policy.memory import release_memory
from melrl.policy.settings import Dtype, Lora, PolicySettings

# peft imports bitsandbytes for every adapter, which then misses an inference kernel that melrl never uses.
logging.getLogger("bitsandbytes.backends.cpu.ops").addFilter(lambda record: "gemm_4bit_forward" not in str(record.msg))

NO_CODE: dict[str, Any] = {"trust_remote_code": False}  # left unset, transformers asks whether to run it
_ROUTERS = frozenset({"gate", "router", "shared_expert_gate"})


def choose_dtype(dtype: Dtype, device: torch.device) -> Dtype:
    """Resolve `auto`: bf16 only where the processor has it, since emulated it is several times slower than fp32."""
    if dtype != "auto":
        return dtype
    return "bfloat16" if has_bf16(device) else "float32"


def has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    features = torch.cpu.get_capabilities()
    return device.type == "cpu" and bool(features.get("avx512_bf16") or features.get("amx_bf16"))


@contextmanager
def naming_load_failures(what: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise MelrlError(f"Cannot load {what}: {' '.join(str(error).split()):.400}") from error
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        if "trust_remote_code" in str(error):
            raise MelrlError(f"Cannot load {what}: it needs code of its own, which melrl never runs.") from error
        raise MelrlError(f"Cannot load {what}. Check the hub name or the folder. ({cause})") from error


@contextmanager
def without_progress_bars() -> Iterator[None]:
    """Hide transformers' bars for reading and writing weights. The hub's download bars stay."""
    previous = transformers_logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        transformers_logging.set_tqdm_hook(previous)


def load_tokenizer(name: str) -> Any:
    load_config(name)  # names a missing model more clearly than the tokenizer does
    with naming_load_failures(f"the model {name!r}"):
        return AutoTokenizer.from_pretrained(name, **NO_CODE)


def load_config(name: str) -> Any:
    with naming_load_failures(f"the model {name!r}"):
        return AutoConfig.from_pretrained(name, **NO_CODE)


def load_outline(name: str, dtype: torch.dtype, architecture: str | None = None) -> Any:
    """The model from its config alone: it has buffers, and its weights have only shapes."""
    config = load_config(name)
    with naming_load_failures(f"the model {name!r}"), init_empty_weights(include_buffers=False):
        if architecture is None:
            model = AutoModelForCausalLM.from_config(config, dtype=dtype, **NO_CODE)
        else:
            model = _class(architecture)._from_config(config, dtype=dtype)  # what every Auto class calls
    model.tie_weights()
    return model


def load_stored(settings: PolicySettings) -> Any:
    """A model to run in its dtype, with the weights as its files hold them: mapped, so that ranks share them."""
    name, dtype = settings.name, getattr(torch, settings.dtype)
    require(
        getattr(load_config(name), "quantization_config", None) is None,
        f"{name} is stored quantised, so it can be neither sharded nor trained in full. Choose an unquantised model.",
    )
    model = _from_pretrained(settings, dtype="auto")
    if model.dtype != dtype:  # a constant, such as Gemma's embedding scale, was rounded to the files' dtype
        saved = model.state_dict().keys()
        for key, buffer in load_outline(name, dtype, settings.architecture).named_buffers():
            if key not in saved and model.get_buffer(key).dtype != torch.float32:
                model.get_buffer(key).data = buffer
    return model


def _class(architecture: str | None) -> Any:
    kind = AutoModelForCausalLM if architecture is None else getattr(transformers, architecture, None)
    require(hasattr(kind, "from_pretrained"), f"This release of transformers has no {architecture}.")
    return kind


def _from_pretrained(settings: PolicySettings, **options: Any) -> Any:
    if settings.long_rope:
        options["config"] = config = load_config(settings.name)
        rope = config.get_text_config().rope_parameters
        rope |= {f"short_{key}": rope[f"long_{key}"] for key in ("factor", "mscale") if f"long_{key}" in rope}
    options["use_kernels"] = False  # on a GPU, transformers would download kernels, chosen for inference, and run them
    with naming_load_failures(f"the model {settings.name!r}"), without_progress_bars():
        return _class(settings.architecture).from_pretrained(settings.name, **options, **NO_CODE)


@contextmanager
def placeholder_weights(model: Any, dtype: torch.dtype | None) -> Iterator[None]:
    """Swap in empty weights of `dtype`. peft rounds a new adapter to its base's dtype, which must be the run's."""
    stored = {weight: weight.data for weight in model.parameters() if dtype not in (None, weight.dtype)}
    for weight in stored:
        weight.data = torch.zeros((), dtype=dtype).expand(weight.shape)
    try:
        yield
    finally:
        for weight, values in stored.items():
            weight.data = values


def load_base(settings: PolicySettings, device: torch.device) -> Any:
    dtype, quantization = getattr(torch, settings.dtype), settings.quantization
    options: dict[str, Any] = {}
    if quantization == "4bit":
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
    elif quantization == "8bit":
        options["quantization_config"] = BitsAndBytesConfig(load_in_8bit=True)
    model = _from_pretrained(settings, dtype=dtype, device_map={"": device}, **options)
    for module in model.modules():
        # With this set, bitsandbytes repacks a 4-bit layer for inference, and its gradients are silently wrong.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return model


def fingerprint(weights: Iterable[tuple[str, Any]]) -> str:
    """A hash of a sample of each weight, which tells models apart whatever their path and float type."""
    digest = hashlib.sha256()
    for name, weight in sorted(weights):
        digest.update(name.encode())
        # Quantised bytes differ between devices, and their scales do not.
        scales = weight.quant_state.absmax if hasattr(weight, "quant_state") else getattr(weight, "SCB", None)
        values = (weight if scales is None else scales).detach().flatten()
        digest.update(values[:: max(1, len(values) // 64)].bfloat16().float().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


def add_new_adapter(base: Any, lora: Lora, seed: int) -> Any:
    layers = [f".{name}" for name, _ in base.named_modules()]
    for target in lora.targets or ():  # peft objects only if none of them matches
        found = any(layer.endswith(f".{target}") for layer in layers)
        require(found, f"model.lora.targets names {target!r}, and this model has no such layer.")
    modules, parameters = (lora.targets, []) if lora.targets else _default_targets(base)
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha,  # type: ignore[arg-type]
        target_modules=modules,
        target_parameters=parameters or None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in base.modules()),
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        try:
            return get_peft_model(base, config)
        except ValueError as error:
            raise MelrlError(f"model.lora.targets does not fit this model: {error}") from error


def _default_targets(base: Any) -> tuple[list[str], list[str]]:
    """The language model's linear layers, and its experts' stacked weights.

    Not a vision tower, which text never reaches, nor a router, where a small change sends tokens to other experts. Nor
    a state-space mixer's output, which its kernels read past any adapter.
    """
    language = base if base.config.get_text_config() is base.config else base.get_decoder()
    inside = set(language.modules()) - {base.get_output_embeddings()}
    layers = {name: module for name, module in base.named_modules() if module in inside}
    fused = {f"{name}.out_proj" for name, module in layers.items() if "Mixer" in type(module).__name__}
    linears = [name for name in layers if isinstance(layers[name], torch.nn.Linear | Conv1D) and name not in fused]
    experts = [
        key
        for name, module in layers.items()
        if name.endswith(".experts")
        for key, weight in module.named_parameters(name, recurse=False)
        if weight.ndim == 3
    ]
    return [name for name in linears if _ROUTERS.isdisjoint(name.split("."))], experts


def add_existing_adapter(base: Any, adapter: str) -> Any:
    with naming_load_failures(f"the adapter {adapter!r}"):
        config = _refuse_megatron(PeftConfig.from_pretrained(adapter))
        require(isinstance(config, LoraConfig), f"{adapter} is a {config.peft_type} adapter, and melrl trains LoRA.")
        misfit = f"The adapter {adapter} does not fit this model. It was made for {config.base_model_name_or_path}."
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Found (missing|unexpected) adapter keys")  # which are refused below
                model = PeftModel.from_pretrained(base, adapter, is_trainable=True)
        except RuntimeError as error:
            if "size mismatch" not in str(error):
                raise
            raise MelrlError(misfit) from error
        keys: Any = set_peft_model_state_dict(model, load_peft_weights(adapter, "cpu"))  # only this reports them
        require(not any("lora_" in key for key in (*keys.missing_keys, *keys.unexpected_keys)), misfit)
        return model


def add_outline_of_adapter(outline: Any, lora: Lora, adapter: str | None) -> None:
    with naming_load_failures(f"the adapter {adapter!r}"):
        config = None if adapter is None else _refuse_megatron(PeftConfig.from_pretrained(adapter))
    with init_empty_weights():
        add_new_adapter(outline, lora, seed=0) if config is None else get_peft_model(outline, config)


def add_described_adapter(base: Any, description: dict[str, Any]) -> Any:
    """An adapter of the shape that `describe_adapter` gave, whose weights the caller then fills in."""
    config = LoraConfig.from_peft_type(**description | {"base_model_name_or_path": None})  # the base may have moved
    return get_peft_model(base, _refuse_megatron(config))


def _refuse_megatron(config: Any) -> Any:
    """Refuse an adapter with a `megatron_config`: peft would import whatever module its `megatron_core` names."""
    require(not getattr(config, "megatron_config", None), "The adapter is for Megatron's layers, which melrl has not.")
    return config


def describe_adapter(model: Any) -> dict[str, Any]:
    return dict(json.loads(json.dumps(model.peft_config["default"].to_dict(), default=sorted)))


def layers_of(model: Any) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def checkpoint_layers(model: Any) -> None:
    """Turn on gradient checkpointing. transformers' own needs train mode, which has dropout and no KV cache."""
    layers = layers_of(model)
    require(bool(layers), "This model has no layers to checkpoint. Unset model.compute.gradient_checkpointing.")
    for layer in layers:
        layer.forward = partial(_checkpointed, layer.forward)


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    if args and args[0].is_cpu:  # the inputs that are kept would pin each layer's freed blocks in the heap
        forward = partial(_after_releasing_memory, forward)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, preserve_rng_state=False)


def _after_releasing_memory(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    release_memory(args[0].device)
    return forward(*args, **kwargs)
