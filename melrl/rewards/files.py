"""Grades a file of responses."""

from collections.abc import Iterator
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import Any

from melrl.errors import MelrlError, require
from melrl.inputs.escapes import restore_commands, restore_typed
from melrl.inputs.json_text import parse_json
from melrl.inputs.sizes import check_length, read_bytes
from melrl.records import Completion, Problem, Verdict
from melrl.rewards.base import Reward, checked_grades
from melrl.rewards.math_reward import MathReward
from melrl.text import decode_lines


def grade_file(path: str | Path, reward: Reward | None = None, opened_think: bool = False) -> list[Verdict]:
    """Grade JSON lines that hold `gold` and `response`. Other keys and blank lines are ignored.

    Args:
        path: The file.
        reward: What grades it; `MathReward()` by default. It is closed afterwards.
        opened_think: Whether the prompts ended inside a `<think>`, as a reasoning model's template may have it.
    """
    rows = list(_rows(Path(path).expanduser()))
    require(bool(rows), f'{path} is empty. Give JSON lines such as {{"gold": "4", "response": "..."}}.')
    reward = reward or MathReward()
    completions = [replace(completion, opened_think=opened_think) for _, completion in rows]
    try:
        return checked_grades(reward, [problem for problem, _ in rows], completions)
    finally:
        reward.close()


def _rows(path: Path) -> Iterator[tuple[Problem, Completion]]:
    for number, line in enumerate(decode_lines(read_bytes(path), path), 1):
        if line := line.rstrip():
            yield _row(parse_json(line, path, number), f"{path}, line {number}")


def _row(row: Any, place: str) -> tuple[Problem, Completion]:
    require(isinstance(row, dict), f'{place} is not an object. Give one a line, with "gold" and "response".')
    for key in ("gold", "response"):
        require(key in row, f'{place} has no "{key}". Its keys are: {", ".join(row):.400}.')
    parts = [_text(part) for part in (row["gold"] if isinstance(row["gold"], list) else [row["gold"]])]
    gold, response = "" if None in parts else ", ".join(filter(None, parts)), _text(row["response"])
    if not gold.strip():
        raise MelrlError(f'{place}: "gold" must be an answer, not {row["gold"]!r:.80}.')
    if response is None:
        raise MelrlError(f'{place}: "response" must be a string, not {row["response"]!r:.80}.')
    check_length(gold, f'{place}: "gold"')
    return Problem(place, "", gold), Completion(response)


def _text(value: Any) -> str | None:
    if type(value) in (int, float, Decimal) and Decimal(value).is_finite():
        return format(Decimal(str(value)), "f")
    if not isinstance(value, str):
        return None
    # A model's own line breaks stay: only text with a lost backslash, or with none at all, was typed by hand.
    return restore_typed(value) if "\\" not in value or restore_commands(value) != value else value
