from itertools import product

import numpy as np
import pytest
from scipy import stats

from benchmarks.coverage import LARGE, MODERATE, Scenario, simulate
from melrl.report.statistics import Contrast, standard_error


def difference(*sides, pair_seeds=False):
    return Contrast(*sides, pair_seeds).difference()


@pytest.mark.parametrize("problems", [30, pytest.param(500, marks=pytest.mark.slow)])
@pytest.mark.parametrize("seed_sd", [0.0, LARGE])
def test_intervals_from_three_seeds_cover_a_known_difference_and_are_not_vacuous(problems, seed_sd):
    found = simulate(Scenario((problems,), (seed_sd, seed_sd)), studies=1500)
    assert found["coverage"] >= 0.93
    assert found["width"] < 1.6 * found["ideal"]


@pytest.mark.parametrize("shared_sd", [0.0, LARGE])
@pytest.mark.parametrize("seed_sd", [0.0, MODERATE, LARGE])
@pytest.mark.slow
def test_paired_intervals_cover_a_known_difference_with_or_without_a_shared_seed_effect(seed_sd, shared_sd):
    scenario = Scenario((300,), (seed_sd, seed_sd), shared_sd=shared_sd, pair_seeds=True)
    found = simulate(scenario, studies=1500)
    assert found["coverage"] >= 0.93
    assert found["width"] < 2.0 * found["ideal"]


def test_a_lead_on_every_seed_counts_though_the_seeds_differ_by_far_more():
    theirs = np.arange(500) < np.array([[100], [150], [210], [270], [325]])
    ours = np.arange(500) < theirs.sum(axis=1, keepdims=True) + 40
    sides = [ours.astype(float)], [theirs.astype(float)]
    assert difference(*sides).verdict == "cannot tell"
    assert 0.06 < difference(*sides, pair_seeds=True).low < 0.08


@pytest.mark.parametrize("seeds", [2, 5])
def test_a_handful_of_differing_problems_is_judged_as_by_the_exact_sign_test(seeds):
    for won, lost in product(range(1, 11), range(4)):
        ours, theirs = np.zeros((2, seeds, 500))
        ours[:, :won], theirs[:, won : won + lost] = 1, 1
        exact = won > lost and stats.binomtest(won, won + lost).pvalue < 0.05
        assert (difference([ours], [theirs], pair_seeds=True).verdict == "better") == exact, (won, lost)


def test_one_seed_earns_no_verdict_unless_no_seed_has_trained_it():
    ours, theirs = [np.ones((3, 100))], [np.zeros((1, 100))]
    assert difference(ours, theirs).verdict == "cannot tell"
    assert Contrast(ours, theirs, trained=(True, False)).difference().verdict == "better"


def test_a_study_of_the_size_that_is_said_to_be_needed_has_the_power():
    random = np.random.default_rng(0)

    def study(seeds, problems):
        lead = 0.04 + random.normal(0, 0.02, (seeds, 1)) + random.normal(0, 0.2, problems)
        ours, theirs = random.normal(0, 0.3, (2, seeds, problems))
        return Contrast([ours + lead], [theirs], pair_seeds=True)

    pilot = study(40, 2000)
    assert pilot.problems_needed(pilot.difference().detectable, 40) == pytest.approx(2000)
    assert pilot.problems_needed(0.005, 40) == np.inf
    problems = round(np.median([study(4, 200).problems_needed(0.04, 8) for _ in range(200)]))
    assert np.mean([study(8, problems).difference().low > 0 for _ in range(600)]) == pytest.approx(0.8, abs=0.07)


def test_many_seeds_do_not_make_a_handful_of_problems_enough():
    random = np.random.default_rng(0)

    def study(seeds, problems):
        ours, theirs = 0.5 + random.normal(0, 0.1, (2, seeds, problems))
        return Contrast([ours], [theirs], pair_seeds=True)

    problems = round(study(8, 200).problems_needed(0.04, 100))
    assert study(100, problems).difference().detectable == pytest.approx(0.04, rel=0.1)


@pytest.mark.slow
def test_the_average_counts_a_seed_effect_that_benchmarks_share():
    assert simulate(Scenario((100,) * 4, (LARGE, LARGE)), studies=800)["coverage"] >= 0.93


def test_one_seed_gives_the_paired_t_interval_and_admits_what_it_leaves_out():
    ours, theirs = np.random.default_rng(0).integers(0, 2, (2, 1, 80)).astype(float)
    found = difference([ours], [theirs])
    error = np.hypot(stats.sem(ours[0] - theirs[0]), 2**0.5 / 80)  # with two more differing problems
    assert (found.low, found.high) == pytest.approx(stats.t.interval(0.95, 79, found.estimate, error))
    assert not found.seed_variance_known
    assert standard_error([ours]) == pytest.approx(stats.sem(ours[0]))


def test_variation_between_seeds_alone_gives_welchs_interval():
    ours, theirs = np.array([0.5, 0.6, 0.8]), np.array([0.3, 0.35, 0.4, 0.42])
    found = difference(*([np.tile(runs[:, None], 50_000)] for runs in (ours, theirs)))
    expected = stats.ttest_ind(ours, theirs, equal_var=False).confidence_interval()
    assert (found.low, found.high) == pytest.approx(expected, abs=1e-6)


def test_variation_between_paired_seeds_alone_gives_the_paired_t_interval():
    ours, theirs = np.array([0.5, 0.6, 0.8]), np.array([0.3, 0.35, 0.4])
    found = difference(*([np.tile(runs[:, None], 50_000)] for runs in (ours, theirs)), pair_seeds=True)
    assert (found.low, found.high) == pytest.approx(stats.ttest_rel(ours, theirs).confidence_interval(), abs=1e-6)


def test_problems_that_nobody_solves_do_not_prove_a_tie():
    found = difference([np.zeros((3, 30))], [np.zeros((3, 30))])
    assert found.verdict == "cannot tell"
    assert found.high > 1 / 30


def test_a_single_problem_decides_nothing():
    assert difference([np.ones((3, 1))], [np.zeros((3, 1))]).verdict == "cannot tell"


def test_the_detectable_difference_is_detected_about_four_times_in_five():
    random = np.random.default_rng(0)

    def study(shift):
        return difference([random.normal(shift, 0.2, (1, 100))], [random.normal(0, 0.2, (1, 100))])

    shift = np.mean([study(0).detectable for _ in range(50)])
    assert np.mean([study(shift).low > 0 for _ in range(1000)]) == pytest.approx(0.8, abs=0.04)
