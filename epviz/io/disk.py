"""Files on disk: replacing one whole, and noticing that one has been replaced."""

from __future__ import annotations

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from epviz.io.errors import LoadError


class FileVersion(NamedTuple):
    """A file as it was when it was listed. What is read from it later must still fit."""

    path: Path
    size: int
    stamp: tuple[int, int]

    @staticmethod
    def at(path: Path) -> FileVersion:
        status = path.stat()
        return FileVersion(path.absolute(), status.st_size, (status.st_ino, status.st_mtime_ns))

    def require_unchanged(self) -> None:
        if FileVersion.at(self.path) != self:
            raise LoadError(self.path, "it has changed since it was loaded. Load it again.")


def size_of(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:  # Reading it will report the cause.
        return 0


@contextlib.contextmanager
def atomic(path: Path, durable: bool = True) -> Iterator[IO[bytes]]:
    """A file that replaces `path` once it is complete. Until then its name starts with a dot."""
    partial = path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
