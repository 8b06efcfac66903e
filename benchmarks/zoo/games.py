"""The sound envs and the model that the zoo's runs start from."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np
import pettingzoo
import torch
from mpe2 import simple_speaker_listener_v4, simple_spread_v4
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.rllib.env.wrappers.pettingzoo_env import ParallelPettingZooEnv, PettingZooEnv

Step = tuple[Any, Any, Any, Any, Any]


def cartpole() -> gym.Env:
    return gym.make("CartPole-v1")


def pendulum() -> gym.Env:
    return gym.make("Pendulum-v1")


def connect_four() -> MultiAgentEnv:
    return PettingZooEnv(pettingzoo.make("aec", "classic/connect_four-v3"))


def spread() -> MultiAgentEnv:
    return ParallelPettingZooEnv(simple_spread_v4.parallel_env())


def speaker_listener() -> MultiAgentEnv:
    return ParallelPettingZooEnv(simple_speaker_listener_v4.parallel_env())


class Game(MultiAgentEnv):
    """Two agents with the same spaces."""

    def __init__(self, observations: gym.Space, actions: gym.Space) -> None:
        super().__init__()
        self.possible_agents = ["red", "blue"]
        self.agents = list(self.possible_agents)
        self.observation_spaces = dict.fromkeys(self.agents, observations)
        self.action_spaces = dict.fromkeys(self.agents, actions)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        super().reset(seed=seed)
        self.t = 0
        return self.start(), {}

    def start(self) -> dict[str, Any]:
        raise NotImplementedError


class Doors(Game):
    """Each agent gets noisy hints about its own three doors, and 1 for opening the right one."""

    def __init__(self) -> None:
        super().__init__(gym.spaces.Box(-1, 2, (3,)), gym.spaces.Discrete(3))

    def start(self) -> dict[str, Any]:
        self.goals: dict[str, Any] = {}
        return {agent: self.deal(agent) for agent in self.agents}

    def deal(self, agent: str) -> np.ndarray:
        self.goals[agent] = self.np_random.integers(3)
        return np.float32(np.eye(3)[self.goals[agent]] + self.np_random.uniform(-0.3, 0.3, 3))

    def pay(self, agent: str, action: Any) -> float:
        return float(action == self.goals[agent])

    def step(self, actions: dict[str, Any]) -> Step:
        self.t += 1
        rewards = {agent: self.pay(agent, action) for agent, action in actions.items()}
        seen = {agent: self.deal(agent) for agent in self.agents}
        return seen, rewards, {"__all__": False}, {"__all__": self.t == 12}, {}


class Darts(Doors):
    """Each agent throws at a point of its own, and pays the distance."""

    def __init__(self) -> None:
        Game.__init__(self, gym.spaces.Box(-1, 1, (2,)), gym.spaces.Box(-1, 1, (2,)))

    def deal(self, agent: str) -> np.ndarray:
        self.goals[agent] = np.float32(self.np_random.uniform(-1, 1, 2))
        return self.goals[agent].copy()

    def pay(self, agent: str, action: Any) -> float:
        return -float(np.linalg.norm(action - self.goals[agent])) / 4


class Quiz(Doors):
    """Doors, played in turns."""

    def start(self) -> dict[str, Any]:
        self.goals = {}
        return {"red": self.deal("red")}

    def step(self, actions: dict[str, Any]) -> Step:
        mover = self.agents[self.t % 2]
        rewards = {mover: self.pay(mover, actions[mover])}
        self.t += 1
        over = self.t == 12
        seen = {agent: self.deal(agent) for agent in self.agents if over or agent != mover}
        return seen, rewards, {"__all__": False}, {"__all__": over}, {}


class Nim(Game):
    """Take one to three sticks in turns. Whoever takes the last one wins."""

    def __init__(self) -> None:
        super().__init__(gym.spaces.Box(0, 1, (16,)), gym.spaces.Discrete(3))

    def start(self) -> dict[str, Any]:
        self.sticks = int(self.np_random.integers(9, 16))
        return {"red": self.heap()}

    def heap(self) -> np.ndarray:
        return np.eye(16, dtype=np.float32)[self.sticks]

    def step(self, actions: dict[str, Any]) -> Step:
        mover, other = self.agents[self.t % 2], self.agents[1 - self.t % 2]
        self.t += 1
        self.sticks = max(0, self.sticks - 1 - int(actions[mover]))
        if self.sticks:
            return {other: self.heap()}, {}, {"__all__": False}, {"__all__": False}, {}
        seen = {agent: self.heap() for agent in self.agents}
        return seen, {mover: 1.0, other: -1.0}, {"__all__": True}, {"__all__": False}, {}


class Masked(TorchRLModule, ValueFunctionAPI):
    """A policy for PettingZoo's board games, which takes only legal moves."""

    def setup(self) -> None:
        size = gym.spaces.flatdim(self.observation_space["observation"])
        self.body = torch.nn.Sequential(torch.nn.Linear(size, 32), torch.nn.Tanh())
        self.policy = torch.nn.Linear(32, int(self.action_space.n))
        self.value = torch.nn.Linear(32, 1)

    def features(self, batch: dict[str, Any]) -> torch.Tensor:
        return self.body(batch["obs"]["observation"].flatten(1).float())

    def _forward(self, batch: dict[str, Any], **_: Any) -> dict[str, Any]:
        logits = self.policy(self.features(batch))
        return {"action_dist_inputs": logits.masked_fill(batch["obs"]["action_mask"] == 0, -1e9)}

    def compute_values(self, batch: dict[str, Any], embeddings: Any = None) -> torch.Tensor:
        return self.value(self.features(batch)).squeeze(-1)
