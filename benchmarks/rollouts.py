"""`from_rollout` beside TorchRL's `split_trajectories`: `python -m benchmarks.rollouts`."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.collectors.utils import split_trajectories

import epviz
from benchmarks.measure import Result, Side, compare, report


def batch_of(steps: int, envs: int, length: int, agents: int | None) -> TensorDict:
    """A collector's batch whose episodes are `length` steps long on average."""
    torch.manual_seed(0)
    axes = (envs, steps) if agents is None else (envs, steps, agents)
    done = torch.rand(envs, steps, 1) < 1 / length
    opens = done[..., 0].roll(1, 1)
    opens[:, 0] = True
    seen = torch.rand(*axes, 16)
    led_to = seen.roll(-1, 1)
    led_to[done[..., 0]] += 1
    after = {"observation": led_to, "reward": torch.rand(*axes, 1), "done": done}
    entries = {
        "observation": seen,
        "action": torch.randint(9, axes),
        "next": after,
        "collector": {"traj_ids": opens.flatten().cumsum(0).reshape(envs, steps)},
    }
    return TensorDict(entries, [envs, steps])


def case(steps: int, envs: int, length: int, agents: int | None = None) -> Result:
    fresh = partial(batch_of, steps, envs, length, agents)

    def ours(batch: TensorDict) -> list[Any]:
        rows = batch.permute(1, 0)
        return epviz.from_rollout(
            rows["observation"],
            rows["action"],
            rows["next", "reward"],
            rows["next", "done"],
            None,
            autoreset="same-step",
            next_observations=rows["next", "observation"],
            agents=agents,
        )

    def returns(result: Any) -> Any:
        if isinstance(result, list):
            return np.array([episode.get_return() for episode in result])
        return result["next", "reward"].flatten(1).sum(1).numpy()

    episodes = int(fresh()["collector", "traj_ids"].max())
    name = f"{steps:,} rows x {envs} envs{f' x {agents} agents' if agents else ''}"
    return compare(
        f"{name}, {episodes:,} episodes",
        None,
        Side(partial(split_trajectories, prefix="collector"), fresh),
        Side(ours, fresh),
        returns,
        lambda theirs, own: np.testing.assert_allclose(theirs, own, rtol=1e-4),
        rounds=7,
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    sizes = (2048, 64, 500), (2048, 64, 20), (512, 64, 100, 4)
    report("`split_trajectories`", (case(*size) for size in sizes))
