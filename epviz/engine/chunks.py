"""The chunks of one episode, taken together."""

from __future__ import annotations

from collections.abc import Sequence

from epviz.engine.errors import AgentID
from epviz.engine.multi_agent import MultiAgentEpisode
from epviz.engine.single_agent import SingleAgentEpisode
from epviz.engine.track import Track

Chunk = MultiAgentEpisode | SingleAgentEpisode
Chunks = Sequence[MultiAgentEpisode]
"""In order. A single-agent episode comes through `wrapping.as_multi_agent`."""


def agents_in(chunks: Chunks) -> list[AgentID]:
    """In the order in which they first appear."""
    return list(dict.fromkeys(agent for chunk in chunks for agent in chunk._window.tracks))


def tracks_of(agent: AgentID, chunks: Chunks) -> list[Track]:
    """An agent's track in each chunk that has one."""
    return [chunk._window.tracks[agent] for chunk in chunks if agent in chunk._window.tracks]
