"""An episode's modules, spaces and ids by agent. Its chunks must not each copy them whole."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any, TypeAlias

from gymnasium import spaces

from epviz.engine.census import FEW
from epviz.engine.errors import AgentID
from epviz.engine.window import Window

Modules: TypeAlias = MutableMapping[AgentID, Any]
"""A dict. In a chunk with few of many agents, a dict of its own before one that it only reads."""


def inherit(modules: Modules, window: Window) -> Modules:
    """The module ids for a new chunk of the same episode."""
    if isinstance(modules, dict) and len(modules) <= len(window.tracks) + FEW:
        return dict(modules)
    own = {agent: modules[agent] for agent in window.tracks if agent in modules}
    return ChainMap(own, _shared(modules))


def merge(modules: Modules, others: Modules) -> None:
    """Adds the module ids that only a later chunk has."""
    if isinstance(others, ChainMap) and _shared(others) is _shared(modules):
        others = others.maps[0]
    for agent, module_id in others.items():
        modules.setdefault(agent, module_id)


def _shared(modules: Modules) -> Modules:
    return modules.maps[-1] if isinstance(modules, ChainMap) else modules


def stored(table: Any, window: Window) -> Any:
    """What a stored chunk keeps of a table: once many agents have left, only its own agents."""
    if window.departed is None or not isinstance(table, Mapping) or len(table) <= FEW:
        return table
    return _like(table, _entries(table, window))


def completed(table: Any, later: Iterable[tuple[Any, Window]]) -> Any:
    """A table of spaces, with those that later chunks add for the agents in their windows."""
    new: dict[AgentID, Any] = {}
    for other, window in later:
        if other is not table and isinstance(table, Mapping) and isinstance(other, Mapping):
            for agent, space in _entries(other, window).items():
                if table.get(agent) is None:
                    new.setdefault(agent, space)
    return _like(table, {**table, **new}) if new else table


def _entries(table: Mapping[AgentID, Any], window: Window) -> dict[AgentID, Any]:
    found = ((agent, table.get(agent)) for agent in window.tracks)
    return {agent: entry for agent, entry in found if entry is not None}


def _like(table: Any, entries: dict[Any, Any]) -> Any:
    return spaces.Dict(list(entries.items())) if isinstance(table, spaces.Dict) else entries
