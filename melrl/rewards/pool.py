"""The processes that do symbolic work, seen from the parent.

They are fresh interpreters rather than `multiprocessing` children, on which the pool libraries build: a fork would
inherit CUDA state and the run's lock, and a spawn would import the user's script again.
"""

import contextlib
import json
import os
import selectors
import signal
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections import Counter, deque
from collections.abc import Iterable
from typing import IO

from melrl.errors import MelrlError
from melrl.records import Status

Pair = tuple[str, str]  # a reference answer and a guess
START_SECONDS = 300.0  # importing sympy from a busy network disk can take minutes


class Worker:
    """One process, which is starting, idle, or busy with `pair`."""

    def __init__(self, grader: str, timeout: float, memory_mb: int) -> None:
        arguments = map(str, (grader, os.getpid(), timeout, memory_mb))
        self.log = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the process)
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "melrl.rewards.worker", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            start_new_session=True,  # out of reach of Ctrl-C from its first instruction
            env={
                **os.environ,
                "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
                "PYTHONHASHSEED": "0",
                "OPENBLAS_NUM_THREADS": "1",  # each thread's buffers would count towards the limit on memory
                # Out of memory, GMP aborts the process where Python's integers raise MemoryError.
                "MPMATH_NOGMPY": "1",
                "SYMPY_GROUND_TYPES": "python",
            },
        )
        assert self.process.stdin and self.process.stdout
        self.requests, self.replies = self.process.stdin, self.process.stdout
        self.ready = False
        self.pair: Pair | None = None
        self.deadline = time.monotonic() + START_SECONDS
        self.stop = weakref.finalize(self, _stop, self.process, self.log, os.getpid())

    def send(self, pair: Pair, timeout: float) -> None:
        self.pair, self.deadline = pair, time.monotonic() + timeout
        with contextlib.suppress(BrokenPipeError):  # a dead worker shows as the end of its replies
            self.requests.write(json.dumps(pair).encode() + b"\n")
            self.requests.flush()

    def last_error(self) -> str:
        self.process.kill()
        self.log.seek(0)
        lines = self.log.read().decode(errors="replace").strip().splitlines()
        return lines[-1] if lines else f"exit status {self.process.wait()}"


def _stop(process: subprocess.Popen[bytes], log: IO[bytes], owner: int) -> None:
    if os.getpid() == owner:  # a forked copy of the parent must leave its workers alone
        process.kill()
        process.wait()
    for file in filter(None, (process.stdin, process.stdout, log)):
        with contextlib.suppress(BrokenPipeError):  # from a request that a dead worker never took
            file.close()


class Pool:
    """Up to `size` workers for one of `worker.GRADERS`, started on demand. A copy or a fork starts its own."""

    def __init__(self, grader: str, size: int, timeout: float, memory_mb: int) -> None:
        self.grader, self.size, self.timeout, self.memory_mb = grader, size, timeout, memory_mb
        self.workers: list[Worker] = []
        self._lock = threading.RLock()
        self._owner = os.getpid()

    def __reduce__(self) -> tuple[type["Pool"], tuple[str, int, float, int]]:
        return Pool, (self.grader, self.size, self.timeout, self.memory_mb)

    def compare(self, pairs: Iterable[Pair]) -> dict[Pair, Status]:
        """Whether each guess is right, wrong, or past the limits."""
        return {pair: Status(reply) for pair, reply in self.ask(pairs).items()}

    def ask(self, pairs: Iterable[Pair]) -> dict[Pair, str]:
        """The grader's line for each pair, or `timed_out`."""
        with self._own_lock():
            try:
                return self._run(deque(pairs))
            except BaseException:
                self.close()  # a reply still on its way would be taken for the next batch's
                raise

    def close(self) -> None:
        with self._own_lock():
            while self.workers:
                self.workers.pop().stop()

    def _own_lock(self) -> threading.RLock:
        if self._owner != os.getpid():
            self.workers, self._lock, self._owner = [], threading.RLock(), os.getpid()
        return self._lock

    def _run(self, waiting: deque[Pair]) -> dict[Pair, str]:
        results: dict[Pair, str] = {}
        deaths: Counter[Pair | None] = Counter()
        while busy := self._assign(waiting):
            worker, reply = _next_reply(busy)
            pair, worker.pair = worker.pair, None
            if reply == "ready":
                worker.ready = True
            elif pair and reply and reply != Status.TIMED_OUT:
                results[pair] = reply
            else:
                self.workers.remove(worker)
                cause = worker.last_error()
                worker.stop()
                if pair and reply == Status.TIMED_OUT:
                    results[pair] = Status.TIMED_OUT
                    continue
                # One death may come from outside, such as the kernel's OOM killer. More are a fault.
                deaths[pair] += 1
                if deaths[pair] > (1 if pair else self.size):
                    task = f"on the answer {pair[1]!r:.200} against {pair[0]!r:.200}" if pair else "to start"
                    advice = (
                        f" Check that `import latex2sympy2_extended` works, and that {self.memory_mb} MiB "
                        "(MathReward's memory_mb) is enough."
                    )
                    raise MelrlError(f"The grader failed {task}: {cause}.{advice * (self.grader != 'gym')}")
                if pair:
                    waiting.append(pair)
        return results

    def _assign(self, waiting: deque[Pair]) -> list[Worker]:
        """Hand out the waiting pairs, and return the workers whose reply is worth waiting for."""
        for worker in self.workers:
            if waiting and worker.ready and not worker.pair:
                worker.send(waiting.popleft(), self.timeout)
        starting = sum(not worker.ready for worker in self.workers)
        for _ in range(min(self.size - len(self.workers), len(waiting) - starting)):
            self.workers.append(Worker(self.grader, self.timeout, self.memory_mb))
        return [worker for worker in self.workers if worker.pair or (waiting and not worker.ready)]


def _next_reply(workers: list[Worker]) -> tuple[Worker, str]:
    """The first worker to reply, die (an empty reply) or pass its deadline."""
    first_due = min(workers, key=lambda worker: worker.deadline)
    with selectors.DefaultSelector() as selector:
        for worker in workers:
            selector.register(worker.replies, selectors.EVENT_READ, worker)
        events = selector.select(max(0.0, first_due.deadline - time.monotonic()))
    if not events:
        return first_due, Status.TIMED_OUT
    worker = events[0][0].data
    reply = worker.replies.readline().decode().strip()
    if not reply and worker.process.wait() == -signal.SIGALRM:
        return worker, Status.TIMED_OUT
    return worker, reply
