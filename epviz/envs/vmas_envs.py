"""VMAS: a batch of multi-agent envs on tensors, with a list or a dict by agent."""

from typing import Any

import numpy as np
from gymnasium import spaces

from epviz.engine.leaves import to_host
from epviz.envs.vec_envs import DISABLED, Batch, Vector, flags_of, share_of, tensor_like
from epviz.extras import is_a


def vmas_inside(env: Any) -> Any:
    """The VMAS env that this is, or that one of VMAS's own wrappers holds. Otherwise None."""
    if is_a(env, "vmas", "BaseGymWrapper") or is_a(env, "vmas", "VectorEnvWrapper"):
        env = env.env
    return env if is_a(env, "vmas", "Environment") else None


class VmasVector(Vector):
    """Each value is a dict by the agents' names. An env that has ended can be stepped on."""

    autoreset = DISABLED
    render_mode = "rgb_array"

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.agents: list[str] = [agent.name for agent in env.agents]
        self.observation_space = _converted(self._by_name(env.observation_space.spaces))
        self.action_space = _converted(self._by_name(env.action_space.spaces))

    def _by_name(self, values: Any) -> dict[str, Any]:
        parts = [values[name] for name in self.agents] if isinstance(values, dict) else values
        return dict(zip(self.agents, parts, strict=True))

    def read_reset(self, result: Any) -> tuple[Any, Any]:
        observations, infos = map(self._by_name, result)
        return observations, infos

    def read_step(self, result: Any) -> Batch:
        observations, rewards, *flags, infos = result
        if len(flags) == 1:  # Its one "done" is the scenario's end or the time limit.
            limit = np.inf if self.env.max_steps is None else self.env.max_steps
            flags = [self.env.scenario.done(), self.env.steps >= limit]
        observations, rewards, infos = map(self._by_name, (observations, rewards, infos))
        return Batch(observations, rewards, flags_of(flags[0]), flags_of(flags[1]), infos)

    def info(self, infos: Any, index: int) -> dict[Any, Any]:
        return dict(share_of(infos, index))

    def reward(self, rewards: Any, index: int) -> Any:
        return {agent: paid[index].reshape(()) for agent, paid in rewards.items()}

    def render(self, index: int) -> Any:
        return self.env.render(mode=self.render_mode, env_index=index)

    def reset(self, seed: int | None) -> tuple[Any, Any]:
        return self.read_reset(self.env.reset(seed=seed, return_info=True))

    def step(self, actions: list[Any]) -> Batch:
        batches = (
            np.stack([np.ravel(to_host(own[agent])) for own in actions]).astype(np.float32)
            for agent in self.agents
        )
        return self.read_step(self.env.step([tensor_like(self.env, batch) for batch in batches]))


def _converted(space: Any) -> Any:
    """VMAS declares its spaces with the old Gym. This gives Gymnasium's."""
    if isinstance(parts := getattr(space, "spaces", space), dict):
        return spaces.Dict([(key, _converted(part)) for key, part in parts.items()])
    if hasattr(space, "nvec"):
        return spaces.MultiDiscrete(space.nvec)
    if hasattr(space, "n"):
        return spaces.Discrete(space.n)
    return spaces.Box(space.low, space.high, dtype=space.dtype)
