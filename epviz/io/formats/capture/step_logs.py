"""The captures of format version 1, which hold each env step, and RLlib's chunks in full.

Each file has one `RUN` record with the runner's settings, a `STEPS` record for each piece of a
true episode, and a `CHUNK` record for each chunk. A `STOP` record is still written in this version.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from epviz.engine.assembly import LoggedStep
from epviz.engine.chunks import Chunk
from epviz.io.catalog import Entry, Stop
from epviz.io.errors import DAMAGE, LoadError
from epviz.io.formats.capture.building import handed_on_chunk, replayed, true_episode
from epviz.io.formats.capture.settings import CHUNK, RUN, STEPS, STOP
from epviz.io.formats.contract import Fragment, Joint, Placed, Unfinished
from epviz.io.formats.epv.container import Record


def _rows(columns: Any) -> list[Any]:
    if not isinstance(columns, dict):
        return list(columns)
    rows = zip(*map(_rows, columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]


def _unpack(packed: dict[str, Any]) -> list[LoggedStep]:
    found = {}
    for name, column in packed.items():
        pairs = zip(column["agents"], _rows(column["values"]), strict=True)
        found[name] = [dict(islice(pairs, count)) for count in column["counts"]]
    size = max(map(len, found.values()), default=0)
    columns = (found.get(name) or [{} for _ in range(size)] for name in LoggedStep._fields)
    return [LoggedStep(*parts) for parts in zip(*columns, strict=True)]


class LogPiece(NamedTuple):
    """Some consecutive steps of a true episode, not yet read."""

    start: int
    stop: int
    episode_id: str
    paid: float | None
    record: Record
    settings: dict[str, Any]


class Version1File(Fragment):
    """RLlib's chunks in one file of a capture, and its pieces of true episodes, from its index."""

    def __init__(self) -> None:
        self._settings: dict[str, Any] = {}
        self._listed: list[Entry | tuple[str, LogPiece]] = []
        self._stops: list[Stop] = []

    def add(self, record: Record) -> None:
        kind = record.about["kind"]
        if kind == RUN:
            self._settings = dict(record.about["settings"])
        elif kind == STOP:
            self._stops.append(Stop._make(record.about[name] for name in Stop._fields))
            hash(self._stops[-1])  # It raises for a damaged one, whose fields are not plain.
        elif kind == CHUNK:
            read, file = partial(record.read, partial(handed_on_chunk, self._settings)), record.file
            where: dict[str, Any] = {"source": file.name, "files": (str(file.path),)}
            where["is_stray"] = "within" in record.about
            self._listed.append(Entry(*record.span(), None, read, handed_on=True, **where))
        elif kind == STEPS:
            episode_id, start, stop = record.span()
            piece = LogPiece(start, stop, episode_id, record.paid(), record, self._settings)
            self._listed.append((str(record.about["key"]), piece))

    def join(self, joint: Joint) -> Iterator[Placed]:
        joint.stops += self._stops
        for item in self._listed:
            if isinstance(item, Entry):
                yield joint.next_place(), item
                continue
            episode = joint.unfinished(_TrueEpisode, item[0])
            if not episode.pieces:
                episode.place = joint.next_place()
            episode.pieces.append(item[1])


@dataclass
class _TrueEpisode(Unfinished):
    place: int = 0
    pieces: list[LogPiece] = field(default_factory=list)

    def entries(self) -> Iterator[Placed]:
        """One for each unbroken stretch, since files in the middle may be missing."""
        stretches: list[list[LogPiece]] = []
        for piece in sorted(self.pieces, key=lambda piece: piece[:2]):
            reached = stretches[-1][-1].stop if stretches else -math.inf
            if piece.start == reached:
                stretches[-1].append(piece)
            elif reached < piece.start < piece.stop:
                stretches.append([piece])  # What is left is a copy of a file, or has no steps.
        for stretch in stretches:
            sums = [piece.paid for piece in stretch if piece.paid is not None]
            first, files = stretch[0], (str(piece.record.file.path) for piece in stretch)
            entry = Entry(
                first.episode_id,
                first.start,
                stretch[-1].stop,
                sum(sums) if len(sums) == len(stretch) else None,
                partial(read_true, stretch),
                is_truth=True,
                source=first.record.file.name,
                files=tuple(dict.fromkeys(files)),
            )
            yield self.place, entry


def read_true(stretch: list[LogPiece]) -> Chunk:
    logs = [piece.record.read() for piece in stretch]
    try:
        steps = [step for log in logs for step in _unpack(log["steps"])]
        return true_episode(replayed(stretch[0].start, logs, steps), logs, stretch[-1].settings)
    except DAMAGE as error:
        cause = f"the steps of episode {stretch[0].episode_id!r} are damaged ({error!r:.200})."
        raise LoadError(stretch[0].record.file.name, cause) from error
