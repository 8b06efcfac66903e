"""What the visible part of each lane shows, as plain points and lines with no styling."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import TYPE_CHECKING, Any

import numpy as np

from epviz.drawing.briefs import brief, number
from epviz.drawing.labels import text_width
from epviz.drawing.rows.kind import Row
from epviz.drawing.traces import Point
from epviz.rollouts.places import place_of

if TYPE_CHECKING:
    from epviz.drawing.layout import Layout


class Marks:
    """Points and lines by kind. The cost of reading them does not grow with the episode."""

    def __init__(self, layout: Layout, rows: list[Row]) -> None:
        self.layout, view = layout, layout.view
        self.points: dict[str, list[Point]] = defaultdict(list)
        self.lines: dict[str, list[list[tuple[float, int]]]] = defaultdict(list)
        # For each binned lane, by its y: the percentage of each bin's cells that are observed.
        self.shares: dict[int, list[int | None]] = {}
        for row in rows:
            start, stop = max(row.lane.first, view.start), min(row.lane.last, view.stop)
            if start > stop:
                continue
            if layout.bin_steps:
                self._bins(row, start, stop)
            else:
                self._cells(row, start, stop)
                self._rewards(row, start, stop)
            if (end := row.lane.life.end) is not None and end.env_t == stop:
                kind = "terminated" if end.terminated else "truncated" if end.truncated else "ended"
                both = " and truncated" if end.terminated and end.truncated else ""
                if (place := place_of(row.lane.episode)) and not place.ending_known:
                    kind, both = "ended", ""
                self.points[kind].append(Point(stop, row.y, "", (row.name, stop, kind + both)))

    def _cells(self, row: Row, start: int, stop: int) -> None:
        """Each agent step in view: its observation, its transition and the steps that it skips."""
        life, edge = row.lane.life, row.lane.view.start
        held, own, acted = life.held, life.steps, life.acted
        within = life.steps_within(start, stop)
        steps = range(max(within.start - 1, held.start), within.stop)
        times = life.observed_at(range(steps.start, steps.stop + 1)).tolist()
        actions, observations = life.actions, life.observations
        names = self.layout.view.extras.action_names
        sees = self.layout.view.observations and not life.pruned
        since = "waiting" if held.start else "not observed yet"
        self._skips(row, range(start, times[0] if steps else stop + 1), since)
        for agent_t, env_t, until in zip(steps, times, [*times[1:], None], strict=False):
            if env_t >= start:
                if agent_t in acted:
                    ending = "hanging" if until is None else f"until {until}"
                    then = f"action {names.text(life, action := actions[agent_t])}, {ending}"
                    if env_t < stop:
                        self._action(row, env_t, action)
                elif life.end is None:
                    then = "no action yet"
                else:
                    then = "final, repeated" if life.end.repeated else "final"
                if agent_t not in acted and life.is_stand_in(agent_t):
                    then = f"observation not seen; {then.removesuffix(', repeated')}"
                elif sees:
                    then = f"sees {brief(observations[agent_t], 120)}; {then}"
                kind = "lookback" if env_t < edge and agent_t < own.start else "observation"
                facts = row.name, agent_t, then
                self.points[kind].append(Point(env_t, row.y, str(agent_t), facts))
            waits_until = stop + 1 if until is None else min(until, stop + 1)
            if skipped := range(max(env_t + 1, start), waits_until):
                self._skips(row, skipped, f"waiting since {env_t}")
            if agent_t not in acted:
                continue
            if until is None:
                self._line("hanging", row, env_t, row.lane.last)
            elif until <= edge or agent_t < own.start:
                self._line("lookback" if until <= edge else "hanging", row, env_t, until)
            else:
                self._line("hanging", row, env_t, edge)
                self._line("transition", row, max(env_t, edge), until)

    def _action(self, row: Row, env_t: int, action: Any) -> None:
        """Between its observation and the next cell, if it fits there."""
        room = self.layout.step_px - 2 * self.layout.radius
        if room >= 12:
            text = self.layout.view.extras.action_names.text(row.lane.life, action, 60, digits=2)
            if text_width(text, 10) <= room:
                self.points["action"].append(Point(env_t, row.y, text, ()))

    def _skips(self, row: Row, env_ts: range, since: str) -> None:
        self.points["skip"] += [Point(env_t, row.y, "S", (row.name, since)) for env_t in env_ts]

    def _line(self, kind: str, row: Row, x0: float, x1: float) -> None:
        """A line that goes on beyond the view runs half a step past the last cell."""
        view, lines = self.layout.view, self.lines[kind]
        x0, x1 = max(x0, row.lane.first, view.start - 0.5), min(x1, row.lane.last, view.stop + 0.5)
        if x0 < x1:
            continues = lines and lines[-1][1] == (x0, row.y)
            lines.append([lines.pop()[0] if continues else (x0, row.y), (x1, row.y)])

    def _rewards(self, row: Row, start: int, stop: int) -> None:
        paid = row.lane.life.payments.between(start - 1, stop)
        for env_t, amount in zip(paid.env_t.tolist(), paid.amounts.tolist(), strict=True):
            if amount:
                kind = "odd" if not math.isfinite(amount) else "gain" if amount > 0 else "loss"
                label = number(amount, signed=True)
                self.points[kind].append(Point(env_t, row.y, label, (label,)))

    def _bins(self, row: Row, start: int, stop: int) -> None:
        steps, edges = self.layout.bin_steps, np.clip(self.layout.bin_edges, start, stop + 1)
        observed, cells = np.diff(row.lane.life.next_steps(edges)), np.diff(edges)
        counts = zip(observed.tolist(), cells.tolist(), strict=True)
        self.shares[row.y] = [-(-100 * n // of) if of else None for n, of in counts]
        # Rewards ignore the breaks at chunks' edges, where their triangles would overlap.
        edges = np.clip(np.arange(start // steps, stop // steps + 2) * steps, start, stop + 1)
        middles = ((edges[:-1] + edges[1:] - 1) // 2).tolist()
        for kind, (env_t, running) in row.lane.rewards.items():
            bounds = env_t.searchsorted(edges)
            sums = np.diff(running[bounds]).tolist()
            for i in np.flatnonzero(np.diff(bounds)).tolist():
                text = "not finite" if kind == "odd" else number(sums[i], signed=True)
                self.points[kind].append(Point(middles[i], row.y, "", (text,)))
