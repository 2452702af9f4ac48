"""Running a study's fits, each in a process of its own, which returns all its memory and can start its own ranks."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from melrl import limits
from melrl.errors import require
from melrl.ranks import signal_when_parent_dies, unranked_environment
from melrl.runs import layout
from melrl.training.trainer import STOP_SIGNALS

POLL_SECONDS = 0.1

Slot = Mapping[str, str]  # the environment variables that give a job its share of the machine


@dataclass(frozen=True)
class Job:
    folder: Path
    seed: int
    arguments: Sequence[str]


def assign_slots(jobs: int | None, devices: Sequence[int], ranks: int, on_gpu: bool) -> list[Slot]:
    """A slot for each job that runs at a time. A run takes `ranks` processes."""
    require(on_gpu or not devices, "A study's devices are GPUs, and its runs use none. On a CPU, set only its jobs.")
    jobs = max(len(devices) // ranks, 1) if jobs is None else jobs
    limits.require_within("A study's jobs", jobs, 1, limits.DEVICES)
    if jobs == 1 and not devices:
        return [{}]
    threads = {
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(max(torch.get_num_threads() // jobs // ranks, 1)))
    }
    if not on_gpu:
        return [threads] * jobs
    count = torch.cuda.device_count()
    devices = devices or range(count)
    require(
        len(set(devices) & set(range(count))) == len(devices) >= ranks,
        f"A study's devices must be at least {ranks} different GPUs, from 0 to {count - 1}, not {list(devices)}.",
    )
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")
    each = max(len(devices) // jobs, ranks)  # more than its ranks leaves a run some for a vLLM server
    shares = ([devices[(job * each + place) % len(devices)] for place in range(each)] for job in range(jobs))
    return [threads | {"CUDA_VISIBLE_DEVICES": ",".join(visible[device] for device in share)} for share in shares]


def run_all(jobs: Sequence[Job], slots: Sequence[Slot]) -> None:
    """Run the jobs in order. After a failure or a signal, the others save and stop."""
    waiting = list(jobs)
    running: dict[int, tuple[Job, subprocess.Popen[bytes]]] = {}
    failures: list[str] = []

    def stop(number: int, _: Any = None) -> None:
        failures.append(f"The study stopped with status {128 + number}.")
        for _, child in running.values():
            child.send_signal(number)

    forwarded = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: signal.signal(number, stop) for number in forwarded}
    try:
        while running or (waiting and not failures):
            for place in range(len(slots)):
                if waiting and place not in running and not failures:
                    job = waiting.pop(0)
                    running[place] = job, _start(job, slots[place], to_log=len(slots) > 1)
                    if failures:  # a signal came while it started
                        running[place][1].terminate()
            time.sleep(POLL_SECONDS)
            for place, (job, child) in list(running.items()):
                if (status := child.poll()) is not None:
                    del running[place]
                    if status and not failures:
                        where = f" {job.folder / layout.JOB_LOG} says why." if len(slots) > 1 else ""
                        failures.append(f"The run in {job.folder} stopped with status {status}.{where}")
                        stop(signal.SIGTERM)
    finally:
        for _, child in running.values():  # after an error of our own
            child.terminate()
        for number, handler in handlers.items():
            signal.signal(number, handler)
    require(not failures, f"{''.join(failures[:1])} The same command resumes the study.")


def _start(job: Job, slot: Slot, to_log: bool) -> subprocess.Popen[bytes]:
    print(f"== {job.folder}{f' (its progress is in {layout.JOB_LOG} there)' * to_log}", file=sys.stderr)
    placing = [f"--seed_everything={job.seed}", f"--trainer.default_root_dir={job.folder}", "--ckpt_path=last"]
    command = [sys.executable, "-m", "melrl", "fit", *job.arguments, *placing]
    die_with_parent = partial(signal_when_parent_dies, signal.SIGTERM)  # so that the run saves and stops
    variables = {**unranked_environment(), **slot}
    with layout.naming_the_disk(job.folder):
        if to_log:
            job.folder.mkdir(parents=True, exist_ok=True)
        with (job.folder / layout.JOB_LOG).open("ab") if to_log else nullcontext() as log:
            return subprocess.Popen(  # standard output is for the comparison
                command, stdout=subprocess.DEVNULL, stderr=log, env=variables, preexec_fn=die_with_parent
            )
