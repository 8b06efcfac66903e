"""One HTML file with a run's overview and timelines, which opens offline and asks for nothing."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from markupsafe import Markup

from epviz.checks.examiner import Examiner
from epviz.checks.scan import outcomes
from epviz.checks.summary import misfit_text, run_wide_in_words
from epviz.drawing.lanes import Beneath, Lanes, flags_of
from epviz.drawing.layout import View
from epviz.drawing.learnt import Learnt
from epviz.drawing.run_charts import CHARTS
from epviz.drawing.signals import Extras
from epviz.io.disk import atomic
from epviz.io.errors import LoadError
from epviz.io.formats.capture.folders import is_rotation
from epviz.report.cause_map import cause_maps
from epviz.report.episode_section import WIDTH, Section, section_html
from epviz.report.frame_html import Strips
from epviz.report.markup import join, paragraph, tag
from epviz.report.run_overview import (
    RUN_CSS,
    episode_table,
    evidence,
    findings_table,
    report_charts,
)
from epviz.sources import Episodes
from epviz.tables.episode_list import Filter, Sort, kept_by, ranked
from epviz.tables.tally import RunFacts, Tally
from epviz.wording import count

WORST = 10
FILMED = 3
"""How many more episodes may be shown, for findings of which the worst have no frames."""
_WORST_FIRST = Sort("findings", True)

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
.figure, .epviz-scroll {{ overflow-x: auto; }} .figure .annotation rect.bg {{ rx: 10px; }}
.finding {{ border-left: 3px solid #646b75; margin: 10px 0; padding: 2px 12px; }}
.finding p {{ margin: 2px 0; }}
.error {{ border-color: #c9302c; }} .warning {{ border-color: #e07b00; }}
body {{ container: epviz / inline-size; --ep-page: #fff; }}
body {{ --ep-line: #c9cdd3; --ep-faint: #e6e8eb; --ep-muted: #646b75; }}
body {{ --ep-red: #c9302c; --ep-amber: #8a4b00; }} .epviz-error {{ color: #c9302c; }}
.epviz-muted {{ color: #646b75; }} .epviz-good {{ color: #12805c; }}
.epviz-row {{ display: flex; gap: 14px; }} .epviz-chart .figure {{ overflow: visible; }}
{run_css}
</style></head><body>
<h1>epviz report</h1>
{body}
<script>{plotly}</script>
<script>
const config = {{
  displayModeBar: false, showSendToCloud: false, showTips: false, typesetMath: false,
}};
function fit(element) {{
  const room = element.clientWidth;
  const {{ figure, narrow }} = element.dataset;
  const {{ data, layout }} = JSON.parse(narrow && room < {width} ? narrow : figure);
  const width = Math.max(room, layout.width ?? 0);
  if (width === element.layout?.width) return;
  Plotly.react(element, data, {{ ...layout, width, dragmode: false }}, config);
}}
const fitAll = () => document.querySelectorAll(".figure").forEach(fit);
fitAll();
// It also fires when the drawn figures have brought a scroll bar.
let timer;
new ResizeObserver(() => {{
  clearTimeout(timer);
  timer = setTimeout(fitAll, 100);
}}).observe(document.body);
</script></body></html>
""")


class Exported(NamedTuple):
    """What a report says at its top."""

    sentence: str
    problems: list[LoadError]
    misfit: str | None


def export(episodes: Episodes, path: Path, most: int, views: Any, progress: bool) -> Exported:
    """Checks every episode, and writes the run's overview and the `most` worst."""
    tally = Tally()
    for outcome in outcomes(episodes, Examiner(views, digests=True), progress=progress):
        tally.add(outcome)
    return write_run(path, tally.facts(episodes), most=most)


def write_run(
    path: Path,
    run: RunFacts,
    chosen: Filter = Filter(),  # noqa: B008
    charts: Iterable[str] = CHARTS,
    by: str | None = None,
    most: int = WORST,
    also: Sequence[Section] = (),
    extras: Extras = Extras(),  # noqa: B008
) -> Exported:
    """The overview, and then the worst of the `chosen` episodes and those that come `also`."""
    episodes, known = run.episodes, [outcome for outcome in run.outcomes if outcome is not None]
    problems = [*episodes.problems, *run.verdict(None).problems]
    if not (checked := [outcome for outcome in known if outcome.problem is None]):
        if not run.is_complete:
            raise ValueError("No episode has been checked yet, so there is nothing to export.")
        why = " All were rotated away." if known else episodes.why_empty()
        empty = ValueError(f"There is no episode to export.{why}")
        raise problems[0] if problems else empty
    listed = {
        at: outcome
        for at in np.flatnonzero(kept_by(run, chosen)).tolist()
        if (outcome := run.outcomes[at]) is not None and outcome.problem is None
    }
    worst: list[int] = []
    filmed: list[int] = []
    sections = {}
    seen: set[str] = set()  # The codes of the findings that are shown with frames.
    for at in filter(listed.__contains__, ranked(run, _WORST_FIRST).tolist()):
        found, is_filmed = listed[at].findings, listed[at].episode_id in run.filmed
        codes = {finding.code for finding in found if is_filmed}
        if len(worst) == most and (codes <= seen or len(filmed) == min(most, FILMED)):
            continue
        try:
            record = episodes.record(at)
        except LoadError as error:  # Its files have gone since, so the next takes its place.
            problems += [] if is_rotation(error) else [error]
            continue
        (worst if len(worst) < most else filmed).append(at)
        seen |= codes
        lanes = Lanes(record.own, Beneath.of(record), [Learnt(record)])
        title = f"Episode {at + 1:,} of {len(episodes):,}: {episodes.ids[at]}"
        view = View(lanes.start, lanes.stop, extras=extras)
        sections[title] = Section(title, lanes, found, listed[at].coverage, flags_of(found), view)
    sections |= {section.title: section for section in also}
    with_errors = sum(bool(outcome.errors) for outcome in checked)
    sentence = f"{count(len(checked), 'episode')} checked, {with_errors:,} with errors."
    groups = run.verdict(None).summary.groups()
    sentence += run_wide_in_words(group.first.severity for group in groups if group.is_run_wide)
    if not run.is_complete:
        sentence += f" The other {len(episodes) - run.checked:,} had not been checked yet."
    if chosen != Filter():
        sentence += f" The list has the {len(listed):,} with {_in_words(chosen)}."
    if len(listed) > len(worst):
        is_ranked = any(listed[at].findings for at in worst)
        which = f"{len(worst):,} with the most findings" if is_ranked else f"first {len(worst):,}"
        more = f", and {len(filmed):,} more with frames of a finding" * bool(filmed)
        sentence += f" The {which} are shown{more}."
    stops = list(map(str, episodes.stops))
    sentence += " The capture does not hold the whole run." * bool(stops)
    misfit = next((misfit_text(one) for one in checked if one.misfit is not None), None)
    notes = [f"Source: {episodes.name}.", sentence, *stops[:20], *map(str, problems[:20])]
    notes += map(str, episodes.notes[:20])
    head = join(findings_table(run, chosen.trial), evidence(run, chosen.trial))
    overview = tag("div", "epviz-wrong", head)
    if len(episodes) > 1:
        table = episode_table(run, np.array(worst + filmed, np.intp), _WORST_FIRST)
        overview += report_charts(run, charts, by, chosen.trial, extras.action_names) + table
    overview += cause_maps(run, chosen.trial)
    write(path, sections.values(), notes, overview)
    return Exported(sentence, problems, misfit)


def _in_words(chosen: Filter) -> str:
    where, trial, group = chosen
    parts = [where, trial and f"trial {trial}", f"the finding {group[0]}" if group else ""]
    return ", and ".join(filter(None, parts))


def require_report_path(path: Path) -> None:
    """Raises unless `path` is fit for a report, so that a slip cannot overwrite a user's data."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"Expected a file name that ends in .html, got {path}.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no folder {path.parent}.")


def write(
    path: str | os.PathLike[str], sections: Iterable[Section], notes: Iterable[str], head: str = ""
) -> None:
    from plotly.offline import get_plotlyjs

    strips = Strips()
    body = [*map(paragraph, notes), head]
    body += (section_html(section, strips) for section in sections)
    ours = {"plotly": Markup(get_plotlyjs()), "run_css": Markup(RUN_CSS)}
    page = _PAGE.format(width=WIDTH, body=join(body), **ours)
    with atomic(Path(path)) as file:
        file.write(page.encode(errors="replace"))
