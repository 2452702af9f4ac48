import functools
import gc
import os
import sys

import pytest

import melrl

pytest.register_assert_rewrite("tests.support")

# Tiny models gain nothing from threads, and several processes on two cores would fight over them.
os.environ["OMP_NUM_THREADS"] = "1"


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector off the imported libraries, whose objects it would walk again in every run."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(50_000)
        gc.enable()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """`tiny_model(architecture, **options)` is the folder of a tiny random model, written once."""
    from melrl.testing import write_tiny_model

    @functools.cache
    def write(architecture="llama", **options):
        options = {key: list(value) if isinstance(value, tuple) else value for key, value in options.items()}
        return write_tiny_model(tmp_path_factory.mktemp(architecture), architecture, **options)

    return write


@pytest.fixture(autouse=True)
def no_seed_or_rank_from_an_earlier_test():
    """Lightning leaves these in the environment. A child process would ask for an open port, or wait for its peers."""
    for name in ("PL_GLOBAL_SEED", "MASTER_PORT", "LOCAL_RANK", "NODE_RANK", "WORLD_SIZE"):
        os.environ.pop(name, None)


@pytest.fixture(autouse=True)
def no_process_group_for_a_later_test():
    """Lightning leaves a sharded run's process group open until the program exits."""
    yield
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_initialized():
        distributed.destroy_process_group()


@pytest.fixture(scope="session")
def toy(tiny_model, tmp_path_factory):
    """The path of the toy config."""
    from tests.support import TOY_CHARACTERS, toy_config

    return toy_config(tmp_path_factory.mktemp("toy"), tiny_model(characters=TOY_CHARACTERS))


@pytest.fixture(scope="session")
def finished(toy, tmp_path_factory):
    """An uninterrupted run of the toy config. Copy it before changing it."""
    return melrl.fit(toy, {"trainer.default_root_dir": tmp_path_factory.mktemp("finished")})


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def no_curves(monkeypatch):
    """Leaves out a fit's curves.png, which takes as long as a short run. `finished` has one."""
    monkeypatch.setattr("melrl.training.trainer.plot_run", lambda run, out: None)


@pytest.fixture
def fit(toy, tmp_path, no_curves):
    """Trains the toy config into the folder `run`. A keyword's `__` stands for a dot."""

    def fit(folder="run", ckpt_path=None, **overrides):
        settings = {key.replace("__", "."): value for key, value in overrides.items()}
        return melrl.fit(toy, {"trainer.default_root_dir": tmp_path / folder, **settings}, ckpt_path)

    return fit
