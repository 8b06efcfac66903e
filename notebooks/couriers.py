"""Lesson 8's env and training loop. One of the two has a bug."""

from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

import epviz

ACTIONS = ["slow", "fast"]
FARES = [1.0, 3.0]
REPAIR = -10.0
SHIFT = 6
DRY, ICY = 0, 1


class Couriers:
    """Two couriers make one delivery at each step of a shift. Each sees its own next road."""

    def __init__(self) -> None:
        self.possible_agents = ["bike", "van"]
        self.observation_spaces = {agent: Discrete(2) for agent in self.possible_agents}
        self.action_spaces = {agent: Discrete(2) for agent in self.possible_agents}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict, dict]:
        self.rng = np.random.default_rng(seed)
        self.time = 0
        self.crashed: list[str] = []
        self.roads = {agent: self.next_road() for agent in self.possible_agents}
        return dict(self.roads), {}

    def step(self, actions: dict[str, int]) -> tuple[dict, dict, dict, dict, dict]:
        self.time += 1
        bills = dict.fromkeys(self.crashed, REPAIR)
        self.crashed = [agent for agent, action in actions.items() if self.skids(agent, action)]
        fares = {agent: FARES[action] for agent, action in actions.items()}
        self.roads = {agent: self.next_road() for agent in actions}

        terminateds = {agent: agent in self.crashed for agent in actions}
        terminateds["__all__"] = all(terminateds.values())
        truncateds = {"__all__": self.time == SHIFT and not terminateds["__all__"]}
        return dict(self.roads), fares | bills, terminateds, truncateds, {}

    def next_road(self) -> int:
        return ICY if self.rng.random() < 0.4 else DRY

    def skids(self, agent: str, action: int) -> bool:
        return self.roads[agent] == ICY and ACTIONS[action] == "fast" and self.rng.random() < 0.4


def train(env: Any, shifts: int = 200) -> list[epviz.MultiAgentEpisode]:
    """Both couriers learn the mean reward of each action on each road, and explore ever less."""
    rng = np.random.default_rng(0)
    earned, tried = np.zeros((2, 2)), np.ones((2, 2))
    run: list[epviz.MultiAgentEpisode] = []

    def policy(road: int) -> int:
        explores = rng.random() < max(0.1, 1 - 2 * len(run) / shifts)
        return int(rng.integers(2) if explores else np.argmax(earned[road] / tried[road]))

    for shift in range(shifts):
        run += epviz.record(env, policy, seed=shift)
        (batch,) = epviz.train_batch(run[-1]).values()
        np.add.at(earned, (batch["obs"], batch["actions"]), batch["rewards"])
        np.add.at(tried, (batch["obs"], batch["actions"]), 1)
    return run
