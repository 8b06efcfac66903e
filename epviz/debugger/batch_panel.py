"""The Train batch panel: each module's batch after each stage."""

from __future__ import annotations

from typing import Any

from epviz.debugger import batch_tables, markup
from epviz.debugger.batch_tables import Line, Stage, Table
from epviz.debugger.models import Models
from epviz.debugger.pager import Pager
from epviz.debugger.panels import Panel
from epviz.debugger.state import State
from epviz.debugger.viewport import Cursor
from epviz.engine import MultiAgentEpisode
from epviz.rllib.connectors import has_been_through_runner, may_rewrite, step_through
from epviz.views.batch import new_draft, run_stages
from epviz.views.stages import STAGES

MAX_STEPS = 4000
"""The batch is built for about so many agent steps around the cursor."""
LOOKBACK = 512


class BatchPanel(Panel):
    title = "Train batch"

    def __init__(self, models: Models) -> None:
        self._models = models
        self._rllib = False
        self._stage: int | None = None  # None follows the last stage.
        self._chosen: tuple[Cursor | None, Any] | None = None  # A module, until the cursor moves.
        self._pager = Pager()
        self._key: Any = None
        self._stages: list[Stage] = []
        self._missing: list[Any] = []
        self._modules: list[Any] = []

    def react(self, name: str, value: str, state: State) -> None:
        module_id = self._module(state)
        if name in ("stage", "pipeline", "module"):
            self._pager.follow()
        if name == "stage":
            self._stage = int(value)
        elif name == "pipeline":
            self._rllib, self._stage, self._chosen = value == "1", None, None
        elif name == "module":
            self._chosen = state.cursor, self._modules[int(value)]
        elif name == "page":
            self._pager.turn(int(value), state.cursor)
        elif name == "length":
            if value.strip() and not (value.strip().isdecimal() and 0 < int(value) <= MAX_STEPS):
                raise ValueError(f"Expected a max_seq_len from 1 to {MAX_STEPS}, got {value!r}.")
            self._models.set_sequence_length(module_id, int(value) if value.strip() else None)
        elif (cell := self._table(module_id).lines[int(value)].cell) is not None:
            chunk = _group(state)[cell.episode_index]
            state.point(state.lanes.by_chunk[chunk][cell.agent_id], cell.env_t)

    def render(self, state: State) -> str:
        span = self._build(state)
        if not self._modules:
            return markup.aside("No agent has a complete transition here to train on.")
        module_id = self._module(state)
        names = [str(module) for module in self._modules]
        controls = [
            markup.muted("module"),
            markup.select("module", "module", names, self._modules.index(module_id)),
        ]
        if self._models.learner is not None:
            sources = ["epviz.train_batch", "your RLlib pipeline"]
            controls.append(markup.select("pipeline", "pipeline", sources, int(self._rllib)))
        if not self._rllib:
            length = self._models.sequence_length(module_id) or ""
            controls.append(
                f"<label>{markup.muted('max_seq_len')} <input data-change='length' size='4' "
                f"placeholder='none' value='{length}'></label>"
            )
        elif state.lanes.handed_on:
            controls.append(markup.muted("on RLlib's chunks"))
        if span is not None:
            controls.append(markup.muted(f"built for env steps {span[0]:,} to {span[1]:,} only"))
        chosen = self._stage_index()
        html = (
            markup.bar(*controls)
            + self._caveat(state)
            + batch_tables.stage_strip(self._stages, chosen)
        )
        lines = self._table(module_id).lines
        here = _line_of(state.cursor, lines)
        shown = self._pager.lines(len(lines), here or 0, state.cursor)
        html += batch_tables.render(self._stages, chosen, module_id, shown, here)
        agents = {line.agent for line in lines}
        lost = sorted((m for m in self._missing if m.agent_id in agents), key=lambda m: m.lookback)
        worst = list({m.key: m for m in lost}.values())
        return html + "".join(markup.paragraph(markup.bad(str(m))) for m in worst[:6])

    def _caveat(self, state: State) -> str:
        acting = self._models.env_to_module
        if not self._rllib or state.lanes.handed_on or acting is None or not may_rewrite(acting):
            return ""
        if has_been_through_runner(state.chunks[0]):
            return ""
        return markup.note(
            "This episode has the env's own observations. In training, your env-to-module pieces "
            "may rewrite them first. Show a capture, or a runner's samples, to see that."
        )

    def _stage_index(self) -> int:
        last = len(self._stages) - 1
        return last if self._stage is None else min(self._stage, last)

    def _table(self, module_id: Any) -> Table:
        return self._stages[self._stage_index()].tables.get(module_id, Table())

    def _module(self, state: State) -> Any:
        """The module to show. It follows a cursor that moves."""
        module_id = state.cursor.lane.track.module_id if state.cursor else None
        if self._chosen is not None and self._chosen[0] == state.cursor:
            module_id = self._chosen[1]
        return module_id if module_id in self._modules else self._modules[0]

    def _build(self, state: State) -> tuple[int, int] | None:
        # A learner gets what the runners handed on, in which pieces may have rewritten things.
        group = (state.lanes.handed_on if self._rllib else None) or _group(state)
        chunks = [state.lanes.chunks[index] for index in group]
        span = _span(state, chunks)
        key = state.lanes, group, span, self._models.version, self._rllib
        if key != self._key:
            chunks = chunks if span is None else [_within(chunk, *span) for chunk in chunks]
            tracks = (track for chunk in chunks for track in chunk._window.tracks.values())
            self._modules = list(dict.fromkeys(t.module_id for t in tracks if t.steps))
            self._missing = []
            if self._rllib:
                models, chunks = self._models, [chunk for chunk in chunks if chunk.agent_steps()]
                pieces = step_through(models.learner, chunks, models.rl_module)
                self._stages = list(map(batch_tables.stage_of_piece, pieces))
            else:
                self._stages = self._run(chunks)
            self._stages = self._stages or [Stage("no piece", {})]
            self._key = key
        return span

    def _run(self, chunks: list[MultiAgentEpisode]) -> list[Stage]:
        views = {module: self._models.views_of(module) for module in self._modules}
        lengths = {module: self._models.sequence_length(module) for module in self._modules}
        draft, stages = new_draft(chunks, views, lengths, None), []
        self._missing = draft.missing
        try:
            for name in run_stages(draft):
                stages.append(batch_tables.stage_of_draft(name, draft))
        except ValueError as error:
            tables = stages[-1].tables if stages else {}
            stages.append(Stage(list(STAGES)[len(stages)], tables, error))
        return stages


def _line_of(cursor: Cursor | None, lines: list[Line]) -> int | None:
    """The line of the transition that the cursor is in."""
    if cursor is None or (row := cursor.lane.track.last_row_by(cursor.env_t)) < 0:
        return None
    wanted = cursor.lane.agent, cursor.lane.track.obs_t[row]
    cells = ((index, line.cell) for index, line in enumerate(lines) if line.cell)
    return next((index for index, cell in cells if (cell.agent_id, cell.env_t) == wanted), None)


def _group(state: State) -> range:
    """The batch is made of the chunks that the cursor is in: the own ones, or those beneath."""
    return state.lanes.group(state.cursor.lane.chunk if state.cursor else 0)


def _span(state: State, chunks: list[MultiAgentEpisode]) -> tuple[int, int] | None:
    """The env steps to build the batch for, or None for all of them."""
    steps = sum(chunk.agent_steps() for chunk in chunks)
    if steps <= MAX_STEPS:
        return None
    lanes = state.lanes
    size = max((lanes.stop - lanes.start) * MAX_STEPS // steps, 2)
    env_t = min(state.cursor.env_t if state.cursor else lanes.start, lanes.stop - 1)
    start = env_t - (env_t - lanes.start) % size
    return start, min(start + size, lanes.stop)


def _within(chunk: MultiAgentEpisode, start: int, stop: int) -> MultiAgentEpisode:
    a, b = (max(t - chunk.env_t_started, 0) for t in (start, stop))
    lookback = LOOKBACK if a < min(b, len(chunk)) else 0
    return chunk.slice(slice(a, b), len_lookback_buffer=lookback, keep_crossing=a > 0)
