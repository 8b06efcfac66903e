"""Files on disk: replacing one whole, and reading one that may have been replaced."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from epviz.io.errors import LoadError

MAX_HELD = 32
"""The most files that one process holds open."""


class FileVersion(NamedTuple):
    """A file as it was when it was listed. What is read from it later must still fit."""

    path: Path
    size: int
    stamp: tuple[int, int]
    alias: str = ""

    @staticmethod
    def at(path: Path, alias: str = "") -> FileVersion:
        status = path.stat()
        stamp = status.st_ino, status.st_mtime_ns
        return FileVersion(path.absolute(), status.st_size, stamp, alias)

    @property
    def name(self) -> str:
        """What the user calls it."""
        return self.alias or str(self.path)

    def require_unchanged(self) -> None:
        if FileVersion.at(self.path, self.alias) != self:
            raise LoadError(self.name, "it has changed since it was loaded. Load it again.")

    @contextlib.contextmanager
    def opened(self) -> Iterator[IO[bytes]]:
        """This version if somebody holds it, and else whatever is at its path."""
        if (held := _HELD.get((self, os.getpid()))) is None:
            with self.path.open("rb") as stream:
                yield stream
        else:
            with held.lock:
                yield held.stream


class HeldFile:
    """Keeps a file open, and so readable after it is deleted or replaced, until it is dropped."""

    def __init__(self, path: Path) -> None:
        self.stream, self.lock = path.open("rb"), threading.Lock()
        weakref.finalize(self, self.stream.close)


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


def size_of(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:  # Reading it will report the cause.
        return 0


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
