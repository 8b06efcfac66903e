"""How everything outside the engine reads a chunk: by `env_t` and `agent_t`, and read-only.

Both clocks are absolute. A view copies nothing, so it is cheap to make. It follows the episode as
that is stepped, but for `agents`: make a new one to see newcomers.

Single values are copies or read-only. Columns and batches share the episode's storage: their arrays
are read-only, but torch has no such lock, so clone a tensor before writing into it.
"""

from __future__ import annotations

import weakref
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, KeysView, Mapping
from operator import attrgetter, indexOf
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from epviz.engine import joins, stamps
from epviz.engine.columns import Column, Packed, Rows
from epviz.engine.errors import AgentID, Violation
from epviz.engine.film import Film, Frame
from epviz.engine.leaves import Device
from epviz.engine.mappings import Thawed
from epviz.engine.multi_agent import MultiAgentEpisode
from epviz.engine.single_agent import SingleAgentEpisode
from epviz.engine.sums import amounts, net, total
from epviz.engine.track import End, Hanging, Track
from epviz.engine.values import on_host
from epviz.engine.window import Provenance

__all__ = [
    "AgentView",
    "Books",
    "ChunkView",
    "End",
    "Hanging",
    "Ints",
    "Payments",
    "Provenance",
    "Values",
    "agents_in",
    "lives_of",
]

Ints = NDArray[np.int64]
_NO_FILM = Film()


def _field(path: str) -> Any:
    return property(attrgetter(path))


STAND_IN = {"stand_in": "The rollout lacks this observation, so the one before it is repeated."}
"""The info of a last observation that was not seen."""


class ChunkView:
    """The env steps from `start` to `stop`, and `lookback` more before them."""

    __slots__ = ("__weakref__", "_agents", "_window", "episode")

    start: int = _field("_window.start")
    stop: int = _field("_window.stop")
    lookback: int = _field("_window.lookback")
    asked_lookback: int = _field("_window.asked_lookback")  # Before it was clipped or extended.
    terminated: bool = _field("_window.terminated")
    truncated: bool = _field("_window.truncated")
    is_done: bool = _field("_window.is_done")
    inferred: bool = _field("_window.inferred")  # The source held only sums of rewards.
    provenance: Provenance = _field("_window.provenance")
    origin: Any = _field("_window.origin")
    packed: bool = _field("_window.packed")
    device: Device = _field("_window.device")

    def __init__(self, episode: MultiAgentEpisode | SingleAgentEpisode) -> None:
        self.episode, self._window = episode, episode._readable()
        self._agents: Mapping[AgentID, AgentView] | None = None

    def __len__(self) -> int:
        return len(self._window)

    @property
    def violations(self) -> tuple[Violation, ...]:
        return tuple(self._window.violations)

    @property
    def agents(self) -> Mapping[AgentID, AgentView]:
        """All of which the chunk holds anything, in the order in which they first appeared.

        Those that finished before its lookback are among them only while they are few.
        """
        if self._agents is None:
            tracks = self._window.tracks
            if not isinstance(self.episode, MultiAgentEpisode):
                tracks = {self.episode.agent_id: tracks[None]}
            pairs = enumerate(tracks.items())
            found = {id_: AgentView(self, id_, index, track) for index, (id_, track) in pairs}
            self._agents = MappingProxyType(found)
        return self._agents

    @property
    def has_inputs(self) -> bool:
        """Whether a capture saw the model's inputs for any agent."""
        return any(track.inputs for track in self._window.tracks.values())

    @property
    def film(self) -> Film:
        """What the env drew, from the lookback to `stop`. Listing the frames reads none."""
        return self._window.film or _NO_FILM

    def frame_at(self, env_t: int) -> Frame | None:
        return self.film.at(env_t)

    def newcomer(self, agent: AgentID) -> AgentView | None:
        """One agent, at a cost that grows only with the number of those that joined after it."""
        tracks = self._window.tracks
        if not isinstance(self.episode, MultiAgentEpisode):
            return self.agents.get(agent)
        if agent not in tracks:
            return None
        later = indexOf(reversed(tracks), agent)
        return AgentView(self, agent, len(tracks) - 1 - later, tracks[agent])

    def paid(self) -> float:
        """All reward that was paid in the chunk's own steps. Neighbours do not overlap."""
        return self._window.paid()

    def mismatch(self, after: ChunkView, agent: AgentID) -> str | None:
        """How this chunk and the one that starts at its end disagree about an agent, if they do."""
        left, right = (
            chunk.agents[agent]._track if agent in chunk.agents else None for chunk in (self, after)
        )
        return joins.mismatch(left, right, self.stop, self.inferred or after.inferred)


class Values:
    """One column of an agent, such as its actions. It has a value for each of `steps`."""

    __slots__ = ("_column", "_first")

    def __init__(self, column: Column, first: int) -> None:
        self._column, self._first = column, first

    @property
    def steps(self) -> range:
        return range(self._first, self._first + len(self._column))

    @property
    def packed(self) -> bool:
        return self._column.packed

    @property
    def is_numpy(self) -> bool:
        return type(self._column) is Packed and self._column.device is None

    def __getitem__(self, agent_t: int) -> Any:
        """One value. It is a copy, or read-only."""
        if not 0 <= agent_t - self._first < len(self._column):
            raise IndexError(f"Expected an agent step in {self.steps}, got {agent_t}.")
        return self._column.item(agent_t - self._first)

    def __len__(self) -> int:
        return len(self._column)

    def __iter__(self) -> Iterator[Any]:
        return map(self._column.item, range(len(self._column)))

    def column(self, start: int, stop: int) -> Column:
        """Those from agent step `start` up to `stop`. Assigning to it changes no episode."""
        return self._column.window(max(start - self._first, 0), max(stop - self._first, 0))

    def array(self, start: int, stop: int) -> NDArray[Any] | None:
        """What `column` gives, if it is one numpy array or cheaply stacks into one."""
        first = self._first
        return self._column.array(start - first if start > first else 0, stop - first)

    def on_host(self, start: int, stop: int) -> Any:
        """What `column` gives, as a numpy array a leaf. Packed arrays are not copied."""
        if (array := self.array(start, stop)) is not None and len(array):
            return array
        packed = self.column(start, stop).pack(None)
        return packed.read(0, len(packed))

    def batch(self, start: int, stop: int, device: Device) -> Any:
        """The same as an array a leaf. Packed values stay where they are; lists go to `device`."""
        column, first = self._column, self._first
        if not first <= start <= stop <= first + len(column):
            raise IndexError(f"Expected agent steps in {self.steps}, got {range(start, stop)}.")
        if type(column) is Rows:
            column, first = Packed.from_rows(column[start - first : stop - first], device), start
        return column.read(start - first, stop - first)


class Payments:
    """Some consecutive reward events of an agent. Each has the env step at which it was paid."""

    __slots__ = ("_events", "_track")

    def __init__(self, track: Track, events: range) -> None:
        self._track, self._events = track, events

    def __len__(self) -> int:
        return len(self._events)

    def __getitem__(self, index: int) -> Any:
        """A reward as it was paid."""
        return self._track.rewards.item(self._events[index])

    @property
    def env_t(self) -> Ints:
        return stamps.to_array(self._track.reward_t[self._events.start : self._events.stop])

    @property
    def amounts(self) -> NDArray[np.float64]:
        """As floats on the host. A vector counts as its sum."""
        return amounts(self._track.rewards, self._events)

    def array(self) -> NDArray[Any] | None:
        """What `column` gives, if it is one numpy array or cheaply stacks into one."""
        return self._track.rewards.array(self._events.start, self._events.stop)

    def column(self) -> Column:
        """As they were paid. Writing to them changes no episode."""
        return self._track.rewards.window(self._events.start, self._events.stop)

    def total(self) -> float:
        summed = total(self._track.rewards, self._events)
        return net(summed if type(summed) is float else float(np.sum(summed)), lambda: self.amounts)

    def between(self, after: int | None, until: int | None) -> Payments:
        """Those paid after one env step, up to and including another. None is no limit."""
        times, first, last = self._track.reward_t, self._events.start, self._events.stop
        start = first if after is None else bisect_right(times, after, first, last)
        stop = last if until is None else bisect_right(times, until, start, last)
        return Payments(self._track, range(start, stop))


class Books(NamedTuple):
    """An agent's actions in one chunk, each by the env step of the observation that it is on."""

    owned: stamps.Stamps  # The complete transitions that the chunk owns.
    acted: stamps.Stamps  # All that it holds: also those in the lookback, and one that hangs.
    earned: NDArray[np.float64]  # The reward of each of `owned`.
    pending: int | None  # The last observation, if a reward has been paid since.
    restates: bool  # It has a reward for a first transition that began at or before its left edge.


class AgentView:
    """One agent in one chunk.

    Agent step `t` is an observation, the action on it, and the rewards that were paid after it, up
    to and including the env step of the next observation.
    """

    __slots__ = ("_chunk", "_track", "_window", "episode", "id", "index")

    module_id: Any = _field("_track.module_id")
    observation_space: Any = _field("_track.observation_space")
    action_space: Any = _field("_track.action_space")
    device: Device = _field("_window.device")
    end: End | None = _field("_track.end")
    waiting: bool = _field("_track.waiting")  # Its last action has no next observation yet.
    pruned: bool = _field("_track.pruned")  # RLlib kept only the times of its observations.

    def __init__(self, chunk: ChunkView, id_: AgentID, position: int, track: Track) -> None:
        self.id, self.index, self._track = id_, chunk._window.index_of(id_, position), track
        self._chunk, self.episode, self._window = weakref.ref(chunk), chunk.episode, chunk._window

    @property
    def chunk(self) -> ChunkView:
        """It is held weakly, since a cycle would keep a large episode until the next collection."""
        chunk = self._chunk()
        return ChunkView(self.episode) if chunk is None else chunk

    # Its steps

    @property
    def held(self) -> range:
        """The agent steps whose observation the chunk holds."""
        track = self._track
        return range(track.t0, track.t0 + len(track.obs_t))

    @property
    def shown(self) -> range:
        """`held`, without an observation before the left edge that the lookback does not reach."""
        track = self._track
        return range(track.t0 + track.back, track.t0 + len(track.obs_t))

    @property
    def steps(self) -> range:
        """The complete transitions that the chunk owns. Its start holds even if it is empty."""
        track = self._track
        first, last = track.t0 + track.first, track.t0 + len(track.obs_t) - 1
        return range(first, last if last > first else first)

    @property
    def t_started(self) -> int:
        """The agent step of the agent episode's observation 0: `steps.start`, if that is held."""
        return self._track.t0 + self._track.row0

    @property
    def acted(self) -> range:
        """The held agent steps that have an action."""
        track = self._track
        return range(track.t0, track.t0 + len(track.act_t))

    @property
    def crossing(self) -> int | None:
        """The agent step whose transition is open at the chunk's left edge."""
        return self._step(self._track.crossing_row(self._window.start))

    def ended_by(self, env_t: int) -> bool:
        return self._track.ended_by(env_t)

    # From one clock to the other

    def env_t(self, agent_t: int) -> int:
        """The env step of a held observation."""
        return self._track.obs_t[self._row(agent_t)]

    def time_of(self, agent_t: int) -> int | None:
        """The env step of an observation that is held or was recently dropped, else None."""
        row = agent_t - self._track.t0
        times = self._track.obs_t if row >= 0 else self._track.past_t
        return times[row] if -len(times) <= row < len(times) else None

    def step_at(self, env_t: int) -> int | None:
        """The agent step of the observation made at `env_t`."""
        return self._step(self._track.row_at(env_t))

    def is_stand_in(self, agent_t: int) -> bool:
        """Whether an observation only repeats the one before it, since the source lacked it."""
        info = self.infos[agent_t]
        return isinstance(info, dict) and str(info.get("stand_in")) == STAND_IN["stand_in"]

    def last_step_by(self, env_t: int) -> int | None:
        """The agent step of the last held observation at or before `env_t`."""
        return self._step(self._track.last_row_by(env_t))

    def steps_within(self, start: int, stop: int) -> range:
        """The held agent steps that were observed from env step `start` to `stop`, both counted."""
        times, t0 = self._track.obs_t, self._track.t0
        return range(t0 + bisect_left(times, start), t0 + bisect_right(times, stop))

    def next_steps(self, env_ts: ArrayLike) -> NDArray[np.intp]:
        """For each env step, the first agent step at or after it, or else `held.stop`."""
        return stamps.search(self._track.obs_t, env_ts) + self._track.t0

    def observed_at(self, steps: range | None = None) -> Ints:
        """The env step of each held observation, or of those among `steps`."""
        return self._times(self._track.obs_t, steps)

    def acted_at(self, steps: range | None = None) -> Ints:
        """The env step that each action leaves from. A late action's is not its observation's."""
        return self._times(self._track.act_t, steps)

    def _times(self, times: stamps.Stamps, steps: range | None) -> Ints:
        if steps is not None:
            t0 = self._track.t0
            times = times[max(steps.start - t0, 0) : max(steps.stop - t0, 0)]
        return stamps.to_array(times)

    def _step(self, row: int) -> int | None:
        return None if row < 0 else self._track.t0 + row

    def _row(self, agent_t: int) -> int:
        row = agent_t - self._track.t0
        if not 0 <= row < len(self._track.obs_t):
            raise IndexError(f"Expected an agent step in {self.held}, got {agent_t}.")
        return row

    # Its columns

    @property
    def observations(self) -> Values:
        return Values(self._track.observations, self._track.t0)

    @property
    def infos(self) -> Values:
        return Values(self._track.infos, self._track.t0)

    @property
    def actions(self) -> Values:
        return Values(self._track.actions, self._track.t0)

    @property
    def outputs(self) -> dict[str, Values]:
        """The extra model outputs. Each ends with the last action, and may lack the oldest."""
        track, found = self._track, {}
        stop = track.t0 + len(track.act_t)
        for key, column in track.extras.items():
            found[key] = Values(column, stop - len(column))
        return found

    @property
    def output_names(self) -> KeysView[str]:
        return self._track.extras.keys()

    def outputs_at(self, agent_t: int) -> dict[str, Any]:
        return self._track.extras_at(self._row(agent_t))

    @property
    def inputs(self) -> Mapping[int, Any]:
        """What a capture saw the model get, by env step."""
        return Thawed(self._track.inputs)

    @property
    def has_inputs(self) -> bool:
        return bool(self._track.inputs)

    def inputs_under(self, key: str, env_ts: Iterable[int]) -> list[Any]:
        """One of the model's inputs at some env steps, or None where there is none. Not copies."""
        inputs = self._track.inputs
        return [inputs[env_t].get(key) if env_t in inputs else None for env_t in env_ts]

    # Its rewards

    @property
    def payments(self) -> Payments:
        """All that the chunk holds, lookback included."""
        return Payments(self._track, range(len(self._track.reward_t)))

    @property
    def counted(self) -> Payments:
        """Those of the chunk's transitions, crossing ones and orphans included."""
        return Payments(self._track, self._window.counted_events(self._track))

    def payments_for(self, agent_t: int | None) -> Payments:
        """Those of one agent step; for None, those from before the first held observation."""
        row = -1 if agent_t is None else self._row(agent_t)
        return Payments(self._track, self._track.events_of(row))

    def reward(self, agent_t: int | None) -> Any:
        """The sum of `payments_for`, in the type in which it was paid."""
        return self._track.reward_of(self.payments_for(agent_t)._events)

    def rewards(self, start: int, stop: int) -> Column:
        """The reward of each agent step from `start` up to `stop`."""
        track = self._track
        if start < track.t0 and start < stop:
            raise IndexError(f"Expected agent steps in {self.held}, got {range(start, stop)}.")
        return track.transition_rewards(start - track.t0, stop - track.t0)

    def books(self) -> Books | None:
        """Its actions and what they earned, if each counted reward follows one of them.

        It is None too if a transition that is open at the left edge is not the chunk's own.
        """
        track, start = self._track, self._window.start
        obs_t, reward_t, first = track.obs_t, track.reward_t, track.first
        owned, acted = obs_t[first:-1], obs_t[: len(track.act_t)]
        if not obs_t or track.ended_by(start):
            unpaid = not any(Payments(track, self._window.counted_events(track)).amounts)
            return Books(owned, acted, np.zeros(0), None, False) if unpaid and not owned else None
        edge = bisect_right(obs_t, start) - 1
        if max(edge, 0) != first:
            return None
        begin, end = bisect_right(reward_t, obs_t[first]), bisect_right(reward_t, obs_t[-1])
        if edge < 0 < begin and amounts(track.rewards, range(begin)).any():
            return None
        earned, times = amounts(track.rewards, range(begin, end)), reward_t[begin:end]
        if times != obs_t[first + 1 :]:
            rows = stamps.search(obs_t, times) - (first + 1) if times else np.zeros(0, np.intp)
            earned = np.asarray(np.bincount(rows, earned, len(owned)), np.float64)
        pending = end < len(reward_t) and amounts(track.rewards, range(end, len(reward_t))).any()
        restates = edge >= 0 and begin < end and times[0] <= obs_t[first + 1]
        return Books(owned, acted, earned, obs_t[-1] if pending else None, restates)

    @property
    def hanging_begin(self) -> Hanging | None:
        return _unless_empty(self._window.begin_of(self._track))

    @property
    def hanging_end(self) -> Hanging | None:
        return _unless_empty(self._window.end_of(self._track))


def _unless_empty(held: Hanging | None) -> Hanging | None:
    """The engine does not wait for a GPU to learn that a reward with no action is zero."""
    if held is None or held.action is not None or on_host(held.reward):
        return held
    return held if held.reward.is_meta or held.reward.any() else None


def agents_in(chunks: Iterable[ChunkView]) -> list[AgentID]:
    """In the order in which they first appear."""
    return list(dict.fromkeys(agent for chunk in chunks for agent in chunk.agents))


def lives_of(agent: AgentID, chunks: Iterable[ChunkView]) -> list[AgentView]:
    """An agent in each chunk that knows it."""
    return [chunk.agents[agent] for chunk in chunks if agent in chunk.agents]
