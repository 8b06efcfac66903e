"""An env whose episodes follow from its seed and actions, and which keeps its own account."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv


class Walk(gym.Env):
    """It lasts 2 to 5 steps. Even lengths terminate, and odd ones are truncated."""

    metadata = {"render_modes": ["ansi"], "render_fps": 1}  # noqa: RUF012
    observation_space = spaces.Dict(
        at=spaces.Box(0, 999, (2,), np.float32), action_mask=spaces.MultiBinary(3)
    )
    action_space = spaces.Discrete(3)

    def __init__(self, render_mode="ansi"):
        self.render_mode, self.played = render_mode, []

    def observe(self):
        mask = np.array([1, self.t % 2, 1 - self.t % 2], np.int8)
        return {"at": np.array([self.start, self.t], np.float32), "action_mask": mask}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.start = 0, int(self.np_random.integers(999))
        self.played.append([self.start])
        return self.observe(), {"level": self.start}

    def step(self, action):
        self.t += 1
        self.played[-1].append(int(action))
        over = self.t == 2 + self.start % 4
        info = {"deep": {"t": self.t}} if action else {}
        ending = over and self.t % 2 == 0, over and self.t % 2 == 1
        return self.observe(), self.t + int(action) / 2, *ending, info

    def render(self):
        return f"{self.start} at {self.t}"


class StrictWalk(Walk):
    def step(self, action):
        assert self.observe()["action_mask"][action]
        return super().step(action)


def vector_of(kind, make=Walk, size=3):
    if kind == "sb3":
        from stable_baselines3.common.vec_env import DummyVecEnv

        return DummyVecEnv([make] * size)
    if kind == "async":
        return AsyncVectorEnv([make] * size, autoreset_mode="SameStep")
    return SyncVectorEnv([make] * size, autoreset_mode=kind)


KINDS = ["NextStep", "SameStep", "Disabled", "async", "sb3"]


def account_of(episode):
    """As `Walk.played` has it, once every other column is found to follow from that."""
    start, actions = int(episode.get_observations(0)["at"][0]), list(episode.get_actions())
    steps = list(enumerate(actions, 1))
    assert [seen["at"].tolist() for seen in episode.get_observations()] == [
        [start, t] for t in range(len(actions) + 1)
    ]
    assert list(episode.get_rewards()) == [t + action / 2 for t, action in steps]
    infos = [{"deep": {"t": t}} if action else {} for t, action in steps]
    assert list(episode.get_infos()) == [{"level": start}, *infos]
    over = len(actions) == 2 + start % 4
    assert episode.is_terminated == (over and len(actions) % 2 == 0)
    assert episode.is_truncated == (over and len(actions) % 2 == 1)
    assert episode.violations == []
    return [start, *actions]
