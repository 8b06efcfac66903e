"""The Train batch panel: the rows that a Learner got, or each module's batch after each stage."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import lcm
from typing import Any, NamedTuple

from markupsafe import Markup

from epviz.debugger.panels import batch_tables, opening, pager, recorded_rows
from epviz.debugger.panels.batch_tables import BatchLine, Stage
from epviz.debugger.session import Panel, Session
from epviz.debugger.session.models import Models
from epviz.debugger.session.state import State
from epviz.debugger.session.viewport import Cursor
from epviz.engine import MultiAgentEpisode
from epviz.engine.chunks import Chunk, as_arrays
from epviz.engine.view import ChunkView
from epviz.report import markup
from epviz.rllib.connectors import has_been_through_runner, may_rewrite, step_through
from epviz.views.batch import new_draft, run_stages
from epviz.views.draft import Block
from epviz.views.inputs import MissingHistory
from epviz.views.series import Series, UnknownColumnError
from epviz.views.stages import STAGES
from epviz.views.view_sets import ViewSet

MAX_STEPS = 4000
"""The batch is built for about so many agent steps around the cursor."""
MAX_RLLIB_STEPS = 40_000
"""RLlib's pipeline gets whole chunks, unless they have more agent steps than this."""
LOOKBACK = 512


@dataclass(frozen=True)
class _BatchChoices:
    rebuilt: bool = False  # Even though there are recorded rows.
    rllib: int = 0  # 1 for the user's own pipeline.
    stage: int | None = None  # None follows the last stage.
    module: tuple[Cursor | None, Any] | None = None  # It holds until the cursor moves.


class _Built(NamedTuple):
    span: tuple[int, int] | None  # The env steps that it is for, if not all.
    modules: list[Any]
    stages: list[Stage]
    missing: list[MissingHistory]
    notes: dict[Any, str]  # By module.


def _choose(session: Session, name: str, value: int) -> None:
    if name == "module":
        session.choose(_BatchChoices, module=(session.state.cursor, _on_offer(session)[value]))
    elif name == "rebuilt":
        session.choose(_BatchChoices, rebuilt=bool(value), module=None)
    elif name == "rllib":
        session.choose(_BatchChoices, rllib=value, stage=None, module=None)
    else:
        session.choose(_BatchChoices, stage=value)
    pager.follow(session)


def _length(session: Session, text: str) -> None:
    if (text := text.strip()) and not (text.isdecimal() and 0 < int(text) <= MAX_STEPS):
        raise ValueError(f"Expected a max_seq_len from 1 to {MAX_STEPS}, got {text!r}.")
    session.models.set_sequence_length(_module(session), int(text) if text else None)


def _go(session: Session, line: int) -> None:
    state = session.state
    if (cell := _lines(session)[line].cell) is not None:
        chunk = _group(state)[cell.episode_index]
        state.point(state.lanes.by_chunk[chunk][cell.agent_id], cell.env_t)


def render(session: Session) -> Markup:
    chosen, modules, switch = session.choices(_BatchChoices), _on_offer(session), _switch(session)
    if not modules:
        return switch + markup.aside("No agent has a complete transition here to train on.")
    module_id = _module(session)
    choice = markup.choice(
        "module", list(map(str, modules)), modules.index(module_id), "choose", "module"
    )
    controls = [switch, markup.muted("module"), choice]
    if _shows_recorded(session):
        return markup.bar(controls) + recorded_rows.render(session, module_id)
    built, lines = _built(session), _lines(session)
    if session.models.learner is not None:
        sources = ["epviz.train_batch", "your RLlib pipeline"]
        controls.append(markup.choice("pipeline", sources, chosen.rllib, "choose", "rllib"))
    if not chosen.rllib:
        length = {"value": session.models.sequence_length(module_id) or "", "placeholder": "none"}
        controls.append(markup.field("max_seq_len", size=4, change=("length",), **length))
    elif session.state.handed_on():
        controls.append(markup.muted("on RLlib's chunks"))
    if built.span is not None:
        controls.append(markup.muted("built for env steps {:,} to {:,} only".format(*built.span)))
    agents = {line.agent for line in lines}
    lost = sorted((m for m in built.missing if m.agent_id in agents), key=lambda m: m.lookback)
    stage = batch_tables.position(built.stages, chosen.stage)
    here = _line_of(session.state.cursor, lines)
    return markup.join(
        markup.bar(controls),
        _caveat(session) if chosen.rllib else None,
        batch_tables.stand_in_note(session) if chosen.rllib else None,
        markup.note(built.notes[module_id]) if module_id in built.notes else None,
        batch_tables.render(session, built.stages, stage, module_id, here),
        (markup.paragraph(markup.bad(str(m))) for m in {m.key: m for m in lost}.values()),
    )


def _shows_recorded(session: Session) -> bool:
    return bool(recorded_rows.recorded(session)) and not session.choices(_BatchChoices).rebuilt


def _on_offer(session: Session) -> list[Any]:
    if _shows_recorded(session):
        return list(dict.fromkeys(rows.module_id for rows in recorded_rows.recorded(session)))
    return _built(session).modules


def _switch(session: Session) -> Markup:
    if not recorded_rows.recorded(session):
        return Markup()
    rebuilt = session.choices(_BatchChoices).rebuilt
    buttons = (
        markup.button(text, "choose", "rebuilt", at, active=at == rebuilt)
        for at, text in enumerate(["recorded", "rebuilt"])
    )
    return markup.tag("div", "epviz-joined", buttons)


def _caveat(session: Session) -> Markup | None:
    state, acting = session.state, session.models.env_to_module
    if state.handed_on() or acting is None or not may_rewrite(acting):
        return None
    if has_been_through_runner(state.lanes.chunks[_group(state).start]):
        return None
    return markup.note(
        "This episode has the env's own observations. In training, your env-to-module pieces "
        "may rewrite them first. Show a capture, or a runner's samples, to see that."
    )


def _module(session: Session) -> Any:
    """The module to show. It follows a cursor that moves."""
    chosen, modules = session.choices(_BatchChoices).module, _on_offer(session)
    module_id = (
        chosen[1] if chosen and chosen[0] == session.state.cursor else session.state.module_id
    )
    return module_id if module_id in modules else modules[0]


def _lines(session: Session) -> list[BatchLine]:
    stages = _built(session).stages
    stage = stages[batch_tables.position(stages, session.choices(_BatchChoices).stage)]
    return stage.tables.get(_module(session), batch_tables.Table()).lines


def _built(session: Session) -> _Built:
    state, models, rllib = session.state, session.models, session.choices(_BatchChoices).rllib
    # A learner gets what the runners handed on, in which pieces may have rewritten things.
    group, handed_on = _group(state), state.handed_on() if rllib else ()
    chunks = list(handed_on or state.lanes.chunks[group.start : group.stop])
    key = tuple(map(id, chunks))
    steps = session.memo(("steps", key), None, lambda: sum(c.agent_steps() for c in chunks))
    span = _span(state, steps)

    def build() -> _Built:
        if rllib:
            return _through_rllib(chunks, span, models)
        packed = session.memo("packed", group, lambda: list(map(as_arrays, chunks)))
        return _through_stages(packed, span, models)

    return session.memo("batch", (key, span, models.version, rllib), build)


def _modules(chunks: Sequence[Chunk]) -> list[Any]:
    lives = (life for chunk in chunks for life in ChunkView(chunk).agents.values())
    return list(dict.fromkeys(life.module_id for life in lives if life.steps))


def _through_rllib(
    chunks: list[MultiAgentEpisode], span: tuple[int, int] | None, models: Models
) -> _Built:
    note = ""
    if span is not None:
        chunks = [c for c in chunks if c.env_t_started < span[1] and c.env_t > span[0]]
        if sum(chunk.agent_steps() for chunk in chunks) > MAX_RLLIB_STEPS:
            chunks = [_within(chunk, *span) for chunk in chunks]
            note = (
                "These chunks are too long to run whole, so your pipeline got a slice of them. "
                "Its sequences, padding and last rows differ from those of the whole chunks."
            )
        elif chunks:
            span = chunks[0].env_t_started, chunks[-1].env_t
    modules = _modules(chunks)
    pieces = step_through(models.learner, [c for c in chunks if c.agent_steps()], models.rl_module)
    stages = list(map(batch_tables.stage_of_piece, pieces)) or [Stage("no piece", {})]
    return _Built(span, modules, stages, [], dict.fromkeys(modules if note else (), note))


def _through_stages(chunks: list[Chunk], span: tuple[int, int] | None, models: Models) -> _Built:
    """The stages of `epviz.train_batch`, on those of its rows that the span needs."""
    modules = _modules(chunks)
    views = {module: models.named_views_of(module) for module in modules}
    lengths = {module: models.sequence_length(module) for module in modules}
    draft, stages = new_draft(chunks, views, lengths, None), []
    whole = draft.blocks
    draft.blocks = whole if span is None else [p for block in whole for p in _part(block, *span)]
    notes = _leave_out_unknown_columns(draft.blocks)
    try:
        for name in run_stages(draft):
            stages.append(batch_tables.stage_of_draft(name, draft, whole))
    except ValueError as error:
        stages.append(Stage(list(STAGES)[len(stages)], stages[-1].tables if stages else {}, error))
    modules = list(dict.fromkeys(block.module_id for block in draft.blocks))
    return _Built(span, modules, stages, draft.missing, notes)


def _part(block: Block, start: int, stop: int) -> Iterator[Block]:
    """Its transitions between two env steps, if any, widened to whole rows of every column."""
    agent = block._agent
    first = max(agent.last_step_by(start) or 0, block._start) - block._start
    end = min(int(agent.next_steps(stop)), block._stop) - block._start
    if first < end:
        size = lcm(block._max_seq_len or 1, *(v.batch_repeat_value for v in block._views.values()))
        first, end = first - first % size, min(end + -end % size, block.steps)
        yield replace(
            block, steps=end - first, _start=block._start + first, _stop=block._start + end
        )


def _leave_out_unknown_columns(blocks: list[Block]) -> dict[Any, str]:
    """Drops the views of columns that come later, such as PPO's advantages, and says which."""
    unknown: dict[Any, dict[str, None]] = {}
    for block in blocks:
        for key, view in block._views.items():
            try:
                if view.used_for_training:
                    Series(block._agent, key, view, None)
            except UnknownColumnError:
                unknown.setdefault(block.module_id, {})[key] = None
    for block in blocks:
        if keys := unknown.get(block.module_id):
            block._views = ViewSet({k: v for k, v in block._views.items() if k not in keys})
    return {
        module_id: f"Left out: {', '.join(keys)}. The episode lacks the columns that these views "
        "read. epviz.train_batch needs them recorded, or written by a stage of your own."
        for module_id, keys in unknown.items()
    }


def _line_of(cursor: Cursor | None, lines: list[BatchLine]) -> int | None:
    """The line of the transition that the cursor is in."""
    if cursor is None:
        return None
    wanted = cursor.lane.agent, cursor.last_observed
    cells = ((index, line.cell) for index, line in enumerate(lines) if line.cell)
    return next((index for index, cell in cells if (cell.agent_id, cell.env_t) == wanted), None)


def _group(state: State) -> range:
    """The batch is made of the chunks that the cursor is in: the own ones, or those beneath."""
    return state.lanes.group(state.cursor.lane.chunk if state.cursor else 0)


def _span(state: State, steps: int) -> tuple[int, int] | None:
    """The env steps to build the batch for, or None for all of them."""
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


PANEL = Panel(
    "Train batch",
    render,
    {
        "choose": _choose,
        "length": _length,
        "go": _go,
        "go_to_row": recorded_rows.go_to_row,
        "page": pager.turn,
        **opening.COMMANDS,
    },
)
