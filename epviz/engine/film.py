"""What the env drew at each env step. Frames are kept compressed, and unpacked one at a time."""

from __future__ import annotations

import io
import warnings
import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.PngImagePlugin import PngImageFile

from epviz.engine.errors import EpisodeError
from epviz.wording import count

MAX_PIXELS = 4096 * 4096
MAX_TEXT_BYTES = 1 << 20
MAX_FRAME_BYTES = 5 * MAX_PIXELS  # Noise with four channels does not compress.
_MODES = ("L", "LA", "RGB", "RGBA")
_env_t = itemgetter(0)


class FrameError(EpisodeError):
    """A frame cannot be read: it is damaged or too large, or its file has changed."""


class Fetch(Protocol):
    """Reads some bytes from a file, and knows beforehand how many."""

    def __len__(self) -> int: ...

    def __call__(self) -> bytes: ...


@dataclass(frozen=True, slots=True, eq=False)
class Frame:
    """A picture as a PNG, or UTF-8 text as a zlib stream.

    Attributes:
        width: In pixels. For text it is 0, and so is `height`.
        source: The compressed bytes, or what fetches them from a file.
    """

    width: int
    height: int
    source: bytes | Fetch = field(repr=False)

    @staticmethod
    def of_pixels(pixels: NDArray[np.uint8]) -> Frame:
        """From bytes of shape (height, width), or (height, width, 2 to 4 channels)."""
        height, width = pixels.shape[:2]
        if not 0 < width * height <= MAX_PIXELS:
            raise ValueError(
                f"Expected a picture of 1 to {MAX_PIXELS:,} pixels, got {width} x {height}."
            )
        packed = io.BytesIO()
        Image.fromarray(pixels).save(packed, "PNG", compress_level=3)
        return Frame(width, height, packed.getvalue())

    @staticmethod
    def of_text(text: str) -> Frame:
        data = text.encode(errors="replace")
        if len(data) > MAX_TEXT_BYTES:
            raise ValueError(
                f"Expected a text of at most {MAX_TEXT_BYTES:,} bytes, got {len(data):,}."
            )
        return Frame(0, 0, zlib.compress(data))

    @property
    def is_text(self) -> bool:
        return not self.width

    def packed(self) -> bytes:
        """The compressed bytes. If they came from a file, nothing has vouched for them yet."""
        return self.source() if callable(self.source) else self.source

    def text(self) -> str:
        unpacker = zlib.decompressobj()
        try:
            data = unpacker.decompress(self.packed(), MAX_TEXT_BYTES + 1)
        except zlib.error as error:
            raise FrameError(f"The frame's text is damaged: {error}.") from error
        if len(data) > MAX_TEXT_BYTES:
            raise FrameError(f"The frame's text is longer than {MAX_TEXT_BYTES:,} bytes.")
        if not unpacker.eof:
            raise FrameError("The frame's text is damaged: it is cut short.")
        return data.decode(errors="replace")

    def image(self) -> Image.Image:
        """The picture. Only the PNG decoder sees the bytes, and only once their size is known."""
        if self.width * self.height > MAX_PIXELS:
            raise FrameError(
                f"The frame has {self.width} x {self.height} pixels, more than {MAX_PIXELS:,}."
            )
        packed = io.BytesIO(self.packed())
        try:
            image = PngImageFile(packed)
            if image.size != (self.width, self.height) or image.mode not in _MODES:
                raise ValueError(f"it is not the {self.width} x {self.height} that was recorded")
            image.load()
        except Exception as error:  # Pillow raises many kinds, by the chunk that is damaged.
            raise FrameError(f"The frame's picture is damaged: {error}.") from error
        return image

    def value(self) -> NDArray[np.uint8] | str:
        return self.text() if self.is_text else np.array(self.image())

    def __reduce__(self) -> tuple[Any, ...]:
        return Frame, (self.width, self.height, self.packed())


Shot = tuple[int, Frame]
"""A frame, after its env step."""


class Film:
    """Frames by env step. It never changes, so copies of an episode share it.

    Films are stretches of one list. The film that reaches the list's end grows by appending to it,
    which the others do not see.
    """

    __slots__ = ("_first", "_shots", "_stop")

    def __init__(self, shots: Iterable[Shot] = ()) -> None:
        """Of two frames for one env step, the later is kept."""
        self._shots = sorted(dict(shots).items(), key=_env_t)
        self._first, self._stop = 0, len(self._shots)

    def _stretch(self, first: int, stop: int) -> Film:
        film = Film()
        film._shots, film._first, film._stop = self._shots, first, stop
        return film

    def __len__(self) -> int:
        return self._stop - self._first

    def __iter__(self) -> Iterator[Shot]:
        return map(self._shots.__getitem__, range(self._first, self._stop))

    def __reduce__(self) -> tuple[Any, ...]:
        return Film, (readable(self),)

    def __contains__(self, shot: object) -> bool:
        return shot in list(self)

    def sample(self, most: int) -> list[Frame]:
        """Some frames that are evenly spread, from the first on."""
        every = max(-(-len(self) // most), 1)
        return [frame for _, frame in self._shots[self._first : self._stop : every]]

    def between(self, first: int, last: int) -> Film:
        """The frames from one env step to another, both included."""
        begin = bisect_left(self._shots, first, self._first, self._stop, key=_env_t)
        return self._stretch(begin, bisect_right(self._shots, last, begin, self._stop, key=_env_t))

    def at(self, env_t: int) -> Frame | None:
        return next((frame for _, frame in self.between(env_t, env_t)), None)

    def plus(self, shots: Iterable[Shot]) -> Film:
        """With further frames. Those that come after all others cost O(1) each."""
        shots = sorted(dict(shots).items(), key=_env_t)
        if not shots:
            return self
        if not self or self._stop < len(self._shots) or shots[0][0] <= self._shots[-1][0]:
            return Film([*self, *shots])
        self._shots += shots
        return self._stretch(self._first, self._stop + len(shots))


def readable(film: Film) -> list[Shot]:
    """Leaves out, with a warning, frames that their file no longer gives."""
    shots, causes = [], []
    for env_t, frame in film:
        try:
            frame.packed()
        except ValueError as error:
            causes.append(str(error))
        else:
            shots.append((env_t, frame))
    if causes:
        warnings.warn(f"Left out {count(len(causes), 'frame')}. {causes[0]}", stacklevel=2)
    return shots
