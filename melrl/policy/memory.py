"""Memory: the default budgets, releasing it, and running out."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from melrl.errors import MelrlError
from melrl.policy.settings import Compute

GPU_CACHE_SHARE = 0.8  # of the memory that is free


def default_budgets(device: torch.device, dtype: str) -> Compute:
    gpu_bytes = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None
    return budgets_for(gpu_bytes, dtype)


def budgets_for(gpu_bytes: float | None, dtype: str) -> Compute:
    if gpu_bytes is None:
        return Compute(micro_batch_tokens=1280 if dtype == "bfloat16" else 640, kv_cache_gb=1.0)
    return Compute(micro_batch_tokens=4096, kv_cache_gb=gpu_bytes / 2**30 / 4)


def largest_block(device: torch.device) -> int:
    """The most bytes that the KV cache may take, whatever its budget. The rest is for the tensors of a pass."""
    if device.type != "cuda":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    torch.cuda.empty_cache()
    return int(GPU_CACHE_SHARE * torch.cuda.mem_get_info(device)[0])


def release_memory(device: torch.device) -> None:
    """Return freed memory to the system, or the next phase's tensors would settle in its holes. No setting changes."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
    elif platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)


@contextmanager
def naming_the_budget(activity: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise MelrlError(f"Out of memory while {activity}: {remedy}.") from error
        raise
