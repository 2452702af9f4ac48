"""The marks between which a reasoning model thinks. What stands there is a draft, and no answer."""

import re
from functools import cache
from typing import NamedTuple


class Marks(NamedTuple):
    """Regular expressions."""

    opening: str
    closing: str


# For text whose tokenizer is not at hand, or declares none.
KNOWN = (
    Marks("<think>", "</think>"),
    Marks(r"<\|channel>thought", r"<channel\|>"),  # Gemma 4
    Marks(r"\[THINK\]", r"\[/THINK\]"),  # Mistral
    Marks(r"<\|channel\|>analysis", r"<\|channel\|>final"),  # gpt-oss
    Marks("<seed:think>", "</seed:think>"),
)


@cache
def _patterns(own: Marks | None) -> list[re.Pattern[str]]:
    sides = zip(*KNOWN, *([own] if own else []), strict=True)
    return [re.compile("|".join(f"(?:{mark})" for mark in side), re.DOTALL) for side in sides]


def reply_span(text: str, own: Marks | None = None) -> tuple[int, int]:
    """From the last closing mark, or the start, to the opening mark that is never closed, or the end."""
    opening, closing = _patterns(own)
    start = max((match.end() for match in closing.finditer(text)), default=0)
    unclosed = opening.search(text, start)
    return start, unclosed.start() if unclosed else len(text)


def ends_with_opening(text: str, own: Marks | None = None) -> bool:
    return any(match.end() >= len(text.rstrip()) for match in _patterns(own)[0].finditer(text))
