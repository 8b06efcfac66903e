"""The Policy panel: what the agent could have done at the cursor, and what the step taught."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from typing import Any

from gymnasium import spaces
from markupsafe import Markup

from epviz.checks.distributions import choices_of, drawn_in
from epviz.debugger.panels import second_opinion
from epviz.debugger.panels.odds import NEIGHBOURS, Move, odds, parts_of, value_line
from epviz.debugger.panels.teaching import what_it_taught
from epviz.debugger.session import Panel, Session
from epviz.drawing.briefs import number
from epviz.drawing.lanes import Lane
from epviz.drawing.scores import Scorer
from epviz.engine.view import AgentView
from epviz.envs.masks import mask_in
from epviz.io.formats.capture import settings_of
from epviz.report import markup
from epviz.report.markup import bold, guarded, join, muted


def render(session: Session) -> Markup:
    if session.state.cursor is None:
        return markup.aside("No agent has a step here.")
    lane, env_t = session.state.cursor
    life, agent_t = lane.life, lane.life.last_step_by(env_t)
    if agent_t is None or agent_t not in life.acted:
        why = "has not observed yet" if agent_t is None else "takes no action on this observation"
        return markup.paragraph(bold(lane.name), f" at env step {env_t:,} {why}.")
    since = life.env_t(agent_t)
    head = markup.paragraph(
        bold(lane.name),
        f" at env step {since:,}",
        ", its last choice before the cursor" * (since != env_t),
        lane.module and muted(f" · module {lane.module}"),
    )
    taught = guarded("What it taught", lambda: what_it_taught(session, lane, agent_t))
    if (scorer := session.extras.scorer) is not None:
        return head + markup.columns(*_side_by_side(session, scorer, lane, agent_t), taught, wide=2)
    policy = guarded("The policy", lambda: _recorded(session, life, agent_t))
    has_parts = isinstance(life.action_space, spaces.Dict | spaces.Tuple | spaces.MultiDiscrete)
    return head + markup.columns(policy, taught, wide=0 if has_parts else 1)


def choice_html(
    session: Session,
    agent: Hashable,
    space: Any,
    outputs: Mapping[str, Any] | None,
    action: Any,
    mask: Any,
) -> Markup:
    """The distribution and the value that a policy's outputs describe, for a move not yet made."""
    move = Move(agent, None, space, action, outputs or {}, mask, "would play")
    if (life := next((lane.life for lane in session.state.lanes.of(agent)), None)) is not None:
        move = move._replace(module_id=life.module_id, nearby=_nearby(life, life.acted.stop))
    return guarded(
        "The policy", lambda: join(odds(session, move, parts_of(move)), value_line(move))
    )


def _side_by_side(session: Session, scorer: Scorer, lane: Lane, agent_t: int) -> list[Markup]:
    life, env_t = lane.life, lane.life.env_t(agent_t)

    def recorded() -> Markup:
        head, value = markup.paragraph(bold("Recorded")), value_line(_move_at(life, agent_t))
        learning = session.state.lanes.learning_of(lane)
        if value is None and learning.has_values:
            taught = learning[lane.agent]
            if (at := taught.at(env_t)) is not None and not math.isnan(taught.value[at]):
                known = bold(number(taught.value[at]))
                value = markup.paragraph("Value ", known, muted(" in the Learner"))
        return join(head, _recorded(session, life, agent_t), value)

    def computed() -> Markup:
        return second_opinion.computed_now(session, scorer, lane, _move_at(life, agent_t), env_t)

    return [guarded("The policy", recorded), guarded("The given policy", computed)]


def _recorded(session: Session, life: AgentView, agent_t: int) -> Markup:
    choices = choices_of(life, _around(agent_t))
    move = _move_at(life, agent_t)
    if choices is None or agent_t not in choices.steps:
        return join(odds(session, move, None))
    return join(odds(session, move, choices.parts, agent_t - choices.steps.start))


def _move_at(life: AgentView, agent_t: int) -> Move:
    return Move(
        life.id,
        life.module_id,
        life.action_space,
        life.actions[agent_t],
        life.outputs_at(agent_t),
        None if life.pruned else mask_in(life.observations[agent_t], life.infos[agent_t]),
        rescales=settings_of(life.episode).config.get("normalize_actions"),
        by_rllib=life.chunk.provenance.by_rllib or "weights_seq_no" in life.output_names,
        nearby=_nearby(life, agent_t),
    )


def _around(agent_t: int) -> range:
    return range(agent_t - NEIGHBOURS, agent_t + NEIGHBOURS + 1)


def _nearby(life: AgentView, agent_t: int) -> list[tuple[Any, Mapping[str, Any]]]:
    if drawn_in(life.outputs) is None:
        return []
    return [(life.actions[t], life.outputs_at(t)) for t in _around(agent_t) if t in life.acted]


PANEL = Panel("Policy", render, second_opinion.COMMANDS)
