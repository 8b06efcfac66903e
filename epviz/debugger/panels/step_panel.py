"""The Step panel: everything that is known about the cell under the cursor."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from markupsafe import Markup

from epviz.checks.violations import is_harmless
from epviz.debugger.html import plots, trees
from epviz.debugger.html.paging import Pages
from epviz.debugger.session import Panel, Session
from epviz.drawing.action_names import ActionNames
from epviz.drawing.briefs import host_array
from epviz.drawing.lanes import Lane, Lanes
from epviz.engine.values import Keys, path_text
from epviz.engine.view import AgentView
from epviz.report import markup
from epviz.report.markup import bold, guarded, heading, join, muted, tag
from epviz.rollouts.places import left_out_of, place_of
from epviz.wording import count

MAX_PARTS = 12
HISTORY_STEPS = 100
HISTORY_ELEMENTS = 1_000_000


@dataclass(frozen=True)
class _Followed:
    path: str = ""  # The repr of the keys of the leaf that is plotted over time.


def _follow(session: Session, path: str) -> None:
    session.choose(_Followed, path=path)


def render(session: Session) -> Markup:
    state = session.state
    if state.cursor is None:
        return markup.aside("No agent has a step here.")
    lane, env_t = state.cursor
    life, pages = lane.life, session.pages
    agent_t, seen = life.last_step_by(env_t), life.step_at(env_t) is not None
    clock = f"agent step {agent_t:,}" if seen else "skipped"
    where = f" at env step {env_t:,}, {clock}, {state.lanes.title(lane.chunk)}"
    head = join(
        markup.paragraph(bold(lane.name), where, lane.module and muted(f" · module {lane.module}")),
        _violations(state.lanes, lane, env_t, pages),
        map(markup.note, _notes(lane, agent_t, env_t)),
    )
    if agent_t is None:
        return (
            head
            + heading("Reward before its first observation")
            + _reward(life, None, env_t, pages)
        )
    since = "" if seen else f"its last, from env step {life.env_t(agent_t):,}"
    if life.pruned:
        observation = muted(
            "RLlib dropped this observation from the chunk, and kept only its time."
        )
        history = Markup()
    elif life.is_stand_in(agent_t):
        observation, history = muted("Not seen. The one before it stands in."), Markup()
    else:
        observation = _tree("The observation", lambda: life.observations[agent_t], pages, _link)
        followed = session.choices(_Followed).path
        history = guarded("The leaf over time", lambda: _history(life, agent_t, env_t, followed))
    left = heading("Observation", since) + observation
    outcome = join(_outcome(life, agent_t, env_t, pages, session.extras.action_names))
    return head + markup.columns(left, outcome, history, wide=0)


def _link(path: Keys) -> Markup:
    return markup.link("over time", "follow", repr(path))


def _tree(title: str, read: Callable[[], Any], pages: Pages, link: trees.Link = None) -> Markup:
    return guarded(title, lambda: trees.tree(read(), title, link, pages))


def _history(life: AgentView, agent_t: int, env_t: int, followed: str) -> Markup:
    observations = life.observations
    leaves = trees.numeric_leaves(observations[agent_t])
    if not leaves:
        return Markup()
    path = min(
        leaves,
        key=lambda p: (repr(p) != followed, "mask" in str(p), max(leaves[p].size, plots.MAX_LINES)),
    )
    reach = max(2, min(HISTORY_STEPS, HISTORY_ELEMENTS // leaves[path].size) // 2)
    first = max(agent_t - reach, min(life.shown.start, agent_t))
    steps = range(first, min(agent_t + reach + 1, life.held.stop - life.is_stand_in(life.held[-1])))
    series = {
        life.env_t(step): leaf.ravel()
        for step in steps
        if (leaf := trees.leaf_at(observations[step], path)) is not None
        and leaf.shape == leaves[path].shape
    }
    note = count(len(series), "observation")
    if len(series) < len(steps):
        note += f"; {len(steps) - len(series)} more lack this leaf or differ in shape"
    plot = plots.history(list(series), np.stack(list(series.values())), env_t)
    return heading(f"{path_text('obs', *path)} over time", note) + plot


def _violations(lanes: Lanes, lane: Lane, env_t: int, pages: Pages) -> Iterator[Markup]:
    """Those of this cell and of its whole step. The last cell also has those after the end."""
    found = [
        violation
        for (owner, t), group in lanes.violations(lane.chunk).items()
        if owner in (lane, None) and (t == env_t or (owner is lane and t > env_t == lane.last))
        for violation in group
    ]
    shown, controls = pages.window("violations", len(found), MAX_PARTS, "violations")
    for index in shown:
        violation, key = found[index], f"aside {index}"
        style = "epviz-note" if is_harmless(violation) else "epviz-error"
        yield tag("div", style, bold(violation.code), " ", violation.message)
        if violation.data is not None:
            draw = partial(trees.tree, violation.data, key, pages=pages)
            data = tag("div", "epviz-branch", guarded("What was set aside", draw))
            yield markup.fold(f"{key} fold", muted("what was set aside"), data)
    yield controls


def _notes(lane: Lane, agent_t: int | None, env_t: int) -> Iterator[str]:
    """What the agent is waiting on, and what the chunk's edges or its end do to this cell."""
    life, name = lane.life, lane.name
    upcoming = life.held.start if agent_t is None else agent_t + 1
    following = life.env_t(upcoming) if upcoming in life.held else None
    then = "is not in this chunk" if following is None else f"comes at env step {following:,}"
    if agent_t is None:
        which = "next" if life.held.start else "first"
        yield f"{name} is waiting for its {which} observation, which {then}."
    elif life.env_t(agent_t) < env_t:
        did = "acted on" if agent_t in life.acted else "has not acted on"
        then = "never comes" if following is None and life.end else then
        yield (
            f"{name} {did} its observation of env step {life.env_t(agent_t):,} (agent step "
            f"{agent_t:,}) and is waiting for the next one, which {then}."
        )
    if env_t < life.chunk.start:
        yield f"Lookback: this chunk's own steps start at env step {life.chunk.start:,}."
    if agent_t is not None and agent_t == life.crossing:
        owned = agent_t >= life.steps.start
        whose = "is this chunk's first step" if owned else "is no step of this slice"
        yield f"This transition crosses the left edge (hanging begin), and {whose}."
    if following is None and life.waiting and life.end is None:
        yield "This transition is still open at the right edge (hanging end)."
    if (end := life.end) is not None and end.env_t == env_t:
        flags = [flag for flag in ("terminated", "truncated") if getattr(end, flag)]
        if (place := place_of(life.episode)) and not place.ending_known:
            flags = []
        waited = end.repeated and not (agent_t is not None and life.is_stand_in(agent_t))
        repeat = " It was waiting, so its last observation is repeated." if waited else ""
        yield f"{name} is {' and '.join(flags) or 'done'} here.{repeat}"


def _outcome(
    life: AgentView, agent_t: int, env_t: int, pages: Pages, names: ActionNames
) -> Iterator[Markup]:
    acted, before = agent_t in life.acted, agent_t - 1
    if acted:
        yield guarded("Action", lambda: heading("Action", names.name(life, life.actions[agent_t])))
        yield _tree("The action", lambda: life.actions[agent_t], pages)
    else:
        final = "None: this is the final observation."
        yield heading("Action") + muted(final if life.end else "None yet: the chunk stops here.")
    if acted or life.payments_for(agent_t):
        yield heading("Reward", "for this action" if agent_t + 1 in life.held else "so far")
        yield _reward(life, agent_t, env_t, pages)
    if before in life.held and life.env_t(agent_t) == env_t and life.payments_for(before):
        yield heading("Previous reward", f"for the action of env step {life.env_t(before):,}")
        yield _reward(life, before, env_t, pages)
    if agent_t == 0 and life.env_t(0) == env_t and life.payments_for(None).amounts.any():
        yield heading("Reward before its first observation")
        yield _reward(life, None, env_t, pages)
    if life.chunk.inferred:
        yield markup.aside("RLlib keeps only sums, so when each was paid is inferred.")
    if acted and life.outputs:
        yield heading("Extra model outputs")
        yield _tree("The extra outputs", lambda: life.outputs_at(agent_t), pages)
    info = life.infos[agent_t]
    if info is None or (isinstance(info, dict) and not info):
        yield heading("Infos", "none")
    else:
        yield heading("Infos") + _tree("The infos", lambda: info, pages)
    if left_out := left_out_of(life.episode):
        yield markup.aside(left_out)


def _exact(reward: Any) -> str:
    array = host_array(reward)
    return repr(reward) if array is None else trees.exact(array)


def _reward(life: AgentView, agent_t: int | None, env_t: int, pages: Pages) -> Markup:
    """A transition's reward and its parts. The part that was paid at the cursor is bold."""

    def draw() -> Markup:
        payments = life.payments_for(agent_t)
        paid, times = np.flatnonzero(payments.amounts).tolist(), payments.env_t

        def part(at: int) -> str:
            amount = _exact(payments[at])
            what = "paid" if len(paid) == 1 else f"+{amount}" if amount[0].isdigit() else amount
            text = f"{what} at {times[at]:,}"
            return bold(text) if times[at] == env_t else text

        nearest = sorted(sorted(paid, key=lambda at: abs(times[at] - env_t))[:MAX_PARTS])
        detail = muted("= " * (len(paid) > 1), Markup(", ").join(map(part, nearest)))
        if len(paid) > len(nearest):
            key = f"parts of reward {agent_t}"
            shown, controls = pages.window(key, len(paid), trees.MAX_CHILDREN, "parts")
            every = muted(Markup(", ").join(part(paid[at]) for at in shown))
            more = muted(f"and {len(paid) - len(nearest):,} more")
            detail += markup.fold(key, more, (controls, every))
        return tag("div", "epviz-leaf", markup.chip(_exact(life.reward(agent_t))), detail)

    return guarded("The reward", draw)


PANEL = Panel("Step", render, {"follow": _follow})
