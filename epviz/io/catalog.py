"""Chunks that are listed now and read later. Users' pickles name the classes of this module."""

from __future__ import annotations

import copy
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, overload

from epviz.engine.chunks import Chunk
from epviz.engine.view import ChunkView
from epviz.io.errors import LoadError, reporting


@dataclass(frozen=True)
class Entry:
    """One chunk. `read` gives a new episode each time, or raises LoadError."""

    episode_id: str
    start: int
    stop: int
    paid: float | None  # The reward paid in its own steps; None if that has to be read.
    read: Callable[[], Chunk]
    handed_on: bool = False  # One of RLlib's chunks in a capture.
    is_truth: bool = False  # A capture's true episode, of which RLlib made those chunks.
    source: str = ""  # What the user calls the file in which it begins.
    files: tuple[str, ...] = ()  # The paths that `read` opens.

    @staticmethod
    def of(chunk: Chunk, summed: bool = False) -> Entry:
        """The entry of a chunk that is in memory, and that nobody else will change."""
        view, read = ChunkView(chunk), partial(copy.copy, chunk)
        return Entry(str(chunk.id_), view.start, view.stop, view.paid() if summed else None, read)

    def __getstate__(self) -> list[Any]:
        return [getattr(self, field.name) for field in fields(self)]

    def __setstate__(self, state: list[Any]) -> None:
        Entry.__init__(self, *state)  # Older pickles lack the last fields.


@dataclass
class PickledRead:
    """An entry's `read` as bytes. Only what epviz has built is pickled, never a file's content."""

    data: bytes
    source: str

    def __call__(self) -> Any:
        with reporting(self.source):
            return pickle.loads(self.data)()


class Loaded(Sequence[Any]):
    """The chunks of some files, as stored and in order. Each is read when it is asked for.

    Attributes:
        problems: A `LoadError` for each file of a folder that could not be read.
    """

    def __init__(
        self, entries: Sequence[Entry], problems: Iterable[LoadError], beside: Sequence[Entry]
    ) -> None:
        self._listed, self._beside = entries, beside
        self.problems = list(problems)

    def __len__(self) -> int:
        return len(self._listed)

    @overload
    def __getitem__(self, index: int) -> Any: ...
    @overload
    def __getitem__(self, index: slice) -> Loaded: ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return Loaded(self._listed[index], self.problems, self._beside)
        return self._listed[index].read()

    def __iter__(self) -> Any:
        return (entry.read() for entry in self._listed)

    def __repr__(self) -> str:
        episodes = len({entry.episode_id for entry in self._listed})
        unread = f"; {len(self.problems):,} files are in .problems" if self.problems else ""
        return f"<{len(self):,} chunks of {episodes:,} episodes{unread}>"


def entries_in(loaded: Loaded) -> Iterator[Entry]:
    """What `check` and `show` get: with a capture's true episodes, RLlib's chunks of them."""
    ids = set()
    for entry in loaded._listed:
        ids.add(entry.episode_id)
        yield entry
    yield from (entry for entry in loaded._beside if entry.episode_id in ids)
