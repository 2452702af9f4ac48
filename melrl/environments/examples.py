"""The environment of `--config guess`, and the tool of `--config calculator`."""

import re

from melrl.environments.base import Environment
from melrl.records import Problem, Status, Verdict
from melrl.rewards.countdown import evaluate


class Guess(Environment):
    """The model looks for the problem's answer, a whole number, and hears whether each guess is too low or too high.

    Args:
        hints: False says only that a guess is wrong, which shows how much of a score the hints account for.
    """

    def __init__(self, hints: bool = True) -> None:
        self.hints = hints

    def reset(self, problem: Problem) -> None:
        self.secret = int(problem.answer)

    def step(self, reply: str) -> str | Verdict:
        numbers = re.findall(r"\b\d{1,9}\b", reply)
        if not numbers:
            return "Reply with a number."
        guess = int(numbers[-1])  # only one counts, or a list of candidates would win
        if guess == self.secret:
            return Verdict(Status.RIGHT, 1.0)
        return "Wrong." if not self.hints else "Too low." if guess < self.secret else "Too high."


def calculate(expression: str) -> str:
    """Work out an expression exactly.

    Args:
        expression: Whole numbers with +, -, *, / and brackets, such as (12 + 30) * 7.
    """
    found = evaluate(expression)  # parsed, and never run
    if found is None:
        raise ValueError("use only whole numbers, +, -, *, / and brackets, and do not divide by 0")
    return str(found.value)
