"""The Rewards panel: when each reward was paid, which action got it, and what became of it."""

from __future__ import annotations

from collections.abc import Hashable
from html import escape

import numpy as np

from epviz.checks import ledger
from epviz.checks.ledger import NO_ACTION, NO_CHUNK, Account, Fate
from epviz.debugger import markup
from epviz.debugger.pager import Pager, footer
from epviz.debugger.panels import Panel
from epviz.debugger.state import State
from epviz.debugger.viewport import Cursor
from epviz.drawing.briefs import brief, number
from epviz.drawing.lanes import Lanes
from epviz.drawing.layout import listed
from epviz.engine.chunks import tracks_of
from epviz.wording import count

MAX_AGENTS = 12
_FATES = {
    Fate.TRAINED: ("✓ trained on", "good"),
    Fate.HANGING: ("… hanging", "hanging"),
    Fate.LOST: ("✗ lost", "bad"),
}


class RewardsPanel(Panel):
    title = "Rewards"

    def __init__(self) -> None:
        self._lanes: Lanes | None = None
        self._accounts: dict[Hashable, Account] = {}
        self._agents: list[Hashable] = []
        self._pager = Pager()

    def react(self, name: str, value: str, state: State) -> None:
        if state.cursor is None:
            return
        if name == "page":
            self._pager.turn(int(value), state.cursor)
        elif name == "agent":
            state.jump(self._agents[int(value)], state.cursor.env_t)
        else:
            state.jump(state.cursor.lane.agent, int(value))

    def render(self, state: State) -> str:
        if state.cursor is None:
            return markup.aside("No agent has a step here.")
        totals, payments = self._totals(state, state.cursor), self._payments(state, state.cursor)
        columns = f'<div>{totals}</div><div class="epviz-wide">{payments}</div>'
        note = ""
        if state.lanes.own[0]._window.inferred:
            note = markup.muted("RLlib keeps only sums, so when each reward was paid is inferred.")
        return f'<div class="epviz-columns">{columns}</div>{note}'

    def _account(self, lanes: Lanes, agent: Hashable) -> Account:
        if lanes is not self._lanes:
            self._lanes, self._accounts = lanes, {}
        if agent not in self._accounts:
            chunks = [lanes.chunks[index] for index in _trained_on(lanes)]
            truth = lanes.own if _trained_on(lanes).start else ()
            self._accounts[agent] = ledger.account(agent, chunks, truth)
        return self._accounts[agent]

    def _totals(self, state: State, cursor: Cursor) -> str:
        lanes, current = state.lanes, cursor.lane.agent
        agents = list(dict.fromkeys(lane.agent for lane in listed(lanes, state.view)))
        first = agents.index(current) // MAX_AGENTS * MAX_AGENTS if current in agents else 0
        self._agents = agents[first : first + MAX_AGENTS]
        sums = np.array([[self._account(lanes, a).total(f) for f in Fate] for a in self._agents])
        rows = []
        for index, agent in enumerate(self._agents):
            account = self._account(lanes, agent)
            lost = int(np.sum(account.fate == Fate.LOST))
            cells = [escape(lanes.names[agent]), number(account.total()), *map(number, sums[index])]
            cells[-1] = markup.bad(f"{cells[-1]} ✗") if lost else cells[-1]
            kind = "epviz-here" if agent == current else ""
            rows.append(markup.row(cells, action=f"agent={index}", kind=kind))
        if len(self._agents) > 1:
            whom = "all" if len(self._agents) == len(lanes.names) else f"these {len(self._agents)}"
            paid = sum(self._account(lanes, agent).total() for agent in self._agents)
            cells = [whom, number(paid), *map(number, sums.sum(axis=0))]
            rows.append(markup.row(f"<b>{cell}</b>" for cell in cells))
        table = markup.table(["agent", "paid", "= trained on", "+ hanging", "+ lost"], rows)
        return markup.heading("Totals") + table

    def _payments(self, state: State, cursor: Cursor) -> str:
        lanes = state.lanes
        lane, env_t = cursor
        account = self._account(lanes, lane.agent)
        total = len(account.env_t)
        html = markup.heading(f"Paid to {lane.name}", f"{count(total, 'reward')} other than 0")
        if not total:
            return html
        shown = self._pager.lines(total, int(np.searchsorted(account.env_t, env_t)), cursor)
        rows = []
        for paid_at, amount, action_t, chunk, fate in zip(
            *(column[shown.start : shown.stop].tolist() for column in account), strict=True
        ):
            text, style = _FATES[Fate(fate)]
            holder = "none" if chunk == NO_CHUNK else lanes.title(_trained_on(lanes)[chunk])
            cells = [
                f"{paid_at:,}",
                number(amount, signed=True),
                _action(lanes, lane.agent, action_t),
            ]
            cells += [escape(holder), f'<span class="epviz-{style}">{text}</span>']
            kind = "epviz-here" if paid_at == env_t else ""
            rows.append(markup.row(cells, action=f"go={paid_at}", kind=kind))
        html += markup.table(["env step", "reward", "for the action", "held by", "fate"], rows)
        return html + footer(shown, total)


def _trained_on(lanes: Lanes) -> range:
    """RLlib's chunks, if they are there; else the episode's own."""
    rllibs = lanes.beneath.chunks and not lanes.beneath.is_another
    return lanes.group(len(lanes.own) if rllibs else 0)


def _action(lanes: Lanes, agent: Hashable, env_t: int) -> str:
    if env_t == NO_ACTION:
        return markup.muted("none")
    for track in tracks_of(agent, lanes.chunks):
        if 0 <= (row := track.row_at(env_t)) < len(track.act_t):
            return f"{markup.code(brief(track.actions.item(row)))} at env step {env_t:,}"
    return f"at env step {env_t:,}"
