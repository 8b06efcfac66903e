"""The log of a single agent's episode. It acts in every step, so its steps are plain rows."""

from __future__ import annotations

from array import array
from typing import Any, NamedTuple

from epviz.engine.agent_logs import AgentLog
from epviz.engine.assembly import LoggedStep, Open
from epviz.engine.errors import AgentID
from epviz.engine.transitions import ALL
from epviz.envs.driver import ByAgent
from epviz.io.formats.capture.unwritten import Logged
from epviz.wrappers.scribes import WrappedLog

_OBSERVATIONS = None, "observations"


class LastStep(NamedTuple):
    observation: Any  # None if a vector env has not kept it.
    info: Any
    terminated: bool
    truncated: bool


class LoneLog(WrappedLog):
    """Takes copies of the reset's observation and info, and the two spaces.

    Attributes:
        rows: Each unwritten step's action, observation, reward, info and outputs.
        ending: Its observation and info take the place of the last row's.
    """

    def __init__(self, key: str, observation: Any, info: Any, spaces: tuple[Any, Any]) -> None:
        super().__init__(key, LoggedStep({}, {}, {}, {}, {}, {}, {}, {}))
        self.rows: list[tuple[Any, ...]] = []
        self.ending: LastStep | None = None
        self._latest, self._spaces = (observation, info), spaces

    def watch_own(self, observation: Any, seen: Any, info: Any, told: Any) -> None:
        """`watch` for what the env returned, each with its copy. An info of None is passed over."""
        if not self._buffers.passes(_OBSERVATIONS, observation, seen):
            self.watch("observations", {None: observation}, {None: seen})
        if info is not None:
            self.watch("infos", {None: info}, {None: told})

    def take(self) -> list[Logged]:
        rows, self.rows = self.rows, []
        self.stop = self._start + len(rows)  # Ctrl-C may have come between a row and its count.
        return self._take_columns(*map(list, zip(*rows, strict=True)))

    def _take_columns(self, *columns: list[Any]) -> list[Logged]:
        if not self._has_news():
            return []
        if not columns:
            return [self._record({}, [], {})]
        actions, observations, rewards, infos, outputs = columns
        start, stop, end = self._start, self.stop, self.ending
        logs: dict[AgentID, AgentLog] = {None: {}}
        times = array("q", range(start, stop + 1))
        if end is not None:
            observations[-1], infos[-1] = end.observation, end.info
            if end.observation is None:
                del observations[-1], infos[-1]
            flags = {"terminateds": end.terminated, "truncateds": end.truncated}
            logs[ALL] = {name: (times[-1:], [True]) for name in flags if flags[name]}
        if not start:
            observations.insert(0, self._latest[0])
            infos.insert(0, self._latest[1])
        acted, observed = times[:-1], times[bool(start) :][: len(observations)]
        logs[None] = {
            "observations": (observed, observations),
            "rewards": (times[1:], rewards),
            "actions": (acted, actions),
            "outputs": (acted, outputs),
        }
        if any(infos):
            logs[None]["infos"] = observed, infos
        record = self._record(logs, rewards, {})
        if end is None:
            self._latest = observations[-1], infos[-1]
            self._open = {None: Open(stop, stop, *self._latest, [], [])}
        return [record]

    def _roster(self, agents: ByAgent) -> dict[str, Any]:
        return {
            "agent_episode_ids": {None: self.id},
            "observation_spaces": {None: self._spaces[0]},
            "action_spaces": {None: self._spaces[1]},
        }
