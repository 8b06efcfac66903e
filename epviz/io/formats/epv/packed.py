"""Version 2 of the container, for many small records: its JSON is deflated, and it has columns."""

from __future__ import annotations

import json
import os
import threading
import zipfile
import zlib
from collections import OrderedDict
from collections.abc import Callable, Collection
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

import safetensors.numpy

from epviz.engine.film import Shot
from epviz.io.disk import FileVersion
from epviz.io.errors import DAMAGE
from epviz.io.formats.epv import container, zip_layout
from epviz.io.formats.epv.codec import Decoder, Encoder, Pool
from epviz.io.formats.epv.column_codec import ColumnReader, ColumnWriter
from epviz.io.formats.epv.container import INDEX, MAGIC, dumps
from epviz.io.formats.epv.reels import FRAMES, MISSING, Reel, write_reel
from epviz.io.formats.epv.zip_layout import Place

RECORDS, COMMON = "records.json.z", "common.json.z"
PER_PAGE, PAGE_BYTES = 256, 1 << 20
_FIRST_OF_VERSION_1 = {container.page_name(0).encode(), container.reel_name(0).encode()}
_MEMBER_BYTES = 80  # The most that a zip's directory takes for a member.
MAX_INFLATED = 1 << 30
CACHE_BYTES = 16 << 20
"""Of the pages that stay in memory. A runner's envs take turns, so an episode is on many pages."""

Fill = Callable[[ColumnWriter], Any]
"""Stores a record's columns, and returns its line: plain JSON that describes them."""
Spot = tuple[tuple[Any, ...], tuple[int, int, int], int]
"""Where a record is, as plain data: its file, its page's place, and its line."""
Footage = tuple[Spot, tuple[int, int, int]]
"""Likewise for a record's frames: where their table is, and their reel's place."""


class PackedWriter:
    """Writes records to an open file. Each is copied at once, so the caller may change it."""

    def __init__(self, file: IO[bytes], encoder: Encoder) -> None:
        self._file, self._zip, self._encoder = file, zipfile.ZipFile(file, "w"), encoder
        self._index: list[dict[str, Any]] = []
        self._lines: list[str] = []
        self._narrow: list[bytes] = []
        self._wide: list[bytes] = []
        self._edges, self._pages, self._text = [(0, 0)], 0, 0
        self._reels = 0
        self._put(MAGIC, b"")
        self._put(INDEX, dumps({"version": container.LATEST}).encode())

    @property
    def size(self) -> int:
        """Roughly that of the file, if it were closed now."""
        narrow, wide = self._edges[-1]
        return self._file.tell() + wide + self._encoder.size + (narrow + self._text) // 4

    def add(
        self, about: dict[str, Any], fill: Fill | None = None, shots: Collection[Shot] = ()
    ) -> None:
        """`about` is plain JSON for the index. Without `fill`, it is the whole record.

        Args:
            shots: Frames that belong to the record. `shots_of` gives them back.
        """
        if fill is None:
            self._index.append(about)
            return
        if shots:
            table = write_reel(self._zip, _reel_name(self._reels), shots)
            self._reels += 1
            where = self._add_line(lambda columns: columns.encode(table))
            about = {**about, FRAMES: {"reel": self._reels - 1, **where}}
        self._index.append({**about, **self._add_line(fill)})

    def _add_line(self, fill: Fill) -> dict[str, int]:
        columns = ColumnWriter(self._encoder)
        self._lines.append(dumps(fill(columns)))
        where = {"page": self._pages, "line": len(self._lines)}
        self._narrow += columns.blocks[0]
        self._wide += columns.blocks[1]
        narrow, wide = self._edges[-1]
        self._edges.append((narrow + columns.sizes[0], wide + columns.sizes[1]))
        self._text += len(self._lines[-1])
        waiting = sum(self._edges[-1]) + self._text + self._encoder.size
        if len(self._lines) >= PER_PAGE or waiting > PAGE_BYTES:
            self._turn_page()
        return where

    def finish(self, common: dict[str, Any]) -> int:
        """Writes all records. Gives the size, a little too high, that `close(common)` leads to."""
        if self._lines:
            self._turn_page()
        index = {"tag": os.urandom(8).hex(), "records": self._index}
        self._put(RECORDS, zlib.compress(dumps(index).encode()))
        directory = _MEMBER_BYTES * (self._pages + self._reels + 6)
        return self._file.tell() + len(_deflated(dumps(common))) + directory

    def close(self, common: dict[str, Any]) -> None:
        """Call it after `finish`. `common` is plain JSON that holds for all records."""
        self._put(COMMON, _deflated(dumps(common)))
        self._zip.close()

    def _turn_page(self) -> None:
        pools, spaces = self._encoder.take_pools()
        text = "\n".join([dumps([spaces, self._edges]), *self._lines]).encode()
        streams = {
            "json.z": [zlib.compress(text, 4)],
            "columns.z": [zlib.compress(b"".join(self._narrow), 1)],
            "columns": self._wide,
        }
        for name, blocks in streams.items():
            pools[name] = Pool()
            for block in blocks:
                pools[name].add_bytes(block)
        container.write_page(self._zip, _page_name(self._pages), pools)
        self._lines, self._narrow, self._wide, self._edges = [], [], [], [(0, 0)]
        self._pages, self._text = self._pages + 1, 0

    def _put(self, name: str, data: bytes) -> None:
        self._zip.writestr(zipfile.ZipInfo(name), data)


@lru_cache(maxsize=4)
def _deflated(text: str) -> bytes:
    return zlib.compress(text.encode())


def _page_name(number: int) -> str:
    return f"packed/{number}.safetensors"


def _reel_name(number: int) -> str:
    return f"packed/{number}.frames"


class PackedFile:
    """The index of a file.

    Attributes:
        tag: Only the copies of a file share it.
        records: What each has in the index.
    """

    def __init__(self, file: FileVersion, places: dict[bytes, Place]) -> None:
        with file.opened() as stream:
            member = partial(zip_layout.read_from, stream, file)
            container.require_known(file, json.loads(member(places[INDEX.encode()])))
            index = json.loads(_inflated(member(places[RECORDS.encode()])))
        self.file, self.tag, self.records = file, str(index["tag"]), list(index["records"])
        self._plain = (tuple(places[COMMON.encode()]), str(file.path), *file[1:])
        self._places = {name.decode(): tuple(place) for name, place in places.items()}

    @staticmethod
    def at(path: Path, name: str = "") -> PackedFile | None:
        """None for a file of another version, or one too damaged to tell."""
        file = FileVersion.at(path, name)
        try:
            with path.open("rb") as stream:
                members = zip_layout.members(stream, file.size)
                places = dict(islice(members, 2))
                if not _FIRST_OF_VERSION_1.isdisjoint(places):
                    return None
                places.update(members)
            if RECORDS.encode() not in places:  # Another program may have repacked it.
                if RECORDS not in (names := zip_layout.names(file)):
                    return None
                places = {name.encode(): zip_layout.place_of(file, name) for name in names}
        except DAMAGE:
            return None
        return PackedFile(file, places)

    def spot(self, about: dict[str, Any]) -> Spot:
        place: Any = self._places[_page_name(about["page"])]
        return self._plain, place, int(about["line"])

    def footage(self, about: dict[str, Any]) -> Footage | None:
        if (where := about.get(FRAMES)) is None:
            return None
        place: Any = self._places.get(_reel_name(where["reel"]), tuple(MISSING))
        return self.spot(where), place


def path_of(spot: Spot) -> str:
    return str(spot[0][1])


def name_of(spot: Spot) -> str:
    """What the user calls the record's file."""
    return str(spot[0][4] or spot[0][1])


def _version(plain: tuple[Any, ...]) -> FileVersion:
    return FileVersion(Path(plain[1]), *plain[2:])


def read(spot: Spot) -> tuple[Any, ColumnReader]:
    """A record's line, and the reader of its columns."""
    page = _PAGES.get(spot)
    narrow, wide = page.bytes_of(spot[2])
    columns = ColumnReader((bytes(narrow), bytes(wide)), page.decoder)  # The page may go.
    return json.loads(page.lines[spot[2]]), columns


def shots_of(footage: Footage) -> list[Shot]:
    """It reads only their table."""
    spot, place = footage
    line, columns = read(spot)
    return list(Reel(_version(spot[0]), Place(*place)).shots(columns.decode(line)))


def bytes_of(spot: Spot) -> tuple[memoryview, memoryview]:
    """Those of a record's columns, for a later record that refers to them."""
    return _PAGES.get(spot).bytes_of(spot[2])


def common_of(spot: Spot) -> Any:
    """What holds for all records of a record's file. It is shared."""
    return _parsed(_PAGES.get(spot).common, Place(*spot[0][0]).crc)


@lru_cache(maxsize=64)
def _parsed(deflated: bytes, crc: int) -> Any:
    """The files of a runner mostly have the same settings."""
    if zlib.crc32(deflated) != crc:
        raise ValueError(zip_layout.WRONG_CRC)
    return json.loads(_inflated(deflated))


def _inflated(data: Any) -> bytes:
    stream = zlib.decompressobj()
    whole = stream.decompress(data, MAX_INFLATED)
    if not stream.eof:
        raise ValueError("a deflated part is incomplete, or larger than 1 GiB")
    return whole


class _Page(NamedTuple):
    decoder: Decoder
    lines: list[str]
    narrow: memoryview
    wide: memoryview
    edges: list[list[int]]
    common: bytes  # That member of its file, as it is stored. It is checked when it is used.
    size: int

    @staticmethod
    def at(spot: Spot) -> _Page:
        file, place = _version(spot[0]), Place(*spot[0][0])
        with file.opened() as stream:
            pools = safetensors.numpy.load(zip_layout.read_from(stream, file, Place(*spot[1])))
            stream.seek(place.offset)
            common = stream.read(place.size)
        if zlib.crc32(common) != place.crc:
            file.require_unchanged()
        text = _inflated(pools.pop("json.z"))
        lines = text.decode().split("\n")
        narrow, wide = memoryview(_inflated(pools.pop("columns.z"))), pools.pop("columns").data
        for pool in pools.values():
            pool.setflags(write=False)
        spaces, edges = json.loads(lines[0])
        size = len(text) + len(narrow) + len(wide) + sum(pool.nbytes for pool in pools.values())
        decoder = _SharingDecoder(pools, spaces)
        return _Page(decoder, lines, narrow, wide, edges, common, size + len(common))

    def bytes_of(self, line: int) -> tuple[memoryview, memoryview]:
        before, after = self.edges[line - 1], self.edges[line]
        return self.narrow[before[0] : after[0]], self.wide[before[1] : after[1]]


class _SharingDecoder(Decoder):
    """The files of a run all describe the same spaces, which are slow to build."""

    def space(self, description: Any, depth: int) -> Any:
        return _space(dumps(description))


@lru_cache(maxsize=64)
def _space(description: str) -> Any:
    return Decoder({}, []).space(json.loads(description), 0)


class _Pages:
    """The pages that were last used. `lru_cache` can only count them, and their sizes differ."""

    def __init__(self) -> None:
        self._pages: OrderedDict[Any, _Page] = OrderedDict()
        self._size, self._lock = 0, threading.Lock()

    def get(self, spot: Spot) -> _Page:
        with self._lock:
            if (page := self._pages.get(key := spot[:2])) is not None:
                self._pages.move_to_end(key)
                return page
            page = self._pages[key] = _Page.at(spot)
            self._size += page.size
            while self._size > CACHE_BYTES and len(self._pages) > 2:
                self._size -= self._pages.popitem(last=False)[1].size
            return page


_PAGES = _Pages()
