"""Math-Verify as it is published, for scores that must match other people's."""

from collections.abc import Sequence
from importlib.util import find_spec

from melrl.errors import require
from melrl.records import Completion, Problem, Status, Verdict
from melrl.rewards.base import Reward, paid_if_right
from melrl.rewards.leaks import spells_out
from melrl.rewards.math_reward import INSTRUCTIONS
from melrl.rewards.pool import Pair, Pool

SECONDS_AN_ANSWER = 30  # more than Math-Verify's own time-outs add up to
MEMORY_MB = 2048


class MathVerifyReward(Reward):
    """Scores 1 when Math-Verify, with its default settings, finds the reference answer in the completion.

    Args:
        require_finished: Score 0 for a completion that the length cap cut off, or that never closes the `<think>` which
            its prompt opened. Math-Verify itself reads any text.
    """

    instruction = INSTRUCTIONS["boxed"]

    def __init__(self, require_finished: bool = False) -> None:
        require(
            find_spec("math_verify") is not None,
            "MathVerifyReward needs the package math-verify, which is not installed: pip install math-verify",
        )
        self.require_finished = require_finished
        # Math-Verify's time-outs need a main thread, and would take over this process's alarm.
        self._pool = Pool("math_verify", 1, SECONDS_AN_ANSWER, MEMORY_MB)

    def grade(self, problems: Sequence[Problem], completions: Sequence[Completion]) -> list[Verdict]:
        pairs = [self._pair(problem, completion) for problem, completion in zip(problems, completions, strict=True)]
        statuses = self._pool.compare(pair for pair in dict.fromkeys(pairs) if pair)
        return paid_if_right(statuses[pair] if pair else Status.NO_ANSWER for pair in pairs)

    def close(self) -> None:
        self._pool.close()

    def states_answer(self, text: str, answer: str) -> bool:
        return spells_out(text, answer)

    def _pair(self, problem: Problem, completion: Completion) -> Pair | None:
        gold = str(problem.answer).strip().strip("$")
        require(bool(gold), f"Problem {problem.id} has no reference answer for Math-Verify to compare with.")
        return None if self.require_finished and not completion.is_whole else (f"${gold}$", completion.text)
