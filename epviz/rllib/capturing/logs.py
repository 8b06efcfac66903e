"""What a capture keeps of one episode until it is written, and the records that come of it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from functools import partial
from itertools import chain, takewhile
from operator import eq
from typing import Any

from epviz.engine.assembly import LoggedStep
from epviz.engine.errors import AgentID
from epviz.engine.rllib_layout.exporter import plain_state, span_of
from epviz.engine.spaces import space_for
from epviz.engine.time_maps import SKIP
from epviz.io.formats.capture.records import write_chunk
from epviz.io.formats.capture.settings import CHUNK, MAX_SKIPS, ByAgent, Mishap
from epviz.io.formats.capture.unwritten import Logged, StepLog

_SPACES = ("observation_space", "action_space")
_FEW = 32


class EpisodeLog(StepLog):
    """The unwritten steps of a true episode, and what became of them in RLlib.

    Attributes:
        id: That of RLlib's first episode to start within it. If there is none, one of its own.
        episode: RLlib's latest chunk for this env.
        partner: The id of the episode of RLlib's that gets its steps now, if any does.
        offsets: For each such id, the env step here that is env step 0 there.
        fate: Why RLlib will drop the steps that it holds, once that is known.
    """

    def __init__(self, key: str, episode: Any, spaces: dict[str, Any], reset: LoggedStep) -> None:
        super().__init__(key, reset)
        self.episode, self._spaces = episode, spaces
        self.partner: Any = None
        self.offsets: dict[Any, int] = {}
        self.fate: Mishap | None = None
        self._written_since = 0  # The env step at which the columns in `_written` begin.
        self._settled = 0  # Each step up to here is in a chunk or a mishap.
        self._covered: list[tuple[int, int]] = []  # So are these later ones.
        self._lives: Counter[AgentID] = Counter()  # How many each ended before RLlib's episode.

    # RLlib's side

    def join(self, episode: Any, offset: int) -> None:
        """From now on its steps go into this episode of RLlib's."""
        if self.partner is None and offset >= 0:
            self.id = episode.id_
        self.episode, self.partner, self.offsets[episode.id_] = episode, episode.id_, offset

    def follow(self, successor: Any) -> None:
        """RLlib has handed on all that it had finished, and goes on with this chunk."""
        self.episode = successor
        self._written, self._written_since = {}, self._start
        self.offsets = {id_: at for id_, at in self.offsets.items() if id_ == self.partner}

    def abandon(self) -> None:
        """RLlib is about to reset the env."""
        midway = self.partner == self.episode.id_ and not self.episode.is_done
        self._abandoned = midway and not self._over

    def go_on(self) -> None:
        """The env goes on after RLlib's episode has ended. Call this with all steps taken.

        An agent that has ended stays so. If the env lets it observe again, it gets a second life,
        under a name such as "a #2".
        """
        self._lives.update(self._ended)
        self._ended = set()

    def note(self, mishap: Mishap, start: int, stop: int | None = None) -> None:
        """Notes a mishap at an env step. With `stop`, it cost the steps from `start` to there."""
        self._mishaps.append((mishap.value, start, start if stop is None else stop))
        if stop is not None:
            self._covered.append((start, stop))

    def cover(self, chunk: Any) -> None:
        """RLlib has handed on this chunk."""
        (start, stop), offset = span_of(chunk), self.offsets[chunk.id_]
        self._covered.append((start + offset, stop + offset))

    def settle(self, held: Any, otherwise: Mishap) -> None:
        """Notes the steps in no chunk, but for those in `held`, which RLlib may yet hand on."""
        until = self.stop if held is None else span_of(held)[0] + self.offsets[held.id_]
        due = [span for span in self._covered if span[0] < until]
        self._covered = [span for span in self._covered if span[0] >= until]
        for start, stop in [*sorted(due), (until, until)]:
            if self._settled < start:
                self._mishaps.append(((self.fate or otherwise).value, self._settled, start))
            self._settled = max(self._settled, stop)

    # Records

    def chunk_entry(self, chunk: Any) -> Logged:
        """The record of one of RLlib's chunks. It shares the chunk's data, so write it at once."""
        state, (start, stop) = _compact(plain_state(chunk)), span_of(chunk)
        state["stamp"] = list(self.stamp)
        about: dict[str, Any] = {"kind": CHUNK, "id": str(chunk.id_), "key": self.key}
        if chunk.id_ != self.id:
            about["within"] = str(self.id)
            state["mishaps"] = [(Mishap.NO_RESET_BEFORE.value, 0, 0)] if not start else []
        elif offset := self.offsets[chunk.id_]:  # On the env's clock, it lines up with the truth.
            start, stop = start + offset, stop + offset
            for clock in state.keys() & {"t_started", "env_t_started", "env_t"}:
                state[clock] += offset
        about.update(start=start, stop=stop, needs=(self._written_since, self._start))
        return about, partial(write_chunk, state, self._written), ()

    def _name(self, agent: AgentID) -> AgentID:
        return f"{agent} #{self._lives[agent] + 1}" if agent in self._lives else agent

    def _named_steps(self, steps: list[LoggedStep]) -> list[LoggedStep]:
        return [LoggedStep(*map(self._renamed, step)) for step in steps] if self._lives else steps

    def _renamed(self, values: ByAgent) -> ByAgent:
        return {self._name(agent): value for agent, value in values.items()}

    def _roster(self, agents: ByAgent) -> dict[str, Any]:
        episode = self.episode
        if multi_agent := hasattr(episode, "agent_episodes"):
            parts = episode.agent_episodes
            columns = {
                "modules": _among(episode._agent_to_module_mapping, agents),
                "agent_episode_ids": {
                    agent: parts[agent].id_ for agent in agents if agent in parts
                },
            }
            for name, space in self._spaces.items():
                columns[f"{name}s"] = {agent: space_for(space, agent) for agent in agents}
        else:
            columns = {"modules": {None: episode.module_id}, "agent_episode_ids": {None: self.id}}
            columns |= {f"{name}s": {None: space} for name, space in self._spaces.items()}
        if self._lives:
            columns = {name: self._renamed(values) for name, values in columns.items()}
        return {"multi_agent": multi_agent} | columns


def spaces_of(episode: Any) -> dict[str, Any]:
    """Ask a new episode for the env's own: connectors that rewrite observations replace them."""
    return {name: getattr(episode, name) for name in _SPACES}


def _among(values: Mapping[AgentID, Any], agents: ByAgent) -> ByAgent:
    return {agent: value for agent in agents if (value := values.get(agent)) is not None}


def _compact(state: dict[str, Any]) -> dict[str, Any]:
    """RLlib gives each chunk the spaces of all possible agents, and the modules of all past ones.

    Where those are many, only the chunk's own are kept. It also starts a newcomer's time map with
    a skip for each env step since the reset. Where those are many, only their number is kept.
    """
    if "agent_episodes" not in state:
        return state
    tables = "agent_episodes", "env_t_to_agent_t", "_hanging_rewards_begin", "_hanging_rewards_end"
    agents = dict.fromkeys(chain.from_iterable(state[name] or () for name in tables))
    for name in (*_SPACES, "_agent_to_module_mapping"):
        if hasattr(state[name], "get") and len(state[name]) > _FEW:
            state[name] = _among(state[name], agents)
    for time_map in state["env_t_to_agent_t"].values():
        skips = min(len(list(takewhile(partial(eq, SKIP), time_map["data"]))), MAX_SKIPS)
        if skips > _FEW:
            time_map.update(data=time_map["data"][skips:], skips=skips)
    return state
