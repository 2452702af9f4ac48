"""Stopping cleanly on a signal, and at once on a second."""

import os
import signal
import socket
import threading
import time
from functools import partial
from typing import Any

from lightning.pytorch import Callback

from melrl.engine.monitor import Monitor
from melrl.errors import Interrupted, Stopped
from melrl.training.typed import PolicyModule, Trainer

ECHO_SECONDS = 0.25  # a scheduler signals every process, and a launcher then passes its own signal on
GRACE_SECONDS = 5.0


class Signals(Callback):
    """Turns the first signal into a flag, so that it never lands inside an update, a save or a collective call.

    Lightning's own handler makes a collective call, which can hang. It installs that after `on_fit_start`, so ours
    replaces it in whichever hook comes next. At the end Lightning puts back the handlers that it found.
    """

    def __init__(self, numbers: tuple[int, ...] = (signal.SIGINT, signal.SIGTERM)) -> None:
        self.numbers = numbers
        self._watchdog: _Watchdog | None = None
        self._first_at = 0.0

    def on_train_start(self, trainer: Trainer, module: PolicyModule) -> None:
        if threading.current_thread() is threading.main_thread():
            self._watchdog = self._watchdog or _Watchdog(self.numbers, trainer.strategy.launcher)
            for number in self.numbers:
                signal.signal(number, partial(self._handle, module.engine.monitor))

    def on_validation_start(self, trainer: Trainer, module: PolicyModule) -> None:
        self.on_train_start(trainer, module)

    def on_predict_start(self, trainer: Trainer, module: PolicyModule) -> None:
        self.on_train_start(trainer, module)

    def teardown(self, trainer: Trainer, module: PolicyModule, stage: str) -> None:
        if self._watchdog is not None:
            self._watchdog.close()
            self._watchdog = None

    def on_exception(self, trainer: Trainer, module: PolicyModule, exception: BaseException) -> None:
        self.teardown(trainer, module, "")

    def _handle(self, monitor: Monitor, number: int, _: Any) -> None:
        if monitor.stop_signal is None:
            monitor.stop_signal, self._first_at = number, time.monotonic()
        elif time.monotonic() - self._first_at > ECHO_SECONDS:
            # Grading leaves the weights alone, so the last whole step can still be saved.
            raise (Interrupted if monitor.current_phase == "grading" else Stopped)(128 + number)


class _Watchdog:
    """Ends the process if a second signal has not: no handler runs inside C code, and an exception can be swallowed."""

    def __init__(self, numbers: tuple[int, ...], launcher: Any) -> None:
        self._numbers, self._launcher, self._closed = numbers, launcher, threading.Event()
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        self._before = signal.set_wakeup_fd(self._writer.fileno())
        os.register_at_fork(after_in_child=partial(_leave, self._closed, self._before))  # its signals are not ours
        threading.Thread(target=self._watch, daemon=True).start()

    def close(self) -> None:
        _leave(self._closed, self._before)
        self._writer.close()

    def _watch(self) -> None:
        first_at = None
        with self._reader:
            while received := self._reader.recv(1):
                if received[0] not in self._numbers:
                    continue
                first_at = first_at or time.monotonic()
                if time.monotonic() - first_at > ECHO_SECONDS and not self._closed.wait(GRACE_SECONDS):
                    if self._launcher is not None:
                        self._launcher.kill(signal.SIGKILL)
                    os._exit(128 + received[0])


def _leave(closed: threading.Event, earlier_descriptor: int) -> None:
    if not closed.is_set():
        signal.set_wakeup_fd(earlier_descriptor)
        closed.set()
