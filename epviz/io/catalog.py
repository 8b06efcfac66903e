"""Chunks that are listed now and read later."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, overload

from epviz.engine.chunks import Chunk
from epviz.io.errors import LoadError


@dataclass(frozen=True, slots=True)
class Entry:
    """One chunk. `read` gives a new episode each time, or raises LoadError."""

    episode_id: str
    start: int
    stop: int
    paid: float | None  # The reward paid in its own steps; None if that has to be read.
    read: Callable[[], Chunk]
    handed_on: bool = False  # One of RLlib's chunks in a capture, which has the true episode too.

    @staticmethod
    def of(chunk: Chunk) -> Entry:
        """The entry of a chunk that is in memory, and that nobody else will change."""
        window = chunk._readable()
        return Entry(str(chunk.id_), window.start, window.stop, None, partial(copy.copy, chunk))


class Loaded(Sequence[Any]):
    """The chunks of some files, as stored and in order. Each is read when it is asked for.

    Attributes:
        problems: A `LoadError` for each file of a folder that could not be read.
    """

    def __init__(
        self,
        entries: Iterable[Entry],
        problems: Iterable[LoadError] = (),
        beside: Iterable[Entry] = (),
    ) -> None:
        self._listed, self._beside = list(entries), list(beside)
        self.problems = list(problems)

    @property
    def _entries(self) -> list[Entry]:
        """What `check` and `show` get: with a capture's true episodes, RLlib's chunks of them."""
        ids = {entry.episode_id for entry in self._listed} if self._beside else ()
        return self._listed + [entry for entry in self._beside if entry.episode_id in ids]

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
