"""One step of one agent, as a rule sees it."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from epviz.engine.view import AgentView, End
from epviz.wording import named


class AgentStep:
    """One complete transition of one agent, as a rule gets it. `agent_t` is its agent step."""

    __slots__ = ("_life", "agent_t")

    def __init__(self, life: AgentView, agent_t: int) -> None:
        self._life, self.agent_t = life, agent_t

    def __repr__(self) -> str:
        return f"<step of {named(self.agent_id)} at env step {self.env_t}>"

    @property
    def agent_id(self) -> Hashable:
        """Whose step it is."""
        return self._life.id

    @property
    def module_id(self) -> Hashable:
        """The module that the agent is mapped to."""
        return self._life.module_id

    @property
    def env_t(self) -> int:
        """The env step of the observation."""
        return self._life.env_t(self.agent_t)

    @property
    def observation(self) -> Any:
        """What the agent acted on."""
        return self._life.observations[self.agent_t]

    @property
    def info(self) -> Any:
        """What came with the observation."""
        return self._life.infos[self.agent_t]

    @property
    def action(self) -> Any:
        """The answer to the observation."""
        return self._life.actions[self.agent_t]

    @property
    def outputs(self) -> dict[str, Any]:
        """The model's extra outputs for the action, by name."""
        return self._life.outputs_at(self.agent_t)

    @property
    def reward(self) -> Any:
        """All that was paid until the next observation."""
        return self._life.reward(self.agent_t)

    @property
    def next_observation(self) -> Any:
        """What the agent observed next."""
        return self._life.observations[self.agent_t + 1]

    @property
    def next_info(self) -> Any:
        """What came with the next observation."""
        return self._life.infos[self.agent_t + 1]

    @property
    def terminated(self) -> bool:
        """Whether this step terminated the agent."""
        return (end := self._end) is not None and bool(end.terminated)

    @property
    def truncated(self) -> bool:
        """Whether this step truncated the agent."""
        return (end := self._end) is not None and bool(end.truncated)

    @property
    def _end(self) -> End | None:
        return self._life.end if self.agent_t + 1 == self._life.acted.stop else None


FIELDS = [name for name in dir(AgentStep) if not name.startswith("_")]
