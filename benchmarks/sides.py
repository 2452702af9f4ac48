"""The two trainers, each doing a `Work`. harness.py starts this file; it is not run by hand.

On both sides, a step's time is the wall clock from the end of the step before it to its own end.
"""

import json
import resource
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from harness import STARTED, Work

import melrl
from melrl import Completion, Problem, Status, Verdict


class Alternating(melrl.Reward):
    def grade(self, problems: Sequence[Problem], completions: Sequence[Completion]) -> list[Verdict]:
        return [Verdict(Status.RIGHT if index % 2 else Status.WRONG, index % 2) for index in range(len(completions))]


def problems_of(work: Work) -> list[Problem]:
    return list(melrl.load_problems(melrl.Source(work.source, limit=work.problems), split="train"))


def run_melrl(work: Work, folder: str, mel: bool = False, endless: bool = False, **compute: Any) -> dict[str, Any]:
    from lightning import Callback

    ends: list[float] = []

    class Clock(Callback):
        def on_train_start(self, trainer: Any, module: Any) -> None:
            if endless:  # so that every completion has the full length
                module.policy.prompter.stop_ids = frozenset()
            ends.append(time.perf_counter())

        def on_train_batch_end(self, *_: Any) -> None:
            ends.append(time.perf_counter())

    objective = melrl.MEL(analyst=melrl.objectives.GuidedAnalyst(part_tokens=48)) if mel else melrl.GRPO()
    model = melrl.PolicyModule(work.model, objective, compute=melrl.Compute(**compute))
    data = melrl.RolloutDataModule(
        problems_of(work),
        problems_per_step=work.problems,
        group_size=work.group_size,
        max_new_tokens=work.max_new_tokens,
        reward=Alternating() if work.mixed else melrl.MathReward("last_number"),
        prompt=melrl.PromptFormat(instruction=work.instruction),
    )
    trainer = melrl.Trainer(
        work.steps, default_root_dir=f"{folder}/run", accelerator="cpu", callbacks=[Clock()], seed=work.seed
    )
    run = trainer.fit(model, data)
    row = run.metrics().loc[work.steps].dropna()
    base = model.policy.model.get_base_model()
    prompts = (model.policy.prompter.encode(f"{p.question}\n{work.instruction}") for p in problems_of(work))
    return {
        "seconds": ends[-1] - ends[-2],
        "sampling": row["time/rollout"],
        "update": row["time/update"],
        "tokens": row["train/length"] * work.problems * work.group_size,
        "metrics": row.to_dict(),
        "dtype": run.info["model"]["dtype"],
        "prompt_tokens": sum(map(len, prompts)),
        "layer_weights": sum(weight.numel() for weight in base.model.layers.parameters() if weight.ndim == 2),
        "head_weights": base.lm_head.weight.numel(),
    }


class Enough(Exception):
    """Ends a probe."""


def trl_settings(work: Work, dtype: str, micro_batch: int, continuous: bool) -> dict[str, Any]:
    return {
        "use_cpu": True,
        "bf16": dtype == "bfloat16",
        "model_init_kwargs": {"dtype": dtype},
        "gradient_checkpointing": False,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": work.problems * work.group_size // micro_batch,
        "num_generations": work.group_size,
        "max_completion_length": work.max_new_tokens,
        "use_transformers_continuous_batching": continuous,
        # Left to itself, it takes half of the machine's memory for its cache.
        "transformers_continuous_batching_config": {"max_memory_percent": 0.1} if continuous else None,
        "loss_type": "grpo",
        "beta": 0.0,
        "max_steps": work.steps,
        "seed": work.seed,
        "save_strategy": "no",
        "report_to": [],
    }


def trl_lora() -> Any:
    from peft import LoraConfig

    return LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")


def run_trl(
    work: Work,
    folder: str,
    dtype: str,
    micro_batch: int,
    continuous: bool,
    rows_to_train: int | None = None,
    samples: str | None = None,
) -> dict[str, Any]:
    """A probe stops after `rows_to_train`. It takes its samples from the file `samples`, or leaves them there."""
    import torch
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    report: dict[str, Any] = {}
    ends: list[float] = []

    class Timed(GRPOTrainer):
        def _generate(self, *args: Any, **kwargs: Any) -> Any:
            start, saved = time.perf_counter(), samples and Path(samples).exists()
            result = torch.load(samples, weights_only=False) if saved else super()._generate(*args, **kwargs)
            report["sampling"] = time.perf_counter() - start
            if samples and not saved:
                torch.save(result, samples)
            if rows_to_train == 0:
                raise Enough
            return result

    class Clock(TrainerCallback):
        rows = 0

        def on_train_begin(self, *_: Any, **__: Any) -> None:
            print(STARTED, flush=True)
            ends.append(time.perf_counter())

        def on_substep_end(self, *_: Any, **__: Any) -> None:
            self.rows += micro_batch
            if self.rows == rows_to_train:
                raise Enough

        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    def alternating(completion_ids: list[list[int]], **_: Any) -> list[float]:
        report["tokens"] = sum(map(len, completion_ids))
        return [float(index % 2) for index in range(len(completion_ids))]

    rows = [{"prompt": [{"role": "user", "content": f"{p.question}\n{work.instruction}"}]} for p in problems_of(work)]
    arguments, lora = GRPOConfig(folder, **trl_settings(work, dtype, micro_batch, continuous)), trl_lora()
    data = Dataset.from_list(rows)
    with suppress(Enough):
        Timed(work.model, alternating, arguments, train_dataset=data, peft_config=lora, callbacks=[Clock()]).train()
    seconds = ends[-1] - ends[-2] if rows_to_train is None else time.perf_counter() - ends[-1]
    return report | {"seconds": seconds, "update": seconds - report["sampling"]}


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    result = {"melrl": run_melrl, "trl": run_trl}[job["side"]](Work(**job["work"]), job["folder"], **job["settings"])
    result["own_peak_bytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    (Path(job["folder"]) / "report.json").write_text(json.dumps(result))
