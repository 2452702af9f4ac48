import argparse
import os
from pathlib import Path

import pandas as pd
import pytest
import torch

import melrl
from melrl.cli import main
from melrl.cli.study import _axis
from melrl.config.cli import parse
from melrl.errors import MelrlError
from melrl.report.sweep import Candidate, Sweep
from melrl.workflows.study.jobs import assign_slots
from tests.report.synthetic_runs import write_run

RATE, WEIGHT = "model.optimizer.learning_rate", "model.objective.weight"


@pytest.fixture
def importable(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"grid": {RATE: [1e-4, "0.0001"]}}, "the same config"),
        ({"grid": {RATE: "1e-4"}}, "a list of values"),
        ({"grid": {RATE: [1e-4, "fast"]}}, "learning_rate"),
        ({"grid": {RATE: [1, 2]}, "overrides": {RATE: 3}}, "both in the grid and"),
        ({"grid": {RATE: [*range(20)], WEIGHT: [*range(20)]}}, "at most 256"),
        ({"grid": {"model.objective.wieght": [1, 2]}}, "No method of the study has"),
        ({"grid": {"trainer.max_steps": [1, 2]}}, "are one method"),
        ({"grid": {"seed_everything": [1, 2]}}, "option of their own"),
        ({"grid": {"data.max_new_tokens": [4, 8]}}, r"Set data\.evaluation\.max_new_tokens"),
        ({"grid": {"data.train.limit": [3, 4]}, "holdout": 1}, "the same data.train"),
        ({"holdout": 2}, "a grid: give one"),
        ({"sweep_seeds": [0]}, "a holdout: give one"),
        ({"primary": "math500/pass@1"}, "benchmark must be one of"),
        ({"primary": "toy/avg@3:curve"}, "metric must be one of"),
        ({"devices": [0, 1], "overrides": {"trainer.accelerator": "cpu"}}, "set only its jobs"),
        ({"jobs": 0}, "at least 1"),
    ],
)
def test_a_mistake_is_refused_before_anything_trains(toy, options, cause):
    with pytest.raises(MelrlError, match=cause):
        melrl.study(toy, "study", methods=["MEL"], **options)
    assert not Path("study").exists()


def test_a_later_method_with_nothing_to_validate_on_is_refused_before_anything_trains(toy):
    Path("blind.yaml").write_text("data: {validation: []}")
    with pytest.raises(MelrlError, match=r"set data\.validation"):
        melrl.study(toy, "study", methods=["GRPO", "blind.yaml"])
    assert not Path("study").exists()


def test_a_grids_values_are_split_at_the_commas_between_them():
    assert _axis("a.b=1e-5, 2e-4") == ("a.b", ["1e-5", "2e-4"])
    assert _axis("--a=[0.9,0.95],null,'x,y'") == ("a", ["[0.9,0.95]", "null", "x,y"])
    for text in ("a", "a=", "a=[1,2", "a=1,,2"):
        with pytest.raises(argparse.ArgumentTypeError, match="KEY=A,B"):
            _axis(text)


@pytest.mark.parametrize(
    ("jobs", "devices", "ranks", "shares"),
    [
        (None, [0, 1, 3], 1, ["4", "5", "7"]),
        (None, [0, 1, 2, 3], 2, ["4,5", "6,7"]),
        (2, [], 1, ["4,5", "6,7"]),
        (3, [1, 2], 1, ["5", "6", "5"]),
    ],
)
def test_gpus_are_shared_out_among_those_that_are_visible(jobs, devices, ranks, shares, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": "4,5,6,7"})
    assert [slot["CUDA_VISIBLE_DEVICES"] for slot in assign_slots(jobs, devices, ranks, True)] == shares
    with pytest.raises(MelrlError, match="from 0 to 3"):
        assign_slots(jobs, [0, 4], ranks, True)


def test_a_holdout_is_the_same_for_every_seed_and_holds_no_benchmarks_problem(toy):
    def sets(*flags):
        data = parse("fit", [f"--config={toy}", "--data.train.limit=8", "--data.holdout=2", *flags]).datamodule
        data.setup("fit")
        (name, held), (train,) = *data.benchmarks.items(), data.training_sets
        return name, *({len(each.question) for each in problems} for problems in (held, train.problems))

    name, held, train = sets()
    assert (name, len(held), len(train)) == ("problems-holdout", 2, 3)
    benchmark = {
        len(each.question) for each in melrl.load_problems(melrl.Source(str(toy.parent / "problems.jsonl"), skip=5))
    }
    assert len(held | train | benchmark) == 8
    assert sets("--seed_everything=7") == (name, held, train)
    with pytest.raises(MelrlError, match="leaves none of the 5"):
        sets("--data.holdout=5")


def test_a_sweep_finds_each_methods_best_setting_and_says_when_it_is_at_the_edge(tmp_path, caplog):
    gains = {("GRPO", "1"): 0, ("GRPO", "2"): 4, ("GRPO", "3"): 0, ("MEL", "1"): -3, ("MEL", "2"): 0, ("MEL", "3"): 4}
    sweep = Sweep(
        [
            Candidate(name, {RATE: rate}, [write_run(tmp_path / (name + rate), name, gain=gain)])
            for (name, rate), gain in gains.items()
        ],
        "avg@k",
    )
    sweep.warn_of_ties_and_edges()
    assert sweep.best == [1, 5] and "MEL's best" in caplog.text and "GRPO's best" not in caplog.text
    (axes,) = sweep.chart().axes
    assert [score for line in axes.lines for score in line.get_ydata()] == list(sweep.table["score"])
    assert [label.get_text() for label in axes.get_xticklabels()] == ["1", "2", "3"]


def test_a_tie_is_reported_and_seeds_that_differ_otherwise_are_refused(tmp_path, caplog):
    first, other = write_run(tmp_path / "a"), write_run(tmp_path / "b", seed=1, info={"data.train.fingerprint": "new"})
    Sweep([Candidate("GRPO", {RATE: rate}, [first]) for rate in "12"], "pass@1").warn_of_ties_and_edges()
    assert "GRPO's best settings tie" in caplog.text
    with pytest.raises(MelrlError, match="were trained differently"):
        Sweep([Candidate("GRPO", {RATE: "1"}, [first, other])], "pass@1")


def test_each_setting_meets_the_baselines_objective_at_that_setting(tmp_path):
    arms = [(name, rate) for name in ("GRPO", "MEL") for rate in (1, 2)]
    found = melrl.compare([write_run(tmp_path / f"{name}{rate}", name, config={RATE: rate}) for name, rate in arms])
    rivals = found.differences.groupby("method")["against"].agg(set)
    assert "GRPO (learning_rate=2)" in rivals["MEL (learning_rate=2)"] - rivals["MEL (learning_rate=1)"]


def test_equal_tokens_are_those_of_the_costliest_method_whatever_its_name(toy, monkeypatch):
    def pretend(jobs, slots):
        for job in jobs:
            name, flags = job.folder.name.partition("-")[0], dict(each.split("=", 1) for each in job.arguments)
            budget, cost = flags.get("--trainer.max_generated_tokens"), {"ERL": 2000 + 1000 * job.seed}.get(name, 500)
            config = {"trainer.max_generated_tokens": int(budget)} if budget else {}
            steps = int(budget or 4 * cost) // cost
            write_run(job.folder, name, seed=job.seed, steps=steps, tokens_per_step=cost, config=config)

    monkeypatch.setattr("melrl.workflows.study.run_all", pretend)
    monkeypatch.setattr("melrl.report.Comparison.save", lambda *_: None)
    found = melrl.study(toy, "study", methods=["GRPO", "ERL", "SDPO"], seeds=[0, 1], equal_tokens=True)
    budgets = {run.name: melrl.Run(run).metrics()["tokens/generated"].max() for run in Path("study").glob("*-equal-*")}
    assert budgets == {f"{m}-equal-tokens-seed{s}": 8000 + 4000 * s for m in ("GRPO", "SDPO") for s in (0, 1)}
    rivals = found.differences.groupby("method")["against"].agg(set)
    assert rivals["ERL"] == {"Untrained", "GRPO", "GRPO (token budget)", "SDPO (token budget)"}
    assert rivals["SDPO (token budget)"] - rivals["SDPO"] == {"GRPO (token budget)"}
    for methods, cause in ((["GRPO"], "a method to set against GRPO"), (["GRPO", "SFT"], "SFT generates no tokens")):
        with pytest.raises(MelrlError, match=cause):
            melrl.study(toy, "other", methods=methods, equal_tokens=True)


def test_no_setting_is_chosen_from_runs_that_ran_out_of_time(toy, monkeypatch, no_curves):
    def run_here(jobs, slots):
        for job in jobs:
            assert main(["fit", *job.arguments, f"--trainer.default_root_dir={job.folder}"]) == 0

    monkeypatch.setattr("melrl.workflows.study.run_all", run_here)
    limits = {"trainer.max_time": "00:00:00:01", "trainer.max_steps": 10_000}
    with pytest.raises(MelrlError, match="ran out of time"):
        melrl.study(toy, "study", methods=["GRPO"], seeds=[0], grid={RATE: [1e-3, 2e-3]}, holdout=2, overrides=limits)


@pytest.mark.slow
def test_a_sweep_trains_side_by_side_and_charts_a_method_that_lacks_the_setting(toy, importable, capsys):
    command = ["study", f"--config={toy}", "--out=study", "--seeds=0", "--jobs=2", "--trainer.max_steps=1"]
    assert main([*command, "--grid", f"{WEIGHT}=0.5,2", "--primary=TOY/avg@k"]) == 0
    assert "MEL (weight=0.5)" in capsys.readouterr().out
    assert list(pd.read_csv("study/report/sweep.csv")[WEIGHT].fillna(0)) == [0, 0.5, 2]
    assert (
        "step 1/1" in Path("study/MEL-weight=0.5-seed0/fit.log").read_text()
        and Path("study/report/sweep.png").is_file()
    )


@pytest.mark.slow
def test_settings_are_chosen_on_held_out_problems_by_runs_that_score_no_benchmark(toy, importable):
    options = {"grid": {RATE: [1e-9, 0.03]}, "holdout": 2, "seeds": [1], "sweep_seeds": [5], "primary": "toy/avg@k"}
    found = melrl.study(toy, "study", methods=["GRPO"], jobs=2, **options)
    tried = {run.name: melrl.Run(run) for run in Path("study/sweep").glob("*-seed5")}
    assert [list(run.info["data"]["validation"]) for run in tried.values()] == [["problems-holdout"]] * 2
    best = max(tried.values(), key=lambda run: run.metrics()["val/average/avg@4"].iloc[-1])
    final = melrl.Run(best.path.parent.parent / best.path.name.replace("seed5", "seed1"))
    assert final.info["data"]["train"]["problems"] == 5 and "Chosen on 2 held-out" in found.notes[-1]
    assert melrl.compare(Path("study").iterdir()).table["method"].unique().tolist() == ["Untrained", "GRPO"]


@pytest.mark.slow
def test_a_job_is_no_rank_of_an_earlier_run_in_this_process(toy, importable, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")
    Path("unranked.py").write_text(
        "import os\ndef reward(problem, text):\n    assert 'LOCAL_RANK' not in os.environ\n    return 1.0"
    )
    overrides = {"data.reward": "unranked.reward", "trainer.max_steps": 1}
    assert "GRPO" in melrl.study(toy, "study", methods=["GRPO"], seeds=[0], overrides=overrides).text()


@pytest.mark.slow
def test_a_job_that_fails_ends_the_study_and_names_its_log(toy, importable):
    with pytest.raises(MelrlError, match=r"seed\d stopped with status 1\. .*fit\.log says why"):
        melrl.study(toy, "study", methods=["GRPO"], jobs=2, overrides={"model.name": "./nowhere"})
    assert not Path("study/GRPO-seed2").exists()
