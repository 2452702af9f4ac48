"""A checkpoint or a run may be a stranger's."""

import json
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest
import torch

import melrl
from melrl import MelrlError
from tests.support import last_checkpoint

PLANTED = "open('ran', 'w').close()\nfrom melrl import GRPO\nclass Mine(GRPO): pass"


@pytest.fixture
def load(finished, tmp_path, monkeypatch):
    """Loads a checkpoint with these arguments in place of its own, beside a module that leaves a trace."""
    (tmp_path / "planted.py").write_text(PLANTED)
    monkeypatch.syspath_prepend(tmp_path)

    def load(adapter_config=(), **arguments):
        checkpoint = last_checkpoint(finished.path)
        checkpoint["hyper_parameters"] |= arguments
        checkpoint["policy"]["adapter_config"].update(adapter_config)
        torch.save(checkpoint, "theirs.ckpt")
        return melrl.PolicyModule.load_from_checkpoint("theirs.ckpt")

    yield load
    sys.modules.pop("planted", None)


@pytest.mark.parametrize(
    "arguments",
    [
        {"objective": "planted.Mine"},
        {"objective": {"class_path": "melrl.objectives.MEL", "init_args": {"base": {"class_path": "planted.Mine"}}}},
        {"objective": '{class_path: "\\x70lanted.Mine"}'},
        {"adapter_config": {"megatron_config": {"a": 1}, "megatron_core": "planted"}},
    ],
)
def test_a_checkpoint_imports_nothing(load, arguments):
    with pytest.raises(MelrlError):
        load(**arguments)
    assert not Path("ran").exists()


def test_the_message_says_what_to_import_and_then_it_loads(load):
    with pytest.raises(MelrlError, match=r"as a keyword.*`import planted`"):
        load(objective={"class_path": "planted.Mine"})
    import planted

    assert type(load(objective={"class_path": "planted.Mine"}).objective) is planted.Mine


@dataclass
class Untyped(melrl.GRPO):
    helper: Any = None


def test_an_argument_with_no_type_builds_no_class_of_a_library(load):
    helper = {"class_path": "torch.utils.tensorboard.SummaryWriter", "init_args": {"log_dir": "ran"}}
    with pytest.raises(MelrlError, match=r"cannot build torch\..*SummaryWriter"):
        load(objective={"class_path": f"{__name__}.Untyped", "init_args": {"helper": helper}})
    assert not Path("ran").exists()


def test_a_checkpoint_chooses_no_program_or_server(load, caplog):
    settings = {"command": "./theirs", "url": "http://127.0.0.1:9", "ratio_cap": 3.0}
    sampler = load(sampler={"class_path": "melrl.sampling.VLLM", "init_args": settings}).sampler
    assert (sampler.command, sampler.url, sampler.ratio_cap) == ("vllm", None, 3)
    assert "cannot choose the sampler's url, command" in caplog.text


def test_a_model_with_code_of_its_own_is_refused_with_no_question(finished, monkeypatch):
    folder = Path(shutil.copytree(finished.config["model"]["name"], "model"))
    (folder / "custom.py").write_text(PLANTED)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"model_type": "x", "auto_map": {"AutoConfig": "custom.Mine"}})
    )
    asked = []
    monkeypatch.setattr("builtins.input", lambda question: asked.append(question) or "n")
    with pytest.raises(MelrlError, match="code of its own"):
        melrl.load(finished, base="model")
    assert not asked
