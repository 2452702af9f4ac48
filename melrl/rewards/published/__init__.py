"""Math-Verify as it is published, for scores that must match other people's."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from importlib.util import find_spec

from melrl.errors import MelrlError, require
from melrl.records import Completion, Problem, Status, Verdict
from melrl.rewards.base import Reward
from melrl.rewards.leaks import spells_out
from melrl.rewards.math_reward import INSTRUCTIONS
from melrl.rewards.pool import START_SECONDS, Pair

SECONDS_AN_ANSWER = 30  # more than Math-Verify's own time-outs add up to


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

    def grade(self, problems: Sequence[Problem], completions: Sequence[Completion]) -> list[Verdict]:
        pairs = [self._pair(problem, completion) for problem, completion in zip(problems, completions, strict=True)]
        statuses = _verify([pair for pair in dict.fromkeys(pairs) if pair])
        graded = (statuses[pair] if pair else Status.NO_ANSWER for pair in pairs)
        return [Verdict(status, float(status is Status.RIGHT)) for status in graded]

    def states_answer(self, text: str, answer: str) -> bool:
        return spells_out(text, answer)

    def _pair(self, problem: Problem, completion: Completion) -> Pair | None:
        gold = str(problem.answer).strip().strip("$")
        require(bool(gold), f"Problem {problem.id} has no reference answer for Math-Verify to compare with.")
        return None if self.require_finished and not completion.is_whole else (f"${gold}$", completion.text)


def _verify(pairs: list[Pair]) -> dict[Pair, Status]:
    """In a process of its own: Math-Verify's time-outs need a main thread, and would take over this one's alarm."""
    if not pairs:
        return {}
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-m", f"{__name__}.program"],
            input=json.dumps(pairs).encode(),
            capture_output=True,
            timeout=START_SECONDS + SECONDS_AN_ANSWER * len(pairs),
            start_new_session=True,  # out of reach of Ctrl-C
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "PYTHONHASHSEED": "0"},
        )
    except subprocess.TimeoutExpired as error:
        raise MelrlError(f"Math-Verify hung for {error.timeout:.0f} s, in spite of its time-outs.") from error
    cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    require(done.returncode == 0, f"Math-Verify failed with exit status {done.returncode}. {cause:.300}")
    return dict(zip(pairs, map(Status, done.stdout.decode().split()), strict=True))
