"""The sets that need no download. Hashes decide their rows, so that no seed or library version changes them."""

import re
from collections.abc import Iterator
from itertools import count
from typing import Any

from melrl.errors import MelrlError
from melrl.problems.problem_set import digest
from melrl.records import Problem

TEST_SIZE = 200
COUNTDOWN_DEFAULT = "3-of-20"
COUNTDOWN_DRAWS = 10_000


def arithmetic(split: str) -> list[dict[str, str]]:
    """Sums and differences of two-digit numbers."""
    numbers = range(10, 100)
    # The larger number comes first: differences are not negative, and a sum is not listed again the other way round.
    facts = [(large, sign, small) for large in numbers for small in numbers if small <= large for sign in "+-"]
    facts.sort(key=lambda fact: digest("{} {} {}".format(*fact)))
    return [_row(*fact) for fact in (facts[:TEST_SIZE] if split == "test" else facts[TEST_SIZE:])]


def _row(left: int, sign: str, right: int) -> dict[str, str]:
    if sign == "+" and int(digest(f"swap {left} {right}"), 16) % 2:
        left, right = right, left
    answer = left + right if sign == "+" else left - right
    return {"question": f"What is {left} {sign} {right}?", "answer": str(answer)}


def guessing(split: str) -> list[dict[str, str]]:
    """Each secret of each range of ten numbers. A fifth of the ranges go to the test split, with all their secrets."""
    lows = sorted(range(0, 1000, 10), key=lambda low: digest(f"guess {low}"))
    return [
        {"question": f"Guess my number. It is from {low} to {low + 9}. Reply with one number.", "answer": str(secret)}
        for low in (lows[:20] if split == "test" else lows[20:])
        for secret in range(low, low + 10)
    ]


def as_problem(row: dict[str, Any]) -> Problem:
    """A Countdown row, whose `target` the reader would otherwise take for a rival of its `answer`."""
    return Problem(
        digest(row["question"]), row["question"], row["answer"], {"nums": row["nums"], "target": row["target"]}
    )


def countdown(split: str, config: str | None) -> list[dict[str, Any]]:
    """Puzzles with one solution as their answer. `3-of-20` gives three numbers from 1 to 20, and targets up to 200."""
    shape = re.fullmatch(r"([2-6])-of-([1-9][0-9]{1,2})", config or COUNTDOWN_DEFAULT)
    if shape is None:
        raise MelrlError(
            f"countdown has no config {config!r}. Give how many numbers (2 to 6) and the largest (10 to 999), as in "
            f"{COUNTDOWN_DEFAULT}."
        )
    size, largest = map(int, shape.groups())
    rows: dict[tuple[str, int], dict[str, Any]] = {}
    for index in range(COUNTDOWN_DRAWS):
        draws = _draws(f"countdown {size} {largest} {index}")
        nums = [1 + next(draws) % largest for _ in range(size)]
        held = str(sorted(nums))  # a fifth of these go to the test split, with all their targets
        if (int(digest(held), 16) % 5 == 0) == (split == "test"):
            target, solution = _combine(nums, draws)
            if target <= 10 * largest and target not in nums:
                rows.setdefault((held, target), _puzzle(nums, target, solution))
    return list(rows.values())[: TEST_SIZE if split == "test" else None]


def _draws(seed: str) -> Iterator[int]:
    return (int(digest(f"{seed} {index}"), 16) for index in count())


def _combine(nums: list[int], draws: Iterator[int]) -> tuple[int, str]:
    """Joins two terms at a time, by an operation that leaves a positive whole number."""
    terms = [(number, str(number)) for number in nums]
    while len(terms) > 1:
        (small, right), (large, left) = sorted(terms.pop(next(draws) % len(terms)) for _ in range(2))
        results = {"+": large + small, "-": large - small, "*": large * small, "/": large // small}
        signs = "+*" + "-" * (large > small) + "/" * (large % small == 0)
        sign = signs[next(draws) % len(signs)]
        terms.append((results[sign], f"({left} {sign} {right})"))
    return terms[0][0], terms[0][1][1:-1]


def _puzzle(nums: list[int], target: int, solution: str) -> dict[str, Any]:
    listed = f"{', '.join(map(str, nums[:-1]))} and {nums[-1]}"
    # With the operators listed here, a small model copies them out. The instructions for larger ones name them.
    question = f"Write an equation that makes {target} from the numbers {listed}. Use each number once."
    return {"question": question, "answer": solution, "nums": nums, "target": target}
