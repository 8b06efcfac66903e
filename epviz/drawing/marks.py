"""Drawing data: what each visible lane shows, as plain points and lines with no styling."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from epviz.drawing.briefs import brief, number
from epviz.drawing.lanes import Flag, Lane, Lanes
from epviz.drawing.layout import PILL_GAP_PX, Layout, Row
from epviz.engine import stamps
from epviz.engine.errors import Violation
from epviz.wording import shorten


class Point(NamedTuple):
    """A mark in the lane at `y`. `facts` fill in the hover text of its kind."""

    x: float
    y: int
    label: str
    facts: tuple[Any, ...]


class Line(NamedTuple):
    x0: float
    x1: float
    y: int


class Density(NamedTuple):
    """A binned lane: for each bin, how many of its cells hold an observation, out of how many."""

    y: int
    observed: list[int]
    cells: list[int]


@dataclass
class Marks:
    """Points and lines by kind. In a binned view, bin i starts at env step `edges[i]`."""

    points: dict[str, list[Point]] = field(default_factory=lambda: defaultdict(list))
    lines: dict[str, list[Line]] = field(default_factory=lambda: defaultdict(list))
    edges: list[int] = field(default_factory=list)
    densities: list[Density] = field(default_factory=list)


def marks_of(lanes: Lanes, layout: Layout, flags: Sequence[Flag] = ()) -> Marks:
    """Read the visible part of each lane. The cost does not grow with the episode."""
    marks, view = Marks(), layout.view
    if steps := layout.bin_steps:
        # Bins also break where a chunk's cells begin or end, so that none sticks out of its box.
        edges = set(range(view.start // steps * steps, view.stop, steps))
        edges.update(t for row in layout.rows for t in (row.lane.first, row.lane.window.stop + 1))
        inner = sorted(t for t in edges if view.start < t <= view.stop)
        marks.edges = [view.start, *inner, view.stop + 1]
    for row in layout.rows:
        start, stop = max(row.lane.first, view.start), min(row.lane.last, view.stop)
        if start > stop:
            continue
        if layout.bin_steps:
            _bins(marks, row, start, stop, layout.bin_steps)
        else:
            _cells(marks, row, start, stop, view.observations)
            _transitions(marks, row, start, stop, layout)
            _rewards(marks, row, start, stop)
        end = row.lane.track.end
        if end is not None and end.env_t == stop:
            kind = "terminated" if end.terminated else "truncated" if end.truncated else "ended"
            both = " and truncated" if end.terminated and end.truncated else ""
            marks.points[kind].append(Point(stop, row.y, "", (row.name, stop, kind + both)))
    for pill in layout.pills:
        if pill.side > 0:
            reach = pill.x + PILL_GAP_PX / layout.step_px
            marks.lines["hanging"].append(Line(pill.x, reach, pill.row.y))
    _violations(marks, lanes, layout)
    _flags(marks, lanes, layout, flags)
    return marks


def _cells(marks: Marks, row: Row, start: int, stop: int, observations: bool) -> None:
    track = row.lane.track
    for env_t in range(start, stop + 1):
        at = track.last_row_by(env_t)
        if at < 0 or track.obs_t[at] != env_t:
            since = f"waiting since {track.obs_t[at]}" if at >= 0 else "not observed yet"
            if at < 0 and track.t0:
                since = "waiting"
            marks.points["skip"].append(Point(env_t, row.y, "S", (row.name, since)))
            continue
        kind = "lookback" if env_t < row.lane.window.start and at < track.first else "observation"
        agent_t = track.t0 + at
        then = _next(row.lane, at)
        if observations and not track.pruned:
            then = f"sees {brief(track.observations.item(at), 120)}; {then}"
        facts = (row.name, agent_t, then)
        marks.points[kind].append(Point(env_t, row.y, str(agent_t), facts))


def _next(lane: Lane, at: int) -> str:
    """What follows the observation in row `at`."""
    track = lane.track
    if at < len(track.act_t):
        until = f"until {track.obs_t[at + 1]}" if at + 1 < len(track.obs_t) else "hanging"
        return f"action {brief(track.actions.item(at))}, {until}"
    if track.end is None:
        return "no action yet"
    return "final, repeated" if track.end.repeated else "final"


def _transitions(marks: Marks, row: Row, start: int, stop: int, layout: Layout) -> None:
    lane, track = row.lane, row.lane.track
    edge = lane.window.start
    # A line that goes on beyond the view runs half a step past the last cell.
    left = max(lane.first, layout.view.start - 0.5)
    right = min(lane.last, layout.view.stop + 0.5)

    def add(kind: str, x0: float, x1: float) -> None:
        x0, x1, lines = max(x0, left), min(x1, right), marks.lines[kind]
        if x0 >= x1:
            return
        if lines and lines[-1].y == row.y and lines[-1].x1 == x0:
            x0 = lines.pop().x0
        lines.append(Line(x0, x1, row.y))

    rows = range(max(track.last_row_by(start - 1), 0), track.last_row_by(stop) + 1)
    for at in rows[: max(len(track.act_t) - rows.start, 0)]:
        x0 = track.obs_t[at]
        if at + 1 == len(track.obs_t):
            add("hanging", x0, lane.last)
        elif (x1 := track.obs_t[at + 1]) <= edge:
            add("lookback", x0, x1)
        elif at < track.first:
            add("hanging", x0, x1)
        else:
            add("hanging", x0, edge)
            add("transition", max(x0, edge), x1)


def _rewards(marks: Marks, row: Row, start: int, stop: int) -> None:
    reward_t = row.lane.track.reward_t
    first, last = bisect_left(reward_t, start), bisect_right(reward_t, stop)
    for env_t, amount in zip(reward_t[first:last], row.lane.amounts(first, last), strict=True):
        if amount:
            kind = "odd" if not np.isfinite(amount) else "gain" if amount > 0 else "loss"
            label = number(float(amount), signed=True)
            marks.points[kind].append(Point(env_t, row.y, label, (label,)))


def _bins(marks: Marks, row: Row, start: int, stop: int, steps: int) -> None:
    edges = np.clip(marks.edges, start, stop + 1)
    observed = np.diff(stamps.search(row.lane.track.obs_t, edges))
    marks.densities.append(Density(row.y, observed.tolist(), np.diff(edges).tolist()))
    # Rewards ignore the breaks at chunks' edges, where their triangles would overlap.
    edges = np.clip(np.arange(start // steps, stop // steps + 2) * steps, start, stop + 1)
    middles = ((edges[:-1] + edges[1:] - 1) // 2).tolist()
    gains, losses, odd = row.lane.payments
    for kind, paid in (("gain", gains), ("loss", losses)):
        bounds = np.searchsorted(paid.env_t, edges)
        sums = np.diff(paid.running[bounds]).tolist()
        marks.points[kind] += [
            Point(middles[i], row.y, "", (number(sums[i], signed=True),))
            for i in np.flatnonzero(np.diff(bounds)).tolist()
        ]
    for i in np.flatnonzero(np.diff(np.searchsorted(odd, edges))).tolist():
        marks.points["odd"].append(Point(middles[i], row.y, "", ("not finite",)))


def _violations(marks: Marks, lanes: Lanes, layout: Layout) -> None:
    view, steps = layout.view, layout.bin_steps or 1
    for block in layout.blocks:
        heights: dict[Lane | None, int] = {row.lane: row.y for row in block.rows}
        heights[None] = block.top - 12
        groups: dict[tuple[int, int], list[Violation]] = {}
        for (lane, env_t), violations in lanes.violations(block.chunk).items():
            if lane in heights and view.start <= env_t <= view.stop:
                groups.setdefault((heights[lane], env_t // steps), []).extend(violations)
        for (y, _), (first, *others) in groups.items():
            message = shorten(first.message, 300) + (f" (and {len(others)} more)" if others else "")
            marks.points["violation"].append(Point(first.env_t, y, "!", (first.code, message)))


def _flags(marks: Marks, lanes: Lanes, layout: Layout, flags: Sequence[Flag]) -> None:
    """One mark of each kind for a cell or a bin, unless a violation's mark is there already."""
    view, steps = layout.view, layout.bin_steps or 1
    taken = {(point.y, point.x // steps) for point in marks.points["violation"]}
    rows: dict[Any, list[Row]] = defaultdict(list)
    for row in layout.rows:
        rows[row.lane.agent].append(row)
    groups: dict[tuple[str, int, int], list[Flag]] = {}
    for flag in flags:
        if not view.start <= flag.env_t <= view.stop:
            continue
        if flag.agent in lanes.names:
            # The findings are those of the own chunks, and say nothing about another episode.
            apart = lanes.beneath.is_another and flag.kind != "difference"
            found = (r for r in rows[flag.agent] if lanes.is_own(r.lane) or not apart)
            windows = ((row.y, row.lane.window) for row in found)
        else:
            windows = ((b.top - 12, lanes.chunks[b.chunk]._window) for b in layout.blocks)
        for y, window in windows:
            place = y, flag.env_t // steps
            if window.start <= flag.env_t <= window.stop and (
                flag.kind == "difference" or place not in taken
            ):
                groups.setdefault((flag.kind, *place), []).append(flag)
    for (kind, y, _), (first, *others) in groups.items():
        text = shorten(first.text, 300) + (f" (and {len(others):,} more)" if others else "")
        marks.points[kind].append(Point(first.env_t, y, "", (first.title, text)))
