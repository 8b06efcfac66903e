"""Chunks that are listed now and read later. Users' pickles name the classes of this module."""

from __future__ import annotations

import copy
import pickle
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property, partial
from itertools import compress
from typing import Any, NamedTuple, overload

from epviz.engine import MultiAgentEpisode, SingleAgentEpisode
from epviz.engine.chunks import Chunk, set_origin
from epviz.engine.view import ChunkView
from epviz.io.errors import LoadError, reporting
from epviz.wording import printable


@dataclass(frozen=True)
class Entry:
    """One chunk. `read` gives a new episode each time, or raises LoadError."""

    episode_id: str
    start: int
    stop: int
    paid: float | None  # The reward paid in its own steps; None if that has to be read.
    read: Callable[[], Any]
    handed_on: bool = False  # One of RLlib's chunks in a capture.
    is_truth: bool = False  # A capture's true episode, of which RLlib made those chunks.
    source: str = ""  # What the user calls the file in which it begins.
    files: tuple[str, ...] = ()  # The paths that `read` opens.
    whole: tuple[Entry, ...] = ()  # For a copy or a part of a true episode: that as it is stored.
    is_stray: bool = False  # RLlib gave it another id than the true episode that has its steps.
    is_fed: bool = False  # It is no chunk: `read` gives a Learner's rows, or a buffer's `Pairing`.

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


class Stop(NamedTuple):
    """A time at which a capture's runner stopped writing, for good or until `resumed`."""

    runner: str
    time: str
    reason: str
    last_episode: str | None
    is_full: bool = False  # The folder reached its limit. Otherwise writing failed.
    resumed: str | None = None

    def __str__(self) -> str:
        runner, time, reason, last, _, resumed = self
        kept = "before it had written any step" if last is None else f"after episode {last}"
        did = "trained on" if "-learner-" in runner else "sampled"
        missing = f"Nothing that it {did} later was seen."
        if resumed is not None:
            missing = f"What it {did} until {resumed} was not seen."
        return f"The capture of {runner} stopped at {time}, {kept}, as {reason}. {missing}"


class FileNote(NamedTuple):
    """What was left out of a file that could be read, or what stands in for something it lacks."""

    path: str
    text: str

    def __str__(self) -> str:
        return printable(f"{self.path}: {self.text}")


class NotesWarning(UserWarning):
    """It shows the first few of its notes. The command line prints them all."""

    notes: Sequence[FileNote] = ()


def announce(notes: Sequence[FileNote], stacklevel: int, most: int = 5) -> None:
    """One warning for all. `stacklevel` counts from the caller."""
    if notes:
        lines = list(map(str, notes[:most]))
        if rest := len(notes[most:]):
            lines.append(f"... and {rest:,} more, which the command `epviz check` lists")
        warning = NotesWarning("\n".join(lines))
        warning.notes = notes
        warnings.warn(warning, stacklevel=stacklevel + 1)


class Loaded(Sequence[Any]):
    """The chunks of some files, as stored and in order. Each is read when it is asked for.

    Attributes:
        problems: A `LoadError` for each file of a folder that could not be read.
    """

    _stops: Sequence[Stop] = ()
    _notes: Sequence[FileNote] = ()

    def __init__(
        self,
        entries: Sequence[Entry],
        problems: Iterable[LoadError],
        beside: Sequence[Entry],
        stops: Sequence[Stop] = (),
        notes: Sequence[FileNote] = (),
    ) -> None:
        self._listed, self._beside, self._stops = entries, beside, stops
        self.problems, self._notes = list(problems), notes

    def __len__(self) -> int:
        return len(self._listed)

    @overload
    def __getitem__(self, index: int) -> Any: ...
    @overload
    def __getitem__(self, index: slice) -> Loaded: ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            listed = self._listed[index]
            return Loaded(listed, self.problems, self._beside, self._stops, self._notes)
        return self._read(self._listed[index])

    def __iter__(self) -> Any:
        return map(self._read, self._listed)

    def __contains__(self, chunk: object) -> bool:
        return any(self._matches(chunk))

    def count(self, chunk: Any) -> int:
        return sum(self._matches(chunk))

    def index(self, chunk: Any, start: int = 0, stop: int = sys.maxsize) -> int:
        places = range(len(self))[start:stop]
        for place in compress(places, self[start:stop]._matches(chunk)):
            return place
        raise ValueError(f"{chunk!r} is not among these chunks.")

    def _matches(self, chunk: Any) -> Iterator[bool]:
        """Each access gives a new object, so a chunk is known by its id and its env steps."""
        key = None
        if isinstance(chunk, MultiAgentEpisode | SingleAgentEpisode):
            key = str(chunk.id_), ChunkView(chunk).start, ChunkView(chunk).stop
        return ((entry.episode_id, entry.start, entry.stop) == key for entry in self._listed)

    def _read(self, entry: Entry) -> Chunk:
        chunk = entry.read()
        if entry.is_truth or entry.handed_on:
            set_origin(chunk, self)
        return chunk

    @cached_property
    def _by_id(self) -> dict[str, list[Entry]]:
        found: dict[str, list[Entry]] = {}
        for entry in entries_in(self):
            found.setdefault(entry.episode_id, []).append(entry)
        return found

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_by_id"}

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


def stored_with(loaded: Loaded, episode_id: str) -> list[Entry]:
    """All that a run holds of one episode."""
    return loaded._by_id.get(episode_id, [])


def stops_in(loaded: Loaded) -> Sequence[Stop]:
    return loaded._stops


def notes_in(loaded: Loaded) -> Sequence[FileNote]:
    return loaded._notes
