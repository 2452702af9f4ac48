"""A result carries the settings that produced it."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import yaml

import melrl
from melrl import MelrlError
from melrl.training.checkpoints import saved_steps
from tests.support import ONE_STEP, slow


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def methods(*runs):
    return set(melrl.compare(runs).table["method"]) - {"Untrained"}


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        slow({"model__objective": "GRPO"}, "model.objective.class_path"),
        ({"model__optimizer__learning_rate": 0.1}, "learning_rate: 0.003 -> 0.1"),
        slow({"seed_everything": 1}, "seed_everything"),
        ({"data__train__limit": 4}, "problems.train.fingerprint"),
        slow({"data__evaluation__samples": 2}, "data.evaluation.samples"),
        slow({"data__group_size": 4, "trainer__max_steps": 9, "trainer__max_generated_tokens": 1}, "data.group_size"),
    ],
)
def test_a_finished_run_takes_no_settings_that_it_was_not_trained_with(fit, copy, settings, named):
    before = contents(copy)
    with pytest.raises(MelrlError, match=f"has no step left.*{named}"):
        fit(ckpt_path="last", **settings)
    assert contents(copy) == before


@pytest.mark.slow
def test_a_run_that_changed_midway_is_labelled_and_pooled_with_no_other(fit, copy):
    fit(ckpt_path="last", trainer__max_steps=5, model__objective="GRPO")
    whole = fit("whole", trainer__max_steps=5, model__objective="GRPO", seed_everything=1)
    assert methods(copy, whole) == {"GRPO", "GRPO (changed after step 4)"}


def test_a_branch_with_other_settings_is_labelled_too(fit, finished):
    branch = fit(ckpt_path=saved_steps(finished.path)[2], model__objective="GRPO")
    assert methods(finished, branch) == {"MEL", "GRPO (changed after step 2)"}


@pytest.mark.slow
def test_more_steps_and_other_budgets_are_no_change(fit, copy):
    fit(ckpt_path="last", trainer__max_steps=5, model__compute__micro_batch_tokens=50)
    assert methods(copy, fit("other", trainer__max_steps=5, seed_everything=1)) == {"MEL"}


def test_a_changed_validation_file_never_joins_the_old_curve(fit, copy, tmp_path):
    (tmp_path / "toy.jsonl").write_text('{"question": "b", "answer": "a"}')
    before = contents(copy)
    with pytest.raises(MelrlError, match="The problems of toy have changed"):
        fit(ckpt_path="last", trainer__max_steps=6, data__validation=["toy.jsonl"])
    assert contents(copy) == before


@pytest.mark.slow
def test_scores_from_before_a_change_of_validation_are_left_out(fit, copy):
    fit(ckpt_path="last", trainer__max_steps=7, data__evaluation__temperature=1.5)
    assert any("validated in another way up to step 4" in note for note in melrl.compare([copy]).notes)


def test_a_study_refuses_a_folder_of_other_settings(toy, finished, tmp_path):
    folder = Path(shutil.copytree(finished.path, tmp_path / "study" / "MEL-seed0"))
    before = contents(folder)
    with pytest.raises(MelrlError, match=r"MEL-seed0 was made with other settings .*learning_rate: 0.003 -> 0.1"):
        melrl.study(toy, "study", seeds=[0], overrides={"model.optimizer.learning_rate": 0.1})
    assert contents(tmp_path / "study") == before


@pytest.mark.slow
def test_validate_says_when_it_scores_the_untrained_model(finished, caplog):
    melrl.validate(finished.path / "config.yaml", ckpt_path="last")
    assert "untrained" not in caplog.text
    melrl.validate(finished.path / "config.yaml")
    assert "scores the untrained model" in caplog.text


@pytest.mark.parametrize("name", ["rollouts.jsonl", "experiences.jsonl", "metrics.csv", "run.json"])
@pytest.mark.parametrize("damage", [b"\xff\x00 not a row", b"[1, 2]", b'{"step": "x"}', b"[" * 9000], ids=range(4))
def test_a_damaged_file_stops_a_resume_before_it_changes_anything(parts, copy, name, damage):
    first, _, rest = (copy / name).read_bytes().partition(b"\n")
    (copy / name).write_bytes(b"\n".join([first, damage, rest]))
    before = contents(copy)
    with pytest.raises(MelrlError, match=f"{name}.* is damaged"):
        melrl.Trainer(5, default_root_dir="run").fit(*parts(), ckpt_path="last")
    assert contents(copy) == before


def exiting_reward(problem, text):
    sys.exit(0)


def test_a_reward_that_exits_is_a_failure(fit):
    with pytest.raises(MelrlError, match=r"raised SystemExit on problem \w+ \(.*test_history.py, line"):
        fit(**ONE_STEP, data__reward=exiting_reward)


def test_saving_fewer_rollouts_from_a_resume_on_is_no_change_of_method(fit, copy):
    run = fit(ckpt_path="last", trainer__max_steps=5, trainer__save_all_rollouts=False)
    assert list(run.records("rollouts").groupby("step").size()) == [18, 18, 18, 18, 12]
    assert methods(copy) == {"MEL"}


@pytest.mark.slow
def test_a_run_from_before_a_setting_existed_counts_as_having_its_default(fit, copy):
    config, info = melrl.Run(copy).config, melrl.Run(copy).info
    data, evaluation = config["data"], info["evaluation"]
    del data["keep_overlap"], data["prompt"]["stop"], data["validation"][0]["limit"], data["train"]["skip"]
    del data["evaluation"]["top_p"], data["reward"]["init_args"]["batched"], config["trainer"]["save_all_rollouts"]
    del config["model"]["objective"]["init_args"]["base"]["init_args"]["clip"], config["model"]["lora"]["targets"]
    del (
        info["defaults"],
        evaluation["top_p"],
        evaluation["prompt"]["stop"],
        evaluation["reward"]["init_args"]["batched"],
    )
    (copy / "config.yaml").write_text(yaml.safe_dump(config))
    (copy / "run.json").write_text(json.dumps(info))

    assert methods(copy, fit("new", seed_everything=1)) == {"MEL"}
    with pytest.raises(MelrlError, match=r"base\.clip: 0\.2 -> 0\.3"):
        fit(ckpt_path="last", model__objective__base__clip=0.3)
    assert fit(ckpt_path="last").info["changes"] == []
