"""One array of one leaf, in numpy or torch. The only engine module that knows about torch.

torch is imported only when a device is asked for: a tensor cannot exist before someone else has
imported it. Nothing here reads a tensor on the host, except `to_host`.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from epviz.extras import require

Array: TypeAlias = Any  # A numpy array or a torch tensor.
Device: TypeAlias = Any  # A torch.device, or None for numpy.

NUMERIC_KINDS = "biufc"
_EXACT_IN_FLOAT64 = 2**53
_COMMON_NUMBERS = {bool, int, float, np.bool_, np.int32, np.int64, np.float32, np.float64}
_NO_TENSORS = {*_COMMON_NUMBERS, np.ndarray}
# torch cannot index, fill or promote these types, or lacks them.
_WIDER_IN_TORCH = {"uint16": "int32", "uint32": "int64", "uint64": "int64", "float128": "float64"}
_NARROWER = {"float64": "float32", "complex128": "complex64"}


def is_tensor(value: object) -> bool:
    if type(value) is np.ndarray:
        return False
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or is_tensor(value)


def is_object(leaf: Array) -> bool:
    """Whether a leaf holds text, None or ragged values, one Python object a row."""
    return isinstance(leaf, np.ndarray) and leaf.dtype.kind == "O"


def device_of(leaf: Array) -> Device:
    return leaf.device if is_tensor(leaf) else None


def resolve_device(device: Any) -> Device:
    """The torch device, with its index, on which tensors made for `device` land."""
    torch = require("torch", "torch")
    try:
        wanted = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(
            f"Expected a torch device such as 'cpu' or 'cuda:0', got {device!r}."
        ) from error
    if wanted.type == "cuda" and (wanted.index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f"Cannot use device {str(wanted)!r}: this torch build sees "
            f"{torch.cuda.device_count()} CUDA devices. Use 'cpu', or a machine with CUDA."
        )
    return torch.empty(0, device=wanted).device


def to_host(value: Any) -> Any:
    """A tensor as numpy (floats that numpy lacks become float32); anything else as it is."""
    if not is_tensor(value):
        return value
    torch = sys.modules["torch"]
    if value.device.type == "meta":
        raise ValueError("Tensors on the meta device have shapes but no values to read.")
    value = value.detach().cpu()
    if value.is_floating_point() and value.dtype not in (torch.half, torch.float, torch.double):
        value = value.float()
    return value.numpy()


def move(leaf: Array, device: Device) -> Array:
    """`leaf` on `device`, or as numpy for None. May share memory. Objects stay on the host."""
    if device is None:
        return to_host(leaf)
    if is_tensor(leaf):
        dtype = _dtype_on(device, str(leaf.dtype).removeprefix("torch."))
        if leaf.is_cpu:  # Converted first, since the device may not know its present type.
            leaf = leaf.to(dtype)
        return leaf.to(device, dtype)
    if leaf.dtype.kind not in NUMERIC_KINDS:
        return leaf
    if leaf.dtype == np.uint64 and leaf.max(initial=0) > np.iinfo(np.int64).max:
        return objects(leaf.tolist()) if leaf.ndim else leaf
    # torch refuses read-only and reversed arrays.
    plain = np.require(leaf, _name_on(device, leaf.dtype.name), ["C", "W"])
    # Only CUDA is known to be done with host memory when such a copy returns.
    return sys.modules["torch"].from_numpy(plain).to(device, non_blocking=_kind(device) == "cuda")


def _kind(device: Device) -> str:
    return str(device).partition(":")[0]


def _name_on(device: Device, dtype: str) -> str:
    """The name of the type in which a device holds values of a type."""
    dtype = _WIDER_IN_TORCH.get(dtype, dtype)
    return _NARROWER[dtype] if dtype in _NARROWER and not _has_doubles(device) else dtype


def _dtype_on(device: Device, dtype: str) -> Any:
    return getattr(sys.modules["torch"], _name_on(device, dtype))


@cache
def _has_doubles(device: Device) -> bool:
    """Apple's MPS has no float64, and says so only by refusing it."""
    torch = sys.modules["torch"]
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return True


def objects(rows: Sequence[Any]) -> NDArray[np.object_]:
    return np.fromiter(rows, dtype=object, count=len(rows))


def stack(rows: Sequence[Any], device: Device) -> Array:
    """Rows as one array, promoted to a dtype that holds them all, else as objects."""
    kinds = set(map(type, rows))
    torch = None if kinds <= _NO_TENSORS else sys.modules.get("torch")
    if torch is not None and any(issubclass(kind, torch.Tensor) for kind in kinds):
        return _stack_tensors(rows, device)
    if str in kinds or bytes in kinds:
        return objects(rows)
    try:
        stacked = _stack_alike(rows, *kinds) if len(kinds) == 1 else np.array(rows)
    except (ValueError, TypeError, RuntimeError):
        return objects(rows)
    if stacked.dtype.kind not in NUMERIC_KINDS or (stacked.size == 0 and np.ndarray not in kinds):
        return objects(rows)
    if stacked.dtype.kind == "f" and not kinds.isdisjoint((int, np.int64, np.uint64)):
        whole = (row for row in rows if isinstance(row, int | np.integer))
        if any(abs(int(row)) > _EXACT_IN_FLOAT64 for row in whole):
            return objects(rows)
    return stacked if device is None else move(stacked, device)


def _stack_alike(rows: Sequence[Any], kind: type) -> Array:
    """`np.array(rows)` for rows of one type, but quicker for numbers and for many small arrays."""
    if kind in _COMMON_NUMBERS:
        with suppress(OverflowError):
            return np.fromiter(rows, kind, len(rows))
    if kind is not np.ndarray or rows[0].ndim == 0 or len(set(map(len, rows))) > 1:
        return np.array(rows)
    return np.concatenate(rows).reshape(len(rows), *rows[0].shape)


def _stack_tensors(rows: Sequence[Any], device: Device) -> Array:
    if device is None:
        return stack([to_host(row) for row in rows], None)
    numbers = int | float | np.number | np.bool_ | np.ndarray
    moved = [
        move(np.asarray(row), device)
        if isinstance(row, numbers)
        else (move(row, device) if is_tensor(row) else row)
        for row in rows
    ]
    if not all(is_tensor(row) and row.shape == moved[0].shape for row in moved):
        return objects(moved)
    if len({row.is_floating_point() for row in moved}) > 1:
        widest = _dtype_on(device, "float64")  # As numpy: torch would round the whole numbers.
        moved = [row.to(widest) for row in moved]
    return sys.modules["torch"].stack(moved)


def concatenate(parts: Sequence[Array]) -> Array:
    if is_tensor(parts[0]):
        return sys.modules["torch"].cat(list(parts))
    return np.concatenate(parts)


def side_by_side(parts: Sequence[Array]) -> Array:
    """Stacks batches along a new second axis."""
    return (sys.modules["torch"] if is_tensor(parts[0]) else np).stack(list(parts), 1)


def windows(leaf: Array, size: int) -> Array:
    """A view in which row k holds the rows from k up to k + size."""
    if is_tensor(leaf):
        return leaf.unfold(0, size, 1).movedim(-1, 1)
    shape = (len(leaf) - size + 1, size, *leaf.shape[1:])
    if leaf.dtype.hasobject or not leaf.flags.c_contiguous or not leaf.size:
        return side_by_side([leaf[k : k + shape[0]] for k in range(size)])
    row = leaf.nbytes // len(leaf)
    return read_only(np.ndarray(shape, leaf.dtype, leaf, 0, (row, row, *leaf.strides[1:])))


def clone(leaf: Array) -> Array:
    return leaf.clone() if is_tensor(leaf) else leaf.copy()


def trimmed(leaf: Array) -> Array:
    """`leaf`, or a copy if it is a view of a larger tensor, all of which a pickle would hold."""
    return (
        leaf.clone() if is_tensor(leaf) and leaf.untyped_storage().nbytes() > leaf.nbytes else leaf
    )


def read_only(leaf: Array) -> Array:
    """Locks a numpy array in place. torch has no such lock."""
    if isinstance(leaf, np.ndarray):
        leaf.setflags(False)  # type: ignore[call-arg]  # The keyword form is twice as slow.
    return leaf


def holds(leaf: Array, rows: Array) -> bool:
    """Whether `rows` can be written into `leaf` without loss."""
    if leaf.shape[1:] != rows.shape[1:] or type(leaf) is not type(rows):
        return False
    if leaf.dtype == rows.dtype:
        return True
    if is_tensor(leaf):
        torch = sys.modules["torch"]
        if leaf.is_floating_point() and not rows.is_floating_point():
            return bool(leaf.dtype == torch.double and not rows.is_complex())
        return bool(torch.promote_types(leaf.dtype, rows.dtype) == leaf.dtype)
    to_float = leaf.dtype.kind == "f" and rows.dtype.kind in "iu" and rows.size > 0
    if to_float and max(int(rows.max()), -int(rows.min())) > _EXACT_IN_FLOAT64:
        return False
    return bool(np.can_cast(rows.dtype, leaf.dtype))


def widen(value: Any) -> Any:
    """A value in a type that is safe to add in: small ints wrap around, and half floats stall."""
    if is_tensor(value):
        if value.is_floating_point():
            return value.float() if value.element_size() < 4 else value
        return value if value.is_complex() else value.long()
    if isinstance(value, np.generic | np.ndarray):
        if value.dtype.kind in "biu":
            return value.astype(np.int64)
        if value.dtype == np.float16:
            return value.astype(np.float32)
    return value


def allocate(like: Array, size: int) -> Array:
    shape = (size, *like.shape[1:])
    return like.new_empty(shape) if is_tensor(like) else np.empty(shape, like.dtype)


def index_for(leaf: Array, rows: NDArray[Any]) -> Array:
    """A host index or mask, placed where it can index `leaf`."""
    return move(rows, leaf.device) if is_tensor(leaf) else rows


def take(leaf: Array, rows: NDArray[np.intp]) -> Array:
    """A copy of the given rows, with the shape of `rows` as its leading axes."""
    return leaf[index_for(leaf, rows)] if is_tensor(leaf) else leaf.take(rows, axis=0)


def full(like: Array, leading: tuple[int, ...], fill: Any) -> Array:
    """`fill` in rows like those of `like`, promoted if their dtype cannot hold it."""
    shape = leading + tuple(like.shape[1:])
    if type(like) is np.ndarray and type(fill) is int and fill == 0:
        return np.zeros(shape, like.dtype)
    if is_object(like):
        return objects([fill] * int(np.prod(leading))).reshape(leading)
    if is_tensor(like):
        if is_array(fill):
            return move(fill, like.device).to(like.dtype).expand(shape).clone()
        if like.is_floating_point() or like.is_complex():
            return like.new_full(shape, fill)
        host_dtype = np.dtype(str(like.dtype).removeprefix("torch."))
        dtype = _dtype_on(like.device, _dtype_with(host_dtype, fill).name)
        return like.new_full(shape, fill, dtype=dtype)
    return np.full(shape, fill, _dtype_with(like.dtype, fill))


def _dtype_with(dtype: np.dtype[Any], fill: Any) -> np.dtype[Any]:
    if type(fill) in (int, float) and (dtype.kind == "f" or fill == 0):
        return dtype
    value = np.asarray(fill)
    if value.dtype.kind not in NUMERIC_KINDS:
        return np.dtype(object)
    with np.errstate(invalid="ignore"):
        fits = dtype.kind in "fc" or np.array_equal(value.astype(dtype), value)
    return dtype if fits else np.result_type(dtype, value.dtype)


def put(leaf: Array, rows: NDArray[np.intp], values: Array) -> None:
    """Writes `values` over the given rows, in place."""
    if is_tensor(leaf):
        leaf.index_copy_(0, index_for(leaf, rows), values.to(leaf.dtype))
    else:
        leaf[rows] = values


def segment_sums(leaf: Array, bounds: NDArray[np.intp]) -> Array:
    """Row k is the sum of `leaf[bounds[k]:bounds[k + 1]]`; `bounds` spans the whole leaf."""
    counts = np.diff(bounds)
    if counts.max(initial=0) > 1:
        leaf = widen(leaf)
    if is_tensor(leaf):
        owners = index_for(leaf, np.repeat(np.arange(len(counts)), counts))
        return leaf.new_zeros((len(counts), *leaf.shape[1:])).index_add_(0, owners, leaf)
    paid = counts > 0
    sums = np.add.reduceat(leaf, bounds[:-1][paid], axis=0) if len(leaf) else leaf
    out = np.zeros((len(counts), *leaf.shape[1:]), sums.dtype)
    out[paid] = sums
    return out


def one_hot(values: Any, depths: NDArray[Any], starts: NDArray[Any]) -> Array:
    """float32 one-hot vectors, joined along the last axis. Trailing axes match `depths`."""
    values = values if is_tensor(values) else np.asarray(values)
    flat = values.reshape(*values.shape[: values.ndim - depths.ndim], depths.size)
    slot_of = np.repeat(np.arange(depths.size), depths.ravel())
    classes = np.concatenate(
        [np.arange(s, s + n) for s, n in zip(starts.ravel(), depths.ravel(), strict=True)]
    )
    hot = flat[..., index_for(flat, slot_of)] == index_for(flat, classes)
    if is_tensor(hot):
        return hot.float()
    if hot.sum() != flat.size:
        raise ValueError(
            f"Cannot one-hot {values}: expected whole numbers from {starts} to "
            f"{starts + depths - 1}. Check the episode's space."
        )
    return hot.astype(np.float32)
