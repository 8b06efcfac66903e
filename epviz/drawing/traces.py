"""The plotly traces and notes that a timeline is made of, as plain dicts."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from functools import lru_cache
from html import escape
from typing import TYPE_CHECKING, Any, NamedTuple

from epviz.drawing.labels import text_width

if TYPE_CHECKING:
    from epviz.drawing.layout import Layout

Spec = dict[str, Any]
Paths = Iterable[Sequence[tuple[float, float]]]


class Point(NamedTuple):
    """A mark. `facts` fill in the hover text of its trace."""

    x: float
    y: int
    label: str
    facts: tuple[Any, ...]


@lru_cache(maxsize=4096)
def for_plotly(text: str) -> str:
    """Text that plotly shows as it is: no tags, no LaTeX, no templates."""
    return escape(text, quote=False).replace("$", "&#36;").replace("%{", "&#37;{")


def as_json(figure: Spec) -> str:
    return json.dumps(figure, separators=(",", ":"), ensure_ascii=False, allow_nan=False)


def points(name: str, marks: list[Point], hover: str, dx: float = 0, dy: int = 0) -> Spec:
    """The caller adds a `marker`, or a `text`."""
    return {
        "type": "scatter",
        "name": name,
        "mode": "markers",
        "x": [mark.x + dx for mark in marks],
        "y": [mark.y + dy for mark in marks],
        "customdata": [
            [for_plotly(fact) if isinstance(fact, str) else fact for fact in mark.facts]
            for mark in marks
        ],
        "hovertemplate": hover + "<extra></extra>",
    }


def marker(symbol: str, size: float, colour: str) -> Spec:
    return {"symbol": symbol, "size": size, "color": colour, "line": {"width": 0}}


def lines(name: str, paths: Paths, colour: str, dash: str = "solid", width: float = 2.2) -> Spec:
    line = {"color": colour, "width": width, "dash": dash}
    return _through(name, paths) | {"mode": "lines", "line": line}


def areas(name: str, outlines: Paths, colour: str) -> Spec:
    return _through(name, outlines) | {"mode": "none", "fill": "toself", "fillcolor": colour}


def _through(name: str, paths: Paths) -> Spec:
    corners = [corner for path in paths for corner in (*path, (None, None))]
    xs, ys = [x for x, _ in corners], [y for _, y in corners]
    return {"type": "scatter", "name": name, "x": xs, "y": ys, "hoverinfo": "skip"}


def note(text: str, x: float, y: float, colour: str, size: int) -> Spec:
    """Text that starts at env step `x`. It may have tags, so users' text needs `for_plotly`."""
    font = {"color": colour, "size": size}
    return {"text": text, "x": x, "y": y, "xanchor": "left", "showarrow": False, "font": font}


def label(text: str, layout: Layout, px: float, y: float, colour: str, size: int) -> Spec:
    """A note that starts `px` pixels from the figure's left edge."""
    return note(text, 0, y, colour, size) | {"xref": "paper", "xshift": px - layout.label_px}


def fitted(text: str, layout: Layout, x: float, y: float, colour: str, least: float = 0) -> Spec:
    """Plain text from env step `x` on, moved to lie between pixel `least` and the right edge."""
    left, right = layout.x_range
    room = (right - left) * layout.step_px - text_width(text, 11)
    px = max(min((x - left) * layout.step_px, room), least - layout.label_px)
    return label(for_plotly(text), layout, layout.label_px + px, y, colour, 11)
