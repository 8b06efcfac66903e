"""Listening in on one env runner.

No callback of RLlib sees the env's own steps or the model's batch, so the recorder wraps the
methods of the runner object through which they pass. Envs, connectors and classes are untouched.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from epviz.envs.rendering import Camera
from epviz.io.formats.capture import ByAgent, Mishap, writer
from epviz.io.formats.capture.folders import writer_name
from epviz.io.formats.capture.interrupts import Interrupts
from epviz.rllib.capturing.env_shares import MultiAgentSteps, SingleAgentSteps
from epviz.rllib.capturing.logs import EpisodeLog
from epviz.rllib.capturing.positions import position_of
from epviz.rllib.capturing.run_settings import run_settings
from epviz.rllib.capturing.tracing import LEFT_OUT
from epviz.rllib.capturing.tracker import Sent, Tracker
from epviz.rllib.capturing.wrapping import Tap, replaced

if TYPE_CHECKING:
    from epviz.rllib.capturing import Capture

_WRAPPED = ("sample", "_sample", "_try_env_reset", "_try_env_step", "stop")
_ENV_CONFIG = (
    'For an env that is named by its id, use config.environment(env_config={"render_mode": ...}).'
)


class Recorder:
    """Logs a runner's steps and chunks. What fails here costs episodes, and never the run."""

    def __init__(self, runner: Any, options: Capture) -> None:
        self._runner, self._options = runner, options
        self._token = os.urandom(4).hex()  # The seeded generators must not be drawn from.
        role = "evaluation" if runner.config.in_evaluation else "runner"
        name = writer_name(role, runner.worker_index or 0, self._token)
        run = self._run if options.when_full == "rotate" else None
        folder = Path(options.folder, name)
        self._sink = writer.Sink(folder, options.max_bytes, self._settings, run)
        kind = MultiAgentSteps if runner.config.is_multi_agent else SingleAgentSteps
        self._steps = kind(self._sink.unstorable)
        self._interrupts = Interrupts()
        self._sampling = False  # A sample has started, and has neither ended nor raised.
        self._by_episodes = False  # It counts episodes, not steps.
        self._due = 0.0
        every = options.render_every
        self._camera = None if every is None else Camera(every, self._without_frames)
        self._frames_due = self._sink.file_bytes // 2  # What the camera may take before a write.
        self._batch: Any = None  # What the model was last called with.
        self._inputs: dict[Any, ByAgent] = {}  # For the coming step, by episode id.
        self._to_env: dict[str, Any] = {}  # Likewise, what the model's outputs became.
        if missing := [name for name in _WRAPPED if not hasattr(runner, name)]:
            text = f"is off, since {type(runner).__name__} has no method {missing[0]}."
            self._sink.warn("runner", f"{text} It needs one of RLlib's own env runners.")
            self._sink.full = True
            return
        self._tracker = Tracker(
            runner, self._steps, self._token, options.every, self._write, self._camera
        )
        reset, step = (partial(self._interrupts.held, work) for work in (self._reset, self._step))
        wrappers: Any = self._guarded, self._sample, reset, step, self._stop
        for name, wrapper in zip(_WRAPPED, wrappers, strict=True):
            setattr(runner, name, partial(wrapper, getattr(runner, name)))

    # The runner's methods

    def _guarded(self, sample: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Ray can call an actor's `sample` past its wrapper, so `_sample` uses this too."""
        with self._interrupts.watched():
            try:
                return sample(*args, **kwargs)
            except BaseException as error:  # The steps that led to it are the ones to look at.
                self._interrupts.held(self._after_raise, error)
                raise

    def _sample(self, sample: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._after_raise()
        if self._sink.full:
            self._tracker.running, self._tracker.kept = {}, []
            return sample(*args, **kwargs)
        runner = self._runner
        self._sampling, self._by_episodes = True, kwargs.get("num_episodes") is not None
        self._due = time.monotonic() + writer.INTERVAL
        with contextlib.ExitStack() as stack:
            pipeline = Tap(runner._module_to_env, self._to_actions)
            stack.enter_context(replaced(runner, "_module_to_env", pipeline))
            if self._options.model_inputs and runner.module is not None:
                for name in ("forward_exploration", "forward_inference"):
                    forward = partial(self._forward, getattr(runner.module, name))
                    stack.enter_context(replaced(runner.module, name, forward))
            return self._guarded(sample, *args, **kwargs)

    def _reset(self, reset: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._safely(self._tracker.before_reset)
        result = self._interrupts.allowed(reset, *args, **kwargs)
        if not self._sink.full:
            self._safely(self._tracker.after_reset, *result)
        return result

    def _forward(self, forward: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
        wanted = self._tracker.running
        self._batch = self._safely(self._steps.host_copy, batch) if wanted else None
        return forward(batch, *args, **kwargs)

    def _to_actions(self, pipeline: Callable[..., Any], **kwargs: Any) -> Any:
        if self._batch is not None:
            self._safely(self._share_out_inputs, kwargs)
        to_env = pipeline(**kwargs)
        self._to_env = dict(to_env)  # The runner pops from it.
        return to_env

    def _step(self, step: Callable[..., Any], actions: Any) -> Any:
        tracker = self._tracker
        if self._sink.full:
            return self._interrupts.allowed(step, actions)
        if self._camera is not None and self._camera.taken > self._frames_due:
            self._frames_due = self._camera.taken + self._sink.file_bytes // 2
            self._write_steps()
        elif time.monotonic() > self._due:
            self._write_steps()
        self._safely(tracker.before_step)
        sent = Sent(self._safely(self._copies, actions), self._to_env, self._inputs)
        self._to_env, self._inputs, self._batch = {}, {}, None
        try:
            results = tracker.envs.step(self._interrupts.allowed, step, actions)
        except BaseException:
            self._safely(tracker.after_failure, sent, None)
            raise
        if isinstance(results, str):  # Text says that the env failed and was made again.
            self._safely(tracker.after_failure, sent, Mishap.ENV_FAILED)
        else:
            self._safely(tracker.after_step, sent, results)
        return results

    def _stop(self, stop: Callable[[], None]) -> None:
        self._after_raise()
        self._safely(self._sink.flush)
        stop()

    def hand_on(self, samples: list[Any]) -> None:
        """Writes a sample's chunks, each in the same file as its true steps."""
        if self._sampling:
            with self._interrupts.watched():
                self._interrupts.held(self._after_sample, samples)

    # Logging

    def _safely(self, work: Callable[..., Any], *args: Any) -> Any:
        try:
            return work(*args)
        except Exception as error:
            self._tracker.running = {}  # Their logs may lack a step, so they end here.
            text = f"left out part of an episode after {error!r:.300}. Training goes on."
            self._sink.warn("error", text)
            return None

    def _without_frames(self, why: str) -> None:
        if self._camera is not None and self._camera.no_frames is not None:
            why += f" {_ENV_CONFIG}"
        self._sink.warn("frames", f"leaves out frames, and training goes on. {why}")

    def _after_sample(self, samples: list[Any]) -> None:
        self._sampling = False
        pairs = self._safely(self._tracker.after_sample, samples, self._by_episodes) or ()
        for log, chunk in pairs:
            self._safely(self._write, log, chunk)
        if self._options.learner and self._options.every > 1:
            self._safely(_mark_left_out, samples, {id(chunk) for _, chunk in pairs})
        self._write_steps(closing=True)
        self._safely(self._tracker.let_go)

    def _after_raise(self, error: BaseException | None = None) -> None:
        """Closes the last sample, if it never came to hand anything on."""
        if self._sampling:
            self._sampling = False
            self._safely(self._tracker.after_raise, error)
            self._write_steps()
            self._safely(self._sink.flush)
            self._safely(self._tracker.let_go)

    def _share_out_inputs(self, call: dict[str, Any]) -> None:
        rows = (call.get("shared_data") or {}).get("memorized_map_structure")
        for episode_id, agent, inputs in self._steps.inputs(self._batch, rows, call["episodes"]):
            self._inputs.setdefault(episode_id, {})[agent] = inputs

    def _copies(self, actions: Any) -> dict[int, ByAgent]:
        """Of the actions, which the env may change."""
        return {index: self._steps.pick(actions, index) for index in self._tracker.running}

    # Writing

    def _write(self, log: EpisodeLog, *chunks: Any) -> None:
        if records := [*log.take(), *map(log.chunk_entry, chunks)]:
            self._sink.add(records)

    def _write_steps(self, closing: bool = False) -> None:
        """With `closing`, the logs that are not running get no more records."""
        for log in self._tracker.kept:
            self._safely(self._write, log)
        if closing:
            ended = set(self._tracker.kept).difference(self._tracker.running.values())
            self._safely(self._sink.close_episodes, sorted(log.key for log in ended))
        self._safely(self._sink.flush_soon)
        self._due = time.monotonic() + writer.INTERVAL

    def _run(self) -> str:
        """A runner that no algorithm has told of its run is a run of its own."""
        return position_of(self._runner).run or self._token

    def _settings(self) -> dict[str, Any]:
        options = self._options
        found = run_settings(self._runner)
        found.update(
            every=options.every, model_inputs=options.model_inputs, learner=options.learner
        )
        if self._camera is not None:
            found.update(render_every=options.render_every, no_frames=self._camera.no_frames)
        return found


def _mark_left_out(samples: list[Any], kept: set[int]) -> None:
    for chunk in samples:
        if id(chunk) not in kept:
            chunk.custom_data[LEFT_OUT] = True
