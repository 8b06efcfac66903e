"""What the panels add for a live env: the step that is to come, and the user's own moves."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from markupsafe import Markup

from epviz.debugger.html import trees
from epviz.debugger.panels import (
    PANELS,
    code_panel,
    input_panel,
    input_tables,
    policy_panel,
    step_panel,
)
from epviz.debugger.session import Panel, Sheet
from epviz.debugger.session.live_session import LiveSession
from epviz.engine.values import leaves_of
from epviz.live.game import Turn
from epviz.report import markup
from epviz.report.markup import bold, muted

_Shown = Markup | Sheet


def _coming(session: LiveSession) -> Turn | None:
    """The turn at the cursor, if its action is yet to be played."""
    live, cursor = session.live, session.state.cursor
    if cursor is None or live.is_beneath or not live.is_live:
        return None
    return session.turns.get(cursor.lane.agent) if cursor.env_t == session.game.env_t else None


def _above(head: Markup, shown: _Shown) -> _Shown:
    return shown._replace(html=head + shown.html) if isinstance(shown, Sheet) else head + shown


def _with_take_over(session: LiveSession, shown: Callable[[], _Shown]) -> _Shown:
    if (cursor := session.state.cursor) is None:
        return shown()
    cells = session.live.taken_over.get(str(cursor.lane.episode.id_), ())
    if (cursor.lane.agent, cursor.last_observed) not in cells:
        return shown()
    return _above(markup.note("You chose this action, in place of the policy."), shown())


def _policy(session: LiveSession, shown: Callable[[], _Shown]) -> _Shown:
    turn, cursor = _coming(session), session.state.cursor
    if turn is None or cursor is None:
        return _with_take_over(session, shown)
    lane, choice = cursor.lane, turn.choice
    head = markup.paragraph(
        bold(lane.name),
        f" is about to act at env step {cursor.env_t:,}",
        lane.module and muted(f" · module {lane.module}"),
    )
    if choice is None:
        return head + markup.aside("The policy has raised, so it has no choice to show.")
    if choice.inputs is None:
        action = session.extras.action_names.text(lane.life, choice.action, 200)
        return head + markup.paragraph("It has no policy. The random draw is ", markup.chip(action))
    known = lane.agent, turn.space, choice.outputs, choice.action, turn.mask
    html = policy_panel.choice_html(session, *known)
    if choice.outputs:
        outputs = trees.tree(dict(choice.outputs), "outputs", pages=session.pages)
        return head + markup.columns(html, markup.heading("Its outputs") + outputs, wide=1)
    return head + html


def _model_input(session: LiveSession, shown: Callable[[], _Shown]) -> _Shown:
    turn = _coming(session)
    if turn is None or turn.choice is None or turn.choice.inputs is None:
        return shown()
    given, pages = turn.choice.inputs, session.pages
    is_batch = isinstance(given, Mapping) and all(
        getattr(leaf, "shape", ())[:1] == (1,) for leaf in leaves_of(given)
    )
    inputs = (
        input_tables.recorded(given, pages) if is_batch else trees.tree(given, "in", None, pages)
    )
    head = markup.heading("For the coming step", "exactly what the policy is given")
    return _above(head + markup.tag("div", "epviz-handed", inputs), shown())


def _code(session: LiveSession, shown: Callable[[], _Shown]) -> _Shown:
    if session.goal is not None:  # Writing it after each burst would slow the run.
        return markup.aside("The test is written once the run stops.")
    words = "A pytest test that replays this line, from the reset to the latest step."
    if not session.live.is_live:
        words = "This rebuilds the chunks on show. The latest episode has a test that replays it."
    return _above(markup.aside(words), shown())


def _wrapped(panel: Panel, wrap: Callable[[Any, Callable[[], _Shown]], _Shown]) -> Panel:
    return replace(panel, render=lambda session: wrap(session, partial(panel.render, session)))


_WRAPS = {
    step_panel.PANEL: _with_take_over,
    policy_panel.PANEL: _policy,
    input_panel.PANEL: _model_input,
    code_panel.PANEL: _code,
}
LIVE_PANELS = [_wrapped(panel, _WRAPS[panel]) if panel in _WRAPS else panel for panel in PANELS]
