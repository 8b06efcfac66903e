"""What capture adds to RLlib's sampling time: `python -m benchmarks.capture`.

Two runners with one seed play RLlib's TicTacToe with the default PPO module, one with capture.
They take turns to sample, writes included, and their samples must be equal. No cluster is started.
"""

from __future__ import annotations

import os
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.examples.envs.classes.multi_agent.tic_tac_toe import TicTacToe

import epviz
from benchmarks.measure import Result, report

PAIRS = 41
BUDGET = 0.91  # 10% more time.


def runner(envs: int, folder: str | None, **options: Any) -> Any:
    config = (
        PPOConfig()
        .environment(TicTacToe)
        .multi_agent(policies={"player1", "player2"}, policy_mapping_fn=lambda agent, *_: agent)
        .env_runners(num_env_runners=0, num_envs_per_env_runner=envs)
        .debugging(seed=0)
    )
    if folder is not None:
        epviz.rllib.capture(config, folder, **options)
    return MultiAgentEnvRunner(config)


def timed(sampler: Any, steps: int, seed: int) -> tuple[float, float, list[Any]]:
    """CPU and wall milliseconds of one sample, and its returns and lengths."""
    random.seed(seed)
    torch.manual_seed(seed)
    cpu, wall = time.process_time(), time.perf_counter()
    chunks = sampler.sample(num_timesteps=steps)
    cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
    sampler.get_metrics()  # As training does; it lets go of the finished episodes.
    return cpu * 1e3, wall * 1e3, [(len(chunk), chunk.get_return()) for chunk in chunks]


def measure(name: str, envs: int, steps: int, budget: float | None, **options: Any) -> Result:
    """The medians of CPU time. The cost is the median over pairs, which share a machine's mood."""
    with tempfile.TemporaryDirectory() as folder:
        runners = runner(envs, None), runner(envs, folder, **options)
        pairs = []
        for seed in range(PAIRS + 1):
            order = (0, 1) if seed % 2 else (1, 0)
            taken = {side: timed(runners[side], steps, seed) for side in order}
            np.testing.assert_equal(taken[0][2], taken[1][2])
            pairs.append((taken[0], taken[1]))
        runners[1].stop()
        size = sum(file.stat().st_size for file in Path(folder).rglob("*.epv"))
    del pairs[0]  # The warm-up.
    cpu, wall = (statistics.median(b[at] / a[at] for a, b in pairs) - 1 for at in (0, 1))
    name += f": {cpu:+.1%} CPU, {wall:+.1%} wall, {size / (PAIRS + 1) / steps:.0f} bytes a step"
    plain = statistics.median(a[0] for a, _ in pairs)
    return Result(name, plain, plain * (1 + cpu), budget)


def main() -> None:
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
    torch.set_num_threads(1)  # As in a remote runner.
    cases: list[tuple[str, int, int, float | None, dict[str, Any]]] = [
        ("1 env, 200 steps", 1, 200, BUDGET, {}),
        ("16 envs, 800 steps", 16, 800, None, {}),
        ("1 env, 200 steps, model inputs", 1, 200, None, {"model_inputs": True}),
    ]
    report("RLlib alone", (measure(*case[:4], **case[4]) for case in cases))


if __name__ == "__main__":
    main()
