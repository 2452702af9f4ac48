"""Problem sets: where they come from, how their columns are read, and what is left out."""

from melrl.problems.curriculum import Curriculum
from melrl.problems.gym import ReasoningGym
from melrl.problems.loading import load_problems
from melrl.problems.overlap import find_overlap
from melrl.problems.problem_set import Dropped, ProblemSet
from melrl.problems.source import Source

__all__ = ["Curriculum", "Dropped", "ProblemSet", "ReasoningGym", "Source", "find_overlap", "load_problems"]
