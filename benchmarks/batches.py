"""Train batches beside RLlib's learner pipeline and collector: `python -m benchmarks.batches`."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.learner import AddNextObservationsFromEpisodesToTrainBatch
from ray.rllib.connectors.learner.frame_stacking import FrameStackingLearner
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.evaluation.collectors.agent_collector import AgentCollector
from ray.rllib.policy.view_requirement import ViewRequirement as RLlibView
from ray.rllib.utils.postprocessing.value_predictions import compute_value_targets

import epviz
from benchmarks.measure import Result, Side, compare, report
from epviz import ViewRequirement, train_batch
from epviz.engine.chunks import as_lists

GAE = {"gamma": 0.99, "lambda_": 0.95}
AGENTS = range(4)  # Small ints, because RLlib orders agents as a set does.
ACTIONS = gym.spaces.Discrete(9)


def episodes_of(count: int, steps: int, space: gym.spaces.Box) -> list[Any]:
    rng = np.random.default_rng(0)

    def frames() -> Any:
        return (255 * rng.random((steps + 1, *space.shape), np.float32)).astype(space.dtype)

    return [
        epviz.MultiAgentEpisode.from_arrays(
            {agent: frames() for agent in AGENTS},
            {agent: rng.integers(9, size=steps) for agent in AGENTS},
            {agent: rng.random(steps) for agent in AGENTS},
            terminateds=True,
            observation_space=dict.fromkeys(AGENTS, space),
            agent_module_ids=dict.fromkeys(AGENTS, "p"),
        )
        for _ in range(count)
    ]


def learner_case(name: str, budget: float | None, frames: int, new_obs: bool) -> Result:
    # RLlib stacks frames only if they have one channel, so the 16 floats are 4 x 4 x 1.
    space = gym.spaces.Box(0, 255, (4, 4, 1) if frames else (16,), np.float32)
    ours = episodes_of(64, 500, space)
    theirs = epviz.to_rllib(ours)
    pieces = [FrameStackingLearner(num_frames=frames, multi_agent=True)] if frames else []
    pieces += [AddNextObservationsFromEpisodesToTrainBatch()] if new_obs else []
    config = PPOConfig().multi_agent(policies={"p"}).learners(learner_connector=lambda *_: pieces)
    pipeline = config.build_learner_connector(
        *(gym.spaces.Dict(dict.fromkeys(AGENTS, part)) for part in (space, ACTIONS))
    )
    spec = RLModuleSpec(TorchRLModule, space, ACTIONS, model_config={})
    module = MultiRLModuleSpec(rl_module_specs={"p": spec}).build()
    views = {"obs": ViewRequirement(shift=f"{1 - frames}:0", fill=0)} if frames else None
    skip = [] if new_obs else ["next_observations"]

    def comparable(batch: dict[str, Any]) -> dict[str, Any]:
        columns = {key: column.numpy() for key, column in batch["p"].items()}
        if columns["obs"].ndim == 5:  # Our frames are on the second axis, RLlib's on the last.
            columns["obs"] = np.moveaxis(columns["obs"][..., 0], 1, -1)
        return columns

    peer = Side(lambda _: pipeline(rl_module=module, episodes=theirs))
    mine = Side(lambda _: train_batch(ours, views, device="cpu", skip=skip))
    return compare(name, budget, peer, mine, comparable)


def collector_case(steps: int = 10_000) -> Result:
    frames = np.random.default_rng(0).random((steps + 1, 16), np.float32)
    views = {"obs": RLlibView(shift="-3:0")}
    episode = epviz.MultiAgentEpisode.from_arrays(
        {0: frames}, {0: np.zeros(steps, int)}, {0: np.zeros(steps)}, terminateds=True
    )

    def filled() -> Any:
        collector = AgentCollector(views)
        collector.add_init_obs(0, 0, 0, frames[0])
        for t in range(1, steps + 1):
            step = {"new_obs": frames[t], "actions": 0, "rewards": 0.0, "truncateds": False}
            collector.add_action_reward_next_obs({**step, "terminateds": t == steps})
        return collector

    peer = Side(lambda collector: collector.build_for_training(views)["obs"], filled)
    mine = Side(lambda _: train_batch(episode, views)["default_policy"]["obs"])
    return compare(
        'A `"-3:0"` view over 10,000 steps, against `build_for_training`', 40, peer, mine
    )


def advantages_case(name: str, budget: float | None, count: int, steps: int, lists: bool) -> Result:
    """RLlib gets its columns ready made. epviz reads them from new chunks in every round."""
    space = gym.spaces.Box(0, 255, (16,), np.float32)
    episodes = episodes_of(count, steps, space)
    batch = train_batch(episodes)["p"]
    columns = [
        batch["obs"][:, 0] / 255,
        batch["rewards"],
        batch["terminateds"],
        batch["truncateds"],
    ]

    def fresh() -> list[Any]:
        return list(map(as_lists if lists else copy.copy, episodes))

    def ours(chunks: list[Any]) -> Any:
        each = (epviz.advantages(c, lambda obs: obs[:, 0] / 255, **GAE) for c in chunks)
        return np.concatenate([found for agents in each for found in agents.values()])

    peer = Side(lambda _: compute_value_targets(*columns, **GAE) - columns[0])
    close = partial(np.testing.assert_allclose, atol=1e-4)
    return compare(name, budget, peer, Side(ours, fresh), same=close)


def advantages_results() -> Iterator[Result]:
    name = "`advantages` of 64 chunks x 500 steps x 4 agents, against `compute_value_targets`"
    yield advantages_case(name, 10, 64, 500, lists=False)
    yield advantages_case("The same 128,000 rows in one chunk", 10, 1, 32_000, lists=False)
    yield advantages_case("The 64 chunks as lists, before `to_numpy`", 10, 64, 500, lists=True)


def results() -> Iterator[Result]:
    name = "`train_batch` of 64 episodes x 500 steps x 4 agents, against the learner pipeline"
    yield learner_case(name, 20, frames=0, new_obs=False)
    yield learner_case("The same with `new_obs` on both sides", None, frames=0, new_obs=True)
    yield learner_case("The same with 4 stacked frames", 12, frames=4, new_obs=False)
    yield collector_case()
    yield from advantages_results()


if __name__ == "__main__":
    torch.set_num_threads(1)
    report("RLlib", results())
