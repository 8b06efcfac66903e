"""The multi-agent getters and setters: from env steps or agent steps to the rows of each track."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from epviz.engine import lookups, stamps
from epviz.engine.errors import AgentID
from epviz.engine.leaves import Device
from epviz.engine.lookups import OUTSIDE, Indices, Positions
from epviz.engine.track import Track
from epviz.engine.track_buffers import EXTRAS, TrackBuffer, agent_rows, field_of, follows_action
from epviz.engine.transitions import ByAgent
from epviz.engine.window import Window

_ABSENT: Any = object()


def latest_observations(window: Window) -> dict[AgentID, Any]:
    """`get_observations(-1)`, which env loops call at every step."""
    stop, found = window.stop, {}
    for agent, track in window.during(stop, stop):
        if (times := track.obs_t) and times[-1] == stop and track.listed:
            found[agent] = track.observations.item(len(times) - 1)
    return found


class MultiAgentAccess:
    """Reads and writes a window's data by agent, with RLlib's signatures."""

    _window: Window

    def get_observations(
        self,
        indices: Indices = None,
        agent_ids: Any = None,
        *,
        env_steps: bool = True,
        neg_index_as_lookback: bool = False,
        fill: Any = None,
        one_hot_discrete: bool = False,
        return_list: bool = False,
    ) -> Any:
        """`{agent: observation}` for an int, and `{agent: observations}` otherwise.

        Agents with nothing at the indices are left out. Arrays are read-only and may be views.

        Args:
            indices: An int, a list or a slice, counted from the chunk's start; None for all.
            agent_ids: One agent id or several; None for all.
            env_steps: Whether the indices count env steps, or each agent's own steps.
            neg_index_as_lookback: Negative indices count back from 0, not from the end.
            fill: Stands in for skipped steps, and for indices beyond the data.
            one_hot_discrete: Gives Discrete and MultiDiscrete leaves as one-hot vectors.
            return_list: Gives a list with a dict for each env step.
        """
        plain = agent_ids is None and fill is None and env_steps
        options = neg_index_as_lookback or one_hot_discrete or return_list
        if type(indices) is int and indices == -1 and plain and not options:
            return latest_observations(self._window)
        query = Query("observations", None, indices, neg_index_as_lookback, fill, one_hot_discrete)
        return query.run(self._window, agent_ids, env_steps, return_list)

    def get_infos(
        self,
        indices: Indices = None,
        agent_ids: Any = None,
        *,
        env_steps: bool = True,
        neg_index_as_lookback: bool = False,
        fill: Any = None,
        return_list: bool = False,
    ) -> Any:
        """The infos that came with the observations; see `get_observations`."""
        query = Query("infos", None, indices, neg_index_as_lookback, fill, False)
        return query.run(self._window, agent_ids, env_steps, return_list)

    def get_actions(
        self,
        indices: Indices = None,
        agent_ids: Any = None,
        *,
        env_steps: bool = True,
        neg_index_as_lookback: bool = False,
        fill: Any = None,
        one_hot_discrete: bool = False,
        return_list: bool = False,
    ) -> Any:
        """Actions, hanging ones too, each under its observation's step; see `get_observations`."""
        query = Query("actions", None, indices, neg_index_as_lookback, fill, one_hot_discrete)
        return query.run(self._window, agent_ids, env_steps, return_list)

    def get_rewards(
        self,
        indices: Indices = None,
        agent_ids: Any = None,
        *,
        env_steps: bool = True,
        neg_index_as_lookback: bool = False,
        fill: Any = None,
        return_list: bool = False,
    ) -> Any:
        """Each action's summed reward, under the action's step and not the steps that paid it."""
        query = Query("rewards", None, indices, neg_index_as_lookback, fill, False)
        return query.run(self._window, agent_ids, env_steps, return_list)

    def get_extra_model_outputs(
        self,
        key: str | None = None,
        indices: Indices = None,
        agent_ids: Any = None,
        *,
        env_steps: bool = True,
        neg_index_as_lookback: bool = False,
        fill: Any = None,
        return_list: bool = False,
    ) -> Any:
        """One extra output of the agents that have it, or with no key a dict of them all."""
        query = Query(EXTRAS, key, indices, neg_index_as_lookback, fill, False)
        return query.run(self._window, agent_ids, env_steps, return_list)

    def _set(
        self, what: str, key: str | None, new_data: ByAgent, at: Indices, as_lookback: bool
    ) -> None:
        devices: set[Device] = set()
        plans = []
        for agent, data in new_data.items():
            track = self._window.tracks.get(agent)
            if track is None or not track.listed:
                raise KeyError(f"Agent {agent!r} has no observation in this chunk.")
            if key is not None and key not in track.extras:
                raise KeyError(
                    f"Agent {agent!r} has no extra model output {key!r}, only {list(track.extras)}."
                )
            buffer = TrackBuffer(self._window, agent, what, key)
            try:
                plans.append((buffer, buffer._plan_set(data, at, as_lookback, devices)))
            except IndexError as error:
                raise IndexError(f"Agent {agent!r}, {what}: {error}") from None
        for buffer, plan in plans:
            buffer._write(*plan)


@dataclass(slots=True)
class Query:
    """The arguments of one getter call."""

    what: str
    key: str | None
    indices: Indices
    as_lookback: bool
    fill: Any
    one_hot: bool

    def run(self, window: Window, agent_ids: Any, env_steps: bool, return_list: bool) -> Any:
        origin = window.start - window.lookback
        size = window.stop - origin + (not follows_action(self.what))
        wanted = None if agent_ids is None else _as_set(agent_ids, window.tracks)
        tracks = []
        if env_steps and type(self.indices) is int and self.fill is None:
            row = lookups.resolve(self.indices, size, window.lookback, self.as_lookback, True)
            env_t = origin + cast(int, row)
            tracks = _chosen(window.during(env_t, env_t), wanted, self.key)
        tracks = tracks or _chosen(window.tracks.items(), wanted, self.key)
        if not tracks:
            chosen = _chosen(window.tracks.items(), wanted, None)
            if any(track.act_t for _, track in chosen):
                known = list({key: None for _, track in chosen for key in track.extras})
                raise KeyError(f"No agent has the extra model output {self.key!r}, only {known}.")
        if not env_steps:
            if return_list:
                raise ValueError(
                    "`return_list=True` gives a dict for each env step, so it cannot be combined "
                    "with `env_steps=False`."
                )
            return self._collect(tracks, None)
        if not tracks:
            return [] if return_list else {}
        padded = return_list or self.fill is not None
        at = lookups.resolve(self.indices, size, window.lookback, self.as_lookback, padded)
        if not return_list:
            return self._collect(tracks, (at, origin))
        return [self._collect(tracks, (one, origin)) for one in lookups.as_array(at).tolist()]

    def _collect(
        self, tracks: list[tuple[AgentID, Track]], where: tuple[Positions, int] | None
    ) -> dict[AgentID, Any]:
        every_key = self.what == EXTRAS and self.key is None
        found = {}
        for agent, track in tracks:
            if every_key:
                parts = {key: self._read(agent, track, key, where) for key in track.extras}
                value = {key: part for key, part in parts.items() if part is not _ABSENT} or _ABSENT
            else:
                value = self._read(agent, track, self.key, where)
            if value is not _ABSENT:
                found[agent] = value
        return found

    def _read(
        self, agent: AgentID, track: Track, key: str | None, where: tuple[Positions, int] | None
    ) -> Any:
        source, offset, space = field_of(track, self.what, key)
        padded = self.fill is not None
        if where is None:
            rows = self._by_agent_steps(agent, track, offset)
            nothing = not isinstance(rows, int) and not len(rows) and not source.packed
        else:
            rows = _by_env_steps(track, where[0], where[1], offset, len(source), padded)
            nothing = (rows == OUTSIDE and not padded) if isinstance(rows, int) else not len(rows)
        return _ABSENT if nothing else lookups.read(source, rows, space, self.fill, self.one_hot)

    def _by_agent_steps(self, agent: AgentID, track: Track, offset: int) -> Positions:
        # As in RLlib, a hanging value can be reached by index, but is not part of "everything".
        first, size, lookback = agent_rows(track, self.what, offset, self.indices is not None)
        padded = self.fill is not None
        try:
            at = lookups.resolve(self.indices, size, lookback, self.as_lookback, padded)
        except IndexError as error:
            raise IndexError(f"Agent {agent!r}, {self.what}: {error}") from None
        return lookups.shift(at, first)


def _by_env_steps(
    track: Track, at: Positions, origin: int, offset: int, size: int, padded: bool
) -> Positions:
    """The source rows at the env steps `origin + at`. Skipped steps are OUTSIDE, or left out."""
    if isinstance(at, int):
        row = track.row_at(origin + at) - offset if at != OUTSIDE else OUTSIDE
        return row if 0 <= row < size else OUTSIDE
    if isinstance(at, range):
        start = stamps.count_by(track.obs_t, origin + at.start - 1) - offset
        stop = stamps.count_by(track.obs_t, origin + at.stop - 1) - offset
        start, stop = start if start > 0 else 0, stop if stop < size else size
        if not padded or stop - start == len(at):
            return range(start, stop if stop > start else start)
    positions = lookups.as_array(at)
    rows = stamps.find(track.obs_t, positions + origin) - offset
    present = (positions != OUTSIDE) & (rows >= 0) & (rows < size)
    return np.where(present, rows, OUTSIDE) if padded else rows[present]


def _chosen(
    among: Iterable[tuple[AgentID, Track]], wanted: set[AgentID] | None, key: str | None
) -> list[tuple[AgentID, Track]]:
    """The listed agents that were asked for, and have the extra output if one is named."""
    return [
        (agent, track)
        for agent, track in among
        if (not wanted or agent in wanted) and track.listed and (key is None or key in track.extras)
    ]


def _as_set(agent_ids: Any, tracks: dict[AgentID, Track]) -> set[AgentID]:
    """One agent id or several. A tuple is one id if the episode has such an agent."""
    if isinstance(agent_ids, tuple | frozenset) and agent_ids in tracks:
        return {agent_ids}
    several = hasattr(agent_ids, "__iter__") and not isinstance(agent_ids, str | bytes)
    return set(agent_ids) if several else {agent_ids}
