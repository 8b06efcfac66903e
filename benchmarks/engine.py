"""The episode engine beside RLlib's. Run with `python -m benchmarks.engine [GROUP ...]`."""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode as RLlibEpisode

from benchmarks.measure import Result, Side, compare, kept_megabytes, report
from epviz import MultiAgentEpisode, concat, diff, save, train_batch

KINDS = (RLlibEpisode, MultiAgentEpisode)
STORAGE = {"numpy": True, "lists": False}
ROUNDS, LONG_ROUNDS = 11, 3  # The second is for work that takes up to seconds.
Script = tuple[dict[str, Any], list[dict[str, Any]]]


def script(steps: int, agents: int, in_turns: bool = False) -> Script:
    """A reset and the arguments of each step. Observations are 16 floats."""
    rng = np.random.default_rng(0)
    ids = [f"agent_{index}" for index in range(agents)]

    def observe(t: int) -> dict[str, Any]:
        return {a: rng.random(16, np.float32) for a in ([ids[t % agents]] if in_turns else ids)}

    reset = seen = observe(0)
    calls = []
    for t in range(steps):
        acting, seen = list(seen), observe(t + 1)
        call = {
            "observations": seen,
            "actions": {agent: int(rng.integers(9)) for agent in acting},
            "rewards": {agent: float(rng.random()) for agent in acting},
        }
        call["extra_model_outputs"] = {a: {"logp": float(rng.random())} for a in acting}
        calls.append(call)
    return reset, calls


def newcomers(steps: int) -> Script:
    """Five agents are alive. Every fifth step the oldest ends, and one with a new id joins."""
    rng = np.random.default_rng(0)
    alive = [f"agent_{index}" for index in range(5)]
    reset, calls = {agent: rng.random(16, np.float32) for agent in alive}, []
    for t in range(1, steps + 1):
        call: dict[str, Any] = {"actions": dict.fromkeys(alive, 1)}
        call["rewards"], seen = dict.fromkeys(alive, 0.5), alive
        if t % 5 == 0:
            seen, call["terminateds"] = [*alive, f"agent_{4 + t // 5}"], {alive[0]: True}
            alive = seen[1:]
        calls.append({"observations": {a: rng.random(16, np.float32) for a in seen}, **call})
    return reset, calls


def record(kind: Any, played: Script, as_numpy: bool = True) -> Any:
    episode = kind("episode")
    episode.add_env_reset(observations=played[0])
    for call in played[1]:
        episode.add_env_step(**call)
    return episode.to_numpy() if as_numpy else episode


def chunks(kind: Any, played: Script, count: int, as_numpy: bool) -> list[Any]:
    parts = [record(kind, (played[0], []), as_numpy=False)]
    for t, call in enumerate(played[1]):
        if t and t % (len(played[1]) // count) == 0:
            parts.append(parts[-1].cut(1))
        parts[-1].add_env_step(**call)
    return [part.to_numpy() if as_numpy else part for part in parts]


def columns(episode: Any) -> dict[str, Any]:
    return {
        agent: (view.get_observations(), view.get_actions(), view.get_rewards())
        for agent, view in episode.agent_episodes.items()
    }


def continuation(kind: Any, played: Script, as_numpy: bool = True) -> Any:
    """The last 3,000 steps, as a runner records them after a cut."""
    episode = record(kind, (played[0], played[1][:-3000]), as_numpy=False).cut(1)
    for call in played[1][-3000:]:
        episode.add_env_step(**call)
    return episode.to_numpy() if as_numpy else episode


def stacked(by_agent: dict[str, Any]) -> dict[str, Any]:
    return {agent: np.asarray(values) for agent, values in by_agent.items()}


def recording() -> Iterator[Result]:
    turns = script(1500, 100, in_turns=True)
    for name, budget, make, played in (
        ("Record 3,000 steps of 4 agents, then `to_numpy`", 3, record, script(3000, 4)),
        ("The same after 10 steps and a cut", 3, continuation, script(3010, 4)),
        ("Record 1,500 steps of 100 agents in turns, then `to_numpy`", 30, record, turns),
    ):
        peer, ours = (Side(partial(make, kind), partial(tuple, played)) for kind in KINDS)
        yield compare(name, budget, peer, ours, read=columns, rounds=ROUNDS)
    peer_mb, our_mb = (kept_megabytes(partial(record, kind, turns)) for kind in KINDS)
    yield Result("The memory that this keeps", peer_mb, our_mb, 2, "MB")


def reading() -> Iterator[Result]:
    """Each round records a new episode, and times the first call on it."""

    def slice_and_read(episode: Any) -> dict[str, Any]:
        views = episode[1000:2000].agent_episodes
        return {agent: view.get_observations() for agent, view in views.items()}

    # After an earlier cut, RLlib's `get_actions` leaves out one action, so results would differ.
    starts = {"": (record, script(3000, 4)), ", after a cut": (continuation, script(6010, 4))}
    for name, budget, read in (
        ("Slice 1,000 of 3,000 steps, read observations", 200, slice_and_read),
        ("`get_actions(slice(0, 3000))`", 50, lambda episode: episode.get_actions(slice(0, 3000))),
        ("`get_observations(-1)`", 2, lambda episode: episode.get_observations(-1)),
    ):
        for storage, start in product(STORAGE, starts):
            make, played = starts[start]
            peer, ours = (Side(read, partial(make, k, played, STORAGE[storage])) for k in KINDS)
            title = f"{name} ({storage}{start})"
            yield compare(title, budget, peer, ours, read=stacked, rounds=ROUNDS)


def joining() -> Iterator[Result]:
    def join_and_read(parts: list[Any]) -> dict[str, Any]:
        for part in parts[1:]:
            parts[0].concat_episode(part)
        return columns(parts[0])

    def arrays(by_agent: dict[str, Any]) -> dict[str, Any]:
        return {agent: [np.asarray(c) for c in found] for agent, found in by_agent.items()}

    played = script(3000, 4)
    for storage, as_numpy in STORAGE.items():
        peer, ours = (Side(join_and_read, partial(chunks, k, played, 60, as_numpy)) for k in KINDS)
        name = f"`concat_episode` over 60 chunks of 50 steps, then read ({storage})"
        yield compare(name, 3, peer, ours, read=arrays, rounds=ROUNDS)


def polling() -> Iterator[Result]:
    def play(kind: Any, read: Any, played: Script) -> list[Any]:
        episode, found = record(kind, (played[0], []), as_numpy=False), []
        for call in played[1]:
            episode.add_env_step(**call)
            found.append(read(episode))
        return found

    reads = {
        "`get_return()`": lambda episode: episode.get_return(),
        "the time map's last entry": lambda episode: episode.env_t_to_agent_t["agent_0"].get(-1),
    }
    for (name, read), steps in product(reads.items(), (1000, 10_000)):
        played = partial(tuple, script(steps, 4))
        peer, ours = (Side(partial(play, kind, read), played) for kind in KINDS)
        title = f"Record {steps:,} steps of 4 agents, and read {name} after each"
        yield compare(title, 1, peer, ours, read=partial(np.round, decimals=4), rounds=LONG_ROUNDS)


def growth(folder: Path) -> Iterator[Result]:
    """With ever new agents, 10,000 steps beside ten times 1,000. A ratio of 1 is linear."""

    def cut(played: Script) -> list[Any]:
        return chunks(MultiAgentEpisode, played, len(played[1]) // 100, as_numpy=False)

    def whole(played: Script) -> Any:
        return record(MultiAgentEpisode, played, as_numpy=False)

    def slices(episode: Any) -> list[Any]:
        return [episode[start : start + 100] for start in range(0, len(episode), 100)]

    def polled(played: Script) -> list[Any]:
        episode, found = whole((played[0], [])), []
        for call in played[1]:
            episode.add_env_step(**call)
            found.append(episode.get_return())
        return found

    def stored(played: Script) -> list[Any]:
        """Each chunk has the spaces of its own agents only, as if it was saved when it came."""
        parts = cut(played)
        for part in parts:
            part.action_space = spaces.Dict(dict.fromkeys(part.agent_ids, spaces.Discrete(2)))
        return parts

    def paired(played: Script) -> tuple[Any, list[Any]]:
        episode = whole(played)
        return episode, slices(episode)

    def megabytes(parts: list[Any]) -> float:
        save(parts, folder / "chunks.epv")
        return (folder / "chunks.epv").stat().st_size / 1e6

    def each(work: Any, inputs: list[Any]) -> list[Any]:
        return list(map(work, inputs))

    runs = [newcomers(1000)] * 10, [newcomers(10_000)]
    for name, prepare, work in (
        ("Record", tuple, whole),
        ("Record, and cut every 100 steps", tuple, cut),
        ("Record, and read `get_return()` after each step", tuple, polled),
        ("Build a train batch", whole, train_batch),
        ("Slice into chunks of 100 steps", whole, slices),
        ("Concat those chunks", cut, concat),
        ("Concat them when each has its own spaces", stored, concat),
        ("Diff them against the whole", paired, lambda pair: diff(*pair)),
        ("Save those chunks", cut, megabytes),
    ):
        small, large = (Side(partial(each, work), partial(each, prepare, run)) for run in runs)
        yield compare(name, 0.7, small, large, read=lambda _: 0, rounds=LONG_ROUNDS)
    small_mb, large_mb = (sum(each(megabytes, each(cut, run))) for run in runs)
    yield Result("The size of that file", small_mb, large_mb, 0.7, "MB")
    small_mb, large_mb = (kept_megabytes(partial(each, cut, run)) for run in runs)
    yield Result("The memory that the chunks keep", small_mb, large_mb, 0.7, "MB")


def main(asked: list[str]) -> None:
    groups = {group.__name__: group for group in (recording, reading, joining, polling)}
    if unknown := set(asked) - {*groups, "growth"}:
        sys.exit(f"Expected some of {', '.join(groups)} and growth, got {', '.join(unknown)}.")
    if chosen := [group for name, group in groups.items() if name in asked or not asked]:
        report("RLlib", (result for group in chosen for result in group()))
    if "growth" in asked or not asked:
        print("\nFive agents alive at a time, with ever new ids, for 10,000 steps:\n")
        with tempfile.TemporaryDirectory() as scratch:
            report("10 x 1,000 steps", growth(Path(scratch)), "10,000 steps")


if __name__ == "__main__":
    main(sys.argv[1:])
