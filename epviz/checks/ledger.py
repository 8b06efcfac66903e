"""The reward ledger: when each reward was paid, which action got it, and what became of it."""

from __future__ import annotations

from bisect import bisect_right
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from epviz.engine import stamps
from epviz.engine.chunks import Chunks, tracks_of
from epviz.engine.errors import AgentID
from epviz.engine.leaves import to_host
from epviz.engine.track import Track
from epviz.engine.transitions import is_reward
from epviz.engine.window import Window, amounts

NO_ACTION = np.iinfo(np.int64).min
NO_CHUNK = -1
Ints = NDArray[np.int64]
_Payments = tuple[Ints, NDArray[np.float64], Ints]


class Fate(IntEnum):
    TRAINED = 0  # A chunk has its transition among its steps.
    HANGING = 1  # Its transition is still open, or lies beyond the chunks that are there.
    LOST = 2


_TRAINED, _HANGING, _LOST = map(int, Fate)  # numpy is slow to take in an enum.


class Transitions(NamedTuple):
    """One agent's actions, complete or not, by the env step of the observation that each is on."""

    env_t: Ints
    chunk: Ints  # The chunk that trains on it or hangs it; else NO_CHUNK.
    fate: Ints
    cut: Ints  # For a lost one, the env step of the chunk edge at which it was lost.


class Account(NamedTuple):
    """One agent's rewards that are not zero, in order of payment. A vector counts as its sum."""

    env_t: Ints
    amount: NDArray[np.float64]
    action_t: Ints  # The env step of the observation whose action got it, or NO_ACTION.
    chunk: Ints
    fate: Ints

    def total(self, fate: Fate | None = None) -> float:
        return float(self.amount.sum() if fate is None else self.amount[self.fate == fate].sum())


def distinct(chunks: Chunks) -> list[tuple[int, Window]]:
    """The windows of the chunks with their positions, but for those that lie within another."""
    kept: list[tuple[int, Window]] = []
    for index, chunk in enumerate(chunks):
        window = chunk._window
        if kept and len(last := kept[-1][1]):
            if window.start < last.stop >= window.stop:
                continue
            if window.start == last.start:
                kept.pop()
        kept.append((index, window))
    return kept


def transitions(agent: AgentID, chunks: Chunks, truth: Chunks = ()) -> Transitions:
    """What became of each action that the chunks know of, or that the true episode has.

    An action that no chunk trains on is lost if the chunks go on, with no gap, to where it should
    have completed. One from before the first chunk or beyond a gap is merely hanging.
    """
    windows = distinct(chunks)
    known = [*windows, *distinct(truth)]
    tracks = [track for _, w in known if (track := w.tracks.get(agent)) is not None]
    observed = _joined([stamps.to_array(t.obs_t)[: len(t.act_t)] for t in tracks])
    acted = _joined([stamps.to_array(t.act_t) for t in tracks])
    env_t = observed
    if unrecorded := _unrecorded(agent, windows):
        observed, acted = np.append(observed, unrecorded), np.append(acted, unrecorded)
    if unrecorded or len(tracks) > 1:
        env_t, chosen = np.unique(observed, return_index=True)
        acted = acted[chosen]
    chunk, cut = np.full(len(env_t), NO_CHUNK), np.zeros(len(env_t), np.int64)
    fate = np.full(len(env_t), _HANGING)
    for index, window in windows:
        if (track := window.tracks.get(agent)) is not None and track.steps:
            rows = env_t.searchsorted(track.obs_t[track.first : track.first + track.steps])
            chunk[rows], fate[rows] = index, _TRAINED
    for row in (fate != _TRAINED).nonzero()[0].tolist():
        first = bisect_right(windows, acted[row], key=lambda pair: pair[1].start) - 1
        if first >= 0 and acted[row] < windows[first][1].stop:
            chunk[row], fate[row], cut[row] = _follow(agent, int(env_t[row]), windows, first)
            if fate[row] == _HANGING and chunk[row] != NO_CHUNK:
                holder = chunks[chunk[row]]._window
                if _completes_by(agent, truth, int(env_t[row]), holder.stop):
                    chunk[row], fate[row] = NO_CHUNK, _LOST
    return Transitions(env_t, chunk, fate, cut)


def _unrecorded(agent: AgentID, windows: list[tuple[int, Window]]) -> list[int]:
    """The cuts at which the agent was to act, but after which RLlib's chunk has nothing from it.

    RLlib's runners always let it act, and store nothing if that step ends it with no observation.
    """
    cuts = []
    for position, (_, window) in enumerate(windows):
        track = window.tracks.get(agent) if window.inferred and len(window) else None
        if track is None or not track.obs_t or track.waiting or track.obs_t[-1] != window.start:
            continue
        alive = track.end is None
        if track.pruned:  # Only the chunk before can tell it from one that had finished.
            left = windows[position - 1][1].tracks if _follows_on(windows, position) else {}
            alive = window.start == 0 or (agent in left and left[agent].end is None)
        if alive:
            cuts.append(window.start)
    return cuts


def _completes_by(agent: AgentID, truth: Chunks, env_t: int, by: int) -> bool:
    return any(0 <= t.row_at(env_t) < t.last_row_by(by) for t in tracks_of(agent, truth))


def _follow(
    agent: AgentID, env_t: int, windows: list[tuple[int, Window]], first: int
) -> tuple[int, Fate, int]:
    """Follows an action that nobody trains on, from the chunk in which it was taken."""
    holder, edge = NO_CHUNK, 0
    for position in range(first, len(windows)):
        index, window = windows[position]
        if position > first and window.start != windows[position - 1][1].stop:
            break
        edge, track = window.start, window.tracks.get(agent)
        late = position == first and env_t < edge and not _follows_on(windows, first)
        if late and track is not None and track.row_at(env_t) < len(track.obs_t) - 1:
            break  # A late action on an observation from before the chunks that are there.
        if track is None or not track.waiting or track.obs_t[-1] != env_t:
            return NO_CHUNK, Fate.LOST, edge
        if track.end is not None or window.is_done:
            return index, Fate.LOST, window.stop if track.end is None else track.end.env_t
        holder = index
    return holder, Fate.HANGING, edge


def _follows_on(windows: list[tuple[int, Window]], position: int) -> bool:
    return position > 0 and windows[position - 1][1].stop == windows[position][1].start


def account(agent: AgentID, chunks: Chunks, truth: Chunks = ()) -> Account:
    """The payments come from the true episode if there is one, and their fate from `chunks`."""
    return settle(agent, truth or chunks, transitions(agent, chunks, truth))


def settle(agent: AgentID, paying: Chunks, actions: Transitions) -> Account:
    """Gives each of the payments in `paying` to its action."""
    env_t, paid, action_t = payments(agent, paying)
    chunk, fate = np.full(len(env_t), NO_CHUNK), np.full(len(env_t), _LOST)
    rows = actions.env_t.searchsorted(action_t)
    carried = rows < len(actions.env_t)
    carried[carried] = actions.env_t[rows[carried]] == action_t[carried]
    chunk[carried], fate[carried] = actions.chunk[rows[carried]], actions.fate[rows[carried]]
    if not carried.all():
        windows = [window for _, window in distinct(paying)]
        for window, after in zip(windows, [*windows[1:], None], strict=True):
            track = window.tracks.get(agent)
            goes_on = after is not None and after.start <= window.stop
            if track and track.obs_t and not (track.end or window.is_done or goes_on):
                fate[~carried & (action_t == track.obs_t[-1])] = _HANGING  # It may yet act.
    return Account(env_t, paid, np.where(carried, action_t, NO_ACTION), chunk, fate)


def payments(agent: AgentID, chunks: Chunks) -> _Payments:
    """Each reward once: when it was paid, how much, and the env step of the observation before."""
    parts: list[_Payments] = []
    refused: list[_Payments] = []
    reached, seen_at, waiting = NO_ACTION, NO_ACTION, False
    for _, window in distinct(chunks):
        overlap, reached = reached if window.start < reached else None, window.stop
        refused += _refused(agent, window)
        was_waiting, track = waiting, window.tracks.get(agent)
        waiting = track is not None and track.waiting
        if track is None:
            continue
        part, row = _payments_in(window, track), track.last_row_by(window.start)
        shared = track.obs_t[row] if row >= 0 else NO_ACTION
        repeats = not track.ended_by(window.start)
        if window.inferred and row < 0:
            # RLlib takes an agent whose action it dropped for a newcomer. It carries the reward of
            # that action over the cut, but none from before an agent's first observation.
            part[2][part[2] == NO_ACTION] = shared = seen_at
            repeats = was_waiting
        seen_at = track.obs_t[-1] if track.obs_t else seen_at
        if overlap is not None:
            part = _select(part, part[0] > overlap)
        elif repeats and len(part[0]) and part[2][0] == shared:
            # Of a transition that several chunks know, the latest knows most.
            while parts and parts[-1][2][-1] == shared:
                earlier = parts.pop()
                if len((earlier := _select(earlier, earlier[2] != shared))[0]):
                    parts.append(earlier)
        if len(part[0]):
            parts.append(part)
    env_t, paid, action_t = (_joined([part[i] for part in parts + refused]) for i in range(3))
    order = np.flatnonzero(paid)
    order = order[np.argsort(env_t[order], kind="stable")]
    return env_t[order], paid[order].astype(np.float64), action_t[order]


def _select(part: _Payments, chosen: NDArray[np.bool_]) -> _Payments:
    return part[0][chosen], part[1][chosen], part[2][chosen]


def _payments_in(window: Window, track: Track) -> _Payments:
    events = window.counted_events(track)
    env_t = stamps.to_array(track.reward_t[events.start : events.stop])
    before = np.concatenate([[NO_ACTION], stamps.to_array(track.obs_t)])
    return env_t, amounts(track.rewards, events), before[stamps.search(track.obs_t, env_t)]


def _refused(agent: AgentID, window: Window) -> list[_Payments]:
    """Rewards for an agent that had finished, which the episode kept aside."""
    return [
        (np.array([v.env_t]), np.array([np.sum(to_host(reward))]), np.array([NO_ACTION]))
        for v in window.violations
        if v.code == "after-done" and v.agent_id == agent and isinstance(v.data, dict)
        if is_reward(reward := v.data.get("reward"))
    ]


def _joined(parts: list[NDArray[Any]]) -> NDArray[Any]:
    return np.concatenate([np.zeros(0, np.int64), *parts])
