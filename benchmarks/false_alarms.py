"""How often the findings across a run fire on sound runs: `python -m benchmarks.false_alarms`.

Each case draws runs in which nothing is wrong, close to what would set a finding off, and gives
them to the real checks. The runs are simulated, so the rates speak for these cases alone.
"""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from epviz import MultiAgentEpisode
from epviz.checks import carry_over, modules, monotony, repeats, time_limits
from epviz.checks.across import RunCheck
from epviz.checks.digest import stamp_of
from epviz.checks.findings import Evidence
from epviz.checks.summary import Outcome
from epviz.engine.assembly import AgentColumns, multi_agent_from
from epviz.engine.view import ChunkView
from epviz.io.formats.capture import note_settings
from epviz.sources import episodes_of

BUDGET = 0.01
Run = Iterator[MultiAgentEpisode]
Rng = np.random.Generator


def episode(
    observations: Any,
    actions: Any,
    rewards: Any = None,
    outputs: dict[str, Any] | None = None,
    terminated: bool = False,
    module: str = "p",
    **settings: Any,
) -> MultiAgentEpisode:
    size = len(actions)
    values = list(observations), [None] * (size + 1), list(actions)
    paid = [0.0] * size if rewards is None else list(rewards)
    extras = {name: list(column) for name, column in (outputs or {}).items()}
    ends = terminated, not terminated
    own = AgentColumns("e/a", module, list(range(size + 1)), *values, paid, extras, *ends)
    flags = {"terminated": terminated, "truncated": not terminated}
    made = multi_agent_from("e", {"a": own}, [], first_agent_t=0, inferred=False, **flags)
    note_settings(made, **settings)
    return made


def noise(rng: Rng, steps: int) -> Any:
    return rng.random((steps + 1, 4), np.float32)


def log_uniform(rng: Rng, low: float, high: float) -> int:
    return round(float(np.exp(rng.uniform(np.log(low), np.log(high)))))


def favourite_action(rng: Rng) -> Run:
    share, runners, steps = rng.uniform(0.8, 0.95), rng.integers(1, 5), log_uniform(rng, 5, 200)
    for at in range(max(800 // steps, 8)):
        yield episode(noise(rng, steps), rng.random(steps) > share, worker_index=at % runners)


def rare_sights(rng: Rng) -> Run:
    for _ in range(log_uniform(rng, 5, 20)):
        yield episode((rng.random(11) < 0.1).astype(int), rng.integers(2, size=10))


def rare_changes(rng: Rng) -> Run:
    for _ in range(log_uniform(rng, 10, 20)):
        yield episode(rng.random() + (rng.random(6) < 0.1), rng.integers(2, size=5))


def natural_ends(rng: Rng) -> Run:
    """Each of a few attempts takes one step or two, so lengths have a highest value."""
    attempts, slow = rng.integers(3, 9), rng.uniform(0.3, 0.8)
    is_bounded, death = rng.random() < 0.5, rng.uniform(0.1, 0.6)
    for _ in range(log_uniform(rng, 10, 100)):
        steps = attempts + rng.binomial(attempts, slow) if is_bounded else 2 + rng.geometric(death)
        yield episode(noise(rng, steps), [0] * steps, terminated=True)


def pool_of_levels(rng: Rng) -> Run:
    runners, envs = rng.integers(1, 5), rng.integers(1, 3)
    levels = rng.random((log_uniform(rng, 10, 40), 3, 4), np.float32)
    for at in range(round(len(levels) * runners * envs * rng.uniform(0.5, 1.3))):
        where = {"worker_index": at % runners, "num_envs": envs}
        yield episode(rng.choice(levels), rng.integers(2, size=2), **where)


def fixed_start(rng: Rng) -> Run:
    start = [rng.integers(100, size=4) / rng.choice([3, 7, 10, 64, 100, 255])]
    for _ in range(12):
        actions = rng.integers(2, size=4)
        path = itertools.accumulate(actions, lambda x, a: x + np.sin(x + a), initial=start[0])
        yield episode(np.array(list(path), np.float32), actions)


def league(rng: Rng) -> Run:
    names = [f"m{n}" for n in range(rng.integers(2, 7))]
    for _ in range(round(len(names) * rng.uniform(7, 11))):
        yield episode([0, 1], [0], module=rng.choice(names), stateful=dict.fromkeys(names, False))


def random_states(rng: Rng) -> Run:
    for _ in range(log_uniform(rng, 2, 30)):
        states = np.tanh(np.cumsum(noise(rng, 5), 0))
        yield episode(
            noise(rng, 5), [0] * 5, None, {"state_in": states[:-1], "state_out": states[1:]}
        )


def right_advantages(rng: Rng) -> Run:
    gamma, lambda_ = rng.choice([0.9, 0.99, 1.0]), rng.choice([0.5, 0.95, 1.0])
    level, spread = rng.choice([0, 1, 10]), rng.choice([0.1, 1])
    for _ in range(log_uniform(rng, 2, 20)):
        steps, ended = rng.integers(3, 30), bool(rng.random() < 0.5)
        values, rewards = level + spread * rng.normal(size=steps + 1), rng.normal(size=steps)
        values[-1] *= not ended
        errors = (rewards + gamma * values[1:] - values[:-1])[::-1]
        found = list(itertools.accumulate(errors, lambda later, e: e + gamma * lambda_ * later))
        outputs = {"vf_preds": np.float32(values[:-1]), "advantages": np.float32(found[::-1])}
        yield episode(noise(rng, steps), [0] * steps, np.float32(rewards), outputs, ended)


CASES: dict[str, tuple[str, type[RunCheck], Callable[[Rng], Run]]] = {
    "A flag that is set at 1 step in 10": ("constant-observation", monotony.Monotony, rare_sights),
    "A number that is drawn at each reset, and that flag": (
        "constant-observation",
        monotony.Monotony,
        rare_changes,
    ),
    "One action has 80% to 95%": ("policy-collapsed", monotony.Monotony, favourite_action),
    "Binomial or geometric lengths": (
        "time-limit-as-terminated",
        time_limits.TimeLimits,
        natural_ends,
    ),
    "10 to 40 levels, drawn by 1 to 8 envs": ("repeated-episodes", repeats.Repeats, pool_of_levels),
    "A fixed start at simple fractions": ("repeated-episodes", repeats.Repeats, fixed_start),
    "Each episode draws one of 2 to 6 modules": ("module-unused", modules.Modules, league),
    "Random initial states": ("state-not-reset", carry_over.CarriedStates, random_states),
    "Right GAE, with both kinds of end": (
        "advantage-leak",
        carry_over.CarriedAdvantages,
        right_advantages,
    ),
}


def fires(code: str, kind: type[RunCheck], run: Run) -> bool:
    check = kind()
    for position, one in enumerate(run):
        if (note := kind.note(Evidence([ChunkView(one)], (), {}, None))) is not None:
            check.add(position, Outcome(str(position), stamp=stamp_of([one])), note)
    return any(finding.code == code for finding in check.findings(episodes_of([])))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    runs = parser.parse_args().runs
    print("| Finding | Sound runs | False alarms |\n|---|---|--:|")
    for name, (code, kind, draw) in CASES.items():
        drawn = (draw(np.random.default_rng(seed)) for seed in range(runs))
        alarms = sum(map(partial(fires, code, kind), drawn))
        missed = ", missed" * (alarms >= BUDGET * runs)
        print(f"| `{code}` | {name} | {alarms} of {runs:,}{missed} |", flush=True)


if __name__ == "__main__":
    main()
