"""A layout as a plotly figure in plain dicts, which the widget sends as they are."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from epviz.drawing.briefs import brief
from epviz.drawing.labels import agent_names, for_plotly, text_width
from epviz.drawing.lanes import Flag, Lanes
from epviz.drawing.layout import (
    PILL_GAP_PX,
    RIGHT_MARGIN_PX,
    Block,
    Layout,
    Pill,
    has_orphans,
    pill_width,
)
from epviz.drawing.legend import legend_of
from epviz.drawing.marks import marks_of
from epviz.drawing.theme import CLEAR, FONT, Palette, palette
from epviz.drawing.traces import traces_of
from epviz.engine.window import Window
from epviz.wording import shorten

Spec = dict[str, Any]

AXIS_PX = 24
LEGEND_LINE_PX = 19


def figure_of(lanes: Lanes, layout: Layout, flags: Sequence[Flag] = ()) -> Spec:
    """The whole picture but the cursor and the selection, which `overlay_of` adds."""
    colours, view = palette(layout.view.dark), layout.view
    marks = marks_of(lanes, layout, flags)
    legend = legend_of(lanes, layout, marks, colours)
    below = 10 + LEGEND_LINE_PX * len(legend)
    annotations = [
        _label("env step", layout, layout.label_px - 6, 0, colours.muted, 12)
        | {"xanchor": "right", "yref": "paper", "y": 1, "yanchor": "bottom", "yshift": -2},
        *(
            _label(line, layout, 2, 0, colours.muted, 12)
            | {"yref": "paper", "yanchor": "top", "yshift": -6 - i * LEGEND_LINE_PX}
            for i, line in enumerate(legend)
        ),
        *(_pill(pill, colours) for pill in layout.pills),
    ]
    shapes = []
    for block in layout.blocks:
        window = lanes.chunks[block.chunk]._window
        annotations += _block_labels(lanes, block, layout, colours)
        x0, x1 = max(window.start, view.start - 0.5), min(window.stop, view.stop + 0.5)
        if x0 <= x1:
            box = {"x0": x0, "x1": x1, "y0": block.top, "y1": block.bottom, "layer": "below"}
            line = {"color": colours.box_line, "width": 1}
            shapes.append({"type": "rect", "fillcolor": colours.box, "line": line, **box})
    return {
        "data": traces_of(lanes, layout, marks, colours),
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
            "xaxis": _x_axis(layout, colours),
            "yaxis": {"range": [layout.height, 0], "visible": False, "fixedrange": True},
            "shapes": shapes,
            "annotations": annotations,
            "meta": {
                "width": view.width,
                "lanes": [[row.lane.name, row.y] for row in layout.rows],
            },
        },
    }


def _x_axis(layout: Layout, colours: Palette) -> Spec:
    view = layout.view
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


def _note(text: str, x: float, y: float, colour: str, size: int) -> Spec:
    """Text that starts at env step `x`."""
    font = {"color": colour, "size": size}
    return {"text": text, "x": x, "y": y, "xanchor": "left", "showarrow": False, "font": font}


def _label(text: str, layout: Layout, px: float, y: float, colour: str, size: int) -> Spec:
    """Text that starts `px` pixels from the figure's left edge."""
    return _note(text, 0, y, colour, size) | {"xref": "paper", "xshift": px - layout.label_px}


def _fitted(text: str, x: float, y: float, colour: str, layout: Layout, least: float = 0) -> Spec:
    """A note from env step `x` on, moved to lie between pixel `least` and the right edge."""
    left, right = layout.x_range
    room = (right - left) * layout.step_px - text_width(text, 11)
    px = max(min((x - left) * layout.step_px, room), least - layout.label_px)
    return _label(for_plotly(text), layout, layout.label_px + px, y, colour, 11)


def _block_labels(lanes: Lanes, block: Block, layout: Layout, colours: Palette) -> list[Spec]:
    chunk, view = lanes.chunks[block.chunk], layout.view
    window = chunk._window
    title = f"{lanes.title(block.chunk)} · steps {window.start:,}–{window.stop:,}"
    if lanes.repeats(block.chunk):
        title += " · a repeat"
    if lanes.beneath.is_another or lanes.own[0].id_ != lanes.own[-1].id_:
        title += f" of {shorten(str(chunk.id_), 12)}"
    heading = _label(f"<b>{for_plotly(title)}</b>", layout, 2, block.top - 13, colours.text, 13)
    labels = [heading | {"bgcolor": colours.page}]
    first = window.start - window.lookback
    if window.lookback and first <= view.stop and window.start >= view.start:
        text = _lookback_text(window)
        x = (first + window.start) / 2 - text_width(text, 11) / 2 / layout.step_px
        note = _fitted(text, x, block.top - 10, colours.violet, layout, text_width(title, 15) + 12)
        hover = "Earlier env steps that the chunk keeps for context.<br>They are not its own steps."
        labels.append(note | {"hovertext": hover})
    for row in block.rows:
        lane = row.lane
        name = _label(for_plotly(row.name), layout, 12, row.y, colours.text, 13)
        if row.name != lane.name:
            name["hovertext"] = for_plotly(shorten(lane.name, 200))
        labels.append(name)
        if row.heading:
            y = row.y - int(layout.lane_px * 0.62) - 8
            labels.append(
                _label(f"<b>{for_plotly(row.heading)}</b>", layout, 6, y, colours.muted, 12)
            )
        if row.module:
            module = for_plotly(row.module)
            labels.append(_label(module, layout, layout.module_px, row.y, colours.muted, 11))
        if has_orphans(lane) and lane.hanging_begin and view.start <= lane.last:
            paid = brief(lane.hanging_begin.reward)
            sign = "+" if paid[0].isdigit() else ""
            text = f"paid before first observation: {sign}{paid} (hanging begin)"
            x = max(lane.first, view.start) + 3 / layout.step_px
            labels.append(_fitted(text, x, row.y + 22, colours.amber_text, layout))
    return labels


def _lookback_text(window: Window) -> str:
    text = f"lookback {window.lookback:,}"
    if window.lookback < window.asked_lookback:
        return f"{text} (asked {window.asked_lookback:,}, no more is held)"
    causes = [
        agent
        for agent, track in window.tracks.items()
        if (row := track.crossing_row(window.start)) >= 0
        and track.obs_t[row] == window.start - window.lookback
    ]
    if window.lookback == window.asked_lookback or not causes:
        return text
    who = shorten(agent_names(causes)[causes[0]], 22)
    others = f" and {len(causes) - 1:,} more" if len(causes) > 1 else ""
    return f"{text} (asked {window.asked_lookback:,}, extended for {who}{others})"


def _pill(pill: Pill, colours: Palette) -> Spec:
    hanging, begin = pill.hanging, pill.side < 0
    hover = [
        f"{pill.row.name} waits at the chunk's {'left' if begin else 'right'} edge. Until then:",
        "no action" if hanging.action is None else f"action {brief(hanging.action, 60)}",
        f"reward {brief(hanging.reward, 60)}",
        *(
            f"{shorten(str(key), 30)} {brief(value, 40)}"
            for key, value in list(hanging.extra_model_outputs.items())[:6]
        ),
    ]
    text = for_plotly(pill.text).replace("\n", "<br>")
    ended = not begin and pill.row.lane.track.end is not None
    return _note(text, pill.x, pill.row.y, colours.amber_text, 11) | {
        "xanchor": "right" if begin else "left",
        "xshift": pill.side * (PILL_GAP_PX + (7 if ended else 0)),
        "width": round(pill_width(pill)) - 6,
        "borderpad": 2,
        "bgcolor": colours.amber_fill,
        "bordercolor": colours.amber,
        "hovertext": "<br>".join(map(for_plotly, hover)),
        "hoverlabel": {"bgcolor": colours.page, "font": {"color": colours.text}},
    }
