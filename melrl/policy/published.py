"""What a model's or an adapter's files say of how to run it: its class, its tokenizer, and its rotary factors."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import load_peft_weights
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoTokenizer
from transformers.utils import CHAT_TEMPLATE_FILE, cached_file, has_file

from melrl.errors import require
from melrl.policy import loading
from melrl.policy.prompts import Prompter
from melrl.prompt_format import PromptFormat
from melrl.text import read_text


def architecture_of(name: str, adapter: str | None = None) -> str | None:
    """The class that the model is published as, whose layers peft and vLLM name. None is `AutoModelForCausalLM`'s.

    That one leaves out the vision tower of some models, so an adapter that was made on it has other names.
    """
    config = loading.load_config(name)
    require(
        not config.is_encoder_decoder,
        f"{name} is an encoder-decoder model ({config.model_type}), and melrl trains causal language models.",
    )
    causal, with_images = (
        mapping.get(type(config), None)
        for mapping in (MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)
    )
    published: Any = getattr(transformers, (config.architectures or [""])[0] or "_", None)
    if not (getattr(published, "config_class", None) is type(config) and published.can_generate()):
        published = causal or with_images
    require(published is not None, f"{name} is a {config.model_type} model, which is no causal language model.")
    if published is causal or (causal and adapter and not _has_layers_of(adapter, name, published.__name__)):
        return None
    return str(published.__name__)


def _has_layers_of(adapter: str, name: str, architecture: str) -> bool:
    layers = {
        f"base_model.model.{key}" for key, _ in loading.load_outline(name, torch.float32, architecture).named_modules()
    }
    with loading.naming_load_failures(f"the adapter {adapter!r}"):
        keys = load_peft_weights(adapter, "cpu")
    return all(key.partition(".lora_")[0].replace(".base_layer", "") in layers for key in keys if ".lora_" in key)


def tokenizer_files(name: str, adapter: str | None) -> dict[str, bytes]:
    """The adapter's tokenizer, if it brings one or a template, as files that a checkpoint can hold."""
    if adapter is None:
        return {}
    base = tokenizer = loading.load_tokenizer(name)
    with loading.naming_load_failures(f"the adapter {adapter!r}"):
        if any(has_file(adapter, file) for file in ("tokenizer.json", "tokenizer.model", "vocab.json")):
            tokenizer = AutoTokenizer.from_pretrained(adapter, config=loading.load_config(name), **loading.NO_CODE)
            tokenizer.chat_template = tokenizer.chat_template or base.chat_template
        elif has_file(adapter, CHAT_TEMPLATE_FILE):
            tokenizer.chat_template = read_text(Path(str(cached_file(adapter, CHAT_TEMPLATE_FILE))))
        else:
            return {}
    size = loading.load_config(name).get_text_config().vocab_size
    require(
        len(tokenizer) <= max(size, len(base)),
        f"The adapter {adapter} has a tokenizer of {len(tokenizer)} tokens, and {name} has {size}. Merge it into its "
        "resized base, and give that as model.name.",
    )
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        files = (path for path in Path(folder).rglob("*") if path.is_file())
        return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def load_tokenizer(name: str, files: Mapping[str, bytes]) -> Any:
    """The tokenizer in `files`, or else the model's."""
    if not files:
        return loading.load_tokenizer(name)
    with tempfile.TemporaryDirectory() as folder:
        for file, content in files.items():
            path = Path(folder, file).resolve()
            require(path.is_relative_to(Path(folder).resolve()), f"The checkpoint's tokenizer has a file {file!r}.")
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(content)
        return AutoTokenizer.from_pretrained(folder, config=loading.load_config(name), **loading.NO_CODE)


def load_prompter(name: str, adapter: str | None, prompt: PromptFormat, files: Mapping[str, bytes] | None) -> Prompter:
    """The model's prompter, with no weights loaded. `files` are a checkpoint's tokenizer, if there is one."""
    tokenizer = load_tokenizer(name, tokenizer_files(name, adapter) if files is None else files)
    return Prompter(tokenizer, prompt, loading.load_config(name))


def rope_switch(config: Any) -> int | None:
    """The length past which LongRoPE changes its factors, for a whole batch and so under a cache of the old ones."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None
