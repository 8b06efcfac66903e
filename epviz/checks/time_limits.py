"""A limit on an episode's length that the env reports as a termination."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from epviz.checks.across import Basis, RunCheck
from epviz.checks.findings import Evidence, Finding
from epviz.checks.sightings import Table, actors, fingerprint, table_of
from epviz.rollouts.places import place_of
from epviz.sources import Episodes

if TYPE_CHECKING:
    from epviz.checks.summary import Outcome

MIN_EPISODES, MIN_LENGTH = 10, 3
STEP_UP = 5
"""The longest length must be so many times as common as the next two."""
_ROWS, _NUMBERS = 32, 128
_APPENDED = 8  # The last numbers of a wider leaf, where a wrapper would add a clock.

_TRUNCATE = (
    "Return truncated=True and terminated=False when time runs out, so that the last value is "
    "bootstrapped. If the horizon is part of the task, put the time left into the observation."
)


@dataclass
class _Length:
    """The episodes of one length. `clocks` are the signs of the end that all of them share."""

    ended: int = 0
    truncated: int = 0
    clocks: int = -1
    last_sights: set[int | None] = field(default_factory=set)
    terminated: Basis = field(default_factory=Basis)


class TimeLimits(RunCheck):
    """Evaluation is left out, since it trains nothing and may have another limit."""

    codes = ("time-limit-as-terminated",)

    def __init__(self) -> None:
        self._longest: dict[int, _Length] = {}
        self._reached = 0

    @staticmethod
    def note(episode: Evidence) -> Any:
        last = episode.chunks[-1]
        place = place_of(last.episode)
        if episode.settings.evaluation or (place and not place.ending_known):
            return None
        if last.stop < MIN_LENGTH:  # Many of these show that a game is just short.
            return (last.stop, last.terminated, ()) if place and place.start_seen else None
        if place and not place.start_seen:  # It is at least this long.
            return last.stop, False, None
        if not last.terminated:
            return last.stop, last.truncated, None
        clocks, sight, told = 0, 0, False
        for *_, life in actors(episode, 4):
            if life.end is None or life.end.env_t < last.stop or not life.end.terminated:
                continue
            steps = range(life.shown.start, life.steps.stop)[-_ROWS:]
            if len(steps) > 1 and (seen := table_of(life.observations, steps)):
                own = _records_in(seen)
                clocks = clocks << 8 * len(own) | int.from_bytes(own)
                last_sight = fingerprint(seen, -1)
                is_new = last_sight not in (fingerprint(seen, 0), fingerprint(seen, -2))
                sight, told = sight * 31 + last_sight * is_new, True
        return last.stop, True, (clocks, sight or None) if told else ()

    def add(self, position: int, outcome: Outcome, note: Any) -> None:
        length, is_over, signs = note
        self._reached = max(self._reached, length)
        if not is_over:
            return
        if (same := self._longest.get(length)) is None:
            same = self._longest[length] = _Length()
            if len(self._longest) > 3:
                del self._longest[min(self._longest)]
        same.ended, same.truncated = same.ended + 1, same.truncated + (signs is None)
        if signs:
            same.clocks &= signs[0]
            if len(same.last_sights) < 2:
                same.last_sights.add(signs[1])
            same.terminated.add(position, outcome, None, length)

    def findings(self, run: Episodes) -> Iterator[Finding]:
        length = self._reached
        if (same := self._longest.get(length)) is None or same.truncated:
            return
        shorter = max((one.ended for one in self._longest.values() if one is not same), default=0)
        if same.terminated.episodes < max(MIN_EPISODES, STEP_UP * shorter):
            return
        if same.clocks or (len(same.last_sights) == 1 and None not in same.last_sights):
            return  # The agent can see the end coming, so it is a state of the game.
        message = (
            f"{same.terminated.episodes:,} episodes are terminated at exactly env step {length:,}, "
            "and none goes on longer. No sign of that end was found in the observations, so it "
            "looks like a time limit, and the value after it is taken for 0. A task with a fixed "
            "horizon is correct to end so."
        )
        yield same.terminated.finding(
            "time-limit-as-terminated", "warning", message, _TRUNCATE, "time limit"
        )


def _records_in(seen: Table) -> bytes:
    """A bit for each number that is highest in the last row, and for each that is lowest there.

    A clock, a flag and the way to a goal are. So is a leaf's sum, as of a board that fills up.
    """
    with np.errstate(all="ignore"):
        parts: list[Any] = []
        for leaf in seen.values():
            parts += leaf[:, :_NUMBERS], leaf[:, _NUMBERS:][:, -_APPENDED:], leaf.sum(1)[:, None]
        rows = np.concatenate(parts, 1, dtype=float)[:, : 2 * _NUMBERS]
        return np.packbits([rows[-1] > rows[:-1].max(0), rows[-1] < rows[:-1].min(0)]).tobytes()
