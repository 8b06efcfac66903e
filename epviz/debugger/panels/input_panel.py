"""The Model input panel: the input dict at the cursor, and where each value came from."""

from __future__ import annotations

import importlib.util
from dataclasses import dataclass
from functools import partial
from typing import Any

from markupsafe import Markup

from epviz.debugger.panels import batch_tables, input_tables, opening, pager, view_form
from epviz.debugger.session import Panel, Session, Sheet
from epviz.debugger.session.state import State
from epviz.drawing.lanes import Lane, Lanes
from epviz.drawing.overlay import Lit
from epviz.engine import EpisodeError, MultiAgentEpisode, concat
from epviz.engine.multi_agent import DEFAULT_MODULE_ID
from epviz.engine.view import ChunkView
from epviz.io.formats.capture import settings_of
from epviz.report import markup
from epviz.rllib.collector import collector_inputs
from epviz.rllib.connectors import (
    MAX_HISTORY,
    RefusedStepError,
    has_been_through_runner,
    may_rewrite,
    step_through_acting,
)
from epviz.views.inputs import Element, build
from epviz.views.series import Origin
from epviz.views.view_sets import ViewSet

_BESIDE = ("epviz alone", "beside RLlib's AgentCollector", "your RLlib pipeline")
_ALONE, _COLLECTOR, _PIPELINE = range(len(_BESIDE))


@dataclass(frozen=True)
class _InputChoices:
    training: int = 0
    beside: int = _ALONE
    stage: int | None = None  # None follows the pipeline's last piece.


def render(session: Session) -> Sheet:
    state, chosen = session.state, session.choices(_InputChoices)
    if state.cursor is None:
        return Sheet(markup.aside("No agent has a step here."))
    lane, env_t = state.cursor
    agent_t = lane.life.last_step_by(env_t)
    html = _head(session, lane, agent_t, env_t) + view_form.render(session)
    if agent_t is None:
        nothing = f"{lane.name} has not observed yet in this chunk, so its model gets nothing."
        return Sheet(html + markup.note(nothing))
    if reason := _no_input(lane, agent_t, bool(chosen.training) and chosen.beside != _PIPELINE):
        return Sheet(html + markup.note(reason))
    if (seen_at := lane.life.env_t(agent_t)) != env_t:
        html += markup.note(
            f"{lane.name} is waiting at env step {env_t:,}, so its model is not called there. "
            "This is its last input."
        )
    if chosen.beside == _PIPELINE or not chosen.training:
        html += _recorded(session, lane, seen_at)
    if chosen.beside == _PIPELINE:
        return Sheet(html + _pipeline(session, lane, seen_at))
    table, lit = _inputs(session, lane, agent_t)
    basis = "from the episode and these views"
    if not session.models.has_views(lane.life.module_id):
        basis += ". You gave none for this module, so the default ones are only examples."
    return Sheet(html + markup.heading("Rebuilt", basis) + table, lit)


def _head(session: Session, lane: Lane, agent_t: int | None, env_t: int) -> Markup:
    chosen, where = session.choices(_InputChoices), f" at env step {env_t:,}"
    if agent_t is not None:
        where = f" at env step {lane.life.env_t(agent_t):,}, agent step {agent_t:,}"
    where += f", {session.state.lanes.title(lane.chunk)}"
    options = _BESIDE[: 2 + (session.models.env_to_module is not None)]
    ours = chosen.beside != _PIPELINE
    return markup.bar(
        markup.tag("span", "", markup.bold(lane.name), where),
        markup.choice("mode", ["acting", "training"], chosen.training, "choose", "training") * ours,
        markup.button("+ add view", "edit", None) * ours,
        markup.choice("compare", options, chosen.beside, "choose", "beside")
        * (importlib.util.find_spec("ray") is not None),
        input_tables.legend() * ours,
    )


def _no_input(lane: Lane, agent_t: int, training: bool) -> str | None:
    life = lane.life
    if life.pruned or agent_t not in life.shown:
        return f"This chunk does not hold the observation that {lane.name} last acted on."
    if training and agent_t < life.steps.start:
        return "This step is lookback. It is trained on in the chunk that owns it."
    if training and agent_t not in life.steps:
        return "No complete transition starts here, so this chunk has no row to train on."
    if not training and life.end is not None and agent_t not in life.acted:
        return f"This is {lane.name}'s final observation, so no model is called to act on it."
    return None


def _inputs(session: Session, lane: Lane, agent_t: int) -> Sheet:
    chosen, lanes = session.choices(_InputChoices), session.state.lanes
    views, training = session.models.views_of(lane.life.module_id), bool(chosen.training)
    theirs: dict[str, Any] | None = None
    rows, unused, notes, lit = [], [], [], []
    if chosen.beside == _COLLECTOR:
        try:
            life = ChunkView(_with_earlier_chunks(lanes, lane)).agents[lane.agent]
            theirs = collector_inputs(life, views, agent_t, training)
        except Exception as error:
            notes.append(markup.failure("RLlib's AgentCollector raised", error))
    for key, view in views.items():
        edit = markup.link("edit", "edit", key)
        if not (view.used_for_training if training else view.used_for_compute_actions):
            unused.append(markup.link(key, "edit", key))
            continue
        try:
            inputs = build(lane.life, ViewSet({key: view}), agent_t, training)
        except ValueError as error:
            cells = [*input_tables.asked(key, key, view), "", markup.error_line(str(error))]
            rows.append(markup.row([*cells, *[""] * (theirs is not None), edit]))
            continue
        rows += input_tables.rows_of(lane, key, view, inputs, theirs, edit, session.pages)
        lit += _source_cells(lanes, lane, inputs.elements[key])
        if view._asked_by != "default":
            notes += (input_tables.lost_history(lanes, lane, m, inputs) for m in inputs.missing)
    html = markup.table([*input_tables.HEADS, *["RLlib"] * (theirs is not None), ""], rows)
    if unused:
        when = "training" if training else "acting"
        html += markup.bar(markup.muted(f"not used when {when}:"), unused)
    framed = "The timeline frames the cells that these values come from, dotted if they are lost."
    return Sheet(markup.join(html, notes, markup.aside(framed)), lit)


def _with_earlier_chunks(lanes: Lanes, lane: Lane) -> MultiAgentEpisode:
    """RLlib's collector and pipelines have seen the steps before a cut, so they get those too."""
    try:
        return concat(lanes.chunks[lanes.group(lane.chunk).start : lane.chunk + 1])
    except EpisodeError:
        return lane.episode


def _pipeline(session: Session, lane: Lane, env_t: int) -> Markup:
    models, lanes = session.models, session.state.lanes
    lane = _as_the_runner_had_it(lanes, lane, env_t)
    rewrites = may_rewrite(models.env_to_module)
    replay = rewrites and not has_been_through_runner(lane.episode)
    episode = lane.episode
    if replay:
        episode = session.memo("so far", lane.chunk, lambda: _with_earlier_chunks(lanes, lane))
    if env_t < episode.env_t_started:
        return markup.aside("This step is lookback. Pick it in the chunk before.")
    run = partial(
        step_through_acting, models.env_to_module, episode, env_t, rl_module=models.rl_module
    )
    caveat = _caveat(episode, env_t, replay) if rewrites else Markup()
    try:
        pieces = list(run(_cuts(session.state, lane) if replay else None))
    except RefusedStepError as refusal:
        pieces, caveat = list(run(None)), markup.failure(str(refusal), refusal.__cause__ or refusal)
        caveat += markup.note(
            "So your pieces ran on this step alone. One that reads earlier observations got them "
            "as the env gave them, and not as your pieces would have rewritten them."
        )
    stages = list(map(batch_tables.stage_of_piece, pieces)) or [batch_tables.Stage("none", {})]
    chosen = batch_tables.position(stages, session.choices(_InputChoices).stage)
    tables = stages[chosen].tables
    alone = len(ChunkView(episode).agents) == 1 and DEFAULT_MODULE_ID in tables
    module_id = DEFAULT_MODULE_ID if alone else lane.life.module_id
    lines = tables[module_id].lines if module_id in tables else []
    here = next((i for i, line in enumerate(lines) if line.agent == lane.agent), None)
    return markup.join(
        markup.heading("Rebuilt", "by a copy of your pipeline"),
        caveat,
        batch_tables.stand_in_note(session),
        batch_tables.render(session, stages, chosen, module_id, here),
    )


def _cuts(state: State, lane: Lane) -> dict[int, int]:
    """The env steps at which the episode was cut, here or by RLlib, each with its lookback."""
    views = (state.lanes.views[index] for index in state.lanes.group(lane.chunk))
    cuts = {view.start: view.lookback for view in views}
    for chunk in state.handed_on():
        horizon = settings_of(chunk).episode_lookback_horizon
        cuts[chunk.env_t_started] = ChunkView(chunk).lookback if horizon is None else horizon
    return cuts


def _recorded(session: Session, lane: Lane, env_t: int) -> Markup:
    """What a capture saw the model get. RLlib's chunks borrow it from the true episode."""
    lanes = session.state.lanes
    for other in lanes.of(lane.agent):
        same_run = other.chunk in lanes.group(lane.chunk) or lane.chunk in lanes.handed_on
        if same_run and env_t in other.life.inputs:
            table = input_tables.recorded(other.life.inputs[env_t], session.pages)
            return markup.heading("Recorded", "as the model really got it") + table
    return Markup()


def _caveat(episode: MultiAgentEpisode, env_t: int, replayed: bool) -> Markup:
    """What to know about a pipeline whose pieces may rewrite the episode."""
    if not replayed:
        return markup.note(
            "This chunk comes from an env runner, so your pieces have already run on it. One that "
            "rewrites observations does so a second time here. Show a capture instead, which has "
            "the env's own."
        )
    steps = "every earlier step"
    if first := max(episode.env_t_started, env_t - MAX_HISTORY):
        steps = f"the env steps from about {first:,} on, as if the episode began there"
    return markup.aside(
        f"Your pieces first ran on {steps}. One with a state, such as a filter, started from the "
        "state that it has now."
    )


def _as_the_runner_had_it(lanes: Lanes, lane: Lane, env_t: int) -> Lane:
    """The first lane with that step, since a runner builds the input before it cuts there.

    For a cell of RLlib's chunks it is the true episode's, which has the env's own observations.
    """
    group = lanes.group(lane.chunk if lanes.beneath.is_another else 0)
    holders = (one for one in lanes.of(lane.agent) if one.chunk in group and not one.life.pruned)
    return next((one for one in holders if one.life.chunk.start <= env_t <= one.last), lane)


def _source_cells(lanes: Lanes, lane: Lane, elements: list[Element]) -> list[Lit]:
    """Lost steps are lit in the earlier chunks that still have them."""
    so_far = range(lanes.group(lane.chunk).start, lane.chunk + 1)
    holders = [one for one in reversed(lanes.of(lane.agent)) if one.chunk in so_far]
    lit = []
    for _, _, env_t, origin in elements[-200:]:
        if env_t is not None and origin is not Origin.NOT_KNOWN_YET:
            cells = [
                Lit(one, env_t, origin is Origin.MISSING) for one in holders if one.first <= env_t
            ]
            lit += cells[:1]
    return lit


def _choose(session: Session, name: str, value: int) -> None:
    session.choose(_InputChoices, **{name: value})


PANEL = Panel(
    "Model input",
    render,
    {"choose": _choose, "page": pager.turn, **opening.COMMANDS, **view_form.COMMANDS},
)
