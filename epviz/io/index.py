"""The index of a run: a temporary database of its chunks, so that memory need not hold them."""

from __future__ import annotations

import hashlib
import itertools
import pickle
import threading
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from epviz.io.catalog import Entry, FileNote, PickledRead, Stop
from epviz.io.disk import fingerprint
from epviz.io.errors import LoadError
from epviz.io.file_list import temporary_database
from epviz.io.formats.contract import Fragment, U, Unfinished

BLOCK_BYTES = 64 << 20  # SQLite refuses a single value of a gigabyte.

FILE_BITS = 32  # A place is the number of a file, and in the lower bits a count within it.
RUN_WIDE = 0
"""The one key of all fragments whose joining depends on the whole run so far."""

_SCHEMA = """
CREATE TABLE files (number INTEGER PRIMARY KEY, mark);
CREATE TABLE touches (file, key, PRIMARY KEY (file, key)) WITHOUT ROWID;
CREATE TABLE blocks (data);
CREATE TABLE unfinished (key PRIMARY KEY, block, size);
CREATE TABLE chunks (
    place, id, start, stop, paid, handed_on, is_truth, source, files, block, size, is_stray,
    is_fed, key, content, mark
);
CREATE INDEX chunks_by_id ON chunks (id);
"""
KEY_MARKS = """
CREATE TABLE keys (key INTEGER PRIMARY KEY, mark);
INSERT INTO keys
    SELECT key, sum(mark) % (1 << 40) FROM touches JOIN {} ON number = file GROUP BY key;
"""
_CHUNK_MARKS = f"""
UPDATE chunks SET mark = coalesce(
    (SELECT mark FROM keys WHERE keys.key = chunks.key),
    (SELECT mark FROM files WHERE number = place >> {FILE_BITS})
);
CREATE INDEX chunks_by_file ON chunks (place >> {FILE_BITS});
"""
_ENTRY = """
SELECT id, start, stop, paid, handed_on, is_truth, source, files, block, size, is_fed FROM chunks
"""


class Index:
    """It is filled by one thread, with `add` and then `finish`. After that, any thread may read.

    It notes what each chunk was made from. That is its own file, or, if it was joined from
    fragments, all the files that touched their key. A chunk's mark is the sum of those files'
    marks, and an episode's mark is the sum of its chunks'. Its version is the same, except that a
    chunk which depends on the whole run counts by its content.

    Attributes:
        problems: Why each unreadable file is so.
        stops: Where captures have holes.
        notes: What was left out of readable files.
        files_read: Those inside archives count one by one.
        kept: What must last as long as the entries do, such as unpacked files.
    """

    def __init__(self) -> None:
        self._db, self._lock = temporary_database(self, _SCHEMA), threading.Lock()
        self._file, self._places = 0, itertools.count()
        self._run_wide: set[type] = set()  # The kinds of `Unfinished` that have that key.
        self._joining: dict[str, type] = {}  # What the present fragment has touched, in order.
        self._is_run_wide = False
        # The next file is likely to add to what the last one did, so that stays in memory.
        self._touched: dict[str, Unfinished] = {}
        self._touched_before: dict[str, Unfinished] = {}
        self.problems: list[LoadError] = []
        self.stops: list[Stop] = []
        self.notes: list[FileNote] = []
        self.files_read = 0
        self.kept: list[object] = []

    # Filling

    def add(self, file: int, listed: Iterable[Entry | Fragment]) -> None:
        """Adds what one file holds, or one member of it. If listing it raises, nothing is added."""
        if file != self._file:
            self._file, self._places = file, itertools.count(file << FILE_BITS)
        fragments = []
        self._db.commit()  # A failure must take back only this file.
        with self._db:
            for item in listed:
                if isinstance(item, Fragment):
                    fragments.append(item)
                else:
                    self._insert(self.next_place(), item, None)
            for fragment in fragments:
                self._join(fragment)
        for key, waiting in self._touched_before.items():
            row = key, *self._put(pickle.dumps(waiting, pickle.HIGHEST_PROTOCOL))
            self._db.execute("INSERT INTO unfinished VALUES (?, ?, ?)", row)
        self._touched_before, self._touched = self._touched, {}
        self.files_read += 1

    def _join(self, fragment: Fragment) -> None:
        touched = self._joining = {}
        self._is_run_wide = False
        for place, entry in fragment.join(self):
            key = None
            if len(entry.files) != 1 and touched:  # It is not simply a part of this file.
                key = RUN_WIDE if self._is_run_wide else _key(next(reversed(touched)))
            self._insert(place, entry, key)
        keys: Iterable[int] = map(_key, touched)
        if self._is_run_wide:
            keys = [RUN_WIDE]
            self._run_wide.update(touched.values())
        rows = ((self._file, key) for key in keys)
        self._db.executemany("INSERT OR IGNORE INTO touches VALUES (?, ?)", rows)

    def unfinished(self, kind: type[U], key: str | None = None) -> U:
        name = f"{kind.__name__} {key!a}"
        self._joining.pop(name, None)
        self._joining[name] = kind
        self._is_run_wide |= key is None
        found: Any = self._touched.get(name) or self._touched_before.pop(name, None)
        if found is None:
            query = "SELECT block, size FROM unfinished WHERE key = ?"
            if stored := self._db.execute(query, (name,)).fetchone():
                self._db.execute("DELETE FROM unfinished WHERE key = ?", (name,))
            found = self._take(*stored) if stored else kind()
        self._touched[name] = found
        return found

    def next_place(self) -> int:
        return next(self._places)

    def finish(self) -> None:
        """Adds the chunks that were waiting for more."""
        rows = self._db.execute("SELECT key, block, size FROM unfinished")
        in_memory = [*self._touched_before.items(), *self._touched.items()]
        self._touched_before, self._touched = {}, {}
        stored = ((name, self._take(*where)) for name, *where in rows)
        for name, waiting in itertools.chain(in_memory, stored):
            key = RUN_WIDE if type(waiting) in self._run_wide else _key(name)
            for place, entry in waiting.entries():
                self._insert(place, entry, key)
        self._db.commit()

    def mark(self, marks: Iterable[tuple[int, int]]) -> None:
        """After `finish`, takes each file's number and mark. `mark_of` and `traces` need that."""
        self._db.executemany("INSERT INTO files VALUES (?, ?)", marks)
        self._db.executescript(KEY_MARKS.format("files") + _CHUNK_MARKS)

    def _insert(self, place: int, entry: Entry, key: int | None) -> None:
        facts = entry.start, entry.stop, entry.paid, entry.handed_on, entry.is_truth
        names, data = map(as_bytes, (entry.source, "\0".join(entry.files))), pickled(entry).data
        # Any file may change such a chunk, but few do. It holds its steps, and so they can tell.
        content = None
        if key == RUN_WIDE and not entry.files:
            content = fingerprint(hashlib.sha256(data).digest())
        where = *self._put(data), entry.is_stray, entry.is_fed, key, content, None
        row = place, as_bytes(entry.episode_id), *facts, *names, *where
        self._db.execute(f"INSERT INTO chunks VALUES ({'?, ' * (len(row) - 1)}?)", row)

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

    def mark_of(self, id_: bytes) -> int | None:
        return self._rows("SELECT sum(mark) FROM chunks WHERE id = ?", id_)[0][0]

    def marks(self) -> Iterator[tuple[int, int]]:
        return self._db.execute("SELECT number, mark FROM files")

    def about(self, file: int) -> tuple[int, list[int], int]:
        """A file's mark, the keys that it has touched, and the sum of their marks."""
        ((mark,),) = self._rows("SELECT mark FROM files WHERE number = ?", file)
        query = "SELECT key, mark FROM touches JOIN keys USING (key) WHERE file = ?"
        rows = self._rows(query, file)
        return mark, [row[0] for row in rows], sum(row[1] for row in rows)

    def traces(self, file: int) -> Iterator[tuple[bytes, int | None, int | None, int, int]]:
        """The chunks that begin in a file, summed up by id and key: id, key, place, mark, version.

        The place counts within the file, and stray chunks have none.
        """
        place = f"min(CASE WHEN NOT is_stray THEN place & {(1 << FILE_BITS) - 1} END)"
        sums = "sum(mark), sum(coalesce(content, mark))"
        query = f"SELECT id, key, {place}, {sums} FROM chunks WHERE place >> {FILE_BITS} = ?"
        return self._db.execute(f"{query} GROUP BY id, key", (file,))

    def chunks(self, where: str) -> Sequence[Entry]:
        """The chunks that meet an SQL condition, in the order in which they began."""
        with self._lock:
            rows = self._db.execute(f"SELECT rowid FROM chunks WHERE {where} ORDER BY place, rowid")
            return _Selection(self, array("q", (row for (row,) in rows)))

    def entries(self, where: str, *values: Any) -> list[Entry]:
        found = []
        for row in self._rows(f"{_ENTRY} WHERE {where}", *values):
            id_, start, stop, paid, handed_on, is_truth, source, files, block, size, is_fed = row
            read = StoredRead(self, block, size, as_text(source))
            paths = tuple(filter(None, as_text(files).split("\0")))
            facts = bool(handed_on), bool(is_truth), read.source, paths
            found.append(Entry(as_text(id_), start, stop, paid, read, *facts, is_fed=bool(is_fed)))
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


def _key(name: str) -> int:
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest(), signed=True)


def _blocks(block: int, size: int) -> tuple[int, int]:
    return block, block + (size - 1) // BLOCK_BYTES


def as_bytes(text: str) -> bytes:
    """SQLite takes no text with a lone surrogate, which ids and file names may have."""
    return text.encode(errors="surrogatepass")


def as_text(data: bytes) -> str:
    return data.decode(errors="surrogatepass")
