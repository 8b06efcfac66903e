"""The Run screen, top down. A new section is a function and a line in `SECTIONS`."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from markupsafe import Markup

from epviz.debugger.session import Session
from epviz.debugger.session.run_commands import presets, side_of
from epviz.debugger.session.run_state import RunState
from epviz.drawing.run_charts import RunPlot, chart_names, plots_of
from epviz.drawing.run_series import axis_of
from epviz.drawing.traces import as_json
from epviz.report import markup, run_overview
from epviz.report.cause_map import cause_maps
from epviz.report.markup import join, muted, tag
from epviz.tables.episode_list import Filter
from epviz.wording import count, shorten

EPISODES_A_PAGE = 10
GROUPS_A_PAGE = 5


class Shown(NamedTuple):
    """A section's HTML, and as JSON the figure for each of its elements with a `data-chart`."""

    html: Markup
    figures: Mapping[str, str] = {}


def _findings(session: Session) -> Shown:
    run, facts = session.whole, session.whole.facts
    trial, group = run.filter.trial, run.filter.group
    total = len(facts.verdict(trial).members)
    shown, pages = run.pages.window("groups", total, GROUPS_A_PAGE, "kinds of finding")

    def table() -> Markup:
        groups = run_overview.findings_table(facts, trial, shown, live=True, chosen=group)
        return tag("div", "epviz-wrong", groups, pages, run_overview.evidence(facts, trial))

    return Shown(facts.memo(("findings", trial, shown, group), table))


def _charts(session: Session) -> Shown:
    run, facts, palette = session.whole, session.whole.facts, session.palette
    binning, frames, figures = run.binning, [], {}
    if not binning.lines:
        return Shown(Markup())
    for name in run.charts:
        plots = plots_of(name, facts, binning, palette, session.extras.action_names)
        for number, plot in enumerate(plots):
            key = f"{number} {name}"
            figures[key] = _json_of(run, plot)
            pointer = {"data_key": key, "data_chart": key, "data_name": name, "data_number": number}
            close = markup.link("✕", "remove_chart", name, aria_label=f"Close {plot.title}")
            frames.append(run_overview.framed(plot, tag("div", "epviz-drawn", **pointer), close))
    sides = (
        markup.button(f"by {side}", "chart_by", side, active=side == binning.by)
        for side in ("module", "agent")
    )
    names = enumerate(chart_names(facts))
    more = [(at, shorten(name, 40), False) for at, name in names if name not in run.charts]
    adder = tag("option", "", "+ chart", hidden=True, selected=True)
    head = tag(
        "div",
        "epviz-bar epviz-wrapping",
        run_overview.legend(binning, palette),
        markup.right_group(
            muted("drag to filter, click to open"),
            tag("div", "epviz-joined", sides),
            markup.select("add a chart", more, "add_chart", first=adder),
        ),
    )
    return Shown(join(head, tag("div", "epviz-charts", frames)), figures)


def _json_of(run: RunState, plot: RunPlot) -> str:
    return run.facts.memo(("json", id(plot)), lambda: as_json(plot.figure))


def band_of(run: RunState) -> list[float] | None:
    """The part of the charts' axis that `where` leaves, if it speaks of that."""
    axis, xs = axis_of(run.facts)
    if not re.search(rf"\b{axis}\b", run.filter.where):
        return None
    xs = xs[run.listed.kept]
    xs = xs[xs == xs]
    return [float(xs.min()) - 0.5, float(xs.max()) + 0.5] if len(xs) else None


def _episodes(session: Session) -> Shown:
    run, facts = session.whole, session.whole.facts
    if not len(facts.episodes):
        return Shown(Markup())
    order = run.listed.order.positions
    shown, pages = run.pages.window("episodes", len(order), EPISODES_A_PAGE, "episodes")
    rows = order[shown.start : shown.stop]
    here = session.state.episode_id if session.has_opened else None
    table = run_overview.episode_table(facts, rows, run.sort, run.charts, live=True, here=here)
    refusal = run.refusal or str(run.listed.error or "")
    meanings = (f"{n}: {p.meaning}" for n, p in presets(run).items() if p.sort == run.sort)
    return Shown(
        join(
            tag("div", "epviz-bar epviz-wrapping", _where(run, refusal), _count(run), _sorts(run)),
            markup.error_line(refusal) * bool(refusal),
            table if len(rows) else markup.aside(_nothing(run)),
            tag("div", "epviz-bar", pages, tag("div", "epviz-right epviz-muted", meanings)),
        )
    )


def _nothing(run: RunState) -> str:
    return "No episode matches." if run.facts.is_complete else "No episode checked so far matches."


def _where(run: RunState, refusal: str) -> Markup:
    axis = axis_of(run.facts)[0]
    box = {"name": "where", "value": run.typed, "placeholder": f"{axis} >= 10 and errors > 0"}
    plain = {"autocomplete": "off", "spellcheck": "false", "aria_invalid": bool(refusal) and "true"}
    hint = "A condition on the columns of epviz.table (Enter). The ? has examples."
    clear = markup.link("clear", "where", {"where": ""}) * bool(run.typed or run.filter.where)
    field = markup.field("where", title=hint, **box, **plain)
    return tag("form", "epviz-where", field, clear, draft=("type_where",), submit=("where",))


def _count(run: RunState) -> Markup:
    facts, group = run.facts, run.filter.group
    text = count(len(facts.episodes), "episode")
    if run.filter != Filter():
        text = f"{len(run.listed.order):,} of {facts.checked:,}"
        text += " checked so far" * (not facts.is_complete)
    chip = group and markup.button(f"{group[0]} ✕", "only", None, active=True, title="List all")
    return tag("div", "epviz-group epviz-count", muted(text), chip)


def _sorts(run: RunState) -> Markup:
    buttons = [
        markup.button(name, "preset", name, active=sort == run.sort, title=f"List {meaning}")
        for name, (sort, meaning) in presets(run).items()
    ]
    columns, side = ["total_reward", *run.facts.sides], side_of(run)
    names = ["in total", *(f"for {shorten(s.removeprefix('return/'), 20)}" for s in columns[1:])]
    whose = markup.choice("whose return", names, columns.index(side), "choose_side")
    whose *= bool(run.facts.sides)
    return markup.right_group(buttons[:2], whose, buttons[2:])


def _causes(session: Session) -> Shown:
    facts, trial = session.whole.facts, session.whole.filter.trial
    return Shown(facts.memo(("causes", trial), lambda: cause_maps(facts, trial)))


SECTIONS: dict[str, Callable[[Session], Shown]] = {
    "The findings": _findings,
    "The charts": _charts,
    "The list of episodes": _episodes,
    "The map of cause and effect": _causes,
}


def run_screen(session: Session) -> Shown:
    """A section that fails leaves the others standing."""
    parts = []
    for name, section in SECTIONS.items():
        try:
            parts.append(section(session))
        except Exception as error:
            parts.append(Shown(markup.failure(f"{name} could not be shown", error)))
    named = zip(SECTIONS, parts, strict=True)
    html = join(tag("section", "", part.html, data_key=name) for name, part in named)
    return Shown(html, {key: figure for part in parts for key, figure in part.figures.items()})
