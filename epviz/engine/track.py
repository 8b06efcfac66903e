"""What happened to one agent: each fact once, stamped with its absolute env step."""

from __future__ import annotations

import os
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

import numpy as np

from epviz.engine import leaves, stamps
from epviz.engine.columns import Column, Packed, Rows, add_up
from epviz.engine.stamps import Stamps
from epviz.engine.sums import RunningTotal, total
from epviz.engine.values import copied, freeze, on_host

NO_INFO: dict[Any, Any] = {}
"""Stands for every empty info. Readers get a dict of their own."""


PAST = 128
"""How many earlier observation times a chunk remembers, to say which lookback would reach them."""


class End(NamedTuple):
    """How an agent finished. Both flags are False when an import does not say."""

    env_t: int
    terminated: bool
    truncated: bool
    repeated: bool = False  # The last observation is a repeat: it was waiting, or it is a stand-in.
    named: bool = False  # Truncated by its own flag as well as by "__all__". RLlib minds that.


class Hanging(NamedTuple):
    """The part of a transition that lies before a chunk's edge.

    `action` is None for rewards that no action carries.
    """

    action: Any
    reward: Any
    extra_model_outputs: dict[str, Any]


@dataclass(slots=True, eq=False, repr=False)
class Track:
    """An agent's observations, actions and reward events within one chunk.

    Row k of `actions` follows row k of `observations`, and its transition holds the reward events
    stamped after `obs_t[k]`, up to and including `obs_t[k + 1]`. An action is stamped with the env
    step that it leaves from. A column of `extras` ends with the last action, and may lack the
    oldest rows.

    Rows before `back` are not shown: that is the observation on which a waiting agent crosses the
    left edge, if the lookback does not reach it. Rows from `back` up to `first` are lookback.
    """

    id_: Any = None  # By default a random one.
    module_id: Any = None
    observation_space: Any = None
    action_space: Any = None
    _: KW_ONLY
    custom_data: dict[Any, Any] = field(default_factory=dict)
    obs_t: Stamps = field(default_factory=stamps.empty)
    act_t: Stamps = field(default_factory=stamps.empty)
    reward_t: Stamps = field(default_factory=stamps.empty)
    past_t: Stamps = field(default_factory=stamps.empty)  # The last few `obs_t` before row 0.
    observations: Column = field(default_factory=Rows.of)
    infos: Rows = field(default_factory=Rows)  # Not `Rows.of`, so any frozen value can be pushed.
    actions: Column = field(default_factory=Rows.of)
    extras: dict[str, Column] = field(default_factory=dict)
    extras_fixed: bool = False  # It acted in an earlier chunk, which settled the keys.
    rewards: Column = field(default_factory=Rows.of)  # Events, one for each of `reward_t`.
    inputs: dict[int, Any] = field(default_factory=dict)  # Captured model inputs, by env step.
    end: End | None = None
    t0: int = 0  # The agent step of row 0.
    first: int = 0  # The row on which the chunk's own steps start, which may be yet to come.
    back: int = 0
    pruned: bool = False  # RLlib dropped this agent's observations and kept only their times.
    totals: dict[tuple[int, bool], RunningTotal] | None = None  # Editing a reward drops them.

    def __post_init__(self) -> None:
        self.id_ = self.id_ or os.urandom(16).hex()

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        for name, value in {**state[1], "totals": None}.items():
            setattr(self, name, value)

    def blank(self) -> Track:
        """A track for the same agent, with no data."""
        track = Track(self.id_, self.module_id, self.observation_space, self.action_space)
        track.custom_data = copied(self.custom_data)
        return track

    @property
    def row0(self) -> int:
        """The row of the agent episode's observation 0."""
        seen = len(self.obs_t)
        return self.first if self.first < seen else max(seen - 1, 0)

    @property
    def steps(self) -> int:
        """The number of complete transitions that the chunk owns."""
        return max(len(self.obs_t) - 1 - self.first, 0)

    @property
    def waiting(self) -> bool:
        """Whether the last action has no next observation yet."""
        return 0 < len(self.obs_t) == len(self.act_t)

    @property
    def listed(self) -> bool:
        """Whether it is in `agent_episodes`. As in RLlib, a lone final observation is not."""
        shown = len(self.obs_t) - self.back
        if shown == 1 and self.end is not None:
            return self.end.env_t != self.obs_t[-1] and not self.pruned
        return shown > 0 and not self.pruned

    def row_at(self, env_t: int) -> int:
        """The row of the observation made at `env_t`, or -1."""
        row = bisect_left(self.obs_t, env_t)
        return row if row < len(self.obs_t) and self.obs_t[row] == env_t else -1

    def last_row_by(self, env_t: int) -> int:
        """The row of the last observation at or before `env_t`, or -1."""
        return bisect_right(self.obs_t, env_t) - 1

    def times_before(self, row: int) -> Stamps:
        """The `past_t` of a track that starts on this row."""
        if row >= PAST:
            return self.obs_t[row - PAST : row]
        return (self.past_t + self.obs_t[:row])[-PAST:]

    def ended_by(self, env_t: int) -> bool:
        return self.end is not None and self.end.env_t <= env_t

    def crossing_row(self, env_t: int) -> int:
        """The row of the transition that starts before `env_t` and is open there, or -1."""
        row = self.last_row_by(env_t)
        return row if row >= 0 and self.obs_t[row] < env_t and not self.ended_by(env_t) else -1

    def events_of(self, row: int) -> range:
        """The reward events of transition `row`; for -1, those before the first observation."""
        obs_t, reward_t = self.obs_t, self.reward_t
        start = bisect_right(reward_t, obs_t[row]) if row >= 0 else 0
        stop = bisect_right(reward_t, obs_t[row + 1]) if row + 1 < len(obs_t) else len(reward_t)
        return range(start, stop)

    def own_events(self) -> range:
        """The reward events of the complete transitions that the chunk owns."""
        obs_t, reward_t = self.obs_t, self.reward_t
        if len(obs_t) - 1 <= self.first:
            return range(0)
        return range(bisect_right(reward_t, obs_t[self.first]), bisect_right(reward_t, obs_t[-1]))

    def return_of(self, events: range, hanging: bool = False) -> Any:
        """The total of some events. Asking again after a step costs only the events it added."""
        if self.totals is None:
            self.totals = {}
        key = events.start, hanging
        if (running := self.totals.get(key)) is None:
            running = self.totals[key] = RunningTotal(events.start)
        summed = running.up_to(self.rewards, events.stop)
        return total(self.rewards, events) if summed is None else summed

    def reward_of(self, events: range) -> Any:
        if not events and isinstance(self.rewards, Rows):
            return self.rewards.unpaid()
        return add_up([self.rewards.item(event) for event in events])

    def extra_offset(self, key: str) -> int:
        """The action row on which the column of an extra output starts."""
        return len(self.act_t) - len(self.extras[key])

    def extras_at(self, row: int) -> dict[str, Any]:
        rows = {key: row - self.extra_offset(key) for key in self.extras}
        return {key: self.extras[key].item(at) for key, at in rows.items() if at >= 0}

    def hanging(self, row: int, env_t: int) -> Hanging | None:
        """Transition `row` as it stood at `env_t`, or None if there was nothing to it yet."""
        events = self.events_of(row)
        events = range(events.start, min(events.stop, bisect_right(self.reward_t, env_t)))
        if 0 <= row < len(self.act_t) and self.act_t[row] < env_t:
            return Hanging(self.actions.item(row), self.reward_of(events), self.extras_at(row))
        paid = (self.rewards.item(event) for event in events)
        if any(not on_host(reward) or np.any(leaves.to_host(reward)) for reward in paid):
            return Hanging(None, self.reward_of(events), {})
        return None

    def transition_rewards(self, start: int, stop: int) -> Column:
        """The summed reward of each of the transitions from row `start` up to `stop`."""
        if start >= stop:
            return self.rewards.window(0, 0)
        obs_t, reward_t = self.obs_t, self.reward_t
        # With a reward for each transition and no gap in time, the ends tell that they line up.
        gapless = stop <= len(reward_t) == len(obs_t) - 1 == obs_t[-1] - obs_t[0]
        if gapless and reward_t[0] == obs_t[1] and reward_t[-1] == obs_t[-1]:
            return self.rewards.window(start, stop)
        first = bisect_right(reward_t, obs_t[start])
        last = bisect_right(reward_t, obs_t[stop]) if stop < len(obs_t) else len(reward_t)
        if last - first == stop - start and reward_t[first:last] == obs_t[start + 1 : stop + 1]:
            return self.rewards.window(first, last)
        edges = stamps.search(self.reward_t, stamps.to_array(self.obs_t[start:stop]), "right")
        return self.rewards.segment_sums(np.append(edges, last))

    def set_rewards(self, rows: Sequence[int], values: Sequence[Any]) -> None:
        """Replaces the events of each transition by one, stamped as the last of them was."""
        spans, self.totals = [self.events_of(row) for row in rows], None
        if all(len(span) == 1 for span in spans):
            self.rewards.assign([span.start for span in spans], values)
            return
        old = self.rewards
        events = Rows(old.rows())
        for row, value in zip(rows, values, strict=True):
            span = self.events_of(row)
            env_t = self.reward_t[span[-1]] if span else self.act_t[row] + 1
            self.reward_t[span.start : span.stop] = stamps.from_array([env_t])
            events[span.start : span.stop] = [value]
        self.rewards = events.pack(old.device) if isinstance(old, Packed) else events

    def finish(self, end: End) -> None:
        self.end = end
        if end.repeated:
            self.observations.append(freeze(self.observations.item(len(self.obs_t) - 1)))
            self.infos.append(self.infos[-1])
            self.obs_t.append(end.env_t)

    def rewind(self, env_t: int) -> None:
        """Forgets what follows an env step, even if it was only half written. Extras aside."""
        seen, paid = bisect_right(self.obs_t, env_t), bisect_right(self.reward_t, env_t)
        acted = bisect_left(self.act_t, env_t)
        del self.obs_t[seen:], self.act_t[acted:], self.reward_t[paid:]
        sizes = {"observations": seen, "infos": seen, "actions": acted, "rewards": paid}
        for name, size in sizes.items():
            if len(column := getattr(self, name)) > size:
                setattr(self, name, column.window(0, size))
        self.end, self.totals = self.end if self.ended_by(env_t) else None, None

    def cropped(self, rows: range, acted: int, events: range) -> Track:
        """A track of the given rows, with the actions among them up to row `acted`."""
        start, stop, actions = rows.start, rows.stop, len(self.act_t)
        # Every slice makes one for each agent, and the constructor would take as long again.
        track = object.__new__(Track)
        track.id_, track.module_id, track.pruned = self.id_, self.module_id, self.pruned
        track.observation_space, track.action_space = self.observation_space, self.action_space
        track.custom_data = copied(self.custom_data) if self.custom_data else {}
        track.t0, track.past_t = self.t0 + start, self.times_before(start)
        track.first, track.back, track.end, track.totals = 0, 0, None, None
        track.obs_t = self.obs_t[start:stop]
        track.observations = self.observations.window(start, stop)
        track.infos = self.infos.window(start, stop)
        track.act_t = self.act_t[start:acted]
        track.actions = self.actions.window(start, acted)
        track.reward_t = self.reward_t[events.start : events.stop]
        track.rewards = self.rewards.window(events.start, events.stop)
        track.extras, track.inputs = {}, {}
        if acted or self.t0:
            for key, column in self.extras.items():
                lacks = actions - len(column)
                track.extras[key] = column.window(
                    start - lacks if start > lacks else 0, acted - lacks if acted > lacks else 0
                )
        if self.inputs:
            track.inputs = {t: self.inputs[t] for t in track.obs_t if t in self.inputs}
        acted = acted if acted < actions else actions
        # Before an agent's first action nothing is fixed, whatever it went on to do in this track.
        track.extras_fixed = (self.extras_fixed or acted > self.first) and self.t0 + acted > 0
        return track

    def copy(self) -> Track:
        """An independent track that shares the payloads."""
        track = self.cropped(range(len(self.obs_t)), len(self.act_t), range(len(self.reward_t)))
        track.extras = {key: column.window(0, len(column)) for key, column in self.extras.items()}
        track.first, track.back, track.end = self.first, self.back, self.end
        return track

    def columns(self) -> list[Column]:
        """Every payload column but the infos, which always stay a list."""
        return [self.observations, self.actions, self.rewards, *self.extras.values()]

    def map_columns(self, function: Callable[[Column], Column]) -> None:
        """Replaces each of `columns`, in that order."""
        self.observations = function(self.observations)
        self.actions = function(self.actions)
        self.rewards, self.totals = function(self.rewards), None
        self.extras = {key: function(column) for key, column in self.extras.items()}
