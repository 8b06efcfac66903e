"""Short real trainings, with a log of what each env did."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.vec_env import DummyVecEnv


class Logged(gym.Wrapper):
    """Keeps each episode as lists, with no help from epviz."""

    def __init__(self, env):
        super().__init__(env)
        self.played = []

    def reset(self, **options):
        observation, info = super().reset(**options)
        self.played.append({"obs": [observation], "act": [], "rew": [], "end": (False, False)})
        return observation, info

    def step(self, action):
        observation, reward, *end, _ = result = super().step(action)
        for name, value in ("obs", observation), ("act", np.array(action)), ("rew", reward):
            self.played[-1][name].append(value)
        self.played[-1]["end"] = tuple(end)
        return result


class Dice(gym.Env):
    """Random observations and rewards. It terminates by chance, or runs out of time."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._observe(), {}

    def _observe(self):
        self.observation_space.seed(int(self.np_random.integers(1 << 30)))
        return self.observation_space.sample()

    def step(self, action):
        self.t += 1
        reward, luck = self.np_random.random(2).tolist()
        return self._observe(), reward, luck < 0.08, self.t == 9 and luck >= 0.08, {}


class Goals(Dice):
    def __init__(self):
        names = "observation", "achieved_goal", "desired_goal"
        super().__init__(
            spaces.Dict({n: spaces.Box(0, 1, (2,)) for n in names}), spaces.Discrete(3)
        )

    def compute_reward(self, achieved, desired, info):
        return -np.abs(achieved - desired).sum(-1)


ENVS = {
    "cart": lambda: gym.make("CartPole-v1", max_episode_steps=16),
    "pendulum": lambda: gym.make("Pendulum-v1", max_episode_steps=11),
    "narrow": lambda: Dice(spaces.Box(-1, 1, (3,)), spaces.Box(-0.3, 0.5, (2,))),
    "lake": lambda: gym.make("FrozenLake-v1", max_episode_steps=8),
    "dict": lambda: Dice(
        spaces.Dict(at=spaces.Box(-1, 1, (2, 3)), room=spaces.Discrete(5)),
        spaces.MultiDiscrete([3, 2]),
    ),
    "image": lambda: Dice(spaces.Box(0, 255, (10, 12, 3), np.uint8), spaces.Discrete(3)),
    "goals": Goals,
}


def vec_env(name, envs=2):
    return DummyVecEnv([lambda: Logged(ENVS[name]())] * envs)


def model_of(kind, env, **options):
    policy = "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"
    usual = {"learning_starts": 100, "train_freq": 8, "batch_size": 8, "buffer_size": 96}
    if kind in (PPO, A2C):
        usual = {"n_steps": 48} | ({"n_epochs": 1, "batch_size": 48} if kind is PPO else {})
    return kind(policy, env, seed=1, policy_kwargs={"net_arch": [8]}, **usual | options)
