"""Keys and passwords among settings. They are written nowhere, and never tell two runs apart."""

import logging
import os
import re
from collections.abc import Mapping
from functools import cache
from typing import Any

HIDDEN = "<secret>"
SHORTEST = 8  # characters. A shorter secret is hidden under its name only, since it could be part of any text

_SECRET_NAME = re.compile(
    r"(^|_)(pass(word|wd|phrase)|secret|credential|authorization|auth|cookie|bearer|(api|access|secret|private)_?key"
    r"|(api|access|auth|bearer|hf|hub|refresh|session)_?token)s?$"
)
_KEY_SHAPED = re.compile(rf"[\w.~+/=:-]{{{SHORTEST},}}")
_WORD = re.compile(r"[A-Za-z][a-z_.]*")
_IN_URL = re.compile(r"(?i)(://[^/\s:@]*:)[^/\s@]+(?=@)|([?&][\w-]*(?:key|token|secret|password|sig)=)[^&\s'\"]+")

_seen: set[str] = set()  # every secret that this process has met under its name


def is_secret(name: object, value: Any) -> bool:
    """Other names that end in "key" or "token" may be a column's or a tokenizer's, so there the value decides."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", str(name)).lower()
    if isinstance(value, int | float) or (isinstance(value, Mapping) and "class_path" in value):
        return False
    if _SECRET_NAME.search(name) or (isinstance(value, str) and value == HIDDEN):
        return True
    if not (isinstance(value, str) and re.search(r"(^|_)(key|token)$", name) and _KEY_SHAPED.fullmatch(value)):
        return False
    return name == "token" or not _WORD.fullmatch(value)


_is_secret_variable = cache(is_secret)  # `hide` asks of the whole environment, for every text


def note_secrets(settings: Any, secret: bool = False) -> None:
    """Remember the secrets in plain data, so that `hide` finds them in any text."""
    if isinstance(settings, Mapping):
        for name, value in settings.items():
            note_secrets(value, secret or is_secret(name, value))
    elif isinstance(settings, list | tuple):
        for value in settings:
            note_secrets(value, secret)
    elif secret and isinstance(settings, str):
        _seen.add(settings.removeprefix("Bearer "))


def hide(text: str) -> str:
    """The text without the secrets that were noted, those of the environment, and those in URLs."""
    secrets = _seen | {value for name, value in os.environ.items() if _is_secret_variable(name, value)}
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= (2 * SHORTEST if secret.isalpha() else SHORTEST):
            text = text.replace(secret, HIDDEN)
    return _IN_URL.sub(rf"\1\2{HIDDEN}", text)


def hidden(settings: Any) -> Any:
    """Plain data with `HIDDEN` in place of each secret."""
    note_secrets(settings)
    return _rewritten(settings, keep_names=True)


def without_secrets(settings: Any) -> Any:
    """Plain data with no entry for a secret, set or not: what is left says whether two runs are alike."""
    return _rewritten(settings, keep_names=False)


def holds_hidden(value: Any) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return any(map(holds_hidden, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, str) and HIDDEN in value


def _rewritten(value: Any, keep_names: bool) -> Any:
    if isinstance(value, Mapping):
        return {
            name: (item and HIDDEN) if is_secret(name, item) else _rewritten(item, keep_names)
            for name, item in value.items()
            if keep_names or not is_secret(name, item)
        }
    if isinstance(value, list):
        return [_rewritten(item, keep_names) for item in value]
    return hide(value) if isinstance(value, str) and len(value) >= SHORTEST else value


def _hide_in_log(record: logging.LogRecord) -> bool:
    record.msg, record.args = hide(record.getMessage()), ()
    return True


logging.getLogger("melrl").addFilter(_hide_in_log)
