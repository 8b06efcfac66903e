"""The Rewards panel: when each reward was paid, which action got it, and what became of it."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from markupsafe import Markup

from epviz.checks import ledger
from epviz.checks.buffered import stored_account
from epviz.checks.coverage import Coverage, coverage_of
from epviz.checks.fed_steps import FedSteps
from epviz.checks.ledger import NO_ACTION, NO_CHUNK, Account, Fate
from epviz.debugger.panels import opening, pager
from epviz.debugger.session import Panel, Session
from epviz.debugger.session.viewport import Cursor
from epviz.drawing.action_names import ActionNames
from epviz.drawing.layout import listed
from epviz.drawing.learnt import Learnt
from epviz.engine.sums import net
from epviz.engine.view import ChunkView, agents_in, lives_of
from epviz.report import markup
from epviz.sources import EpisodeRecord
from epviz.wording import count

MAX_AGENTS = 12
_RARE = {
    Fate.HANDED_ON: "+ handed on",
    Fate.DROPPED: "+ not trained",
    Fate.CHANGED: "+ changed",
    Fate.ELSEWHERE: "+ in other episodes",
}


class _Books(NamedTuple):
    """What the ledger of the cursor's episode is made from."""

    chunks: list[ChunkView]
    truth: list[ChunkView]
    coverage: Coverage
    fed: FedSteps
    accounts: dict[Hashable, Account]
    record: EpisodeRecord
    learning: Learnt
    rewrites: dict[Hashable, dict[int, float]]

    def account(self, agent: Hashable) -> Account:
        if agent not in self.accounts:
            self.accounts[agent] = (
                stored_account(agent, self.record)
                if self.record.pairing and self.truth
                else ledger.account(agent, self.chunks, self.truth, self.fed)
            )
        return self.accounts[agent]

    def rewritten(self, agent: Hashable) -> dict[int, float]:
        """The trainer's rewards that are not what the env paid, by the env step of their action."""
        if agent not in self.rewrites:
            self.rewrites[agent] = _rewritten(self.learning, agent, self.account(agent))
        return self.rewrites[agent]


def _rewritten(learning: Learnt, agent: Hashable, paid: Account) -> dict[int, float]:
    """A normaliser does that, as does a bootstrap at a time limit, or a Learner that clips."""
    if learning.is_paired:
        theirs, fate = learning[agent].stored(), Fate.HANDED_ON
    elif learning.trained and learning[agent].has_other_rewards:
        theirs, fate = learning[agent].reward, Fate.TRAINED
    else:
        return {}
    arrived = paid.fate == fate
    action_t, which = np.unique(paid.action_t[arrived], return_inverse=True)
    earned = np.bincount(which, paid.amount[arrived])
    steps, at, held = np.intersect1d(action_t, learning[agent].env_t, True, True)
    differs = ~np.isclose(theirs[held], earned[at], 1e-4, equal_nan=True)
    return dict(zip(steps[differs].tolist(), theirs[held][differs].tolist(), strict=True))


def _go(session: Session, position: int, env_t: int) -> None:
    """To the agent at this position among all."""
    state = session.state
    state.jump(list(state.lanes.names)[position], env_t, state.is_on_other)


def _books(session: Session, other: bool) -> _Books:
    record = session.state.record(other)
    truth, handed_on = (list(map(ChunkView, side)) for side in (record.truth, record.handed_on))
    coverage = coverage_of(record)
    has_sides = handed_on if coverage.is_of_other_trainer else record.is_captured
    sides = (handed_on, truth) if has_sides or record.is_replay else (truth, [])
    return _Books(*sides, coverage, FedSteps(record), {}, record, Learnt(record), {})


def render(session: Session) -> Markup:
    if (cursor := session.state.cursor) is None:
        return markup.aside("No agent has a step here.")
    other = session.state.is_on_other
    books = session.memo(("books", other), None, lambda: _books(session, other))
    notes = [books.coverage.unseen, *books.coverage.limits]
    if (books.truth or books.chunks)[0].inferred:
        notes.append("RLlib keeps only sums, so when each reward was paid is inferred.")
    tables = _totals(session, books, cursor), _payments(session, books, cursor)
    return markup.columns(*tables, wide=1) + markup.muted(" ".join(notes))


def _totals(session: Session, books: _Books, cursor: Cursor) -> Markup:
    lanes, current = session.state.lanes, cursor.lane.agent
    known = {current, *agents_in([*books.truth, *books.chunks])}
    shown = dict.fromkeys(lane.agent for lane in listed(lanes, session.state.view))
    agents = [agent for agent in shown if agent in known]
    first = agents.index(current) // MAX_AGENTS * MAX_AGENTS if current in agents else 0
    accounts = {agent: books.account(agent) for agent in agents[first : first + MAX_AGENTS]}
    waiting = f"+ {_waiting(books)}"
    heads = {Fate.HANDED_ON: f"= {books.coverage.fate}", Fate.HANGING: waiting}
    if books.coverage.is_of_learner:
        heads = {Fate.TRAINED: "= trained on", Fate.HANGING: waiting}
    if any(map(books.rewritten, accounts)):
        steps = "trained" if books.coverage.is_of_learner else "stored"
        heads[next(iter(heads))] = f"= paid for {steps} steps"
    for fate, head in _RARE.items():
        if fate not in heads and any(fate in account.fate for account in accounts.values()):
            heads[fate] = head
    heads[Fate.LOST] = "+ lost"
    sums = np.array([[one.total(), *map(one.total, heads)] for one in accounts.values()])
    rows, everyone = [], list(lanes.names)
    for (agent, account), totals in zip(accounts.items(), sums, strict=True):
        cells = [lanes.names[agent], *map(_amount, totals)]
        cells[-1] = markup.bad(f"{cells[-1]} ✗") if Fate.LOST in account.fate else cells[-1]
        kind = "epviz-here" * (agent == current)
        rows.append(markup.row(cells, "go", everyone.index(agent), cursor.env_t, kind=kind))
    if len(accounts) > 1:
        whom = "all" if known <= accounts.keys() else f"these {len(accounts)}"
        overall = (net(column.sum(), column.copy) for column in sums.T)
        rows.append(markup.row(map(markup.bold, [whom, *map(_amount, overall)])))
    table = markup.table(["agent", "paid", *heads.values()], rows)
    whose = f"of {lanes.sides[session.state.is_on_other]}" * lanes.beneath.is_another
    return markup.heading("Totals", whose) + table


def _payments(session: Session, books: _Books, cursor: Cursor) -> Markup:
    lanes, (lane, env_t) = session.state.lanes, cursor
    account = books.account(lane.agent)
    total, position = len(account.env_t), list(lanes.names).index(lane.agent)
    html = markup.heading(f"Paid to {lane.name}", f"{count(total, 'reward')} other than 0")
    if not total:
        return html
    page, rows = pager.Page.of(session, total, int(np.searchsorted(account.env_t, env_t))), []
    opener, names = opening.Opener(session), session.extras.action_names
    name = "RLlib's chunk" if books.coverage.is_of_rllib else "chunk"
    for paid_at, amount, action_t, chunk, fate in zip(
        *(column[page.lines].tolist() for column in account), strict=True
    ):
        holder = "none" if chunk == NO_CHUNK else f"{name} {chunk + 1}"
        action = _action(opener, names, books.truth or books.chunks, lane.agent, action_t)
        cells = [f"{paid_at:,}", "+" * (amount > 0) + _amount(amount), action, holder]
        cells.append(_fate(books, Fate(fate), amount, books.rewritten(lane.agent).get(action_t)))
        kind = "epviz-here" * (paid_at == env_t)
        rows.append(markup.row(cells, "go", position, paid_at, kind=kind))
    html += markup.table(["env step", "reward", "for the action", "held by", "fate"], rows)
    return html + page.footer() + opener.opened


def _amount(reward: float) -> str:
    """To all the digits of a float32, so that the sums on screen can be checked by hand."""
    return f"{reward + 0.0:,.0f}" if 1e7 <= abs(reward) < 1e15 else f"{reward + 0.0:,.7g}"


def _waiting(books: _Books) -> str:
    if books.coverage.is_of_other_trainer and books.truth:
        return "not in the buffer"
    return "not handed on" if books.coverage.is_behind else "hanging"


def _fate(books: _Books, fate: Fate, amount: float, theirs: float | None) -> Markup:
    if fate is Fate.LOST:
        return markup.bad("✗ lost")
    if fate is Fate.CHANGED:
        verb = "stored" if books.coverage.is_of_other_trainer else "handed on"
        return markup.bad(f"✗ {verb} as another reward")
    if fate is Fate.ELSEWHERE:
        return markup.bad("in another episode of RLlib's")
    if fate is Fate.HANGING:
        return markup.tag("span", "epviz-hanging", f"… {_waiting(books)}")
    if fate is Fate.DROPPED:
        return markup.muted("its module was not trained")
    said = "trained on" if fate is Fate.TRAINED else books.coverage.fate
    if theirs is not None:
        return markup.muted(f"{said} as {theirs:+.4g}")
    return (
        markup.good(f"✓ {said}") if math.isfinite(amount) else markup.bad(f"{said}, but not finite")
    )


def _action(
    opener: opening.Opener, names: ActionNames, chunks: list[ChunkView], agent: Hashable, env_t: int
) -> str:
    if env_t == NO_ACTION:
        return markup.muted("none")
    for life in lives_of(agent, chunks):
        if (agent_t := life.step_at(env_t)) is not None and agent_t in life.acted:
            action, where = life.actions[agent_t], f" at env step {env_t:,}"
            value = opener.value(action, f"The action of {agent}{where}", 24)
            name = names.name(life, action)
            return value + (name and f" ({name})") + where
    return f"at env step {env_t:,}"


PANEL = Panel("Rewards", render, {"go": _go, "page": pager.turn, **opening.COMMANDS})
