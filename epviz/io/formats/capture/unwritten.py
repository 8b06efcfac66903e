"""What a capture keeps of a true episode until it is written, and the records that come of it."""

from __future__ import annotations

import math
import os
import traceback
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from epviz.engine.agent_logs import AgentLog, by_agent
from epviz.engine.assembly import LoggedStep, Open
from epviz.engine.errors import AgentID, Violation
from epviz.engine.film import Frame, Shot
from epviz.engine.transitions import ALL, is_reward
from epviz.envs.buffer_watch import BufferWatch
from epviz.io.formats.capture.records import write_piece
from epviz.io.formats.capture.settings import STEPS, ByAgent
from epviz.io.formats.epv.column_codec import Written
from epviz.io.formats.epv.packed import Fill
from epviz.wording import shorten

Logged = tuple[dict[str, Any], Fill, Sequence[Shot]]
"""What a record has in the index, what writes the rest, and its frames."""


class StepLog(ABC):
    """The unwritten steps of a true episode.

    Attributes:
        key: What joins its records across files.
        stop: The env step of its latest step.
        raised: What cut it short, in words.
        stamp: The values of `STAMP` at its first step.
        place: The values of `PLACE`, if a wrapper keeps it.
        is_filmed: Whether it keeps what the env draws.
    """

    def __init__(self, key: str, reset: LoggedStep) -> None:
        self.key = key
        self.id: Any = os.urandom(16).hex()
        self.raised: str | None = None
        self.stamp: tuple[Any, ...] = ()
        self.place: tuple[Any, ...] = ()
        self.is_filmed = False
        self._steps = [reset]
        self._shots: list[Shot] = []
        self._start = self.stop = 0
        self._written: Written = {}  # The columns that a trainer's chunks are likely to repeat.
        self._over = self._abandoned = False
        self._open: dict[AgentID, Open] = {}
        self._violations: list[tuple[Any, ...]] = []
        self._mishaps: list[tuple[str, int, int]] = []
        self._buffers = BufferWatch(has_objects=False)
        self._alive: dict[AgentID, None] = {}  # As of the last record, like `_open`.
        self._ended: set[AgentID] = set()

    def add(self, step: LoggedStep) -> None:
        self._steps.append(step)
        self.stop += 1
        self._over = ALL in step.terminateds or ALL in step.truncateds

    def add_frame(self, frame: Frame | None) -> None:
        """Keeps what the env drew after its latest step."""
        if frame is not None:
            self._shots.append((self.stop, frame))

    def watch(self, field: str, returned: ByAgent, copies: ByAgent) -> None:
        """Notes what the env returns again after changing it in place."""
        if found := self._buffers.see(field, returned, copies, self.stop):
            self.add_violations(found)

    def add_violations(self, found: Iterable[Violation]) -> None:
        for v in found:
            self._violations.append((v.code, self._name(v.agent_id), v.env_t, v.message, v.data))

    def take(self) -> list[Logged]:
        """The record of the steps since the last call, if there is anything to say."""
        if not self._has_news():
            return []
        steps, self._steps = self._steps, []
        seen = dict.fromkeys(chain.from_iterable([step.observations for step in steps]))
        paid = dict.fromkeys(chain.from_iterable([step.rewards for step in steps]))
        agents, steps = self._alive | seen, self._named_steps(steps)
        rewards = [reward for step in steps for reward in step.rewards.values()]
        record = self._record(by_agent(steps, self.stop), rewards, agents | paid)
        if not self._over:
            self._open = _still_open(self._open, steps, self.stop)
            self._alive = {agent: None for agent in agents if self._name(agent) in self._open}
            self._ended.update(agents.keys() - self._alive.keys())
        return [record]

    def _has_news(self) -> bool:
        has_notes = self._abandoned or self._mishaps or self._violations
        return bool(self.stop and (self.stop > self._start or has_notes))

    def _record(self, logs: dict[AgentID, AgentLog], rewards: list[Any], agents: ByAgent) -> Logged:
        """Of the steps up to `stop`, with all that was noted since the last record."""
        span, self._start = (self._start, self.stop), self.stop
        told = {"kind": STEPS, "id": str(self.id), "key": self.key, "paid": _paid(rewards)}
        told.update(start=span[0], stop=span[1])
        facts = {
            "id": self.id,
            "stamp": list(self.stamp),
            "place": list(self.place),
            "open": {agent: tuple(last) for agent, last in self._open.items()},
            "violations": self._violations,
            "abandoned": self._abandoned,
            "mishaps": self._mishaps,
            "raised": self.raised,
            **self._roster(agents),
        }
        self._violations, self._mishaps, self._abandoned = [], [], False
        shots, self._shots = self._shots, []
        return told, partial(write_piece, facts, logs, span, self._written), shots

    def _name(self, agent: AgentID) -> AgentID:
        """What the records call an agent."""
        return agent

    def _named_steps(self, steps: list[LoggedStep]) -> list[LoggedStep]:
        return steps

    @abstractmethod
    def _roster(self, agents: ByAgent) -> dict[str, Any]:
        """What `building.roster_of` reads. Of these agents only: there may have been any number."""


def in_words(error: BaseException) -> str:
    """A trainer may wrap what an env raises, so this is the error that began the chain."""
    first = traceback.TracebackException.from_exception(error, lookup_lines=False)
    while first.__cause__ is not None and first.__cause__.stack:
        first = first.__cause__
    text = shorten(" ".join("".join(first.format_exception_only()).split()), 300)
    places = (f", in {at.name} ({Path(at.filename).name}:{at.lineno})" for at in first.stack[-1:])
    return text + "".join(places)


def _paid(rewards: list[Any]) -> float | None:
    try:
        paid = math.fsum(rewards)
    except (TypeError, ValueError, OverflowError):  # The loader will have to look.
        return None
    return paid if math.isfinite(paid) else None


def _still_open(
    before: dict[AgentID, Open], steps: list[LoggedStep], stop: int
) -> dict[AgentID, Open]:
    """Each live agent's open transition after these steps, the last of which is `stop`."""
    opened = {
        a: Open(*last[:4], list(last.acted), list(last.rewards)) for a, last in before.items()
    }
    for env_t, step in enumerate(steps, stop - len(steps) + 1):
        for agent, action in step.actions.items():
            if agent in opened and agent not in step.observations:
                opened[agent].acted[:] = action, step.outputs.get(agent, {})
        for agent, reward in step.rewards.items():
            if agent in opened and agent not in step.observations and is_reward(reward):
                opened[agent].rewards.append((env_t, reward))
        for agent, observation in step.observations.items():
            agent_t = opened[agent].agent_t + 1 if agent in opened else 0
            opened[agent] = Open(agent_t, env_t, observation, step.infos.get(agent), [], [])
        for agent in (*step.terminateds, *step.truncateds):
            opened.pop(agent, None)
    return opened
