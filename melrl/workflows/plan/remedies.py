"""Which settings would make a job fit. None of them changes what is trained."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from melrl.workflows.plan.memory import USABLE, JobSpec

GPUS_IN_A_MACHINE, MOST_GPUS = 8, 256


def remedies(start: JobSpec) -> list[str] | None:
    """Flags that together make it fit, or None if there are none."""
    job = start
    while job.excess():
        changed = (replace(job, **change) for change in _changes(job))
        if (better := next((each for each in changed if each.excess() < job.excess()), None)) is None:
            return None
        job = better
    for name in ("kv_cache_gb", "gradient_checkpointing", "micro_batch_tokens"):  # a later change may have done its job
        undone = replace(job, **{name: getattr(start, name)})
        job = job if undone.excess() else undone
    before = _flags(start)
    return [f"--{key}={value}" for key, value in _flags(job).items() if value != before[key]]


def _changes(job: JobSpec) -> Iterator[dict[str, Any]]:
    """Changes that may save memory, the cheapest first."""
    yield {"server_sleeps": True}
    yield {"micro_batch_tokens": max(job.longest, job.micro_batch_tokens // 2)}
    yield {"gradient_checkpointing": True}
    yield {"sharded": job.sharded or (job.ranks > 1 and not job.quantization)}
    room = USABLE * job.device_bytes - job.total().sampling + job.parts()["cache"].sampling
    if not job.vllm and room > max(2**30 / 10, job.group_size * job.longest * job.itemsize * job.model.cached):
        yield {"kv_cache_gb": int(10 * room / 2**30) / 10}
    gpus = 2 * max(1, job.server_gpus)
    if job.on_gpu and not job.quantization and job.devices % gpus == 0 and (job.server_gpus or not job.vllm):
        yield {"vllm": True, "engines": job.devices // gpus, "server_gpus": gpus}
    if job.on_gpu and not job.quantization and job.ranks < MOST_GPUS:
        more = {"devices": 2 * job.devices} if 2 * job.devices <= GPUS_IN_A_MACHINE else {"nodes": 2 * job.nodes}
        yield {"sharded": True, **more}


def _flags(job: JobSpec) -> dict[str, Any]:
    return {
        "model.compute.micro_batch_tokens": job.micro_batch_tokens,
        "model.compute.gradient_checkpointing": str(job.gradient_checkpointing).lower(),
        "model.compute.kv_cache_gb": job.kv_cache_gb,
        "model.sampler": "VLLM" if job.vllm else None,
        "model.sampler.sleep": str(job.server_sleeps).lower(),
        "model.sampler.arguments": f'"-tp {job.server_gpus}"' if job.server_gpus > 1 else None,
        "trainer.strategy": "fsdp" if job.sharded else None,
        "trainer.devices": job.devices,
        "trainer.num_nodes": job.nodes,
    }
