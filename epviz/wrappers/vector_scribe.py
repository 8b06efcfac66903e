"""Logging a vector env. A step adds its batches to a tape, which is split when it is written."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from epviz.engine.film import Frame
from epviz.engine.values import leaves_of, same
from epviz.envs.driver import describe
from epviz.envs.rendering import frame_of, mode_of
from epviz.envs.vec_envs import (
    NEXT_STEP,
    SAME_STEP,
    Batch,
    GymnasiumVector,
    Sb3Vector,
    Vector,
    flags_of,
    is_vec_env,
    share_of,
)
from epviz.io.formats.capture.unwritten import Logged
from epviz.wrappers.lone_logs import LastStep, LoneLog
from epviz.wrappers.scribes import Scribe

_Taped = tuple[Any, Any, Any, dict[int, Any], Any]
"""Copies of a step's actions, observations and rewards, its infos by index, and its outputs."""


class _Lane(LoneLog):
    """One env's episode, as a stretch of the tape.

    Attributes:
        since: The tape's position of its first step, and `until` that after its last.
    """

    def __init__(self, key: str, vector: Vector, index: int, since: int, *first: Any) -> None:
        super().__init__(key, first[0], first[1], (vector.observation_space, vector.action_space))
        self._vector, self.index, self.since = vector, index, since
        self.until: int | None = None

    @property
    def _length(self) -> int:
        """`stop` counts only the steps that were taken off the tape."""
        return self.stop if self.until is None else self.until - self.since

    def add_shot(self, position: int, frame: Frame | None) -> None:
        if frame is not None:
            self._shots.append((position - self.since, frame))

    def latest(self, tape: list[_Taped], offset: int) -> Any:
        """Its last observation."""
        if tape and offset + len(tape) > self.since:
            return self._vector.observation(tape[-1][1], self.index)
        return self._latest[0]

    def take_from(self, tape: list[_Taped], offset: int) -> list[Logged]:
        """The record of its steps on a tape that begins at the position `offset`."""
        index, until = self.index, None if self.until is None else self.until - offset
        steps = tape[self.since + self.stop - offset : until]
        if not steps:
            return self._take_columns()
        self.stop += len(steps)
        actions, observations, rewards, infos, outputs = zip(*steps, strict=True)
        return self._take_columns(
            _shares(actions, index, self._vector.action_space),
            _shares(observations, index, self._vector.observation_space),
            _shares(rewards, index),
            [each.get(index, {}) for each in infos],
            [_outputs_of(each, index) if each else {} for each in outputs],
        )


def _shares(batches: Iterable[Any], index: int, space: Any = None) -> list[Any]:
    return [b[index] if type(b) is np.ndarray else share_of(b, index, space) for b in batches]


def _outputs_of(outputs: Any, index: int) -> Any:
    """A list has a row for each env, and a dict or tuple has parts, such as an LSTM's state."""
    if type(outputs) is dict:
        return {
            key: part[index] if type(part) is np.ndarray else _outputs_of(part, index)
            for key, part in outputs.items()
        }
    if isinstance(outputs, tuple):
        return tuple(_outputs_of(part, index) for part in outputs)
    return outputs[index]


class VectorScribe(Scribe):
    """For Gymnasium's vector envs and Stable-Baselines3's."""

    def _start(self) -> None:
        super()._start()
        self._vector = (Sb3Vector if is_vec_env(self.env) else GymnasiumVector)(self.env)
        self._tape: list[_Taped] = []
        self._offset = 0  # How many steps were taken off the tape.
        self._running: dict[int, _Lane] = {}
        self._latest: dict[int, _Lane] = {}  # Each env's latest episode, if it is kept.
        self._unstamped: list[_Lane] = []
        self._ended: list[int] = []  # The envs that have ended, and have not been reset since.
        self._asked: list[int] = []  # Those that the present `reset` is for.
        self._sent: Any = None

    @property
    def _position(self) -> int:
        return self._offset + len(self._tape)

    def _before_reset(self, options: Any) -> None:
        mask = options.get("reset_mask") if isinstance(options, Mapping) else None
        if self._is_stepping:
            self._lose(None)
        mask = [True] * self._vector.size if mask is None else flags_of(mask)
        self._asked = np.flatnonzero(mask).tolist()
        self._ended = [index for index in self._ended if not mask[index]]
        for index in self._asked:
            self._cut(index, abandoned=True)

    def _after_reset(self, result: Any) -> None:
        vector = self._vector
        observations, infos = vector.read_reset(result)
        if self._running and not isinstance(self.env.unwrapped, SyncVectorEnv | AsyncVectorEnv):
            self._notice_other_resets(observations)
        for index in self._asked:
            self._begin(index, self._position, observations, partial(vector.info, infos))

    def _notice_other_resets(self, observations: Any) -> None:
        """An env that vectorises itself may pass over the mask, and reset all."""
        for index, lane in list(self._running.items()):
            now = self._vector.observation(observations, index)
            if not same(now, lane.latest(self._tape, self._offset)):
                self._cut(index, abandoned=True)
                self._ended = []

    def _before_step(self, actions: Any) -> None:
        self._sent = self._copy(actions) if self._running else None

    def _after_step(self, result: Any) -> None:
        batch, taped = self._vector.read_step(result), None
        if self._unstamped:
            for lane in self._unstamped:
                self._stamp(lane, lane.index)
            self._unstamped = []
        if self._running:
            infos = {}
            for index in self._running if batch.infos else ():
                if info := self._vector.info(batch.infos, index):
                    infos[index] = self._copier.copy(info)
            seen, paid = self._copy(batch.observations), self._copy(batch.rewards)
            taped = self._sent, seen, paid, infos, self._outputs
        if (ended := batch.ended) or self._ended or self._camera is not None:
            self._turn_over(batch, ended, self._position + (taped is not None))
        if taped is not None:  # This comes last, so that an interrupted step is not on the tape.
            self._tape.append(taped)

    def _turn_over(self, batch: Batch, ended: list[int], position: int) -> None:
        """Ends, films and begins episodes, at the tape's position after this step."""
        vector, waiting = self._vector, self._ended
        filmed = [lane for lane in self._running.values() if lane.is_filmed] if self._camera else ()
        for index in ended:
            if index in self._running:
                self._end(self._running[index], batch, position)
        for lane in filmed:
            if lane.ending is None or vector.autoreset != SAME_STEP:
                self._draw(lane, position)
        self._ended = ended
        if vector.autoreset == SAME_STEP:
            waiting, self._ended = ended, []
        elif vector.autoreset != NEXT_STEP and waiting:
            for index in waiting:
                self._step_on(self._latest.get(index))
            waiting, self._ended = [], sorted({*waiting, *ended})
        for index in waiting:
            self._begin(index, position, batch.observations, partial(vector.first_info, batch))

    def _copy(self, batch: Any) -> Any:
        if type(batch) is np.ndarray and not batch.dtype.hasobject:
            self._copier.taken += batch.nbytes
            return batch.copy()
        return self._on_host(batch)

    def _begin(self, index: int, since: int, observations: Any, info_of: Any) -> None:
        self._latest.pop(index, None)
        if (key := self._next_key()) is not None:
            seen = self._copy(self._vector.observation(observations, index))
            info = self._copier.copy(info_of(index))
            lane = self._running[index] = _Lane(key, self._vector, index, since, seen, info)
            self._latest[index] = lane
            self._unstamped.append(lane)
            self._keep(lane)
            if lane.is_filmed:
                self._draw(lane, since)

    def _end(self, lane: _Lane, batch: Batch, until: int) -> None:
        index = lane.index
        observation, info = self._vector.final(batch, index)
        flags = batch.terminated[index], batch.truncated[index]
        lane.until = until
        lane.ending = LastStep(self._copy(observation), self._copier.copy(info), *flags)
        self._running.pop(index).close()

    def _cut(self, index: int, abandoned: bool = False, raised: str | None = None) -> None:
        if (lane := self._running.pop(index, None)) is not None:
            lane.until = max(self._position, lane.since)
            lane.close(abandoned, raised)

    def _draw(self, lane: _Lane, position: int) -> None:
        def take() -> Frame | None:
            return frame_of(self._vector.render(lane.index), mode_of(self.env))

        lane.add_shot(position, self._shoot(take))

    def _lose(self, error: BaseException | None) -> None:
        for lane in self._kept:
            if lane.until is not None and lane.until > self._position:
                lane.until, lane.ending = max(self._position, lane.since), None
                lane.close()
        for index in list(self._running):
            self._cut(index, raised=self._words(error))
        self._ended = []

    def _take(self) -> list[Any]:
        tape, offset = self._tape, self._offset
        self._tape, self._offset = [], self._position
        return [record for lane in self._kept for record in lane.take_from(tape, offset)]

    def _checked(self, outputs: Mapping[Any, Any]) -> Mapping[Any, Any]:
        size = self._vector.size
        for name, value in outputs.items():
            if (shape := getattr(value, "shape", ())) and shape[0] == size:
                continue
            for part in [value] if isinstance(value, list) else leaves_of(value):
                shape = (len(part),) if isinstance(part, list) else getattr(part, "shape", ())
                if shape[:1] != (size,):
                    got = f"the shape {tuple(shape)}" if shape else describe(part)
                    raise ValueError(
                        f"Expected the output {name!r} to have a row for each of the {size} envs, "
                        f"got {got}."
                    )
        return outputs

    def _own_settings(self) -> dict[str, Any]:
        return {"num_envs": self._vector.size, "autoreset": self._vector.autoreset}
