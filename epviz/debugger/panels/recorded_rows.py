"""The rows that a capture saw a Learner get from the open episode, as a table."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from markupsafe import Markup

from epviz.debugger.panels.pager import Page
from epviz.debugger.session import Session
from epviz.drawing.briefs import number
from epviz.io.trained import Trained
from epviz.report import markup
from epviz.wording import count

# Each field of `Trained`, with its head. For a flag, the value that is a fault.
_COLUMNS: dict[str, tuple[str, bool | None]] = {
    "times": ("batches", False),
    "reward": ("reward", None),
    "terminated": ("terminated", None),
    "truncated": ("truncated", None),
    "loss_mask": ("loss_mask", False),
    "value": ("value", None),
    "advantage": ("advantage", None),
    "value_target": ("target", None),
    "logp": ("logp", None),
    "same_observation": ("same obs", False),
    "same_action": ("same action", False),
}


def recorded(session: Session) -> Sequence[Trained]:
    """Those of the cursor's episode. A replay has chunks that no Learner saw."""
    state = session.state
    if state.cursor is None or state.rerun is not None:
        return ()
    return state.lanes.learning_of(state.cursor.lane).trained


def render(session: Session, module_id: Any) -> Markup:
    batches = [rows for rows in recorded(session) if rows.module_id == module_id]
    starts = list(accumulate((len(rows.env_t) for rows in batches), initial=0))
    here = _line_at_cursor(session, batches, starts)
    fields = [name for name in _COLUMNS if any(getattr(r, name) is not None for r in batches)]
    has_iterations = any(rows.iteration is not None for rows in batches)
    page, lines, names = Page.of(session, starts[-1], here or 0), [], session.state.lanes.names
    for line in page.lines:
        at = bisect_right(starts, line) - 1
        rows, row = batches[at], line - starts[at]
        env_t = int(rows.env_t[row])
        cells = ["" if rows.iteration is None else f"{rows.iteration:,}"] * has_iterations
        cells += [names.get(rows.agent_id, str(rows.agent_id)), f"{env_t:,}"]
        cells += [_cell(getattr(rows, name), row, _COLUMNS[name][1]) for name in fields]
        kind = "epviz-here" * (line == here) + " epviz-first" * (row == 0)
        position = list(recorded(session)).index(rows)
        lines.append(markup.row(cells, "go_to_row", position, env_t, kind=kind.strip()))
    heads = ["iteration"] * has_iterations + ["agent", "env step"]
    summary = f"{count(starts[-1], 'row')}. Click a row to move the cursor there."
    return markup.join(
        markup.paragraph(
            markup.bold("Recorded: "),
            "the rows that the Learner got from this episode.",
            markup.muted(" ".join(["", *_remarks(session, fields)])),
        ),
        markup.tag(
            "div",
            "epviz-recorded-rows",
            markup.table([*heads, *(_COLUMNS[name][0] for name in fields)], lines),
        ),
        page.footer(summary),
    )


def go_to_row(session: Session, batch: int, env_t: int) -> None:
    state = session.state
    state.approach(recorded(session)[batch].agent_id, env_t, state.is_beneath)


def _remarks(session: Session, fields: list[str]) -> list[str]:
    remarks = ["Advantages are before standardising."] * ("advantage" in fields)
    remarks += ["“Same” means as in sampling."] * any(name.startswith("same") for name in fields)
    return remarks + ["Cutting here does not change them."] * bool(session.state.history.done)


def _line_at_cursor(session: Session, batches: list[Trained], starts: list[int]) -> int | None:
    cursor = session.state.cursor
    if cursor is None or (env_t := cursor.last_observed) is None:
        return None
    for rows, start in zip(batches, starts, strict=False):
        if rows.agent_id == cursor.lane.agent and len(found := np.flatnonzero(rows.env_t == env_t)):
            return start + int(found[0])
    return None


def _cell(column: Any, row: int, fault: bool | None) -> str:
    if column is None:
        return markup.muted("not seen")
    value = column[row].item()
    text = ("yes" if value else "no") if isinstance(value, bool) else number(value)
    return markup.bad(text) if bool(value) is fault else text
