"""What a session looks like. Drawing it changes nothing."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from importlib.resources import files
from typing import Any, NamedTuple

from markupsafe import Markup

from epviz.debugger.html import toolbar
from epviz.debugger.html.frame_pane import frame_pane
from epviz.debugger.html.run_sections import band_of, run_screen
from epviz.debugger.panels import PANELS
from epviz.debugger.session import Session, Sheet
from epviz.debugger.session.commands import COMMANDS
from epviz.debugger.session.diagnosis import Diagnosis
from epviz.debugger.session.models import Models
from epviz.debugger.session.run_state import RunState
from epviz.drawing import overview
from epviz.drawing.action_names import ActionNames
from epviz.drawing.figure import figure_of
from epviz.drawing.overlay import overlay_of
from epviz.drawing.traces import as_json
from epviz.report import markup
from epviz.report.markup import join, tag
from epviz.report.run_overview import size_in_words
from epviz.report.stills import run_still, still

STILL_LANES = 12


class Screen(NamedTuple):
    """The parts of the page, top down. Each travels only when it has changed.

    So a step of the cursor sends no figure, and a move of the window no overview.
    """

    toolbar: str = ""
    navigation: str = ""
    controls: str = ""  # Those of a live env.
    notice: str = ""
    sections: str = ""  # The Run screen. The parts from `overview` on are the Episode screen.
    charts: dict[str, str] | None = None  # Its figures, as JSON.
    band: list[float] | None = None  # What `where` leaves of their axis.
    overview: dict[str, Any] | None = None
    window: list[int] | None = None  # On the overview strip, which is hidden without one.
    figure: str = ""  # As JSON.
    overlay: list[dict[str, Any]] | None = None  # The cursor and the selection.
    frame: str = ""
    tabs: str = ""
    panel: str = ""
    playing: bool = False


def static(name: str) -> str:
    return files(__package__).joinpath("static", name).read_text(encoding="utf-8")


def open_session(
    source: Any,
    models: Models | None = None,
    other: Any = None,
    follow: bool = False,
    **tolerance: float,
) -> Session:
    models = models or Models()
    return Session(source, other, COMMANDS, PANELS, models, Diagnosis(models, **tolerance), follow)


def screen_of(session: Session) -> Screen:
    if session.on_run:
        html, figures = run_screen(session)
        head = toolbar.toolbar(session), "", "", _notice(session)
        return Screen(*head, html, dict(figures), band_of(session.whole))
    sheet = session.memo("sheet", session.panel_inputs, lambda: _sheet(session))
    notice = _notice(session)
    try:
        screen = _timeline(session, sheet)
    except Exception as error:  # Odd data must not take the controls and the panels down.
        screen, notice = Screen(), notice + markup.failure("The timeline could not be drawn", error)
    return screen._replace(
        toolbar=toolbar.toolbar(session),
        notice=notice,
        frame=frame_pane(session),
        tabs=_tabs(session),
        panel=tag("div", "epviz-panel", sheet.html, role="tabpanel", data_key=session.panel.title),
        playing=session.playing,
    )


def _timeline(session: Session, sheet: Sheet) -> Screen:
    state, layout, flags = session.state, session.layout, session.diagnosis.flags
    lanes, view = state.lanes, state.view
    lane, env_t = state.cursor or (None, 0)
    return Screen(
        navigation=toolbar.navigation(session),
        # This also indexes every lane's rewards, so that no later window has to.
        overview=session.memo("strip", flags, session.overview.drawing),
        window=[view.start, view.stop] if overview.is_needed(lanes, layout) else None,
        figure=session.memo(
            "figure", (view, flags), lambda: as_json(figure_of(lanes, layout, flags))
        ),
        overlay=overlay_of(
            layout, lane, env_t, state.selection, sheet.lit, lanes.beneath.is_another
        ),
    )


def _sheet(session: Session) -> Sheet:
    try:
        shown = session.panel.render(session)
    except Exception as error:
        shown = markup.failure(f"The {session.panel.title} panel could not be shown", error)
    return shown if isinstance(shown, Sheet) else Sheet(shown)


def _tabs(session: Session) -> Markup:
    tabs = []
    for panel in session.panels:
        if label := panel.title if panel.label is None else panel.label(session):
            state = {"role": "tab", "aria_selected": str(panel is session.panel).lower()}
            tabs.append(tag("button", "epviz-tab", label, do=("tab", panel.title), **state))
    return tag("div", "epviz-tabs", tabs, role="tablist")


def _notice(session: Session) -> Markup:
    notice, shown = session.notice, Markup()
    if isinstance(notice, str):
        shown = tag("div", "epviz-note", notice, role="status")
    elif isinstance(notice, ValueError):
        shown = markup.error_line(str(notice))
    elif notice is not None:
        shown = markup.failure("That failed", notice)
    help_ = "run-help.html" if session.on_run else "help.html"
    return join(Markup(static(help_)) if session.popup == "help" else None, shown)


def still_of(session: Session) -> dict[str, str]:
    """The notebook output that stands in for the debugger when no kernel runs."""
    if session.on_run:
        return _still_of_run(session.whole, session.extras.action_names)
    state = session.state

    def draw() -> dict[str, str]:
        view = replace(state.view, page=0, page_size=STILL_LANES)
        caption = f"{state.title}. Run the cell for the live debugger."
        picture = still(state.lanes, view, caption, session.diagnosis.flags)
        return {"text/html": str(tag("div", "epviz-still", picture)), "text/plain": state.title}

    # It does not follow each move.
    return session.memo("still", (session.diagnosis.flags, session.extras), draw)


def _still_of_run(run: RunState, names: ActionNames) -> dict[str, str]:
    facts, chosen = run.facts, (run.filter.trial, run.by, tuple(run.charts), names)

    def draw() -> dict[str, str]:
        title = f"{facts.episodes.name}: {size_in_words(facts)}"
        caption = f"{title}. Run the cell for the live debugger."
        picture = partial(run_still, facts, caption, *chosen)
        html = tag("div", "epviz-still", markup.guarded("The run", picture))
        return {"text/html": str(html), "text/plain": title}

    return facts.memo(("still", chosen), draw)
