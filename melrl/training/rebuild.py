"""From stored settings back to objects. The settings hold no secrets, and a checkpoint's may be a stranger's."""

import json
import logging
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from jsonargparse import ArgumentError, ArgumentParser, Namespace, set_loader

from melrl.credentials import HIDDEN, holds_hidden
from melrl.environments import Environment
from melrl.errors import MelrlError, require
from melrl.training.describe import PARSED_ARGUMENTS, default_arguments, parameters
from melrl.training.fingerprints import is_users

logger = logging.getLogger("melrl")

# They name programs, servers and folders, which a checkpoint must not choose for whoever loads it.
_OF_THE_MACHINE = {"url": None, "command": "vllm", "arguments": "", "folder": None}

set_loader("melrl-text", lambda text: text)  # by default, the parser would find settings inside any string


class MissingSecret(MelrlError):
    def __init__(self, kind: type, names: list[str]) -> None:
        super().__init__(f"{kind.__name__} needs its {' and '.join(names)} again, since no secret is stored.")


def create(kind: type, *args: Any, **kwargs: Any) -> Any:
    """An instance. A hidden secret is left to the class, which must then find one itself, as in the environment."""
    lacking = [name for name, value in kwargs.items() if holds_hidden(value)]
    if any(kwargs.pop(name) != HIDDEN for name in lacking):
        raise MissingSecret(kind, lacking)
    if issubclass(kind, Environment):  # each episode makes its own
        if needed := [name for name in lacking if name not in default_arguments(kind)]:
            raise MissingSecret(kind, needed)
        return partial(kind, *args, **kwargs)
    try:
        instance = kind(*args, **kwargs)
    except Exception as error:
        if lacking:
            raise MissingSecret(kind, lacking) from error
        raise
    if any(getattr(instance, name, None) in (None, "", default_arguments(kind).get(name)) for name in lacking):
        raise MissingSecret(kind, lacking)
    # A user's class need not keep its arguments as attributes, and config.yaml must still hold them.
    if not kind.__module__.startswith("melrl.") and hasattr(instance, "__dict__"):
        vars(instance)[PARSED_ARGUMENTS] = kwargs
    return instance


def instantiate(parser: ArgumentParser, config: Namespace, build: Callable[..., Any]) -> Namespace:
    """Raises the first error of `build`, which the parser would bury among the types that it tried, or swallow."""
    failures: list[Exception] = []

    def noting(kind: type, *args: Any, **kwargs: Any) -> Any:
        try:
            return build(kind, *args, **kwargs)
        except Exception as error:
            failures.append(error)
            raise

    try:
        built = parser.instantiate(config, instantiators=[(noting, object, True)])
    except Exception:
        if not failures:
            raise
    if failures:
        raise failures[0]
    return built


def rebuild(kind: Any, saved: Mapping[str, Any], given: Mapping[str, Any]) -> Any:
    """An instance from what `arguments_of` gave. As in Lightning, arguments that the class lacks are dropped."""
    arguments = json.loads(json.dumps({key: saved[key] for key in parameters(kind) if key in saved.keys() - given}))
    _forget_the_machine(arguments)
    parser = ArgumentParser(exit_on_error=False, parser_mode="melrl-text")
    parser.add_class_arguments(kind, skip=set(given), fail_untyped=False)
    try:
        with _importing_nothing_named_in(json.dumps(arguments, ensure_ascii=False)):
            config = parser.parse_object(arguments)
        built = instantiate(parser, config, _create_if_known)
    except (ArgumentError, MelrlError) as error:
        cause = " ".join(str(error).split())
        raise MelrlError(f"Cannot rebuild {kind.__name__}. Give this argument as a keyword: {cause}") from error
    return kind(**vars(built), **given)


def _forget_the_machine(arguments: dict[str, Any]) -> None:
    if (sampler := arguments.get("sampler")) is None:
        return
    require(set(sampler) == {"class_path", "init_args"}, "The checkpoint's sampler is damaged. Give sampler=None.")
    settings = sampler["init_args"]
    if chosen := [name for name, default in _OF_THE_MACHINE.items() if settings.pop(name, default) != default]:
        logger.warning("A checkpoint cannot choose the sampler's %s. Give sampler=melrl.VLLM(...).", ", ".join(chosen))


@contextmanager
def _importing_nothing_named_in(text: str) -> Iterator[None]:
    """Python refuses to import a module whose entry in `sys.modules` is None."""
    modules = {}
    for path in re.findall(r'"(\w+(?:\.\w+)+)"', text):
        parts = path.split(".")
        prefixes = (".".join(parts[:length]) for length in range(1, len(parts)) if parts[0] != "melrl")
        if new := next((name for name in prefixes if name not in sys.modules), None):
            modules[new] = path
    sys.modules.update(dict.fromkeys(modules))  # type: ignore[arg-type]
    try:
        yield
    except ArgumentError as error:
        for path in (path for name, path in modules.items() if name in str(error)):
            raise MelrlError(
                f"the checkpoint names {path}, and loading one imports nothing. If you trust it, first run "
                f"`import {path.rpartition('.')[0]}`."
            ) from error
        raise
    finally:
        for name in modules:
            del sys.modules[name]


def _create_if_known(kind: Any, *args: Any, **kwargs: Any) -> Any:
    """An argument with no type would take any class that happens to be imported, such as one that writes a file."""
    ours = any(parent.__module__.startswith("melrl.") for parent in getattr(kind, "__mro__", ()))
    require(ours or is_users(kind), f"a checkpoint cannot build {kind.__module__}.{kind.__name__}.")
    return create(kind, *args, **kwargs)
