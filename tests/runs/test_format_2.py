"""Run folders as format 2 wrote them, on format 1's model and problems. Never regenerate them."""

import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import melrl
from tests.support import as_released, last_adapter, slow

pytestmark = pytest.mark.usefixtures("no_curves")

HERE = Path(__file__).parent


@pytest.fixture
def run(request):
    shutil.copytree(HERE / "format-1/model", "model")
    shutil.copy(HERE / "format-1/problems.jsonl", ".")
    return melrl.Run(shutil.copytree(HERE / "format-2" / request.param, "run"))


@pytest.mark.parametrize("run", ["lora", "all-weights"], indirect=True)
def test_it_opens_and_exports_whole(run):
    assert run.info["format_version"] == 2
    assert list(run.metrics().index) == [0, 1, 2]
    greedy = run.validation().query("sample.isna()")
    assert list(map(melrl.load(run).ask, greedy["question"])) == list(greedy["text"])
    module = melrl.PolicyModule.load_from_checkpoint("run/checkpoints/step-000002.ckpt")
    melrl.export(run, "merged", merge=True)
    ids = torch.tensor([[1, 4, 5, 4]])
    exported = AutoModelForCausalLM.from_pretrained("merged")(input_ids=ids).logits
    torch.testing.assert_close(exported, module.policy.model(input_ids=ids.to(module.policy.device)).logits.cpu())


@pytest.mark.parametrize("run", ["lora", slow("all-weights")], indirect=True)
def test_a_resume_trains_as_an_unbroken_run_and_is_the_same_method(run):
    before, columns = run.metrics(), run.records("rollouts").columns
    whole = melrl.fit("run/config.yaml", {"trainer.max_steps": 3} | as_released(run))
    other = melrl.fit("run/config.yaml", {"seed_everything": 1} | as_released(run))
    assert list(melrl.compare([run, other]).table["seeds"].unique()) == [2]
    melrl.fit("run/config.yaml", {"trainer.max_steps": 3}, "last")
    assert run.metrics().loc[:2, before.columns].equals(before)
    assert list(melrl.compare([run, other]).table["seeds"].unique()) == [2]
    assert run.records("rollouts")[columns].equals(whole.records("rollouts")[columns])
    torch.testing.assert_close(last_adapter(run.path), last_adapter(whole.path), rtol=0, atol=1e-4)
