"""Logging a PettingZoo AEC env, whose loop fetches a move's results itself, turn by turn."""

from __future__ import annotations

from collections.abc import Hashable
from functools import partial
from typing import Any

from epviz.engine.film import Frame
from epviz.envs.aec import AecDriver
from epviz.envs.driver import ByAgent, EnvResult
from epviz.envs.rendering import take_frame
from epviz.wrappers.single_scribes import Echo, SingleScribe


class _AecEcho(Echo):
    """`answer` holds the observations that the loop has fetched since its last step, by agent."""

    def observe(self, agent: Hashable) -> Any:
        return self.answer[agent] if agent in self.answer else self._env.observe(agent)

    def last(self) -> tuple[Any, ...]:
        agent = self._env.agent_selection
        if agent not in self.answer:
            return tuple(self._env.last())
        return self.answer[agent], *self._env.last(observe=False)[1:]


class _AecListener(AecDriver):
    """Takes the steps of `AecDriver._advance` one by one, as the loop comes to them.

    Attributes:
        step_so_far: The results of the last move or the reset, until they are complete.
    """

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.step_so_far: EnvResult | None = EnvResult()
        self._retired: set[Hashable] = set()
        self._leaving: list[Hashable] = []  # The finished agent whose turn it is.
        self._was_last = False

    def moved(self) -> None:
        self.env_t += 1
        self.step_so_far, self._retired = self._paid(), set()

    def take_turn(self) -> None:
        step = self.step_so_far
        if step is not None and not self._leaving and self._has_turn(step, self._retired):
            agent = self.env.agent_selection
            if self._take_turn(step, agent):
                self._leaving, self._was_last = [agent], len(self.env.agents) == 1
            else:
                step.actors = [agent]

    def retired(self, error: BaseException | None = None) -> None:
        if self._leaving and self.step_so_far is not None:
            agent = self._leaving.pop()
            self._retired.add(agent)
            if error is None:
                self._notice_restart(self._was_last)
            else:
                self._fail_to_retire(self.step_so_far, agent, error)

    def finished_step(self) -> EnvResult | None:
        step = self.step_so_far
        if step is None or self._leaving or self._has_turn(step, self._retired):
            return None
        self.step_so_far = None
        return self._complete(step)

    def broken_off(self) -> EnvResult | None:
        """The loop has left the game. The endings that it did not fetch are still on the env."""
        self.take_turn()
        step, self.step_so_far = self.step_so_far, None
        if step is not None and not step.actors:
            self._keep_endings(step)
            self.running = not self._is_over()
        return step


class AecScribe(SingleScribe):
    def _start(self) -> None:
        super()._start()
        self._echo = _AecEcho(self.env)
        self._key: str | None = None
        self._move: tuple[ByAgent, Any] | None = None  # The last one's action and outputs.
        self._frame: Frame | None = None  # What the env drew after it.
        self._is_move = False

    def observed(self, agent: Hashable, observation: Any) -> None:
        if self._driver is not None:
            self._safely(self._observed, agent, observation)

    def _observed(self, agent: Hashable, observation: Any) -> None:
        if agent == self.env.agent_selection:
            self._echo.answer[agent] = observation
            self._driver.take_turn()
            self._collect()
        else:
            self._echo.answer[agent] = self._copier.copy(observation)

    def _before_reset(self, options: Any) -> None:
        self._break_off()
        self._close(abandoned=True)

    def _before_close(self) -> None:
        self._break_off()
        self._close()

    def _break_off(self) -> None:
        if self._log is not None and (step := self._driver.broken_off()) is not None:
            self._log_step(step)

    def _after_reset(self, result: Any) -> None:
        """An episode that is not kept is followed too, since the env may begin the next itself."""
        self._key, self._move, self._echo.answer = self._next_key(), None, {}
        self._driver, self._has_ended = _AecListener(self._echo), False

    def _before_step(self, actions: Any) -> None:
        if self._driver is not None:
            self._driver.take_turn()
            self._collect()
        self._is_move = self._driver is not None and self._driver.step_so_far is None
        if self._is_move and self._log is not None:
            self._sent = {self.env.agent_selection: self._copier.copy(actions)}
            if not self._log.stop:
                self._stamp(self._log, 0)

    def _after_step(self, result: Any) -> None:
        self._echo.answer = {}
        if self._driver is None:
            if self._has_ended:
                self._step_on(self._ended_log)
            return
        if self._is_move:
            self._driver.moved()
            self._move = self._sent, self._outputs
            if self._log is not None and self._log.is_filmed:
                self._frame = self._shoot(partial(take_frame, self.env))
        else:
            self._driver.retired()
        self._collect()

    def _collect(self) -> None:
        driver = self._driver
        if (step := driver.finished_step()) is not None:
            self._log_step(step)
            if driver.restarted:
                self._after_reset(None)

    def _log_step(self, step: EnvResult) -> None:
        if self._move is None:
            self._begin(self._key, step)
            self._draw()
            return
        if self._log is not None:
            self._add(self._log, step, *self._move)
            self._log.add_frame(self._frame)
        self._frame = None
        self._settle()
        self._watch_for_idling()

    def _fail(self, error: BaseException) -> None:
        if self._driver is not None and self._is_stepping and isinstance(error, Exception):
            self._safely(self._driver.retired, error)
            self._safely(self._collect)
        super()._fail(error)

    def _attach(self, outputs: Any, after_step: bool) -> None:
        if after_step and self._move is not None and self._driver and self._driver.step_so_far:
            self._outputs = self._move[1]  # The move is not written before its results are in.
        super()._attach(outputs, after_step)
