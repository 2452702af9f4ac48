"""Calling a user's environment or tool: within a time limit, and with any failure named."""

import asyncio
import inspect
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Future, wait
from contextlib import ExitStack
from functools import partial
from typing import Any

from melrl.awaiting import in_waiting_thread, wait_for
from melrl.errors import MelrlError, naming_failures

# Not SIGALRM, which graders such as Math-Verify use for time limits of their own.
_SIGNAL = signal.SIGVTALRM
Named = tuple[str, Callable[[], Any]]


class Hung(MelrlError):
    """A call has passed its time limit."""


class _Overdue(BaseException):
    """Raised inside a plain call, where `except Exception` must not catch it."""


class Caller:
    """Async calls wait together, up to `concurrency`. Plain ones run one at a time, in the thread that trains."""

    def __init__(self, timeout: float, concurrency: int) -> None:
        self._timeout, self._slots = timeout, asyncio.Semaphore(concurrency)
        self._waiting: dict[object, tuple[float, str]] = {}  # each async call's deadline and name, oldest first

    async def __call__(self, name: str, call: Callable[[], Any]) -> Any:
        async with self._slots:
            if inspect.iscoroutinefunction(call):
                return await self._awaited(name, call)
            result = await in_waiting_thread(partial(self._plainly, name, call))
            return await self._awaited(name, lambda: result) if inspect.isawaitable(result) else result

    def check_time(self) -> None:
        """Raise if an async call is overdue. The waiting thread asks, since such a call may be blocking the loop."""
        for deadline, name in list(self._waiting.values())[:1]:
            if time.monotonic() > deadline:
                raise self._hung(name)

    def call_all(self, calls: Iterable[Named]) -> None:
        """Make every call, even if some fail, and raise the first failure."""
        failures: list[BaseException] = []
        pending = []
        self._waiting.clear()
        for name, call in calls:
            try:
                if inspect.isawaitable(result := self._plainly(name, call)):
                    pending.append(self._in_turn(name, result))
            except MelrlError as error:
                failures.append(error)

        async def wait_for_each() -> list[Any]:
            return await asyncio.gather(*pending, return_exceptions=True)

        outcomes = wait_for(wait_for_each(), self.check_time) if pending else []
        for failure in failures + [each for each in outcomes if isinstance(each, BaseException)]:
            raise failure

    async def _in_turn(self, name: str, result: Awaitable[Any]) -> Any:
        async with self._slots:
            return await self._awaited(name, lambda: result)

    async def _awaited(self, name: str, call: Callable[[], Awaitable[Any]]) -> Any:
        self._waiting[key := object()] = time.monotonic() + self._timeout, name
        try:
            with naming_failures(name):
                return await call()
        finally:
            self._waiting.pop(key, None)

    def _plainly(self, name: str, call: Callable[[], Any]) -> Any:
        on_main_thread = threading.current_thread() is threading.main_thread()
        try:
            with naming_failures(name):
                return (_interrupting if on_main_thread else _abandoning)(call, self._timeout)
        except _Overdue:
            raise self._hung(name) from None

    def _hung(self, name: str) -> Hung:
        return Hung(f"{name} gave no answer for {self._timeout:g} s. If it is only slow, raise data.step_timeout.")


def _interrupting(call: Callable[[], Any], seconds: float) -> Any:
    """Make the call here, and raise inside it when its time is up."""

    def interrupt(*_: Any) -> None:
        raise _Overdue

    timer = threading.Timer(seconds, signal.pthread_kill, (threading.get_ident(), _SIGNAL))
    with ExitStack() as stack:
        stack.callback(signal.signal, _SIGNAL, signal.signal(_SIGNAL, interrupt) or signal.SIG_IGN)
        stack.callback(timer.cancel)
        timer.start()
        return call()


def _abandoning(call: Callable[[], Any], seconds: float) -> Any:
    """Make the call in a thread that is left behind when its time is up, since only the main one takes signals."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    if not wait([future], seconds).done:
        raise _Overdue
    return future.result()
