"""Sampling the next step during the update, against the stub server. test_vllm.py has a real one."""

import os
import signal
import threading

import pytest
import torch

import melrl
from melrl import MelrlError
from melrl.engine.overlap import Ahead
from melrl.records import Completion, Status
from melrl.training.checkpoints import saved_steps
from tests.sampling.test_vllm_faults import is_rollout, stub, train  # noqa: F401
from tests.support import EPISODES, assert_same_run, fit_on_ranks, last_adapter, slow

# ruff: noqa: F811
OVERLAP = {"model__sampler__overlap": True, "trainer__max_steps": 4, "model__optimizer__learning_rate": 0.01}


def even(completions, **_):
    """Half of a group, whatever it wrote, so that every step has a gradient."""
    return [index % 2 for index in range(len(completions))]


def after(step):
    return lambda route, body: is_rollout(route, body) and step in melrl.Run("run").metrics().index


def test_a_step_is_sampled_during_the_update_before_it_and_validation_from_the_latest_weights(train, stub, monkeypatch):
    asked = threading.Event()

    def wait_for_a_request(*_):
        assert asked.wait(60)

    monkeypatch.setattr(melrl.PolicyModule, "on_train_batch_start", lambda *_: asked.clear())
    monkeypatch.setattr(melrl.PolicyModule, "on_before_backward", wait_for_a_request)
    stub.fault = lambda route, body: asked.set() if is_rollout(route, body) else None
    settings = {
        "data__validation": [{"path": "arithmetic", "limit": 1}],
        "data__evaluation__samples": 0,
        "trainer__val_check_interval": 2,
    }
    settings |= {"data__group_size": 8, "data__reward": "tests.sampling.test_overlap.even"}
    metrics = train(**OVERLAP | settings).metrics()
    assert metrics["train/policy_lag"].dropna().tolist() == [0, 1, 1, 1]
    assert metrics["train/grad_norm"].dropna().min() > 0
    assert metrics["train/logprob_gap"][1] < 1e-4 < 1e-2 < metrics["train/logprob_gap"][3]  # and the run goes on
    loaded = [body["lora_name"] for route, body, _ in stub.seen if route == "/v1/load_lora_adapter"]
    used = [(loaded.index(b["model"]), b["temperature"]) for route, b, _ in stub.seen if is_rollout(route, b)]
    assert [updates for updates, temperature in used if temperature][::16] == [0, 0, 1, 2, 3]
    assert [updates for updates, temperature in used if not temperature] == [0, 2, 4]


@pytest.mark.parametrize(
    ("failure", "settings"),
    [
        ("server", {}),
        slow("signal", {"data__train": {"class_path": "tests.support.Lengths"}, **EPISODES}),
        slow("signal", {"data__revisit": 0.5, "model__lora": None}),
        slow("server", {"model__optimizer__passes": 2, "trainer__checkpoints__every": 1}),
    ],
)
def test_a_run_that_stops_while_sampling_ahead_resumes_bit_for_bit(train, stub, failure, settings):
    def fault(route, body):
        if after(2)(route, body):
            stub.fault = lambda route, body: 500 if failure == "server" and is_rollout(route, body) else None
            return 500 if failure == "server" else os.kill(os.getpid(), signal.SIGTERM)
        return None

    settings = OVERLAP | {"trainer__checkpoints__every": 10} | settings
    whole = train(folder="whole", **settings)
    stub.fault = fault
    with pytest.raises(MelrlError if failure == "server" else SystemExit):
        train(**settings)
    assert max(saved_steps(melrl.Run("run").path)) in (2, 2 + (failure == "signal"))
    assert not [each for each in threading.enumerate() if each.name.startswith("melrl-overlap")]
    stub.fault = lambda route, body: None
    assert_same_run(train(ckpt_path="last", **settings).path, whole.path)


def test_a_signal_stops_a_run_that_neither_waits_for_the_server_nor_has_a_gradient(train, monkeypatch):
    monkeypatch.setattr("melrl.engine.overlap.POLL_SECONDS", 60)
    monkeypatch.setattr(melrl.PolicyModule, "on_train_batch_end", lambda *_: os.kill(os.getpid(), signal.SIGTERM))
    monkeypatch.setattr("melrl.training.callbacks.signals.ECHO_SECONDS", 60)
    with pytest.raises(SystemExit):
        train(**OVERLAP | EPISODES)
    assert max(saved_steps(melrl.Run("run").path)) == 1


@pytest.mark.slow
def test_a_finished_run_is_extended_exactly_and_other_settings_sample_afresh(train):
    whole = train(folder="whole", **OVERLAP)
    train(**OVERLAP | {"trainer__max_steps": 2})
    assert_same_run(train(ckpt_path="last", **OVERLAP).path, whole.path)
    run = train(ckpt_path="last", **OVERLAP | {"trainer__max_steps": 6, "data__temperature": 0.5})
    assert run.metrics()["train/policy_lag"].dropna().tolist() == [0, 1, 1, 1, 0, 1]


@pytest.mark.slow
def test_two_ranks_equal_one(train, stub, toy, tmp_path):
    one = train(**OVERLAP | {"model__optimizer__learning_rate": 0.003})
    fit_on_ranks(2, one.path / "config.yaml", [{"trainer.default_root_dir": tmp_path / "two"}])
    assert one.records("rollouts")["text"].tolist() == melrl.Run("two").records("rollouts")["text"].tolist()
    torch.testing.assert_close(last_adapter(tmp_path / "two"), last_adapter(one.path), atol=1e-4, rtol=0)


def test_episodes_come_back_from_a_checkpoint_as_they_were():
    turns = (
        {"role": "assistant", "content": "a"},
        {"role": "user", "content": "é"},
        {"role": "assistant", "content": "b"},
    )
    episode = Completion(
        "b",
        True,
        (1, 2),
        (3, 4, 5),
        (-0.1, 0.0, -1 / 3),
        0.5,
        Status.RIGHT,
        1.0,
        True,
        {"x": 2.0},
        thinking_marks=("<t>", "</t>"),
        mask=(True, False, True),
        messages=turns,
        opening="q",
        extra={"n": 1},
    )
    ahead = Ahead("key", [(episode, Completion("", False))])
    assert Ahead.from_bytes(ahead.to_bytes()) == ahead


@pytest.mark.parametrize(
    ("settings", "gpus", "message"),
    [
        ({"ratio_cap": None}, [], "needs a ratio_cap"),
        ({"sleep": True}, [], "does not sleep"),
        ({}, [0, 1], "does not sleep"),
        ({"devices": [1, 2]}, [0, 1], "does not sleep"),
    ],
)
def test_it_is_refused_without_a_ratio_cap_and_where_the_server_sleeps(settings, gpus, message):
    assert not melrl.VLLM(overlap=True, devices=[2, 3]).sleeps_beside(gpus)
    with pytest.raises(MelrlError, match=message):
        melrl.VLLM(overlap=True, **settings).check(gpus=gpus)
