"""The line that accounts for transitions and reward. Each side is counted on its own chunks."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from epviz.debugger.operations import Chunks, Concat, Operation, Slice
from epviz.drawing.briefs import number
from epviz.engine.track import Track
from epviz.engine.window import Window, total

_ByAgent = defaultdict[Hashable, float]


class Account(NamedTuple):
    """`balanced` is None when nothing has been done that could be checked."""

    text: str
    balanced: bool | None


class _Tally(NamedTuple):
    steps: list[int]
    crossing: int  # Transitions that complete in a slice but are none of its steps.
    rewards: _ByAgent

    @property
    def reward(self) -> float:
        return sum(self.rewards.values())

    @property
    def cancels(self) -> str:
        """For a zero-sum game, whose total says nothing: the winners' and losers' shares."""
        won = sum(reward for reward in self.rewards.values() if reward > 0)
        return f"(+{number(won)} − {number(won)} = 0)" if won and not self.reward else ""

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
    """Rewards must agree for each agent, so that a lost +1 cannot hide a lost -1."""
    before, after = _tally(old), _tally(new)
    left, right = f"{before.transitions:,}", after.terms()
    dropped = 0
    outside: _ByAgent = defaultdict(float)
    reward = f"all {number(before.reward)} reward accounted for"
    if before.cancels:
        reward = f"all reward accounted for {before.cancels}"
    if isinstance(operation, Concat):
        left = before.terms()
    elif isinstance(operation, Slice):
        dropped, outside = _outside(old, operation.start, operation.stop)
        if any(chunk._window.inferred for chunk in old):  # There are no real times to check by.
            outside.update({a: paid - after.rewards[a] for a, paid in before.rewards.items()})
        right, rest = f"{after.terms(' kept')} + {dropped:,} outside", sum(outside.values())
        reward = (
            f"reward {number(before.reward)} = {number(after.reward)} kept "
            f"{'−' if rest < 0 else '+'} {number(abs(rest))} outside"
        )
    balanced = before.transitions == after.transitions + dropped
    transitions = f"transitions {left} {'=' if balanced else '≠'} {right}"
    for agent in {**before.rewards, **after.rewards}:
        was, now = before.rewards[agent], after.rewards[agent] + outside[agent]
        if not np.isclose(was, now, rtol=1e-6, equal_nan=True):
            reward = f"reward of {agent}: {number(was)} before, {number(now)} after"
            return Account(f"{transitions} · {reward}", False)
    return Account(f"{transitions} · {reward}", balanced)


def _tally(chunks: Chunks) -> _Tally:
    steps = [chunk.agent_steps() for chunk in chunks]
    completed = 0
    rewards: _ByAgent = defaultdict(float)
    for window, agent, track, events in _events(chunks):
        completed += _completed(track, window.start, window.stop)
        rewards[agent] += _sum(track, events)
    return _Tally(steps, completed - sum(steps), rewards)


def _completed(track: Track, after: int, until: int) -> int:
    """The number of transitions whose next observation comes after `after`, by `until`."""
    return max(bisect_right(track.obs_t, until) - max(bisect_right(track.obs_t, after), 1), 0)


def _sum(track: Track, events: range) -> float:
    return float(np.sum(total(track.rewards, events)))


def _events(chunks: Chunks) -> Iterator[tuple[Window, Hashable, Track, range]]:
    """Each reward event once: what hangs at an edge counts in the chunk that takes it over."""
    windows = [chunk._window for chunk in chunks]
    for window, following in zip(windows, [*windows[1:], None], strict=True):
        meets = following is not None and following.start == window.stop
        heirs = following.tracks if following is not None and meets else {}
        for agent, track in window.tracks.items():
            events, heir = window.counted_events(track), heirs.get(agent)
            if (
                heir is not None
                and not heir.ended_by(window.stop)
                and (not track.obs_t or heir.last_row_by(window.stop) >= 0)
            ):
                events = range(events.start, track.events_of(len(track.obs_t) - 1).start)
            yield window, agent, track, events


def _outside(chunks: Chunks, start: int, stop: int) -> tuple[int, _ByAgent]:
    """The transitions and rewards that a slice from `start` to `stop` should leave out."""
    transitions = 0
    rewards: _ByAgent = defaultdict(float)
    for window, agent, track, events in _events(chunks):
        transitions += _completed(track, window.start, min(start, window.stop))
        transitions += _completed(track, max(stop, window.start), window.stop)
        if window.stop <= start or track.ended_by(start):
            rewards[agent] += _sum(track, events)
            continue
        first = track.events_of(track.last_row_by(start)).start
        last = bisect_right(track.reward_t, stop)
        rewards[agent] += _sum(track, range(events.start, min(first, events.stop)))
        rewards[agent] += _sum(track, range(max(last, events.start), events.stop))
    return transitions, rewards
