"""Converting between RLlib's episodes and ours."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from epviz.engine import InfiniteLookbackBuffer, MultiAgentEpisode, SingleAgentEpisode
from epviz.engine.conversion import as_ours
from epviz.engine.leaves import to_host
from epviz.engine.multi_agent import default_module_for
from epviz.engine.values import copied, map_leaves
from epviz.extras import require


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
    if isinstance(episode, SingleAgentEpisode):
        return _single_agent(episode)
    if isinstance(episode, MultiAgentEpisode):
        for_learning = episode.is_done or episode._window.packed
        return _multi_agent(episode, for_learning if prune is None else prune)
    raise TypeError(f"Expected an epviz episode, got {type(episode).__name__}.")


def _writable(value: Any) -> Any:
    def own(leaf: Any) -> Any:
        leaf = to_host(leaf)
        return np.array(leaf) if isinstance(leaf, np.ndarray) else leaf

    return map_leaves(own, value)


def _buffer(buffer: InfiniteLookbackBuffer) -> Any:
    module = require("ray.rllib.env.utils.infinite_lookback_buffer", "rllib")
    # RLlib keeps a list until there is something to stack.
    data = _writable(buffer.data) if buffer.len_incl_lookback() else []
    result = module.InfiniteLookbackBuffer(data)
    result.lookback = buffer.lookback  # Its constructor clips this to a nested batch's key count.
    return result


def _single_agent(episode: SingleAgentEpisode) -> Any:
    module = require("ray.rllib.env.single_agent_episode", "rllib")
    result = module.SingleAgentEpisode(
        episode.id_,
        agent_id=episode.agent_id,
        module_id=episode.module_id,
        multi_agent_episode_id=episode.multi_agent_episode_id,
    )
    reward_space = result.rewards.space
    for name in ("observations", "infos", "actions", "rewards"):
        setattr(result, name, _buffer(getattr(episode, name)))
    result.rewards.space = reward_space
    result.extra_model_outputs = {k: _buffer(v) for k, v in episode.extra_model_outputs.items()}
    shared = ("observation_space", "action_space", "is_terminated", "is_truncated")
    for name in (*shared, "t_started", "t", "_start_time", "_last_step_time"):
        setattr(result, name, getattr(episode, name))
    if episode.is_reset:
        result._last_added_observation = result.get_observations(-1)
        result._last_added_infos = result.get_infos(-1)
    result.custom_data.update(copied(episode.custom_data))
    return result


def _multi_agent(episode: MultiAgentEpisode, prune: bool) -> Any:
    module = require("ray.rllib.env.multi_agent_episode", "rllib")
    mapping_fn = episode.agent_to_module_mapping_fn
    result = module.MultiAgentEpisode(
        episode.id_,
        observation_space=episode.observation_space,
        action_space=episode.action_space,
        agent_module_ids=dict(episode._agent_to_module_mapping),
        agent_to_module_mapping_fn=None if mapping_fn is default_module_for else mapping_fn,
    )
    shared = ("env_t_started", "env_t", "is_terminated", "is_truncated")
    for name in (*shared, "_start_time", "_last_step_time"):
        setattr(result, name, getattr(episode, name))
    result._len_lookback_buffers = episode._window.lookback
    result.agent_t_started = defaultdict(int, episode.agent_t_started)
    for agent, view in episode.agent_episodes.items():
        if len(view) or not prune:
            result.agent_episodes[agent] = _single_agent(view)
        result.env_t_to_agent_t[agent] = _buffer(episode.env_t_to_agent_t[agent])
    for name in ("actions_end", "extra_model_outputs_end", "rewards_end", "rewards_begin"):
        cache = getattr(episode, f"_hanging_{name}")
        getattr(result, f"_hanging_{name}").update(_writable(dict(cache)))
    result.custom_data.update(copied(episode.custom_data))
    return result
