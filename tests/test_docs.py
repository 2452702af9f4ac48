"""The docs against the code: their examples run, and their lists are whole."""

import os
import re
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import yaml

import melrl
from melrl.config.cli import parse
from melrl.problems import find_overlap
from melrl.testing import check_objective
from tests.support import TOY_CHARACTERS, toy_config

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
GUIDES = DOCS / "guides"


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.S | re.M)


def anchors(page):
    """GitHub's anchors for a page's headings."""
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.S | re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in re.findall(r"^#+ (.*)", prose, re.M)}


@pytest.fixture
def shell(tiny_model, tmp_path):
    """Runs a page's commands as written, in a folder where the quickstart and its model are small stand-ins."""
    config = yaml.safe_load((ROOT / "configs" / "quickstart.yaml").read_text())
    config["data"] |= {"validation": [{"path": "arithmetic", "limit": 4}], "group_size": 2, "max_new_tokens": 8}
    config["trainer"]["max_steps"] = 2
    (tmp_path / "quickstart").write_text(yaml.safe_dump(config))  # a file is found before a packaged name
    shutil.copytree(tiny_model(), tmp_path / config["model"]["name"])
    paths = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}

    def run(script, program="bash -e"):
        env = os.environ | paths | {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
        result = subprocess.run([*program.split(), "-c", script], env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr

    return run


@pytest.mark.slow
def test_the_tutorial_runs(shell):
    page = (DOCS / "tutorial.md").read_text()
    shell("".join(blocks(page, "bash")))
    assert Path("runs/report/report.html").exists() and Path("my-adapter/adapter_config.json").exists()
    shell("".join(blocks(page, "python")), "python")


@pytest.mark.slow
@pytest.mark.parametrize("guide", sorted(GUIDES.glob("*.md")), ids=lambda guide: guide.stem)
def test_a_guides_opening_example_trains(guide, shell):
    opening = guide.read_text().split("\n## ")[0]
    for name, source in zip(re.findall(r"`(\w+\.py)`", opening), blocks(opening, "python"), strict=True):
        Path(name).write_text(source)
    shell("".join(blocks(opening, "bash")))
    runs = [melrl.Run(info.parent) for info in Path().rglob("run.json")]
    assert runs and all(run.metrics().index.max() == 2 for run in runs)


@pytest.mark.slow
def test_the_lightning_pages_example_runs(shell):
    shell(blocks((DOCS / "lightning.md").read_text(), "python")[0], "python")
    assert list(Path().rglob("*.ckpt"))


@pytest.mark.parametrize(
    ("example", "page"),
    [
        ("retry.py", "guides/write-an-objective.md"),
        ("anchored.py", "extending.md"),
        ("letters.py", "guides/write-a-reward.md"),
        ("sorting.py", "guides/write-a-reward.md"),
        ("reach.py", "guides/train-on-episodes.md"),
        ("longer_sums.py", "guides/choose-the-problems.md"),
        ("from_trl.py", "guides/coming-from-trl.md"),
        ("my_module.py", "lightning.md"),
    ],
)
def test_the_pages_show_the_examples_as_they_are(example, page):
    assert (DOCS / "examples" / example).read_text() in (DOCS / page).read_text()


@pytest.mark.parametrize(("status", "left", "requeued"), [(137, 200, True), (1, 5000, False), (0, 200, False)])
def test_the_slurm_script_requeues_only_a_run_that_ran_out_of_time(tmp_path, status, left, requeued):
    ends = {"srun": f"exit {status}", "squeue": f"echo $(($(date +%s) + {left}))", "scontrol": ""}
    for name, end in ends.items():
        Path(name).write_text(f'#!/bin/sh\nprintf "%s\\n" "$@" > {name}.got\n{end}\n')
        Path(name).chmod(0o755)
    given = {"CPUS_PER_TASK": "8", "JOB_NUM_NODES": "2", "NTASKS_PER_NODE": "8", "JOB_ID": "7"}
    env = {f"SLURM_{key}": value for key, value in given.items()} | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    done = subprocess.run(["bash", DOCS / "examples/slurm.sh", "my run", "--config=paper-4b"], env=env)
    assert (done.returncode, Path("scontrol.got").exists()) == (status, requeued)
    words = Path("srun.got").read_text().splitlines()
    assert words[:5] == ["--cpus-per-task=8", "--cpu-bind=none", "--kill-on-bad-exit=1", "melrl", "fit"]
    trainer = parse("plan", words[5:]).trainer
    assert (trainer.num_nodes, trainer.devices, trainer.default_root_dir) == (2, 8, "my run")


def test_the_data_guides_settings_name_sources(tmp_path, monkeypatch):
    Path("my_tasks.py").write_text("def passes_tests(problem, text): return True")
    monkeypatch.syspath_prepend(tmp_path)
    sources = []
    for block in blocks((GUIDES / "train-on-my-data.md").read_text(), "yaml"):
        Path("block.yaml").write_text(block)
        sources.append(parse("fit", ["--model.name=x", "--config=block.yaml"]).datamodule.train)
    assert sources[0].skip == 100 and [source.weight for source in sources[1]] == [3, 1]


def test_the_reward_guides_settings_build_a_reward_that_grades(tmp_path, monkeypatch):
    page = (GUIDES / "write-a-reward.md").read_text()
    Path("my_rewards.py").write_text(blocks(page, "python")[-1])
    Path("block.yaml").write_text(*blocks(page, "yaml"))
    monkeypatch.syspath_prepend(tmp_path)
    reward = parse("fit", ["--model.name=x", "--config=block.yaml"]).datamodule.reward
    problem, completion = melrl.Problem("p", "Capital of France?", "Paris"), melrl.Completion(r"\boxed{Paris}")
    assert reward.grade([problem], [completion])[0].reward == 1.1


@pytest.mark.slow
def test_the_math_examples_are_graded_as_the_table_says():
    table = re.search(r"\| Reference \| Right \| Wrong \|\n.*?\n(.*?)\n\n", (DOCS / "rewards.md").read_text(), re.S)[1]
    reward = melrl.MathReward()
    for row in table.splitlines():
        (reference,), right, wrong = (re.findall(r"`(.*?)`", cell) for cell in row.strip("|").split("|"))
        replies = [melrl.Completion(rf"\boxed{{{answer}}}") for answer in right + wrong]
        verdicts = reward.grade([melrl.Problem("p", "", reference)] * len(replies), replies)
        assert [verdict.reward for verdict in verdicts] == [1] * len(right) + [0] * len(wrong), row
    reward.close()


def test_the_lightning_pages_subclass_trains(fit, monkeypatch):
    monkeypatch.syspath_prepend(DOCS / "examples")
    metrics = fit(model="my_module.Halving").metrics().loc[1:]
    assert list(metrics["train/learning_rate"]) == [0.003, 0.003, 0.0015, 0.0015]
    assert (metrics["train/longest"] >= metrics["train/length"]).all()


def test_the_objective_guides_examples_pass_its_checks():
    names = {"__name__": __name__}
    for block in blocks((GUIDES / "write-an-objective.md").read_text(), "python"):
        exec(block.replace("from my_file import Retry\n", ""), names)
    assert names["actor"].prompts


def test_the_check_leaves_the_example_objectives_state_alone(monkeypatch):
    monkeypatch.syspath_prepend(DOCS / "examples")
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_the_studys_problems_never_change_and_its_splits_share_none(tmp_path):
    subprocess.run([sys.executable, DOCS / "results" / "stories.py", tmp_path], check=True)
    train, test = (melrl.load_problems(tmp_path, split) for split in ("train", "test"))
    assert (len(train), len(test), test.fingerprint) == (1336, 200, "5c99a81dcfde228b")
    assert not find_overlap(train, test)


@pytest.mark.parametrize(
    "package", ["", ".environments", ".objectives", ".problems", ".report", ".rewards", ".testing"]
)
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
    settings, metrics = ((DOCS / page).read_text() for page in ("configuration.md", "metrics.md"))
    for section in ("model", "data", "trainer"):
        for key, value in run.config[section].items():
            nested = isinstance(value, dict) and "class_path" not in value and key != "train"
            assert all(f"`{name}`" in settings for name in ([f"{key}.{part}" for part in value] if nested else [key]))
    assert [name for name in run.metrics() if f"`{name}`" not in metrics and not name.startswith("val/")] == []


def test_links_lead_to_a_file_and_a_heading():
    for page in [*ROOT.glob("*.md"), *DOCS.rglob("*.md")]:
        for path, anchor in re.findall(r"""(?:\]\(|src=")(?!http)([\w./-]*)#?([\w-]*)[)"]""", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), f"{page.name}: {path}#{anchor}"


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in DOCS.rglob("*.md") if f"]({page.relative_to(ROOT)})" not in readme] == []
