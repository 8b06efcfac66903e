"""Each agent's part in each episode of a rollout, gathered for all of them at once."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from epviz.engine import leaves
from epviz.engine.bulk_episodes import Life, Stock, Strand
from epviz.engine.errors import Violation, violation
from epviz.engine.leaves import Array, Device
from epviz.engine.values import leaves_of, map_leaves, zip_leaves
from epviz.engine.view import STAND_IN, End
from epviz.rollouts.boundaries import Cells, Extents, MaskIndex, by_cell
from epviz.rollouts.continuity import jumps_of
from epviz.rollouts.layouts import AgentGroup, Mask, gathered


class Lifespans:
    """The lives of one group: an agent has one in each episode in which it acts or is paid.

    A **spot** is one agent's cell, numbered `agent * cells + cell`. The arrays among the attributes
    have an item for each life, by agent and then episode.
    """

    def __init__(self, group: AgentGroup, extents: Extents, lone: bool) -> None:
        self.group, self.shape = group, group.terminated.shape
        self._acted, self._flagged = (
            by_cell(group.acted),
            by_cell(group.terminated | group.truncated),
        )
        agents, cells = self._acted.shape
        paid = np.broadcast_to(True if group.paid is None else group.paid, self.shape)
        self._paid = by_cell(paid)
        self._actions, self._events = MaskIndex(self._acted), MaskIndex(self._acted | self._paid)

        agent, episode = np.divmod(np.arange(agents * len(extents.first)), len(extents.first))
        first, stop = (agent * cells + edge[episode] for edge in (extents.first, extents.stop))
        joined = np.minimum(self._actions.next(first), stop)
        # What a team earns is an agent's only once it has joined.
        since = joined if group.shares_rewards or group.paid is None else first
        there = self._events.next(since) < stop
        self.agent, self.episode = agent[there], episode[there]
        self._first, self._stop = first[there], stop[there]
        self._joined, self._since = joined[there], since[there]

        died = MaskIndex(self._flagged).next(self._joined)
        self._last = np.minimum(died, self._stop - 1)
        self.ended = (died < self._stop) | extents.ended[self.episode]
        self.is_last = self._last == self._stop - 1  # It is there in the episode's last step.
        at = self._index(self._last)
        self.terminated = self.ended & group.terminated[at]
        self.truncated = self.ended & (group.truncated[at] | ~self.terminated)

        self._ranks = self._actions.rank(self._joined), self._actions.rank(self._last + 1)
        self._counts = self._ranks[1] - self._ranks[0]
        self.has_gaps = bool((self._counts != self._last + 1 - self._first).any())
        self._closed = (self._counts > 0) & (self.ended | self._observes_next(lone))
        rows = len(leaves_of(group.observations)[0])
        self._followed = (~self.is_last | extents.followed[self.episode]) & (at[0] + 1 < rows)
        self.stands_in = self._closed & ~self._followed & (group.next_observations is None)

    def _index(self, spots: Cells) -> tuple[Cells, Cells, Cells]:
        """The row, env and agent of each spot."""
        steps, envs, agents = self.shape
        agent, env, row = np.unravel_index(spots, (agents, envs, steps))
        return row, env, agent

    def _observes_next(self, lone: bool) -> Mask:
        """Whether a life that goes on beyond its rows is due to act next. If not, its action hangs.

        Unless `active` has a row for that, it is so only for an agent that never waits.
        """
        active, (row, env, agent) = self.group.active, self._index(self._last)
        if active is None or (lone and not self.has_gaps):
            return np.ones(len(row), bool)
        if self.group.next_active is not None:
            return self.group.next_active[row, env, agent]
        waits = self._counts < self._last + 1 - self._joined
        ever_waits, repeats = (
            np.bincount(agent, lives, self.shape[2]) > 0 for lives in (waits, self._counts > 1)
        )
        due = (~ever_waits & (repeats | active.all()))[agent]
        if len(active) > self.shape[0]:
            return np.where(row + 1 == self.shape[0], active[-1, env, agent], due)
        return np.asarray(due)

    def stock(self, device: Device) -> Stock:
        group = self.group

        def take(nest: Any, index: tuple[Cells, ...]) -> Any:
            return map_leaves(lambda leaf: leaves.move(gathered(leaf, index), device), nest)

        spots, act_bounds = _spans(self._actions, *self._ranks)
        at, act_times = self._index(spots), spots - np.repeat(self._first, self._counts)
        actions = Strand(take(group.actions, at), act_times, act_bounds)
        outputs = {key: take(part, at) for key, part in group.outputs.items()}

        events = self._events
        paid, bounds = _spans(events, events.rank(self._since), events.rank(self._last + 1))
        reward_times = paid + 1 - np.repeat(self._first, np.diff(bounds))
        rewards = Strand(take(group.rewards, self._reward_index(paid)), reward_times, bounds)

        # A life that is closed has one more observation, after its last action.
        closed, after = self._closed, act_bounds[1:][self._closed]
        finals = after + np.arange(len(after))
        last = self._index(self._last[closed])
        final_row = np.where(self._followed[closed], last[0] + 1, at[0][after - 1])
        seen_at = tuple(map(partial(_inserted, after), at, (final_row, *last[1:])))
        seen = take(group.observations, seen_at)
        if group.next_observations is not None:
            pairs = [seen, take(group.next_observations, last)]
            seen = zip_leaves(lambda pair: _overwritten(pair[0], finals, pair[1]), pairs)
        obs_times = _inserted(after, act_times, (self._last + 1 - self._first)[closed])
        observations = Strand(seen, obs_times, act_bounds + np.append(0, np.cumsum(closed)))

        infos = None
        if group.infos is not None:
            infos = _infos(group.infos, seen_at, finals[~self._followed[closed]])
            if group.next_infos is not None:
                for row, info in zip(
                    finals, _infos(group.next_infos, last, finals[:0]), strict=True
                ):
                    infos[row] = info
        stock = Stock(observations, actions, rewards, outputs, infos, device)
        stock.set_infos(finals[self.stands_in[closed]].tolist(), STAND_IN)
        return stock

    def _reward_index(self, spots: Cells) -> tuple[Cells, ...]:
        row, env, agent = self._index(spots)
        return row, env, np.zeros_like(agent) if self.group.shares_rewards else agent

    def lives(self, device: Device) -> Iterator[tuple[int, int, Life]]:
        """Each life with its episode, and the env step at which it first shows."""
        stock, roles = self.stock(device), self.group.roles
        shows = self._events.next(self._since) - self._first
        facts = self._last + 1 - self._first, self.terminated, self.truncated, self.stands_in
        ends = map(End._make, zip(*(f.tolist() for f in facts), [False] * len(shows), strict=True))
        columns = (column.tolist() for column in (self.episode, shows, self.agent, self.ended))
        for life, (end, episode, since, agent, ended) in enumerate(
            zip(ends, *columns, strict=True)
        ):
            yield episode, since, (stock, life, roles[agent], end if ended else None)

    def after_done(self) -> Iterator[tuple[int, Violation]]:
        """By episode, what an agent did or earned after it had finished. The rest is padding."""
        group = self.group
        if self.is_last.all():
            return
        stray = self._acted & ~self._flagged & (group.active is not None)
        marks = MaskIndex(
            stray | (self._paid & (group.paid is not None and not group.shares_rewards))
        )
        starts, stops = marks.rank(self._last + 1), marks.rank(self._stop)
        for life in np.flatnonzero(starts < stops):
            spots, first = marks.at[starts[life] : stops[life]], int(self._first[life])
            data = {"env_t": spots + 1 - first}
            if group.paid is not None:
                data["reward"] = _on_host(self._reward_index(spots), group.rewards)
            problem = (
                f"it acts or is paid in {len(spots)} of the rollout's rows after it finished at "
                f"env step {self._last[life] + 1 - first}. Those rows are set aside."
            )
            agent, env_t = group.roles[self.agent[life]].agent_id, int(spots[0]) + 1 - first
            yield int(self.episode[life]), violation("after-done", agent, env_t, problem, data)

    def mismatches(self, lone: bool) -> Iterator[tuple[int, Violation]]:
        """By episode, where an agent acts on another observation than its last action led to."""
        group, acted = self.group, self.group.acted
        if group.next_observations is None:
            return
        jumps = np.zeros(self.shape, bool)
        jumps[:-1] = jumps_of(group) & acted[:-1] & acted[1:]
        marks = MaskIndex(by_cell(jumps))
        starts, stops = marks.rank(self._joined), marks.rank(self._last)
        for life in np.flatnonzero(starts < stops):
            spots = marks.at[starts[life] : stops[life]]
            rows, envs, _ = at = self._index(spots)
            lost = map_leaves(partial(_on_host, at), group.next_observations)
            problem = (
                f"the next observation in row {rows[0]:,} of env {envs[0]} is not the observation "
                f"in row {rows[0] + 1:,}, and no flag ends the episode between them."
            )
            data = {"rows": rows, "next_observations": lost}
            agent, env_t = group.roles[self.agent[life]].agent_id, spots[0] + 1 - self._first[life]
            who = None if lone else agent
            found = violation("observation-mismatch", who, int(env_t), problem, data)
            yield int(self.episode[life]), found


def _on_host(index: tuple[Cells, ...], leaf: Array) -> Any:
    return leaves.to_host(gathered(leaf, index))


def _spans(marks: MaskIndex, starts: Cells, stops: Cells) -> tuple[Cells, Cells]:
    """The marks of several ranges of ranks, end to end, and the bounds between the ranges."""
    counts = stops - starts
    bounds = np.append(0, np.cumsum(counts))
    return marks.at[np.arange(bounds[-1]) + np.repeat(starts - bounds[:-1], counts)], bounds


def _inserted(before: Cells, values: Cells, new: Cells) -> Cells:
    return np.insert(values, before, new)


def _overwritten(leaf: Array, rows: Cells, values: Array) -> Array:
    if not leaves.holds(leaf, values):
        leaf = leaves.concatenate([leaf, values[:0]])  # It promotes the dtype.
    leaves.put(leaf, rows, values)
    return leaf


def _infos(nest: Any, index: tuple[Cells, ...], unseen: Cells) -> list[Any]:
    """A dict for each observation, on the host. Those of `unseen` are empty."""
    row, env, agent = index
    rows = len(leaves_of(nest)[0])

    def each(part: Any) -> list[Any]:
        if isinstance(part, dict):
            values = zip(*map(each, part.values()), strict=True)
            return [dict(zip(part, one, strict=True)) for one in values]
        if isinstance(part, tuple):
            return list(zip(*map(each, part), strict=True))
        taken = _on_host((np.minimum(row, rows - 1), env, agent), part)
        return list(leaves.read_only(taken) if taken.ndim > 1 else taken.tolist())

    infos = each(nest)
    for at in (*unseen, *np.flatnonzero(row >= rows)):
        infos[at] = {}
    return infos
