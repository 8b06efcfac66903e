"""What the env gave at each step of a recorded episode, put together again from its chunks."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from epviz.engine import MultiAgentEpisode, Violation
from epviz.engine.chunks import Chunks, widened
from epviz.engine.errors import AgentID
from epviz.engine.leaves import to_host
from epviz.engine.transitions import ALL
from epviz.engine.values import map_leaves
from epviz.engine.view import AgentView, ChunkView, End, Payments
from epviz.io.formats.capture import MODEL_ACTIONS

ByAgent = dict[Any, Any]

# The violations that set a part of a step aside, and the argument that each part came in.
_SET_ASIDE = {
    *("after-done", "action-without-observation", "observation-without-action"),
    *("bad-reward", "extra-outputs-changed"),
}
_ARGUMENTS = {
    "observation": "observations",
    "action": "actions",
    "reward": "rewards",
    "extra_model_outputs": "extra_model_outputs",
}


@dataclass
class EnvStep:
    """The arguments of one `add_env_step`."""

    observations: ByAgent = field(default_factory=dict)
    actions: ByAgent = field(default_factory=dict)
    rewards: ByAgent = field(default_factory=dict)
    infos: ByAgent = field(default_factory=dict)
    terminateds: ByAgent = field(default_factory=lambda: {ALL: False})
    truncateds: ByAgent = field(default_factory=lambda: {ALL: False})
    extra_model_outputs: ByAgent = field(default_factory=dict)


@dataclass
class _Life:
    """One agent's facts by env step. Of a fact that several chunks hold, the last knows most."""

    first_step: int  # The agent step of its first observation here.
    observations: dict[int, tuple[Any, Any]] = field(default_factory=dict)
    actions: dict[int, tuple[Any, dict[str, Any]]] = field(default_factory=dict)
    rewards: dict[int | None, dict[int, Any]] = field(default_factory=dict)  # By transition.
    pruned: set[int] = field(default_factory=set)
    end: End | None = None

    def add(self, agent: AgentView) -> None:
        if not agent.held.start:  # Otherwise they belong to a transition that is not held.
            self.rewards.setdefault(None, {}).update(_by_env_step(agent.payments_for(None)))
        observations, infos, actions = agent.observations, agent.infos, agent.actions
        for agent_t, env_t in zip(agent.held, agent.observed_at().tolist(), strict=True):
            if paid := agent.payments_for(agent_t):
                self.rewards[env_t] = _by_env_step(paid)
            if agent.pruned:
                self.pruned.add(env_t)
            else:
                self.observations[env_t] = observations[agent_t], infos[agent_t]
        for agent_t, env_t in zip(agent.acted, agent.acted_at().tolist(), strict=True):
            outputs = agent.outputs_at(agent_t)
            self.actions[env_t] = outputs.pop(MODEL_ACTIONS, actions[agent_t]), outputs
        if agent.end is not None and (agent.end.terminated or agent.end.truncated):
            self.end = agent.end


def _by_env_step(payments: Payments) -> dict[int, Any]:
    return {env_t: payments[index] for index, env_t in enumerate(payments.env_t.tolist())}


class Recording:
    """The env steps from `origin` to `stop`, of which those up to `start` are only lookback.

    Attributes:
        truth: The chunks, the first widened back to `origin`.
        first_steps: The agent step of each agent's first observation here.
        unknown: For an agent, the env steps of observations that RLlib had pruned from the
            chunks. Zeros stand in for them.
    """

    def __init__(self, chunks: Chunks) -> None:
        self.start = self.stop = chunks[0].env_t_started
        lives: dict[AgentID, _Life] = {}
        for chunk in chunks:
            if chunk.env_t_started > self.stop:
                raise ValueError(
                    f"No chunk holds the env steps from {self.stop} to {chunk.env_t_started}, so "
                    "they cannot be replayed. Pass the chunks of one unbroken stretch."
                )
            self.stop = max(self.stop, chunk.env_t)
            for view in ChunkView(chunk).agents.values():
                if not view.ended_by(self.start):
                    lives.setdefault(view.id, _Life(view.held.start)).add(view)
        seen = (t for life in lives.values() for t in (*life.observations, *life.pruned))
        self.origin = min(self.start, min(seen, default=self.start))
        self.first_steps = {agent: life.first_step for agent, life in lives.items()}
        first = widened(chunks[0], self.origin, lives) if self.origin < self.start else chunks[0]
        self.truth = [first, *chunks[1:]]
        self.unknown: dict[AgentID, list[int]] = {}
        self._steps: defaultdict[int, EnvStep] = defaultdict(EnvStep)
        for agent, life in lives.items():
            self._stand_in(agent, life, lives)
            self._enter(agent, life)
        self._end(chunks[-1], lives)
        violations = (violation for chunk in chunks for violation in chunk.violations)
        for violation in violations:
            if violation.env_t > self.start:
                self._restore(violation)

    def step(self, env_t: int) -> EnvStep:
        """The step that leads to `env_t`, in host arrays of its own."""
        parts = vars(self._steps[env_t])
        return EnvStep(**{name: map_leaves(own_leaf, part) for name, part in parts.items()})

    def _stand_in(self, agent: AgentID, life: _Life, lives: dict[AgentID, _Life]) -> None:
        if missing := sorted(life.pruned - life.observations.keys()):
            self.unknown[agent] = missing
            known = (v for other in (life, *lives.values()) for v, _ in other.observations.values())
            zeros = map_leaves(lambda leaf: np.zeros_like(to_host(leaf)), next(known, 0))
            life.observations.update(dict.fromkeys(missing, (zeros, {})))

    def _enter(self, agent: AgentID, life: _Life) -> None:
        steps = self._steps
        if life.end is not None and life.end.repeated:
            life.observations.pop(life.end.env_t, None)  # The env gave none.
        for paid in life.rewards.values():
            for env_t, reward in paid.items():
                steps[env_t].rewards[agent] = reward
        for env_t, (action, outputs) in life.actions.items():
            steps[env_t + 1].actions[agent] = action
            if outputs:
                steps[env_t + 1].extra_model_outputs[agent] = outputs
        for env_t, (observation, info) in life.observations.items():
            step = steps[env_t]
            step.observations[agent] = observation
            if not isinstance(info, dict) or info:
                step.infos[agent] = info
            if agent in step.actions:
                step.rewards.setdefault(agent, 0.0)

    def _end(self, last: MultiAgentEpisode, lives: dict[AgentID, _Life]) -> None:
        """An ending that all remaining agents share with the episode is given as `__all__`.

        An agent's own flag goes with it only where the env is known to have sent both.
        """
        ends = {agent: life.end for agent, life in lives.items() if life.end is not None}
        final = [end for end in ends.values() if end.env_t == self.stop]
        for flag in ("terminated", "truncated"):
            shared = getattr(last, f"is_{flag}") and all(getattr(end, flag) for end in final)
            getattr(self._steps[self.stop], f"{flag}s")[ALL] = shared
            for agent, end in ends.items():
                implied = shared and end.env_t == self.stop and not end.named
                if getattr(end, flag) and not implied:
                    getattr(self._steps[end.env_t], f"{flag}s")[agent] = True

    def _restore(self, violation: Violation) -> None:
        """Puts back what the env gave and the episode refused, for RLlib to meet it too."""
        step, agent = self._steps[violation.env_t], violation.agent_id
        if violation.code == "missing-reward":
            step.rewards.pop(agent, None)
        elif violation.code in _SET_ASIDE and isinstance(violation.data, dict):
            for part in violation.data.keys() & _ARGUMENTS:
                getattr(step, _ARGUMENTS[part])[agent] = violation.data[part]


def own_leaf(leaf: Any) -> Any:
    """On the host, and free to be written into."""
    host = to_host(leaf)
    if not isinstance(host, np.ndarray):
        return host
    return host[()] if host is not leaf and not host.ndim else np.array(host)
