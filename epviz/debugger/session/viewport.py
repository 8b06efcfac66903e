"""Where the user is looking: the cursor, the selection, and the steps and lanes on show."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from epviz.drawing.lanes import Lane, Lanes
from epviz.drawing.layout import View, lanes_per_page, listed
from epviz.drawing.signals import Extras

MIN_SPAN = 4
JUMP_SPAN = 30


class Cursor(NamedTuple):
    """A cell. It names its lane because neighbouring chunks show the same env steps."""

    lane: Lane
    env_t: int

    @property
    def last_observed(self) -> int | None:
        """The env step at which the transition that it is in began."""
        agent_t = self.lane.life.last_step_by(self.env_t)
        return None if agent_t is None else self.lane.life.env_t(agent_t)


class Viewport:
    """All env steps are absolute. Whoever replaces `lanes` calls `_settle` afterwards."""

    lanes: Lanes

    def __init__(self) -> None:
        self.view = View(0, 0)
        self.cursor: Cursor | None = None  # None only if no lane is shown.
        self.selection: tuple[int, int] | None = None

    @property
    def module_id(self) -> Any:
        """That of the cursor's agent."""
        return None if self.cursor is None else self.cursor.lane.life.module_id

    @property
    def is_on_other(self) -> bool:
        """Whether the cursor is in the episode that this one is compared with."""
        return self.lanes.beneath.is_another and self.is_beneath

    @property
    def is_beneath(self) -> bool:
        """Whether the cursor is in the chunks that are drawn under the episode's own."""
        return self.cursor is not None and not self.lanes.is_own(self.cursor.lane)

    def shows_all(self) -> bool:
        return (self.view.start, self.view.stop) == (self.lanes.start, self.lanes.stop)

    def _settle(self, refit: bool) -> None:
        """Make the view and the cursor fit new chunks."""
        self.selection = None
        agents = tuple(agent for agent in self.view.agents or () if agent in self.lanes.names)
        self.view = replace(self.view, agents=agents or None)
        if refit:
            self.fit()
        else:
            self.look(self.view.start, self.view.stop)
        self._recover_cursor()

    # Cursor and selection

    def place(self, agent: Hashable, env_t: int) -> None:
        """Put the cursor on a cell, in the last chunk that has it as one of its own steps."""
        env_t = operator.index(env_t)
        self.lanes.chosen([agent])
        lanes = self.lanes.of(agent)
        own = [lane for lane in lanes if self.lanes.is_own(lane)]
        lane = _nearest(own if any(o.has(env_t) for o in own) else lanes, env_t)
        if lane is None or not lane.has(env_t):
            held = ", ".join(f"{lane.first} to {lane.last}" for lane in lanes[:8]) or "none"
            raise ValueError(f"Expected an env step of agent {agent!r} ({held}), got {env_t}.")
        if self.view.agents is not None and agent not in self.view.agents:
            self.view = replace(self.view, agents=(*self.view.agents, agent))
        if lane not in self._shown():
            self.view = replace(self.view, search="")
        self.point(lane, env_t)

    def jump(self, agent: Hashable, env_t: int, beneath: bool = False) -> None:
        """Go to a cell or the nearest one, and zoom in until single steps can be seen."""
        self.approach(agent, env_t, beneath)
        self.zoom_to_cursor()

    def approach(self, agent: Hashable, env_t: int, beneath: bool = False) -> None:
        """Go to the agent's nearest cell. If it has no lane, stay with the cursor's agent.

        The own chunks come first, or with `beneath` the others, unless only the rest have the step.
        """
        lanes = self.lanes.of(agent)
        first = [lane for lane in lanes if self.lanes.is_own(lane) != beneath]
        holders = [lane for lane in first if lane.has(env_t)] or [o for o in lanes if o.has(env_t)]
        if (lane := _nearest(holders or first or lanes, env_t)) is not None:
            self.place(agent, lane.nearest(env_t))
            self.point(lane, env_t)
        elif self.cursor is not None:
            self.approach(self.cursor.lane.agent, env_t, beneath)

    def zoom_to_cursor(self) -> None:
        if self.cursor is not None and self.view.stop - self.view.start > 2 * JUMP_SPAN:
            self.look(self.cursor.env_t - JUMP_SPAN // 2, self.cursor.env_t + JUMP_SPAN // 2)
            self._turn_to_cursor()

    def point(self, lane: Lane, env_t: int) -> None:
        """Put the cursor on the lane's nearest cell, and bring it into view."""
        env_t = lane.nearest(env_t)
        self.cursor = Cursor(lane, env_t)
        if not self.view.start <= env_t <= self.view.stop:
            span = self.view.stop - self.view.start
            start = env_t - (span // 4 if env_t > self.view.stop else span - span // 4)
            self.look(start, start + span)
        self._turn_to_cursor()

    def step(self, by: int) -> bool:
        """Move along the agent's lane and on into its other chunks. False if it cannot move."""
        if self.cursor is None:
            return False
        lane, env_t = self.cursor
        target = env_t + by
        if not lane.has(target):
            ahead = [
                other
                for chunk in self.lanes.group(lane.chunk)
                if (other := self.lanes.by_chunk[chunk].get(lane.agent))
                and (other.last > env_t if by > 0 else other.first < env_t)
            ]
            lane = _nearest(ahead, target) or lane
        self.point(lane, target)
        return self.cursor.env_t != env_t

    def change_lane(self, by: int) -> None:
        """Move up or down, to the next lane that has the cursor's env step if there is one."""
        lanes = listed(self.lanes, self.view)
        if self.cursor is None or self.cursor.lane not in lanes:
            return
        lane, env_t = self.cursor
        others = lanes[lanes.index(lane) :: by][1:]
        if others:
            self.point(next((o for o in others if o.has(env_t)), others[0]), env_t)

    def select(self, selection: tuple[int, int] | None) -> None:
        if selection is not None:
            start, stop = selection = (operator.index(selection[0]), operator.index(selection[1]))
            if not self.lanes.start <= start < stop <= self.lanes.stop:
                raise ValueError(
                    f"Expected a selection with {self.lanes.start} <= start < stop <= "
                    f"{self.lanes.stop}, in absolute env steps, got {selection}."
                )
        self.selection = selection

    def extend_selection(self, by: int) -> None:
        """Step, and take the selection's end along."""
        if self.cursor is None:
            return
        anchor = self.cursor.env_t
        if self.selection is not None and anchor in self.selection:
            anchor = sum(self.selection) - anchor
        self.step(by)
        start, stop = sorted((anchor, self.cursor.env_t))
        self.selection = (start, stop) if start < stop else None

    def _shown(self) -> list[Lane]:
        groups = self.lanes.matching(self.view.agents, self.view.search, self.view.grouped)
        return [lane for group in groups for lane in group]

    def _recover_cursor(self) -> None:
        old, lanes = self.cursor, self._shown()
        if not lanes and self.view.search:  # A mistyped search must not lose the place.
            lanes = self.lanes.every
        if not lanes:
            self.cursor = None
            return
        if old is None:
            lane, env_t = lanes[0], lanes[0].life.chunk.start
        else:
            same = [lane for lane in lanes if lane.agent == old.lane.agent]
            same = [lane for lane in same if self.lanes.is_own(lane)] or same
            lane, env_t = _nearest(same or lanes[::-1], old.env_t) or lanes[0], old.env_t
        self.cursor = Cursor(lane, lane.nearest(env_t))
        self._turn_to_cursor()

    # View

    def look(self, start: int, stop: int) -> None:
        """Show this many env steps, moved to lie within the chunks."""
        span = min(max(stop - start, MIN_SPAN), self.lanes.stop - self.lanes.start)
        start = max(self.lanes.start, min(start, self.lanes.stop - span))
        self.view = replace(self.view, start=start, stop=start + span)

    def fit(self) -> None:
        self.look(self.lanes.start, self.lanes.stop)

    def zoom(self, factor: float, around: float | None = None) -> None:
        """Show `factor` times as many steps. `around`, by default the cursor, stays in place."""
        start, stop = self.view.start, self.view.stop
        if around is None:
            seen = self.cursor is not None and start <= self.cursor.env_t <= stop
            around = self.cursor.env_t if self.cursor and seen else (start + stop) / 2
        old = max(stop - start, 1)
        span = round(old * factor)
        if span == old and factor != 1:
            span += 1 if factor > 1 else -1
        span = max(span, MIN_SPAN)
        start = round(around - span * min(max((around - start) / old, 0), 1))
        self.look(start, start + span)

    def pan(self, share: float) -> None:
        """Move by a share of the visible steps, and by one step at least."""
        steps = round(share * (self.view.stop - self.view.start)) or (share > 0) - (share < 0)
        self.look(self.view.start + steps, self.view.stop + steps)

    def filter(self, agents: Iterable[Hashable] | None) -> None:
        chosen = None if agents is None else self.lanes.chosen(agents) or None
        self.view = replace(self.view, agents=chosen, page=0)
        self._recover_cursor()

    def search(self, text: str) -> None:
        """Show only the lanes whose name or module contains `text`, in any case."""
        self.view = replace(self.view, search=text, page=0)
        self._recover_cursor()

    def group(self) -> None:
        """Sort the lanes by module, or stop doing so."""
        self.view = replace(self.view, grouped=not self.view.grouped)
        self._turn_to_cursor()

    def decorate(self, extras: Extras) -> None:
        self.view = replace(self.view, extras=extras, page_size=lanes_per_page(extras))
        self._turn_to_cursor()

    def turn_page(self, by: int) -> None:
        last = max(len(listed(self.lanes, self.view)) - 1, 0) // self.view.page_size
        self.view = replace(self.view, page=max(0, min(min(self.view.page, last) + by, last)))

    def _turn_to_cursor(self) -> None:
        lanes = listed(self.lanes, self.view)
        if self.cursor is not None and self.cursor.lane in lanes:
            page = lanes.index(self.cursor.lane) // self.view.page_size
            self.view = replace(self.view, page=page)


def _nearest(lanes: list[Lane], env_t: int) -> Lane | None:
    """The lane closest to `env_t`. Own steps win over lookback, then later lanes over earlier."""

    def distance(lane: Lane) -> tuple[int, bool]:
        return max(lane.first - env_t, env_t - lane.last, 0), env_t < lane.life.chunk.start

    return min(reversed(lanes), key=distance, default=None)
