"""A window as plain data, with nothing lost. Pickles and `get_state` hold this."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from epviz.engine import stamps
from epviz.engine.census import Departed, Departure
from epviz.engine.columns import Column, column_of
from epviz.engine.construction import infos_column, settle
from epviz.engine.errors import UnsupportedError, Violation
from epviz.engine.film import Film, Frame, readable
from epviz.engine.leaves import Device, trimmed
from epviz.engine.track import End, Track
from epviz.engine.values import copied, freeze, map_leaves, thaw
from epviz.engine.window import Window

VERSION = 1

_WINDOW_FIELDS = (
    "start",
    "stop",
    "lookback",
    "asked_lookback",
    "is_reset",
    "terminated",
    "truncated",
    "inferred",
)
_TRACK_FIELDS = (
    "id_",
    "module_id",
    "observation_space",
    "action_space",
    "t0",
    "first",
    "back",
    "pruned",
    "extras_fixed",
)
_STAMPS = ("obs_t", "act_t", "reward_t", "past_t")
_COLUMNS = ("observations", "actions", "rewards")


def window_state(window: Window) -> dict[str, Any]:
    return {
        "version": VERSION,
        **{name: getattr(window, name) for name in _WINDOW_FIELDS},
        "packed": window.packed,
        "tracks": [(agent, _track_state(track)) for agent, track in window.tracks.items()],
        "violations": [
            (v.code, v.agent_id, v.env_t, v.message, thaw(v.data)) for v in window.violations
        ],
        **_departed_state(window),
        **_film_state(window.film),
    }


def _film_state(film: Film | None) -> dict[str, Any]:
    if not film:
        return {}
    return {"frames": [(t, f.width, f.height, f.packed()) for t, f in readable(film)]}


def _departed_state(window: Window) -> dict[str, Any]:
    """Only the latest are named. Else the chunks of an episode would grow with its square."""
    if (departed := window.departed) is None:
        return {}
    indices = [window.index_of(agent, position) for position, agent in enumerate(window.tracks)]
    latest = [list(entry) for entry in departed.latest()]
    return {"departed": (latest, departed.count, departed.terminated), "indices": indices}


def window_from_state(state: Mapping[str, Any]) -> Window:
    if state["version"] > VERSION:
        raise UnsupportedError(
            f"This episode was stored in state version {state['version']}, and this epviz reads up "
            f"to {VERSION}. Upgrade epviz."
        )
    devices: set[Device] = set()
    window = Window(**{name: state[name] for name in _WINDOW_FIELDS})
    window.tracks = {agent: _track(part, devices) for agent, part in state["tracks"]}
    window.violations = [
        Violation(code, agent, env_t, message, freeze(data))
        for code, agent, env_t, message, data in state["violations"]
    ]
    if "departed" in state:
        latest, count, terminated = state["departed"]
        window.departed = Departed(map(Departure._make, latest), int(count), bool(terminated))
        window.indices = dict(zip(window.tracks, map(int, state["indices"]), strict=True))
    if "frames" in state:
        window.film = Film(
            (int(env_t), Frame(int(width), int(height), memoryview(data).tobytes()))
            for env_t, width, height, data in state["frames"]
        )
    settle(window, state["packed"], devices)
    window.validate()
    return window


def _everything(column: Column) -> Any:
    """A list of values, or for a packed column a batch, which is never a list at the top."""
    values = column.read(0, len(column))
    return map_leaves(trimmed, values) if column.packed else values


def _track_state(track: Track) -> dict[str, Any]:
    return {
        **{name: getattr(track, name) for name in _TRACK_FIELDS},
        **{name: stamps.to_array(getattr(track, name)) for name in _STAMPS},
        **{name: _everything(getattr(track, name)) for name in _COLUMNS},
        "extras": {key: _everything(column) for key, column in track.extras.items()},
        "infos": track.infos.read(0, len(track.infos)) if _has_infos(track) else None,
        "end": None if track.end is None else tuple(track.end)[:4],
        **({"end_named": True} if track.end is not None and track.end.named else {}),
        "custom_data": dict(track.custom_data),
        "inputs": thaw(track.inputs),
    }


def _has_infos(track: Track) -> bool:
    return any(type(info) is not dict or info for info in track.infos)


def _track(state: Mapping[str, Any], devices: set[Device]) -> Track:
    track = Track(state["id_"])
    for name in _TRACK_FIELDS:
        setattr(track, name, state[name])
    for name in _STAMPS:
        setattr(track, name, stamps.from_array(state[name]))
    for name in _COLUMNS:
        setattr(track, name, column_of(state[name], devices))
    track.extras = {key: column_of(data, devices) for key, data in state["extras"].items()}
    track.infos = infos_column(state["infos"], len(track.obs_t))
    if state["end"] is not None:
        track.end = End(*state["end"])._replace(named="end_named" in state)
    track.custom_data = copied(state["custom_data"])
    track.inputs = freeze(state["inputs"])
    return track
