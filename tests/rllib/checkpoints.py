"""Checkpoints of real Algorithms that never start Ray, and envs that replay what a runner saw."""

from unittest import mock

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.env_to_module import FlattenObservations, MeanStdFilter
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from epviz.envs.examples import Rescue, TicTacToe

LSTM = {"use_lstm": True, "lstm_cell_size": 4, "max_seq_len": 4}


class Drift(gymnasium.Env):
    """Every episode is the same for the same actions, and each action shows in what follows."""

    def __init__(self, config=None):
        config = config or {}
        self.observation_space = config.get("observations", spaces.Box(-99, 99, (3,)))
        self.action_space, self.length = (
            config.get("actions", spaces.Discrete(3)),
            config.get("n", 9),
        )

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self._observe(0), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.t, size = self.t + 1, float(spaces.flatten(self.action_space, action)[0])
        return self._observe(size), size + self.t / 10, self.t >= self.length, False, {}

    def _observe(self, size):
        self.observation_space.seed(self.t + int(size * 3) % 5 * 100)
        observation = self.observation_space.sample()
        if isinstance(observation, dict) and "observations" in observation:
            observation["action_mask"] = np.float32(np.arange(3) != self.t % 3)
        return observation


class Game(MultiAgentEnv):
    """One of epviz's examples, as RLlib takes it."""

    def __init__(self, config):
        super().__init__()
        self.game = {"turns": TicTacToe, "clocks": Rescue}[config["game"]]()
        self.agents = self.possible_agents = self.game.possible_agents
        self.observation_spaces = dict(self.game.observation_spaces)
        self.action_spaces = dict(self.game.action_spaces)

    def reset(self, *, seed=None, options=None):
        return self.game.reset(seed=1)

    def step(self, actions):
        in_order = dict(sorted(actions.items()))  # The game draws as it goes through them.
        observations, rewards, terminateds, truncateds, infos = self.game.step(in_order)
        ends = {"__all__": False, **terminateds}, {"__all__": False, **truncateds}
        return observations, dict.fromkeys(observations, 0.0) | rewards, *ends, infos


def flattened_and_filtered(multi_agent):
    return lambda env, spaces, device: [
        FlattenObservations(multi_agent=multi_agent),
        MeanStdFilter(multi_agent=multi_agent),
    ]


def small(kind=PPOConfig, env=Drift, connectors=None, model=None, **env_config):
    return (
        kind()
        .environment(env, env_config=env_config, disable_env_checking=True)
        .env_runners(num_env_runners=0, env_to_module_connector=connectors)
        .learners(num_learners=0)
        .rl_module(model_config={"fcnet_hiddens": [8], "head_fcnet_hiddens": [], **(model or {})})
        .debugging(seed=0)
    )


@mock.patch("ray.put", lambda value: value)  # Only remote runners would fetch it.
def saved(config, folder):
    """Writes a checkpoint, and returns a greedy and an exploring episode of the algorithm's runner.

    The weights are drawn anew, and are large enough for every input to show in the outputs.
    """
    algorithm = config.build_algo()
    try:
        runner, learner = algorithm.env_runner, algorithm.learner_group._learner
        with torch.no_grad():
            for _, module in learner.module.items():
                for parameter in getattr(module, "parameters", tuple)():
                    parameter.normal_(std=0.4)
        runner.module.set_state(
            learner.module.get_state() if config.is_multi_agent else module.get_state()
        )
        runner.sample(num_episodes=3)
        algorithm.save_to_path(folder)
        for piece in runner._env_to_module.connectors:
            piece._update_stats = False
        return [runner.sample(num_episodes=1, explore=explore)[0] for explore in (False, True)]
    finally:
        algorithm.stop()
