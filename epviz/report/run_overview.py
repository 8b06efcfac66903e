"""A run's findings, charts and list in HTML, for the Run screen and for the head of a report.

Where `live` is true, the parts have the debugger's controls.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from importlib.resources import files

import numpy as np
from markupsafe import Markup

from epviz.checks.summary import Group, Outcome, lost_in_words
from epviz.drawing.action_names import ActionNames
from epviz.drawing.briefs import number
from epviz.drawing.run_charts import CHARTS, RunPlot, plots_of
from epviz.drawing.run_series import Binning, binning_of
from epviz.drawing.run_traces import DASHES
from epviz.drawing.theme import LIGHT, Palette
from epviz.drawing.traces import as_json
from epviz.io.formats.capture.folders import is_rotation
from epviz.report import markup
from epviz.report.markup import Content, join, muted, tag
from epviz.tables.episode_list import NUMBER, Sort, telling_return
from epviz.tables.frames import FRAMES
from epviz.tables.tally import GroupKey, Positions, RunFacts, key_of
from epviz.wording import count, shorten

RUN_CSS = files(__package__).joinpath("run.css").read_text(encoding="utf-8")
MAX_SIDES_LISTED = 6
SIGNS = {"error": "!", "warning": "?", "info": "i"}
_LINE_SIGNS = dict(zip(DASHES, ("━━", "╍╍", "┅┅", "━╸"), strict=True))


def short_id(id_: str) -> str:
    return id_[:6] if len(id_) == 32 else shorten(id_, 20)


def size_in_words(run: RunFacts) -> str:
    def words() -> str:
        parts, iterations = [count(len(run.episodes), "episode")], run.table["iteration"].dropna()
        if run.is_complete and run.checked:
            parts.append(count(run.verdicts[None].summary.env_steps, "env step"))
            first, last = (iterations.min(), iterations.max()) if len(iterations) else (0, 0)
            parts += [f"iterations {first:,} to {last:,}"] * bool(first < last)
            parts += [count(len(run.trials), "trial")] * (len(run.trials) > 1)
        return " · ".join(parts)

    return run.memo("size", words)


def scope_in_words(run: RunFacts, trial: str | None) -> str:
    """The episodes that the findings rest on."""
    episodes = count(run.verdict(trial).summary.episodes, "episode")
    of_trial = f" of trial {trial}" * (trial in run.trials)
    return episodes + of_trial if run.is_complete else f"the {episodes}{of_trial} checked so far"


def share(part: int, whole: int) -> str:
    """It never rounds to none or to all."""
    percent = 100 * part / whole
    return "<1%" if 0 < percent < 1 else ">99%" if 99 < percent < 100 else f"{percent:.0f}%"


def findings_table(
    run: RunFacts,
    trial: str | None = None,
    shown: range | None = None,
    live: bool = False,
    chosen: GroupKey | None = None,
) -> Markup:
    """The groups, or those `shown`, in a table."""
    verdict, scope = run.verdict(trial), scope_in_words(run, trial)
    summary = verdict.summary
    if not (groups := summary.groups()):
        is_partial = summary.coverage.limits or summary.exit_status or run.episodes.problems
        if not summary.episodes:
            is_over = summary.skipped and run.is_complete
            said = "No episode could be checked." if is_over else "No episode has been checked yet."
            return markup.paragraph(said)
        if is_partial or not run.is_complete:
            return markup.paragraph(f"There is no finding in {scope}, as far as they were seen.")
        return markup.paragraph(markup.good(f"✓ Nothing is wrong in what was seen of {scope}."))
    heads = [tag("th", "epviz-figure", name) for name in ("episodes", "reward lost", "first seen")]
    checked = f"{scope} checked" if run.is_complete else scope.removeprefix("the ")
    head = tag("tr", "", tag("th", "", "What is wrong ", muted(f"· {checked}")), heads, tag("th"))
    picked = groups if shown is None else groups[shown.start : shown.stop]
    rows = (_group_row(run, trial, group, live, key_of(group) == chosen) for group in picked)
    return tag("table", "epviz-run-table epviz-groups", head, rows)


def _group_row(
    run: RunFacts, trial: str | None, group: Group, live: bool, is_chosen: bool
) -> Markup:
    first, key, verdict = group.first, key_of(group), run.verdict(trial)
    members, total = verdict.members[key], verdict.summary.episodes
    text = f"{group.episodes:,} ({share(group.episodes, total)})" if group.episodes else "the run"
    touched: Content = text
    if live and group.episodes and not group.is_run_wide:
        touched = markup.link(text, "only", key, active=is_chosen, title="List only these")
    since = f"episode {members[0] + 1:,}" if len(members) else ""
    if group.first_iteration is not None:
        since = f"iteration {group.first_iteration:,}"
    whose = ", ".join(shorten(str(agent), 20) for agent in group.agents) + ", …" * group.more_agents
    what = tag("td", "", _code(first.severity, first.code), " ", muted(whose))
    show = markup.link("show", "show_group", key, title="Go to the step") * bool(live and since)
    if show and group.examples[0][0] not in run.filmed and run.filmed_instance(key, trial):
        hint = "Go to the same finding in an episode that has frames"
        show = join(
            show, muted(" · "), markup.link("with frames", "show_group", key, True, title=hint)
        )
    cells = touched, lost_in_words(group.lost_gains, group.lost_penalties), since, show
    example = muted(f"In {short_id(group.examples[0][0])}, for one: ") * (group.episodes > 1)
    example = muted("Across the run: ") if group.is_run_wide else example
    is_open = not live or first.severity == "error"
    fix = markup.fold(f"fix {key}", "Fix", markup.prose(first.fix), opened=is_open)
    return join(
        tag("tr", "epviz-headline", what, (tag("td", "epviz-figure", cell) for cell in cells)),
        tag("tr", "", tag("td", "", markup.paragraph(example, first.message), fix, colspan=5)),
    )


def _code(severity: str, code: str) -> Markup:
    return tag("span", f"epviz-code epviz-is-{severity}", f"{SIGNS[severity]} {code}")


def evidence(run: RunFacts, trial: str | None = None) -> Markup:
    """What was seen, what was not, and what could not be checked."""
    summary, _, problems = verdict = run.verdict(trial)
    report, coverage = run.memo(("report", id(summary)), summary.to_dict), summary.coverage
    troubles = [report["failure"]]
    if problems:
        first = f"{problems[0].path}: {problems[0].cause}"
        troubles.append(f"{count(len(problems), 'episode')} could not be checked. {first}")
    ticks = [join(markup.good(f"✓ {stage}"), " ") for stage in coverage.seen]
    rest = " ".join([coverage.unseen, *coverage.limits])
    seen = tag("p", "epviz-seen", muted("Seen: ") * bool(ticks), ticks, muted(rest))
    gone = markup.aside(f"Rotated away before the check: {count(verdict.rotated, 'episode')}.")
    errors = map(markup.error_line, filter(None, troubles))
    return join(seen * bool(summary.episodes), gone * bool(verdict.rotated), errors)


def legend(binning: Binning, palette: Palette) -> Markup:
    lines = [
        _keyed(_LINE_SIGNS[DASHES[line.side % len(DASHES)]], line.name, palette.series[at])
        for at, line in enumerate(binning.lines)
    ]
    evaluation = tag("span", "", "◇ evaluation") * binning.has_evaluation
    return tag("div", "epviz-keys", lines, evaluation, muted(" · ".join(binning.remarks)))


def _keyed(sign: str, name: str, colour: str) -> Markup:
    return tag("span", "", tag("span", "", sign, style=f"color:{colour}"), " ", name)


def framed(plot: RunPlot, drawing: Markup, control: Content = None) -> Markup:
    """A plot with its title and its own legend."""
    title = tag("b", "", plot.title, title=f"{plot.title}. {plot.hint}.")
    keys = [_keyed("■", name, colour) for name, colour in plot.legend]
    under = tag("div", "epviz-keys", keys, muted(plot.remark) * bool(plot.remark))
    head = tag("div", "epviz-chart-head", title, control)
    return tag("div", "epviz-chart", head, drawing, under, data_key=plot.title)


def report_charts(
    run: RunFacts, charts: Iterable[str], by: str | None, trial: str | None, names: ActionNames
) -> Markup:
    binning = binning_of(run, by, trial)
    plots = (plot for name in charts for plot in plots_of(name, run, binning, LIGHT, names))
    frames = (framed(p, tag("div", "figure", data_figure=as_json(p.figure))) for p in plots)
    by_side = muted(f"By {binning.by}:")
    return join(markup.bar(by_side, legend(binning, LIGHT)), tag("div", "epviz-charts", frames))


def listed_columns(run: RunFacts, more: Iterable[str] = ()) -> dict[str, str]:
    """The list's columns, with their heads. Those that say nothing in this run are left out."""
    has_iterations = run.memo("has iterations", lambda: bool(run.table["iteration"].notna().any()))
    columns = {NUMBER: "episode"}
    columns |= {"trial": "trial"} if len(run.trials) > 1 else {}
    columns |= {"iteration": "iteration"} if has_iterations else {}
    columns |= {"length": "length"}
    columns |= {FRAMES: FRAMES} if FRAMES in run.table else {}
    columns |= {side: side.removeprefix("return/") for side in run.sides[:MAX_SIDES_LISTED]}
    if telling_return(run) == "total_reward" or len(run.sides) > MAX_SIDES_LISTED:
        columns["total_reward"] = "total" if run.sides else "return"
    last = {"ending": "ending", "findings": "findings"}
    taken = {*columns, *last, *CHARTS}
    return columns | {name: name for name in more if name in run.table and name not in taken} | last


def episode_table(
    run: RunFacts,
    rows: Positions,
    sort: Sort,
    more: Sequence[str] = (),
    live: bool = False,
    here: str | None = None,
) -> Markup:
    """The episodes at `rows`. The one whose id is `here` is marked."""
    columns = listed_columns(run, more)
    kinds = {n: "epviz-figure" * (n != NUMBER and _is_numeric(run, n)) for n in columns}
    heads = []
    for name, text in columns.items():
        arrow = (" ▾" if sort.descending else " ▴") * (name == sort.column)
        label, hint = shorten(text, 24) + arrow, f"Sort by {name}"
        head = markup.link(label, "sort_by", name, title=hint) if live else label
        heads.append(tag("th", kinds[name], head))
    cells = [_cells(run, name, rows, live) for name in columns]
    lines = []
    for at, row in zip(rows.tolist(), zip(*cells, strict=True), strict=True):
        id_ = run.episodes.ids[at]
        tds = (tag("td", kind, cell) for kind, cell in zip(kinds.values(), row, strict=True))
        do = ("open_id", id_) if live else None
        lines.append(tag("tr", "epviz-here" * (id_ == here), tds, do=do))
    table = tag("table", "epviz-run-table epviz-episodes", tag("tr", "", heads), lines)
    return tag("div", "epviz-scroll", table)


def _is_numeric(run: RunFacts, name: str) -> bool:
    return run.memo(("is numeric", name), lambda: run.table[name].dtype.kind in "iuf")


def _cells(run: RunFacts, name: str, rows: Positions, live: bool) -> list[Content]:
    if name == NUMBER:
        marks = (run.numbers("evaluation")[rows] == 1).tolist()
        return [_name(run, at, live, mark) for at, mark in zip(rows.tolist(), marks, strict=True)]
    if _is_numeric(run, name):
        signed = name == "total_reward" or name in run.sides
        return [
            number(value, signed) * (not np.isnan(value) or (signed and run.is_nan(name, at)))
            for at, value in zip(rows.tolist(), run.numbers(name)[rows].tolist(), strict=True)
        ]
    texts = run.table[name].array.take(rows).to_numpy(object, na_value=None).tolist()
    if name == "ending":  # Else a part's length and return would pass for the episode's.
        starts = (_about_start(run.outcomes[at]) for at in rows)
        return list(zip(texts, starts, strict=True))
    if name != "findings":
        return [None if text is None else shorten(str(text), 28) for text in texts]
    severities = {g.first.code: g.first.severity for g in run.verdicts[None].summary.groups()[::-1]}
    errors, warnings = (run.numbers(column)[rows] for column in ("errors", "warnings"))
    cells: list[Content] = []
    for at, text, has_errors, has_warnings in zip(rows, texts, errors, warnings, strict=True):
        if text is None:
            cells.append(_why_unchecked(run.outcomes[at]))
            continue
        worst = "error" if has_errors else "warning" if has_warnings else "info"
        ranks = list(SIGNS).index  # A code is no worse here than the episode's worst finding.
        cells.append([(_code(max(severities[c], worst, key=ranks), c), " ") for c in text.split()])
    return cells


def _about_start(outcome: Outcome | None) -> Markup:
    if outcome is None or not outcome.coverage.may_lack_start:
        return Markup()
    return muted(", start missing" if outcome.coverage.lacks_start else ", start not seen")


def _why_unchecked(outcome: Outcome | None) -> Markup:
    if outcome is None:
        return muted("not checked yet")
    return muted("rotated away") if is_rotation(outcome.problem) else markup.bad("unreadable")


def _name(run: RunFacts, at: int, live: bool, is_evaluation: bool) -> Content:
    id_ = run.episodes.ids[at]
    name = markup.link(short_id(id_), "open_id", id_, title=id_) if live else shorten(id_, 40)
    return (
        tag("span", "epviz-number", f"{at + 1:,}"),
        " ",
        name,
        muted(" ◇", title="evaluation") * is_evaluation,
    )
