"""What a run is doing right now, how long each phase took, and whether it has been asked to stop."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from melrl.errors import Interrupted
from melrl.sampling.base import SamplerError


class Monitor:
    def __init__(self) -> None:
        self.listener: Callable[[str, float], None] = lambda phase, done: None
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._phases: list[str] = []
        self.stop_signal: int | None = None
        self.failure: Exception | None = None  # one that ended a phase which leaves the weights alone
        self.weights_moved = False  # in a step that is not whole yet, and that therefore cannot be abandoned

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Time and name a part of the step. What an inner phase takes does not count for the outer one."""
        self._phases.append(name)
        self.listener(name, 0.0)
        start = time.perf_counter()
        try:
            yield
        except Exception as error:
            is_clean = name != "update" or error is self.failure or isinstance(error, SamplerError)
            self.failure = error if is_clean and not self.weights_moved else None
            raise
        finally:
            elapsed = time.perf_counter() - start
            self._seconds[self._phases.pop()] += elapsed
            if self._phases:
                self._seconds[self._phases[-1]] -= elapsed

    def take_times(self, but: str | None = None) -> dict[str, float]:
        return {f"time/{name}": self._seconds.pop(name) for name in list(self._seconds) if name != but}

    @property
    def current_phase(self) -> str:
        return self._phases[-1] if self._phases else ""

    def tick(self, done: float) -> None:
        """Report progress, at a point where the work in hand may be abandoned."""
        if self.stop_signal is not None and not self.weights_moved:
            raise Interrupted(128 + self.stop_signal)
        self.listener(self.current_phase, done)
