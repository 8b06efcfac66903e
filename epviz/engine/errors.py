"""What the engine says about data that breaks the env protocol."""

from __future__ import annotations

import numbers
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from epviz.engine.values import freeze
from epviz.wording import about

AgentID = Hashable


class EpisodeError(ValueError, RuntimeError):
    """A step, cut or concat that breaks the episode protocol. Nothing was changed.

    It has both bases because RLlib raises either, depending on the operation.
    """


class UnsupportedError(ValueError):
    """Stored data that may be sound, but is beyond a limit or of a kind that epviz cannot read.

    Its text is the whole cause, and can follow the name of a file. It is never called damage.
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


def violation(
    code: str, agent_id: AgentID, env_t: int, problem: str, data: Any = None
) -> Violation:
    """A violation whose message opens with its agent and env step. It keeps a copy of `data`."""
    return Violation(code, agent_id, env_t, about(agent_id, env_t, problem), freeze(data))


def require_int(name: str, value: Any, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an int, got {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value}.")
