"""The program of a grading worker: a JSON pair in, a status or a result out, a line each."""

import contextlib
import json
import logging
import os
import resource
import select
import signal
import sys
from collections.abc import Callable
from logging.handlers import BufferingHandler

from melrl.records import Status
from melrl.rewards.answers.comparison import same_answer

Grader = Callable[[str, str], str]  # of a reference answer and a guess


def algebra_grader() -> Grader:
    from melrl.rewards.algebra.equality import SympyAlgebra

    return lambda gold, guess: Status.RIGHT if same_answer(gold, guess, SympyAlgebra()) else Status.WRONG


def math_verify_grader() -> Grader:
    from math_verify import parse, verify

    log = BufferingHandler(capacity=sys.maxsize)  # the only place where it tells of a time-out
    logging.getLogger("math_verify").addHandler(log)

    def grade(gold: str, text: str) -> Status:
        log.flush()
        if verify(parse(gold), answer := parse(text)):
            return Status.RIGHT
        if any(record.getMessage().startswith("Timeout during") for record in log.buffer):
            return Status.TIMED_OUT
        return Status.WRONG if answer else Status.NO_ANSWER

    return grade


def gym_grader() -> Grader:
    from melrl.rewards.gym_tasks import restrict_eval, serve

    restrict_eval()
    return serve


# Each grader, with any pairs that it must find right.
GRADERS: dict[str, tuple[Callable[[], Grader], list[tuple[str, str]]]] = {
    "algebra": (algebra_grader, [(r"\frac{x\sqrt{8}}{2}+2(3)", r"6+\sqrt{2}x")]),
    "math_verify": (math_verify_grader, [(r"$\frac{1}{2}$", r"\boxed{\frac{2}{4}}")]),
    "gym": (gym_grader, []),  # which checks each problem as it makes it
}


def main(grader: str, parent: int, timeout: float, memory_mb: int) -> None:
    # A scheduler signals every process of a job, and the parent still needs us to end its step and save.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    replies, sys.stdout = sys.stdout, sys.stderr

    from sympy.core.cache import clear_cache

    make_grader, pairs = GRADERS[grader]
    grade = make_grader()
    with contextlib.suppress(ValueError):  # macOS refuses this limit, and a lower hard limit may be in force
        resource.setrlimit(resource.RLIMIT_AS, (memory_mb << 20, memory_mb << 20))
    # A broken parser would otherwise call every answer wrong. This also warms it up before any clock runs.
    if any(grade(*pair) is not Status.RIGHT for pair in pairs):
        raise RuntimeError(f"the {grader} grader cannot read a simple expression")
    print("ready", file=replies, flush=True)

    while os.getppid() == parent:  # a fork of the parent can hold our input open after the parent has gone
        if not select.select([sys.stdin], [], [], 0.5)[0]:
            continue
        if not (request := sys.stdin.readline()):
            return
        gold, guess = json.loads(request)
        # The parent keeps time too. This alarm ends us even inside C code, and even if the parent was killed.
        signal.setitimer(signal.ITIMER_REAL, timeout)
        try:
            status = grade(gold, guess)
        except MemoryError:
            status = Status.TIMED_OUT
        if timeout - signal.setitimer(signal.ITIMER_REAL, 0)[0] > 0.1:
            clear_cache()  # slow work can leave huge numbers there, which would use up a later answer's memory
        print(status, file=replies, flush=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), float(sys.argv[3]), int(sys.argv[4]))
