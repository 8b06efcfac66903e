"""Entries for the chunks of pickle files, of which only the most recently used stay in memory."""

from __future__ import annotations

import copy
import math
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from pathlib import Path

from epviz.engine.chunks import Chunk
from epviz.io import archives
from epviz.io.catalog import Entry
from epviz.io.disk import FileVersion
from epviz.io.errors import reporting
from epviz.io.formats.pickles import pickled_episodes

KEPT_BYTES = 128 << 20
"""The size of the files whose chunks one load keeps. The last one used is kept at any size."""


def chunks_of(path: Path, tell: Callable[[int], None] | None = None) -> list[Chunk]:
    """The chunks of a pickle, or of the archive that `torch.save` puts around one."""
    with path.open("rb") as file:
        if file.read(4) != b"PK\x03\x04":
            file.seek(0)
            return pickled_episodes.chunks_in(file.read(), tell)
    allowance = archives.Allowance(path.stat().st_size)
    with zipfile.ZipFile(path) as archive:
        folder = archives.torch_folder(archive)

        def member(name: str) -> bytes:
            return archives.read_member(archive, f"{folder}/{name}", allowance)

        return pickled_episodes.chunks_in(
            member("data.pkl"), None, lambda key: member(f"data/{key}")
        )


class PickleFiles:
    """The pickle files of one load. Each is read whole when it is added, to find its faults."""

    def __init__(self) -> None:
        self._kept: OrderedDict[FileVersion, list[Chunk]] = OrderedDict()
        self._size = 0

    def add(self, path: Path, name: str, tell: Callable[[int], None]) -> list[Entry]:
        file, entries = FileVersion.at(path), []
        for index, chunk in enumerate(self._chunks(file, tell)):
            window, read = chunk._readable(), partial(self._read, file, name, index)
            paid = window.paid()
            known = paid if math.isfinite(paid) else None
            entries.append(Entry(str(chunk.id_), window.start, window.stop, known, read))
        return entries

    def _read(self, file: FileVersion, name: str, index: int) -> Chunk:
        with reporting(name):
            return copy.copy(self._chunks(file)[index])

    def _chunks(self, file: FileVersion, tell: Callable[[int], None] | None = None) -> list[Chunk]:
        if file not in self._kept:
            file.require_unchanged()
            self._kept[file] = chunks_of(file.path, tell)
            self._size += file.size
            while self._size > KEPT_BYTES and len(self._kept) > 1:
                self._size -= self._kept.popitem(last=False)[0].size
        self._kept.move_to_end(file)
        return self._kept[file]
