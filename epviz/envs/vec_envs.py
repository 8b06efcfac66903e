"""Stable-Baselines3's `VecEnv`, which holds even a single env whenever it is normalised."""

from functools import partial
from typing import Any

import gymnasium
import numpy as np

from epviz.engine.values import map_leaves

_first = partial(map_leaves, lambda batch: batch[0])


def is_vec_env(env: Any) -> bool:
    return not isinstance(env, type) and all(hasattr(env, a) for a in ("num_envs", "env_method"))


class OnlyEnv(gymnasium.Env[Any, Any]):
    """The one env of a `VecEnv`, as seen through all of its wrappers."""

    def __init__(self, envs: Any) -> None:
        self._envs = envs
        self.observation_space, self.action_space = envs.observation_space, envs.action_space
        self.render_mode, self._has_restarted = getattr(envs, "render_mode", None), False
        if hasattr(envs, "has_attr") and envs.has_attr("action_masks"):
            self.action_masks = lambda: envs.env_method("action_masks")[0]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        self._has_restarted = False
        if seed is not None:
            self._envs.seed(seed)
        return _first(self._envs.reset()), self._envs.unwrapped.reset_infos[0]

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, Any]:
        observations, rewards, (done,), (info,) = self._envs.step(np.asarray([action]))
        info, self._has_restarted = dict(info), bool(done)
        # At an end it has reset already, and returns the next episode's first observation.
        observation = info.pop("terminal_observation") if done else _first(observations)
        truncated = bool(info.pop("TimeLimit.truncated", False))
        return observation, rewards[0], bool(done) and not truncated, truncated, info

    def render(self) -> Any:
        """The end of an episode has no frame, since the env shows the next one by then.

        The `VecEnv`'s own `render` would drop text.
        """
        return None if self._has_restarted else self._envs.env_method("render")[0]
