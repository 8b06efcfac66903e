"""The one shape into which every env API is turned: a reset and steps, keyed by agent."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from epviz.engine.errors import Violation
from epviz.engine.leaves import is_tensor
from epviz.engine.transitions import ALL, is_reward
from epviz.engine.values import freeze

ByAgent = dict[Any, Any]


@dataclass
class EnvResult:
    """What one reset or step gave, and who is to act next."""

    observations: ByAgent = field(default_factory=dict)
    rewards: ByAgent = field(default_factory=dict)
    terminateds: ByAgent = field(default_factory=dict)
    truncateds: ByAgent = field(default_factory=dict)
    infos: ByAgent = field(default_factory=dict)
    actors: list[Any] = field(default_factory=list)

    def ends(self, agent_id: Hashable) -> bool:
        """Whether this step terminates or truncates the agent."""
        flags = (self.terminateds, self.truncateds)
        return any(by_agent.get(key) for by_agent in flags for key in (agent_id, ALL))


class Driver(ABC):
    """Runs one episode of an env, and notes where the env breaks its protocol.

    Attributes:
        env_t: The env step of the latest result. The reset is 0.
        running: False once the env can take no further step, whether or not it ended properly.
        restarted: Whether the env has begun another game by itself, at the end of this one.
        on_last_move: Is called before steps that only clear a finished game away, if there are any.
        violations: The breaks that the episode itself cannot see, since they lie in the env's API.
    """

    multi_agent = True

    def __init__(self, env: Any) -> None:
        self.env = env
        self.env_t = 0
        self.running = True
        self.restarted = False
        self.on_last_move: Callable[[], None] | None = None
        self.violations: list[Violation] = []
        self._reported: set[Hashable] = set()

    @abstractmethod
    def reset(self, seed: int | None) -> EnvResult | None:
        """Start the episode. None means that the env's answer could not be read."""

    def resume(self, seed: int | None) -> EnvResult | None:
        """Start the episode on an env that has `restarted`."""
        return self.reset(seed)

    @abstractmethod
    def step(self, actions: ByAgent) -> EnvResult | None:
        """Take env step `env_t`. None means that the env's answer could not be read."""

    def space(self, kind: str, agent_id: Any) -> Space[Any] | None:
        """The agent's "observation" or "action" space, or None if the env declares none."""
        shared = env_attribute(self.env, f"{kind}_space")
        getter = shared if callable(shared) else env_attribute(self.env, f"get_{kind}_space")
        try:
            if getter is not None:
                space = getter(agent_id)
            elif (by_agent := env_attribute(self.env, f"{kind}_spaces")) is not None:
                space = by_agent[agent_id]
            elif self.multi_agent and isinstance(shared, spaces.Dict) and agent_id in shared.spaces:
                space = shared[agent_id]
            else:
                space = shared
        except (LookupError, AttributeError, NotImplementedError):
            return None
        return space if isinstance(space, Space) else None

    def report(self, code: str, agent_id: Hashable, message: str, data: Any = None) -> None:
        """Keep a violation at the current env step."""
        self.violations.append(Violation(code, agent_id, self.env_t, message, freeze(data)))

    def report_once(self, code: str, agent_id: Hashable, message: str, data: Any = None) -> None:
        """The same for a habit, which would otherwise mark every step of the episode."""
        if (agent_id, message) not in self._reported:
            self._reported.add((agent_id, message))
            self.report(code, agent_id, message, data)

    def report_vanished(self, agent_id: Hashable) -> None:
        """For PettingZoo envs, which must end an agent before they drop it."""
        self.report_once(
            "left-without-end",
            agent_id,
            f"Agent {agent_id!r} is gone from env.agents, but was never reported as terminated or "
            "truncated, so its data has no ending. Report one of the two before removing it.",
        )

    def give_up(self, code: str, agent_id: Hashable, message: str, data: Any = None) -> None:
        """Keep a violation after which the env cannot go on."""
        self.report(code, agent_id, f"{message} The recording stops here.", data)
        self.running = False

    def end_early(self) -> None:
        self.give_up(
            "ended-early",
            None,
            "Every agent that has observed so far is done, which ends an episode, but "
            "the env wants to go on. Keep one agent alive, or end the env's episode.",
        )

    def call_reset(self, seed: int | None) -> Any:
        """Call the env's `reset`, with the seed if there is one and `reset` takes it."""
        if seed is None:
            return self.env.reset()
        if takes_seed(self.env.reset):
            return self.env.reset(seed=seed)
        self.report(
            "no-seed",
            None,
            "reset() takes no seed, so this episode may not be repeatable. "
            "Define it as reset(self, *, seed=None, options=None).",
        )
        return self.env.reset()


def takes_seed(reset: Any) -> bool:
    """Whether it is a function that can be called with `seed=`."""
    try:
        inspect.signature(reset).bind_partial(seed=0)
    except TypeError:
        return False
    except ValueError:  # compiled code that shows no signature
        pass
    return True


def env_attribute(env: Any, name: str) -> Any:
    """An attribute of the env, or of the env inside its wrappers, or None."""
    value = getattr(env, name, None)
    return getattr(getattr(env, "unwrapped", None), name, None) if value is None else value


def is_zero(reward: Any) -> bool:
    """Whether a reward is a plain 0, which says nothing about an agent that has not acted."""
    if is_tensor(reward):
        return bool(reward.ndim == 0 and not reward.is_meta and reward == 0)
    return np.isscalar(reward) and is_reward(reward) and bool(reward == 0)


def describe(value: Any) -> str:
    """A value's kind in a few words, for a message about a wrong return."""
    if value is None:
        return "None"
    if isinstance(value, np.ndarray):
        return f"an array of shape {value.shape}"
    size = f" of {len(value)}" if isinstance(value, tuple | list | Mapping) else ""
    return f"a value of type {type(value).__name__}{size}"
