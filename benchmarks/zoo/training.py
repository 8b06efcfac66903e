"""Training with RLlib's runners and Learner in one process, and checking the capture's prefixes."""

from __future__ import annotations

import json
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.utils.replay_buffers.episode_replay_buffer import EpisodeReplayBuffer
from ray.tune.registry import register_env

import epviz
import epviz.rllib

BATCH = 200  # Env steps for each update.


@dataclass(frozen=True)
class Case:
    """A run. `codes` are the findings that would name its bug, and a healthy run has none."""

    name: str
    env: str
    story: str
    config: Callable[[], AlgorithmConfig]
    codes: tuple[str, ...] = ()
    steps: int = 1600
    runners: int = 1


def on(config: AlgorithmConfig, make: Callable[[], Any], **model: Any) -> AlgorithmConfig:
    """Sets the env, and a tiny net."""
    register_env("zoo", lambda _: make())
    config.environment("zoo", disable_env_checking=True).env_runners(num_env_runners=0)
    return config.rl_module(model_config={"fcnet_hiddens": [32], **model})


def ppo(make: Callable[[], Any], **model: Any) -> AlgorithmConfig:
    return on(PPOConfig(), make, **model).training(lr=1e-3, num_epochs=3, minibatch_size=100)


def each_its_own(make: Callable[[], Any], **model: Any) -> AlgorithmConfig:
    """PPO with a module for each agent."""
    return ppo(make, **model).multi_agent(
        policies=set(make().possible_agents), policy_mapping_fn=lambda agent, *_, **__: agent
    )


def shared(make: Callable[[], Any], **model: Any) -> AlgorithmConfig:
    """PPO with one module for all agents."""
    return ppo(make, **model).multi_agent(
        policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared"
    )


def iterations(config: AlgorithmConfig, count: int) -> Iterator[None]:
    """What an algorithm's `training_step` does, with `count` runners and no cluster."""
    kind = MultiAgentEnvRunner if config.is_multi_agent else SingleAgentEnvRunner
    runners = [kind(config=config, worker_index=index + 1) for index in range(count)]
    learner = config.build_learner(spaces=runners[0].get_spaces())
    replay, sampled = EpisodeReplayBuffer(50_000), 0
    try:
        while True:
            state = learner.get_state(components="rl_module", inference_only=True)
            chunks = []
            for runner in runners:
                runner.set_state({**state, "num_env_steps_sampled_lifetime": sampled})
                chunks += runner.sample()
            sampled += BATCH
            clock = {"num_env_steps_sampled_lifetime": sampled}
            if isinstance(config, DQNConfig):
                replay.add(chunks)
                for _ in range(10):
                    drawn = replay.sample(32, n_step=1, gamma=config.gamma, sample_episodes=True)
                    learner.update(episodes=drawn, timesteps=clock)
            else:
                learner.update(
                    episodes=chunks,
                    timesteps=clock,
                    num_epochs=config.num_epochs,
                    minibatch_size=config.minibatch_size,
                    shuffle_batch_per_epoch=True,
                )
            yield
    finally:
        for runner in runners:
            runner.stop()


def notes_of(folder: Path) -> Path:
    """Beside the capture, since epviz would take a JSON file in it for offline data."""
    return folder.with_suffix(".json")


def train(case: Case, folder: Path, steps: int, seed: int) -> None:
    """Captures a run, and notes which files there were after each update, and what it raised."""
    notes_of(folder).unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)
    config = case.config().debugging(seed=seed)
    envs = case.runners * config.num_envs_per_env_runner
    config.env_runners(rollout_fragment_length=BATCH // envs)
    epviz.rllib.capture(config, folder)
    run, prefixes, raised = iterations(config, case.runners), {}, None
    for sampled in range(BATCH, steps + 1, BATCH):
        try:
            next(run)
        except Exception as error:
            if not case.codes or not any(folder.rglob("*.epv")):
                raise
            raised = repr(error)[:200]  # Some bugs end the run.
        if sampled + BATCH > steps:
            run.close()
        prefixes[sampled] = [str(file.relative_to(folder)) for file in folder.rglob("*.epv")]
        if raised:
            break
    notes_of(folder).write_text(json.dumps({"prefixes": prefixes, "raised": raised}))


def checked(folder: Path) -> dict[int, list[epviz.Finding]]:
    """The findings after 200, 400, 800, ... env steps, and at the end."""
    prefixes = json.loads(notes_of(folder).read_text())["prefixes"]
    findings = {}
    for updates, (steps, files) in enumerate(prefixes.items(), 1):
        if updates.bit_count() == 1 or updates == len(prefixes):
            with tempfile.TemporaryDirectory() as prefix:
                for file in files:
                    Path(prefix, file).parent.mkdir(exist_ok=True)
                    shutil.copy(folder / file, Path(prefix, file))
                findings[int(steps)] = list(epviz.check(prefix))
    return findings
