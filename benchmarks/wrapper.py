"""What `epviz.capture` adds to Stable-Baselines3's PPO on CartPole, and to the bare env.

    python -m benchmarks.wrapper

Two runs with one seed take turns, an iteration at a time, so a busy machine slows both alike. The
times are the process's CPU time, which includes the thread that writes when the loop pauses.
"""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

import epviz

ENV = "CartPole-v1"
ROLLOUT, ITERATIONS = 1024, 24  # A rollout's env steps, of all envs together.


class NoteOutputs(BaseCallback):
    def _on_step(self) -> bool:
        policy: Any = self.model.policy
        outputs = {
            "value": self.locals["values"],
            "action_logp": self.locals["log_probs"],
            "action_dist_inputs": policy.action_dist.distribution.logits,
        }
        env: Any = self.training_env
        env.note(outputs, after_step=True)
        return True


def ppo(env: Any, callback: Any = None) -> Callable[[], Any]:
    model = PPO("MlpPolicy", env, n_steps=ROLLOUT // env.num_envs, seed=0, device="cpu")
    random = torch.get_rng_state()

    def iterate() -> None:
        nonlocal random
        torch.set_rng_state(random)
        np.random.seed(model.num_timesteps)
        model.learn(ROLLOUT, callback, reset_num_timesteps=False)
        random = torch.get_rng_state()

    return iterate


def random_steps(env: Any) -> Callable[[], Any]:
    size, rng = getattr(env, "num_envs", 0), np.random.default_rng(0)
    env.reset(seed=0)

    def iterate() -> None:
        for action in rng.integers(2, size=(ROLLOUT // size, size) if size else ROLLOUT):
            _, _, terminated, truncated, _ = env.step(action)
            if not size and (terminated or truncated):
                env.reset()

    return iterate


def compare(label: str, bare: Callable[[], Any], wrapped: Callable[[], Any], env: Any) -> None:
    """`env` is the wrapped one."""
    spent = [0.0, 0.0]
    for turn in range(ITERATIONS):
        for side in (turn % 2, 1 - turn % 2):
            start = time.process_time()
            (bare, wrapped)[side]()
            if side:
                flush(env)
            spent[side] += time.process_time() - start
    env.close()
    before, after = (seconds / ITERATIONS / ROLLOUT * 1e6 for seconds in spent)
    print(f"{label:<46}{before:>8.1f}{after:>9.1f}{after / before - 1:>9.1%}", flush=True)


def flush(env: Any) -> None:
    """So that no writing falls into the other run's turn."""
    env.flush() if hasattr(env, "flush") else env.env_method("flush")


def main(folder: Path) -> None:
    torch.set_num_threads(1)
    captured = partial(epviz.capture, folder=folder)
    ppo(make_vec_env(ENV))()  # Warms torch up.
    print(f"{'Microseconds an env step':<46}{'bare':>8}{'wrapped':>9}{'cost':>9}")
    for size in (1, 8):
        make = partial(make_vec_env, ENV, size)
        for label, env, callback in (
            ("the VecEnv", captured(make()), None),
            ("the VecEnv, with outputs", captured(make()), NoteOutputs()),
            ("each env", make(wrapper_class=captured), None),
        ):
            compare(f"PPO on {size}, round {label}", ppo(make()), ppo(env, callback), env)
    for label, bare in (
        ("one env", partial(gymnasium.make, ENV)),
        ("a SyncVectorEnv of 8", partial(gymnasium.make_vec, ENV, 8, "sync")),
    ):
        env = captured(bare())
        compare(f"No training, round {label}", random_steps(bare()), random_steps(env), env)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
