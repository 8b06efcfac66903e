"""The Episode screen's way through the list of episodes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from markupsafe import Markup

from epviz.checks.ledger import distinct
from epviz.debugger.session import Session
from epviz.debugger.session.state import State
from epviz.drawing.briefs import number
from epviz.engine.view import ChunkView
from epviz.report import markup
from epviz.report.markup import tag
from epviz.report.run_overview import short_id
from epviz.sources import Episodes, is_path
from epviz.tables.tally import RunFacts
from epviz.wording import count, shorten

EPISODES_LISTED = 50
MAX_SIDES_NAMED = 4

_returns: WeakKeyDictionary[Episodes, dict[int, Mapping[str, float]]] = WeakKeyDictionary()


def picker(session: Session) -> Markup:
    state, facts = session.state, session.whole.known
    facts = facts if facts is not None and facts.episodes is state.episodes else None
    inputs = state.episodes, state.episode, state.order, facts
    return session.memo("picker", inputs, lambda: _picker(state, facts))


def _picker(state: State, facts: RunFacts | None) -> Markup:
    """It lists only the episodes around the open one, so that the others need not be read."""
    total, listed, position = len(state.episodes), len(state.order), state.position
    first = 0 if position is None else position - position % EPISODES_LISTED
    near = state.order[max(first - 1, 0) : first + EPISODES_LISTED + 1]
    options = [(index, _label(state, facts, index), index == state.episode) for index in near]
    if state.episode is None:
        options.insert(0, (total, f"{short_id(state.episode_id)} · no longer in the files", True))
    elif position is None:
        options.insert(0, (state.episode, _label(state, facts, state.episode), True))
    shown = None if state.episode is None else state.episode + 1
    by_number = {"value": shown, "min": 1, "max": total, "change": ("open_number",)}
    place = -1 if position is None else position
    back: dict[str, Any] = {"title": "Previous episode ([)", "enabled": place > 0}
    on: dict[str, Any] = {"title": "Next episode (])", "enabled": place < listed - 1}
    beside = tag("input", type="number", title="Go to an episode by its number", **by_number)
    beside *= total > EPISODES_LISTED
    if listed < total:
        text = "not" if position is None else f"{position + 1:,} of {listed:,}"
        beside = markup.link(f"{text} listed", "show_run", title="The Run screen has the filter")
    return tag(
        "div",
        "epviz-group epviz-picker",
        markup.button("◀", "turn_episode", -1, **back) * (total > 1),
        markup.select("episode", options, "open"),
        markup.button("▶", "turn_episode", 1, **on) * (total > 1),
        beside,
    )


def _label(state: State, facts: RunFacts | None, index: int) -> str:
    total = len(state.episodes)
    head = "episode " * (total < 100) + state.number_of(index)
    outcome = None if facts is None else facts.outcomes[index]
    try:
        summary = state.episodes.summary(index)
        sides = _listed_returns(facts, index) if facts and outcome else _read_returns(state, index)
    except Exception as error:  # One odd episode must not hide the others.
        return f"{head} · {shorten(str(error), 40)}"
    parts = [head, short_id(summary.id)]
    if sides is not None or summary.total_reward:  # Else the sides may have cancelled out.
        total_reward = summary.total_reward  # It may hold what rounding left of a sum of 0.
        if facts and outcome and not outcome.problem:
            total_reward = float(facts.numbers("total_reward")[index])
        elif sides:
            total_reward = sum(sides.values())
        parts.append(_in_words(sides or {}, total_reward))
    parts.append(count(summary.steps, "step"))
    parts += [count(summary.repeats, "repeat")] if summary.repeats else []
    if outcome is not None and outcome.stamp.iteration is not None:
        parts.append(f"iteration {outcome.stamp.iteration:,}")
    if outcome is not None and (errors := outcome.errors):
        parts.append(count(errors, "error"))
    return " · ".join(parts)


def _listed_returns(facts: RunFacts, index: int) -> dict[str, float]:
    values = {side: float(facts.numbers(side)[index]) for side in facts.sides}
    own = (side for side in values if not np.isnan(values[side]) or facts.is_nan(side, index))
    return {side.removeprefix("return/"): values[side] for side in own}


def _read_returns(state: State, index: int) -> Mapping[str, float] | None:
    """None if that would take reading a file."""
    known = _returns.setdefault(state.episodes, {})
    if index not in known:
        if index != state.episode and is_path(state.source):
            return None
        paid: defaultdict[str, float] = defaultdict(float)
        chunks = state.unedited if index == state.episode else state.episodes[index]
        for _, chunk in distinct(list(map(ChunkView, chunks))):
            for agent, life in chunk.agents.items():
                paid[str(agent)] += life.payments.between(chunk.start, None).total()
        known[index] = paid
    return known[index]


def _in_words(sides: Mapping[str, float], total: float) -> str:
    if len(sides) < 2:
        return f"return {number(total)}"
    if len(sides) > MAX_SIDES_NAMED:
        low, high = np.min([*sides.values()]), np.max([*sides.values()])  # They keep a NaN.
        return (
            "return nan"
            if np.isnan(low)
            else f"returns {number(low, True)} to {number(high, True)}"
        )
    return ", ".join(f"{shorten(side, 12)} {number(paid, True)}" for side, paid in sides.items())
