"""Envs whose `step` returns the step's results: Gymnasium, RLlib-style and PettingZoo parallel."""

import copy
from collections.abc import Hashable, Mapping
from typing import Any

import gymnasium
import numpy as np

from epviz.engine.leaves import to_host
from epviz.engine.transitions import ALL
from epviz.envs.driver import ByAgent, Driver, EnvResult, describe, is_zero
from epviz.extras import is_a

_FIVE = "(observation, reward, terminated, truncated, info)"


class _ReturningDriver(Driver):
    """Unpacks what `reset` and `step` return, in the old Gym forms too."""

    def _reset_env(self, seed: int | None) -> tuple[Any, Any]:
        result = self.call_reset(seed)
        if isinstance(result, tuple | list) and len(result) == 2 and self._is_pair(*result):
            return result[0], result[1]
        self.report(
            "bad-return",
            None,
            f"reset() must return (observation, info), but returned {describe(result)}. "
            "It was read as the observation alone.",
        )
        return result, {}

    def _is_pair(self, observation: Any, info: Any) -> bool:
        """Tells (observation, info) from an old env's observation that has two parts."""
        return info is None or isinstance(info, Mapping) or isinstance(observation, Mapping)

    def _step_env(self, action: Any) -> tuple[Any, ...] | None:
        result = self.env.step(action)
        size = len(result) if isinstance(result, tuple | list) else None
        if size == 5:
            return tuple(result)
        if size == 4:
            self.report_once(
                "bad-return",
                None,
                f"step() must return {_FIVE}, but returns four values, as old Gym envs do. "
                'Its "done" was read as terminated, unless the info says "TimeLimit.truncated".',
            )
            observation, reward, done, info = result
            return (observation, reward, *self._split_done(done, info), info)
        self._unreadable(f"step() must return {_FIVE}, not {describe(result)}.", result)
        return None

    def _unreadable(self, problem: str, result: Any) -> None:
        """The step is not recorded, so its violation goes on the last one that is."""
        self.env_t = max(self.env_t - 1, 0)
        self.give_up("bad-return", None, problem, {"returned": result})

    def _split_done(self, done: Any, info: Any) -> tuple[Any, Any]:
        timed_out = isinstance(info, Mapping) and info.get("TimeLimit.truncated")
        return (False, done) if timed_out else (done, False)

    def _flag(self, value: Any, name: str, agent_id: Hashable) -> bool:
        if type(value) is bool:
            return value
        if np.shape(value) in ((), (1,)) and not isinstance(value, Mapping | str):
            return bool(value)
        hint = ""
        if isinstance(value, Mapping) and not self.multi_agent:
            hint = " A multi-agent env is recognised by its possible_agents attribute."
        flags = list(value.values()) if isinstance(value, Mapping) else to_host(value)
        message = f"{name} must be True or False, but is {describe(value)}."
        self.report_once("bad-return", agent_id, f"{message} It counts once all are true.{hint}")
        return bool(np.size(flags) and np.all(np.asarray(flags, dtype=object)))

    def _dict(self, value: Any, name: str) -> ByAgent:
        if isinstance(value, Mapping):
            return dict(value)
        message = f"{name} must be a dict, but is {describe(value)}, and was left out."
        self.report_once("bad-return", None, message, {name: value})
        return {}


class GymnasiumDriver(_ReturningDriver):
    """A single agent, whose id is None."""

    multi_agent = False

    def reset(self, seed: int | None) -> EnvResult:
        observation, info = self._reset_env(seed)
        return EnvResult({None: observation}, infos={None: self._dict(info, "info")}, actors=[None])

    def step(self, actions: ByAgent) -> EnvResult | None:
        result = self._step_env(actions[None])
        if result is None:
            return None
        observation, reward, terminated, truncated, info = result
        step = EnvResult(
            observations={None: observation},
            rewards={None: reward},
            terminateds={ALL: self._flag(terminated, "terminated", None)},
            truncateds={ALL: self._flag(truncated, "truncated", None)},
            infos={None: self._dict(info, "info")},
            actors=[None],
        )
        self.running = not step.ends(None)
        return step


class RllibDriver(_ReturningDriver):
    """Dicts by agent. The agents that observe act next, and "__all__" ends the episode."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._seen: set[Hashable] = set()
        self._ended: set[Hashable] = set()
        # Only an env that RLlib can run is held to what RLlib demands.
        inner = env.unwrapped if isinstance(env, gymnasium.Wrapper) else env
        self._needs_all = is_a(inner, "ray", "MultiAgentEnv")

    def reset(self, seed: int | None) -> EnvResult | None:
        observations, infos = self._reset_env(seed)
        return self._read(observations, {}, {}, {}, infos)

    def step(self, actions: ByAgent) -> EnvResult | None:
        result = self._step_env(dict(actions))
        if result is None:
            return None
        if self._needs_all and isinstance(result[2], Mapping) and ALL not in result[2]:
            self.report_once(
                "missing-all",
                None,
                'step() returned terminateds with no "__all__", on which RLlib\'s env runners '
                "raise a KeyError.",
            )
        return self._read(*result)

    def _read(
        self, observations: Any, rewards: Any, terminateds: Any, truncateds: Any, infos: Any
    ) -> EnvResult | None:
        if not isinstance(observations, Mapping):
            self._unreadable(
                f"Observations must be a dict by agent id, not {describe(observations)}. "
                "A single-agent env is recognised by its action_space attribute.",
                observations,
            )
            return None
        step = EnvResult(
            dict(observations),
            self._dict(rewards, "rewards"),
            self._flags(terminateds, "terminateds"),
            self._flags(truncateds, "truncateds"),
            self._dict(infos, "infos"),
        )
        self._seen.update(observations)
        named = (*observations, *step.terminateds, *step.truncateds)
        self._ended.update(agent for agent in named if agent in self._seen and step.ends(agent))
        self._plan_next(step)
        return step

    def _plan_next(self, step: EnvResult) -> None:
        step.actors = [agent for agent in step.observations if agent not in self._ended]
        # With no word on "__all__", the end of the last agent is the end of the episode.
        goes_on = ALL in step.terminateds or ALL in step.truncateds or self._seen != self._ended
        self.running = bool(goes_on or not self._seen) and not step.ends(ALL)

    def _flags(self, flags: Any, name: str) -> ByAgent:
        if isinstance(flags, Mapping):
            return {agent: self._flag(flag, f"{name}[...]", agent) for agent, flag in flags.items()}
        message = f'{name} must be a dict, but is {describe(flags)}, and was read as "__all__".'
        self.report_once("bad-return", None, message)
        return {ALL: self._flag(flags, name, None)}

    def _split_done(self, done: Any, info: Any) -> tuple[Any, Any]:
        if not (isinstance(done, Mapping) and isinstance(info, Mapping)):
            return done, {}
        terminateds, truncateds = {}, {}
        for agent, flag in done.items():
            terminateds[agent], truncateds[agent] = super()._split_done(flag, info.get(agent))
        return terminateds, truncateds


class ParallelDriver(RllibDriver):
    """PettingZoo's parallel API: `env.agents` says who acts, and ends the episode when empty."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._listed: dict[Hashable, None] = {}

    def _plan_next(self, step: EnvResult) -> None:
        listed = dict.fromkeys(self.env.agents)
        for agent in {**self._listed, **step.observations}:
            if agent not in listed and agent not in self._ended:
                self.report_vanished(agent)
        # This API makes an env pay an agent in the step in which it joins, if only 0.
        for agent in step.observations.keys() - self._listed.keys():
            if is_zero(step.rewards.get(agent)):
                del step.rewards[agent]
        self._listed, step.actors = listed, list(listed)
        self.running = bool(listed) and not step.ends(ALL)


class TurnBasedDriver(ParallelDriver):
    """PettingZoo's `turn_based_aec_to_parallel`, which shows all agents every step but moves one.

    As in the AEC game inside it, an agent observes on its turn and at its end.
    """

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._game = turn_based_game(env)
        self._playing: set[Hashable] = set()  # agents that have had a turn and not ended
        self._retired: set[Hashable] = set()

    def _plan_next(self, step: EnvResult) -> None:
        super()._plan_next(step)
        # A game that restarts itself lists its agents again, but shows none of the new game.
        if self._seen == self._ended and self._listed.keys() <= self._ended:
            self.running = False
        step.actors = [self._game.agent_selection] if self.running else []
        ending = {a for a in step.observations if step.ends(a) and a not in self._retired}
        shown = ending.union(step.actors)
        step.observations = {a: seen for a, seen in step.observations.items() if a in shown}
        # The wrapper writes "active_agent" into the game's own dicts, through no fault of it.
        step.infos = {a: copy.copy(info) for a, info in step.infos.items() if a in shown}
        moved = shown & self._playing
        step.rewards = {a: r for a, r in step.rewards.items() if a in moved or not is_zero(r)}
        self._playing = (self._playing | shown) - ending
        self._retired |= ending


def turn_based_game(env: Any) -> Any:
    """The AEC env in a `turn_based_aec_to_parallel`, under any other wrappers, or None."""
    while not is_a(env, "pettingzoo", "turn_based_aec_to_parallel_wrapper"):
        if not is_a(env, "pettingzoo", "BaseParallelWrapper"):
            return None
        env = env.env
    return env.aec_env
