"""Small envs for the live debugger's tests, and a way to make one of every kind."""

import gymnasium
import numpy as np
from gymnasium import spaces

from epviz.envs.examples import Rescue, TicTacToe


class Walk(gymnasium.Env):
    """It adds up its actions and some noise, and shows where it is."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float32)
    action_space = spaces.Discrete(3)

    def __init__(self, length=12, unseeded_from=None, breaks_on=None, render_mode=None):
        self.length, self.unseeded_from, self.breaks_on = length, unseeded_from, breaks_on
        self.render_mode, self.resets = render_mode, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.place, self.resets = 0, np.zeros(1, np.float32), self.resets + 1
        return self.place, {"resets": self.resets}

    def step(self, action):
        if action == self.breaks_on:
            raise RuntimeError("fell off")
        self.t += 1
        drift = self.resets if self.unseeded_from and self.t >= self.unseeded_from else 0
        self.place = self.place + np.float32(action + drift + self.np_random.random())
        return self.place, float(action == 2), False, self.t == self.length, {"resets": self.resets}

    def render(self):
        return f"step {self.t}"


class Configured(Walk):
    """As RLlib's envs do, it reads its config and does not keep it."""

    def __init__(self, config=None):
        super().__init__(**(config or {}))


def connect_four(**options):
    from pettingzoo.classic.connect_four import connect_four

    return connect_four.env(**options)


def rock_paper_scissors():
    from pettingzoo.classic.rps import rps

    return rps.parallel_env(max_cycles=9)


def turn_based():
    from pettingzoo.utils.conversions import turn_based_aec_to_parallel

    return turn_based_aec_to_parallel(connect_four())


KINDS = {
    "gymnasium": lambda: gymnasium.make("Pendulum-v1", max_episode_steps=11, g=9.0),
    "rllib": lambda: Rescue(time_limit=12),
    "rllib-in-turns": TicTacToe,
    "aec": connect_four,
    "parallel": rock_paper_scissors,
    "turn-based": turn_based,
}
