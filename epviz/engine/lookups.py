"""Reading rows of a column, with fill values and one-hot vectors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from epviz.engine import leaves
from epviz.engine.index_rules import OUTSIDE, Positions
from epviz.engine.spaces import empty_batch, map_space, map_with_space, shape_and_dtype
from epviz.engine.values import device_in, map_leaves


class ColumnLike(Protocol):
    """A column, or something that reads and writes like one."""

    @property
    def packed(self) -> bool: ...
    def __len__(self) -> int: ...
    def item(self, row: int) -> Any: ...
    def read(self, start: int, stop: int) -> Any: ...
    def take(self, rows: NDArray[np.intp]) -> Any: ...
    def assign(self, rows: Sequence[int], values: Sequence[Any]) -> None: ...


def shift(positions: Positions, by: int) -> Positions:
    """Moves positions along, and leaves `OUTSIDE` as it is."""
    if not by:
        return positions
    if isinstance(positions, range):
        return range(positions.start + by, positions.stop + by)
    if isinstance(positions, int):
        return positions if positions == OUTSIDE else positions + by
    return np.where(positions == OUTSIDE, OUTSIDE, positions + by)


def read(source: ColumnLike, rows: Positions, space: Any, fill: Any, one_hot: bool) -> Any:
    """The values on `rows`, and `fill` for each `OUTSIDE`: one value, a list or a batch."""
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
