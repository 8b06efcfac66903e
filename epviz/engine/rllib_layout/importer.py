"""Windows from RLlib's episode states.

An import never refuses and never repairs silently: each agent keeps what RLlib holds for it, and
each contradiction becomes a violation. RLlib has only summed rewards, so each sum is stamped one
step after its action. The exception is a transition that crosses the left edge, where RLlib's
hanging begin says which part was paid before it.
"""

from __future__ import annotations

from array import array
from collections.abc import Mapping
from typing import Any

import numpy as np

from epviz.engine import stamps
from epviz.engine.buffer import column_from
from epviz.engine.columns import Column, Rows, column_of
from epviz.engine.construction import infos_column, own_clock_window, settle
from epviz.engine.errors import AgentID, Violation, violation
from epviz.engine.leaves import Device
from epviz.engine.rllib_layout.space_dicts import space_from_dict
from epviz.engine.spaces import space_for
from epviz.engine.time_maps import SKIP
from epviz.engine.track import NO_INFO, End, Track
from epviz.engine.values import (
    NUMBERS,
    copied,
    freeze,
    leaves_of,
    leaves_with_paths,
    parts_of,
    path_text,
    same,
)
from epviz.engine.window import Window


class _Contradictions(list[tuple[str, str, Any]]):
    """An agent's contradictions, found before it is known at which env step its data stops."""

    def note(self, code: str, text: str, data: Any) -> None:
        self.append((code, text, data))

    def at(self, agent: AgentID, env_t: int) -> list[Violation]:
        return [violation(code, agent, env_t, text, data) for code, text, data in self]


def single_agent_window(state: Mapping[str, Any]) -> Window:
    problems = _Contradictions()
    devices: set[Device] = set()
    track = _unstamped_track(state, devices, problems)
    flags = bool(state["is_terminated"]), bool(state["is_truncated"])
    window = own_clock_window(track, track.first, int(state["t_started"]), *flags)
    window.violations = problems.at(None, window.stop)
    settle(window, track.observations.packed, devices)
    return window


def multi_agent_window(state: Mapping[str, Any]) -> Window:
    maps = {agent: _unwrap(buffer) for agent, buffer in state["env_t_to_agent_t"].items()}
    lookback = max((past for _, past in maps.values()), default=0)
    start, stop = int(state["env_t_started"]), int(state["env_t"])
    window = Window(start, max(stop, start), lookback, lookback, is_reset=True, inferred=True)
    window.terminated, window.truncated = bool(state["is_terminated"]), bool(state["is_truncated"])
    episodes = dict(state["agent_episodes"])
    begins = state.get("_hanging_rewards_begin") or {}
    devices: set[Device] = set()
    for agent in {**maps, **episodes, **begins, **(state.get("_hanging_actions_end") or {})}:
        importer = _AgentImport(window, state, agent, devices)
        track = importer.build(episodes.get(agent), *maps.get(agent, ([], lookback)))
        if track.obs_t or track.reward_t:
            window.tracks[agent] = track
        window.violations += importer.problems.at(agent, window.stop)
    window.violations += _mixed_storage(window, episodes)
    window.is_reset = bool(window.tracks) or window.stop > 0
    if not any(track.obs_t and track.obs_t[0] < 0 for track in window.tracks.values()):
        window.lookback = min(lookback, start)  # RLlib pads a lookback to before the reset.
    settle(window, any(t.observations.packed for t in window.tracks.values()), devices)
    return window


def _mixed_storage(window: Window, episodes: Mapping[AgentID, Any]) -> list[Violation]:
    held = {a: not isinstance(_unwrap(part["rewards"])[0], list) for a, part in episodes.items()}
    text = "RLlib holds its data in lists, but that of other agents in arrays, so is_numpy raises."
    listed = [agent for agent, packed in held.items() if not packed] if any(held.values()) else []
    return [violation("mixed-storage", agent, window.stop, text) for agent in listed]


def _unwrap(buffer: Any) -> tuple[Any, int]:
    """The data and lookback of a buffer, or of a buffer's state."""
    if type(buffer) is dict or isinstance(buffer, Mapping):
        return buffer["data"], int(buffer["lookback"])
    return buffer.data, int(buffer.lookback)


def _space(given: Any) -> Any:
    return None if type(given) is dict and not given else space_from_dict(given)


def _unstamped_track(
    state: Mapping[str, Any], devices: set[Device], problems: _Contradictions
) -> Track:
    """The columns of a single-agent state, cropped to fit each other; `first` is the lookback."""
    spaces = _space(state.get("_observation_space")), _space(state.get("_action_space"))
    track = Track(state["id_"], state.get("module_id"), *spaces)
    track.custom_data = copied(state.get("custom_data"))

    def load(buffer: Any, more: int = 0) -> tuple[Column, int, int]:
        """The column, and how many of its rows are lookback and its own."""
        data, past = _unwrap(buffer)
        if type(data) is np.ndarray:
            column = column_of(data, devices)
        else:
            if isinstance(data, dict | tuple) and not leaves_of(data):  # It has no length.
                data = [data] * (len(_unwrap(state["rewards"])[0]) + more)
            column = column_from(data, devices)
        size = len(column)
        return (column, past, size - past) if past < size else (column, size, 0)

    observations = load(state["observations"], more=1)
    actions, rewards = load(state["actions"]), load(state["rewards"])
    steps = max(min(observations[2] - 1, actions[2], rewards[2]), 0)
    track.first = min(observations[1], actions[1], rewards[1]) if observations[2] else 0

    def crop(name: str, column: Column, past: int, own: int, size: int) -> Column:
        if own > size:
            text = f"RLlib holds {own} {name} for {steps} complete steps."
            problems.note("column-length", text, {name: column.rows()[past + size :]})
        elif past == track.first:
            return column
        return column.window(max(past - track.first, 0), past + size)

    _note_one_array(_unwrap(state["observations"])[0], bool(state["is_terminated"]), problems)
    seen = steps + bool(observations[2])
    track.observations = crop("observations", *observations, seen)
    track.actions = crop("actions", *actions, steps)
    track.rewards = crop("rewards", *rewards, steps)
    infos, past = _unwrap(state["infos"])
    track.infos = infos_column(list(infos)[: past + seen], len(track.observations))
    for key, buffer in (state.get("extra_model_outputs") or {}).items():
        column, past, own = load(buffer)
        if own >= steps:
            track.extras[key] = crop(f"values of {key!r}", column, past, own, steps)
        else:
            text = f"RLlib holds {own} values of {key!r} for {steps} steps."
            problems.note("column-length", text, {key: column.rows()})
    return track


def _note_one_array(rows: Any, terminated: bool, problems: _Contradictions) -> None:
    """The leaves for which a list of observations holds the very same array at every step."""
    # RLlib itself repeats the last observation of an agent that is terminated while it waits.
    if not isinstance(rows, list) or len(rows) < 2 + terminated:
        return
    first = _leaves(rows[0])
    shared = {p: a for p, a in first.items() if isinstance(a, np.ndarray) and a.flags.writeable}
    for row in rows:
        if not shared:
            break
        found = _leaves(row)
        shared = {path: array for path, array in shared.items() if found.get(path) is array}
    text = "RLlib holds one and the same array for {} at all {} steps, so each has the last values."
    whole = len(shared) == len(first)
    for path in shared:
        problems.note("reused-buffer", text.format(path, len(rows)), {"leaf": path, "whole": whole})


def _leaves(observation: Any) -> dict[str, Any]:
    """A list is one leaf: it may be empty at the reset and grow, or hold constants on purpose."""
    found = leaves_with_paths(observation, lambda v: None if isinstance(v, list) else parts_of(v))
    return {path_text("observations", *keys): leaf for keys, leaf in found}


class _AgentImport:
    """Builds the track of one agent of a multi-agent state."""

    def __init__(
        self, window: Window, state: Mapping[str, Any], agent: AgentID, devices: set[Device]
    ) -> None:
        self.window, self.state, self.agent, self.devices = window, state, agent, devices
        self.problems = _Contradictions()

    def cached(self, name: str) -> Any:
        cache = self.state.get(f"_hanging_{name}")
        return freeze(cache.get(self.agent), self.devices) if cache else None

    def build(self, episode: Mapping[str, Any] | None, entries: Any, lookback: int) -> Track:
        entries = list(entries)
        if episode is None:
            track, flags = self._pruned_track(entries), (False, False)
        else:
            track = _unstamped_track(episode, self.devices, self.problems)
            track.t0 = int(episode["t_started"]) - track.first
            flags = bool(episode["is_terminated"]), bool(episode["is_truncated"])
        times, repeated = self._observation_times(track, entries, lookback, *flags)
        track.obs_t = array("q", times)
        track.act_t = track.obs_t[:-1]
        if any(flags):
            track.end = End(times[-1] if times else self.window.stop, *flags, repeated)
        self._add_hanging_end(track)
        if track.pruned and not track.waiting and times[-1] < self.window.stop:
            track.end = End(times[-1], False, False)  # It finished, or RLlib lost its action.
        self._add_hanging_begin(track)
        return track

    def _pruned_track(self, entries: list[Any]) -> Track:
        """RLlib's runners drop agents with no finished transition, but keep their times."""
        state, agent = self.state, self.agent
        track = Track(
            None,
            (state.get("_agent_to_module_mapping") or {}).get(agent),
            space_for(state.get("observation_space"), agent),
            space_for(state.get("action_space"), agent),
        )
        if steps := [entry for entry in entries if entry != SKIP]:
            track.pruned, track.t0 = True, int(steps[-1])
            track.observations.append(None)
            track.infos.append(NO_INFO)
        return track

    def _observation_times(
        self, track: Track, entries: list[Any], lookback: int, terminated: bool, truncated: bool
    ) -> tuple[list[int], bool]:
        """When the agent observed, and whether its last observation is a repeat."""
        window, seen = self.window, len(track.observations)
        origin = window.start - lookback
        at: Any = range(len(entries))
        if SKIP in entries:
            at = [position for position, entry in enumerate(entries) if entry != SKIP]
        excess = len(entries) - (window.stop - origin + 1)
        repeated = (
            terminated
            and excess in (1, origin + 1)
            and min(len(at), seen) >= 2
            and at[-1] - at[-2] >= 2
            and same(track.observations.item(seen - 2), track.observations.item(seen - 1))
        )
        if repeated:
            at[-1], excess = at[-1] - 1, excess - 1
            self._time_map("has one entry too many, as it ended with no final observation", True)
        if at and excess == origin != 0 and at[0] > window.start:
            origin, excess = 0, 0
            self._time_map("counts from the reset, not from this chunk, as it joined here", True)
        if track.pruned:
            at = at[-1:]
        stopped_early = excess < 0 and (terminated or truncated or track.pruned)
        if len(at) != seen:
            self._time_map(f"has {len(at)} observations, but its episode has {seen}", False)
        elif excess and entries and not stopped_early:
            self._time_map(f"has {len(entries)} entries, not {len(entries) - excess}", False)

        at = at[:seen]
        if type(at) is range:
            times = list(range(origin + at.start, origin + at.stop))
        else:
            times = [origin + position for position in at]
        while len(times) < seen:
            times.append(times[-1] + 1 if times else window.start - track.first)
        latest = window.stop
        for row in reversed(range(seen)):
            if times[row] <= latest:
                break  # The times rise, so the earlier ones fit too.
            times[row], latest = latest, latest - 1
        return times, repeated

    def _time_map(self, problem: str, understood: bool) -> None:
        outcome = "Its times were corrected." if understood else "Its times are a guess."
        text = f"RLlib's env_t_to_agent_t {problem}. {outcome}"
        self.problems.note("time-map", text, {"understood": understood})

    def _add_hanging_end(self, track: Track) -> None:
        action, reward = self.cached("actions_end"), self.cached("rewards_end")
        outputs = self.cached("extra_model_outputs_end") or {}
        can_hang = bool(track.obs_t) and track.end is None and track.obs_t[-1] < self.window.stop
        track.reward_t = stamps.shifted(track.act_t, 1)
        if not can_hang:
            if action is not None or _is_paid(reward):
                text = (
                    f"RLlib still hangs the action {action} and the reward {reward}, although the "
                    "agent is not waiting."
                )
                self.problems.note("stale-hanging", text, {"action": action, "reward": reward})
            return
        if action is not None:
            if not track.act_t:
                track.extras = {key: Rows() for key in outputs}
            for key, column in track.extras.items():
                column.append(outputs.get(key))
            if unknown := {k: v for k, v in outputs.items() if k not in track.extras}:
                text = f"only its hanging action has the extra outputs {list(unknown)}."
                self.problems.note("column-length", text, unknown)
            track.act_t.append(track.obs_t[-1])
            track.actions.append(action)
        if _is_paid(reward):
            track.reward_t.append(track.obs_t[-1] + 1)
            track.rewards.append(reward)

    def _add_hanging_begin(self, track: Track) -> None:
        window, begin = self.window, self.cached("rewards_begin")
        row = track.crossing_row(window.start)
        if row >= track.first and len(window):
            self._split_at_edge(track, row, begin if _is_paid(begin) else None)
        elif row < 0 and _is_paid(begin):
            if track.last_row_by(window.start) < 0:
                env_t = track.obs_t[0] if track.obs_t else window.stop
                _replace_events(track, range(0), [(env_t, begin)])
            else:
                text = (
                    f"RLlib hangs the reward {begin} at the begin, where the agent is not waiting."
                )
                self.problems.note("stale-hanging", text, {"reward": begin})

    def _split_at_edge(self, track: Track, row: int, begin: Any) -> None:
        events, edge = track.events_of(row), self.window.start
        whole = track.reward_of(events)
        if begin is None:
            if events:
                track.reward_t[events.start] = edge + 1
        elif np.any(whole - begin) and same(begin + (whole - begin), whole):
            _replace_events(
                track, events, [(track.obs_t[row] + 1, begin), (edge + 1, whole - begin)]
            )


def _is_paid(reward: Any) -> bool:
    return reward is not None and bool(reward if type(reward) in NUMBERS else np.any(reward))


def _replace_events(track: Track, old: range, new: list[tuple[int, Any]]) -> None:
    events = Rows(track.rewards.rows())
    events[old.start : old.stop] = [reward for _, reward in new]
    track.rewards = events
    track.reward_t[old.start : old.stop] = stamps.from_array([env_t for env_t, _ in new])
