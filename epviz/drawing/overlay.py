"""The shapes that lie over a figure and travel apart from it: cursor, selection and lit cells."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from epviz.drawing.lanes import Lane
from epviz.drawing.layout import Layout
from epviz.drawing.traces import Spec


class Lit(NamedTuple):
    """A cell that a panel's values come from, or would come from if they were not `missing`."""

    lane: Lane
    env_t: int
    missing: bool = False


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
    colours, view = layout.colours, layout.view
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
        if other is lane or (twins and other.agent == lane.agent and other.has(env_t)):
            ring = _around(env_t, y, max(layout.radius + 3, 7))
            line = {"color": colours.text, "width": 2 if other is lane else 1}
            shapes.append({"type": "circle", "name": "cursor", "line": line, **ring})
    return shapes


def _around(env_t: int, y: float, r: float) -> Spec:
    """The bounds of a shape that reaches `r` pixels around a cell."""
    across = {"xsizemode": "pixel", "xanchor": env_t, "x0": -r, "x1": r}
    return across | {"ysizemode": "pixel", "yanchor": y, "y0": -r, "y1": r}
