"""`melrl doctor`: whether this machine runs melrl correctly. A check returns what it saw, or raises its cause."""

import io
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from melrl import limits
from melrl.errors import MelrlError, require
from melrl.workflows.doctor import machine
from melrl.workflows.doctor.machine import Skipped
from melrl.workflows.doctor.trials import Trials


class Outcome(NamedTuple):
    name: str
    status: str
    detail: str


def doctor(names: Sequence[str], devices: int | None, vllm: str | None) -> list[Outcome]:
    """Run the named checks, or all. `devices` is the number of ranks."""
    ranks = max(1, torch.cuda.device_count()) if devices is None else devices
    limits.require_within("--devices", ranks, 1, limits.DEVICES)
    with tempfile.TemporaryDirectory(prefix="melrl-") as folder:
        trials = Trials(Path(folder))
        checks: dict[str, Callable[[], str]] = {
            "versions": machine.versions,
            "devices": machine.devices,
            "resources": partial(machine.resources, ranks, vllm),
            "fast-path": trials.fast_path,
            "sampler": trials.sampler,
            "mel-and-resume": trials.mel_and_resume,
            "4-bit": trials.four_bit,
            "compiled-decoder": trials.compiled_decoder,
            "ddp": partial(trials.several_ranks, ranks, "ddp"),
            "fsdp": partial(trials.several_ranks, ranks, "fsdp"),
            "vllm-adapter": partial(trials.vllm, vllm, all_weights=False),
            "vllm-all-weights": partial(trials.vllm, vllm, all_weights=True),
        }
        for name in names:
            require(name in checks, f"There is no check {name!r}. There are {', '.join(checks)}.")
        return [_outcome(name, check) for name, check in checks.items() if name in names or not names]


def _outcome(name: str, check: Callable[[], str]) -> Outcome:
    print(f"Checking {name}", file=sys.stderr)
    try:
        with redirect_stdout(io.StringIO()):  # a run's closing summary
            return Outcome(name, "passed", check())
    except Skipped as reason:
        return Outcome(name, "skipped", str(reason))
    except Exception as error:  # whatever a driver or a library raises is the finding
        cause = str(error) if isinstance(error, MelrlError) else f"{type(error).__name__}: {error}"
        return Outcome(name, "failed", cause)
