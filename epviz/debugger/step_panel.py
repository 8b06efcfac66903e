"""The Step panel: everything that is known about the cell under the cursor."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from html import escape
from typing import Any

import numpy as np

from epviz.debugger import markup, plots, values
from epviz.debugger.markup import guarded, heading, muted
from epviz.debugger.panels import Panel
from epviz.debugger.state import State
from epviz.drawing.briefs import host_array
from epviz.drawing.lanes import Lane
from epviz.wording import count, shorten

MAX_PARTS = 12
HISTORY_ROWS = 100
HISTORY_ELEMENTS = 1_000_000


class StepPanel(Panel):
    title = "Step"

    def __init__(self) -> None:
        self._followed: values.Path | None = None  # The leaf that is plotted over time.
        self._links: list[values.Path] = []

    def react(self, name: str, value: str, state: State) -> None:
        self._followed = self._links[int(value)]

    def render(self, state: State) -> str:
        if state.cursor is None:
            return markup.aside("No agent has a step here.")
        lane, env_t = state.cursor
        track = lane.track
        row = track.last_row_by(env_t)
        seen = row >= 0 and track.obs_t[row] == env_t
        clock = f"agent step {track.t0 + row:,}" if seen else "skipped"
        head = (
            f"<p><b>{escape(lane.name)}</b> at env step {env_t:,}, {clock}, "
            f"{escape(state.lanes.title(lane.chunk))}"
            f"{muted(' · module ' + lane.module) if lane.module else ''}</p>"
        )
        head += _violations(state, lane, env_t)
        head += "".join(map(markup.note, _notes(lane, row, env_t)))
        if row < 0:
            paid = guarded("The reward", lambda: _reward(lane, row, env_t))
            return head + (heading("Reward before its first observation") + paid)
        since = "" if seen else f"its last, from env step {track.obs_t[row]:,}"
        left = heading("Observation", since)
        left += guarded("The observation", lambda: self._observation(lane, row))
        middle = _outcome(lane, row, env_t)
        right = guarded("The leaf over time", lambda: self._history(lane, row, env_t))
        columns = f'<div class="epviz-wide">{left}</div><div>{middle}</div>'
        columns += f"<div>{right}</div>" if right else ""
        return f'{head}<div class="epviz-columns">{columns}</div>'

    def _observation(self, lane: Lane, row: int) -> str:
        if lane.track.pruned:
            return muted("RLlib dropped this observation from the chunk, and kept only its time.")
        self._links = []
        return values.tree(lane.track.observations.item(row), "observation", self._link)

    def _link(self, path: values.Path) -> str:
        self._links.append(path)
        return markup.link("over time", f"follow={len(self._links) - 1}")

    def _history(self, lane: Lane, row: int, env_t: int) -> str:
        track = lane.track
        if track.pruned:
            return ""
        leaves = dict(values.numeric_leaves(track.observations.item(row)))
        if not leaves:
            return ""
        path = self._followed
        if path is None or path not in leaves:
            path = min(
                leaves, key=lambda p: ("mask" in str(p), max(leaves[p].size, plots.MAX_LINES))
            )
        shape, size = leaves[path].shape, leaves[path].size
        reach = max(2, min(HISTORY_ROWS, HISTORY_ELEMENTS // size) // 2)
        rows = range(max(row - reach, min(track.back, row)), min(row + reach + 1, len(track.obs_t)))
        series = {
            track.obs_t[at]: leaf.ravel()
            for at in rows
            if (leaf := values.leaf_at(track.observations.item(at), path)) is not None
            and leaf.shape == shape
        }
        name = shorten("/".join(["obs", *map(str, path)]), 40)
        note = count(len(series), "observation")
        if len(series) < len(rows):
            note += f"; {len(rows) - len(series)} more lack this leaf or differ in shape"
        plot = plots.history(list(series), np.stack(list(series.values())), env_t)
        return heading(f"{name} over time", note) + plot


def _tree(title: str, read: Callable[[], Any]) -> str:
    return guarded(title, lambda: values.tree(read(), title))


def _violations(state: State, lane: Lane, env_t: int) -> str:
    """Those of this cell and of its whole step. The last cell also has those after the end."""
    found = [
        violation
        for (owner, t), group in state.lanes.violations(lane.chunk).items()
        if owner in (lane, None) and (t == env_t or (owner is lane and t > env_t == lane.last))
        for violation in group
    ]
    html = ""
    for violation in found[:MAX_PARTS]:
        html += f'<div class="epviz-error"><b>{escape(violation.code)}</b> '
        html += f"{escape(violation.message)}</div>"
        if violation.data is not None:
            data = guarded("What was set aside", partial(values.tree, violation.data, "aside"))
            branch = f'<div class="epviz-branch">{data}</div>'
            html += markup.fold("aside", muted("what was set aside"), branch)
    return html + (muted(f"… and {len(found) - MAX_PARTS} more") if found[MAX_PARTS:] else "")


def _notes(lane: Lane, row: int, env_t: int) -> list[str]:
    """What the agent is waiting on, and what the chunk's edges or its end do to this cell."""
    track, window, name = lane.track, lane.window, lane.name
    notes = []
    following = track.obs_t[row + 1] if row + 1 < len(track.obs_t) else None
    if row < 0:
        first = "first observation" if not track.t0 else "next observation"
        when = "is not in this chunk" if following is None else f"comes at env step {following:,}"
        notes.append(f"{name} is waiting for its {first}, which {when}.")
    elif track.obs_t[row] < env_t:
        did = "acted on" if row < len(track.act_t) else "has not acted on"
        if following is not None:
            then = f"which comes at env step {following:,}"
        else:
            then = "which never comes" if track.end else "which is not in this chunk"
        notes.append(
            f"{name} {did} its observation of env step {track.obs_t[row]:,} (agent step "
            f"{track.t0 + row:,}) and is waiting for the next one, {then}."
        )
    if env_t < window.start:
        notes.append(f"Lookback: this chunk's own steps start at env step {window.start:,}.")
    if row >= 0 and row == track.crossing_row(window.start):
        whose = "is this chunk's first step" if row >= track.first else "is no step of this slice"
        notes.append(f"This transition crosses the left edge (hanging begin), and {whose}.")
    if following is None and track.waiting and track.end is None:
        notes.append("This transition is still open at the right edge (hanging end).")
    if (end := track.end) is not None and end.env_t == env_t:
        flags = [flag for flag in ("terminated", "truncated") if getattr(end, flag)]
        repeat = " It was waiting, so its last observation is repeated." if end.repeated else ""
        notes.append(f"{name} is {' and '.join(flags) or 'done'} here.{repeat}")
    return notes


def _outcome(lane: Lane, row: int, env_t: int) -> str:
    track = lane.track
    html = heading("Action")
    if row < len(track.act_t):
        html += _tree("The action", lambda: track.actions.item(row))
    else:
        final = "None: this is the final observation."
        html += muted(final if track.end else "None yet: the chunk stops here.")
    if row < len(track.act_t) or track.events_of(row):
        complete = row + 1 < len(track.obs_t)
        html += heading("Reward", "for this action" if complete else "so far")
        html += guarded("The reward", lambda: _reward(lane, row, env_t))
    if row and track.obs_t[row] == env_t and track.events_of(row - 1):
        html += heading("Previous reward", f"for the action of env step {track.obs_t[row - 1]:,}")
        html += guarded("The reward", lambda: _reward(lane, row - 1, env_t))
    if lane.window.inferred:
        html += markup.aside("RLlib keeps only sums, so when each was paid is inferred.")
    if row < len(track.act_t) and track.extras:
        html += heading("Extra model outputs")
        html += _tree("The extra outputs", lambda: track.extras_at(row))
    info = track.infos[row]
    if info is None or (isinstance(info, dict) and not info):
        return html + heading("Infos", "none")
    return html + heading("Infos") + _tree("The infos", lambda: info)


def _exact(reward: Any) -> str:
    array = host_array(reward)
    return repr(reward) if array is None else values.exact(array)


def _reward(lane: Lane, row: int, env_t: int) -> str:
    """A transition's reward and its parts. The part that was paid at the cursor is bold."""
    track = lane.track
    events = track.events_of(row)
    paid = [events[i] for i in np.flatnonzero(lane.amounts(events.start, events.stop))]
    nearest = sorted(sorted(paid, key=lambda e: abs(track.reward_t[e] - env_t))[:MAX_PARTS])
    parts = []
    for event in nearest:
        amount = _exact(track.rewards.item(event))
        what = "paid" if len(paid) == 1 else f"+{amount}" if amount[0].isdigit() else amount
        part = escape(f"{what} at {track.reward_t[event]:,}")
        parts.append(f"<b>{part}</b>" if track.reward_t[event] == env_t else part)
    if len(paid) > len(nearest):
        parts.append(f"and {len(paid) - len(nearest):,} more")
    detail = f'<span class="epviz-muted">{"= " if paid[1:] else ""}{", ".join(parts)}</span>'
    return f'<div class="epviz-leaf">{markup.chip(_exact(track.reward_of(events)))}{detail}</div>'
