"""Reading the fingerprints in run.json, which tell apart the things that a config knows only by name."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

IN_PYTHON = "<given in Python>"  # in a config, for a value that no text can give
UNKNOWN = "unknown"  # the fingerprint of something that cannot be read
NAMELESS = re.compile(rf"{IN_PYTHON}|<lambda>|<locals>")


def fingerprints(info: Mapping[str, Any]) -> dict[str, str]:
    """A run's fingerprints, by their setting's dotted key. Before format 3, only the base model had one."""
    return {"model.name": info.get("model", {}).get("fingerprint"), **info.get("fingerprints", {})}


def conflict(found: Iterable[str | None]) -> bool:
    """Whether the fingerprints show different things. Those of code compare only within one version of Python."""
    known = {each for each in found if each and each != UNKNOWN}
    return len(known) > len({python_of(each) for each in known})


def python_of(fingerprint: str) -> str:
    return fingerprint.rpartition("/")[0]
