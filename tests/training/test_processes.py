"""Real processes: signals, kills, several ranks and several nodes."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import lightning
import psutil
import pytest
import torch

import melrl
from tests.support import assert_all_exit, assert_same_run, last_checkpoint, toy_reward

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
PATIENCE = 180


def gated_reward(problem, text):
    """The toy reward, which holds the run still at the step that the test names, until the test lets go."""
    gate = Path(os.environ.get("GATE", "/no/gate"))
    if gate.exists():
        folder, rows = gate.read_text().split("\n")
        metrics = Path(folder) / "metrics.csv"
        while metrics.exists() and metrics.read_text().count("\n") - 1 >= int(rows) and gate.exists():
            gate.with_suffix(".reached").touch()
            time.sleep(0.02)
    return toy_reward(problem, text)


@pytest.fixture
def launch(toy, tmp_path):
    started = []

    def launch(*flags, launcher=(), config=toy, verb="fit"):
        reward = "--data.reward=tests.training.test_processes.gated_reward"
        command = [sys.executable, *launcher, "-m", "melrl", verb, f"--config={config}", reward]
        environment = os.environ | {"PYTHONPATH": str(ROOT), "GATE": str(tmp_path / "gate")}
        log = tmp_path / f"log{len(started)}"
        with log.open("w") as file:
            process = subprocess.Popen(
                [*command, "--trainer.accelerator=cpu", *flags],
                env=environment,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        process.log = log.read_text
        started.append(process)
        return process

    yield launch
    for process in started:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def held(start, rows, folder="run"):
    """Start a run into `folder`, and return it once it stands still with that many rows of metrics."""
    Path("gate").write_text(f"{folder}\n{rows}")
    process, deadline = start(), time.monotonic() + PATIENCE
    while not Path("gate.reached").exists():
        assert process.poll() is None, process.log()
        assert time.monotonic() < deadline
        time.sleep(0.02)
    Path("gate.reached").unlink()
    return process


def let_go():
    Path("gate").unlink()
    time.sleep(0.1)
    Path("gate.reached").unlink(missing_ok=True)


def succeeds(*processes):
    for process in processes:
        assert process.wait(PATIENCE) == 0, process.log()


RUN = ("--trainer.default_root_dir=run", "--ckpt_path=last")


@pytest.mark.parametrize("objective", ["GRPO", "MEL"])
def test_a_run_resumes_exactly_after_sigterm_and_after_kill_9(launch, fit, objective):
    whole = fit("whole", model__objective=objective, trainer__max_steps=8, trainer__accelerator="cpu")
    flags = (*RUN, f"--model.objective={objective}", "--trainer.max_steps=8")

    process = held(lambda: launch(*flags), rows=2)  # in step 2, and step 1 has no checkpoint of its own
    with pytest.raises(melrl.MelrlError, match="Another process is training"):
        fit(ckpt_path="last")
    os.killpg(process.pid, signal.SIGTERM)
    let_go()
    assert process.wait(PATIENCE) == 143
    assert "melrl fit --config run/config.yaml --ckpt_path=last" in process.log()
    assert "Traceback" not in process.log()
    assert last_checkpoint(Path("run"))["counters"]["step"] == 1

    process = held(lambda: launch("--ckpt_path=last", config="run/config.yaml"), rows=6)
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    let_go()
    assert last_checkpoint(Path("run"))["counters"]["step"] == 4  # so step 5 is on disk, and is done again

    succeeds(launch(*flags))
    assert_same_run(Path("run"), whole.path)


@pytest.mark.parametrize("kind", [(), ("--trainer.strategy=fsdp", "--model.lora=null")], ids=["ddp", "fsdp"])
def test_ctrl_c_stops_two_ranks_cleanly_and_they_resume_exactly(launch, kind):
    flags = (*RUN, "--trainer.devices=2", *kind)
    process = held(lambda: launch(*flags), rows=2)
    ranks = psutil.Process(process.pid).children()
    os.killpg(process.pid, signal.SIGINT)
    let_go()
    assert process.wait(PATIENCE) == 130, process.log()
    assert "Traceback" not in process.log()
    assert_all_exit(ranks)
    succeeds(launch(*flags))
    succeeds(launch("--trainer.devices=2", "--trainer.default_root_dir=whole", *kind))
    assert_same_run(Path("run"), Path("whole"))


def hanging_reward(problem, text):
    if Path("run/metrics.csv").exists() and 1 in melrl.Run("run").metrics().index:
        Path("gate.reached").touch()
        while True:
            with suppress(BaseException if Path("stubborn").exists() else ()):
                time.sleep(1)
    return toy_reward(problem, text)


@pytest.mark.parametrize("stubborn", [False, True])
def test_a_second_signal_ends_a_run_whose_reward_hangs(launch, stubborn):
    if stubborn:
        Path("stubborn").touch()
    process = held(lambda: launch(*RUN, f"--data.reward={__name__}.hanging_reward"), rows=2)
    process.send_signal(signal.SIGTERM)
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(1)
    process.send_signal(signal.SIGTERM)
    assert process.wait(PATIENCE) == 143
    assert "Traceback" not in process.log()
    assert last_checkpoint(Path("run"))["counters"]["step"] == (0 if stubborn else 1)


class KilledWhileSaving(lightning.Callback):
    """The second rank dies at the save of step 4, when its shard is half written."""

    def on_save_checkpoint(self, trainer, module, checkpoint):
        def die(descriptor):
            os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
            os.killpg(0, signal.SIGKILL)

        if trainer.global_step == 4 and trainer.global_rank == 1 and not Path("killed").exists():
            Path("killed").touch()
            os.fsync = die


def test_a_kill_during_a_sharded_save_loses_only_the_steps_since_the_last_checkpoint(launch, fit):
    flags = (*RUN, "--trainer.devices=2", "--trainer.strategy=fsdp", "--model.lora=null")
    flags += (f"--trainer.callbacks+={__name__}.KilledWhileSaving",)
    assert launch(*flags).wait(PATIENCE) == -signal.SIGKILL
    assert list(Path("run/checkpoints").glob(".step-000004*/*.distcp"))
    assert last_checkpoint(Path("run"))["counters"]["step"] == 2
    succeeds(launch(*flags))
    assert sorted(os.listdir("run/checkpoints")) == ["step-000002.ckpt", "step-000004.ckpt"]
    whole = fit("whole", model__lora=None, trainer__accelerator="cpu")
    assert melrl.Run("run").records("rollouts").equals(whole.records("rollouts"))


@pytest.mark.parametrize(
    "settings",
    [
        {"model.compute.micro_batch_tokens": 30, "model.objective.base.kl_weight": 0.1},
        {"data.problems_per_step": 1, "data.validation": "[{{path: {problems}, skip: 7, name: toy}}]"},
    ],
    ids=["shared", "idle-rank"],
)
def test_one_and_two_ranks_give_the_same_gradient_and_scores(launch, toy, settings):
    settings = {key: str(value).format(problems=toy.parent / "problems.jsonl") for key, value in settings.items()}
    settings["trainer.accelerator"] = "cpu"
    one = melrl.fit(toy, {**settings, "trainer.default_root_dir": "one"})
    succeeds(launch(*RUN, "--trainer.devices=2", *(f"--{key}={value}" for key, value in settings.items())))
    two = melrl.Run("run")
    assert two.info["hardware"]["ranks"] == 2
    for name in ("rollouts", "experiences"):
        assert one.records(name).equals(two.records(name))
    assert one.validation().equals(two.validation())
    assert one.metrics().filter(regex="^(val|tokens)/").equals(two.metrics().filter(regex="^(val|tokens)/"))
    assert one.metrics()["train/grad_norm"].max() > 0
    # AdamW's first moment is a running mean of the gradients themselves.
    states = (last_checkpoint(run.path)["optimizer_states"][0]["state"] for run in (one, two))
    moments = [[each["exp_avg"] for each in state.values()] for state in states]
    torch.testing.assert_close(*moments, rtol=1e-3, atol=1e-6)


class FailingOnOneRank(lightning.Callback):
    def on_before_backward(self, trainer, module, loss):
        if trainer.global_rank == 1:
            raise torch.OutOfMemoryError


def test_an_error_inside_one_ranks_sharded_pass_is_named_and_ends_the_run(launch):
    flags = ("--trainer.devices=2", "--trainer.strategy=fsdp", f"--trainer.callbacks+={__name__}.FailingOnOneRank")
    process = launch(*RUN, *flags)
    assert process.wait(PATIENCE) != 0
    assert "Out of memory while training" in process.log()


@pytest.mark.parametrize("victim", [0, 1])
def test_when_one_rank_dies_the_other_exits(launch, victim):
    process = held(lambda: launch(*RUN, "--trainer.devices=2"), rows=2)
    first = psutil.Process(process.pid)
    ranks = [first, *first.children()]
    assert len(ranks) == 2
    ranks[victim].kill()  # the gate holds the other, which like one that waits on NCCL sees no closed connection
    assert process.wait(PATIENCE) != 0
    assert_all_exit(ranks[1:])


class NeedsGloo(lightning.Callback):
    """Stands in for NCCL's world, on which no rank may wait for another's objects."""

    def setup(self, trainer, module, stage):
        gather = torch.distributed.all_gather_object

        def checked(results, result, group=None):
            assert torch.distributed.get_backend(group) == "gloo" and group not in (None, torch.distributed.group.WORLD)
            assert group._get_backend(torch.device("cpu")).options._timeout == timedelta(hours=3)
            Path("checked").touch()
            gather(results, result, group)

        torch.distributed.all_gather_object = checked


def test_objects_travel_on_a_gloo_group_of_their_own_with_the_strategys_timeout(launch):
    strategy = '--trainer.strategy={class_path: DDPStrategy, init_args: {timeout: "3:00:00"}}'
    flags = ("--trainer.devices=2", "--trainer.max_steps=1", f"--trainer.callbacks+={__name__}.NeedsGloo")
    succeeds(launch(*RUN, strategy, *flags))
    assert Path("checked").exists()


def test_two_nodes_under_torchrun_train_mel_and_resume(launch, finished):
    for steps in (2, 4):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--master_addr=127.0.0.1", f"--master_port={port}"]
        flags = (*RUN, "--trainer.num_nodes=2", f"--trainer.max_steps={steps}")
        succeeds(*(launch(*flags, launcher=[*torchrun, f"--node_rank={node}"]) for node in (0, 1)))
    run = melrl.Run("run")
    assert run.info["hardware"]["ranks"] == 2
    assert run.records("experiences").equals(finished.records("experiences"))


def test_a_study_runs_resumes_and_compares(toy, capsys):
    from melrl.cli import main

    command = ["study", f"--config={toy}", "--out=study", "--seeds", "3", "--equal_tokens", "--trainer.max_steps=2"]
    assert main(command) == 0
    assert "GRPO (token budget)" in capsys.readouterr().out
    mel, equal = (
        melrl.Run(f"study/{name}-seed3").metrics()["tokens/generated"] for name in ("MEL", "GRPO-equal-tokens")
    )
    assert equal.iloc[-2] < mel.iloc[-1] <= equal.iloc[-1]
    assert Path("study/report/report.html").is_file()
    before = Path("study/MEL-seed3/metrics.csv").read_text()
    melrl.study(toy, "study", methods=["MEL"], seeds=[3], overrides={"trainer.max_steps": 2})
    assert Path("study/MEL-seed3/metrics.csv").read_text() == before


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a child of its parent's death")
def test_a_killed_study_takes_its_run_with_it(launch):
    flags = ("--out=study", "--methods", "MEL", "--seeds", "0", "--trainer.max_steps=100000")
    process = held(lambda: launch(*flags, verb="study"), rows=2, folder="study/MEL-seed0")
    children = psutil.Process(process.pid).children()
    assert children
    process.kill()
    process.wait()
    let_go()
    assert_all_exit(children)
    assert last_checkpoint(Path("study/MEL-seed0"))["counters"]["step"] >= 1
