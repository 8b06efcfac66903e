"""What is kept of a run between calls, in the user's cache folder. docs/cache.md has the reasons.

A value is stored under a name and a version, and is signed together with both. So a value that is
stale, damaged, misplaced or somebody else's is simply not there, and no failure here is an error.
"""

from __future__ import annotations

import contextlib
import hashlib
import hmac
import io
import os
import pickle
import secrets
import shutil
import sqlite3
import sys
import time
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

import platformdirs

from epviz.io import surroundings
from epviz.io.file_list import fixed_part

VARIABLE, OFF = "EPVIZ_CACHE_DIR", "off"
MAX_BYTES = 2 << 30
MAX_RUNS = 200
MAX_IDLE_SECONDS = 30 * 24 * 3600
WAIT_SECONDS = 2.0
"""For another writer. After that, a call goes on without the cache."""

_SECRET_BYTES, _SIGNATURE_BYTES = 32, 16
_DATABASE, _SOURCES = "kept.db", "sources"
_SCHEMA = """
PRAGMA synchronous = OFF;
CREATE TABLE IF NOT EXISTS kept (shelf, name, data, UNIQUE (shelf, name));
"""

Label = tuple[bytes, int]
"""The name of a value, and the version of what it was made from."""


class RunCache:
    """The values of one run, on shelves. Any thread may use it. With no folder it keeps nothing."""

    def __init__(self, folder: Path | None = None, secret: bytes = b"") -> None:
        self._folder, self._signer = folder, hashlib.blake2b(key=secret)
        self._is_writable = True
        self._unswept = MAX_BYTES  # Bytes written since the last sweep. The first write sweeps.

    @staticmethod
    def of(sources: Sequence[str], *settings: object) -> RunCache:
        """The cache of the run that some absolute paths or globs stand for."""
        given = os.environ.get(VARIABLE)
        if given == OFF or (program := surroundings.program()) is None:
            return RunCache()
        try:
            root = Path(given).expanduser() if given else platformdirs.user_cache_path("epviz")
            secret = _secret(home := _private_folder(root.absolute()))
            about = ascii((program, sources, settings)).encode()
            secret = hashlib.blake2b(about, key=secret).digest()
            folder = home / hashlib.sha256(secret).hexdigest()[:32]
            folder.mkdir(0o700, exist_ok=True)
            (folder / _SOURCES).write_bytes(b"\0".join(map(os.fsencode, sources)))
            os.utime(folder)
        except (OSError, RuntimeError):  # The second is for an account with no home.
            return RunCache()
        return RunCache(folder, secret)

    def __bool__(self) -> bool:
        return self._folder is not None

    def get(self, shelf: str, labels: Sequence[Label]) -> Iterator[Any]:
        """The value of each of a few hundred labels, or None."""
        found: dict[bytes, Any] = {}
        if self and labels:
            names, marks = [name for name, _ in labels], ",".join("?" * len(labels))
            query = f"SELECT name, data FROM kept WHERE shelf = ? AND name IN ({marks})"
            with self._failing_quietly(), self._connect() as db:
                found = dict(db.execute(query, (shelf, *names)))
        return (self._value(shelf, label, found.get(label[0])) for label in labels)

    def _value(self, shelf: str, label: Label, stored: object) -> Any:
        if type(stored) is not bytes:
            return None
        signature, data = stored[:_SIGNATURE_BYTES], stored[_SIGNATURE_BYTES:]
        if not hmac.compare_digest(signature, self._signature(shelf, label, data)):
            return None
        try:
            return _Unpacking(io.BytesIO(data)).load()
        except Exception:  # It holds a user's enum that this process lacks.
            return None

    def _signature(self, shelf: str, label: Label, data: bytes) -> bytes:
        signer = self._signer.copy()
        signer.update(b"%s\0%d\0%d\0%s" % (shelf.encode(), label[1], len(label[0]), label[0]))
        signer.update(data)
        return signer.digest()[:_SIGNATURE_BYTES]

    def put(self, shelf: str, values: Iterable[tuple[Label, Any]]) -> None:
        """Stores some values, each in place of the one that has its name."""
        if self._folder is None or not self._is_writable:
            return
        rows, home = [], self._folder.parent
        for label, value in values:
            with contextlib.suppress(Exception):  # Such as for an agent id of a local class.
                data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
                rows.append((shelf, label[0], self._signature(shelf, label, data) + data))
        if not rows:
            return
        with self._failing_quietly(), self._connect() as db, db:
            db.executemany("INSERT OR REPLACE INTO kept VALUES (?, ?, ?)", rows)
        self._unswept += sum(len(row[2]) for row in rows)
        if self._unswept >= MAX_BYTES // 100:
            self._unswept = 0
            _sweep(home)

    def prune(self, shelf: str, wanted: int, is_wanted: Callable[[bytes], bool]) -> None:
        """Drops what the run has lost, once a shelf has a quarter more than `wanted` values."""
        if self:
            with self._failing_quietly(), self._connect() as db, db:
                where = "FROM kept WHERE shelf = ?"
                if db.execute(f"SELECT count(*) {where}", (shelf,)).fetchone()[0] > 1.25 * wanted:
                    rows = db.execute(f"SELECT rowid, name {where}", (shelf,))
                    gone = array("q", (row for row, name in rows if not is_wanted(name)))
                    db.executemany("DELETE FROM kept WHERE rowid = ?", zip(gone))

    @contextlib.contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        """Each use has a connection of its own, so threads and forks have nothing to share."""
        if (folder := self._folder) is None:
            raise sqlite3.InterfaceError("Another thread has given the cache up.")
        with contextlib.closing(sqlite3.connect(folder / _DATABASE, timeout=WAIT_SECONDS)) as db:
            db.executescript(f"{_SCHEMA} PRAGMA max_page_count = {MAX_BYTES // 2 // 4096};")
            yield db

    @contextlib.contextmanager
    def _failing_quietly(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, ValueError, TypeError, MemoryError) as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code == sqlite3.SQLITE_FULL:
                self._is_writable = False
            elif code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_IOERR):
                self._folder = None
            elif (folder := self._folder) is not None:  # It is damaged, and so it starts afresh.
                with contextlib.suppress(OSError):
                    (folder / _DATABASE).unlink()


class _Unpacking(pickle.Unpickler):
    """It imports nothing, just as reading the run itself does not."""

    def find_class(self, module: str, name: str) -> Any:
        return attrgetter(name)(sys.modules[module])


def _user() -> int:
    """Windows gives every file the owner 0, and keeps a user's own folders private by itself."""
    return os.getuid() if sys.platform != "win32" else 0


def _require_private(status: os.stat_result) -> None:
    if sys.platform != "win32" and (status.st_uid != _user() or status.st_mode & 0o077):
        raise PermissionError("Somebody else can reach it.")


def _private_folder(root: Path) -> Path:
    """It is hidden, so that it is never taken for a part of a run that lies around it."""
    root.mkdir(0o700, parents=True, exist_ok=True)
    (home := root / f".user-{_user()}").mkdir(0o700, exist_ok=True)
    _require_private(home.lstat())
    return home


def _secret(home: Path) -> bytes:
    """If two processes make one at once, the loser's values are not found later."""
    flags = os.O_RDWR | os.O_CREAT | getattr(os, "O_BINARY", 0)
    with os.fdopen(os.open(home / "secret", flags, 0o600), "r+b") as file:
        _require_private(os.fstat(file.fileno()))
        if len(secret := file.read(_SECRET_BYTES)) < _SECRET_BYTES:
            file.seek(0)
            file.write(secret := secrets.token_bytes(_SECRET_BYTES))
    return secret


def _sweep(home: Path) -> None:
    """Keeps the runs that still exist and were used last, as far as the limits allow."""
    runs = []
    for folder in home.glob("[0-9a-f]" * 32):
        with contextlib.suppress(OSError):
            size = sum(file.stat().st_size for file in folder.iterdir())
            runs.append((folder.stat().st_mtime, size, folder))
    kept = total = 0
    for used, size, folder in sorted(runs, reverse=True):
        fits = kept < MAX_RUNS and total + size <= MAX_BYTES
        if fits and used > time.time() - MAX_IDLE_SECONDS and not _has_vanished(folder):
            kept, total = kept + 1, total + size
        else:
            shutil.rmtree(folder, ignore_errors=True)


def _has_vanished(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        sources = os.fsdecode((folder / _SOURCES).read_bytes()).split("\0")
        return any(sources) and not any(map(os.path.exists, map(fixed_part, sources)))
    return False
