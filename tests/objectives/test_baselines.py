"""Each baseline against its paper's formula, and against TRL where TRL has the same loss."""

import statistics
from dataclasses import replace

import pytest
import torch

from melrl import MelrlError, Problem
from melrl.objectives import (
    CISPO,
    DAPO,
    GRPO,
    GSPO,
    MEL,
    RFT,
    RLOO,
    DrGRPO,
    DynamicSampling,
    LogProbs,
    ReinforcePlusPlus,
    Sample,
    standardized,
)
from melrl.rewards import WeightedReward
from melrl.testing import ScriptedActor
from tests.support import random_groups

CAP = 10
GROUPS = random_groups([[1, 0, 0, 1], [0, 0, 0, 0], [0, 1, 0, 0], [1, 1, 1, 0]], longest=CAP)
COMPLETIONS = [completion for group in GROUPS for completion in group.completions]
REWARDS = torch.tensor([group.rewards for group in GROUPS], dtype=torch.float64)
MASK = torch.tensor([[position < len(c.tokens) for position in range(CAP)] for c in COMPLETIONS])


def random_logprobs(spread=0.3):
    """New, old and reference log-probs [16, CAP], with ratios well away from 1."""
    generator = torch.Generator().manual_seed(0)
    old = -3 * torch.rand(MASK.shape, generator=generator, dtype=torch.float64)
    new, reference = (old + spread * torch.randn(MASK.shape, generator=generator) for _ in range(2))
    return new.requires_grad_(), old, reference


def our_loss(objective, tensors, actor=None):
    row_of = {(c.prompt_tokens, c.tokens): row for row, c in enumerate(COMPLETIONS)}
    assert len(row_of) == len(COMPLETIONS)
    total = 0
    for term in objective.plan(GROUPS, actor or ScriptedActor([], max_new_tokens=CAP)).terms:
        for sample, share in term.shares(range(len(GROUPS))):
            row = row_of[sample.prompt, sample.target]
            logprobs = LogProbs(*(tensor[row][MASK[row]] for tensor in tensors))
            total += (
                share * term.loss(logprobs, logprobs.new.new_tensor(sample.advantage).expand_as(logprobs.new)).sum()
            )
    return total


def assert_same_value_and_gradient(ours, theirs, new):
    assert ours.item() == pytest.approx(theirs.item(), rel=1e-5)
    gradients = [torch.autograd.grad(loss, new)[0] for loss in (ours, theirs)]
    assert gradients[0].any()
    torch.testing.assert_close(*gradients, rtol=1e-5, atol=1e-9)


def standardised(rewards):
    return ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)).flatten()


def surrogate(ratio, advantage, low=0.2, high=0.2):
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)


CENTRED = (REWARDS - REWARDS.mean(1, keepdim=True)).flatten()
LEAVE_ONE_OUT = (REWARDS - (REWARDS.sum(1, keepdim=True) - REWARDS) / 3).flatten()


@pytest.mark.parametrize(
    ("objective", "trainer", "settings", "advantages", "spread"),
    [
        (GRPO(), "GRPO", {"loss_type": "grpo"}, standardised(REWARDS), 0.3),
        (GRPO(kl_weight=0.1), "GRPO", {"loss_type": "grpo", "beta": 0.1}, standardised(REWARDS), 0.3),
        (DrGRPO(), "GRPO", {"loss_type": "dr_grpo"}, CENTRED, 0.3),
        (DAPO(overlong_share=0), "GRPO", {"loss_type": "dapo", "epsilon_high": 0.28}, standardised(REWARDS), 0.3),
        (
            GSPO(),
            "GRPO",
            {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
            standardised(REWARDS),
            0.003,
        ),
        (RLOO(), "RLOO", {}, LEAVE_ONE_OUT, 0.2),
        (CISPO(), "GRPO", {"loss_type": "cispo", "epsilon_high": 5.0}, standardised(REWARDS), 1.5),
    ],
    ids=["grpo", "grpo-kl", "dr-grpo", "dapo", "gspo", "rloo", "cispo"],
)
def test_the_loss_and_its_gradient_equal_trls(tiny_model, tmp_path, objective, trainer, settings, advantages, spread):
    trl = pytest.importorskip("trl")
    from datasets import Dataset

    settings = settings | ({"use_bias_correction_kl": False} if trainer == "GRPO" else {"beta": 0.0})
    arguments = getattr(trl, f"{trainer}Config")(
        str(tmp_path), use_cpu=True, bf16=False, max_completion_length=CAP, report_to=[], **settings
    )
    theirs = getattr(trl, f"{trainer}Trainer")(
        tiny_model(), lambda **_: [], args=arguments, train_dataset=Dataset.from_dict({"prompt": ["a"]})
    )
    theirs.model.eval()  # one whole batch, with no accumulation
    new, old, reference = tensors = random_logprobs(spread)
    theirs._get_per_token_logps_and_entropies = lambda *_, **__: (new, torch.zeros_like(new), None)
    ids = MASK.long()
    inputs = {
        **dict.fromkeys(["prompt_ids", "prompt_mask", "completion_ids", "completion_mask"], ids),
        "advantages": advantages,
        "old_per_token_logps": old,
        "old_logps": (old * MASK).sum(1),
        "ref_per_token_logps": reference,
        "num_items_in_batch": ids.sum(),
    }
    assert_same_value_and_gradient(our_loss(objective, tensors), theirs._compute_loss(theirs.model, inputs), new)


def test_dapo_equals_its_formula_with_the_overlong_penalty():
    new, old, _ = tensors = random_logprobs()
    lengths, zone = MASK.sum(1).view(4, 4), 4
    # The paper's rewards are -1 and 1, less a penalty that reaches 1 at the cap.
    shaped = 2 * REWARDS - 1 + torch.where(lengths > CAP - zone, (CAP - zone - lengths) / zone, 0)
    expected = surrogate((new - old).exp(), standardised(shaped)[:, None], 0.2, 0.28)[MASK].mean()
    actual = our_loss(DAPO(overlong_share=0.4), tensors)
    assert actual.item() == pytest.approx(expected.item(), rel=1e-4)
    assert actual.item() != pytest.approx(our_loss(DAPO(overlong_share=0), tensors).item(), rel=1e-2)


def test_cispo_equals_its_formula_and_a_capped_token_keeps_its_gradient():
    new, old, _ = tensors = random_logprobs()
    weights = (new - old).exp().detach().clamp(max=1.1)
    expected = -(weights * standardised(REWARDS)[:, None] * new)[MASK].mean()
    assert (weights[MASK] == 1.1).any()
    assert_same_value_and_gradient(our_loss(CISPO(ratio_cap=1.1), tensors), expected, new)


def test_rft_is_the_likelihood_of_the_right_rollouts():
    new, *_ = tensors = random_logprobs()
    per_sequence = (-(new * MASK).sum(1) / MASK.sum(1)).view(4, 4)
    expected = ((per_sequence * REWARDS).sum(1) / REWARDS.sum(1).clamp(min=1)).mean()
    assert_same_value_and_gradient(our_loss(RFT(), tensors), expected, new)


def test_reinforce_plus_plus_puts_the_kl_in_the_return_and_whitens_over_the_batch():
    new, old, reference = tensors = random_logprobs()
    actor = ScriptedActor([])
    actor.logprobs = lambda _, reference=False: [row[m] for row, m in zip(tensors[1 + reference], MASK, strict=True)]
    kl = (old - reference) * MASK
    returns = torch.stack([REWARDS.flatten() - 0.1 * kl[:, t:].sum(1) for t in range(CAP)], 1)
    advantages = (returns - returns[MASK].mean()) / (returns[MASK].std() + 1e-6)
    expected = surrogate((new - old).exp(), advantages)[MASK].mean()
    assert_same_value_and_gradient(our_loss(ReinforcePlusPlus(kl_weight=0.1), tensors, actor), expected, new)


@pytest.mark.parametrize("size", range(1, 12))
@pytest.mark.parametrize("reward", [0.1, 0.2, 0.7, 1 / 3])
def test_equal_rewards_give_advantages_of_exactly_zero(reward, size):
    assert standardized([reward] * size) == [0.0] * size


def test_advantages_use_the_sample_deviation():
    assert standardized([1, 0, 0, 0])[0] == pytest.approx(0.75 / (statistics.stdev([1, 0, 0, 0]) + 1e-6), abs=1e-12)


@pytest.mark.parametrize("objective", [DAPO(), DynamicSampling(RFT()), MEL(DAPO()), MEL(DynamicSampling(RLOO()))])
def test_dynamic_sampling_refills_the_batch_with_new_mixed_groups(objective):
    spare = [Problem(f"new {index}", "hard" if index < 6 else "fair", "70") for index in range(20)]
    coin = iter(["70", "1"] * 100)
    actor = ScriptedActor(lambda prompt: next(coin) if prompt == "fair" else "1", problems=spare)
    selected = objective.select(GROUPS, actor)
    assert [group.problem.id for group in selected] == ["0", "2", "3", "new 6"]
    assert len(actor.prompts) == 2 * 4 * 4  # no third refill


def test_dynamic_sampling_stops_at_its_cap():
    actor = ScriptedActor(["1"], problems=[replace(GROUPS[0].problem, id="new")])
    assert len(DynamicSampling(max_refills=2).select(GROUPS, actor)) == 3
    assert len(actor.prompts) == 2 * 4 * 4


@pytest.mark.parametrize("build", [lambda: GRPO(clip=0), lambda: DAPO(overlong_share=2), lambda: MEL(pairs=0)])
def test_a_senseless_setting_is_refused(build):
    with pytest.raises(MelrlError):
        build()


def test_a_sample_takes_its_advantages_as_a_tensor():
    assert Sample((1,), (2, 3), torch.tensor([0.0, 2.0])).has_advantage
    with pytest.raises(MelrlError, match="one value for each target token"):
        Sample((1,), (2, 3), torch.ones(3))


@pytest.mark.parametrize("objective", [DAPO(max_refills=0), DynamicSampling(max_refills=0)])
def test_dynamic_sampling_keeps_a_group_whose_deciding_reward_differs(objective):
    graded, bonus = (lambda problem, text: len(text) / 10), (lambda problem, text: text.count("b"))
    reward = WeightedReward({"outer": WeightedReward({"graded": graded, "bonus": bonus})})
    actor = ScriptedActor(["a", "aa", "a", "b"], reward=reward, group_size=2)
    groups = actor.attempt([Problem("1", "", ""), Problem("2", "", "")])
    assert objective.select(groups, actor) == groups[:1]
