"""Env scripts for property tests: a strategy, a player, and a ledger that knows no episode class.

Every payload is a function of its agent and env step, so that an off-by-one shows. Rewards are
multiples of a quarter, so that their sums are exact in any order and in float32.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pytest
from hypothesis import strategies as st

import epviz
from epviz.extras import require

try:
    import torch
except ModuleNotFoundError:  # The tests of the lowest versions run without it.
    torch = None

ALL = "__all__"
PATTERNS = ("simultaneous", "turns", "sparse")
MIXED_IDS = ("a", 7, ("team", 1), "b", 0)
TEXT_IDS = ("a", "b", "c", "d", "e")

needs_cuda = pytest.mark.skipif(not (torch and torch.cuda.is_available()), reason="needs CUDA")
_TORCH = ["tensors", "cpu", pytest.param("cuda", marks=needs_cuda)] if torch else []
BACKENDS = ["lists", "numpy", *_TORCH]
"""Lists of numpy values, `to_numpy()`, lists of tensors, `to("cpu")` and `to("cuda")`."""


@dataclass(frozen=True)
class Step:
    """Who acted before an env step, and who observed, was paid and ended in it."""

    actors: tuple = ()
    observers: tuple = ()
    rewards: dict = field(default_factory=dict)
    terminateds: dict = field(default_factory=dict)
    truncateds: dict = field(default_factory=dict)


@dataclass(frozen=True)
class Script:
    """What an env emits. `steps[i]` is env step i + 1, and `reset` names who observes at 0."""

    agents: tuple
    reset: tuple
    steps: tuple
    nested: bool = False
    vector_actions: bool = False
    with_infos: bool = False
    extra_keys: dict = field(default_factory=dict)

    def __len__(self):
        return len(self.steps)

    def _code(self, agent, env_t):
        return 100 * (self.agents.index(agent) + 1) + env_t

    def observation(self, agent, env_t):
        code = self._code(agent, env_t)
        if not self.nested:
            return code
        return {"pos": np.array([code, -code], np.float32), "parts": (code, np.full((2, 1), code))}

    def info(self, agent, env_t):
        return {"code": self._code(agent, env_t)} if self.with_infos and env_t % 3 != 2 else {}

    def action(self, agent, env_t):
        """The action that goes into env step `env_t + 1`."""
        code = 1000 + self._code(agent, env_t)
        return np.array([code, 0.5], np.float32) if self.vector_actions else code

    def extras(self, agent, env_t):
        code = 2000 + self._code(agent, env_t)
        outputs = {"vf": code + 0.5, "state": {"h": np.full(2, code, np.float32)}}
        return {key: outputs[key] for key in self.extra_keys.get(agent, ())}

    def reset_arguments(self, convert=lambda value: value):
        """Fresh keyword arguments for `add_env_reset`."""
        return {
            "observations": {a: convert(self.observation(a, 0)) for a in self.reset},
            "infos": {a: self.info(a, 0) for a in self.reset},
        }

    def step_arguments(self, env_t, convert=lambda value: value):
        """Fresh keyword arguments for the `add_env_step` that leads to `env_t`."""
        step = self.steps[env_t - 1]
        return {
            "observations": {a: convert(self.observation(a, env_t)) for a in step.observers},
            "actions": {a: convert(self.action(a, env_t - 1)) for a in step.actors},
            "rewards": {a: convert(reward) for a, reward in step.rewards.items()},
            "infos": {a: self.info(a, env_t) for a in step.observers},
            "terminateds": dict(step.terminateds),
            "truncateds": dict(step.truncateds),
            "extra_model_outputs": {a: convert(self.extras(a, env_t - 1)) for a in step.actors},
        }


@st.composite
def scripts(
    draw,
    *,
    patterns=PATTERNS,
    ids=MIXED_IDS,
    max_agents=4,
    min_steps=0,
    max_steps=8,
    late_actions=True,
    early_rewards=True,
    joining=True,
    leaving=True,
    silent_endings=True,
    endings=("open", "terminated", "truncated"),
):
    """Scripts that keep to the protocol. Each flag allows one oddity.

    Args:
        min_steps: A script is still shorter if all its agents leave.
        late_actions: An agent may act some steps after it observed, or never.
        early_rewards: An agent may be paid before its first observation.
        joining: In simultaneous and sparse play, agents may be absent from the reset.
        leaving: Agents may end before the episode does.
        silent_endings: A waiting agent may be terminated with no final observation.
    """
    pattern = draw(st.sampled_from(patterns))
    agents = tuple(draw(st.permutations(ids))[: draw(st.integers(1, max_agents))])
    length, ending = draw(st.integers(min_steps, max_steps)), draw(st.sampled_from(endings))
    late_actions, early_rewards, joining, leaving = (
        allowed and draw(st.booleans())
        for allowed in (late_actions, early_rewards, joining, leaving)
    )

    def one_in(n):
        return draw(st.integers(1, n)) == n

    reset = agents[:1]
    if pattern != "turns":
        reset += tuple(agent for agent in agents[1:] if not (joining and one_in(2)))
    state = {agent: "to act" if agent in reset else "unseen" for agent in agents}
    steps = []
    for env_t in range(1, length + 1):
        last = env_t == length and ending != "open"
        alive = [agent for agent in agents if state[agent] != "done"]
        actors = [a for a in alive if state[a] == "to act" and not (late_actions and one_in(3))]
        state.update(dict.fromkeys(actors, "waiting"))
        observers, rewards = [], {}
        ends = {"terminated": {}, "truncated": {}}
        for agent in alive:
            unseen, end = state[agent] == "unseen", ending if last else None
            if not last and not unseen and leaving and one_in(6):
                end = "truncated" if one_in(3) else "terminated"
            if state[agent] == "to act":
                observes = False
            elif end and not unseen:
                observes = end == "truncated" or not silent_endings or not one_in(2)
            elif pattern == "turns":
                observes = agent == alive[env_t % len(alive)]
            else:
                observes = (pattern == "simultaneous" and not unseen) or one_in(3)
            if (observes and agent in actors) or ((early_rewards or not unseen) and one_in(2)):
                size = 8 * env_t + agents.index(agent)
                rewards[agent] = draw(st.sampled_from([size, size + 0.25, -size - 0.5, 0.0]))
            if observes:
                observers.append(agent)
                state[agent] = "to act"
            if end:
                ends[end][ALL if last else agent] = True
                state[agent] = "done"
        steps.append(Step(tuple(actors), tuple(observers), rewards, *ends.values()))
        if set(state.values()) <= {"done", "unseen"}:
            break
    key_sets = st.sampled_from([(), ("vf",), ("vf", "state")])
    return Script(
        agents,
        reset,
        tuple(steps),
        nested=draw(st.booleans()),
        vector_actions=draw(st.booleans()),
        with_infos=draw(st.booleans()),
        extra_keys={agent: draw(key_sets) for agent in agents},
    )


def single_agent_scripts(**options):
    """Scripts of one agent that acts and observes at every step."""
    oddities = dict.fromkeys(("late_actions", "leaving", "silent_endings"), False)
    return scripts(patterns=("simultaneous",), max_agents=1, **oddities, **options)


# Playing


def tensors(value, device="cpu"):
    """The value with a tensor for each leaf."""
    if isinstance(value, dict):
        return {key: tensors(part, device) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(tensors(part, device) for part in value)
    return require("torch", "torch").as_tensor(value).to(device)


def plain(value):
    """Python's own numbers and lists in place of arrays and tensors, so that `==` compares."""
    if isinstance(value, dict):
        return {key: plain(part) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(plain(part) for part in value)
    if isinstance(value, np.ndarray | np.generic) or (torch and isinstance(value, torch.Tensor)):
        value = value.tolist()
    return [plain(part) for part in value] if isinstance(value, list) else value


def rows(batch):
    """A getter's result as a plain list of steps, be it a list or a structure of arrays."""
    if isinstance(batch, dict):
        return [dict(zip(batch, row, strict=True)) for row in rows(tuple(batch.values()))]
    if isinstance(batch, tuple):
        return list(zip(*map(rows, batch), strict=True))
    return plain(batch)


def _converter(backend):
    if backend in ("lists", "numpy"):
        return lambda value: value
    return lambda value: tensors(value, "cpu" if backend == "tensors" else backend)


def pack(episode, backend):
    """Stacks the episode's columns, if the backend is one that does."""
    if backend == "numpy":
        episode.to_numpy()
    elif backend not in ("lists", "tensors"):
        episode.to(backend)
    return episode


def _is_single(episode):
    return not hasattr(episode, "agent_episodes")


def start(script, cls=epviz.MultiAgentEpisode, backend="lists", **constructor):
    """A new episode of our classes or RLlib's, holding the script's reset."""
    episode = cls(**{"id_": "script", **constructor})
    arguments = script.reset_arguments(_converter(backend))
    if _is_single(episode):
        episode.add_env_reset(*(by_agent[script.agents[0]] for by_agent in arguments.values()))
    else:
        episode.add_env_reset(**arguments)
    return episode


def advance(episode, script, env_t, backend="lists"):
    """Adds the script's step that leads to `env_t`."""
    arguments = script.step_arguments(env_t, _converter(backend))
    if not _is_single(episode):
        episode.add_env_step(**arguments)
        return
    agent = script.agents[0]
    episode.add_env_step(
        *(arguments[name][agent] for name in ("observations", "actions", "rewards", "infos")),
        terminated=any(arguments["terminateds"].values()),
        truncated=any(arguments["truncateds"].values()),
        extra_model_outputs=arguments["extra_model_outputs"][agent],
    )


def play_chunks(
    script,
    cls=epviz.MultiAgentEpisode,
    backend="lists",
    *,
    cuts=(),
    lookback=1,
    pack_at=None,
    stop=None,
    **constructor,
):
    """The chunks of a runner that cuts at each env step in `cuts`, as often as it is listed.

    Each chunk is packed once it is complete, and the live one also at env step `pack_at`.
    """
    chunks = [start(script, cls, backend, **constructor)]
    for env_t in range((len(script) if stop is None else stop) + 1):
        if env_t:
            advance(chunks[-1], script, env_t, backend)
        if env_t == pack_at:
            pack(chunks[-1], backend)
        for _ in range(list(cuts).count(env_t)):
            chunks.append(chunks[-1].cut(len_lookback_buffer=lookback))
    return [pack(chunk, backend) for chunk in chunks]


def play(script, cls=epviz.MultiAgentEpisode, backend="lists", **options):
    """The script, or its steps up to `stop`, as one episode."""
    (episode,) = play_chunks(script, cls, backend, **options)
    return episode


# The ledger


class Transition(NamedTuple):
    agent_t: int
    env_t: int  # Of its observation.
    next_env_t: int
    observation: Any
    info: Any
    action: Any
    extras: dict
    reward: float
    next_observation: Any
    next_info: Any


class Ledger:
    """What a script's env emitted, by agent and env step, in plain values."""

    def __init__(self, script):
        self.script = script
        self.seen = {agent: {} for agent in script.agents}  # env_t: (observation, info)
        self.acted = {agent: {} for agent in script.agents}  # env_t: (action, extras)
        self.paid = {agent: {} for agent in script.agents}  # env_t: reward
        self.ends = {}  # agent: (env_t, terminated, truncated)
        self.done = False
        for agent in script.reset:
            self._observe(agent, 0, 0)
        for env_t, step in enumerate(script.steps, 1):
            self._enter(env_t, step)

    def _observe(self, agent, env_t, made_at):
        script = self.script
        self.seen[agent][env_t] = plain(
            (script.observation(agent, made_at), script.info(agent, made_at))
        )

    def _enter(self, env_t, step):
        script = self.script
        for agent in step.actors:
            made = script.action(agent, env_t - 1), script.extras(agent, env_t - 1)
            self.acted[agent][env_t - 1] = plain(made)
        for agent in step.observers:
            self._observe(agent, env_t, env_t)
        for agent, reward in step.rewards.items():
            self.paid[agent][env_t] = reward
        for agent, seen in self.seen.items():
            flags = [bool(f.get(agent) or f.get(ALL)) for f in (step.terminateds, step.truncateds)]
            if any(flags) and agent not in self.ends:
                self.ends[agent] = (env_t, *flags)
                if seen and len(self.acted[agent]) == len(seen):
                    self._observe(agent, env_t, max(seen))
        self.done = all(agent in self.ends for agent, seen in self.seen.items() if seen)

    def ended_by(self, agent, env_t):
        return agent in self.ends and self.ends[agent][0] <= env_t

    def last_seen(self, agent, env_t):
        """The env step of the agent's last observation up to `env_t`, or None."""
        return max((t for t in self.seen[agent] if t <= env_t), default=None)

    def paid_between(self, agent, after, until):
        return sum(reward for t, reward in self.paid[agent].items() if after < t <= until)

    def total_paid(self):
        return sum(sum(paid.values()) for paid in self.paid.values())

    def transitions(self, agent):
        """The agent's complete transitions."""
        seen, made = self.seen[agent], self.acted[agent].values()
        times = list(seen)
        return [
            Transition(k, t, u, *seen[t], *action, self.paid_between(agent, t, u), *seen[u])
            for k, (t, u, action) in enumerate(zip(times, times[1:], made, strict=False))
        ]

    def waiting(self, agent, edge):
        """`(action, reward, extras)` if the agent has acted and not observed since, else None."""
        since = self.last_seen(agent, edge)
        for t, (action, extras) in self.acted[agent].items():
            if since is not None and since <= t < edge:
                return action, self.paid_between(agent, since, edge), extras
        return None

    def counted(self, agent, start, stop):
        """The rewards up to `stop` of the agent's transitions that reach beyond `start`."""
        if self.ended_by(agent, start):
            return 0
        return self.paid_between(agent, self.last_seen(agent, start) or 0, stop)
