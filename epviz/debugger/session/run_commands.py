"""The commands of the Run screen."""

from __future__ import annotations

import re
from typing import NamedTuple

from epviz.debugger.session import Command, Session
from epviz.debugger.session.run_state import RunState
from epviz.drawing.run_charts import agent_at, chart_names, plots_of
from epviz.expressions import ExpressionError
from epviz.io.errors import LoadError
from epviz.tables.episode_list import NUMBER, ODDNESS, RECENCY, Sort, telling_return

MAX_CHARTS = 10
_MOST_FIRST = "findings", "frames"
_DRAGGED = re.compile(rf"\s*-?\d+ <= (?:iteration|{NUMBER}) <= -?\d+\s*(?:and (.*))?", re.DOTALL)


class Preset(NamedTuple):
    sort: Sort
    meaning: str


def side_of(run: RunState) -> str:
    return run.side if run.side in ("total_reward", *run.facts.sides) else telling_return(run.facts)


def presets(run: RunState) -> dict[str, Preset]:
    side = side_of(run)
    what = f"return of {side.removeprefix('return/')}" if side in run.facts.sides else "return"
    what = "total return" if run.facts.sides and side == "total_reward" else what
    odd = "the furthest from the run's mean first, in length, a return or its ending"
    return {
        "worst": Preset(Sort(side), f"the lowest {what} first"),
        "best": Preset(Sort(side, True), f"the highest {what} first"),
        "oddest": Preset(Sort(ODDNESS, True), odd),
        "latest": Preset(Sort(RECENCY, True), "the last to begin first"),
    }


# The list


def type_where(session: Session, fields: dict[str, str]) -> None:
    session.whole.typed = fields["where"]


def where(session: Session, fields: dict[str, str]) -> None:
    """A bad one stays in its box, with the reason beneath, and the list stays as it was."""
    run = session.whole
    try:
        run.choose(where=fields["where"].strip())
    except ExpressionError as error:
        run.typed, run.refusal = fields["where"], str(error)


def only(session: Session, key: list[str] | None) -> None:
    """The episodes of a group of findings. A second time, all again."""
    run, group = session.whole, None if key is None else tuple(key)
    run.choose(group=None if group == run.filter.group else group)


def choose_trial(session: Session, number: int) -> None:
    session.whole.choose(trial=[None, *session.whole.facts.trials][number])


def sort_by(session: Session, column: str) -> None:
    run = session.whole
    descending = not run.sort.descending if run.sort.column == column else column in _MOST_FIRST
    run.sort_by(Sort(column, descending))


def preset(session: Session, name: str) -> None:
    run = session.whole
    sort = presets(run)[name].sort
    run.side = side_of(run) if sort.column == side_of(run) else run.side  # The run may grow.
    run.sort_by(Sort() if run.sort == sort else sort)


def choose_side(session: Session, number: int) -> None:
    run, before = session.whole, side_of(session.whole)
    run.side = ["total_reward", *run.facts.sides][number]
    if run.sort.column == before:
        run.sort_by(run.sort._replace(column=run.side))


# Ways to an episode


def open_id(session: Session, id_: str) -> None:
    if id_ != session.state.episode_id:
        session.state.open(id_)
    session.on_run = False


def show_group(session: Session, key: list[str], filmed: bool = False) -> None:
    """Goes to the step that the group's message speaks of, or if that is gone, to one like it."""
    run, first_error = session.whole, None
    for id_, finding in run.facts.instances(tuple(key), run.filter.trial):
        if filmed and id_ not in run.facts.filmed:
            continue
        try:
            open_id(session, id_)
        except LoadError as error:
            first_error = first_error or error
            continue
        session.diagnosis.update(session.state, asked=True)
        session.state.jump(finding.agent_id, finding.env_t)
        session.open_panel("Findings")
        if first_error is not None:
            session.notice = f"This is another episode with that finding. {first_error}"
        elif finding._episodes:  # The panel has only what the episode shows by itself.
            session.notice = f"This is an example of {finding.code}. {finding.message}"
        return
    if first_error is not None:
        raise first_error


def click_chart(session: Session, name: str, number: int, x: float, y: float) -> None:
    run, facts = session.whole, session.whole.facts
    plot = plots_of(name, facts, run.binning, session.palette)[number]
    row = agent_at(plot, run.binning, x, y, run.listed.kept[facts.owners])
    if row is not None:
        open_id(session, facts.episodes.ids[facts.owners[row]])


# The charts


def drag_chart(session: Session, x0: float, x1: float) -> None:
    """It takes the place of an earlier drag, and keeps the rest of `where`."""
    run, binning = session.whole, session.whole.binning
    start, stop = sorted(min(max(round(x), binning.first), binning.last) for x in (x0, x1))
    earlier = _DRAGGED.fullmatch(run.filter.where)
    rest = (earlier[1] or "" if earlier else run.filter.where).strip()
    if re.search(r"\bor\b", re.sub(r"\([^()]*\)", "", rest)):
        rest = f"({rest})"
    run.choose(where=f"{start} <= {binning.axis} <= {stop}" + f" and {rest}" * bool(rest))


def chart_by(session: Session, side: str) -> None:
    session.whole.by = side


def add_chart(session: Session, number: int) -> None:
    run = session.whole
    drawn = (plots_of(name, run.facts, run.binning, session.palette) for name in run.charts)
    if sum(map(bool, drawn)) >= MAX_CHARTS:
        raise ValueError(f"There is room for {MAX_CHARTS} charts. Close one first.")
    run.charts = list(dict.fromkeys([*run.charts, chart_names(run.facts)[number]]))


def remove_chart(session: Session, name: str) -> None:
    session.whole.charts = [other for other in session.whole.charts if other != name]


_ALL: tuple[Command, ...] = (
    *(type_where, where, only, choose_trial, sort_by, preset, choose_side),
    *(open_id, show_group, click_chart, drag_chart, chart_by, add_chart, remove_chart),
)
RUN_COMMANDS = {command.__name__: command for command in _ALL}
