"""Stacking image frames on the GPU, against stacking on the host and copying the batch there.

Run it with `python -m benchmarks.cuda`. `--device cpu` runs the same code without a GPU.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import tree

from benchmarks.measure import ROUNDS, Result, report
from epviz import MultiAgentEpisode, ViewRequirement, input_dict, train_batch
from epviz.engine.leaves import resolve_device

AGENTS, EPISODES, STEPS, IMAGE = range(2), 8, 128, (84, 84, 3)
VIEWS = {"obs": ViewRequirement(shift="-3:0")}


def host_episodes() -> list[MultiAgentEpisode]:
    rng = np.random.default_rng(0)
    return [
        MultiAgentEpisode.from_arrays(
            {
                agent: rng.integers(256, size=(STEPS + 1, *IMAGE), dtype=np.uint8)
                for agent in AGENTS
            },
            {agent: rng.integers(9, size=STEPS) for agent in AGENTS},
            {agent: rng.random(STEPS) for agent in AGENTS},
            terminateds=True,
        )
        for _ in range(EPISODES)
    ]


def compare(name: str, device: Any, host: Callable[[], Any], there: Callable[[], Any]) -> Result:
    """Median wall milliseconds until the device is idle, after a warm-up with equal results."""

    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    if not all(tree.flatten(tree.map_structure(torch.equal, host(), there()))):
        raise AssertionError(f"{name}: the two sides give different results.")
    times: list[list[float]] = [[], []]
    for _ in range(ROUNDS):
        for side, taken in zip((host, there), times, strict=True):
            start = now()
            side()
            taken.append((now() - start) * 1e3)
    return Result(name, statistics.median(times[0]), statistics.median(times[1]), None)


def results(device: Any) -> Iterator[Result]:
    on_host, on_device = host_episodes(), [episode.to(device) for episode in host_episodes()]

    def batch(episodes: list[MultiAgentEpisode]) -> Any:
        return dict(train_batch(episodes, VIEWS, device=device, skip=["next_observations"]))

    def uploaded() -> Any:
        return batch([episode[:].to(device) for episode in on_host])

    def act(episode: MultiAgentEpisode) -> Any:
        stacks = (input_dict(episode, VIEWS, agent_id=0, env_t=t)["obs"] for t in range(STEPS))
        return [torch.as_tensor(stack, device=device) for stack in stacks]

    name = f"`train_batch` of {EPISODES * len(AGENTS) * STEPS} rows of 4 frames of {IMAGE} bytes"
    yield compare(name, device, lambda: batch(on_host), lambda: batch(on_device))
    yield compare("The same, with the frames' upload", device, lambda: batch(on_host), uploaded)
    yield compare(
        f"{STEPS} input dicts", device, lambda: act(on_host[0]), lambda: act(on_device[0])
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="cuda, cuda:N or cpu")
    try:
        device = resolve_device(parser.parse_args().device)
    except ValueError as error:
        parser.exit(1, f"{error}\nTo try the code without a GPU, pass `--device cpu`.\n")
    if device.type not in ("cuda", "cpu"):
        parser.error(f"Expected a CUDA device or cpu, got {device}.")
    is_gpu = device.type == "cuda"
    print(torch.cuda.get_device_name(device) if is_gpu else "CPU: this says nothing about a GPU")
    report("Built on the host, then copied", results(device))


if __name__ == "__main__":
    main()
