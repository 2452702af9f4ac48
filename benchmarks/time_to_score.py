"""Training time to a held-out score in TRL and in melrl, on the CPU, each in a process of its own. Needs `bench`.

All sides have the same model, LoRA, rate, batch and order of problems. Scoring, after each update, is not timed.
"""

import argparse
import json
import multiprocessing
import random
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from statistics import fmean
from typing import Any

import torch
from harness import Work, describe_machine
from step_time import matrix_rate, tune_trl

import melrl
from melrl import Completion, Problem
from melrl.engine.streams import index_at
from melrl.policy.kinds import load_policy
from melrl.policy.policy import PolicySettings
from melrl.sampling.base import Request, Sampling
from melrl.sampling.builtin import LocalSampler

WORK = Work(source="arithmetic", max_new_tokens=32, instruction="")
RATE, TEMPERATURE, SCORE, STEPS = 1e-4, 0.8, 0.40, 20
REVISIT = {"grpo": 0.0, "revisit": 0.5}
REWARD, PROMPT = melrl.MathReward("last_number"), melrl.PromptFormat(instruction="")


def pool() -> list[Problem]:
    """250 of the quickstart's problems, and 750 products of three-digit numbers, which the model cannot do."""
    factors = random.Random(0).sample([(a, b) for a in range(101, 1000) for b in range(101, 1000)], 750)
    products = [Problem(f"{a}x{b}", f"What is {a} * {b}?", str(a * b)) for a, b in factors]
    return [*melrl.load_problems(melrl.Source("arithmetic", limit=250)), *products]


def held_out() -> list[Problem]:
    return list(melrl.load_problems(melrl.Source("arithmetic", limit=100), "test"))


class Race:
    """One side's clock and counts, which stop at the first score that is high enough."""

    def __init__(self) -> None:
        self.report: dict[str, Any] = {"reached": False, "steps": 0, "seconds": 0.0, "tokens": 0, "scores": {}}
        self.start()

    def start(self) -> None:
        self._started = time.perf_counter()

    def end_step(self, step: int, tokens: int, score: Any, changed: bool = True) -> None:
        report = self.report
        if not report["reached"]:
            report |= {
                "steps": step,
                "seconds": report["seconds"] + time.perf_counter() - self._started,
                "tokens": tokens,
            }
        if step == STEPS or (changed and not report["reached"]):
            report["scores"][step] = report["last_score"] = score()
            report["reached"] |= report["last_score"] >= SCORE
        self.start()


def run_melrl(seed: int, revisit: float) -> dict[str, Any]:
    """It trains on after the score is reached, to show where it ends."""
    from lightning import Callback

    from melrl.training.data import Benchmarks

    race, test, untrained = Race(), Benchmarks({"test": held_out()}), list[bool]()

    def score() -> float:
        groups = data.attempt(test, model.counters.step)["test"].greedy
        model.engine.pause()  # or the next step would find the sampler ready, off the clock
        return fmean(bool(group.right) for group in groups)

    class Clock(Callback):
        def on_train_start(self, *_: Any) -> None:
            race.start()

        def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, *_: Any) -> None:
            if not race.report["scores"]:
                untrained.extend(group.mixed for group in batch.groups)
            changed = batch.result.metrics["train/grad_norm"] != 0
            race.end_step(module.counters.step, module.counters.generated_tokens, score, changed)

    model = melrl.PolicyModule(WORK.model, melrl.GRPO(), optimizer=melrl.Optimization(learning_rate=RATE))
    data = melrl.RolloutDataModule(
        pool(),
        problems_per_step=WORK.problems,
        group_size=WORK.group_size,
        max_new_tokens=WORK.max_new_tokens,
        temperature=TEMPERATURE,
        reward=REWARD,
        prompt=PROMPT,
        evaluation=melrl.Evaluation(samples=0),
        revisit=revisit,
    )
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"enable_checkpointing": False, "enable_progress_bar": False}
        melrl.Trainer(STEPS, default_root_dir=folder, accelerator="cpu", callbacks=[Clock()], seed=seed, **quiet).fit(
            model, data
        )
    return race.report | {"first_groups": len(untrained), "first_mixed": sum(untrained)}


def run_trl(seed: int, **settings: Any) -> dict[str, Any]:
    from datasets import Dataset
    from sides import trl_lora, trl_settings
    from transformers import TrainerCallback, set_seed
    from trl import GRPOConfig, GRPOTrainer

    race, problems, tokens = Race(), pool(), [0]
    order = [problems[index_at(len(problems), drawn, seed)] for drawn in range(STEPS * WORK.problems)]

    def reward(completion_ids: list[list[int]], index: list[int], **_: Any) -> list[float]:
        tokens[0] += sum(map(len, completion_ids))
        texts = tokenizer.batch_decode(completion_ids, skip_special_tokens=True)
        replies = map(Completion, texts, [tokenizer.eos_token_id in ids for ids in completion_ids])
        return [verdict.reward for verdict in REWARD.grade([order[each] for each in index], [*replies])]

    def score() -> float:
        """By melrl's sampler, like the other sides, which takes a fifth of the time."""
        with tempfile.TemporaryDirectory() as adapter:
            trainer.model.save_pretrained(adapter)
            settings = PolicySettings(WORK.model, adapter, None, "auto", melrl.Lora(), melrl.Compute(), PROMPT)
            policy, test = load_policy(settings, torch.device("cpu")), held_out()
        requests = [Request(policy.prompter.encode(problem.question), (0,)) for problem in test]
        replies = LocalSampler(policy).sample(requests, Sampling(WORK.max_new_tokens, temperature=0))
        return fmean(verdict.correct for verdict in REWARD.grade(test, replies))

    class Clock(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            race.start()

        def on_step_end(self, arguments: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
            changed = any(weight.any() for name, weight in model.named_parameters() if "lora_B" in name)
            race.end_step(state.global_step, tokens[0], score, changed)
            control.should_training_stop |= race.report["reached"]

    chats = ([{"role": "user", "content": problem.question}] for problem in order)
    rows = Dataset.from_list([{"prompt": chat, "index": index} for index, chat in enumerate(chats)])
    own = {"learning_rate": RATE, "lr_scheduler_type": "constant", "temperature": TEMPERATURE, "shuffle_dataset": False}
    set_seed(seed)
    with tempfile.TemporaryDirectory() as folder:
        arguments = GRPOConfig(folder, **trl_settings(WORK, **settings) | own | {"max_steps": STEPS, "seed": seed})
        trainer = GRPOTrainer(WORK.model, reward, arguments, rows, peft_config=trl_lora(), callbacks=[Clock()])
        tokenizer = trainer.processing_class
        trainer.train()
    return race.report


def run_side(side: str, seed: int, trl: dict[str, Any]) -> dict[str, Any]:
    sys.stdout = sys.stderr  # both trainers print, and the result alone belongs there
    return run_trl(seed, **trl) if side == "trl" else run_melrl(seed, REVISIT[side])


def benchmark(seeds: range, sides: list[str], trl: dict[str, Any] | None) -> dict[str, Any]:
    if "trl" in sides and not trl:
        trl, _ = tune_trl({dtype: matrix_rate(dtype) for dtype in ("float32", "bfloat16")}, WORK)
    runs: dict[str, list[dict[str, Any]]] = {side: [] for side in sides}
    for seed in seeds:
        for side in sides:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                runs[side].append(process.submit(run_side, side, seed, trl).result() | {"seed": seed})
            print(side, runs[side][-1], file=sys.stderr)

    def total(side: str, key: str) -> float:
        return sum(run[key] for run in runs[side])

    def ratio(first: str, second: str, key: str) -> float | None:
        """A side that did not reach the score counts with all its steps. As a divisor, it leaves the ratio open."""
        known = first in runs and second in runs and all(run["reached"] for run in runs[second])
        return total(first, key) / total(second, key) if known else None

    speedups = {side: ratio("trl", side, "seconds") for side in REVISIT}
    fewer, ours = ratio("grpo", "revisit", "tokens"), [side for side in REVISIT if side in runs]
    return {
        "speedup": max(filter(None, speedups.values()), default=None),
        "grpo_speedup": speedups["grpo"],
        "token_ratio": fewer and 1 / fewer,
        "last_scores": {side: total(side, "last_score") / len(seeds) for side in ours},
        "unmixed_at_start": 1 - total(ours[0], "first_mixed") / total(ours[0], "first_groups") if ours else None,
        "score": SCORE,
        "machine": describe_machine(),
        "trl_settings": trl,
        "runs": runs,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3, help="how many seeds each side runs")
    parser.add_argument("--first_seed", type=int, default=0)
    parser.add_argument("--sides", nargs="+", choices=["trl", *REVISIT], default=["trl", *REVISIT])
    parser.add_argument("--trl", type=json.loads, help="TRL's settings from an earlier run's JSON, to skip its tuning")
    parser.add_argument("--json", action="store_true", help="print one JSON object, with every run")
    options = parser.parse_args()
    result = benchmark(range(options.first_seed, options.first_seed + options.seeds), options.sides, options.trl)
    print(json.dumps(result) if options.json else "\n".join(f"{k}: {v}" for k, v in result.items() if k != "runs"))
