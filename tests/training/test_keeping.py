"""A run loses no step that it could save, and touches nothing that it did not write."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

import melrl
from melrl import MelrlError
from melrl.config.cli import parse
from melrl.objectives import GRPO, Plan
from melrl.training.checkpoints import find_checkpoint, saved_steps
from tests.support import ONE_STEP, SHORT, assert_same_run, fit_on_ranks, slow, toy_reward


def by_the_clock(problem, text):
    """Each benchmark's rows say at which steps they are solved."""
    step = max(melrl.Run("run").metrics().index, default=-1) + 1
    return step in problem.extra["solved_at"] if "solved_at" in problem.extra else toy_reward(problem, text)


@pytest.fixture
def scripted(fit):
    """Fits with benchmarks that are solved at chosen steps."""

    def run(steps, best_by, **solved_at):
        for name, at in solved_at.items():
            Path(f"{name}.jsonl").write_text(json.dumps({"question": "b.b", "answer": "a", "solved_at": at}))
        return fit(
            ckpt_path="last",
            **SHORT,
            data__reward=melrl.FunctionReward(by_the_clock, require_finished=False),
            data__validation=[f"{name}.jsonl" for name in solved_at],
            trainer__max_steps=steps,
            trainer__val_check_interval=1,
            trainer__checkpoints={"every": 1, "keep_last": 1, "best_by": f"val/{best_by}/pass@1"},
        ).path

    return run


@pytest.mark.parametrize(("best_by", "best"), [slow("one", 1), ("average", 3)])
def test_one_more_benchmark_deletes_no_best_checkpoint(scripted, best_by, best):
    scripted(2, best_by, one=[1])
    run = scripted(4, best_by, one=[1], two=[3])
    assert set(saved_steps(run)) == {1, best, 4}
    assert find_checkpoint(run, "best") == saved_steps(run)[best]


@pytest.mark.slow
def test_with_one_benchmark_fewer_the_best_average_is_over_those_that_are_left(scripted):
    scripted(1, "average", one=[2], two=[0], three=[0], four=[])
    run = scripted(3, "average", one=[2], four=[])
    assert find_checkpoint(run, "best") == saved_steps(run)[2]


@pytest.mark.slow
def test_checkpoints_that_were_to_be_kept_outlive_a_resume_that_keeps_fewer(fit):
    fit(**SHORT, trainer__max_steps=2, trainer__checkpoints={"every": 1, "keep_last": -1})
    for steps in (4, 5):
        run = fit(
            ckpt_path="last", **SHORT, trainer__max_steps=steps, trainer__checkpoints={"every": 1, "keep_last": 1}
        )
        assert list(saved_steps(run.path)) == [0, 1, 2, steps]


def test_a_resume_leaves_the_users_files_alone(fit, copy):
    mine = [copy / name for name in ("notes.jsonl", "validation/step-9.jsonl", "checkpoints/step-9.ckpt", ".x.partial")]
    for path in mine:
        path.write_text('{"step": 9}\n{"step": "late"}\n')
    fit(ckpt_path="last", trainer__max_steps=5)
    assert {path.read_text() for path in mine} == {'{"step": 9}\n{"step": "late"}\n'}


class Noting(GRPO):
    def plan(self, groups, actor):
        return super().plan(groups, actor) + Plan(records={"notes": [{}]})


def test_records_are_never_added_to_a_users_file(fit):
    Path("run").mkdir()
    Path("run/notes.jsonl").write_text('{"step": 9}\n')
    with pytest.raises(MelrlError, match=r"notes\.jsonl, and did not write that file"):
        fit(**ONE_STEP | {"model__objective": Noting()})
    assert Path("run/notes.jsonl").read_text() == '{"step": 9}\n'


@pytest.mark.slow
def test_records_that_format_2_did_not_list_are_rewound_once_the_run_writes_them_again(fit):
    settings = {"model__objective": Noting(), "data__validation": []}
    run = fit(**settings, trainer__max_steps=3)
    saved_steps(run.path)[3].unlink()
    info = {key: value for key, value in run.info.items() if key != "records"} | {"format_version": 2}
    (run.path / "run.json").write_text(json.dumps(info))
    (run.path / "mine.jsonl").write_text('{"step": 9}\n')
    assert list(fit(**settings, ckpt_path="last").records("notes")["step"]) == [1, 2, 3, 4]
    assert len(run.records("mine")) == 1


def test_a_folder_of_scores_is_not_trained_into(fit, toy):
    scores = melrl.validate(toy, {"trainer.default_root_dir": "run", "data.evaluation.samples": 2})
    with pytest.raises(MelrlError, match="holds scores and no checkpoint"):
        fit(ckpt_path="last")
    assert scores.config["data"]["evaluation"]["samples"] == 2


def is_down():
    return Path("down").exists() and 3 in melrl.Run("run").metrics().index


def flaky(problem, text):
    return 1 / 0 if is_down() else toy_reward(problem, text)


class Flaky(melrl.Reward):
    def grade(self, problems, completions):
        return 1 / 0 if is_down() else melrl.FunctionReward(toy_reward).grade(problems, completions)


@pytest.mark.slow
@pytest.mark.parametrize("reward", ["flaky", "Flaky"])
def test_a_rewards_exception_loses_no_whole_step(fit, finished, reward):
    Path("down").touch()
    with pytest.raises(MelrlError, match="ZeroDivisionError"):
        fit(data__reward=f"{__name__}.{reward}")
    assert max(saved_steps(Path("run"))) == 3
    Path("down").unlink()
    assert_same_run(fit(data__reward=f"{__name__}.{reward}", ckpt_path="last").path, finished.path)


@pytest.mark.slow
def test_a_rewards_exception_on_several_ranks_loses_no_whole_step(toy):
    Path("down").touch()
    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        fit_on_ranks(2, toy, [{"data.reward": f"{__name__}.Flaky", "trainer.default_root_dir": "run"}])
    assert max(saved_steps(Path("run"))) == 3


@dataclass
class Buggy(GRPO):
    def plan(self, groups, actor):
        return 1 / 0 if actor.step == 2 else super().plan(groups, actor)


def test_an_objectives_exception_keeps_its_traceback_and_loses_no_whole_step(fit):
    with pytest.raises(ZeroDivisionError):
        fit(model__objective=Buggy(), data__validation=[])
    assert max(saved_steps(Path("run"))) == 1


def test_the_untrained_model_is_not_handed_over_as_a_killed_runs_last(fit):
    run = fit(**ONE_STEP)
    saved_steps(run.path)[1].unlink()
    with pytest.raises(MelrlError, match="trained 1 steps, and its last checkpoint is of step 0"):
        melrl.export(run, "adapter")
    melrl.export(run, "adapter", step=0)
    assert "for 0 steps" in Path("adapter/README.md").read_text()


@pytest.mark.parametrize(
    "limit", [{"trainer__max_steps": 2}, slow({"trainer__max_steps": 9, "trainer__max_generated_tokens": 5})]
)
def test_a_branch_that_would_train_nothing_is_refused(fit, finished, limit):
    with pytest.raises(MelrlError, match=r"is at step 4.*would train nothing"):
        fit(ckpt_path=saved_steps(finished.path)[4], **limit)
    assert not Path("run/run.json").exists()


@pytest.mark.slow
def test_a_tilde_is_the_home_folder(toy, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    shutil.copytree(parse("fit", [f"--config={toy}"]).model.name, "home/model")
    melrl.fit(toy, {"trainer.default_root_dir": "~/run", "model.name": "~/model", "trainer.max_steps": 1})
    melrl.export("~/run", "~/adapter", base="~/model")
    melrl.validate("~/run/config.yaml", {"trainer.default_root_dir": "~/scores"}, "~/run")
    assert melrl.compare(["~/run"]).verdicts
    melrl.plot_run("~/run", "~/curves")
    assert [path.name for path in tmp_path.iterdir()] == ["home"]
    assert {path.name for path in Path("home").iterdir()} >= {"run", "adapter", "scores", "curves"}
