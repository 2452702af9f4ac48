"""Runs one measured step in a process of its own: `measure("melrl", Work())`."""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import psutil

STARTED = "the step has started"
MEMORY_SHARE = 0.7  # of the machine's. A setting that takes more would bring the machine down with it


@dataclass(frozen=True)
class Work:
    """One GRPO step with LoRA rank 16 on all linear layers and no KL, as both trainers are given it."""

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    source: str = "svamp"
    problems: int = 8
    group_size: int = 8
    max_new_tokens: int = 128
    instruction: str = "Solve it step by step."
    mixed: bool = True  # a reward that makes every group mixed, in place of the real one
    seed: int = 0
    steps: int = 1  # the last one is timed, and any before it warm up


def measure(side: str, work: Work, limit: float | None = None, **settings: Any) -> dict[str, Any] | None:
    """The side's report, with its process tree's peak memory. None if the step outlasts `limit` seconds."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "log"
        job = json.dumps({"side": side, "work": asdict(work), "settings": settings, "folder": folder})
        with log.open("w") as output:
            command = [sys.executable, str(Path(__file__).with_name("sides.py")), job]
            process = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT)
        peak, started = 0, None
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(each.memory_info().rss for each in [process, *process.children(recursive=True)]))
            if peak > MEMORY_SHARE * psutil.virtual_memory().total:
                process.kill()
                process.wait()
                raise RuntimeError(f"{side} with {settings} was stopped at {peak / 1e9:.0f} GB of memory.")
            if limit is not None and started is None and STARTED in log.read_text(errors="replace"):
                started = time.monotonic()
            if limit is not None and started is not None and time.monotonic() - started > limit:
                process.kill()
                process.wait()
                return None
            time.sleep(0.2)
        if process.returncode:
            raise RuntimeError(f"{side} failed with {settings}:\n{log.read_text(errors='replace')[-1500:]}")
        report = json.loads((Path(folder) / "report.json").read_text())
    # Polling can miss a short peak, which the process's own high-water mark does not.
    return report | {"peak_gb": max(peak, report["own_peak_bytes"]) / 1e9}


def describe_machine() -> str:
    import torch

    features = torch.cpu.get_capabilities()
    instructions = [torch.backends.cpu.get_cpu_capability(), *filter(features.get, ("avx512_bf16", "amx_bf16"))]
    return f"{features.get('cpu_name')}, {torch.get_num_threads()} threads, {' '.join(instructions)}"
