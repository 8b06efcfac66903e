"""The Rewards panel: when each reward was paid, which action got it, and what became of it."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np
from markupsafe import Markup

from epviz.checks import ledger
from epviz.checks.ledger import NO_ACTION, NO_CHUNK, Account, Fate
from epviz.debugger.html import markup
from epviz.debugger.panels import pager
from epviz.debugger.session import Panel, Session
from epviz.debugger.session.viewport import Cursor
from epviz.drawing.briefs import brief, number
from epviz.drawing.lanes import Lanes
from epviz.drawing.layout import listed
from epviz.engine.view import lives_of
from epviz.wording import count

MAX_AGENTS = 12
_FATES = {
    Fate.TRAINED: markup.good("✓ trained on"),
    Fate.HANGING: markup.tag("span", "epviz-hanging", "… hanging"),
    Fate.LOST: markup.bad("✗ lost"),
}


def _go(session: Session, position: int, env_t: int) -> None:
    """To the agent at this position among all."""
    session.state.jump(list(session.state.lanes.names)[position], env_t)


def render(session: Session) -> Markup:
    if (cursor := session.state.cursor) is None:
        return markup.aside("No agent has a step here.")
    html = markup.columns(_totals(session, cursor), _payments(session, cursor), wide=1)
    if session.state.lanes.views[0].inferred:
        html += markup.muted("RLlib keeps only sums, so when each reward was paid is inferred.")
    return html


def _account(session: Session, agent: Hashable) -> Account:
    lanes = session.state.lanes
    trained = _trained_on(lanes)
    chunks, truth = lanes.chunks[trained.start : trained.stop], lanes.chunks[: trained.start]
    return session.memo(("account", agent), None, lambda: ledger.account(agent, chunks, truth))


def _totals(session: Session, cursor: Cursor) -> Markup:
    lanes, current = session.state.lanes, cursor.lane.agent
    agents = list(dict.fromkeys(lane.agent for lane in listed(lanes, session.state.view)))
    first = agents.index(current) // MAX_AGENTS * MAX_AGENTS if current in agents else 0
    accounts = {agent: _account(session, agent) for agent in agents[first : first + MAX_AGENTS]}
    sums = np.array([[one.total(), *map(one.total, Fate)] for one in accounts.values()])
    rows, everyone = [], list(lanes.names)
    for (agent, account), totals in zip(accounts.items(), sums, strict=True):
        cells = [lanes.names[agent], *map(number, totals)]
        cells[-1] = markup.bad(f"{cells[-1]} ✗") if Fate.LOST in account.fate else cells[-1]
        kind = "epviz-here" * (agent == current)
        rows.append(markup.row(cells, "go", everyone.index(agent), cursor.env_t, kind=kind))
    if len(accounts) > 1:
        whom = "all" if len(accounts) == len(everyone) else f"these {len(accounts)}"
        rows.append(markup.row(map(markup.bold, [whom, *map(number, sums.sum(axis=0))])))
    table = markup.table(["agent", "paid", "= trained on", "+ hanging", "+ lost"], rows)
    return markup.heading("Totals") + table


def _payments(session: Session, cursor: Cursor) -> Markup:
    lanes, (lane, env_t) = session.state.lanes, cursor
    account = _account(session, lane.agent)
    total, position = len(account.env_t), list(lanes.names).index(lane.agent)
    html = markup.heading(f"Paid to {lane.name}", f"{count(total, 'reward')} other than 0")
    if not total:
        return html
    page, rows = pager.Page.of(session, total, int(np.searchsorted(account.env_t, env_t))), []
    for paid_at, amount, action_t, chunk, fate in zip(
        *(column[page.lines].tolist() for column in account), strict=True
    ):
        holder = "none" if chunk == NO_CHUNK else lanes.title(_trained_on(lanes)[chunk])
        action = _action(lanes, lane.agent, action_t)
        cells = [f"{paid_at:,}", number(amount, signed=True), action, holder, _FATES[Fate(fate)]]
        rows.append(
            markup.row(cells, "go", position, paid_at, kind="epviz-here" * (paid_at == env_t))
        )
    html += markup.table(["env step", "reward", "for the action", "held by", "fate"], rows)
    return html + page.footer()


def _trained_on(lanes: Lanes) -> range:
    """RLlib's chunks, if they are there; else the episode's own."""
    rllibs = lanes.beneath.chunks and not lanes.beneath.is_another
    return lanes.group(len(lanes.own) if rllibs else 0)


def _action(lanes: Lanes, agent: Hashable, env_t: int) -> str:
    if env_t == NO_ACTION:
        return markup.muted("none")
    for life in lives_of(agent, lanes.views):
        if (agent_t := life.step_at(env_t)) is not None and agent_t in life.acted:
            return markup.code(brief(life.actions[agent_t])) + f" at env step {env_t:,}"
    return f"at env step {env_t:,}"


PANEL = Panel("Rewards", render, {"go": _go, "page": pager.turn})
