"""No secret reaches a file, a log or a message, and a new one changes nothing about a run."""

import json
import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest
import yaml
from lightning.pytorch.loggers import CSVLogger

import melrl
from melrl import MelrlError, credentials
from melrl.cli import main
from melrl.config.cli import parse
from melrl.objectives import GRPO, Replay
from tests.support import toy_reward

KEYS = REWARDS, OBJECTIVES, ENVIRONMENTS, NEW = [f"sk-made-up-{name}-81" for name in ("rw", "ob", "env", "new")]


@pytest.fixture(autouse=True)
def nothing_noted(monkeypatch, no_curves):
    monkeypatch.setattr(credentials, "_seen", set())
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))


class Judge(melrl.Reward):
    def __init__(self, api_key: str | None = None, fails: bool = False):
        self.api_key, self.fails = api_key or os.environ.get("JUDGE_API_KEY"), fails

    def grade(self, problems, completions):
        if self.fails or self.api_key not in KEYS:
            raise PermissionError(f"401: {self.api_key} is no key")
        return melrl.FunctionReward(toy_reward).grade(problems, completions)


@dataclass
class Reviewed(Replay):
    token: str = ""


JUDGE, REVIEWED = f"--data.reward={__name__}.Judge", f"--model.objective.validator={__name__}.Reviewed"


def assert_no_key(*outputs):
    files = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    assert files
    for key in KEYS:
        assert [path for path, content in files.items() if key.encode() in content] == []
        assert key not in "".join(outputs)


@pytest.mark.slow
def test_no_command_writes_or_prints_a_key(toy, monkeypatch, capfd, caplog):
    monkeypatch.setenv("JUDGE_API_KEY", ENVIRONMENTS)
    flags = [f"--config={toy}", JUDGE, REVIEWED, f"--model.objective.validator.token={OBJECTIVES}"]
    logger = "--trainer.logger={class_path: CSVLogger, init_args: {save_dir: logs}}"
    again = ["--config=run/config.yaml", "--ckpt_path=last", f"--model.objective.validator.token={NEW}"]
    for command in (
        ["fit", *flags, f"--data.reward.api_key={REWARDS}", logger, "--trainer.default_root_dir=run"],
        ["fit", *again, "--trainer.max_steps=5"],
        ["validate", *again],
        ["probe", *again, "--out=probe", "--problems=3"],
        ["study", *flags, "--trainer.max_steps=1", "--seeds", "1", "--jobs=2", "--out=study"],
        ["export", "run", "adapter"],
        ["compare", "run", "study/MEL-seed1", "--out=report"],
    ):
        assert main(command) == 0
    assert_no_key(*capfd.readouterr(), caplog.text)


@pytest.mark.slow
def test_a_key_from_the_environment_is_not_stored_and_a_new_one_changes_nothing(toy, monkeypatch, caplog):
    monkeypatch.setenv("JUDGE_API_KEY", ENVIRONMENTS)
    cli = parse("fit", [f"--config={toy}", "--model.objective=GRPO"])
    cli.datamodule.reward = Judge()
    first = melrl.Trainer(1, default_root_dir="run").fit(cli.model, cli.datamodule)
    monkeypatch.setenv("JUDGE_API_KEY", NEW)
    assert melrl.fit("run/config.yaml", {}, "last").info["changes"] == []
    other = melrl.fit("run/config.yaml", {"data.reward.api_key": REWARDS, "seed_everything": 1})
    assert set(melrl.compare([first, other], "report").table["seeds"]) == {2}
    assert_no_key(caplog.text)
    monkeypatch.delenv("JUDGE_API_KEY")
    with pytest.raises(MelrlError, match=r"Judge needs its api_key again.* --data\.reward\.api_key=\.\.\."):
        melrl.fit("run/config.yaml", {}, "last")


@dataclass
class Keyed(GRPO):
    api_key: str = ""


class Logged(melrl.PolicyModule):
    def __init__(self, name, objective):
        super().__init__(name, objective)
        self.save_hyperparameters()


def test_a_subclasss_hyperparameters_and_checkpoint_hold_no_key(toy):
    cli = parse("fit", [f"--config={toy}"])
    run = melrl.Trainer(1, logger=CSVLogger("logs")).fit(
        Logged(cli.model.name, Keyed(api_key=OBJECTIVES)), cli.datamodule
    )
    assert_no_key()
    with pytest.raises(MelrlError, match=r"as a keyword.*Keyed needs its api_key"):
        melrl.PolicyModule.load_from_checkpoint(next(run.path.glob("checkpoints/*")))


def with_key(problem, text, api_key):
    raise PermissionError(api_key)


def test_messages_and_print_config_hide_a_key(toy, capsys):
    flags = ["fit", f"--config={toy}", JUDGE, f"--data.reward.api_key={REWARDS}"]
    assert main([*flags, "--data.reward.fails=true"]) == 1
    assert main(["fit", f"--data.reward={{api_key: {NEW}, fails: [}}"]) == 1
    with pytest.raises(SystemExit):
        main([*flags, "--print_config"])
    cli = parse("fit", [f"--config={toy}"])
    cli.datamodule.reward = melrl.FunctionReward(partial(with_key, api_key=OBJECTIVES))
    with pytest.raises(MelrlError, match="with_key raised") as caught:
        cli.trainer.fit(cli.model, cli.datamodule)
    out, err = capsys.readouterr()
    assert "401: <secret> is no key" in err and "api_key: <secret>" in out
    assert_no_key(out, err, str(caught.value))


@pytest.mark.slow
def test_a_key_that_format_2_wrote_down_is_neither_reported_nor_taken_for_a_change(fit, caplog):
    run = fit(data__reward=Judge(REWARDS), trainer__max_steps=1)
    config, info = run.config, run.info | {"format_version": 2}
    config["data"]["reward"]["init_args"]["api_key"] = info["evaluation"]["reward"]["init_args"]["api_key"] = REWARDS
    info["changes"] = [{"step": 1, "changed": [f"data.reward.api_key: '{NEW}' -> '{REWARDS}'"], "validated": 1}]
    (run.path / "config.yaml").write_text(yaml.safe_dump(config))
    (run.path / "run.json").write_text(json.dumps(info))
    credentials._seen.clear()
    assert set(melrl.compare([run], "report").table["method"]) == {"Untrained", "MEL"}
    assert "secret" not in caplog.text
    melrl.fit("run/config.yaml", {"trainer.max_steps": 2, "data.reward.api_key": NEW}, "last")
    assert_no_key(caplog.text)


@pytest.mark.parametrize(
    ("settings", "shown"),
    [
        ({"apiKey": "x", "db_password": "pw", "hf_token": "t"}, ["<secret>"] * 3),
        ({"headers": {"Authorization": "Bearer abc"}}, [{"Authorization": "<secret>"}]),
        ({"openai_key": "sk-12345678", "note": "uses sk-12345678"}, ["<secret>", "uses <secret>"]),
        ({"url": "https://me:pw@host/v1?api-key=abc&n=1"}, ["https://me:<secret>@host/v1?api-key=<secret>&n=1"]),
        ({"api_key": None, "max_tokens": 9, "eos_token": "<|im_end|>"}, [None, 9, "<|im_end|>"]),
        ({"answer_key": "reward_model.ground_truth", "author": "somebody"}, ["reward_model.ground_truth", "somebody"]),
    ],
)
def test_what_counts_as_a_secret(settings, shown):
    assert list(credentials.hidden(settings).values()) == shown
