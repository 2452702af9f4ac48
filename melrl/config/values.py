"""How the parser reads a value that arrives as text. It tries YAML on every one, even where the setting is text."""

import re
from typing import Any

import yaml
from jsonargparse import get_loader, set_dumper, set_loader, set_parsing_settings

from melrl.credentials import hidden

MODE = "melrl"
_HEADER = "# melrl settings\n"  # marks what the parser dumps, which it then loads again


class _Typed:
    """A list or mapping that remembers its text, in case the setting that it finally reaches wants that."""

    __slots__ = ()  # the parser would take an instance's `__dict__` for its entries
    text: str

    def __str__(self) -> str:
        return self.text


class _TypedList(_Typed, list[Any]):
    __slots__ = ("text",)


class _TypedDict(_Typed, dict[Any, Any]):
    __slots__ = ("text",)


def as_typed_text(value: Any) -> Any:
    return value.text if isinstance(value, _Typed) else value


def _load(text: str) -> Any:
    """Read brackets and single words as YAML, and leave other text, such as `# A title` or `Q: {question}`."""
    if not text.startswith(_HEADER) and not re.fullmatch(r"\s*([\[{].*|[-+.\w]+\s*)", text, re.DOTALL):
        return text
    value = get_loader("yaml")(text)
    if not isinstance(value, list | dict):
        return text if value is None else value
    typed = _TypedList(value) if isinstance(value, list) else _TypedDict(value)
    typed.text = text
    return typed


set_parsing_settings(instantiate_subclass_spec_in_any=True)  # a user's argument with no type may take a class too
set_loader(MODE, _load, (yaml.YAMLError,))
set_dumper(MODE, lambda settings: _HEADER + yaml.safe_dump(hidden(settings), sort_keys=False, allow_unicode=True))
