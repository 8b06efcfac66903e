"""The reward ledger: when each reward was paid, which action got it, and what became of it."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from epviz.engine import MultiAgentEpisode, stamps
from epviz.engine.errors import AgentID
from epviz.engine.leaves import to_host
from epviz.engine.track import Track
from epviz.engine.window import Window, amounts

NO_ACTION = np.iinfo(np.int64).min
NO_CHUNK = -1
Ints = NDArray[np.int64]


class Fate(IntEnum):
    TRAINED = 0  # A chunk has its transition among its steps.
    HANGING = 1  # Its transition is still open, or lies beyond the chunks that are there.
    LOST = 2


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


def distinct(chunks: Sequence[MultiAgentEpisode]) -> list[tuple[int, Window]]:
    """The windows of the chunks with their positions, but for those that repeat the one before."""
    windows = [chunk._window for chunk in chunks]
    return [
        (index, window)
        for index, window in enumerate(windows)
        if not index
        or (window.start, window.stop) != (windows[index - 1].start, windows[index - 1].stop)
    ]


def agents_in(chunks: Sequence[MultiAgentEpisode]) -> list[AgentID]:
    return list(dict.fromkeys(agent for chunk in chunks for agent in chunk._window.tracks))


def transitions(
    agent: AgentID, chunks: Sequence[MultiAgentEpisode], truth: Sequence[MultiAgentEpisode] = ()
) -> Transitions:
    """What became of each action that the chunks know of, or that the true episode has.

    An action that no chunk trains on is lost if the chunks go on, with no gap, to where it should
    have completed. One from before the first chunk or beyond a gap is merely hanging.
    """
    windows = distinct(chunks)
    known = [*windows, *distinct(truth)]
    tracks = [track for _, w in known if (track := w.tracks.get(agent)) is not None]
    env_t = np.unique(_joined([stamps.to_array(t.obs_t)[: len(t.act_t)] for t in tracks]))
    chunk, cut = np.full(len(env_t), NO_CHUNK), np.zeros(len(env_t), np.int64)
    fate = np.full(len(env_t), Fate.HANGING)
    for index, window in windows:
        if (track := window.tracks.get(agent)) is not None:
            rows = np.searchsorted(env_t, track.obs_t[track.first : track.first + track.steps])
            chunk[rows], fate[rows] = index, Fate.TRAINED
    starts = np.array([window.start for _, window in windows])
    for row in np.flatnonzero(fate != Fate.TRAINED).tolist():
        first = int(np.searchsorted(starts, env_t[row], "right")) - 1
        if first >= 0 and env_t[row] < windows[first][1].stop:
            chunk[row], fate[row], cut[row] = _follow(agent, int(env_t[row]), windows[first:])
    return Transitions(env_t, chunk, fate, cut)


def _follow(agent: AgentID, env_t: int, windows: list[tuple[int, Window]]) -> tuple[int, Fate, int]:
    """Follows an action that nobody trains on, from the chunk in which it was taken."""
    holder, edge = NO_CHUNK, windows[0][1].start
    for position, (index, window) in enumerate(windows):
        if position and window.start != windows[position - 1][1].stop:
            break
        edge, track = window.start, window.tracks.get(agent)
        if track is None or not track.waiting or track.obs_t[-1] != env_t:
            return NO_CHUNK, Fate.LOST, edge
        if track.end is not None or window.is_done:
            return index, Fate.LOST, window.stop
        holder = index
    return holder, Fate.HANGING, edge


def account(
    agent: AgentID, chunks: Sequence[MultiAgentEpisode], truth: Sequence[MultiAgentEpisode] = ()
) -> Account:
    """The payments come from the true episode if there is one, and their fate from `chunks`."""
    env_t, paid, action_t = payments(agent, truth or chunks)
    actions = transitions(agent, chunks, truth)
    chunk, fate = np.full(len(env_t), NO_CHUNK), np.full(len(env_t), Fate.LOST)
    rows = np.searchsorted(actions.env_t, action_t)
    carried = rows < len(actions.env_t)
    carried[carried] = actions.env_t[rows[carried]] == action_t[carried]
    chunk[carried], fate[carried] = actions.chunk[rows[carried]], actions.fate[rows[carried]]
    last = (truth or chunks)[-1]._window
    if (track := last.tracks.get(agent)) is not None and track.end is None and not last.is_done:
        fate[~carried & (action_t != NO_ACTION)] = Fate.HANGING  # The agent may yet act.
    return Account(env_t, paid, np.where(carried, action_t, NO_ACTION), chunk, fate)


def payments(
    agent: AgentID, chunks: Sequence[MultiAgentEpisode]
) -> tuple[Ints, NDArray[np.float64], Ints]:
    """Each reward once: when it was paid, how much, and the env step of the observation before."""
    parts: list[tuple[Ints, NDArray[np.float64], Ints]] = []
    refused: list[tuple[Ints, NDArray[np.float64], Ints]] = []
    for _, window in distinct(chunks):
        refused += _refused(agent, window)
        if (track := window.tracks.get(agent)) is None:
            continue
        part = _payments_in(window, track)
        row = track.last_row_by(window.start)
        if len(part[0]) and not track.ended_by(window.start):
            # Of a transition that several chunks know, the latest knows most.
            shared = track.obs_t[row] if row >= 0 else NO_ACTION
            for at in reversed(range(len(parts))):
                again = (parts[at][2] == shared) & (shared in part[2][:1])
                if window.inferred and row < 0:
                    break  # RLlib carries no orphans over, so these are new.
                parts[at] = (parts[at][0][~again], parts[at][1][~again], parts[at][2][~again])
                if len(parts[at][0]):
                    break
        parts.append(part)
    env_t, paid, action_t = (_joined([part[i] for part in parts + refused]) for i in range(3))
    order = np.flatnonzero(paid)
    order = order[np.argsort(env_t[order], kind="stable")]
    return env_t[order], paid[order].astype(np.float64), action_t[order]


def _payments_in(window: Window, track: Track) -> tuple[Ints, NDArray[np.float64], Ints]:
    events = window.counted_events(track)
    env_t = stamps.to_array(track.reward_t[events.start : events.stop])
    before = np.concatenate([[NO_ACTION], stamps.to_array(track.obs_t)])
    return env_t, amounts(track.rewards, events), before[stamps.search(track.obs_t, env_t)]


def _refused(agent: AgentID, window: Window) -> list[tuple[Ints, NDArray[np.float64], Ints]]:
    """Rewards for an agent that had finished, which the episode kept aside."""
    return [
        (np.array([v.env_t]), np.array([np.sum(to_host(v.data["reward"]))]), np.array([NO_ACTION]))
        for v in window.violations
        if v.code == "after-done" and v.agent_id == agent and "reward" in (v.data or ())
    ]


def _joined(parts: list[NDArray[Any]]) -> NDArray[Any]:
    return np.concatenate([np.zeros(0, np.int64), *parts])
