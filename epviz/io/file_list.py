"""The files that some paths stand for, in order, in a temporary database."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import sqlite3
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from epviz.io import discovery
from epviz.io.disk import FileStamp
from epviz.io.errors import LoadError

_SCHEMA = """
CREATE TABLE names (listing, key, name, PRIMARY KEY (listing, key, name)) WITHOUT ROWID;
CREATE TABLE files (
    number INTEGER PRIMARY KEY, name, copy, inner_name, size, stamp, settled_at, UNIQUE (name, copy)
);
"""


def temporary_database(owner: object, schema: str) -> sqlite3.Connection:
    """SQLite removes it once its owner is gone, or when the process ends in any way."""
    db = sqlite3.connect("", check_same_thread=False)
    weakref.finalize(owner, db.close)
    db.executescript(f"PRAGMA temp_store = FILE; PRAGMA journal_mode = MEMORY; {schema}")
    return db


@contextlib.contextmanager
def needing_room() -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        cause = f"Cannot keep a temporary index: {error}. Set TMPDIR to a folder with room."
        raise OSError(cause) from error


class RunFile(NamedTuple):
    """A file, an archive or a format's folder. The last three fields are its `disk.FileStamp`."""

    number: int  # Its place in the run, from 1.
    name: str  # What the user calls it.
    path: str  # It is absolute.
    inner_name: bytes  # It is unique in the run, and the same however the user spells the paths.
    size: int
    stamp: int
    settled_at: float


class FileList:
    """Lists files, folders or globs.

    Args:
        repeats: A file that several of the paths stand for is listed for each, and not only once.

    Attributes:
        problems: The folders that cannot be read.

    Raises:
        FileNotFoundError: A path does not exist, or a glob matches nothing.
        ValueError: A path is a URL.
    """

    def __init__(self, paths: Iterable[str | os.PathLike[str]], repeats: bool = False) -> None:
        self.db, self._listings = temporary_database(self, _SCHEMA), itertools.count()
        self.problems: list[LoadError] = []
        self._here = ""
        for number, path in enumerate(paths):
            found = discovery.walk(path, self.problems, self._sorted)
            top = Path(path).expanduser()
            self._here = self._here if top.is_absolute() else str(Path.cwd() / "_")[:-1]
            insert = f"INSERT OR IGNORE INTO files VALUES (NULL, ?, {number * repeats}, ?, ?, ?, ?)"
            self.db.executemany(insert, _rows(found, number, fixed_part(str(top))))
        self.count, self.size = self.measure()

    def _sorted(self, names: Iterable[str]) -> Iterator[str]:
        listing = next(self._listings)
        rows = ((listing, discovery.natural_order(name), os.fsencode(name)) for name in names)
        self.db.executemany("INSERT OR IGNORE INTO names VALUES (?, ?, ?)", rows)
        query = "SELECT name FROM names WHERE listing = ? ORDER BY key"
        return (os.fsdecode(name) for (name,) in self.db.execute(query, (listing,)))

    def measure(self, where: str = "TRUE") -> tuple[int, int]:
        """The number of the files that meet an SQL condition, and their bytes."""
        query = f"SELECT count(*), total(size) FROM files WHERE {where}"
        count, size = self.db.execute(query).fetchone()
        return count, int(size)

    def where(self, where: str = "TRUE") -> Iterator[RunFile]:
        columns = "number, name, inner_name, size, stamp, settled_at"
        for number, raw, *rest in self.db.execute(
            f"SELECT {columns} FROM files WHERE {where} ORDER BY number"
        ):
            name = os.fsdecode(raw)
            yield RunFile(number, name, os.path.join(self._here, name), *rest)  # noqa: PTH118


def fixed_part(pattern: str) -> str:
    """A path itself, or of a glob the folder above its first wildcard."""
    return re.sub(r"(?s)[^/\\]*[*?\[].*", "", pattern)


def _rows(
    found: Iterable[tuple[str, FileStamp]], number: int, top: str
) -> Iterator[tuple[Any, ...]]:
    prefix = os.fsencode(top)
    for name, stamp in found:
        raw = os.fsencode(name)
        yield raw, b"%d %s" % (number, raw.removeprefix(prefix).lstrip(b"/\\")), *stamp
