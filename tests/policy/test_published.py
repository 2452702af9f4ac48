"""Models and adapters in the forms in which people publish them."""

import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import melrl
from melrl import MelrlError
from melrl.policy import plain
from melrl.policy.backend import Continuation, kv_shape
from melrl.policy.kinds import load_policy
from melrl.policy.settings import PolicySettings
from tests.support import DEVICE, literal_logprobs, make_policy, sample

TEXT = {"vocab_size": 104, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 16}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.1, "eos_token_id": 2}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 40}
LONG_ROPE |= {"short_factor": [1.0] * 8, "long_factor": [2.0**power for power in range(8)]}
TEMPLATE = "{% for m in messages %}{{ m.role }}={{ m.content }}<turn>{% endfor %}assistant="
ITEM = Continuation((1, 30, 31), (40, 41, 42))


def uneven(problem, text):
    return ord(text[:1] or " ") % 2


def train(name, new_tokens=5, steps=1, **settings):
    problems = [{"question": question, "answer": "1"} for question in ("2+2?", "Add 7 to 15.")]
    data = melrl.RolloutDataModule(
        problems,
        problems_per_step=2,
        group_size=6,
        max_new_tokens=new_tokens,
        reward=melrl.FunctionReward(uneven, require_finished=False),
        prompt=melrl.PromptFormat(instruction=""),
    )
    module = melrl.PolicyModule(name, melrl.GRPO(), dtype="float32", optimizer=melrl.Optimization(0.02), **settings)
    return module, melrl.Trainer(steps, default_root_dir="run", enable_progress_bar=False).fit(module, data)


def assert_trained_on_its_own_samples(run):
    assert run.metrics()["train/logprob_gap"].max() < 1e-4 and run.metrics()["train/grad_norm"].max() > 0


def save_adapter(base, folder="sft"):
    config = LoraConfig(r=2, target_modules=["v_proj", "down_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    (model := get_peft_model(base, config)).save_pretrained(folder)
    return model.to(DEVICE).eval()


def assert_same_logprobs(policy, model):
    ours = policy.logprobs([ITEM])[0]
    assert torch.allclose(ours, literal_logprobs(model, ITEM.prompt, ITEM.target), atol=1e-4)


@pytest.fixture(scope="module")
def with_tower(tiny_model, tmp_path_factory):
    def write(kind):
        if kind == "qwen3_5":
            linear = {f"linear_{key}": 8 for key in ("key_head_dim", "value_head_dim")}
            text = TEXT | linear | {"layer_types": ["linear_attention", "full_attention"]}
            vision = {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 4}
        else:
            text = TEXT | {"model_type": "mistral"}
            vision = {"model_type": "pixtral", "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}
        vision |= {"hidden_size": 16, "intermediate_size": 16}
        config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision)
        torch.manual_seed(0)
        folder = tmp_path_factory.mktemp(kind)
        transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
        AutoTokenizer.from_pretrained(tiny_model()).save_pretrained(folder)
        return str(folder)

    return write


@pytest.mark.parametrize("kind", ["qwen3_5", "mistral3"])
def test_adapters_pass_both_ways_on_a_model_with_a_vision_tower(with_tower, kind):
    name, published = with_tower(kind), transformers.AutoModelForImageTextToText
    theirs = save_adapter(published.from_pretrained(name))
    assert_same_logprobs(make_policy(name, adapter="sft", trained=0), theirs)
    module, run = train(name)
    assert_trained_on_its_own_samples(run)
    assert all("language_model" in key for key in module.policy.parameters)
    melrl.export(run.path, "out")
    assert_same_logprobs(module.policy, PeftModel.from_pretrained(published.from_pretrained(name), "out").to(DEVICE))


def test_what_was_trained_on_the_text_class_of_such_a_model_still_loads(with_tower):
    name = with_tower("qwen3_5")
    theirs = save_adapter(AutoModelForCausalLM.from_pretrained(name))
    policy = make_policy(name, adapter="sft", trained=0)
    assert_same_logprobs(policy, theirs)
    format_2 = {key: value for key, value in policy.state().items() if key not in ("architecture", "tokenizer")}
    assert_same_logprobs(load_policy(PolicySettings(name, "sft"), DEVICE, state=format_2), theirs)


@pytest.mark.parametrize("whole_tokenizer", [True, False])
def test_a_starting_adapter_brings_its_template_to_the_run_and_its_export(tiny_model, tmp_path, whole_tokenizer):
    name = tiny_model()
    save_adapter(AutoModelForCausalLM.from_pretrained(name))
    if whole_tokenizer:
        AutoTokenizer.from_pretrained(name).save_pretrained("sft")
    (tmp_path / "sft/chat_template.jinja").write_text(TEMPLATE)
    module, run = train(name, adapter="sft")
    assert module.policy.prompter.decode(module.policy.prompter.encode("x")).startswith("user=x")
    shutil.rmtree("sft")  # the run holds all that it needs
    melrl.export(run.path, "out")
    assert AutoTokenizer.from_pretrained("out").chat_template == TEMPLATE


def test_an_adapter_with_tokens_that_the_base_lacks_is_refused(tiny_model):
    save_adapter(AutoModelForCausalLM.from_pretrained(tiny_model()))
    tokenizer = AutoTokenizer.from_pretrained(tiny_model())
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained("sft")
    with pytest.raises(MelrlError, match="a tokenizer of 101 tokens"):
        make_policy(tiny_model(), adapter="sft")


@pytest.mark.parametrize(("new_tokens", "context"), [(4, 40), (36, 4096)])
def test_longrope_keeps_to_one_set_of_factors(new_tokens, context):
    name = melrl.testing.write_tiny_model("phi", "phi3", original_max_position_embeddings=40, rope_parameters=LONG_ROPE)
    module, run = train(name, new_tokens)
    assert_trained_on_its_own_samples(run)
    assert module.policy.context_length == context


@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        ("mixtral", {"output_router_logits": True, "num_local_experts": 2}),
        ("mamba", {"state_size": 4, "num_attention_heads": None}),
        ("falcon_h1", {"mamba_d_ssm": 32, "mamba_n_heads": 2, "mamba_d_state": 4, "mamba_chunk_size": 16}),
    ],
)
def test_default_settings_train(architecture, config):
    assert_trained_on_its_own_samples(train(melrl.testing.write_tiny_model("model", architecture, **config))[1])


def test_the_cache_is_sized_by_the_widest_layer():
    config = transformers.AutoConfig.for_model("gemma4_text", head_dim=16, global_head_dim=64)
    assert kv_shape(config)[2] == 64


def test_a_model_that_miscounts_padded_positions_is_refused_before_any_score():
    with pytest.raises(MelrlError, match=r"rounding explains .* this roberta model"):
        train(melrl.testing.write_tiny_model("model", "roberta", is_decoder=True))
    assert melrl.Run("run").metrics().empty


def test_a_gap_that_shows_only_in_long_rollouts_stops_the_run_before_its_update(tiny_model, monkeypatch):
    forward = plain.PlainDecoder._forward
    monkeypatch.setattr(
        plain.PlainDecoder, "_forward", lambda self, ids: forward(self, ids) * (1 + (self.real.shape[1] > 60))
    )
    with pytest.raises(MelrlError, match="from the trainer's, and rounding explains"):
        train(tiny_model(), 80, compute=melrl.Compute(fast_path=False))


def test_a_cache_that_fails_is_named(tiny_model, monkeypatch):
    monkeypatch.setattr(transformers.DynamicCache, "reorder_cache", lambda *_: 1 / 0)
    with pytest.raises(MelrlError, match=r"cannot sample from a llama.*ZeroDivisionError"):
        sample(make_policy(tiny_model(), fast_path=False))


class Keeping(melrl.Reward):
    def __init__(self, seen):
        self.seen = seen

    def grade(self, problems, completions):
        self.seen += completions
        return [melrl.Verdict(melrl.Status.WRONG, 0.0) for _ in completions]


def test_thinking_marks_come_from_the_tokenizer(tiny_model):
    shutil.copytree(tiny_model(), "model")
    tokenizer = AutoTokenizer.from_pretrained("model")
    tokenizer.response_template = {"fields": {"thinking": {"open": "((", "close": "))"}}}
    tokenizer.save_pretrained("model")
    seen = []
    data = melrl.RolloutDataModule(
        [{"question": "x", "answer": "1"}], problems_per_step=1, group_size=2, max_new_tokens=2, reward=Keeping(seen)
    )
    melrl.Trainer(1, enable_progress_bar=False).fit(melrl.PolicyModule("model", melrl.GRPO()), data)
    assert replace(seen[0], text="((5)) 6").reply == " 6"
