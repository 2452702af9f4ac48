"""How often the 95% intervals of `melrl compare` hold a known difference, and how wide they are.

    python benchmarks/coverage.py [--studies 4000]

A simulated study draws new problems and new seeds. A run solves a problem with probability Phi(z), where z is the sum
of normal effects of the problem, of the method on that problem, of the run, and of the seed in both methods alike. All
benchmarks share the last two. The true score is then Phi(mean / sqrt(1 + variance)), with no simulation error.
"""

import argparse
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from scipy.special import ndtr

from melrl.report.statistics import Contrast

PROBLEM_SD, METHOD_ON_PROBLEM_SD = 1.2, 0.3
MODERATE, LARGE = 0.08, 0.3  # standard deviations of about 2 and 7 points between the scores of two seeds' runs


@dataclass(frozen=True)
class Scenario:
    problems: tuple[int, ...]
    seed_sd: tuple[float, float]
    samples: int = 1
    seeds: int = 3
    means: tuple[float, float] = (-0.2, -0.4)
    shared_sd: float = 0.0
    pair_seeds: bool = False

    def truth(self) -> float:
        spread = np.sqrt(1 + PROBLEM_SD**2 + METHOD_ON_PROBLEM_SD**2 + self.shared_sd**2 + np.square(self.seed_sd))
        method, baseline = ndtr(self.means / spread)
        return method - baseline

    def draw(self, random: np.random.Generator) -> list[list[np.ndarray]]:
        eases = [random.normal(0, PROBLEM_SD, size) for size in self.problems]
        arms, shared = [], random.normal(0, self.shared_sd, (self.seeds, 1))
        for mean, seed_sd in zip(self.means, self.seed_sd, strict=True):
            runs = shared + random.normal(mean, seed_sd, (self.seeds, 1))
            chances = [ndtr(runs + random.normal(ease, METHOD_ON_PROBLEM_SD)) for ease in eases]
            arms.append([random.binomial(self.samples, chance) / self.samples for chance in chances])
        return arms


def simulate(scenario: Scenario, studies: int) -> dict[str, float]:
    """Coverage, mean width, and the width of the interval of someone who knew the estimate's true variance."""
    random, truth = np.random.default_rng(0), scenario.truth()
    found = [Contrast(*scenario.draw(random), scenario.pair_seeds).difference() for _ in range(studies)]
    return {
        "coverage": np.mean([one.low <= truth <= one.high for one in found]),
        "width": np.mean([one.high - one.low for one in found]),
        "ideal": 2 * 1.96 * np.std([one.estimate for one in found]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--studies", type=int, default=4000, help="simulated studies for each figure")
    studies = parser.parse_args().studies
    sizes = {"30": (30,), "500": (500,), "30 + 30 + 40 + 500 + 675": (30, 30, 40, 500, 675)}
    spreads: dict[str, dict] = {
        "none": {"seed_sd": (0.0, 0.0)},
        "moderate": {"seed_sd": (MODERATE, MODERATE)},
        "large": {"seed_sd": (LARGE, LARGE)},
        "large in one": {"seed_sd": (LARGE, 0.0)},
        "large, shared": {"seed_sd": (0.0, 0.0), "shared_sd": LARGE},
        "moderate, and large shared": {"seed_sd": (MODERATE, MODERATE), "shared_sd": LARGE},
    }
    rows = [(size, spread, Scenario(sizes[size], **spreads[spread])) for size, spread in product(sizes, spreads)]
    rows.append(("30, rarely solved", "none", Scenario((30,), (0.0, 0.0), means=(-2.6, -3.6))))
    for seeds, spread in product((2, 5), ("large", "moderate, and large shared")):
        rows.append((f"500, with {seeds} seeds", spread, Scenario((500,), seeds=seeds, **spreads[spread])))
    columns = [f"{score}, {way}" for score in ("Pass@1", "Avg@8") for way in ("paired", "unpaired")]
    print(f"| Problems | Seed variance | {' | '.join(columns)} |\n" + "| --- " * 6 + "|")
    for size, spread, scenario in rows:
        cases = [replace(scenario, samples=samples, pair_seeds=pair) for samples in (1, 8) for pair in (True, False)]
        results = [simulate(case, studies) for case in cases]
        cells = [f"{one['coverage']:.1%}, {100 * one['width']:.1f} ({100 * one['ideal']:.1f})" for one in results]
        print(f"| {size} | {spread} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
