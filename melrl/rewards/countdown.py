"""The reward for Countdown: 1 for an expression that uses each number once and equals the target."""

import ast
import operator
import re
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any, Literal, NamedTuple

from melrl.errors import require
from melrl.records import Completion, Problem, Status, Verdict
from melrl.rewards.base import Reward
from melrl.rewards.extraction import last_boxed

INSTRUCTIONS = {
    "answer_tags": "You may use +, -, *, / and brackets. Work it out, then write it between <answer> and </answer>.",
    "boxed": r"You may use +, -, *, / and brackets. Work it out, then write it inside \boxed{}.",
    "last_expression": "Reply with the equation only.",
}
MAX_LENGTH = 500  # of an answer, in characters. It bounds the size of every number that is computed
MAX_NUMBERS = 20

_OPERATIONS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
_SPELLINGS = {
    "*": r"\\times|\\cdot|[×·]|(?<=[\d)]) ?x ?(?=[\d(])",
    "/": r"\\div|÷",
    "-": "[−–]",
    "(": r"(?<!\\)\[",
    ")": r"(?<!\\)\]",
    " ": r"\\left|\\right|\\[,;! ]|[\t\u00a0]",
    "\n": r"\\[()\[\]]|[$`]|(?<![\d)])\*\*|\*\*(?![\d(])",  # math delimiters and bold type, but no power
}
# With all that would make it another expression, such as a power or a variable, so that no piece passes for the whole.
_STRETCH = re.compile(
    r"""
    (?: (?<![^\s=:]) - (?!\ ) | \b[a-zA-Z]\ ?[-+*/^]\ ? | [a-zA-Z√] )?  # a sign, a variable, or a function's name
    [\d(] (?: [\d+\-*/()^%!=≠ ] | [.,](?=\d) )*+
    (?: (?<=[\d)]) [a-zA-Z] )?
    """,
    re.VERBOSE,
)
_TWO_NUMBERS = re.compile(r"\d[ )]*+[-+*/^%(][-+*/( ]*+\d")
_FRACTION = re.compile(r"\\[dt]?frac\{([^{}]*)\}\{([^{}]*)\}")
_ARITHMETIC = re.compile(r"[0-9+\-*/()\s]+")
_INTEGER = re.compile(r"[0-9]+")


class CountdownReward(Reward):
    """Scores 1 for an expression that uses each of the problem's `nums` exactly once and equals its `target`.

    Args:
        answer_format: Where the expression stands: between the last answer tags, in the last box, or as the last
            arithmetic in the text. The instruction in the prompt follows it.
        require_finished: Score 0 for a completion that the length cap cut off.
    """

    def __init__(
        self,
        answer_format: Literal["answer_tags", "boxed", "last_expression"] = "answer_tags",
        require_finished: bool = True,
    ) -> None:
        require(
            answer_format in INSTRUCTIONS,
            f"Unknown answer_format {answer_format!r}. Choose one of: {', '.join(INSTRUCTIONS)}.",
        )
        self.answer_format = answer_format
        self.require_finished = require_finished
        self.instruction = INSTRUCTIONS[answer_format]

    def grade(self, problems: Sequence[Problem], completions: Sequence[Completion]) -> list[Verdict]:
        return [self._verdict(_puzzle(p), c) for p, c in zip(problems, completions, strict=True)]

    def states_answer(self, text: str, answer: str) -> bool:
        """Whether the text holds any solution of the puzzle that `answer` solves. The target alone is no secret.

        Where the answer is only the target, the numbers are unknown, and any arithmetic that makes it counts.
        """
        if (solution := evaluate(_plain(answer))) is None:
            return False
        sides = (evaluate(side) for equation in _equations(text) for side in equation.split("="))
        found = (side for side in sides if side and side.value == solution.value and side.numbers.total() > 1)
        return any(side == solution or solution.numbers.total() == 1 for side in found)

    def _verdict(self, puzzle: "_Expression", completion: Completion) -> Verdict:
        if self.require_finished and not completion.finished:
            return Verdict(Status.NO_ANSWER, 0.0, feedback="The reply was cut off before its end.")
        reply = completion.reply
        if self.answer_format == "last_expression":
            answer = next(iter(deque(_equations(reply), maxlen=1)), None)
        else:
            answer = last_boxed(reply) if self.answer_format == "boxed" else _last_tagged(reply)
        if not answer:
            return Verdict(
                Status.NO_ANSWER, 0.0, feedback="The reply has no expression in the form that was asked for."
            )
        fault = _fault(answer, puzzle)
        return Verdict(Status.WRONG, 0.0, feedback=fault) if fault else Verdict(Status.RIGHT, 1.0)


class _Expression(NamedTuple):
    """What an expression uses and comes to, or what a puzzle asks of one."""

    numbers: Counter[int]
    value: Fraction


def _puzzle(problem: Problem) -> _Expression:
    """A problem's numbers (`nums`, or else the only cell that lists some) and target (`target`, or the answer)."""
    cells = [problem.extra["nums"]] if "nums" in problem.extra else [problem.question, *problem.extra.values()]
    lists = {tuple(found) for found in map(_whole_numbers, cells) if len(found) > 1 or "nums" in problem.extra}
    target = _whole_numbers(problem.extra.get("target", problem.answer))
    require(
        len(lists) == len(target) == 1 and all(lists),
        "CountdownReward needs a list of whole numbers and a whole target, and cannot tell them in problem "
        f"{problem.id}: {dict(problem.extra)!r:.200}. Name their columns `nums` and `target`.",
    )
    nums, value = list(lists.pop()), target[0]
    numbers = Counter(nums)
    require(
        2 <= numbers.total() <= MAX_NUMBERS and min(numbers) >= 0,
        f"Problem {problem.id} has nums={nums!r:.80}. Countdown takes 2 to {MAX_NUMBERS} numbers, none negative.",
    )
    return _Expression(numbers, Fraction(value))


def _whole_numbers(cell: Any) -> list[int]:
    """The whole numbers of a list, or of its text as in a CSV file. Empty if the cell holds anything else."""
    items = re.split(r"[\s,;]+", str(cell).strip("[]() "))
    is_whole = all(re.fullmatch(r"'?-?[0-9]{1,9}(\.0*)?'?", item) for item in items)
    return [int(Decimal(item.strip("'"))) for item in items] if is_whole else []


def _last_tagged(text: str) -> str | None:
    _, opened, rest = text.rpartition("<answer>")
    answer, closed, _ = rest.partition("</answer>")
    return answer.strip() if opened and closed else None


def _plain(text: str) -> str:
    for plain, spellings in _SPELLINGS.items():
        text = re.sub(spellings, plain, text)
    return _FRACTION.sub(r"((\1)/(\2))", text)


def _equations(text: str) -> Iterator[str]:
    """Each stretch of arithmetic that joins two numbers, with whatever it is set equal to."""
    for stretch in _STRETCH.finditer(_plain(text)):
        if _TWO_NUMBERS.search(stretch[0]):
            yield stretch[0].rstrip("(!= ")


def _fault(equation: str, puzzle: _Expression) -> str:
    """What is wrong, in words that give no solution. Nothing, if one side solves it and any other has that value."""
    sides = [evaluate(side) for side in _plain(equation).split("=")] if len(equation) <= MAX_LENGTH else [None]
    read = [side for side in sides if side is not None]
    if len(read) < len(sides):
        return "The expression must be whole numbers with +, -, *, / and brackets, and not divide by 0."
    worked = next((side for side in read if side.numbers == puzzle.numbers), None)
    if worked is None:
        used = ", ".join(map(str, max(read, key=lambda side: side.numbers.total()).numbers.elements()))
        return f"The expression uses {used}. It must use each of the given numbers once, and no other."
    if puzzle not in read:
        return f"The expression makes {worked.value}, not {puzzle.value}."
    return "" if all(side.value == puzzle.value for side in read) else "The sides of the equation are not equal."


def evaluate(expression: str) -> _Expression | None:
    """An expression's numbers and value. None unless it is whole numbers, the four operations and brackets."""
    if len(expression) > MAX_LENGTH or not _ARITHMETIC.fullmatch(expression):
        return None
    source = _INTEGER.sub(lambda digits: str(int(digits[0])), " ".join(expression.split()))  # Python refuses 07
    try:
        value = _value(ast.parse(source, mode="eval").body)
    except (SyntaxError, ZeroDivisionError, MemoryError):  # the last for deep nesting
        return None
    return _Expression(Counter(map(int, _INTEGER.findall(source))), value)


def _value(node: ast.expr) -> Fraction:
    if isinstance(node, ast.Constant) and isinstance(node.value, int):
        return Fraction(node.value)
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATIONS:
        return Fraction(_OPERATIONS[type(node.op)](_value(node.left), _value(node.right)))
    raise SyntaxError("not one of the four operations")
