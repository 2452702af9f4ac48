"""Waits for async rewards from the synchronous step."""

import asyncio
import contextlib
import os
import threading
from collections.abc import Awaitable, Callable, Sequence
from functools import cache
from typing import Any, TypeVar

from melrl.errors import MelrlError

Result = TypeVar("Result")


def wait_for_all(jobs: Sequence[Callable[[], Awaitable[Result]]], at_once: int = 1) -> list[Result]:
    """Each job's result, in order. The first error cancels the others, and is raised."""
    future = asyncio.run_coroutine_threadsafe(_run(jobs, at_once), _loop(os.getpid()))
    try:
        return future.result()
    finally:
        future.cancel()  # after Ctrl-C


async def _run(jobs: Sequence[Callable[[], Awaitable[Result]]], at_once: int) -> list[Result]:
    results: list[Any] = [None] * len(jobs)
    waiting = enumerate(jobs)

    async def work() -> None:
        for index, job in waiting:
            results[index] = await job()

    workers = [asyncio.create_task(work()) for _ in range(min(at_once, len(jobs)))]
    try:
        await asyncio.gather(*workers)
    except asyncio.CancelledError as error:  # were it our own doing, nobody would be waiting to hear of it
        raise MelrlError("An async reward was cancelled before it gave a score. It must score any text.") from error
    finally:
        for worker in workers:
            worker.cancel()
        await asyncio.gather(*workers, return_exceptions=True)
    return results


@cache
def _loop(process: int) -> asyncio.AbstractEventLoop:
    """The rewards' event loop: on its own thread, as a notebook's is busy, and lasting, as clients are tied to it."""
    loop = asyncio.new_event_loop()

    def serve() -> None:
        while True:
            # A task's exit() stops the loop, which must go on to hand it to the caller.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()

    threading.Thread(target=serve, name="melrl-rewards", daemon=True).start()
    return loop
