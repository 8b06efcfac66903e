"""The `.epv` container: an uncompressed zip of a JSON index and safetensors pages of records."""

from __future__ import annotations

import json
import zipfile
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors.numpy

from epviz.engine.film import Shot
from epviz.io.disk import FileVersion
from epviz.io.errors import DAMAGE, LoadError, reporting
from epviz.io.formats.epv import zip_layout
from epviz.io.formats.epv.codec import Decoder, Encoder, Pool
from epviz.io.formats.epv.reels import FRAMES, MISSING, write_reel
from epviz.io.formats.epv.zip_layout import Place

VERSION = 1
LATEST = 2
"""That of `packed`, which only captures need."""
INDEX = "epviz.json"
MAGIC = "epviz-format"
"""The name of the zip's first member, which is empty. It marks even a file that is cut short."""
_OPENING, _CLOSING = f'{{"version":{VERSION},"records":[', "]}"


class Writer:
    """Writes records to an open file, each at once and on a page of its own."""

    def __init__(self, file: IO[bytes], encoder: Encoder) -> None:
        self._zip, self._encoder = zipfile.ZipFile(file, "w"), encoder
        self._index: list[dict[str, Any]] = []
        self._reels = 0
        self._put(MAGIC, b"")

    def add(self, about: dict[str, Any], value: Any, shots: Collection[Shot] = ()) -> None:
        """Adds a record. `about` is plain JSON, which a reader gets without reading the value.

        With `shots`, the value is a dict, and is stored with their table.
        """
        if shots:
            about = {**about, FRAMES: self._reels}
            value = {**value, FRAMES: write_reel(self._zip, reel_name(self._reels), shots)}
            self._reels += 1
        line, page = dumps(self._encoder.encode(value)), len(self._index)
        pools, spaces = self._encoder.take_pools()
        pools["json"] = Pool()
        pools["json"].add_bytes(f"{dumps(spaces)}\n{line}".encode())
        write_page(self._zip, page_name(page), pools)
        self._index.append({**about, "page": page, "line": 1})

    def close(self) -> None:
        self._put(INDEX, dumps({"version": VERSION, "records": self._index}).encode())
        self._zip.close()

    def abandon(self) -> None:
        """Lets go of a file that will not be completed."""
        self._zip.fp = None

    def _put(self, name: str, data: bytes) -> None:
        undated = zipfile.ZipInfo(name)  # So that equal data gives equal files.
        self._zip.writestr(undated, data)


def write_page(archive: zipfile.ZipFile, name: str, pools: dict[str, Pool]) -> None:
    # The widest come first, so that each lies at a multiple of its width.
    ordered = dict(sorted(pools.items(), key=lambda item: -_dtype_of(item[0]).itemsize))
    header = _page_header(ordered)
    member = zipfile.ZipInfo(name)
    member.file_size = len(header) + sum(pool.size for pool in pools.values())
    with archive.open(member, "w") as stream:
        stream.write(header)
        for pool in ordered.values():
            stream.writelines(pool.blocks())


def _dtype_of(pool: str) -> np.dtype[Any]:
    return np.dtype("uint8" if pool.startswith(("json", "columns")) else pool)


def _page_header(pools: dict[str, Pool]) -> bytes:
    """What precedes the bytes in safetensors' layout. Its own writer needs them all in memory."""
    tensors, offset = {}, 0
    for name, pool in pools.items():
        dtype = _dtype_of(name)
        tensors[name] = {
            "dtype": "BOOL" if dtype.kind == "b" else f"{dtype.kind.upper()}{8 * dtype.itemsize}",
            "shape": [pool.size // dtype.itemsize],
            "data_offsets": [offset, offset + pool.size],
        }
        offset += pool.size
    text = dumps(tensors).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


dumps = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


@dataclass(frozen=True, slots=True)
class Record:
    """An entry of a file's index. Only `read` touches its page.

    In `about`, the place of its reel stands for the number that the file has.
    """

    about: dict[str, Any]
    file: FileVersion
    place: Place | None = None  # Its page's. With it, the zip's list of members is not needed.

    def read(self, build: Callable[[Any], Any] = lambda value: value) -> Any:
        """`build` of the stored value, whose arrays are shared and must not be changed."""
        with reporting(self.file.name, explained=False):
            decoder, lines = _page(self.file, self.about["page"], self.place)
            return build(decoder.decode(json.loads(lines[self.about["line"]])))

    def span(self) -> tuple[str, int, int]:
        """The episode id, and the first and last env step, of a record that has them."""
        start, stop = (int(np.int64(self.about[edge])) for edge in ("start", "stop"))
        return str(self.about["id"]), start, stop

    def paid(self) -> float | None:
        return None if self.about["paid"] is None else float(self.about["paid"])


def read_records(path: Path, name: str = "") -> Iterator[Record]:
    """The records of an `.epv` file, from its index alone. They hold if the iteration ends well."""
    given = 0
    with reporting(name or path, explained=False):
        file = FileVersion.at(path, name)
        try:
            for record in _in_flat_memory(file):
                yield record
                given += 1
        except (zip_layout.OtherLayoutError, *DAMAGE):
            yield from _all_at_once(file)[given:]


def _in_flat_memory(file: FileVersion) -> Iterator[Record]:
    """For a file as `Writer` writes it, whose pages follow each other in the index's order."""
    with file.path.open("rb") as stream:
        index = zip_layout.find(zip_layout.members(stream, file.size), INDEX)
        pages, number, place = zip_layout.members(stream, file.size), None, None
        for about in zip_layout.items(stream, index, _OPENING, _CLOSING):
            if FRAMES in about:
                about[FRAMES] = zip_layout.find(pages, reel_name(about[FRAMES]))
            if about["page"] != number:
                number = about["page"]
                place = zip_layout.find(pages, page_name(number))
            yield Record(about, file, place)


def _all_at_once(file: FileVersion) -> list[Record]:
    """For a file that is repacked, damaged or of another version."""
    index = json.loads(zip_layout.read(file, zip_layout.place_of(file, INDEX)))
    require_known(file, index)
    records = [Record(dict(about), file) for about in index["records"]]
    for about in (record.about for record in records if FRAMES in record.about):
        try:
            about[FRAMES] = zip_layout.place_of(file, reel_name(about[FRAMES]))
        except KeyError:
            about[FRAMES] = MISSING
    return records


def require_known(file: FileVersion, index: dict[str, Any]) -> None:
    if index["version"] > LATEST:
        raise LoadError(
            file.name,
            f"it has format version {index['version']}, and this epviz reads up to version "
            f"{LATEST}. Upgrade epviz.",
        )


def page_name(number: int) -> str:
    return f"pages/{number}.safetensors"


def reel_name(number: int) -> str:
    return f"pages/{number}.frames"


@lru_cache(maxsize=4)
def _page(file: FileVersion, number: int, place: Place | None) -> tuple[Decoder, list[bytes]]:
    data = zip_layout.read(file, place or zip_layout.place_of(file, page_name(number)))
    pools = safetensors.numpy.load(data)
    lines = pools.pop("json").tobytes().split(b"\n")
    for pool in pools.values():
        pool.setflags(write=False)
    return Decoder(pools, json.loads(lines[0])), lines
