"""A run's settings as plain data, in the shape that `melrl fit --config` reads."""

import inspect
import logging
import os
import pkgutil
import platform
from collections.abc import Iterator, Mapping
from dataclasses import MISSING, fields, is_dataclass
from datetime import timedelta
from enum import Enum
from functools import cache, partial
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

import torch
from jsonargparse import ArgumentParser
from lightning.pytorch import LightningDataModule, LightningModule

from melrl.credentials import hidden, is_secret, note_secrets
from melrl.environments import Environment
from melrl.problems import Curriculum, ProblemSet, Source
from melrl.runs.fingerprints import IN_PYTHON
from melrl.training import internals
from melrl.training.typed import PolicyModule, RolloutDataModule

logger = logging.getLogger("melrl")

PARSED_ARGUMENTS = "_melrl_arguments"

_LIBRARIES = ("melrl", "torch", "lightning", "transformers", "peft", "bitsandbytes", "datasets", "math-verify")


def global_seed() -> int:
    """What `seed_everything` was given."""
    return int(os.environ.get("PL_GLOBAL_SEED", 0))


def run_config(model: PolicyModule, data: RolloutDataModule, seed: int) -> dict[str, Any]:
    """The seed, model and data. melrl's own classes appear as their arguments, and a subclass with its path."""
    sections = {"model": describe(model), "data": describe(data)}
    own = {key: spec["init_args"] for key, spec in sections.items() if spec["class_path"].startswith("melrl.")}
    return {"seed_everything": seed, **sections, **own}


def evaluation_of(data: RolloutDataModule) -> dict[str, Any]:
    """All that a validation score depends on, but for the model and the problems."""
    return {
        "samples": data.evaluation.samples,
        "temperature": data.evaluation.temperature,
        "top_p": data.evaluation.top_p,
        "top_k": data.evaluation.top_k,
        "max_new_tokens": data.validation_tokens,
        "prompt": {**describe(data.prompt), "instruction": data.instruction},
        **describe({name: getattr(data, name) for name in ("reward", "environment", "tools", "max_turns")}),
    }


def arguments_of(instance: Any, reveal: bool = False) -> dict[str, Any]:
    """An object's arguments as plain data, less any secret that is its class's own default."""
    defaults = {} if reveal else default_arguments(type(instance))
    given = init_arguments(instance).items()
    return describe({n: v for n, v in given if not (v is defaults.get(n) and is_secret(n, v) and v)}, reveal)


def init_arguments(instance: Any) -> dict[str, Any]:
    """Each `__init__` argument: as it was parsed from a config, or else from the attribute of the same name."""
    kind: Any = type(instance)
    known = internals.kept_arguments(instance)
    if isinstance(instance, LightningModule):
        known = {**instance.hparams, "dtype": instance.base_dtype}
    known |= getattr(instance, PARSED_ARGUMENTS, {})
    note_secrets({name: value for name, value in getattr(instance, "__dict__", {}).items() if isinstance(value, str)})
    names = (name for name in parameters(kind) if name in known or hasattr(instance, name))
    values = {name: known[name] if name in known else getattr(instance, name) for name in names}
    if isinstance(instance, LightningDataModule) and "train" in values:
        train = values["train"]
        values["train"] = [*map(_source, train)] if is_mixture(train) else _source(train)
    if isinstance(instance, LightningDataModule) and "validation" in values:
        values["validation"] = list(map(_source, values["validation"]))
    return values


def lost_arguments(instance: Any) -> list[str]:
    """The arguments that `init_arguments` cannot find. Lightning's classes and secrets are no part of a method."""
    kind: Any = type(instance)
    found = init_arguments(instance)
    names = () if kind.__module__.startswith("lightning.") else parameters(kind)
    return [name for name in names if name not in found and not is_secret(name, None)]


def walk(value: Any, key: str) -> Iterator[tuple[str, Any, Any]]:
    """Each object in a setting, with its dotted key and its description. A list's items have the list's key."""
    if isinstance(value, list | tuple):
        for item in value:
            yield from walk(item, key)
    elif isinstance(value, Mapping):
        for name, item in value.items():
            yield from () if is_secret(name, describe(item, reveal=True)) else walk(item, f"{key}.{name}")
    elif recipe := _recipe(value):
        yield key, recipe.func, _import_path(recipe.func)
        yield from walk(recipe.keywords, key)
    else:
        yield key, value, (spec := describe(value))
        if isinstance(spec, dict):
            yield from walk(
                init_arguments(value) if "class_path" in spec else {n: getattr(value, n) for n in spec}, key
            )


def defaults_of(model: PolicyModule, data: RolloutDataModule, trainer: object) -> dict[str, dict[str, Any]]:
    """For run.json: the default arguments of each class in the run's config, as `runs/defaults.py` reads them."""
    found = {}
    for key, value, spec in (*walk(model, "model"), *walk(data, "data")):
        if isinstance(spec, dict):
            plain = "class_path" not in spec or (key in ("model", "data") and spec["class_path"].startswith("melrl."))
            defaults = default_arguments(type(value)).items()
            given = {name: default for name, default in defaults if name in spec.get("init_args", spec)}
            found[key if plain else spec["class_path"]] = describe(given)
    flags = describe(default_arguments(type(trainer)))
    return (
        found | {"trainer": flags} | {f"trainer.{key}": each for key, each in flags.items() if isinstance(each, dict)}
    )


def choices_in(spec: Any) -> Any:
    """What `describe` gave, less the defaults of melrl's classes, to which a later release may add."""
    if not isinstance(spec, dict):
        return spec
    if str(spec.get("class_path")).startswith("melrl."):
        defaults = describe(default_arguments(pkgutil.resolve_name(spec["class_path"])))
        given = {name: value for name, value in spec["init_args"].items() if defaults.get(name, MISSING) != value}
        spec = spec | {"init_args": given}
    return {name: choices_in(value) for name, value in spec.items() if value not in (None, [])}


def default_arguments(kind: type) -> dict[str, Any]:
    """A class's defaults, with its parents', to which it may pass `**kwargs`. Lightning's own are left out."""
    found: dict[str, Any] = {}
    for parent in (each for each in reversed(kind.__mro__) if not each.__module__.startswith("lightning.")):
        if inspect.isfunction(init := vars(parent).get("__init__")):
            parameters = inspect.signature(init).parameters.values()
            found |= {each.name: each.default for each in parameters if each.default is not each.empty}
    made = (each for each in (fields(kind) if is_dataclass(kind) else ()) if each.init)
    return found | {each.name: each.default_factory() for each in made if each.default_factory is not MISSING}


@cache
def parameters(kind: type) -> list[str]:
    """The names of a class's arguments, with those that `**kwargs` passes on to a parent."""
    own = list(inspect.signature(kind.__init__).parameters.values())[1:]  # type: ignore[misc]
    names = [each.name for each in own if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    if len(names) < len(own) and not kind.__module__.startswith("lightning."):
        names += [key.partition(".")[0] for key in ArgumentParser().add_class_arguments(kind, fail_untyped=False)]
    return list(dict.fromkeys(names))


@cache
def _warn_of_lost_argument(kind: type, name: str) -> None:
    logger.warning("The run's config cannot hold %s's %s. Keep it as an attribute of that name.", kind.__name__, name)


def describe(value: Any, reveal: bool = False) -> Any:
    """A value as plain data. Secrets are hidden unless `reveal`ed, which only the way back into a parser needs."""
    plain = _plain(value, reveal)
    return plain if reveal else hidden(plain)


def _plain(value: Any, reveal: bool) -> Any:
    if isinstance(value, Enum):
        return value.name
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Path | timedelta):
        return str(value)
    if all(map(is_dataclass, type(value).__mro__[:-1])):  # the parser reads a pure dataclass without its class
        return {item.name: _plain(getattr(value, item.name), reveal) for item in fields(value)}
    if isinstance(value, Mapping):
        return {str(key): _plain(item, reveal) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, reveal) for item in value]
    if isinstance(value, set | frozenset):
        return sorted((_plain(item, reveal) for item in value), key=repr)
    if hasattr(value, "item") and getattr(value, "ndim", None) == 0:  # a NumPy or torch scalar
        return value.item()
    if recipe := _recipe(value):
        return {"class_path": _import_path(recipe.func), "init_args": _plain(recipe.keywords, reveal)}
    if inspect.isroutine(value) or inspect.isclass(value):
        return _import_path(value)
    if not inspect.isfunction(type(value).__init__) and type(value).__new__ is not object.__new__:
        return IN_PYTHON  # a built-in type, such as a partial, whose arguments cannot be read back
    kind: Any = type(value)
    for name in lost_arguments(value):
        _warn_of_lost_argument(kind, name)
    spec = {"class_path": _import_path(type(value)), "init_args": arguments_of(value, reveal)}
    passed_on = getattr(value, PARSED_ARGUMENTS, None) or internals.kept_arguments(value).get("kwargs", {})
    others = {name: _plain(item, reveal) for name, item in passed_on.items() if name not in parameters(kind)}
    return spec | ({"dict_kwargs": others} if others else {})


def _recipe(value: Any) -> partial[Any] | None:
    """An environment's class with all its arguments, as a config names them. Any other value gives None."""
    made = value if isinstance(value, partial) else partial(value) if inspect.isclass(value) else None
    if made is None or made.args or not (inspect.isclass(made.func) and issubclass(made.func, Environment)):
        return None
    defaults = {name: each for name, each in default_arguments(made.func).items() if not is_secret(name, each)}
    return partial(made.func, **defaults | made.keywords)


def is_mixture(train: Any) -> bool:
    """Whether `train` is a list of sources. Any other list holds rows."""
    sources = str | Path | Source | ProblemSet | Curriculum
    return isinstance(train, list | tuple) and any(isinstance(each, sources) for each in train)


def _source(source: Any) -> Any:
    in_memory = source is not None and not isinstance(source, str | Path | Source | Curriculum)
    return IN_PYTHON if in_memory else source


def _import_path(target: Any) -> str:
    """The shortest path, which for our classes is the public one and so outlives a move between files."""
    name, parts = target.__name__, str(target.__module__).split(".")
    for length in range(2, len(parts)):
        package = ".".join(parts[:length])
        if vars(import_module(package)).get(name) is target:
            return f"{package}.{name}"
    return f"{target.__module__}.{target.__qualname__}"


def environment(device: torch.device, ranks: int) -> dict[str, Any]:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else torch.cpu.get_capabilities().get("cpu_name")
    return {
        "versions": {"python": platform.python_version(), **{name: _version(name) for name in _LIBRARIES}},
        "hardware": {"device": device.type, "name": name, "threads": torch.get_num_threads(), "ranks": ranks},
    }


def _version(library: str) -> str | None:
    """A library's version, or None if it is not installed."""
    return next((found.version for found in metadata.distributions(name=library)), None)
