"""Each shipped objective on episodes, against its formula written out with masks."""

from dataclasses import replace
from functools import partial
from statistics import fmean, stdev

import pytest
import torch

from melrl import Group, Problem, Status, objectives
from melrl.engine.teachers import Teachers
from melrl.engine.update import Update
from melrl.objectives.base import make_plan
from tests.support import (
    TOY_CHARACTERS,
    TOY_ERL,
    TOY_REPLAY,
    ToyGame,
    actor_for,
    assert_same_direction_and_size,
    literal_logprobs,
    make_policy,
    take_gradient,
)

CAP = 12


class Opening(ToyGame):
    """Openings that differ within a group."""

    made = 0

    def reset(self, problem):
        Opening.made += 1
        return "ab." * (1 + Opening.made % 3)


@pytest.fixture(scope="module")
def world(tiny_model):
    policy = make_policy(tiny_model(characters=TOY_CHARACTERS))
    actor = actor_for(policy, environment=Opening, max_turns=3, group_size=5, tokens=CAP)
    played = actor.attempt([Problem(str(n), "ab", "") for n in range(3)])
    grades = [(Status.RIGHT, 1.0), (Status.WRONG, 0.0), (Status.WRONG, 0.25), (Status.RIGHT, 1.0), (Status.WRONG, 0.0)]
    groups = [
        Group(g.problem, tuple(replace(c, status=s, reward=r) for c, (s, r) in zip(g.completions, grades, strict=True)))
        for g in played
    ]
    assert sum(c.turns > 1 for g in groups for c in g.completions) > 6
    return policy, actor, groups


def own(model, episode, prompt=None):
    """The log-probs of the tokens that the model wrote."""
    return literal_logprobs(model, prompt or episode.prompt_tokens, episode.tokens)[torch.tensor(episode.mask)]


def z_scores(values):
    return [(value - fmean(values)) / (stdev(values) + 1e-6) for value in values]


def by_formula(name, policy, actor, groups):
    rows = [(g, c, own(policy.model, c)) for g in groups for c in g.completions]
    with torch.no_grad(), policy.model.disable_adapter():
        reference = [own(policy.model, c) for _, c, _ in rows]
    tokens = sum(len(logp) for _, _, logp in rows)
    ratios = [(logp - logp.detach()).exp() for _, _, logp in rows]
    usual = [a for g in groups for a in z_scores(g.rewards)]
    grpo = -sum(a * r.mean() for a, r in zip(usual, ratios, strict=True)) / len(rows)
    if name in ("GRPO", "GSPO"):
        gaps = [ref - logp for (_, _, logp), ref in zip(rows, reference, strict=True)]
        return grpo + 0.3 * sum((gap.exp() - gap - 1).mean() for gap in gaps) / len(rows)
    if name == "DrGRPO":
        return -sum((c.reward - fmean(g.rewards)) * r.sum() for (g, c, _), r in zip(rows, ratios, strict=True)) / (
            CAP * len(rows)
        )
    if name == "RLOO":
        baselines = [(sum(g.rewards) - c.reward) / 4 for g, c, _ in rows]
        wholes = [r.prod() for r in ratios]
        return -sum((c.reward - b) * r for (_, c, _), b, r in zip(rows, baselines, wholes, strict=True)) / len(rows)
    if name == "DAPO":
        longest = {c: max(map(len, "".join(" x"[m] for m in c.mask).split())) for _, c, _ in rows}
        shaped = ([c.reward - 0.5 * max(0, 1 - (CAP - longest[c]) / 9) for c in g.completions] for g in groups)
        return -sum(a * r.sum() for a, r in zip((a for s in shaped for a in z_scores(s)), ratios, strict=True)) / tokens
    if name == "CISPO":
        return -sum(a * logp.sum() for a, (_, _, logp) in zip(usual, rows, strict=True)) / tokens
    if name == "RFT":
        return -sum(logp.mean() / 2 for _, c, logp in rows if c.correct) / len(groups)
    if name == "ReinforcePlusPlus":
        kls = [logp.detach() - ref for (_, _, logp), ref in zip(rows, reference, strict=True)]
        returns = [
            c.reward - 0.3 * kl[at:].sum().item()
            for (_, c, _), kl in zip(rows, kls, strict=True)
            for at in range(len(kl))
        ]
        return -(torch.tensor(z_scores(returns)) * torch.cat(ratios)).sum() / tokens
    if name == "Distillation":
        return sum(((lp - ref).detach() * lp).sum() for (_, _, lp), ref in zip(rows, reference, strict=True)) / tokens
    assert name == "SDPO"
    total = 0
    for g, c, logp in rows:
        shown = next(other for other in g.right if other is not c)
        with torch.no_grad():
            taught = own(policy.model, c, actor.encode(f"{shown.transcript}.{c.opening}"))
        total += ((logp - taught).detach() * logp).sum()
    return total / tokens


def loss_and_gradient(objective, policy, actor, groups):
    groups, plan = make_plan(objective, groups, actor)
    update = Update(policy, 1.0, teachers=Teachers(policy))
    return update.backward(update.micro_batches(plan.terms, range(len(groups)))), take_gradient(policy), plan


@pytest.mark.parametrize(
    "objective",
    [
        objectives.GRPO(kl_weight=0.3),
        objectives.GSPO(kl_weight=0.3),
        objectives.DrGRPO(),
        objectives.RLOO(),
        objectives.DAPO(overlong_share=0.75),
        objectives.CISPO(),
        objectives.RFT(),
        objectives.ReinforcePlusPlus(kl_weight=0.3),
        objectives.Distillation("reference"),
        objectives.SDPO("policy", top_k=0, alpha=1, prompt="{solution}.{prompt}"),
        objectives.DynamicSampling(objectives.GRPO(kl_weight=0.3)),
    ],
    ids=lambda objective: type(objective).__name__,
)
def test_loss_and_gradient_equal_the_formula(world, objective):
    policy = world[0]
    loss, gradient, _ = loss_and_gradient(objective, *world)
    expected = by_formula(type(getattr(objective, "base", objective)).__name__, *world)
    expected.backward()
    assert loss == pytest.approx(expected.item(), abs=1e-5)
    assert_same_direction_and_size(gradient, take_gradient(policy))


def spy(actor, monkeypatch, method):
    """Collects all that a method of the actor returns."""
    seen, real = [], getattr(actor, method)

    def call(*arguments, **options):
        seen.extend(results := real(*arguments, **options))
        return results

    monkeypatch.setattr(actor, method, call)
    return seen


def nll_with_no_help(policy, groups, attempts):
    """Of the right attempts, each after its own opening alone."""
    total = 0
    for group in groups:
        right = [c for each in attempts if each.problem == group.problem for c in each.right]
        total -= sum(own(policy.model, c, policy.prompter.encode(c.opening)).mean() / len(right) for c in right)
    return total / len(groups)


@pytest.mark.parametrize("replays", [False, True])
def test_mel_adds_the_nll_of_the_lessons_whose_fresh_episode_was_won(world, replays, monkeypatch):
    (policy, actor, groups), analyst = world, objectives.FreeAnalyst("{question}.{wrong}.{right}", 40)
    parts = {"base": objectives.GRPO(kl_weight=0.3), "analyst": analyst, "validator": objectives.Replay(TOY_REPLAY)}
    kind = partial(objectives.MELWithReplays, replay_weight=0.7) if replays else objectives.MEL
    attempts = spy(actor, monkeypatch, "attempt")
    loss, gradient, plan = loss_and_gradient(kind(**parts, pairs="all"), *world)
    kept = plan.terms[2].samples
    nlls = [[-literal_logprobs(policy.model, each.prompt, each.target).mean() for each in group] for group in kept]
    expected = by_formula("GRPO", *world) + sum(sum(each) / len(each) for each in nlls if each) / len(kept)
    expected = expected + 0.7 * replays * nll_with_no_help(policy, groups, attempts)
    expected.backward()
    assert 0 < sum(map(len, kept)) == sum(len(each.right) for each in attempts) < len(attempts)
    assert loss == pytest.approx(expected.item(), abs=1e-5)
    assert_same_direction_and_size(gradient, take_gradient(policy))


def test_erl_rewards_attempts_and_reflections_and_teaches_right_retries_with_no_help(world, monkeypatch):
    policy, actor, groups = world
    reflections, attempts = spy(actor, monkeypatch, "complete"), spy(actor, monkeypatch, "attempt")
    loss, gradient, _ = loss_and_gradient(objectives.ERL(weight=0.7, **TOY_ERL), *world)
    retries = [each.completions[0] for each in attempts]
    advantages = [a for start in (0, 3, 6) for a in z_scores([each.reward for each in retries[start : start + 3]])]
    firsts = [c for group in groups for c in group.completions], [a for g in groups for a in z_scores(g.rewards)]
    expected = 0.7 * nll_with_no_help(policy, groups, attempts)
    for completions, values in (firsts, (reflections, advantages), (retries, advantages)):
        for completion, advantage in zip(completions, values, strict=True):
            logp = own(policy.model, completion)
            expected = expected - advantage * (logp - logp.detach()).exp().mean() / len(completions)
    expected.backward()
    assert any(advantages) and loss == pytest.approx(expected.item(), abs=1e-5)
    assert_same_direction_and_size(gradient, take_gradient(policy))
