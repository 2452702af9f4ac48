"""Running async work from the synchronous step: rewards, and calls to a server."""

import asyncio
import concurrent.futures
import contextlib
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from functools import cache
from typing import Any, TypeVar

from melrl.errors import MelrlError

Result = TypeVar("Result")
POLL_SECONDS = 0.1


def wait_for(work: Coroutine[Any, Any, Result], watch: Callable[[], None] = lambda: None) -> Result:
    """Run `work` on the shared loop, and call `watch` while it lasts. If that raises, `work` is cancelled."""
    future = asyncio.run_coroutine_threadsafe(work, _loop(os.getpid()))
    try:
        while not future.done():
            watch()
            concurrent.futures.wait([future], POLL_SECONDS)
        return future.result()
    except concurrent.futures.CancelledError as error:  # were it our own doing, nobody would be waiting to hear of it
        raise MelrlError("An async reward was cancelled before it gave a score. It must score any text.") from error
    finally:
        future.cancel()


async def in_parallel(jobs: Sequence[Callable[[], Awaitable[Result]]], at_once: int = 1) -> list[Result]:
    """Each job's result, in order. The first error cancels the others, and is raised."""
    results: list[Any] = [None] * len(jobs)
    waiting = enumerate(jobs)

    async def work() -> None:
        for index, job in waiting:
            results[index] = await job()

    workers = [asyncio.create_task(work()) for _ in range(min(at_once, len(jobs)))]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
        await asyncio.gather(*workers, return_exceptions=True)
    return results


@cache
def _loop(process: int) -> asyncio.AbstractEventLoop:
    """The shared loop: on its own thread, as a notebook's is busy, and lasting, as users' clients are tied to it."""
    loop = asyncio.new_event_loop()

    def serve() -> None:
        while True:
            # A task's exit() stops the loop, which must go on to hand it to the caller.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()

    threading.Thread(target=serve, name="melrl-async", daemon=True).start()
    return loop
