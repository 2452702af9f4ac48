"""The exceptions that mean "fix your input" or "stop", as opposed to a bug in melrl."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from melrl.credentials import hide

_PLUMBING = ("melrl.", "asyncio.", "concurrent.", "contextlib", "threading")


class MelrlError(Exception):
    """A mistake that the user can fix. The command line prints its message with no traceback."""

    def __init__(self, message: str) -> None:
        super().__init__(hide(message))


class Stopped(SystemExit):
    """Raised after a stop signal. Its code is the shell's: 128 plus the signal's number."""


class Interrupted(Stopped):
    """Raised at a safe point, where the weights are those of the last whole step."""


def require(condition: bool, message: str) -> None:
    if not condition:
        raise MelrlError(message)


def require_at_least(key: str, value: float, least: float) -> None:
    require(value >= least, f"{key} must be at least {least}, not {value}.")


@contextmanager
def naming_failures(source: str, case: str = "", advice: str = "") -> Iterator[None]:
    """Turn an exception of a user's code into one that every rank can hear of, so that they save the run together.

    That includes the `exit()` of a model's program, which must not pass for the run's own end.
    """
    try:
        yield
    except (Stopped, MelrlError):
        raise
    except (Exception, SystemExit) as error:
        # The command line prints no traceback, so the message says where the user's code was.
        places = (
            f" ({frame.f_code.co_filename}, line {line})"
            for frame, line in traceback.walk_tb(error.__traceback__)
            if not frame.f_globals.get("__name__", "").startswith(_PLUMBING)
        )
        place = next(places, "")
        raise MelrlError(f"{source} raised {type(error).__name__}{case}{place}: {error}. {advice}".strip()) from error
