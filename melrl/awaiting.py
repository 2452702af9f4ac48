"""Running async work from the synchronous step: rewards, episodes, and calls to a server."""

import asyncio
import contextlib
import os
import queue
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import Future
from contextvars import ContextVar, copy_context
from functools import cache
from typing import Any, TypeVar

from melrl.errors import MelrlError

Result = TypeVar("Result")
POLL_SECONDS = 0.1
CANCEL_SECONDS = 2.0  # for cancelled work to end. A user's code may block the loop for good

_calls: ContextVar[queue.SimpleQueue[Callable[[], None]]] = ContextVar("calls")


def wait_for(work: Coroutine[Any, Any, Result], watch: Callable[[], None] = lambda: None) -> Result:
    """Run `work` on the shared loop. Meanwhile, call `watch` often, and make the calls of `in_waiting_thread`.

    If `watch` raises, or a signal's handler does, `work` is cancelled.
    """
    loop, context = _loop(os.getpid()), copy_context()
    calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
    context.run(_calls.set, calls)
    tasks: list[asyncio.Task[Result]] = []

    def start() -> None:
        tasks.append(loop.create_task(work, context=context))
        tasks[0].add_done_callback(lambda _: calls.put(lambda: None))

    loop.call_soon_threadsafe(start)
    try:
        while not (tasks and tasks[0].done()):
            watch()
            try:
                call = calls.get(timeout=POLL_SECONDS)
            except queue.Empty:
                continue
            call()
    except BaseException:
        loop.call_soon_threadsafe(lambda: tasks[0].cancel())
        deadline = time.monotonic() + CANCEL_SECONDS
        while not (tasks and tasks[0].done()) and time.monotonic() < deadline:
            time.sleep(0.005)
        raise
    try:
        return tasks[0].result()
    except asyncio.CancelledError as error:  # not our own doing, which the branch above has raised for
        raise MelrlError("Your async code was cancelled before it gave a score or a message.") from error


async def in_waiting_thread(function: Callable[[], Result]) -> Result:
    """Have the thread that is in `wait_for` make a blocking call. It makes one at a time, and can handle signals."""
    future: Future[Result] = Future()

    def call() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)

    _calls.get().put(call)
    return await asyncio.wrap_future(future)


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
