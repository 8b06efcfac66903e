"""The Model input panel: the input dict at the cursor, and where each value came from."""

from __future__ import annotations

import importlib.util
from html import escape
from typing import Any

import numpy as np

from epviz.engine import EpisodeError, concat
from epviz.engine.values import same
from epviz.rllib.collector import collector_inputs
from epviz.rllib.connectors import step_through
from epviz.timeline.figure import Lit
from epviz.timeline.lanes import Lane
from epviz.timeline.values import brief
from epviz.views.inputs import Element, InputDict, MissingHistory, agents_of, build
from epviz.views.requirement import ViewRequirement
from epviz.views.series import Agent, Origin
from epviz.views.view_sets import ViewSet
from epviz.widgets import batch_tables, markup, values
from epviz.widgets.models import Models
from epviz.widgets.panels import Panel, failure
from epviz.widgets.state import State
from epviz.widgets.view_form import ViewForm

MAX_OFFSETS = 12
_CLASSES = {
    Origin.RECORDED: "recorded",
    Origin.LOOKBACK: "lookback",
    Origin.PADDING: "padding",
    Origin.NOT_KNOWN_YET: "unknown",
    Origin.MISSING: "missing",
}
# A mark in the text too, so that no meaning rests on colour.
_MARKS = {Origin.LOOKBACK: "↩ ", Origin.PADDING: "pad ", Origin.NOT_KNOWN_YET: "? "}
_KEYS = {Origin.LOOKBACK: "↩ lookback", Origin.NOT_KNOWN_YET: "? not known yet"}
_BESIDE = ("epviz alone", "beside RLlib's AgentCollector", "your RLlib pipeline")


class InputPanel(Panel):
    title = "Model input"

    def __init__(self, models: Models) -> None:
        self._models = models
        self._form = ViewForm(models)
        self._training = False
        self._beside = 0
        self._piece: int | None = None
        self._page = 0

    def react(self, action: str, state: State) -> None:
        name, _, value = action.partition("=")
        if name == "mode":
            self._training = value == "1"
        elif name == "beside":
            self._beside = int(value)
        elif name == "stage":
            self._piece = int(value)
        elif name == "page":
            self._page = int(value)
        elif state.cursor is not None:
            lane = state.cursor.lane
            self._form.react(name, value, lane.track.module_id, lambda v: _try_out(lane, v))

    def render(self, state: State) -> str:
        self.lit = []
        if state.cursor is None:
            return f"<p>{markup.muted('No agent has a step here.')}</p>"
        lane, env_t = state.cursor
        track = lane.track
        row = track.last_row_by(env_t)
        html = self._head(lane, row, env_t, state.lanes.title(lane.chunk))
        if (reason := self._no_input(lane, row)) is not None:
            return f'{html}<p class="epviz-note">{escape(reason)}</p>'
        if track.obs_t[row] != env_t:
            note = (
                f"{lane.name} is waiting at env step {env_t:,}, so its model is not called there."
            )
            html += f'<p class="epviz-note">{escape(note)} This is its last input.</p>'
        if self._beside == 2:
            return html + self._pipeline(lane, track.obs_t[row])
        recorded = "" if self._training else _recorded(state, lane, track.obs_t[row])
        return (
            html
            + recorded
            + _heading("Rebuilt", "from the episode and these views")
            + self._inputs(state, lane, row)
        )

    def _head(self, lane: Lane, row: int, env_t: int, chunk: str) -> str:
        track = lane.track
        where = f" at env step {env_t:,}"
        if row >= 0:
            where = f" at env step {track.obs_t[row]:,}, agent step {track.t0 + row:,}"
        parts = [f"<span><b>{escape(lane.name)}</b>{where}, {escape(chunk)}</span>"]
        if self._beside != 2:
            parts.append(markup.select("mode", "mode", ["acting", "training"], int(self._training)))
            parts.append(markup.button("+ add view", "add"))
        if importlib.util.find_spec("ray") is not None:
            options = _BESIDE[: 2 + (self._models.env_to_module is not None)]
            parts.append(markup.select("beside", "compare", options, self._beside))
        if self._beside != 2:
            key = (markup.tag(_KEYS.get(o, o.value), kind) for o, kind in _CLASSES.items())
            parts.append(f'<span class="epviz-right">{" ".join(key)}</span>')
        return markup.bar(*parts)

    def _no_input(self, lane: Lane, row: int) -> str | None:
        track = lane.track
        if row < 0:
            return f"{lane.name} has not observed yet in this chunk, so its model gets nothing."
        if track.pruned or row < track.back:
            return f"This chunk does not hold the observation that {lane.name} last acted on."
        if self._training and self._beside != 2:
            if row < track.first:
                return "This step is lookback. It is trained on in the chunk that owns it."
            if row == len(track.obs_t) - 1:
                return "No complete transition starts here, so this chunk has no row to train on."
        return None

    def _inputs(self, state: State, lane: Lane, row: int) -> str:
        agent, views = _agent(lane), self._models.views_of(lane.track.module_id)
        theirs, notes = self._collected(state, lane, row, views) if self._beside else (None, "")
        rows, unused = [], []
        for index, (key, view) in enumerate(views.items()):
            edit = markup.button("edit", f"edit={index}", link=True)
            if self._form.is_editing(key):
                rows.append(self._form.render())
            elif not (view.used_for_training if self._training else view.used_for_compute_actions):
                unused.append(markup.button(key, f"edit={index}", link=True))
            else:
                try:
                    inputs = build(agent, ViewSet({key: view}), row, self._training)
                except ValueError as error:
                    cells = [*_asked(key, key, view), "", markup.error_line(str(error))]
                    rows.append(markup.row([*cells, *[""] * (theirs is not None), edit]))
                    continue
                rows += _rows(lane, key, view, inputs, theirs, edit)
                self.lit = [*self.lit, *_source_cells(state, lane, inputs.elements[key])]
                notes += "".join(_lost(lane, missing, inputs) for missing in inputs.missing)
        if self._form.is_adding:
            rows.append(self._form.render())
        heads = ["key", "source", "shift", "from", "shape", "values, oldest first"]
        html = markup.table([*heads, *["RLlib"] * (theirs is not None), ""], rows)
        if unused:
            when = "training" if self._training else "acting"
            html += markup.bar(markup.muted(f"not used when {when}:"), *unused)
        framed = (
            "The timeline frames the cells that these values come from, dotted if they are lost."
        )
        return html + notes + f"<p>{markup.muted(framed)}</p>"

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

    def _pipeline(self, lane: Lane, env_t: int) -> str:
        window, models = lane.window, self._models
        if env_t < window.start:
            return f"<p>{markup.muted('This step is lookback. Pick it in the chunk before.')}</p>"
        now = lane.episode[: env_t - window.start]
        pieces = step_through(models.env_to_module, [now], models.rl_module)
        stages = list(map(batch_tables.stage_of_piece, pieces)) or [batch_tables.Stage("none", {})]
        chosen = len(stages) - 1 if self._piece is None else min(self._piece, len(stages) - 1)
        tables = stages[chosen].tables
        module_id = lane.track.module_id if len(tables) != 1 else next(iter(tables))
        lines = tables[module_id].lines if module_id in tables else []
        here = next((i for i, line in enumerate(lines) if line.agent == lane.agent), None)
        page = min(self._page, max(len(lines) - 1, 0) // batch_tables.LINES_PER_PAGE)
        strip = batch_tables.stage_strip(stages, chosen)
        return strip + batch_tables.render(stages, chosen, module_id, page, here)


def _heading(title: str, note: str) -> str:
    return f"<h4>{title} {markup.muted(note)}</h4>"


def _recorded(state: State, lane: Lane, env_t: int) -> str:
    """What a capture saw the model get. RLlib's chunks borrow it from the true episode."""
    tracks = (group[lane.agent].track for group in state.lanes.by_chunk if lane.agent in group)
    inputs = next((track.inputs[env_t] for track in tracks if env_t in track.inputs), None)
    if inputs is None:
        return ""
    rows = []
    for key, value in inputs.items():
        for name, leaf in markup.flat_leaves(value, str(key)):
            chip = _folded(
                leaf[0] if np.ndim(leaf) else leaf, "", "recorded", "", f"recorded {name}"
            )
            rows.append(markup.row([markup.code(name), markup.code(markup.shape_text(leaf)), chip]))
    table = markup.table(["key", "shape", "value"], rows)
    return _heading("Recorded", "as the model really got it") + table


def _agent(lane: Lane) -> Agent:
    index = list(lane.window.tracks).index(lane.agent)
    return Agent(lane.window, lane.agent, lane.track, lane.episode.id_, index)


def _try_out(lane: Lane, views: ViewSet) -> None:
    """Raises if the views cannot be built for this agent."""
    if len(lane.track.obs_t) > lane.track.back and not lane.track.pruned:
        for training in (False, True):
            build(_agent(lane), views, len(lane.track.obs_t) - 1, training)


def _asked(name: str, key: str, view: ViewRequirement) -> list[str]:
    source = (view.data_col or key) + name[len(key) :]
    return [markup.code(name), markup.code(source), escape(str(view.shift)), view._asked_by]


def _rows(
    lane: Lane,
    key: str,
    view: ViewRequirement,
    inputs: InputDict,
    theirs: dict[str, Any] | None,
    edit: str,
) -> list[str]:
    """A table row for each leaf of a view."""
    elements = inputs.elements[key]
    others = dict(markup.flat_leaves(theirs[key], key)) if theirs and key in theirs else {}
    rows = []
    for name, leaf in markup.flat_leaves(inputs[key], key):
        ours = _entries(leaf, len(elements))
        shown = _shown(len(elements))
        chips = [_chip(ours[i], elements[i], f"{name} {i}") if i >= 0 else "…" for i in shown]
        if (view.data_col or key) == "rewards" and len(elements) == 1:
            chips.append(markup.muted(_reward_parts(lane, elements[0])))
        cells = [*_asked(name, key, view), markup.code(markup.shape_text(leaf)), markup.bar(*chips)]
        if theirs is not None:
            cells.append(_beside(ours, others.get(name), shown))
        rows.append(markup.row([*cells, edit]))
        edit = ""
    return rows


def _entries(leaf: Any, count: int) -> list[Any]:
    return [leaf[0]] if count == 1 else list(leaf[0])


def _shown(count: int) -> list[int]:
    """The offsets that get a chip, with -1 for those in between."""
    every = list(range(count))
    return every if count <= MAX_OFFSETS else [*every[:3], -1, *every[4 - MAX_OFFSETS :]]


def _chip(value: Any, element: Element, fold: str) -> str:
    origin = element.origin
    hover = f"offset {element.offset}: agent step {element.agent_t}, {origin.value}"
    if origin is Origin.MISSING:
        hover += f", so the model gets {markup.value_text(value)[0]}"
        return markup.tag("missing", "missing", hover)
    return _folded(value, _MARKS.get(origin, ""), _CLASSES[origin], hover, fold)


def _folded(value: Any, mark: str, kind: str, hover: str, fold: str) -> str:
    """A chip, which unfolds to the whole value if it cannot hold it."""
    text, whole = markup.value_text(value)
    chip = markup.tag(mark + text, kind, hover)
    if whole:
        return chip
    tree = values.tree(value, fold)
    return f'<details data-fold="{escape(fold)}"><summary>{chip}</summary>{tree}</details>'


def _beside(ours: list[Any], leaf: Any, shown: list[int]) -> str:
    if leaf is None:
        return markup.tag("≠ left out", "differs")
    theirs = [leaf[0]] if len(ours) == 1 or not leaf[0].shape else list(leaf[0])
    if len(theirs) != len(ours):
        return markup.tag(f"≠ {markup.shape_text(leaf)}", "differs")
    equal = list(map(same, ours, theirs))
    if all(equal):
        return '<span class="epviz-good">✓ same</span>'
    return markup.bar(
        *(
            "…"
            if i < 0
            else markup.tag(
                ("" if equal[i] else "≠ ") + markup.value_text(theirs[i])[0],
                "padding" if equal[i] else "differs",
            )
            for i in shown
        )
    )


def _reward_parts(lane: Lane, element: Element) -> str:
    track = lane.track
    if element.origin not in (Origin.RECORDED, Origin.LOOKBACK):
        return ""
    events = track.events_of(element.agent_t - track.t0)
    amounts = lane.amounts(events.start, events.stop)
    parts = [
        f"{'+' if amount > 0 else ''}{brief(amount)} at {track.reward_t[event]:,}"
        for event, amount in zip(events, amounts, strict=True)
        if amount
    ]
    return "= " + ", ".join(parts[:6]) + (", …" if parts[6:] else "") if parts[1:] else ""


def _source_cells(state: State, lane: Lane, elements: list[Element]) -> list[Lit]:
    """Lost steps are lit in the earlier chunks that still have them."""
    lit = []
    for element in elements[-200:]:
        env_t, missing = element.env_t, element.origin is Origin.MISSING
        if env_t is None or element.origin is Origin.NOT_KNOWN_YET:
            continue
        groups = reversed(
            state.lanes.by_chunk[state.lanes.group(lane.chunk).start : lane.chunk + 1]
        )
        lanes = (group[lane.agent] for group in groups if lane.agent in group)
        if (holder := next((one for one in lanes if one.first <= env_t), None)) is not None:
            lit.append(Lit(holder, env_t, missing))
    return lit


def _lost(lane: Lane, missing: MissingHistory, inputs: InputDict) -> str:
    lost = (e.agent_t for e in inputs.elements[missing.key] if e.origin is Origin.MISSING)
    first, *rest = sorted({max(agent_t, missing.agent_t) for agent_t in lost})
    steps = f"step {first:,}"
    if rest:
        steps = f"steps {first:,} {'and' if len(rest) == 1 else 'to'} {rest[-1]:,}"
    text = (
        f"{missing.key} needs {lane.name}'s {steps}, which this chunk no longer holds. A lookback "
        f"of {missing.lookback:,} would keep {'them' if rest else 'it'}."
    )
    return f'<p class="epviz-bad">{escape(text)}</p>'
