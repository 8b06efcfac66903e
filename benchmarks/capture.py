"""What a capture costs in time and bytes, beside the first release: `python -m benchmarks.capture`.

For time, two runners with one seed play RLlib's TicTacToe with the default PPO module, one with
capture. They take turns to sample, writes included, and their samples must be equal. For bytes, the
observations and rewards are random, so they do not compress. For the Learner, two with one seed
take turns to update on the same chunks, and must end with the same weights. Name `time`, `bytes` or
`learner` to run only that. No cluster is started. It needs git's history.
"""

from __future__ import annotations

import copy
import gc
import itertools
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import gymnasium as gym
import numpy as np
import torch
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.examples.envs.classes.multi_agent.tic_tac_toe import TicTacToe
from ray.rllib.utils.replay_buffers.episode_replay_buffer import EpisodeReplayBuffer

import epviz

ROOT = Path(__file__).parents[1]
RELEASE = "c237436"
PAIRS, UPDATES = 41, 3
TIME_BUDGET, LEARNER_BUDGET = 0.1, 0.05
TIMES: dict[str, tuple[int, int, dict[str, Any]]] = {
    "1 env, 200 steps": (1, 200, {}),
    "16 envs, 800 steps": (16, 800, {}),
    "1 env, 200 steps, with model inputs": (1, 200, {"model_inputs": True}),
}
# The env's config, the number of envs, and the budget.
BYTES: dict[str, tuple[dict[str, Any], int, float]] = {
    "4 agents at once, 500 steps an episode": ({"agents": 4, "length": 500}, 1, 1.6),
    "The same in 16 envs": ({"agents": 4, "length": 500}, 16, 1.6),
    "2 agents in turns, 7 steps an episode": ({"agents": 2, "length": 7, "turns": True}, 1, 1.6),
    "2 agents, 84x84x4 images": ({"agents": 2, "length": 500, "images": True}, 1, 1.1),
}


class Noise(MultiAgentEnv):  # type: ignore[misc]
    """Random observations of 16 floats, or images, and random rewards. It counts its payload."""

    seeds = itertools.count()  # Envs that played alike would compress well.

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config, self.payload = config, 0
        self.random = np.random.default_rng(next(self.seeds))
        self.agents = self.possible_agents = [f"agent_{n}" for n in range(config["agents"])]
        self.box = gym.spaces.Box(-1, 1, (16,), np.float32)
        if config.get("images"):
            self.box = gym.spaces.Box(0, 255, (84, 84, 4), np.uint8)
        self.box.seed(next(self.seeds))
        self.observation_spaces = dict.fromkeys(self.agents, self.box)
        self.action_spaces = dict.fromkeys(self.agents, gym.spaces.Discrete(5))

    def _observe(self, everyone: bool = False) -> dict[str, Any]:
        turns = self.config.get("turns") and not everyone
        due = [self.agents[self.t % len(self.agents)]] if turns else self.agents
        seen = {agent: self.box.sample() for agent in due}
        self.payload += sum(observation.nbytes for observation in seen.values())
        return seen

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self.t = 0
        return self._observe(), {}

    def step(self, actions: Any) -> Any:
        self.t += 1
        self.payload += len(actions) * 4 * (3 + 5)  # An action, a reward, a logp and five logits.
        done = self.t == self.config["length"]
        rewards = {agent: self.random.random() for agent in actions}
        return self._observe(done), rewards, {"__all__": done}, {"__all__": False}, {}


def config_of(env: Any, envs: int, **env_config: Any) -> Any:
    return (
        PPOConfig()
        .environment(env, env_config=env_config, disable_env_checking=bool(env_config))
        .multi_agent(policies={"player1", "player2"}, policy_mapping_fn=module_for)
        .env_runners(num_env_runners=0, num_envs_per_env_runner=envs)
        .debugging(seed=0)
    )


def module_for(agent: str, *_: Any) -> str:
    return "player2" if agent.endswith("2") else "player1"


def timed(sampler: Any, steps: int, seed: int) -> tuple[float, list[Any]]:
    """CPU milliseconds of one sample, and its chunks."""
    random.seed(seed)
    torch.manual_seed(seed)
    start = time.process_time()
    chunks = sampler.sample(num_timesteps=steps)
    taken = time.process_time() - start
    sampler.get_metrics()  # As training does; it lets go of the finished episodes.
    return taken * 1e3, chunks


def time_of(name: str) -> tuple[float, float, float]:
    """Milliseconds to sample and to learn with no capture, and the share that it adds to sampling.

    The share is the median over pairs, which have a machine's mood in common.
    """
    envs, steps, options = TIMES[name]
    config = config_of(TicTacToe, envs)
    with tempfile.TemporaryDirectory() as folder:
        captured = epviz.rllib.capture(config_of(TicTacToe, envs), folder, **options)
        runners = MultiAgentEnvRunner(config), MultiAgentEnvRunner(captured)
        pairs = []
        for seed in range(PAIRS + 1):
            order = (0, 1) if seed % 2 else (1, 0)
            taken = {side: timed(runners[side], steps, seed) for side in order}
            returns = ([(len(c), c.get_return()) for c in taken[side][1]] for side in (0, 1))
            np.testing.assert_equal(*returns)
            pairs.append((taken[0][0], taken[1][0]))
        runners[1].stop()
    learner, updates = config.build_learner(spaces=runners[0].get_spaces()), []
    passes = {"num_epochs": config.num_epochs, "minibatch_size": config.minibatch_size}
    for seed in range(UPDATES):
        chunks, start = timed(runners[0], steps, seed)[1], time.process_time()
        learner.update(episodes=chunks, timesteps={"num_env_steps_sampled_lifetime": 1}, **passes)
        updates.append((time.process_time() - start) * 1e3)
    del pairs[0]  # The warm-up.
    added = statistics.median(ours / plain for plain, ours in pairs) - 1
    return statistics.median(plain for plain, _ in pairs), min(updates), added


def cart_pole(kind: Any = PPOConfig, **model: Any) -> Any:
    config = kind().environment("CartPole-v1").env_runners(num_env_runners=0).debugging(seed=0)
    return config.rl_module(model_config=model)


# What makes the config, the env steps of a batch, and the pairs of updates.
LEARNERS: dict[str, tuple[Any, int, int]] = {
    "PPO, TicTacToe, 800 steps": (lambda: config_of(TicTacToe, 16), 800, 2),
    "PPO, CartPole, 1,000 steps": (cart_pole, 1000, 2),
    "The same with 1 epoch": (lambda: cart_pole().training(num_epochs=1), 1000, 15),
    "PPO with an LSTM, 500 steps, 10 epochs": (
        *(lambda: cart_pole(use_lstm=True, max_seq_len=20).training(num_epochs=10), 500, 2),
    ),
    "DQN, CartPole, 32 replayed steps": (lambda: cart_pole(DQNConfig), 2000, 200),
}


def learner_of(name: str) -> tuple[float, float, float]:
    """Milliseconds of an update with no capture, the share that it adds, and its forward pass's.

    A capture does all its work while the batch is made, so that part is compared. Between whole
    updates, a machine's noise would drown it.
    """
    from epviz.rllib.capturing import learners as listening  # The release lacks it.

    make, steps, pairs = LEARNERS[name]
    config = make()
    kind = MultiAgentEnvRunner if config.is_multi_agent else SingleAgentEnvRunner
    runner = kind(config=config)
    chunks = [chunk.to_numpy() for chunk in runner.sample(num_timesteps=steps)]
    options = {"num_epochs": config.num_epochs, "minibatch_size": config.minibatch_size}
    if replays := isinstance(config, DQNConfig):
        (buffer := EpisodeReplayBuffer(steps)).add(chunks)
    before, whole, passes = [0.0, 0.0], [0.0, 0.0], [0.0]
    forward = partial(_timed, passes, 0, listening.log_probabilities)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(listening, "log_probabilities", forward),
    ):
        configs = config, epviz.rllib.capture(make(), folder)
        learners = [each.build_learner(spaces=runner.get_spaces()) for each in configs]
        for side, learner in enumerate(learners):
            learner._create_iterator_if_necessary = partial(
                _timed, before, side, learner._create_iterator_if_necessary
            )
        for seed in range(pairs + 1):
            if replays:
                chunks = buffer.sample(32, batch_length_T=0, n_step=1, sample_episodes=True)
            for side in (0, 1) if seed % 2 else (1, 0):
                update = partial(learners[side].update, episodes=copy.deepcopy(chunks), **options)
                gc.collect(0 if replays else 2)
                np.random.seed(seed)  # noqa: NPY002
                _timed(whole, side, update, timesteps={"num_env_steps_sampled_lifetime": steps})
            if not seed:  # The warm-up.
                before[:], whole[:], passes[:] = [0.0, 0.0], [0.0, 0.0], [0.0]
        _timed(before, 1, learners[1]._epviz_recorder.settle, True)
        if not any(Path(folder).rglob("*.epv")):
            raise RuntimeError("The Learner has written nothing.")
    np.testing.assert_equal(*(each.module.get_state() for each in learners))
    return whole[0] / pairs * 1e3, (before[1] - before[0]) / whole[0], passes[0] / whole[0]


def _timed(sums: list[float], side: int, work: Any, *args: Any, **kwargs: Any) -> Any:
    start = time.process_time()
    result = work(*args, **kwargs)
    sums[side] += time.process_time() - start
    return result


def bytes_of(name: str) -> tuple[float, float]:
    """The payload's bytes and the capture's, for each env step. An env is cut every 200 steps."""
    env_config, envs, _ = BYTES[name]
    config = config_of(Noise, envs, **env_config)
    model = {"fcnet_hiddens": [8], "conv_filters": [[2, 8, 8]], "head_fcnet_hiddens": []}
    config.rl_module(model_config=model)
    if env_config.get("images"):
        config.env_runners(env_to_module_connector=lambda *_: _as_floats())
    with tempfile.TemporaryDirectory() as folder:
        runner = MultiAgentEnvRunner(epviz.rllib.capture(config, folder))
        samples = (runner.sample(num_timesteps=200 * envs) for _ in range(2 if envs > 1 else 5))
        steps = sum(len(chunk) for chunks in samples for chunk in chunks)
        payload = sum(env.unwrapped.payload for env in runner.env.unwrapped.envs)
        runner.stop()
        if sum(map(len, epviz.load(folder))) != steps:
            raise RuntimeError(f"The capture lacks some of the {steps} steps.")
        size = sum(file.stat().st_size for file in Path(folder).rglob("*.epv"))
    return payload / steps, size / steps


def _as_floats() -> Any:
    """A connector that gives the model floats, and leaves the episodes' images as they are."""
    from ray.rllib.connectors.connector_v2 import ConnectorV2

    class AsFloats(ConnectorV2):  # type: ignore[misc]
        def __call__(self, *, batch: Any, episodes: Any, **kwargs: Any) -> Any:
            for own in self.single_agent_episode_iterator(episodes):
                self.add_batch_item(batch, "obs", np.float32(own.get_observations(-1)), own)
            return batch

    return AsFloats()


def measured(tree: Path, part: str) -> dict[str, Any]:
    """The figures of a part's cases, from a process that runs the epviz of a source tree."""
    command = [sys.executable, "-P", __file__, "--child", part]
    env = os.environ | {"PYTHONPATH": str(tree), "RAY_ENABLE_AUTO_CONNECT": "0"}
    done = subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True)
    return dict(json.loads(done.stdout.splitlines()[-1]))


def time_row(name: str, theirs: list[float], ours: list[float]) -> str:
    sampling, learning, added = ours
    share = added * sampling / (sampling + learning)
    figures = f"{sampling:.0f} ms | {learning:.0f} ms | {theirs[2]:.1%} | {added:.1%} | {share:.1%}"
    return f"| {name} | {figures}{', missed' * (share > TIME_BUDGET)} |"


def bytes_row(name: str, theirs: list[float], ours: list[float]) -> str:
    ratio, budget = ours[1] / ours[0], BYTES[name][2]
    figures = f"{ours[0]:,.0f} | {theirs[1] / theirs[0]:.2f}x | {ratio:.2f}x | {budget}x"
    return f"| {name} | {figures}{', missed' * (ratio > budget)} |"


def learner_row(name: str, _: None, ours: list[float]) -> str:
    update, added, forward = ours
    missed = ", missed" * (added > LEARNER_BUDGET)
    return f"| {name} | {update:,.0f} ms | {added:.1%}{missed} | {forward:.1%} |"


PARTS: dict[str, tuple[Any, ...]] = {
    "time": (
        *(TIMES, time_of, time_row),
        "| Case | Sampling | Learning | Release adds to sampling | epviz adds | Of training |",
    ),
    "bytes": (
        *(BYTES, bytes_of, bytes_row),
        "| Case | Payload, bytes a step | Release | epviz | Budget |",
    ),
    "learner": (
        *(LEARNERS, learner_of, learner_row),
        "| Case | An update | epviz adds | Its forward pass |",
    ),
}


def main() -> None:
    if sys.argv[1:2] == ["--child"]:
        torch.set_num_threads(1)  # As in a remote runner.
        cases, measure, *_ = PARTS[sys.argv[2]]
        print(json.dumps({name: measure(name) for name in cases}))
        return
    with tempfile.TemporaryDirectory() as release:
        archive = Path(release, "release.zip")
        subprocess.run(["git", "archive", "-o", archive, RELEASE, "epviz"], cwd=ROOT, check=True)
        shutil.unpack_archive(archive, release)
        for part in sys.argv[1:] or PARTS:
            cases, _, row, heading = PARTS[part]
            # The release does not see the Learner.
            theirs = dict.fromkeys(cases) if part == "learner" else measured(Path(release), part)
            ours = measured(ROOT, part)
            print(heading, "|---" + "|--:" * (heading.count("|") - 2) + "|", sep="\n")
            print(*(row(name, theirs[name], ours[name]) for name in cases), sep="\n", end="\n\n")


if __name__ == "__main__":
    main()
