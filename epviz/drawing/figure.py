"""A layout as a plotly figure in plain dicts, which the widget sends as they are."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

from epviz.drawing.badges import badges_of
from epviz.drawing.labels import agent_names, text_width
from epviz.drawing.lanes import Flag, Lanes
from epviz.drawing.layout import RIGHT_MARGIN_PX, ChunkBox, Layout
from epviz.drawing.rows import ROW_KINDS
from epviz.drawing.rows.kind import PILL_GAP_PX, LegendEntry, Row
from epviz.drawing.theme import CLEAR, FONT
from epviz.drawing.traces import Spec, areas, fitted, for_plotly, label, note
from epviz.engine.view import ChunkView
from epviz.wording import shorten

AXIS_PX = 24
LEGEND_LINE_PX = 19


def figure_of(lanes: Lanes, layout: Layout, flags: Sequence[Flag] = ()) -> Spec:
    """The whole picture but the cursor and the selection, which `overlay_of` adds."""
    colours, view = layout.colours, layout.view
    parts = [
        kind.draw(lanes, layout, [row for row in layout.stack if row.kind is kind])
        for kind in ROW_KINDS
    ]
    parts.append(badges_of(lanes, layout, flags))
    legend = _legend(lanes, layout, (entry for part in parts for entry in part.legend))
    below = 10 + LEGEND_LINE_PX * len(legend)
    annotations = [
        label("env step", layout, layout.label_px - 6, 0, colours.muted, 12)
        | {"xanchor": "right", "yref": "paper", "y": 1, "yanchor": "bottom", "yshift": -2},
        *(
            label(line, layout, 2, 0, colours.muted, 12)
            | {"yref": "paper", "yanchor": "top", "yshift": -6 - i * LEGEND_LINE_PX}
            for i, line in enumerate(legend)
        ),
        *(text for row in layout.stack for text in _row_labels(row, layout)),
        *(text for box in layout.boxes for text in _box_labels(lanes, box, layout)),
        *(text for part in parts for text in part.notes),
    ]
    shapes, lookbacks = [], []
    for index, y0, y1 in layout.boxes:
        chunk, left, right = lanes.views[index], view.start - 0.5, view.stop + 0.5
        if (x0 := max(chunk.start, left)) <= (x1 := min(chunk.stop, right)):
            box = {"x0": x0, "x1": x1, "y0": y0, "y1": y1, "layer": "below"}
            line = {"color": colours.box_line, "width": 1}
            shapes.append({"type": "rect", "fillcolor": colours.box, "line": line, **box})
        if (x0 := max(chunk.start - chunk.lookback, left)) < (x1 := min(chunk.start, right)):
            lookbacks.append([(x0, y0), (x1, y0), (x1, y1), (x0, y1), (x0, y0)])
    hatch = {"shape": "/", "size": 7, "solidity": 0.22, "fgcolor": colours.hatch}
    traces = [areas("lookback area", lookbacks, CLEAR) | {"fillpattern": hatch}]
    traces += (trace for part in parts for trace in part.traces)
    return {
        "data": [trace for trace in traces if trace["x"]],
        "layout": {
            "width": view.width,
            "height": AXIS_PX + layout.height + below,
            "margin": {
                "l": layout.label_px,
                "r": RIGHT_MARGIN_PX,
                "t": AXIS_PX,
                "b": below,
                "autoexpand": False,
            },
            "paper_bgcolor": colours.page,
            "plot_bgcolor": CLEAR,
            "font": {"family": FONT, "size": 12, "color": colours.text},
            "showlegend": False,
            "hovermode": "closest",
            "hoverdistance": 8,
            "hoverlabel": {
                "bgcolor": colours.page,
                "bordercolor": colours.outline,
                "font": {"family": FONT, "size": 12, "color": colours.text},
                "align": "left",
            },
            "modebar": {"remove": ["sendChartToCloud", "sendDataToCloud", "select", "lasso"]},
            "xaxis": _x_axis(layout),
            "yaxis": {"range": [layout.height, 0], "visible": False, "fixedrange": True},
            "shapes": shapes,
            "annotations": annotations,
            "meta": {
                "width": view.width,
                "lanes": [[row.lane.name, row.y] for row in layout.rows],
            },
        },
    }


def _x_axis(layout: Layout) -> Spec:
    view, colours = layout.view, layout.colours
    widest = max(text_width(f"{t:,}", 12) for t in (view.start, view.stop))
    least = max((widest + (40 if layout.step_px < 20 else 10)) / layout.step_px, 1)
    scale = 10 ** math.floor(math.log10(least))
    every = next(k * scale for k in (1, 2, 5, 10) if k * scale >= least)
    ticks = list(range(-(-view.start // every) * every, view.stop + 1, every))
    return {
        "type": "linear",
        "range": list(layout.x_range),
        "side": "top",
        "tickvals": ticks,
        "ticktext": [f"{tick:,}" for tick in ticks],
        "tickangle": 0,
        "ticks": "",
        "tickfont": {"color": colours.muted},
        "gridcolor": colours.grid,
        "zeroline": False,
    }


def _legend(lanes: Lanes, layout: Layout, entries: Iterable[LegendEntry]) -> list[str]:
    """The legend's lines, as many as the width needs."""
    if any(chunk.inferred for chunk in lanes.views):
        where = "" if lanes.views[0].inferred else " in RLlib's chunks"
        meaning = f"reward timing is inferred{where}: RLlib keeps only sums"
        entries = [*entries, ([("≈", layout.colours.amber)], meaning)]
    lines, used = [""], 0.0
    for glyphs, meaning in entries:
        width = text_width(meaning, 12) + 11 * len(glyphs) + 20
        if used and used + width > layout.view.width:
            lines.append("")
            used = 0
        key = "".join(f'<span style="color:{colour}">{glyph}</span>' for glyph, colour in glyphs)
        lines[-1] += f"{key} {for_plotly(meaning)}" + "\u00a0" * 4
        used += width
    return lines


def _row_labels(row: Row, layout: Layout) -> Iterator[Spec]:
    colours = layout.colours
    if row.name:
        style = (colours.text, 13) if row.kind.is_lane else (colours.muted, 11)
        name = label(for_plotly(row.name), layout, row.indent, row.y, *style)
        if row.kind.is_lane and row.name != row.lane.name:
            name["hovertext"] = for_plotly(shorten(row.lane.name, 200))
        yield name
    if row.aside:
        yield label(for_plotly(row.aside), layout, layout.aside_px, row.y, colours.muted, 11)
    for pill in row.pills:
        text = for_plotly(pill.texts[layout.detail]).replace("\n", "<br>")
        yield note(text, pill.x, row.y, colours.amber_text, 11) | {
            "xanchor": "right" if pill.side < 0 else "left",
            "xshift": pill.side * (PILL_GAP_PX + pill.extra_gap),
            "width": round(pill.width(layout.detail)) - 6,
            "borderpad": 2,
            "bgcolor": colours.amber_fill,
            "bordercolor": colours.amber,
            "hovertext": "<br>".join(map(for_plotly, pill.hover)),
            "hoverlabel": {"bgcolor": colours.page, "font": {"color": colours.text}},
        }


def _box_labels(lanes: Lanes, box: ChunkBox, layout: Layout) -> Iterator[Spec]:
    chunk, view, colours = lanes.views[box.chunk], layout.view, layout.colours
    title = f"{lanes.title(box.chunk)} · steps {chunk.start:,}–{chunk.stop:,}"
    if lanes.repeats(box.chunk):
        title += " · a repeat"
    if lanes.beneath.is_another or lanes.own[0].id_ != lanes.own[-1].id_:
        title += f" of {shorten(str(chunk.episode.id_), 12)}"
    heading = label(f"<b>{for_plotly(title)}</b>", layout, 2, box.top - 13, colours.text, 13)
    yield heading | {"bgcolor": colours.page}
    first = chunk.start - chunk.lookback
    if chunk.lookback and first <= view.stop and chunk.start >= view.start:
        text, least = _lookback_text(chunk), text_width(title, 15) + 12
        x = (first + chunk.start) / 2 - text_width(text, 11) / 2 / layout.step_px
        hover = "Earlier env steps that the chunk keeps for context.<br>They are not its own steps."
        yield fitted(text, layout, x, box.top - 10, colours.violet, least) | {"hovertext": hover}


def _lookback_text(chunk: ChunkView) -> str:
    text = f"lookback {chunk.lookback:,}"
    if chunk.lookback < chunk.asked_lookback:
        return f"{text} (asked {chunk.asked_lookback:,}, no more is held)"
    causes = [
        agent
        for agent, life in (chunk.agents.items() if chunk.lookback > chunk.asked_lookback else ())
        if (agent_t := life.crossing) is not None
        and life.env_t(agent_t) == chunk.start - chunk.lookback
    ]
    if not causes:
        return text
    who = shorten(agent_names(causes)[causes[0]], 22)
    others = f" and {len(causes) - 1:,} more" if len(causes) > 1 else ""
    return f"{text} (asked {chunk.asked_lookback:,}, extended for {who}{others})"
