"""RLlib's index rules: from ints, lists and slices to positions in a sequence with lookback.

Position 0 is the oldest lookback entry, and index 0 is position `lookback`. A negative index counts
from the end, or with `as_lookback` backwards from index 0.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Indices: TypeAlias = int | np.integer[Any] | slice | Sequence[int] | NDArray[Any] | None
Positions: TypeAlias = int | range | NDArray[np.intp]

OUTSIDE = -1


def resolve(
    indices: Indices, size: int, lookback: int, as_lookback: bool, padded: bool
) -> Positions:
    """One position, a range of step 1 within `size`, or an array of positions.

    With `padded`, whatever lies outside is `OUTSIDE`. Without it, slices are clipped and ints
    raise IndexError.
    """
    if indices is None:
        return range(min(lookback, size), size)
    if isinstance(indices, slice):
        return _resolve_slice(indices, size, lookback, as_lookback, padded)
    if isinstance(indices, list | tuple | range) or getattr(indices, "ndim", 0) > 0:
        found = [_resolve_int(i, size, lookback, as_lookback, padded) for i in indices]  # type: ignore[union-attr]
        return np.array(found, np.intp)
    return _resolve_int(indices, size, lookback, as_lookback, padded)


def as_array(positions: Positions) -> NDArray[np.intp]:
    if isinstance(positions, range):
        return np.arange(positions.start, positions.stop)
    return np.atleast_1d(positions)


def _position(index: Any, size: int, lookback: int, as_lookback: bool) -> int:
    try:
        whole = operator.index(index)
    except TypeError:
        raise TypeError(
            f"Expected an int, a list of ints or a slice as indices, got {index!r}."
        ) from None
    return lookback + whole if whole >= 0 or as_lookback else size + whole


def _resolve_int(index: Any, size: int, lookback: int, as_lookback: bool, padded: bool) -> int:
    position = _position(index, size, lookback, as_lookback)
    if 0 <= position < size:
        return position
    if padded:
        return OUTSIDE
    raise IndexError(
        f"Index {index} is out of range: there are {max(size - lookback, 0)} entries and a "
        f"lookback of {lookback}."
    )


def _resolve_slice(
    indices: slice, size: int, lookback: int, as_lookback: bool, padded: bool
) -> Positions:
    step = 1 if indices.step is None else operator.index(indices.step)
    if step == 0:
        raise ValueError("A slice's step cannot be 0.")
    start, stop = (lookback, size) if step > 0 else (size - 1, lookback - 1)
    if indices.start is not None:
        start = _position(indices.start, size, lookback, as_lookback)
    if indices.stop is not None:
        stop = _position(indices.stop, size, lookback, as_lookback)
    if not padded or (step == 1 and start >= 0 and stop <= size):
        low, high = (0, size) if step > 0 else (-1, size - 1)
        start, stop = min(max(start, low), high), min(max(stop, low), high)
        return range(start, max(start, stop)) if step == 1 else np.arange(start, stop, step)
    positions = np.arange(start, stop, step)
    positions[(positions < 0) | (positions >= size)] = OUTSIDE
    return positions


def slice_bounds(item: Any, length: int) -> tuple[int, int]:
    """The start and stop of an episode slice, clipped as for a list."""
    if not isinstance(item, slice):
        raise NotImplementedError(
            f"Episodes take slices such as episode[2:5], got {item!r}. Read single steps with "
            "the getters."
        )
    if item.step not in (None, 1):
        raise NotImplementedError(
            f"An episode slice cannot leave steps out: expected a step of 1, got {item.step}."
        )
    start, stop, _ = item.indices(length)
    return start, max(start, stop)


def split_bounds(at: Any, length: int) -> list[int]:
    """The edges of the chunks that cuts at the steps `at` leave, from 0 to `length`."""
    cuts = [operator.index(t) for t in (at if np.ndim(at) else [at])]
    edges = [0, *cuts, length]
    if edges != sorted(edges):
        raise ValueError(f"Expected rising cut points between 0 and {length}, got {cuts}.")
    return edges
