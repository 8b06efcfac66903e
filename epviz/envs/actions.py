"""Choosing actions while recording: the user's policy, or random ones that respect masks."""

import copy
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

import numpy as np
from gymnasium import Space

from epviz.engine.multi_agent import DEFAULT_MODULE_ID
from epviz.envs.driver import Driver
from epviz.envs.masks import fit_mask, mask_in
from epviz.envs.policies import Actor, Choice, Situation
from epviz.envs.teams import Performer, Team
from epviz.views.view_sets import views_for
from epviz.wording import named

Policy = Callable[..., Any] | Team
Policies = Policy | Mapping[Any, Policy | None] | None


class Cast:
    """Who plays which agent in one episode. A bad policy is refused at once."""

    def __init__(self, policy: Policies, views: Any, device: Any) -> None:
        for one in policy.values() if isinstance(policy, Mapping) else [policy]:
            if not isinstance(one, Team | None):
                Actor(one, None, device)
        self._policy, self._views, self._device = policy, views, device
        self._players: dict[Hashable, Performer | None] = {}
        self._teams: dict[Team, Performer] = {}

    def has(self, agent_id: Hashable, module_id: Any) -> bool:
        policy = self._policy
        return not isinstance(policy, Mapping) or agent_id in policy or module_id in policy

    def player(self, agent_id: Hashable, module_id: Any) -> Performer | None:
        """None stands for random actions."""
        if agent_id not in self._players:
            self._players[agent_id] = self._new_player(agent_id, module_id)
        return self._players[agent_id]

    def policy_of(self, agent_id: Hashable, module_id: Any) -> Policy | None:
        if not isinstance(policy := self._policy, Mapping):
            return policy
        if not self.has(agent_id, module_id):
            raise ValueError(
                f"There is no policy for agent {agent_id!r} or its module {module_id!r}, only "
                f"for {list(policy)}. Add one, or None for random actions."
            )
        return policy[agent_id if agent_id in policy else module_id]

    def _new_player(self, agent_id: Hashable, module_id: Any) -> Performer | None:
        policy = self.policy_of(agent_id, module_id)
        if isinstance(policy, Team):
            if policy not in self._teams:
                self._teams[policy] = policy.begin()
            return self._teams[policy]
        if policy is None:
            return None
        return Actor(policy, views_for(self._views, module_id), self._device)


def mapping_of(policy: Policies) -> Callable[[Any, Any], Any] | None:
    """The module mapping that checkpoints bring. Episodes keep it, so it holds no weights."""
    if not isinstance(policy, Mapping):
        own = policy.module_for if isinstance(policy, Team) else None
        return own and _Borrowed(own)
    mappings = {key: mapping_of(one) for key, one in policy.items()}
    return _Borrowed(_module_in, mappings) if any(mappings.values()) else None


class _Borrowed(partial[Any]):
    """A checkpoint's code, mostly a lambda. A pickled episode keeps the module ids without it."""

    def __deepcopy__(self, memo: Any) -> "_Borrowed":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()  # An episode takes anything empty for no mapping.


def _module_in(mappings: Mapping[Any, Any], agent_id: Hashable, episode: Any) -> Any:
    """The keys are agent ids, or module ids, of which the checkpoints know the agents."""
    if agent_id in mappings:
        own = mappings[agent_id]
        return DEFAULT_MODULE_ID if own is None else own(agent_id, episode)
    found = (mapping(agent_id, episode) for mapping in filter(None, mappings.values()))
    return next((module_id for module_id in found if module_id in mappings), DEFAULT_MODULE_ID)


class Chooser:
    """Chooses the actions of one episode.

    Args:
        policy: One policy for all agents, a dict of them, or None for random actions.
        views: The views of all policies, a dict of them by module id, or None.
        device: Where the policies' input dicts are put.
        driver: The env, for its action spaces and for reports on its masks.
        seed: Seeds the random actions.

    Attributes:
        mapping: The policy's own `agent_to_module_mapping_fn`, if it has one.
    """

    def __init__(
        self, policy: Policies, views: Any, device: Any, driver: Driver, seed: int | None
    ) -> None:
        self._cast, self._driver = Cast(policy, views, device), driver
        self.mapping = mapping_of(policy)
        # A child stream, since the env draws from the stream of this same seed.
        self._rng = np.random.default_rng(seed).spawn(1)[0]
        self._samplers: dict[Hashable, tuple[Space[Any], Space[Any]]] = {}

    def choose(self, situation: Situation) -> Choice:
        """The agent's action for its latest observation."""
        agent_id = situation.agent_id
        if (player := self._cast.player(agent_id, situation.module_id)) is None:
            return Choice(self._random(agent_id, situation.observation, situation.info))
        return player.choose(situation, self._driver.space("action", agent_id), self._rng)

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
