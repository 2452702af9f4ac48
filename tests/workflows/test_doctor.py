"""Each check passes here, and fails on a fault that is planted for it."""

import json
import os
from importlib import metadata

import pytest
import torch

from melrl.cli import main
from melrl.policy.fast import attention, decoder, step
from melrl.ranks import Ranks
from melrl.sampling.vllm import weights
from melrl.workflows.doctor import doctor, machine, trials
from tests.pretend_gpu import pretend_gpu
from tests.sampling.test_vllm_faults import program
from tests.support import slow

VLLM = os.environ.get("MELRL_TEST_VLLM")
pytestmark = pytest.mark.usefixtures("no_curves")


def check(name, devices=None, vllm=None):
    return tuple(doctor([name], devices, vllm)[0][1:])


def test_the_command_prints_only_its_result_and_fails_if_a_check_does(capsys, monkeypatch):
    assert main(["doctor", "--json", "versions", "resources", "ddp", "--devices=1", "fast-path", "sampler"]) == 0
    checks = json.loads(capsys.readouterr().out)["checks"]
    assert [each["status"] for each in checks] == ["passed"] * 4 + ["skipped"] and all(
        each["detail"] for each in checks
    )
    monkeypatch.setattr(
        metadata, "version", lambda name, real=metadata.version: "0.1" if name == "peft" else real(name)
    )
    assert main(["doctor", "versions"]) == 1
    assert capsys.readouterr().out.startswith("versions          failed   peft is at 0.1, and melrl needs >=")
    assert main(["doctor", "version"]) == 1 and "There are versions, devices" in capsys.readouterr().err


@pytest.mark.skipif(torch.cuda.is_available(), reason="torch sees a GPU")
@pytest.mark.parametrize(
    ("script", "status", "detail"),
    [
        ("echo 535.1", "failed", "lists GPUs with driver 535.1"),
        ("echo version mismatch; exit 18", "failed", "version mismatch"),
        ("echo No devices were found; exit 6", "skipped", "no GPU"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_a_failure(tmp_path, monkeypatch, script, status, detail):
    program(tmp_path, script).rename(tmp_path / "nvidia-smi")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert check("devices")[0] == status and detail in check("devices")[1]


@pytest.mark.skipif(
    torch.cuda.is_available() or not hasattr(torch.overrides, "redispatch_function"), reason="cannot pretend"
)
def test_on_a_pretend_gpu_the_checks_use_it_and_vllm_lacks_processors(tmp_path, monkeypatch):
    monkeypatch.setattr(machine.server, "processors", lambda: 1)
    with pretend_gpu() as gpu:
        outcomes = doctor(["devices", "resources", "fast-path"], None, str(program(tmp_path, "")))
    assert [each.status for each in outcomes] == ["passed", "failed", "passed"] and gpu.on_gpu > 1000
    assert "vLLM needs 3 processors" in outcomes[1].detail


@pytest.mark.parametrize("file", ["memory.max", "memory/memory.limit_in_bytes"])
def test_a_job_with_too_little_memory_fails(tmp_path, monkeypatch, file):
    (tmp_path / "memory").mkdir()
    (tmp_path / file).write_text("1000000000\n")
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    status, detail = check("resources")
    assert status == "failed" and "1.0 GB of memory" in detail


def wrong_scale(monkeypatch):
    monkeypatch.setattr(attention, "_attend", lambda *given, real=attention._attend: real(*given[:-1], 2 * given[-1]))


def wrong_positions(monkeypatch):
    def make_step(*given):
        made = step.make_step(*given)
        return made._replace(positions=made.positions + 1)

    monkeypatch.setattr(decoder, "make_step", make_step)


def lost_moments(monkeypatch):
    monkeypatch.setattr(torch.optim.AdamW, "load_state_dict", lambda self, state: None)


def wrong_codes(monkeypatch):
    from bitsandbytes import functional

    def quantize(weight, *given, real=functional.quantize_4bit, **options):
        return real(weight.flip(0), *given, **options)

    monkeypatch.setattr(functional, "quantize_4bit", quantize)


def miscompiled(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, mode: lambda *given: function(*given).roll(1, 1))


@pytest.mark.parametrize(
    ("name", "plant", "cause"),
    [
        ("fast-path", wrong_scale, "from transformers' own"),
        ("sampler", wrong_positions, "On the fast path, the sampler's"),
        ("compiled-decoder", miscompiled, "the sampler's log-probs"),
        ("4-bit", wrong_codes, "from the unquantised model's"),
        slow("mel-and-resume", lost_moments, "A resumed step ends"),
    ],
)
def test_a_planted_fault_fails_its_check(monkeypatch, name, plant, cause):
    plant(monkeypatch)
    status, detail = check(name)
    assert status == "failed" and cause in detail


@pytest.mark.slow
def test_the_longer_checks_pass(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")  # as an earlier run in this process leaves it
    names = ["mel-and-resume", "4-bit", "compiled-decoder", "ddp", "fsdp"]
    assert [each for each in doctor(names, max(2, torch.cuda.device_count()), None) if each.status != "passed"] == []


@pytest.mark.slow
def test_ranks_that_disagree_with_one_or_hang_fail(monkeypatch):
    monkeypatch.setattr(Ranks, "sum_gradients", lambda self, parameters: [each.grad.mul_(2) for each in parameters])
    assert check("ddp", 2) == ("failed", "The gradient's norm on 2 ranks is 50.0% from one rank's.")
    monkeypatch.setattr(trials, "RANKS_SECONDS", 0.5)
    assert "had not ended" in check("fsdp", 2)[1]


def test_a_vllm_that_does_not_start_or_is_not_there_fails(tmp_path):
    status, detail = check("vllm-adapter", vllm=str(program(tmp_path, "echo no driver; exit 1")))
    assert status == "failed" and "no driver" in detail
    assert check("vllm-all-weights", vllm="./nothing")[0] == "failed"


@pytest.mark.slow
@pytest.mark.skipif(not VLLM, reason="MELRL_TEST_VLLM names no vllm program")
def test_a_real_vllm_passes_and_fails_if_it_keeps_its_old_weights(monkeypatch):
    monkeypatch.setattr(weights, "_reload", lambda server, path, real=weights._reload: real(server, server.model))
    adapter, all_weights = doctor(["vllm-adapter", "vllm-all-weights"], None, VLLM)
    assert adapter.status == "passed"
    assert all_weights.status == "failed" and "The weights did not arrive" in all_weights.detail
