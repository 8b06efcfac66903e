"""What each file adds to a run's list of episodes: from the cache, or else by listing the file.

The cache has no chunks, only a file's traces: the ids that begin in it, and the keys of its
fragments. They hold while the file is unchanged, and so are all files that share a key with it.
"""

from __future__ import annotations

import secrets
import time
from collections.abc import Iterable, Iterator
from itertools import count, islice
from typing import Any

from epviz.io.cache import Label, RunCache
from epviz.io.disk import TICK_SECONDS, fingerprint, stamp_at
from epviz.io.file_list import FileList, RunFile
from epviz.io.index import KEY_MARKS, RUN_WIDE, Index
from epviz.io.loader import Pass, Remarks
from epviz.io.progress import Progress
from epviz.io.workers import Workers

PAGE_TRACES = 1000
"""A file's traces are cached in pages of so many, so that memory need not hold them all."""
AT_ONCE = 64
"""So many pages are fetched or stored together."""
SHARING = "SELECT file FROM touches WHERE key IN (SELECT key FROM {})"
"""The query for the files that share a key with some rows."""

_SHELF = "files"
_SCHEMA = """
CREATE TABLE known (number INTEGER PRIMARY KEY, mark, context);
CREATE TABLE touches (file, key);
CREATE TABLE traces (file, id, key, place, mark, version);
CREATE TABLE stale (number INTEGER PRIMARY KEY);
"""
# A file's context is the sum of its keys' marks, as they were when its traces were made.
_FIND_STALE = f"""
DROP TABLE IF EXISTS keys; {KEY_MARKS.format("known")}
DELETE FROM stale;
INSERT INTO stale SELECT file FROM touches JOIN keys USING (key) GROUP BY file
    HAVING sum(mark) != (SELECT context FROM known WHERE number = file);
"""
_STALE = "number IN stale"
_AROUND_STALE = f"number IN ({SHARING.format('touches WHERE file IN stale')})"


class Tracer:
    """Fills the tables `known`, `touches` and `traces` in the database of a list of files.

    A file's mark stands for its path and content. Where its stamp cannot vouch for the content,
    the mark is one that no other reading of the run has.

    Attributes:
        remarks: As those of a `Pass`, for the whole run.
        indexes: Those that had to be made. Each has some episodes whole.
    """

    def __init__(self, files: FileList, cache: RunCache, workers: Workers | None) -> None:
        self._files, self._db, self._cache, self._workers = files, files.db, cache, workers
        self._salt, self._settled_by = secrets.token_hex(), time.time() + TICK_SECONDS
        self._unstored: list[tuple[Label, Any]] = []
        self._unwritten: dict[str, list[Any]] = {"known": [], "touches": [], "traces": []}
        self.remarks: dict[int, Remarks] = {}
        self.indexes: list[Index] = []

    def run(self, progress: bool | None) -> None:
        self._db.executescript(_SCHEMA)
        self._recall()
        self._db.execute("INSERT INTO stale SELECT number FROM files WHERE number NOT IN "
                         "(SELECT number FROM known)")  # fmt: skip
        # First the new files, then those that share keys with what has come or gone. If the run
        # changes under that, only listing all of it at once gives traces that fit each other.
        self._renew(_STALE, progress)
        for where in (_AROUND_STALE, _AROUND_STALE, "TRUE"):
            self._db.executescript(_FIND_STALE)
            if not self._files.measure(_STALE)[0]:
                break
            self._renew(where, False if progress is False else None)
        self._prune()

    def index(self, files: Iterable[RunFile], bar: Progress) -> tuple[Index, dict[int, Remarks]]:
        reading = Pass(bar, self._workers)
        return reading.run(map(self._settled, files)), reading.remarks

    def _settled(self, file: RunFile) -> RunFile:
        if file.settled_at <= self._settled_by and (wait := file.settled_at - time.time()) > 0:
            time.sleep(min(wait, TICK_SECONDS))
        return file

    def mark(self, file: RunFile, remarks: Remarks | None, is_copy: bool = False) -> int:
        """Of a file that has just been listed, or whose copy has."""
        causes = [problem.cause for problem in remarks.problems] if remarks else []
        stamp = file.stamp if is_copy else stamp_at(file.path).value
        if stamp != file.stamp or file.settled_at > self._settled_by:
            return fingerprint(_label(file), causes, stamp, self._salt)
        return fingerprint(_label(file), causes) if causes else _mark(_label(file))

    def _recall(self) -> None:
        files = self._files.where() if self._cache else iter(())
        while some := list(islice(files, AT_ONCE)):
            pages = self._cache.get(_SHELF, list(map(_label, some)))
            for file, page in zip(some, pages, strict=True):
                if page is not None:
                    self._take(file, *page)
        self._write()

    def _take(self, file: RunFile, head: Any, traces: list[Any]) -> None:
        """Takes a file from the cache, if all its pages are there and hold."""
        mark, context, name, files_read, stops, notes, keys = head
        if name not in (None, file.name):
            return
        for page in count(1):
            self._add("traces", file.number, traces)
            if len(traces) < PAGE_TRACES:
                break
            (traces,) = self._cache.get(_SHELF, [_of_page(_label(file), page, context)])
            if traces is None:
                self._write()
                self._forget(f"= {file.number}")
                return
        self._note(file.number, mark, context, keys)
        if stops or notes or files_read != 1:
            self.remarks[file.number] = Remarks(files_read, [], stops, notes)

    def _note(self, number: int, mark: int, context: int, keys: list[int]) -> None:
        self._unwritten["known"].append((number, mark, context))
        self._add("touches", number, zip(keys))

    def _add(self, table: str, number: int, rows: Iterable[tuple[Any, ...]]) -> None:
        unwritten = self._unwritten[table]
        unwritten += map((number,).__add__, rows)
        if len(unwritten) >= PAGE_TRACES or len(self._unwritten["known"]) >= AT_ONCE:
            self._write()

    def _write(self) -> None:
        for table, rows in self._unwritten.items():
            if rows:
                values = ", ".join("?" * len(rows[0]))
                self._db.executemany(f"INSERT OR REPLACE INTO {table} VALUES ({values})", rows)
                rows.clear()

    def _forget(self, numbers: str) -> None:
        for table in ("traces", "touches"):
            self._db.execute(f"DELETE FROM {table} WHERE file {numbers}")

    def _renew(self, where: str, progress: bool | None) -> None:
        """Lists some files, and replaces the traces of those that are stale or have changed."""
        total, size = self._files.measure(where)
        if not total:
            return
        with Progress(total, size, progress) as bar:
            index, remarks = self.index(self._files.where(where), bar)
        self.indexes.append(index)
        index.mark(
            (f.number, self.mark(f, remarks.get(f.number))) for f in self._files.where(where)
        )
        changed = "INSERT OR IGNORE INTO stale SELECT number FROM known WHERE number = ? AND"
        self._db.executemany(f"{changed} (mark != ? OR {where == 'TRUE'})", index.marks())
        self._forget("IN stale")
        for file in self._files.where(_STALE):
            self._copy(file, index, remarks.get(file.number))
        self._write()
        self._store()

    def _copy(self, file: RunFile, index: Index, remarks: Remarks | None) -> None:
        label, (mark, keys, context) = _label(file), index.about(file.number)
        self._note(file.number, mark, context, keys)
        self.remarks.pop(file.number, None)
        if remarks is not None:
            self.remarks[file.number] = remarks
        said = remarks or Remarks()
        # An episode that has no id, like a note, is called after its file as the user named that.
        name = file.name if RUN_WIDE in keys or said.notes else None
        head = mark, context, name, said.files_read, said.stops, said.notes, keys
        is_kept = self._cache and mark == _mark(label)
        for page, traces in enumerate(_pages(index.traces(file.number))):
            self._add("traces", file.number, traces)
            if is_kept:
                kept = (_of_page(label, page, context), traces) if page else (label, (head, traces))
                self._unstored.append(kept)
            if len(self._unstored) >= AT_ONCE or len(traces) == PAGE_TRACES:
                self._store()

    def _store(self) -> None:
        unstored, self._unstored = self._unstored, []
        self._cache.put(_SHELF, unstored)

    def _prune(self) -> None:
        (traces,) = self._db.execute("SELECT count(*) FROM traces").fetchone()
        names: set[int] = set()

        def is_wanted(name: bytes) -> bool:
            if not names:
                names.update(hash(file.inner_name) for file in self._files.where())
            return hash(bytes(name).partition(b"\0")[0]) in names

        self._cache.prune(_SHELF, self._files.count + traces // PAGE_TRACES, is_wanted)


def _label(file: RunFile) -> Label:
    return file.inner_name, file.stamp


def _mark(label: Label) -> int:
    return fingerprint(*label)


def _of_page(label: Label, page: int, context: int) -> Label:
    return b"%s\0%d" % (label[0], page), fingerprint(label[1], context)


def _pages(traces: Iterator[Any]) -> Iterator[list[Any]]:
    """The last one is not full, and may be empty."""
    while True:
        yield (page := list(islice(traces, PAGE_TRACES)))
        if len(page) < PAGE_TRACES:
            return
