"""The largest sizes that melrl takes. Each is well above real use, and far below what would hang a machine."""

from melrl.errors import require, require_at_least

NEW_TOKENS = 2**20
SAMPLES = 2**14  # for one problem
PROBLEMS_PER_STEP = 2**16
ROLLOUTS_PER_STEP = 2**20
TURNS = 2**12
LORA_RANK = 2**12
TOP_TOKENS = 2**12
PASSES = 2**10
REFILLS = 2**10
GRID = 2**8  # settings of one sweep
DEVICES = 2**8  # on one machine


def require_within(key: str, value: float, least: float, most: int) -> None:
    require_at_least(key, value, least)
    require(value <= most, f"{key} must be at most {most:,}, not {value:,}.")
