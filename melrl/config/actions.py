"""The flags that do more than set one value. Each becomes a small config, which the parser then merges as any other."""

import argparse
import inspect
import os
import pkgutil
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ActionConfigFile, Namespace, get_loader

from melrl.config.checks import check_yaml
from melrl.config.packaged import find_config
from melrl.credentials import note_secrets
from melrl.errors import MelrlError, require
from melrl.objectives import MEL
from melrl.text import read_text
from melrl.training.data import RolloutDataModule
from melrl.training.describe import describe
from melrl.training.module import PolicyModule

SECTIONS = {"model": PolicyModule, "data": RolloutDataModule}
# The parser has an action of its own for each of these, so ours go by another name.
_TAKEN = ("model", "data", "model.class_path", "data.class_path", "model.objective", "data.validation")
OURS = "--melrl_"
_SUFFIXES = (".yaml", ".yml")
CONFIG_FLAGS, RENAMED_FLAGS = ("-c", "--config"), [OURS + key for key in _TAKEN]
SPELL_OUT_FLAG = OURS + "spell_out"


def with_our_flags(arguments: Sequence[str], keys: Iterable[str]) -> list[str]:
    flags = {f"--{key}" for key in keys}
    return [OURS + each[2:] if each.partition("=")[0] in flags else each for each in arguments]


def renamed(arguments: Sequence[str]) -> list[str]:
    ours: list[str] = []
    for each, following in zip(arguments, [*arguments[1:], ""], strict=False):
        if re.match(r"--data\.train[= ]\s*\[", f"{each} {following}"):
            ours.append("--data.train=null")  # see `Merge`
        if part := re.match(r"--(data\.(?:reward|train))\.", each):
            ours.append(f"{SPELL_OUT_FLAG}={part[1]}")
        ours.append(each)
    return with_our_flags(ours, _TAKEN)


def check_flags(arguments: Sequence[str]) -> None:
    """A flag's value may be any text. One that looks like a number, a list or a mapping is read as YAML."""
    for before, argument in zip(["", *arguments], arguments, strict=False):
        flag, _, value = argument.partition("=") if argument.startswith("--") else (before, "", argument)
        with suppress(yaml.YAMLError):  # the parser reports it, if it is meant as YAML
            note_secrets({flag: value})
            if re.match(r"\s*[\[{]|\S*$", value):
                check_yaml(value, flag)
                note_secrets(yaml.safe_load(value))


def _configs(flag: str, value: str, groups: Collection[str]) -> Iterator[dict[str, Any]]:
    """What a flag sets, with the files that it names read in. A file can stand for each of `groups`."""
    if flag in CONFIG_FLAGS:
        yield from _config_files(find_config(value), groups)
        return
    key = flag.removeprefix(OURS)
    if key == "data.validation" and not value.lstrip().startswith("["):
        value = f"[{value}]"
    is_file = value.endswith(_SUFFIXES) or (key in groups and _file(value, Path()) is not None)
    path = Path(value).expanduser() if is_file else None
    settings = _load(read_text(path), str(path)) if path else _load(value, f"--{key}")
    if key in SECTIONS and not isinstance(settings, dict):
        settings = {"class_path": settings}
    settings = _with_files(settings, key, path.parent if path else Path(), groups)
    for name in reversed(key.split(".")):
        settings = {name: settings}
    yield settings


def _config_files(path: Path, groups: Collection[str], inside: tuple[Path, ...] = ()) -> Iterator[dict[str, Any]]:
    """Those that its key `config` names, and then itself."""
    require(path.resolve() not in inside, f"{path} names itself as a config, perhaps through others.")
    config = _load(read_text(path), str(path)) or {}
    require(isinstance(config, dict), f"{path} must hold settings, such as `model:` and `data:`.")
    named = config.pop("config", None) or []
    for name in map(str, named if isinstance(named, list) else [named]):
        yield from _config_files(_file(name, path.parent) or find_config(name), groups, (*inside, path.resolve()))
    yield _with_files(config, "", path.parent, groups)


def _with_files(value: Any, key: str, folder: Path, groups: Collection[str]) -> Any:
    """The parser would read these files itself, past our checks."""
    if isinstance(value, str) and key in groups and (path := _file(value, folder)):
        value, folder = _load(read_text(path), str(path)), path.parent
    if not isinstance(value, dict):
        return value
    keys = {name: key if name == "init_args" else f"{key}.{name}".removeprefix(".") for name in value}
    return {name: _with_files(item, keys[name], folder, groups) for name, item in value.items()}


def _file(name: str, folder: Path) -> Path | None:
    path = folder / os.path.expanduser(name)
    return path if os.path.isfile(path) else None


def _load(text: str, where: str) -> Any:
    try:
        check_yaml(text, where)
        settings = get_loader("yaml")(text)
    except (ValueError, yaml.YAMLError) as error:
        raise MelrlError(f"Cannot read {where}: {' '.join(str(error).split())}") from error
    note_secrets(settings)
    return settings


class FirstLook(argparse.Action):
    """Finds the config files, and the last class that each section names, which decides what settings it has."""

    def __call__(self, parser: Any, namespace: Any, value: Any, flag: Any = None) -> None:
        namespace.files += [find_config(value)] if flag in CONFIG_FLAGS else []
        for section, settings in (each for config in _configs(flag, value, SECTIONS) for each in config.items()):
            if section in SECTIONS and isinstance(settings, dict) and "class_path" in settings:
                namespace.classes[section] = str(settings["class_path"])

    @classmethod
    def at(cls, arguments: Sequence[str]) -> tuple[list[Path], dict[str, type]]:
        parser = argparse.ArgumentParser(add_help=False, exit_on_error=False)
        parser.add_argument(*CONFIG_FLAGS, *RENAMED_FLAGS, action=cls)
        try:
            found, _ = parser.parse_known_args(arguments, argparse.Namespace(files=[], classes={}))
        except argparse.ArgumentError as error:
            raise MelrlError("--config, --model and --data each need a value.") from error
        return found.files, SECTIONS | {section: _subclass(section, path) for section, path in found.classes.items()}


def _subclass(section: str, path: str) -> type:
    base = SECTIONS[section]
    try:
        kind = base if path == base.__name__ else pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise MelrlError(
            f"{section}: there is no class {path} ({error}). Give a subclass in a file that can be imported, as "
            f"my_file.MyClass, or --{section}={base.__name__}. A model's name goes in model.name."
        ) from error
    require(isinstance(kind, type) and issubclass(kind, base), f"{section}: {path} is no subclass of {base.__name__}.")
    return kind


class Merge(argparse.Action):
    """From MEL to its base's class by the flag, or from any objective to MEL, the base keeps its settings."""

    def __call__(self, parser: Any, namespace: Any, value: Any, flag: Any = None) -> None:
        names_a_class = flag.endswith("model.objective") and re.fullmatch(r"[\w.]+", value) is not None
        for config in _configs(flag, value, parser.groups):
            self._apply(parser, namespace, config, names_a_class)

    def _apply(self, parser: Any, namespace: Namespace, config: dict[str, Any], names_a_class: bool) -> None:
        before = _objective(namespace)
        sections = [config[section] for section in SECTIONS if isinstance(config.get(section), dict)]
        wrapped = [settings for settings in sections if settings.keys() & {"class_path", "init_args"}]
        for settings in wrapped:  # the parser was made for that class
            settings.pop("class_path", None)
            settings |= settings.pop("init_args", None) or {}
        for key, given in (config.get("data") or {}).items() if isinstance(config.get("data"), dict) else ():
            if isinstance(given, dict) and not given.keys() & {"class_path", "path"}:
                _spell_out(parser, namespace, f"data.{key}")
            if key in ("train", "validation") and isinstance(given, list):
                namespace[f"data.{key}"] = []  # or each source would keep the fields of the one whose place it takes
        _merge(parser, namespace, config)
        after, base = _objective(namespace), before.get("init_args", {}).get("base") if _is_mel(before) else None
        if base and names_a_class and after.get("class_path") == base["class_path"]:
            _merge(parser, namespace, {"model": {"objective": _without_defaults(base)}})
        elif before and not _is_mel(before) and _is_mel(after) and not after.get("init_args", {}).get("base"):
            mel = {"class_path": after["class_path"], "init_args": {"base": _without_defaults(before)}}
            _merge(parser, namespace, {"model": {"objective": mel}})


class Config(Merge, ActionConfigFile):
    """--config, which also takes a packaged config's name."""


class SpellOut(argparse.Action):
    """Goes before a flag that sets a part of `data.reward` or `data.train`."""

    def __call__(self, parser: Any, namespace: Any, value: Any, flag: Any = None) -> None:
        _spell_out(parser, namespace, value)


def _spell_out(parser: Any, namespace: Namespace, key: str) -> None:
    """A function or a path is short for a class, whose other settings can be given only in the long form."""
    short = namespace.get(key)
    if key == "data.train" and isinstance(short, str):
        _merge(parser, namespace, {"data": {"train": {"path": short}}})
    elif key == "data.reward" and callable(short):
        spec = {"class_path": "melrl.FunctionReward", "init_args": {"function": describe(short)}}
        _merge(parser, namespace, {"data": {"reward": spec}})
    elif key == "data.reward":
        _spell_out_parts(short)


def _spell_out_parts(reward: Any) -> None:
    """The functions among a WeightedReward's, in place."""
    is_weighted = isinstance(reward, Namespace) and reward.get("class_path") == "melrl.WeightedReward"
    parts = (reward.get("init_args.rewards") or {}) if is_weighted else {}
    for name, part in parts.items():
        if callable(part):
            parts[name] = Namespace(class_path="melrl.FunctionReward", init_args=Namespace(function=part))
        _spell_out_parts(part)


def _merge(parser: Any, namespace: Namespace, config: dict[str, Any]) -> None:
    text = yaml.safe_dump(config, default_flow_style=True, default_style='"', sort_keys=False)
    ActionConfigFile.apply_config(parser, namespace, "config", text)


def _objective(namespace: Namespace) -> dict[str, Any]:
    """Empty where the module's class takes none."""
    spec = namespace.get("model.objective") or {}
    return dict(describe(spec.as_dict() if isinstance(spec, Namespace) else spec, reveal=True))


def _is_mel(spec: dict[str, Any]) -> bool:
    kind = pkgutil.resolve_name(spec["class_path"]) if spec else None
    return isinstance(kind, type) and issubclass(kind, MEL)


def _without_defaults(spec: dict[str, Any]) -> dict[str, Any]:
    """A default that is written out would count as a choice, and outlive a later change of class."""
    parameters = inspect.signature(pkgutil.resolve_name(spec["class_path"])).parameters
    given = spec.get("init_args", {}).items()
    return {**spec, "init_args": {k: v for k, v in given if k not in parameters or v != parameters[k].default}}
