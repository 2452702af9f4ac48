import functools
import shutil
from copy import deepcopy
from pathlib import Path

import lightning
import pytest

from melrl.config.cli import parse


@pytest.fixture(autouse=True)
def draws_no_curves(no_curves):
    """Also for the runs that do not go through `fit`."""


@pytest.fixture
def copy(finished, tmp_path):
    """A copy of the finished run, where `fit` resumes it."""
    return Path(shutil.copytree(finished.path, tmp_path / "run"))


@pytest.fixture(scope="session")
def parts(toy):
    """`parts(*flags)` is the toy config's module and DataModule, new at each call."""

    @functools.cache
    def parse_once(*flags):
        cli = parse("fit", [f"--config={toy}", *flags])
        return cli.model, cli.datamodule

    return lambda *flags: deepcopy(parse_once(*flags))


@pytest.fixture
def stock():
    """Makes Lightning's own Trainer, as quiet as it can be."""
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return lambda **flags: lightning.Trainer(**{"devices": 1, "enable_model_summary": False, **quiet, **flags})
