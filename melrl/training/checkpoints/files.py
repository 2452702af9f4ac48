"""One file that `torch.load` reads with weights_only=True."""

import io
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from melrl.errors import MelrlError, require
from melrl.runs import layout

unloadable = torch.serialization.get_unsafe_globals_in_checkpoint


def write(path: Path, checkpoint: Mapping[str, Any]) -> None:
    # Serialised first, so that a full disk raises a plain OSError and not an error inside torch's zip writer.
    buffer = serialized(checkpoint)
    objects = ", ".join(unloadable(buffer))
    require(not objects, f"The checkpoint would hold {objects}, which weights_only=True refuses. Save plain values.")
    layout.write(path, buffer.getbuffer())


def serialized(value: Any) -> io.BytesIO:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    buffer.seek(0)
    return buffer


def read(path: Path) -> Any:
    require(path.is_file(), f"The checkpoint {path} does not exist.")
    try:
        with zipfile.ZipFile(path) as archive:
            require(archive.testzip() is None, damaged(path))  # torch.load skips the checksums
        return torch.load(path, map_location="cpu", weights_only=True)
    except (zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError) as error:
        raise MelrlError(damaged(path)) from error


def damaged(path: Path) -> str:
    return f"The checkpoint {path} is truncated or damaged. Move it away to resume from the one before it."
