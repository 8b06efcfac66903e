"""The records of an `.epv` file one by one, in memory that does not grow with the file.

`zipfile` lists all members when it opens an archive, and `json` parses a whole index at once. What
`container.Writer` writes needs neither, since its pages follow each other in the index's order.
"""

from __future__ import annotations

import json
import struct
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from epviz.io.disk import FileVersion
from epviz.io.errors import DAMAGE
from epviz.io.formats.epv.container import INDEX, VERSION, Place, Record, page_name

_HEADER = struct.Struct("<4s2xHH4xLLLHH")  # What a zip puts before each member.
_OPENING, _CLOSING = f'{{"version":{VERSION},"records":[', "]}"
_BLOCK = 1 << 16


class OtherLayoutError(Exception):
    """The file is repacked, damaged or of another version. `container.read_records` can tell."""


def records_of(path: Path) -> Iterator[Record]:
    """What `container.read_records` gives. They are valid only if the iteration ends well."""
    version = FileVersion.at(path)
    with path.open("rb") as file:
        try:
            if not zipfile.is_zipfile(file):
                raise OtherLayoutError
            index = _find(_members(file, version.size), INDEX)
            pages, number, place = _members(file, version.size), None, None
            for about in _items(_blocks(file, index)):
                if about["page"] != number:
                    number = about["page"]
                    place = _find(pages, page_name(number))
                yield Record(about, version, place)
        except (*DAMAGE, struct.error) as error:
            raise OtherLayoutError from error


def _members(file: IO[bytes], end: int) -> Iterator[tuple[bytes, Place]]:
    offset = 0
    while True:
        file.seek(offset)
        sign, flags, method, crc, size, unpacked, name, extra = _HEADER.unpack(
            file.read(_HEADER.size)
        )
        offset += _HEADER.size + name + extra
        plain = not (flags or method) and size == unpacked < 0xFFFFFFFF
        if sign != b"PK\x03\x04" or not plain or offset + size > end:
            return
        yield file.read(name), Place(offset, size, crc)
        offset += size


def _find(members: Iterator[tuple[bytes, Place]], name: str) -> Place:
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


def _items(blocks: Iterator[str]) -> Iterator[Any]:
    text, at, decoder = next(blocks, ""), len(_OPENING), json.JSONDecoder()
    if not text.startswith(_OPENING):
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
    if text[at:] != _CLOSING:
        raise OtherLayoutError
