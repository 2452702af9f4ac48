"""Reading YAML settings, and refusing what a YAML loader would silently get wrong or choke on."""

import io
import re
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import get_loader

from melrl.credentials import note_secrets
from melrl.errors import MelrlError, require
from melrl.inputs.escapes import restore_typed
from melrl.runs import layout

MAX_CHARACTERS = 2**20
MAX_DEPTH = 50
MAX_VALUES = 100_000
MAX_DIGITS = 100
_RARE_ESCAPE = re.compile(r"[\a\x08\f\v\x1b\x85\u2028\u2029][a-zA-Z]")  # as \alpha, \epsilon and \Pi become


class InvalidYaml(MelrlError):
    """The text is no YAML at all."""


def read_yaml(text: str, where: str) -> Any:
    """The text's value. `where` is its file or flag, for messages. jsonargparse's loader bounds the aliases."""
    require(len(text) <= MAX_CHARACTERS, f"{where} has over {MAX_CHARACTERS:,} characters, too many for settings.")
    try:
        _CheckingComposer(text, where).get_single_node()
        settings = get_loader("yaml")(text)
    except (ValueError, yaml.YAMLError) as error:
        raise InvalidYaml(f"Cannot read {where}: {' '.join(str(error).split())}") from error
    note_secrets(settings)
    return settings


class _CheckingComposer(yaml.SafeLoader):
    def __init__(self, text: str, where: str) -> None:
        super().__init__(io.StringIO(text))  # a stream's error quotes no line, which might hold a secret
        self._where, self._depth, self._values = where, 0, 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        require(self._depth <= MAX_DEPTH, f"{self._where} is nested more than {MAX_DEPTH} levels deep.")
        require(self._values < MAX_VALUES, f"{self._where} holds over {MAX_VALUES:,} values.")
        self._values += 1
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, lines = super().compose_mapping_node(anchor), dict[str, int]()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode) and key.value != "<<"):
            first, lines[key.value] = lines.get(key.value), key.start_mark.line + 1
            twice = f"{self._where} gives `{key.value}` twice, on lines {first} and {lines[key.value]}."
            require(first is None, f"{twice} Join them, or the first is lost.")
        return node

    def compose_scalar_node(self, anchor: Any) -> yaml.ScalarNode:
        node = super().compose_scalar_node(anchor)
        text, place = node.value, f"{self._where}, line {node.start_mark.line + 1}"
        too_long = node.tag.endswith(":int") and len(text) > MAX_DIGITS
        require(not too_long, f"{place} has a number of over {MAX_DIGITS} digits.")
        if node.style == '"' and (restore_typed(text) != text or _RARE_ESCAPE.search(text)):
            path = Path(self._where)
            require(
                layout.is_run(path.parent) and path.name == layout.CONFIG,  # a run resumes as it was trained
                f"{place}: in double quotes, YAML takes the backslash of a LaTeX command for an escape. "
                "Use single quotes, or double the backslash.",
            )
        return node
