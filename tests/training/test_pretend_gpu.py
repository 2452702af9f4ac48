"""The main set-ups on a pretend GPU, where a tensor on the wrong device raises as on a real one."""

import pytest
import torch

import melrl
from melrl.policy.fast import step
from melrl.policy.kinds import load_policy
from melrl.policy.settings import PolicySettings
from tests.pretend_gpu import GPU, pretend_gpu
from tests.support import EPISODES, SELF_TAUGHT, TOY_CHARACTERS, slow

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available() or not hasattr(torch.overrides, "redispatch_function"),
    reason="there is a real GPU, or torch is too old to pretend",
)

SMALL = {"trainer.max_steps": 1, "data.problems_per_step": 2, "data.evaluation.samples": 0}
WITH_KL = {"model.objective.base.kl_weight": 0.1}
ALL, PLAIN, BF16 = {"model.lora": None}, {"model.compute.fast_path": False}, {"model.dtype": "bfloat16"}
CASES = {
    "adapter": WITH_KL | BF16,
    "all weights": WITH_KL | BF16 | ALL | {"model.compute.gradient_checkpointing": True},
    "plain adapter": PLAIN | {"model.optimizer.minibatches": 2},
    "plain, all weights": PLAIN | ALL | BF16,
    "own teacher": {"model.objective": SELF_TAUGHT},
    "episodes": EPISODES,
}


@pytest.fixture
def gpu():
    with pretend_gpu() as operators:
        yield operators


@pytest.mark.parametrize("case", ["adapter", *map(slow, list(CASES)[1:])])
def test_a_run_trains_validates_saves_and_resumes(gpu, fit, case):
    fit(**SMALL | CASES[case])
    run = fit(ckpt_path="last", **SMALL | CASES[case] | {"trainer.max_steps": 2})
    assert gpu.on_gpu > 1000 and run.metrics()["train/grad_norm"].max() > 0
    assert isinstance(melrl.load(run).ask("ab"), str)


@pytest.mark.slow
def test_another_model_teaches(gpu, fit, tiny_model):
    teacher = {"class_path": "Distillation", "init_args": {"teacher": tiny_model(characters=TOY_CHARACTERS, seed=1)}}
    assert fit(**SMALL, model__objective=teacher).metrics()["train/grad_norm"].max() > 0 < gpu.on_gpu


@pytest.mark.parametrize("lora", [melrl.Lora(), None])
def test_the_compiled_decoder_asks_for_cuda_graphs(gpu, tiny_model, monkeypatch, lora):
    modes = []
    monkeypatch.setattr(torch, "compile", lambda function, mode: modes.append(mode) or function)
    settings = PolicySettings(tiny_model(), lora=lora, compute=melrl.Compute(compile_decoder=True))
    load_policy(settings, GPU).decoder([(1, 2)], 4)
    assert modes == ["reduce-overhead"]


def test_a_planted_fault_is_found(gpu, fit, monkeypatch):
    def forgets_the_device(*arguments):
        made = step.make_step(*arguments)
        return made._replace(mask=torch.zeros(made.mask.shape))

    monkeypatch.setattr("melrl.policy.fast.decoder.make_step", forgets_the_device)
    with pytest.raises(RuntimeError, match="same device"):
        fit(**SMALL)


def test_it_refuses_what_a_gpu_does_and_allows_the_rest(gpu):
    here, there = torch.ones(2), torch.ones(2, device="cuda", requires_grad=True)
    assert (there * here[0])[torch.tensor([0])].is_cuda and (there.cpu() + here).is_cpu
    there[:1].sum().backward()
    assert there.grad.is_cuda
    for fault in (lambda: there + here, lambda: here[there.long()], lambda: there.detach().numpy()):
        with pytest.raises((RuntimeError, TypeError), match="device"):
            fault()
