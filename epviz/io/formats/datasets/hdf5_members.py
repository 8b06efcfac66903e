"""The members of an HDF5 file. Nothing is read that lies in another file or needs a plugin."""

from __future__ import annotations

import contextlib
import io
import math
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from epviz.extras import require
from epviz.io import limits
from epviz.io.formats.datasets.members import FileArray, Nest, Unread

SIGNATURE = b"\x89HDF\r\n\x1a\n"
BLOCK_BYTES = 1 << 20
_FILTERS = {1: "gzip", 2: "shuffle", 3: "fletcher32", 4: "szip", 6: "scaleoffset", 32000: "lzf"}
_RAGGED_ROWS = 64


def is_hdf5(stream: IO[bytes]) -> bool:
    """A user block of 512 bytes, or twice that, and so on, may come before the signature."""
    offset = 0
    while True:
        stream.seek(offset)
        if (found := stream.read(len(SIGNATURE))) in (SIGNATURE, b""):
            return bool(found)
        offset = 2 * offset or 512


class _Guarded(io.BufferedReader):
    """HDF5 can loop for ever on a damaged heap, which is where it keeps text and ragged rows.

    So the sizes of a heap's entries are tested as HDF5 reads it.
    """

    def readinto(self, buffer: Any) -> int:
        start, count = self.tell(), super().readinto(buffer)
        if bytes(memoryview(buffer)[:8]) == b"GCOL\1\0\0\0":
            self.seek(start + 8)
            size = int.from_bytes(self.read(8), "little")
            heap, at = self.read(min(max(size - 16, 0), os.fstat(self.fileno()).st_size)), 0
            while at + 16 <= len(heap):
                index, length = struct.unpack_from("<H6xQ", heap, at)
                step = 16 + length + -length % 8 if index else length
                if not 0 < step <= len(heap) - at:
                    raise OSError("an entry of a heap has an impossible size")
                at += step
            self.seek(start + count)
        return count


class Hdf5File:
    """It is open only while it is read, and never locked, so its owner can still write to it."""

    def __init__(self, path: Path) -> None:
        self._h5py = require("h5py", "hdf5")
        self._path, self._root, self.size = path, None, path.stat().st_size

    @contextlib.contextmanager
    def opened(self) -> Iterator[Any]:
        """The root group. One thread at a time may use it, any number of times over."""
        if self._root is not None:
            yield self._root
            return
        try:
            with (
                _Guarded(io.FileIO(self._path)) as stream,
                self._h5py.File(stream, "r") as self._root,
            ):
                yield self._root
        except OSError as error:
            if error.errno:
                raise
            raise ValueError(f"it is cut short or damaged (HDF5: {error})") from error
        finally:
            self._root = None

    def child(self, group: Any, name: str) -> Any:
        """A group, a dataset or `Unread`. `name` is one of the group's own."""
        if group.id.links.get_info(name.encode()).type != self._h5py.h5l.TYPE_HARD:
            return Unread("is a link, which epviz does not follow")
        return group[name]

    def members(self, group: Any, names: list[str] | None = None) -> dict[str, Nest]:
        """All that is in a group, or under some of its names."""
        allowance, seen = limits.declared_allowance(self.size), {group.id}

        def walk(item: Any, depth: int) -> Nest:
            if isinstance(item, Unread):
                return item
            if isinstance(item, self._h5py.Dataset):
                if reason := self._refusal(item):
                    return Unread(reason)
                allowance.spend(math.prod(size or 1 for size in item.shape) * item.dtype.itemsize)
                return _Hdf5Member(self, item)
            if not isinstance(item, self._h5py.Group):
                return Unread("is no array")
            if item.id in seen:
                return Unread("is a second name of a group")
            if depth > limits.MAX_DEPTH:
                raise limits.too_deep()
            seen.add(item.id)
            return {name: walk(self.child(item, name), depth + 1) for name in item}

        return {name: walk(self.child(group, name), 1) for name in names or group}

    def _refusal(self, dataset: Any) -> str | None:
        made, h5py = dataset.id.get_create_plist(), self._h5py
        if made.get_layout() == h5py.h5d.VIRTUAL or made.get_external_count():
            return "has its data in other files, which epviz does not open"
        codes = [made.get_filter(at)[0] for at in range(made.get_nfilters())]
        if unknown := [code for code in codes if _FILTERS.get(code) not in h5py.filters.decode]:
            return f"needs the plugin for HDF5's filter {unknown[0]}. Save it with gzip or lzf"
        if sum(_FILTERS[code] in ("gzip", "szip", "lzf") for code in codes) > 1:
            return "is compressed twice over"
        if dataset.shape is None:
            return "has no data"
        if dataset.dtype.hasobject and h5py.check_vlen_dtype(dataset.dtype) is None:
            return "holds references, or records of varying size"
        if math.prod(dataset.chunks or ()) * dataset.dtype.itemsize > limits.MAX_CELL_BYTES:
            return f"has chunks so large that {limits.too_large(limits.MAX_CELL_BYTES)}"
        return None


class _Hdf5Member(FileArray):
    """It keeps the block of rows that was read last, so that a chunk is not unpacked many times."""

    def __init__(self, file: Hdf5File, dataset: Any) -> None:
        self._file, self._name = file, dataset.name
        self.shape, self.dtype = dataset.shape, dataset.dtype
        chunk = dataset.chunks[0] if dataset.chunks else 1
        self._step = chunk * max(BLOCK_BYTES // (chunk * self.row_bytes), 1)
        if self.dtype.hasobject or self._step * self.row_bytes > limits.MAX_CELL_BYTES:
            self._step = 1
        self._held, self._block = range(0), np.empty(0)

    def _stored(self, rows: slice | None) -> NDArray[Any]:
        if not self.shape:
            with self._file.opened() as root:
                return _decoded(np.asarray(root[self._name][...]))
        start, stop, _ = (rows or slice(None)).indices(self.shape[0])
        if stop - start == self.shape[0]:  # No other episode has a use for it.
            with self._file.opened() as root:
                return self._rows(root[self._name], range(stop))
        if start not in self._held or stop > self._held.stop:
            held = range(start - start % self._step, min(stop + -stop % self._step, self.shape[0]))
            with self._file.opened() as root:
                self._held, self._block = held, self._rows(root[self._name], held)
        return self._block[start - self._held.start : stop - self._held.start]

    def _rows(self, dataset: Any, rows: range) -> NDArray[Any]:
        if not self.dtype.hasobject or not rows:
            return np.asarray(dataset[rows.start : rows.stop])
        # Any number of rows may point to the same long value.
        allowance, parts = limits.archive_allowance(self._file.size), []
        for at in rows[::_RAGGED_ROWS]:
            parts.append(dataset[at : min(at + _RAGGED_ROWS, rows.stop)])
            allowance.spend(sum(128 + getattr(v, "nbytes", len(v)) for v in parts[-1].flat))
        return _decoded(np.concatenate(parts))


def _decoded(array: NDArray[Any]) -> NDArray[Any]:
    """h5py gives text as bytes."""
    if array.dtype.hasobject:
        for at, value in enumerate(array.flat):
            if isinstance(value, bytes):
                array.flat[at] = value.decode(errors="replace")
    return array
