"""Lists of like values as columns: a short description in JSON, and the bytes of each leaf.

A leaf whose bytes an earlier record has is stored as a reference. docs/files.md has the encoding.
"""

from __future__ import annotations

import math
from array import array
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from epviz.engine.agent_logs import as_rows
from epviz.engine.leaves import Device
from epviz.engine.values import NUMBERS, freeze
from epviz.io.formats.epv.codec import Decoder, Encoder

BULKY_ROW = 512
"""The bytes of a row, such as an image, from which deflating costs more time than it is worth."""

_CODES = ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")
_DTYPES = {code: np.dtype(f"<{code}") for code in _CODES}
_CODE_OF = {dtype: code for code, dtype in _DTYPES.items()}
_PYTHON = {bool: "?", int: "i8", float: "f8"}
_MAX_FORMS = 8  # A column with more forms of value than this is a plain list.
_MAX_DEPTH = 16

Path = tuple[Hashable, ...]
Written = dict[Path, list[tuple[int, int, bytes]]]
"""For each leaf of a column, its parts in order: the record's name, the offset and the bytes."""


class ColumnWriter:
    """Gathers the bytes of one record. `encode` is for its values that are no columns."""

    def __init__(self, encoder: Encoder) -> None:
        self.encode = encoder.encode
        self.blocks: list[bytes] = []
        self.size = 0
        self.is_bulky = False
        self._offsets: dict[bytes, int] = {}
        self._written: Written = {}
        self._name: int | None = None
        self._lead = 0

    def remember_in(self, written: Written, name: int) -> None:
        """Notes the leaves of this record, so that later ones can refer to them under `name`."""
        self._written, self._name = written, name

    def refer_to(self, written: Written, lead: int) -> None:
        """The next columns may repeat those of the same path, after some `lead` rows."""
        self._written, self._lead = written, lead

    def raw(self, data: bytes, once: bool = True) -> int:
        """Stores bytes, and gives their offset."""
        if once and (offset := self._offsets.setdefault(data, self.size)) != self.size:
            return offset
        offset, padding = self.size, -len(data) % 8
        self.blocks += data, bytes(padding)
        self.size += len(data) + padding
        return offset

    def column(self, data: Any, path: Path = ()) -> list[Any]:
        """Stores a list of values, or a batch of arrays. It is read back as it was given."""
        if type(data) is list:
            found = self._list(data, path) if data and len(path) < _MAX_DEPTH else None
        else:
            found = self._batch(data, path)
        return found or ["value", self.encode(data)]

    def _batch(self, data: Any, path: Path) -> list[Any] | None:
        if type(data) is np.ndarray and data.dtype in _CODE_OF and data.ndim and data.size:
            return self._leaf("array", data, path)
        if type(data) is dict and set(map(type, data)) == {str}:
            keys = frozenset(data)
            return ["dict", {k: self.column(v, (*path, (keys, k))) for k, v in data.items()}]
        if type(data) is tuple:
            return ["tuple", [self.column(part, (*path, at)) for at, part in enumerate(data)]]
        return None

    def _list(self, values: list[Any], path: Path) -> list[Any] | None:
        first, kinds = values[0], set(map(type, values))
        kind = type(first)
        if len(kinds) > 1 or kind in (np.ndarray, dict, tuple):
            forms = list(map(_form, values))
            if forms.count(forms[0]) < len(forms):
                return self._mixed(values, forms, path)
        if kind in _PYTHON:
            try:
                return self._leaf("numbers", np.array(values, _PYTHON[kind]), path)
            except OverflowError:
                return None
        if kind in NUMBERS or (kind is np.ndarray and first.ndim and first.size):
            return self._leaf("rows", np.array(values), path) if first.dtype in _CODE_OF else None
        if kind is dict and not first:
            return self._leaf("empty", np.zeros(len(values), bool), path)
        if kind is dict and set(map(type, first)) == {str}:
            keys = frozenset(first)
            parts = {key: [value[key] for value in values] for key in first}
            return ["dicts", {k: self.column(v, (*path, (keys, k))) for k, v in parts.items()}]
        if kind is tuple and first:
            columns = enumerate(zip(*values, strict=True))
            return ["tuples", [self.column(list(part), (*path, at)) for at, part in columns]]
        return None

    def _mixed(self, values: list[Any], forms: list[Any], path: Path) -> list[Any] | None:
        groups: dict[Any, list[Any]] = {form: [] for form in forms}
        if len(groups) > _MAX_FORMS:
            return None
        for form, value in zip(forms, values, strict=True):
            groups[form].append(value)
        order = self.raw(bytes(map(list(groups).index, forms)))
        return ["mixed", order, len(values), [self.column(g, path) for g in groups.values()]]

    def _leaf(self, tag: str, rows: NDArray[Any], path: Path) -> list[Any]:
        code, data, shape = _CODE_OF[rows.dtype], rows.tobytes(), rows.shape
        row, path = len(data) // len(rows), (*path, code, len(data) // len(rows))
        small = row < BULKY_ROW
        self.is_bulky |= not small
        if self._name is not None:
            offset = self.raw(data, small)
            self._written.setdefault(path, []).append((self._name, offset, data))
            return [tag, code, shape, offset]
        if parts := self._written.get(path):
            for lead in (self._lead, self._lead + 1, 0):
                if found := _repeated(data, lead * row, parts):
                    head, tail = data[: lead * row], data[lead * row + sum(f[2] for f in found) :]
                    before, after = (
                        [(None, self.raw(own, small), len(own))] if own else []
                        for own in (head, tail)
                    )
                    return [tag, code, shape, [*before, *found, *after]]
        return [tag, code, shape, self.raw(data, small)]


def _form(value: Any) -> Hashable:
    kind = type(value)
    if kind is np.ndarray:
        return kind, value.dtype, value.shape
    return kind, tuple(value) if kind is dict else len(value) if kind is tuple else None


def _repeated(data: bytes, at: int, parts: list[tuple[int, int, bytes]]) -> list[Any]:
    """The name, offset and size of each of the first parts that `data` repeats from `at` on."""
    found = []
    for name, offset, part in parts:
        size = min(len(part), len(data) - at)
        if size <= 0 or not data.startswith(memoryview(part)[:size], at):
            break
        found.append((name, offset, size))
        at += size
    return found


class ColumnReader:
    """Reverses a `ColumnWriter`. Its arrays are read-only.

    Attributes:
        earlier: The bytes of the records that this one refers to, by name.
        devices: Those of the tensors that it has read.
    """

    def __init__(self, data: bytes, decoder: Decoder) -> None:
        self._data, self.decode = data, decoder.decode
        self.earlier: Mapping[int, memoryview] = {}
        self.devices: set[Device] = set()

    def raw(self, offset: int, size: int) -> bytes:
        if not 0 <= offset <= offset + size <= len(self._data):
            raise ValueError("a column lies outside its record")
        return self._data[offset : offset + size]

    def times(self, offset: int, count: int) -> array[int]:
        return array("q", self.raw(offset, 8 * count))

    def column(self, told: list[Any]) -> Any:
        return _READERS[told[0]](self, *told[1:])

    def by_key(self, told: list[Any]) -> Any:
        """A dict of lists for a list of dicts that have the same keys. Else as `column`."""
        if told[0] == "empty":
            return [{} for _ in self._array(*told[1:])]
        return self._dict(told[1]) if told[0] == "dicts" else self.column(told)

    def _array(self, code: str, shape: list[int], where: Any) -> NDArray[Any]:
        if min(shape) < 1:
            raise ValueError(f"a column has the shape {shape}")
        if type(where) is int:
            return np.ndarray(shape, _DTYPES[code], self._data, where)
        size = math.prod(shape) * _DTYPES[code].itemsize
        stored = 2 * len(self._data) + sum(map(len, self.earlier.values()))
        parts = [
            self.raw(at, count) if name is None else self.earlier[name][at : at + count]
            for name, at, count in where
        ]
        if not sum(map(len, parts)) == size <= stored:
            raise ValueError("a column refers to bytes that are not there")
        return np.ndarray(shape, _DTYPES[code], b"".join(parts))

    def _dict(self, parts: dict[str, Any]) -> dict[str, Any]:
        return {key: self.column(part) for key, part in parts.items()}

    def _mixed(self, offset: int, count: int, parts: list[Any]) -> list[Any]:
        groups = [iter(self.column(part)) for part in parts]
        values = list(map(next, map(groups.__getitem__, self.raw(offset, count))))
        if len(values) != count:
            raise ValueError("a column lacks some values")
        return values


_READERS: dict[str, Callable[..., Any]] = {
    "array": ColumnReader._array,
    "rows": lambda self, *leaf: list(self._array(*leaf)),
    "numbers": lambda self, *leaf: self._array(*leaf).tolist(),
    "empty": lambda self, *leaf: [{} for _ in range(len(self._array(*leaf)))],
    "dict": ColumnReader._dict,
    "dicts": lambda self, parts: as_rows(self._dict(parts)),
    "tuple": lambda self, parts: tuple(map(self.column, parts)),
    "tuples": lambda self, parts: list(zip(*map(self.column, parts), strict=True)),
    "mixed": ColumnReader._mixed,
    "value": lambda self, data: freeze(self.decode(data), self.devices),
}
