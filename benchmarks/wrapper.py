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
from epviz.io.formats.capture import writer
from epviz.wrappers import scribes

ENV = "CartPole-v1"
ROLLOUT, ITERATIONS = 2048, 4  # A rollout's env steps, of all envs together.
PARTS = "Steps", "Callback", "Writing"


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
        whole: The seconds that they took.
        parts: The seconds in each of `PARTS`.
    """

    def __init__(self, env: Any, trains: bool, callback: Any = None) -> None:
        self.env, self._callback, self.whole = env, callback, 0.0
        self.parts = dict.fromkeys(PARTS, 0.0)
        self._model, self._rng = None, np.random.default_rng(0)
        if trains:
            self._model = PPO("MlpPolicy", env, n_steps=ROLLOUT // env.num_envs, seed=0)
        else:
            env.reset(seed=0)
        env.step = partial(self._timed, "Steps", env.step)
        if callback is not None:
            callback._on_step = partial(self._timed, "Callback", callback._on_step)

    def _timed(self, part: str, work: Callable[..., Any], *args: Any) -> Any:
        start = time.thread_time()
        result = work(*args)
        self.parts[part] += time.thread_time() - start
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
                self._timed("Steps", self.env.reset)

    def flush(self) -> None:
        env, before = self.env, self.parts["Writing"]
        flush = env.flush if hasattr(env, "flush") else partial(env.env_method, "flush")
        self._timed("Writing", flush)
        self.whole += self.parts["Writing"] - before


def compare(label: str, bare: Run, wrapped: Run) -> None:
    for number in range(ITERATIONS):
        for run in (bare, wrapped) if number % 2 else (wrapped, bare):
            run.iterate()
            if run is wrapped:
                run.flush()
    wrapped.env.close()
    added = [wrapped.parts[part] - bare.parts[part] for part in PARTS]
    times = (f"{seconds * 1e6 / ITERATIONS / ROLLOUT:.0f} µs" for seconds in (bare.whole, *added))
    shares = f"{sum(added) / bare.whole:.1%} | {wrapped.whole / bare.whole - 1:.1%}"
    print(f"| {label} | {' | '.join(times)} | {shares} |", flush=True)


def main(folder: Path) -> None:
    torch.set_num_threads(1)
    # A run writes once an iteration, while PPO learns. That is timed in `flush`, so neither the
    # thread nor a busy machine's slow clock may bring it forward.
    scribes.IDLE, writer.INTERVAL = 20.0, 600.0

    def capture() -> Callable[[Any], Any]:
        """Into a new folder, since a writer looks at the files of all the others in its own."""
        return partial(epviz.capture, folder=tempfile.mkdtemp(dir=folder))

    Run(make_vec_env(ENV), True).iterate()  # Warms torch up.
    print(f"| Loop | Wrapped | Bare | {' | '.join(PARTS)} | Added | By whole times |")
    print("|---|---" + "|--:" * (len(PARTS) + 3) + "|")
    for size in (1, 8):
        make = partial(make_vec_env, ENV, size)
        for label, env, callback in (
            ("The `VecEnv`", capture()(make()), None),
            ("The `VecEnv`, with outputs", capture()(make()), NoteOutputs()),
            ("Each env", make(wrapper_class=capture()), None),
        ):
            compare(f"PPO on {size} | {label}", Run(make(), True), Run(env, True, callback))
    for label, bare in (
        ("One env", partial(gymnasium.make, ENV)),
        ("A `SyncVectorEnv` of 8", partial(gymnasium.make_vec, ENV, 8, "sync")),
    ):
        compare(f"Random actions | {label}", Run(bare(), False), Run(capture()(bare()), False))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
