import errno
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch

import melrl
from melrl import MelrlError
from melrl.training.checkpoints import saved_steps
from tests.support import ONE_STEP, TOY_CHARACTERS, assert_same_run, last_checkpoint, toy_reward


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"model__objective": "GRPO", "model__objective__kl_weight": 0.1, "model__optimizer__minibatches": 2},
        {"model__objective__base": "DAPO"},
        {"model__quantization": "4bit"},
        {"model__quantization": "8bit"},
    ],
    ids=["mel", "grpo", "dapo", "4bit", "8bit"],
)
def test_six_steps_equal_three_and_a_resume_in_a_moved_folder(fit, tmp_path, settings):
    whole = fit("whole", trainer__max_steps=6, **settings)
    moved = fit("half", trainer__max_steps=3, **settings).path.rename(tmp_path / "moved")
    resumed = melrl.fit(moved / "config.yaml", {"trainer.max_steps": 6}, ckpt_path="last")
    assert resumed.path == moved
    assert whole.metrics()["train/grad_norm"].max() > 0
    assert_same_run(moved, whole.path)


def test_steps_after_the_last_checkpoint_are_done_again_and_not_doubled(fit, copy, finished):
    saved_steps(copy)[4].unlink()
    with (copy / "experiences.jsonl").open("a") as file:
        file.write('{"step": 5, "torn')
    assert_same_run(fit(ckpt_path="last").path, finished.path)


def signalling_reward(problem, text):
    """Asks the run to stop while it grades the greedy answers of the first validation after step 2."""
    if problem.extra.get("held_out") and 2 in melrl.Run("run").metrics().index and Path("armed").exists():
        Path("armed").unlink()
        signal.raise_signal(signal.SIGTERM)
    return toy_reward(problem, text)


@pytest.mark.slow
def test_a_signal_during_validation_saves_the_step_and_the_resume_validates_it(fit, tmp_path):
    (tmp_path / "held.jsonl").write_text('{"question": "b", "answer": "a", "held_out": true}')
    reward = {"class_path": "FunctionReward", "init_args": {"function": signalling_reward, "require_finished": False}}
    settings = {"model__objective": "GRPO", "data__reward": reward, "data__validation": ["held.jsonl"]}
    handler = signal.getsignal(signal.SIGTERM)
    Path("armed").touch()
    with pytest.raises(SystemExit, match="143"):
        fit(**settings)
    assert signal.getsignal(signal.SIGTERM) is handler
    assert (max(saved_steps(Path("run"))), melrl.Run("run").validation_steps()) == (3, [0])
    assert_same_run(fit(ckpt_path="last", **settings).path, fit("whole", **settings).path)


@pytest.mark.slow
def test_last_starts_a_run_that_has_no_checkpoint_and_leaves_a_finished_one(fit, finished, caplog):
    for _ in range(2):
        assert_same_run(fit(ckpt_path="last").path, finished.path)
    assert "Changed" not in caplog.text


def test_a_checkpoint_holds_no_base_weights_and_needs_no_pickle(finished):
    checkpoint = torch.load(saved_steps(finished.path)[4], weights_only=True)
    assert checkpoint["format_version"] == 3
    assert all(".lora_" in name for name in checkpoint["state_dict"])
    assert len(checkpoint["optimizer_states"][0]["state"]) == len(checkpoint["state_dict"])


@pytest.mark.slow
def test_the_last_n_and_the_best_are_kept(fit):
    run = fit(
        trainer__checkpoints={"every": 1, "keep_last": 2, "best_by": "val/toy/avg@4"},
        trainer__val_check_interval=1,
        trainer__max_steps=8,
        model__optimizer__learning_rate=0,  # so the best step is wherever the samples put it
    )
    best = run.metrics()["val/toy/avg@4"].idxmax()
    assert best < 7
    assert list(saved_steps(run.path)) == [best, 7, 8]
    assert melrl.validate(run.path / "config.yaml", ckpt_path="best").validation().equals(run.validation(best))


def test_a_new_run_never_overwrites_an_old_one(parts, copy, finished):
    def fit(ckpt_path=None):
        melrl.Trainer(4, default_root_dir="run").fit(*parts(), ckpt_path)

    with pytest.raises(MelrlError, match="already holds a run"):
        fit()
    with pytest.raises(MelrlError, match="would overwrite"):
        fit(ckpt_path=saved_steps(copy)[2])
    shutil.move(copy / "checkpoints", "aside")
    with pytest.raises(MelrlError, match="no checkpoint to resume from"):
        fit(ckpt_path="last")
    shutil.move("aside", copy / "checkpoints")
    assert_same_run(copy, finished.path)


@pytest.mark.parametrize("name", ["config.yaml", "metrics.csv", "rollouts.jsonl", "curves"])
def test_a_users_own_file_in_the_folder_is_not_overwritten(parts, tmp_path, name):
    (tmp_path / name).write_text('{"step": 7}\n')
    with pytest.raises(MelrlError, match=f"already has a {name}"):
        melrl.Trainer(default_root_dir=".").fit(*parts())


def failing_reward(problem, text):
    return 1 / 0


@pytest.mark.slow
def test_a_branch_that_dies_in_its_first_validation_resumes_as_a_branch(fit, finished):
    with pytest.raises(MelrlError, match="reward function"):
        fit(ckpt_path=saved_steps(finished.path)[2], data__reward=failing_reward)
    assert list(fit(ckpt_path="last").metrics().index) == [2, 3, 4]


def test_an_earlier_checkpoint_branches_into_a_new_folder(fit, finished):
    branch = fit(ckpt_path=saved_steps(finished.path)[2])
    assert list(branch.metrics().index) == [2, 3, 4]
    assert branch.validation().equals(finished.validation())


@pytest.mark.slow
def test_a_start_that_fails_leaves_the_folder_free(fit, finished):
    with pytest.raises(MelrlError, match="Cannot load"):
        fit(model__name="./no/such/model")
    assert_same_run(fit().path, finished.path)


@pytest.mark.parametrize("damage", ["truncated", "flipped", "newer"])
def test_a_bad_checkpoint_is_refused_with_the_cause(parts, copy, damage):
    path = saved_steps(copy)[4]
    data = path.read_bytes()
    if damage == "newer":
        torch.save({**last_checkpoint(copy), "format_version": 4}, path)
    else:
        path.write_bytes(data[:-100] if damage == "truncated" else data[:30000] + bytes(2000) + data[32000:])
    with pytest.raises(MelrlError, match="format 4" if damage == "newer" else "truncated or damaged"):
        melrl.Trainer(4, default_root_dir="run").fit(*parts(), "last")


def test_another_base_or_adapter_shape_is_refused_and_changes_nothing(fit, copy, finished, tiny_model):
    with pytest.raises(MelrlError, match="has other weights"):
        fit(ckpt_path="last", model__name=tiny_model(characters=TOY_CHARACTERS, seed=1))
    with pytest.raises(MelrlError, match=r"model\.lora\.rank=2, not 4"):
        fit(ckpt_path="last", model__lora__rank=4)
    with pytest.raises(MelrlError, match=r"model\.adapter=None, not other"):
        fit(ckpt_path="last", model__adapter="other")
    assert melrl.Run(copy).config == finished.config


def test_changed_settings_and_data_are_named_and_take_effect(fit, copy, caplog):
    run = fit(ckpt_path="last", trainer__max_steps=5, model__optimizer__learning_rate=0.5, data__train__limit=4)
    assert "model.optimizer.learning_rate: 0.003 -> 0.5" in caplog.text
    assert "problems.train.fingerprint" in caplog.text
    assert run.metrics()["train/learning_rate"][5] == 0.5
    assert run.info["changes"][0]["step"] == 4


def test_an_automatic_dtype_is_reused_on_other_hardware(fit, monkeypatch):
    # The processor is faked, and oneDNN refuses bf16 on a real one that lacks it.
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    for steps, native in ((1, True), (2, False)):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda native=native: {"avx512_bf16": native})
        settings = ONE_STEP | {"trainer__max_steps": steps, "trainer__accelerator": "cpu"}
        run = fit(ckpt_path="last", model__dtype="auto", **settings)
        assert run.info["model"]["dtype"] == "bfloat16"


@pytest.mark.slow
def test_a_full_disk_leaves_the_previous_checkpoint_whole(fit, finished, monkeypatch):
    fsync = os.fsync

    def fill_up(descriptor):
        for partial in Path("run/checkpoints").glob("*step-000004*"):
            os.truncate(partial, 100)
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fill_up)
        with pytest.raises(MelrlError, match="No space left"):
            fit(trainer__checkpoints__keep_last=1)
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-000002.ckpt"]
    assert_same_run(fit(ckpt_path="last").path, finished.path)
