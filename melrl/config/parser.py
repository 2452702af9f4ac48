"""jsonargparse's parser, which raises a mistake as one line, and suggests a setting for an unknown one."""

import difflib
from collections.abc import Iterable
from typing import Any, NoReturn

from jsonargparse import Namespace
from lightning.pytorch.cli import LightningArgumentParser

from melrl.config.other_trainers import OUR_NAMES
from melrl.config.values import as_typed_text
from melrl.credentials import hide
from melrl.errors import MelrlError


class SettingError(MelrlError, ValueError):
    """A ValueError too, which is how jsonargparse learns that a value does not suit one type of a union."""

    latest = ""  # the last one's message, since a union hands on only its first type's error as a cause


class Parser(LightningArgumentParser):
    """jsonargparse also makes one of these for the arguments of each class that is chosen."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs, allow_abbrev=False)

    def format_help(self, *args: Any, **kwargs: Any) -> str:
        return hide(super().format_help(*args, **kwargs))

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """Keep the message's first line, which names the setting, and its root cause. Between is each type tried."""
        cause: BaseException | None = ex
        while cause is not None and cause.__cause__ is not None:
            cause = cause.__cause__
        if ex is None:  # the parser found a flag that it does not know
            self._refuse(self._unknown(each.lstrip("-").partition("=")[0] for each in self.args) or message)
        if SettingError.latest and SettingError.latest in message:  # from the parser of a class's arguments
            self._refuse(SettingError.latest)
        self._refuse(message if cause is ex else f"{message.splitlines()[0]} {cause}")

    def _refuse(self, message: str) -> NoReturn:
        error = SettingError(" ".join(message.split()))
        SettingError.latest = str(error)
        raise error

    def parse_object(self, settings: Any, *args: Any, **kwargs: Any) -> Any:
        """Give back the typed text of a flag under a class, which was loaded before its setting's type was known."""
        if isinstance(settings, Namespace):
            settings = Namespace({name: as_typed_text(value) for name, value in vars(settings).items()})
        return super().parse_object(settings, *args, **kwargs)

    def validate(self, namespace: Namespace, *args: Any, **kwargs: Any) -> None:
        try:
            super().validate(namespace, *args, **kwargs)
        except KeyError as error:
            self._refuse(self._unknown(namespace.keys()) or str(error))

    def _unknown(self, keys: Iterable[str]) -> str | None:
        known = [key.partition(".init_args.")[0].removesuffix(".class_path") for key in self.get_defaults().keys()]  # noqa: SIM118
        for key in (key.rstrip("+") for key in keys):
            if not any(f"{key}.".startswith(f"{name}.") or name.startswith(f"{key}.") for name in known):
                close = [name for name in known if name.endswith(f".{key}")]
                close = close or difflib.get_close_matches(key, known, n=1, cutoff=0.7)
                advice = f"Did you mean {close[0]}?" if close else "See --help."
                if ours := OUR_NAMES.get(key.rpartition(".")[2]):
                    advice = f"In melrl, that is {ours}."
                return f"there is no setting {key}. {advice}"
        return None
