"""The names inside a run folder, and the one way in which its files are replaced."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from melrl.errors import MelrlError, require

FORMAT_VERSION = 3

CONFIG = "config.yaml"
INFO = "run.json"
METRICS = "metrics.csv"
VALIDATION = "validation"
CHECKPOINTS = "checkpoints"
CURVES = "curves"
EXPORTS = "exports"
SERVER_LOG = "vllm.log"
JOB_LOG = "fit.log"
LOCK = ".lock"
CHECKPOINT_SUFFIX = ".ckpt"
PARTIAL_SUFFIX = ".partial"
REPLACED_SUFFIX = ".replaced"


def is_run(folder: Path | None) -> bool:
    return folder is not None and (folder / INFO).is_file()


def step_file(folder: Path, step: int, suffix: str) -> Path:
    return folder / f"step-{step:06d}{suffix}"


def step_files(folder: Path, suffix: str) -> dict[int, Path]:
    """The folder's `step-N` files by step, oldest first."""
    numbered = ((path.stem.removeprefix("step-"), path) for path in folder.glob(f"step-*{suffix}"))
    return dict(sorted((int(step), path) for step, path in numbered if step.isdecimal() and step == f"{int(step):06d}"))


def check_format(version: int, path: Path) -> None:
    require(
        version <= FORMAT_VERSION,
        f"{path} has format {version}, and this melrl reads formats up to {FORMAT_VERSION}. Upgrade melrl.",
    )


def partial_of(path: Path) -> Path:
    """The temporary name for `path`. It lies beside it, since a rename is atomic only within one file system."""
    return path.with_name(f".{path.name}{PARTIAL_SUFFIX}")


def write(path: Path, content: str | bytes | memoryview) -> None:
    """Replace a file at once. A crash or a full disk leaves the old one whole."""
    partial = partial_of(path)
    with naming_the_disk(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(content.encode(errors="replace") if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def replace_folder(whole: Path, path: Path) -> None:
    """Move the folder `whole` to `path`. No rename replaces a folder, so the old one is first moved aside."""
    aside = path.with_name(f".{path.name}{REPLACED_SUFFIX}")
    if path.exists():
        remove(aside)
        path.rename(aside)
    whole.rename(path)
    remove(aside)


def put_back(folder: Path) -> None:
    """Restore each folder that a kill left aside in the middle of `replace_folder`."""
    for aside in folder.glob(f".*{REPLACED_SUFFIX}"):
        path = aside.with_name(aside.stem.removeprefix("."))
        if path.exists():
            remove(aside)
        else:
            aside.rename(path)


def remove(path: Path) -> None:
    """Delete a file or folder. A folder is renamed first, so that a kill leaves no half of it under its name."""
    if not path.is_dir() or path.is_symlink():
        path.unlink(missing_ok=True)
    elif path.suffix == PARTIAL_SUFFIX:
        shutil.rmtree(path)
    else:
        remove(partial_of(path))
        shutil.rmtree(path.rename(partial_of(path)))


@contextmanager
def naming_the_disk(folder: Path) -> Iterator[None]:
    """Turn an OSError, such as a full disk, into a message that names the folder."""
    try:
        yield
    except OSError as error:
        raise MelrlError(
            f"Cannot write to {folder}: {error.strerror or error}. What was saved before is whole."
        ) from error
