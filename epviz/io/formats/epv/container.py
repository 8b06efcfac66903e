"""The `.epv` container: an uncompressed zip of a JSON index and safetensors pages of records."""

from __future__ import annotations

import json
import os
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import safetensors.numpy

from epviz.io.disk import FileVersion
from epviz.io.errors import LoadError, reporting
from epviz.io.formats.epv.codec import Decoder, Encoder

VERSION = 1
INDEX = "epviz.json"
MAGIC = "epviz-format"
"""The name of the zip's first member, which is empty. It marks even a file that is cut short."""
PAGE_BYTES = 1 << 20


def is_epv(head: bytes) -> bool:
    """Whether a file that starts with these bytes, of which 64 are enough, is an `.epv` file."""
    return head[:4] == b"PK\x03\x04" and head[30:].startswith(MAGIC.encode())


class Writer:
    """Writes records to an open file. `add` copies the value at once, so the caller may change it.

    Args:
        per_page: The most records that are read together. More make small records cheaper.
    """

    def __init__(self, file: IO[bytes], encoder: Encoder, per_page: int = 1) -> None:
        self._zip = zipfile.ZipFile(file, "w")
        self._encoder, self._per_page = encoder, per_page
        self._index: list[dict[str, Any]] = []
        self._lines: list[str] = []
        self._pages = 0
        self._put(MAGIC, b"")

    def add(self, about: dict[str, Any], value: Any) -> None:
        """Adds a record. `about` is plain JSON, which a reader gets without reading the value."""
        self._lines.append(_dumps(self._encoder.encode(value)))
        self._index.append({**about, "page": self._pages, "line": len(self._lines)})
        if len(self._lines) >= self._per_page or self._encoder.size > PAGE_BYTES:
            self._turn_page()

    def close(self) -> None:
        if self._lines:
            self._turn_page()
        self._put(INDEX, _dumps({"version": VERSION, "records": self._index}).encode())
        self._zip.close()

    def abandon(self) -> None:
        """Lets go of a file that will not be completed."""
        self._zip.fp = None

    def _turn_page(self) -> None:
        pools, spaces = self._encoder.take()
        text = "\n".join([_dumps(spaces), *self._lines]).encode()
        page = safetensors.numpy.save({**pools, "json": np.frombuffer(text, np.uint8)})
        self._put(page_name(self._pages), page)
        self._lines, self._pages = [], self._pages + 1

    def _put(self, name: str, data: bytes) -> None:
        undated = zipfile.ZipInfo(name)  # So that equal data gives equal files.
        self._zip.writestr(undated, data)


_dumps = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


class Place(NamedTuple):
    """Where the bytes of a zip's member lie, and their checksum."""

    offset: int
    size: int
    crc: int


@dataclass(frozen=True, slots=True)
class Record:
    """An entry of a file's index. Only `read` touches its page."""

    about: dict[str, Any]
    file: FileVersion
    place: Place | None = None  # Its page's. With it, the zip's list of members is not needed.

    @property
    def path(self) -> Path:
        return self.file.path

    @property
    def is_captured(self) -> bool:
        return str(self.about.get("kind")).startswith("capture")

    def read(self, build: Callable[[Any], Any] = lambda value: value) -> Any:
        """`build` of the stored value, whose arrays are shared and must not be changed."""
        with reporting(self.path, explained=False):
            decoder, lines = _page(self.file, self.about["page"], self.place)
            return build(decoder.decode(json.loads(lines[self.about["line"]])))


def read_records(path: Path) -> list[Record]:
    """The records of an `.epv` file, from its index alone."""
    with reporting(path, explained=False):
        file = FileVersion.at(path)
        index = json.loads(_member(file, INDEX))
        if index["version"] > VERSION:
            raise LoadError(
                path,
                f"it has format version {index['version']}, and this epviz reads up to version "
                f"{VERSION}. Upgrade epviz.",
            )
        return [Record(dict(about), file) for about in index["records"]]


@lru_cache(maxsize=8)
def _opened(file: FileVersion, process: int) -> zipfile.ZipFile:
    """Kept open, since opening lists all members. A forked process must not share the handle."""
    file.require_unchanged()
    return zipfile.ZipFile(file.path)


def _member(file: FileVersion, name: str) -> bytes:
    archive = _opened(file, os.getpid())
    member = archive.getinfo(name)
    if member.compress_type != zipfile.ZIP_STORED or member.compress_size > file.size:
        raise ValueError(f"its member {name} is compressed, or larger than the file")
    return archive.read(member)


def _bytes_at(file: FileVersion, place: Place) -> bytes:
    with file.path.open("rb") as stream:
        stream.seek(place.offset)
        data = stream.read(place.size)
    if zlib.crc32(data) != place.crc:
        raise ValueError("a page has a wrong checksum, or the file has changed meanwhile")
    return data


def page_name(number: int) -> str:
    return f"pages/{number}.safetensors"


@lru_cache(maxsize=4)
def _page(file: FileVersion, number: int, place: Place | None) -> tuple[Decoder, list[bytes]]:
    data = _member(file, page_name(number)) if place is None else _bytes_at(file, place)
    pools = safetensors.numpy.load(data)
    lines = pools.pop("json").tobytes().split(b"\n")
    for pool in pools.values():
        pool.setflags(write=False)
    return Decoder(pools, json.loads(lines[0])), lines
