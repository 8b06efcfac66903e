"""Recognising RLlib's objects by their attributes, and making ours from them. It needs no Ray."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from epviz.engine.multi_agent import MultiAgentEpisode
from epviz.engine.rllib_states import is_rllib_episode, state_of
from epviz.engine.single_agent import SingleAgentEpisode

AnyEpisode = MultiAgentEpisode | SingleAgentEpisode


def is_episode(value: Any) -> bool:
    return isinstance(value, AnyEpisode) or is_rllib_episode(value)


def is_replay_buffer(value: Any) -> bool:
    return hasattr(value, "episodes") and hasattr(value, "capacity")


def from_rllib_state(state: Mapping[str, Any]) -> AnyEpisode:
    kind = MultiAgentEpisode if "agent_episodes" in state else SingleAgentEpisode
    return kind.from_state(state)


def as_ours(episode: Any) -> AnyEpisode:
    """One of our episodes as it is, or a copy of one of RLlib's."""
    if isinstance(episode, AnyEpisode):
        return episode
    if not is_rllib_episode(episode):
        raise TypeError(f"Expected an episode, ours or RLlib's, got {type(episode).__name__}.")
    return from_rllib_state(state_of(episode))
