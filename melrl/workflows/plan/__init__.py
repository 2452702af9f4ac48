"""`melrl plan`: the memory and disk that a run will need, with no weights loaded and none of its devices at hand."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from melrl.config.cli import parse
from melrl.errors import require
from melrl.objectives import ERL, MEL
from melrl.objectives.base import teachers_of
from melrl.policy import loading
from melrl.policy.footprint import Footprint
from melrl.policy.memory import budgets_for
from melrl.policy.settings import check_combination, check_sampler
from melrl.sampling import VLLM
from melrl.training import flags
from melrl.training.callbacks.recorder import SAVED_GROUPS
from melrl.training.callbacks.saving import BYTES_PER_WEIGHT
from melrl.training.sources import settings_of
from melrl.training.strategy import ShardedStrategy
from melrl.workflows.plan.memory import FP32, USABLE, JobSpec
from melrl.workflows.plan.remedies import remedies

USUAL_GPU_GB = 80.0
BYTES_PER_TOKEN = 4  # as text in a record, which holds the question and the whole prompt


@dataclass(frozen=True)
class RunPlan:
    name: str
    job: JobSpec
    checkpoints: int
    saved_rollouts: int

    def text(self) -> str:
        job, size = self.job, (BYTES_PER_WEIGHT + FP32 * self.job.averages) * self.job.trained
        trained = "all trained" if job.all_weights else f"with an adapter of {job.trained / 1e6:.3g} million"
        kind = ("GPU" if job.on_gpu else "CPU rank") + "s" * (job.ranks > 1)
        rows = [f"{name:<20}{_gb(use.sampling):>10}{_gb(use.update):>10}" for name, use in job.parts().items()]
        lines = [
            f"{self.name}: {job.model.weights / 1e9:.3g} billion weights, {trained}.",
            f"{job.ranks} {kind} of {job.device_bytes / 1e9:.3g} GB, {'sharded' if job.sharded else 'not sharded'}, in "
            f"{'fp32' if job.itemsize == 4 else 'bf16'}, sampling on {'vLLM' if job.vllm else 'the built-in sampler'}. "
            f"Prompts of {job.prompt_tokens} tokens, and sequences of up to {job.longest}.",
            "",
            f"{'GB on each device':<20}{'sampling':>10}{'update':>10}",
            *rows,
            f"{'total':<20}{_gb(job.total().sampling):>10}{_gb(job.total().update):>10}",
            "",
            f"Disk: {_gb(size)} GB a checkpoint, and {_gb(size * self.checkpoints)} GB for {self.checkpoints} at once.",
        ]
        if records := self.saved_rollouts * BYTES_PER_TOKEN * (2 * job.prompt_tokens + job.max_new_tokens):
            lines[-1] += f" Rollouts take up to {_gb(records)} GB."
        if job.vllm and job.all_weights:
            lines[-1] += f" Each sync with vLLM writes {_gb(job.itemsize * job.trained)} GB more, and removes it."
        if host := job.host_bytes():
            lines.append(f"Host memory: {_gb(host)} GB on each machine, for weights on their way to and from vLLM.")
        if job.server_gpus:
            lines.append(
                f"vLLM: {job.engines} x {job.server_gpus} GPUs on each machine. An engine's KV cache holds "
                f"{job.cached_rows()} rows of {job.prompt_tokens + job.max_new_tokens} tokens, and its share of a step "
                f"is {math.ceil(job.problems * job.group_size / job.engines / job.nodes)}."
            )
        elif job.vllm:
            lines.append("The vLLM server is not counted: it is taken to have memory of its own.")
        return "\n".join([*lines, self._verdict()])

    def _verdict(self) -> str:
        limit = f"{_gb(USABLE * self.job.device_bytes)} GB, which is {USABLE:.0%} of the device"
        if not self.job.excess():
            return f"It fits in {limit}."
        smaller = "train an adapter in place of model.lora=null" if self.job.all_weights else "set model.quantization"
        adapter_on_vllm = self.job.vllm and not self.job.all_weights
        otherwise = "lower data.max_new_tokens" if self.job.quantization or adapter_on_vllm else smaller
        if (changes := remedies(self.job)) is None:
            return f"It does not fit in {limit}. Choose a smaller model, or {otherwise}."
        return f"It does not fit in {limit}. Either {otherwise}, or add:\n  {' '.join(changes)}"


def plan(arguments: Sequence[str], device_gb: float | None, prompt_tokens: int) -> RunPlan:
    """Estimate the run that `melrl fit` would make from these arguments."""
    require(device_gb is None or 0 < device_gb < float("inf"), f"--device_gb must be positive, not {device_gb}.")
    require(prompt_tokens >= 1, f"--prompt_tokens must be at least 1, not {prompt_tokens}.")
    cli: Any = parse("plan", arguments)
    model, data, trainer, compute = cli.model, cli.datamodule, cli.trainer, cli.model.compute
    flags.check_strategy(trainer.strategy)
    sharded = trainer.strategy == "fsdp" or isinstance(trainer.strategy, ShardedStrategy)
    check_combination(model.lora, model.adapter, model.quantization, sharded)
    check_sampler(model.quantization, model.sampler is not None)
    devices = _count(trainer.devices)
    on_gpu, device_bytes, dtype = _device(trainer.accelerator, devices, device_gb)
    dtype = flags.dtype_of(trainer.precision) or (dtype if model.base_dtype == "auto" else model.base_dtype)
    defaults: Any = budgets_for(device_bytes if on_gpu else None, dtype)
    teachers = teachers_of(model.objective)
    others = {os.path.expanduser(teacher.model) for teacher in teachers if teacher.is_another_model}
    turns = max(data.shared.task(settings_of(source)).max_turns for source in data.training_sources or [None])
    written = turns * data.max_new_tokens  # what an environment says is unknown here, and counts as prompt
    start = model.start_run  # whose export need not be there yet
    name, lora, adapter = (model.name, model.lora, model.adapter) if start is None else (start.base, start.lora, None)
    engines, server_gpus = _shared_engines(model.sampler if on_gpu else None, trainer.devices, devices)
    job = JobSpec(
        model=Footprint.of(name, lora, adapter, compute.fast_path),
        on_gpu=on_gpu,
        device_bytes=device_bytes,
        devices=devices,
        nodes=trainer.num_nodes,
        sharded=sharded,
        all_weights=model.lora is None,
        itemsize=getattr(torch, dtype).itemsize,
        quantization=model.quantization,
        reference=model.adapter is not None or (model.lora is None and model.objective.needs_reference()),
        vllm=model.sampler is not None,
        engines=engines,
        server_gpus=server_gpus,
        server_sleeps=getattr(model.sampler, "sleep", None) is not False,
        micro_batch_tokens=compute.micro_batch_tokens or defaults.micro_batch_tokens,
        kv_cache_gb=compute.kv_cache_gb or defaults.kv_cache_gb,
        gradient_checkpointing=compute.gradient_checkpointing,
        problems=data.problems_per_step,
        group_size=data.group_size,
        prompt_tokens=prompt_tokens,
        max_new_tokens=written,
        longest=prompt_tokens + _longest_after_the_prompt(model.objective, written),
        averages=len({teacher.rate for teacher in teachers if teacher.model == "average"}),
        teacher_weights=sum(Footprint.of(name, None, None, compute.fast_path).weights for name in others),
    )
    kept = trainer.checkpoints.most_on_disk(trainer.max_steps) if trainer.enable_checkpointing else 0
    groups = data.problems_per_step if trainer.save_all_rollouts else min(data.problems_per_step, SAVED_GROUPS)
    return RunPlan(model.name, job, kept, trainer.max_steps * groups * data.group_size * model.objective.needs_rollouts)


def _device(accelerator: str, count: int, size_gb: float | None) -> tuple[bool, float, str]:
    """Whether it is a GPU, its bytes, and what model.dtype=auto would be on it."""
    has_gpu = torch.cuda.is_available()
    if accelerator == "cpu" or (accelerator == "auto" and not has_gpu and size_gb is None):
        size = psutil.virtual_memory().total / count if size_gb is None else size_gb * 1e9
        return False, size, loading.choose_dtype("auto", torch.device("cpu"))
    if has_gpu and size_gb is None:
        return (
            True,
            torch.cuda.get_device_properties(0).total_memory,
            loading.choose_dtype("auto", torch.device("cuda")),
        )
    return True, (size_gb or USUAL_GPU_GB) * 1e9, "bfloat16"


def _count(devices: int | list[int] | str) -> int:
    if isinstance(devices, list) or "," in str(devices):
        return len(devices if isinstance(devices, list) else str(devices).strip(",").split(","))
    count = int(devices) if str(devices).isdigit() else torch.cuda.device_count()
    require(count >= 1, f"trainer.devices={devices} gives no device here. Give their number.")
    return count


def _longest_after_the_prompt(objective: Any, max_new_tokens: int) -> int:
    """The most tokens after a prompt in an update. For MEL, that is two solutions and an analysis."""
    if isinstance(objective, ERL):  # a memory, an attempt and a reflection
        return max_new_tokens + 2 * objective.max_tokens
    if not isinstance(objective, MEL):
        return max_new_tokens
    analysis = getattr(objective.analyst, "max_tokens", 3 * getattr(objective.analyst, "part_tokens", max_new_tokens))
    return 2 * max_new_tokens + analysis


def _shared_engines(sampler: Any, devices: Any, count: int) -> tuple[int, int]:
    """vLLM's engines and the GPUs of each, if it uses any of the trainer's."""
    if not isinstance(sampler, VLLM):
        return 0, 0
    trainers = set(devices if isinstance(devices, list) else range(count))
    sampler.sleeps_beside(sorted(trainers))  # for its refusal
    engines = sampler.engines_on(len(sampler.devices or trainers))
    shares = sampler.sleep if sampler.url else not trainers.isdisjoint(sampler.devices or trainers)
    return engines if shares else (0, 0)


def _gb(size: float) -> str:
    return f"{size / 1e9:.{1 if size >= 1e9 else 3}f}" if size else "-"
