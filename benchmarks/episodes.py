"""What turns cost on the built-in sampler, and a step of a guessing game beside TRL's.

python benchmarks/episodes.py turns    # 1, 8 and 32 turns, with every reply at its full length
python benchmarks/episodes.py trl
"""

import argparse
import json
import tempfile
import time
from dataclasses import replace
from statistics import median

import torch
from harness import describe_machine

import melrl
from melrl.engine.actor import PolicyActor
from melrl.engine.tasks import Task
from melrl.environments import Guess
from melrl.policy.kinds import load_policy
from melrl.policy.settings import PolicySettings
from melrl.rewards.base import NoReward
from melrl.sampling.builtin import LocalSampler

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REPLY_TOKENS = 16


class Goes(melrl.Environment):
    def step(self, reply):
        return "Go on."


class FullLength(LocalSampler):
    """Never ends a reply early, and counts each as finished, so that the work does not depend on the model."""

    def _is_finished(self, tokens, stops):
        return False

    def _completion(self, prompt, row, stops):
        return replace(super()._completion(prompt, row, stops), finished=True)


def turns(problems: int, rounds: int, dtype: str) -> dict[str, float]:
    policy = load_policy(PolicySettings(MODEL, dtype=dtype), torch.device("cpu"))
    asked = melrl.load_problems("arithmetic")[:problems]

    def roll_out(count: int, tokens: int) -> tuple[float, int]:
        task = Task.of(NoReward(), melrl.PromptFormat(), environment=Goes if count > 1 else None, max_turns=count)
        actor = PolicyActor(policy, FullLength(policy), {"": task}, (0,), 1, 8, tokens, 1.0)
        start = time.perf_counter()
        groups = actor.attempt(asked)
        return time.perf_counter() - start, len(groups[0].completions[0].tokens)

    _, in_all = roll_out(8, REPLY_TOKENS)  # also warms up
    cases = {"8 turns": (8, REPLY_TOKENS), "32 turns": (32, REPLY_TOKENS)}
    cases |= {"one reply, as many tokens in all": (1, in_all), "one reply, as many written": (1, 8 * REPLY_TOKENS)}
    times = [{name: roll_out(*case)[0] for name, case in cases.items()} for _ in range(rounds)]
    seconds = {name: median(each[name] for each in times) for name in cases}
    ratios = {f"8 turns / {name}": seconds["8 turns"] / seconds[name] for name in list(cases)[2:]}
    return {"dtype": policy.settings.dtype, **seconds, **ratios, "32 / 8": seconds["32 turns"] / seconds["8 turns"]}


def against_trl(steps: int) -> dict[str, float]:
    """TRL plays an environment only through tool calls, which SmolLM2's template lacks. So it gets a `rollout_func`."""
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    with tempfile.TemporaryDirectory() as folder:
        run = melrl.fit(
            "guess", {"trainer.max_steps": steps, "data.validation": [], "trainer.default_root_dir": folder}
        )
        ours, config, dtype = run.metrics(), run.config, run.info["model"]["dtype"]
    data, ends, written = config["data"], [], []

    class Clock(TrainerCallback):
        def on_step_end(self, *_, **__):
            ends.append(time.perf_counter())

    def play(prompts, trainer):
        """Every row's turn in one call of `generate`, as a user of TRL would write it."""
        tokenizer = trainer.processing_class
        secrets = [int(prompt[-1]["secret"]) for prompt in prompts]
        starts = tokenizer.apply_chat_template(prompts, add_generation_prompt=True)["input_ids"]
        ids, masks, won = [[] for _ in prompts], [[] for _ in prompts], [0.0] * len(prompts)
        live = list(range(len(prompts)))
        for turn in range(1, data["max_turns"] + 1):
            batch = tokenizer.pad(
                {"input_ids": [starts[row] + ids[row] for row in live]}, padding_side="left", return_tensors="pt"
            )
            with torch.no_grad():
                output = trainer.model.generate(
                    **batch, do_sample=True, top_k=0, max_new_tokens=data["max_new_tokens"], use_cache=True
                )
            going = []
            for row, reply in zip(live, output[:, batch["input_ids"].shape[1] :].tolist(), strict=True):
                finished = tokenizer.eos_token_id in reply
                reply = reply[: reply.index(tokenizer.eos_token_id) + 1] if finished else reply
                ids[row] += reply
                masks[row] += [1] * len(reply)
                game = Guess()
                game.secret = secrets[row]
                said = game.step(tokenizer.decode(reply[:-1])) if finished else None
                won[row] = float(isinstance(said, melrl.Verdict))
                if isinstance(said, str) and turn < data["max_turns"]:
                    added = tokenizer.encode(f"\n<|im_start|>user\n{said}<|im_end|>\n<|im_start|>assistant\n")
                    ids[row] += added
                    masks[row] += [0] * len(added)
                    going.append(row)
            if not (live := going):
                break
        written.append(sum(map(sum, masks)) / len(masks))
        return {"prompt_ids": starts, "completion_ids": ids, "logprobs": None, "env_mask": masks, "won": won}

    system = {"role": "system", "content": data["prompt"]["system"], "secret": ""}
    rows = [
        {"prompt": [system, {"role": "user", "content": each.question, "secret": each.answer}]}
        for each in melrl.load_problems("guess")
    ]
    with tempfile.TemporaryDirectory() as folder:
        arguments = GRPOConfig(
            folder,
            use_cpu=True,
            bf16=dtype == "bfloat16",
            model_init_kwargs={"dtype": dtype},
            gradient_checkpointing=False,
            per_device_train_batch_size=16,
            gradient_accumulation_steps=data["problems_per_step"] * data["group_size"] // 16,
            num_generations=data["group_size"],
            learning_rate=config["model"]["optimizer"]["learning_rate"],
            lr_scheduler_type="constant",
            loss_type="grpo",
            max_steps=steps,
            save_strategy="no",
            report_to=[],
        )
        lora = LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
        settings = {"peft_config": lora, "callbacks": [Clock()], "rollout_func": play}
        GRPOTrainer(MODEL, lambda won, **_: won, arguments, Dataset.from_list(rows), **settings).train()
    half = steps // 2  # by then, most episodes have all their turns
    return {
        "dtype": dtype,
        "melrl seconds": ours["time/step"].loc[half + 1 :].mean(),
        "melrl tokens": ours["train/length"].loc[half + 1 :].mean(),
        "TRL seconds": (ends[-1] - ends[half - 1]) / (steps - half),
        "TRL tokens": sum(written[half:]) / (steps - half),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=["turns", "trl"])
    parser.add_argument("--problems", type=int, default=2, help="for `turns`, with 8 episodes each")
    parser.add_argument("--dtype", default="auto", help="for `turns`")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--steps", type=int, default=10, help="for `trl`. The second half is timed")
    options = parser.parse_args()
    result = (
        turns(options.problems, options.rounds, options.dtype)
        if options.case == "turns"
        else against_trl(options.steps)
    )
    print(json.dumps({"machine": describe_machine(), **result}, indent=1))
