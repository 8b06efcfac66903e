"""`capture`: the one line that goes round the env of any training loop."""

from __future__ import annotations

import os
from typing import Any

import gymnasium

from epviz.envs.aec import AecDriver
from epviz.envs.playthrough import driver_class
from epviz.envs.step_drivers import GymnasiumDriver, ParallelDriver
from epviz.envs.vec_envs import is_vec_env
from epviz.envs.vmas_envs import vmas_inside
from epviz.extras import is_a
from epviz.io.formats.capture.quotas import Limits
from epviz.wrappers.gymnasium_wrappers import CapturedEnv, CapturedVectorEnv
from epviz.wrappers.sb3_wrapper import CapturedVecEnv


def capture(
    env: Any,
    folder: str | os.PathLike[str],
    *,
    every: int = 1,
    max_bytes: int | None = 1 << 30,
    when_full: str = "stop",
    render_every: int | None = None,
) -> Any:
    """Wraps an env so that it writes its episodes to a folder, whichever loop steps it.

    What passes through stays the same, and a failure to write only warns. The wrapper's `note`
    attaches the policy's outputs and the iteration, and `flush` or `close` writes the rest.

    Args:
        env: A Gymnasium env or vector env, a PettingZoo AEC or parallel env, or a
            Stable-Baselines3 `VecEnv`.
        folder: It is made if need be. Several wrappers may share it.
        every: Keeps the first episode and every n-th after it.
        max_bytes: The most that the folder's captures may take together. None for no limit.
        when_full: "stop" keeps the start of the run. "rotate" keeps its end, by deleting this
            wrapper's oldest files, and never any others.
        render_every: Of the episodes that it keeps, the first and every n-th after it also keep
            what the env draws at each step. The env needs a render mode.

    Returns:
        An env of the same kind.
    """
    kind = _wrapper_for(env)
    return kind(env, **Limits.checked(folder, every, max_bytes, when_full, render_every)._asdict())


def _wrapper_for(env: Any) -> Any:
    if hasattr(env, "callbacks_on_environment_created"):
        raise TypeError(
            "Expected an env, got an RLlib config. Call epviz.rllib.capture(config, folder)."
        )
    if isinstance(env, gymnasium.vector.VectorEnv):
        return CapturedVectorEnv
    if vmas_inside(env) is not None or is_a(env, "torchrl", "EnvBase"):
        raise TypeError(
            f"epviz.capture cannot wrap {type(env).__name__}, an env on tensors. Pass TorchRL's "
            "batches to epviz.show as they are, or your loop's tensors to epviz.from_rollout."
        )
    if is_vec_env(env):
        return CapturedVecEnv
    driver = driver_class(env)
    if issubclass(driver, AecDriver | ParallelDriver):
        from epviz.wrappers.pettingzoo_wrappers import CapturedAecEnv, CapturedParallelEnv

        return CapturedAecEnv if driver is AecDriver else CapturedParallelEnv
    if driver is GymnasiumDriver and isinstance(env, gymnasium.Env):
        return CapturedEnv
    way_out = "Derive it from gymnasium.Env."
    if driver is not GymnasiumDriver:
        way_out = "For an RLlib-style env, call epviz.rllib.capture(config, folder)."
    raise TypeError(
        "Expected a Gymnasium env or vector env, a PettingZoo env or a Stable-Baselines3 VecEnv, "
        f"got {type(env).__name__}. {way_out}"
    )
