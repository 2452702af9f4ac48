"""Fingerprints of what a run's config only names: weights, a user's code, and the columns that a reward reads."""

import dis
import hashlib
import inspect
import json
import re
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import date, time, timedelta
from enum import Enum
from functools import partial
from numbers import Number
from pathlib import PurePath
from types import CodeType, EllipsisType, FunctionType
from typing import Any

from melrl.credentials import hide, is_secret, note_secrets
from melrl.records import Problem
from melrl.runs.fingerprints import IN_PYTHON, NAMELESS, UNKNOWN
from melrl.training.describe import init_arguments, lost_arguments, walk

_VALUES = str | bytes | Number | Enum | PurePath | re.Pattern | date | time | timedelta | slice | EllipsisType | None
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


class _Unreadable(Exception):
    """An object whose behaviour its attributes do not show."""


def of_code(setting: Any, key: str) -> dict[str, str]:
    """By dotted key, for each function and class of the user's in a setting. Their arguments are in the config."""
    parts: dict[str, list[Callable[[], Any]]] = {}
    for at, value, spec in walk(setting, key):
        if isinstance(spec, dict) and "class_path" in spec:
            if is_users(type(value)) or lost_arguments(value):
                parts.setdefault(at, []).append(partial(_class_of, value))
        elif not isinstance(value, str) and (spec == IN_PYTHON or (callable(value) and _is_read(value))):
            parts.setdefault(at, []).append(partial(_content, value))
    python = "{}.{}/".format(*sys.version_info)  # whose bytecode it is
    return {at: _digest((read() for read in readers), python) for at, readers in parts.items()}


def of_columns(problems: Sequence[Problem]) -> str:
    return _digest({str(name): cell for name, cell in each.extra.items() if cell is not None} for each in problems)


def is_users(code: Any) -> bool:
    """Whether a function or class is neither melrl's nor an installed library's."""
    module = str(getattr(code, "__module__", None) or "builtins")
    if module.partition(".")[0] in ("melrl", *sys.stdlib_module_names):
        return False
    return not str(getattr(sys.modules.get(module), "__file__", "")).startswith(_LIBRARIES)


def _digest(values: Iterator[Any], prefix: str = "") -> str:
    digest = hashlib.sha256()
    try:
        for value in values:
            digest.update(json.dumps(value, default=_content, skipkeys=True).encode())
    except _Unreadable:
        return UNKNOWN
    return prefix + digest.hexdigest()[:16]


def _is_read(code: Any) -> bool:
    """A library's function is known by its name, if it has one of its own."""
    return is_users(code) or inspect.ismethod(code) or bool(NAMELESS.search(getattr(code, "__qualname__", "")))


def _content(value: Any, inside: tuple[int, ...] = ()) -> Any:
    """What decides the value's behaviour, as plain data."""
    if isinstance(value, str):
        return hide(value)
    if isinstance(value, _VALUES):
        return repr((value.pattern, value.flags) if isinstance(value, re.Pattern) else value)  # whose repr is cut short
    if id(value) in inside:
        return "itself"
    read = partial(_content, inside=(*inside, id(value)))
    if isinstance(value, Mapping):
        note_secrets(value)
        return {str(name): read(item) for name, item in value.items() if not is_secret(name, item)}
    if isinstance(value, list | tuple | set | frozenset):
        return [*map(read, value)] if isinstance(value, list | tuple) else sorted(map(repr, map(read, value)))
    if isinstance(value, partial):
        named = inspect.signature(value.func).bind_partial(*value.args).arguments if value.args else {}
        return read([value.func, named, value.keywords])
    if inspect.ismethod(value):
        return read([value.__func__, value.__self__])
    if isinstance(value, CodeType):
        return [[each.opname, read(_operand(each, value))] for each in dis.get_instructions(value)]
    if inspect.ismodule(value) or ((inspect.isroutine(value) or inspect.isclass(value)) and not _is_read(value)):
        return value.__name__
    if isinstance(value, FunctionType):
        return read([value.__code__, _variables(value)])
    if inspect.isclass(value):
        members = (vars(parent).items() for parent in value.__mro__ if is_users(parent))
        return read([{name: each for name, each in own if _is_method(each)} for own in members])
    if hasattr(value, "__wrapped__") or isinstance(value, property):
        return read(value.fget if isinstance(value, property) else value.__wrapped__)
    if hasattr(value, "tolist"):
        return value.tolist()
    if is_users(type(value)) or type(value).__module__.startswith("melrl."):
        return [_class_of(value, inside), read(init_arguments(value))]
    raise _Unreadable


def _operand(instruction: dis.Instruction, code: CodeType) -> Any:
    """Python 3.11's `dis` does not look up the constant that holds a call's keywords."""
    return code.co_consts[instruction.arg or 0] if instruction.opcode in dis.hasconst else instruction.argval


def _class_of(instance: Any, inside: tuple[int, ...] = ()) -> Any:
    if lost_arguments(instance):
        raise _Unreadable
    return _content(type(instance), inside)


def _is_method(member: Any) -> bool:
    """`dataclass` writes methods of its own, from no file."""
    code = (
        getattr(inspect.unwrap(member), "__code__", None) if callable(member) or hasattr(member, "__func__") else None
    )
    return isinstance(member, property) or (code is not None and code.co_filename != "<string>")


def _variables(function: FunctionType) -> dict[str, Any]:
    """Its defaults, its closure, and its module's constants and helpers that it uses. Not what it assigns to."""
    instructions = list(_instructions(function.__code__))
    loaded = (each.argval for each in instructions if each.opname == "LOAD_GLOBAL")
    shared = {name: function.__globals__[name] for name in loaded if name in function.__globals__}
    found = {name: each for name, each in shared.items() if isinstance(each, _VALUES | tuple | FunctionType | partial)}
    found |= inspect.getclosurevars(function).nonlocals
    assigned = {each.argval for each in instructions if each.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    given = inspect.signature(function, follow_wrapped=False).parameters.values()
    defaults = {each.name: each.default for each in given if each.default is not each.empty}
    return {name: each for name, each in found.items() if name not in assigned} | defaults


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    for instruction in dis.get_instructions(code):
        yield from _instructions(instruction.argval) if isinstance(instruction.argval, CodeType) else [instruction]
