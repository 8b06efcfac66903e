"""Entries for the chunks of pickle files, of which only the most recently used stay in memory."""

from __future__ import annotations

import copy
import math
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from epviz.engine.chunks import Chunk
from epviz.io import archives, pickles
from epviz.io.catalog import Entry
from epviz.io.errors import LoadError
from epviz.io.reporting import reporting

KEPT_BYTES = 128 << 20
"""The size of the files whose chunks one load keeps. The last one used is kept at any size."""


@dataclass(frozen=True)
class _File:
    path: Path
    name: str
    size: int
    changed: int
    torch_folder: str | None

    @staticmethod
    def at(path: Path, name: str, torch_folder: str | None) -> _File:
        status = path.stat()
        return _File(path.absolute(), name, status.st_size, status.st_mtime_ns, torch_folder)

    def read(self, tell: Callable[[int], None] | None) -> list[Chunk]:
        if self != _File.at(self.path, self.name, self.torch_folder):
            raise LoadError(self.name, "it has changed since it was loaded. Load it again.")
        if self.torch_folder is None:
            return pickles.chunks_in(self.path.read_bytes(), tell)
        allowance = archives.Allowance(self.size)
        with zipfile.ZipFile(self.path) as archive:

            def member(name: str) -> bytes:
                return archives.read_member(archive, f"{self.torch_folder}/{name}", allowance)

            return pickles.chunks_in(member("data.pkl"), None, lambda key: member(f"data/{key}"))


def chunks_of(path: Path, name: str, torch_folder: str | None) -> list[Chunk]:
    """The chunks of one file, of which nothing is kept here."""
    return _File.at(path, name, torch_folder).read(None)


class PickleFiles:
    """The pickle files of one load. Each is read whole when it is added, to find its faults."""

    def __init__(self) -> None:
        self._kept: OrderedDict[_File, list[Chunk]] = OrderedDict()
        self._size = 0

    def add(
        self, path: Path, name: str, tell: Callable[[int], None], torch_folder: str | None = None
    ) -> list[Entry]:
        file, entries = _File.at(path, name, torch_folder), []
        for index, chunk in enumerate(self._chunks(file, tell)):
            window, read = chunk._readable(), partial(self._read, file, index)
            paid = window.paid()
            known = paid if math.isfinite(paid) else None
            entries.append(Entry(str(chunk.id_), window.start, window.stop, known, read))
        return entries

    def _read(self, file: _File, index: int) -> Chunk:
        with reporting(file.name):
            return copy.copy(self._chunks(file)[index])

    def _chunks(self, file: _File, tell: Callable[[int], None] | None = None) -> list[Chunk]:
        if file not in self._kept:
            self._kept[file] = file.read(tell)
            self._size += file.size
            while self._size > KEPT_BYTES and len(self._kept) > 1:
                self._size -= self._kept.popitem(last=False)[0].size
        self._kept.move_to_end(file)
        return self._kept[file]
