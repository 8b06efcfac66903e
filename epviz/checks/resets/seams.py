"""Where an env was reset, going by the observations around the done flags between its episodes.

In sound data the reset lies in the gap between two episodes, so a start owes nothing to the ending
before it. With any of the autoreset bugs the data runs on across the gap, and the reset is one of
the steps beside it. A continuing task runs on too, but has no such step.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import Enum, IntEnum
from typing import NamedTuple

import numpy as np

from epviz.checks.resets.outlines import HEAD, TAIL, Outline, sizes, unpacked

ENOUGH, PROOF = 10.0, 40.0
"""Evidence is counted in bits: 10 is a chance of about 1 in 1,000."""
FINE = 6.0
"""What it adds that two observations agree in numbers with many digits."""
MIN_DISTINCT = 8
"""A proof takes so many different observations, since a fixed start can also be the goal."""


class Seam(NamedTuple):
    """An episode that ended, and the next one of its env as far as that can be told."""

    before: Outline
    after: Outline
    is_chance: bool  # The start also equals an observation from the middle of an episode.

    @property
    def is_chained(self) -> bool:
        return self.before.last == self.after.first


class Spot(IntEnum):
    """The steps around a seam, in order."""

    THIRD_LAST, SECOND_LAST, LAST, GAP, FIRST, SECOND = range(6)


class ResetBug(Enum):
    AS_TRANSITION = "reset as a transition"
    AS_FINAL = "reset as the final observation"
    LATE = "flags late"
    EARLY = "flags early"
    DECLARED = "declared next-step"


class Suspicion(NamedTuple):
    bug: ResetBug
    is_chained: bool  # Each start is exactly the last observation before it.
    is_fixed: bool = False  # And it is always the same one.
    spot: Spot | None = None  # Where the observations were seen to jump.
    is_unpaid: bool = False  # The step in question pays 0, which others rarely do.
    is_proved: bool = False
    may_be_transition: bool = False  # No step stands out, and each first one pays 0.
    is_blank: bool = False  # Each episode before it has zeros for its final observation.

    @property
    def is_at_start(self) -> bool:
        """Whether the false step is an episode's first, rather than its last."""
        return self.bug in (ResetBug.AS_TRANSITION, ResetBug.EARLY)


def surprise(hits: float, trials: int, chance: float) -> float:
    """The bits against getting so many hits by chance. It is 0 for no more than are expected."""
    if not trials or (share := hits / trials) <= chance:
        return 0.0
    misses = (trials - hits) * math.log2((1 - share) / (1 - chance)) if share < 1 else 0.0
    return hits * math.log2(share / chance) + misses


class _Signs:
    """What some seams show together. Each kind of sign is measured in bits."""

    def __init__(self, seams: Sequence[Seam]) -> None:
        self.seams, self.size = seams, len(seams)
        width = seams[0].before.width
        before = unpacked([seam.before.points for seam in seams], width)
        after = unpacked([seam.after.points for seam in seams], width)
        self._usual = (before[:, -1] + after[:, -1]).mean(0) / 2
        self._path = np.concatenate([before[:, HEAD : HEAD + TAIL], after[:, :HEAD]], 1)
        self._moved = sizes(np.diff(self._path, axis=1), self._usual)
        # How far a start is from the end of another episode, with which it has nothing to do.
        ends = np.roll(self._path[:, TAIL - 1], self.size // 2, 0) if seams[1:] else before[:, 0]
        self._apart = sizes(after[:, 0] - ends, self._usual)

    def jump(self, spot: Spot) -> float:
        """That this step is the largest around the seam."""
        own, others = self._moved[:, spot], np.delete(self._moved, spot, 1)
        wins = int((own > others.max(1) * 1.05).sum())
        if wins < 0.4 * self.size or own.mean() < 1.3 * others.mean(0).max():
            return 0.0
        return surprise(wins, self.size, 1 / len(Spot))

    def narrowing(self, spot: Spot) -> float:
        """That this step leads from all over the place into a small region, as many resets do."""
        spread = (sizes(self._path - self._path.mean(0), self._usual) ** 2).mean(0)
        return (
            self.size - 1.0 if self.size > 3 and 4 * spread[spot + 1] + 1e-9 < spread[spot] else 0.0
        )

    def unpaid(self, spot: Spot) -> float | None:
        """That the first or last step pays 0. None if it does not."""
        outlines = [seam.after if spot is Spot.FIRST else seam.before for seam in self.seams]
        hits = sum(one.unpaid[0 if spot is Spot.FIRST else 2] for one in outlines)
        zeros, steps = (
            sum(o.unpaid[1] for o in outlines),
            sum(max(o.steps - 2, 0) for o in outlines),
        )
        chance = (zeros + 0.5) / (steps + 1)
        if hits < 0.95 * self.size:
            return None
        return surprise(hits, self.size, chance) if chance < 0.5 else 0.0

    def running_on(self) -> float:
        """That the gap is a usual step, and shorter than the way from another episode's end."""
        gap = self._moved[:, Spot.GAP]
        wins, unequal = int((gap < self._apart).sum()), int((gap != self._apart).sum())
        is_so = wins >= 0.7 * unequal and self.is_gap_usual
        return surprise(wins, unequal, 0.5) if is_so else 0.0

    @property
    def is_gap_usual(self) -> bool:
        means = self._moved.mean(0)
        usual = max(means[Spot.THIRD_LAST], means[Spot.SECOND], 1)
        return bool(means[Spot.GAP] <= max(1.3 * usual, means.max() / 2))

    @property
    def is_smooth(self) -> bool:
        """Whether no step around the seams gets anywhere near as far as a reset would."""
        return bool(self._moved.mean(0).max() < 0.6 * self._apart.mean())

    def reset(self) -> tuple[Spot | None, float]:
        """The step that looks most like a reset."""
        spots = Spot.SECOND_LAST, Spot.LAST, Spot.FIRST
        bits, spot = max((self.jump(spot) + self.narrowing(spot), spot) for spot in spots)
        return (spot, bits) if bits >= min(4, 2 * self.size) else (None, 0.0)


def suspicion_of(seams: Sequence[Seam], openers: Sequence[Outline]) -> Suspicion | None:
    """Of seams after episodes that ended alike. `openers` are the first episodes of their envs."""
    chained = [seam for seam in seams if seam.is_chained]
    share, chance = len(chained) / len(seams), np.mean([seam.is_chance for seam in seams])
    # Where episodes of several envs are mixed, the first of each env has none before it.
    least = 0.5 if seams[0].before.column is None else 0.9
    if share >= least and share - chance >= 0.3:
        bits = surprise(len(chained), len(seams), (chance * len(seams) + 0.25) / (len(seams) + 1))
        fine = {seam.after.first for seam in chained if seam.after.is_fine and not seam.is_chance}
        return _of_chained(_Signs(chained), bits + FINE * min(len(fine), 2))
    found = _of_unchained(_Signs(seams), openers)
    return found and found._replace(is_blank=all(seam.before.is_blank for seam in seams))


def _of_chained(signs: _Signs, bits: float) -> Suspicion | None:
    spot, jump = signs.reset()
    first, last = signs.unpaid(Spot.FIRST), signs.unpaid(Spot.LAST)
    distinct = len({seam.after.first for seam in signs.seams})
    before = signs.seams[0].before
    if (spot is None and signs.is_smooth) or bits + jump + (first or 0) < ENOUGH:
        return None
    is_sure = bits + jump >= PROOF and jump >= ENOUGH and distinct >= MIN_DISTINCT
    is_sure &= before.column is not None  # Otherwise it is a guess that they are neighbours.
    found = Suspicion(ResetBug.AS_FINAL, True, distinct == 1, spot)
    if spot is Spot.FIRST or (spot is None and first):
        if first is None or before.declared == "next-step":
            return found._replace(bug=ResetBug.EARLY)
        is_sure &= first >= ENOUGH  # Where most steps pay 0, early flags look the same.
        return found._replace(bug=ResetBug.AS_TRANSITION, is_unpaid=True, is_proved=is_sure)
    # An env that ends by itself may pay 0 for that, and may move the agent anywhere as it does.
    if spot is Spot.SECOND_LAST or (last and spot and before.ending == "truncated"):
        return found._replace(bug=ResetBug.LATE, is_unpaid=spot is Spot.LAST)
    if not before.has_final:
        return found._replace(bug=ResetBug.LATE) if spot else None
    if spot is None and first is not None and distinct > 1:
        return found._replace(may_be_transition=True)
    return found._replace(is_proved=is_sure and before.ending == "truncated")


def _of_unchained(signs: _Signs, openers: Sequence[Outline]) -> Suspicion | None:
    before = signs.seams[0].before
    is_next_step = before.declared == "next-step"
    if before.has_final and not is_next_step:
        return None  # Any of the bugs would have stored one observation twice.
    spot, jump = signs.reset()
    first, last = signs.unpaid(Spot.FIRST), signs.unpaid(Spot.LAST)
    runs_on = signs.running_on()
    if not runs_on and _ends_at_the_start(signs, openers, spot):
        spot, runs_on = Spot.LAST, signs.size
    # With no sign in the observations, it must at least be new that a first step pays 0.
    is_new = not any(one.unpaid[0] for one in openers) and signs.is_gap_usual
    if spot is Spot.FIRST or (spot is None and first and not signs.is_smooth):
        if (runs_on or (first and is_new)) and runs_on + jump + (first or 0) >= ENOUGH:
            bug = ResetBug.EARLY if first is None or is_next_step else ResetBug.AS_TRANSITION
            return Suspicion(bug, False, spot=spot, is_unpaid=bool(first))
    elif spot is Spot.LAST and runs_on and runs_on + jump + (last or 0) >= ENOUGH:
        bug = ResetBug.DECLARED if is_next_step and not last else ResetBug.LATE
        return Suspicion(bug, False, spot=spot, is_unpaid=bool(last))
    elif not before.has_final and before.ending == "truncated" and (last or 0) >= ENOUGH:
        return Suspicion(ResetBug.LATE, False, is_unpaid=True)
    return None


def _ends_at_the_start(signs: _Signs, openers: Sequence[Outline], spot: Spot | None) -> bool:
    """Whether all end in a fixed start, which only the first episode of each env begins with."""
    ends = {seam.before.last for seam in signs.seams}
    if len(ends) > 1 or spot is not Spot.LAST or not signs.is_gap_usual:
        return False
    varies = len({seam.after.first for seam in signs.seams}) > 1 or signs.jump(Spot.LAST) > 0
    return varies and 2 * sum(one.first in ends for one in openers) > len(openers)
