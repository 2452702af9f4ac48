"""What is installed, and what the job was given."""

import platform
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

import psutil
import torch
from packaging.requirements import Requirement

from melrl.errors import MelrlError, require
from melrl.sampling.vllm import server
from melrl.sampling.vllm.parallel import Engines

CGROUPS = Path("/sys/fs/cgroup")
BYTES_PER_RANK = 2e9  # of host memory, for the libraries alone


class Skipped(Exception):
    """A check cannot run here, for this reason."""


def versions() -> str:
    for needed in map(Requirement, metadata.requires("melrl") or ()):
        if needed.marker is None:  # not an extra's
            found = metadata.version(needed.name)
            fits = needed.specifier.contains(found, prereleases=True)
            require(fits, f"{needed.name} is at {found}, and melrl needs {needed.specifier}.")
    shown = [f"{name} {metadata.version(name)}" for name in ("melrl", "torch", "transformers", "lightning", "peft")]
    return ", ".join([f"Python {platform.python_version()}", *shown])


def devices() -> str:
    drivers = []
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        answer = subprocess.run(query, capture_output=True, text=True, timeout=60)
        require(
            answer.returncode in (0, 6), f"nvidia-smi fails: {answer.stdout}{answer.stderr}".strip()
        )  # 6: none found
        drivers = [] if answer.returncode else answer.stdout.split()
    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
    if not torch.cuda.is_available():
        require(
            not drivers,
            f"nvidia-smi lists GPUs with driver {''.join(drivers[:1])}, and torch, which was built for {build}, sees "
            "none. See to CUDA_VISIBLE_DEVICES, or install a torch for this driver.",
        )
        raise Skipped("There is no GPU, so the other checks use the CPU.")
    found = []
    for index in range(torch.cuda.device_count()):
        ones = torch.ones(64, 64, device=f"cuda:{index}")
        require((ones @ ones).eq(64).all().item() is True, f"GPU {index} gets a matrix product wrong.")
        free, total = torch.cuda.mem_get_info(index)
        found.append(f"{torch.cuda.get_device_name(index)} with {free / 1e9:.0f} of {total / 1e9:.0f} GB free")
    return "\n".join([f"driver {''.join(drivers[:1]) or 'unknown'}, and torch for {build}", *found])


def resources(ranks: int, vllm: str | None) -> str:
    processors, memory = server.processors(), min([psutil.virtual_memory().total, *_memory_limits()])
    given = f"{processors} processors and {memory / 1e9:.1f} GB of memory"
    require(
        processors >= ranks and memory >= ranks * BYTES_PER_RANK,
        f"This job has {given}, and each of {ranks} ranks needs one and {BYTES_PER_RANK / 1e9:g} GB. Under SLURM, set "
        "--cpus-per-task and --mem=0.",
    )
    if torch.cuda.is_available() and find_vllm(vllm) and (lack := server.lack_of_processors(Engines(ranks, 1))):
        raise MelrlError(lack)
    return given


def find_vllm(given: str | None) -> str | None:
    try:
        return server.find_program(given or "vllm")
    except MelrlError:
        require(given is None, f"--vllm names {given}, and there is no such program.")
        return None


def _memory_limits() -> list[int]:
    """Those of this process's control groups and their parents, in either version of them."""
    listing = Path("/proc/self/cgroup")
    groups = (
        [Path(line.split(":", 2)[2].lstrip("/")) for line in listing.read_text().splitlines()]
        if listing.exists()
        else []
    )
    folders = [folder for group in groups for folder in (group, *group.parents)]
    files = [CGROUPS / each / "memory.max" for each in folders]
    files += [CGROUPS / "memory" / each / "memory.limit_in_bytes" for each in folders]
    return [int(limit) for file in files if file.is_file() and (limit := file.read_text().strip()) != "max"]
