"""What YAML's loaders would take in silence, or choke on."""

import io
import re
from pathlib import Path

import yaml

from melrl.errors import require
from melrl.inputs.escapes import restore_typed
from melrl.runs import layout

MAX_CHARACTERS = 2**20
MAX_DEPTH = 50
MAX_VALUES = 100_000  # with aliases written out
MAX_DIGITS = 100
_LONG_NUMBER = re.compile(rf"[-+]?\d[\d_]{{{MAX_DIGITS},}}|[-+]?0[xob][\da-fA-F_]{{{MAX_DIGITS},}}")
_RARE_ESCAPE = re.compile(r"[\a\x08\f\v\x1b\x85\u2028\u2029][a-zA-Z]")  # as \alpha, \epsilon and \Pi become


def check_yaml(text: str, where: str) -> None:
    """From the parser's events, which take no recursion. A syntax error is a YAMLError."""
    require(len(text) <= MAX_CHARACTERS, f"{where} has over {MAX_CHARACTERS:,} characters, too many for settings.")
    opened: list[_Collection] = []
    sizes: dict[str | None, int] = {}
    values = 0
    for event in yaml.parse(io.StringIO(text), yaml.SafeLoader):  # a stream's error quotes no line, nor its secret
        if isinstance(event, yaml.CollectionEndEvent):
            closed = opened.pop()
            sizes[closed.anchor] = values - closed.values_before
        if not isinstance(event, yaml.NodeEvent):
            continue
        line = event.start_mark.line + 1 if event.start_mark else 0
        if opened and (first := opened[-1].add(event, line)):
            key = getattr(event, "value", "")
            require(
                False, f"{where} gives `{key}` twice, on lines {first} and {line}. Join them, or the first is lost."
            )
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append(_Collection(event, values))
        elif isinstance(event, yaml.ScalarEvent) and event.style is None and _LONG_NUMBER.fullmatch(event.value):
            require(False, f"{where}, line {line} has a number of over {MAX_DIGITS} digits.")
        elif isinstance(event, yaml.ScalarEvent) and event.style == '"' and _lost_a_backslash(event.value):
            require(
                layout.is_run(Path(where).parent) and Path(where).name == layout.CONFIG,  # it resumes as it was trained
                f"{where}, line {line}: in double quotes, YAML takes the backslash of a LaTeX command for an escape. "
                "Use single quotes, or double the backslash.",
            )
        elif isinstance(event, yaml.AliasEvent) and event.anchor in [each.anchor for each in opened]:
            require(False, f"{where}, line {line}: *{event.anchor} lies inside itself.")
        values += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        require(len(opened) <= MAX_DEPTH, f"{where} is nested more than {MAX_DEPTH} levels deep.")
        require(values <= MAX_VALUES, f"{where} holds over {MAX_VALUES:,} values.")


def _lost_a_backslash(value: str) -> bool:
    return restore_typed(value) != value or _RARE_ESCAPE.search(value) is not None


class _Collection:
    def __init__(self, start: yaml.CollectionStartEvent, values_before: int) -> None:
        self.anchor, self.values_before = start.anchor, values_before
        self._is_mapping, self._at_key = isinstance(start, yaml.MappingStartEvent), False
        self._lines: dict[str, int] = {}

    def add(self, event: yaml.NodeEvent, line: int) -> int | None:
        """For a key that is here already, that one's line."""
        self._at_key = self._is_mapping and not self._at_key
        if not self._at_key or not isinstance(event, yaml.ScalarEvent) or event.value == "<<":
            return None
        first, self._lines[event.value] = self._lines.get(event.value), line
        return first
