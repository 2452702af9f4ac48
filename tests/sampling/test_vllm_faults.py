"""What a run does when its server fails or is the wrong one. test_vllm.py has the rest, on a real server."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import msgspec
import psutil
import pytest

import melrl
from melrl import MelrlError
from melrl.sampling.base import Request, Sampling
from melrl.sampling.vllm import client, protocol, server
from melrl.training.checkpoints import saved_steps
from tests.sampling.stub_server import NAME, Stub
from tests.support import TOY_CHARACTERS, assert_all_exit, make_policy, slow

SMALL = {"model__objective": "GRPO", "data__problems_per_step": 2, "data__group_size": 4, "data__max_new_tokens": 4}


@pytest.fixture
def stub(tiny_model, monkeypatch):
    for method in (client.Client.run, client.Client.serve):
        monkeypatch.setattr(method, "__defaults__", ((0.01, 0.01),))
    with Stub(tiny_model(characters=TOY_CHARACTERS)) as stub:
        yield stub
        stub.shutdown()


@pytest.fixture
def train(fit, stub):
    settings = SMALL | {"model__sampler__url": stub.url, "data__validation": [], "trainer__max_steps": 2}
    return lambda **more: fit(**settings | more)


def is_rollout(route, body):
    return route == "/v1/completions" and "seed" in body


def in_step_two(route, body):
    return is_rollout(route, body) and 1 in melrl.Run("run").metrics().index


def test_top_p_and_top_k_reach_the_server_for_sampled_validation_alone(fit, stub):
    cuts = {"data__evaluation__top_p": 0.9, "data__evaluation__top_k": 3, "data__evaluation__samples": 2}
    fit(**SMALL, **cuts, model__sampler__url=stub.url, trainer__max_steps=1)
    asked = {(b["temperature"], b["top_p"], b["top_k"]) for route, b, _ in stub.seen if is_rollout(route, b)}
    assert asked == {(0, 1, 0), (1, 1, 0), (0.6, 0.9, 3)}


def broken_off(answer):
    answer["choices"][0] |= {"token_ids": [4], "logprobs": {"token_logprobs": [-1.0]}, "finish_reason": "abort"}


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda: 500, "in 3 attempts.*status 500.*staged"),
        slow(lambda: 400, "answered with status 400.*staged"),
        slow(lambda: 1 / 0, "in 3 attempts.*ServerDisconnected"),
        slow(lambda: time.sleep(10), "no answer for 5 s"),
        slow(lambda: lambda answer: answer["choices"].clear(), "0 completions came back"),
        slow(lambda: lambda answer: answer["choices"][0]["logprobs"]["token_logprobs"].pop(), "log-probs"),
        slow(lambda: broken_off, "broke off after 1 tokens, for the reason 'abort'"),
    ],
    ids=["error", "refusal", "hang-up", "hang", "too-few", "short", "aborted"],
)
def test_a_fault_ends_the_run_with_its_cause_and_the_last_whole_step_saved(train, stub, fault, cause):
    stub.fault = lambda route, body: fault() if in_step_two(route, body) else None
    with pytest.raises(MelrlError, match=cause):
        train(model__sampler__timeout=5 if "no answer" in cause else 120)  # a busy machine must not pass for a hang
    assert max(saved_steps(Path("run"))) == melrl.Run("run").metrics().index[-1] == 1
    assert list(stub.models) == [NAME]
    assert not list(Path("run").glob(".melrl-weights*"))


@pytest.mark.slow
def test_a_passing_error_is_retried_and_changes_nothing(train, stub):
    whole, errors = train(folder="whole"), iter([503, 429])
    stub.fault = lambda route, body: next(errors, None) if is_rollout(route, body) else None
    assert train().records("rollouts").equals(whole.records("rollouts"))
    assert next(errors, None) is None


def test_a_stop_signal_does_not_wait_for_the_requests_in_flight(train, stub):
    released = threading.Event()

    def hold(route, body):
        if in_step_two(route, body):
            os.kill(os.getpid(), signal.SIGTERM)
            released.wait(60)
            released.set()

    stub.fault = hold
    with pytest.raises(SystemExit, match="143"):
        train(model__sampler__concurrency=1)
    assert not released.is_set()
    released.set()
    assert max(saved_steps(Path("run"))) == 1


def test_requests_run_side_by_side_up_to_the_bound(stub):
    together, inside, most = threading.Barrier(3, timeout=30), set(), []

    def meet(route, body):
        inside.add(threading.get_ident())
        together.wait()
        most.append(len(inside))
        time.sleep(0.05)
        inside.discard(threading.get_ident())

    stub.fault = meet
    client.Client(None, 3, 60).run([client.Call(f"{stub.url}/health")] * 9, lambda _: None)
    assert max(most) == 3


@pytest.mark.parametrize("ignored", [slow("lora_B"), "down_proj.lora_B"])
def test_an_adapter_that_the_server_ignores_in_whole_or_part_stops_the_run(train, stub, ignored):
    stub.alter_adapter = lambda model: [w.zero_() for name, w in model.named_parameters() if ignored in name]
    with pytest.raises(MelrlError, match="The weights did not arrive"):
        train(trainer__max_steps=9)
    norms = melrl.Run("run").metrics()["train/grad_norm"]
    assert list(norms[norms > 0].index) == [max(saved_steps(Path("run")))]  # at the first sync that changed anything


def test_a_server_and_a_trainer_that_are_not_quantised_alike_are_refused(train, stub):
    with pytest.raises(MelrlError, match=r"another policy.*--model\.sampler=null"):
        train(model__quantization="4bit")
    assert not stub.seen
    stub.info["vllm_config"]["model_config"]["quantization"] = "fp8"
    with pytest.raises(MelrlError, match=r"is quantised and .* is not"):
        train()


@pytest.mark.parametrize(
    ("section", "key", "value", "flag"),
    [
        ("model_config", "logprobs_mode", "raw_logprobs", "--logprobs-mode processed_logprobs"),
        ("model_config", "generation_config", "auto", "--generation-config vllm"),
        ("model_config", "enable_sleep_mode", False, "--enable-sleep-mode"),
        ("lora_config", "max_lora_rank", 1, "--max-lora-rank of 2"),
        ("vllm_config", "lora_config", None, "--enable-lora"),
        ("vllm_env", "VLLM_ALLOW_RUNTIME_LORA_UPDATING", False, "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"),
    ],
)
def test_a_missing_mode_is_named_before_step_0(train, stub, section, key, value, flag):
    (stub.info | stub.info["vllm_config"])[section][key] = value
    with pytest.raises(MelrlError, match=flag):
        train(model__sampler__sleep=True)
    assert not Path("run/config.yaml").exists()


@pytest.mark.parametrize(("status", "remedy"), [(404, "VLLM_SERVER_DEV_MODE=1"), (401, "Set VLLM_API_KEY")])
def test_a_server_that_will_not_describe_itself_is_refused_before_the_model_loads(train, stub, status, remedy):
    stub.fault = lambda route, body: status if route == "/server_info" else None
    with pytest.raises(MelrlError, match=remedy):
        train(model__name="never-loaded")


def test_another_base_model_is_refused(train, tiny_model):
    with pytest.raises(MelrlError, match="must serve the same base model"):
        train(model__name=tiny_model(characters=TOY_CHARACTERS, seed=1))


def test_the_key_is_sent_and_never_written(train, stub, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "my-secret")
    run = train()
    assert {key for *_, key in stub.seen} == {"Bearer my-secret"}
    assert not [path for path in run.path.rglob("*") if path.is_file() and b"my-secret" in path.read_bytes()]


def test_groups_are_spread_over_servers_whole_and_a_sleeping_server_gets_no_work(train, stub):
    with Stub(stub.folder) as other:
        train(model__sampler__url=[stub.url, f"{other.url}/v1/"], model__sampler__sleep=True, trainer__max_steps=1)
        other.shutdown()
    for each in (stub, other):
        rollouts = [body for route, body, _ in each.seen if is_rollout(route, body)]
        assert (len(rollouts), len({tuple(body["prompt"]) for body in rollouts})) == (4, 1)
        routes = [route for route, *_ in each.seen]
        assert "/v1/completions" not in routes[routes.index("/sleep") :]
        assert "/wake_up" in routes[routes.index("/sleep") :]


def test_each_engine_gets_whole_groups_and_its_own_check_of_new_weights(train, stub):
    stub.info["vllm_config"]["parallel_config"]["data_parallel_size"] = 2
    train(trainer__max_steps=1)
    sent = {(body["engine"], tuple(body["prompt"])) for route, body, _ in stub.seen if is_rollout(route, body)}
    assert sorted(engine for engine, _ in sent) == ["0", "1"]

    def second_keeps_the_base(route, body):
        if route == "/v1/completions" and body["engine"] == "1":
            body["model"] = NAME

    stub.fault = second_keeps_the_base
    with pytest.raises(MelrlError, match=r"did not arrive at .* \(engine 1\)"):
        train(folder="stale", trainer__max_steps=9)


def test_a_server_of_all_weights_drops_them_to_sleep_and_gets_them_again_even_if_unchanged(train, stub):
    run = train(model__lora=None, model__sampler__sleep=True, model__optimizer__learning_rate=0)
    assert (run.metrics()["train/logprob_gap"] < 1e-3).all()
    calls = [f"{route}?{body['query']}" for route, body, _ in stub.seen if "version" not in route]
    asleep = calls.index("/sleep?level=2")
    assert calls[asleep + 1 : asleep + 4] == ["/wake_up?tags=weights", "/collective_rpc?", "/wake_up?tags=kv_cache"]
    assert stub.label == "default" and stub.models[NAME].lm_head.weight.any()


def test_a_folder_with_no_room_for_the_weights_is_refused_before_step_0(train, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(MelrlError, match=r"take 0\.000\d+ GB.* has 1e-06 GB free\. Set model\.sampler\.folder"):
        train(model__lora=None)
    assert not Path("run/config.yaml").exists()


def test_a_stop_string_that_the_server_ran_past_still_ends_the_completion(tiny_model):
    prompter = make_policy(tiny_model()).prompter
    tokens = list(prompter.tokenize("so 7. Then 8"))
    choice = {"token_ids": tokens, "logprobs": {"token_logprobs": [-1.0] * 12}, "finish_reason": "length"}
    sampling = Sampling(12, 1.0, ("n 8", ". T"))
    answer = msgspec.convert({"choices": [choice | {"weight_versions": []}]}, protocol.Generated)
    completion = protocol.read_completion(protocol.Version("v", True), Request((1,), (0,)), sampling, prompter, answer)
    assert (completion.text, completion.finished) == ("so 7", True)
    assert (prompter.decode(completion.tokens), len(completion.logprobs)) == ("so 7. T", 7)


def program(folder, script):
    path = folder / "vllm"
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("echo no memory; exit 3", r"exited with status 3\.\n.*vllm.log:\n.*\nno memory"),
        ("echo 'ValueError: no room'; seq 99; exit 1", r"vllm.log:\nValueError: no room\n...\n80\n"),
        slow("sleep 60", "did not start"),
    ],
)
def test_a_server_that_does_not_start_is_reported_with_its_log(fit, tmp_path, script, cause):
    with pytest.raises(MelrlError, match=cause):
        fit(model__sampler__command=program(tmp_path, script), model__sampler__timeout=2)
    assert not [child for child in psutil.Process().children(recursive=True) if child.name() == "sleep"]
    assert fit(trainer__max_steps=0, data__validation=[]).path == tmp_path / "run"


def test_the_servers_workers_end_when_its_owner_is_killed(tmp_path):
    worker = program(tmp_path, "(trap '' TERM; sleep 60) & echo $!; wait")
    owner = "import subprocess, sys; tether = subprocess.Popen(sys.argv[1:], stdin=subprocess.PIPE); tether.wait()"
    command = [
        sys.executable,
        "-c",
        owner,
        sys.executable,
        server.tether.__file__,
        tempfile.mkdtemp(dir=tmp_path),
        worker,
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        stubborn = psutil.Process(int(process.stdout.readline()))
        process.kill()
        assert_all_exit([stubborn])


def test_the_server_takes_the_chosen_gpus_and_none_of_the_launchers_ranks(tiny_model, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    monkeypatch.setenv("LOCAL_RANK", "0")
    variables = server.environment("/bin/vllm", [2, 3], adapters=False)
    assert (variables["CUDA_VISIBLE_DEVICES"], variables.get("LOCAL_RANK")) == ("6,7", None)
    assert variables["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] == "0"
    policy = make_policy(tiny_model())
    shared, own = (
        server.serve_arguments(policy, 8, True, 0.6, []),
        server.serve_arguments(policy, 2, False, None, ["-tp", "2"]),
    )
    assert {"--data-parallel-size=8", "--enable-sleep-mode", "--gpu-memory-utilization=0.6", "--dtype=auto"} <= set(
        shared
    )
    assert set(own) - set(shared) == {"--data-parallel-size=1", "-tp", "2"}
    assert not [word for word in own if "sleep" in word or "memory" in word]
    whole = server.serve_arguments(make_policy(tiny_model(), lora=None), 8, True, 0.6, ["--tensor_parallel_size=2"])
    assert "--data-parallel-size=4" in whole and "--api-server-count=1" in set(shared) - set(whole)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("-tp 3", "would use 2 x 3"),
        ("-tp 2 -dp 2", "would use 2 x 2"),
        ("-pp 16", "1 x 16"),
        ("-tp two", "invalid int"),
    ],
)
def test_parallel_sizes_that_leave_gpus_idle_or_need_more_are_refused(arguments, cause):
    with pytest.raises(MelrlError, match=cause):
        melrl.VLLM(arguments=arguments).engines_on(8)


def test_too_few_processors_for_a_server_on_gpus_are_named(monkeypatch):
    monkeypatch.setattr(server, "processors", lambda: 16)
    assert server.lack_of_processors(melrl.VLLM(arguments="-tp 2").engines_on(8)) is None
    assert "needs 24 processors" in server.lack_of_processors(melrl.VLLM().engines_on(8))


def test_a_started_server_gets_a_socket_that_no_other_user_reaches_and_no_port(tmp_path):
    started = server.Server(str(program(tmp_path, "sleep 60")), ["serve"], [], tmp_path / "log")
    assert started.folder.stat().st_mode & 0o777 == 0o700
    assert (tmp_path / "log").read_text().split()[2:] == ["serve", f"--uds={started.folder}/vllm"]
    started.stop()
    assert not started.folder.exists()
