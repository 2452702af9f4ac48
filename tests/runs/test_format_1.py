"""A run folder as format 1 wrote it. Never regenerate it: every later version must open, resume and compare it."""

import re
import shutil
from pathlib import Path

import lightning
import pytest
import torch

import melrl
from melrl.config.cli import parse
from melrl.policy.prompts import Prompter
from tests.support import as_released, last_adapter

pytestmark = pytest.mark.usefixtures("no_curves")


@pytest.fixture
def run(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parent / "format-1", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return melrl.Run("run")


def test_it_opens_whole(run):
    metrics = run.metrics()
    assert run.info["format_version"] == 1
    assert list(metrics.index) == [0, 1, 2]
    assert len(run.records("experiences")) == metrics["mel/pairs"].sum() > 0
    assert run.validation()["correct"].sum() > 0
    greedy = run.validation().query("sample.isna()")
    assert list(map(melrl.load(run).ask, greedy["question"])) == list(greedy["text"])
    assert melrl.export(run, "merged", merge=True) < 1e-3


@pytest.mark.slow
def test_it_resumes_and_compares(run):
    before = run.metrics()
    other = melrl.fit("run/config.yaml", {"model.objective": "GRPO"} | as_released(run))
    assert melrl.fit("run/config.yaml", {"trainer.max_steps": 3}, "last").path == run.path
    assert list(run.metrics().index) == [0, 1, 2, 3]
    assert run.metrics().loc[:2, before.columns].equals(before)
    assert all(method in melrl.compare([run, other]).text() for method in ("GRPO", "MEL"))


def test_a_resume_trains_as_an_unbroken_run_and_is_the_same_method(run, monkeypatch):
    # Its release let the special tokens in these analyses through as control tokens.
    monkeypatch.setattr(Prompter, "_find_control_starts", lambda *_: re.compile("(?!)"))
    whole = melrl.fit("run/config.yaml", {"trainer.max_steps": 3} | as_released(run))
    assert set(melrl.compare([run, whole]).table["method"]) == {"Untrained", "MEL"}
    melrl.fit("run/config.yaml", {"trainer.max_steps": 3}, "last")
    assert [line for line in run.info["changes"][0]["changed"] if line.startswith(("model", "data"))] == []
    torch.testing.assert_close(last_adapter(run.path), last_adapter(whole.path), rtol=0, atol=1e-5)


@pytest.mark.filterwarnings(r"ignore:`isinstance\(treespec, LeafSpec\)`")  # within Lightning
def test_lightning_loads_and_resumes_its_checkpoint(run):
    path = "run/checkpoints/step-000002.ckpt"
    model = melrl.PolicyModule.load_from_checkpoint(path)
    assert model.objective.analyst.max_tokens == 16
    trainer = lightning.Trainer(max_steps=3, devices=1, logger=False, enable_checkpointing=False)
    trainer.fit(model, parse("fit", ["--config=run/config.yaml"]).datamodule, ckpt_path=path)
    assert {state["step"].item() for state in trainer.optimizers[0].state.values()} == {3}
