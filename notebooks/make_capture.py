"""Remakes the capture of lesson 6: `python notebooks/make_capture.py`. It needs RLlib.

The env runner is built directly, so no cluster starts.
"""

import shutil
import tempfile
from pathlib import Path

from gymnasium import spaces
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner

import epviz.rllib

STICKS, FRAGMENT, SAMPLES = 8, 8, 9


class Nim(MultiAgentEnv):
    """Two players take 1 or 2 sticks in turn. Whoever takes the last one wins."""

    def __init__(self, config=None):
        super().__init__()
        self.agents = self.possible_agents = ["red", "blue"]
        self.observation_spaces = dict.fromkeys(self.agents, spaces.Box(0, STICKS, (1,)))
        self.action_spaces = dict.fromkeys(self.agents, spaces.Discrete(2))

    def reset(self, *, seed=None, options=None):
        self.sticks = STICKS
        return {"red": self.observe()}, {}

    def step(self, actions):
        ((mover, action),) = actions.items()
        other = "blue" if mover == "red" else "red"
        self.sticks = max(self.sticks - int(action) - 1, 0)
        if self.sticks:
            return {other: self.observe()}, {}, {"__all__": False}, {}, {}
        # The fault that the lesson is about: the loser is paid, but gets no observation.
        return {mover: self.observe()}, {mover: 1.0, other: -1.0}, {"__all__": True}, {}, {}

    def observe(self):
        return self.observation_spaces["red"].low + self.sticks


def make(target):
    config = (
        PPOConfig()
        .environment(Nim)
        .env_runners(rollout_fragment_length=FRAGMENT)
        .multi_agent(policies={"red", "blue"}, policy_mapping_fn=lambda agent, *_, **__: agent)
        .rl_module(model_config={"fcnet_hiddens": [8]})
        .debugging(seed=0)
    )
    with tempfile.TemporaryDirectory() as folder:
        runner = MultiAgentEnvRunner(epviz.rllib.capture(config, folder))
        for _ in range(SAMPLES):
            runner.sample(num_timesteps=FRAGMENT)
        runner.stop()
        (written,) = Path(folder).iterdir()
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(written, target / "runner-000")


if __name__ == "__main__":
    make(Path(__file__).parent / "nim-capture")
