"""A step with and without overlap, against a stub server that takes as long to sample as the trainer to update.

Run it as `python -m benchmarks.sampling_overlap`. The trainer and the stub have one thread each.
"""

import json
import math
import multiprocessing
import random
import sys
import tempfile
import time
from contextlib import redirect_stdout
from typing import Any

import torch
from lightning.pytorch.callbacks import LambdaCallback
from transformers import AutoModelForCausalLM

import melrl
from melrl.testing import write_tiny_model
from tests.sampling.stub_server import Stub

TOKENS, STEPS = 64, 3
SHAPE = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 6, "max_position_embeddings": 1024}


class TimedStub(Stub):
    """Replies are random tokens, whose log-probs take no work, since the model gives all tokens nearly the same."""

    def _choice(self, body: dict[str, Any]) -> dict[str, Any]:
        if "seed" not in body:
            return super()._choice(body)
        letters = random.Random(body["seed"]).choices(range(4, 12), k=body["max_tokens"] - 1)
        return {
            "token_ids": [*letters, body["stop_token_ids"][0]],
            "logprobs": {"token_logprobs": [-math.log(self._base.config.vocab_size)] * body["max_tokens"]},
            "finish_reason": "stop",
            "weight_versions": [{"version": self.label}],
        }


def write_flat_model(folder: str) -> str:
    model = AutoModelForCausalLM.from_pretrained(write_tiny_model(folder, **SHAPE))
    model.model.norm.weight.data *= 1e-5
    model.save_pretrained(folder)
    return folder


def serve(model: str, urls: Any, seconds: Any) -> None:
    def delay(route: str, body: dict[str, Any]) -> Any:
        due = time.monotonic() + seconds.value * ("seed" in body)
        return lambda _: time.sleep(max(0.0, due - time.monotonic()))

    torch.set_num_threads(1)
    stub = TimedStub(model)
    stub.fault = delay
    urls.put(stub.url)
    time.sleep(3600)


def timed(model: str, sampler: melrl.VLLM, objective: Any, steps: int = STEPS) -> dict[str, float]:
    """Means over the steps after the first. `step` is the wall clock from one step's end to the next's."""
    ends: list[float] = []
    clock = LambdaCallback(on_train_batch_end=lambda *_: ends.append(time.perf_counter()))
    rows = [{"question": f"What is {number} + 1?", "answer": "x"} for number in range(64)]
    data = melrl.RolloutDataModule(rows, [], 8, 8, TOKENS, reward=lambda problem, text: sum(text.encode()) % 2)
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        trainer = melrl.Trainer(steps, default_root_dir=folder, accelerator="cpu", callbacks=[clock])
        module = melrl.PolicyModule(model, objective, dtype="float32", sampler=sampler)
        times = trainer.fit(module, data).metrics().loc[2:].filter(like="time/").mean()
    return {key.removeprefix("time/"): value for key, value in times.items()} | {
        "step": (ends[-1] - ends[0]) / (steps - 1)
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    spawn = multiprocessing.get_context("spawn")
    urls, seconds, result = spawn.Queue(), spawn.Value("d", 0.0), {}
    analyst = melrl.objectives.FreeAnalyst(prompt="{question} {wrong} {right}", max_tokens=TOKENS)
    mel = melrl.MEL(pairs=1, analyst=analyst, validator=melrl.objectives.Replay(prompt="{experience} {prompt}"))
    with tempfile.TemporaryDirectory() as folder:
        model = write_flat_model(folder)
        spawn.Process(target=serve, args=(model, urls, seconds), daemon=True).start()
        url = urls.get()
        seconds.value = timed(model, melrl.VLLM(url), melrl.GRPO(), steps=2)["update"]
        for name, objective in {"GRPO": melrl.GRPO(), "MEL": mel}.items():
            in_turn, overlapped = (timed(model, melrl.VLLM(url, overlap=each), objective) for each in (False, True))
            sampling = sum(in_turn.get(phase, 0.0) for phase in ("rollout", "analysis", "replay"))
            result[name] = {
                "step_over_longer": overlapped["step"] / max(sampling, in_turn["update"]),
                "speedup": in_turn["step"] / overlapped["step"],
                "in_turn": in_turn,
                "overlapped": overlapped,
            }
    print(json.dumps(result))
