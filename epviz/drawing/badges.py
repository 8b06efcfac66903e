"""Violations, findings and differences, as small badges at the lower corners of their cells."""

from __future__ import annotations

import textwrap
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from epviz.checks.violations import is_harmless
from epviz.drawing import traces
from epviz.drawing.lanes import Flag, Lane, Lanes
from epviz.drawing.layout import Layout
from epviz.drawing.rows.kind import Drawn
from epviz.drawing.traces import Point, for_plotly
from epviz.engine.view import ChunkView
from epviz.wording import shorten


def badges_of(lanes: Lanes, layout: Layout, flags: Sequence[Flag]) -> Drawn:
    """One badge of each kind for a cell or a bin. A violation's hides those of findings."""
    groups: dict[str, dict[tuple[int, int], list[Flag]]] = defaultdict(dict)
    for y, flag in dict.fromkeys([*_violations(lanes, layout), *_placed(lanes, layout, flags)]):
        place = y, flag.env_t // (layout.bin_steps or 1)
        if flag.kind in ("violation", "difference") or place not in groups["violation"]:
            groups[flag.kind].setdefault(place, []).append(flag)
    colours, drawn, legend = layout.colours, {}, []
    # However small the cells are, a difference must not cover a finding.
    aside_px = max(layout.radius + 1, 7 * bool(groups["difference"]))
    for kind, side, symbol, size, sign, colour, glyph, meaning in (
        ("violation", -1, "diamond", 14, "!", colours.red, "◆", "protocol violation"),
        ("error", 1, "octagon", 14, "!", colours.red, "●", "error"),
        ("warning", 1, "square", 12, "?", colours.amber, "■", "warning"),
        ("info", 1, "circle", 14, "i", colours.muted, "●", "note"),
        ("difference", -1, "hexagon2", 16, "≠", colours.violet, "⬢", "differs"),
    ):
        if groups[kind]:
            points = [Point(group[0].env_t, y, "", ()) for (y, _), group in groups[kind].items()]
            hover = "<b>%{customdata[0]}</b><br>%{customdata[1]}"
            dx = side * aside_px / layout.step_px
            drawn[kind] = traces.points(kind, points, hover, dx, dy=10) | {
                "customdata": [_hover(*group) for group in groups[kind].values()],
                "marker": traces.marker(symbol, size, colour),
                "mode": "markers+text",
                "text": sign,
                "textfont": {"size": 10, "color": colours.page, "weight": "bold"},
            }
            legend.append(([(glyph, colour)], f"{sign} {meaning}"))
    back_to_front = "info", "warning", "error", "difference", "violation"
    return Drawn([drawn[kind] for kind in back_to_front if kind in drawn], legend=legend)


def _hover(first: Flag, *others: Flag) -> list[str]:
    text = shorten(first.text, 300) + (f" (and {len(others):,} more)" if others else "")
    return [for_plotly(first.title), "<br>".join(map(for_plotly, textwrap.wrap(text, 60)))]


def _violations(lanes: Lanes, layout: Layout) -> Iterator[tuple[int, Flag]]:
    """Each with its y. What concerns no lane goes beside the chunk's title."""
    heights: dict[Lane | None, int] = {row.lane: row.y for row in layout.rows}
    for box in layout.boxes:
        heights[None] = box.top - 12
        for (lane, env_t), violations in lanes.violations(box.chunk).items():
            if lane in heights and layout.view.start <= env_t <= layout.view.stop:
                for v in violations:
                    kind = "info" if is_harmless(v) else "violation"
                    yield heights[lane], Flag(v.agent_id, env_t, kind, v.code, v.message)


def _placed(lanes: Lanes, layout: Layout, flags: Sequence[Flag]) -> Iterator[tuple[int, Flag]]:
    titles = [(box.top - 12, lanes.views[box.chunk], True) for box in layout.boxes]
    rows: dict[Hashable, list[tuple[int, ChunkView, bool]]] = defaultdict(list)
    for row in layout.rows:
        # The findings are those of the own chunks, and say nothing about another episode.
        checked = lanes.is_own(row.lane) or not lanes.beneath.is_another
        rows[row.lane.agent].append((row.y, row.lane.view, checked))
    for flag in flags:
        if layout.view.start <= flag.env_t <= layout.view.stop:
            for y, chunk, checked in rows[flag.agent] if flag.agent in lanes.names else titles:
                if chunk.start <= flag.env_t <= chunk.stop and (
                    checked or flag.kind == "difference"
                ):
                    yield y, flag
