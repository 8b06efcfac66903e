"""Generalised advantage estimation (GAE), on arrays and on chunks, in numpy or torch."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from epviz.engine import leaves
from epviz.engine.errors import AgentID
from epviz.engine.leaves import Array
from epviz.engine.rllib_layout.conversion import as_ours
from epviz.engine.view import AgentView, ChunkView
from epviz.views.arrays import batch_of, rewards_of
from epviz.views.inputs import module_of
from epviz.wording import named

ValueFn = Callable[[Any], Any]
_LEAST_WEIGHT = 1e-200  # Times any float32, it is still a normal float64.
_MOST_WEIGHTS = 4096

_FROM_A_STAND_IN = (
    "The rollout lacks the observation after an agent's last step, so its advantages are "
    "bootstrapped from the observation before. Pass `next_observations` to `from_rollout`."
)


def advantages(
    chunk: Any, value_fn: ValueFn | Mapping[Any, ValueFn], *, gamma: float, lambda_: float
) -> dict[AgentID, Array]:
    """`{agent_id: advantages}` by GAE, as float32 and not standardised.

    There is one for each of the agent's rows in `train_batch`, and an agent with no row is left
    out. Each of the agent's own steps is discounted once, however many env steps it waited. At a
    cut or a truncation the value of its last observation stands in for the future; at a termination
    nothing does. The result is on the chunk's device, and has no gradient.

    Args:
        chunk: An episode or a chunk of one, ours or RLlib's.
        value_fn: Takes a batch of one agent's observations, in order, and gives a value for each.
            It may be a dict of such functions by module id.
        gamma: The discount, from 0 to 1.
        lambda_: From 0, which trusts the next value, to 1, which trusts only the rewards.
    """
    for name, number in (("gamma", gamma), ("lambda_", lambda_)):
        if not 0 <= number <= 1:
            raise ValueError(f"Expected a {name} from 0 to 1, got {number!r}.")
    found, by_module = {}, isinstance(value_fn, Mapping)
    for agent in ChunkView(as_ours(chunk)).agents.values():
        if steps := agent.steps:
            terminated = agent.end is not None and agent.end.terminated
            if not terminated and agent.is_stand_in(steps.stop):
                warnings.warn(_FROM_A_STAND_IN, stacklevel=2)
            function: Any = _of_module(value_fn, agent) if by_module else value_fn
            values = _values(agent, function, steps.start, steps.stop + (not terminated))
            rewards = _rewards(agent, steps)
            found[agent.id] = gae(rewards, values, float(gamma), float(lambda_))
    return found


def gae(rewards: Array, values: Array, gamma: float, lambda_: float) -> Array:
    """The advantages of consecutive steps of one agent. Add `values` to get the value targets.

    `values` has a float for each step. Unless the last step terminated, it has one more, for the
    observation after it. A tensor is never read on the host.
    """
    steps = len(rewards)
    errors = rewards - values[:steps]
    followed = errors if len(values) > steps else errors[:-1]
    followed += gamma * values[1:]
    factor = gamma * lambda_
    if type(errors) is np.ndarray and 0 < steps <= _MOST_WEIGHTS and factor**steps > _LEAST_WEIGHT:
        # Discounted to the first step, they add up in one pass. Each sum is then scaled back.
        weights = _powers(factor)[:steps]
        sums = errors.astype(weights.dtype)
        sums *= weights
        backwards = sums[::-1]
        np.add.accumulate(backwards, out=backwards)
        sums /= weights
        return sums.astype(errors.dtype)
    reach = 1  # Each round doubles the number of later steps that every sum holds.
    while reach < steps and factor**reach > _LEAST_WEIGHT:
        errors[:-reach] += factor**reach * errors[reach:]
        reach *= 2
    return errors


@lru_cache(maxsize=8)
def _powers(factor: float) -> NDArray[np.float64]:
    with np.errstate(under="ignore"):
        return factor ** np.arange(float(_MOST_WEIGHTS))


def _of_module(functions: Any, agent: AgentView) -> Any:
    if (module_id := module_of(agent)) not in functions:
        raise ValueError(
            f"Expected a value function for the module {module_id!r} of {named(agent.id)}, got "
            f"them for {list(functions)}."
        )
    return functions[module_id]


def _values(agent: AgentView, value_fn: ValueFn, start: int, stop: int) -> Array:
    device, size = agent.device, stop - start
    values = value_fn(batch_of(agent.observations, start, stop, device))
    if not leaves.is_array(values):
        values = np.asarray(values, np.float32)
    if values.shape != (size,):
        if values.shape != (size, 1) and (values.shape, size) != ((), 1):
            raise ValueError(
                f"Expected `value_fn` to give one value for each of the {size:,} observations of "
                f"{named(agent.id)}, got the shape {list(values.shape)}."
            )
        values = values.reshape(size)
    if device is None:
        return np.asarray(leaves.to_host(values), np.float32)
    return leaves.move(values, device).detach().float()


def _rewards(agent: AgentView, steps: range) -> Array:
    rewards = rewards_of(agent, steps.start, steps.stop)
    if rewards.ndim == 1:
        return rewards
    if rewards.shape[1:] != (1,) * (rewards.ndim - 1):
        raise ValueError(
            f"Expected one number as each reward of {named(agent.id)}, got the shape "
            f"{list(rewards.shape[1:])}. Add up its parts with `set_rewards` first."
        )
    return rewards.reshape(-1)
