"""Finding a config by its packaged name or its path."""

import os
from pathlib import Path

from melrl.errors import require

_PACKAGE = Path(__file__).parent.parent
# A wheel holds the configs inside the package, and a checkout beside it.
_FOLDER = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def packaged_configs() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_FOLDER.glob("*.yaml"))}


def find_config(name: str, folder: Path = Path()) -> Path:
    if (path := folder / os.path.expanduser(name)).exists() and not path.is_dir():
        return path
    packaged = packaged_configs()
    require(name in packaged, f"The config {name!r} is neither a file nor one of: {', '.join(packaged)}.")
    return packaged[name]
