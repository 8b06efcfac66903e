"""Policies that follow a whole episode, and reading an episode back one env step at a time."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from epviz.engine.view import AgentView, ChunkView, End

if TYPE_CHECKING:
    from epviz.envs.policies import Choice, Situation


class Performer(Protocol):
    """Acts in one episode, for one agent or several."""

    def choose(self, situation: Situation, space: Any, rng: np.random.Generator) -> Choice: ...


class Team(ABC):
    """A policy that builds its own inputs from the episode, for all of its agents at once.

    Attributes:
        module_for: Its `agent_to_module_mapping_fn`, if it has one.
        left_out: The connectors that it does not run, since a runner already has.
    """

    module_for: Callable[[Any, Any], Any] | None = None
    left_out: Sequence[str] = ()

    @abstractmethod
    def begin(self) -> Performer:
        """For a new episode. Nothing that happens in it changes the team."""

    @abstractmethod
    def after_runner(self, chunk: ChunkView) -> Team:
        """The same for an episode that RLlib sampled, whose connectors may have rewritten it."""


class Happening(NamedTuple):
    """What an env step held for one agent. Each field is None if there was no such thing.

    Attributes:
        acted: The agent step of the action that went into the env step.
        observed: The agent step of the observation that came out of it.
    """

    acted: int | None
    reward: float | None
    observed: int | None
    end: End | None


def happening_at(life: AgentView, env_t: int) -> Happening:
    """Of the env step that leads to `env_t`."""
    acted = life.last_step_by(env_t - 1)
    if acted is not None and life.acted_at(range(acted, acted + 1)).tolist() != [env_t - 1]:
        acted = None
    paid = life.payments.between(env_t - 1, env_t)
    end = life.end if life.end is not None and life.end.env_t == env_t else None
    observed = None if end is not None and end.repeated else life.step_at(env_t)
    return Happening(acted, paid.total() if paid else None, observed, end)
