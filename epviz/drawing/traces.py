"""Marks as plotly traces: one for each kind of mark, however many marks there are."""

from __future__ import annotations

import textwrap
from functools import lru_cache
from itertools import pairwise
from typing import Any

from epviz.drawing.labels import for_plotly, text_width
from epviz.drawing.lanes import Lanes
from epviz.drawing.layout import Layout
from epviz.drawing.marks import Line, Marks, Point
from epviz.drawing.theme import CLEAR, Palette

Trace = dict[str, Any]

_CELL = "<b>%{customdata[0]}</b> · env step %{x:,}<br>"
_OBSERVATION = _CELL + "observation, agent step %{customdata[1]:,}"
_END = "<b>%{customdata[0]}</b> · %{customdata[2]} at env step %{customdata[1]:,}"

_escaped = lru_cache(maxsize=4096)(for_plotly)


def traces_of(lanes: Lanes, layout: Layout, marks: Marks, colours: Palette) -> list[Trace]:
    """Back to front. Each trace is named after its kind of mark."""
    traces = [
        _lookback_areas(lanes, layout, colours),
        _density(layout, marks, colours),
        _lines("lookback transition", marks.lines["lookback"], colours.faded),
        _lines("transition", marks.lines["transition"], colours.blue),
        _lines("hanging", marks.lines["hanging"], colours.amber, dash="4px,3px"),
        _skips(layout, marks.points["skip"], colours),
        *_observations(layout, marks, colours),
        *_rewards(layout, marks, colours),
        *_ends(layout, marks, colours),
        *_flags(layout, marks, colours),
    ]
    return [trace for trace in traces if trace["x"]]


def _points(name: str, points: list[Point], hover: str, dx: float = 0, dy: int = 0) -> Trace:
    return {
        "type": "scatter",
        "name": name,
        "mode": "markers",
        "x": [point.x + dx for point in points],
        "y": [point.y + dy for point in points],
        "customdata": [
            [_escaped(fact) if isinstance(fact, str) else fact for fact in point.facts]
            for point in points
        ],
        "hovertemplate": hover + "<extra></extra>",
    }


def _lines(name: str, lines: list[Line], colour: str, dash: str = "solid") -> Trace:
    return {
        "type": "scatter",
        "name": name,
        "mode": "lines",
        "x": [x for line in lines for x in (line.x0, line.x1, None)],
        "y": [y for line in lines for y in (line.y, line.y, None)],
        "line": {"color": colour, "width": 2.2, "dash": dash},
        "hoverinfo": "skip",
    }


def _lookback_areas(lanes: Lanes, layout: Layout, colours: Palette) -> Trace:
    xs: list[float | None] = []
    ys: list[float | None] = []
    for block in layout.blocks:
        window = lanes.chunks[block.chunk]._window
        x0 = max(window.start - window.lookback, layout.view.start - 0.5)
        x1 = min(window.start, layout.view.stop + 0.5)
        if x0 < x1:
            xs += [x0, x1, x1, x0, x0, None]
            ys += [block.top, block.top, block.bottom, block.bottom, block.top, None]
    return {
        "type": "scatter",
        "name": "lookback area",
        "mode": "none",
        "x": xs,
        "y": ys,
        "fill": "toself",
        "fillcolor": CLEAR,
        "fillpattern": {"shape": "/", "size": 7, "solidity": 0.22, "fgcolor": colours.hatch},
        "hoverinfo": "skip",
    }


def _density(layout: Layout, marks: Marks, colours: Palette) -> Trace:
    """One heatmap for all binned lanes, with an empty row between each two."""
    shares: list[list[int | None]] = []
    for lane in marks.densities:
        counts = zip(lane.observed, lane.cells, strict=True)
        shares += [[-(-100 * n // cells) if cells else None for n, cells in counts]]
        shares += [[None] * len(lane.cells)]
    return {
        "type": "heatmap",
        "name": "density",
        "x": [edge - 0.5 for edge in marks.edges] if shares else [],
        "y": [y for lane in marks.densities for y in (lane.y - 6, lane.y + 6)],
        "z": shares[:-1],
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


def _skips(layout: Layout, points: list[Point], colours: Palette) -> Trace:
    trace = _points("skip", points, _CELL + "skipped (SKIP_ENV_TS_TAG): %{customdata[1]}")
    size = min(14, layout.radius * 1.45)
    outline = {"color": colours.outline, "width": 1}
    trace["marker"] = {"symbol": "square", "size": size, "color": colours.page, "line": outline}
    if size >= 11:
        trace |= {"mode": "markers+text", "text": "S"}
        trace["textfont"] = {"size": 10, "color": colours.muted}
    return trace


def _observations(layout: Layout, marks: Marks, colours: Palette) -> list[Trace]:
    traces = []
    for name, note, fill, ink in (
        ("lookback", " (lookback)", colours.faded, colours.on_faded),
        ("observation", "", colours.blue, colours.on_blue),
    ):
        points = marks.points[name]
        trace = _points(name, points, _OBSERVATION + note + "<br>%{customdata[2]}")
        digits = max((len(point.label) for point in points), default=1)
        font = min(11, int((2 * layout.radius - 2) / (0.7 * digits)))
        trace["marker"] = {"size": 2 * layout.radius, "color": fill, "line": {"width": 0}}
        if font >= 8 and layout.radius >= 7:
            trace |= {"mode": "markers+text", "text": [point.label for point in points]}
            trace["textfont"] = {"size": font, "color": ink, "weight": "bold"}
        elif layout.step_px >= 6 * digits + 4 and layout.lane_px > 40:  # Too long to fit inside.
            trace |= {"mode": "markers+text", "text": [point.label for point in points]}
            trace |= {"textposition": "bottom center"}
            trace["textfont"] = {"size": 9, "color": colours.muted}
            trace["marker"]["size"] = 12
        traces.append(trace)
    return traces


def _rewards(layout: Layout, marks: Marks, colours: Palette) -> list[Trace]:
    """A signed amount above its cell, or a bare triangle where amounts would run together."""
    kinds = (
        ("gain", "▲", "triangle-up", colours.green),
        ("loss", "▼", "triangle-down", colours.red),
        ("odd", "✕", "x", colours.red),
    )
    every = sorted((p.y, p.x, p.label) for kind, *_ in kinds for p in marks.points[kind])
    fits = not layout.bin_steps and all(
        y != next_y or (next_x - x) * layout.step_px >= text_width(f"▲▲{a}{b}", 11) / 2 + 3
        for (y, x, a), (next_y, next_x, b) in pairwise(every)
    )
    when = "in this bin" if layout.bin_steps else "at env step %{x:,}"
    traces = []
    for kind, glyph, symbol, colour in kinds:
        points = marks.points[kind]
        dy = -int(layout.radius + (10 if layout.lane_px > 40 else 7))
        if layout.bin_steps:
            dy = 11 if kind == "loss" else -11
        trace = _points(kind, points, f"reward %{{customdata[0]}}, paid {when}", dy=dy)
        if fits:
            trace |= {"mode": "text", "text": [glyph + point.label for point in points]}
            trace["textfont"] = {"size": 11, "color": colour}
        else:
            size = 6 if layout.bin_steps else min(8, max(layout.step_px - 1, 4))
            trace["marker"] = {
                "symbol": symbol,
                "size": size,
                "color": colour,
                "line": {"width": 0},
            }
        traces.append(trace)
    return traces


def _ends(layout: Layout, marks: Marks, colours: Palette) -> list[Trace]:
    """A bar after the last cell. The hollow one is a thin stroke over a thick one."""
    dx = (layout.radius + 8) / layout.step_px
    traces = []
    for name, kind, size, width, colour in (
        ("terminated", "terminated", 14, 6, colours.text),
        ("truncated", "truncated", 14, 6, colours.text),
        ("hollow", "truncated", 12.4, 3.6, colours.page),
        ("ended", "ended", 14, 1.5, colours.text),
    ):
        marker = {"symbol": "line-ns", "size": size, "line": {"color": colour, "width": width}}
        traces.append(_points(name, marks.points[kind], _END, dx=dx) | {"marker": marker})
    return traces


def _flags(layout: Layout, marks: Marks, colours: Palette) -> list[Trace]:
    """Small badges at a cell's lower corners, each kind with a shape and a sign of its own."""
    traces = []
    for kind, side, symbol, sign, colour in (
        ("info", 1, "circle", "i", colours.muted),
        ("warning", 1, "square", "?", colours.amber),
        ("error", 1, "octagon", "!", colours.red),
        ("difference", -1, "hexagon2", "≠", colours.violet),
        ("violation", -1, "diamond", "!", colours.red),
    ):
        points, dx = marks.points[kind], side * (layout.radius + 1) / layout.step_px
        trace = _points(kind, points, "<b>%{customdata[0]}</b><br>%{customdata[1]}", dx, dy=10)
        trace["customdata"] = [
            [for_plotly(title), "<br>".join(map(for_plotly, textwrap.wrap(message, 60)))]
            for title, message in (point.facts for point in points)
        ]
        size = {"warning": 12, "difference": 16}.get(kind, 14)
        trace["marker"] = {"symbol": symbol, "size": size, "color": colour, "line": {"width": 0}}
        trace["textfont"] = {"size": 10, "color": colours.page, "weight": "bold"}
        traces.append(trace | {"mode": "markers+text", "text": sign})
    return traces
