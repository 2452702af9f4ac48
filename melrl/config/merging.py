"""Applying configs and flags in order, with the rules by which a later one keeps an earlier one's settings."""

import inspect
import os
import pkgutil
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import yaml
from jsonargparse import ActionConfigFile, ArgumentParser, Namespace

from melrl import objectives
from melrl.config.arguments import Config, Flag
from melrl.config.parser import SettingError
from melrl.config.reading import read_yaml
from melrl.errors import MelrlError, require
from melrl.report.scores import flatten
from melrl.rewards.trl import is_trls
from melrl.rewards.weighted import by_name
from melrl.training.describe import describe

OBJECTIVE, REWARD, TRAIN, VALIDATION = "model.objective", "data.reward", "data.train", "data.validation"


class ApplyOverrides(ActionConfigFile):
    """Applies all the configs and flags. Inside an action, the parser lets required settings come later."""

    defaults: Sequence[Flag] = ()
    overrides: Sequence[Config | Flag] = ()

    def __call__(self, parser: Any, namespace: Any, value: Any, flag: Any = None) -> None:
        for override in (*self.defaults, *self.overrides):
            try:
                _apply(parser, namespace, override)
            except (TypeError, ValueError) as error:
                cause = error.__cause__ if isinstance(error.__cause__, SettingError) else error
                raise MelrlError(f"{override.origin}: {cause}") from error
        # The default reward is named only so that flags can reach it. Where an environment grades, there is none.
        if _has_environment(namespace) and not any(map(_sets_reward, self.overrides)):
            namespace[REWARD] = None


def _has_environment(namespace: Namespace) -> bool:
    train, data = namespace.get(TRAIN), namespace["data"]
    sources = [*(train if isinstance(train, list) else [train]), *(namespace.get(VALIDATION) or ())]
    settings = (each.get("init_args", each) for each in (data, *sources) if isinstance(each, Namespace | dict))
    return REWARD in namespace and any(each.get("environment") for each in settings)


def _sets_reward(override: Config | Flag) -> bool:
    if isinstance(override, Flag):
        return override.origin.startswith(f"--{REWARD}")
    return any(key.startswith(REWARD) for key in flatten(override.settings))


def _apply(parser: ArgumentParser, namespace: Namespace, override: Config | Flag) -> None:
    """Apply one. An objective keeps its settings when MEL wraps it, or when the flag unwraps it."""
    before = _objective(namespace)
    if isinstance(override, Config):
        _merge(parser, namespace, override.settings)
    else:
        _apply_flag(parser, namespace, *override)
    after, base = _objective(namespace), _base(before) if _is_mel(before) else None
    by_name = isinstance(override, Flag) and override.origin == f"--{OBJECTIVE}" and "{" not in str(override.text)
    if base and by_name and after.get("class_path") == base["class_path"]:
        _merge(parser, namespace, _nested(OBJECTIVE, _without_defaults(base)))
    elif before and not _is_mel(before) and _is_mel(after) and not _base(after):
        _merge(parser, namespace, _nested(f"{OBJECTIVE}.init_args.base", _without_defaults(before)))


def _apply_flag(parser: ArgumentParser, namespace: Namespace, flag: str, text: str | None) -> None:
    key = flag.removeprefix("--")
    if key == VALIDATION and text is not None and not text.lstrip().startswith("["):
        text = f"[{text}]"
    is_whole = key in (TRAIN, VALIDATION) and str(text).lstrip().startswith(("[", "{"))
    is_whole |= key == TRAIN and _names_a_curriculum(text)
    if text and (is_whole or key in (parser.groups or ()) or _has_class(namespace, key)):
        _merge(parser, namespace, _nested(key, read_yaml(text, flag)))
        return
    if key.startswith((f"{REWARD}.", f"{TRAIN}.")):
        _expand_shorthand(parser, namespace, REWARD if key.startswith(REWARD) else TRAIN)
    parsed = parser.parse_args([flag if text is None else f"{flag}={text}"], namespace, defaults=False)
    vars(namespace).update(vars(parsed))


def _merge(parser: ArgumentParser, namespace: Namespace, settings: dict[str, Any]) -> None:
    def prepared(value: Any, key: str) -> Any:
        if key in (parser.groups or ()):
            require(isinstance(value, dict | None), f"{key} takes settings, in braces. A file goes after --config.")
        if key in (TRAIN, VALIDATION) and isinstance(value, list):
            namespace[key] = []  # or each source would keep the fields of the one whose place it takes
            return [{"class_path": each} if _names_a_curriculum(each) else each for each in value]
        if key == TRAIN and _names_a_curriculum(value):
            value = {"class_path": value}
        if key == TRAIN and isinstance(value, dict):
            before = namespace.get(key)
            was_curriculum = isinstance(before, Namespace) and "init_args.path" not in before
            if "class_path" in value or ("path" in value and was_curriculum):
                namespace[key] = None  # a curriculum shares no setting with what it replaces, or what replaces it
        if isinstance(value, str) and _has_class(namespace, key) and _is_class_name(value):
            value = {"class_path": value}
        if not isinstance(value, dict):
            return value
        if key in (REWARD, TRAIN) and not value.keys() & {"class_path", "path"}:
            _expand_shorthand(parser, namespace, key)
        if "class_path" in value and _has_class(namespace, key):
            _require_known_objective(key, value["class_path"])
            value = {"prior_init_args": "keep", **value}  # settings that the new class also has stay in force
        keys = {name: key if name == "init_args" else f"{key}.{name}".removeprefix(".") for name in value}
        return {name: prepared(item, keys[name]) for name, item in value.items()}

    text = yaml.safe_dump(prepared(settings, ""), default_flow_style=True, default_style='"', sort_keys=False)
    ActionConfigFile.apply_config(parser, namespace, "config", text)
    parser.validate(namespace)


def _nested(key: str, value: Any) -> dict[str, Any]:
    first, _, rest = key.partition(".")
    return {first: _nested(rest, value) if rest else value}


def _has_class(namespace: Namespace, key: str) -> bool:
    """Whether a class has been chosen for the setting. A source's is fixed."""
    value: Any = namespace
    for name in key.replace(".init_args", "").split("."):
        value = value.get("init_args", value).get(name) if isinstance(value, Namespace) else None
    return key != TRAIN and isinstance(value, Namespace) and "class_path" in value


def _is_class_name(text: str) -> bool:
    """False for a function's path, and for a word such as `fsdp`."""
    with suppress(Exception):  # the parser reports a path that cannot be imported
        return isinstance(pkgutil.resolve_name(text), type) if "." in text else text[0].isupper()
    return False


def _names_a_curriculum(value: Any) -> bool:
    """Told by its spelling, since importing `train.jsonl` to find out would run a user's train.py."""
    is_class = isinstance(value, str) and re.fullmatch(r"ReasoningGym|(\w+\.)+[A-Z]\w*[a-z]\w*", value)
    return bool(is_class) and not os.path.exists(value)


def _require_known_objective(key: str, name: Any) -> None:
    if re.fullmatch(rf"{OBJECTIVE}(\.base)*", key) and "." not in str(name):
        kinds = [objectives.Objective]
        for kind in kinds:
            kinds += kind.__subclasses__()
        shipped = sorted({kind.__name__ for kind in kinds[1:]}.intersection(objectives.__all__))
        advice = f"The objectives are {', '.join(shipped)}. Give your own as my_file.MyClass."
        require(any(kind.__name__ == name for kind in kinds), f"{key}: there is no class {name}. {advice}")


def _expand_shorthand(parser: ArgumentParser, namespace: Namespace, key: str) -> None:
    """Write out the class that a path or a function is short for, so that its other settings can follow."""
    short = namespace.get(key)
    if key == TRAIN and isinstance(short, str):
        _merge(parser, namespace, _nested(TRAIN, {"path": short}))
    elif key == REWARD:
        namespace[key] = _as_reward_class(short)


def _as_reward_class(reward: Any) -> Any:
    if callable(reward):
        kind = "melrl.TRLReward" if is_trls(reward) else "melrl.FunctionReward"
        return Namespace(class_path=kind, init_args=Namespace(function=reward))
    if isinstance(reward, list):
        reward = Namespace(class_path="melrl.WeightedReward", init_args=Namespace(rewards=by_name(reward)))
    if isinstance(reward, Namespace) and reward.get("class_path") == "melrl.WeightedReward":
        parts = reward.get("init_args.rewards") or {}
        parts.update({name: _as_reward_class(part) for name, part in parts.items()})
    return reward


def _objective(namespace: Namespace) -> dict[str, Any]:
    """The objective's class and arguments so far. Empty where the module's class takes none."""
    spec = namespace.get(OBJECTIVE) or {}
    return dict(describe(spec.as_dict() if isinstance(spec, Namespace) else spec, reveal=True))


def _base(spec: dict[str, Any]) -> dict[str, Any] | None:
    return spec.get("init_args", {}).get("base")


def _is_mel(spec: dict[str, Any]) -> bool:
    kind = pkgutil.resolve_name(spec["class_path"]) if spec else None
    return isinstance(kind, type) and issubclass(kind, objectives.MEL)


def _without_defaults(spec: dict[str, Any]) -> dict[str, Any]:
    """Drop the arguments that are at their defaults, which would count as choices and outlive a change of class."""
    parameters = inspect.signature(pkgutil.resolve_name(spec["class_path"])).parameters
    given = spec.get("init_args", {}).items()
    return {**spec, "init_args": {k: v for k, v in given if k not in parameters or v != parameters[k].default}}
