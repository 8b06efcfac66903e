"""The chunks that the files of a capture list. An episode may go on over many files."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from epviz.io.catalog import Entry
from epviz.io.formats.capture.folders import is_rotated_away
from epviz.io.formats.capture.learner_rows import rows_entry
from epviz.io.formats.capture.records import Piece, read_chunk, read_true
from epviz.io.formats.capture.settings import CHUNK, CLOSED, ROWS, STEPS
from epviz.io.formats.contract import Fragment, Joint, Placed, Unfinished
from epviz.io.formats.epv.packed import Footage, PackedFile, Spot, name_of, path_of


class _Listed(NamedTuple):
    """A piece of a true episode, or one of RLlib's chunks."""

    start: int
    stop: int
    spot: Spot
    episode_id: str
    paid: float | None
    needs: tuple[int, int] | None  # For a chunk: the env steps of the pieces that it refers to.
    is_stray: bool
    footage: Footage | None = None


class CaptureFile(Fragment):
    """What one file holds, from its index. Records of other kinds are passed over."""

    def __init__(self, file: PackedFile) -> None:
        self._tag = file.tag
        self._listed: list[tuple[str, _Listed]] = []
        self._fed: list[Entry] = []
        closed: set[str] = set()
        for about in file.records:
            if about["kind"] == CLOSED:
                closed.update(map(str, about["keys"]))
            elif about["kind"] in (STEPS, CHUNK):
                self._listed.append((str(about["key"]), _listed(about, file)))
            elif about["kind"] == ROWS:
                span = _env_steps(about["start"], about["stop"])
                self._fed.append(rows_entry(str(about["id"]), *span, file.tag, file.spot(about)))
        begun = {key for key, item in self._listed if item.needs is None and not item.start}
        self._whole = closed & begun  # No other file has anything of these.

    def join(self, joint: Joint) -> Iterator[Placed]:
        yield from ((joint.next_place(), entry) for entry in self._fed)
        file = joint.unfinished(_File, self._tag)
        is_copy, file.is_listed = file.is_listed, True
        whole: dict[str, _Episode] = {}
        for key, item in self._listed:
            if key not in self._whole:
                episode = joint.unfinished(_Episode, key)
            elif (episode := whole.get(key)) is None:  # type: ignore[assignment]
                episode = whole[key] = _Episode()
            if item.needs is not None:
                episode.chunks.append((joint.next_place(), item))
                continue
            if not episode.pieces:
                episode.place = joint.next_place()
            episode.pieces.append(item)
        for episode in whole.values():
            yield from (pair for pair in episode.entries() if not (is_copy and pair[1].is_truth))


def _listed(about: dict[str, Any], file: PackedFile) -> _Listed:
    start, stop = _env_steps(about["start"], about["stop"])
    paid = None if about.get("paid") is None else float(about["paid"])
    needs = _env_steps(*about["needs"]) if about["kind"] == CHUNK else None
    facts = str(about["id"]), paid, needs, "within" in about
    return _Listed(start, stop, file.spot(about), *facts, file.footage(about))


def _env_steps(start: int, stop: int) -> tuple[int, int]:
    if not (type(start) is type(stop) is int and max(abs(start), abs(stop)) < 1 << 62):
        raise ValueError(f"the env steps {start!r:.40} to {stop!r:.40}")
    return start, stop


@dataclass
class _File(Unfinished):
    is_listed: bool = False


@dataclass
class _Episode(Unfinished):
    place: int = 0
    pieces: list[_Listed] = field(default_factory=list)
    chunks: list[tuple[int, _Listed]] = field(default_factory=list)

    def entries(self) -> Iterator[Placed]:
        """One for each unbroken stretch, and one for each chunk whose steps are all there.

        The rest of the steps of any other chunk are left out, or they would seem to be lost.
        """
        pieces, chunks = self._distinct(), self.chunks
        if gone := _overtaken(pieces):
            pieces = pieces[gone:]
            chunks = [pair for pair in chunks if not is_rotated_away(path_of(pair[1].spot))]
        at = {piece.start: number for number, piece in enumerate(pieces)}
        orphaned: set[int] = set()
        for place, chunk in chunks:
            start, stop = chunk.needs or (0, 0)
            needed, reached = [], start
            while reached < stop and reached in at:
                needed.append(pieces[at[reached]])
                reached = needed[-1].stop
            if reached >= stop:
                yield place, _chunk_entry(chunk, needed)
            else:
                orphaned.update(later for later in at if reached < later < stop)
        stretches: list[list[_Listed]] = []
        for piece in pieces:
            if piece.start not in orphaned:
                if not stretches or stretches[-1][-1].stop != piece.start:
                    stretches.append([])
                stretches[-1].append(piece)
        for stretch in stretches:
            yield self.place, _true_entry(stretch, self.pieces)

    def _distinct(self) -> list[_Listed]:
        """The pieces that have steps, in order, without those of a file's copy."""
        found: list[_Listed] = []
        for piece in sorted(self.pieces, key=lambda piece: piece[:2]):
            if (found[-1].stop if found else -math.inf) <= piece.start < piece.stop:
                found.append(piece)
        return found


def _overtaken(pieces: list[_Listed]) -> int:
    """How many pieces lie before a gap that rotation made while the files were being listed."""
    gaps = (at for at in range(1, len(pieces)) if pieces[at - 1].stop != pieces[at].start)
    return max((at for at in gaps if is_rotated_away(path_of(pieces[at - 1].spot))), default=0)


def _plain(pieces: list[_Listed]) -> list[Piece]:
    return [piece[:3] for piece in pieces]


def _files(items: list[_Listed]) -> tuple[str, ...]:
    return tuple(dict.fromkeys([path_of(item.spot) for item in items]))


def _chunk_entry(chunk: _Listed, needed: list[_Listed]) -> Entry:
    return Entry(
        chunk.episode_id,
        chunk.start,
        chunk.stop,
        None,
        partial(read_chunk, chunk.spot, _plain(needed)),
        handed_on=True,
        source=name_of(chunk.spot),
        files=_files([chunk, *needed]),
        is_stray=chunk.is_stray,
    )


def _true_entry(stretch: list[_Listed], everything: list[_Listed]) -> Entry:
    """A piece with no steps tells what became of those before it."""
    first, stop = stretch[0], stretch[-1].stop
    notes = [piece for piece in everything if first.start < piece.start == piece.stop <= stop]
    pieces = sorted(stretch + notes, key=lambda piece: piece[:2]) if notes else stretch
    sums = [piece.paid for piece in stretch if piece.paid is not None]
    return Entry(
        first.episode_id,
        first.start,
        stop,
        sum(sums) if len(sums) == len(stretch) else None,
        partial(read_true, _plain(pieces), [piece.footage for piece in pieces if piece.footage]),
        is_truth=True,
        source=name_of(first.spot),
        files=_files(pieces),
    )
