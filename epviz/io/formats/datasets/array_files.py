"""npz and HDF5 files. Listing reads their rewards and flags, and an episode its own rows."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import PurePath
from typing import IO, NamedTuple

from epviz.engine.chunks import Chunk
from epviz.io import limits
from epviz.io.catalog import Entry, FileNote
from epviz.io.disk import FileVersion
from epviz.io.errors import LoadError, reporting
from epviz.io.formats.contract import Format, Fragment, Input, Noted
from epviz.io.formats.datasets import members, minari_folders
from epviz.io.formats.datasets.conventions import FileLayout, Interpreter, UnclearLayout, is_column
from epviz.io.formats.datasets.hdf5_members import Hdf5File, is_hdf5
from epviz.io.formats.datasets.npz_members import SUFFIX, npz_members

OPEN_FILES = 4
"""So many files keep their layout, and what was unpacked of them, between two episodes."""


class NpzFormat(Format):
    name = "npz"

    def knows_zip(self, members: list[str]) -> bool:
        return bool(members) and all(name.endswith(SUFFIX) for name in members)

    def entries(self, given: Input) -> Iterator[Entry | Fragment]:
        return _entries(given, is_npz=True)


class Hdf5Format(Format):
    name = "HDF5"

    def knows_stream(self, stream: IO[bytes]) -> bool:
        return is_hdf5(stream)

    def entries(self, given: Input) -> Iterator[Entry | Fragment]:
        if minari_folders.is_main_file(given.path):
            return minari_folders.dataset_entries(given)
        return _entries(given, is_npz=False)


class _OpenLayout(NamedTuple):
    layout: FileLayout
    lock: threading.Lock


@lru_cache(maxsize=OPEN_FILES)
def _opened(file: FileVersion, is_npz: bool, process: int) -> _OpenLayout:
    """By process too, since a forked one must not inherit a lock that is taken."""
    allowance = limits.declared_allowance(file.size)
    try:
        if is_npz:
            stored = npz_members(file.path, is_column)
            layout = Interpreter(stored, allowance, f"numpy.load({file.name!r})").layout()
        else:
            hdf5 = Hdf5File(file.path)
            with hdf5.opened() as root:
                opener = f"h5py.File({file.name!r})"
                layout = Interpreter(hdf5.members(root), allowance, opener).layout()
    except UnclearLayout as error:
        raise LoadError(file.name, str(error)) from None
    return _OpenLayout(layout, threading.Lock())


def _entries(given: Input, is_npz: bool) -> Iterator[Entry | Fragment]:
    file = FileVersion.at(given.path, given.name)
    layout = _opened(file, is_npz, os.getpid()).layout
    if not layout.episodes:
        raise ValueError("it holds no steps")
    prefix = members.id_prefix(PurePath(given.name).name, given)
    for number, (table, run) in enumerate(layout.episodes):
        read = _ArrayRead(file, is_npz, prefix, number)
        paid = float(table.rewards[run.start : run.stop].sum(dtype=float))
        yield Entry(read.id, 0, run.stop - run.start, paid, read)
    texts = [members.left_out_text(layout.left_out)] if layout.left_out else []
    for text in (*layout.notes, *texts):
        yield Noted(FileNote(given.name, text))


@dataclass
class _ArrayRead:
    """Reads one episode. Users' pickles of what `load` gives name this class."""

    file: FileVersion
    is_npz: bool
    prefix: str
    number: int

    @property
    def id(self) -> str:
        return f"{self.prefix}/episode_{self.number}"

    def __call__(self) -> Chunk:
        with reporting(self.file.name):
            self.file.require_unchanged()
            layout, lock = _opened(self.file, self.is_npz, os.getpid())
            table, run = layout.episodes[self.number]
            with lock:
                chunk = table.episode(run, self.prefix, limits.archive_allowance(self.file.size))
        chunk.id_ = self.id
        return chunk
