"""The episode engine beside RLlib's. Run with `python -m benchmarks.engine`."""

from __future__ import annotations

import copy
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode as RLlibEpisode

from benchmarks.measure import Result, Side, compare, kept_megabytes, report
from epviz import MultiAgentEpisode, concat, diff, save, train_batch

KINDS = (RLlibEpisode, MultiAgentEpisode)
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
        if not in_turns:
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


def recording() -> Iterator[Result]:
    for name, budget, played in (
        ("Record 3,000 steps of 4 agents, then `to_numpy`", 2.5, script(3000, 4)),
        ("Record 1,500 steps of 100 agents in turns, then `to_numpy`", 30, script(1500, 100, True)),
    ):
        sides = [Side(partial(record, kind), partial(tuple, played)) for kind in KINDS]
        yield compare(name, budget, sides[0], sides[1], read=columns)
    peer, ours = (kept_megabytes(partial(record, kind, played)) for kind in KINDS)
    yield Result("The memory that this keeps", peer, ours, 2, "MB")


def reading(as_numpy: bool) -> Iterator[Result]:
    storage = "numpy" if as_numpy else "lists"

    def case(name: str, budget: float, run: Any, episodes: list[Any], calls: int) -> Result:
        peer = Side(run, lambda: episodes[0], max(calls // 100, 1))
        ours = Side(run, lambda: episodes[1], calls)
        return compare(f"{name} ({storage})", budget, peer, ours, read=stacked)

    def stacked(by_agent: dict[str, Any]) -> dict[str, Any]:
        return {agent: np.asarray(values) for agent, values in by_agent.items()}

    def slice_and_read(episode: Any) -> dict[str, Any]:
        views = episode[1000:2000].agent_episodes
        return {agent: view.get_observations() for agent, view in views.items()}

    short, long = ([record(k, script(n, 4), as_numpy) for k in KINDS] for n in (3000, 30_000))
    yield case("Slice 1,000 of 3,000 steps, read observations", 200, slice_and_read, short, 50)
    yield case("The same of 30,000 steps", 200, slice_and_read, long, 50)
    actions = "`get_actions(slice(0, 3000))`"
    yield case(actions, 50, lambda episode: episode.get_actions(slice(0, 3000)), short, 50)
    last = "`get_observations(-1)`"
    yield case(last, 2, lambda episode: episode.get_observations(-1), short, 20_000)


def joining(as_numpy: bool) -> Iterator[Result]:
    def join_and_read(parts: list[Any]) -> dict[str, Any]:
        for part in parts[1:]:
            parts[0].concat_episode(part)
        return columns(parts[0])

    def stacked(by_agent: dict[str, Any]) -> dict[str, Any]:
        return {agent: [np.asarray(c) for c in found] for agent, found in by_agent.items()}

    for count in (60, 240):
        made = [chunks(kind, script(50 * count, 4), count, as_numpy) for kind in KINDS]
        peer, ours = (Side(join_and_read, partial(copy.deepcopy, parts)) for parts in made)
        name = f"`concat_episode` over {count} chunks of 50 steps, then read"
        yield compare(f"{name} ({'numpy' if as_numpy else 'lists'})", 2, peer, ours, stacked)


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
    for name, read in reads.items():
        for steps in (1000, 10_000):
            played = partial(tuple, script(steps, 4))
            peer, ours = (Side(partial(play, kind, read), played) for kind in KINDS)
            title = f"Record {steps:,} steps of 4 agents, and read {name} after each"
            yield compare(title, 1, peer, ours, read=lambda found: np.round(found, 4))


def results() -> Iterator[Result]:
    yield from recording()
    yield from polling()
    for group in (reading, joining):
        for as_numpy in (True, False):
            yield from group(as_numpy)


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
        yield compare(name, 0.7, small, large, read=lambda _: 0)
    small_mb, large_mb = (sum(each(megabytes, each(cut, run))) for run in runs)
    yield Result("The size of that file", small_mb, large_mb, 0.7, "MB")
    small_mb, large_mb = (kept_megabytes(partial(each, cut, run)) for run in runs)
    yield Result("The memory that the chunks keep", small_mb, large_mb, 0.7, "MB")


if __name__ == "__main__":
    report("RLlib", results())
    print("\nFive agents alive at a time, with ever new ids, for 10,000 steps:\n")
    with tempfile.TemporaryDirectory() as scratch:
        report("10 x 1,000 steps", growth(Path(scratch)))
