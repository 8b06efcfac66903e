"""Playing a vector env in rounds, in which each of its envs looks like an env of its own."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import gymnasium

from epviz.engine.transitions import ALL
from epviz.envs.masks import fit_mask, mask_in
from epviz.envs.vec_envs import SAME_STEP, GymnasiumVector, Sb3Vector, Vector, is_vec_env
from epviz.envs.vmas_envs import VmasVector, vmas_inside


class Flock:
    """The envs of a vector env. A round begins with a reset of them all.

    The first env's `reset` begins a round. `step` steps several envs, and an env's own `step` does
    so for that one alone. The rest take random legal actions meanwhile.
    """

    def __init__(self, vector: Vector) -> None:
        self.vector = vector
        kind = _SubGame if isinstance(vector, VmasVector) else _SubEnv
        self.envs = [kind(self, index) for index in range(vector.size)]

    @staticmethod
    def of(env: Any) -> "Flock | None":
        """None for an env that is no vector env."""
        if (vmas := vmas_inside(env)) is not None:
            return Flock(VmasVector(vmas))
        if isinstance(env, gymnasium.vector.VectorEnv):
            return Flock(GymnasiumVector(env))
        return Flock(Sb3Vector(env)) if is_vec_env(env) else None

    def reset(self, seed: int | None) -> None:
        self._observations, self._infos = self.vector.reset(seed)
        self._batch: Any = None
        self._sampler = copy.deepcopy(self.vector.action_space)
        self._sampler.seed(seed)
        self._stepped: set[int] = set()

    def first(self, index: int) -> tuple[Any, Any]:
        vector = self.vector
        return vector.observation(self._observations, index), vector.info(self._infos, index)

    def step(self, actions: Mapping[int, Any]) -> None:
        """Each env that has an action here gets the result from its own next `step`."""
        vector, batch = self.vector, self._batch
        revived = None
        if batch is not None and (ended := batch.ended):
            revived = vector.revive(ended)
        everyone = [
            actions[index] if index in actions else self._random(index, revived)
            for index in range(vector.size)
        ]
        self._batch = vector.step(everyone)
        self._observations, self._infos = self._batch.observations, self._batch.infos
        self._stepped = set(actions)

    def result(self, index: int, action: Any) -> tuple[Any, Any, bool, bool, Any]:
        if index not in self._stepped:
            self.step({index: action})
        self._stepped.remove(index)
        vector, batch = self.vector, self._batch
        flags = batch.terminated[index], batch.truncated[index]
        observation, info = vector.final(batch, index) if any(flags) else self.first(index)
        return observation, vector.reward(batch.rewards, index), *flags, info

    def render(self, index: int) -> Any:
        """An env that was reset in its last step shows the next episode, so it gives no frame."""
        return None if self._has_restarted(index) else self.vector.render(index)

    def _has_restarted(self, index: int) -> bool:
        return self.vector.autoreset == SAME_STEP and self._has_ended(index)

    def _has_ended(self, index: int) -> bool:
        batch = self._batch
        return batch is not None and (batch.terminated[index] or batch.truncated[index])

    def _random(self, index: int, revived: tuple[Any, Any] | None) -> Any:
        observation, info = self.first(index)
        if self._has_restarted(index):
            info = self.vector.first_info(self._batch, index)
        elif revived is not None and self._has_ended(index):
            observation = self.vector.observation(revived[0], index)
            info = self.vector.info(revived[1], index)
        ask, mask = getattr(self.envs[index], "action_masks", None), None
        with suppress(ValueError, TypeError):  # It is reported where an episode is recorded.
            mask = fit_mask(self._sampler, ask() if callable(ask) else mask_in(observation, info))
        return self._sampler.sample() if mask is None else self._sampler.sample(mask)


class _SubEnv(gymnasium.Env[Any, Any]):
    def __init__(self, flock: Flock, index: int) -> None:
        self._flock, self._index, vector = flock, index, flock.vector
        self._envs = vector.env  # Where `rendering` looks for the render mode.
        self.observation_space, self.action_space = vector.observation_space, vector.action_space
        self.render_mode = vector.render_mode
        if (masks := vector.action_masks(index)) is not None:
            self.action_masks = masks

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        if not self._index:
            self._flock.reset(seed)
        return self._flock.first(self._index)

    def step(self, action: Any) -> Any:
        return self._flock.result(self._index, action)

    def render(self) -> Any:
        return self._flock.render(self._index)


class _SubGame(_SubEnv):
    """An env of several agents, as an RLlib-style env."""

    @property
    def possible_agents(self) -> list[Any]:
        return list(self.action_space.spaces)  # type: ignore[attr-defined]

    def step(self, action: Any) -> Any:
        observations, rewards, terminated, truncated, infos = super().step(action)
        return observations, rewards, {ALL: terminated}, {ALL: truncated}, infos
