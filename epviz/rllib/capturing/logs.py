"""What a capture keeps of one episode until it is written, and the records that come of it."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain, takewhile
from operator import eq
from typing import Any

from epviz.engine.assembly import LoggedStep, Open
from epviz.engine.errors import AgentID
from epviz.engine.film import Frame, Shot
from epviz.engine.rllib_layout.exporter import plain_state, span_of
from epviz.engine.spaces import space_for
from epviz.engine.time_maps import SKIP
from epviz.engine.transitions import ALL, is_reward
from epviz.envs.buffer_watch import BufferWatch
from epviz.io.formats.capture.records import write_chunk, write_piece
from epviz.io.formats.capture.settings import CHUNK, MAX_SKIPS, STEPS, ByAgent, Mishap
from epviz.io.formats.epv.column_codec import Written
from epviz.io.formats.epv.packed import Fill

_SPACES = ("observation_space", "action_space")
_FEW = 32

Entry = tuple[dict[str, Any], Fill, Sequence[Shot]]
"""What a record has in the index, what writes the rest, and its frames."""


class EpisodeLog:
    """The unwritten steps of a true episode, and what became of them in RLlib.

    Attributes:
        id: That of RLlib's first episode to start within it. If there is none, one of its own.
        episode: RLlib's latest chunk for this env.
        partner: The id of the episode of RLlib's that gets its steps now, if any does.
        offsets: For each such id, the env step here that is env step 0 there.
        fate: Why RLlib will drop the steps that it holds, once that is known.
        raised: What the last `sample()` that failed has raised, in words.
        stamp: The values of `STAMP` at its first step.
        is_filmed: Whether it keeps what the env draws.
    """

    def __init__(self, key: str, episode: Any, spaces: dict[str, Any], reset: LoggedStep) -> None:
        self.key, self.episode, self._spaces = key, episode, spaces
        self.id: Any = os.urandom(16).hex()
        self.partner: Any = None
        self.offsets: dict[Any, int] = {}
        self.fate: Mishap | None = None
        self.raised: str | None = None
        self.stamp: tuple[Any, ...] = ()
        self.is_filmed = False
        self._steps = [reset]
        self._shots: list[Shot] = []
        self._start = self.stop = 0
        self._written: Written = {}  # The columns that RLlib's next chunks are likely to repeat,
        self._written_since = 0  # which begin at this env step.
        self._over = self._abandoned = False
        self._open: dict[AgentID, Open] = {}
        self._violations: list[tuple[Any, ...]] = []
        self._mishaps: list[tuple[str, int, int]] = []
        self._buffers = BufferWatch()
        self._settled = 0  # Each step up to here is in a chunk or a mishap.
        self._covered: list[tuple[int, int]] = []  # So are these later ones.
        self._alive: dict[AgentID, None] = {}  # As of the last record, like `_open`.
        self._ended: set[AgentID] = set()  # Within RLlib's present episode.
        self._lives: Counter[AgentID] = Counter()  # How many each agent ended before that.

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
        for v in self._buffers.see(field, returned, copies, self.stop):
            self._violations.append((v.code, self._name(v.agent_id), v.env_t, v.message, v.data))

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

    def take(self) -> list[Entry]:
        """The record of the steps since the last call, if there is anything to say."""
        if not self.stop or (self.stop == self._start and not (self._abandoned or self._mishaps)):
            return []
        steps, start = self._steps, self._start
        self._steps, self._start = [], self.stop
        seen = dict.fromkeys(chain.from_iterable([step.observations for step in steps]))
        paid = dict.fromkeys(chain.from_iterable([step.rewards for step in steps]))
        agents = self._alive | seen
        if self._lives:
            steps = [LoggedStep(*map(self._renamed, step)) for step in steps]
        told = {"kind": STEPS, "id": str(self.id), "key": self.key, "paid": _paid(steps)}
        told.update(start=start, stop=self.stop)
        log = {
            "id": self.id,
            "stamp": list(self.stamp),
            "open": {agent: tuple(last) for agent, last in self._open.items()},
            "violations": self._violations,
            "abandoned": self._abandoned,
            "mishaps": self._mishaps,
            **self._roster(agents | paid),
        }
        if self.raised is not None:
            log["raised"] = self.raised
        if not self._over:
            self._open = _still_open(self._open, steps, self.stop)
            self._alive = {agent: None for agent in agents if self._name(agent) in self._open}
            self._ended.update(agents.keys() - self._alive.keys())
        self._violations, self._mishaps, self._abandoned = [], [], False
        shots, self._shots = self._shots, []
        return [(told, partial(write_piece, log, steps, (start, self.stop), self._written), shots)]

    def chunk_entry(self, chunk: Any) -> Entry:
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

    def _renamed(self, values: ByAgent) -> ByAgent:
        return {self._name(agent): value for agent, value in values.items()}

    def _roster(self, agents: ByAgent) -> dict[str, Any]:
        """Of these agents only, since an episode may have had any number."""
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


def _paid(steps: list[LoggedStep]) -> float | None:
    try:
        paid = math.fsum([reward for step in steps for reward in step.rewards.values()])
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
