"""How deep and how large a file may be. docs/loading.md states these numbers.

Each function raises ValueError with a cause that can follow the name of a file.
"""

from __future__ import annotations

import io
from collections.abc import Iterator
from typing import IO, Any, AnyStr

from epviz.extras import require

MAX_DEPTH = 100
"""Containers and objects inside each other, in one value."""
MAX_ARCHIVE_DEPTH = 4
"""Gzip and zip files inside each other."""
MAX_UNPACKED_BYTES = 8 << 30
"""What one file on disk may unpack to, all its members together. See `unpacked_limit`."""
MAX_CELL_BYTES = 1 << 30
"""What one compressed cell, or one line of text, may unpack to."""
MAX_SHARED_BYTES = 1 << 30
MAX_GROWTH = 1000
"""With shared references written out, a pickle may be MAX_SHARED_BYTES plus this times its size."""

_BLOCK = 1 << 20


def unpacked_limit(size: int) -> int:
    """What a file of `size` bytes may unpack to. A small file gets less, so it is refused soon."""
    return min(MAX_UNPACKED_BYTES, (1 << 30) + 200 * size)


def too_large(limit: int) -> ValueError:
    size = f"{limit / (1 << 30):.3g} GiB" if limit >= 1 << 30 else f"{limit:,} bytes"
    return ValueError(f"it unpacks to more than the limit of {size}")


def too_deep() -> ValueError:
    return ValueError(f"a value is nested deeper than the limit of {MAX_DEPTH} levels")


def blocks_within(file: IO[AnyStr], limit: int) -> Iterator[AnyStr]:
    """The rest of a stream, a block at a time, until it passes `limit` bytes."""
    size = 0
    while block := file.read(_BLOCK):
        size += len(block)
        if size > limit:
            raise too_large(limit)
        yield block


def read_within(file: IO[bytes], limit: int) -> bytes:
    """The rest of a stream, if that is at most `limit` bytes."""
    return b"".join(blocks_within(file, limit))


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
