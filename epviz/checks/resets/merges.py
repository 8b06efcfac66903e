"""Resets in the middle of an episode, whose done flags were lost."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from epviz.checks.resets.outlines import Outline, sizes, unpacked

MIN_LEAPS, MIN_PERIOD = 4, 8


class Merging(NamedTuple):
    """Why the leaps in some episodes look like resets: a `period`, or else where they land."""

    leaps: int
    period: int | None
    outlines: Sequence[Outline]


def merging_of(leaping: Sequence[Outline], others: Sequence[Outline]) -> Merging | None:
    """`leaping` are episodes that have leaps, and `others` any episodes of the same run."""
    if not leaping:
        return None
    limit, times = _commonest(one.steps for one in others if one.ending == "truncated")
    if overdue := [one for one in leaping if times > 1 and _runs_over(one, limit)]:
        return Merging(len(overdue), limit, overdue)
    total = sum(len(one.leaps.env_ts) for one in leaping)
    ended = [one.steps for one in leaping if one.ending]
    if total < MIN_LEAPS or (len(ended) > 1 and _commonest(ended)[1] > len(ended) / 2):
        return None  # A time limit runs on through the leaps. A reset would have restarted it.
    width = leaping[0].width
    usual = unpacked([one.points for one in leaping], width)[:, -1].mean(0)
    points = np.frombuffer(b"".join(one.leaps.points for one in leaping), np.float32)
    before, after = points.reshape(-1, 2, width).astype(float).transpose(1, 0, 2)
    # A reset changes most numbers, and not only a clock or a contact.
    moving = usual > 0
    if not moving.any() or np.median(np.abs(after - before).mean(0)[moving] / usual[moving]) < 1.2:
        return None
    period, repeats = _commonest(
        b - a for one in leaping for a, b in pairwise((0, *one.leaps.env_ts))
    )
    is_periodic = repeats >= max(MIN_LEAPS, total / 3) and period >= MIN_PERIOD
    if is_periodic and not times and np.ptp(before, axis=0).any():
        return Merging(total, period, leaping)
    home = np.median(after, 0)
    near, spread = sizes(after - home, usual), sizes(before - np.median(before, 0), usual)
    if 2.5 * np.median(near) >= np.median(spread):
        return None
    if begun := [one.points for one in others if one.rows[0] or one.column is None]:
        starts = sizes(unpacked(begun, width)[:, 0] - home, usual)
        if 2 * np.median(starts) > np.median(sizes(before - home, usual)):
            return None  # The leaps lead to another place than the one where episodes start.
    return Merging(total, None, leaping)


def _commonest(numbers: Iterable[int]) -> tuple[int, int]:
    return max(Counter(numbers).items(), key=lambda pair: (pair[1], -pair[0]), default=(0, 0))


def _runs_over(outline: Outline, limit: int) -> bool:
    """Whether it leaps just where others are truncated. A stored reset step comes one later."""
    is_whole = outline.steps % limit == 0 or (outline.steps + 1) % (limit + 1) == 0
    is_there = not {limit, limit + 1}.isdisjoint(outline.leaps.env_ts)
    return limit >= MIN_PERIOD and outline.ending == "truncated" and is_whole and is_there


def is_one_path(singles: Sequence[tuple[Outline, Outline]]) -> bool:
    """Whether one-step episodes lie as close to the next as the steps of a longer one would."""
    width = singles[0][0].width
    own, following = (
        unpacked([o.points for o in side], width)[:, 0] for side in zip(*singles, strict=True)
    )
    spread = own.std(0)
    apart = sizes(following - np.roll(own, len(own) // 2, 0), spread)
    return bool(2 * sizes(following - own, spread).mean() < apart.mean())
