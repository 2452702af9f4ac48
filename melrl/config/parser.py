"""jsonargparse's parser, with each mistake cut down to its setting, its cause and the way out."""

import difflib
import re
from collections.abc import Iterable
from typing import Any, NoReturn

from jsonargparse import Namespace
from lightning.pytorch.cli import LightningArgumentParser

from melrl import objectives
from melrl.config.actions import OURS
from melrl.config.values import as_typed_text
from melrl.credentials import hide
from melrl.errors import MelrlError

# The two things that jsonargparse's exceptions hold only as text. Without a match, its own words are shown.
_KEY = re.compile(r'Parser key "([\w.]+)"')
_NO_CLASS = re.compile(r"Expected a dot import path string: (\S+)")


class SettingError(MelrlError, ValueError):
    """A ValueError too, which is how jsonargparse learns that a value does not suit one type of a union."""

    latest: "SettingError | None" = None  # a union hands its inner parsers' errors on as text alone

    def __init__(self, key: str, cause: str, close: str | None = None) -> None:
        SettingError.latest = self
        self.key, self.cause, self.close = key, cause, close
        hint = f" Did you mean {close}?" if close else ""
        if key.endswith(("objective", "objective.base")) and cause.startswith("there is no class"):
            hint = f" The objectives are {', '.join(filter(_is_objective, objectives.__all__))}."
        ending = " Give your own as my_file.MyClass." if cause.startswith("there is no class") else ""
        super().__init__(f"{key}: {cause}{hint}{ending}".removeprefix(": "))

    def under(self, key: str) -> "SettingError":
        return SettingError(f"{key}.{self.key}".strip("."), self.cause, self.close and f"{key}.{self.close}")


class Parser(LightningArgumentParser):
    """jsonargparse also makes one of these for the arguments of each class that is chosen."""

    def format_help(self, *args: Any, **kwargs: Any) -> str:
        return hide(super().format_help(*args, **kwargs))

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        key, inner = _KEY.search(message), SettingError.latest
        root: BaseException | None = ex
        while root is not None and root.__cause__ is not None:
            root = root.__cause__
        if inner is not None and str(inner) in message:
            mistake = inner.under(key[1]) if key and key[1] != "config" else inner
        elif ex is None:  # the parser found a flag that it does not know
            typed = (each.removeprefix("--").partition("=")[0] for each in self.args if each.startswith("--"))
            mistake = self._unknown(typed) or SettingError("", message)
        else:
            mistake = SettingError(key[1] if key else "", _plain(str(root)))
        raise mistake from ex

    def parse_object(self, settings: Any, *args: Any, **kwargs: Any) -> Any:
        """A flag under a class arrives here already loaded, before the type of its setting was known."""
        if isinstance(settings, Namespace):
            settings = Namespace({name: as_typed_text(value) for name, value in vars(settings).items()})
        return super().parse_object(settings, *args, **kwargs)

    def validate(self, namespace: Namespace, *args: Any, **kwargs: Any) -> None:
        try:
            super().validate(namespace, *args, **kwargs)
        except KeyError as error:
            raise self._unknown(namespace.keys()) or error from None

    def _unknown(self, keys: Iterable[str]) -> SettingError | None:
        known = [key.partition(".init_args.")[0].removesuffix(".class_path") for key in self.get_defaults().keys()]  # noqa: SIM118
        for key in (key.rstrip("+") for key in keys if not f"--{key}".startswith(("--print_config", OURS))):
            if not any(f"{key}.".startswith(f"{name}.") or name.startswith(f"{key}.") for name in known):
                close = [name for name in known if name.endswith(f".{key}")][:1]
                close = close or difflib.get_close_matches(key, known, n=1, cutoff=0.7)
                return SettingError(key, "there is no such setting." + ("" if close else " See --help."), *close)
        return None


def _plain(cause: str) -> str:
    if name := _NO_CLASS.match(cause):
        return f"there is no class {name[1]}."
    cause = re.sub(r"<class '(?:[\w.]+\.)?(\w+)'>", r"\1", " ".join(cause.split()))
    return cause.replace("a typing.Literal", "one of ").replace("a int", "an int")


def _is_objective(name: str) -> bool:
    value = getattr(objectives, name)
    return isinstance(value, type) and objectives.Objective in value.__mro__[1:]
