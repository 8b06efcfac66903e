"""One HTML file with timelines and findings, which opens offline and asks for nothing."""

from __future__ import annotations

import heapq
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from markupsafe import Markup

from epviz.checks.findings import Finding
from epviz.checks.scan import outcomes
from epviz.checks.summary import misfit_text
from epviz.drawing.figure import figure_of
from epviz.drawing.lanes import Beneath, Flag, Lanes
from epviz.drawing.layout import View, lay_out
from epviz.io.disk import atomic
from epviz.io.errors import LoadError
from epviz.sources import Episodes
from epviz.wording import count

WIDTH = 1100
MAX_LANES = 40
CLOSE_UPS = 3
CLOSE_UP_STEPS = 24

# The policy lets the page run its own scripts and styles, and load nothing from anywhere.
_PAGE = Markup("""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:">
<link rel="icon" href="data:,">
<title>epviz report</title>
<style>
body {{ background: #fff; color: #1f2328; font: 14px/1.5 system-ui, sans-serif; }}
body {{ margin: 24px auto; max-width: {width}px; overflow-wrap: anywhere; padding: 0 16px; }}
h2 {{ border-top: 1px solid #c9cdd3; font-size: 17px; margin-top: 32px; padding-top: 16px; }}
.figure {{ overflow-x: auto; }} .figure .annotation rect.bg {{ rx: 10px; }}
.finding {{ border-left: 3px solid #646b75; margin: 10px 0; padding: 2px 12px; }}
.finding p {{ margin: 2px 0; }} .muted {{ color: #646b75; }}
.error {{ border-color: #c9302c; }} .warning {{ border-color: #e07b00; }}
</style></head><body>
<h1>epviz report</h1>
{body}
<script>{plotly}</script>
<script>
const config = {{
  displayModeBar: false, showSendToCloud: false, showTips: false, typesetMath: false,
}};
for (const element of document.querySelectorAll(".figure")) {{
  const {{ data, layout }} = JSON.parse(element.dataset.figure);
  Plotly.newPlot(element, data, {{ ...layout, dragmode: false }}, config);
}}
</script></body></html>
""")
_FINDING = Markup(
    '<div class="finding {f.severity}"><p><b>{f.severity} {f.code}</b> <span class="muted">at env '
    "step {f.env_t:,}{times}</span></p><p>{f.message}</p><p><b>Fix:</b> {f.fix}</p></div>"
)
_ASIDE = Markup('<p class="muted">{}</p>')


class Section(NamedTuple):
    """One episode of a report. `view` is by default all of it."""

    title: str
    lanes: Lanes
    findings: Sequence[Finding]
    flags: Sequence[Flag]
    view: View | None = None


def flags_of(findings: Iterable[Finding]) -> list[Flag]:
    return [
        Flag(f.agent_id, env_t, f.severity, f.code, f.message if env_t == f.env_t else "again")
        for f in findings
        for env_t in f.env_ts or (f.env_t,)
    ]


class Exported(NamedTuple):
    """What a report says at its top."""

    sentence: str
    problems: list[LoadError]
    misfit: str | None


def export(episodes: Episodes, path: Path, most: int, views: Any, progress: bool) -> Exported:
    """Checks every episode, and writes a report of the `most` worst."""
    problems, misfit = list(episodes.problems), None
    checked = with_errors = 0
    worst: list[tuple[int, int, int, Sequence[Finding], str]] = []  # A heap, the mildest on top.
    for index, outcome in enumerate(outcomes(episodes, views, progress=progress)):
        if outcome.problem is not None:
            problems.append(outcome.problem)
            continue
        if misfit is None and outcome.misfit is not None:
            misfit = misfit_text(outcome)
        checked, with_errors = checked + 1, with_errors + bool(outcome.errors)
        keep = heapq.heappush if len(worst) < most else heapq.heappushpop
        found = outcome.findings
        keep(worst, (outcome.errors, len(found), -index, found, outcome.episode_id))
    if not checked:
        raise problems[0] if problems else ValueError("There is no episode to export.")
    sections = []
    for _, _, negated, found, episode_id in sorted(worst, reverse=True):
        lanes = Lanes(episodes[-negated], Beneath(episodes.handed_on(-negated)))
        title = f"Episode {1 - negated:,} of {len(episodes):,}: {episode_id}"
        sections.append(Section(title, lanes, found, flags_of(found)))
    sentence = f"{count(checked, 'episode')} checked, {with_errors:,} with errors."
    if checked > most:
        sentence += f" The {most:,} with the most findings are shown."
    write(path, sections, [sentence, *filter(None, [misfit]), *map(str, problems[:20])])
    return Exported(sentence, problems, misfit)


def require_report_path(path: Path) -> None:
    """Raises unless `path` is fit for a report, so that a slip cannot overwrite a user's data."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"Expected a file name that ends in .html, got {path}.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no folder {path.parent}.")


def write(path: str | os.PathLike[str], sections: Iterable[Section], notes: Iterable[str]) -> None:
    from plotly.offline import get_plotlyjs

    body = [*map(Markup("<p>{}</p>").format, notes), *map(_section, sections)]
    page = _PAGE.format(width=WIDTH, body=Markup().join(body), plotly=Markup(get_plotlyjs()))
    with atomic(Path(path)) as file:
        file.write(page.encode(errors="replace"))


def _section(section: Section) -> Markup:
    lanes = section.lanes
    whole = section.view or View(lanes.start, lanes.stop)
    html, binned = _figure(section, whole.start, whole.stop, whole.agents)
    for finding in section.findings:
        times = f", {finding.count:,} times" if finding.count > 1 else ""
        html += _FINDING.format(f=finding, times=times)
    # Bins hide the single steps, so those around the first findings get figures of their own.
    places = dict.fromkeys((f.agent_id, f.env_t) for f in section.findings) if binned else {}
    for agent, env_t in list(places)[:CLOSE_UPS]:
        start = max(env_t - CLOSE_UP_STEPS // 2, lanes.start)
        agents = (agent,) if agent in lanes.names and len(lanes.names) > 8 else None
        html += Markup("<h3>Around env step {:,}</h3>").format(env_t)
        html += _figure(section, start, min(start + CLOSE_UP_STEPS, lanes.stop), agents)[0]
    html += "" if section.findings else _ASIDE.format("No findings.")
    return Markup("<h2>{}</h2>{}").format(section.title, html)


def _figure(
    section: Section, start: int, stop: int, agents: tuple[object, ...] | None
) -> tuple[Markup, bool]:
    """The figure's HTML, and whether it leaves single steps or lanes out."""
    view = View(start, stop, agents, page_size=MAX_LANES, width=WIDTH, observations=True)
    layout = lay_out(section.lanes, view)
    figure = json.dumps(figure_of(section.lanes, layout, section.flags), separators=(",", ":"))
    html = Markup('<div class="figure" data-figure="{}"></div>').format(figure)
    if layout.lane_count > MAX_LANES:
        html += _ASIDE.format(f"The first {MAX_LANES} of {layout.lane_count:,} lanes.")
    return html, layout.bin_steps > 0 or layout.lane_count > MAX_LANES
