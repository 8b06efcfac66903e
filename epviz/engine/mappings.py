"""Dict-like views of what an episode derives from its tracks."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn, TypeVar

from epviz.engine.errors import AgentID
from epviz.engine.values import thaw
from epviz.engine.window import Window

V = TypeVar("V")


class Derived(dict[AgentID, V]):
    """A dict that refuses edits, since they would reach nothing.

    With a `default` it answers for missing keys, as RLlib's defaultdicts do.
    """

    def __init__(self, items: Any = (), default: Callable[[], V] | None = None) -> None:
        super().__init__(items)
        self._default = default

    def __missing__(self, key: AgentID) -> V:
        if self._default is None:
            raise KeyError(key)
        return self._default()

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("This dict is derived from the episode and read-only. Use the setters.")

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class ByListedAgent(Mapping[AgentID, V]):
    """A live mapping over a window's listed agents, whose values are made when they are read."""

    def __init__(self, window: Window, make: Callable[[AgentID], V]) -> None:
        self._window, self._make = window, make

    def __contains__(self, agent: object) -> bool:
        track = self._window.tracks.get(agent)
        return track is not None and track.listed

    def __getitem__(self, agent: AgentID) -> V:
        track = self._window.tracks.get(agent)
        if track is None or not track.listed:
            raise KeyError(f"Agent {agent!r} has no observation in this chunk.")
        return self._make(agent)

    def __iter__(self) -> Iterator[AgentID]:
        return iter([agent for agent, track in self._window.tracks.items() if track.listed])

    def __len__(self) -> int:
        return sum(track.listed for track in self._window.tracks.values())

    def copy(self) -> dict[AgentID, V]:
        return dict(self)

    def __repr__(self) -> str:
        return repr(self.copy())


class Thawed(Mapping[Any, Any]):
    """A dict of frozen values, each of which is read as a copy."""

    def __init__(self, frozen: Mapping[Any, Any]) -> None:
        self._frozen = frozen

    def __getitem__(self, key: Any) -> Any:
        return thaw(self._frozen[key])

    def __iter__(self) -> Iterator[Any]:
        return iter(self._frozen)

    def __len__(self) -> int:
        return len(self._frozen)
