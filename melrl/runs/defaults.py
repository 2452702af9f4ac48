"""Filling in the defaults that newer runs record, for settings that did not exist when an older run was made."""

from collections.abc import Iterable, Mapping
from typing import Any

# Each class's default arguments: by its class path, or by its dotted key where a config names no class.
Defaults = Mapping[str, Mapping[str, Any]]


def known_defaults(infos: Iterable[Mapping[str, Any]]) -> Defaults:
    """The defaults that these runs recorded. Where they disagree, the first holds."""
    known: dict[str, dict[str, Any]] = {}
    for info in infos:
        for owner, values in info.get("defaults", {}).items():
            known[owner] = {**values, **known.get(owner, {})}
    return known


def with_defaults(settings: Any, defaults: Defaults, key: str = "") -> Any:
    """A config, or its part at the dotted `key`, with missing settings added. A list's items have the list's key."""
    if isinstance(settings, list):
        return [with_defaults(item, defaults, key) for item in settings]
    if not isinstance(settings, Mapping):
        return settings
    given = settings.get("init_args", {}) if "class_path" in settings else settings
    lacking = {
        name: value for name, value in defaults.get(settings.get("class_path", key), {}).items() if name not in given
    }
    whole = {
        name: with_defaults(value, defaults, f"{key}.{name}".lstrip("."))
        for name, value in {**given, **lacking}.items()
    }
    return {**settings, "init_args": whole} if "class_path" in settings else whole
