"""Sorting a stream of steps into runs: the steps of one episode that follow each other."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from epviz.engine.values import same
from epviz.io.catalog import Entry
from epviz.io.formats.contract import Fragment, Joint, Placed, Unfinished
from epviz.io.formats.offline.episodes import episode_of, observation_times, span
from epviz.io.formats.offline.steps import StepRun, StoredStep, follows


@dataclass
class _OpenRuns(Unfinished):
    """The runs of one episode id that further steps may continue."""

    runs: list[StepRun] = field(default_factory=list)
    has_begun: bool = False

    def entries(self) -> Iterator[Placed]:
        for run in self.runs:
            edges, read = span(observation_times(run)), partial(episode_of, run)
            yield run.place, Entry(run.episode_id, *edges, None, read, source=run.source)


class _Repeats(Unfinished):
    """How often the files so far have begun an episode again."""

    count = 0


@dataclass
class LooseSteps(Fragment):
    """The steps of one file, in order."""

    steps: list[StoredStep]
    source: str

    def join(self, joint: Joint) -> Iterator[Placed]:
        sorter = _Sorter(joint, self.source, _has_several_agents(self.steps))
        ids = dict.fromkeys(step.episode_id for step in self.steps)
        opened = {id_: joint.unfinished(_OpenRuns, id_) for id_ in ids}
        for number, step in enumerate(self.steps, 1):
            sorter.add(opened[step.episode_id], step, number)
        return sorter.closed.entries()


class _Sorter:
    """Adds the steps of one file to their runs. `closed` has the runs that are complete."""

    def __init__(self, joint: Joint, source: str, multi_agent: bool) -> None:
        self._joint, self._source, self._multi_agent = joint, source, multi_agent
        self._repeats = joint.unfinished(_Repeats)
        self.closed = _OpenRuns()

    def add(self, episode: _OpenRuns, step: StoredStep, number: int) -> None:
        run = self._run_for(episode, step, number)
        own = run.agents.setdefault(step.agent, [])
        run.multi_agent |= self._multi_agent or len(run.agents) > 1 or _waited(own, step)
        own.append(step)
        run.repeats_seen = self._repeats.count
        # That all known agents are done does not end a multi-agent run: another may follow.
        if step.done and not run.multi_agent:
            self._close(episode)

    def _close(self, episode: _OpenRuns) -> None:
        self.closed.runs += episode.runs
        episode.runs.clear()

    def _run_for(self, episode: _OpenRuns, step: StoredStep, number: int) -> StepRun:
        """Each agent moves on to the episode's next run by itself, when its steps start over.

        The old stack writes the steps of an agent that left early again, while the others go on.
        """
        if runs := episode.runs:
            index = _current(runs, step.agent)
            if self._continues(runs[index], step, number == 1):
                return runs[index]
            if step.episode_id is None or not runs[index].multi_agent:
                self._close(episode)
            elif index + 1 < len(runs) and self._continues(runs[index + 1], step, False):
                return runs[index + 1]
        name = f"{self._source}#{number}" if step.episode_id is None else step.episode_id
        run = StepRun(name, self._source, bool(runs), step.t is not None, runs[0] if runs else None)
        run.place = self._joint.next_place()
        runs.append(run)
        self._repeats.count += episode.has_begun
        episode.has_begun = step.episode_id is not None
        return run

    def _continues(self, run: StepRun, step: StoredStep, new_file: bool) -> bool:
        if run.timed != (step.t is not None):
            return False
        own = run.agents.get(step.agent)
        if not own:
            return True
        last = own[-1]
        if step.t is not None and last.t is not None:
            if step.t == last.t + 1 or step.t <= last.t:
                return step.t > last.t
            return run.multi_agent or follows(last, step)
        if last.done:
            return False
        if step.episode_id is None and new_file:
            return follows(last, step)
        # With no clock, a repeat shows by its first step. An env can also come back to that step,
        # so it takes a second sign: a jump, or that other episodes have begun to repeat.
        second_sign = run.repeats_seen != self._repeats.count or not follows(last, step)
        return not (second_sign and _same_step(own[0], step))


def _current(runs: list[StepRun], agent: Any) -> int:
    """The run that an agent last added to; for a newcomer, the latest in which others still act."""
    for index in reversed(range(len(runs))):
        if agent in runs[index].agents:
            return index
    acting = (i for i, run in enumerate(runs) if any(not s[-1].done for s in run.agents.values()))
    return max(acting, default=0)


def _same_step(a: StoredStep, b: StoredStep) -> bool:
    return same((a.obs, a.action, a.reward, a.extras), (b.obs, b.action, b.reward, b.extras))


def _waited(own: list[StoredStep], step: StoredStep) -> bool:
    before = own[-1].t if own else None
    return before is not None and step.t is not None and step.t > before + 1


def _has_several_agents(steps: list[StoredStep]) -> bool:
    """The old stack files a single agent under index 0, and the recorder under no id."""
    agents = {step.agent for step in steps} - {None}
    return len(agents) > 1 or any(isinstance(agent, int) and agent for agent in agents)
