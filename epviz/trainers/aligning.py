"""Finding a buffer's steps among the true ones by their content, although some of it is wrong.

Each side is a tape with a row for each step, and a few channels of hashes. A run of rows that
occurs once among the true steps, and is too long to occur by chance, is an anchor. It fixes the
place of its whole episode, and the order of the episodes leads to those before and after. A buffer
with no anchor is placed only if all of it fits in one place better than in any other.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from epviz.engine.view import Ints
from epviz.io.trained import Flags

Hashes = NDArray[np.uint64]

_SPARE_BITS = 20  # An anchor occurs by chance in one of about a million buffers.
_EPISODE_AGREES, _TAPE_AGREES = 2 / 3, 0.8  # The shares of rows that must be recognised.
_MAX_NUMBERS = 1024  # Of a row, at even distances.
_MAX_TRIES = 200
_BASE = 0x9E3779B97F4A7C15


def hashes(rows: NDArray[Any], kind: type = np.float32) -> Hashes:
    """A number for each row. It is the same for rows that are equal when rounded to `kind`."""
    flat = rows.reshape(len(rows), -1)
    with np.errstate(all="ignore"):
        rounded = flat[:, :: flat.shape[1] // _MAX_NUMBERS | 1].astype(kind).astype(np.float32) + 0
    mixed = rounded.view(np.uint32).astype(np.uint64) @ _weights(rounded.shape[1])
    return np.asarray((mixed ^ (mixed >> np.uint64(29))) * np.uint64(_BASE))


@lru_cache(maxsize=64)
def _weights(size: int) -> Hashes:
    return np.random.default_rng(0).integers(2**64, size=size, dtype=np.uint64) | np.uint64(1)


def blended(channels: Sequence[Hashes]) -> Hashes:
    return np.asarray(np.stack(channels, axis=1) @ _weights(len(channels)))


def _runs(channel: Hashes, length: int) -> Hashes:
    """A hash of each run of so many rows."""
    up, down = (
        np.full(len(channel), base, np.uint64).cumprod() for base in (_BASE, pow(_BASE, -1, 2**64))
    )
    sums = np.concatenate([np.zeros(1, np.uint64), (channel * up).cumsum()])
    return np.asarray((sums[length:] - sums[:-length]) * down[: len(channel) - length + 1])


class Leg(NamedTuple):
    """The buffer's rows from `start` to `stop`, which are consecutive steps of one true episode."""

    start: int
    stop: int
    shift: int  # Added to a row of the buffer, it gives the true row.
    episode: int

    @property
    def rows(self) -> slice:
        return slice(self.start, self.stop)

    @property
    def true_rows(self) -> slice:
        return slice(self.start + self.shift, self.stop + self.shift)


@dataclass
class TrueTape:
    """Episodes end to end, those of each env in the order in which it played them.

    Attributes:
        edges: The first row of each episode, and the length of the tape.
        follows: Whether an episode is the very next one of the env that played the one before it.
        envs: The index of each episode's env.
    """

    edges: Ints
    follows: Flags
    envs: Ints
    _sorted: dict[Hashable, tuple[Hashes, Ints]] = field(default_factory=dict)
    _bits: dict[Hashable, float] = field(default_factory=dict)

    def episode_at(self, rows: Any) -> Any:
        return self.edges.searchsorted(rows, "right") - 1

    def bits(self, channel: Channel) -> float:
        """How much a row of a channel tells."""
        if channel.name not in self._bits:
            shares = np.unique(channel.true, return_counts=True)[1] / len(channel.true)
            self._bits[channel.name] = float(-(shares * np.log2(shares)).sum())
        return self._bits[channel.name]

    def anchors(self, channel: Channel, kept: Ints) -> tuple[Ints, Ints]:
        """Those of the buffer's `kept` rows at which an anchor starts, and their true rows."""
        needed = math.log2(len(channel.true) * len(channel.stored)) + _SPARE_BITS
        length = math.ceil(needed / max(self.bits(channel), 1e-9))
        if length > min(len(kept), len(channel.true)):
            return kept[:0], kept[:0]
        if (key := (channel.name, length)) not in self._sorted:
            runs, first, times = np.unique(_runs(channel.true, length), True, False, True)
            self._sorted[key] = runs, np.where(times == 1, first, -1)
        runs, first = self._sorted[key]
        sought = _runs(channel.stored[kept], length)
        at = runs.searchsorted(sought).clip(max=len(runs) - 1)
        found = np.flatnonzero((runs[at] == sought) & (first[at] >= 0))
        return kept[found], first[at[found]]


class Channel(NamedTuple):
    """One thing that both sides have for each row, such as the action."""

    name: Hashable  # The same for the same `true`.
    true: Hashes
    stored: Hashes

    def agrees(self, leg: Leg) -> Flags:
        return np.asarray(self.true[leg.true_rows] == self.stored[leg.rows])


class Placement(NamedTuple):
    legs: Sequence[Leg] = ()
    score: int = 0  # In how many rows and channels the two sides agree.
    is_ambiguous: bool = False


@dataclass
class Aligner:
    """Places one agent's rows of one column of a buffer.

    Attributes:
        seen: The observations, if the buffer has any of them as the env gave them.
        finals: The hash of each true episode's last observation, as in `seen`.
        others: Further channels, the most telling first.
        starts: The rows at which the buffer begins an episode.
    """

    truth: TrueTape
    seen: Channel | None
    finals: Hashes
    others: Sequence[Channel]
    starts: Flags
    env: int

    def __post_init__(self) -> None:
        self._size = len(self.starts)
        self._all = [channel for channel in (self.seen, *self.others) if channel is not None]
        self._trusted: list[Channel] = []
        self._refused = 0  # The rows that the order of the episodes led to in vain.

    def placement(self) -> Placement:
        telling = [channel for channel in self._all if self.truth.bits(channel) > 0]
        seeds = list(telling)
        if len(telling) > 1:
            names, true, stored = zip(*telling[:2], strict=True)
            seeds.insert(0, Channel(names, blended(true), blended(stored)))
        best = Placement()
        for seed in seeds:
            self._trusted = [*telling[:2], seed]
            # If resets were stored as steps, runs cross the edges of episodes only without those.
            for kept in np.arange(self._size), np.flatnonzero(~self.starts):
                found = self._anchored(*self.truth.anchors(seed, kept))
                best = max(best, found, key=lambda placement: placement.score)
                if best.score >= self._size * (len(self._all) - 0.1):
                    return best
        return best if best.legs or self.seen is None else self._whole(self.seen)

    def is_reset(self, row: int, episode: int) -> bool:
        """Whether a row leaves from the last observation of a true episode, as no step does."""
        if self.seen is None or not 0 <= row < self._size:
            return False
        after = min(self.truth.edges[episode + 1], len(self.seen.true) - 1)
        return bool(self.seen.stored[row] == self.finals[episode] != self.seen.true[after])

    def _anchored(self, rows: Ints, true_rows: Ints) -> Placement:
        if not len(rows):
            return Placement()
        keys = np.stack([true_rows - rows, self.truth.episode_at(true_rows)])
        firsts = np.flatnonzero(np.r_[True, np.diff(keys).any(axis=0)])
        legs: list[Leg] = []
        tried = []
        for at, ceiling in zip(firsts, [*rows[firsts[1:]].tolist(), self._size], strict=True):
            shift, episode = keys[:, at]
            tried.append(leg := self._leg(shift, episode, legs[-1].stop if legs else 0, ceiling))
            if self._share([leg]) >= _EPISODE_AGREES:
                legs.append(leg)
        return self._filled(legs) if self._share(tried) >= _TAPE_AGREES else Placement()

    def _whole(self, seen: Channel) -> Placement:
        """A column is taken for the env of its index only where the content leaves a choice."""
        self._trusted = [seen]
        row = int(np.isin(seen.stored[:3], seen.true).argmax())
        places = np.flatnonzero(seen.true == seen.stored[row])
        own = places[self.truth.envs[self.truth.episode_at(places)] == self.env]
        fits: list[Placement] = []
        for chosen in own, np.setdiff1d(places, own):
            if len(chosen) > _MAX_TRIES:
                return Placement(is_ambiguous=True)
            for place in chosen:
                leg = self._leg(place - row, self.truth.episode_at(place), 0, self._size)
                found = self._filled([leg] * (self._share([leg]) >= _EPISODE_AGREES))
                left = self._size - sum(leg.stop - leg.start for leg in found.legs)
                resets = sum(self.is_reset(leg.stop, leg.episode) for leg in found.legs)
                if left <= resets and self._share(found.legs) >= _TAPE_AGREES:
                    fits = sorted([*fits, found], key=lambda fit: -fit.score)
                    if len(fits) > 1 and fits[1].score == self._size * len(self._all):
                        break
            if fits:
                is_tied = len(fits) > 1 and fits[0].score == fits[1].score
                return Placement(is_ambiguous=True) if is_tied else fits[0]
        return Placement()

    def _filled(self, anchored: list[Leg]) -> Placement:
        """Another run with the same seed may share an episode, but not those around it too."""
        legs: list[Leg] = []
        self._refused = 0
        for at, leg in enumerate(anchored):
            floor = legs[-1].stop if legs else 0
            ceiling = anchored[at + 1].start if at + 1 < len(anchored) else self._size
            legs += [*reversed([*self._walk(leg, -1, floor, leg.start)]), leg]
            legs += self._walk(leg, 1, leg.stop, ceiling)
        if self._refused > (1 - _TAPE_AGREES) * sum(leg.stop - leg.start for leg in legs):
            return Placement()
        return Placement(legs, sum(map(self._score, legs)))

    def _walk(self, leg: Leg, way: int, floor: int, ceiling: int) -> Iterator[Leg]:
        """The episodes after a leg or before it. A row may be put in, or left out, between two."""
        edges, follows = self.truth.edges, self.truth.follows
        while floor < ceiling and 0 < (later := leg.episode + (way > 0)) < len(follows):
            edge = leg.true_rows.stop if way > 0 else leg.true_rows.start
            if not follows[later] or abs(edge - edges[later]) > (way < 0):
                return
            gaps = [0, 1, -1]
            if self.is_reset(leg.stop if way > 0 else leg.start - 1, later - 1):
                gaps = [1]
            shifts = (leg.shift - way * gap for gap in gaps)
            options = [self._leg(shift, leg.episode + way, floor, ceiling) for shift in shifts]
            if way > 0:  # No episode lacks its first step after a row that was put in.
                options = [one for one in options if one.start <= floor + 1]
            leg = max(options, key=self._rank, default=Leg(floor, floor, 0, 0))
            if self._share([leg]) < _EPISODE_AGREES:
                self._refused += leg.stop - leg.start
                return
            yield leg
            floor, ceiling = (leg.stop, ceiling) if way > 0 else (floor, leg.start)

    def _leg(self, shift: int, episode: int, floor: int, ceiling: int) -> Leg:
        first, last = (self.truth.edges[episode : episode + 2] - shift).tolist()
        start = max(first, floor)
        if floor < start and start + 1 < self._size and self.starts[start + 1] and self.seen:
            # The buffer may lack the first step, and that row is then of the episode before.
            start += int(self.seen.stored[start] != self.seen.true[start + shift])
        return Leg(start, max(min(last, ceiling), start), int(shift), int(episode))

    def _share(self, legs: Iterable[Leg]) -> float:
        """Of the rows that some trusted channel recognises."""
        known = [np.any([one.agrees(leg) for one in self._trusted], axis=0) for leg in legs]
        return float(sum(map(np.count_nonzero, known)) / max(sum(map(len, known)), 1))

    def _score(self, leg: Leg) -> int:
        return sum(int(np.count_nonzero(channel.agrees(leg))) for channel in self._all)

    def _rank(self, leg: Leg) -> tuple[float, bool, int]:
        return self._share([leg]), bool(self.starts[leg.rows][:1].any()), self._score(leg)
