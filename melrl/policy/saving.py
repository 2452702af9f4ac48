"""Writing a policy in the formats that peft and transformers load by themselves."""

from pathlib import Path
from typing import Any

import torch
from huggingface_hub import save_torch_state_dict
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from melrl.policy import loading, sharding
from melrl.policy.policy import Policy


def save_weights(policy: Policy, folder: Path) -> None:
    policy.model.save_pretrained(folder, save_embedding_layers=False)


@torch.no_grad()
def gather_weights(policy: Policy, keep: bool) -> dict[str, Tensor]:
    """All weights on the CPU, in the dtype of the products. Every rank calls this, and only some `keep` them."""
    parameters = dict(policy.base.named_parameters(remove_duplicate=False))
    weights = {name: buffer.cpu() for name, buffer in policy.base.state_dict().items() if name not in parameters}
    for name, weight in policy.parameters.items() if keep or policy.sharded else ():
        gathered = sharding.whole(weight.detach().to(policy.dtype))
        if keep:
            weights[name] = gathered.to("cpu", copy=True)  # an uneven one is a view of padded shards
    return weights


def save_gathered(policy: Policy, weights: dict[str, Tensor], folder: Path) -> None:
    """Write weights under the names of the model's files. `save_pretrained` writes only on the first machine."""
    folder.mkdir(parents=True)
    save_torch_state_dict(revert_weight_conversion(policy.base, weights), folder)


def save_adapter(policy: Policy, folder: Path) -> None:
    save_weights(policy, folder)
    policy.prompter.tokenizer.save_pretrained(folder)


def save_model(policy: Policy, model: Any, folder: Path) -> None:
    model.generation_config.eos_token_id = sorted(policy.prompter.stop_ids)
    with loading.without_progress_bars():
        model.save_pretrained(folder)
    policy.prompter.tokenizer.save_pretrained(folder)
