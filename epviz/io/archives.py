"""Gzip and zip files, unpacked into a temporary folder and within the limits."""

from __future__ import annotations

import itertools
import os
import shutil
import tempfile
import weakref
import zipfile
from pathlib import Path, PurePosixPath
from typing import IO

from epviz.io import discovery, limits


class Scratch:
    """A temporary folder that lasts as long as this object. Its files are named by number."""

    def __init__(self) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="epviz-"))
        self._numbers = itertools.count()
        self.names: dict[str, str] = {}  # What the user calls each file.
        weakref.finalize(self, _remove, self._folder, os.getpid())

    def unpack(self, stream: IO[bytes], name: str, allowance: Allowance) -> Path:
        """Writes a stream to a new file, unless its start shows that it is of no known kind."""
        head = stream.read(discovery.HEAD_BYTES)
        discovery.kind_of(head)
        path = self._folder / str(next(self._numbers))
        try:
            with path.open("xb") as file:
                for block in itertools.chain([head], iter(lambda: stream.read(1 << 20), b"")):
                    allowance.take(len(block))
                    file.write(block)
        except BaseException:
            path.unlink(missing_ok=True)
            raise
        self.names[str(path)] = name
        return path


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


class Allowance:
    """The bytes that a file of this size may unpack to, over all archives inside it."""

    def __init__(self, size: int) -> None:
        self._limit = self._left = limits.unpacked_limit(size)

    def check(self, size: int) -> None:
        if size > self._left:
            raise limits.too_large(self._limit)

    def take(self, size: int) -> None:
        self.check(size)
        self._left -= size


def members(archive: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
    """The members that would be read if the archive were a folder, in that order."""
    wanted = [
        member
        for member in archive.infolist()
        if not member.filename.endswith("/")
        and not any(map(discovery.is_skipped, PurePosixPath(member.filename).parts))
    ]
    return sorted(wanted, key=lambda member: discovery.natural_order(member.filename))


def open_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> IO[bytes]:
    if member.flag_bits & 1:
        raise ValueError("it is encrypted. Unpack it first")
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        # zipfile unpacks the other methods in steps of any size.
        raise ValueError("it is packed by a method other than deflate. Unpack it first")
    return archive.open(member)


def read_member(archive: zipfile.ZipFile, name: str, allowance: Allowance) -> bytes:
    member = archive.getinfo(name)
    allowance.take(member.file_size)
    with open_member(archive, member) as stream:
        return limits.read_within(stream, member.file_size)


def torch_folder(archive: zipfile.ZipFile) -> str | None:
    """The folder of the archive that holds `data.pkl`, if `torch.save` wrote the archive."""
    names = archive.namelist()
    folder = names[0].partition("/")[0] if names else ""
    return folder if f"{folder}/data.pkl" in names and f"{folder}/version" in names else None
