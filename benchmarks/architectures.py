"""Trains a step on a tiny model of every causal-LM architecture in transformers that a config alone can make.

    python -m benchmarks.architectures [MODEL_TYPE ...]

A model that trains must also give the log-probs of transformers' own forward pass, one token at a time.
"""

import argparse
import contextlib
import io
import logging
import sys
import tempfile
import warnings
from collections import Counter
from itertools import product
from pathlib import Path

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as WITH_IMAGES

import melrl
from melrl.policy.backend import Continuation
from melrl.testing import write_tiny_model

ROUNDING = 1e-4
MOST_WEIGHTS = 30e6
# The largest value of each setting, under every name that configs have for it.
SMALL = {
    64: "hidden_size d_model n_embd embed_dim embedding_size emb_dim hidden_dim word_embed_proj_dim lru_width",
    32: "intermediate_size ffn_dim d_ff dff n_inner decoder_ffn_dim encoder_ffn_dim d_inner ffn_hidden_size "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp "
    "expert_ffn_hidden_size q_lora_rank kv_lora_rank dense_intermediate_size",
    16: "head_dim v_head_dim kv_channels d_head d_kv global_head_dim linear_key_head_dim linear_value_head_dim "
    "linear_head_dim "
    "hidden_size_per_layer_input mamba_d_state state_size ssm_state_size index_head_dim mamba_chunk_size chunk_size",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads attention_heads decoder_attention_heads "
    "encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads num_experts num_local_experts "
    "linear_num_heads "
    "n_routed_experts moe_num_experts linear_num_key_heads linear_num_value_heads num_hidden_layers n_layer n_layers "
    "num_layers decoder_layers encoder_layers num_decoder_layers num_encoder_layers depth index_n_heads",
    2: "num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts",
    1: "n_group num_expert_group topk_group first_k_dense_replace n_groups",
}
LARGEST = {name: size for size, names in SMALL.items() for name in names.split()}
TOKENS = {"vocab_size": 104, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2, "is_decoder": True}
TOKENS |= {
    "vocab_size_per_layer_input": 104,
    "unpadded_vocab_size": 104,
    "is_encoder_decoder": False,
    "initializer_range": 0.1,
}
MAMBA = {"mamba_n_heads": 8, "mamba_num_heads": 8, "mamba_d_head": 16, "mamba_head_dim": 16, "mamba_d_ssm": 128}
# What the defaults leave unset, or what must fit the sizes above.
UNSET = {
    "head_dim": 16,
    "num_key_value_heads": 4,
    "num_experts_per_tok": 2,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
}
SPECIAL = {
    "blt": {"encoder_hash_byte_group_vocab": 104},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "gemma3n_text": {"intermediate_size": 32, "num_kv_shared_layers": 0},
    "longcat_flash": {"head_dim": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "qwen4_exp_text": {f"indexer_{key}": 4 for key in ("n_heads", "budget", "compress_ratio")}
    | {"indexer_kv_heads": 1, "indexer_head_dim": 16},
    "reformer": {"axial_pos_embds_dim": [32, 32]},
    "bailing_hybrid": {"layer_group_size": 2},
    "kimi_linear": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "kolibri1_1": {"index_num_heads": 1},
    "bamba": {"attn_layer_indices": [1]},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8, "kv_n_heads": 4}, "ffn_config": {"ffn_hidden_size": 32}},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "minicpm3": {"dim_model_base": 64},
    "xmod": {"default_language": "en_XX"},
}


def shrunk(config, keep_depth: bool) -> dict:
    """A config's arguments for a tiny model. Lists with a value for each layer are left to be made again."""
    arguments = {}
    for name, value in config.to_dict().items():
        if isinstance(
            inner := getattr(config, name, None) if name in config.sub_configs else None, transformers.PreTrainedConfig
        ):
            arguments[name] = shrunk(inner, keep_depth) | ({"model_type": inner.model_type} if inner.model_type else {})
        elif name in TOKENS | MAMBA:
            arguments[name] = (TOKENS | MAMBA)[name]
        elif name in UNSET and value is None:
            arguments[name] = UNSET[name]
        elif name in LARGEST and type(value) is int and not (keep_depth and ("layer" in name and "size" not in name)):
            arguments[name] = min(value, LARGEST[name])
    if "qk_rope_head_dim" in arguments:
        arguments.pop("head_dim", None)
    return arguments | SPECIAL.get(config.model_type, {})


def build(model_type: str) -> torch.nn.Module:
    """With its vision tower or else without, and with few layers or else all, as long as its own forward pass runs."""
    kinds = [AutoModelForImageTextToText] * (model_type in WITH_IMAGES) + [AutoModelForCausalLM]
    for kind, keep_depth in product(kinds, (False, True)):
        try:
            config = AutoConfig.for_model(model_type, **shrunk(AutoConfig.for_model(model_type), keep_depth))
            with torch.device("meta"):
                size = kind.from_config(config).num_parameters()
            if size > MOST_WEIGHTS:
                raise ValueError(f"it still has {size:,} weights")
            torch.manual_seed(0)
            model = kind.from_config(config, dtype=torch.float32).eval()
            if not model(input_ids=torch.tensor([[1, 5, 6]]), use_cache=False).logits.isfinite().all():
                raise ValueError("its logits are not finite")
        except Exception as error:
            failure = error
        else:
            return model
    raise failure


def odd(problem, text):
    return sum(map(ord, text)) % 2


def outcome(model_type: str, folder: Path, tokenizer) -> tuple[str, str]:
    try:
        (model := build(model_type)).save_pretrained(folder / "model")
        tokenizer.save_pretrained(folder / "model")
        type(model).from_pretrained(folder / "model")
    except Exception as error:
        return "not built", f"{type(error).__name__}: {error}"
    problems = [{"question": question, "answer": "1"} for question in ("1+2?", "What is 30+4?")]
    reward = melrl.FunctionReward(odd, require_finished=False)
    data = melrl.RolloutDataModule(problems, problems_per_step=2, group_size=6, max_new_tokens=6, reward=reward)
    module = melrl.PolicyModule(
        str(folder / "model"), melrl.GRPO(), dtype="float32", optimizer=melrl.Optimization(1e-3)
    )
    trainer = melrl.Trainer(1, default_root_dir=folder / "run", enable_progress_bar=False, enable_checkpointing=False)
    try:
        metrics = trainer.fit(module, data).metrics().loc[1]
    except melrl.MelrlError as error:
        return "refused", str(error).replace(str(folder), "")
    except Exception as error:
        return "crashed", f"{type(error).__name__}: {error}"
    gap, error = metrics["train/logprob_gap"], distance_from_transformers(module.policy)
    norm = metrics["train/grad_norm"]
    right = gap <= ROUNDING and error <= ROUNDING and norm > 0
    return (
        "trains" if right else "wrong",
        f"{type(model).__name__}: gap {gap:.1g}, {error:.1g} from transformers, gradient {norm:.1g}",
    )


@torch.no_grad()
def distance_from_transformers(policy) -> float:
    item = Continuation((1, 20, 21, 22), (23, 24, 25, 26))
    prefixes = (torch.tensor([item.prompt + item.target[:count]], device=policy.device) for count in range(4))
    logits = torch.stack([policy.model(input_ids=ids, use_cache=False).logits[0, -1] for ids in prefixes])
    ours, _ = policy.logprobs([item, Continuation((1,) * 11, (5,))])
    return (ours - logits.log_softmax(-1)[range(4), list(item.target)]).abs().mean().item()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    counts = Counter()
    for model_type in parser.parse_args().model_types:
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            tokenizer = AutoTokenizer.from_pretrained(write_tiny_model(f"{folder}/plain"))
            result, detail = outcome(model_type, Path(folder), tokenizer)
        counts[result] += 1
        print(f"{model_type:<28}{result:<11}{' '.join(detail.split()):.220}", flush=True)
    print(f"transformers {transformers.__version__}:", ", ".join(f"{count} {name}" for name, count in counts.items()))
    return int(bool(counts["crashed"] + counts["wrong"]))


if __name__ == "__main__":
    sys.exit(main())
