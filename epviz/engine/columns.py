"""Payload columns: a value a row, as a list (`Rows`) or as an array a leaf (`Packed`).

Both offer the same methods. Rows are plain positions from 0; values that go in must be frozen.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
import tree
from numpy import ndarray
from numpy.typing import NDArray

from epviz.engine import leaves
from epviz.engine.leaves import Array, Device
from epviz.engine.values import ATOMS, NUMBERS, freeze, map_leaves, rebuild, thaw

_NO_CONTAINERS = ATOMS | {ndarray}
_SMALL_BYTES = 1 << 22


class Rows(list[Any]):
    """A column that is still a list. Windows copy the pointers and share the frozen values."""

    packed = False
    _plain = False  # It is known that no row is a container, so none needs thawing.
    # So many rows were stacked into this array, if they could be. Only `assign` changes a row.
    _stacked: tuple[int, NDArray[Any] | None] = 0, None

    def __getstate__(self) -> None:
        """What it has worked out about its rows is not stored."""

    @staticmethod
    def over(array: NDArray[Any], as_python: bool) -> Rows:
        """The rows of a read-only array of numbers, which then need no stacking."""
        rows = Rows(array.tolist() if as_python else array)
        rows._stacked, rows._plain = (len(rows), array), True
        return rows

    @staticmethod
    def of(values: Iterable[Any] = ()) -> Rows:
        """A column that keeps track of whether it holds containers, so reading it is only a copy.

        Change it by the methods below, and not by the list's.
        """
        rows = Rows(values)
        rows._plain = not rows or _NO_CONTAINERS.issuperset(map(type, rows))
        return rows

    def admit(self, value: Any, devices: set[Device]) -> Any:
        """Freezes a value that is about to be pushed."""
        if type(value) not in _NO_CONTAINERS:
            self._plain = False
        return freeze(value, devices)

    push = list.append
    """A quicker `append` for what `admit` gave, and for `ATOMS`."""

    def append(self, value: Any) -> None:
        if type(value) not in _NO_CONTAINERS:
            self._plain = False
        self.push(value)

    def item(self, row: int) -> Any:
        return self[row] if self._plain else thaw(self[row])

    def read(self, start: int, stop: int) -> list[Any]:
        rows = self[start:stop]
        plain = self._plain or _NO_CONTAINERS.issuperset(map(type, rows))
        return rows if plain else list(map(thaw, rows))

    def array(self, start: int, stop: int) -> NDArray[Any] | None:
        """The rows that there are in a range, if they are numbers, or small arrays of one kind.

        Rows that are all alike are stacked once. They are frozen, so that array holds until a row
        is added or assigned.
        """
        part = slice(start, stop if stop > 0 else 0)
        known, stacked = self._stacked
        if known != len(self):
            self._stacked = _, stacked = len(self), _stack_alike(self)
        if stacked is not None:
            return stacked[part]
        rows = self[part]
        mixed = leaves.stack(rows, None) if rows and NUMBERS.issuperset(map(type, rows)) else None
        return None if leaves.is_object(mixed) else mixed

    def take(self, rows: NDArray[np.intp]) -> list[Any]:
        return [thaw(self[row]) for row in rows.tolist()]

    def rows(self) -> list[Any]:
        return self

    def window(self, start: int, stop: int) -> Rows:
        window = Rows(self[start:stop])
        if self._plain:
            window._plain = True
        known, stacked = self._stacked
        if stacked is not None and known == len(self):
            window._stacked = len(window), stacked[start:stop]
        return window

    def compact(self) -> Rows:
        """The same rows as copies, since some may be views of a large array."""
        return Rows.of(map(freeze, self))

    def join(self, other: Column, start: int = 0) -> None:
        """Appends the rows of `other` from `start` on."""
        rows = other.rows()[start:]
        if self._plain and not (type(other) is Rows and other._plain):
            self._plain = _NO_CONTAINERS.issuperset(map(type, rows))
        self.extend(rows)

    def assign(self, rows: Sequence[int], values: Sequence[Any]) -> None:
        self._stacked = 0, None
        for row, value in zip(rows, values, strict=True):
            self._plain &= type(value) in _NO_CONTAINERS
            self[row] = value

    def segment_sums(self, bounds: NDArray[np.intp]) -> Rows:
        """Row k is the sum of the rows from `bounds[k]` up to `bounds[k + 1]`."""
        spans = pairwise(bounds.tolist())
        return Rows(add_up(self[start:stop], self.unpaid()) for start, stop in spans)

    def unpaid(self) -> Any:
        """The reward of a transition with no events: 0, in the shape of the others."""
        return leaves.full(self[0][None], (), 0) if self and np.ndim(self[0]) else 0.0

    def pack(self, device: Device) -> Packed:
        known, stacked = self._stacked
        if device is not None or stacked is None or not 0 < known == len(self):
            return Packed.from_rows(self, device)
        packed = Packed.from_batch(stacked, None)
        packed._store.shared = True
        return packed


def add_up(rewards: Sequence[Any], unpaid: Any = 0.0) -> Any:
    """The sum of a few reward events, in order. A lone event keeps its type."""
    if len(rewards) <= 1:
        return rewards[0] if len(rewards) else unpaid
    return sum(map(leaves.widen, rewards))


class _Store:
    """Arrays that windows share. Rows below `used` are never overwritten while `shared`."""

    __slots__ = ("leaves", "shared", "structure", "used")

    def __init__(self, structure: Any, arrays: list[Array], used: int) -> None:
        self.structure = structure  # The values' nesting with None for each leaf.
        self.leaves = arrays
        self.used = used
        self.shared = False


class Packed:
    """A column as an array a leaf, in numpy (`device` None) or torch. Windows are views."""

    __slots__ = ("_start", "_stop", "_store", "device")
    packed = True

    def __init__(self, store: _Store, start: int, stop: int, device: Device) -> None:
        self._store, self._start, self._stop, self.device = store, start, stop, device

    @staticmethod
    def from_rows(rows: Sequence[Any], device: Device) -> Packed:
        if not rows:
            return Packed.from_batch(leaves.move(np.zeros(0), device), device)
        # A list of numbers is one vector, as in RLlib; further down, lists are structure.
        stack = _stack_leaf if isinstance(rows[0], list) else _stack
        return Packed.from_batch(stack(rows, device), device)

    @staticmethod
    def from_batch(batch: Any, device: Device) -> Packed:
        """Adopts arrays of equal length, possibly nested, that nobody else will write to."""
        if isinstance(batch, (dict, tuple, list)):
            structure, arrays = map_leaves(lambda _: None, batch), tree.flatten(batch)
        else:
            structure, arrays = None, [batch]
        return Packed(_Store(structure, arrays, len(arrays[0])), 0, len(arrays[0]), device)

    def __len__(self) -> int:
        return self._stop - self._start

    def _nest(self, arrays: list[Any]) -> Any:
        structure = self._store.structure
        return arrays[0] if structure is None else _filled(structure, iter(arrays))

    def _views(self) -> list[Array]:
        return [leaf[self._start : self._stop] for leaf in self._store.leaves]

    def item(self, row: int) -> Any:
        """One row, as a copy."""
        at, store = self._start + row, self._store
        if store.structure is None:
            return _detach(store.leaves[0], at)
        return self._nest([_detach(leaf, at) for leaf in store.leaves])

    def read(self, start: int, stop: int) -> Any:
        """A range of rows, as a read-only view."""
        store, start, stop = self._store, self._start + start, self._start + stop
        store.shared = True
        if store.structure is not None:
            return self._nest([leaves.read_only(leaf[start:stop]) for leaf in store.leaves])
        rows = store.leaves[0][start:stop]
        if isinstance(rows, ndarray):
            rows.setflags(False)  # type: ignore[call-arg]  # As in `read_only`, less a call.
        return rows

    def array(self, start: int, stop: int) -> NDArray[Any] | None:
        """The rows that there are in a range, as a read-only view, if they are one numpy array."""
        store, first = self._store, self._start
        if store.structure is not None or self.device is not None:
            return None
        store.shared, stop = True, first + stop if stop > 0 else first
        rows: NDArray[Any] = store.leaves[0][
            first + start : stop if stop < self._stop else self._stop
        ]
        rows.setflags(False)  # type: ignore[call-arg]
        return rows

    def take(self, rows: NDArray[np.intp]) -> Any:
        """The given rows, as a copy."""
        rows = rows + self._start if self._start else rows
        return self._nest([leaves.take(leaf, rows) for leaf in self._store.leaves])

    def rows(self) -> list[Any]:
        self._store.shared = True
        views = map(leaves.read_only, self._views())
        return [self._nest(list(row)) for row in zip(*views, strict=True)]

    def window(self, start: int, stop: int) -> Packed:
        self._store.shared = True
        if not start <= stop <= self._stop - self._start:
            start = min(start, len(self))
            stop = max(start, min(stop, len(self)))
        return Packed(self._store, self._start + start, self._start + stop, self.device)

    def compact(self) -> Packed:
        """The same rows in arrays of their own, so that the rest of the store can be freed."""
        arrays = [leaves.clone(view) for view in self._views()]
        return Packed(_Store(self._store.structure, arrays, len(self)), 0, len(self), self.device)

    def append(self, value: Any) -> None:
        self.join(Packed.from_rows([value], self.device))

    push = append
    admit = staticmethod(freeze)

    def join(self, other: Column, start: int = 0) -> None:
        """Appends the rows of `other` from `start` on, in amortised time for those rows alone."""
        if not isinstance(other, Packed) or other.device != self.device:
            if len(other) <= start:
                return
            other, start = other.window(start, len(other)).pack(self.device), 0
        store, stop, count = self._store, self._stop, other._stop - other._start - start
        if count <= 0:
            return
        if other._store is store and other._start + start == stop:
            self._stop = other._stop  # Neighbouring windows rejoin without a copy.
        elif self._start == stop:
            self._become(other.window(start, len(other)))
        elif (incoming := self._fit(other, start)) is None:
            self._become(Packed.from_rows(self.rows() + other.rows()[start:], self.device))
        else:
            if stop != store.used or stop + count > len(store.leaves[0]):
                store, stop = self._grow(2 * (len(self) + count)), self._stop
            for at, leaf in enumerate(store.leaves):
                leaf[stop : stop + count] = incoming[at]
            store.used = self._stop = stop + count

    def _fit(self, other: Packed, start: int) -> list[Array] | None:
        """The leaves of `other`, if they can be written into this store without loss."""
        store = self._store
        if store.structure != other._store.structure:
            whole_rows = store.structure is None and leaves.is_object(store.leaves[0])
            return [leaves.objects(other.rows()[start:])] if whole_rows else None
        fitted, sources = [], other._store.leaves
        for at, leaf in enumerate(store.leaves):  # A strict `zip` takes longer than the copy.
            rows = sources[at][other._start + start : other._stop]
            if leaf.dtype is not rows.dtype or leaf.shape[1:] != rows.shape[1:]:
                if leaves.is_object(leaf) and not leaves.is_object(rows):
                    rows = leaves.objects([freeze(row) for row in rows])
                if not leaves.holds(leaf, rows):
                    return None
            fitted.append(rows)
        return fitted

    def _grow(self, capacity: int) -> _Store:
        size, grown = len(self), []
        for view in self._views():
            grown.append(leaves.allocate(view, capacity))
            grown[-1][:size] = view
        self._store, self._start, self._stop = _Store(self._store.structure, grown, size), 0, size
        return self._store

    def _become(self, other: Packed) -> None:
        self._store, self._start, self._stop = other._store, other._start, other._stop

    def assign(self, rows: Sequence[int], values: Sequence[Any]) -> None:
        """Overwrites rows, after copying the arrays if anyone else can see them."""
        if not rows:
            return
        incoming = self._fit(Packed.from_rows(values, self.device), 0)
        may_stack_now = any(map(leaves.is_object, self._store.leaves))
        if incoming is None or may_stack_now or len(set(rows)) == len(self):
            edited = Rows(self.rows())
            edited.assign(rows, values)
            self._become(edited.pack(self.device))
            return
        if self._store.shared:
            self._become(self.compact())
        for leaf, new in zip(self._store.leaves, incoming, strict=True):
            leaves.put(leaf, np.asarray(rows, np.intp) + self._start, new)

    def segment_sums(self, bounds: NDArray[np.intp]) -> Packed:
        """Row k is the sum of the rows from `bounds[k]` up to `bounds[k + 1]`."""
        first = int(bounds[0])
        events = self.read(first, int(bounds[-1]))
        if leaves.is_object(events):
            return Rows(events).segment_sums(bounds - first).pack(self.device)
        return Packed.from_batch(leaves.segment_sums(events, bounds - first), self.device)

    def pack(self, device: Device) -> Packed:
        if device == self.device:
            return self
        moved = Packed.from_batch(self._nest([_move(v, device) for v in self._views()]), device)
        self._store.shared = moved._store.shared = True  # CPU tensors and arrays share memory.
        return moved


Column: TypeAlias = Rows | Packed


def column_of(data: Any, devices: set[Device] | None = None) -> Column:
    """A private copy of a list of values, or of a batch (arrays, possibly nested)."""
    if isinstance(data, list):
        return Rows.of([freeze(value, devices) for value in data])
    if type(data) is ndarray and data.ndim and data.dtype.kind in leaves.NUMERIC_KINDS:
        return Packed(_Store(None, [data.copy()], len(data)), 0, len(data), None)
    found: set[Device] = set()
    batch = map_leaves(lambda leaf: _own_array(leaf, found), data)
    lengths = {len(leaf) for leaf in tree.flatten(batch)}
    if len(lengths) != 1:
        raise ValueError(f"Expected arrays of one length, got the lengths {sorted(lengths)}.")
    if devices is not None:
        devices |= found
    device = next(iter(found), None)
    return Packed.from_batch(map_leaves(lambda leaf: leaves.move(leaf, device), batch), device)


def _own_array(leaf: Any, devices: set[Device]) -> Array:
    if not leaves.is_array(leaf) or leaf.ndim == 0:
        raise ValueError(
            f"Expected a list of values, or arrays with a leading time axis, got {leaf!r}."
        )
    if leaves.is_tensor(leaf):
        return freeze(leaf, devices)
    if leaf.dtype.kind in leaves.NUMERIC_KINDS:
        return np.array(leaf)
    return leaves.objects([freeze(row, devices) for row in leaf.tolist()])


def _filled(structure: Any, arrays: Iterator[Any]) -> Any:
    """Undoes `tree.flatten`, which sorts keys. It takes a fraction of `unflatten_as`'s time."""
    if structure is None:
        return next(arrays)
    if isinstance(structure, dict):
        parts = {key: _filled(structure[key], arrays) for key in sorted(structure)}
        return rebuild(structure, map(parts.__getitem__, structure))
    return rebuild(structure, [_filled(part, arrays) for part in structure])


def _detach(leaf: Array, row: int) -> Any:
    if type(leaf) is not ndarray:
        return leaves.clone(leaf[row])
    return leaf[row].copy() if leaf.ndim > 1 else thaw(leaf[row])


def _move(leaf: Array, device: Device) -> Array:
    if not leaves.is_object(leaf):
        return leaves.move(leaf, device)
    return leaves.objects([_move_inside(row, device) for row in leaf])


def _move_inside(value: Any, device: Device) -> Any:
    """Moves the arrays inside a ragged value."""
    return map_leaves(
        lambda leaf: leaves.read_only(leaves.move(leaf, device)) if leaves.is_array(leaf) else leaf,
        value,
    )


def _stack(rows: Sequence[Any], device: Device) -> Any:
    """Stacks leaf by leaf for as deep as all rows share their nesting."""
    first = rows[0]
    if isinstance(first, dict):
        keys = first.keys()
        if _sortable(keys) and all(isinstance(row, dict) and row.keys() == keys for row in rows):
            return rebuild(first, [_stack([row[key] for row in rows], device) for key in keys])
    elif isinstance(first, (tuple, list)):
        if first and all(type(row) is type(first) and len(row) == len(first) for row in rows):
            return rebuild(first, [_stack(part, device) for part in zip(*rows, strict=True)])
    else:
        return _stack_leaf(rows, device)
    return _move(leaves.objects(rows), device)


def _stack_alike(rows: list[Any]) -> NDArray[Any] | None:
    """Numbers of one type, or a few megabytes of arrays of one shape and dtype. Else None."""
    kinds = set(map(type, rows))
    kind = kinds.pop() if len(kinds) == 1 else None
    try:
        if kind in NUMBERS:
            stacked = np.fromiter(rows, kind, len(rows))
        elif kind is ndarray and len(rows) * rows[0].nbytes <= _SMALL_BYTES:
            dtype, shape = rows[0].dtype, rows[0].shape
            if dtype.kind not in leaves.NUMERIC_KINDS or len(set(map(len, rows))) > 1:
                return None
            stacked = np.concatenate(rows, dtype=dtype, casting="no").reshape(len(rows), *shape)
        else:
            return None
    except (TypeError, ValueError, OverflowError):
        return None
    stacked.setflags(False)  # type: ignore[call-arg]
    return stacked


def _stack_leaf(rows: Sequence[Any], device: Device) -> Array:
    stacked = leaves.stack(rows, device)
    return _move(leaves.objects(rows), device) if leaves.is_object(stacked) else stacked


def _sortable(keys: Iterable[Any]) -> bool:
    """dm-tree sorts keys, so a dict with mixed key types stays whole, as does an empty one."""
    try:
        return bool(sorted(keys))
    except TypeError:
        return False
