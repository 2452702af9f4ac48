"""An objective's or a curriculum's state: saved with whole steps only, and never lost in silence."""

import copy
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from melrl.credentials import is_secret
from melrl.errors import require
from melrl.objectives.base import Objective, with_parts
from melrl.problems import Curriculum
from melrl.training.checkpoints import files

logger = logging.getLogger("melrl")

_ABSENT = ...  # in place of an attribute that a step created
Attributes = list[dict[str, Any]]  # for each part
Stateful = Objective | Curriculum


class TrackedState:
    """Its `state_dict` and, of each part that defines none, the plain attributes that its steps have changed."""

    def __init__(self, owner: Stateful) -> None:
        self.owner = owner
        self._parts: list[Stateful] = [*with_parts(owner)] if isinstance(owner, Objective) else [owner]
        for kind in (type(part) for part in self._parts):
            paired = _defines(kind, "state_dict") == _defines(kind, "load_state_dict")
            require(paired, f"{kind.__name__} must define both state_dict and load_state_dict, or neither.")
        self._first = copy.deepcopy(owner.state_dict())
        self._first_values: Attributes = [{} for _ in self._parts]  # of those that steps have changed
        self._warned: set[str] = set()
        self.saved()

    def reset(self) -> None:
        self.owner.load_state_dict(copy.deepcopy(self._first))
        self._set(copy.deepcopy(self._first_values))

    @contextmanager
    def as_at_first(self) -> Iterator[None]:
        kept = self.saved()
        self.reset()
        try:
            yield
        finally:
            self.load(kept, trains=False)

    @contextmanager
    def one_step(self) -> Iterator[None]:
        """Note what a step changes, and undo it if the step is abandoned, since a resume does that step again."""
        state, shown = copy.deepcopy(self.owner.state_dict()), [*map(_shown, self._parts)]
        before = [{n: copy.deepcopy(v) for n, v in _own(part).items() if _is_plain(v)} for part in self._parts]
        try:
            yield
        except BaseException:
            self.owner.load_state_dict(state)
            self._set(before)
            raise
        for part, texts, values, first in zip(self._parts, shown, before, self._first_values, strict=True):
            for name in (name for name, text in _shown(part).items() if text != texts.get(name)):
                if _is_plain(vars(part)[name]):
                    first.setdefault(name, values.get(name, _ABSENT))
                elif (message := f"{type(part).__name__} changed its {name}") not in self._warned:
                    self._warned.add(message)
                    logger.warning("%s, which a resume would lose. Define state_dict and load_state_dict.", message)

    def saved(self) -> dict[str, Any]:
        state = self.owner.state_dict()
        objects = ", ".join(files.unloadable(files.serialized(state)))
        require(not objects, f"{self._classes[0]}.state_dict holds {objects}. Give only plain values and tensors.")
        changed = [
            {name: value for name, value in _own(part).items() if name in first and _is_plain(value)}
            for part, first in zip(self._parts, self._first_values, strict=True)
        ]
        return copy.deepcopy({"classes": self._classes, "state": state, "attributes": changed})

    def load(self, saved: Mapping[str, Any] | None, trains: bool) -> None:
        self.reset()
        saved = copy.deepcopy(saved)
        same = saved is not None and saved["classes"] == self._classes
        if saved and same:
            for part, first, values in zip(self._parts, self._first_values, saved.get("attributes", ()), strict=False):
                first |= {name: vars(part).get(name, _ABSENT) for name in values}
                vars(part).update(values)
        if saved and same and saved["state"]:
            self.owner.load_state_dict(saved["state"])
        elif trains and (self._first or (saved and saved["state"])):
            logger.warning("The checkpoint holds no state of this %s, which starts afresh.", self._classes[0])

    def _set(self, attributes: Attributes) -> None:
        for part, values in zip(self._parts, attributes, strict=True):
            vars(part).update(values)
            for name in (name for name, value in values.items() if value is _ABSENT):
                del vars(part)[name]

    @property
    def _classes(self) -> list[str]:
        return [type(part).__name__ for part in self._parts]


def _defines(kind: type, method: str) -> bool:
    return getattr(kind, method) not in (getattr(Objective, method), getattr(Curriculum, method))


def _own(part: Stateful) -> dict[str, Any]:
    """The attributes that no `state_dict` is in charge of."""
    attributes = {} if _defines(type(part), "state_dict") else vars(part)
    return {n: v for n, v in attributes.items() if not isinstance(v, Objective) and not is_secret(n, v)}


def _shown(part: Stateful) -> dict[str, str]:
    return {name: repr(value) for name, value in _own(part).items()}


def _is_plain(value: Any) -> bool:
    """Whether a checkpoint can hold it."""
    if type(value) in (dict, list, tuple, set):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    return value is None or type(value) in (bool, int, float, str, Tensor)
