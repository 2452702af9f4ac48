"""What makes the fast path right and fast on a GPU, by counts and comparisons that a CPU can make."""

import random
import shutil
import weakref
from collections import Counter
from functools import partial

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from melrl.engine.actor import PolicyActor
from melrl.engine.tasks import Task
from melrl.errors import MelrlError
from melrl.objectives import GuidedAnalyst
from melrl.objectives.mel.experience import MetaExperience
from melrl.policy.backend import Continuation
from melrl.policy.fast import stack
from melrl.records import Problem
from melrl.sampling.base import Request, Sampling
from melrl.sampling.builtin import LocalSampler
from tests.support import literal_logprobs, make_policy, nudge, sample

FEW = "abcdefghijklmnop"  # rows end at very different lengths
TEXTS = ["a" * length + "b" for length in (3, 11, 1, 7, 3, 14, 5)]


def tokens_fed(policy):
    fed = []
    policy.model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: fed.append(inputs[0].numel()))
    return fed


@torch.no_grad()
def assert_scored_as_sampled(policy, completions):
    for completion in completions:
        expected = literal_logprobs(policy.model, completion.prompt_tokens, completion.tokens)
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=2e-4)


def test_in_bf16_large_query_and_key_biases_leave_no_gap(tiny_model, tmp_path):
    name = tiny_model("qwen2")
    base = AutoModelForCausalLM.from_pretrained(name)
    torch.manual_seed(0)
    for layer in base.model.layers:
        for projection in (layer.self_attn.q_proj, layer.self_attn.k_proj):
            projection.bias.data.view(-1, 2, layer.self_attn.head_dim // 2)[..., -2:].normal_(std=100)
    base.save_pretrained(shutil.copytree(name, tmp_path / "model"))
    policy = make_policy(str(tmp_path / "model"), dtype="bfloat16")
    completions = sample(policy, count=8, tokens=24)
    scored = torch.cat(policy.logprobs([Continuation(c.prompt_tokens, c.tokens) for c in completions])).cpu()
    assert (scored - torch.tensor([value for c in completions for value in c.logprobs])).abs().mean() < 0.05


class Launches(TorchDispatchMode):
    """Counts operators. A view launches nothing, and a GPU runs `rms_norm` as one kernel."""

    def __init__(self):
        super().__init__()
        self.seen = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen[str(operator)] += not operator.is_view and "_unsafe_view" not in str(operator)
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@torch.no_grad()
def test_a_token_takes_at_most_55_operators_a_layer(tiny_model, architecture, dtype, monkeypatch):
    monkeypatch.setattr(stack, "rms_norm", lambda inputs, *_, **__: inputs.clone())
    monkeypatch.setattr(stack, "can_pack", lambda _: False)
    counts = []
    for layers in (2, 3):
        policy = make_policy(tiny_model(architecture, num_hidden_layers=layers), dtype=dtype)
        prompts = [(1, 5, 6)] * 3 + [(1, 7)] * 2
        decoder = policy.decoder(prompts, 8)
        decoder.admit(prompts)
        with Launches() as launches:
            decoder.advance(list(range(5)), [9] * 5)
        counts.append(launches.seen)
    assert 20 < counts[1].total() - counts[0].total() <= 55, counts[1] - counts[0]


def test_a_steps_generations_share_one_block_which_the_update_frees(tiny_model):
    policy = make_policy(tiny_model(), kv_cache_gb=2**-10)
    many = [(1, 4 + index % 90, 4 + index // 90) for index in range(1000) for _ in range(8)]
    block = weakref.ref(policy.decoder(many, 32).block.memory)
    assert block().nbytes == 2**20
    sample(policy, tokens=5)
    nudge(policy, 0.01)
    with torch.no_grad():
        policy.logprobs([Continuation((1, 5), (6,))])
    assert policy.decoder([(1, 5)], 3).block.memory is block()
    policy.logprobs([Continuation((1, 5), (6,))])
    assert block() is None


def test_a_budget_above_the_devices_memory_is_only_a_limit(tiny_model):
    assert sample(make_policy(tiny_model(), kv_cache_gb=1e4)) == sample(make_policy(tiny_model()))


class AttentionShapes(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.scaled_dot_product_attention:
            self.seen.add((args[0].shape, args[1].shape))
        return function(*args, **kwargs or {})


@torch.no_grad()
def test_the_update_attends_at_few_shapes(tiny_model):
    policy, chance = make_policy(tiny_model()), random.Random(0)
    batch = [
        Continuation((1, 4 + length % 7) * 10, tuple(chance.choices(range(4, 90), k=length)))
        for length in range(100, 500, 3)
    ]
    with AttentionShapes() as shapes:
        for micro_batch in policy.micro_batches(batch):
            policy.logprobs(micro_batch)
    assert 0 < len(shapes.seen) <= 12 < len(batch) / 10


def test_the_guided_analyst_reads_its_prompt_once(tiny_model):
    policy = make_policy(tiny_model(characters="ab .\n"))
    analyst = GuidedAnalyst("{question}{wrong}{right}", 6, ("a:", "bb:", "aba:"))
    actor = PolicyActor(policy, LocalSampler(policy), {"": Task(None, "")}, (0,), 1, 2, 8, 1.0)
    pairs = [MetaExperience(Problem(str(n), "a" * n + "b", "a"), "a " * 100, "b " * 100) for n in range(40)]
    fed = tokens_fed(policy)
    assert any(each.sample for each in analyst.analyse(pairs, actor))
    assert sum(fed) - actor.generated_tokens < 1.05 * sum(len(analyst.context(pair, actor)) for pair in pairs)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kilobytes", [100, 4000])
def test_continuing_from_what_the_cache_holds_changes_no_logprob(tiny_model, seed, kilobytes):
    policy = make_policy(tiny_model(characters=FEW), kv_cache_gb=kilobytes / 2**20, micro_batch_tokens=24)
    chance, completions = random.Random(seed), sample(policy, TEXTS, count=2)
    for _ in range(3):
        wholes = [c.prompt_tokens + c.tokens for c in chance.choices(completions, k=9)]
        prompts = [whole[: len(whole) - chance.randrange(4)] + (5,) * chance.randrange(3) for whole in wholes]
        requests = [Request(prompt, (seed, index)) for index, prompt in enumerate(prompts)]
        completions = LocalSampler(policy).sample(requests, Sampling(chance.randint(1, 12), 1.0))
        assert_scored_as_sampled(policy, completions)


def test_nothing_is_reused_from_a_generation_that_was_cut_short(tiny_model):
    policy = make_policy(tiny_model())
    failing = policy.model.get_input_embeddings().register_forward_pre_hook(lambda *_: 1 / 0)
    with failing, pytest.raises(ZeroDivisionError):
        sample(policy)
    assert_scored_as_sampled(policy, sample(policy))


# Inductor imports torch.utils.mkldnn, which uses what torch itself has deprecated.
@pytest.mark.filterwarnings("ignore:`torch.jit.script_method` is deprecated:DeprecationWarning")
@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_the_step_compiles_once_and_whole_as_rows_come_and_go(tiny_model, backend, monkeypatch):
    graphs, name = [], tiny_model("qwen3", characters=FEW)

    def counting(graph, inputs):
        graphs.append(graph)
        return graph.forward if backend == "eager" else torch._inductor.compile(graph, inputs)

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counting, fullgraph=True))
    policy = make_policy(name, kv_cache_gb=200 / 2**20, compile_decoder=True)
    for _ in range(2):
        completions = sample(policy, TEXTS, count=4, tokens=20)
        assert len({len(completion.tokens) for completion in completions}) > 5
        assert_scored_as_sampled(policy, completions)
        nudge(policy, 0.01)
    assert len(graphs) == 1


def test_compiling_the_plain_path_is_refused(tiny_model):
    with pytest.raises(MelrlError, match="compile_decoder needs the fast path"):
        make_policy(tiny_model(), fast_path=False, compile_decoder=True)
