"""What the engine says about data that breaks the env protocol."""

from __future__ import annotations

import numbers
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

AgentID = Hashable


class EpisodeError(ValueError, RuntimeError):
    """A step, cut or concat that breaks the episode protocol. Nothing was changed.

    It has both bases because RLlib raises either, depending on the operation.
    """


@dataclass(frozen=True)
class Violation:
    """A part of a step that could not be applied, or a contradiction in an imported chunk.

    `data` keeps the values that were set aside. They enter no return and no batch.
    `agent_id` is None when the whole step is concerned.
    """

    code: str
    agent_id: AgentID
    env_t: int
    message: str
    data: Any = field(default=None, compare=False)


def about(agent_id: AgentID, env_t: int, problem: str) -> str:
    """Opens a message with the agent and env step that it concerns."""
    who = "The agent" if agent_id is None else f"Agent {agent_id!r}"
    return f"{who}, env step {env_t}: {problem}"


def require_int(name: str, value: Any, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an int, got {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value}.")
