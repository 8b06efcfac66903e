"""Converting between RLlib's episodes and ours."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

from epviz.engine import SingleAgentEpisode
from epviz.engine.chunks import Chunk
from epviz.engine.multi_agent import default_module_for
from epviz.engine.rllib_layout.conversion import as_ours
from epviz.engine.rllib_layout.exporter import ObjectBuilder
from epviz.engine.view import ChunkView
from epviz.extras import require
from epviz.rllib.versions import require_ray_for


def from_rllib(episode: Any) -> Any:
    """A copy of one of RLlib's single- or multi-agent episodes, or a list for a list of them.

    Nothing is refused or silently repaired: contradictions are listed in `violations`. RLlib has
    already summed each transition's rewards, so their timing is inferred.
    """
    if isinstance(episode, Sequence) and not isinstance(episode, str | bytes):
        return [from_rllib(one) for one in episode]
    ours = as_ours(episode)
    return copy.copy(ours) if ours is episode else ours


def to_rllib(episode: Any, *, prune: bool | None = None) -> Any:
    """A copy as RLlib's own class, which its connectors may edit; or a list for a list.

    RLlib has no place for the timing of rewards, for violations, or for the action of a hanging
    begin that the chunk does not own. Tensors become numpy arrays.

    Args:
        episode: An episode, or a list of them.
        prune: Leaves agents with no complete transition out of `agent_episodes`, as RLlib's
            runners do, because its learner connectors fail on them. By default this is done unless
            the episode is still running and in lists, which is the form that RLlib acts on.
    """
    if isinstance(episode, Sequence) and not isinstance(episode, str | bytes):
        return [to_rllib(one, prune=prune) for one in episode]
    if not isinstance(episode, Chunk):
        raise TypeError(f"Expected an epviz episode, got {type(episode).__name__}.")
    require_ray_for("to_rllib")
    builder = ObjectBuilder(
        require("ray.rllib.env.utils.infinite_lookback_buffer", "rllib").InfiniteLookbackBuffer,
        require("ray.rllib.env.single_agent_episode", "rllib").SingleAgentEpisode,
        require("ray.rllib.env.multi_agent_episode", "rllib").MultiAgentEpisode,
    )
    if isinstance(episode, SingleAgentEpisode):
        return builder.single_agent(episode)
    for_learning = episode.is_done or ChunkView(episode).packed
    mapping_fn = episode.agent_to_module_mapping_fn
    mapping = None if mapping_fn is default_module_for else mapping_fn
    return builder.multi_agent(episode, mapping, for_learning if prune is None else prune)
