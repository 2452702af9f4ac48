"""The docs against the code: their examples run, and their lists are whole."""

import re
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

import melrl
from melrl.config.cli import parse
from melrl.problems import find_overlap
from melrl.testing import check_objective
from tests.support import TOY_CHARACTERS, toy_config

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"


@pytest.mark.parametrize(
    ("example", "page"),
    [
        ("retry.py", "extending.md"),
        ("anchored.py", "extending.md"),
        ("letters.py", "extending.md"),
        ("sorting.py", "extending.md"),
        ("my_module.py", "lightning.md"),
    ],
)
def test_the_guides_show_the_examples_as_they_are(example, page):
    assert (DOCS / "examples" / example).read_text() in (DOCS / page).read_text()


def test_the_rewards_pages_settings_build_rewards_that_grade(tmp_path, monkeypatch):
    page = (DOCS / "custom-rewards.md").read_text()
    (tmp_path / "my_rewards.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", page, re.S)))
    monkeypatch.syspath_prepend(tmp_path)
    problem, completion = melrl.Problem("p", "Capital of France?", "Paris"), melrl.Completion(r"\boxed{Paris}")
    scores = []
    for block in re.findall(r"```yaml\n(.*?)```", page, re.S):
        (tmp_path / "block.yaml").write_text(block)
        reward = parse("fit", ["--model.name=x", "--config=block.yaml"]).datamodule.reward
        scores.append(reward.grade([problem], [completion])[0].reward)
    assert scores == [1, 1.1]


def test_the_lightning_pages_subclass_trains(fit, monkeypatch):
    monkeypatch.syspath_prepend(DOCS / "examples")
    metrics = fit(model="my_module.Halving").metrics().loc[1:]
    assert list(metrics["train/learning_rate"]) == [0.003, 0.003, 0.0015, 0.0015]
    assert (metrics["train/longest"] >= metrics["train/length"]).all()


def test_the_guides_objective_passes_the_check(monkeypatch):
    monkeypatch.syspath_prepend(DOCS / "examples")
    assert check_objective(import_module("retry").Retry()) is None
    stateful = import_module("anchored").Anchored()
    check_objective(stateful)
    assert stateful.baseline == 0


def test_the_guides_task_trains(tiny_model):
    source, names = (DOCS / "examples" / "sorting.py").read_text(), {"__name__": "__main__"}
    assert len(source.splitlines()) <= 20
    exec(source.replace("HuggingFaceTB/SmolLM2-135M-Instruct", tiny_model()).replace("steps=10", "steps=1"), names)
    assert names["run"].records("rollouts")["question"].str.startswith("Sort these words").all()
    problem = melrl.Problem("1", "", "", {"words": "tiger apple river"})
    assert names["is_sorted"](problem, "Apple, river, tiger.") and not names["is_sorted"](problem, "tiger apple river")


def test_an_objective_and_a_reward_run_from_files_in_the_working_directory(tiny_model, tmp_path):
    shutil.copy(DOCS / "examples" / "retry.py", tmp_path / "my_file.py")
    shutil.copy(DOCS / "examples" / "letters.py", tmp_path)
    config = toy_config(tmp_path, tiny_model(characters=TOY_CHARACTERS, initializer_range=0.03))
    config.write_text(config.read_text().replace("tests.support.toy_reward", "MathReward"))
    flags = [
        "--model.objective=my_file.Retry",
        "--model.objective.weight=2",
        "--data.reward=letters.starts_with_letter",
    ]
    command = [Path(sys.executable).with_name("melrl"), "fit", f"--config={config}", "--trainer.default_root_dir=run"]
    result = subprocess.run([*command, *flags], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    run = melrl.Run(tmp_path / "run")
    assert run.config["model"]["objective"] == {"class_path": "my_file.Retry", "init_args": {"weight": 2}}
    assert (run.metrics()[["retry/rescued", "retry/nll", "time/retry", "train/reward"]].sum() > 0).all()


def test_the_studys_problems_never_change_and_its_splits_share_none(tmp_path):
    subprocess.run([sys.executable, DOCS / "results" / "stories.py", tmp_path], check=True)
    train, test = (melrl.load_problems(tmp_path, split) for split in ("train", "test"))
    assert (len(train), len(test), test.fingerprint) == (1336, 200, "5c99a81dcfde228b")
    assert not find_overlap(train, test)


@pytest.mark.parametrize("package", ["", ".objectives", ".problems", ".report", ".rewards", ".testing"])
def test_every_public_name_exists_and_is_listed(package):
    module, listed = import_module(f"melrl{package}"), set(re.findall(r"`(\w+)[`(]", (DOCS / "api.md").read_text()))
    assert all(hasattr(module, name) for name in module.__all__)
    assert set(module.__all__) <= listed


def test_every_setting_and_metric_is_documented(tiny_model, tmp_path):
    config = toy_config(
        tmp_path, tiny_model(characters=TOY_CHARACTERS), max_steps=1, default_root_dir=str(tmp_path / "run")
    )
    cli = parse("fit", [f"--config={config}", "--model.objective.base.kl_weight=0.1"])
    run = cli.trainer.fit(cli.model, cli.datamodule)
    settings, method = ((DOCS / page).read_text() for page in ("configuration.md", "method.md"))
    for section in ("model", "data", "trainer"):
        for key, value in run.config[section].items():
            nested = isinstance(value, dict) and "class_path" not in value and key != "train"
            assert all(f"`{name}`" in settings for name in ([f"{key}.{part}" for part in value] if nested else [key]))
    assert [name for name in run.metrics() if f"`{name}`" not in method and not name.startswith("val/")] == []


def test_links_between_pages_lead_somewhere():
    for page in [ROOT / "README.md", *DOCS.glob("*.md")]:
        for target in re.findall(r"\]\((?!http)([\w./-]+)(?:#[\w-]+)?\)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
