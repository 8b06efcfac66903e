"""What `epviz.capture` adds to Stable-Baselines3's PPO on CartPole, and to the bare env.

    python -m benchmarks.wrapper

Two runs with one seed take turns, an iteration at a time, so a busy machine slows both alike. Even
so, their whole times differ by a few percent by chance. So it also times the calls that differ:
the env's `step`, the callback, and the writing. All times are CPU time.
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
from stable_baselines3.common.utils import set_random_seed

import epviz
from epviz.wrappers import scribes

ENV = "CartPole-v1"
ROLLOUT, ITERATIONS = 2048, 4  # A rollout's env steps, of all envs together.


class NoteOutputs(BaseCallback):
    def _on_step(self) -> bool:
        policy: Any = self.model.policy
        outputs = {
            "vf_preds": self.locals["values"],
            "action_logp": self.locals["log_probs"],
            "action_dist_inputs": policy.action_dist.distribution.logits,
        }
        env: Any = self.training_env
        env.note(outputs, after_step=True)
        return True


class Run:
    """Iterations of PPO, or of random actions.

    Attributes:
        whole: The seconds that they took, and `in_calls` those in the env, callback and writing.
    """

    def __init__(self, env: Any, trains: bool, callback: Any = None) -> None:
        self.env, self._callback, self.whole, self.in_calls = env, callback, 0.0, 0.0
        self._model, self._rng = None, np.random.default_rng(0)
        if trains:
            self._model = PPO("MlpPolicy", env, n_steps=ROLLOUT // env.num_envs, seed=0)
        else:
            env.reset(seed=0)
        env.step = partial(self._timed, env.step)
        if callback is not None:
            callback._on_step = partial(self._timed, callback._on_step)

    def _timed(self, work: Callable[..., Any], *args: Any) -> Any:
        start = time.thread_time()
        result = work(*args)
        self.in_calls += time.thread_time() - start
        return result

    def iterate(self) -> None:
        set_random_seed(int(self._rng.integers(2**31)))
        start = time.process_time()
        if self._model is None:
            self._play()
        else:
            self._model.learn(ROLLOUT, self._callback, reset_num_timesteps=False)
        self.whole += time.process_time() - start

    def _play(self) -> None:
        size = getattr(self.env, "num_envs", 0)
        for action in self._rng.integers(2, size=(ROLLOUT // size, size) if size else ROLLOUT):
            _, _, terminated, truncated, _ = self.env.step(action)
            if not size and (terminated or truncated):
                self._timed(self.env.reset)

    def flush(self) -> None:
        env, before = self.env, self.in_calls
        self._timed(env.flush if hasattr(env, "flush") else partial(env.env_method, "flush"))
        self.whole += self.in_calls - before


def compare(label: str, bare: Run, wrapped: Run) -> None:
    for number in range(ITERATIONS):
        for run in (bare, wrapped) if number % 2 else (wrapped, bare):
            run.iterate()
            if run is wrapped:
                run.flush()
    wrapped.env.close()
    added, scale = wrapped.in_calls - bare.in_calls, 1e6 / ITERATIONS / ROLLOUT
    times = f"{bare.whole * scale:>9.1f}{added * scale:>10.1f}"
    print(f"{label:<44}{times}{added / bare.whole:>8.1%}{wrapped.whole / bare.whole:>12.3f}")


def main(folder: Path) -> None:
    torch.set_num_threads(1)
    scribes.IDLE = 10.0  # The writing is timed in `flush`, so no thread may do it first.
    captured = partial(epviz.capture, folder=folder)
    Run(make_vec_env(ENV), True).iterate()  # Warms torch up.
    print(f"{'For each env step':<44}{'bare, us':>9}{'added, us':>10}{'cost':>8}{'whole runs':>12}")
    for size in (1, 8):
        make = partial(make_vec_env, ENV, size)
        for label, env, callback in (
            ("the VecEnv", captured(make()), None),
            ("the VecEnv, with outputs", captured(make()), NoteOutputs()),
            ("each env", make(wrapper_class=captured), None),
        ):
            compare(f"PPO on {size}, round {label}", Run(make(), True), Run(env, True, callback))
    for label, bare in (
        ("one env", partial(gymnasium.make, ENV)),
        ("a SyncVectorEnv of 8", partial(gymnasium.make_vec, ENV, 8, "sync")),
    ):
        compare(f"No training, round {label}", Run(bare(), False), Run(captured(bare()), False))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
