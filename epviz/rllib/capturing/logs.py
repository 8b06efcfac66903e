"""What a capture keeps of one episode until it is written, and the records that come of it."""

from __future__ import annotations

import math
from typing import Any

from epviz.engine.assembly import LoggedStep, Open
from epviz.engine.errors import AgentID
from epviz.engine.rllib_layout.exporter import module_ids, plain_state, span_of
from epviz.engine.spaces import space_for
from epviz.engine.transitions import is_reward
from epviz.envs.buffer_watch import BufferWatch
from epviz.io.formats.capture import CHUNK, STEPS, ByAgent, pack

_SPACES = ("observation_space", "action_space")

Entry = tuple[dict[str, Any], Any]
"""A record's `about` and value."""


class EpisodeLog:
    """The unwritten steps of a true episode. `episode` is RLlib's latest chunk of it."""

    def __init__(self, key: str, episode: Any, reset: LoggedStep) -> None:
        self.key, self.episode = key, episode
        self.steps = [reset]
        self.start = self.stop = 0
        self.abandoned = False  # RLlib reset the env midway, and no record says so yet.
        self._open: dict[AgentID, Open] = {}
        self._violations: list[tuple[Any, ...]] = []
        self._buffers = BufferWatch()
        # The env's own: connectors that rewrite observations replace the episode's spaces later.
        self._spaces = {name: getattr(episode, name) for name in _SPACES}

    def watch(self, field: str, returned: ByAgent, copies: ByAgent) -> None:
        """Notes what the env returns again after changing it in place."""
        for v in self._buffers.see(field, returned, copies, self.stop):
            self._violations.append((v.code, v.agent_id, v.env_t, v.message, v.data))

    def take(self) -> list[Entry]:
        """The record of the steps since the last call, if there is anything to say."""
        if self.stop == self.start and not (self.abandoned and self.stop):
            return []
        episode, steps, start = self.episode, self.steps, self.start
        self.steps, self.start = [], self.stop
        told = {"kind": STEPS, "id": str(episode.id_), "key": self.key, "paid": _paid(steps)}
        told.update(start=start, stop=self.stop)
        log = {
            "id": episode.id_,
            "steps": pack(steps),
            "open": {agent: tuple(last) for agent, last in self._open.items()},
            "violations": self._violations,
            "abandoned": self.abandoned,
            **self._identity(),
        }
        if not episode.is_done:
            self._open = _still_open(self._open, steps, self.stop)
        self._violations, self.abandoned = [], False
        return [(told, log)]

    def _identity(self) -> dict[str, Any]:
        episode = self.episode
        multi_agent = hasattr(episode, "agent_episodes")
        if multi_agent:
            modules = module_ids(episode)
            ids = {agent: part.id_ for agent, part in episode.agent_episodes.items()}
        else:
            modules, ids = {None: episode.module_id}, {None: episode.id_}
        spaces = {
            f"{name}s": {
                agent: space_for(space, agent) if multi_agent else space for agent in modules
            }
            for name, space in self._spaces.items()
        }
        return {"multi_agent": multi_agent, "modules": modules, "agent_episode_ids": ids, **spaces}


def _paid(steps: list[LoggedStep]) -> float | None:
    try:
        paid = math.fsum([reward for step in steps for reward in step.rewards.values()])
    except (TypeError, ValueError, OverflowError):  # The loader will have to look.
        return None
    return paid if math.isfinite(paid) else None


def _still_open(
    before: dict[AgentID, Open], steps: list[LoggedStep], stop: int
) -> dict[AgentID, Open]:
    """Each live agent's open transition after these steps, the last of which is `stop`."""
    opened = {
        a: Open(*last[:4], list(last.acted), list(last.rewards)) for a, last in before.items()
    }
    for env_t, step in enumerate(steps, stop - len(steps) + 1):
        for agent, action in step.actions.items():
            if agent in opened and agent not in step.observations:
                opened[agent].acted[:] = action, step.outputs.get(agent, {})
        for agent, reward in step.rewards.items():
            if agent in opened and agent not in step.observations and is_reward(reward):
                opened[agent].rewards.append((env_t, reward))
        for agent, observation in step.observations.items():
            agent_t = opened[agent].agent_t + 1 if agent in opened else 0
            opened[agent] = Open(agent_t, env_t, observation, step.infos.get(agent), [], [])
        for agent in (*step.terminateds, *step.truncateds):
            opened.pop(agent, None)
    return opened


def chunk_entry(chunk: Any) -> Entry:
    """The record of one of RLlib's chunks. It shares the chunk's data, so write it at once."""
    start, stop = span_of(chunk)
    return {"kind": CHUNK, "id": str(chunk.id_), "start": start, "stop": stop}, plain_state(chunk)
