"""A timeline figure as a still SVG picture, for places that run no script.

It draws just the parts of plotly's figure format that `figure_of` uses.
"""

from __future__ import annotations

import html
import math
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import pairwise, repeat

from markupsafe import Markup, escape

from epviz.drawing.traces import Spec
from epviz.report.markup import tag

_CORNERS = {"diamond": 4, "hexagon2": 6, "octagon": 8, "triangle-up": 3, "triangle-down": 3}
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_PLOTLY_TEXT = re.compile('<b>([^<]*)</b>|<span style="color:([^"]*)">([^<]*)</span>|([^<]+)')
_ROOT = {"xmlns": "http://www.w3.org/2000/svg", "fill": "none", "text_anchor": "middle"}
_escaped = lru_cache(maxsize=256, typed=True)(escape)  # Colours, sizes and labels repeat.


def svg_of(figure: Spec) -> Markup:
    layout = figure["layout"]
    plot = _Plot(layout)
    parts = [
        *plot.axis(layout["xaxis"]),
        *map(plot.box, layout["shapes"]),
        *(part for trace in figure["data"] for part in plot.trace(trace)),
        *(part for note in layout["annotations"] for part in plot.annotation(note)),
    ]
    return picture(parts, layout["width"], layout["height"], layout["paper_bgcolor"])


def picture(parts: Iterable[Markup], width: int, height: int, ground: str) -> Markup:
    page = tag("rect", width="100%", height="100%", fill=ground)
    font = "system-ui,Helvetica,Arial,sans-serif"
    svg = tag("svg", "", page, *parts, **_ROOT, width=width, height=height, font_family=font)
    return Markup(_NOT_IN_XML.sub("\ufffd", svg))


def _texts(font: Spec, texts: Iterable[tuple[tuple[int, int], str]], drop: int) -> Markup:
    elements = (f'<text x="{x:d}" y="{y + drop:d}">{_escaped(t)}</text>' for (x, y), t in texts)
    style = {"font_size": font.get("size", 12), "font_weight": font.get("weight", "normal")}
    return tag("g", "", Markup("".join(elements)), fill=font["color"], **style)


class _Plot:
    def __init__(self, layout: Spec) -> None:
        margin = layout["margin"]
        self.left, self.top = margin["l"], margin["t"]
        self.bottom = layout["height"] - margin["b"]
        self.x0, x1 = layout["xaxis"]["range"]
        self.scale = (layout["width"] - margin["l"] - margin["r"]) / (x1 - self.x0)

    def x(self, env_t: float) -> int:
        return round(self.left + (env_t - self.x0) * self.scale)

    def axis(self, axis: Spec) -> Iterator[Markup]:
        ticks = [(self.x(t), self.top) for t in axis["tickvals"]]
        lines = "".join(f"M{x} {y}V{self.bottom}" for x, y in ticks)
        yield tag("path", d=lines, stroke=axis["gridcolor"])
        yield _texts(axis["tickfont"], zip(ticks, axis["ticktext"], strict=True), -6)

    def box(self, shape: Spec) -> Markup:
        x0, x1 = self.x(shape["x0"]), self.x(shape["x1"])
        corners = f"M{x0} {self.top + shape['y0']}H{x1}V{self.top + shape['y1']}H{x0}z"
        return tag("path", d=corners, fill=shape["fillcolor"], stroke=shape["line"]["color"])

    def trace(self, trace: Spec) -> Iterator[Markup]:
        if trace["type"] == "heatmap":
            yield from self.heatmap(trace)
            return
        pairs = zip(trace["x"], trace["y"], strict=True)
        points = [None if x is None else (self.x(x), round(self.top + y)) for x, y in pairs]
        if "fillpattern" in trace:
            hatch = tag("path", d="M0 7L7 0", stroke=trace["fillpattern"]["fgcolor"])
            yield tag(
                "pattern", "", hatch, id="h", width=7, height=7, patternUnits="userSpaceOnUse"
            )
        if "fill" in trace:
            fill = "url(#h)" if "fillpattern" in trace else trace["fillcolor"]
            yield tag("path", d=_path(points), fill=fill)
        if "lines" in trace["mode"]:
            line = trace["line"]
            dash = {} if line["dash"] == "solid" else {"stroke_dasharray": "4 3"}
            yield tag(
                "path", d=_path(points), stroke=line["color"], stroke_width=line["width"], **dash
            )
        yield from self.marks(trace, [point for point in points if point])

    def marks(self, trace: Spec, points: list[tuple[int, int]]) -> Iterator[Markup]:
        if "markers" in trace["mode"]:
            marker = trace["marker"]
            symbol, fill = marker.get("symbol", "circle"), marker.get("color", "none")
            stroke, width = marker["line"].get("color", "none"), marker["line"]["width"]
            if symbol == "x":
                stroke, width = fill, 2
            shape = _symbol(symbol, marker["size"] / 2)
            shapes = "".join(f"M{x} {y}{shape}" for x, y in points)
            yield tag("path", d=shapes, fill=fill, stroke=stroke, stroke_width=width)
        if "text" in trace["mode"]:
            font, text = trace["textfont"], trace["text"]
            drop = round(font["size"] * 0.36) + (12 if "textposition" in trace else 0)
            labels = repeat(text) if isinstance(text, str) else map(html.unescape, text)
            yield _texts(font, zip(points, labels, strict=False), drop)

    def heatmap(self, trace: Spec) -> Iterator[Markup]:
        """The bins, with one path for each of ten shades."""
        shades: dict[int, list[str]] = {}
        columns = list(pairwise(map(self.x, trace["x"])))
        for (y0, y1), row in zip(pairwise(trace["y"]), trace["z"], strict=True):
            for (x0, x1), share in zip(columns, row, strict=True):
                if share is not None:
                    cell = f"M{x0} {self.top + y0}H{x1 - 1}v{y1 - y0}H{x0}z"
                    shades.setdefault(math.ceil(share / 10), []).append(cell)
        (_, none), _, (_, full) = trace["colorscale"]
        for shade, cells in shades.items():
            opacity = {"opacity": f"{0.3 + 0.07 * shade:.2f}"} if shade else {}
            yield tag("path", d="".join(cells), fill=full if shade else none, **opacity)

    def annotation(self, note: Spec) -> Iterator[Markup]:
        size, lines = note["font"]["size"], note["text"].split("<br>")
        x = self.left if note.get("xref") == "paper" else self.x(note["x"])
        x, y = x + note.get("xshift", 0), self.top + note["y"]
        if note.get("yref") == "paper":
            y = (self.top - size if note["y"] else self.bottom + size * 0.8) - note["yshift"]
        anchor = "end" if note["xanchor"] == "right" else "start"
        if "bordercolor" in note:
            width, height = note["width"] + 6, len(lines) * (size + 3) + 5
            x -= width if anchor == "end" else 0
            frame = {"x": round(x), "y": round(y - height / 2), "width": width, "height": height}
            yield tag("rect", **frame, rx=9, fill=note["bgcolor"], stroke=note["bordercolor"])
            x, anchor = x + width / 2, "middle"
        y += size * 0.36 - (len(lines) - 1) * (size + 3) / 2
        style = {"font_size": size, "fill": note["font"]["color"], "text_anchor": anchor}
        for i, line in enumerate(lines):
            yield tag("text", "", *_spans(line), x=round(x), y=round(y + i * (size + 3)), **style)


def _path(points: list[tuple[int, int] | None]) -> str:
    """Lines through the points, broken at each None."""
    moves = zip([None, *points], points, strict=False)
    return "".join(f"{'L' if last else 'M'}{at[0]} {at[1]}" for last, at in moves if at)


def _symbol(name: str, r: float) -> str:
    """A marker's outline, relative to its centre."""
    if name in _CORNERS:
        sides, turn = _CORNERS[name], math.pi * (name == "triangle-down")
        angles = [turn + 2 * math.pi * corner / sides for corner in range(sides)]
        corners = [(0.0, 0.0), *((r * math.sin(a), -r * math.cos(a)) for a in angles)]
        first, *rest = (f"{x1 - x0:.1f} {y1 - y0:.1f}" for (x0, y0), (x1, y1) in pairwise(corners))
        return f"m{first}l{' '.join(rest)}z"
    r, d = round(r), 2 * round(r)
    return {
        "square": f"m-{r} -{r}h{d}v{d}h-{d}z",
        "line-ns": f"m0 -{r + 3}v{d + 6}",
        "x": f"m-{r} -{r}l{d} {d}m0 -{d}l-{d} {d}",
    }.get(name, f"m-{r} 0a{r} {r} 0 1 0 {d} 0a{r} {r} 0 1 0 -{d} 0")


def _spans(line: str) -> Iterator[str]:
    """A line of plotly's text, of whose tags the timeline has <b> and a coloured <span>."""
    for bold, colour, coloured, plain in _PLOTLY_TEXT.findall(line):
        text = html.unescape(bold or coloured or plain)
        style = {"font_weight": "bold"} if bold else {"fill": colour}
        yield text if plain else tag("tspan", "", text, **style)
