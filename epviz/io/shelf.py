"""A temporary database that sorts the parts of episodes, so that memory need not hold them."""

from __future__ import annotations

import contextlib
import itertools
import os
import pickle
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from epviz.io.discovery import natural_order
from epviz.io.formats.offline.runs import Runs, StepRun
from epviz.io.formats.offline.steps import StoredStep

_SCHEMA = """
PRAGMA temp_store = FILE;
CREATE TABLE names (listing, key, name, PRIMARY KEY (listing, key, name)) WITHOUT ROWID;
CREATE TABLE files (path UNIQUE, size);
CREATE TABLE episodes (id UNIQUE);
CREATE TABLE parts (episode, steps, file, local, data);
CREATE INDEX parts_by_episode ON parts (episode);
CREATE TABLE runs (id PRIMARY KEY, episode, steps, data);
"""


class Part(NamedTuple):
    """A chunk, a piece of one, or where to find either."""

    episode_id: str
    steps: int
    data: bytes  # From `packed`. Only what epviz has built is ever pickled, never a file's bytes.
    file: str | None = None  # A file that reading it needs.
    local: bool = False  # That file is a temporary one, which other machines cannot see.


def packed(name: str, value: Any) -> bytes:
    """A part's data: the name of the file that it came from, and a list of what it holds."""
    return pickle.dumps((name, value), pickle.HIGHEST_PROTOCOL)


class Shelf:
    """SQLite removes its file when it is closed, or when the process ends in any way."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("")
        self._db.executescript(_SCHEMA)
        self._listings = itertools.count()
        self._runs = Runs()

    def close(self) -> None:
        self._db.close()

    @contextlib.contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        self._db.commit()
        with self._db:
            yield

    def sorted(self, names: Iterable[str]) -> Iterator[str]:
        """A `discovery.Sorter`."""
        listing = next(self._listings)
        rows = ((listing, natural_order(name), os.fsencode(name)) for name in names)
        self._db.executemany("INSERT OR IGNORE INTO names VALUES (?, ?, ?)", rows)
        query = "SELECT name FROM names WHERE listing = ? ORDER BY key"
        return (os.fsdecode(name) for (name,) in self._db.execute(query, (listing,)))

    def add_file(self, path: Path, size: int) -> None:
        self._db.execute("INSERT OR IGNORE INTO files VALUES (?, ?)", (os.fsencode(path), size))

    def count_files(self) -> tuple[int, int]:
        """Their number, and their bytes."""
        count, size = self._db.execute("SELECT count(*), total(size) FROM files").fetchone()
        return count, int(size)

    def files(self) -> Iterator[tuple[Path, int]]:
        for path, size in self._db.execute("SELECT path, size FROM files ORDER BY rowid"):
            yield Path(os.fsdecode(path)), size

    def add(self, part: Part) -> None:
        file = part.file and os.fsencode(part.file)
        steps = min(max(part.steps, 0), 1 << 62)
        row = self._number(part.episode_id), steps, file, part.local, part.data
        self._db.execute("INSERT INTO parts VALUES (?, ?, ?, ?, ?)", row)

    def add_steps(self, steps: list[StoredStep], source: str) -> None:
        """Adds one file's loose steps. Runs that a later file may continue wait on disk."""
        opened: dict[str | None, list[StepRun]] = {}
        known = set()
        ids = dict.fromkeys(step.episode_id for step in steps)
        for id_ in ids:
            row = self._db.execute("SELECT data FROM runs WHERE id = ?", (ascii(id_),)).fetchone()
            if id_ is not None:
                self._number(id_)
                known |= {id_} if row else set()
            if row and row[0]:
                opened[id_] = pickle.loads(row[0])[1]
        for run in self._runs.add_to(opened, known, steps, source):
            self.add(_part_of([run]))
        for id_ in ids:
            waiting: tuple[Any, ...] = None, None, None
            if id_ in opened:
                part = _part_of(opened[id_])
                waiting = self._number(part.episode_id), part.steps, part.data
            self._db.execute("REPLACE INTO runs VALUES (?, ?, ?, ?)", (ascii(id_), *waiting))

    def finish(self) -> int:
        """Ends the runs that are still open, and returns the number of episodes."""
        self._db.execute(
            "INSERT INTO parts SELECT episode, steps, NULL, 0, data FROM runs WHERE data NOT NULL"
        )
        self._db.commit()
        return int(self._db.execute("SELECT count(*) FROM episodes").fetchone()[0])

    def episodes(self) -> Iterator[list[Part]]:
        """Each episode's parts as they were added, in order of first appearance."""
        query = "SELECT steps, data, file, local FROM parts WHERE episode = ? ORDER BY rowid"
        for number, stored in self._db.execute("SELECT rowid, id FROM episodes ORDER BY rowid"):
            id_ = stored.decode(errors="surrogatepass")
            yield [
                Part(id_, steps, data, file and os.fsdecode(file), bool(local))
                for steps, data, file, local in self._db.execute(query, (number,))
            ]

    def _number(self, episode_id: str) -> int:
        key = (episode_id.encode(errors="surrogatepass"),)
        self._db.execute("INSERT OR IGNORE INTO episodes VALUES (?)", key)
        return int(self._db.execute("SELECT rowid FROM episodes WHERE id = ?", key).fetchone()[0])


def _part_of(runs: list[StepRun]) -> Part:
    steps = sum(len(own) for run in runs for own in run.agents.values())
    return Part(runs[0].episode_id, steps, packed(runs[0].source, runs))
