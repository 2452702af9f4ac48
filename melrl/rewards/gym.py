"""Grading by reasoning-gym's scorers, which run in a worker process, within limits of time and memory."""

import json
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any

from melrl.errors import require
from melrl.records import Completion, Problem, Status, Verdict
from melrl.rewards.base import Reward
from melrl.rewards.pool import Pool

MEMORY_MB = 4096


class GymReward(Reward):
    """Pays 1 for an answer that the task's scorer gives full marks. Its partial marks are logged, and not paid."""

    instruction = "Put the final answer, and nothing else, between <answer> and </answer>."

    def __init__(self, task: str, settings: Mapping[str, Any], timeout: float) -> None:
        require(find_spec("reasoning_gym") is not None, 'ReasoningGym needs its extra: pip install "melrl[gym]".')
        self.task, self.settings, self.timeout = task, settings, timeout

    def ask(self, kind: str, level: int = 0, seed: int = 0, answer: str = "") -> dict[str, Any] | None:
        """What `gym_tasks.serve` says, or None if that took too much time or memory."""
        request = json.dumps([kind, self.task, self.settings, level, seed]), answer
        reply = _pool(self.timeout).ask([request])[request]
        return None if reply == Status.TIMED_OUT else json.loads(reply)

    def grade(self, problems: Sequence[Problem], completions: Sequence[Completion]) -> list[Verdict]:
        verdict = cache(self._verdict)  # so that a group's copies of a hanging answer are waited for once
        return [
            verdict(problem.extra["level"], problem.extra["seed"], _answer_of(completion))
            for problem, completion in zip(problems, completions, strict=True)
        ]

    def close(self) -> None:
        _pool(self.timeout).close()

    def _verdict(self, level: int, seed: int, answer: str) -> Verdict:
        reply = self.ask("score", level, seed, answer) if answer else None
        if reply is None:
            return Verdict(Status.TIMED_OUT if answer else Status.NO_ANSWER, 0.0, {"score": 0.0})
        require("error" not in reply, f"{self.task} failed to make a problem again: {reply.get('error')}")
        right = reply["score"] == 1
        status = Status.RIGHT if right else Status.WRONG
        return Verdict(status, float(right), {"score": reply["score"]}, feedback=reply.get("feedback", ""))


@cache
def _pool(timeout: float) -> Pool:
    """One worker serves all tasks, and remembers the problems that it has made."""
    return Pool("gym", 1, timeout, MEMORY_MB)


def _answer_of(completion: Completion) -> str:
    """What the last answer tags hold, or else the whole reply."""
    reply = completion.reply if completion.finished else ""
    return reply.rpartition("<answer>")[2].partition("</answer>")[0].strip()
