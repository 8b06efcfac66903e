"""Who is there when, so that no work on a window has to visit every agent that has finished."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterable
from itertools import islice
from typing import Any, NamedTuple

from epviz.engine import stamps
from epviz.engine.errors import AgentID
from epviz.engine.track import Track

FEW = 32
"""Up to so many agents that finished before a chunk each keep an empty track in it."""


class Departure(NamedTuple):
    agent: AgentID
    env_t: int
    module_id: Any


class Departed:
    """The agents that finished before a chunk and have no track in it. It never changes.

    The chunks of an episode share one log, and each sees only as much of it as lies before it.

    Attributes:
        count: Their number. It includes those whose names a stored chunk has left out.
        terminated: Whether any of them was terminated.
    """

    __slots__ = ("_held", "_log", "_rows", "count", "terminated")

    def __init__(
        self, known: Iterable[Departure] = (), count: int = 0, terminated: bool = False
    ) -> None:
        self._log = list(known)
        self._rows = {entry.agent: row for row, entry in enumerate(self._log)}
        self._held, self.count, self.terminated = len(self._log), count, terminated

    def get(self, agent: AgentID) -> Departure | None:
        row = self._rows.get(agent, self._held)
        return self._log[row] if row < self._held and self._log[row].agent == agent else None

    def latest(self) -> list[Departure]:
        return self._log[max(self._held - FEW, 0) : self._held]

    def plus(self, entry: Departure, terminated: bool) -> Departed:
        log, held, terminated = self._log, self._held, self.terminated or terminated
        if len(log) == held:
            self._rows[entry.agent] = held
            log.append(entry)
        if log[held] != entry:  # Another chunk went on from here in another way.
            return Departed([*log[:held], entry], self.count + 1, terminated)
        longer = Departed.__new__(Departed)
        longer._log, longer._rows = log, self._rows
        longer._held, longer.count, longer.terminated = held + 1, self.count + 1, terminated
        return longer


class Member(NamedTuple):
    position: int  # Among the window's tracks.
    agent: AgentID
    track: Track


class Census:
    """A window's tracks: those that finished before its last env step, by time, and the others."""

    def __init__(self, departed: Departed | None) -> None:
        self.current: list[Member] = []
        self.retired: list[Member] = []
        self.departed = [departed or Departed()]  # Entry k adds the first k of `retired`.
        self.sums: dict[Hashable, tuple[int, Any]] = {}  # Each over so many of `retired`.
        self._first_t, self._last_t = stamps.empty(), stamps.empty()

    def update(self, tracks: dict[AgentID, Track], stop: int) -> None:
        """Catches up with the steps that were added, at a cost that the current agents set."""
        counted = len(self.current) + len(self.retired)
        if counted < len(tracks):
            joined = list(islice(reversed(tracks.items()), len(tracks) - counted))
            self.current += [Member(at, *item) for at, item in enumerate(joined[::-1], counted)]
        ended = [(_span(m.track), m) for m in self.current if m.track.end is not None]
        ended = [(span, member) for span, member in ended if span[1] < stop]
        if not ended:
            return
        for (first_t, last_t), member in sorted(ended, key=lambda pair: pair[0][1]):
            self.retired.append(member)
            self._first_t.append(first_t)
            self._last_t.append(last_t)
            end, entry = member.track.end, Departure(member.agent, last_t, member.track.module_id)
            self.departed.append(self.departed[-1].plus(entry, bool(end and end.terminated)))
        gone = {member.position for _, member in ended}
        self.current = [member for member in self.current if member.position not in gone]

    def total(self, name: Hashable, of: Callable[[Track], Any], zero: Any) -> Any:
        """A sum over all tracks. Each retired one is read once, until `sums` is cleared."""
        counted, summed = self.sums.get(name, (0, zero))
        for member in self.retired[counted:]:
            summed = summed + of(member.track)
        self.sums[name] = len(self.retired), summed
        return sum([of(member.track) for member in self.current], zero) + summed

    def retired_before(self, env_t: int) -> int:
        return bisect_left(self._last_t, env_t)

    def during(self, start: int, stop: int) -> list[Member]:
        """In order, at least all that may hold something of the env steps `start` to `stop`."""
        skipped = self.retired_before(start)
        if skipped == len(self.retired):
            return self.current
        rows = stamps.rows_up_to(self._first_t, stop, skipped)
        return sorted([*(self.retired[row] for row in rows), *self.current])


def _span(track: Track) -> tuple[int, int]:
    """The first and the last env step of a track that has ended."""
    times = [*track.obs_t[:1], *track.obs_t[-1:], *track.reward_t[:1], *track.reward_t[-1:]]
    if track.end is not None:
        times.append(track.end.env_t)
    return min(times), max(times)
