"""Turning whatever a user hands over into episodes, each a list of its chunks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, overload

from epviz.engine import MultiAgentEpisode, SingleAgentEpisode
from epviz.engine.joining import pass_on_times
from epviz.engine.multi_agent import as_multi_agent
from epviz.engine.rllib_states import is_rllib_episode
from epviz.rllib.convert import from_rllib


class Summary(NamedTuple):
    """What a picker says about an episode."""

    id: str
    steps: int
    total_reward: float
    chunks: int


class Episodes(Sequence[list[MultiAgentEpisode]]):
    """Chunks grouped by episode id, in order of first appearance. Each read gives new copies."""

    def __init__(self, chunks: Iterable[MultiAgentEpisode]) -> None:
        groups: dict[Any, list[MultiAgentEpisode]] = {}
        for chunk in chunks:
            groups.setdefault(chunk.id_, []).append(chunk)
        self._groups = [sorted(group, key=lambda c: c.env_t_started) for group in groups.values()]

    def __len__(self) -> int:
        return len(self._groups)

    @overload
    def __getitem__(self, index: int) -> list[MultiAgentEpisode]: ...
    @overload
    def __getitem__(self, index: slice) -> list[list[MultiAgentEpisode]]: ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self[i] for i in range(*index.indices(len(self)))]
        chunks = [as_multi_agent(chunk) for chunk in self._groups[index]]
        for left, right in pairwise(chunks):
            pass_on_times(left._window, right._window)
        return chunks

    def summary(self, index: int) -> Summary:
        chunks = self._groups[index]
        total = sum(chunk._window.paid() for chunk in chunks)
        return Summary(str(chunks[0].id_), sum(map(len, chunks)), total, len(chunks))


def episodes_of(source: Any) -> Episodes:
    return source if isinstance(source, Episodes) else Episodes(chunks_of(source))


def chunks_of(source: Any) -> list[MultiAgentEpisode]:
    """The chunks of a source in the order given, as independent multi-agent episodes."""
    if isinstance(source, MultiAgentEpisode | SingleAgentEpisode):
        return [as_multi_agent(source)]
    if is_rllib_episode(source):
        return [as_multi_agent(from_rllib(source))]
    if hasattr(source, "episodes") and hasattr(source, "capacity"):
        return chunks_of(source.episodes)  # One of RLlib's episode replay buffers.
    if isinstance(source, Iterable) and not isinstance(source, str | bytes | Mapping):
        return [chunk for part in source for chunk in chunks_of(part)]
    hint = " Record an env with `epviz.record(env)`." if hasattr(source, "step") else ""
    raise TypeError(
        "Expected an episode (epviz's or RLlib's), a list of them or a replay buffer, got "
        f"{type(source).__name__}.{hint}"
    )
