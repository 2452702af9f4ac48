"""A tiny random model with a character tokenizer, for checks that need no download."""

import string
from pathlib import Path
from typing import Any

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from melrl.policy.loading import without_progress_bars

CHAT_TEMPLATE = (
    "<s>{% for message in messages %}{{ message.role[0] }}:{{ message.content }}<turn>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
CHARACTERS = string.digits + string.ascii_letters + string.punctuation + " \n"


def write_tiny_model(
    folder: str | Path,
    architecture: str = "llama",
    *,
    characters: str = CHARACTERS,
    chat: bool = True,
    seed: int = 0,
    **config: Any,
) -> str:
    """Save a two-layer model with random weights, and return its folder, to use as `model.name`.

    Args:
        folder: Where to save it.
        architecture: A transformers model type, such as `llama`, `qwen3` or `gpt2`.
        characters: The vocabulary. With a few characters, random text is often right on a toy task.
        chat: Whether the tokenizer has a chat template.
        seed: Decides the weights.
        **config: Overrides for the model's config.
    """
    folder = Path(folder).expanduser()
    vocabulary = {token: index for index, token in enumerate(["<unk>", "<s>", "</s>", "<turn>", *characters])}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    core.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core,
        unk_token="<unk>",
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        extra_special_tokens=["<turn>"],
        chat_template=CHAT_TEMPLATE if chat else None,
    )
    shape = {
        "vocab_size": len(vocabulary),
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 4096,
        "initializer_range": 0.1,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": 2,
    }
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **shape | config))
    with without_progress_bars():
        model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
