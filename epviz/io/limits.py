"""How deep and how large a file may be. docs/loading.md states these numbers.

Each function raises ValueError with a cause that can follow the name of a file.
"""

from __future__ import annotations

import io
from typing import IO, Any

from epviz.engine.errors import UnsupportedError
from epviz.extras import require

MAX_DEPTH = 100
"""Containers and objects inside each other, in one value."""
MAX_ARCHIVE_DEPTH = 4
"""Gzip and zip files inside each other."""
MAX_UNPACKED_BYTES = 8 << 30
"""What one file on disk may unpack to, all its members together. See `archive_allowance`."""
MAX_CELL_BYTES = 1 << 30
"""What one compressed cell, or one line of text, may unpack to."""
MAX_SHARED_BYTES = 1 << 30
MAX_GROWTH = 1000
"""With shared references written out, a pickle may be MAX_SHARED_BYTES plus this times its size."""

_BLOCK = 1 << 20


def too_large(limit: int) -> UnsupportedError:
    size = f"{limit / (1 << 30):.3g} GiB" if limit >= 1 << 30 else f"{limit:,} bytes"
    return UnsupportedError(f"it unpacks to more than the limit of {size}")


def too_deep() -> UnsupportedError:
    return UnsupportedError(f"a value is nested deeper than the limit of {MAX_DEPTH} levels")


class Allowance:
    """The bytes that one file may still unpack to."""

    def __init__(self, limit: int) -> None:
        self._limit = self.left = limit

    def check(self, size: int) -> None:
        if size > self.left:
            raise too_large(self._limit)

    def spend(self, size: int) -> None:
        self.check(size)
        self.left -= size


def archive_allowance(size: int) -> Allowance:
    """For a file of `size` bytes and all archives in it. A small one is thus refused soon."""
    return Allowance(min(MAX_UNPACKED_BYTES, declared_allowance(size).left))


def declared_allowance(size: int) -> Allowance:
    """For all the arrays of a file that is read piece by piece, and so is never unpacked whole."""
    return Allowance((1 << 30) + 200 * size)


def read_within(file: IO[bytes], limit: int) -> bytes:
    """The rest of a stream, if that is at most `limit` bytes."""
    blocks, allowance = [], Allowance(limit)
    while block := file.read(_BLOCK):
        allowance.spend(len(block))
        blocks.append(block)
    return b"".join(blocks)


def unpack_lz4(data: bytes) -> bytes:
    """The content of an lz4 frame, if that is at most MAX_CELL_BYTES."""
    frame = require("lz4.frame", "offline")
    try:
        declared = frame.get_frame_info(data)["content_size"]
        if declared > MAX_CELL_BYTES:
            raise too_large(MAX_CELL_BYTES)
        if 0 < declared <= _BLOCK:
            unpacker = frame.LZ4FrameDecompressor()
            content: bytes = unpacker.decompress(data, declared + 1)
            if not unpacker.eof:
                raise EOFError("it does not end where it says")
            return content
        with frame.open(io.BytesIO(data)) as stream:
            return read_within(stream, MAX_CELL_BYTES)
    except (RuntimeError, EOFError) as error:
        raise ValueError(f"a compressed cell is cut short or damaged ({error})") from error


def check_depth(value: Any) -> None:
    """Refuses a tree of dicts, lists and tuples that is nested deeper than MAX_DEPTH."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        parents = [item for item in level if isinstance(item, dict | list | tuple)]
        if not parents:
            return
        level = [c for p in parents for c in (p.values() if isinstance(p, dict) else p)]
    raise too_deep()
