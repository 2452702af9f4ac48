import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import melrl
from melrl.cli import main
from melrl.errors import MelrlError
from melrl.objectives import Analyst
from tests.support import slow, toy_reward


class Telling(Analyst):
    """Its lesson is the question between two marks, so that a reward can see whose lesson a replay was given."""

    def analyse(self, pairs, actor):
        return [replace(pair, text=f".{pair.problem.question}.") for pair in pairs]


def never_right(problem, text):
    return False


def right_unless_told_to_fail(problem, text):
    if Path("fail").exists() and any(Path("cut").glob("batches/*.json")):
        raise MelrlError("The reward broke.")
    return toy_reward(problem, text)


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_text())


def lessons(folder):
    return [json.loads(line) for line in Path(folder, "lessons.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def probed(toy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("probe")
    melrl.probe(toy, folder)
    return folder


def test_a_probe_tries_the_lessons_that_the_runs_first_step_writes(probed, finished):
    written = finished.records("experiences").query("step == 1 and outcome in ('kept', 'rejected')")
    first = json.loads((probed / "batches/step-000001.json").read_text())
    assert len(written) > 0
    assert [(each["text"], each["own"][0]["correct"]) for each in first["lessons"]] == [
        *zip(written["text"], written["kept"], strict=True)
    ]
    assert summary(probed)["counts"]["problems"] == 6  # one pass over five, in whole steps
    assert (probed / "probe.png").is_file() and not list(probed.rglob("*.ckpt"))


def test_each_kind_of_replay_gets_its_own_prompt(toy, monkeypatch):
    from melrl.engine.actor import PolicyActor

    asked, attempt = [], PolicyActor.attempt

    def spy(actor, problems, *, prompts=None, count=None):
        asked.extend(
            (actor.monitor.current_phase, p.question, q) for p, q in zip(problems, prompts or problems, strict=True)
        )
        return attempt(actor, problems, prompts=prompts, count=count)

    analyst = {"class_path": f"{__name__}.Telling"}
    monkeypatch.setattr(PolicyActor, "attempt", spy)
    melrl.probe(toy, "out", attempts=2, overrides={"model.objective.analyst": analyst})
    told = {
        kind: {prompt.startswith(f".{question}.") for phase, question, prompt in asked if kind in phase}
        for kind in ("own", "another")
    }
    assert told == {"own": {True}, "another": {False}}
    assert {type(prompt) for phase, _, prompt in asked if "no lesson" in phase} == {melrl.Problem}
    assert {len(each[kind]) for each in lessons("out") for kind in ("own", "none")} == {2}


def test_a_probe_that_was_cut_short_resumes_to_the_same_result(toy, probed, caplog):
    settings = {"data.reward": f"{__name__}.right_unless_told_to_fail"}
    Path("fail").touch()
    with pytest.raises(MelrlError, match="The reward broke"):
        melrl.probe(toy, "cut", overrides=settings)
    first = Path("cut/batches/step-000001.json").stat().st_mtime_ns
    Path("fail").unlink()
    for _ in range(2):  # the second has nothing left to do
        assert melrl.probe(toy, "cut", overrides=settings).summary["verdict"] == summary(probed)["verdict"]
        assert lessons("cut") == lessons(probed)
    assert Path("cut/batches/step-000001.json").stat().st_mtime_ns == first


def test_a_folder_of_other_settings_is_refused_and_left_alone(toy, probed, finished):
    shutil.copytree(probed, "copy")
    for options, cause in [
        ({"attempts": 2}, "attempts: 4 -> 2"),
        ({"overrides": {"data.temperature": 0.5}}, "temperature: 1.0 -> 0.5"),
        ({"overrides": {"data.train.limit": 4}}, "train: "),
        ({"ckpt_path": finished.path}, "checkpoint: None -> "),
    ]:
        with pytest.raises(MelrlError, match=f"other settings .*{cause}"):
            melrl.probe(toy, "copy", **options)
    assert Path("copy/probe.json").read_text() == (probed / "probe.json").read_text()
    with pytest.raises(MelrlError, match="is no probe's"):
        melrl.probe(toy, finished.path)


def test_other_weights_in_a_checkpoints_place_are_refused_and_leaving_it_out_is_reported(finished, caplog):
    run = Path(shutil.copytree(finished.path, "run"))
    melrl.probe(run / "config.yaml", "out", problems=1, ckpt_path="last")
    os.utime(run / "checkpoints/step-000004.ckpt", (0, 0))
    with pytest.raises(MelrlError, match=r"other settings \(checkpoint: "):
        melrl.probe(run / "config.yaml", "out", problems=1, ckpt_path="last")
    assert "starting model" not in caplog.text
    assert "step: 0" in melrl.probe(run / "config.yaml", "start", problems=1).text() and "starting model" in caplog.text


@pytest.mark.parametrize("lora", [{"rank": 2}, slow(None)])
def test_a_checkpoint_is_probed_on_its_own_weights_and_its_next_problems(fit, lora, capsys):
    shorter, longer = (
        fit(f"run{steps}", model__lora=lora, data__validation=[], trainer__max_steps=steps) for steps in (2, 3)
    )
    assert main(["probe", f"--config={shorter.path}/config.yaml", "--ckpt_path=last", "--out=out", "--problems=3"]) == 0
    written = longer.records("experiences").query("step == 3 and outcome in ('kept', 'rejected')")
    assert [each["text"] for each in lessons("out")] == list(written["text"]) != []
    assert summary("out")["step"] == 2 and "Own lesson - no lesson" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"data.reward": f"{__name__}.never_right"}, "No group of 6 has both a right and a wrong rollout"),
        ({"model.objective.analyst.max_tokens": 1}, "wrote no whole lesson"),
    ],
)
def test_a_model_with_no_lesson_gets_a_summary_that_says_why(toy, settings, said):
    assert said in " ".join(melrl.probe(toy, "out", overrides=settings).text().split())
    assert said in summary("out")["verdict"] and summary("out")["differences"]["own - none"] is None


def test_settings_that_a_probe_cannot_use_are_reported(toy, caplog):
    melrl.probe(toy, "out", problems=1, overrides={"model.objective": "GRPO", "model.optimizer.learning_rate": 1})
    assert "learning_rate is unused" in caplog.text and "takes MEL's defaults" in caplog.text
    with pytest.raises(MelrlError, match=r"raise data\.group_size"):
        melrl.probe(toy, "other", overrides={"data.group_size": 1})


@pytest.mark.slow
def test_two_sharded_ranks_find_what_one_does(toy, probed):
    flags = ["--trainer.devices=2", "--trainer.accelerator=cpu", "--trainer.strategy=fsdp"]
    done = subprocess.run(
        [sys.executable, "-m", "melrl", "probe", f"--config={toy}", "--out=two", *flags],
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert lessons("two") == lessons(probed) and done.stdout.count("Own lesson - no lesson") == 1
