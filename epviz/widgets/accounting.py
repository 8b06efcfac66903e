"""The line that accounts for transitions and reward. Each side is counted on its own chunks."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from epviz.engine.track import Track
from epviz.engine.window import Window, total
from epviz.timeline.text import number
from epviz.widgets.operations import Chunks, Concat, Operation, Slice


class Account(NamedTuple):
    """`balanced` is None when nothing has been done that could be checked."""

    text: str
    balanced: bool | None


class _Tally(NamedTuple):
    steps: list[int]
    crossing: int  # Transitions that complete in a slice but are none of its steps.
    reward: float

    @property
    def transitions(self) -> int:
        return sum(self.steps) + self.crossing

    def terms(self, word: str = "") -> str:
        if len(self.steps) > 5 and not word:
            word = f" in {len(self.steps):,} chunks"
        terms = [f"{sum(self.steps):,}{word}"] if word else [f"{n:,}" for n in self.steps]
        return " + ".join(terms + ([f"{self.crossing:,} crossing"] if self.crossing else []))


def describe(chunks: Chunks) -> Account:
    tally = _tally(chunks)
    whole, terms = f"{tally.transitions:,}", tally.terms()
    count = whole if whole == terms else f"{whole} = {terms}"
    return Account(f"transitions {count} · reward {number(tally.reward)}", None)


def account(old: Chunks, new: Chunks, operation: Operation) -> Account:
    before, after = _tally(old), _tally(new)
    left, right = f"{before.transitions:,}", after.terms()
    dropped, unpaid = 0, 0.0
    reward = f"all {number(before.reward)} reward accounted for"
    if isinstance(operation, Concat):
        left = before.terms()
    elif isinstance(operation, Slice):
        dropped, unpaid = _outside(old, operation.start, operation.stop)
        if any(chunk._window.inferred for chunk in old):
            unpaid = before.reward - after.reward  # There are no real times to check against.
        right = f"{after.terms(' kept')} + {dropped:,} outside"
        reward = (
            f"reward {number(before.reward)} = {number(after.reward)} kept "
            f"{'−' if unpaid < 0 else '+'} {number(abs(unpaid))} outside"
        )
    counts_agree = before.transitions == after.transitions + dropped
    rewards_agree = bool(np.isclose(before.reward, after.reward + unpaid, 1e-6, equal_nan=True))
    if not rewards_agree:
        reward = f"reward {number(before.reward)} before, {number(after.reward + unpaid)} after"
    text = f"transitions {left} {'=' if counts_agree else '≠'} {right} · {reward}"
    return Account(text, counts_agree and rewards_agree)


def _tally(chunks: Chunks) -> _Tally:
    steps = [chunk.agent_steps() for chunk in chunks]
    completed = sum(
        _completed(track, chunk._window.start, chunk._window.stop)
        for chunk in chunks
        for track in chunk._window.tracks.values()
    )
    reward = sum(_sum(track, events) for _, track, events in _events(chunks))
    return _Tally(steps, completed - sum(steps), reward)


def _completed(track: Track, after: int, until: int) -> int:
    """The number of transitions whose next observation comes after `after`, by `until`."""
    return max(bisect_right(track.obs_t, until) - max(bisect_right(track.obs_t, after), 1), 0)


def _sum(track: Track, events: range) -> float:
    return float(np.sum(total(track.rewards, events)))


def _events(chunks: Chunks) -> Iterator[tuple[Window, Track, range]]:
    """Each reward event once: what hangs at an edge counts in the chunk that takes it over."""
    windows = [chunk._window for chunk in chunks]
    for window, following in zip(windows, [*windows[1:], None], strict=True):
        heirs = following.tracks if following and following.start == window.stop else {}
        for agent, track in window.tracks.items():
            events, heir = window.counted_events(track), heirs.get(agent)
            if heir is not None and not heir.ended_by(window.stop):
                if not track.obs_t or heir.last_row_by(window.stop) >= 0:
                    events = range(events.start, track.events_of(len(track.obs_t) - 1).start)
            yield window, track, events


def _outside(chunks: Chunks, start: int, stop: int) -> tuple[int, float]:
    """The transitions and reward that a slice from `start` to `stop` should leave out."""
    transitions, reward = 0, 0.0
    for window, track, events in _events(chunks):
        transitions += _completed(track, window.start, min(start, window.stop))
        transitions += _completed(track, max(stop, window.start), window.stop)
        if window.stop <= start or track.ended_by(start):
            reward += _sum(track, events)
            continue
        row = track.last_row_by(start)
        first = track.events_of(row).start
        last = bisect_right(track.reward_t, stop)
        reward += _sum(track, range(events.start, min(first, events.stop)))
        reward += _sum(track, range(max(last, events.start), events.stop))
    return transitions, reward
