"""A timeline figure as a still SVG picture, for places that run no script.

It draws just the parts of plotly's figure format that `figure_of` uses.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from html import escape
from itertools import pairwise
from typing import Any

from epviz.drawing.figure import Spec

_CORNERS = {"diamond": 4, "hexagon2": 6, "octagon": 8, "triangle-up": 3, "triangle-down": 3}
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def svg_of(figure: Spec) -> str:
    layout = figure["layout"]
    page = _Page(layout)
    parts = [
        f'<rect width="100%" height="100%" fill="{layout["paper_bgcolor"]}"/>',
        *page.axis(layout["xaxis"]),
        *map(page.box, layout["shapes"]),
        *(part for trace in figure["data"] for part in page.trace(trace)),
        *map(page.annotation, layout["annotations"]),
    ]
    size = f'width="{layout["width"]}" height="{layout["height"]}"'
    style = 'font-family="system-ui,Helvetica,Arial,sans-serif" text-anchor="middle"'
    body = _NOT_IN_XML.sub("\ufffd", "".join(parts))
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>{body}</svg>'


class _Page:
    def __init__(self, layout: Spec) -> None:
        margin = layout["margin"]
        self.left, self.top = margin["l"], margin["t"]
        self.bottom = layout["height"] - margin["b"]
        self.x0, x1 = layout["xaxis"]["range"]
        self.scale = (layout["width"] - margin["l"] - margin["r"]) / (x1 - self.x0)

    def x(self, env_t: float) -> int:
        return round(self.left + (env_t - self.x0) * self.scale)

    def axis(self, axis: Spec) -> Iterator[str]:
        lines = "".join(f"M{self.x(t)} {self.top}V{self.bottom}" for t in axis["tickvals"])
        yield f'<path d="{lines}" stroke="{axis["gridcolor"]}"/>'
        labels = zip(axis["tickvals"], axis["ticktext"], strict=True)
        texts = (f'<text x="{self.x(t)}" y="{self.top - 6}">{text}</text>' for t, text in labels)
        yield f'<g font-size="12" fill="{axis["tickfont"]["color"]}">{"".join(texts)}</g>'

    def box(self, shape: Spec) -> str:
        corners = f"M{self.x(shape['x0'])} {self.top + shape['y0']}H{self.x(shape['x1'])}"
        corners += f"V{self.top + shape['y1']}H{self.x(shape['x0'])}z"
        return (
            f'<path d="{corners}" fill="{shape["fillcolor"]}" stroke="{shape["line"]["color"]}"/>'
        )

    def trace(self, trace: Spec) -> Iterator[str]:
        if trace["type"] == "heatmap":
            yield from self.heatmap(trace)
            return
        pairs = zip(trace["x"], trace["y"], strict=True)
        points = [None if x is None else (self.x(x), self.top + y) for x, y in pairs]
        if "fillpattern" in trace:
            colour = trace["fillpattern"]["fgcolor"]
            yield (
                '<pattern id="h" width="7" height="7" patternUnits="userSpaceOnUse">'
                f'<path d="M0 7L7 0" stroke="{colour}"/></pattern>'
                f'<path d="{_path(points)}" fill="url(#h)"/>'
            )
        elif trace["mode"] == "lines":
            line = trace["line"]
            dash = "" if line["dash"] == "solid" else ' stroke-dasharray="4 3"'
            yield f'<path d="{_path(points)}" stroke="{line["color"]}" stroke-width="2"{dash}/>'
        else:
            yield from self.marks(trace, [point for point in points if point])

    def marks(self, trace: Spec, points: list[tuple[int, int]]) -> Iterator[str]:
        if "markers" in trace["mode"]:
            marker = trace["marker"]
            symbol, outline = marker.get("symbol", "circle"), marker["line"]
            stroke, width = outline.get("color", "none"), outline["width"]
            if symbol == "x":
                stroke, width = marker["color"], 2
            shape = _symbol(symbol, marker["size"] / 2)
            shapes = "".join(f"M{x} {y}{shape}" for x, y in points)
            paint = f'fill="{marker.get("color", "none")}" stroke="{stroke}" stroke-width="{width}"'
            yield f'<path d="{shapes}" {paint}/>'
        if "text" in trace["mode"]:
            font, text = trace["textfont"], trace["text"]
            drop = round(font["size"] * 0.36) + (12 if "textposition" in trace else 0)
            labels = zip(
                points, [text] * len(points) if isinstance(text, str) else text, strict=True
            )
            texts = "".join(
                f'<text x="{x}" y="{y + drop}">{escape(t)}</text>' for (x, y), t in labels
            )
            style = f'font-size="{font["size"]}" font-weight="{font.get("weight", "normal")}"'
            yield f'<g {style} fill="{font["color"]}">{texts}</g>'

    def heatmap(self, trace: Spec) -> Iterator[str]:
        """The bins, with one path for each of ten shades."""
        shades: dict[int, list[str]] = {}
        for (y0, y1), row in zip(pairwise(trace["y"]), trace["z"], strict=True):
            for (x0, x1), share in zip(pairwise(map(self.x, trace["x"])), row, strict=True):
                if share is not None:
                    cell = f"M{x0} {self.top + y0}H{x1 - 1}v{y1 - y0}H{x0}z"
                    shades.setdefault(math.ceil(share / 10), []).append(cell)
        (_, none), _, (_, full) = trace["colorscale"]
        for shade, cells in shades.items():
            paint = (
                f'fill="{full}" opacity="{0.3 + 0.07 * shade:.2f}"' if shade else f'fill="{none}"'
            )
            yield f'<path d="{"".join(cells)}" {paint}/>'

    def annotation(self, note: Spec) -> str:
        """Its text is already escaped, and has only plotly's <b>, <br> and coloured <span>."""
        size, lines = note["font"]["size"], note["text"].split("<br>")
        x = self.left if note.get("xref") == "paper" else self.x(note["x"])
        x += note.get("xshift", 0)
        y: Any = self.top + note["y"]
        if note.get("yref") == "paper":
            y = (self.top - size if note["y"] else self.bottom + size * 0.8) - note["yshift"]
        anchor, frame = "end" if note["xanchor"] == "right" else "start", ""
        if "bordercolor" in note:
            width, height = note["width"] + 6, len(lines) * (size + 3) + 5
            x -= width if anchor == "end" else 0
            frame = (
                f'<rect x="{x:.0f}" y="{y - height / 2:.0f}" width="{width}" height="{height}" '
                f'rx="9" fill="{note["bgcolor"]}" stroke="{note["bordercolor"]}"/>'
            )
            x, anchor = x + width / 2, "middle"
        y += size * 0.36 - (len(lines) - 1) * (size + 3) / 2
        style = f'font-size="{size}" fill="{note["font"]["color"]}" text-anchor="{anchor}"'
        return frame + "".join(
            f'<text x="{x:.0f}" y="{y + i * (size + 3):.0f}" {style}>{_spans(line)}</text>'
            for i, line in enumerate(lines)
        )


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


def _spans(text: str) -> str:
    text = text.replace("<b>", '<tspan font-weight="bold">')
    text = text.replace('<span style="color:', '<tspan fill="')
    return text.replace("</b>", "</tspan>").replace("</span>", "</tspan>")
