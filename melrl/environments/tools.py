"""Running a reply's tool calls. Whatever goes wrong with one goes back to the model as text."""

import inspect
import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, get_type_hints

import msgspec

from melrl.credentials import hide
from melrl.environments.calls import Caller, Hung
from melrl.errors import MelrlError

MALFORMED = 'A call is JSON such as {"name": "tool", "arguments": {"argument": 1}}.'
_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|(?=<tool_call>)|\Z)", re.DOTALL)


def tagged_calls(reply: str) -> list[Any]:
    """The JSON in each pair of `<tool_call>` tags, or None where it is no JSON."""
    return [_loaded(text) for text in _TAGGED.findall(reply)]


def _loaded(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text, strict=False)
    return None


class Toolbox:
    """One episode's use of the tools."""

    def __init__(self, tools: Sequence[Callable[..., Any]], caller: Caller) -> None:
        self._tools, self._caller = {tool.__name__: tool for tool in tools}, caller
        self.calls = self.errors = 0

    async def step(self, calls: Sequence[Any]) -> list[dict[str, str]]:
        """A message for each call. They run in order, since one may depend on what another has done."""
        messages = []
        for call in calls:
            name = call.get("name") if isinstance(call, Mapping) else None
            self.calls += 1
            try:
                result = await self._caller(f"The tool {name}", self._bound(call))
                text = result if isinstance(result, str) else json.dumps(result, default=str, ensure_ascii=False)
            except Hung:  # that depends on the machine, so it must not reach a grade
                raise
            except MelrlError as error:
                self.errors += 1
                cause = error.__cause__
                text = hide(f"Error: {error}" if cause is None else f"Error: {type(cause).__name__}: {cause}")
            messages.append({"role": "tool", "name": name if isinstance(name, str) else "", "content": text})
        return messages

    def _bound(self, call: Any) -> Callable[[], Any]:
        """The tool with its arguments, each of the type that it declares."""
        arguments = call.get("arguments", {}) if isinstance(call, Mapping) else None
        arguments = _loaded(arguments) if isinstance(arguments, str) else arguments
        if not (isinstance(arguments, Mapping) and isinstance(call.get("name"), str)):
            raise MelrlError(f"The call is malformed. {MALFORMED}")
        if (tool := self._tools.get(call["name"])) is None:
            raise MelrlError(f"There is no tool {call['name']!r:.100}. The tools are {', '.join(self._tools)}.")
        try:
            inspect.signature(tool).bind(**arguments)
        except TypeError as error:
            raise MelrlError(f"The arguments do not fit {tool.__name__}: {error}.") from None
        hints = get_type_hints(tool)
        return partial(tool, **{name: _typed(name, value, hints.get(name, Any)) for name, value in arguments.items()})


def _typed(name: str, value: Any, hint: Any) -> Any:
    try:
        return msgspec.convert(value, hint, strict=False)  # so that "2" serves for 2
    except msgspec.ValidationError as error:
        raise MelrlError(f"The argument {name} has the wrong type. {error}.") from None
    except TypeError:  # a hint that msgspec cannot check, such as a union of two lists
        return value
