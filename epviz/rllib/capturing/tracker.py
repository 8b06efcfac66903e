"""Following the episodes of a runner's envs, and what RLlib makes of each.

An episode starts where its env is reset. RLlib goes by its own bookkeeping, which mostly agrees.
Where it does not, the true episode notes a mishap.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from epviz.engine.assembly import LoggedStep
from epviz.engine.film import Frame
from epviz.envs.rendering import Camera
from epviz.envs.vec_envs import FINAL_INFO, FINAL_OBS
from epviz.io.formats.capture import ByAgent, Mishap
from epviz.io.formats.capture.unwritten import in_words
from epviz.rllib.capturing.env_shares import NOTHING, MultiAgentSteps, alone
from epviz.rllib.capturing.logs import EpisodeLog, spaces_of
from epviz.rllib.capturing.positions import stamp_now
from epviz.rllib.capturing.vector_envs import VectorWatch


class Sent(NamedTuple):
    """What goes into a step of the vector env."""

    actions: dict[int, ByAgent]  # Copies, by the env's index.
    to_env: dict[str, Any]  # What the model's outputs became.
    inputs: dict[Any, ByAgent]  # What the model was called with, by episode id.


class Tracker:
    """Keeps a log for every n-th episode.

    Attributes:
        running: The logs of the envs' present episodes, by the env's index.
        kept: Those, and the logs that have ended since the last sample did.
    """

    def __init__(
        self,
        runner: Any,
        steps: MultiAgentSteps,
        token: str,
        every: int,
        write: Callable[[EpisodeLog], None],
        camera: Camera | None,
    ) -> None:
        self._runner, self._steps, self._write = runner, steps, write
        self._token, self._every, self._episodes = token, every, 0
        self._camera = camera
        self._drawn: dict[int, Frame | None] = {}  # After the last step, by the env's index.
        self._spaces: dict[int, dict[str, Any]] = {}
        self.envs = VectorWatch(runner.env, runner.config.is_multi_agent)
        self.running: dict[int, EpisodeLog] = {}
        self.kept: list[EpisodeLog] = []

    # The envs

    def before_step(self) -> None:
        """An env may be reset at the end of one iteration, and first stepped in the next."""
        if new := [log for log in self.running.values() if not log.stop]:
            stamp = stamp_now(self._runner)
            for log in new:
                log.stamp = stamp

    def before_reset(self) -> None:
        running, self.running = self.running, {}
        for log in running.values():
            log.abandon()
            self._write(log)

    def after_reset(self, observations: Any, infos: Any) -> None:
        self.envs = VectorWatch(self._runner.env, self._runner.config.is_multi_agent)
        self.envs.on_step = None if self._camera is None else self._draw
        for index, episode in enumerate(self._runner._ongoing_episodes):
            self._spaces[index] = spaces_of(episode)
            self._begin(index, observations, infos)
            if (log := self.running.get(index)) is not None:
                log.join(episode, 0)

    def after_step(self, sent: Sent, results: Any) -> None:
        observations, *_, infos = results
        reset_instead, reset_after = self.envs.resets(results)
        for index, episode in enumerate(self._runner._ongoing_episodes):
            env_t = getattr(episode, self._steps.clock)
            starts = not env_t and not episode.is_reset  # RLlib takes this step for a reset.
            if starts:
                self._spaces[index] = spaces_of(episode)
            if index not in reset_instead and (log := self.running.get(index)) is not None:
                own = _before_its_reset(results, index) if index in reset_after else results
                step = self._step(index, episode, sent, own)
                if starts:
                    self._skip(log, episode, step)
                else:
                    log.add(step)
                    if index in reset_after:
                        log.note(Mishap.LAST_OBSERVATION, log.stop)
                if index not in reset_after:
                    self._steps.watch(log, self._runner.env, index, infos, step)
                    if not self.envs.listens:
                        self._draw(index)
                log.add_frame(self._drawn.pop(index, None))
            if index in reset_instead or index in reset_after:
                self._begin(index, observations, infos)
            if (log := self.running.get(index)) is None:
                continue
            if starts:
                log.join(episode, log.stop)
            elif index in reset_instead:
                log.note(Mishap.UNSEEN_RESET, 0)
                log.join(episode, -env_t - 1)

    def after_failure(self, sent: Sent, why: Mishap | None) -> None:
        """The vector env's step did not return, but some of its envs may have taken theirs."""
        for index, log in self.running.items():
            log.fate = why
            if index in self.envs.returned:
                with contextlib.suppress(Exception):  # Such results may be what made it fail.
                    results = [alone(part, index) for part in self.envs.returned[index]]
                    log.add(self._step(index, log.episode, sent, results))
                    log.add_frame(self._drawn.pop(index, None))
        if not self.envs.listens:
            self.running = {}  # There is no telling which of them have stepped.

    def _begin(self, index: int, observations: Any, infos: Any) -> None:
        self.running.pop(index, None)
        number, self._episodes = self._episodes, self._episodes + 1
        if number % self._every == 0:
            steps = self._steps
            seen = steps.pick(observations, index), steps.reset_infos(infos, index)
            reset = LoggedStep(*seen, NOTHING, NOTHING, NOTHING, NOTHING, NOTHING, NOTHING)
            episode = self._runner._ongoing_episodes[index]
            log = EpisodeLog(f"{self._token}-{number}", episode, self._spaces[index], reset)
            self.running[index] = log
            self.kept.append(log)
            steps.watch(log, self._runner.env, index, infos, reset)
            if self._camera is not None:
                log.is_filmed = self._camera.films_next(self.envs.env_at(index))
                self._drawn.pop(index, None)
                self._draw(index)
                log.add_frame(self._drawn.pop(index, None))

    def _draw(self, index: int) -> None:
        if self._camera is not None and (log := self.running.get(index)) and log.is_filmed:
            self._drawn[index] = self._camera.shoot(partial(self.envs.frame_of, index))

    def _step(self, index: int, episode: Any, sent: Sent, results: Any) -> LoggedStep:
        observations, rewards, terminateds, truncateds, infos = results
        steps = self._steps
        return LoggedStep(
            NOTHING if observations is None else steps.pick(observations, index),
            steps.infos(infos, index),
            sent.actions[index],
            steps.pick(rewards, index),
            steps.flags(terminateds, index),
            steps.flags(truncateds, index),
            steps.outputs(sent.to_env, index, self._runner._weights_seq_no),
            sent.inputs.get(episode.id_, NOTHING),
        )

    def _skip(self, log: EpisodeLog, episode: Any, step: LoggedStep) -> None:
        """Logs a step of which RLlib keeps only the observations, as the first of `episode`."""
        why = Mishap.NOT_RESET
        if log.partner is None:
            why = Mishap.FIRST_STEP
        elif episode.id_ == log.id:
            why = Mishap.NO_OBSERVATION
        else:
            self._write(log)
            log.go_on()
        log.add(step)
        log.note(why, log.stop - 1, log.stop)

    # The samples

    def after_sample(self, chunks: list[Any], by_episodes: bool) -> list[tuple[EpisodeLog, Any]]:
        """Notes the steps that RLlib neither hands on nor still holds. Gives each chunk its log."""
        logs = {id_: log for log in self.kept for id_ in log.offsets}
        pairs = [(logs[c.id_], c) for c in chunks if getattr(c, "id_", None) in logs]
        for log, chunk in pairs:
            log.cover(chunk)
        ongoing = {episode.id_: episode for episode in self._runner._ongoing_episodes}
        for log in self.kept:
            held = ongoing.get(log.partner)
            if by_episodes and held is not None:
                log.fate, held = Mishap.ENOUGH_EPISODES, None  # The next sample resets all envs.
            log.settle(None if held is None or held.is_done else held, Mishap.LEFT_OUT)
        return pairs

    def after_raise(self, error: BaseException | None) -> None:
        for log in self.kept:
            log.raised = log.raised if error is None else in_words(error)
            log.settle(None, Mishap.RAISED)

    def let_go(self) -> None:
        """Drops what the sample is done with: a local Learner renames and ends its chunks."""
        self.kept = list(self.running.values())
        for index, log in self.running.items():
            log.follow(self._runner._ongoing_episodes[index])


def _before_its_reset(results: Any, index: int) -> tuple[Any, ...]:
    """An env's results of the step after which it was reset. The observations may be None."""
    _, *outcome, infos = results
    info = infos[index]
    observations = alone(info[FINAL_OBS], index) if FINAL_OBS in info else None
    return observations, *outcome, alone(info.get(FINAL_INFO), index)
