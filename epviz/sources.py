"""Turning whatever a user hands over into episodes, each a list of its chunks."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, overload

from epviz.engine import MultiAgentEpisode
from epviz.engine.chunks import as_given, as_multi_agent
from epviz.engine.joins import pass_on_times
from epviz.engine.rllib_layout.conversion import as_ours, is_episode, is_replay_buffer
from epviz.io.catalog import Entry, Loaded
from epviz.io.errors import LoadError
from epviz.io.loader import catalog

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
    chunks that RLlib made of it.
    """

    def __init__(self, entries: Iterable[Entry], problems: Iterable[LoadError] = ()) -> None:
        groups: dict[str, tuple[list[Entry], list[Entry]]] = {}
        for entry in entries:
            groups.setdefault(entry.episode_id, ([], []))[entry.handed_on].append(entry)
        self._groups = [(own, rllibs) if own else (rllibs, []) for own, rllibs in groups.values()]
        self.ids = list(groups)
        self.problems = list(problems)

    def __len__(self) -> int:
        return len(self._groups)

    @overload
    def __getitem__(self, index: int) -> list[MultiAgentEpisode]: ...
    @overload
    def __getitem__(self, index: slice) -> list[list[MultiAgentEpisode]]: ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self[i] for i in range(*index.indices(len(self)))]
        return _read(self._groups[index][0])

    def handed_on(self, index: int) -> list[MultiAgentEpisode]:
        return _read(self._groups[index][1])

    def summary(self, index: int) -> Summary:
        entries = self._groups[index][0]
        distinct = list({(e.start, e.stop): e for e in reversed(entries)}.values())
        paid = sum(e.read()._readable().paid() if e.paid is None else e.paid for e in distinct)
        steps = sum(entry.stop - entry.start for entry in distinct)
        return Summary(self.ids[index], steps, paid, len(distinct), len(entries) - len(distinct))


def _read(entries: list[Entry]) -> list[MultiAgentEpisode]:
    ordered = sorted(entries, key=lambda entry: (entry.start, entry.stop))
    read = (entry.read() for entry in ordered)  # Each is a copy already.
    chunks = [c if isinstance(c, MultiAgentEpisode) else as_multi_agent(c) for c in read]
    for left, right in pairwise(chunks):
        pass_on_times(left._window, right._window)
    return chunks


def episodes_of(source: Any) -> Episodes:
    """The episodes of anything that `epviz.show` takes, each as a list of its chunks.

    Files are read when an episode is asked for.
    """
    if isinstance(source, Episodes):
        return source
    problems: list[LoadError] = []
    return Episodes(list(_entries(source, problems)), problems)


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
        source = catalog(source)
    if isinstance(source, Loaded):
        problems += source.problems
        yield from source._entries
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
