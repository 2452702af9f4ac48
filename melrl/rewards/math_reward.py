"""The reward for math: 1 when the final answer equals the reference, else 0."""

from collections.abc import Sequence

from melrl.errors import require
from melrl.records import Completion, Problem, Status, Verdict
from melrl.rewards.answers.comparison import is_one_number, same_without_algebra
from melrl.rewards.base import Reward, paid_if_right
from melrl.rewards.extraction import EXTRACTORS, AnswerFormat
from melrl.rewards.leaks import formulas, spells_out
from melrl.rewards.pool import Pair, Pool

INSTRUCTIONS = {
    "boxed": r"Work through the problem, then write the final answer inside \boxed{}.",
    "answer_line": 'Work through the problem, then end with a line that reads "Answer:" and the final answer.',
    "last_number": "End with the number.",
}
CACHE_SIZE = 50_000


class MathReward(Reward):
    """Scores 1 when a completion's final answer equals the reference in any spelling, and 0 otherwise.

    Args:
        answer_format: Where the answer stands: in the last box, after the last `Answer:` or `####`, or as the last
            number. The instruction in the prompt follows it.
        require_finished: Score 0 for a completion that the length cap cut off.
        timeout: Seconds of symbolic work allowed for one answer.
        memory_mb: Memory allowed for one worker process, in MiB.
        workers: The most worker processes. They start when an answer first needs algebra.
    """

    def __init__(
        self,
        answer_format: AnswerFormat = "boxed",
        require_finished: bool = True,
        timeout: float = 3.0,
        memory_mb: int = 1024,
        workers: int = 2,
    ) -> None:
        require(
            answer_format in INSTRUCTIONS,
            f"Unknown answer_format {answer_format!r}. Choose one of: {', '.join(INSTRUCTIONS)}.",
        )
        require(0 < timeout <= 3600, f"The reward's timeout must be above 0 and at most 3600 seconds, not {timeout}.")
        require(memory_mb >= 256, f"The reward's memory_mb must be at least 256, not {memory_mb}.")
        require(workers >= 1, f"The reward needs at least 1 worker, not {workers}.")
        self.answer_format = answer_format
        self.require_finished = require_finished
        self.timeout = timeout
        self.memory_mb = memory_mb
        self.workers = workers
        self.instruction = INSTRUCTIONS[answer_format]
        self._pool = Pool("algebra", workers, timeout, memory_mb)
        self._cache: dict[Pair, Status] = {}

    def grade(self, problems: Sequence[Problem], completions: Sequence[Completion]) -> list[Verdict]:
        pairs = [self._pair(problem, completion) for problem, completion in zip(problems, completions, strict=True)]
        statuses = self._compare([pair for pair in dict.fromkeys(pairs) if pair])
        return paid_if_right(statuses[pair] if pair else Status.NO_ANSWER for pair in pairs)

    def close(self) -> None:
        self._pool.close()

    def states_answer(self, text: str, answer: str) -> bool:
        """Whether free text gives the answer away, in any spelling. List markers such as "Step 2" do not count."""
        if spells_out(text, answer):
            return True
        return Status.RIGHT in self._compare([(answer, formula) for formula in formulas(text, answer)]).values()

    def _pair(self, problem: Problem, completion: Completion) -> Pair | None:
        gold = "" if problem.answer is None else str(problem.answer).strip()
        require(bool(gold), f"Problem {problem.id} has no reference answer. Give it one, or use a reward of your own.")
        if self.require_finished and not completion.finished:
            return None
        guess = EXTRACTORS[self.answer_format](completion.reply)
        return None if guess is None else (gold, guess)

    def _compare(self, pairs: list[Pair]) -> dict[Pair, Status]:
        statuses: dict[Pair, Status] = {}
        for pair in pairs:
            if cached := self._cache.get(pair):
                statuses[pair] = cached
            elif (same := same_without_algebra(*pair)) is not None:
                statuses[pair] = Status.RIGHT if same else Status.WRONG
        worked_out = self._pool.compare(pair for pair in pairs if pair not in statuses)
        if len(self._cache) > CACHE_SIZE:
            self._cache.clear()
        # A time-out may have come from a busy machine, so it is never remembered.
        self._cache.update({pair: status for pair, status in worked_out.items() if status is not Status.TIMED_OUT})
        return statuses | worked_out


def can_be_won(gold: str, answer_format: AnswerFormat) -> bool:
    """Whether a reply in this format can give the reference, or for `last_number` some number equal to it."""
    replies = {"boxed": rf"\boxed{{{gold}}}", "answer_line": f"Answer: {' '.join(gold.split())}", "last_number": gold}
    guess = EXTRACTORS[answer_format](Completion(replies[answer_format]).reply)
    if guess is not None and same_without_algebra(gold, guess):
        return True
    return answer_format == "last_number" and is_one_number(gold)
