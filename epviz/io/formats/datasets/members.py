"""The named arrays of a file, whatever holds them. Their shapes are known before their data."""

from __future__ import annotations

import abc
import math
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from epviz.engine import leaves
from epviz.io import limits
from epviz.io.archives import is_unpacked
from epviz.io.disk import fingerprint
from epviz.io.formats.contract import Input
from epviz.wording import shorten

Nest = Any
"""Dicts and tuples, around members or arrays."""


class FileArray(abc.ABC):
    """One array of a file."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @abc.abstractmethod
    def _stored(self, rows: slice | None) -> NDArray[Any]:
        """Some rows or all, as the file has them."""

    @property
    def row_bytes(self) -> int:
        return max(math.prod(self.shape[1:]) * self.dtype.itemsize, 1)

    def read(self, rows: slice | None = None) -> Nest:
        """A copy in this machine's byte order. Records become a dict of their fields."""
        return _plain(self._stored(rows))


class InMemory(FileArray):
    def __init__(self, array: NDArray[Any]) -> None:
        self._array, self.shape, self.dtype = array, array.shape, array.dtype

    def _stored(self, rows: slice | None) -> NDArray[Any]:
        return self._array if rows is None else self._array[rows]


class Unread(NamedTuple):
    """A member that is not read. The reason can follow its name."""

    reason: str


def _plain(array: NDArray[Any]) -> Nest:
    if array.dtype.names:
        return {name: _plain(array[name]) for name in array.dtype.names}
    if array.dtype.kind in "SU":
        array = np.char.decode(array, errors="replace") if array.dtype.kind == "S" else array
        return array.astype(object)
    return np.array(array, array.dtype.newbyteorder("="), order="C")


def named_leaves(nest: Nest, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(nest, dict) or type(nest) is tuple:
        for key, part in nest.items() if isinstance(nest, dict) else enumerate(nest):
            yield from named_leaves(part, f"{path}/{key}" if path else str(key))
    else:
        yield path, nest


def mapped(function: Callable[[Any], Any], nest: Nest) -> Nest:
    if isinstance(nest, dict):
        return {key: mapped(function, part) for key, part in nest.items()}
    if type(nest) is tuple:
        return tuple(mapped(function, part) for part in nest)
    return function(nest)


def require_readable(nest: Nest, name: str) -> None:
    """For what an episode cannot do without."""
    for path, member in named_leaves(nest, name):
        if isinstance(member, Unread):
            raise ValueError(f"{path!r} {member.reason}")


def read_rows(nest: Nest, rows: slice | None, allowance: limits.Allowance) -> Nest:
    for _, member in named_leaves(nest):
        size = member.shape[0] if member.shape else 1
        allowance.spend(member.row_bytes * len(range(size)[rows or slice(None)]))
    return mapped(lambda member: member.read(rows), nest)


def with_rows(nest: Nest, sizes: tuple[int, ...], left_out: dict[str, str], path: str = "") -> Nest:
    """The leaves that have one of these numbers of rows, or None. The others go to `left_out`."""
    if isinstance(nest, dict):
        parts = {
            key: with_rows(part, sizes, left_out, f"{path}/{key}" if path else str(key))
            for key, part in nest.items()
        }
        return {key: part for key, part in parts.items() if part is not None} or None
    if isinstance(nest, Unread):
        left_out[path] = nest.reason
    elif all(leaf.shape and leaf.shape[0] in sizes for _, leaf in named_leaves(nest)):
        return nest
    else:
        left_out[path] = "does not have a row for each step"
    return None


def left_out_text(left_out: dict[str, str]) -> str:
    by_reason: dict[str, list[str]] = {}
    for path, reason in left_out.items():
        by_reason.setdefault(reason, []).append(repr(path))
    parts = (
        f"{listing(paths, 6)} ({'each' if paths[1:] else 'it'} {reason})"
        for reason, paths in by_reason.items()
    )
    return f"Left out {shorten('; '.join(parts), 1000)}."


def listing(texts: Iterable[str], most: int) -> str:
    texts = list(texts)
    rest = f" and {len(texts) - most:,} more" if texts[most:] else ""
    return ", ".join(shorten(text, 100) for text in texts[:most]) + rest


def by_row(nest: Nest, size: int) -> list[Any]:
    """One value for each row. Leaves that are short lack the first rows, and None is no value."""
    if isinstance(nest, dict):
        columns = {key: by_row(part, size) for key, part in nest.items()}
        return [
            {key: rows[at] for key, rows in columns.items() if rows[at] is not None}
            for at in range(size)
        ]
    if type(nest) is tuple:
        return list(zip(*(by_row(part, size) for part in nest), strict=True))
    return [None] * (size - len(nest)) + list(nest)


def numbers(array: Any, name: str) -> NDArray[Any]:
    """A column of one number a step, without trailing axes of length 1."""
    if isinstance(array, np.ndarray) and array.dtype.hasobject:
        array = np.array(array.tolist())
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf":
        raise ValueError(f"expected numbers in {name!r}, got {getattr(array, 'dtype', 'a group')}")
    if math.prod(array.shape[1:]) != 1:
        raise ValueError(f"expected one number a step in {name!r}, got the shape {array.shape}")
    return array.reshape(-1)


def flags(array: Any, name: str) -> NDArray[np.bool_]:
    column = numbers(array, name)
    if len(odd := np.flatnonzero((column != 0) & (column != 1))):
        raise ValueError(f"expected 0 or 1 in {name!r}, got {column[odd[0]]} in row {odd[0]:,}")
    return column.astype(bool)


def batched(column: Any) -> Nest:
    """Pickled rows as arrays, as far as they agree in their keys and shapes."""
    if not column.dtype.hasobject or column.ndim != 1 or not len(column):
        return column
    rows, first = column.tolist(), column[0]
    if isinstance(first, dict) and first:
        if all(isinstance(row, dict) and row.keys() == first.keys() for row in rows):
            return {key: batched(leaves.objects([row[key] for row in rows])) for key in first}
    elif type(first) is tuple and first:
        if all(type(row) is tuple and len(row) == len(first) for row in rows):
            return tuple(batched(leaves.objects(part)) for part in zip(*rows, strict=True))
    elif all(isinstance(row, np.ndarray | np.number | np.bool_ | int | float) for row in rows):
        return np.stack(rows) if len(set(map(np.shape, rows))) == 1 else column
    return column


def id_prefix(label: str, given: Input) -> str:
    """Such files number their episodes from 0, so a hash of the path keeps two files' apart."""
    path = os.path.abspath(given.name if is_unpacked(given.path) else given.path)  # noqa: PTH100
    return f"{shorten(label, 100)}@{fingerprint(path) >> 8:08x}"
