"""A layout as a plotly figure in plain dicts, which the widget sends as they are."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from epviz.engine.window import Window
from epviz.engine.wording import shorten
from epviz.timeline.lanes import Flag, Lane, Lanes
from epviz.timeline.layout import (
    PILL_GAP_PX,
    RIGHT_MARGIN_PX,
    Block,
    Layout,
    Pill,
    has_orphans,
    pill_width,
)
from epviz.timeline.marks import Marks, marks_of
from epviz.timeline.text import agent_names, for_plotly, text_width
from epviz.timeline.theme import CLEAR, FONT, Palette, palette
from epviz.timeline.traces import traces_of
from epviz.timeline.values import brief

Spec = dict[str, Any]

AXIS_PX = 24
LEGEND_LINE_PX = 19


class Lit(NamedTuple):
    """A cell that a panel's values come from, or would come from if they were not `missing`."""

    lane: Lane
    env_t: int
    missing: bool = False


def figure_of(lanes: Lanes, layout: Layout, flags: Sequence[Flag] = ()) -> Spec:
    """The whole picture but the cursor and the selection, which `overlay_of` adds."""
    colours, view = palette(layout.view.dark), layout.view
    marks = marks_of(lanes, layout, flags)
    legend = _legend(lanes, layout, marks, colours)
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


def overlay_of(
    layout: Layout,
    lane: Lane | None,
    env_t: int,
    selection: tuple[int, int] | None,
    lit: Sequence[Lit] = (),
    twins: bool = False,
) -> list[Spec]:
    """Shapes for the selection, for `lit` cells, and for the cursor at `env_t` in `lane`.

    With `twins`, the cursor also rings the same cell in the agent's other lanes.
    """
    colours, view = palette(layout.view.dark), layout.view
    tall = {"y0": 0, "y1": layout.height}
    shapes = []
    if selection is not None and selection[0] <= view.stop and selection[1] >= view.start:
        x0, x1 = max(selection[0], view.start - 0.5), min(selection[1], view.stop + 0.5)
        line = {"color": colours.blue, "width": 1, "dash": "dot"}
        box = {"x0": x0, "x1": x1, "fillcolor": colours.selection, "line": line, "layer": "below"}
        shapes.append({"type": "rect", "name": "selection", **box, **tall})
    heights, r = {row.lane: row.y for row in layout.rows}, max(layout.radius + 4, 7)
    for cell in dict.fromkeys(lit):
        if cell.lane in heights and view.start <= cell.env_t <= view.stop:
            dashed = {"color": colours.red, "width": 2, "dash": "dot"}
            line = dashed if cell.missing else {"color": colours.violet, "width": 2}
            frame = _around(cell.env_t, heights[cell.lane], r)
            shapes.append({"type": "rect", "name": "source", "line": line, **frame})
    if lane is None or not view.start <= env_t <= view.stop:
        return shapes
    line = {"color": colours.muted, "width": 1}
    at = {"x0": env_t, "x1": env_t, "layer": "above" if layout.bin_steps else "between"}
    shapes.append({"type": "line", "name": "now", "line": line, "opacity": 0.6, **at, **tall})
    for other, y in heights.items():
        if other is lane or (
            twins and other.agent == lane.agent and other.first <= env_t <= other.last
        ):
            ring = _around(env_t, y, max(layout.radius + 3, 7))
            line = {"color": colours.text, "width": 2 if other is lane else 1}
            shapes.append({"type": "circle", "name": "cursor", "line": line, **ring})
    return shapes


def _around(env_t: int, y: float, r: float) -> Spec:
    """The bounds of a shape that reaches `r` pixels around a cell."""
    across = {"xsizemode": "pixel", "xanchor": env_t, "x0": -r, "x1": r}
    return across | {"ysizemode": "pixel", "yanchor": y, "y0": -r, "y1": r}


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


def _legend(lanes: Lanes, layout: Layout, marks: Marks, colours: Palette) -> list[str]:
    """The legend's lines, as many as the width needs."""
    inferred = any(chunk._window.inferred for chunk in lanes.chunks)
    rewards = [("▲", colours.green), ("▼", colours.red)]
    if layout.bin_steps:
        bins = f"share of steps observed, in bins of {layout.bin_steps:,}"
        items = [
            ([("■", colours.faded), ("■", colours.blue)], bins),
            (rewards, "reward in the bin"),
        ]
    else:
        items = [
            ([("●", colours.blue)], "observation (agent step)"),
            ([("━", colours.blue)], "transition"),
            ([("S", colours.muted)], "skipped (SKIP_ENV_TS_TAG)"),
            (
                rewards,
                "reward" if all(c._window.inferred for c in lanes.chunks) else "reward, when paid",
            ),
        ]
    items += [
        ([("╍╍", colours.amber)], "hanging"),
        ([("▨", colours.violet)], "lookback"),
        ([("▮", colours.text)], "terminated"),
        ([("▯", colours.text)], "truncated"),
    ]
    for kind, glyph, colour, meaning in (
        ("ended", "|", colours.text, "ended, cause unknown"),
        ("odd", "✕", colours.red, "reward not finite"),
        ("violation", "◆", colours.red, "! protocol violation"),
        ("error", "●", colours.red, "! error"),
        ("warning", "■", colours.amber, "? warning"),
        ("info", "●", colours.muted, "i note"),
        ("difference", "⬢", colours.violet, "≠ differs"),
    ):
        if marks.points[kind]:
            items.append(([(glyph, colour)], meaning))
    if inferred:
        where = "" if lanes.chunks[0]._window.inferred else " in RLlib's chunks"
        meaning = f"reward timing is inferred{where}: RLlib keeps only sums"
        items.append(([("≈", colours.amber)], meaning))
    lines, used = [""], 0.0
    for glyphs, meaning in items:
        width = text_width(meaning, 12) + 11 * len(glyphs) + 20
        if used and used + width > layout.view.width:
            lines.append("")
            used = 0
        key = "".join(f'<span style="color:{colour}">{glyph}</span>' for glyph, colour in glyphs)
        lines[-1] += f"{key} {meaning}" + "\u00a0" * 4
        used += width
    return lines
