"""The members of an uncompressed zip by their place, in memory that does not grow with the file.

`zipfile` lists all members when it opens an archive, and `json` parses a whole text at once. Here
members and the items of a JSON list come one by one.
"""

from __future__ import annotations

import json
import struct
import zipfile
import zlib
from collections.abc import Iterator
from functools import lru_cache
from typing import IO, Any, NamedTuple

from epviz.io.disk import FileVersion

WRONG_CRC = "a member has a wrong CRC checksum"
_HEADER = struct.Struct("<4s2xHH4xLLLHH")  # What a zip puts before each member.
_BLOCK = 1 << 16


class Place(NamedTuple):
    """Where the bytes of a member lie, and their checksum."""

    offset: int
    size: int
    crc: int


class OtherLayoutError(Exception):
    """The file cannot be read one by one. It may be sound, and `place_of` can tell."""


def read(file: FileVersion, place: Place) -> bytes:
    with file.opened() as stream:
        return read_from(stream, file, place)


def read_from(stream: IO[bytes], file: FileVersion, place: Place) -> bytes:
    """`read` for a file that is open."""
    stream.seek(place.offset)
    data = stream.read(place.size)
    if zlib.crc32(data) != place.crc:
        file.require_unchanged()
        raise ValueError(WRONG_CRC)
    return data


def place_of(file: FileVersion, name: str) -> Place:
    """A member's place in a zip of any layout."""
    member = _directory(file).getinfo(name)
    if member.compress_type != zipfile.ZIP_STORED or member.compress_size > file.size:
        raise ValueError(f"its member {name} is compressed, or larger than the file")
    with file.opened() as stream:
        *_, name_size, extra = _header(stream, member.header_offset)
    offset = member.header_offset + _HEADER.size + name_size + extra
    return Place(offset, member.compress_size, member.CRC)


def names(file: FileVersion) -> list[str]:
    return _directory(file).namelist()


@lru_cache(maxsize=2)
def _directory(file: FileVersion) -> zipfile.ZipFile:
    """A closed archive, which still lists its members."""
    file.require_unchanged()
    with zipfile.ZipFile(file.path) as archive:
        return archive


def _header(stream: IO[bytes], offset: int) -> tuple[Any, ...]:
    stream.seek(offset)
    if len(data := stream.read(_HEADER.size)) < _HEADER.size:
        raise EOFError("a member's header is missing")
    return _HEADER.unpack(data)


def members(stream: IO[bytes], end: int) -> Iterator[tuple[bytes, Place]]:
    """Each member's name and place, from the start of the file for as long as they are plain."""
    if not zipfile.is_zipfile(stream):
        return
    offset = 0
    while True:
        sign, flags, method, crc, size, unpacked, name, extra = _header(stream, offset)
        offset += _HEADER.size + name + extra
        plain = not (flags or method) and size == unpacked < 0xFFFFFFFF
        if sign != b"PK\x03\x04" or not plain or offset + size > end:
            return
        yield stream.read(name), Place(offset, size, crc)
        offset += size


def find(members: Iterator[tuple[bytes, Place]], name: str) -> Place:
    wanted = name.encode()
    for found, place in members:
        if found == wanted:
            return place
    raise OtherLayoutError


def _blocks(file: IO[bytes], place: Place) -> Iterator[str]:
    crc = 0
    for done in range(0, place.size, _BLOCK):
        file.seek(place.offset + done)
        block = file.read(min(_BLOCK, place.size - done))
        crc = zlib.crc32(block, crc)
        yield block.decode("ascii")
    if crc != place.crc:
        raise OtherLayoutError


def items(stream: IO[bytes], place: Place, opening: str, closing: str) -> Iterator[Any]:
    """The JSON values that a member lists between two texts."""
    blocks = _blocks(stream, place)
    text, at, decoder = next(blocks, ""), len(opening), json.JSONDecoder()
    if not text.startswith(opening):
        raise OtherLayoutError
    while True:
        try:
            item, at = decoder.raw_decode(text, at + text.startswith(",", at))
        except json.JSONDecodeError:
            if not (block := next(blocks, "")):
                break
            text, at = text[at:] + block, 0
        else:
            yield item
    if text[at:] != closing:
        raise OtherLayoutError
