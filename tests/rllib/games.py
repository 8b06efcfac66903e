"""Seeded env scripts that RLlib records without loss, and a strict comparison of results."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode as RLlibEpisode

from epviz import MultiAgentEpisode

SCENARIOS = json.loads((Path(__file__).parents[1] / "data" / "scenarios.json").read_text())
KINDS = (MultiAgentEpisode, RLlibEpisode)
AGENTS = ("a", "b", "c")
PATTERNS = ("simultaneous", "turns", "sparse", "joining")

FLAT = gym.spaces.Discrete(40)
NESTED = gym.spaces.Dict(
    pos=gym.spaces.Box(-99, 99, (2,), np.float32),
    parts=gym.spaces.Tuple([gym.spaces.Discrete(40), gym.spaces.MultiDiscrete([2, 3])]),
)
ACTIONS = gym.spaces.Discrete(7)


def observation(t, nested):
    if not nested:
        return t
    return {"parts": (t, np.array([t % 2, t % 3])), "pos": np.float32([t, -t])}


def game(pattern, seed, *, nested=False, steps=9, done=True):
    """A reset and steps. Every value differs, and every agent gets a final observation."""
    rng = np.random.default_rng(seed)

    def who(t):
        if pattern == "simultaneous" or (t == steps and done):
            return list(AGENTS)
        if pattern == "turns":
            return [AGENTS[t % 3]]
        present = AGENTS if pattern == "sparse" or t >= 3 else AGENTS[:2]
        return [a for a in present if t == 0 or (a, t) == ("c", 3) or rng.random() < 0.55]

    def sees(t):
        return {a: observation(t + 10 * AGENTS.index(a), nested) for a in who(t)}

    seen = sees(0)
    script = {"reset": seen, "steps": [], "space": NESTED if nested else FLAT}
    known = set(seen)
    for t in range(1, steps + 1):
        acting, seen = list(seen), sees(t)
        paid = [a for a in AGENTS if a in acting or (a in known and rng.random() < 0.5)]
        known |= set(seen)
        script["steps"].append(
            {
                "observations": seen,
                "actions": {a: int(rng.integers(7)) for a in acting},
                "rewards": {a: float(rng.integers(1, 99)) / 4 for a in paid},
                "infos": {a: {"t": t} for a in seen},
                "extra_model_outputs": {a: {"logp": -t / 8, "v": t + 0.5} for a in acting},
                "terminateds": {"__all__": done and t == steps},
            }
        )
    return script


def start(kind, script):
    space = script.get("space")
    episode = kind(
        "E",
        observation_space=space and dict.fromkeys(AGENTS, space),
        action_space=space and dict.fromkeys(AGENTS, ACTIONS),
    )
    episode.add_env_reset(observations=script["reset"])
    return episode


def play(kind, script, cut_at=(), lookback=1):
    """The chunks of a script, cut live after the given steps."""
    chunks = [start(kind, script)]
    for t, step in enumerate(script["steps"]):
        if t in cut_at:
            chunks.append(chunks[-1].cut(lookback))
        chunks[-1].add_env_step(**step)
    return chunks


def both(script, **options):
    """Our last chunk and RLlib's."""
    script = SCENARIOS[script] if isinstance(script, str) else script
    return [play(kind, script, **options)[-1] for kind in KINDS]


def plain(value):
    """Nested lists and dicts of Python numbers."""
    if isinstance(value, dict):
        return {key: plain(child) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return [plain(child) for child in value]
    return value.tolist() if hasattr(value, "tolist") else value


def form(value):
    """The containers and shapes of a result. Scalars and 0-d arrays count as alike."""
    if isinstance(value, dict):
        return {key: form(child) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return type(value).__name__, [form(child) for child in value]
    return np.shape(value)


def outcome(call):
    try:
        result = call()
    except (IndexError, ValueError, KeyError) as error:
        return type(error)
    return plain(result), form(result)


def rewards(episode):
    return {a: plain(view.get_rewards()) for a, view in episode.agent_episodes.items()}


def time_maps(episode):
    return {a: (m.lookback, list(m.data)) for a, m in episode.env_t_to_agent_t.items()}
