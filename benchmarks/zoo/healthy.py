"""Runs with no seeded bug."""

from __future__ import annotations

import zlib
from typing import Any

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from benchmarks.zoo import games
from benchmarks.zoo.training import Case, each_its_own, on, ppo, shared


def unclipped(config: AlgorithmConfig) -> AlgorithmConfig:
    return config.training(vf_clip_param=float("inf"))


def board(model: type = games.Masked) -> AlgorithmConfig:
    return each_its_own(games.connect_four).rl_module(rl_module_spec=RLModuleSpec(model))


def self_play() -> AlgorithmConfig:
    def seat(agent: str, episode: Any, **_: Any) -> str:
        return "main" if agent == f"player_{zlib.crc32(episode.id_.encode()) % 2}" else "frozen"

    return board().multi_agent(
        policies={"main", "frozen"}, policy_mapping_fn=seat, policies_to_train=["main"]
    )


def lstm() -> AlgorithmConfig:
    return ppo(games.cartpole, use_lstm=True, lstm_cell_size=16, max_seq_len=10)


def filtered() -> AlgorithmConfig:
    config = unclipped(ppo(games.pendulum))
    return config.env_runners(env_to_module_connector=lambda *_, **__: MeanStdFilter())


def dqn() -> AlgorithmConfig:
    return on(DQNConfig(), games.cartpole, head_fcnet_hiddens=[])


HEALTHY = [
    Case(name, env, story, config, steps=steps)
    for name, env, story, config, steps in [
        ("cartpole", "CartPole", "PPO", lambda: ppo(games.cartpole), 3200),
        ("pendulum", "Pendulum", "PPO", lambda: ppo(games.pendulum), 3200),
        ("connect-four", "connect four", "A masked module for each player", board, 3200),
        ("spread", "simple_spread", "One shared module", lambda: shared(games.spread), 3200),
        (
            "speaker-listener",
            "simple_speaker_listener",
            "A module each",
            lambda: each_its_own(games.speaker_listener),
            3200,
        ),
        ("self-play", "connect four", "A frozen opponent, in either seat", self_play, 3200),
        ("lstm", "CartPole", "An LSTM", lstm, 3200),
        ("mean-std-filter", "Pendulum", "`MeanStdFilter`, no value clipping", filtered, 3200),
        ("dqn", "CartPole", "DQN", dqn, 3200),
        ("doors", "doors", "A module each", lambda: each_its_own(games.Doors), 1600),
        ("darts", "darts", "A module each", lambda: each_its_own(games.Darts), 1600),
        ("quiz", "quiz", "A module each", lambda: each_its_own(games.Quiz), 1600),
        ("nim", "Nim", "A module each", lambda: each_its_own(games.Nim), 1600),
    ]
]
