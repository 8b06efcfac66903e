"""Choosing actions while recording: the user's policy, or random ones that respect masks."""

import copy
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
from gymnasium import Space

from epviz.envs.driver import Driver
from epviz.envs.masks import fit_mask, mask_in
from epviz.envs.policies import Actor, Choice, Situation
from epviz.views.view_sets import views_for
from epviz.wording import named

Policy = Callable[..., Any]
Policies = Policy | Mapping[Any, Policy | None] | None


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
        try:
            mask = fit_mask(sampler, mask_in(observation, info))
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
