"""Bugs in envs and wrappers. The first line of each docstring goes into the table."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np
from ray.rllib.env.wrappers.pettingzoo_env import ParallelPettingZooEnv

from benchmarks.zoo.games import Darts, Doors, Nim, Quiz, Step


class UnfilledObservation(gym.ObservationWrapper):
    """A wrapper adds the state to an array of zeros, and drops the result."""

    def observation(self, observation: np.ndarray) -> np.ndarray:
        features = np.zeros_like(observation)
        np.add(features, observation)
        return features


class StaleObservation(gym.Wrapper):
    """`step` returns the observation that `reset` stored."""

    def reset(self, **kwargs: Any) -> tuple[Any, Any]:
        self.state, info = self.env.reset(**kwargs)
        return self.state.copy(), info

    def step(self, action: Any) -> Step:
        _, *rest = self.env.step(action)
        return self.state.copy(), *rest


class OldDone(gym.Wrapper):
    """A wrapper returns `terminated or truncated` as the termination."""

    def step(self, action: Any) -> Step:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated or truncated, False, info


class OldDones(ParallelPettingZooEnv):
    """An adapter merges each agent's two flags into `terminateds`."""

    def step(self, actions: dict[str, Any]) -> Step:
        seen, rewards, terminateds, truncateds, infos = super().step(actions)
        dones = {agent: done or truncateds[agent] for agent, done in terminateds.items()}
        return seen, rewards, dones, {"__all__": False}, infos


class FixedSeed(gym.Wrapper):
    """`reset` always passes `seed=42`."""

    def reset(self, **_: Any) -> tuple[Any, Any]:
        return self.env.reset(seed=42)


class OwnGenerator(Doors):
    """The envs of four runners each make `default_rng(0)`."""

    def __init__(self) -> None:
        super().__init__()
        self.rng = np.random.default_rng(0)

    def start(self) -> dict[str, Any]:
        self.np_random = self.rng
        return super().start()


class SortedRewards(Doors):
    """Rewards are zipped with the sorted agent ids."""

    def step(self, actions: dict[str, Any]) -> Step:
        seen, rewards, *rest = super().step(actions)
        paid = [rewards[agent] for agent in self.agents]
        return seen, dict(zip(sorted(self.agents), paid, strict=True)), *rest


class SortedActions(Darts):
    """Actions are listed by sorted id, and applied in the env's own order."""

    def step(self, actions: dict[str, Any]) -> Step:
        listed = [actions[agent] for agent in sorted(actions)]
        return super().step(dict(zip(self.agents, listed, strict=True)))


class PaysNextPlayer(Quiz):
    """The turn passes before the current player is paid."""

    def step(self, actions: dict[str, Any]) -> Step:
        seen, rewards, *rest = super().step(actions)
        paid = dict.fromkeys(self.agents, 0.0)
        paid[self.agents[self.t % 2]] = sum(rewards.values())
        return seen, paid, *rest


class PaysLoser(Nim):
    """The turn passes before the winner is named, so the loser gets the +1."""

    def step(self, actions: dict[str, Any]) -> Step:
        seen, rewards, *rest = super().step(actions)
        return seen, {agent: -reward for agent, reward in rewards.items()}, *rest


class ScoresFirst(Darts):
    """`step` reads the scores before it applies the actions."""

    def start(self) -> dict[str, Any]:
        self.scores = dict.fromkeys(self.agents, 0.0)
        return super().start()

    def step(self, actions: dict[str, Any]) -> Step:
        rewards = self.scores
        seen, self.scores, *rest = super().step(actions)
        return seen, rewards, *rest


class StoredReward(gym.Wrapper):
    """A wrapper returns the reward that it stored a step before."""

    def reset(self, **kwargs: Any) -> tuple[Any, Any]:
        self.reward = 0.0
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> Step:
        reward = self.reward
        observation, self.reward, *rest = self.env.step(action)
        return observation, reward, *rest


class SortedObservations(Doors):
    """Observations are zipped with the sorted agent ids."""

    def label(self, seen: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(sorted(self.agents), seen.values(), strict=True))

    def start(self) -> dict[str, Any]:
        return self.label(super().start())

    def step(self, actions: dict[str, Any]) -> Step:
        seen, *rest = super().step(actions)
        return self.label(seen), *rest


class SortedDarts(SortedObservations, Darts):
    """Observations are zipped with the sorted agent ids."""


class LoserSeesNothing(Nim):
    """Only the winner gets a last observation."""

    def step(self, actions: dict[str, Any]) -> Step:
        seen, rewards, terminateds, *rest = super().step(actions)
        if terminateds["__all__"]:
            seen = {agent: seen[agent] for agent in actions}
        return seen, rewards, terminateds, *rest


class NeverAllDone(Nim):
    """Both players are terminated, but `"__all__"` stays false."""

    def step(self, actions: dict[str, Any]) -> Step:
        if not self.sticks:
            return self.start(), {}, {"__all__": False}, {"__all__": False}, {}
        seen, rewards, terminateds, *rest = super().step(actions)
        flags = dict.fromkeys(seen, terminateds["__all__"])
        return seen, rewards, {**flags, "__all__": False}, *rest

    def start(self) -> dict[str, Any]:
        self.t = 0
        return super().start()


class Knockout(Doors):
    """One agent drops out, and the time limit sets the survivor's own flag."""

    def step(self, actions: dict[str, Any]) -> Step:
        seen, rewards, terminateds, truncateds, infos = super().step(actions)
        terminateds["red"] = self.t == 8
        truncateds["blue"] = truncateds["__all__"]
        if self.t > 8:
            del seen["red"], terminateds["red"]
        return seen, rewards, terminateds, truncateds, infos


class TeamBonus(Knockout):
    """A bonus at the end also goes to an agent that has dropped out."""

    def step(self, actions: dict[str, Any]) -> Step:
        seen, rewards, terminateds, truncateds, infos = super().step(actions)
        if truncateds.pop("blue"):
            rewards = {agent: rewards.get(agent, 0.0) + 1 for agent in self.possible_agents}
        return seen, rewards, terminateds, truncateds, infos


class EarlyPenalty(Quiz):
    """Red opens with two turns, and its points cost blue before blue has observed."""

    def step(self, actions: dict[str, Any]) -> Step:
        seen, rewards, *rest = super().step(actions)
        if self.t == 1:  # Red has a second go.
            seen = {"red": self.deal("red")}
            self.t += 1
        ((mover, point),) = rewards.items()
        return seen, {agent: point if agent == mover else -point for agent in self.agents}, *rest


class LogOfSpeed(gym.Wrapper):
    """A shaping term takes the log of a speed that can be negative."""

    def step(self, action: Any) -> Step:
        observation, reward, *rest = self.env.step(action)
        with np.errstate(invalid="ignore"):
            return observation, reward + 0.1 * np.log(observation[1]), *rest


class Degrees(gym.ObservationWrapper):
    """A wrapper turns the angle into degrees, and keeps the declared space."""

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return observation * np.float32([1, 1, 180 / np.pi, 1])


class OneBuffer(gym.ObservationWrapper):
    """A wrapper fills and returns the same array at every step."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.buffer = np.zeros(env.observation_space.shape, np.float32)

    def observation(self, observation: np.ndarray) -> np.ndarray:
        self.buffer[:] = observation
        return self.buffer
