"""Resets in the middle of an episode, whose done flags were lost."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from epviz.checks.resets.outlines import Outline, sizes, unpacked

MIN_LEAPS = 4


class Merging(NamedTuple):
    """Why the leaps in some episodes look like resets: a `period`, or else where they land."""

    leaps: int
    period: int | None = None


def merging_of(leaping: Sequence[Outline], others: Sequence[Outline]) -> Merging | None:
    """`leaping` are episodes that have leaps, and `others` any episodes of the same run."""
    total = sum(len(one.leaps.env_ts) for one in leaping)
    ended = [one.steps for one in leaping if one.ending]
    if total < MIN_LEAPS or (len(ended) > 1 and max(Counter(ended).values()) > len(ended) / 2):
        return None  # A time limit runs on through the leaps. A reset would have restarted it.
    width = leaping[0].width
    usual = unpacked([one.points for one in leaping], width)[:, -1].mean(0)
    points = np.frombuffer(b"".join(one.leaps.points for one in leaping), np.float32)
    before, after = points.reshape(-1, 2, width).astype(float).transpose(1, 0, 2)
    # A reset changes most numbers, and not only a clock or a contact.
    moving = usual > 0
    if not moving.any() or np.median(np.abs(after - before).mean(0)[moving] / usual[moving]) < 1.2:
        return None
    gaps = Counter(b - a for one in leaping for a, b in pairwise((0, *one.leaps.env_ts)))
    period, times = gaps.most_common(1)[0]
    longest = max((one.steps for one in others if one.ending and not one.leaps.env_ts), default=0)
    is_limited = any(one.ending == "truncated" for one in others)
    if times >= max(MIN_LEAPS, total / 3) and period >= max(longest, 8) and not is_limited:
        return Merging(total, period)
    home = np.median(after, 0)
    near, spread = sizes(after - home, usual), sizes(before - np.median(before, 0), usual)
    if 2.5 * np.median(near) >= np.median(spread):
        return None
    if begun := [one.points for one in others if one.rows[0] or one.column is None]:
        starts = sizes(unpacked(begun, width)[:, 0] - home, usual)
        if 2 * np.median(starts) > np.median(sizes(before - home, usual)):
            return None  # The leaps lead to another place than the one where episodes start.
    return Merging(total)
