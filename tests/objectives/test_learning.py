"""Each objective, through the real sampler and update, on a task that a tiny model can learn."""

import statistics
from dataclasses import replace

import pytest
import torch

from melrl import FunctionReward, Problem, objectives
from melrl.engine.actor import PolicyActor
from melrl.engine.tasks import Task
from melrl.objectives import MEL, FreeAnalyst, Replay
from melrl.objectives.base import make_plan
from melrl.sampling.builtin import LocalSampler
from melrl.testing import check_objective
from tests.support import TOY_CHARACTERS, make_policy, run_update, slow, toy_reward

BASES = ["GRPO", "RFT", "ReinforcePlusPlus", "DrGRPO", "RLOO", "GSPO", "DAPO", "DynamicSampling", "CISPO"]
PROBLEMS = [Problem(str(size), "ab" * size, "a") for size in range(1, 5)]


def build(name):
    if name == "MEL":
        return MEL(analyst=FreeAnalyst("{question}{wrong}{right}", 8), validator=Replay("{experience}{prompt}"))
    return getattr(objectives, name)()


def gain(model, objective, sign):
    policy = make_policy(model, trained=0)
    optimizer = torch.optim.AdamW(policy.parameters.values(), lr=1e-3)

    def actor(step):
        spare = iter(PROBLEMS * 3)
        return PolicyActor(
            policy, LocalSampler(policy), {"": Task(FunctionReward(toy_reward), "")}, (0,), step, 8, 6, 1.0, spare
        )

    def reward():
        return statistics.fmean(r for group in actor(0).attempt(PROBLEMS, count=50) for r in group.rewards)

    before = reward()
    for step in range(1, 13):
        acting = actor(step)
        _, plan = make_plan(objective, acting.attempt(PROBLEMS), acting)
        terms = [replace(term, weight=sign * term.weight) for term in plan.terms]
        run_update(policy, terms, optimizer)
    return reward() - before


@pytest.mark.parametrize("name", ["GRPO", *map(slow, [*BASES[1:], "MEL"])])
def test_the_reward_rises_and_falls_when_the_sign_is_flipped(tiny_model, name):
    model = tiny_model(characters=TOY_CHARACTERS)
    assert gain(model, build(name), sign=1) > 0.2
    assert gain(model, build(name), sign=-1) < 0


class Nothing(objectives.Objective):
    def plan(self, groups, actor):
        return objectives.Plan()


class NotesThatAreAnswers(Replay):
    """Keeps an analysis that would itself be a right answer, so that learning the kept ones raises the reward."""

    def judge(self, experiences, actor):
        return [replace(e, outcome="kept" if toy_reward(e.problem, e.text) else "rejected") for e in experiences]


def test_mel_learns_through_its_nll_term_alone(tiny_model):
    def mel(weight):
        analyst = FreeAnalyst("{wrong}{right}{question}", 6)
        return MEL(Nothing(), analyst, NotesThatAreAnswers(), pairs="all", weight=weight)

    model = tiny_model(characters=TOY_CHARACTERS)
    assert gain(model, mel(1.0), sign=1) > 0.2
    assert gain(model, mel(0.0), sign=1) == 0


@pytest.mark.parametrize("name", ["GRPO", "RFT", *(slow(name) for name in BASES[2:])])
def test_mel_passes_the_check_over_every_base(name):
    base = build(name)
    if hasattr(base, "kl_weight"):
        base.kl_weight = 0.1
    check_objective(MEL(base, FreeAnalyst("{question} {wrong} {right}")))
