"""Turning whatever a user hands over into episodes, each a list of its chunks."""

from __future__ import annotations

import copy
import os
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from epviz.engine import MultiAgentEpisode
from epviz.engine.chunks import Chunk, as_given, as_multi_agent, pass_on_times, set_origin
from epviz.engine.rllib_layout.conversion import as_ours, is_episode, is_replay_buffer
from epviz.engine.view import ChunkView
from epviz.io.cache import Label, RunCache
from epviz.io.catalog import (
    Entry,
    FileNote,
    Loaded,
    Stop,
    entries_in,
    notes_in,
    stops_in,
    stored_with,
)
from epviz.io.errors import LoadError
from epviz.io.formats.capture.folders import capture_of
from epviz.io.formats.capture.placing import placed
from epviz.io.formats.datasets import minari_folders
from epviz.io.loader import index_of, readable
from epviz.io.run_map import RunMap
from epviz.io.trained import Span, Trained
from epviz.trainers import ADAPTERS
from epviz.trainers.matches import Pairing
from epviz.trainers.pairing import on_true_clock, paired
from epviz.wording import shorten

__all__ = ["chunks_of"]


class Summary(NamedTuple):
    """What a picker says about an episode. Chunks that repeat another are counted apart."""

    id: str
    steps: int
    total_reward: float
    chunks: int
    repeats: int


class EpisodeRecord(NamedTuple):
    """All that is known of one episode. Each list of chunks is in order."""

    own: list[MultiAgentEpisode]  # As it was given.
    truth: list[MultiAgentEpisode]  # The same list, unless `own` was cut or sliced out of this.
    handed_on: Sequence[MultiAgentEpisode] = ()  # What RLlib made of `truth`.
    is_captured: bool = False  # So an empty `handed_on` means that RLlib has handed on nothing.
    is_replay: bool = False  # `handed_on` is what RLlib made of it in `what_if`.
    trained: Sequence[Trained] = ()  # The Learner's rows of `truth`, the oldest batch first.
    reached: Sequence[Span] = ()  # The chunks that a Learner was seen to get, with rows or none.
    # Set where a capture and a trainer's buffer were given together. `handed_on` is then the
    # buffer's steps, and no RLlib is involved. If `is_captured` is False, `own` is a piece of the
    # buffer that matched nothing.
    pairing: Pairing | None = None


class Episodes(Sequence[list[MultiAgentEpisode]]):
    """Chunks grouped by episode id, in order of first appearance. Each read gives new copies.

    A capture has each episode twice. An item is then the true episode, and its `record` also has
    the chunks that RLlib made of it. Any thread may read.
    """

    def __init__(
        self, run: RunMap | _Gathered, name: str, order: Sequence[int] | None = None
    ) -> None:
        self.name = name  # Of the source, for a report.
        self._run, self._order = run, range(len(run)) if order is None else order
        self.problems, self.stops = run.problems, list(dict.fromkeys(run.stops))
        self.notes, self.cache = list(dict.fromkeys(run.notes)), run.cache

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, index: int) -> list[MultiAgentEpisode]:  # type: ignore[override]
        self._run.hold()
        entries = self.entries(index)
        return self._tied(read(sides(entries)[0]), entries)

    def record(self, index: int, rllib_chunks: bool = True) -> EpisodeRecord:
        """Without `rllib_chunks`, `handed_on` is left empty, which halves the reading."""
        self._run.hold()
        entries = self.entries(index)
        own = [*sides(entries)[0], *(entry for entry in entries if entry.is_fed)]
        record = record_of(entries if rllib_chunks else own)
        self._tied(record.own, entries)
        return record

    def _tied(
        self, chunks: list[MultiAgentEpisode], entries: list[Entry]
    ) -> list[MultiAgentEpisode]:
        """A capture's true episode brings the rest along, wherever it is handed over next."""
        if any(entry.is_truth for entry in entries) and not any(entry.whole for entry in entries):
            run = Loaded(entries, (), (), self.stops)
            for chunk in chunks:
                set_origin(chunk, run)
        return chunks

    def is_read_from(self, path: Path) -> bool:
        """Whether writing to a path would replace one of the run's own files."""
        return path.exists() and str(path.resolve()) in map(os.path.realpath, self._run.paths())

    @cached_property
    def trial_names(self) -> Mapping[str | None, str]:
        """Several captures are several runs. Each folder's name stands in for a trial's id."""
        found = {capture_of(path) for path in self._run.paths()}
        folders = [Path(folder) for folder in found if folder and Path(folder).is_dir()]
        if len(folders) < 2:
            return {}
        levels = zip(*(folder.parent.parts for folder in folders), strict=False)
        shared = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
        return {str(folder): Path(*folder.parts[shared:]).as_posix() for folder in folders}

    def why_empty(self) -> str:
        """What a capture says about having no episode, to follow a sentence."""
        return "".join(f" {stop}" for stop in self.stops[:3])

    def entries(self, index: int) -> list[Entry]:
        return self._run[self._order[index]]

    @cached_property
    def ids(self) -> list[str]:
        return self._run.ids_at(self._order)

    def after(self, earlier: Episodes) -> Episodes:
        """The same episodes, in the order of an earlier reading of the source, then new ones."""
        ranks, ids = {id_: rank for rank, id_ in enumerate(earlier.ids)}, self.ids
        return self.only(sorted(range(len(ids)), key=lambda at: ranks.get(ids[at], len(ranks))))

    def only(self, positions: Iterable[int]) -> Episodes:
        """Some of the episodes, in the order given."""
        return Episodes(self._run, self.name, [self._order[at] for at in positions])

    def versions(self) -> list[Hashable]:
        """A value for each episode, which differs in a later reading if the episode does."""
        return [version for _, version in self._run.labels(self._order)]

    def labels(self, positions: range) -> list[Label]:
        """What `cache` knows some episodes by."""
        return self._run.labels(self._order[positions.start : positions.stop])

    def forget_lost(self, shelf: str) -> None:
        """Clears a shelf of `cache` of the episodes that the run no longer has."""
        if isinstance(self._run, RunMap):
            self.cache.prune(shelf, len(self._run), self._run.has)

    def summary(self, index: int) -> Summary:
        entries = sides(self.entries(index))[0]
        distinct = list({(e.start, e.stop): e for e in reversed(entries)}.values())
        paid = sum(ChunkView(e.read()).paid() if e.paid is None else e.paid for e in distinct)
        steps = sum(entry.stop - entry.start for entry in distinct)
        repeats = len(entries) - len(distinct)
        return Summary(entries[0].episode_id, steps, paid, len(distinct), repeats)


def sides(entries: list[Entry]) -> tuple[list[Entry], list[Entry]]:
    """An episode's own chunks, and those that RLlib made of them. Alone, RLlib's are its own."""
    chunks = [entry for entry in entries if not entry.is_fed]
    own, rllibs = ([e for e in chunks if e.handed_on is side] for side in (False, True))
    return (own, rllibs) if own else (rllibs, [])


def capture_in(entries: list[Entry]) -> str | None:
    """The folder of the capture that an episode is read from."""
    return next(map(capture_of, entries[0].files), None)


def record_of(entries: list[Entry]) -> EpisodeRecord:
    given, handed_on = sides(entries)
    own, whole = read(given), list(given[0].whole)
    if any(entry.whole for entry in given) and not all(entry.is_truth for entry in given):
        return EpisodeRecord(own, own)  # The user has changed some of its chunks.
    is_edited = whole and {(e.start, e.stop) for e in whole} != {(e.start, e.stop) for e in given}
    truth, chunks = read(whole) if is_edited else own, read(handed_on)
    fed = [entry.read() for entry in entries if entry.is_fed]
    if fed and isinstance(pairing := fed[0], Pairing):
        stored = on_true_clock(pairing, truth)
        return EpisodeRecord(own, truth, stored, given[0].is_truth, pairing=pairing)
    if given[0].is_truth and fed:
        return EpisodeRecord(own, truth, chunks, True, False, *placed(fed, truth, chunks))
    return EpisodeRecord(own, truth, chunks, given[0].is_truth)


def read(entries: list[Entry]) -> list[MultiAgentEpisode]:
    """New copies of one side's chunks, in order."""
    ordered = sorted(entries, key=lambda entry: (entry.start, entry.stop))
    copies = (entry.read() for entry in ordered)
    chunks = [c if isinstance(c, MultiAgentEpisode) else as_multi_agent(c) for c in copies]
    pass_on_times(chunks)
    return chunks


def episodes_of(source: Any) -> Episodes:
    """The episodes of anything that `epviz.show` takes, each as a list of its chunks.

    Files are read when an episode is asked for.
    """
    if isinstance(source, Episodes):
        return source
    if is_path(source):
        paths = source if isinstance(source, list | tuple) else [source]
        run = readable(partial(RunMap, repeats=True), source)
        return Episodes(run, shorten(", ".join(map(os.fspath, paths)), 300))
    parts = source if isinstance(source, list | tuple) else ()
    names = [os.fspath(path) for path in parts if isinstance(path, str | os.PathLike)]
    return Episodes(_Gathered(source), shorten(" and ".join([*names, "episodes in memory"]), 300))


def chunks_of(source: Any, episode: int | str = 0) -> list[Any]:
    """Copies of the chunks of one episode, in order, from anything that `epviz.show` takes.

    `episode` is its index, or its id as text. The Code panel's scripts start with this.
    """
    episodes = episodes_of(source)
    if isinstance(episode, str):
        if episode not in episodes.ids:
            raise ValueError(f"There is no episode {episode!r} among these {len(episodes):,}.")
        episode = episodes.ids.index(episode)
    return [as_given(chunk) for chunk in episodes[episode]]


def is_path(source: Any) -> bool:
    """Whether a source is a path or a glob, or a list of them."""
    if isinstance(source, list | tuple) and source:
        return all(isinstance(part, str | os.PathLike) for part in source)
    return isinstance(source, str | os.PathLike)


class _Gathered(list[list[Entry]]):
    """The entries of a source that is not only files, by episode. It is read as a `RunMap` is."""

    def __init__(self, source: Any) -> None:
        self.problems: list[LoadError] = []
        self.stops: list[Stop] = []
        self.notes: list[FileNote] = []
        self.cache = RunCache()
        self._linked: set[str] = set()
        groups: dict[str, list[Entry]] = {}
        for entry in self._entries(source):
            groups.setdefault(entry.episode_id, []).append(entry)
        super().__init__(paired(groups).values())

    def ids_at(self, positions: Sequence[int]) -> list[str]:
        return [self[at][0].episode_id for at in positions]

    def labels(self, positions: Sequence[int]) -> list[Label]:
        return [
            (b"", hash(tuple((e.start, e.stop, e.paid, e.handed_on, e.files) for e in self[at])))
            for at in positions
        ]

    def paths(self) -> set[str]:
        return {file for entries in self for e in entries for file in (e.source, *e.files)}

    def hold(self) -> None:
        """Its entries hold their files already."""

    def _entries(self, source: Any) -> Iterator[Entry]:
        if is_path(source):
            index = readable(partial(index_of, repeats=True), source)
            listed, beside = index.chunks("NOT is_stray"), index.chunks("is_fed")
            source = Loaded(listed, index.problems, beside, index.stops, index.notes)
        elif minari_folders.is_dataset(source):
            source = minari_folders.loaded_from(source)
        if isinstance(source, Loaded):
            self.problems += source.problems
            self.stops += stops_in(source)
            self.notes += notes_in(source)
            yield from entries_in(source)
        elif adapter := next((one for one in ADAPTERS if one.knows(source)), None):
            yield from adapter.entries(source)
        elif is_episode(source):
            yield from self._with_its_run(copy.copy(as_ours(source)))
        elif is_replay_buffer(source):
            yield from self._entries(source.episodes)
        elif isinstance(source, Iterable) and not isinstance(source, bytes | Mapping):
            for part in source:
                yield from self._entries(part)
        else:
            hint = " Record an env with `epviz.record(env)`." if hasattr(source, "step") else ""
            others = f" It may also be {', or '.join(adapter.name for adapter in ADAPTERS)}."
            raise TypeError(
                "Expected an episode (epviz's or RLlib's), a list of them, a replay buffer or a "
                f"path, got {type(source).__name__}.{hint or others}"
            )

    def _with_its_run(self, chunk: Chunk) -> Iterator[Entry]:
        """A chunk that was loaded from a capture brings along what else that has of it."""
        entry, run = Entry.of(chunk), ChunkView(chunk).origin
        stored = [] if run is None else stored_with(run, entry.episode_id)
        whole = tuple(part for part in stored if part.is_truth)
        yield replace(entry, is_truth=True, whole=whole) if whole else entry
        if stored and entry.episode_id not in self._linked:
            self._linked.add(entry.episode_id)
            self.stops += stops_in(run)
            yield from (part for part in stored if whole and part.handed_on)
