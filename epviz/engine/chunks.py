"""What other layers may do to chunks beyond the public API. They read them through `view`."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

from epviz.engine.construction import settle
from epviz.engine.errors import AgentID, Violation
from epviz.engine.film import Film, Frame, Shot
from epviz.engine.multi_agent import DEFAULT_MODULE_ID, MultiAgentEpisode
from epviz.engine.single_agent import SingleAgentEpisode
from epviz.engine.values import copied
from epviz.engine.window import Provenance
from epviz.wording import LONE_AGENT

Chunk = MultiAgentEpisode | SingleAgentEpisode
Chunks = Sequence[MultiAgentEpisode]
"""In order. A single-agent episode comes through `as_multi_agent`."""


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
        for agent, track in right._window.tracks.items():
            earlier = left._window.tracks.get(agent)
            if earlier is not None and not track.past_t and track.obs_t:
                row = bisect_left(earlier.obs_t, track.obs_t[0])
                if earlier.t0 + row == track.t0:
                    track.past_t = earlier.times_before(row)


def set_inferred(chunk: Chunk) -> None:
    """Says that the chunk's source held only sums of rewards."""
    chunk._window.inferred = True


def set_provenance(chunk: Chunk, provenance: Provenance) -> None:
    """For whoever saw a chunk being made, and so knows better than its state."""
    chunk._window.provenance = provenance


def set_origin(chunk: Chunk, run: object) -> None:
    """Lets what else is known of a run follow one of its chunks, for as long as both live."""
    chunk._window.origin = run


def add_frame(chunk: Chunk, env_t: int, frame: Frame | None) -> None:
    """Keeps what the env drew at an env step that the chunk holds. None is no frame."""
    if frame is not None:
        add_frames(chunk, [(env_t, frame)])


def add_frames(chunk: Chunk, shots: Iterable[Shot]) -> None:
    """The same for several. Those of env steps that the chunk lacks are left out."""
    window = chunk._window
    held = range(window.start - window.lookback, window.stop + 1)
    window.film = (window.film or Film()).plus(shot for shot in shots if shot[0] in held) or None


def without_frames(chunk: Chunk) -> Chunk:
    """The chunk itself if it has no frames, or else a copy that has none."""
    if chunk._window.film:
        chunk = chunk.__copy__()
        chunk._window.film = None
    return chunk


def as_arrays(chunk: Chunk) -> Chunk:
    """The chunk itself if it is packed, or else a packed copy on its device."""
    if not chunk._window.packed:
        chunk = chunk.__copy__()
        chunk._window.pack(chunk.device)
    return chunk


def as_lists(chunk: MultiAgentEpisode) -> MultiAgentEpisode:
    """A copy whose columns are lists of values on the host."""
    chunk = chunk.__copy__().to_numpy()
    settle(chunk._window, False, set())
    return chunk


def widened(chunk: MultiAgentEpisode, start: int, agents: Collection[AgentID]) -> MultiAgentEpisode:
    """A copy of some agents that starts earlier, and owns all the steps that it holds."""
    chunk = chunk.__copy__()
    window = chunk._window
    window.start, window.lookback = start, 0
    window.tracks = {agent: track for agent, track in window.tracks.items() if agent in agents}
    for agent, track in window.tracks.items():
        # Rewards from before a later agent step belong to a transition that is not held.
        events = range(track.events_of(-1).stop if track.t0 else 0, len(track.reward_t))
        whole = track.cropped(range(len(track.obs_t)), len(track.act_t), events)
        whole.end, window.tracks[agent] = track.end, whole
    return chunk


def shift_agent_steps(chunk: MultiAgentEpisode, by: Mapping[AgentID, int]) -> None:
    """Moves the clocks of some agents."""
    for agent, track in chunk._window.tracks.items():
        track.t0 += by.get(agent, 0)


def note_violations(chunk: Chunk, violations: Iterable[Violation]) -> None:
    chunk._window.violations += violations


def drop_later_violations(chunk: Chunk) -> None:
    """Forgets what was noted of a step that was never added."""
    window = chunk._window
    window.violations = [v for v in window.violations if v.env_t <= window.stop]
