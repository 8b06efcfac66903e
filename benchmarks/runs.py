"""Captures to measure on: `python benchmarks/runs.py KIND STEPS FOLDER`.

It uses only what the first release has, so each side of a comparison can write its own format.
"""

from __future__ import annotations

import os
import sys
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.examples.envs.classes.multi_agent.tic_tac_toe import TicTacToe

import epviz

FRAGMENT = 200


class Herd(MultiAgentEnv):  # type: ignore[misc]
    """Four agents observe 16 floats and are paid at each of 300 to 700 steps."""

    def __init__(self, config: Any = None) -> None:
        super().__init__()
        self.agents = self.possible_agents = ["a", "b", "c", "d"]
        box = gym.spaces.Box(-1, 1, (16,), np.float32)
        self.observation_spaces = dict.fromkeys(self.agents, box)
        self.action_spaces = dict.fromkeys(self.agents, gym.spaces.Discrete(5))
        self.random = np.random.default_rng(0)

    def _draw(self, *shape: int) -> dict[str, Any]:
        values = self.random.uniform(-1, 1, (len(self.agents), *shape)).astype(np.float32)
        return dict(zip(self.agents, values if shape else values.tolist(), strict=True))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self.left = int(self.random.integers(300, 701))
        return self._draw(16), {}

    def step(self, actions: Any) -> Any:
        self.left -= 1
        return self._draw(16), self._draw(), {"__all__": not self.left}, {"__all__": False}, {}


KINDS = {"long": Herd, "short": TicTacToe}


def write(kind: str, steps: int, folder: str) -> None:
    config = (
        PPOConfig()
        .environment(KINDS[kind])
        .multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_: "shared")
        .env_runners(num_env_runners=0)
        .rl_module(model_config={"fcnet_hiddens": [16]})
        .debugging(seed=0)
    )
    runner = MultiAgentEnvRunner(epviz.rllib.capture(config, folder))
    for _ in range(steps // FRAGMENT):
        runner.sample(num_timesteps=FRAGMENT)
        runner.get_metrics()  # As training does; it lets go of the finished episodes.
    runner.stop()


if __name__ == "__main__":
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
    torch.set_num_threads(1)
    write(sys.argv[1], int(sys.argv[2]), sys.argv[3])
