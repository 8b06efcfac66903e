"""Comparing recorded values with a tolerance: a column a block at a time, then leaf by leaf."""

from __future__ import annotations

import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from epviz.engine import leaves
from epviz.engine.columns import Column, Rows
from epviz.engine.values import ATOMS, map_leaves, same
from epviz.wording import shorten

_BLOCK = 1024
_GLANCE_BYTES = 1 << 17
_MAX_TEXT = 200
_NO_EQUALITY: Any = object.__eq__


class _Absent:
    def __repr__(self) -> str:
        return "nothing"

    def __reduce__(self) -> str:
        return "ABSENT"


ABSENT: Any = _Absent()
"""Stands for the side of a difference that has no value there."""


class Comparer(NamedTuple):
    rtol: float
    atol: float

    def suspects(
        self, a: Column, rows_a: NDArray[np.intp], b: Column, rows_b: NDArray[np.intp]
    ) -> Iterator[int]:
        """The positions at which the given rows of two columns may differ, in order."""
        for start in range(0, len(rows_a), _BLOCK):
            at_a, at_b = rows_a[start : start + _BLOCK], rows_b[start : start + _BLOCK]
            unequal = self._unequal(_block(a, at_a), _block(b, at_b), len(at_a))
            yield from (start + np.flatnonzero(unequal)).tolist()

    def values(self, path: str, a: Any, b: Any) -> Iterator[tuple[str, Any, Any]]:
        """The path and both values of each leaf that differs."""
        if (parts := _paired(a, b)) is not None:
            for key, x, y in parts:
                yield from self.values(f"{path}/{key}", x, y)
        elif not self._equal(leaves.to_host(a), leaves.to_host(b)):
            yield path, a, b

    def _equal(self, a: Any, b: Any) -> bool:
        if a is ABSENT or b is ABSENT:
            return False
        if type(a) is type(b) and type(a) in ATOMS and a == b:
            return True
        x, y = _as_numbers(a), _as_numbers(b)
        if x is not None and y is not None:
            return x.shape == y.shape and bool(self._close(x, y).all())
        if type(a) is type(b) and type(a).__eq__ is _NO_EQUALITY:
            return _pickled(a) == _pickled(b)  # It has no equality, and recording made copies.
        return same(a, b)

    def _unequal(self, a: Any, b: Any, size: int) -> NDArray[np.bool_]:
        mask = np.zeros(size, bool)
        if (parts := _paired(a, b)) is not None:
            for _, x, y in parts:
                mask |= self._unequal(x, y, size)
        elif _is_numeric(a) and _is_numeric(b) and a.shape == b.shape:
            if not np.array_equal(a, b):
                mask |= ~self._close(a, b).all(axis=tuple(range(1, a.ndim)))
        elif (state := _pickled(a)) is None or state != _pickled(b):
            mask[:] = True
        return mask

    def _close(self, a: NDArray[Any], b: NDArray[Any]) -> NDArray[np.bool_]:
        if a.dtype.kind not in "fc" and b.dtype.kind not in "fc":
            return np.asarray(a == b)
        wide = np.result_type(a, b, np.float64)  # Small floats would round the tolerance away.
        with np.errstate(all="ignore"):
            return np.isclose(a.astype(wide), b.astype(wide), self.rtol, self.atol, equal_nan=True)


def plainly_equal(a: Any, b: Any) -> bool:
    """Whether two batches are equal at a glance. If not, a `Comparer` has to look closer.

    Large arrays count only if they are the same memory, since a comparer takes them in blocks.
    """
    if type(a) is not np.ndarray or type(b) is not np.ndarray:
        parts = _paired(a, b)
        return parts is not None and all(plainly_equal(x, y) for _, x, y in parts)
    if a.shape != b.shape or a.dtype.hasobject or b.dtype.hasobject:
        return False
    if a.nbytes > _GLANCE_BYTES:
        return bool(a.__array_interface__ == b.__array_interface__)
    return a.tobytes() == b.tobytes() if a.dtype == b.dtype else not np.count_nonzero(a != b)


def contrast(a: Any, b: Any) -> str:
    """Of two large arrays it shows the element that differs most, which a repr would leave out."""
    x, y = leaves.to_host(a), leaves.to_host(b)
    if all(isinstance(side, np.ndarray) and side.dtype.kind in "biufc" for side in (x, y)):
        if x.shape != y.shape and max(x.size, y.size) > 16:
            return f"shape {x.shape} != shape {y.shape}"
        if x.size > 16:
            unequal = (x != y) & ((x == x) | (y == y))
            with np.errstate(all="ignore"):
                gaps = np.where(unequal, np.abs(x.astype(complex) - y), -1)
            at = tuple(map(int, np.unravel_index(np.argmax(gaps), x.shape)))
            return f"{x[at]} != {y[at]} at {list(at)} ({unequal.sum():,} of {x.size:,} differ)"
    return f"{_text(x)} != {_text(y)}"


def _text(value: Any) -> str:
    def plain(leaf: Any) -> Any:
        small = isinstance(leaf, np.generic | np.ndarray) and leaf.size <= 16
        return leaf.tolist() if small else leaf

    text = repr(map_leaves(plain, value))
    return shorten(" ".join(text.split()) if "\n" in text else text, _MAX_TEXT)


def _block(column: Column, rows: NDArray[np.intp]) -> Any:
    """Some rows in rising order, as arrays. Most often they are consecutive."""
    start, stop = int(rows[0]), int(rows[-1]) + 1
    whole = stop - start == len(rows)
    if isinstance(column, Rows):
        return np.fromiter(column[start:stop] if whole else (column[i] for i in rows), object)
    return column.read(start, stop) if whole else column.take(rows)


def _pickled(value: Any) -> bytes | None:
    """Equal bytes prove equal values far sooner than a walk through text and infos would."""
    try:
        return pickle.dumps(value, protocol=5)
    except Exception:  # A foreign __reduce__ can raise anything.
        return None


def _paired(a: Any, b: Any) -> list[tuple[Any, Any, Any]] | None:
    """The matching parts of two containers, or None if they are to be compared whole."""
    if isinstance(a, dict) and isinstance(b, dict):
        return [(key, a.get(key, ABSENT), b.get(key, ABSENT)) for key in {**a, **b}]
    if isinstance(a, tuple | list) and isinstance(b, tuple | list) and len(a) == len(b):
        names = getattr(a, "_fields", range(len(a)))
        return list(zip(names, a, b, strict=True))
    return None


def _is_numeric(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in leaves.NUMERIC_KINDS


def _as_numbers(value: Any) -> NDArray[Any] | None:
    if isinstance(value, int | float | complex | np.generic | list | tuple):
        try:
            value = np.asarray(value)
        except (ValueError, TypeError, RuntimeError):  # Ragged, or tensors on a device.
            return None
    return value if _is_numeric(value) else None
