"""The rows of a Parquet file, read so that no Arrow extension type gets to run code.

pyarrow hands the metadata of an extension column to whichever class is registered under its name,
as soon as the file is opened, and some of Ray's classes unpickle it. So pyarrow gets a footer in
which it finds no stored schema, and the extensions are interpreted here, from their storage.
"""

from __future__ import annotations

import base64
import io
import json
import math
from collections.abc import Iterator
from itertools import pairwise
from typing import IO, Any

import numpy as np

from epviz.extras import require
from epviz.io import limits
from epviz.io.errors import located
from epviz.io.formats.contract import Tell
from epviz.io.formats.offline.cells import Cells, stacked
from epviz.io.formats.pickles import unpickler

MAGIC = b"PAR1"
TABLE_MARK = b"epviz_table"
"""A key in the metadata of what `epviz table` writes."""
_BATCH_ROWS = 4096
# Keys that pyarrow acts on, each with a name of the same length that it ignores.
_SCHEMA, _INERT_SCHEMA = b"ARROW:schema", b"inert:schema"
_NAME, _INERT_NAME = b"ARROW:extension:name", b"inert:extension:name"
_SHAPED = (b"ray.data.arrow_tensor", b"ray.data.arrow_tensor_v2", b"arrow.fixed_shape_tensor")
_RAGGED = (b"ray.data.arrow_variable_shaped_tensor", b"arrow.variable_shape_tensor")
_PICKLED = b"ray.data.arrow_pickled_object"


def open_parquet(file: IO[bytes], allowance: limits.Allowance) -> tuple[Any, dict[str, Any]] | None:
    """pyarrow's reader of a file that is whole and within the limit, and the writer's fields.

    It is None for one of epviz's own tables, which users keep beside a run's files.
    """
    arrow, parquet = require("pyarrow", "offline"), require("pyarrow.parquet", "offline")
    footer = _footer(file, allowance).replace(_SCHEMA, _INERT_SCHEMA).replace(_NAME, _INERT_NAME)
    with located("its Parquet footer is damaged"):
        metadata = parquet.read_metadata(io.BytesIO(MAGIC + footer))
        if TABLE_MARK in (metadata.metadata or ()):
            return None
        stored = _stored_fields(arrow, metadata)
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        stated = sum(max(group.total_byte_size, group.num_rows, 0) for group in groups)
    allowance.spend(stated)
    with located("it is damaged"):
        # Asking for a damaged column's metadata aborts the process, whereas this scan raises. It
        # keeps nothing in memory.
        parquet.ParquetFile(file, metadata=metadata, pre_buffer=False).scan_contents()
        size, shared = _survey(metadata)
    allowance.spend(max(size - stated, 0))
    with located("its Parquet footer is damaged"):
        reader = parquet.ParquetFile(
            file, metadata=metadata, read_dictionary=shared, pre_buffer=False
        )
    return reader, stored


def parquet_rows(file: IO[bytes], cells: Cells, tell: Tell) -> Iterator[tuple[str, Any]]:
    """Each row with its place. Lists of numbers come as arrays; compressed cells stay packed."""
    arrow, end = require("pyarrow", "offline"), file.seek(0, io.SEEK_END)
    if (opened := open_parquet(file, cells)) is None:
        return
    reader, stored = opened
    metadata = reader.metadata
    # Before pyarrow 25, a batch with text in a struct or list cannot span two row groups.
    batches = (
        batch
        for group in range(metadata.num_row_groups)
        for batch in reader.iter_batches(_BATCH_ROWS, [group], use_threads=False)
    )
    columns, done = _Columns(arrow, cells), 0
    while True:
        tell(end * done // max(metadata.num_rows, 1))
        with located(f"from row {done + 1} on"):
            batch = next(batches, None)
            if batch is None:
                break
            batch.validate(full=True)
            values = {}
            for name, array in zip(batch.schema.names, batch.columns, strict=True):
                with located(f"column {name!r}"):
                    values[name] = columns.values(array, stored.get(name), 0)
        for row in zip(*values.values(), strict=True):
            done += 1
            yield f"row {done}", dict(zip(values, row, strict=True))
    if done != metadata.num_rows:
        raise ValueError(f"it is damaged: it announces {metadata.num_rows} rows, and has {done}")


def _footer(file: IO[bytes], allowance: limits.Allowance) -> bytes:
    """The file's metadata, with the length and the magic that follow it."""
    size = file.seek(0, io.SEEK_END)
    file.seek(max(size - 8, 0))
    tail = file.read(8)
    if tail[4:] == b"PARE":
        raise ValueError("it is encrypted Parquet. Decrypt it first")
    length = int.from_bytes(tail[:4], "little") + 8
    if tail[4:] != MAGIC or length > size - len(MAGIC):
        raise ValueError("it has no Parquet footer, so it is cut short or still being written")
    allowance.spend(length)
    file.seek(size - length)
    return file.read(length)


def _stored_fields(arrow: Any, metadata: Any) -> dict[str, Any]:
    """The writer's Arrow fields, in which an extension is only a storage type with metadata."""
    text = (metadata.metadata or {}).get(_INERT_SCHEMA)
    if text is None:
        return {}
    message = base64.b64decode(text).replace(_NAME, _INERT_NAME)
    return {field.name: field for field in arrow.ipc.read_schema(arrow.py_buffer(message))}


def _survey(metadata: Any) -> tuple[int, list[str]]:
    """The bytes that the file unpacks to, and the text columns that are stored as dictionaries.

    Those are read as dictionaries too, since one long text can stand for any number of rows.
    """
    widths = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4}
    size = 0
    shared: set[str] = set()
    plain: set[str] = set()
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for index in range(group.num_columns):
            chunk, column = group.column(index), metadata.schema.column(index)
            width = max(widths.get(column.physical_type, 8), column.length)
            size += max(chunk.total_uncompressed_size, chunk.num_values * width, 0)
            if column.physical_type == "BYTE_ARRAY":
                delta = any(encoding.startswith("DELTA") for encoding in chunk.encodings)
                (plain if delta else shared).add(column.path)
    python_objects = max(metadata.num_rows, 0) * metadata.num_columns * 32
    return size + python_objects, sorted(shared - plain)


class _Columns:
    """Turns Arrow arrays into a Python value a row."""

    def __init__(self, arrow: Any, cells: Cells) -> None:
        self.types, self.cells = arrow.types, cells

    def values(self, array: Any, field: Any, depth: int) -> list[Any]:
        """`field` is the writer's description of the array, if the file has one."""
        if depth > limits.MAX_DEPTH:
            raise limits.too_deep()
        rows = self._storage(array, field, depth)
        notes = (field is not None and field.metadata) or {}
        name = notes.get(_INERT_NAME)
        if name in _SHAPED:
            shape, axes = _layout(notes[b"ARROW:extension:metadata"])
            return [row if row is None else _shaped(row, shape).transpose(axes) for row in rows]
        if name in _RAGGED:
            return [row and _shaped(row["data"], row["shape"]) for row in rows]
        if name == _PICKLED:
            self.cells.spend(sum(len(row or b"") for row in rows))
            return [row and unpickler.loads(row) for row in rows]
        return rows

    def _storage(self, array: Any, field: Any, depth: int) -> list[Any]:
        types, kind = self.types, array.type
        if types.is_dictionary(kind):
            words = array.dictionary.to_pylist()
            return [None if index is None else words[index] for index in array.indices.to_pylist()]
        if types.is_struct(kind):
            parts = {
                kind.field(index).name: self.values(part, _child(field, index), depth + 1)
                for index, part in enumerate(array.flatten())
            }
            rows = [dict(zip(parts, row, strict=True)) for row in zip(*parts.values(), strict=True)]
        elif types.is_map(kind):
            keys, items = (self.values(a, None, depth + 1) for a in (array.keys, array.items))
            rows = [dict(zip(keys[a:b], items[a:b], strict=True)) for a, b in self._spans(array)]
        elif types.is_list(kind) or types.is_large_list(kind):
            rows = self._lists(array, _child(field, 0), depth)
        elif types.is_floating(kind):
            numbers = array.to_numpy(zero_copy_only=False)
            rows = numbers.tolist() if types.is_float64(kind) else list(numbers)
        else:
            return array.to_pylist()
        if array.null_count:
            valid = array.is_valid().to_pylist()
            return [row if there else None for row, there in zip(rows, valid, strict=True)]
        return rows

    def _spans(self, array: Any) -> Iterator[tuple[int, int]]:
        self.cells.spend(112 * len(array))  # The size of an array object.
        return pairwise(array.offsets.to_pylist())

    def _lists(self, array: Any, field: Any, depth: int) -> list[Any]:
        flat, types = array.values, self.types
        whole = (types.is_integer(flat.type) or types.is_boolean(flat.type)) and not flat.null_count
        if whole or types.is_floating(flat.type):
            numbers = flat.to_numpy(zero_copy_only=False)
            return [numbers[start:stop] for start, stop in self._spans(array)]
        items = self.values(flat, field, depth + 1)
        return [stacked(items[start:stop]) for start, stop in self._spans(array)]


def _child(field: Any, index: int) -> Any:
    known = field is not None and index < field.type.num_fields
    return field.type.field(index) if known else None


def _layout(stored: bytes) -> tuple[list[int], list[int]]:
    """A tensor column's shape and order of axes. Ray 2.49 to 2.54 pickled the shape."""
    layout = unpickler.loads(stored) if stored.startswith(b"\x80") else json.loads(stored)
    if not isinstance(layout, dict):
        layout = {"shape": layout}
    return layout["shape"], layout.get("permutation") or list(range(len(layout["shape"])))


def _shaped(values: Any, shape: Any) -> Any:
    shape = [int(size) for size in shape]
    if math.prod(shape) != len(values):
        raise ValueError(f"a tensor of shape {tuple(shape)} has {len(values)} values")
    return np.asarray(values, None if isinstance(values, np.ndarray) else object).reshape(shape)
