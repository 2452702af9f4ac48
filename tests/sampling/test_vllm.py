"""Against a real vLLM server, whose program MELRL_TEST_VLLM names."""

import asyncio
import json
import math
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import torch
import yaml

import melrl
from melrl.policy.saving import save_gathered
from melrl.ranks import Ranks
from melrl.sampling.base import Request, SamplerContext, Sampling
from melrl.sampling.builtin import LocalSampler
from melrl.sampling.vllm import weights
from melrl.testing import write_tiny_model
from melrl.training.checkpoints import saved_steps
from tests.support import (
    SELF_TAUGHT,
    TOY_CHARACTERS,
    ToyGame,
    actor_for,
    assert_all_exit,
    fit_on_ranks,
    literal_logprobs,
    make_policy,
    nudge,
    toy_config,
)

PROGRAM = os.environ.get("MELRL_TEST_VLLM")
ROOT = Path(__file__).parents[2]
PATIENCE = 400
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not PROGRAM, reason="MELRL_TEST_VLLM names no vllm program")]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its folder asks for sampling defaults that must not apply."""
    folder = Path(write_tiny_model(tmp_path_factory.mktemp("model"), characters=TOY_CHARACTERS, head_dim=32))
    skewed = {"do_sample": True, "top_k": 2, "repetition_penalty": 1.5, "max_new_tokens": 2, "eos_token_id": 2}
    (folder / "generation_config.json").write_text(json.dumps(skewed))
    return str(folder)


@pytest.fixture(scope="module")
def toy(model, tmp_path_factory):
    """The toy config, with a system prompt that fills two of the server's cache blocks."""
    path = toy_config(tmp_path_factory.mktemp("toy"), model, accelerator="cpu")
    config = yaml.safe_load(path.read_text())
    config["data"] |= {"prompt": {"system": "a b.ab " * 40}, "temperature": 0.7}
    config["model"]["optimizer"] = {"learning_rate": 0.01}
    path.write_text(yaml.safe_dump(config))
    return path


def wait_for(condition, process):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert process.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.1)


def adapters(url):
    with suppress(OSError), urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/v1/models") as r:
        return [each["root"] for each in json.load(r)["data"] if each["parent"]]


@contextmanager
def running(command, **options):
    with subprocess.Popen(command, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def url(model, tmp_path_factory):
    """A server that is started by the command in the docs, with a hub name, on a node that has no internet."""
    cache, commit = tmp_path_factory.mktemp("hub"), "0" * 40
    shutil.copytree(model, cache / "models--tests--tiny/snapshots" / commit)
    (cache / "models--tests--tiny/refs").mkdir()
    (cache / "models--tests--tiny/refs/main").write_text(commit)
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(cache)}
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    documented = re.search(r"^VLLM_SERVER_DEV_MODE=.*?[^\\]$", (ROOT / "docs/vllm.md").read_text(), re.M | re.S)[0]
    command = re.sub(r"vllm serve \S+", f"{shlex.quote(PROGRAM)} serve tests/tiny --port {port}", documented)
    with running(f"{command} --dtype float32", shell=True, stdout=subprocess.DEVNULL, env=offline) as process:
        wait_for(lambda: adapters(f"http://127.0.0.1:{port}") is not None, process)
        yield f"http://127.0.0.1:{port}"


@pytest.fixture
def sampler(model, url):
    sampler = melrl.VLLM(url)
    sampler.check()
    sampler.start(make_policy(model), SamplerContext(Ranks()))
    sampler.sync()
    yield sampler
    sampler.stop()


def rows(policy, count, system="a b.ab " * 40):
    prompts = [policy.prompter.encode(f"{system}{'ab' * size}") for size in range(12)]
    return [Request(prompt, (place, each)) for place, prompt in enumerate(prompts) for each in range(count)]


def largest_gap(policy, completions, temperature):
    gaps = (
        literal_logprobs(policy.model, c.prompt_tokens, c.tokens, temperature).cpu() - torch.tensor(c.logprobs)
        for c in completions
    )
    return max(gap.abs().max().item() for gap in gaps)


def test_the_trainer_scores_every_turn_as_the_server_did_and_a_slow_episode_holds_up_no_other(sampler):
    made, steps = [], []

    class Patient(ToyGame):
        async def step(self, reply):
            made.append(self)
            while made[0] is self and max(map(made.count, made)) < 3:  # until another has reached its third turn
                await asyncio.sleep(0.01)
            steps.append(self)
            return "b " * (1 + len(reply) % 3)

    actor = actor_for(sampler.policy, sampler, environment=Patient, max_turns=3, tokens=60, step_timeout=120)
    played = actor.attempt([melrl.Problem("p", "a b.ab " * 40, "")])[0].completions
    assert steps[0] is not made[0] and max(each.turns for each in played) == 3
    for each in played:
        gap = literal_logprobs(sampler.policy.model, each.prompt_tokens, each.tokens).cpu() - torch.tensor(
            each.logprobs
        )
        assert gap[torch.tensor(each.mask)].abs().max() < 1e-3


@pytest.mark.parametrize("stop", [(), ("b", " ."), ("1", "2", "3", "4", "ab", "..")])
def test_greedy_completions_equal_the_built_in_samplers(sampler, stop):
    ends = set()
    for seed in range(3):
        nudge(sampler.policy, 0.1, seed)
        sampler.sync()
        requests, sampling = rows(sampler.policy, 1, "b." * seed), Sampling(12, 0.0, stop)
        ours, theirs = (
            each.sample(requests, sampling, lambda _: None) for each in (LocalSampler(sampler.policy), sampler)
        )
        assert [(c.tokens, c.text, c.finished) for c in theirs] == [(c.tokens, c.text, c.finished) for c in ours]
        ends |= {c.finished for c in theirs}
    assert ends == {True, False}


@pytest.mark.parametrize(("top_p", "top_k"), [(0.6, None), (1.0, 3), (0.7, 4)])
def test_top_p_and_top_k_mean_what_they_do_on_the_built_in_sampler(sampler, top_p, top_k):
    requests = [Request(rows(sampler.policy, 1)[0].prompt, (seed,)) for seed in range(100)]
    ours, theirs = (
        {c.tokens[0]: c.logprobs[0] for c in each.sample(requests, Sampling(1, 1.5, (), top_p, top_k), lambda _: None)}
        for each in (LocalSampler(sampler.policy), sampler)
    )
    assert theirs == pytest.approx(ours, abs=1e-4)
    assert len(ours) > 1 and sum(map(math.exp, ours.values())) == pytest.approx(1)


def test_rows_have_their_own_seeds_and_log_probs_at_the_temperature_with_no_default_of_the_folder(sampler):
    requests, sampling = rows(sampler.policy, 8), Sampling(16, 0.7)
    completions = sampler.sample(requests, sampling, lambda _: None)
    assert largest_gap(sampler.policy, completions, 0.7) < 1e-4
    assert len({c.tokens for c in completions[:8]}) > 5
    assert sampler.sample(requests[5:6], sampling, lambda _: None)[0].tokens == completions[5].tokens
    stop_ids = sampler.policy.prompter.stop_ids
    assert {c.tokens[-1] for c in completions if c.finished} == stop_ids == {2, 3}
    assert all(len(c.tokens) == 16 for c in completions if not c.finished)
    assert all(math.isnan(c.entropy) and stop_ids.isdisjoint(c.tokens[:-1]) for c in completions)


@pytest.mark.parametrize("objective", ["GRPO", "MEL"])
def test_training_and_a_resume_sample_from_the_current_weights(fit, url, objective):
    settings = {"model__sampler__url": url, "model__objective": objective}
    whole = fit("whole", **settings)
    metrics = whole.metrics().loc[1:]
    assert (metrics["train/logprob_gap"] < 1e-3).all()
    assert (metrics["train/grad_norm"] > 0).sum() >= 3
    assert (metrics["time/sync"] > 0).all()
    assert metrics["train/entropy"].isna().all()
    assert metrics["train/sampler_ratio_clipped"].max() == 0
    assert objective == "GRPO" or metrics["mel/kept"].sum() > 0
    fit(trainer__max_steps=3, **settings)
    assert fit(ckpt_path="last", **settings).records("rollouts").equals(whole.records("rollouts"))
    assert adapters(url) == list(whole.path.glob(".melrl-weights*")) == []
    assert "Policy Entropy" not in (melrl.compare(whole, "report") and Path("report/report.html").read_text())


def test_with_overlap_it_learns_and_a_killed_run_resumes_to_the_same_rollouts(toy, fit, url):
    settings = {"model.sampler.url": url, "model.sampler.overlap": True, "model.objective": "GRPO"}
    settings |= {"trainer.max_steps": 12, "data.validation": [], "data.prompt.system": "a", "data.group_size": 12}
    settings |= {"model.lora.rank": 16, "model.lora.alpha": 32, "model.optimizer.learning_rate": 0.001}
    whole = fit("whole", **settings)
    metrics = whole.metrics().loc[1:]
    assert metrics["train/policy_lag"].tolist() == [0] + [1] * 11
    assert metrics["train/reward"].tail(3).mean() > metrics["train/reward"].head(3).mean() + 0.2
    command = [sys.executable, "-m", "melrl", "fit", "--config=whole/config.yaml", "--trainer.default_root_dir=run"]
    with running(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, stderr=subprocess.DEVNULL) as process:
        wait_for(Path("run/checkpoints/step-000004.ckpt").exists, process)
    assert max(saved_steps(Path("run"))) < 12
    assert fit(ckpt_path="last", **settings).records("rollouts").equals(whole.records("rollouts"))


@pytest.mark.parametrize("name", ["SDPO", "Distillation", "CISPO"])
def test_an_objective_with_a_teacher_or_a_capped_ratio_trains_on_current_samples(fit, url, tiny_model, name):
    teacher = {"class_path": name, "init_args": {"teacher": tiny_model(characters=TOY_CHARACTERS, seed=1)}}
    objective = {"SDPO": SELF_TAUGHT, "Distillation": teacher}.get(name, name)
    metrics = fit(model__sampler__url=url, model__objective=objective, trainer__max_steps=3).metrics().loc[1:]
    assert (metrics.loc[:2, "train/grad_norm"] > 0).all()  # so the later steps sample from changed weights
    assert (metrics["train/logprob_gap"] < 1e-3).all()


def test_a_probe_samples_from_its_checkpoints_weights(toy, fit, url):
    run = fit(model__sampler__url=url)
    checkpoint = next(run.path.glob("checkpoints/step-000004*"))
    settings = {"model.sampler": "VLLM", "model.sampler.url": url}
    found = melrl.probe(toy, "probe", problems=3, ckpt_path=checkpoint, overrides=settings).summary
    written = fit(ckpt_path="last", model__sampler__url=url, trainer__max_steps=5).metrics().loc[5]
    assert found["counts"]["lessons"] == written["mel/written"] > 0
    assert found["counts"]["right"] / found["counts"]["rollouts"] == pytest.approx(written["train/reward"])
    assert adapters(url) == []


def test_the_gap_is_logged_at_a_step_with_nothing_to_learn(fit, url):
    run = fit(model__sampler__url=url, model__objective="RFT", trainer__max_steps=2, data__validation=[])
    assert (run.metrics()["train/logprob_gap"] < 1e-3).all()


def test_without_the_version_a_stale_cache_stops_the_run(fit, url, monkeypatch):
    monkeypatch.setattr(weights, "new_version", lambda: "always-the-same")
    with pytest.raises(melrl.MelrlError, match="rounding explains"):
        fit(model__sampler__url=url, model__objective="GRPO")


def test_adapter_keys_that_vllm_ignores_stop_the_run(fit, url, monkeypatch):
    from safetensors.torch import load_file, save_file

    def save_under_other_names(policy, folder):
        policy.model.save_pretrained(folder)
        path = folder / "adapter_model.safetensors"
        save_file({name.replace("layers.1.", "layers.7."): w for name, w in load_file(path).items()}, path)

    monkeypatch.setattr(weights, "save_weights", save_under_other_names)
    with pytest.raises(melrl.MelrlError, match="The weights did not arrive"):
        fit(model__sampler__url=url)


ALL = {"model.lora": None, "model.optimizer.learning_rate": 0.001}


def test_all_weights_arrive_at_every_step_sharded_or_not_and_the_server_is_left_on_its_base(toy, fit, url):
    settings = ALL | {"model.sampler.url": url, "model.objective.base.kl_weight": 0.1}
    fit(trainer__max_steps=2, **settings)
    one = fit(ckpt_path="last", **settings)
    sharded = {"trainer.strategy": "fsdp", "model.sampler.url": url, "trainer.default_root_dir": "two"}
    fit_on_ranks(2, toy, [settings | sharded, sharded | {"trainer.default_root_dir": "adapter"}])
    for run in (one, melrl.Run("two"), melrl.Run("adapter")):
        assert (run.metrics()["train/logprob_gap"].loc[1:] < 1e-3).all()
        assert (run.metrics()["train/grad_norm"] > 0).sum() >= 3
        assert not list(run.path.glob(".melrl-weights*"))
    assert one.records("rollouts").equals(melrl.Run("two").records("rollouts"))


def test_a_partial_reload_stops_the_run(fit, url, monkeypatch):
    def save_one_layer_less(policy, tensors, folder):
        save_gathered(policy, {name: each for name, each in tensors.items() if "layers.1." not in name}, folder)

    monkeypatch.setattr(weights, "save_gathered", save_one_layer_less)
    with pytest.raises(melrl.MelrlError, match="The weights did not arrive"):
        fit(model__sampler__url=url, **ALL)


def test_a_run_notices_that_another_has_replaced_the_servers_weights(sampler, model, url):
    other = melrl.VLLM(url)
    other.check(all_weights=True)
    other.start(make_policy(model, lora=None), SamplerContext(Ranks()))
    try:
        other.sync()
        with pytest.raises(melrl.MelrlError, match="needs a server to itself"):
            sampler.sample(rows(sampler.policy, 1), Sampling(2, 1.0), lambda _: None)
    finally:
        other.stop()


def test_a_reproduce_config_runs_scaled_down_on_two_engines_that_sleep(tiny_model, toy, monkeypatch):
    data = yaml.safe_load(toy.read_text())["data"]
    job = {f"data.{key}": data[key] for key in data if key not in ("temperature", "prompt")} | {
        "config": "reproduce-14b",
        "model.name": tiny_model("qwen3", characters=TOY_CHARACTERS, head_dim=32, dtype="bfloat16"),
        "model.objective.analyst.max_tokens": 8,
        "model.optimizer.learning_rate": 0.003,  # so that an engine with stale weights would show
        "model.sampler.arguments": "-dp 2 --dtype float32",  # the CPU build lacks kernels for bf16
        "model.sampler.sleep": True,
        "trainer.max_steps": 2,
        "trainer.default_root_dir": "run",
    }
    monkeypatch.setenv("PATH", f"{Path(PROGRAM).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("VLLM_CPU_SIM_MULTI_NUMA", "0")  # with any value, engines may share a NUMA node
    fit_on_ranks(2, None, [job])
    metrics, log = melrl.Run("run").metrics().loc[1:], Path("run/vllm.log").read_text()
    assert (metrics["train/grad_norm"] > 0).all() and (metrics["train/logprob_gap"] < 0.05).all()
    assert all(sign in log for sign in ("ApiServer_1", "EngineCore_DP1", "tags: ['weights']", "tags: ['kv_cache']"))
    assert len(list(Path("run").glob("checkpoints/step-000002.ckpt/*.distcp"))) == 2


@contextmanager
def launch(toy, *flags):
    command = [sys.executable, "-m", "melrl", "fit", f"--config={toy}", "--trainer.default_root_dir=run", *flags]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    with open("log", "w") as log, running([*command, "--ckpt_path=last"], env=environment, stderr=log) as process:
        yield process


def has_step(step):
    return Path("run/run.json").exists() and step in melrl.Run("run").metrics().index


def test_two_ranks_equal_one_and_a_resume_unloads_what_a_kill_left(toy, fit, url):
    with launch(toy, f"--model.sampler.url={url}", "--trainer.devices=2", "--trainer.max_steps=99") as process:
        wait_for(lambda: has_step(2) and adapters(url), process)
    assert len(list(Path("run").glob(".melrl-weights*/*"))) <= 1
    two = melrl.Run("run").records("rollouts").query("step <= 2")
    assert (melrl.Run("run").metrics()["train/logprob_gap"].loc[1:] < 1e-3).all()
    fit(ckpt_path="last", model__sampler__url=url, trainer__max_steps=6)
    assert adapters(url) == []
    assert fit("one", model__sampler__url=url, trainer__max_steps=2).records("rollouts").equals(two)


def servers_of(process):
    family = psutil.Process(process.pid).children(recursive=True)
    (tether,) = [child for child in family if any(word.endswith("tether.py") for word in child.cmdline())]
    return tether.children(recursive=True)


def test_a_run_starts_its_own_private_server_reports_its_death_and_takes_it_along_when_killed(toy):
    flags = ("--config=vllm", f"--model.sampler.command={PROGRAM}", "--trainer.max_steps=999")
    with launch(toy, *flags, "--model.sampler.sleep=true", "--trainer.devices=2") as process:
        wait_for(lambda: has_step(3), process)
        servers = servers_of(process)
        listening = [c.laddr.ip for each in servers for c in each.net_connections() if c.status == psutil.CONN_LISTEN]
        assert set(listening) <= {"127.0.0.1"}  # its workers' rendezvous
        assert not [each for each in servers[0].net_connections() if each.status == psutil.CONN_LISTEN]  # the routes
        servers[0].kill()
        assert process.wait(PATIENCE) == 1
        assert_all_exit(servers)
    log, metrics = Path("log").read_text(), melrl.Run("run").metrics()
    assert "The end of run/vllm.log" in log
    assert "Traceback" not in log.partition("The end of")[0]
    assert max(saved_steps(Path("run"))) == metrics.index[-1]
    assert (metrics["train/logprob_gap"].loc[1:] < 1e-3).all()

    with launch(toy, *flags) as process:
        wait_for(lambda: has_step(metrics.index[-1] + 1), process)
        servers = servers_of(process)
        process.kill()
        assert_all_exit(servers)

    started = Path("run/vllm.log").read_text()
    melrl.export("run", "adapter")
    assert isinstance(melrl.load("run").ask("ab"), str)
    assert melrl.compare("run").text()
    assert Path("run/vllm.log").read_text() == started
