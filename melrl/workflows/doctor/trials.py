"""Checks that run melrl's own code on a small random model, on the device that a run would choose."""

import json
import os
import shutil
import signal
import subprocess
import sys
import zlib
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from melrl.config.cli import fit, to_arguments
from melrl.errors import require
from melrl.policy.backend import Continuation
from melrl.policy.kinds import load_policy
from melrl.policy.loading import choose_dtype
from melrl.policy.policy import Policy
from melrl.policy.settings import Compute, PolicySettings
from melrl.policy.tiny import write_tiny_model
from melrl.ranks import unranked_environment
from melrl.records import Completion, Problem
from melrl.runs import Run
from melrl.sampling.base import Request, Sampling
from melrl.sampling.builtin import LocalSampler
from melrl.training.checkpoints import checkpoint_path, read_checkpoint
from melrl.workflows.doctor.machine import Skipped, find_vllm

QUESTIONS = ["ab." * size for size in range(1, 7)]
ROUNDING = {"float32": 0.003, "bfloat16": 0.05}  # in nats, and as a share of a gradient
RANKS_SECONDS = 300
_NOT_SLURMS = {"SLURM_JOB_NAME": "interactive"}  # so that Lightning starts the ranks itself, inside one task


def coin_flip(problem: Problem, text: str) -> bool:
    """A reward under which any model's groups are mixed."""
    return zlib.crc32(text.encode()) % 2 == 0


class Trials:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
        self.dtypes = sorted({choose_dtype("auto", self.device), "float32"})  # bf16's rounding can hide a small fault

    def fast_path(self) -> str:
        found = []
        for dtype in self.dtypes:
            fast, plain = self._policy(dtype), self._policy(dtype, fast_path=False)
            items = _continuations(_sample(plain))
            (ours, our_gradient), (theirs, their_gradient) = (_with_gradient(each, items) for each in (fast, plain))
            gap, share = (ours - theirs).abs().mean(), (our_gradient - their_gradient).norm() / their_gradient.norm()
            found.append(_require_rounding(fast, gap, "The fast path's log-probs", "transformers' own"))
            _require_rounding(fast, share, "The fast path's gradients", "transformers' own")
        return f"{' and '.join(found)} from transformers' own"

    def sampler(self) -> str:
        for dtype in self.dtypes:
            _sampler_gap(self._policy(dtype, fast_path=False))
        return f"{' and '.join(_sampler_gap(self._policy(dtype)) for dtype in self.dtypes)} from the trainer"

    def mel_and_resume(self) -> str:
        whole = self._fit("whole", {})
        lessons = whole.metrics()["mel/kept"].sum()
        require(lessons > 0, "No lesson was kept, though half of all replays should be right.")
        resumed = self._fit("resumed", {}, checkpoint_path(whole.path, 1))
        before, after, again = _weights(whole, 1), _weights(whole, 2), _weights(resumed, 2)
        share = (again - after).norm() / (after - before).norm()
        require(bool(share < 0.05), f"A resumed step ends {share:.0%} of its length from where it ended at first.")
        return f"trained on {lessons:.0f} lessons; a resumed step differs by {share:.2%}"

    def four_bit(self) -> str:
        policy = self._policy(quantization="4bit")
        items = _continuations(_sample(policy))
        (ours, gradient), (exact, _) = _with_gradient(policy, items), _with_gradient(self._policy(), items)
        gap = (ours - exact).abs().mean()
        require(
            bool(0 < gap < 0.4), f"Its log-probs are {gap:.2g} nats from the unquantised model's, and 0.1 is usual."
        )
        require(bool(0 < gradient.norm() < torch.inf), f"Its gradient's norm is {gradient.norm()}.")
        return f"{gap:.2g} nats from the unquantised model"

    def compiled_decoder(self) -> str:
        if not shutil.which(compiler := os.environ.get("CXX", "g++")):
            raise Skipped(f"torch.compile needs {compiler}. Only model.compute.compile_decoder uses it.")
        from torch._inductor import config

        with config.patch({"triton.cudagraph_or_error": True}):  # by default, it goes on without CUDA graphs
            return f"{_sampler_gap(self._policy(compile_decoder=True))} from the trainer"

    def several_ranks(self, ranks: int, strategy: str) -> str:
        if ranks == 1:
            raise Skipped("It takes several GPUs, or --devices.")
        # In fp32, since bf16's rounding would soon draw other tokens.
        settings: dict[str, Any] = {"model.dtype": "float32", **({"model.lora": None} if strategy == "fsdp" else {})}
        shared = self._settings(strategy) | settings | {"trainer.devices": ranks, "trainer.strategy": strategy}
        _run([sys.executable, "-m", "melrl", "fit", *to_arguments((), shared, None)])
        runs = Run(self.folder / strategy), self._fit(f"{strategy}-alone", settings)
        theirs, alone = (run.metrics()["train/grad_norm"] for run in runs)
        share = (theirs / alone - 1).abs().max(skipna=False)
        require(share < ROUNDING["float32"], f"The gradient's norm on {ranks} ranks is {share:.1%} from one rank's.")
        return f"the gradient's norm on {ranks} ranks is within {share:.1g} of one rank's, over two steps"

    def vllm(self, given: str | None, all_weights: bool) -> str:
        """A run checks for itself that new weights arrive, and that the server samples from them."""
        if (program := find_vllm(given)) is None:
            raise Skipped("There is no vllm program. Install melrl[vllm], or give --vllm.")
        settings: dict[str, Any] = {
            "model.sampler": "VLLM",
            "model.sampler.command": program,
            "model.sampler.sleep": True,
        }
        settings |= {"model.lora": None} if all_weights else {}
        settings |= {"model.dtype": "float32"} if self.device.type == "cpu" else {}  # not every CPU build has bf16
        run = self._fit(f"vllm-{'all-weights' if all_weights else 'adapter'}", settings)
        gap = run.metrics()["train/logprob_gap"].max()
        return f"started, slept, woke and took new weights; {gap:.2g} nats in {run.info['model']['dtype']}"

    @cached_property
    def _model(self) -> str:
        return write_tiny_model(self.folder / "model", "qwen3", characters="ab.", head_dim=64)

    @torch.no_grad()
    def _policy(self, dtype: Any = "auto", quantization: Any = None, **compute: Any) -> Policy:
        """With an adapter that has an effect, and always the same one."""
        policy = load_policy(
            PolicySettings(self._model, None, quantization, dtype, compute=Compute(**compute)), self.device
        )
        generator = torch.Generator().manual_seed(0)
        for weight in policy.parameters.values():
            weight.copy_(0.05 * torch.randn(weight.shape, generator=generator))
        policy.refresh()
        return policy

    def _settings(self, name: str) -> dict[str, Any]:
        problems = self.folder / "problems.jsonl"
        problems.write_text("".join(json.dumps({"question": each, "answer": "7"}) + "\n" for each in QUESTIONS))
        analyst = {"class_path": "FreeAnalyst", "init_args": {"prompt": "{question}.{wrong}.{right}", "max_tokens": 32}}
        return {
            "model.name": self._model,
            "model.objective": {"class_path": "MEL", "init_args": {"analyst": analyst, "pairs": 6}},
            "model.optimizer.learning_rate": 1e-3,
            "data.train": str(problems),
            "data.validation": [],
            "data.reward": f"{__name__}.coin_flip",
            "data.problems_per_step": len(QUESTIONS),
            "data.max_new_tokens": 24,
            "trainer.max_steps": 2,
            "trainer.checkpoints": {"every": 1, "keep_last": 2},
            "trainer.enable_progress_bar": False,
            "trainer.default_root_dir": str(self.folder / name),
        }

    def _fit(self, name: str, settings: dict[str, Any], ckpt_path: Path | None = None) -> Run:
        with patch.dict(os.environ, _NOT_SLURMS):
            return fit((), self._settings(name) | settings, ckpt_path)


def _sample(policy: Policy) -> list[Completion]:
    prompts = [policy.prompter.encode(question) for question in QUESTIONS for _ in range(4)]
    return LocalSampler(policy).sample([Request(each, (row,)) for row, each in enumerate(prompts)], Sampling(16, 1.0))


def _continuations(completions: Sequence[Completion]) -> list[Continuation]:
    return [Continuation(each.prompt_tokens, each.tokens) for each in completions]


def _with_gradient(policy: Policy, items: Sequence[Continuation]) -> tuple[Tensor, Tensor]:
    logprobs = torch.cat(policy.logprobs(items))
    gradients = torch.autograd.grad(logprobs.sum(), list(policy.parameters.values()))
    return logprobs.detach(), torch.cat([each.flatten() for each in gradients])


@torch.no_grad()
def _sampler_gap(policy: Policy) -> str:
    completions = _sample(policy)
    sampled = torch.tensor([logprob for each in completions for logprob in each.logprobs])
    gap = (torch.cat(policy.logprobs(_continuations(completions))).cpu() - sampled).abs().mean()
    return _require_rounding(policy, gap, f"On the {policy.path} path, the sampler's log-probs", "the trainer's")


def _require_rounding(policy: Policy, gap: Tensor, these: str, those: str) -> str:
    dtype = policy.settings.dtype
    cause = f"{these} are {gap:.2g} from {those}, and rounding in {dtype} explains {ROUNDING[dtype]}."
    require(bool(gap <= ROUNDING[dtype]), cause)
    return f"{gap:.2g} nats in {dtype}"


def _weights(run: Run, step: int) -> Tensor:
    return torch.cat(
        [each.flatten() for each in read_checkpoint(checkpoint_path(run.path, step))["state_dict"].values()]
    )


def _run(command: Sequence[str]) -> None:
    """In a group of its own, so that ranks which hang can all be killed."""
    options: dict[str, Any] = {
        "stdout": subprocess.DEVNULL,
        "stderr": subprocess.PIPE,
        "text": True,
        "process_group": 0,
    }
    with subprocess.Popen(command, env=unranked_environment() | _NOT_SLURMS, **options) as process:
        try:
            said = process.communicate(timeout=RANKS_SECONDS)[1]
        except subprocess.TimeoutExpired:
            said = f"It had not ended after {RANKS_SECONDS} s. NCCL_DEBUG=INFO shows where NCCL waits."
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    require(process.returncode == 0, "\n".join(said.splitlines()[-12:]))
