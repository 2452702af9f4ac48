import shlex

import pytest
from transformers import Qwen3Config

from melrl.cli import main
from melrl.workflows.plan import plan
from tests.support import ONE_STEP, last_checkpoint, slow

# The shapes in Qwen3's config files: width, MLP, layers, heads, tied. Then the counts of weights that they give.
QWEN3 = {4: (2560, 9728, 36, 32, True), 8: (4096, 12288, 36, 32, False), 14: (5120, 17408, 40, 40, False)}
BILLIONS = {4: 4.02, 8: 8.19, 14: 14.77}


def qwen3(size):
    """A folder with a config and no weights."""
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "tie_word_embeddings")
    shape = dict(zip(names, QWEN3[size], strict=True))
    Qwen3Config(vocab_size=151936, num_key_value_heads=8, head_dim=128, **shape).save_pretrained("qwen")
    return "--model.name=qwen"


@pytest.mark.parametrize("size", [slow(4), slow(8), 14])
def test_each_reproduce_config_fits_8_gpus_of_80_gb(size, capsys):
    arguments = [f"--config=reproduce-{size}b", qwen3(size)]
    job = plan(arguments, 80, 512).job
    assert job.model.weights / 1e9 == pytest.approx(BILLIONS[size], abs=0.01)
    assert (job.ranks, job.parts()["optimiser"].update) == (8, job.model.weights)
    assert (job.engines * job.server_gpus, job.host_bytes()) == (8, 2 * job.model.weights)
    assert job.cached_rows() >= 50
    assert main(["plan", *arguments]) == 0
    text = capsys.readouterr().out
    assert all(
        part in text for part in ("8 GPUs of 80 GB", "gradients", "reference", "cache", "Disk:", "Host", "It fits")
    )


@pytest.mark.parametrize(
    ("size", "flags", "remedy"),
    [
        (14, ["--config=reproduce-14b", "--trainer.strategy=ddp"], "--trainer.strategy=fsdp"),
        (14, ["--config=reproduce-14b", "--trainer.devices=2"], "--trainer.devices="),
        (14, ["--config=reproduce-14b", "--model.compute.gradient_checkpointing=false"], "gradient_checkpointing=true"),
        (4, ["--config=reproduce-4b", "--model.sampler.sleep=false"], "--model.sampler.sleep=true"),
        (14, ["--config=paper-14b", "--model.compute.kv_cache_gb=70", "--model.lora.rank=256"], "kv_cache_gb="),
    ],
)
def test_a_job_that_does_not_fit_is_given_flags_with_which_it_does(size, flags, remedy):
    arguments = [*flags, qwen3(size)]
    text = plan(arguments, 80, 512).text()
    assert "It does not fit" in text
    assert remedy in text.splitlines()[-1]
    assert "It fits" in plan([*arguments, *shlex.split(text.splitlines()[-1])], 80, 512).text()


@pytest.mark.parametrize(("sizes", "engines"), [("-tp 1", "8 x 1"), ("--pipeline-parallel-size=2 -tp 2", "2 x 4")])
def test_the_engines_are_those_that_would_be_started(sizes, engines):
    arguments = ["--config=paper-4b", "--config=vllm", qwen3(4), f"--model.sampler.arguments={sizes}"]
    planned = plan([*arguments, "--trainer.devices=8"], 80, 512)
    assert f"vLLM: {engines} GPUs" in planned.text()
    assert planned.job.host_bytes() == int(engines[0]) * 2 * planned.job.model.weights  # an adapter's base, asleep


def test_the_one_gpu_configs_cache_grows_with_the_gpu():
    small, large = (plan(["--config=one-gpu", qwen3(4)], size, 512).job for size in (24, 80))
    assert not small.excess() and not large.excess()
    assert large.parts()["cache"].sampling > 3 * small.parts()["cache"].sampling > 3 * 12 * 2**30


def test_a_job_that_no_flag_helps_says_so():
    assert "Choose a smaller model" in plan(["--config=reproduce-14b", qwen3(14)], 2, 512).text()


def test_the_planned_weights_are_those_of_the_run(finished, fit):
    for run in (finished, fit(**ONE_STEP, model__lora=None)):
        trained = sum(weight.numel() for weight in last_checkpoint(run.path)["state_dict"].values())
        assert plan([f"--config={run.path}/config.yaml"], None, 8).job.trained == trained


@pytest.mark.parametrize(("flag", "held"), [("--model.objective.base.kl_weight=0.1", 0.25), ("--seed_everything=1", 0)])
def test_a_reference_is_planned_for_a_kl_term(flag, held):
    job = plan(["--config=reproduce-4b", qwen3(4), flag], 80, 512).job
    assert job.parts()["reference"].update == held * job.model.weights


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--device_gb=nan", "--device_gb must be positive"),
        ("--prompt_tokens=0", "--prompt_tokens must be at least 1"),
        ("--model.name=./nothing", "Cannot load the model"),
        ("--model.quantization=4bit", "take no gradient"),
        ("--model.sampler.arguments=-tp 3", "vLLM has 8 GPUs"),
        ("--trainer.devises=4", "Did you mean trainer.devices?"),
    ],
)
def test_a_mistake_is_named(flag, cause, capsys):
    assert main(["plan", "--config=reproduce-4b", qwen3(4), flag]) == 1
    assert cause in capsys.readouterr().err
