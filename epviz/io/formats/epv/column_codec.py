"""Lists of like values as columns: a short description in JSON, and the bytes of each leaf.

A leaf whose bytes an earlier record has is stored as a reference. docs/files.md has the encoding.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable, Hashable, Mapping
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from epviz.engine.agent_logs import Stacked, as_rows
from epviz.engine.leaves import Device
from epviz.engine.values import NUMBERS, freeze
from epviz.io.formats.epv.codec import DTYPES, Decoder, Encoder

# From so many bytes a row, deflating a leaf costs more time than it is worth.
_WIDE_FLOATS, _WIDE = 16, 512
_CODE_OF = {dtype: code for code, dtype in DTYPES.items()}
_PYTHON = {bool: "?", int: "i8", float: "f8"}
# What the values of a type must share to go into one column.
_FORMS: dict[type, Callable[[Any], Hashable]] = {
    np.ndarray: attrgetter("dtype", "shape"),
    dict: tuple,
    tuple: len,
}
_SIZE = itemgetter(2)
_MAX_FORMS = 8  # A column with more forms of value than this is a plain list.
_MAX_DEPTH = 16

Path = tuple[Hashable, ...]
Written = dict[Path, list[tuple[int, int, bytes]]]
"""For each leaf of a column, its parts in order: the record's name, the offset and the bytes."""


class ColumnWriter:
    """Gathers the bytes of one record. `encode` is for its values that are no columns.

    Attributes:
        blocks: Those that are worth deflating, and the wide ones. An offset `n` among the wide
            ones is given as `~n`.
        sizes: Of the two.
    """

    def __init__(self, encoder: Encoder) -> None:
        self.encode = encoder.encode
        self.blocks: tuple[list[bytes], list[bytes]] = [], []
        self.sizes = [0, 0]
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

    def raw(self, data: bytes, is_wide: bool = False) -> int:
        """Stores bytes, and gives their offset."""
        offset = self.sizes[is_wide]
        if not is_wide and (known := self._offsets.setdefault(data, offset)) != offset:
            return known
        blocks, size = self.blocks[is_wide], len(data)
        blocks.append(data)
        if padding := -size % 8:
            blocks.append(bytes(padding))
        self.sizes[is_wide] = offset + size + padding
        return ~offset if is_wide else offset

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
        if len(kinds) > 1:
            return self._mixed(values, list(map(_form, values)), path)
        if kind in _FORMS and len(set(forms := list(map(_FORMS[kind], values)))) > 1:
            return self._mixed(values, forms, path)
        if kind in _PYTHON:
            try:
                return self._leaf("numbers", np.array(values, _PYTHON[kind]), path)
            except OverflowError:
                return None
        if kind in NUMBERS or (kind is np.ndarray and first.ndim and first.size):
            if first.dtype not in _CODE_OF:
                return None
            return self._leaf("rows", np.array(values, first.dtype), path)
        if kind is dict and not first:
            return self._leaf("empty", np.zeros(len(values), bool), path)
        if kind is dict and set(map(type, first)) == {str}:
            keys = frozenset(first)
            parts = {key: list(map(itemgetter(key), values)) for key in first}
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
        row = len(data) // shape[0]
        path, is_wide = (*path, code, row), row >= (_WIDE_FLOATS if code[0] == "f" else _WIDE)
        if self._name is not None:
            offset = self.raw(data, is_wide)
            self._written.setdefault(path, []).append((self._name, offset, data))
            return [tag, code, shape, offset]
        if parts := self._written.get(path):
            for lead in (self._lead, self._lead + 1, 0):
                if found := _repeated(data, lead * row, parts):
                    tail = data[lead * row + sum(map(_SIZE, found)) :]
                    if head := data[: lead * row]:
                        found.insert(0, (None, self.raw(head, is_wide), len(head)))
                    if tail:
                        found.append((None, self.raw(tail, is_wide), len(tail)))
                    return [tag, code, shape, found]
        return [tag, code, shape, self.raw(data, is_wide)]


def _form(value: Any) -> tuple[Any, ...]:
    kind = type(value)
    return kind, _FORMS[kind](value) if kind in _FORMS else None


def _repeated(data: bytes, at: int, parts: list[tuple[int, int, bytes]]) -> list[Any]:
    """The name, offset and size of each of the first parts that `data` repeats from `at` on.

    It takes one part of each record at most, so that a reader can bound a column's size.
    """
    found: list[Any] = []
    for name, offset, part in parts:
        size = 0 if found and found[-1][0] == name else min(len(part), len(data) - at)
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

    def __init__(self, data: tuple[bytes, bytes], decoder: Decoder) -> None:
        self._data, self.decode = data, decoder.decode
        self.earlier: Mapping[int, tuple[memoryview, memoryview]] = {}
        self.devices: set[Device] = set()

    def raw(self, offset: int, size: int) -> bytes:
        return _part(self._data, offset, size)

    def times(self, offset: int, count: int) -> array[int]:
        return array("q", self.raw(offset, 8 * count))

    def column(self, told: list[Any]) -> Any:
        return _READERS[told[0]](self, *told[1:])

    def stacked(self, told: list[Any]) -> Any:
        """A list in the quickest of the forms that `as_rows` takes."""
        if (tag := told[0]) == "dicts":
            return {key: self.stacked(part) for key, part in told[1].items()}
        if tag in ("rows", "numbers"):
            return Stacked(self._array(*told[1:]), tag == "numbers")
        return self.column(told)

    def _array(self, code: str, shape: list[int], where: Any) -> NDArray[Any]:
        if min(shape) < 1:
            raise ValueError(f"a column has the shape {shape}")
        if type(where) is int:
            return np.ndarray(shape, DTYPES[code], self._data[where < 0], max(where, ~where))
        # Only its own bytes come twice.
        if len(where) > 2 and len(where) > len({part[0] for part in where}) + 1:
            raise ValueError("a column repeats itself")
        parts = []
        for name, at, size in where:
            parts.append(_part(self._data if name is None else self.earlier[name], at, size))
        return np.ndarray(shape, DTYPES[code], b"".join(parts))

    def _dict(self, parts: dict[str, Any]) -> dict[str, Any]:
        return {key: self.column(part) for key, part in parts.items()}

    def _mixed(self, offset: int, count: int, parts: list[Any]) -> list[Any]:
        groups = [iter(self.column(part)) for part in parts]
        values = list(map(next, map(groups.__getitem__, self.raw(offset, count))))
        if len(values) != count:
            raise ValueError("a column lacks some values")
        return values


def _part(data: tuple[Any, Any], offset: int, size: int) -> Any:
    start = ~offset if offset < 0 else offset
    if len(part := data[offset < 0][start : start + size]) != size:
        raise ValueError("a column lies outside its record")
    return part


_READERS: dict[str, Callable[..., Any]] = {
    "array": ColumnReader._array,
    "rows": lambda self, *leaf: list(self._array(*leaf)),
    "numbers": lambda self, *leaf: self._array(*leaf).tolist(),
    "empty": lambda self, *leaf: [{} for _ in range(len(self._array(*leaf)))],
    "dict": ColumnReader._dict,
    "dicts": lambda self, parts: list(as_rows(self._dict(parts))),
    "tuple": lambda self, parts: tuple(map(self.column, parts)),
    "tuples": lambda self, parts: list(zip(*map(self.column, parts), strict=True)),
    "mixed": ColumnReader._mixed,
    "value": lambda self, data: freeze(self.decode(data), self.devices),
}
