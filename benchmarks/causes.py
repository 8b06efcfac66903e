"""False alarms and power of the cause-and-effect findings: `python -m benchmarks.causes`.

The games are those of the tests. docs/cause-and-effect.md has the results.
"""

from __future__ import annotations

import argparse
import itertools
from collections import Counter
from typing import Any

import numpy as np

from epviz.checks.causes.effects import CauseMap, map_of
from epviz.checks.causes.sample import Sample
from epviz.checks.causes.suspects import FIXES, suspects_in
from epviz.engine.view import ChunkView
from tests.checks.games import NOISES, SIGHTS, SPACES, play

PAYS = "own", "team", "zero-sum", "one-earns", "dilemma", "physics", "afterglow", "blind"
STEPS = 100, 200, 400, 800, 1600, 4000
GAMES: dict[str, dict[str, Any]] = {
    "Discrete actions": {},
    "Continuous actions": {"actions": "continuous"},
    "Nested actions, images": {"actions": "nested", "sight": "image"},
    "Turn-based": {"turns": True},
    "One agent": {"agents": 1},
    "Four agents": {"agents": 4},
    "A policy that is right 9 times in 10": {"skill": 3.0},
    "Gaussian noise in the reward": {"noise": "gaussian"},
    "Cauchy noise in the reward": {"noise": "cauchy"},
    "Paid 1 time in 5": {"noise": "sparse"},
    "Paid 1 time in 100": {"noise": "rare"},
}


def measured(steps: int, bug: str | None, **game: Any) -> CauseMap:
    sample = Sample()
    for episode in play(steps, bug, **game):
        sample.add([ChunkView(episode)])
    return map_of(sample)


def false_alarms(runs: int) -> None:
    """Each healthy run draws its game at random."""
    rng, counts = np.random.default_rng(0), Counter[str]()
    for seed in range(runs):
        options: dict[str, Any] = {
            "steps": STEPS,
            "pay": PAYS,
            "noise": list(NOISES),
            "actions": list(SPACES),
            "sight": ["vector", "vector", *SIGHTS],
            "agents": (1, 2, 2, 3, 6),
            "turns": (False, False, True),
            "length": (5, 25, 200),
            "skill": (0.0, 0.0, 2.0, 5.0),
        }
        game = {name: values[rng.integers(len(values))] for name, values in options.items()}
        if game["pay"] == "dilemma":
            game["actions"] = "discrete"
        game["steps"] = min(game["steps"], 8000 // game["agents"])
        causes = measured(bug=None, seed=seed, **game)
        if suspects := suspects_in(causes):
            counts["had a finding"] += 1
            print(" ", suspects[0].code, game, flush=True)
        counts["had an agent that was taken for not sampling"] += any(
            gap.name == "NOT_SAMPLED" for gap in causes.gaps.values()
        )
        counts["had an effect on the map that does not exist"] += any(
            effect.stands_out and not _exists(game["pay"], agent == paid, delay, agent == "p0")
            for agent, actor in causes.actors.items()
            for paid, effects in actor.moves.items()
            for delay, effect in enumerate(effects)
        )
    print(f"Of {runs:,} healthy runs, {counts.pop('had a finding', 0)} had a finding.")
    for what, times in counts.items():
        print(f"{times} {what}.")


def _exists(pay: str, is_own: bool, delay: int, is_first: bool) -> bool:
    if pay in ("physics", "afterglow"):
        return is_own and delay > 0
    return delay == 0 and {"own": is_own, "one-earns": is_first, "blind": False}.get(pay, True)


def steps_needed(bug: str, runs: int, game: dict[str, Any]) -> str:
    """The first of `STEPS` at which 9 runs in 10 name the bug, and nothing else."""
    if game.get("agents") == 1 and bug != "late-reward":
        return ""
    for steps in STEPS:
        maps = (measured(steps, bug, seed=seed, **game) for seed in range(runs))
        misses = (m for m in maps if {suspect.code for suspect in suspects_in(m)} != {bug})
        if next(itertools.islice(misses, runs // 10, None), None) is None:
            return f"{steps:,}"
    return "not named"


def power(runs: int) -> None:
    print("| Game |", " | ".join(f"`{bug}`" for bug in FIXES), "|\n|---|--:|--:|--:|")
    for name, game in GAMES.items():
        cells = (steps_needed(bug, runs, game) for bug in FIXES)
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--healthy", type=int, default=1000, help="runs for the false alarms")
    parser.add_argument("--seeded", type=int, default=20, help="runs for each bug, game and size")
    arguments = parser.parse_args()
    if arguments.healthy:
        false_alarms(arguments.healthy)
    if arguments.seeded:
        power(arguments.seeded)
