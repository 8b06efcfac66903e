"""One step of one agent, as a rule sees it."""

from __future__ import annotations

from epviz.engine.view import AgentView
from epviz.wording import named


class AgentStep:
    """One complete transition of one agent, as a rule gets it.

    `observation` and `info` came at `env_t`. `action` and `outputs` are the answer to them, and
    `reward` is all that was paid until `next_observation` and `next_info` came. The flags say
    whether the agent ended then.
    """

    __slots__ = ("_life", "agent_t")

    def __init__(self, life: AgentView, agent_t: int) -> None:
        self._life, self.agent_t = life, agent_t

    def __repr__(self) -> str:
        return f"<step of {named(self.agent_id)} at env step {self.env_t}>"

    agent_id = property(lambda self: self._life.id)
    module_id = property(lambda self: self._life.module_id)
    env_t = property(lambda self: self._life.env_t(self.agent_t))
    observation = property(lambda self: self._life.observations[self.agent_t])
    info = property(lambda self: self._life.infos[self.agent_t])
    action = property(lambda self: self._life.actions[self.agent_t])
    outputs = property(lambda self: self._life.outputs_at(self.agent_t))
    reward = property(lambda self: self._life.reward(self.agent_t))
    next_observation = property(lambda self: self._life.observations[self.agent_t + 1])
    next_info = property(lambda self: self._life.infos[self.agent_t + 1])
    terminated = property(lambda self: self._is_last() and bool(self._life.end.terminated))
    truncated = property(lambda self: self._is_last() and bool(self._life.end.truncated))

    def _is_last(self) -> bool:
        return self._life.end is not None and self.agent_t + 1 == self._life.acted.stop


FIELDS = [name for name in dir(AgentStep) if not name.startswith("_")]
