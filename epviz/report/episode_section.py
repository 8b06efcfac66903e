"""One episode of a report: its timeline, findings and differences, and close-ups of those."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from markupsafe import Markup

from epviz.checks.coverage import Coverage
from epviz.checks.differences import Difference
from epviz.checks.findings import Finding
from epviz.drawing.briefs import steps_of
from epviz.drawing.figure import figure_of
from epviz.drawing.lanes import Flag, Lanes
from epviz.drawing.layout import View, lay_out
from epviz.drawing.traces import as_json
from epviz.report.frame_html import Strips
from epviz.report.markup import aside, bold, join, muted, paragraph, prose, tag
from epviz.wording import count

WIDTH = 1100
NARROW_WIDTH = 820
"""A timeline is laid out for both widths, and the page stretches the widest that fits."""
MAX_LANES = 40
MAX_DIFFERENCES = 50
CLOSE_UPS = 3
CLOSE_UP_STEPS = 24


class Section(NamedTuple):
    """What is shown of one episode. The `view` gives the steps, the agents and the signals."""

    title: str
    lanes: Lanes
    findings: Sequence[Finding] | None  # None if it could not be checked.
    coverage: Coverage
    flags: Sequence[Flag]
    view: View
    differences: Sequence[Difference] | None = None  # None if nothing is compared.


def section_html(section: Section, strips: Strips) -> Markup:
    lanes, findings, differences = section.lanes, section.findings or (), section.differences
    whole = section.view
    marked: list[Finding | Difference] = [*findings, *(differences or ())]
    places = list(dict.fromkeys((one.agent_id, one.env_t) for one in marked))
    places = [place for place in places if lanes.start <= place[1] <= lanes.stop]
    agents = whole.agents or _agents_that_fit(lanes, [agent for agent, _ in places])
    html, cells = _figure(section, whole.start, whole.stop, agents)
    html += aside(f"These are the findings of {lanes.sides[0]}.") * (differences is not None)
    around = strips.of(lanes, [finding.env_t for finding in findings])
    html += join(map(_finding, findings, around))
    if section.findings is not None and not findings:
        steps = steps_of(lanes.beneath.truth or lanes.own)
        html += paragraph(f"No findings in what was seen of {steps}.")
    html += aside(" ".join(section.coverage.sentences()))
    html += "" if differences is None else _differences(differences, lanes)
    # What bins, the window or the choice of lanes hide gets a figure of its own.
    for _ in range(CLOSE_UPS):
        if not (places := [place for place in places if not cells(*place)]):
            break
        agent, env_t = places.pop(0)
        start = max(env_t - CLOSE_UP_STEPS // 2, lanes.start)
        agents = (agent,) if agent in lanes.names and len(lanes.names) > 8 else None
        figure, cells = _figure(section, start, min(start + CLOSE_UP_STEPS, lanes.stop), agents)
        html += tag("h3", "", f"Around env step {env_t:,}") + figure
    return tag("h2", "", section.title) + html


def _differences(differences: Sequence[Difference], lanes: Lanes) -> Markup:
    between = "between {} and {}".format(*lanes.sides)
    if not differences:
        return paragraph(f"There is no difference {between} in {steps_of(lanes.compared)}.")
    items = (tag("li", "", str(one)) for one in differences[:MAX_DIFFERENCES])
    title = f"{count(len(differences), 'difference')} {between}"
    if differences[MAX_DIFFERENCES:]:  # The search for them stops somewhere, too.
        title = f"The first {MAX_DIFFERENCES} of at least {title}"
    return tag("h3", "", title) + tag("ul", "", items)


def _agents_that_fit(lanes: Lanes, marked: list[Hashable]) -> tuple[Hashable, ...] | None:
    """In a crowd, so many that each has its lane in every chunk. The `marked` ones come first."""
    if len(lanes.every) <= MAX_LANES:
        return None
    agents = [agent for agent in dict.fromkeys([*marked, *lanes.names]) if agent in lanes.names]
    return tuple(agents[: max(MAX_LANES // len(lanes.chunks), 1)])


def _figure(
    section: Section, start: int, stop: int, agents: tuple[Hashable, ...] | None
) -> tuple[Markup, Callable[[Hashable, int], bool]]:
    """The figure's HTML, and a function that says whether it shows an agent's single step."""
    lanes = section.lanes
    view = View(start, stop, agents, page_size=MAX_LANES, observations=True)
    view = replace(view, extras=section.view.extras)
    layouts = [lay_out(lanes, replace(view, width=width)) for width in (WIDTH, NARROW_WIDTH)]
    wide, narrow = (as_json(figure_of(lanes, one, section.flags)) for one in layouts)
    html = tag("div", "figure", data_figure=wide, data_narrow=narrow)
    layout = layouts[-1]  # What it shows, the wide one shows too.
    if len(layout.rows) < len(lanes.every):
        html += aside(f"{len(layout.rows):,} of {len(lanes.every):,} lanes.")
    is_whole = not layout.bin_steps and layout.lane_count <= MAX_LANES

    def shows(agent: Hashable, env_t: int) -> bool:
        has_lane = agents is None or agent in agents or agent not in lanes.names
        return is_whole and has_lane and start <= env_t <= stop

    return html, shows


def _finding(finding: Finding, frames: Markup) -> Markup:
    where = f"at env step {finding.env_t:,}" + f", {finding.count:,} times" * (finding.count > 1)
    return tag(
        "div",
        f"finding {finding.severity}",
        paragraph(bold(f"{finding.severity} {finding.code}"), " ", muted(where)),
        paragraph(finding.message),
        paragraph(bold("Fix:"), " ", prose(finding.fix)),
        frames,
    )
