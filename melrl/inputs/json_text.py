"""JSON that keeps every digit, and whose faults get a message with their line."""

import json
from decimal import Decimal
from pathlib import Path
from typing import Any

from melrl.errors import MelrlError

MAX_DEPTH = 100
MAX_EXPONENT = 999
_INT_DIGITS = 640  # the most that Python converts whatever its settings
_RULES = "JSON needs straight double quotes and each backslash doubled, and has no comments, fences or trailing commas."


def parse_json(text: str, path: Path, line: int | None = None) -> Any:
    """A whole file, or that `line` of it. A number that an int or a float cannot hold exactly is a Decimal."""
    try:
        value = _DECODER.decode(text)
        if text.count("[") + text.count("{") > MAX_DEPTH and _too_deep(value):
            raise RecursionError
    except json.JSONDecodeError as error:
        near = text[max(error.pos - 20, 0) : error.pos + 20]
        raise MelrlError(
            f"{path}, line {line or error.lineno} is not JSON: {error.msg.removesuffix(' at')} at column "
            f"{error.colno}, near {near!r}. {_RULES}"
        ) from error
    except (RecursionError, ValueError) as error:
        cause = error if isinstance(error, ValueError) else f"is nested more than {MAX_DEPTH} deep, which is the limit"
        raise MelrlError(f"{path}{f', line {line}' if line else ''} {cause}.") from None
    return value


def _too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, list | dict) else []
    for _ in range(MAX_DEPTH):
        inner = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        if not (level := [item for item in inner if isinstance(item, (list, dict))]):
            return False
    return True


def _integer(digits: str) -> int | Decimal:
    return int(digits) if len(digits) <= _INT_DIGITS else Decimal(digits)


def _real(digits: str) -> float | Decimal:
    # Written out in full, 1e999999999 would take a gigabyte.
    if len(digits.lower().partition("e")[2].lstrip("+-0")) > len(str(MAX_EXPONENT)):
        raise ValueError(f"has the number {digits:.40}, and the limit for an exponent is {MAX_EXPONENT:,}")
    return float(digits) if Decimal(repr(float(digits))) == Decimal(digits) else Decimal(digits)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        for key, value in pairs:
            if value is not record[key] and value != record[key]:
                raise ValueError(f'gives "{key:.60}" two values in one object. Keep one')
    return record


# Not strict: a string may hold a typed tab.
_DECODER = json.JSONDecoder(parse_int=_integer, parse_float=_real, object_pairs_hook=_object, strict=False)
