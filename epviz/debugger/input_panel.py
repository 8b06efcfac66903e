"""The Model input panel: the input dict at the cursor, and where each value came from."""

from __future__ import annotations

import importlib.util
from html import escape
from typing import Any

from epviz.debugger import batch_tables, input_tables, markup
from epviz.debugger.markup import failure
from epviz.debugger.models import Models
from epviz.debugger.pager import Pager
from epviz.debugger.panels import Panel
from epviz.debugger.state import State
from epviz.debugger.view_form import ViewForm
from epviz.drawing.lanes import Lane, Lanes
from epviz.drawing.overlay import Lit
from epviz.engine import EpisodeError, concat
from epviz.engine.chunks import tracks_of
from epviz.rllib.collector import collector_inputs
from epviz.rllib.connectors import has_been_through_runner, may_rewrite, step_through
from epviz.views.inputs import Element, agents_of, build
from epviz.views.series import Agent, Origin
from epviz.views.view_sets import ViewSet

_BESIDE = ("epviz alone", "beside RLlib's AgentCollector", "your RLlib pipeline")
_ALONE, _COLLECTOR, _PIPELINE = range(len(_BESIDE))


class InputPanel(Panel):
    title = "Model input"

    def __init__(self, models: Models) -> None:
        self._models = models
        self._form = ViewForm(models)
        self._training = False
        self._beside = _ALONE
        self._piece: int | None = None
        self._pager = Pager()

    def react(self, name: str, value: str, state: State) -> None:
        if name == "mode":
            self._training = value == "1"
        elif name == "beside":
            self._beside = int(value)
        elif name == "stage":
            self._piece = int(value)
        elif name == "page":
            self._pager.turn(int(value), state.cursor)
        elif state.cursor is not None:
            lane = state.cursor.lane
            self._form.react(name, value, lane.track.module_id, lambda v: _try_out(lane, v))

    def render(self, state: State) -> str:
        self.lit = []
        if state.cursor is None:
            return markup.aside("No agent has a step here.")
        lane, env_t = state.cursor
        track = lane.track
        row = track.last_row_by(env_t)
        html = self._head(lane, row, env_t, state.lanes.title(lane.chunk))
        if (reason := self._no_input(lane, row)) is not None:
            return html + markup.note(reason)
        if track.obs_t[row] != env_t:
            html += markup.note(
                f"{lane.name} is waiting at env step {env_t:,}, so its model is not called there. "
                "This is its last input."
            )
        if self._beside == _PIPELINE:
            return html + self._pipeline(state, lane, track.obs_t[row])
        html += "" if self._training else _recorded(state, lane, track.obs_t[row])
        html += markup.heading("Rebuilt", "from the episode and these views")
        return html + self._inputs(state, lane, row)

    def _head(self, lane: Lane, row: int, env_t: int, chunk: str) -> str:
        track = lane.track
        where = f" at env step {env_t:,}"
        if row >= 0:
            where = f" at env step {track.obs_t[row]:,}, agent step {track.t0 + row:,}"
        parts = [f"<span><b>{escape(lane.name)}</b>{where}, {escape(chunk)}</span>"]
        if self._beside != _PIPELINE:
            parts.append(markup.select("mode", "mode", ["acting", "training"], int(self._training)))
            parts.append(markup.button("+ add view", "add"))
        if importlib.util.find_spec("ray") is not None:
            options = _BESIDE[: 2 + (self._models.env_to_module is not None)]
            parts.append(markup.select("beside", "compare", options, self._beside))
        if self._beside != _PIPELINE:
            parts.append(input_tables.legend())
        return markup.bar(*parts)

    def _no_input(self, lane: Lane, row: int) -> str | None:
        track = lane.track
        if row < 0:
            return f"{lane.name} has not observed yet in this chunk, so its model gets nothing."
        if track.pruned or row < track.back:
            return f"This chunk does not hold the observation that {lane.name} last acted on."
        if self._training and self._beside != _PIPELINE:
            if row < track.first:
                return "This step is lookback. It is trained on in the chunk that owns it."
            if row == len(track.obs_t) - 1:
                return "No complete transition starts here, so this chunk has no row to train on."
        return None

    def _inputs(self, state: State, lane: Lane, row: int) -> str:
        agent, views = _agent(lane), self._models.views_of(lane.track.module_id)
        theirs, notes = None, ""
        if self._beside == _COLLECTOR:
            theirs, notes = self._collected(state, lane, row, views)
        rows, unused = [], []
        for index, (key, view) in enumerate(views.items()):
            edit = markup.link("edit", f"edit={index}")
            if self._form.is_editing(key):
                rows.append(self._form.render())
            elif not (view.used_for_training if self._training else view.used_for_compute_actions):
                unused.append(markup.link(key, f"edit={index}"))
            else:
                try:
                    inputs = build(agent, ViewSet({key: view}), row, self._training)
                except ValueError as error:
                    cells = [*input_tables.asked(key, key, view), "", markup.error_line(str(error))]
                    rows.append(markup.row([*cells, *[""] * (theirs is not None), edit]))
                    continue
                rows += input_tables.rows_of(lane, key, view, inputs, theirs, edit)
                self.lit = [*self.lit, *_source_cells(state, lane, inputs.elements[key])]
                notes += "".join(input_tables.lost_history(lane, m, inputs) for m in inputs.missing)
        if self._form.is_adding:
            rows.append(self._form.render())
        html = markup.table([*input_tables.HEADS, *["RLlib"] * (theirs is not None), ""], rows)
        if unused:
            when = "training" if self._training else "acting"
            html += markup.bar(markup.muted(f"not used when {when}:"), *unused)
        framed = (
            "The timeline frames the cells that these values come from, dotted if they are lost."
        )
        return html + notes + markup.aside(framed)

    def _collected(
        self, state: State, lane: Lane, row: int, views: ViewSet
    ) -> tuple[dict[str, Any] | None, str]:
        """RLlib's collector keeps history across cuts, so it gets the earlier chunks too."""
        try:
            whole = concat(state.lanes.chunks[state.lanes.group(lane.chunk).start : lane.chunk + 1])
        except EpisodeError:
            whole = lane.episode
        agent = next(agent for agent in agents_of(whole) if agent.agent_id == lane.agent)
        try:
            at = agent.track.row_at(lane.track.obs_t[row])
            return collector_inputs(agent, views, at, self._training), ""
        except Exception as error:
            return None, failure("RLlib's AgentCollector raised", error)

    def _pipeline(self, state: State, lane: Lane, env_t: int) -> str:
        models = self._models
        if env_t < lane.window.start:
            return markup.aside("This step is lookback. Pick it in the chunk before.")
        lane = _as_the_env_gave_it(state.lanes, lane, env_t)
        caveat = _caveat(lane) if may_rewrite(models.env_to_module) else ""
        now = lane.episode[: env_t - lane.window.start]
        pieces = step_through(models.env_to_module, [now], models.rl_module)
        stages = list(map(batch_tables.stage_of_piece, pieces)) or [batch_tables.Stage("none", {})]
        chosen = len(stages) - 1 if self._piece is None else min(self._piece, len(stages) - 1)
        tables = stages[chosen].tables
        module_id = lane.track.module_id if len(tables) != 1 else next(iter(tables))
        lines = tables[module_id].lines if module_id in tables else []
        here = next((i for i, line in enumerate(lines) if line.agent == lane.agent), None)
        shown = self._pager.lines(len(lines), here or 0, state.cursor)
        strip = batch_tables.stage_strip(stages, chosen)
        return caveat + strip + batch_tables.render(stages, chosen, module_id, shown, here)


def _recorded(state: State, lane: Lane, env_t: int) -> str:
    """What a capture saw the model get. RLlib's chunks borrow it from the true episode."""
    for track in tracks_of(lane.agent, state.lanes.chunks):
        if env_t in track.inputs:
            heading = markup.heading("Recorded", "as the model really got it")
            return heading + input_tables.recorded(track.inputs[env_t])
    return ""


def _caveat(lane: Lane) -> str:
    """What to know about a pipeline whose pieces may rewrite the episode."""
    if has_been_through_runner(lane.episode):
        return markup.note(
            "This chunk comes from an env runner, so your pieces have already run on it. One that "
            "rewrites observations does so a second time here. Show a capture instead, which has "
            "the env's own."
        )
    return markup.aside("A piece with a state, such as a filter, uses the one it has now.")


def _as_the_env_gave_it(lanes: Lanes, lane: Lane, env_t: int) -> Lane:
    """For a cell of RLlib's chunks, the true episode's lane, if it has that step."""
    if lanes.is_own(lane) or lanes.beneath.is_another:
        return lane
    own = filter(lanes.is_own, lanes.of(lane.agent))
    return next((one for one in own if one.window.start <= env_t <= one.last), lane)


def _agent(lane: Lane) -> Agent:
    index = list(lane.window.tracks).index(lane.agent)
    return Agent(lane.window, lane.agent, lane.track, lane.episode.id_, index)


def _try_out(lane: Lane, views: ViewSet) -> None:
    """Raises if the views cannot be built for this agent."""
    if len(lane.track.obs_t) > lane.track.back and not lane.track.pruned:
        for training in (False, True):
            build(_agent(lane), views, len(lane.track.obs_t) - 1, training)


def _source_cells(state: State, lane: Lane, elements: list[Element]) -> list[Lit]:
    """Lost steps are lit in the earlier chunks that still have them."""
    so_far = range(state.lanes.group(lane.chunk).start, lane.chunk + 1)
    lanes = [one for one in state.lanes.of(lane.agent) if one.chunk in so_far]
    lit = []
    for element in elements[-200:]:
        env_t, missing = element.env_t, element.origin is Origin.MISSING
        if env_t is None or element.origin is Origin.NOT_KNOWN_YET:
            continue
        holder = next((one for one in reversed(lanes) if one.first <= env_t), None)
        if holder is not None:
            lit.append(Lit(holder, env_t, missing))
    return lit
