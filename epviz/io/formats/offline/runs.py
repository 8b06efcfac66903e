"""Sorting a stream of steps into runs: the steps of one episode that follow each other."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from typing import Any

from epviz.engine.values import same
from epviz.io.formats.offline.steps import ABSENT, StoredStep


@dataclass(slots=True, eq=False)
class StepRun:
    """What becomes one chunk. Where its steps have a `t`, it rises for each agent."""

    episode_id: str
    source: str  # The file in which it begins.
    multi_agent: bool
    timed: bool
    original: StepRun | None  # The episode's first run, if this one repeats agents of it.
    agents: dict[Any, list[StoredStep]] = field(default_factory=dict)
    is_open: bool = True
    repeats_seen: int = 0  # The stream's count of repeats when this run last grew.


class Runs:
    """Takes the steps of files in order, and gives out runs in the order in which they began."""

    def __init__(self) -> None:
        self._queue: deque[StepRun] = deque()
        self._open: dict[str | None, list[StepRun]] = {}
        self._known: set[str] = set()
        self._repeats = 0

    def add(self, steps: list[StoredStep], source: str) -> list[StepRun]:
        """Returns the runs that are complete, and that no open one precedes."""
        multi_agent = _has_several_agents(steps)
        for number, step in enumerate(steps, 1):
            run = self._run_for(step, source, number)
            own = run.agents.setdefault(step.agent, [])
            run.multi_agent |= multi_agent or len(run.agents) > 1 or _waited(own, step)
            own.append(step)
            run.repeats_seen = self._repeats
            # That all known agents are done does not end a multi-agent run: another may follow.
            if step.done and not run.multi_agent:
                self._close(step.episode_id)
        complete = []
        while self._queue and not self._queue[0].is_open:
            complete.append(self._queue.popleft())
        return complete

    def add_to(
        self,
        opened: dict[str | None, list[StepRun]],
        known: set[str],
        steps: list[StoredStep],
        source: str,
    ) -> list[StepRun]:
        """Like `add`, for a caller that stores the runs itself. Returns those that it closed.

        Args:
            opened: The open runs of these steps' episodes, by id. It is brought up to date.
            known: Those of their ids that have had a run.
        """
        self._open, self._known = opened, known
        self._queue.extend(run for runs in opened.values() for run in runs)
        runs = [*self.add(steps, source), *self._queue]
        self._queue.clear()
        self._open, self._known = {}, set()
        return [run for run in runs if not run.is_open]

    def finish(self) -> list[StepRun]:
        rest = list(self._queue)
        self._queue.clear()
        self._open.clear()
        return rest

    def _close(self, episode_id: str | None) -> None:
        for run in self._open.pop(episode_id):
            run.is_open = False

    def _run_for(self, step: StoredStep, source: str, number: int) -> StepRun:
        """Each agent moves on to the episode's next run by itself, when its steps start over.

        The old stack writes the steps of an agent that left early again, while the others go on.
        """
        if runs := self._open.get(step.episode_id):
            index = _current(runs, step.agent)
            if self._continues(runs[index], step, number == 1):
                return runs[index]
            if step.episode_id is None or not runs[index].multi_agent:
                self._close(step.episode_id)
            elif index + 1 < len(runs) and self._continues(runs[index + 1], step, False):
                return runs[index + 1]
        name = f"{source}#{number}" if step.episode_id is None else step.episode_id
        runs = self._open.setdefault(step.episode_id, [])
        run = StepRun(name, source, bool(runs), step.t is not None, runs[0] if runs else None)
        runs.append(run)
        self._queue.append(run)
        self._repeats += name in self._known
        self._known.add(name)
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
        second_sign = run.repeats_seen != self._repeats or not follows(last, step)
        return not (second_sign and _same_step(own[0], step))


def _current(runs: list[StepRun], agent: Any) -> int:
    """The run that an agent last added to; for a newcomer, the latest in which others still act."""
    for index in reversed(range(len(runs))):
        if agent in runs[index].agents:
            return index
    acting = (i for i, run in enumerate(runs) if any(not s[-1].done for s in run.agents.values()))
    return max(acting, default=0)


def follows(last: StoredStep, step: StoredStep) -> bool:
    """Whether nothing says that steps are missing between these two."""
    return last.new_obs is ABSENT or same(last.new_obs, step.obs)


def _same_step(a: StoredStep, b: StoredStep) -> bool:
    return same((a.obs, a.action, a.reward, a.extras), (b.obs, b.action, b.reward, b.extras))


def _waited(own: list[StoredStep], step: StoredStep) -> bool:
    before = own[-1].t if own else None
    return before is not None and step.t is not None and step.t > before + 1


def _has_several_agents(steps: list[StoredStep]) -> bool:
    """The old stack files a single agent under index 0, and the recorder under no id."""
    agents = {step.agent for step in steps} - {None}
    return len(agents) > 1 or any(isinstance(agent, int) and agent for agent in agents)
