"""Recognising RLlib's objects by their attributes, and making ours from them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from epviz.engine.chunks import Chunk
from epviz.engine.multi_agent import MultiAgentEpisode
from epviz.engine.rllib_layout.exporter import BUFFERS, state_of
from epviz.engine.single_agent import SingleAgentEpisode


def is_rllib_episode(value: Any) -> bool:
    names = ("env_t_to_agent_t",) if hasattr(value, "agent_episodes") else (*BUFFERS, "t_started")
    return all(hasattr(value, name) for name in ("id_", *names))


def is_episode(value: Any) -> bool:
    return isinstance(value, Chunk) or is_rllib_episode(value)


def is_replay_buffer(value: Any) -> bool:
    return hasattr(value, "episodes") and hasattr(value, "capacity")


def each_episode(episodes: Any) -> Iterator[Any]:
    """The items of a replay buffer or of nested lists; anything else is one item."""
    if is_replay_buffer(episodes):
        episodes = episodes.episodes
    if isinstance(episodes, Iterable) and not isinstance(episodes, str | bytes | Mapping):
        for part in episodes:
            yield from [part] if isinstance(part, Chunk) else each_episode(part)
    else:
        yield episodes


def from_rllib_state(state: Mapping[str, Any]) -> Chunk:
    kind = MultiAgentEpisode if "agent_episodes" in state else SingleAgentEpisode
    return kind.from_state(state)


def as_ours(episode: Any) -> Chunk:
    """One of our episodes as it is, or a copy of one of RLlib's."""
    if isinstance(episode, Chunk):
        return episode
    if not is_rllib_episode(episode):
        is_path = isinstance(episode, str | os.PathLike)
        hint = " Read files with `epviz.load(path)` first." if is_path else ""
        raise TypeError(
            f"Expected an episode, ours or RLlib's, got {type(episode).__name__}.{hint}"
        )
    return from_rllib_state(state_of(episode))
