"""Still pictures of a timeline or a run, which a notebook shows with no kernel and no trust."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from typing import Any

from markupsafe import Markup

from epviz.drawing.action_names import ActionNames
from epviz.drawing.figure import figure_of
from epviz.drawing.lanes import Flag, Lanes
from epviz.drawing.layout import View, lay_out
from epviz.drawing.run_charts import plots_of
from epviz.drawing.run_series import binning_of
from epviz.drawing.theme import LIGHT
from epviz.engine.chunks import as_multi_agent
from epviz.report.chart_svg import charts_svg
from epviz.report.markup import join, paragraph, tag
from epviz.report.run_overview import evidence, findings_table
from epviz.report.svg import svg_of
from epviz.tables.tally import RunFacts

STILL_GROUPS = 5
COMPACT_LANES = 6
COMPACT_WIDTH = 820


def still(lanes: Lanes, view: View, caption: str, flags: Sequence[Flag] = ()) -> Markup:
    """HTML for a picture. An <img> runs nothing, so JupyterLab shows it in untrusted notebooks."""
    layout = lay_out(lanes, view)
    if layout.lane_count > len(layout.rows):
        caption += f" ({len(layout.rows):,} of {layout.lane_count:,} lanes)"
    picture = _image(svg_of(figure_of(lanes, layout, flags)), "A timeline of the episode")
    return join(tag("div", "", caption), picture)


def run_still(
    run: RunFacts,
    caption: str,
    trial: str | None,
    by: str | None,
    charts: Sequence[str],
    names: ActionNames,
) -> Markup:
    """The first findings as text, and the charts as a picture."""
    groups = len(run.verdict(trial).members)
    more = paragraph(f"… and {groups - STILL_GROUPS:,} more.") * (groups > STILL_GROUPS)
    binning = binning_of(run, by, trial)
    plots = [plot for name in charts for plot in plots_of(name, run, binning, LIGHT, names)]
    picture = _image(charts_svg(plots, binning), "Charts of the run") if plots else None
    wrong = findings_table(run, trial, range(STILL_GROUPS))
    return join(tag("div", "", caption), wrong, more, evidence(run, trial), picture)


def _image(svg: str, alt: str) -> Markup:
    data = base64.b64encode(svg.encode()).decode()
    return tag("img", src=f"data:image/svg+xml;base64,{data}", alt=alt)


def episode_html(episode: Any) -> str | None:
    """What a notebook shows for an episode that is a cell's last value. None falls back to text."""
    if not episode.is_reset or (episode.device is not None and episode.device.type == "meta"):
        return None
    lanes = Lanes([as_multi_agent(episode)])
    view = View(lanes.start, lanes.stop, page_size=COMPACT_LANES, width=COMPACT_WIDTH)
    return still(lanes, view, repr(episode))
