import asyncio
import math
import sys

import numpy as np
import pytest

from melrl.errors import MelrlError
from melrl.records import Completion, Problem, Status, Verdict
from melrl.rewards import FunctionReward, Reward
from melrl.rewards.base import checked_grades

PROBLEM = Problem("p7", "Capital of France?", "Paris")


class Fixed(Reward):
    def __init__(self, verdicts):
        self.verdicts = verdicts

    def grade(self, problems, completions):
        return self.verdicts


@pytest.mark.parametrize(
    ("value", "verdict"),
    [
        (True, Verdict(Status.RIGHT, 1.0)),
        (np.False_, Verdict(Status.WRONG, 0.0)),
        (0.5, Verdict(Status.RIGHT, 0.5)),
        (np.float32(0.25), Verdict(Status.WRONG, 0.25)),
        (Verdict(Status.WRONG, 3.0), Verdict(Status.WRONG, 3.0)),
    ],
)
def test_a_score_is_right_when_it_reaches_the_threshold(value, verdict):
    reward = FunctionReward(lambda problem, text: value, threshold=0.5)
    assert checked_grades(reward, [PROBLEM], [Completion("Paris")]) == [verdict]


def test_an_unfinished_completion_scores_zero_unless_that_is_turned_off():
    cut_off = [Completion("Paris", finished=False)]
    assert FunctionReward(lambda p, t: 1).grade([PROBLEM], cut_off) == [Verdict(Status.NO_ANSWER, 0.0)]
    assert FunctionReward(lambda p, t: 1, require_finished=False).grade([PROBLEM], cut_off)[0].correct


@pytest.mark.parametrize("value", [None, math.nan, math.inf, "1", [1.0], Verdict(Status.RIGHT, math.nan)])
def test_a_score_that_is_no_finite_number_stops_the_run(value):
    with pytest.raises(MelrlError, match="problem p7"):
        FunctionReward(lambda problem, text: value).grade([PROBLEM], [Completion("Paris")])


def test_a_function_that_raises_stops_the_run_with_the_cause_and_its_place():
    with pytest.raises(MelrlError, match=r"KeyError on problem p7 \(.*test_custom_rewards.py, line \d+\): 'city'"):
        FunctionReward(lambda problem, text: problem.extra["city"]).grade([PROBLEM], [Completion("Paris")])


@pytest.mark.parametrize(
    "verdicts", [None, [], [1.0], [Verdict(Status.RIGHT, math.inf)], [Verdict(True, 1.0)], [Verdict("right", 1)] * 2]
)
def test_any_reward_is_held_to_one_finite_verdict_a_completion(verdicts):
    with pytest.raises(MelrlError, match=r"Fixed\.grade"):
        checked_grades(Fixed(verdicts), [PROBLEM], [Completion("Paris")])


def test_a_status_given_as_a_string_still_counts_as_correct():
    assert checked_grades(Fixed([Verdict("right", 1)]), [PROBLEM], [Completion("Paris")])[0].correct


def test_by_default_an_answer_is_stated_as_whole_words_in_any_case():
    assert Fixed([]).states_answer("Think of NEW\nyork.", "New York")
    assert not Fixed([]).states_answer("Parisian", "Paris")
    assert not Fixed([]).states_answer("Anything at all.", "")


TEXTS = [Completion("ab"), Completion("cut off", finished=False), Completion("a"), Completion("abc")]


def rewards_of(reward):
    return [verdict.reward for verdict in checked_grades(reward, [PROBLEM] * len(TEXTS), TEXTS)]


def lengths(problems, texts):
    assert problems == [PROBLEM] * 4
    return np.array(list(map(len, texts)))


async def lengths_later(problems, texts):
    await asyncio.sleep(0)
    return list(lengths(problems, texts))


class Judge:
    """Answers out of order, and counts the calls that it has in progress."""

    def __init__(self):
        self.busy, self.most, self.loops = 0, 0, set()

    async def __call__(self, problem, text):
        self.busy += 1
        self.most = max(self.most, self.busy)
        self.loops.add(asyncio.get_running_loop())
        for _ in range(10 - len(text)):
            await asyncio.sleep(0)
        self.busy -= 1
        return len(text)


class AsyncReward(Reward):
    async def grade(self, problems, completions):
        return [Verdict(Status.WRONG, len(each.text) * each.finished) for each in completions]


@pytest.mark.parametrize(
    "reward",
    [
        FunctionReward(lengths, batched=True),
        FunctionReward(lengths_later, batched=True),
        FunctionReward(Judge()),
        FunctionReward(lambda problem, text: 1 if text == "a" else asyncio.to_thread(len, text)),
        AsyncReward(),
    ],
)
def test_batched_and_async_rewards_score_in_order_also_inside_a_running_loop(reward):
    async def notebook_cell():
        return rewards_of(reward)

    assert rewards_of(reward) == asyncio.run(notebook_cell()) == [2, 0, 1, 3]


@pytest.mark.parametrize(("concurrency", "most"), [(None, 4), (2, 2), (1, 1)])
def test_async_calls_overlap_up_to_the_bound_and_keep_one_loop(concurrency, most):
    reward = FunctionReward(judge := Judge(), concurrency=concurrency)
    rewards_of(reward)
    reward.close()
    rewards_of(reward)
    assert (judge.most, len(judge.loops)) == (most, 1)


@pytest.mark.parametrize(
    ("error", "named"),
    [
        (TimeoutError("judge"), r"TimeoutError on problem p7 \(.*test_custom_rewards.py, line \d+\): judge"),
        (asyncio.CancelledError(), "cancelled before it gave a score"),
        (SystemExit(3), r"SystemExit on problem p7 .*: 3"),
    ],
)
def test_an_async_failure_cancels_the_other_calls_and_stops_the_run(error, named):
    ended = []

    async def judge(problem, text):
        if text == "abc":
            raise error
        try:
            await asyncio.Event().wait()
        finally:
            ended.append(text)

    with pytest.raises(MelrlError, match=named):
        rewards_of(FunctionReward(judge))
    assert sorted(ended) == ["a", "ab", "cut off"]
    assert rewards_of(FunctionReward(Judge())) == [2, 0, 1, 3]


@pytest.mark.parametrize(
    ("function", "settings", "named"),
    [
        (lambda problems, texts: [1, 1], {"batched": True}, "2 scores for 4 texts"),
        (lambda problems, texts: 1.0, {"batched": True}, "must return a list"),
        (lambda problems, texts: [1, None, 1, 1], {"batched": True}, "None for problem p7"),
        (lambda problems, texts: 1 / 0, {"batched": True}, "ZeroDivisionError on a batch of 4"),
        (lambda problems, texts: sys.exit(), {"batched": True}, "SystemExit"),
        (lambda problem, text: 1, {"concurrency": 4}, "concurrency has no effect"),
        (lengths_later, {"concurrency": 4, "batched": True}, "concurrency has no effect"),
        (Judge(), {"concurrency": 0}, "concurrency"),
    ],
)
def test_a_misused_function_is_refused_with_the_cause(function, settings, named):
    with pytest.raises(MelrlError, match=named):
        rewards_of(FunctionReward(function, **settings))
