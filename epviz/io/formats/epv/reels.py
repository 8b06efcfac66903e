"""Frames in a file. A reel is a zip member that holds a record's frames, one after another.

The record has only their table, so reading an episode touches none of them.
"""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from epviz.engine.film import MAX_FRAME_BYTES, Frame, Shot
from epviz.io.disk import FileVersion, HeldFile
from epviz.io.errors import LoadError, reporting
from epviz.io.formats.capture.folders import ROTATED_AWAY, is_rotated_away
from epviz.io.formats.epv import zip_layout
from epviz.io.formats.epv.zip_layout import Place

FRAMES = "frames"
"""The key of a reel's number in a file's index, and of its table in the record."""
MISSING = Place(0, 0, 0)
"""The place of a reel that a file lacks. Its episode can still be read."""
_GONE = "it has been moved or deleted since it was loaded, and the frames are in it."


def write_reel(archive: zipfile.ZipFile, name: str, shots: Collection[Shot]) -> NDArray[np.int64]:
    """Gives the table: each frame's env step, width, height, number of bytes and checksum."""
    member, table = zipfile.ZipInfo(name), []
    member.file_size = sum(len(frame.source) for _, frame in shots)
    with archive.open(member, "w") as stream:
        for env_t, frame in shots:
            stream.write(data := frame.packed())
            table.append((env_t, frame.width, frame.height, len(data), zlib.crc32(data)))
    return np.array(table, np.int64)


@dataclass(frozen=True, slots=True)
class Reel:
    """With `held`, its frames stay readable after the file is deleted or saved over."""

    file: FileVersion
    place: Place
    held: HeldFile | None = None

    def shots(self, table: NDArray[np.int64]) -> Iterator[Shot]:
        offset = self.place.offset
        for env_t, width, height, size, crc in table.astype(np.int64).tolist():
            place = Place(offset, max(size, 0), crc)
            yield env_t, Frame(width, height, _OnReel(self, env_t, place))
            offset += place.size

    def read(self, env_t: int, place: Place) -> bytes:
        if place.size > MAX_FRAME_BYTES:
            raise self._spoiled(env_t, f"has more than {MAX_FRAME_BYTES:,} bytes")
        if place.offset + place.size > self.place.offset + self.place.size:
            raise self._spoiled(env_t, "is missing")
        with reporting(self.file.name, explained=False):
            try:
                return zip_layout.read(self.file, place)
            except FileNotFoundError:
                cause = ROTATED_AWAY if is_rotated_away(self.file.path) else _GONE
                raise LoadError(self.file.name, cause) from None
            except ValueError as error:
                if error.args != (zip_layout.WRONG_CRC,):
                    raise
                raise self._spoiled(env_t, "is damaged: its checksum is wrong") from None

    def _spoiled(self, env_t: int, how: str) -> LoadError:
        cause = f"its frame of env step {env_t:,} {how}. The episode's steps are not affected."
        return LoadError(self.file.name, cause)


@dataclass(frozen=True, slots=True)
class _OnReel:
    reel: Reel
    env_t: int
    place: Place

    def __len__(self) -> int:
        return self.place.size

    def __call__(self) -> bytes:
        return self.reel.read(self.env_t, self.place)
