"""The Diff panel: where the two episodes differ. A click moves the cursor."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Hashable
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np
from markupsafe import Markup

from epviz.checks.comparing import ABSENT
from epviz.debugger.html import trees
from epviz.debugger.panels import opening, pager
from epviz.debugger.session import Panel, Session
from epviz.debugger.session.diagnosis import MAX_DIFFERENCES
from epviz.drawing.briefs import host_array, steps_of
from epviz.report import markup
from epviz.wording import count

MAX_ELEMENTS = 20


def _label(session: Session) -> str | None:
    if session.state.others is None and not session.state.lanes.beneath.is_another:
        return None
    found = len(session.diagnosis.differences)
    more = "+" * (found == MAX_DIFFERENCES)
    return f"Diff ({found:,}{more})" if session.state.lanes.beneath.is_another else "Diff"


def _go(session: Session, index: int) -> None:
    difference = session.diagnosis.differences[index]
    session.state.jump(difference.agent_id, difference.env_t)


def render(session: Session) -> Markup:
    state, differences = session.state, session.diagnosis.differences
    if session.diagnosis.error is not None:
        return markup.failure("The episodes could not be compared", session.diagnosis.error)
    if state.rerun is not None:
        return markup.aside("A replay is drawn in b's place. Leave it in What if to compare again.")
    if not state.lanes.beneath.is_another:
        return markup.aside("No other episode has these steps, so nothing is compared.")
    if not differences:
        steps = steps_of(state.lanes.compared)
        return markup.paragraph(markup.good(f"✓ The two episodes are equal in {steps}."))
    here = (state.cursor.lane.agent, state.cursor.env_t) if state.cursor else (None, 0)
    nearest = bisect_left(differences, here[1], key=lambda difference: difference.env_t)
    page, rows = pager.Page.of(session, len(differences), nearest), []
    cells = opening.Opener(session)
    for index in page.lines:
        env_t, agent, leaf, *sides = differences[index]
        name = "" if leaf.startswith("episode/") else state.lanes.names.get(agent, str(agent))
        title = f"{leaf}{name and f' of {name}'} at env step {env_t:,}"
        where, *values = _contrast(cells, title, leaf, state.lanes.sides, *sides)
        if leaf == "actions":
            values = list(map(partial(_with_name, session, agent), values, sides))
        row = [f"{env_t:,}", name, where, *values]
        rows.append(markup.row(row, "go", index, kind="epviz-here" * ((agent, env_t) == here)))
    text = count(len(differences), "difference")
    text += " or more" if len(differences) == MAX_DIFFERENCES else ""
    text += f", the first at env step {differences[0].env_t:,}"
    table = markup.table(["env step", "agent", "leaf", *state.lanes.sides], rows)
    return table + page.footer(text) + cells.opened


def _with_name(session: Session, agent: Hashable, value: Markup, action: Any) -> Markup:
    lanes = session.state.lanes.of(agent)
    if action is ABSENT or not lanes:
        return value
    name = session.extras.action_names.name(lanes[0].life, action)
    return value + markup.muted(f" ({name})") * bool(name)


def _contrast(
    cells: opening.Opener, title: str, leaf: str, names: tuple[str, str], a: Any, b: Any
) -> list[Markup]:
    """The leaf and both sides, narrowed down to where they differ."""
    x, y, both = host_array(a), host_array(b), list(zip(names, (a, b), strict=True))
    if x is not None and y is not None and x.shape == y.shape and len(at := _unequal(x, y)):
        values = list(map(trees.label, _elements(x, y, at[0])))
        if not x.ndim:
            return [trees.label(leaf), *values]

        def draw() -> Markup:
            shown, controls = cells.pages.window("elements", len(at), MAX_ELEMENTS, "elements")
            rows = ([trees.index_text(at[i], x.shape), *_elements(x, y, at[i])] for i in shown)
            table = markup.table(["index", *names], (markup.row(map(trees.label, r)) for r in rows))
            sides = (markup.heading(n) + cells.tree(v, n) for n, v in both)
            unequal = markup.heading("Unequal elements", "the largest gap first") + table + controls
            return markup.columns(unequal, *sides, wide=-1)

        share = cells.link(f"{len(at):,} of {x.size:,} unequal", title, draw)
        return [trees.label(leaf + trees.index_text(at[0], x.shape)) + " " + share, *values]
    where = trees.label(leaf)
    if a is not ABSENT and b is not ABSENT:
        if x is not None and y is not None and x.shape != y.shape:
            where += markup.muted(f" shapes {x.shape} and {y.shape}")
        elif trees.value_text(a)[0] == trees.value_text(b)[0]:
            texts = [side if isinstance(side, str) else repr(side) for side in (a, b)]
            alike = sum(takewhile(bool, map(str.__eq__, *texts)))
            where += markup.muted(f" alike for {count(alike, 'character')}")
    sides = (
        markup.muted("nothing") if side is ABSENT else cells.value(side, f"{title}, in {name}")
        for name, side in both
    )
    return [where, *sides]


def _unequal(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The flat positions at which two arrays of numbers differ: NaNs, then the largest gaps."""
    if not {x.dtype.kind, y.dtype.kind} <= set("biufc"):
        return np.zeros(0, int)
    at = np.flatnonzero((x != y) & ((x == x) | (y == y)))
    with np.errstate(all="ignore"):
        gaps = np.abs(x.flat[at].astype(complex) - y.flat[at])
    return at[np.argsort(-np.nan_to_num(gaps, nan=np.inf), kind="stable")]


def _elements(x: np.ndarray, y: np.ndarray, at: int) -> list[str]:
    """0.1 as float32 and as float64 look the same, until both are given as Python floats."""
    pair = x.flat[at], y.flat[at]
    alike = str(pair[0]) == str(pair[1])
    return [str(element.item() if alike else element) for element in pair]


PANEL = Panel("Diff", render, {"go": _go, "page": pager.turn, **opening.COMMANDS}, _label)
