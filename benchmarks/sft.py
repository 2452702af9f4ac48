"""A step of SFT beside TRL's `SFTTrainer`: the same model, LoRA and GSM8K solutions, with a loss on the replies alone.

python benchmarks/sft.py    # TRL is timed with each micro-batch size, and its best counts
"""

import json
import tempfile
import time

from datasets import Dataset
from harness import describe_machine
from peft import LoraConfig
from transformers import TrainerCallback
from trl import SFTConfig, SFTTrainer

import melrl

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH, EPOCHS = 16, 3  # a step holds every row, so both sides do the same work. The first step warms up


class Clock(TrainerCallback):
    def __init__(self):
        self.ends = []

    def on_step_end(self, *_, **__):
        self.ends.append(time.perf_counter())


def trl_seconds(rows: list[dict], dtype: str, micro_batch: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        arguments = SFTConfig(
            folder,
            use_cpu=True,
            bf16=dtype == "bfloat16",
            model_init_kwargs={"dtype": dtype},
            gradient_checkpointing=False,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=BATCH // micro_batch,
            max_steps=EPOCHS,
            save_strategy="no",
            report_to=[],
        )
        lora, clock = LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear"), Clock()
        SFTTrainer(MODEL, arguments, train_dataset=Dataset.from_list(rows), peft_config=lora, callbacks=[clock]).train()
    return (clock.ends[-1] - clock.ends[0]) / (EPOCHS - 1)


if __name__ == "__main__":
    rows = [
        {
            "prompt": [{"role": "user", "content": each.question}],
            "completion": [{"role": "assistant", "content": each.extra["answer"]}],
        }
        for each in melrl.load_problems("gsm8k", limit=BATCH)
    ]
    with tempfile.TemporaryDirectory() as folder:
        model, data = melrl.PolicyModule(MODEL, melrl.objectives.SFT()), melrl.RolloutDataModule(rows, [], BATCH)
        run = melrl.Trainer(EPOCHS, default_root_dir=folder, accelerator="cpu").fit(model, data)
        ours, dtype = run.metrics()["time/step"].loc[2:].mean(), run.info["model"]["dtype"]
    theirs = {size: trl_seconds(rows, dtype, size) for size in (2, 4, 16)}
    result = {"machine": describe_machine(), "dtype": dtype, "melrl": ours, "TRL by micro-batch": theirs}
    print(json.dumps(result | {"speedup": min(theirs.values()) / ours}, indent=1))
