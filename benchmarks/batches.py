"""Batches and advantages beside RLlib's and TorchRL's: `python -m benchmarks.batches [PART]`.

Each timed call is the first on episodes that were just made, and has the default arguments.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import starmap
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
from tensordict import TensorDict
from torchrl.objectives.value import GAE

import epviz
from benchmarks.measure import Result, Side, compare, report
from epviz import ViewRequirement, train_batch
from epviz.views.advantages import gae

GAMMA, LAMBDA = 0.99, 0.95
AGENTS = range(4)  # Small ints, because RLlib orders agents as a set does.
ACTIONS = gym.spaces.Discrete(9)
ARRAYS, CONTINUED, LISTS = KINDS = "arrays", "continuation chunks", "lists"
EARLIER, LOOKBACK = 20, 3  # The steps before a continuation chunk, and those that it keeps.
ROUNDS = {ARRAYS: 11, CONTINUED: 11, LISTS: 3}  # Making lists takes far longer than the work.
CLOSE = partial(np.testing.assert_allclose, atol=1e-4)


def episodes_of(
    kind: str, shape: tuple[int, ...] = (16,), count: int = 64, steps: int = 500
) -> list[Any]:
    """New episodes, with the same values at each call. Continuation chunks end in a cut."""
    rng = np.random.default_rng(0)
    steps += EARLIER * (kind == CONTINUED)
    settings: dict[str, Any] = {
        "observation_space": dict.fromkeys(AGENTS, gym.spaces.Box(0, 1, shape, np.float32)),
        "agent_module_ids": dict.fromkeys(AGENTS, "p"),
    }

    def episode() -> Any:
        seen = rng.random((len(AGENTS), steps + 1, *shape), np.float32)
        acted, paid = rng.integers(9, size=(len(AGENTS), steps)), rng.random((len(AGENTS), steps))
        if kind == LISTS:
            return stepped(epviz.MultiAgentEpisode(**settings), seen, acted, paid)
        whole = epviz.MultiAgentEpisode.from_arrays(
            *map(by_agent, (seen, acted, paid)), terminateds=kind == ARRAYS, **settings
        )
        return whole.split([EARLIER], LOOKBACK)[1] if kind == CONTINUED else whole

    return [episode() for _ in range(count)]


def stepped(episode: Any, seen: Any, acted: Any, paid: Any) -> Any:
    """The episode after one step at a time, which is how `record` fills it."""
    episode.add_env_reset(observations=by_agent(seen[:, 0]))
    for t, parts in enumerate(zip(acted.T.tolist(), paid.T.tolist(), strict=True), 1):
        ends = {"__all__": t == paid.shape[1]}
        episode.add_env_step(by_agent(seen[:, t]), *map(by_agent, parts), terminateds=ends)
    return episode


def by_agent(values: Any) -> dict[int, Any]:
    return dict(enumerate(values))


def lives_in(episodes: list[Any]) -> list[Any]:
    return [life for episode in episodes for life in episode.agent_episodes.values()]


def learner_case(kind: str, frames: int, new_obs: bool = False) -> Result:
    """`train_batch` always builds `new_obs`. RLlib's default pipeline needs a piece for that."""
    # RLlib stacks frames only if they have one channel, so the 16 floats are 4 x 4 x 1.
    space = gym.spaces.Box(0, 1, (4, 4, 1) if frames else (16,), np.float32)
    pieces = [FrameStackingLearner(num_frames=frames, multi_agent=True)] if frames else []
    pieces += [AddNextObservationsFromEpisodesToTrainBatch()] if new_obs else []
    config = PPOConfig().multi_agent(policies={"p"}).learners(learner_connector=lambda *_: pieces)
    pipeline = config.build_learner_connector(
        *(gym.spaces.Dict(dict.fromkeys(AGENTS, part)) for part in (space, ACTIONS))
    )
    spec = RLModuleSpec(TorchRLModule, space, ACTIONS, model_config={})
    module = MultiRLModuleSpec(rl_module_specs={"p": spec}).build()
    views = {"obs": ViewRequirement(shift=f"{1 - frames}:0", fill=0)} if frames else None

    def comparable(batch: dict[str, Any]) -> dict[str, Any]:
        columns = {k: np.asarray(v) for k, v in batch["p"].items() if new_obs or k != "new_obs"}
        if columns["obs"].ndim == 5:  # Our frames are on the second axis, RLlib's on the last.
            columns["obs"] = np.moveaxis(columns["obs"][..., 0], 1, -1)
        return columns

    def theirs(episodes: list[Any]) -> Any:
        if frames and kind == LISTS:  # RLlib's frame stacking fails on lists.
            episodes = [episode.to_numpy() for episode in episodes]
        return pipeline(rl_module=module, episodes=episodes)

    fresh = partial(episodes_of, kind, space.shape)
    peer = Side(theirs, lambda: epviz.to_rllib(fresh()))
    mine = Side(lambda episodes: train_batch(episodes, views), fresh)
    name = kind.capitalize() + (f", with {frames} stacked frames" if frames else "")
    if new_obs:
        name += ", with `new_obs` from RLlib too"
    budget = None if new_obs else 12 if frames else 20
    return compare(name, budget, peer, mine, comparable, rounds=ROUNDS[kind])


def collector_case(steps: int = 10_000) -> Result:
    frames = np.random.default_rng(0).random((steps + 1, 16), np.float32)
    views = {"obs": RLlibView(shift="-3:0")}

    def episode() -> Any:
        return epviz.MultiAgentEpisode.from_arrays(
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
    mine = Side(lambda fresh: train_batch(fresh, views)["default_policy"]["obs"], episode)
    name = 'A `"-3:0"` view over 10,000 steps, against `build_for_training`'
    return compare(name, 40, peer, mine, rounds=ROUNDS[ARRAYS])


def value_of(observations: Any) -> Any:
    """Stands in for a network, and costs next to nothing."""
    return observations[..., 0] / 2


def our_advantages(chunks: list[Any]) -> list[Any]:
    each = (epviz.advantages(chunk, value_of, gamma=GAMMA, lambda_=LAMBDA) for chunk in chunks)
    return [found for agents in each for found in agents.values()]


def columns_of(kind: str, count: int, steps: int) -> dict[str, Any]:
    """What the peers of `advantages` get ready made, with a row for each agent of each chunk."""
    batch = train_batch(episodes_of(ARRAYS if kind == LISTS else kind, count=count, steps=steps))
    columns = {key: part.reshape(-1, steps, *part.shape[1:]) for key, part in batch["p"].items()}
    values = {"values": value_of(columns["obs"]), "next_values": value_of(columns["new_obs"])}
    return values | {key: columns[key] for key in ("rewards", "terminateds")}


def value_targets(kind: str, count: int, steps: int) -> Side:
    cut = kind == CONTINUED

    def prepare() -> list[Any]:
        """After a cut, RLlib bootstraps from one more row, which is marked as terminated."""
        ready, rows = columns_of(kind, count, steps), np.arange(steps + cut)
        values = np.hstack([ready["values"], ready["next_values"][:, -1:]])[:, rows]
        rewards = np.pad(ready["rewards"], [(0, 0), (0, int(cut))])
        flags = (np.tile(rows == at, len(values)) for at in (rows[-1], steps - 1 if cut else -1))
        return [values.ravel(), rewards.ravel(), *flags]

    def run(columns: list[Any]) -> Any:
        targets = compute_value_targets(*columns, gamma=GAMMA, lambda_=LAMBDA)
        return (targets - columns[0]).reshape(-1, steps + cut)[:, :steps]

    return Side(run, prepare)


def torchrl_gae(kind: str, count: int, steps: int) -> Side:
    estimator = GAE(gamma=GAMMA, lmbda=LAMBDA, value_network=None)

    def prepare() -> TensorDict:
        ready = {k: torch.tensor(v[..., None]) for k, v in columns_of(kind, count, steps).items()}
        after = {"reward": ready["rewards"], "state_value": ready["next_values"]}
        after |= dict.fromkeys(("terminated", "done"), ready["terminateds"])
        entries = {"state_value": ready["values"], "next": after}
        return TensorDict(entries, [count * len(AGENTS), steps])

    return Side(lambda data: estimator(data)["advantage"][..., 0].numpy(), prepare)


def advantages_beside(title: str, peer: Callable[..., Side], budget: float | None) -> None:
    def case(kind: str, count: int = 64, steps: int = 500) -> Result:
        name = f"{count} x {steps:,} steps, {kind}"
        ours = Side(our_advantages, partial(episodes_of, kind, count=count, steps=steps))
        return compare(name, budget, peer(kind, count, steps), ours, np.array, CLOSE, ROUNDS[kind])

    report(title, starmap(case, [(ARRAYS, 1, 32_000), *zip(KINDS)]))


def batches() -> None:
    def results() -> Iterator[Result]:
        yield from (learner_case(kind, frames) for frames in (0, 4) for kind in KINDS)
        yield learner_case(ARRAYS, 0, new_obs=True)
        yield collector_case()

    report("RLlib", results())


def profile() -> None:
    """Parts of the calls that miss their budgets, each timed alone beside the whole call."""

    def observations(kind: str) -> list[Any]:
        return [life.get_observations() for life in lives_in(episodes_of(kind))]

    def ready() -> Any:
        columns = columns_of(ARRAYS, 64, 500)
        return zip(columns["rewards"], columns["values"], strict=True)

    def each(function: Callable[[Any], Any], prepare: Callable[[], Any]) -> Side:
        return Side(lambda items: list(map(function, items)), prepare)

    def row(call: str, kind: str, name: str, part: Side) -> None:
        whole = Side(calls[call], partial(episodes_of, kind))
        timed = compare(name, None, whole, part, lambda _: (), rounds=ROUNDS[kind])
        times = f"{timed.peer:.3g} ms | {timed.ours:.3g} ms | {1 / timed.ratio:.0%}"
        print(f"| `{call}`, {kind} | {name} | {times} |", flush=True)

    calls: dict[str, Any] = {"train_batch": train_batch, "advantages": our_advantages}
    arrays, short = partial(observations, ARRAYS), partial(episodes_of, ARRAYS, steps=1)
    twice = Side(lambda parts: [np.concatenate(parts) for _ in range(2)], arrays)
    print("\n| Call | Part | The call | The part alone | Share |\n|---|---|--:|--:|--:|")
    for call, function in calls.items():
        row(call, ARRAYS, "The same call on chunks of 1 step", Side(function, short))
        if function is train_batch:
            row(call, ARRAYS, "Two `np.concatenate`s of the observations", twice)
        else:
            row(call, ARRAYS, "The arithmetic", each(lambda x: gae(*x, GAMMA, LAMBDA), ready))
        stacking = each(np.array, partial(observations, LISTS))
        row(call, LISTS, "`np.array` of each agent's observations", stacking)


PARTS: dict[str, Callable[[], None]] = {
    "batches": batches,
    "advantages": partial(advantages_beside, "`compute_value_targets`", value_targets, 10),
    "torchrl": partial(advantages_beside, "TorchRL's `GAE`", torchrl_gae, None),
    "profile": profile,
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
