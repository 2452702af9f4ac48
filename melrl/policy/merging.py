"""Merging an adapter into its base, and checking that the files written give the trained model."""

from pathlib import Path
from typing import Any

import torch
from peft.tuners.lora import LoraLayer

from melrl.errors import MelrlError, require
from melrl.policy import loading, published, saving
from melrl.policy.policy import Policy
from melrl.policy.settings import PolicySettings

PROBE = "A shop sold 48 pens in April and half as many in May. How many pens did it sell in all?"
# Root mean squares, as shares of the logits' spread: what fp32 rounding explains, and what bf16 or 8-bit products do.
MERGE_TOLERANCE, PRECISION_TOLERANCE = 1e-3, 0.5


@torch.no_grad()
def save_merged(policy: Policy, folder: Path) -> float:
    """Merge in fp32, which uses the policy up. Returns the largest change in any logit of a probe prompt."""
    probe = torch.tensor([policy.prompter.encode(PROBE)[: policy.context_length]], device=policy.device)
    trained = policy.model(input_ids=probe).logits.float()
    model = _in_full_precision(policy)
    unmerged = model(input_ids=probe).logits
    _untie(model.get_base_model())
    saving.save_model(policy, model.merge_and_unload(), folder)
    settings = PolicySettings(str(folder), dtype="float32", architecture=published.architecture_of(str(folder)))
    written = loading.load_base(settings, policy.device)(input_ids=probe).logits
    for expected, tolerance in ((unmerged, MERGE_TOLERANCE), (trained, PRECISION_TOLERANCE)):
        require(
            bool((written - expected).square().mean().sqrt() <= tolerance * expected.std(-1).mean()),
            f"The merged model's logits are up to {(written - expected).abs().max():.2g} from the trained model's, so "
            "nothing was written. Export the adapter, without --merge.",
        )
    return float((written - trained).abs().max())


def _in_full_precision(policy: Policy) -> Any:
    """The model in fp32. A quantised base is expanded, not loaded afresh: the adapter was trained on its rounding."""
    if getattr(policy.base.config, "quantization_config", None) is None:
        return policy.model.float()
    state = policy.state()
    try:
        base = policy.model.unload().dequantize(torch.float32).float()
    except (NotImplementedError, ValueError) as error:
        raise MelrlError(
            f"{policy.settings.name} is quantised in a way that transformers cannot expand, so nothing can be merged "
            f"into it. Export the adapter, without --merge. ({error})"
        ) from error
    model = loading.add_described_adapter(base, state["adapter_config"]).eval()
    for name, weight in state["weights"].items():
        model.get_parameter(name).copy_(weight)
    return model


def _untie(base: Any) -> None:
    """Give the head a weight of its own, if it shares the embeddings' and either of them has an update to merge."""
    ends = base.get_input_embeddings(), base.get_output_embeddings()
    embeddings, head = (getattr(end, "base_layer", end) for end in ends)
    if head.weight is embeddings.weight and any(isinstance(end, LoraLayer) for end in ends):
        head.weight = torch.nn.Parameter(head.weight.clone())
        base.config.tie_word_embeddings = base.config.get_text_config().tie_word_embeddings = False
