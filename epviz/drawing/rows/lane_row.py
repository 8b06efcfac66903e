"""A lane's own row: an agent's observations, skipped steps, transitions, rewards and end."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from epviz.drawing import traces
from epviz.drawing.briefs import brief
from epviz.drawing.labels import text_width
from epviz.drawing.lanes import Lanes
from epviz.drawing.rows.kind import PILL_GAP_PX, Drawn, LegendEntry, Pill, Row, RowKind, Slot
from epviz.drawing.rows.marks import Marks
from epviz.drawing.traces import Point, Spec
from epviz.engine.leaves import to_host
from epviz.wording import shorten

if TYPE_CHECKING:
    from epviz.drawing.layout import Layout

_CELL = "<b>%{customdata[0]}</b> · env step %{x:,}<br>"
_OBSERVATION = _CELL + "observation, agent step %{customdata[1]:,}"
_END = "<b>%{customdata[0]}</b> · %{customdata[2]} at env step %{customdata[1]:,}"


class LaneRow(RowKind):
    is_lane = True

    def rows(self, slot: Slot) -> Iterator[Row]:
        view, lane = slot.view, slot.lane
        name = shorten(lane.name, 12 if view.is_narrow else 22)
        has_module = not (view.is_narrow or view.grouped or lane.module == lane.name)
        module = shorten(lane.module, 14) if has_module else ""
        pills = list(_pills(slot, name))
        yield Row(self, lane, slot.lane_px, int(slot.lane_px * 0.62), name, module, pills)

    def draw(self, lanes: Lanes, layout: Layout, rows: list[Row]) -> Drawn:
        """One trace for each kind of mark, however many marks there are."""
        marks, colours, reach = Marks(layout, rows), layout.colours, PILL_GAP_PX / layout.step_px
        ends = ((pill.x, row.y) for row in rows for pill in row.pills if pill.side > 0)
        hanging = [*marks.lines["hanging"], *([(x, y), (x + reach, y)] for x, y in ends)]
        back_to_front = [
            _density(layout, marks.shares),
            traces.lines("lookback transition", marks.lines["lookback"], colours.faded),
            traces.lines("transition", marks.lines["transition"], colours.blue),
            traces.lines("hanging", hanging, colours.amber, dash="4px,3px"),
            _skips(layout, marks.points["skip"]),
            *_observations(layout, marks),
            _actions(layout, marks.points["action"]),
            *_rewards(layout, marks),
            *_ends(layout, marks),
        ]
        return Drawn(back_to_front, legend=list(_legend(lanes, layout, marks)))


def _pills(slot: Slot, name: str) -> Iterator[Pill]:
    """The lane's hanging values, where their cells are in view."""
    lane, names = slot.lane, slot.view.extras.action_names
    begin = None if lane.unseen_at_start else lane.hanging_begin
    for hanging, x, side, title, edge in (
        (begin, lane.first, -1, "hanging begin", "left"),
        (lane.hanging_end, lane.last, 1, "hanging end", "right"),
    ):
        if hanging is None or not slot.view.start <= x <= slot.view.stop:
            continue
        action, reward = hanging.action, hanging.reward
        short, long = (
            "no action" if action is None else f"action {names.text(lane.life, action, n)}"
            for n in (24, 60)
        )
        # RLlib clears its hanging begin once the transition is complete, so a 0 says nothing.
        is_cleared = side < 0 and lane.view.inferred and lane.life.crossing in lane.life.steps
        is_known = not is_cleared or np.any(to_host(reward))
        values = f"{short}, reward {brief(reward)}" if is_known else short
        hover = [f"{name} waits at the chunk's {edge} edge. Until then:", long]
        hover.append(f"reward {brief(reward, 60) if is_known else 'not known from this chunk'}")
        for key, value in list(hanging.extra_model_outputs.items())[:6]:
            hover.append(f"{shorten(str(key), 30)} {brief(value, 40)}")
        texts = "hanging", f"{title}:\n{values}", f"{title}: {values}"
        yield Pill(x, side, texts, hover, 7 if side > 0 and lane.life.end is not None else 0)


def _density(layout: Layout, shares: dict[int, list[int | None]]) -> Spec:
    """One heatmap for all binned lanes, with an empty row between each two."""
    colours = layout.colours
    return {
        "type": "heatmap",
        "name": "density",
        "x": [edge - 0.5 for edge in layout.bin_edges] if shares else [],
        "y": [edge for y in shares for edge in (y - 6, y + 6)],
        "z": [line for lane in shares.values() for line in (lane, [None] * len(lane))][:-1],
        "zmin": 0,
        "zmax": 100,
        # Any observation at all stands out from none.
        "colorscale": [[0, colours.grid], [0.005, colours.faded], [1, colours.blue]],
        "showscale": False,
        "xgap": 1,
        "hoverongaps": False,
        "hovertemplate": f"up to {layout.bin_steps:,} env steps around %{{x:,.0f}}<br>"
        "observes in %{z}% of them<br>click to zoom in<extra></extra>",
    }


def _skips(layout: Layout, points: list[Point]) -> Spec:
    trace = traces.points("skip", points, _CELL + "skipped (SKIP_ENV_TS_TAG): %{customdata[1]}")
    size, colours = min(14, layout.radius * 1.45), layout.colours
    outline = {"color": colours.outline, "width": 1}
    trace["marker"] = traces.marker("square", size, colours.page) | {"line": outline}
    if size >= 11:
        trace |= {"mode": "markers+text", "text": "S"}
        trace["textfont"] = {"size": 10, "color": colours.muted}
    return trace


def _observations(layout: Layout, marks: Marks) -> Iterator[Spec]:
    colours = layout.colours
    for name, note, fill, ink in (
        ("lookback", " (lookback)", colours.faded, colours.on_faded),
        ("observation", "", colours.blue, colours.on_blue),
    ):
        points = marks.points[name]
        trace = traces.points(name, points, _OBSERVATION + note + "<br>%{customdata[2]}")
        labels = [point.label for point in points]
        digits = max(map(len, labels), default=1)
        font = min(11, int((2 * layout.radius - 2) / (0.7 * digits)))
        trace["marker"] = {"size": 2 * layout.radius, "color": fill, "line": {"width": 0}}
        if font >= 8 and layout.radius >= 7:
            trace |= {"mode": "markers+text", "text": labels}
            trace["textfont"] = {"size": font, "color": ink, "weight": "bold"}
        elif layout.step_px >= 6 * digits + 4 and layout.lane_px > 40:  # Too long to fit inside.
            trace |= {"mode": "markers+text", "text": labels, "textposition": "bottom center"}
            trace["textfont"] = {"size": 9, "color": colours.muted}
            trace["marker"]["size"] = 12
        yield trace


def _actions(layout: Layout, points: list[Point]) -> Spec:
    return {
        "type": "scatter",
        "name": "action",
        "mode": "text",
        "x": [point.x + 0.5 for point in points],
        "y": [point.y - 8 for point in points],
        "text": [traces.for_plotly(point.label) for point in points],
        "textfont": {"size": 10, "color": layout.colours.muted},
        "hoverinfo": "skip",
    }


def _rewards(layout: Layout, marks: Marks) -> Iterator[Spec]:
    """A signed amount above its cell, or a bare triangle where amounts would run together."""
    kinds = (
        ("gain", "▲", "triangle-up", layout.colours.green),
        ("loss", "▼", "triangle-down", layout.colours.red),
        ("odd", "✕", "x", layout.colours.red),
    )
    every = ((p.y, p.x, p.label) for kind, *_ in kinds for p in marks.points[kind])
    fits = not layout.bin_steps and all(
        y != next_y or (next_x - x) * layout.step_px >= text_width(f"▲▲{a}{b}", 11) / 2 + 3
        for (y, x, a), (next_y, next_x, b) in pairwise(sorted(every))
    )
    when = "in this bin" if layout.bin_steps else "at env step %{x:,}"
    for kind, glyph, symbol, colour in kinds:
        points = marks.points[kind]
        dy = -int(layout.radius + (10 if layout.lane_px > 40 else 7))
        if layout.bin_steps:
            dy = 11 if kind == "loss" else -11
        trace = traces.points(kind, points, f"reward %{{customdata[0]}}, paid {when}", dy=dy)
        if fits:
            trace |= {"mode": "text", "text": [glyph + point.label for point in points]}
            trace["textfont"] = {"size": 11, "color": colour}
        else:
            size = 6 if layout.bin_steps else min(8, max(layout.step_px - 1, 4))
            trace["marker"] = traces.marker(symbol, size, colour)
        yield trace


def _ends(layout: Layout, marks: Marks) -> Iterator[Spec]:
    """A bar after the last cell. The hollow one is a thin stroke over a thick one."""
    dx, colours = (layout.radius + 8) / layout.step_px, layout.colours
    for name, kind, size, width, colour in (
        ("terminated", "terminated", 14, 6, colours.text),
        ("truncated", "truncated", 14, 6, colours.text),
        ("hollow", "truncated", 12.4, 3.6, colours.page),
        ("ended", "ended", 14, 1.5, colours.text),
    ):
        marker = {"symbol": "line-ns", "size": size, "line": {"color": colour, "width": width}}
        yield traces.points(name, marks.points[kind], _END, dx=dx) | {"marker": marker}


def _legend(lanes: Lanes, layout: Layout, marks: Marks) -> Iterator[LegendEntry]:
    """A rare mark is listed only if the picture has one."""
    colours = layout.colours
    rewards = [("▲", colours.green), ("▼", colours.red)]
    if layout.bin_steps:
        bins = f"share of steps observed, in bins of {layout.bin_steps:,}"
        yield [("■", colours.faded), ("■", colours.blue)], bins
        yield rewards, "reward in the bin"
    else:
        yield [("●", colours.blue)], "observation (agent step)"
        yield (
            [("━", colours.blue)],
            "transition" + ", with its action" * bool(marks.points["action"]),
        )
        yield [("S", colours.muted)], "skipped (SKIP_ENV_TS_TAG)"
        yield rewards, "reward" if all(v.inferred for v in lanes.views) else "reward, when paid"
    yield [("╍╍", colours.amber)], "hanging"
    yield [("▨", colours.violet)], "lookback"
    yield [("▮", colours.text)], "terminated"
    yield [("▯", colours.text)], "truncated"
    if marks.points["ended"]:
        yield [("|", colours.text)], "ended, cause unknown"
    if marks.points["odd"]:
        yield [("✕", colours.red)], "reward not finite"
