"""Which episodes a run has, and which files each needs. A cached file is read only on demand."""

from __future__ import annotations

import math
import os
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NoReturn

from epviz.io import discovery, disk, limits
from epviz.io.archives import Scratch
from epviz.io.cache import Label, RunCache
from epviz.io.catalog import Entry, announce
from epviz.io.errors import LoadError
from epviz.io.file_list import FileList, RunFile, needing_room
from epviz.io.formats.capture.folders import ROTATED_AWAY, is_rotated_away
from epviz.io.index import FILE_BITS, Index, as_text
from epviz.io.loader import HELD_FILES
from epviz.io.progress import Progress
from epviz.io.tracer import SHARING, Tracer
from epviz.io.workers import Workers

PIECEMEAL_SHARE = 0.25
"""Once so much of a run has been listed for single episodes, all of it is listed in one pass."""

_NUMBERING = f"""
CREATE TABLE episodes AS SELECT id, sum(mark) AS mark, sum(version) AS version FROM traces
    GROUP BY id HAVING min(place) NOT NULL ORDER BY min((file << {FILE_BITS}) + place);
"""
_LOOK_UPS = """
CREATE INDEX IF NOT EXISTS traces_by_id ON traces (id);
CREATE INDEX IF NOT EXISTS touches_by_key ON touches (key);
"""


class RunMap:
    """The episodes of some paths, in order of first appearance. An item is the entries of one.

    It takes and raises what `index_of` does, and has an index's attributes. Any thread may read.

    Entries come from an index of some of the files. That has an episode whole, and as it was when
    the map was made, if both give it the same mark.

    Args:
        workers: They parse the files that have to be parsed whole.
    """

    def __init__(
        self,
        paths: Sequence[str | os.PathLike[str]],
        progress: bool | None = None,
        workers: Workers | None = None,
        repeats: bool = False,
    ) -> None:
        with needing_room():
            self._files = FileList(paths, repeats)
            sources = [os.path.abspath(Path(path).expanduser()) for path in paths]  # noqa: PTH100
            self.cache = RunCache.of(sources, repeats and len(paths) > 1, discovery.format_names())
            self._tracer = Tracer(self._files, self.cache, workers)
            self._tracer.run(progress)
            self._files.db.executescript(_NUMBERING)
        self._lock, self._listing = threading.Lock(), threading.Lock()
        ((self._count,),) = self._rows("SELECT count(*) FROM episodes")
        remarks = [each for _, each in sorted(self._tracer.remarks.items())]
        self.problems = self._files.problems + [p for each in remarks for p in each.problems]
        self.stops = [stop for each in remarks for stop in each.stops]
        self.notes = [note for each in remarks for note in each.notes]
        announce(self.notes, stacklevel=5)
        self.files_read = self._files.count + sum(each.files_read - 1 for each in remarks)
        self.kept: list[Any] = self._tracer.indexes
        self._recent: deque[Index] = deque(maxlen=4)
        self._held: dict[int, disk.HeldFile | None] = {}
        self._bytes_listed, self._has_listed_all, self._is_holding = 0, False, False

    def _rows(self, query: str, *values: Any) -> list[Any]:
        with self._lock:
            return self._files.db.execute(query, values).fetchall()

    def __len__(self) -> int:
        return self._count

    def labels(self, positions: Sequence[int]) -> list[Label]:
        """The id of each of some episodes, and a version that changes when it does."""
        if not positions:
            return []
        first, last = min(positions), max(positions)
        query = "SELECT id, version FROM episodes WHERE rowid BETWEEN ? AND ? ORDER BY rowid"
        if last - first > 8 * len(positions):
            return [self._rows(query, at + 1, at + 1)[0] for at in positions]
        rows = self._rows(query, first + 1, last + 1)
        return [rows[at - first] for at in positions]

    def ids_at(self, positions: Sequence[int]) -> list[str]:
        return [as_text(id_) for id_, _ in self.labels(positions)]

    def has(self, id_: bytes) -> bool:
        self._prepare_look_ups()
        return bool(self._rows("SELECT 1 FROM traces WHERE id = ? LIMIT 1", id_))

    def _prepare_look_ups(self) -> None:
        with self._lock, needing_room():
            self._files.db.executescript(_LOOK_UPS)

    def paths(self) -> Iterator[str]:
        """The files that have chunks."""
        where = "number IN (SELECT file FROM traces UNION SELECT file FROM touches)"
        return (file.path for file in self._some(where))

    def _some(self, where: str) -> Iterator[RunFile]:
        files = self._files.where(where)
        while True:
            with self._lock:
                some = list(islice(files, 256))
            if not some:
                return
            yield from some

    def hold(self) -> None:
        """Keeps the first files open, so that their episodes outlast being saved over."""
        if not self._is_holding:
            first = self._some(f"number <= {HELD_FILES}") if self.cache else ()
            unchanged = (f for f in first if disk.stamp_at(f.path).value == f.stamp)
            regular = (f for f in unchanged if Path(f.path).is_file())
            self._held = {f.number: disk.hold(Path(f.path), f.name) for f in regular}
            self._is_holding = True

    def __getitem__(self, position: int) -> list[Entry]:
        query = "SELECT id, mark FROM episodes WHERE rowid = ?"
        ((id_, mark),) = self._rows(query, range(self._count)[position] + 1)
        if found := self._listed(id_, mark):
            return found
        with self._listing, needing_room():  # Another thread may have listed it meanwhile.
            return self._listed(id_, mark) or self._list(id_, mark)

    def _listed(self, id_: bytes, mark: int) -> list[Entry] | None:
        for index in reversed((*self._recent, *self.kept)):
            if index.mark_of(id_) == mark:
                return index.entries("id = ? ORDER BY place, rowid", id_)
        return None

    def _list(self, id_: bytes, mark: int) -> list[Entry]:
        self._prepare_look_ups()
        own = f"traces WHERE id = x'{id_.hex()}'"
        needed = f"number IN (SELECT file FROM {own} UNION {SHARING.format(own)})"
        if any(not self._held.get(f.number) for f in self._changed(needed)):
            return [self._lost(id_, needed)]
        if self._has_listed_all or self._bytes_listed <= PIECEMEAL_SHARE * self._files.size:
            self._bytes_listed += sum(file.size for file in self._some(needed))
            self._recent.append(index := self._index(needed))
        else:
            self.kept.append(self._index("TRUE"))
            self._has_listed_all = True
            self._recent.clear()
            return self._listed(id_, mark) or self._list(id_, mark)
        return self._listed(id_, mark) or [self._lost(id_, needed, *index.problems[:1])]

    def _changed(self, where: str) -> Iterator[RunFile]:
        return (f for f in self._some(where) if disk.stamp_at(f.path).value != f.stamp)

    def _index(self, where: str) -> Index:
        """Of a held file that has been replaced, it lists a copy."""
        scratch, copies = Scratch(), {}
        for file in self._changed(f"number <= {HELD_FILES} AND {where}"):
            if (held := self._held.get(file.number)) and held.is_intact():
                with held.lock:
                    held.stream.seek(0)
                    blocks = iter(partial(held.stream.read, 1 << 20), b"")
                    copies[file.number] = scratch.write(blocks, limits.archive_allowance(file.size))
        files = (f._replace(path=str(copies.get(f.number, f.path))) for f in self._some(where))
        index, remarks = self._tracer.index(files, Progress(0, 0, False))
        index.kept.append(scratch)
        index.mark(
            (f.number, self._tracer.mark(f, remarks.get(f.number), f.number in copies))
            for f in self._some(where)
        )
        return index

    def _lost(self, id_: bytes, needed: str, problem: LoadError | None = None) -> Entry:
        """Stands for an episode that can no longer be read as it was listed."""
        if problem is None:
            file = next(self._changed(needed), None) or next(self._some(needed))
            gone = ROTATED_AWAY if is_rotated_away(file.path) else "No such file or directory."
            problem = LoadError(file.name, disk.CHANGED if Path(file.path).exists() else gone)
        fail = partial(_fail, problem.path, problem.cause)
        return Entry(as_text(id_), 0, 0, math.nan, fail, source=problem.path)


def _fail(name: str, cause: str) -> NoReturn:
    raise LoadError(name, cause)
