"""Choosing actions while recording: the user's policy, or random ones that respect masks."""

import copy
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from epviz.envs.driver import Driver, describe
from epviz.envs.policies import Actor, Choice, Situation
from epviz.views.view_sets import views_for
from epviz.wording import named

Policy = Callable[..., Any]
Policies = Policy | Mapping[Any, Policy | None] | None

_MASK = "action_mask"


class Chooser:
    """Chooses the actions of one episode.

    Args:
        policy: One policy for all agents, a dict of them, or None for random actions.
        views: The views of all policies, a dict of them by module id, or None.
        device: Where the policies' input dicts are put.
        driver: The env, for its action spaces and for reports on its masks.
        seed: Seeds the random actions.
    """

    def __init__(
        self, policy: Policies, views: Any, device: Any, driver: Driver, seed: int | None
    ) -> None:
        for one in policy.values() if isinstance(policy, Mapping) else [policy]:
            if one is not None:
                Actor(one, None, device)  # Refuses a bad policy before the env is touched.
        self._policy, self._views, self._device, self._driver = policy, views, device, driver
        # A child stream, since the env draws from the stream of this same seed.
        self._rng = np.random.default_rng(seed).spawn(1)[0]
        self._actors: dict[Hashable, Actor | None] = {}
        self._samplers: dict[Hashable, tuple[Space[Any], Space[Any]]] = {}

    def choose(self, situation: Situation) -> Choice:
        """The agent's action for its latest observation."""
        agent_id = situation.agent_id
        if agent_id not in self._actors:
            self._actors[agent_id] = self._actor_of(agent_id, situation.module_id)
        actor = self._actors[agent_id]
        if actor is None:
            return Choice(self._random(agent_id, situation.observation, situation.info))
        return actor.choose(situation, self._driver.space("action", agent_id), self._rng)

    def _actor_of(self, agent_id: Hashable, module_id: Any) -> Actor | None:
        policy = self._policy
        if isinstance(policy, Mapping):
            if agent_id not in policy and module_id not in policy:
                raise ValueError(
                    f"There is no policy for agent {agent_id!r} or its module {module_id!r}, only "
                    f"for {list(policy)}. Add one, or None for random actions."
                )
            policy = policy[agent_id if agent_id in policy else module_id]
        if policy is None:
            return None
        return Actor(policy, views_for(self._views, module_id), self._device)

    def _random(self, agent_id: Hashable, observation: Any, info: Any) -> Any:
        sampler = self._sampler(agent_id)
        holders = (part for part in (observation, info) if isinstance(part, Mapping))
        mask = next((part[_MASK] for part in holders if part.get(_MASK) is not None), None)
        try:
            mask = _fit_mask(sampler, mask)
        except (ValueError, TypeError) as error:
            message = f"The action mask of {named(agent_id)} was ignored: {error}."
            self._driver.report_once("bad-action-mask", agent_id, message)
            mask = None
        return sampler.sample() if mask is None else sampler.sample(mask)

    def _sampler(self, agent_id: Hashable) -> Space[Any]:
        """A seeded copy of the agent's action space, which leaves the original's RNG alone."""
        space = self._driver.space("action", agent_id)
        if space is None:
            whom = f" for agent {agent_id!r}" if self._driver.multi_agent else ""
            raise ValueError(
                f"The env declares no Gymnasium action space{whom}, so there is nothing to draw "
                "random actions from. Declare one, or pass a policy."
            )
        original, sampler = self._samplers.get(agent_id, (None, space))
        if original is not space:
            sampler = copy.deepcopy(space)
            sampler.seed(int(self._rng.integers(2**31)))
            self._samplers[agent_id] = (space, sampler)
        return sampler


def _fit_mask(space: Space[Any], mask: Any) -> Any:
    """The mask as `space.sample` takes it, or None for a space that has no use for one."""
    if mask is None:
        return None
    if isinstance(space, spaces.Discrete):
        return _choices(mask, int(space.n))
    if isinstance(space, spaces.MultiDiscrete):
        return _multi_choices(mask, space.nvec)
    if isinstance(space, spaces.MultiBinary):
        bits = np.asarray(mask).astype(np.int8)
        if bits.shape != space.shape or not np.isin(bits, (0, 1, 2)).all():
            raise ValueError(f"expected 0, 1 or 2 in the shape {space.shape}")
        return bits
    if isinstance(space, spaces.Dict):
        if not isinstance(mask, Mapping):
            raise ValueError(f"expected a dict like the action space, got {describe(mask)}")
        return {key: _fit_mask(part, mask.get(key)) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        if len(mask) != len(space):
            raise ValueError(f"expected {len(space)} masks, got {len(mask)}")
        return tuple(map(_fit_mask, space.spaces, mask))
    return None


def _choices(mask: Any, n: int) -> np.ndarray:
    allowed = np.asarray(mask, dtype=float)
    if allowed.shape != (n,):
        raise ValueError(f"expected the shape ({n},), got {allowed.shape}")
    if not np.isin(allowed, (0, 1)).all():
        raise ValueError("expected only 0 (forbidden) and 1 (allowed)")
    if not allowed.any():
        raise ValueError("it allows no action, although the agent has to act")
    return allowed.astype(np.int8)


def _multi_choices(mask: Any, sizes: np.ndarray) -> Any:
    """Takes a mask for each dimension, or all of them end to end."""
    if sizes.ndim == 0:
        return _choices(mask, int(sizes))
    if sizes.ndim == 1 and len(mask) == sizes.sum() and np.ndim(mask[0]) == 0:
        mask = np.split(np.asarray(mask), np.cumsum(sizes)[:-1])
    if len(mask) != len(sizes):
        raise ValueError(f"expected {len(sizes)} masks or {sizes.sum()} entries, got {len(mask)}")
    return tuple(map(_multi_choices, mask, sizes))
