"""Sorted absolute env steps, always on the host.

Stamps are `array.array`s: appending is as quick as for a list, and `bisect` searches them. A numpy
view of one blocks further appends for as long as it lives, so no view leaves this module.
"""

from __future__ import annotations

from array import array
from bisect import bisect_right
from collections.abc import Callable
from operator import lt
from struct import Struct
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

Stamps: TypeAlias = "array[int]"

_FEW = 48  # Up to so many, a loop is quicker than calling numpy.

empty: Callable[[], Stamps] = array("q").__copy__
"""New stamps. Each track makes four, and a copy is quicker than the constructor."""

single: Callable[[int], bytes] = Struct("q").pack
"""One env step for `frombytes`, which adds it to many stamps in half the time of `append`."""


def from_array(values: ArrayLike) -> Stamps:
    return array("q", np.asarray(values, dtype=np.int64).tobytes())


def shifted(stamps: Stamps, by: int) -> Stamps:
    if len(stamps) <= _FEW:
        return array("q", [env_t + by for env_t in stamps])
    return array("q", (np.frombuffer(stamps, np.int64) + by).tobytes())


def to_array(stamps: Stamps) -> NDArray[np.int64]:
    """A numpy copy."""
    return np.frombuffer(stamps, dtype=np.int64).copy()


def rise(stamps: Stamps) -> bool:
    if len(stamps) <= _FEW:
        return all(map(lt, stamps, stamps[1:]))
    times = np.frombuffer(stamps, dtype=np.int64)
    return not np.count_nonzero(times[1:] <= times[:-1])


def count_by(stamps: Stamps, env_t: int) -> int:
    """How many lie at or before an env step. Stamps with no gap need no search."""
    size = len(stamps)
    if not size or env_t >= (last := stamps[-1]):
        return size
    if env_t < (first := stamps[0]):
        return 0
    return env_t - first + 1 if last - first == size - 1 else bisect_right(stamps, env_t)


def search(
    stamps: Stamps, edges: ArrayLike, side: Literal["left", "right"] = "left"
) -> NDArray[np.intp]:
    """`bisect` for many edges at once."""
    return np.frombuffer(stamps, np.int64).searchsorted(np.asarray(edges), side)


def rows_up_to(times: Stamps, env_t: int, start: int) -> list[int]:
    """The rows from `start` on that are at or before `env_t`. These times need not be sorted."""
    found = np.flatnonzero(np.frombuffer(times, dtype=np.int64)[start:] <= env_t) + start
    return list(found.tolist())


def find(stamps: Stamps, env_ts: NDArray[np.int64]) -> NDArray[np.intp]:
    """The row of each of `env_ts`, or -1 where there is no such stamp."""
    rows = search(stamps, env_ts)
    return np.where(search(stamps, env_ts, "right") > rows, rows, -1)
