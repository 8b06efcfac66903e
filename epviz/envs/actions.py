"""Choosing actions while recording: the user's policy, or random ones that respect masks."""

import copy
import inspect
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from epviz.envs.driver import Driver, describe

Policy = Callable[..., Any]
Policies = Policy | Mapping[Any, Policy | None] | None

_MASK = "action_mask"
# What a policy can ask for besides the observation, by the names of its parameters.
_EXTRAS = {"agent_id": "agent_id", "agent": "agent_id", "info": "info"}


class _Call:
    """A policy, called with what its signature asks for."""

    def __init__(self, policy: Any) -> None:
        if not callable(policy):
            raise TypeError(
                "A policy must be a function of the observation, or None for random actions; "
                f"got {describe(policy)}."
            )
        self._policy = policy
        self._positional: list[str] = []
        self._keywords: dict[str, str] = {}
        try:
            signature = inspect.signature(policy)
        except ValueError:  # compiled code that shows no signature
            self._positional = ["observation"]
            return
        in_order = True
        for name, parameter in signature.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                continue
            variadic = parameter.kind is parameter.VAR_POSITIONAL
            if name in _EXTRAS:
                role = _EXTRAS[name]
            elif "observation" not in (*self._positional, *self._keywords.values()):
                role = "observation"
            elif variadic or parameter.default is not parameter.empty:
                in_order = False
                continue
            else:
                raise TypeError(
                    f"The policy {signature} has a parameter {name!r} that record() cannot fill. "
                    "It passes the observation, and fills parameters named agent_id (or agent) "
                    "and info. Rename it, or give it a default."
                )
            if in_order and parameter.kind is not parameter.KEYWORD_ONLY:
                self._positional.append(role)
            else:
                self._keywords[name] = role

    def __call__(self, **known: Any) -> Any:
        keywords = {name: known[role] for name, role in self._keywords.items()}
        return self._policy(*(known[role] for role in self._positional), **keywords)


class Chooser:
    """Chooses the actions of one episode.

    Args:
        policy: One policy for all agents, a dict of them, or None for random actions.
        driver: The env, for its action spaces and for reports on its masks.
        seed: Seeds the random actions.
        module_for: Gives the module id under which a dict may hold an agent's policy.
    """

    def __init__(
        self, policy: Policies, driver: Driver, seed: int | None, module_for: Callable[[Any], Any]
    ) -> None:
        self._shared = None if policy is None or isinstance(policy, Mapping) else _Call(policy)
        self._by_id = None
        if isinstance(policy, Mapping):
            self._by_id = {key: None if p is None else _Call(p) for key, p in policy.items()}
        self._driver = driver
        self._module_for = module_for
        # A child stream, since the env draws from the stream of this same seed.
        self._rng = np.random.default_rng(seed).spawn(1)[0]
        self._samplers: dict[Hashable, tuple[Space[Any], Space[Any]]] = {}

    def choose(self, agent_id: Hashable, observation: Any, info: Any) -> Any:
        """The agent's action for this observation."""
        policy = self._policy_of(agent_id)
        if policy is None:
            return self._random(agent_id, observation, info)
        return policy(observation=observation, agent_id=agent_id, info={} if info is None else info)

    def _policy_of(self, agent_id: Hashable) -> _Call | None:
        if self._by_id is None:
            return self._shared
        if agent_id in self._by_id:
            return self._by_id[agent_id]
        module_id = self._module_for(agent_id)
        if module_id not in self._by_id:
            raise ValueError(
                f"There is no policy for agent {agent_id!r} or its module {module_id!r}, only for "
                f"{list(self._by_id)}. Add one, or None for random actions."
            )
        return self._by_id[module_id]

    def _random(self, agent_id: Hashable, observation: Any, info: Any) -> Any:
        sampler = self._sampler(agent_id)
        holders = (part for part in (observation, info) if isinstance(part, Mapping))
        mask = next((part[_MASK] for part in holders if part.get(_MASK) is not None), None)
        try:
            mask = _fit_mask(sampler, mask)
        except (ValueError, TypeError) as error:
            message = f"The action mask of agent {agent_id!r} was ignored: {error}."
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
