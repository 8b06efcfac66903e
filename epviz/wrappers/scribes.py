"""What all wrappers share: which episodes are kept, when they are written, and faults."""

from __future__ import annotations

import os
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from epviz.engine.errors import require_int
from epviz.engine.film import Frame
from epviz.engine.leaves import is_tensor, to_host
from epviz.engine.values import map_leaves
from epviz.envs.driver import describe
from epviz.envs.rendering import Camera
from epviz.io.formats.capture import Mishap, writer
from epviz.io.formats.capture.copies import Copier
from epviz.io.formats.capture.folders import writer_name
from epviz.io.formats.capture.interrupts import Interrupts
from epviz.io.formats.capture.quotas import Limits
from epviz.io.formats.capture.unwritten import StepLog, in_words

IDLE = 0.25
"""The seconds without a step after which a thread writes what is waiting."""

_SCRIBES: weakref.WeakSet[Scribe] = weakref.WeakSet()


class WrappedLog(StepLog):
    """An episode that a wrapper keeps.

    Attributes:
        is_closed: It gets no more steps.
        was_stepped_on: The loop went on after its end, with no reset.
    """

    is_closed = was_stepped_on = False

    def close(self, abandoned: bool = False, raised: str | None = None) -> None:
        self.is_closed, self._abandoned, self.raised = True, abandoned, raised

    def step_on(self) -> None:
        self.was_stepped_on = True
        self._mishaps.append((Mishap.STEPPED_ON.value, self._length, self._length))

    @property
    def _length(self) -> int:
        return self.stop

    def _has_news(self) -> bool:
        self._written = {}  # No trainer's chunks will refer to these.
        return super()._has_news() or bool(self.stop and self.raised)


class Scribe(ABC):
    """Logs what passes through a wrapper. What fails here costs episodes, and never the run.

    A wrapper calls `reset`, or `send` and then `receive`. A copy, whether by pickle or by fork,
    starts afresh in a folder of its own, and keeps episodes from its next reset on. Users' pickles
    name the subclasses.
    """

    def __init__(self, env: Any, limits: Mapping[str, Any]) -> None:
        self.env, self.limits = env, Limits.checked(**limits)
        self._start()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.env, self.limits._asdict())

    def _start(self) -> None:
        limits, self._token = self.limits, os.urandom(4).hex()  # No seeded generator is drawn from.
        name = writer_name("env", 0, self._token)
        run = (lambda: self._token) if limits.when_full == "rotate" else None
        self._sink = writer.Sink(Path(limits.folder, name), limits.max_bytes, self._settings, run)
        self._copier = Copier(self._sink.unstorable)
        every = limits.render_every
        self._camera = None if every is None else Camera(every, self._without_frames)
        self._lock, self._interrupts = threading.RLock(), Interrupts()
        self._kept: list[Any] = []  # The logs that may have something to write, oldest first.
        self._episodes = self._steps = 0
        self._iteration: int | None = None
        self._noted: dict[Any, Any] = {}  # The outputs for the next step.
        self._outputs: dict[Any, Any] | None = None  # Those of the last, until it is written.
        self._is_stepping = self._notes_late = self._is_watched = False
        self._forces = False  # Whether a tensor has needed more than a plain `numpy()`.
        self._due, self._bytes_due = time.monotonic() + writer.INTERVAL, self._sink.file_bytes // 2
        _SCRIBES.add(self)

    # The wrapper's calls

    def reset(self, reset: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            self._safely(self._before_reset, kwargs.get("options"))
            self._is_stepping, self._noted = False, {}
            result = reset(*args, **kwargs)
            self._safely(self._after_reset, result)
        except BaseException as error:
            self._fail(error)
            raise
        return result

    def step(self, step: Callable[[Any], Any], actions: Any) -> Any:
        self.send(actions)
        return self.receive(step, actions)

    def send(self, actions: Any) -> None:
        if self._is_stepping:  # The last step's results never came through here.
            self._safely(self._lose, None)
        self._is_stepping = True
        taken = self._copier.taken + (0 if self._camera is None else self._camera.taken)
        if (taken > self._bytes_due or time.monotonic() > self._due) and not self._sink.full:
            self._bytes_due = taken + self._sink.file_bytes // 2
            self._write_whole(self._sink.flush_soon)
        if self._sink.full:
            self._kept = []
            return
        with self._lock:  # As `_safely` does. Each call counts here, with a model run in between.
            try:
                self._before_step(actions)
            except Exception as error:
                self._leave_out(error)

    def receive(self, step: Callable[..., Any], *args: Any) -> Any:
        try:
            result = step(*args)
            if not self._sink.full:
                with self._lock:
                    try:
                        self._outputs, self._noted = self._noted, {}
                        self._after_step(result)
                        self._steps += 1
                        if not self._is_watched:
                            self._watch_for_idling()
                    except Exception as error:
                        self._leave_out(error)
        except BaseException as error:  # The steps that led to it are the ones to look at.
            self._fail(error)
            raise
        self._is_stepping = False
        return result

    def note(self, outputs: Any, iteration: int | None, after_step: bool) -> None:
        if iteration is not None:
            require_int("iteration", iteration, least=0)
            self._iteration = int(iteration)
        if outputs is not None:
            if not isinstance(outputs, (dict, Mapping)):  # The first is far quicker to test.
                raise TypeError(
                    'Expected the outputs as a dict, such as {"vf_preds": ...}, got '
                    f"{describe(outputs)}."
                )
            self._safely(self._attach, self._checked(outputs), after_step)

    def flush(self) -> None:
        self._write_whole(self._sink.flush)

    def close(self) -> None:
        self._safely(self._before_close)
        self.flush()

    # What each kind of env fills in

    @abstractmethod
    def _before_reset(self, options: Any) -> None: ...

    @abstractmethod
    def _after_reset(self, result: Any) -> None: ...

    @abstractmethod
    def _before_step(self, actions: Any) -> None: ...

    @abstractmethod
    def _after_step(self, result: Any) -> None: ...

    @abstractmethod
    def _lose(self, error: BaseException | None) -> None:
        """Ends the running episodes where they are, since their logs may lack a step."""

    @abstractmethod
    def _checked(self, outputs: Mapping[Any, Any]) -> Mapping[Any, Any]:
        """The outputs in the form in which a step keeps them. Raises if they cannot be a step's."""

    def _before_close(self) -> None:
        self._lose(None)

    def _take(self) -> list[Any]:
        """The records of all that is waiting."""
        return [record for log in self._kept for record in log.take()]

    def _own_settings(self) -> dict[str, Any]:
        return {"num_envs": 1}

    # Episodes

    def _next_key(self) -> str | None:
        """For an episode that begins. None if it is not to be kept."""
        number, self._episodes = self._episodes, self._episodes + 1
        return None if number % self.limits.every else f"{self._token}-{number}"

    def _keep(self, log: WrappedLog) -> None:
        self._kept.append(log)
        log.is_filmed = self._camera is not None and self._camera.films_next(self.env)

    def _stamp(self, log: WrappedLog, index: int) -> None:
        """At its first step, which may be an iteration later than its reset."""
        log.stamp, log.place = (self._iteration, None, round(time.time(), 3)), (index, self._steps)

    def _shoot(self, take: Callable[[], Frame | None]) -> Frame | None:
        return None if self._camera is None else self._camera.shoot(take)

    def _attach(self, outputs: Mapping[Any, Any], after_step: bool) -> None:
        self._notes_late = after_step
        if (target := self._outputs if after_step else self._noted) is None:
            text = "leaves out outputs that were noted after a step, since it holds no such step."
            self._sink.warn("outputs", text)
        else:
            self._merge(target, {name: self._on_host(part) for name, part in outputs.items()})

    def _merge(self, target: dict[Any, Any], outputs: dict[Any, Any]) -> None:
        target.update(outputs)

    def _on_host(self, leaf: Any) -> Any:
        """A copy, with other libraries' arrays in numpy."""
        if is_tensor(leaf):
            try:  # Forcing takes four calls to torch, and `to_host` six.
                leaf = leaf.numpy(force=True) if self._forces else leaf.numpy()
            except (TypeError, RuntimeError):  # Its device, gradient, dtype or kind of view.
                leaf, self._forces = to_host(leaf), True
        elif isinstance(leaf, (dict, tuple, list)):
            return map_leaves(self._on_host, leaf)
        elif hasattr(leaf, "__array__"):
            leaf = leaf.__array__()
        is_number = type(leaf) is np.ndarray and not leaf.ndim
        return self._copier.copy(leaf[()] if is_number else leaf)

    def _step_on(self, log: WrappedLog | None) -> None:
        """The loop has stepped an env after its episode, of which this is the log if it is kept."""
        if log is not None and not log.was_stepped_on:
            log.step_on()
            if log not in self._kept:
                self._kept.append(log)
        self._sink.warn(
            "ended",
            "leaves out the steps that an env takes after its episode has ended. The loop did not "
            "reset it.",
        )

    # Faults

    def _safely(self, work: Callable[..., Any], *args: Any) -> None:
        if self._sink.full:
            self._kept = []
            return
        with self._lock:
            try:
                work(*args)
            except Exception as error:
                self._leave_out(error)

    def _leave_out(self, error: Exception) -> None:
        text = f"left out part of an episode after {error!r:.300}. Training goes on."
        self._sink.warn("error", text)
        self._lose(None)

    def _fail(self, error: BaseException) -> None:
        self._safely(self._lose, error)
        self._steps += self._is_stepping
        self._is_stepping = False
        self.flush()

    def _without_frames(self, why: str) -> None:
        self._sink.warn("frames", f"leaves out frames, and training goes on. {why}")

    @staticmethod
    def _words(error: BaseException | None) -> str | None:
        """Ctrl-C and an exit say nothing about the env."""
        return in_words(error) if isinstance(error, Exception) else None

    # Writing

    def _write_whole(self, flush: Callable[[], None]) -> None:
        """Ctrl-C waits until it is done."""
        with self._lock, self._interrupts.watched():
            self._interrupts.held(self._safely, self._write, flush)

    def _write(self, flush: Callable[[], None]) -> None:
        self._due, self._outputs = time.monotonic() + writer.INTERVAL, None
        closed = [log.key for log in self._kept if log.is_closed]
        try:
            for record in self._take():
                self._sink.add([record])
        finally:
            self._kept = [log for log in self._kept if not log.is_closed]
        self._sink.close_episodes(closed)
        flush()

    def _watch_for_idling(self) -> None:
        if not self._is_watched and self._kept:
            self._is_watched = True
            # Python waits for it on exit, in a worker process too, where `atexit` does not run.
            is_exiting = not threading.main_thread().is_alive()
            threading.Thread(target=self._write_when_idle, name="epviz", daemon=is_exiting).start()

    def _write_when_idle(self) -> None:
        steps = None
        while steps != self._steps and threading.main_thread().is_alive():
            steps = self._steps
            time.sleep(IDLE)
        with self._lock:
            # A step whose outputs are still to come waits for them, but not for ever.
            waits = self._notes_late and self._outputs == {}
        time.sleep(writer.INTERVAL if waits and threading.main_thread().is_alive() else 0)
        with self._lock:
            self._is_watched = False
            if not threading.main_thread().is_alive():
                self._safely(self._write, self._sink.flush)
            elif steps == self._steps:
                self._safely(self._write, self._sink.flush_soon)
            else:
                self._watch_for_idling()

    def _settings(self) -> dict[str, Any]:
        """What checks need to know about the run, as plain JSON."""
        settings = {"trainer_unknown": True, "wrapper": self._token, "every": self.limits.every}
        if self._camera is not None:
            settings.update(render_every=self.limits.render_every, no_frames=self._camera.no_frames)
        return settings | self._own_settings()


class Capturing:
    """The methods that every wrapper has beside its env's."""

    _scribe: Scribe

    def note(
        self, outputs: Any = None, *, iteration: int | None = None, after_step: bool = False
    ) -> None:
        """Attaches what only the training loop knows.

        Args:
            outputs: What the policy put out for the next `step`, by name, such as "vf_preds",
                "action_logp" and "action_dist_inputs". For a vector env each has a row for each
                env. For a PettingZoo env it is a dict of such dicts by agent.
            iteration: Episodes that take their first step from now on belong to it.
            after_step: The outputs are those of the `step` that was just taken.
        """
        self._scribe.note(outputs, iteration, after_step)

    def flush(self) -> None:
        """Writes all steps so far, so that the folder can be read at once."""
        self._scribe.flush()


def _start_afresh() -> None:
    for scribe in list(_SCRIBES):
        scribe._start()


if hasattr(os, "register_at_fork"):  # Windows does not fork.
    os.register_at_fork(after_in_child=_start_afresh)
