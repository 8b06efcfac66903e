"""Turning whatever a user hands over into episodes, each a list of its chunks."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from epviz.engine import MultiAgentEpisode
from epviz.engine.chunks import as_given, as_multi_agent, pass_on_times
from epviz.engine.rllib_layout.conversion import as_ours, is_episode, is_replay_buffer
from epviz.engine.view import ChunkView
from epviz.io.catalog import Entry, Loaded, entries_in
from epviz.io.errors import LoadError
from epviz.io.index import Index
from epviz.io.loader import readable_index

__all__ = ["chunks_of"]


class Summary(NamedTuple):
    """What a picker says about an episode. Chunks that repeat another are counted apart."""

    id: str
    steps: int
    total_reward: float
    chunks: int
    repeats: int


class Episodes(Sequence[list[MultiAgentEpisode]]):
    """Chunks grouped by episode id, in order of first appearance. Each read gives new copies.

    A capture has each episode twice. An item is then the true episode, and `handed_on` has the
    chunks that RLlib made of it. Any thread may read.
    """

    def __init__(self, groups: Index | list[list[Entry]], problems: list[LoadError]) -> None:
        self._groups, self.problems = groups, problems

    def __len__(self) -> int:
        return len(self._groups)

    def __getitem__(self, index: int) -> list[MultiAgentEpisode]:  # type: ignore[override]
        return read(sides(self.entries(index))[0])

    def handed_on(self, index: int) -> list[MultiAgentEpisode]:
        return read(sides(self.entries(index))[1])

    def entries(self, index: int) -> list[Entry]:
        return self._groups[index]

    @cached_property
    def ids(self) -> list[str]:
        if isinstance(self._groups, Index):
            return self._groups.ids()
        return [entries[0].episode_id for entries in self._groups]

    def summary(self, index: int) -> Summary:
        entries = sides(self.entries(index))[0]
        distinct = list({(e.start, e.stop): e for e in reversed(entries)}.values())
        paid = sum(ChunkView(e.read()).paid() if e.paid is None else e.paid for e in distinct)
        steps = sum(entry.stop - entry.start for entry in distinct)
        repeats = len(entries) - len(distinct)
        return Summary(entries[0].episode_id, steps, paid, len(distinct), repeats)


def sides(entries: list[Entry]) -> tuple[list[Entry], list[Entry]]:
    """An episode's own chunks, and those that RLlib made of them. Alone, RLlib's are its own."""
    own, rllibs = ([e for e in entries if e.handed_on is side] for side in (False, True))
    return (own, rllibs) if own else (rllibs, [])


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
        index = readable_index(source)
        return Episodes(index, index.problems)
    problems: list[LoadError] = []
    groups: dict[str, list[Entry]] = {}
    for entry in _entries(source, problems):
        groups.setdefault(entry.episode_id, []).append(entry)
    return Episodes(list(groups.values()), problems)


def chunks_of(source: Any, episode: int = 0) -> list[Any]:
    """Copies of the chunks of one episode, in order, from anything that `epviz.show` takes.

    The Code panel's scripts start with this.
    """
    return [as_given(chunk) for chunk in episodes_of(source)[episode]]


def is_path(source: Any) -> bool:
    """Whether a source is a path or a glob, or a list of them."""
    if isinstance(source, list | tuple) and source:
        return all(isinstance(part, str | os.PathLike) for part in source)
    return isinstance(source, str | os.PathLike)


def _entries(source: Any, problems: list[LoadError]) -> Iterator[Entry]:
    if is_path(source):
        index = readable_index(source)
        problems += index.problems
        yield from index.chunks("TRUE")
    elif isinstance(source, Loaded):
        problems += source.problems
        yield from entries_in(source)
    elif is_episode(source):
        yield Entry.of(copy.copy(as_ours(source)))
    elif is_replay_buffer(source):
        yield from _entries(source.episodes, problems)
    elif isinstance(source, Iterable) and not isinstance(source, bytes | Mapping):
        for part in source:
            yield from _entries(part, problems)
    else:
        hint = " Record an env with `epviz.record(env)`." if hasattr(source, "step") else ""
        raise TypeError(
            "Expected an episode (epviz's or RLlib's), a list of them, a replay buffer or a path, "
            f"got {type(source).__name__}.{hint}"
        )
