"""A chart of a run as a still SVG picture. It draws what `drawing/run_traces.py` makes."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence

import numpy as np
from markupsafe import Markup

from epviz.drawing.briefs import number
from epviz.drawing.run_charts import RunPlot
from epviz.drawing.run_series import Binning
from epviz.drawing.theme import LIGHT
from epviz.report.markup import join, tag
from epviz.report.svg import picture
from epviz.wording import shorten

WIDTH, ACROSS = 250, 4
_LEFT, _RIGHT, _TOP, _BOTTOM = 44, WIDTH - 14, 24, 130
_LINE_PX, _LINE_LETTERS = 13, 42


def charts_svg(plots: Sequence[RunPlot], binning: Binning) -> Markup:
    """The plots in rows, under the names and colours of their lines."""
    height = _BOTTOM + 27 + _LINE_PX * max(len(_footer(plot)) for plot in plots)
    places = (divmod(at, ACROSS) for at in range(len(plots)))
    parts = [
        tag("g", "", _plot(plot), transform=f"translate({x * WIDTH} {20 + y * height})")
        for plot, (y, x) in zip(plots, places, strict=True)
    ]
    lines = [(line.name, LIGHT.series[at]) for at, line in enumerate(binning.lines)]
    head = _text(4, 14, _legend(lines), " · ".join(binning.remarks))
    return picture(
        [head, *parts], WIDTH * ACROSS, 20 + height * -(-len(plots) // ACROSS), LIGHT.page
    )


def _text(x: float, y: float, *text: str, anchor: str = "start", **style: str) -> Markup:
    style = {"fill": LIGHT.muted} | style
    return tag("text", "", *text, x=x, y=y, font_size=11, text_anchor=anchor, **style)


def _legend(keys: Sequence[tuple[str, str]]) -> Markup:
    return join((tag("tspan", "", "■", fill=colour), f"{name} ") for name, colour in keys)


def _footer(plot: RunPlot) -> list[str]:
    return [_legend(plot.legend)] * bool(plot.legend) + textwrap.wrap(plot.remark, _LINE_LETTERS)


def _plot(plot: RunPlot) -> Iterator[Markup]:
    traces, layout = plot.figure["data"], plot.figure["layout"]
    heights = np.array([trace["y"] for trace in traces], float)
    low, *_, high = layout["yaxis"].get("tickvals") or (np.nanmin(heights), np.nanmax(heights))
    low, high = (low - 1, high + 1) if low == high else (low, high)
    x_range, unit = layout["xaxis"]["range"], layout["yaxis"].get("ticksuffix", "")

    def at(x: float, y: float) -> str:
        across = np.interp(x, x_range, (_LEFT, _RIGHT))
        return f"{across:.0f} {np.interp(y, (low, high), (_BOTTOM, _TOP)):.0f}"

    yield _text(4, 14, shorten(plot.title, 36), fill=LIGHT.text, font_weight="bold")
    yield _text(_LEFT - 4, _TOP + 6, number(high) + unit, anchor="end")
    yield _text(_LEFT - 4, _BOTTOM, number(low) + unit, anchor="end")
    ticks, name = layout["xaxis"]["tickvals"], layout["annotations"][0]["text"]
    yield _text(_LEFT, _BOTTOM + 14, f"{ticks[0]:,}")
    yield _text((_LEFT + _RIGHT) // 2, _BOTTOM + 14, name, anchor="middle")
    yield _text(_RIGHT, _BOTTOM + 14, f"{ticks[-1]:,}", anchor="end")
    yield from (_text(4, _BOTTOM + 30 + n * _LINE_PX, line) for n, line in enumerate(_footer(plot)))
    floor, before = np.zeros(heights.shape[1]), list[str]()
    for trace, ys in zip(traces, heights, strict=True):
        xs, half = trace["x0"] + trace["dx"] * np.arange(len(ys)), trace["dx"] / 2
        known = np.isfinite(ys)
        points = list(map(at, xs[known], ys[known]))
        if trace["type"] == "bar":
            tops = floor + np.nan_to_num(ys)
            edges = (
                [at(x + by * half, y) for x, y in zip(xs, edge, strict=True) for by in (-1, 1)]
                for edge in (floor, tops)
            )
            outline = "L".join([*next(edges), *next(edges)[::-1]])
            yield tag("path", d=f"M{outline}z", fill=trace["marker"]["color"])
            floor = tops
        elif "fill" in trace:
            yield tag("path", d=f"M{'L'.join(before + points[::-1])}z", fill=trace["fillcolor"])
        elif "marker" in trace:
            line = f"M{'L'.join(points)}" * ("lines" in trace["mode"])
            marks = "".join(f"M{point}m-3 0l3-3 3 3-3 3z" for point in points)
            shape = line + marks * ("markers" in trace["mode"])
            yield tag("path", d=shape, stroke=trace["marker"]["color"], stroke_width=1.5)
        before = points
