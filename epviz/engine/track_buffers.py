"""A track's columns seen as lookback buffers. Writes go through to the track."""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from epviz.engine.buffer import InfiniteLookbackBuffer, column_from
from epviz.engine.errors import AgentID, EpisodeError
from epviz.engine.leaves import Device
from epviz.engine.lookups import ColumnLike
from epviz.engine.track import Track
from epviz.engine.transitions import is_reward
from epviz.engine.window import Window
from epviz.wording import about

EXTRAS = "extra_model_outputs"


class TransitionRewards:
    """A track's rewards by transition, read like a column and summed on demand."""

    __slots__ = ("_track", "packed")

    def __init__(self, track: Track) -> None:
        self._track = track
        self.packed = track.rewards.packed

    def __len__(self) -> int:
        return len(self._track.act_t)

    def item(self, row: int) -> Any:
        if self.packed:
            return self._track.transition_rewards(row, row + 1).item(0)
        return self._track.reward_of(self._track.events_of(row))

    def read(self, start: int, stop: int) -> Any:
        return self._track.transition_rewards(start, stop).read(0, max(stop - start, 0))

    def take(self, rows: NDArray[np.intp]) -> Any:
        start, stop = (int(rows.min()), int(rows.max()) + 1) if rows.size else (0, 0)
        return self._track.transition_rewards(start, stop).take(rows - start)

    def assign(self, rows: Sequence[int], values: Sequence[Any]) -> None:
        self._track.set_rewards(rows, values)


def field_of(track: Track, what: str, key: str | None = None) -> tuple[ColumnLike, int, Any]:
    """One kind of a track's data: its source, the track's row on which that starts, its space."""
    if what == "observations":
        return track.observations, 0, track.observation_space
    if what == "actions":
        return track.actions, 0, track.action_space
    if what == "rewards":
        return TransitionRewards(track), 0, None
    if key is None:
        return track.infos, 0, None
    return track.extras[key], track.extra_offset(key), None


def follows_action(what: str) -> bool:
    """Whether there is an entry for each action, rather than one for each observation."""
    return what != "observations" and what != "infos"


def agent_rows(track: Track, what: str, offset: int, hanging: bool) -> tuple[int, int, int]:
    """An agent's entries as (first row in their source, their number, the lookback among them)."""
    stop = len(track.obs_t)
    if follows_action(what):
        stop = len(track.act_t) if hanging else stop - 1
    first, row0 = track.back if track.back > offset else offset, track.row0
    return first - offset, stop - first if stop > first else 0, row0 - first if row0 > first else 0


class TrackBuffer(InfiniteLookbackBuffer):
    """A live view of one column of one agent. Its entries can be set, but not added or removed."""

    _device: Device = None

    def __init__(self, window: Window, agent: AgentID, what: str, key: str | None = None) -> None:
        self._window, self._agent, self._what, self._key = window, agent, what, key

    def _layout(self) -> tuple[ColumnLike, int, int, int]:
        track = self._window.tracks[self._agent]
        source, offset, _ = field_of(track, self._what, self._key)
        return source, *agent_rows(track, self._what, offset, hanging=False)

    def _rows(self) -> tuple[ColumnLike, int, int]:
        return self._layout()[:3]

    @property
    def lookback(self) -> int:  # type: ignore[override]
        return self._layout()[3]

    @property
    def space(self) -> Any:
        return field_of(self._window.tracks[self._agent], self._what, self._key)[2]

    def _own_column(self) -> NoReturn:
        raise EpisodeError(
            f"Cannot add or remove an episode's {self._what} alone, since its columns must stay in "
            "step. Use `add_env_step`, or give RLlib's connectors a copy from `epviz.to_rllib`."
        )

    def _accept(self, values: list[Any], devices: set[Device]) -> None:
        if self._what == "rewards":
            for value in values:
                if not is_reward(value):
                    raise ValueError(f"Expected numbers as rewards, got {value!r}.")
        if self._what != "infos":
            self._device = self._window.device_with(devices, self._window.stop)

    def _write(self, rows: list[int], values: list[Any]) -> None:
        if self._what == "rewards" and self._window.tracks[self._agent].end is not None:
            self._window.forget_totals()
        super()._write(rows, values)
        self._window.origin = None  # It is no longer what that run recorded.
        if self._what != "infos":
            self._window.device = self._device


class ExtraBuffers(MutableMapping[str, InfiniteLookbackBuffer]):
    """An agent's extra model outputs by name. A new column needs a value for each step."""

    def __init__(self, window: Window, agent: AgentID) -> None:
        self._window, self._agent = window, agent

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._window.tracks[self._agent].extras))

    def __len__(self) -> int:
        return len(self._window.tracks[self._agent].extras)

    def __getitem__(self, key: str) -> TrackBuffer:
        if key not in self._window.tracks[self._agent].extras:
            raise KeyError(f"There is no extra model output {key!r}, only {list(self)}.")
        return TrackBuffer(self._window, self._agent, EXTRAS, key)

    def __setitem__(self, key: str, data: Any) -> None:
        window, track = self._window, self._window.tracks[self._agent]
        devices: set[Device] = set()
        column = column_from(data, devices)
        if not track.steps <= len(column) <= max(len(track.obs_t) - 1 - track.back, 0):
            raise IndexError(
                f"Expected {track.steps} values for {key!r}, one a step, got {len(column)}."
            )
        if track.waiting:
            problem = (
                f"its hanging action would have no {key!r}. Add the column once the transition is "
                "complete, or to a slice of the agent's episode."
            )
            raise EpisodeError(about(self._agent, window.stop, problem))
        window.device = window.device_with(devices, window.stop)
        track.extras[key] = window.stored(column)

    def __delitem__(self, key: str) -> None:
        del self._window.tracks[self._agent].extras[key]

    def __repr__(self) -> str:
        return repr(dict(self))
