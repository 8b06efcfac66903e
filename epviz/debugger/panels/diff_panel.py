"""The Diff panel: where the two episodes differ. A click moves the cursor."""

from __future__ import annotations

from bisect import bisect_left
from typing import Any

from markupsafe import Markup

from epviz.checks.comparing import ABSENT
from epviz.debugger.html import markup, trees
from epviz.debugger.panels import pager
from epviz.debugger.session import Panel, Session
from epviz.debugger.session.diagnosis import MAX_DIFFERENCES
from epviz.wording import count


def _label(session: Session) -> str | None:
    if session.state.others is None:
        return None
    found = len(session.diagnosis.differences)
    return f"Diff ({found:,})" if session.state.lanes.beneath.is_another else "Diff"


def _go(session: Session, index: int) -> None:
    difference = session.diagnosis.differences[index]
    session.state.jump(difference.agent_id, difference.env_t)


def render(session: Session) -> Markup:
    state, differences = session.state, session.diagnosis.differences
    if session.diagnosis.error is not None:
        return markup.failure("The episodes could not be compared", session.diagnosis.error)
    if not state.lanes.beneath.is_another:
        return markup.aside("There is no other episode to compare this one with.")
    if not differences:
        return markup.paragraph(markup.good("✓ The two episodes are equal."))
    here = (state.cursor.lane.agent, state.cursor.env_t) if state.cursor else (None, 0)
    nearest = bisect_left(differences, here[1], key=lambda difference: difference.env_t)
    page, rows = pager.Page.of(session, len(differences), nearest), []
    for index in page.lines:
        env_t, agent, leaf, *sides = differences[index]
        name = "" if leaf.startswith("episode/") else state.lanes.names.get(agent, str(agent))
        cells = [f"{env_t:,}", name, markup.code(leaf), *map(_side, sides)]
        rows.append(markup.row(cells, "go", index, kind="epviz-here" * ((agent, env_t) == here)))
    text = count(len(differences), "difference")
    text += " or more" if len(differences) == MAX_DIFFERENCES else ""
    text += f", the first at env step {differences[0].env_t:,}"
    return markup.table(["env step", "agent", "leaf", "a", "b"], rows) + page.footer(text)


def _side(value: Any) -> Markup:
    return markup.muted("nothing") if value is ABSENT else markup.code(trees.value_text(value)[0])


PANEL = Panel("Diff", render, {"go": _go, "page": pager.turn}, _label)
