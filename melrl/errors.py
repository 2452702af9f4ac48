"""The exceptions that mean "fix your input" or "stop", as opposed to a bug in melrl."""

from melrl.credentials import hide


class MelrlError(Exception):
    """A mistake that the user can fix. The command line prints its message with no traceback."""

    def __init__(self, message: str) -> None:
        super().__init__(hide(message))


class Stopped(SystemExit):
    """Raised after a stop signal. Its code is the shell's: 128 plus the signal's number."""


def require(condition: bool, message: str) -> None:
    if not condition:
        raise MelrlError(message)


def require_at_least(key: str, value: float, least: float) -> None:
    require(value >= least, f"{key} must be at least {least}, not {value}.")
