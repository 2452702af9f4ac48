"""Values for `self.log`, and melrl's own messages without the libraries' advice on what melrl does on purpose."""

import logging
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch

_ADVICE = (
    r".*isinstance\(treespec, LeafSpec\)",
    r".*module\(s\) in eval mode at the start of training",
    r"Using ModelCheckpoint with manual optimization",
    r"Total length of `(set|range)` across ranks is zero",
    r".*MatMul8bitLt: inputs will be cast",
)


def as_float64_tensors(metrics: Mapping[str, float | None], device: torch.device) -> dict[str, torch.Tensor]:
    """Values for `self.log`, which would round a plain number, such as a count of tokens, to fp32. None becomes NaN."""
    values = [torch.nan if value is None else value for value in metrics.values()]
    tensor = torch.tensor(values, dtype=torch.float64, device=device if device.type == "cuda" else "cpu")
    return dict(zip(metrics, tensor, strict=True))


class _ToStandardError(logging.Handler):
    """Looks up `sys.stderr` for each message, since the live progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage(), file=sys.stderr)


@contextmanager
def quiet_libraries(first_rank: bool = True) -> Iterator[None]:
    ours, handler = logging.getLogger("melrl"), _ToStandardError()
    lightning = [logging.getLogger(f"lightning.{part}") for part in ("pytorch", "fabric")]
    profilers = logging.getLogger("lightning.pytorch.profilers")  # their reports are logged, as information
    levels = {logger: logger.level for logger in (ours, profilers, *lightning)}
    profilers.setLevel(logging.INFO)
    for logger in lightning:
        logger.setLevel(logging.WARNING)
    ours.setLevel((ours.level or logging.INFO) if first_rank else logging.ERROR)
    if not ours.hasHandlers():  # otherwise the application has set up its own logging
        ours.addHandler(handler)
    try:
        with warnings.catch_warnings():
            for advice in _ADVICE:
                warnings.filterwarnings("ignore", advice)
            yield
    finally:
        ours.removeHandler(handler)
        for logger, level in levels.items():
            logger.setLevel(level)
