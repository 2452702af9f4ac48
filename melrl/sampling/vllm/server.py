"""A `vllm serve` process that belongs to one run."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Sequence
from pathlib import Path

import torch

from melrl.errors import require
from melrl.policy.policy import Policy
from melrl.ranks import unranked_environment
from melrl.sampling.base import SamplerError
from melrl.sampling.vllm import tether
from melrl.sampling.vllm.parallel import Engines

API_KEY = "VLLM_API_KEY"
LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # all that --max-lora-rank takes
TRAINERS_RESERVE = 0.15  # of a shared GPU, for scoring while the server is awake
LOG_TAIL_LINES, LOG_ERROR_LINES = 20, 4

_REFUSED = {
    **dict.fromkeys(
        ("--host", "--port", "--uds", "--grpc-port"), "melrl's server is private. For another, give a url."
    ),
    "--api-key": f"It would be written to the run folder. Set {API_KEY}.",
    "--hf-token": "It would be written to the run folder. Set HF_TOKEN.",
}


def check_arguments(arguments: Sequence[str]) -> None:
    for flag in {word.partition("=")[0].replace("_", "-") for word in arguments} & _REFUSED.keys():
        require(False, f"model.sampler.arguments cannot hold {flag}. {_REFUSED[flag]}")
    Engines.on(0, arguments)


def lack_of_processors(engines: Engines) -> str | None:
    """What to say if a server that this process starts would have too few."""
    given = processors()
    if given >= engines.processes:
        return None
    return (
        f"vLLM needs {engines.processes} processors, and this process may use {given}. Under SLURM, raise "
        "--cpus-per-task, and give srun --cpu-bind=none."
    )


def processors() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def find_program(command: str) -> str:
    """Also beside this Python, whose environment need not be activated."""
    found = shutil.which(os.path.expanduser(command)) or shutil.which(command, path=Path(sys.executable).parent)
    require(
        found is not None,
        f"There is no program {command!r}. Install melrl[vllm], or give its path as model.sampler.command.",
    )
    return os.path.abspath(str(found))


def free_share(device: torch.device, still_needed: int) -> float:
    """The share of the trainer's GPU that a server may take."""
    free, total = torch.cuda.mem_get_info(device)
    return max(0.05, round((free - still_needed) / total - TRAINERS_RESERVE, 2))


def serve_arguments(policy: Policy, gpus: int, sleeps: bool, share: float | None, given: Sequence[str]) -> list[str]:
    """The user's arguments follow ours, and so replace them."""
    arguments, dtype = ["serve", policy.settings.name], policy.settings.dtype
    if policy.trains_all_weights:
        arguments.append(f"--dtype={dtype}")
    else:
        rank = next((rank for rank in LORA_RANKS if rank >= policy.adapter_rank), None)
        require(rank is not None, f"vLLM takes adapters up to rank {LORA_RANKS[-1]}. Lower model.lora.rank.")
        # Its LoRA kernels for a GPU take only half precision, which auto chooses.
        dtype = "auto" if gpus and dtype == "float32" else dtype
        arguments += [f"--dtype={dtype}", "--enable-lora", f"--max-lora-rank={rank}"]
        arguments.append("--api-server-count=1")  # in place of one for each engine, which could not load an adapter
    arguments += ["--logprobs-mode=processed_logprobs", "--generation-config=vllm", "--disable-uvicorn-access-log"]
    # -1 is as long as fits, where the default fails unless the whole context does. The length picks LongRoPE's factors.
    arguments.append(f"--max-model-len={policy.context_length if policy.context_length == policy.rope_switch else -1}")
    if sleeps:
        arguments.append("--enable-sleep-mode")
    if share is not None:
        arguments.append(f"--gpu-memory-utilization={share}")
    return [*arguments, f"--data-parallel-size={Engines.on(gpus, given).number}", *given]


def environment(program: str, gpus: Sequence[int], adapters: bool) -> dict[str, str]:
    variables = unranked_environment()
    if gpus:  # indices into those that this process sees, as Lightning's are
        visible = variables.get("CUDA_VISIBLE_DEVICES")
        names = visible.split(",") if visible else list(map(str, range(max(gpus) + 1)))
        require(max(gpus) < len(names), f"model.sampler.devices has {max(gpus)}, and CUDA_VISIBLE_DEVICES={visible}.")
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(names[index] for index in gpus)
    modes = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": str(int(adapters))}
    loopback = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}  # for its workers
    path = os.pathsep.join([str(Path(program).parent), variables.get("PATH", os.defpath)])  # its compilers lie there
    return {**variables, **modes, **loopback, "PATH": path}


def log_tail(log: Path) -> str:
    """With the last errors before it, since a worker's is followed by the front end's long traceback."""
    tail: deque[str] = deque(maxlen=LOG_TAIL_LINES)
    errors: deque[str] = deque(maxlen=LOG_ERROR_LINES)
    with log.open(encoding="utf-8", errors="replace") as lines:
        for line in lines:
            if line.startswith("$ "):  # a new start
                tail.clear()
                errors.clear()
            if len(tail) == LOG_TAIL_LINES and "Error: " in tail[0]:
                errors.append(tail[0])
            tail.append(line)
    return f"The end of {log}:\n" + "".join([*errors, *["...\n"] * bool(errors), *tail]).rstrip()


class Server:
    """It listens on a socket in a folder that only this user can enter, since no key guards its routes for weights."""

    url = "http://localhost"

    def __init__(self, program: str, arguments: Sequence[str], gpus: Sequence[int], log: Path) -> None:
        variables = environment(program, gpus, adapters="--enable-lora" in arguments)
        self.folder = Path(tempfile.mkdtemp(prefix="melrl-"))
        self.socket = str(self.folder / "vllm")
        command = [program, *arguments, f"--uds={self.socket}"]
        with log.open("a", encoding="utf-8") as output:
            print("$", shlex.join(command), file=output, flush=True)
            # In a session of its own, so that Ctrl-C reaches only the trainer, which first cancels its requests.
            self._tether = subprocess.Popen(
                [sys.executable, "-I", tether.__file__, self.folder, *command],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                env=variables,
                start_new_session=True,
            )

    def require_alive(self) -> None:
        if (status := self._tether.poll()) is not None:
            raise SamplerError(f"The vLLM server exited with status {status}.")

    def stop(self) -> None:
        self._tether.communicate()  # closes the pipe, and waits
