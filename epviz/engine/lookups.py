"""RLlib's indexing: from ints, lists and slices to positions, and on to values, filled or one-hot.

Position 0 is the oldest lookback entry, and index 0 is position `lookback`. A negative index counts
from the end, or with `as_lookback` backwards from index 0.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from epviz.engine import leaves
from epviz.engine.spaces import empty_batch, map_space, map_with_space, shape_and_dtype
from epviz.engine.values import device_in, map_leaves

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
        return range(lookback if lookback < size else size, size)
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


def shift(positions: Positions, by: int) -> Positions:
    """Moves positions along, and leaves `OUTSIDE` as it is."""
    if not by:
        return positions
    if isinstance(positions, range):
        return range(positions.start + by, positions.stop + by)
    if isinstance(positions, int):
        return positions if positions == OUTSIDE else positions + by
    return np.where(positions == OUTSIDE, OUTSIDE, positions + by)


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
    if step == 1 and 0 <= start <= stop <= size:
        return range(start, stop)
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
    return start, stop if stop > start else start


def split_bounds(at: Any, length: int) -> list[int]:
    """The edges of the chunks that cuts at the steps `at` leave, from 0 to `length`."""
    cuts = [operator.index(t) for t in (at if np.ndim(at) else [at])]
    edges = [0, *cuts, length]
    if edges != sorted(edges):
        raise ValueError(f"Expected rising cut points between 0 and {length}, got {cuts}.")
    return edges


class ColumnLike(Protocol):
    """A column, or something that reads and writes like one."""

    @property
    def packed(self) -> bool: ...
    def __len__(self) -> int: ...
    def item(self, row: int) -> Any: ...
    def read(self, start: int, stop: int) -> Any: ...
    def take(self, rows: NDArray[np.intp]) -> Any: ...
    def assign(self, rows: Sequence[int], values: Sequence[Any]) -> None: ...


def read(source: ColumnLike, rows: Positions, space: Any, fill: Any, one_hot: bool) -> Any:
    """The values on `rows`, and `fill` for each `OUTSIDE`: one value, a list or a batch."""
    if isinstance(rows, range) and rows and not one_hot:
        values = source.read(rows.start, rows.stop)
        return protected(values, True) if source.packed else values
    if one_hot and space is None:
        raise ValueError(
            "Cannot one-hot without a space. Give the episode its observation_space or "
            "action_space."
        )
    if isinstance(rows, int):
        if rows == OUTSIDE:
            return _fill_value(source, space, fill, one_hot)
        value = source.item(rows)
        return map_with_space(_one_hot, value, space) if one_hot else value
    if isinstance(rows, range):
        values, present = protected(source.read(rows.start, rows.stop), source.packed), None
    else:
        present = np.flatnonzero(rows != OUTSIDE)
        values = source.take(rows[present])

    if source.packed:
        if space is not None and not len(source):
            values = empty_batch(space, device_in(values))
        if one_hot:
            values = map_with_space(_one_hot, values, space)
        if present is None or len(present) == len(rows):
            return values
        return map_with_space(
            lambda leaf, part: _spread(leaf, present, len(rows), _cast(fill, part, one_hot)),
            values,
            space,
        )
    if one_hot:
        values = [map_with_space(_one_hot, value, space) for value in values]
    if present is None or len(present) == len(rows):
        return values
    found = iter(values)
    return [
        _fill_value(source, space, fill, one_hot) if row == OUTSIDE else next(found) for row in rows
    ]


def protected(values: Any, packed: bool) -> Any:
    """Rows that are safe to hand out. A view of an array is read-only, but a tensor's cannot be."""
    if not packed or type(values) is np.ndarray:
        return values
    return map_leaves(lambda leaf: leaf.clone() if leaves.is_tensor(leaf) else leaf, values)


def _one_hot(leaf: Any, space: Any) -> Any:
    if isinstance(space, spaces.Discrete):
        return leaves.one_hot(leaf, np.asarray(space.n), np.asarray(space.start))
    if isinstance(space, spaces.MultiDiscrete):
        return leaves.one_hot(leaf, space.nvec, space.start)
    return leaf


def _cast(fill: Any, space: Any, one_hot: bool) -> Any:
    """As in RLlib, a space decides the dtype of the fill."""
    layout = shape_and_dtype(space, one_hot)
    if layout is None or np.ndim(fill) or isinstance(fill, str) or leaves.is_tensor(fill):
        return fill
    return np.asarray(fill).astype(layout[1]).item()


def _fill_value(source: ColumnLike, space: Any, fill: Any, one_hot: bool) -> Any:
    """One row of `fill`, shaped by the space, and on the device if the column is."""
    sample = source.item(len(source) - 1) if len(source) else None
    if sample is None and source.packed:
        batch = empty_batch(space, device_in(source.read(0, 0)))
        sample = map_leaves(lambda leaf: leaves.full(leaf, (1,), 0)[0], batch)
    if not isinstance(fill, dict) and device_in(sample) is not None:

        def like(leaf: Any, part: Any) -> Any:
            if not leaves.is_tensor(leaf):
                return _full(part, fill, one_hot)
            leaf = _one_hot(leaf, part) if one_hot else leaf
            return leaves.full(leaf[None], (), _cast(fill, part, one_hot))

        return map_with_space(like, sample, space)
    return map_space(lambda part: _full(part, fill, one_hot), space)


def _full(space: Any, fill: Any, one_hot: bool) -> Any:
    layout = shape_and_dtype(space, one_hot)
    if layout is None or isinstance(fill, str):
        return fill
    return np.full(layout[0], _cast(fill, space, one_hot), layout[1])


def _spread(leaf: Any, present: NDArray[np.intp], size: int, fill: Any) -> Any:
    out = leaves.full(leaf, (size,), fill)
    leaves.put(out, present, leaf)
    return out
