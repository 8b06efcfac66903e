"""The chunks of one episode, and single-agent ones as the multi-agent ones that checks work on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from epviz.engine import joins
from epviz.engine.errors import AgentID
from epviz.engine.multi_agent import DEFAULT_MODULE_ID, MultiAgentEpisode
from epviz.engine.single_agent import SingleAgentEpisode
from epviz.engine.track import Track
from epviz.engine.values import copied
from epviz.engine.window import Provenance
from epviz.wording import LONE_AGENT

Chunk = MultiAgentEpisode | SingleAgentEpisode
Chunks = Sequence[MultiAgentEpisode]
"""In order. A single-agent episode comes through `as_multi_agent`."""


def agents_in(chunks: Chunks) -> list[AgentID]:
    """In the order in which they first appear."""
    return list(dict.fromkeys(agent for chunk in chunks for agent in chunk._window.tracks))


def tracks_of(agent: AgentID, chunks: Chunks) -> list[Track]:
    """An agent's track in each chunk that has one."""
    return [chunk._window.tracks[agent] for chunk in chunks if agent in chunk._window.tracks]


def as_multi_agent(episode: Chunk) -> MultiAgentEpisode:
    """An independent multi-agent episode."""
    if isinstance(episode, MultiAgentEpisode):
        return episode.__copy__()
    window = episode._readable().copy()
    agent = LONE_AGENT if episode.agent_id is None else episode.agent_id
    track = window.tracks.pop(None)
    track.module_id = DEFAULT_MODULE_ID if track.module_id is None else track.module_id
    window.tracks[agent] = track
    window.violations = [replace(v, agent_id=agent) for v in window.violations]
    whole = MultiAgentEpisode(
        episode.id_,
        observation_space={agent: track.observation_space},
        action_space={agent: track.action_space},
        agent_module_ids={agent: track.module_id},
    )
    whole._window = window
    whole._lone = episode.agent_id, episode.module_id, episode.multi_agent_episode_id
    whole.custom_data.update(copied(episode.custom_data))
    return whole


def as_given(episode: MultiAgentEpisode) -> Chunk:
    """An independent episode of the kind that `as_multi_agent` was given."""
    if episode._lone is None or len(episode._window.tracks) != 1:
        return episode.__copy__()
    window = episode._window.copy()
    (track,) = window.tracks.values()
    agent_id, track.module_id, parent_id = episode._lone
    window.tracks = {None: track}
    window.violations = [replace(violation, agent_id=None) for violation in window.violations]
    return SingleAgentEpisode._over(window, agent_id, parent_id)


def pass_on_times(chunks: Sequence[Chunk]) -> None:
    """Tells each chunk when its agents' earlier steps were, if the chunk before it knows."""
    for left, right in pairwise(chunks):
        joins.pass_on_times(left._window, right._window)


def set_provenance(chunk: Chunk, provenance: Provenance) -> None:
    """For whoever saw a chunk being made, and so knows better than its state."""
    chunk._window.provenance = provenance
