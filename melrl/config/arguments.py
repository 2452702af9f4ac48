"""Reading a command line into its configs and flags, in order. The parser is then made for the classes they name."""

import pkgutil
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from melrl.config.packaged import find_config
from melrl.config.reading import InvalidYaml, read_yaml
from melrl.credentials import note_secrets
from melrl.errors import MelrlError, require
from melrl.runs.fingerprints import IN_PYTHON, NAMELESS
from melrl.text import read_text
from melrl.training.data import RolloutDataModule
from melrl.training.module import PolicyModule

SECTIONS = {"model": PolicyModule, "data": RolloutDataModule}


class Config(NamedTuple):
    origin: str  # its file, or the flag that gave it
    settings: dict[str, Any]


class Flag(NamedTuple):
    origin: str  # with its dashes
    text: str | None


class Arguments:
    """A command line, with each config file read.

    Attributes:
        overrides: The configs and flags, of which later ones override earlier ones.
        files: The paths of the configs.
        print_config: That flag, if it is given. It waits for all the others.
    """

    def __init__(self, words: Sequence[str]) -> None:
        self.overrides: list[Config | Flag] = []
        self.files: list[Path] = []
        self.print_config: list[str] = []
        self._given_in_python: dict[str, Path] = {}  # the settings of a run's config that nothing has replaced yet
        self._class_paths = {section: kind.__name__ for section, kind in SECTIONS.items()}
        for flag, text in _flags(words):
            if flag == "--print_config":
                self.print_config = [f"{flag}={text or ''}"]
            elif text is not None and flag in ("-c", "--config"):
                self.files.append(find_config(text))
                self._add_file(self.files[-1])
            elif text is not None and (section := flag[2:].removesuffix(".class_path")) in SECTIONS:
                self._add_config(flag, {section: read_yaml(text, flag) if "{" in text else text})
            else:
                self._add_flag(flag, text)
        for key, path in self._given_in_python.items():
            raise MelrlError(
                f"{key} was given in Python, so {path} cannot name it. Run that script again, with "
                f'trainer.fit(model, data, ckpt_path="last") and the same default_root_dir. Or give --{key} here, as a '
                "file's path or as my_file.my_name."
            )

    def classes(self) -> dict[str, type]:
        """The last class that each section names, which decides what settings it has."""
        return {section: _subclass(section, path) for section, path in self._class_paths.items()}

    def _add_flag(self, flag: str, text: str | None) -> None:
        note_secrets({flag: text})
        self._given_in_python.pop(flag.removeprefix("--"), None)
        if text and re.match(r"\s*[\[{]|\S*$", text):
            with suppress(InvalidYaml):  # it may be meant as text. If not, the parser says so
                read_yaml(text, flag)
        self.overrides.append(Flag(flag, text))

    def _add_file(self, path: Path, inside: tuple[Path, ...] = ()) -> None:
        """Add the configs that its key `config` names, and then the file itself."""
        require(path.resolve() not in inside, f"{path} names itself as a config, perhaps through others.")
        settings = read_yaml(read_text(path), str(path)) or {}
        require(isinstance(settings, dict), f"{path} must hold settings, such as `model:` and `data:`.")
        named = settings.pop("config", None) or []
        for name in map(str, named if isinstance(named, list) else [named]):
            self._add_file(find_config(name, path.parent), (*inside, path.resolve()))
        self._add_config(str(path), settings)

    def _add_config(self, origin: str, settings: dict[str, Any]) -> None:
        """Take out each section's class, and lift its `init_args`, since the parser is made for that class."""
        for section in (section for section in SECTIONS if settings.get(section) is not None):
            given = settings[section] if isinstance(settings[section], dict) else {"class_path": settings[section]}
            self._class_paths[section] = str(given.pop("class_path", self._class_paths[section]))
            lifted = given.pop("init_args", None) or {}
            require(isinstance(lifted, dict), f"{origin}: {section}.init_args must hold settings.")
            settings[section] = given | lifted
            for name, value in (given | lifted).items():
                self._given_in_python.pop(key := f"{section}.{name}", None)
                if _is_out_of_reach(value):
                    self._given_in_python[key] = Path(origin)
                    del settings[section][name]
        self.overrides.append(Config(origin, settings))


def _is_out_of_reach(value: Any) -> bool:
    """Whether a setting names something that only another program had: rows, a lambda, or a name in its script."""
    if isinstance(value, dict | list):
        return any(map(_is_out_of_reach, value.values() if isinstance(value, dict) else value))
    path = re.fullmatch(r"(\w+)\.([\w.<>]+)", value) if isinstance(value, str) else None
    if path and path[1] == "__main__" and not hasattr(sys.modules["__main__"], path[2]):
        return True
    return value == IN_PYTHON or bool(path and NAMELESS.search(path[2]))


def _flags(words: Sequence[str]) -> Iterator[tuple[str, str | None]]:
    """Each flag with its value, which follows an equals sign or is the next word."""
    left = list(words)
    while left:
        flag, equals, text = left.pop(0).partition("=")
        require(flag.startswith("-"), f"{flag} follows no flag. Write --config NAME_OR_PATH, or --section.key=value.")
        if equals:
            yield flag, text
        else:
            yield flag, left.pop(0) if left and not re.match(r"--?[a-z]\S*(=|$)", left[0]) else None


def _subclass(section: str, path: str) -> type:
    base = SECTIONS[section]
    try:
        kind = base if path == base.__name__ else pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise MelrlError(
            f"{section}: there is no class {path} ({error}). Give a subclass in a file that can be imported, as "
            f"my_file.MyClass, or --{section}={base.__name__}. A model's name goes in model.name, and a file of "
            "settings after --config."
        ) from error
    require(isinstance(kind, type) and issubclass(kind, base), f"{section}: {path} is no subclass of {base.__name__}.")
    return kind
