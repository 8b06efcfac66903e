"""One episode of Minari's Arrow or Parquet storage. No Arrow extension type gets to run code."""

from __future__ import annotations

import io
import math
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from epviz.engine import leaves
from epviz.extras import require
from epviz.io import limits
from epviz.io.errors import located
from epviz.io.formats.datasets.members import Nest
from epviz.io.formats.offline import parquet

_MAGIC = b"ARROW1"
_ACTED_ON = (b"ARROW:extension:name", b"ARROW:experimental_compression")


def arrow_columns(parts: list[Path], allowance: limits.Allowance) -> dict[str, Nest]:
    """The columns of an episode's files. Each has a row for every observation."""
    arrow = require("pyarrow", "offline")
    tables = []
    for part in parts:
        with located(f"{part.parent.name}/{part.name}"):
            data = part.read_bytes()
            read = _from_parquet if data.startswith(parquet.MAGIC) else _from_ipc
            table, fields = read(arrow, data, allowance)
            table.validate(full=True)
            tables.append(table)
    table = arrow.concat_tables(tables)
    return {
        name: _values(arrow, table[name].combine_chunks(), fields.get(name), allowance)
        for name in table.column_names
    }


def _from_parquet(arrow: Any, data: bytes, allowance: limits.Allowance) -> tuple[Any, Any]:
    if (opened := parquet.open_parquet(io.BytesIO(data), allowance)) is None:
        raise ValueError("it is a table that epviz wrote, and no episode")
    reader, fields = opened
    groups = [reader.read_row_group(n, use_threads=False) for n in range(reader.num_row_groups)]
    return arrow.concat_tables(groups), fields


def _from_ipc(arrow: Any, data: bytes, allowance: limits.Allowance) -> tuple[Any, Any]:
    """Message by message, since pyarrow's reader would act on each before it could be looked at."""
    if not (data.startswith(_MAGIC) and data.endswith(_MAGIC)):
        raise ValueError("it is cut short, or is no Arrow or Parquet file")
    start = len(data) - len(data[len(_MAGIC) :].lstrip(b"\0"))
    schema, batches = None, []
    for message in arrow.ipc.MessageReader.open_stream(arrow.py_buffer(data)[start - start % 8 :]):
        header = message.metadata.to_pybytes()
        if message.type == "dictionary" or any(key in header for key in _ACTED_ON):
            raise ValueError("it has an extension or dictionary type, which Minari does not write")
        if schema is None:
            schema = arrow.ipc.read_schema(message)
        else:
            allowance.spend(sum(_unpacked_sizes(header, message.body)))
            batches.append(arrow.ipc.read_record_batch(message, schema))
    return arrow.Table.from_batches(batches, schema), {field.name: field for field in schema or ()}


def _unpacked_sizes(header: bytes, body: Any) -> Iterator[int]:
    """What each compressed buffer of a record batch declares. pyarrow has no call for that.

    The header is a flatbuffer. The batch is field 2 of its root table, and has the list of its
    buffers in field 2 and their compression in field 3.
    """

    def number(code: str, position: int, data: Any = header) -> int:
        return int(np.frombuffer(data, code, 1, position)[0])

    def field(table: int, index: int) -> int:
        slots, slot = table - number("<i4", table), 4 + 2 * index
        offset = number("<u2", slots + slot) if slot < number("<u2", slots) else 0
        return offset and table + offset + number("<u4", table + offset)

    batch = field(number("<u4", 0), 2)
    if field(batch, 3) and (buffers := field(batch, 2)):
        spans = header[buffers + 4 :][: 16 * number("<u4", buffers)]
        for offset, length in struct.iter_unpack("<qq", spans):
            yield max(number("<i8", offset, body), 0) if length else 0


def _shape(stated: bytes, size: int) -> list[int]:
    """Minari writes a shape as text, such as "2,3". In 0.5.0 it wrote a byte for each axis."""
    text = [int(part) for part in stated.split(b",") if part.isdigit()]
    return text if text and math.prod(text) == size else list(stated)


def _values(arrow: Any, array: Any, field: Any, allowance: limits.Allowance) -> Nest:
    """`field` is the writer's description, which has the shape of an info."""
    types, kind = arrow.types, array.type
    if types.is_struct(kind):
        return {
            kind.field(n).name: _values(arrow, part, field and field.type.field(n), allowance)
            for n, part in enumerate(array.flatten())
        }
    allowance.spend(len(array) * (1 if types.is_primitive(kind) else 128))
    if types.is_dictionary(kind):
        words = array.dictionary.to_pylist()
        return leaves.objects([n if n is None else words[n] for n in array.indices.to_pylist()])
    if types.is_fixed_size_list(kind) or types.is_list(kind) or types.is_large_list(kind):
        flat = _values(arrow, array.flatten(), None, allowance)
        sizes = array.value_lengths().fill_null(0).to_numpy()
        if isinstance(flat, dict):
            return leaves.objects(array.to_pylist())
        if len(set(sizes.tolist())) != 1:
            return leaves.objects(np.split(flat, np.cumsum(sizes)[:-1]))
        stated = ((field and field.metadata) or {}).get(b"shape")
        shape = [sizes[0]] if stated is None else _shape(stated, sizes[0])
        return flat.reshape(len(array), *shape, *flat.shape[1:])
    if kind.num_fields:
        raise ValueError(f"it has a column of {kind}, which Minari does not write")
    is_number = types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)
    if is_number and not array.null_count:
        return array.to_numpy(zero_copy_only=False)
    return leaves.objects(array.to_pylist())
