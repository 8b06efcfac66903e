"""The index of a run: a temporary database of its chunks, so that memory need not hold them."""

from __future__ import annotations

import itertools
import os
import pickle
import sqlite3
import threading
import weakref
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from epviz.io.catalog import Entry, PickledRead, Stop
from epviz.io.discovery import natural_order
from epviz.io.errors import LoadError
from epviz.io.formats.contract import Fragment, U, Unfinished

BLOCK_BYTES = 64 << 20  # SQLite refuses a single value of a gigabyte.

_SCHEMA = """
PRAGMA temp_store = FILE;
CREATE TABLE names (listing, key, name, PRIMARY KEY (listing, key, name)) WITHOUT ROWID;
CREATE TABLE files (path, size, named, UNIQUE (path, named));
CREATE TABLE blocks (data);
CREATE TABLE unfinished (key PRIMARY KEY, block, size);
CREATE TABLE chunks (
    place, id, start, stop, paid, handed_on, is_truth, source, files, block, size, is_stray
);
CREATE INDEX chunks_by_id ON chunks (id);
CREATE TABLE episodes (id UNIQUE);
"""
_ENTRY = "SELECT id, start, stop, paid, handed_on, is_truth, source, files, block, size FROM chunks"


class Index:
    """It is filled by one thread, with `add` and then `finish`. After that, any thread may read.

    An item is the entries of one episode, and episodes come in order of first appearance. SQLite
    removes the database once nothing refers to the index, or when the process ends in any way.

    Attributes:
        problems: Why each unreadable file is so.
        stops: Where captures have holes.
        files_read: Those inside archives count one by one.
        kept: What must last as long as the entries do, such as unpacked files.
    """

    def __init__(self) -> None:
        self._db = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._db.close)
        self._db.executescript(_SCHEMA)
        self._lock, self._numbers = threading.Lock(), itertools.count()
        self._count = 0
        # The next file is likely to add to what the last one did, so that stays in memory.
        self._touched: dict[str, Unfinished] = {}
        self._touched_before: dict[str, Unfinished] = {}
        self.problems: list[LoadError] = []
        self.stops: list[Stop] = []
        self.files_read = 0
        self.kept: list[object] = []

    # The files to read

    def sorted(self, names: Iterable[str]) -> Iterator[str]:
        """A `discovery.Sorter`."""
        listing = next(self._numbers)
        rows = ((listing, natural_order(name), os.fsencode(name)) for name in names)
        self._db.executemany("INSERT OR IGNORE INTO names VALUES (?, ?, ?)", rows)
        query = "SELECT name FROM names WHERE listing = ? ORDER BY key"
        return (os.fsdecode(name) for (name,) in self._db.execute(query, (listing,)))

    def add_file(self, path: Path, size: int, named: int) -> None:
        """A path is listed once for each value of `named`."""
        row = os.fsencode(path), size, named
        self._db.execute("INSERT OR IGNORE INTO files VALUES (?, ?, ?)", row)

    def count_files(self) -> tuple[int, int]:
        """Their number, and their bytes."""
        count, size = self._db.execute("SELECT count(*), total(size) FROM files").fetchone()
        return count, int(size)

    def files(self) -> Iterator[tuple[Path, int]]:
        for path, size in self._db.execute("SELECT path, size FROM files ORDER BY rowid"):
            yield Path(os.fsdecode(path)), size

    # Filling

    def add(self, listed: Iterable[Entry | Fragment]) -> None:
        """Adds what one file holds. If listing it raises, nothing is added."""
        fragments = []
        self._db.commit()  # A failure must take back only this file.
        with self._db:
            for item in listed:
                if isinstance(item, Fragment):
                    fragments.append(item)
                else:
                    self._insert(self.next_place(), item)
            for fragment in fragments:
                for place, entry in fragment.join(self):
                    self._insert(place, entry)
        for key, waiting in self._touched_before.items():
            row = key, *self._put(pickle.dumps(waiting, pickle.HIGHEST_PROTOCOL))
            self._db.execute("INSERT INTO unfinished VALUES (?, ?, ?)", row)
        self._touched_before, self._touched = self._touched, {}
        self.files_read += 1

    def unfinished(self, kind: type[U], key: str | None = None) -> U:
        name = f"{kind.__name__} {key!a}"
        found: Any = self._touched.get(name) or self._touched_before.pop(name, None)
        if found is None:
            query = "SELECT block, size FROM unfinished WHERE key = ?"
            if stored := self._db.execute(query, (name,)).fetchone():
                self._db.execute("DELETE FROM unfinished WHERE key = ?", (name,))
            found = self._take(*stored) if stored else kind()
        self._touched[name] = found
        return found

    def next_place(self) -> int:
        return next(self._numbers)

    def finish(self) -> None:
        """Adds the chunks that were waiting for more, and numbers the episodes."""
        rows = self._db.execute("SELECT block, size FROM unfinished")
        in_memory = [*self._touched_before.values(), *self._touched.values()]
        self._touched_before, self._touched = {}, {}
        for waiting in itertools.chain(in_memory, itertools.starmap(self._take, rows)):
            for place, entry in waiting.entries():
                self._insert(place, entry)
        numbering = "INSERT INTO episodes SELECT id FROM chunks WHERE NOT is_stray GROUP BY id"
        self._count = self._db.execute(f"{numbering} ORDER BY min(place)").rowcount
        self._db.commit()

    def _insert(self, place: int, entry: Entry) -> None:
        facts = entry.start, entry.stop, entry.paid, entry.handed_on, entry.is_truth
        names = map(_bytes, (entry.source, "\0".join(entry.files)))
        row = place, _bytes(entry.episode_id), *facts, *names, *self._put(pickled(entry).data)
        self._db.execute(f"INSERT INTO chunks VALUES ({'?, ' * len(row)}?)", (*row, entry.is_stray))

    def _put(self, data: bytes) -> tuple[Any, int]:
        """Stores bytes in consecutive blocks. Returns the first one's number, and their size."""
        rows = ((data[at : at + BLOCK_BYTES],) for at in range(0, len(data), BLOCK_BYTES))
        numbers = [self._db.execute("INSERT INTO blocks VALUES (?)", row).lastrowid for row in rows]
        return numbers[0], len(data)

    def _take(self, block: int, size: int) -> Any:
        value = pickle.loads(self.data_at(block, size))
        self._db.execute("DELETE FROM blocks WHERE rowid BETWEEN ? AND ?", _blocks(block, size))
        return value

    # Reading

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, position: int) -> list[Entry]:
        where = "id = (SELECT id FROM episodes WHERE rowid = ?) ORDER BY place, rowid"
        return self.entries(where, range(self._count)[position] + 1)

    def ids(self) -> list[str]:
        return [_text(id_) for (id_,) in self._rows("SELECT id FROM episodes ORDER BY rowid")]

    def chunks(self, where: str) -> Sequence[Entry]:
        """The chunks that meet an SQL condition, in the order in which they began."""
        with self._lock:
            rows = self._db.execute(f"SELECT rowid FROM chunks WHERE {where} ORDER BY place, rowid")
            return _Selection(self, array("q", (row for (row,) in rows)))

    def entries(self, where: str, *values: Any) -> list[Entry]:
        found = []
        for row in self._rows(f"{_ENTRY} WHERE {where}", *values):
            id_, start, stop, paid, handed_on, is_truth, source, files, block, size = row
            read = StoredRead(self, block, size, _text(source))
            paths = tuple(filter(None, _text(files).split("\0")))
            facts = bool(handed_on), bool(is_truth), read.source, paths
            found.append(Entry(_text(id_), start, stop, paid, read, *facts))
        return found

    def data_at(self, block: int, size: int) -> bytes:
        query = "SELECT data FROM blocks WHERE rowid BETWEEN ? AND ? ORDER BY rowid"
        return b"".join(data for (data,) in self._rows(query, *_blocks(block, size)))

    def _rows(self, query: str, *values: Any) -> list[Any]:
        with self._lock:
            return self._db.execute(query, values).fetchall()


@dataclass(slots=True)
class StoredRead:
    """The `read` of an entry in an index. Pickled, it takes its bytes along."""

    owner: Index
    block: int
    size: int
    source: str

    def __call__(self) -> Any:
        return PickledRead(self.owner.data_at(self.block, self.size), self.source)()

    def __reduce__(self) -> tuple[Any, ...]:
        return PickledRead, (self.owner.data_at(self.block, self.size), self.source)


class _Selection(Sequence[Entry]):
    """Some chunks of an index, by their rows. Pickled, it is a list."""

    def __init__(self, owner: Index, rows: array[int]) -> None:
        self._owner, self._rows = owner, rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, slice):
            return _Selection(self._owner, self._rows[at])
        return self._owner.entries("rowid = ?", self._rows[at])[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (), None, iter(self)


def pickled(entry: Entry) -> PickledRead:
    if isinstance(entry.read, PickledRead):
        return entry.read
    return PickledRead(pickle.dumps(entry.read, pickle.HIGHEST_PROTOCOL), entry.source)


def _blocks(block: int, size: int) -> tuple[int, int]:
    return block, block + (size - 1) // BLOCK_BYTES


def _bytes(text: str) -> bytes:
    """SQLite takes no text with a lone surrogate, which ids and file names may have."""
    return text.encode(errors="surrogatepass")


def _text(data: bytes) -> str:
    return data.decode(errors="surrogatepass")
