"""Whether a hint gives the answer away."""

from melrl.objectives.base import Actor
from melrl.records import Problem


class LeakDetector:
    """Looks for the answer in any spelling that the reward knows. Subclass it to look for more."""

    def leaks(self, hint: str, problem: Problem, actor: Actor) -> bool | None:
        """Whether the hint states the answer. None if there is none, or if the question itself states it."""
        if not problem.answer or actor.states_answer(problem.question, problem.answer, problem):
            return None
        return actor.states_answer(hint, problem.answer, problem)
