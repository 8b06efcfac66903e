"""Arrays from the parts that numpy and torch pickle, with every size checked against the data.

Their own rebuilding functions trust those parts, so none of them is called.
"""

from __future__ import annotations

import io
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from epviz.io.formats.pickles import opcodes

Spend = Callable[[int], None]
"""Is told of bytes before they are allocated, and raises if they are too many."""

OBJECT_BYTES = 128
"""What a small Python object is taken to cost."""

_CODE = re.compile(r"[biufcmMSUVO]\d{1,10}")
_STORAGES = {
    "Float": "<f4",
    "Double": "<f8",
    "Half": "<f2",
    "BFloat16": "<u2",
    "Bool": "?",
    "Long": "<i8",
    "Int": "<i4",
    "Short": "<i2",
    "Char": "i1",
    "Byte": "u1",
    "ComplexFloat": "<c8",
    "ComplexDouble": "<c16",
}


def dtype_from(code: Any, state: Any) -> np.dtype[Any]:
    if type(code) is not str or not _CODE.fullmatch(code):
        raise ValueError("an array has an unknown dtype")
    _, order, part, names, fields, size, *rest = state
    if order not in ("<", ">", "|", "="):
        raise ValueError("an array has an unknown byte order")
    if part is not None:
        return np.dtype((_dtype(part[0]), _shape(part[1])))
    if names is not None:
        formats, offsets = [_dtype(fields[n][0]) for n in names], [fields[n][1] for n in names]
        return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": size})
    if code[0] in "mM":
        unit, count = rest[2][1][:2]
        if unit != b"generic":
            if not 0 < count < 1 << 31:
                raise ValueError("a time has an unknown unit")
            code = f"{code}[{count:d}{unit.decode()}]"
    return np.dtype("O" if code[0] == "O" else order + code)


def array_from(data: Any, dtype: Any, shape: Any, fortran: bool, spend: Spend) -> NDArray[Any]:
    """A new array in native byte order, from bytes, or from a list if it holds objects."""
    dtype, shape = _dtype(dtype), _shape(shape)
    count = math.prod(shape)
    if isinstance(data, str):  # Python 2 had no other type for bytes.
        data = data.encode("latin-1")
    kinds: Any = list if dtype.hasobject else bytes | bytearray
    needed = count if dtype.hasobject else count * dtype.itemsize
    if not isinstance(data, kinds) or len(data) != needed:
        raise ValueError(f"an array of shape {shape} and dtype {dtype} lacks its data")
    _spend_on(shape, dtype, spend)
    if dtype.hasobject:
        return np.fromiter(data, dtype, count).reshape(shape)
    if not needed:
        return np.zeros(shape, dtype)
    array = np.frombuffer(data, dtype).reshape(shape, order="F" if fortran else "C")
    array = array.astype(dtype if dtype.isnative else dtype.newbyteorder("="), order="C")
    _check_text(array)
    return array


def storage_from(data: bytes, spend: Spend) -> NDArray[Any]:
    """The values of a torch storage: five small pickles, a count, and the bytes."""
    spend(len(data))
    file = io.BytesIO(data)
    headers = [opcodes.parse(file) for _ in range(5)]
    spend(file.tell() * OBJECT_BYTES)
    return storage_values(headers[3].args[0][1].name, data[file.tell() + 8 :])


def storage_values(kind: str, data: bytes) -> NDArray[Any]:
    """numpy has no bfloat16, so that becomes float32, which holds it exactly."""
    values = np.frombuffer(data, _STORAGES.get(kind.removesuffix("Storage"), "u1"))
    if kind == "BFloat16Storage":
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values


def tensor_from(storage: Any, offset: Any, shape: Any, strides: Any, spend: Spend) -> NDArray[Any]:
    shape, strides = _shape(shape), _shape(strides)
    if type(storage) is not np.ndarray or storage.dtype.kind not in "biufc":
        raise ValueError("a tensor lacks its data")
    _spend_on(shape, storage.dtype, spend)
    if 0 in shape:
        return np.zeros(shape, storage.dtype)
    last = _shape((offset,))[0] + sum((n - 1) * s for n, s in zip(shape, strides, strict=True))
    if last >= storage.size:
        raise ValueError(f"a tensor of shape {shape} reaches beyond its data")
    steps = [stride * storage.itemsize for stride in strides]
    return np.ndarray(shape, storage.dtype, storage, offset * storage.itemsize, steps).copy()


def _spend_on(shape: tuple[int, ...], dtype: np.dtype[Any], spend: Spend) -> None:
    """An empty array can still have any number of rows, each of which would become an object."""
    size = math.prod(shape) * dtype.itemsize
    spend(size or OBJECT_BYTES * math.prod(shape[: shape.index(0)] if 0 in shape else shape))


def _check_text(array: NDArray[Any]) -> None:
    for name in array.dtype.names or ():
        _check_text(array[name])
    if array.dtype.kind == "U" and np.frombuffer(array.tobytes(), "u4").max(initial=0) > 0x10FFFF:
        raise ValueError("an array of text holds something else")


def _dtype(dtype: Any) -> np.dtype[Any]:
    if not isinstance(dtype, np.dtype):
        raise ValueError("an array lacks its dtype")
    return dtype


def _shape(shape: Any) -> tuple[int, ...]:
    if type(shape) is not tuple or len(shape) > 64:
        raise ValueError("an array lacks its shape")
    if not all(type(size) is int and 0 <= size < 1 << 63 for size in shape):
        raise ValueError("an array has an impossible shape")
    return shape
