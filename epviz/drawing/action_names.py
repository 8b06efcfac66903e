"""What the user calls the actions: `show(..., action_names=)`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from enum import EnumMeta
from typing import Any, NamedTuple, Protocol

import numpy as np

from epviz.drawing.briefs import brief, host_array
from epviz.engine.values import Keys, named_parts
from epviz.wording import shorten


class Whose(Protocol):
    """The agent whose action is named."""

    @property
    def id(self) -> Any: ...

    @property
    def module_id(self) -> Any: ...


class AgentIds(NamedTuple):
    """A `Whose`, where no view of the agent is at hand."""

    id: Any
    module_id: Any


class ActionNames:
    """Names in a list, a dict or an Enum, nested as the action is, and maybe by agent or module."""

    def __init__(self, names: Any = None) -> None:
        self._names = None if names is None else _as_dicts(names)

    @property
    def is_empty(self) -> bool:
        return not self._names

    def by_text(self, ids: Iterable[Any], keys: Sequence[str]) -> str | None:
        """`option`, for an agent and module id and keys that a table has turned into text."""
        names = self._names or {}
        as_given = {str(key): key for key in names}
        who = AgentIds(*(as_given.get(str(id_), id_) for id_ in ids))
        typed: Any = tuple(int(key) if key.removeprefix("-").isdecimal() else key for key in keys)
        # A part with only one number has no index in the table.
        paths = (typed, (*typed, 0), (*typed[:-1], 0, *typed[-1:]))
        found = (self.option(who, path[:-1], path[-1]) for path in paths if path)
        return next(filter(None, found), None)

    def option(self, who: Whose, path: Keys, index: int) -> str | None:
        """Of an option of the part of the action at `path`, or of one number of a Box."""
        names = self._names or {}
        own = (names.get(key) for key in (who.id, who.module_id))
        # An agent may be called 0, as the first part of a nested action is.
        is_nested = bool(path) and _lookup(names, (*path, index)) is not None
        if not is_nested:
            names = next((one for one in own if isinstance(one, dict)), names)
        return _lookup(names, (*path, index))

    def text(self, who: Whose, action: Any, limit: int = 24, digits: int = 4) -> str:
        """A whole action in one line."""
        if self._names is None and digits == 4:
            return brief(action, limit)
        return shorten(self._text(who, (), action, digits), limit)

    def name(self, who: Whose, action: Any) -> str:
        """What to write beside an action's value. It is empty if no part of it has a name."""
        if self.is_empty:
            return ""
        text = self.text(who, action, 60)
        return "" if text == ActionNames({}).text(who, action, 60) else text

    def _text(self, who: Whose, path: Keys, action: Any, digits: int) -> str:
        parts: Any = named_parts(action)
        if parts is None and (array := host_array(action)) is not None and 0 < array.size <= 6:
            if array.size > 1:
                parts = enumerate(array.ravel().tolist())
            elif array.dtype.kind == "f":
                # "1" for 1.04 would pass for a discrete action.
                text = f"{array.item():.{digits}g}"
                return brief(array.item()) if float(text).is_integer() else text
            elif array.dtype.kind in "iu":
                name = self.option(who, (*path, *(0,) * array.ndim), array.item())
                return name or str(array.item())
        if parts is None:
            return brief(action)
        return ", ".join(self._text(who, (*path, key), part, digits) for key, part in parts)


def _lookup(names: Any, keys: Keys) -> str | None:
    for key in keys:
        names = names.get(key) if isinstance(names, dict) else None
    return names if isinstance(names, str) else None


def _as_dicts(names: Any) -> dict[Any, Any]:
    if isinstance(names, EnumMeta):
        return {member.value: member.name for member in list[Any](names)}
    if isinstance(names, str) or not isinstance(names, Mapping | Sequence | np.ndarray):
        raise TypeError(
            "Expected action_names such as ['left', 'right'], {0: 'left'}, or a dict of those by "
            f"agent or module id, got {shorten(repr(names), 60)}."
        )
    pairs = names.items() if isinstance(names, Mapping) else enumerate(names)
    return {key: str(name) if isinstance(name, str) else _as_dicts(name) for key, name in pairs}


NO_NAMES = ActionNames()
