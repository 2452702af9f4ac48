"""The truncated ratio of trainer to sampler, against its formula."""

from dataclasses import replace

import pytest
import torch

from melrl import objectives
from melrl.engine.update import Update
from melrl.objectives import ClippedLoss, KLLoss, NLLLoss, Sample, Term
from melrl.testing import ScriptedActor
from tests.support import (
    assert_same_direction_and_size,
    literal_logprobs,
    make_policy,
    random_groups,
    run_update,
    take_gradient,
)


def gradient(policy, terms, ratio_cap):
    update = Update(policy, 1.0, ratio_cap=ratio_cap)
    update.backward(update.micro_batches(terms, range(len(terms[0].samples))))
    return take_gradient(policy)


def test_each_token_is_weighted_by_its_own_truncated_ratio(tiny_model):
    policy, prompt, target = make_policy(tiny_model()), (1, 7), (8, 9, 10, 11)
    logprobs = literal_logprobs(policy.model, prompt, target)
    sampled = (logprobs - logprobs.new_tensor([0.5, 3.0, 9.0, 1.5]).log()).tolist()
    sample = Sample(prompt, target, 0.7, mask=[True, True, False, True], sampler_logprobs=sampled)
    (-0.7 * logprobs @ logprobs.new_tensor([0.5, 2.0, 0.0, 1.5]) / 3).backward()
    expected, terms = take_gradient(policy), [Term([[sample]], ClippedLoss())]
    assert_same_direction_and_size(gradient(policy, terms, 2.0), expected)
    optimizer = torch.optim.SGD(policy.parameters.values(), lr=0)
    assert run_update(policy, terms, optimizer, ratio_cap=2.0)["train/sampler_ratio_clipped"] == 1 / 3
    assert "train/sampler_ratio_clipped" not in run_update(policy, terms, optimizer)


def at_half_the_ratio(policy, group):
    def sampled(completion):
        logprobs = literal_logprobs(policy.model, completion.prompt_tokens, completion.tokens)
        return replace(completion, logprobs=tuple((logprobs.exp() * 2).log().tolist()))

    return replace(group, completions=tuple(map(sampled, group.completions)))


@pytest.mark.parametrize("name", ["GRPO", "DrGRPO", "DAPO", "GSPO", "RLOO", "ReinforcePlusPlus"])
def test_every_policy_gradient_objective_is_weighted(tiny_model, name):
    policy = make_policy(tiny_model())
    groups = [at_half_the_ratio(policy, group) for group in random_groups([[1, 0, 0], [0, 1]])]
    terms = getattr(objectives, name)().plan(groups, ScriptedActor(["x"])).terms
    assert_same_direction_and_size(gradient(policy, terms, 2.0), gradient(policy, terms, None) / 2)


@pytest.mark.parametrize("loss", [KLLoss(), NLLLoss()])
def test_a_kl_or_supervised_term_is_not(tiny_model, loss):
    policy = make_policy(tiny_model())
    group = at_half_the_ratio(policy, random_groups([[1, 0]])[0])
    terms = [Term([list(map(Sample.of, group.completions))], loss)]
    assert_same_direction_and_size(gradient(policy, terms, 2.0), gradient(policy, terms, None))


def test_the_gap_leaves_out_masked_tokens(tiny_model):
    policy, prompt, target = make_policy(tiny_model()), (1, 7), (8, 9, 10)
    sampled = (literal_logprobs(policy.model, prompt, target).cpu() + torch.tensor([0.1, 9, 0.3])).tolist()
    terms = [Term([[Sample(prompt, target, mask=[True, False, True], sampler_logprobs=sampled)]], ClippedLoss())]
    metrics = run_update(policy, terms, torch.optim.SGD(policy.parameters.values(), lr=0))
    assert metrics["train/logprob_gap"] == pytest.approx(0.2, abs=1e-4)
