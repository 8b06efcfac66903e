"""`InfiniteLookbackBuffer`: a sequence whose first entries are lookback."""

from __future__ import annotations

import builtins
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from epviz.engine import leaves, lookups
from epviz.engine.columns import Column, Rows, column_of
from epviz.engine.leaves import Device
from epviz.engine.lookups import ColumnLike, Indices
from epviz.engine.rllib_layout.space_dicts import portable_space, space_from_dict
from epviz.engine.spaces import map_space
from epviz.engine.values import device_in, freeze, leaves_of, map_leaves, same


class InfiniteLookbackBuffer:
    """A list, or once finalized a batch of arrays, whose first `lookback` entries precede index 0.

    Values are copied when they go in, and arrays come out read-only: use `set` to change them.

    >>> buffer = InfiniteLookbackBuffer([7, 8, 9, 10], lookback=1)
    >>> buffer[0], buffer[-1], buffer.get(-1, neg_index_as_lookback=True)
    (8, 10, 7)
    >>> buffer.get(slice(-3, 1), neg_index_as_lookback=True, fill=0)
    [0, 0, 7, 8]
    """

    def __init__(self, data: Any = None, lookback: int = 0, space: Any = None) -> None:
        if lookback < 0:
            raise ValueError(f"Expected a lookback of 0 or more, got {lookback}.")
        self._column: Column = Rows() if data is None else column_of(data)
        self.lookback = min(lookback, len(self._column))
        self.space = space

    def _rows(self) -> tuple[ColumnLike, int, int]:
        """Where the entries are: a column, the row of the oldest one, and their number."""
        return self._column, 0, len(self._column)

    def _own_column(self) -> Column:
        """The column, for changes of its length."""
        return self._column

    def _accept(self, values: list[Any], devices: set[Device]) -> None:
        """Raises if these values may not be written."""

    @property
    def data(self) -> Any:
        """All entries, lookback included: a new list, or read-only arrays."""
        source, first, size = self._rows()
        return lookups.protected(source.read(first, first + size), source.packed)

    @data.setter
    def data(self, data: Any) -> None:
        self._own_column()
        self._column = column_of(data)

    @property
    def finalized(self) -> bool:
        """Whether the entries are stacked into arrays or tensors."""
        return self._rows()[0].packed

    @property
    def space_struct(self) -> Any:
        """The space as nested dicts and tuples of its leaf spaces."""
        return map_space(lambda leaf: leaf, self.space)

    def get(
        self,
        indices: Indices = None,
        *,
        neg_index_as_lookback: bool = False,
        fill: Any = None,
        one_hot_discrete: bool = False,
        _ignore_last_ts: bool = False,
        _add_last_ts_value: Any = None,
    ) -> Any:
        """One entry for an int; a list (a batch, if finalized) for a list, a slice or None.

        Negative indices count from the end, or with `neg_index_as_lookback` back from index 0.
        `fill` stands in beyond the data. The last two arguments let RLlib's own episodes use this
        class: they hide the last entry, and add one.
        """
        source, first, size = self._rows()
        size = max(size - _ignore_last_ts, 0)
        if _add_last_ts_value is not None and indices is not None:
            source = column_of(source.read(first, first + size))
            source.append(freeze(_add_last_ts_value))
            first, size = 0, size + 1
        at = lookups.resolve(indices, size, self.lookback, neg_index_as_lookback, fill is not None)
        return lookups.read(source, lookups.shift(at, first), self.space, fill, one_hot_discrete)

    def set(
        self, new_data: Any, *, at_indices: Indices = None, neg_index_as_lookback: bool = False
    ) -> None:
        """Overwrites the entries that `get` returns for the same indices."""
        rows, values = self._plan_set(new_data, at_indices, neg_index_as_lookback, set())
        self._write(rows, values)

    def _plan_set(
        self, new_data: Any, at_indices: Indices, as_lookback: bool, devices: builtins.set[Device]
    ) -> tuple[list[int], list[Any]]:
        source, first, size = self._rows()
        at = lookups.resolve(at_indices, size, self.lookback, as_lookback, padded=False)
        rows = (lookups.as_array(at) + first).tolist()
        if isinstance(at, int):
            values = [freeze(new_data, devices)]
        else:
            values = column_of(_as_sequence(new_data, source.packed), devices).rows()
        if len(values) != len(rows):
            raise IndexError(
                f"Expected {len(rows)} new values for the indices {at_indices}, got {len(values)}."
            )
        self._accept(values, devices)
        return rows, values

    def _write(self, rows: list[int], values: list[Any]) -> None:
        self._rows()[0].assign(rows, values)

    def append(self, item: Any) -> None:
        """Appends a copy of one entry."""
        self._own_column().append(freeze(item))

    def extend(self, items: Any) -> None:
        """Appends a list of entries, or a batch of them."""
        column = self._own_column()
        column.join(column_of(_as_sequence(items, column.packed)))

    def concat(self, other: InfiniteLookbackBuffer) -> None:
        """Appends the entries of `other`, without its lookback."""
        self.extend(other.get())

    def pop(self, index: int = -1) -> None:
        """Removes an entry. As in RLlib, `index` is a position in `data`, lookback included."""
        column = self._own_column()
        if not -len(column) <= index < len(column):
            raise IndexError(f"Cannot pop position {index} of {len(column)} entries.")
        index %= len(column)
        self._column = column.window(0, index)
        self._column.join(column, index + 1)

    def finalize(self) -> None:
        """Stacks the entries into an array a leaf. Tensors stay tensors."""
        if not self.finalized:
            column = self._own_column()
            self._column = column.pack(device_in(column.rows()[:1]))

    def len_incl_lookback(self) -> int:
        """The number of all entries. `len` leaves the lookback out."""
        return self._rows()[2]

    def get_state(self) -> dict[str, Any]:
        """Plain data in RLlib's layout."""
        return {
            "data": self.data,
            "lookback": self.lookback,
            "finalized": self.finalized,
            "space": portable_space(self.space),
        }

    @staticmethod
    def from_state(state: Mapping[str, Any]) -> InfiniteLookbackBuffer:
        """Rebuilds a buffer from `get_state`, ours or RLlib's."""
        buffer = InfiniteLookbackBuffer(
            _as_sequence(state["data"], state["finalized"]),
            state["lookback"],
            space_from_dict(state["space"] or None),
        )
        if state["finalized"]:
            buffer.finalize()
        return buffer

    def __reduce__(self) -> tuple[Any, ...]:
        return InfiniteLookbackBuffer, (self.data, self.lookback, self.space)

    def __len__(self) -> int:
        return max(self.len_incl_lookback() - self.lookback, 0)

    def __iter__(self) -> Iterator[Any]:
        return (self.get(index) for index in range(len(self)))

    def __getitem__(self, item: Indices) -> Any:
        return self.get(item)

    def __setitem__(self, key: Indices, value: Any) -> None:
        self.set(value, at_indices=key)

    def __add__(self, other: Any) -> InfiniteLookbackBuffer:
        """A new buffer, with a list or a buffer appended, or a number added to each number."""
        if self.finalized:
            raise RuntimeError("Cannot add to a finalized buffer. Use `extend`.")
        if isinstance(other, int | float | complex):
            data = [x + other if isinstance(x, int | float | complex) else x for x in self.data]
        else:
            data = self.data + list(other)
        return InfiniteLookbackBuffer(data, self.lookback, self.space)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, InfiniteLookbackBuffer)
            and (self.lookback, self.finalized) == (other.lookback, other.finalized)
            and self.space == other.space
            and same(map_leaves(leaves.to_host, self.data), map_leaves(leaves.to_host, other.data))
        )

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        past = self.get(slice(-self.lookback, 0), neg_index_as_lookback=True)
        return f"InfiniteLookbackBuffer(lookback={past}, entries={self.get()})"


def column_from(data: Any, devices: set[Device]) -> Column:
    """A private column from a buffer (ours or RLlib's), a list or a batch."""
    if hasattr(data, "lookback"):
        data = data.data
    return column_of(_as_sequence(data, packed=True), devices)


def _as_sequence(data: Any, packed: bool) -> Any:
    """A list of values or a batch. A tuple of arrays is a batch only for a packed column."""
    if isinstance(data, list | dict) or leaves.is_array(data):
        return data
    if isinstance(data, tuple):
        found = [leaves.is_array(leaf) and leaf.ndim > 0 for leaf in leaves_of(data)]
        return data if packed and found and all(found) else list(data)
    return list(data) if isinstance(data, Iterable) and not isinstance(data, str) else data
