"""Still pictures of the timeline, which a notebook keeps and shows with no kernel and no trust."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from typing import Any

from markupsafe import Markup

from epviz.drawing.figure import figure_of
from epviz.drawing.lanes import Flag, Lanes
from epviz.drawing.layout import View, lay_out
from epviz.engine.chunks import as_multi_agent
from epviz.report.svg import svg_of

COMPACT_LANES = 6
COMPACT_WIDTH = 820


def still(lanes: Lanes, view: View, caption: str, flags: Sequence[Flag] = ()) -> Markup:
    """HTML for a picture. An <img> runs nothing, so JupyterLab shows it in untrusted notebooks."""
    layout = lay_out(lanes, view)
    picture = base64.b64encode(svg_of(figure_of(lanes, layout, flags)).encode()).decode()
    if layout.lane_count > len(layout.rows):
        caption += f" ({len(layout.rows):,} of {layout.lane_count:,} lanes)"
    html = Markup('<div>{}</div><img src="{}" alt="A timeline of the episode">')
    return html.format(caption, f"data:image/svg+xml;base64,{picture}")


def episode_html(episode: Any) -> str | None:
    """What a notebook shows for an episode that is a cell's last value. None falls back to text."""
    if not episode.is_reset or (episode.device is not None and episode.device.type == "meta"):
        return None
    lanes = Lanes([as_multi_agent(episode)])
    view = View(lanes.start, lanes.stop, page_size=COMPACT_LANES, width=COMPACT_WIDTH)
    return still(lanes, view, repr(episode))
