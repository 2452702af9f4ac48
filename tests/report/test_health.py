import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import melrl
from melrl.report.health import findings, findings_of
from tests.support import SHORT, toy_reward

STEPS = 20
FALLS = np.linspace(0.65, 0, STEPS)


def log(**changes):
    """A healthy run's metrics, with other values for some."""
    usual = {"reward": 0.5, "right": 0.5, "length": 100, "finished": 0.9, "entropy": 0.8, "mixed_groups": 0.6}
    columns = {f"train/{name}": value for name, value in (usual | {"grad_norm": 0.3} | changes).items()}
    return pd.DataFrame(columns, index=range(1, STEPS + 1)).rename(columns={"train/score": "val/set/pass@1"})


@pytest.mark.parametrize(
    ("changes", "checks"),
    [
        ({}, []),
        ({"right": FALLS, "reward": -FALLS}, ["reward"]),
        ({"right": FALLS, "reward": FALLS}, []),
        ({"length": np.geomspace(100, 1, STEPS), "right": FALLS, "reward": FALLS}, ["short"]),
        ({"length": np.geomspace(100, 2, STEPS)}, []),  # short, and still as right
        ({"finished": np.linspace(1, 0.2, STEPS)}, ["capped"]),
        ({"finished": 0.3}, ["capped"]),
        ({"finished": np.linspace(0.1, 1, STEPS)}, []),
        ({"entropy": np.geomspace(1, 0.001, STEPS), "mixed_groups": 0.05}, ["entropy"]),
        ({"entropy": np.geomspace(1, 0.001, STEPS), "mixed_groups": 0.05, "right": 0.97}, []),
        ({"entropy": np.nan, "grad_norm": 0, "mixed_groups": 0}, ["stalled"]),
        ({"kl": 0.01, "mixed_groups": 0}, ["stalled"]),
        ({"score": FALLS}, ["validation"]),
        ({"score": np.linspace(0.5, 0.42, STEPS)}, []),
    ],
)
def test_each_check_fires_on_its_fault_alone_and_later_steps_change_nothing(changes, checks):
    found = findings(log(**changes), {"set": 200})
    assert [each.check for each in found] == checks
    for each in found:
        assert findings(log(**changes).loc[: each.step], {"set": 200}) == [each]


def test_a_small_benchmarks_noise_is_no_fall():
    assert not findings(log(score=np.linspace(8 / 30, 3 / 30, STEPS)), {"set": 30})


def test_no_check_fires_on_the_studys_runs(tmp_path):
    with tarfile.open(Path(__file__).parents[2] / "docs/results/runs.tar.xz") as archive:
        wanted = [each for each in archive if not each.name.endswith(".jsonl")]
        archive.extractall(tmp_path, wanted, filter="data")
    runs = [melrl.Run(info.parent) for info in tmp_path.glob("*/run.json")]
    assert len(runs) == 32 and [(run, found) for run in runs if (found := findings_of(run))] == []


def pays_for_silence(problem, text):
    return melrl.Verdict(
        melrl.Status.RIGHT if toy_reward(problem, text) or len(text) > 3 else melrl.Status.WRONG, -len(text)
    )


def test_a_run_that_learns_to_say_nothing_is_told_once_even_across_a_resume(fit, caplog, capsys):
    settings = SHORT | {"data__reward": f"{__name__}.pays_for_silence", "model__optimizer__learning_rate": 0.03}
    settings |= {"data__validation": [], "trainer__checkpoints__every": 20}
    run = fit(**settings, trainer__max_steps=14)
    fit(**settings, trainer__max_steps=15, ckpt_path="last")
    found = findings_of(run)
    assert {"reward", "short"} <= {each.check for each in found}
    assert [caplog.text.count(each.text) for each in found] == [1] * len(found)
    summary = capsys.readouterr().out
    assert "melrl view" in summary and "gain" not in summary
