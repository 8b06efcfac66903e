"""Single values of RLlib's offline data: compressed cells, nested lists and msgpack."""

from __future__ import annotations

import base64
from typing import Any

import numpy as np

from epviz.engine.errors import UnsupportedError
from epviz.extras import require
from epviz.io import limits
from epviz.io.formats.pickles import unpickler

_LZ4_MAGIC = ("BCJNG", b"BCJNG")  # How an lz4 frame begins in base64.
_ARROW_MARK = b"\4\0\0\0list\0"  # The name of the one field that `pyarrow.serialize` writes.
_OBJECT_BYTES = 64  # About what the smallest Python container takes.
_NUMBERS = {int, float, bool}


def is_compressed(value: Any) -> bool:
    return isinstance(value, (str, bytes)) and value[:5] in _LZ4_MAGIC


class Cells(limits.Allowance):
    """Decodes the values of one file, and keeps count of what they unpack to."""

    def decompress(self, cell: str | bytes) -> Any:
        """The value in a base64 text of an lz4 frame of a pickle."""
        try:
            frame = base64.b64decode(cell, validate=True)
        except ValueError as error:
            raise ValueError(f"a compressed cell is cut short or damaged ({error})") from error
        data = limits.unpack_lz4(frame)
        self.spend(len(data))
        if data.startswith(b"\0") and _ARROW_MARK in data[:4096]:
            raise UnsupportedError(
                "its compressed cells were written with `pyarrow.serialize`, as RLlib did in "
                "2019, and today's pyarrow cannot read that. Write the file again with "
                "`output_compress_columns=[]`"
            )
        return unpickler.loads(data)

    def value(self, cell: Any, depth: int = 0) -> Any:
        """A stored value as an env gave it: cells unpacked, and lists of numbers as arrays."""
        if not isinstance(cell, (dict, list)):
            return self.decompress(cell) if is_compressed(cell) else cell
        if depth > limits.MAX_DEPTH:
            raise limits.too_deep()
        if isinstance(cell, dict):
            return {key: self.value(child, depth + 1) for key, child in cell.items()}
        kinds = set(map(type, cell))
        if kinds <= _NUMBERS:
            array = np.array(cell)
            # numpy would round whole numbers that fit no one integer type, as large ids can.
            return cell if kinds == {int} and array.dtype.kind not in "iu" else array
        if type(None) in kinds and kinds & _NUMBERS and kinds <= {*_NUMBERS, type(None)}:
            return np.array(cell, np.float64)  # pandas writes NaN as null.
        return stacked([self.value(child, depth + 1) for child in cell])

    def unpack(self, data: bytes) -> Any:
        """A msgpack document, with its arrays as msgpack-numpy writes them."""
        msgpack = require("msgpack", "offline")
        # RLlib may call `msgpack_numpy.patch()`, after which the public names unpickle arrays.
        unpatched = msgpack._cmsgpack
        self.spend(len(data))
        try:
            # Skipping builds nothing, and proves that each container holds what it announces.
            dry_run = unpatched.Unpacker(max_buffer_size=len(data) + 1)
            dry_run.feed(data)
            dry_run.skip()
        except msgpack.StackError as error:
            raise limits.too_deep() from error
        except (ValueError, msgpack.UnpackException) as error:
            raise ValueError(
                "expected an episode in msgpack; it is cut short or damaged"
            ) from error
        try:
            value = unpatched.unpackb(
                data,
                strict_map_key=False,
                object_hook=self._map,
                list_hook=self._list,
                max_array_len=self.left // _OBJECT_BYTES,
                max_map_len=self.left // _OBJECT_BYTES,
            )
        except ValueError as error:
            if " exceeds max_" in str(error):
                raise limits.too_large(limits.MAX_UNPACKED_BYTES) from error
            raise
        limits.check_depth(value)
        return value

    def _list(self, items: list[Any]) -> list[Any]:
        self.spend(_OBJECT_BYTES + 8 * len(items))
        return items

    def _map(self, fields: dict[Any, Any]) -> Any:
        self.spend(_OBJECT_BYTES * (1 + len(fields)))
        if b"complex" in fields:
            text = fields[b"data"]
            return complex(text.decode() if isinstance(text, bytes) else text)
        if b"nd" not in fields:
            return fields
        if fields.get(b"kind") == b"O":
            return unpickler.loads(fields[b"data"])
        # frombuffer refuses a dtype that holds objects.
        array = np.frombuffer(fields[b"data"], _dtype(fields[b"type"]))
        if not array.itemsize:
            raise ValueError("an array has a dtype of no size")
        return array.reshape(fields[b"shape"]) if fields[b"nd"] else array[0]


def _dtype(description: Any) -> np.dtype[Any]:
    if isinstance(description, list):  # A structured dtype, whose tuples msgpack made lists.
        return np.dtype([(name, _dtype(kind), *shape) for name, kind, *shape in description])
    return np.dtype(description)


def stacked(items: list[Any]) -> Any:
    """One array if the items are arrays of numbers of one shape, else the items."""
    numeric = all(type(item) is np.ndarray and item.dtype.kind in "biuf" for item in items)
    if numeric and len({item.shape for item in items}) == 1:
        return np.array(items)
    return items
