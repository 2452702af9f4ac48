"""Uncertainty from two crossed sources: which seeds were trained, and which problems were asked.

A method's scores are one (seeds, problems) array a benchmark, whose rows are the same runs in every benchmark. What
is estimated is the unweighted mean over the benchmarks. docs/compare.md gives the formulas, and
benchmarks/coverage.py measures how often the intervals hold the truth.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit as t_quantile

Scores = Sequence[np.ndarray]
CONFIDENCE = 0.95
POWER = 0.80


@dataclass(frozen=True)
class Difference:
    estimate: float
    low: float
    high: float
    detectable: float
    """The smallest true difference that a study like this one would detect with probability POWER."""
    seed_variance_known: bool
    seeds_paired: bool

    @property
    def verdict(self) -> str:
        """Better, worse or cannot tell. One seed cannot tell, since a second could reverse it."""
        if not self.seed_variance_known or self.low <= 0 <= self.high:
            return "cannot tell"
        return "better" if self.low > 0 else "worse"


def mean(scores: Scores) -> float:
    return float(np.mean([benchmark.mean() for benchmark in scores]))


def standard_error(scores: Scores) -> float:
    problem_variance = _problem_variances([benchmark.mean(axis=0) for benchmark in scores]).sum()
    return math.sqrt(problem_variance + max(_run_variance(scores) - _noise(scores), 0.0) / len(scores[0]))


class Contrast:
    """`method` minus `baseline`, paired by problem.

    Args:
        pair_seeds: Row i of both has the same seed. Otherwise the two may have different numbers of seeds.
        trained: Which of the two a training seed has moved. The other needs only one run.
        span: How far apart two scores can be.
    """

    def __init__(
        self,
        method: Scores,
        baseline: Scores,
        pair_seeds: bool = False,
        trained: tuple[bool, bool] = (True, True),
        span: float = 1.0,
    ) -> None:
        sides = [[each / span for each in side] for side in (method, baseline)]
        by_problem = [ours.mean(axis=0) - theirs.mean(axis=0) for ours, theirs in zip(*sides, strict=True)]
        sizes = np.array([len(benchmark) for benchmark in by_problem])
        by_benchmark = _problem_variances(by_problem)
        # Thirty problems that nobody solves do not prove a tie: allow at least what one differing problem would give.
        self._least_variance = 1 / (len(sizes) * sizes.min()) ** 2
        self._problem_variance = max(by_benchmark.sum(), self._least_variance)
        self._problem_dof, self._pseudocount_variance = (
            _welch_dof(by_benchmark, sizes),
            _variance_of_pseudocounts(by_problem),
        )

        samples = [[ours - theirs for ours, theirs in zip(*sides, strict=True)]] if pair_seeds else sides
        self._counts = np.array([len(sample[0]) for sample in samples])
        self._run_variances = np.array([_run_variance(sample) for sample in samples]) / self._counts
        self._noise = np.array([_noise(sample) for sample in samples]) / self._counts
        self._estimate, self._span, self._paired = mean(by_problem), span, pair_seeds
        counts = [len(side[0]) for side, moved in zip(sides, trained, strict=True) if moved]
        self._known = 1 not in counts
        self.problems, self.seeds = int(sizes.sum()), min(counts, default=1)

    def difference(self) -> Difference:
        margin = self._margin(lambda dof: t_quantile(dof, (1 + CONFIDENCE) / 2))
        low, high = max(self._estimate - margin, -1.0), min(self._estimate + margin, 1.0)
        sizes = self._estimate, low, high, self._margin(_detectable_effect)
        estimate, low, high, detectable = (self._span * size for size in sizes)
        return Difference(estimate, low, high, detectable, self._known, self._paired)

    def problems_needed(self, size: float, seeds: int) -> float:
        """How many problems detect a difference of `size` with this many seeds. Infinite if seeds vary too much."""
        shrink = self._counts / np.maximum(self._counts, seeds)
        seed_factor = _detectable_effect(_welch_dof(self._run_variances * shrink, self._counts / shrink)) ** 2
        noise = np.minimum(self._noise, self._run_variances)
        left = (size / self._span) ** 2 - seed_factor * (self._run_variances - noise) @ shrink
        if left <= 0:
            return math.inf
        # More seeds also average out the noise on each problem, but not how the methods truly differ on it.
        problem_factor = _detectable_effect(self._problem_dof) ** 2
        lasting = problem_factor * max(self._problem_variance - noise.sum(), 0.0)
        # However many the seeds, an interval allows for one differing problem.
        fewest = math.sqrt(problem_factor * self._least_variance / left)
        return self.problems * max(float(lasting + seed_factor * noise @ shrink) / left, fewest)

    def _margin(self, quantile: Callable[[float], float]) -> float:
        """An interval's half-width. Seeds and problems each keep their own quantile.

        Pooled degrees of freedom would be high exactly when a few seeds agree.
        """
        problem_factor = quantile(self._problem_dof) ** 2
        seed_factor = quantile(_welch_dof(self._run_variances, self._counts)) ** 2
        # Noise on single problems spreads both the runs and the problems, and must be counted once. It is taken out at
        # the problems' weight: at the seeds' larger one, three paired seeds would cover only 90%.
        seed_term = seed_factor * self._run_variances.sum() - problem_factor * self._noise.sum()
        return math.sqrt(
            problem_factor * self._problem_variance + max(seed_term, problem_factor * self._pseudocount_variance)
        )


def ratio(above: np.ndarray, below: np.ndarray) -> tuple[float, float, float]:
    """The ratio of two sums over problems, and its interval by the delta method."""
    estimate = above.sum() / below.sum()
    residual = Contrast([above[None]], [estimate * below[None]], span=max(above.max(), below.max())).difference()
    return estimate, estimate + residual.low / below.mean(), estimate + residual.high / below.mean()


def _detectable_effect(dof: float) -> float:
    """The detectable difference, in standard errors."""
    return float(t_quantile(dof, (1 + CONFIDENCE) / 2) + t_quantile(dof, POWER))


def _variance_of_pseudocounts(differences: Sequence[np.ndarray]) -> float:
    """The variance that two more differing problems would add, one each way and as large as those that were seen.

    A normal interval is too sure of a handful of differing problems. With these two, it follows the exact sign test.
    """
    squares = np.concatenate([each / len(each) / len(differences) for each in differences]) ** 2
    return float(2 * (squares**2).sum() / squares.sum()) if squares.any() else 0.0


def _problem_variances(values: Sequence[np.ndarray]) -> np.ndarray:
    """What each benchmark's sample of problems adds to the variance of the mean over benchmarks."""
    # One problem shows no spread, so it gets the largest variance that a difference of scores can have.
    return np.array([one.var(ddof=1) / len(one) if len(one) > 1 else 1.0 for one in values]) / len(values) ** 2


def _run_variance(scores: Scores) -> float:
    """The variance of a run's score. One seed shows none of it."""
    # Averaging over benchmarks first keeps what they share: a lucky seed is lucky on all of them.
    runs = np.mean([benchmark.mean(axis=1) for benchmark in scores], axis=0)
    return float(runs.var(ddof=1)) if len(runs) > 1 else 0.0


def _noise(scores: Scores) -> float:
    """The variance of one run's score that comes from chance on single problems."""
    noise = 0.0
    for benchmark in scores:
        seeds, problems = benchmark.shape
        residuals = benchmark - benchmark.mean(axis=0) - benchmark.mean(axis=1, keepdims=True) + benchmark.mean()
        noise += (residuals**2).sum() / (max(seeds - 1, 1) * max(problems - 1, 1)) / problems
    return noise / len(scores) ** 2


def _welch_dof(variances: np.ndarray, counts: np.ndarray) -> float:
    """Welch and Satterthwaite's degrees of freedom for a sum of variances, each from a sample of its own."""
    each = np.maximum(counts - 1, 1)
    return float(variances.sum() ** 2 / (variances**2 / each).sum() if variances.any() else each.min())
