"""Files on disk: replacing one whole, and reading one that may have been replaced."""

from __future__ import annotations

import contextlib
import hashlib
import os
import secrets
import shutil
import stat
import sys
import threading
import weakref
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, NamedTuple

from epviz.io.errors import LoadError

CHANGED = "it has changed since it was loaded. Load it again."
MAX_HELD = 32
"""The most files that one process holds open."""
TICK_SECONDS, COARSE_TICK_SECONDS = 0.02, 2.0
"""How long the clock that dates files may stand still, and how long where it has whole seconds."""


class FileStamp(NamedTuple):
    """What a file's status says of its content.

    Two writes in one tick of the clock may leave the same status. So `value` vouches only for what
    is read after `settled_at`, in seconds since 1970.
    """

    size: int
    value: int
    settled_at: float


def fingerprint(*facts: object) -> int:
    """A hash of 40 bits, so that SQLite can add up millions of them."""
    return int.from_bytes(hashlib.blake2b(ascii(facts).encode(), digest_size=5).digest())


def stamp_at(path: str, status: os.stat_result | None = None) -> FileStamp:
    """That of a folder covers all the files in it."""
    try:
        status = status or os.stat(path)  # noqa: PTH116
    except OSError:  # Reading it will report the cause.
        return FileStamp(0, 0, 0.0)
    if stat.S_ISDIR(status.st_mode):
        files = sorted(file for file in Path(path).rglob("*") if not file.is_dir())
        inside = {str(file.relative_to(path)): stamp_at(str(file)) for file in files}
        settled_at = max((stamp.settled_at for stamp in inside.values()), default=0.0)
        return FileStamp(status.st_size, fingerprint(inside), settled_at)
    # No program can set the ctime back. On Windows it is the time of creation instead.
    changed = status.st_mtime_ns if sys.platform == "win32" else status.st_ctime_ns
    tick = TICK_SECONDS if changed % 10**9 else COARSE_TICK_SECONDS
    facts = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return FileStamp(status.st_size, fingerprint(*facts), changed / 1e9 + tick)


class FileVersion(NamedTuple):
    """A file as it was when it was listed. What is read from it later must still fit."""

    path: Path
    size: int
    stamp: tuple[int, int]
    alias: str = ""
    changed: int = 0  # Its ctime. It keeps apart what is remembered of two versions.

    @staticmethod
    def at(path: Path, alias: str = "") -> FileVersion:
        status = path.stat()
        stamp = status.st_ino, status.st_mtime_ns
        return FileVersion(path.absolute(), status.st_size, stamp, alias, status.st_ctime_ns)

    def __reduce__(self) -> tuple[Any, ...]:
        """An index pickles it with every chunk, and text is far quicker for that than a path."""
        return _version, (str(self.path), *self[1:])

    @property
    def name(self) -> str:
        """What the user calls it."""
        return self.alias or str(self.path)

    def require_unchanged(self) -> None:
        if FileVersion.at(self.path, self.alias)._replace(changed=self.changed) != self:
            raise LoadError(self.name, CHANGED)

    @contextlib.contextmanager
    def opened(self) -> Iterator[IO[bytes]]:
        """This version if somebody holds it, and else whatever is at its path."""
        if (held := _HELD.get((self, os.getpid()))) is None:
            with self.path.open("rb") as stream:
                yield stream
        else:
            with held.lock:
                yield held.stream


@lru_cache(maxsize=8)
def _version(path: str, *rest: Any) -> FileVersion:
    """Users' pickles name this function."""
    return FileVersion(Path(path), *rest)


class HeldFile:
    """Keeps a file open, and so readable after it is deleted or replaced, until it is dropped."""

    def __init__(self, path: Path) -> None:
        self.stream, self.lock = path.open("rb"), threading.Lock()
        weakref.finalize(self, self.stream.close)
        self._as_opened = self._written()

    def _written(self) -> tuple[int, int]:
        status = os.fstat(self.stream.fileno())
        return status.st_size, status.st_mtime_ns

    def is_intact(self) -> bool:
        """Whether it has been deleted or replaced, and was not written to before that."""
        return not os.fstat(self.stream.fileno()).st_nlink and self._written() == self._as_opened


# By process too, since a forked one must not move its parent's position in the file.
_HELD = weakref.WeakValueDictionary[tuple[FileVersion, int], HeldFile]()


def hold(path: Path, alias: str) -> HeldFile | None:
    """None if the path cannot be opened as a file, or too many are held."""
    with contextlib.suppress(OSError):
        key = FileVersion.at(path, alias), os.getpid()
        if (held := _HELD.get(key)) is None and len(_HELD) < MAX_HELD:
            held = _HELD[key] = HeldFile(path)
        return held
    return None


def hold_version(file: FileVersion) -> HeldFile | None:
    """The same for a file that was listed earlier, and may be held already."""
    return _HELD.get((file, os.getpid())) or hold(file.path, file.alias)


@contextlib.contextmanager
def atomic(path: Path, durable: bool = True) -> Iterator[IO[bytes]]:
    """A file that replaces `path` once it is complete, and has that file's permissions.

    Until then its name starts with a dot.
    """
    partial = path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            with contextlib.suppress(OSError):  # There is no file yet, or the disk knows no modes.
                shutil.copymode(path, partial)
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
