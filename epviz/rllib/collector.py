"""What RLlib's own `AgentCollector` gives a model, from the same steps and views as ours."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces

from epviz.engine.leaves import to_host
from epviz.engine.values import descend, map_leaves
from epviz.engine.view import AgentView
from epviz.extras import require
from epviz.views.requirement import ViewRequirement
from epviz.views.view_sets import ViewSet

MARGIN = 3
"""Steps that are replayed beyond the deepest view, for RLlib's off-by-ones to play out."""


def collector_inputs(
    agent: AgentView, views: ViewSet, agent_t: int, training: bool
) -> dict[str, Any]:
    """RLlib's input dict at one of an agent's steps. Views that it drops are left out.

    RLlib reads whole columns only, so a view of one leaf is run on its column, and the leaf is
    picked afterwards. As in its sampler, acting and training each have a collector of their own.
    """
    collectors = require("ray.rllib.evaluation.collectors.agent_collector", "rllib")
    theirs, paths, states = _translate(agent, views)
    offsets = [offset for view in views.values() for offset in view._offsets]
    first = max(agent.shown.start, agent_t + min([0, *offsets]) - MARGIN)
    stop = min(agent.held[-1], agent_t + max([0, *offsets]) + 1) if training else agent_t
    collector = collectors.AgentCollector(
        theirs, intial_states=states, is_policy_recurrent=bool(states), is_training=training
    )
    observation, info = _host(agent.observations[first]), agent.infos[first]
    collector.add_init_obs(0, agent.index, 0, observation, info, t=first - 1)
    batch = None if training else collector.build_for_inference()
    for at in range(first, stop):
        collector.add_action_reward_next_obs(_step(agent, at))
        batch = None if training else collector.build_for_inference()
    built = dict(collector.build_for_training(theirs) if batch is None else batch)
    at = agent_t - first if training else 0
    return {
        key: map_leaves(lambda leaf: np.asarray(leaf)[at : at + 1], _pick(built[key], paths[key]))
        for key in views
        if key in built
    }


def _host(value: Any) -> Any:
    return map_leaves(to_host, value)


def _old_name(column: str) -> str:
    """The collector knows only numbered states."""
    return "state_out_0" if column == "state_out" else column


def _translate(
    agent: AgentView, views: ViewSet
) -> tuple[dict[str, Any], dict[str, Any], list[Any]]:
    """RLlib's views, the leaf path of each of ours, and the initial states."""
    kind = require("ray.rllib.policy.view_requirement", "rllib").ViewRequirement
    # Every RLlib policy has these, and the collector relies on them.
    basics = {
        name: ViewRequirement(used_for_compute_actions=False) for name in ("actions", "rewards")
    }
    theirs, paths, states = {}, {}, {}
    for key, view in {"obs": ViewRequirement(), **basics, **views}.items():
        name = view.data_col or key
        column, *paths[key] = [name] if name in agent.outputs else name.split("/")
        space = {"obs": agent.observation_space, "actions": agent.action_space}.get(column)
        if column.startswith("state_out"):
            states[_old_name(column)] = _initial_state(agent, column, view)
        if space is None and isinstance(view.space, spaces.Space):
            space = view.space
        offsets = [offset + (column == "new_obs") for offset in view._offsets]
        source = "obs" if column == "new_obs" else _old_name(column)
        theirs[key] = kind(source, space, offsets, None, 1, view.used_for_compute_actions)
    for name in states:
        theirs.setdefault(name, kind(used_for_compute_actions=False))
    return theirs, paths, [states[name] for name in sorted(states)]


def _initial_state(agent: AgentView, column: str, view: ViewRequirement) -> Any:
    if not isinstance(view.space, spaces.Space):
        return _host(view.space)
    for recorded in agent.outputs.get(column, ()):
        return map_leaves(np.zeros_like, _host(recorded))
    return np.zeros(view.space.shape or ())


def _step(agent: AgentView, agent_t: int) -> dict[str, Any]:
    end = agent.end if agent_t + 1 == agent.held[-1] else None
    return {
        **{_old_name(key): _host(value) for key, value in agent.outputs_at(agent_t).items()},
        "new_obs": _host(agent.observations[agent_t + 1]),
        "infos": agent.infos[agent_t + 1],
        "actions": _host(agent.actions[agent_t]),
        "rewards": _host(agent.reward(agent_t)),
        "terminateds": end is not None and end.terminated,
        "truncateds": end is not None and end.truncated,
        "agent_index": agent.index,
    }


def _pick(value: Any, path: list[str]) -> Any:
    """The part at a path, or None. RLlib holds nested values as an array of objects."""
    value, path = descend(value, path)
    if path and isinstance(value, np.ndarray) and value.dtype == object:
        picked = [_pick(item, path) for item in value.ravel()]
        return np.reshape(picked, (*value.shape, *np.shape(picked[0])))
    return None if path else value
