"""The fast and the plain path against each other, and against one sequence at a time."""

import functools
import random
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from melrl.errors import MelrlError
from melrl.policy import backend
from melrl.policy.backend import Continuation
from melrl.policy.fast import linear
from melrl.policy.fast.head import target_logprobs
from melrl.policy.fast.pack import Pack, split_into_packs
from melrl.policy.kinds import load_policy
from melrl.policy.policy import PolicySettings
from melrl.policy.settings import Lora
from melrl.sampling.base import Request, Sampling
from melrl.sampling.builtin import LocalSampler
from tests.support import (
    DEVICE,
    assert_same_direction_and_size,
    literal_logprobs,
    make_policy,
    nudge,
    sample,
    take_gradient,
)

FAST = [("llama", {}), ("qwen2", {}), ("qwen3", {})]
PLAIN = [
    ("gpt2", {"head_dim": None, "num_key_value_heads": None}),
    ("gemma2", {"sliding_window": 4, "final_logit_softcapping": 0.5}),
    ("lfm2", {"layer_types": ("conv", "full_attention")}),
    ("granite", {"logits_scaling": 4.0}),
    ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
]

# For tests that leave its weights as they are, and no gradient on them.
shared_policy = functools.cache(make_policy)


def tangled_continuations(seed):
    """Three tokens only, so that sequences share prefixes, repeat and contain each other."""
    chance = random.Random(seed)

    def tokens(longest):
        return tuple(chance.choices([5, 6, 7], [6, 1, 1], k=chance.randint(1, longest)))

    prompts = [tokens(12) for _ in range(3)]
    return [Continuation(chance.choice(prompts), tokens(20), chance.choice([0.7, 1.0])) for _ in range(12)]


@pytest.mark.parametrize(("architecture", "options"), [*FAST, ("qwen3", {"tie_word_embeddings": True}), PLAIN[1]])
def test_each_of_all_weights_gets_the_gradient_of_one_sequence_at_a_time(
    tiny_model, architecture, options, monkeypatch
):
    monkeypatch.setattr(backend, "CPU_LOGITS_CHUNK", 700)
    name, batch = tiny_model(architecture, **options), tangled_continuations(0)
    literal = make_policy(name, lora=None, fast_path=False)
    assert literal.parameters.keys() == dict(AutoModelForCausalLM.from_pretrained(name).named_parameters()).keys()
    expected = torch.cat([literal_logprobs(literal.model, *item) for item in batch])
    weights = torch.randn(len(expected), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    (expected @ weights).backward()
    for checkpointing in (False, True):
        policy = make_policy(name, lora=None, gradient_checkpointing=checkpointing)
        (torch.cat(policy.logprobs(batch)) @ weights).backward()
        for key, weight in literal.parameters.items():
            assert_same_direction_and_size(policy.parameters[key].grad, weight.grad, 1e-3)


@pytest.mark.parametrize(("architecture", "options"), FAST + PLAIN)
def test_logprobs_and_gradients_equal_one_sequence_at_a_time(tiny_model, architecture, options, monkeypatch):
    monkeypatch.setattr(backend, "CPU_LOGITS_CHUNK", 700)
    name = tiny_model(architecture, **options)
    literal = shared_policy(name, fast_path=False)
    policies = shared_policy(name), make_policy(name, gradient_checkpointing=True)
    assert {policy.path for policy in policies} == {"fast" if (architecture, options) in FAST else "plain"}
    for seed in range(2):
        batch = tangled_continuations(seed)
        expected = torch.cat([literal_logprobs(literal.model, *item) for item in batch])
        weights = torch.randn_like(expected)
        (expected @ weights).backward()
        expected_gradient = take_gradient(literal)
        for policy in policies:
            actual = torch.cat(policy.logprobs(batch))
            (actual @ weights).backward()
            assert_same_direction_and_size(take_gradient(policy), expected_gradient)
            torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("architecture", "options"), FAST + PLAIN)
def test_sampler_logprobs_equal_recomputed_ones_at_its_temperature(tiny_model, architecture, options):
    name = tiny_model(architecture, **options)
    literal = shared_policy(name, fast_path=False).model
    for completion in sample(shared_policy(name), temperature=0.7):
        expected = literal_logprobs(literal, completion.prompt_tokens, completion.tokens, 0.7)
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=2e-4)


@pytest.mark.parametrize(("architecture", "options"), FAST)
def test_both_paths_give_the_greedy_tokens_of_generate(tiny_model, architecture, options):
    name = tiny_model(architecture, **options)
    fast, plain = shared_policy(name), shared_policy(name, fast_path=False)
    for one, other in zip(sample(fast, count=1, temperature=0), sample(plain, count=1, temperature=0), strict=True):
        prompt = torch.tensor([one.prompt_tokens], device=DEVICE)
        generated = plain.model.generate(input_ids=prompt, max_new_tokens=12, do_sample=False, eos_token_id=[2, 3])
        assert one.tokens == other.tokens == tuple(generated[0, prompt.shape[1] :].tolist())


@pytest.mark.parametrize("fast_path", [True, False])
def test_the_cache_budget_does_not_change_the_rollouts(tiny_model, fast_path):
    name = tiny_model(characters="abcdefghijklmnop")  # rows end at very different lengths
    texts = ["a" * length + "b" for length in (3, 11, 1, 7, 3, 14, 5)]
    roomy = sample(shared_policy(name), texts, count=4, tokens=20)
    assert len({len(completion.tokens) for completion in roomy}) > 5
    for kilobytes in (30, 70, 200):
        policy = make_policy(name, fast_path=fast_path, kv_cache_gb=kilobytes / 2**20, micro_batch_tokens=16)
        assert [c.tokens for c in sample(policy, texts, count=4, tokens=20)] == [c.tokens for c in roomy], kilobytes


@pytest.mark.parametrize("fast_path", [True, False])
def test_a_budget_below_one_row_names_the_setting(tiny_model, fast_path):
    with pytest.raises(MelrlError, match=r"Raise model\.compute\.kv_cache_gb"):
        sample(make_policy(tiny_model(), kv_cache_gb=1e-6, fast_path=fast_path))


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_prompt_is_read_once_and_each_later_step_feeds_one_token_a_live_row(tiny_model, fast_path, checkpointing):
    policy = make_policy(tiny_model(characters="abcdef"), fast_path=fast_path, gradient_checkpointing=checkpointing)
    fed = []
    policy.model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: fed.append(inputs[0].numel()))
    completions = sample(policy, ["abc"], count=8, tokens=20)
    lengths = [len(completion.tokens) for completion in completions]
    assert len(set(lengths)) > 2
    assert fed == [
        len(completions[0].prompt_tokens),
        *(sum(n > step for n in lengths) for step in range(1, max(lengths))),
    ]


@pytest.mark.parametrize("lora", [Lora(), None])
def test_the_sampler_follows_the_weights_when_they_change(tiny_model, lora):
    policy = make_policy(tiny_model(), lora=lora)
    before = sample(policy)
    nudge(policy, 0.05, seed=1)
    after = sample(policy)
    assert before != after
    expected = literal_logprobs(policy.model, after[0].prompt_tokens, after[0].tokens)
    assert after[0].logprobs == pytest.approx(expected.tolist(), abs=2e-4)


def test_in_bf16_a_barely_trained_adapter_moves_the_sampler_as_it_moves_the_trainer(tiny_model):
    policy = make_policy(tiny_model(), dtype="bfloat16", trained=0)
    requests = [Request(policy.prompter.encode(f"{n} + {n * n}?"), (n,)) for n in range(200)]

    def both():
        completions = LocalSampler(policy).sample(requests, Sampling(1, 0.0))
        scored = torch.cat(policy.logprobs([Continuation(c.prompt_tokens, c.tokens) for c in completions]))
        return torch.tensor([c.logprobs[0] for c in completions]), scored

    sampler_before, trainer_before = both()
    # One small step, as AdamW takes it. Merged into bf16 weights, most of it would be rounded away.
    (-trainer_before).sum().backward()
    torch.optim.AdamW(policy.parameters.values(), lr=1e-4).step()
    sampler_after, trainer_after = both()
    trainer_move = (trainer_after - trainer_before).mean().item()
    assert trainer_move > 0.003
    assert (sampler_after - sampler_before).mean().item() == pytest.approx(trainer_move, rel=0.2)


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize("lora", [Lora(), None])
def test_no_logits_are_kept_for_the_backward_pass(tiny_model, fast_path, lora):
    policy = make_policy(tiny_model(vocab_size=5003), fast_path=fast_path, lora=lora)
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: shapes.append(t.shape) or t, lambda t: t):
        policy.logprobs(tangled_continuations(0))
    head = {(5003, 64), (64, 5003)}
    assert shapes
    assert not [shape for shape in shapes if 5003 in shape and tuple(shape) not in head]


@pytest.mark.parametrize(("checkpointing", "runs"), [(False, 1), (True, 2)])
def test_checkpointing_runs_each_layer_twice(tiny_model, checkpointing, runs):
    policy = make_policy(tiny_model(), gradient_checkpointing=checkpointing)
    calls = []
    for layer in policy.model.get_base_model().model.layers:
        layer.mlp.register_forward_pre_hook(lambda module, _: calls.append(module))
    torch.cat(policy.logprobs(tangled_continuations(0))).sum().backward()
    assert len(calls) == 2 * runs


@pytest.mark.parametrize("seed", range(20))
def test_packs_hold_each_prefix_once_and_keep_to_the_budget(seed):
    sequences = [item.inputs for item in tangled_continuations(seed)]
    packs = split_into_packs(sequences, 30)
    assert sorted(index for indices in packs for index in indices) == list(range(len(sequences)))
    for indices in packs:
        members = [sequences[index] for index in indices]
        pack = Pack(members, DEVICE)
        assert [tuple(pack.ids[path].tolist()) for path in pack.paths] == members
        assert len(pack.ids) == len({member[: end + 1] for member in members for end in range(len(member))})
        assert len(pack.ids) <= 30 or len(members) == 1


def test_a_fallback_to_the_plain_path_is_announced(tiny_model, caplog):
    make_policy(tiny_model(PLAIN[0][0], **PLAIN[0][1]))
    assert "plain path: it is a gpt2 model" in caplog.text


def test_a_model_without_attention_samples_what_it_scores(tiny_model):
    name = tiny_model("mamba", num_attention_heads=None, num_key_value_heads=None, head_dim=None)
    settings = PolicySettings(name, dtype="float32", lora=Lora(targets=["in_proj"]))
    policy = load_policy(settings, DEVICE)
    for completion in sample(policy):
        expected = literal_logprobs(policy.model, completion.prompt_tokens, completion.tokens)
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.mark.parametrize("smallest", [1e-6, 0.0])
def test_gradients_are_right_for_any_gains_of_the_norms(tiny_model, smallest, tmp_path):
    base = AutoModelForCausalLM.from_pretrained(tiny_model("qwen3"))
    torch.manual_seed(0)
    for name, gain in base.named_parameters():
        if "norm" in name:
            gain.data.normal_()[0] = smallest
    base.save_pretrained(shutil.copytree(tiny_model("qwen3"), tmp_path / "model"))
    fast, literal = (make_policy(str(tmp_path / "model"), fast_path=flag) for flag in (True, False))
    batch = tangled_continuations(0)
    torch.cat(fast.logprobs(batch)).sum().backward()
    sum(literal_logprobs(literal.model, *item).sum() for item in batch).backward()
    assert_same_direction_and_size(take_gradient(fast), take_gradient(literal))


@pytest.mark.parametrize("sharpness", [0.1, 3.0, 100.0])
def test_the_head_is_exact_from_flat_to_certain_logits(sharpness, monkeypatch):
    monkeypatch.setattr(backend, "CPU_LOGITS_CHUNK", 20 * 16)
    torch.manual_seed(0)
    head, hidden = torch.randn(101, 8).requires_grad_(), (sharpness * torch.randn(20, 8)).requires_grad_()
    temperatures = torch.rand(20) + 0.5
    expected = (hidden.double() @ head.double().T / temperatures[:, None]).log_softmax(1)
    targets = torch.cat([expected[:10].argmax(1), torch.randint(101, (10,))])
    expected = expected[range(20), targets].float()
    actual = target_logprobs(hidden, head, targets, temperatures)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)
    gradients = (torch.autograd.grad(each.sum(), (hidden, head)) for each in (actual, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_packs_are_cut_between_groups_and_evenly_within_them():
    groups = [(prompt,) * 50 + (row,) * 20 for prompt in (10, 11, 12) for row in range(4)]
    assert split_into_packs(groups, 220) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]
    assert split_into_packs(groups[:4], 120) == [[0, 1], [2, 3]]


def test_a_model_too_large_to_pack_samples_the_same(tiny_model, monkeypatch):
    packed = sample(make_policy(tiny_model()))
    monkeypatch.setattr(linear, "MAX_PACKED_BYTES", 0)
    for one, other in zip(sample(make_policy(tiny_model())), packed, strict=True):
        assert one.logprobs == pytest.approx(other.logprobs, abs=2e-4)


@pytest.mark.parametrize("sequences", [2, 12])  # on either side of FEW_ROWS
def test_in_bf16_the_gradient_is_that_of_fp32_up_to_rounding(tiny_model, sequences):
    batch = [Continuation((1, 5, 6), tuple(range(7 + row, 27 + row))) for row in range(sequences)]
    gradients = []
    for policy in (make_policy(tiny_model(), dtype="bfloat16"), make_policy(tiny_model(), fast_path=False)):
        torch.cat(policy.logprobs(batch)).sum().backward()
        gradients.append(take_gradient(policy))
    assert (gradients[0] - gradients[1]).norm() < 0.1 * gradients[1].norm()
