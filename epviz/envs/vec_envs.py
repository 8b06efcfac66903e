"""Vector envs, Gymnasium's and Stable-Baselines3's: what each env's share of a batch is."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.vector import SyncVectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array

from epviz.engine.leaves import is_tensor, to_host
from epviz.engine.values import leaves_of, map_leaves, rebuild

NEXT_STEP, SAME_STEP, DISABLED = "next_step", "same_step", "disabled"
FINAL_OBS, FINAL_INFO = "final_obs", "final_info"
"""The keys in an info under which a vector env that resets at once keeps the step's own results."""
_TERMINAL, _TIMED_OUT = "terminal_observation", "TimeLimit.truncated"  # Stable-Baselines3's.
_BREAK_BOUNDS = {"VecFrameStack", "NormalizeObservation"}
"""Vector wrappers that change the observations, and leave or misplace the env's bounds."""
_MODES = {mode.replace("_", ""): mode for mode in (NEXT_STEP, SAME_STEP, DISABLED)}


def is_vec_env(env: Any) -> bool:
    return not isinstance(env, type) and all(hasattr(env, a) for a in ("num_envs", "env_method"))


def autoreset_of(env: Any) -> str | None:
    """The mode that a Gymnasium vector env names, if it names one."""
    # The attribute comes first, since Gymnasium's vector envs share one dict of metadata.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    return _MODES.get(str(getattr(mode, "value", mode)).replace("_", "").lower())


def unbounded(space: Any) -> Any:
    """The space without the bounds of its real numbers."""
    if isinstance(space, gymnasium.spaces.Dict):
        return gymnasium.spaces.Dict([(key, unbounded(part)) for key, part in space.items()])
    if isinstance(space, gymnasium.spaces.Box) and np.issubdtype(space.dtype, np.floating):
        return gymnasium.spaces.Box(-np.inf, np.inf, space.shape, space.dtype)  # type: ignore[arg-type]
    return space


def _true_space(env: Any, space: Any) -> Any:
    """The observation space, without its bounds if one of the env's layers makes them untrue."""
    while env is not None:
        kinds = {kind.__name__ for kind in env.__class__.__mro__}
        if kinds & _BREAK_BOUNDS or ("VecNormalize" in kinds and env.norm_obs):
            return unbounded(space)
        env = getattr(env, "venv", None) if is_vec_env(env) else getattr(env, "env", None)
    return space


def share_of(batch: Any, index: int, space: Any = None) -> Any:
    """One env's value. Only the space tells a tuple of batches from a tuple of values."""
    if isinstance(batch, dict):
        parts = getattr(space, "spaces", {})
        return rebuild(batch, [share_of(v, index, parts.get(k)) for k, v in batch.items()])
    if isinstance(batch, tuple) and isinstance(space, gymnasium.spaces.Tuple):
        return tuple(share_of(v, index, part) for v, part in zip(batch, space, strict=True))
    return batch[index]


class Batch(NamedTuple):
    """What a vector env's step returned. Lists of flags are quicker than small arrays."""

    observations: Any
    rewards: Any
    terminated: list[bool]
    truncated: list[bool]
    infos: Any

    @property
    def ended(self) -> list[int]:
        """The indices of the envs whose episodes it has ended."""
        if True not in self.terminated and True not in self.truncated:
            return []
        return [at for at, flag in enumerate(self.terminated) if flag or self.truncated[at]]


class Vector(ABC):
    """A vector env of some library.

    Attributes:
        autoreset: When it resets an env that has ended. None until it is known.
    """

    autoreset: str | None
    observation_space: Any
    action_space: Any

    def __init__(self, env: Any) -> None:
        self.env, self.size = env, int(env.num_envs)

    @property
    def render_mode(self) -> Any:
        return getattr(self.env, "render_mode", None)

    # Reading what it returned

    @abstractmethod
    def read_reset(self, result: Any) -> tuple[Any, Any]:
        """The observations and the infos."""

    @abstractmethod
    def read_step(self, result: Any) -> Batch: ...

    @abstractmethod
    def info(self, infos: Any, index: int) -> dict[Any, Any]:
        """An env's own info, without what the vector env has added."""

    def observation(self, observations: Any, index: int) -> Any:
        return share_of(observations, index, self.observation_space)

    def reward(self, rewards: Any, index: int) -> Any:
        return rewards[index]

    def final(self, batch: Batch, index: int) -> tuple[Any, Any]:
        """The last observation and info of an env that has ended. None is no observation."""
        return self.observation(batch.observations, index), self.info(batch.infos, index)

    def first_info(self, batch: Batch, index: int) -> dict[Any, Any]:
        """That of the reset which this step held."""
        return self.info(batch.infos, index)

    @abstractmethod
    def render(self, index: int) -> Any:
        """What one env's `render` gives."""

    # Playing it

    @abstractmethod
    def reset(self, seed: int | None) -> tuple[Any, Any]: ...

    @abstractmethod
    def step(self, actions: list[Any]) -> Batch:
        """Takes an action for each env."""

    def revive(self, ended: list[int]) -> tuple[Any, Any] | None:
        """Resets the envs that cannot be stepped otherwise. Gives what `reset` does."""
        return None

    def action_masks(self, index: int) -> Any:
        """The env's method of that name, if it has one."""
        return None


class GymnasiumVector(Vector):
    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.autoreset = autoreset_of(env)
        self.observation_space = _true_space(env, env.single_observation_space)
        self.action_space = env.single_action_space
        self._drawn: Any = None  # Since the last reset or step.

    def read_reset(self, result: Any) -> tuple[Any, Any]:
        self._drawn = None
        observations, infos = result
        return observations, infos

    def read_step(self, result: Any) -> Batch:
        self._drawn = None
        observations, rewards, terminated, truncated, infos = result
        batch = Batch(observations, rewards, flags_of(terminated), flags_of(truncated), infos)
        if self.autoreset is None and (ended := batch.ended):
            info = self._whole_info(infos, ended[0])
            self.autoreset = SAME_STEP if FINAL_OBS in info else NEXT_STEP
        return batch

    def info(self, infos: Any, index: int) -> dict[Any, Any]:
        info = self._whole_info(infos, index) if infos else {}
        info.pop(FINAL_OBS, None)
        info.pop(FINAL_INFO, None)
        return info

    def final(self, batch: Batch, index: int) -> tuple[Any, Any]:
        if self.autoreset != SAME_STEP:
            return super().final(batch, index)
        info = self._whole_info(batch.infos, index)
        return info.get(FINAL_OBS), info.get(FINAL_INFO) or {}

    def _whole_info(self, infos: Any, index: int) -> dict[Any, Any]:
        """Beside each key, a mask under "_key" says which envs have it."""
        if not isinstance(infos, Mapping):
            return dict(infos[index])
        info = {}
        for key, value in infos.items():
            is_mask = isinstance(key, str) and key[:1] == "_" and key[1:] in infos
            if is_mask or ((mask := infos.get(f"_{key}")) is not None and not mask[index]):
                continue
            if isinstance(value, Mapping):
                info[key] = self._whole_info(value, index)
            else:
                shape = (len(value),) if isinstance(value, list) else getattr(value, "shape", ())
                info[key] = value[index] if shape[:1] == (self.size,) else value
        return info

    def render(self, index: int) -> Any:
        """Envs that cannot be reached draw all together, once a step."""
        if type(self.env) is SyncVectorEnv:
            return self.env.envs[index].render()
        if self._drawn is None:
            self._drawn = self.env.render()
        return None if self._drawn is None else self._drawn[index]

    def reset(self, seed: int | None) -> tuple[Any, Any]:
        observations, infos = self.read_reset(self.env.reset(seed=seed))
        self._like = leaves_of(observations)[0]  # An env on tensors wants tensors.
        return observations, infos

    def step(self, actions: list[Any]) -> Batch:
        space, actions = self.action_space, map_leaves(to_host, actions)
        batch = concatenate(space, actions, create_empty_array(space, self.size))
        if is_tensor(self._like):
            batch = map_leaves(lambda leaf: tensor_like(self._like, leaf), batch)
        return self.read_step(self.env.step(batch))

    def revive(self, ended: list[int]) -> tuple[Any, Any] | None:
        if self.autoreset != DISABLED:
            return None
        return self.read_reset(
            self.env.reset(options={"reset_mask": np.isin(range(self.size), ended)})
        )

    def action_masks(self, index: int) -> Any:
        if isinstance(self.env.unwrapped, SyncVectorEnv):
            env = self.env.unwrapped.envs[index]
            if env.has_wrapper_attr("action_masks"):
                return env.get_wrapper_attr("action_masks")
        return None


class Sb3Vector(Vector):
    """A `VecEnv`, as seen through all of its wrappers."""

    autoreset = SAME_STEP

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.observation_space = _true_space(env, env.observation_space)
        self.action_space = env.action_space

    def read_reset(self, result: Any) -> tuple[Any, Any]:
        return result, self._reset_infos()

    def read_step(self, result: Any) -> Batch:
        observations, rewards, dones, infos = result
        dones = flags_of(dones)
        if True not in dones:
            return Batch(observations, rewards, dones, dones, infos)
        truncated = [done and bool(infos[at].get(_TIMED_OUT)) for at, done in enumerate(dones)]
        terminated = [done and not truncated[at] for at, done in enumerate(dones)]
        return Batch(observations, rewards, terminated, truncated, infos)

    def info(self, infos: Any, index: int) -> dict[Any, Any]:
        info = dict(infos[index])
        info.pop(_TERMINAL, None)
        info.pop(_TIMED_OUT, None)
        return info

    def final(self, batch: Batch, index: int) -> tuple[Any, Any]:
        return batch.infos[index].get(_TERMINAL), self.info(batch.infos, index)

    def first_info(self, batch: Batch, index: int) -> dict[Any, Any]:
        return self.info(self._reset_infos(), index)

    def _reset_infos(self) -> Any:
        return getattr(self.env.unwrapped, "reset_infos", None) or [{}] * self.size

    def render(self, index: int) -> Any:
        """The `VecEnv`'s own `render` would tile the pictures, and drop text."""
        return self._ask("render", index)

    def reset(self, seed: int | None) -> tuple[Any, Any]:
        if seed is not None:
            self.env.seed(seed)
        return self.read_reset(self.env.reset())

    def step(self, actions: list[Any]) -> Batch:
        return self.read_step(self.env.step(np.asarray(list(map(to_host, actions)))))

    def action_masks(self, index: int) -> Any:
        has_them = hasattr(self.env, "has_attr") and self.env.has_attr("action_masks")
        return partial(self._ask, "action_masks", index) if has_them else None

    def _ask(self, method: str, index: int) -> Any:
        chosen = {"indices": [index]} if self.size > 1 else {}
        return self.env.env_method(method, **chosen)[0]


def flags_of(values: Any) -> list[bool]:
    flags: list[bool]
    if type(values) is np.ndarray and values.dtype.kind == "b" and values.ndim == 1:
        flags = values.tolist()
    else:
        flags = np.asarray(to_host(values), bool).ravel().tolist()
    return flags


def tensor_like(like: Any, values: Any) -> Any:
    """The values as a tensor on the device of another."""
    import torch

    return torch.as_tensor(values, device=like.device)
