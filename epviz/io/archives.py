"""Gzip and zip files, unpacked into a temporary folder and within the limits."""

from __future__ import annotations

import itertools
import os
import shutil
import tempfile
import weakref
import zipfile
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import IO

from epviz.io.limits import Allowance, read_within

GZIP = b"\x1f\x8b"
ZIP = (b"PK\x03\x04", b"PK\x05\x06")

_FOLDERS: set[Path] = set()  # Those of this process's scratches.


class Scratch:
    """A temporary folder that lasts as long as this object. It is made when it is first needed."""

    def __init__(self) -> None:
        self._numbers = itertools.count()

    @cached_property
    def _folder(self) -> Path:
        folder = Path(tempfile.mkdtemp(prefix="epviz-")).absolute()
        _FOLDERS.add(folder)
        weakref.finalize(self, _remove, folder, os.getpid())
        return folder

    def write(self, blocks: Iterable[bytes], allowance: Allowance) -> Path:
        """A new file, which is named by a number."""
        path = self._folder / str(next(self._numbers))
        try:
            with path.open("xb") as file:
                for block in blocks:
                    allowance.spend(len(block))
                    file.write(block)
        except BaseException:
            path.unlink(missing_ok=True)
            raise
        return path

    def extract(self, archive: zipfile.ZipFile, folder: str, allowance: Allowance) -> Path:
        """A new copy of one folder of a zip. Links in it become plain files."""
        top = self._folder / str(next(self._numbers))
        for member in archive.infolist():
            if PurePosixPath(member.filename).is_relative_to(folder):
                allowance.spend(member.file_size)
                open_member(archive, member).close()
                archive.extract(member, top)  # It keeps every name within `top`.
        return top.joinpath(*(part for part in folder.split("/") if part != ".."))


def _remove(folder: Path, owner: int) -> None:
    _FOLDERS.discard(folder)
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


def is_unpacked(path: str | Path) -> bool:
    """Whether a file is in a scratch folder, where other machines cannot see it."""
    return not _FOLDERS.isdisjoint(Path(path).parents)


def open_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> IO[bytes]:
    if member.flag_bits & 1:
        raise ValueError("it is encrypted. Unpack it first")
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        # zipfile unpacks the other methods in steps of any size.
        raise ValueError("it is packed by a method other than deflate. Unpack it first")
    return archive.open(member)


def read_member(archive: zipfile.ZipFile, name: str, allowance: Allowance) -> bytes:
    member = archive.getinfo(name)
    allowance.spend(member.file_size)
    with open_member(archive, member) as stream:
        return read_within(stream, member.file_size)
