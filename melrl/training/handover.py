"""Using a trained run: asking its model, and exporting it for others."""

import json
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import torch

from melrl.errors import require
from melrl.policy import merging, saving
from melrl.policy.kinds import load_policy
from melrl.policy.memory import default_budgets
from melrl.policy.policy import Policy, PolicySettings, lora_of
from melrl.policy.prompts import message
from melrl.policy.settings import Compute, Dtype
from melrl.prompt_format import PromptFormat
from melrl.runs import Run, layout
from melrl.sampling.base import Request, Sampling
from melrl.sampling.builtin import LocalSampler
from melrl.training.checkpoints import find_checkpoint, holds_all_weights, policy_state, read_checkpoint

logger = logging.getLogger("melrl")


class TrainedModel:
    """A run's model, with the prompt format that it was trained on."""

    def __init__(self, policy: Policy, max_new_tokens: int) -> None:
        self._policy = policy
        self._max_new_tokens = max_new_tokens
        self._calls = count()

    def ask(self, question: str, *, max_new_tokens: int | None = None, temperature: float = 0.0) -> str:
        """The model's reply, greedy by default."""
        cap = self._max_new_tokens if max_new_tokens is None else max_new_tokens
        require(cap >= 1 and temperature >= 0, "max_new_tokens must be at least 1, and temperature at least 0.")
        request = Request(self._policy.prompter.encode(_message(self._policy, question)), (next(self._calls),))
        return LocalSampler(self._policy).sample([request], Sampling(cap, temperature))[0].text


def load(run: Run | str | Path, *, step: int | str = "last", base: str | None = None) -> TrainedModel:
    """Load a run's model. `step` and `base` are as for `export`."""
    checkpoint = saved_checkpoint(Run(run), step)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    compute = default_budgets(device, policy_state(checkpoint)["dtype"])
    return TrainedModel(_policy(checkpoint, base, compute, device), checkpoint["max_new_tokens"])


def export(
    run: Run | str | Path, out: str | Path, *, merge: bool = False, step: int | str = "last", base: str | None = None
) -> float | None:
    """Write a PEFT adapter or a plain model, with its tokenizer and a model card.

    Args:
        run: A run folder.
        out: A new or empty folder.
        merge: Write a plain fp32 model in place of the adapter. A run of all weights gives one either way.
        step: "last", "best", or a step that has a checkpoint.
        base: Where the base model is now, if it has moved.

    Returns:
        For a merge, the largest difference between its logits and the trained model's, on a probe prompt.
    """
    out, run = Path(out).expanduser(), Run(run)
    require(not out.exists() or (out.is_dir() and not any(out.iterdir())), f"{out} exists and is not an empty folder.")
    checkpoint = saved_checkpoint(run, step)
    # On the CPU: in fp32 a model outgrows the GPU that trained it in 4 bits.
    all_weights = holds_all_weights(checkpoint)
    policy = _policy(
        checkpoint, base, Compute(fast_path=False), torch.device("cpu"), "float32" if all_weights else "auto"
    )
    with layout.naming_the_disk(out):
        out.parent.mkdir(parents=True, exist_ok=True)
        # Written beside its place and then moved, so that a failed export leaves no half a model.
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=f".{out.name}") as scratch:
            folder = Path(scratch) / "model"
            distance = None
            if all_weights:
                saving.save_model(policy, policy.model, folder)
            elif merge:
                distance = merging.save_merged(policy, folder)
            else:
                saving.save_adapter(policy, folder)
            (folder / "README.md").write_text(_model_card(policy, checkpoint, run, distance), encoding="utf-8")
            out.mkdir(exist_ok=True)
            for written in folder.iterdir():
                shutil.move(written, out)
    return distance


def saved_checkpoint(run: Run, step: int | str) -> dict[str, Any]:
    """Read a checkpoint, and warn if the run has trained past its last one, as after a kill."""
    checkpoint = read_checkpoint(find_checkpoint(run.path, step))
    saved, trained = checkpoint["counters"]["step"], max(run.metrics().index, default=0)
    if step == "last" and saved < trained:
        behind = f"{run.path} has trained {trained} steps, and its last checkpoint is of step {saved}."
        require(saved > 0, f"{behind} Resume the run, or ask for step 0 to get the untrained model.")
        logger.warning(behind)
    return checkpoint


def _policy(
    checkpoint: Mapping[str, Any], base: str | None, compute: Compute, device: torch.device, dtype: Dtype = "auto"
) -> Policy:
    state = policy_state(checkpoint)
    shape = state["shape"]
    settings = PolicySettings(
        name=os.path.expanduser(base or state["name"]),
        adapter=shape["adapter"],
        quantization=shape["quantization"],
        dtype=dtype,
        lora=lora_of(state),
        compute=compute,
        prompt=PromptFormat(**checkpoint["prompt"]),
        new_tokens=checkpoint["max_new_tokens"],
    )
    return load_policy(settings, device, state=state, trains=False)


def _message(policy: Policy, question: str) -> str:
    return message(question, policy.settings.prompt.instruction or "")


def _model_card(policy: Policy, checkpoint: Mapping[str, Any], run: Run, distance: float | None) -> str:
    """The export's README. It may be published, so it holds settings and nothing from the training data."""
    settings, prompter = policy.settings, policy.prompter
    if (system := settings.prompt.system) and json.dumps(system) not in json.dumps(run.config["data"]):
        prompter = prompter.with_format(replace(settings.prompt, system="SYSTEM MESSAGE OF THE TRAINING DATA"))
    quantization = {None: "", "4bit": ", quantised to 4-bit NF4", "8bit": ", quantised to 8-bit"}[settings.quantization]
    trained = "in all weights of" if policy.trains_all_weights else "as a LoRA adapter on"
    kind = f"transformers.{settings.architecture or 'AutoModelForCausalLM'}"
    plainly = f"Load it with `{kind}.from_pretrained(FOLDER)`."
    if policy.trains_all_weights:
        library, usage = "transformers", f"The weights are the optimiser's, in fp32. {plainly}"
    elif distance is None:
        library, usage = (
            "peft",
            f"Load the base in that way, as `{kind}`, then `peft.PeftModel.from_pretrained(base, FOLDER)`.",
        )
        usage += " It was trained with LongRoPE's long factors at every length, as vLLM runs it." * settings.long_rope
    else:
        library = "transformers"
        usage = (
            f"The adapter is merged in fp32, which moved no logit of a probe prompt by more than {distance:.2g}. "
            + plainly
        )
    endings = [*prompter.tokenizer.convert_ids_to_tokens(sorted(prompter.stop_ids)), *prompter.stop_strings]
    # The hub rejects a card whose base_model is a local path.
    base_model = "" if Path(settings.name).exists() else f"base_model: {settings.name}\n"
    return f"""\
---
{base_model}library_name: {library}
tags: [melrl]
---

Trained with melrl for {checkpoint["counters"]["step"]} steps, {trained} {_quoted(settings.name)} in \
{checkpoint["policy"]["dtype"]}{quantization}.

{usage}

## Prompt format

{_quoted(prompter.render(_message(policy, "QUESTION")), block=True)}

A reply ends at {" or ".join(_quoted(repr(ending)) for ending in endings)}.
"""


def _quoted(text: str, block: bool = False) -> str:
    """The text as Markdown code, between more backticks than the text has in a row."""
    ticks = "`" * (max(map(len, re.findall("`+", text)), default=0) + (4 if block else 1))
    return f"{ticks}text\n{text}\n{ticks}" if block else f"{ticks}{text}{ticks}"
