"""The members of an npz file. Pickled ones are read as data, and large ones stay on disk."""

from __future__ import annotations

import math
import shutil
import tempfile
import tokenize
import weakref
import zipfile
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from epviz.engine import leaves
from epviz.io import archives, limits
from epviz.io.disk import FileVersion
from epviz.io.formats.datasets.members import FileArray, InMemory, Nest, Unread, mapped
from epviz.io.formats.epv import zip_layout
from epviz.io.formats.pickles import unpickler
from epviz.io.formats.pickles.pickled_episodes import inert

SUFFIX = ".npy"
IN_MEMORY_BYTES = 16 << 20


def npz_members(path: Path, is_wanted: Callable[[str], bool]) -> dict[str, Nest]:
    """Nested by the slashes in their names. A pickle is parsed only if its name `is_wanted`."""
    found: dict[str, Nest] = {}
    allowance = limits.archive_allowance(path.stat().st_size)
    with zipfile.ZipFile(path) as archive:
        allowance.spend(sum(info.file_size for info in archive.infolist() if info.compress_type))
        for info in archive.infolist():
            name = info.filename.removesuffix(SUFFIX)
            *groups, last = name.split("/")
            if len(groups) > limits.MAX_DEPTH:
                raise limits.too_deep()
            group = found
            for key in groups:
                group = group.setdefault(key, {}) if isinstance(group, dict) else group
            if not isinstance(group, dict) or last in group:
                raise ValueError(f"the name of its member {name!r} clashes with another's")
            group[last] = _member(path, archive, info, is_wanted(name))
    return found


def _member(path: Path, archive: zipfile.ZipFile, info: zipfile.ZipInfo, is_wanted: bool) -> Nest:
    with archives.open_member(archive, info) as stream:
        try:
            version = npy.read_magic(stream)
            read = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
            shape, is_fortran, dtype = read(stream)
        except (ValueError, SyntaxError, tokenize.TokenError) as error:
            raise ValueError(f"the header of its member {info.filename!r} is damaged") from error
        if dtype.hasobject:
            return _unpickled(stream) if is_wanted else Unread("is pickled")
        start = stream.tell()
    if min(shape, default=0) < 0 or math.prod(shape) * dtype.itemsize != info.file_size - start:
        raise ValueError(
            f"its member {info.filename!r} is cut short or damaged: it declares the shape {shape} "
            f"of {dtype}, and has {info.file_size - start:,} bytes"
        )
    if version == (3, 0):  # Its fields' names are UTF-8, which only `read_array` decodes.
        with archives.open_member(archive, info) as stream:
            return InMemory(npy.read_array(stream, allow_pickle=False))
    return _NpyMember(path, info, start, shape, dtype, is_fortran)


def _unpickled(stream: IO[bytes]) -> Nest:
    try:
        array = inert(unpickler.loads(limits.read_within(stream, limits.MAX_CELL_BYTES)))
    except ValueError as error:
        return Unread(f"is pickled, and {error}")
    if not isinstance(array, np.ndarray):
        return Unread("is a pickle of something other than an array")
    if array.shape or not isinstance(array.item(), dict):
        return InMemory(array)
    return mapped(_column, array.item())  # numpy wraps a dict of columns in an array with no axes.


def _column(value: Any) -> FileArray:
    return InMemory(leaves.objects(value) if isinstance(value, list) else np.asarray(value))


class _NpyMember(FileArray):
    """Its bytes are gone through once, when it is first read, which also tests their checksum."""

    def __init__(
        self,
        path: Path,
        info: zipfile.ZipInfo,
        start: int,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        is_fortran: bool,
    ) -> None:
        self._path, self._info, self._start = path, info, start
        self.shape, self.dtype = shape, dtype
        self._order: Any = "F" if is_fortran else "C"

    @cached_property
    def _place(self) -> bytes | tuple[Path | IO[bytes], int]:
        """Its data, or a file and the offset of its data in that."""
        info = self._info
        with zipfile.ZipFile(self._path) as archive, archives.open_member(archive, info) as stream:
            if info.file_size <= IN_MEMORY_BYTES:
                return limits.read_within(stream, info.file_size)[self._start :]
            if info.compress_type:
                copy = tempfile.TemporaryFile(prefix="epviz-")  # noqa: SIM115
                weakref.finalize(self, copy.close)
                shutil.copyfileobj(stream, copy)
                copy.flush()
                return copy, self._start
            while stream.read(1 << 20):
                pass
        place = zip_layout.place_of(FileVersion.at(self._path), info.filename)
        return self._path, place.offset + self._start

    def _stored(self, rows: slice | None) -> NDArray[Any]:
        place = self._place
        whole: NDArray[Any]
        if isinstance(place, bytes):
            whole = np.ndarray(self.shape, self.dtype, place, order=self._order)
        else:
            whole = np.memmap(place[0], self.dtype, "r", place[1], self.shape, self._order)
        return np.asarray(whole if rows is None else whole[rows])
