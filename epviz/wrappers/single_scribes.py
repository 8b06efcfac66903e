"""Logging one env. The drivers that `record` uses read its results, and note its violations."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any

import numpy as np
from gymnasium import Space

from epviz.engine.assembly import LoggedStep
from epviz.engine.multi_agent import DEFAULT_MODULE_ID
from epviz.engine.transitions import ALL
from epviz.envs.driver import ByAgent, Driver, EnvResult, describe
from epviz.envs.playthrough import driver_class
from epviz.envs.rendering import layers_of, take_frame
from epviz.extras import is_a
from epviz.wrappers.lone_logs import LastStep, LoneLog
from epviz.wrappers.scribes import Scribe, WrappedLog

_NOTHING: ByAgent = {}


class Echo:
    """Stands in for an env that has been called already, and answers as it did."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self.answer: Any = None

    def step(self, *action: Any) -> Any:
        return self.answer

    reset = step

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)


class _PlayedLog(WrappedLog):
    def __init__(self, key: str, reset: LoggedStep, driver: Driver) -> None:
        super().__init__(key, reset)
        self._driver = driver
        self._spaces: dict[Hashable, tuple[Any, Any]] = {}
        self.playing: set[Hashable] = set()

    def meet(self, agents: ByAgent) -> None:
        """Asks for spaces as agents appear, since some envs make up their agents as they go."""
        for agent in agents:
            if agent not in self._spaces:
                space = self._driver.space
                self._spaces[agent] = space("observation", agent), space("action", agent)
                self.playing.add(agent)

    def _roster(self, agents: ByAgent) -> dict[str, Any]:
        spaces = {agent: self._spaces[agent] for agent in agents if agent in self._spaces}
        return {
            "multi_agent": True,
            "agent_episode_ids": {agent: f"{self.id}-{agent}" for agent in agents},
            "modules": dict.fromkeys(agents, DEFAULT_MODULE_ID),
            "observation_spaces": {agent: pair[0] for agent, pair in spaces.items()},
            "action_spaces": {agent: pair[1] for agent, pair in spaces.items()},
        }


class SingleScribe(Scribe):
    """For a PettingZoo parallel env. The scribes of other single envs build on it."""

    def _start(self) -> None:
        super()._start()
        self._kind, self._echo = driver_class(self.env), Echo(self.env)
        self._driver: Any = None  # Of the running episode, whether or not it is kept.
        self._log: Any = None
        self._has_ended = False
        self._ended_log: Any = None  # That of the episode that has ended, if it is kept.
        self._sent = _NOTHING
        self._restarts = False  # Whether a step after the end is a reset.

    def _before_reset(self, options: Any) -> None:
        self._close(abandoned=True)

    def _after_reset(self, result: Any) -> None:
        key = self._next_key()
        if key is not None or self._restarts:
            self._driver = self._kind(self.env)
            self._driver.env, self._echo.answer = self._echo, result
            self._begin(key, self._driver.reset(None) or EnvResult())
            self._draw()

    def _before_step(self, actions: Any) -> None:
        if self._log is not None:
            self._sent = self._copier.copy(dict(actions))
            if not self._log.stop:
                self._stamp(self._log, 0)

    def _after_step(self, result: Any) -> None:
        if (driver := self._driver) is not None:
            self._echo.answer = result
            driver.env_t += 1
            step = driver.step({None: None})
            if step is not None and self._log is not None:
                self._add(self._log, step, self._sent, self._outputs)
                self._draw()
            self._settle()
        elif self._has_ended and self._restarts:
            self._has_ended = False
            self._after_reset((result[0], result[4]))
        elif self._has_ended:
            self._step_on(self._ended_log)

    def _begin(self, key: str | None, step: EnvResult) -> None:
        if key is not None:
            seen = self._copier.copy(step.observations), self._copier.copy(step.infos)
            reset = LoggedStep(*seen, *[_NOTHING] * 6)
            self._log = log = _PlayedLog(key, reset, self._driver)
            self._keep(log)
            self._look_at(log, step, reset)
        self._settle()

    def _add(self, log: _PlayedLog, step: EnvResult, actions: ByAgent, outputs: Any) -> None:
        copy = self._copier.copy
        logged = LoggedStep(
            copy(step.observations),
            copy(step.infos) if any(step.infos.values()) else _NOTHING,
            actions,
            copy(step.rewards),
            _raised(step.terminateds),
            _raised(step.truncateds),
            outputs,
            _NOTHING,
        )
        log.add(logged)
        self._look_at(log, step, logged)
        if logged.terminateds or logged.truncateds:
            log.playing.difference_update(logged.terminateds, logged.truncateds)
            if self._driver.running and not log.playing:
                self._driver.end_early()

    def _look_at(self, log: _PlayedLog, step: EnvResult, logged: LoggedStep) -> None:
        log.meet(logged.observations)
        log.watch("observations", step.observations, logged.observations)
        if logged.infos:
            log.watch("infos", step.infos, logged.infos)

    def _settle(self) -> None:
        """Keeps what the driver has found, and ends the episode with it."""
        driver = self._driver
        if driver.violations:
            found, driver.violations = driver.violations, []
            if self._log is not None:
                self._log.add_violations(found)
        if not driver.running:
            self._ended_log = self._log
            self._close()
            self._has_ended = True

    def _draw(self) -> None:
        if self._log is not None and self._log.is_filmed:
            self._log.add_frame(self._shoot(partial(take_frame, self.env)))

    def _close(self, abandoned: bool = False, raised: str | None = None) -> None:
        if self._log is not None:
            self._log.close(abandoned, raised)
        self._log, self._driver, self._has_ended = None, None, False

    def _lose(self, error: BaseException | None) -> None:
        self._close(raised=self._words(error))

    def _checked(self, outputs: Mapping[Any, Any]) -> Mapping[Any, Any]:
        for agent, own in outputs.items():
            if not isinstance(own, Mapping):
                raise TypeError(
                    'Expected the outputs by agent, such as {agent_id: {"vf_preds": ...}}, got '
                    f"{describe(own)} under {agent!r}."
                )
        return {agent: dict(own) for agent, own in outputs.items()}

    def _merge(self, target: dict[Any, Any], outputs: dict[Any, Any]) -> None:
        for agent, own in outputs.items():
            target.setdefault(agent, {}).update(own)


class GymnasiumScribe(SingleScribe):
    def _start(self) -> None:
        super()._start()
        self._restarts = any(is_a(env, "gymnasium", "Autoreset") for env in layers_of(self.env))

    def _begin(self, key: str | None, step: EnvResult) -> None:
        if key is not None:
            observation, info = step.observations[None], step.infos[None]
            seen, told = self._copier.copy(observation), self._copier.copy(info)
            spaces = _space(self.env, "observation_space"), _space(self.env, "action_space")
            self._log = LoneLog(key, seen, told, spaces)
            self._keep(self._log)
            self._log.watch_own(observation, seen, info, told)
        self._settle()

    def _before_step(self, actions: Any) -> None:
        if self._log is not None:
            self._sent = self._copier.copy(actions)
            if not self._log.stop:
                self._stamp(self._log, 0)

    def _after_step(self, result: Any) -> None:
        if self._log is None or not _goes_on(result):
            super()._after_step(result)
            return
        self._driver.env_t += 1
        self._add_row(self._log, result[0], result[1], result[4])
        if self._log.is_filmed:
            self._draw()

    def _add(self, log: Any, step: EnvResult, actions: Any, outputs: Any) -> None:
        flags = (step.terminateds[ALL], step.truncateds[ALL]) if step.ends(None) else None
        self._add_row(log, step.observations[None], step.rewards[None], step.infos[None], flags)

    def _add_row(
        self, log: LoneLog, observation: Any, reward: Any, info: Any, flags: Any = None
    ) -> None:
        copy = self._copier.copy
        seen, told = copy(observation), copy(info) if info else _NOTHING
        row = self._sent, seen, copy(reward), told, self._outputs
        # Ctrl-C lands in calls and loops, so it cannot part an ending from its row.
        log.ending = flags and LastStep(seen, told, *flags)
        log.rows.append(row)
        log.stop += 1
        log.watch_own(observation, seen, info or None, told)

    def _checked(self, outputs: Mapping[Any, Any]) -> Mapping[Any, Any]:
        return outputs

    def _merge(self, target: dict[Any, Any], outputs: dict[Any, Any]) -> None:
        target.update(outputs)


def _space(env: Any, name: str) -> Any:
    space = getattr(env, name, None)
    return space if isinstance(space, Space) else None


def _goes_on(result: Any) -> bool:
    """Whether it is a step in due form that ends nothing, on which a driver has nothing to say."""
    if type(result) is not tuple or len(result) != 5:
        return False
    _, _, terminated, truncated, info = result
    return (
        (terminated is False or terminated is np.False_)
        and (truncated is False or truncated is np.False_)
        and type(info) is dict
    )


def _raised(flags: ByAgent) -> ByAgent:
    return {agent: True for agent in flags if flags[agent]} if any(flags.values()) else _NOTHING
