"""States and objects in RLlib's layout, from episodes: ours or RLlib's own."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from epviz.engine.errors import AgentID
from epviz.engine.leaves import to_host
from epviz.engine.rllib_layout.space_dicts import portable_space
from epviz.engine.values import copied, map_leaves

if TYPE_CHECKING:
    from epviz.engine import InfiniteLookbackBuffer, MultiAgentEpisode, SingleAgentEpisode

BUFFERS = ("observations", "infos", "actions", "rewards")
_INFOS = frozenset({dict, type(None)})
_FLAGS = ("is_terminated", "is_truncated")
_TIMES = ("_start_time", "_last_step_time")
_SPACES = ("observation_space", "action_space")
_CACHES = (
    *("_hanging_actions_end", "_hanging_extra_model_outputs_end"),
    *("_hanging_rewards_end", "_hanging_rewards_begin"),
)
_SINGLE_AGENT = (
    *("id_", "agent_id", "module_id", "multi_agent_episode_id", *_FLAGS),
    *("t_started", "_observation_space", "_action_space", *_TIMES),
)
_MULTI_AGENT = (
    *("id_", "agent_to_module_mapping_fn", "_agent_to_module_mapping", "env_t_started", "env_t"),
    *(*_SPACES, "env_t_to_agent_t", *_FLAGS, *_CACHES, *_TIMES),
)


def _attributes(episode: Any, *names: str) -> dict[str, Any]:
    return {name: getattr(episode, name, None) for name in names}


def single_agent_state(episode: SingleAgentEpisode) -> dict[str, Any]:
    """What RLlib's `from_state` reads, beyond the entries that our own state has."""
    outputs = {key: buffer.get_state() for key, buffer in episode.extra_model_outputs.items()}
    return {
        **_attributes(episode, "id_", "module_id", *_FLAGS, "t_started", "t"),
        **{name: getattr(episode, name).get_state() for name in BUFFERS},
        **{f"_{name}": portable_space(getattr(episode, name)) for name in _SPACES},
        "extra_model_outputs": outputs or None,
        "custom_data": dict(episode.custom_data),
    }


def multi_agent_state(episode: MultiAgentEpisode) -> dict[str, Any]:
    """Likewise."""
    by_agent = ("agent_t_started", "env_t_to_agent_t", *_CACHES)
    return {
        **_attributes(episode, "env_t_started", "env_t", *_FLAGS),
        **{name: dict(getattr(episode, name)) for name in by_agent},
        "agent_episodes": [(a, view.get_state()) for a, view in episode.agent_episodes.items()],
    }


def state_of(episode: Any) -> dict[str, Any]:
    """The state of an object with the attributes of an RLlib episode.

    RLlib's own `get_state` fails on spaces that it cannot serialise, so this reads the attributes.
    """
    multi = hasattr(episode, "agent_episodes")
    state = _attributes(episode, *(_MULTI_AGENT if multi else _SINGLE_AGENT))
    state["custom_data"] = getattr(episode, "_custom_data", None)
    if multi:
        state["agent_episodes"] = [(a, state_of(e)) for a, e in episode.agent_episodes.items()]
    else:
        state.update({name: getattr(episode, name) for name in BUFFERS})
        state["extra_model_outputs"] = dict(episode.extra_model_outputs)
    return state


def plain_state(episode: Any) -> dict[str, Any]:
    """`state_of` without RLlib's classes or the user's function. It shares the episode's data."""
    state = state_of(episode)
    if "agent_episodes" not in state:
        return _plain_agent(state)
    del state["agent_to_module_mapping_fn"]
    state["agent_episodes"] = {a: _plain_agent(part) for a, part in state["agent_episodes"]}
    state["env_t_to_agent_t"] = _plain_buffers(state["env_t_to_agent_t"])
    return state | {name: dict(state[name]) for name in _CACHES if state[name] is not None}


def _plain_agent(state: dict[str, Any]) -> dict[str, Any]:
    state |= _plain_buffers({name: state[name] for name in BUFFERS})
    infos = state["infos"]
    if _INFOS.issuperset(map(type, infos["data"])) and not any(infos["data"]):
        infos["data"] = []
    state["extra_model_outputs"] = _plain_buffers(state["extra_model_outputs"])
    return state


def _plain_buffers(buffers: Any) -> dict[Any, Any]:
    return {key: {"data": each.data, "lookback": each.lookback} for key, each in buffers.items()}


def span_of(episode: Any) -> tuple[int, int]:
    """The steps at which a chunk starts and stops: the env's, or those of its lone agent."""
    if hasattr(episode, "agent_episodes"):
        return int(episode.env_t_started), int(episode.env_t)
    return int(episode.t_started), int(episode.t)


def module_ids(episode: Any) -> dict[AgentID, Any]:
    """Those chosen so far. Asking `module_for` could draw from the user's random generator."""
    return dict(episode._agent_to_module_mapping)


class ObjectBuilder(NamedTuple):
    """Copies our episodes into RLlib's classes, which it is given."""

    buffer_class: Any
    single_agent_class: Any
    multi_agent_class: Any

    def buffer(self, buffer: InfiniteLookbackBuffer) -> Any:
        # RLlib keeps a list until there is something to stack.
        result = self.buffer_class(_writable(buffer.data) if buffer.len_incl_lookback() else [])
        result.lookback = buffer.lookback  # Its constructor clips it to a nested batch's key count.
        return result

    def single_agent(self, episode: SingleAgentEpisode) -> Any:
        ids = _attributes(episode, "id_", "agent_id", "module_id", "multi_agent_episode_id")
        result = self.single_agent_class(**ids)
        reward_space = result.rewards.space
        for name in BUFFERS:
            setattr(result, name, self.buffer(getattr(episode, name)))
        result.rewards.space = reward_space
        outputs = episode.extra_model_outputs
        result.extra_model_outputs = {key: self.buffer(buffer) for key, buffer in outputs.items()}
        _hand_over(episode, result, *_SPACES, "t_started", "t")
        if episode.is_reset:
            result._last_added_observation = result.get_observations(-1)
            result._last_added_infos = result.get_infos(-1)
        return result

    def multi_agent(self, episode: MultiAgentEpisode, mapping_fn: Any, prune: bool) -> Any:
        result = self.multi_agent_class(
            **_attributes(episode, "id_", *_SPACES),
            agent_module_ids=module_ids(episode),
            agent_to_module_mapping_fn=mapping_fn,
        )
        _hand_over(episode, result, "env_t_started", "env_t")
        result._len_lookback_buffers = episode._window.lookback
        result.agent_t_started = defaultdict(int, episode.agent_t_started)
        for agent, view in episode.agent_episodes.items():
            if len(view) or not prune:
                result.agent_episodes[agent] = self.single_agent(view)
            result.env_t_to_agent_t[agent] = self.buffer(episode.env_t_to_agent_t[agent])
        for name in _CACHES:
            getattr(result, name).update(_writable(dict(getattr(episode, name))))
        return result


def _hand_over(ours: Any, theirs: Any, *names: str) -> None:
    for name in (*names, *_FLAGS, *_TIMES):
        setattr(theirs, name, getattr(ours, name))
    theirs.custom_data.update(copied(ours.custom_data))


def _writable(value: Any) -> Any:
    def own(leaf: Any) -> Any:
        leaf = to_host(leaf)
        return np.array(leaf) if isinstance(leaf, np.ndarray) else leaf

    return map_leaves(own, value)
