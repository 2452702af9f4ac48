"""Training all weights in one process."""

import os
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from transformers import AutoModelForCausalLM, AutoTokenizer

import melrl
from melrl.config.cli import to_arguments
from melrl.policy import loading, sharding
from melrl.policy.kinds.full import FullPolicy
from melrl.runs import layout
from tests.support import ONE_STEP, TOY_CHARACTERS, assert_same_run, last_checkpoint

ALL = {"model.lora": None, "model.optimizer.learning_rate": 3e-4, "model.objective.base.kl_weight": 0.1}
LAST = Path("run/checkpoints/step-000004.ckpt")


@pytest.fixture(scope="module")
def whole(toy, tmp_path_factory):
    return melrl.fit(toy, ALL | {"trainer.default_root_dir": tmp_path_factory.mktemp("whole")})


@pytest.fixture
def copied(whole):
    return Path(shutil.copytree(whole.path, "run"))


def weights_of(folder):
    return {name.removeprefix("trainable."): each for name, each in last_checkpoint(folder)["state_dict"].items()}


@pytest.mark.slow
def test_a_step_of_1e_6_moves_every_weight_while_the_products_run_in_bf16(fit, tiny_model):
    name = tiny_model(characters=TOY_CHARACTERS, dtype="bfloat16")
    run = fit(model__name=name, model__lora=None, model__dtype="bfloat16", model__optimizer__learning_rate=1e-6)
    start = dict(AutoModelForCausalLM.from_pretrained(name).named_parameters())
    assert all(0 < (weight - start[key]).abs().max() < 1e-5 for key, weight in weights_of(run.path).items())
    assert 1e-5 < run.metrics()["train/logprob_gap"].max() < 0.05


def test_the_bf16_weights_of_the_products_follow_the_optimisers(parts, stock):
    model, data = parts("--model.lora=null", "--model.dtype=bfloat16", "--model.objective=GRPO")
    stock(max_steps=2, limit_val_batches=0).fit(model, datamodule=data)
    start = dict(AutoModelForCausalLM.from_pretrained(model.name).named_parameters())
    for name, used in model.policy.model.named_parameters():
        assert torch.equal(used, model.policy.parameters[name].bfloat16())
        assert not torch.equal(used.cpu(), start[name].bfloat16())


@pytest.mark.slow
def test_a_resume_and_a_branch_are_exact_and_keep_the_reference(fit, whole):
    assert whole.metrics()["train/kl"].loc[1] == 0 < whole.metrics()["train/kl"].loc[4]
    fit(trainer__max_steps=3, **ALL)
    assert_same_run(fit(ckpt_path="last", **ALL).path, whole.path)
    branch = fit("branch", ckpt_path=whole.path / "checkpoints/step-000002.ckpt", **ALL)
    torch.testing.assert_close(weights_of(branch.path), weights_of(whole.path), rtol=0, atol=0)


@pytest.mark.parametrize(("kl_weight", "loads"), [(0.0, 1), (0.1, 2)])
def test_the_reference_is_loaded_only_for_a_loss_that_needs_it(fit, monkeypatch, kl_weight, loads):
    seen, load = [], loading.load_stored
    monkeypatch.setattr(loading, "load_stored", lambda *arguments: seen.append(arguments) or load(*arguments))
    fit(**ONE_STEP | {"trainer__max_steps": 2}, model__lora=None, model__objective__kl_weight=kl_weight)
    assert len(seen) == loads


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model.lora": None, "model.quantization": "4bit"}, "4bit ones take no gradient"),
        ({"model.lora": None, "model.adapter": "mine"}, "has no place for model.adapter"),
        ({"trainer.strategy": "fsdp", "model.quantization": "8bit"}, "cannot shard quantised weights"),
        ({"ckpt_path": "last"}, "trained all weights, and model.lora now asks for an adapter"),
        ({"ckpt_path": "last", "model.lora": None}, "trained an adapter, and model.lora now asks for all weights"),
    ],
)
def test_a_bad_combination_is_refused_before_the_model_loads(fit, whole, finished, monkeypatch, settings, cause):
    if "ckpt_path" in settings:
        shutil.copytree((finished if "model.lora" in settings else whole).path, "run")
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", lambda *_, **__: pytest.fail("It was loaded."))
    with pytest.raises(melrl.MelrlError, match=cause):
        fit(**settings)


def test_a_model_that_is_stored_quantised_is_refused(fit, tiny_model):
    config = loading.load_config(shutil.copytree(tiny_model(characters=TOY_CHARACTERS), "model"))
    config.quantization_config = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    config.save_pretrained("model")
    with pytest.raises(melrl.MelrlError, match="is stored quantised"):
        fit(model__name="model", model__lora=None)


def flip_a_bit(path):
    contents = bytearray(path.read_bytes())
    weight = weights_of(Path("run"))["lm_head.weight"].numpy().tobytes()
    contents[contents.index(weight) + 5] ^= 1
    path.write_bytes(contents)


class RunsCode:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("__0_0.distcp", flip_a_bit),
        ("__0_0.distcp", lambda path: os.truncate(path, 5000)),
        ("__0_0.distcp", Path.unlink),
        ("meta.pt", Path.unlink),
        (".metadata", lambda path: os.truncate(path, 100)),
        (".metadata", lambda path: path.write_bytes(pickle.dumps(RunsCode()))),
    ],
)
def test_a_damaged_checkpoint_is_refused_and_the_folder_stays_as_it_was(parts, copied, name, damage):
    damage(LAST / name)
    before = {path: path.read_bytes() for path in copied.rglob("*") if path.is_file()}
    with pytest.raises(melrl.MelrlError, match="truncated or damaged"):
        melrl.Trainer(5, default_root_dir="run").fit(*parts(*to_arguments((), ALL, None)), "last")
    assert {path: path.read_bytes() for path in copied.rglob("*") if path.is_file()} == before
    assert not Path("ran").exists()


def test_a_checkpoint_that_a_kill_left_aside_is_put_back(fit, copied, whole):
    shutil.rmtree(copied / "checkpoints/step-000002.ckpt")
    shutil.copytree(LAST, layout.partial_of(LAST))
    LAST.rename(LAST.with_name(f".{LAST.name}{layout.REPLACED_SUFFIX}"))
    assert_same_run(fit(ckpt_path="last", **ALL).path, whole.path)
    assert os.listdir(LAST.parent) == [LAST.name]


@pytest.mark.parametrize(("free", "warns"), [(10**5, True), (10**9, False)])
def test_a_disk_that_cannot_hold_the_checkpoints_is_named_before_training(fit, monkeypatch, caplog, free, warns):
    usage = shutil.disk_usage(".")._replace(free=free)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    fit(**ONE_STEP, model__lora=None)
    assert ("Lower trainer.checkpoints.keep_last" in caplog.text) == warns


def test_the_export_is_a_plain_folder_that_answers_as_the_run_does(whole):
    assert melrl.export(whole, "model") is None
    model, tokenizer = AutoModelForCausalLM.from_pretrained("model"), AutoTokenizer.from_pretrained("model")
    torch.testing.assert_close(dict(model.named_parameters()), weights_of(whole.path), rtol=0, atol=0)
    chat = [{"role": "user", "content": "abab"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=8, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(tokens, skip_special_tokens=True) == melrl.load(whole).ask("abab")


@pytest.mark.slow
@pytest.mark.parametrize("sharded", [False, True])
def test_the_stock_trainer_saves_resumes_and_rebuilds_all_weights(parts, stock, sharded):
    def train(steps, ckpt_path=None):
        model, data = parts("--model.lora=null")
        saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=1, save_top_k=-1, enable_version_counter=False)
        strategy = melrl.ShardedStrategy() if sharded else "auto"
        trainer = stock(max_steps=steps, enable_checkpointing=True, callbacks=[saver], strategy=strategy)
        trainer.fit(model, datamodule=data, ckpt_path=ckpt_path)
        return {name: sharding.whole(weight).detach().cpu() for name, weight in model.policy.parameters.items()}

    expected = train(2)
    Path("saved").rename("earlier")
    torch.testing.assert_close(train(2, "earlier/step=1.ckpt"), expected, rtol=0, atol=0)
    if sharded:
        torch.distributed.destroy_process_group()
    policy = melrl.PolicyModule.load_from_checkpoint("saved/step=2.ckpt", "cpu").policy
    assert isinstance(policy, FullPolicy)
    torch.testing.assert_close(policy.parameters, expected, rtol=0, atol=0)


@pytest.mark.slow
def test_validation_holds_no_fp32_weights_and_a_later_fit_goes_on_from_the_exact_ones(parts, stock, whole):
    model, data = parts("--model.lora=null", "--model.dtype=bfloat16", "--model.optimizer.learning_rate=1e-9")
    stock().validate(model, datamodule=data, ckpt_path=whole.path / LAST.relative_to("run"), verbose=False)
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}
    stock(max_steps=1).fit(model, datamodule=data)
    torch.testing.assert_close(model.policy.parameters, weights_of(whole.path), rtol=0, atol=1e-7, check_device=False)


@pytest.mark.slow
def test_a_gathered_copy_that_does_not_fit_points_to_vllm(fit, monkeypatch):
    def run_out(_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(sharding.GatheredCopy, "allocate", run_out)
    with pytest.raises(melrl.MelrlError, match=r"needs the whole model on each device\. Sample on vLLM"):
        fit(trainer__strategy="fsdp", **ALL)
