"""A batch after one stage of a pipeline, ours or RLlib's, as tables of columns and rows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from markupsafe import Markup

from epviz.debugger.html import trees
from epviz.debugger.panels.opening import Opener
from epviz.debugger.panels.pager import Page
from epviz.debugger.session import Session
from epviz.report import markup
from epviz.rllib.connectors import Piece
from epviz.views.draft import Block, Cell, Draft
from epviz.views.stages import steps_per_row
from epviz.wording import count

MAX_LEAVES = 24


class BatchLine(NamedTuple):
    """One step of a batch: a row, or with a time axis one entry of a row."""

    part: int
    step: int  # Counted from the start of its part, padding included.
    row: int
    t: int | None
    agent: Any
    cell: Cell | None = None
    padding: bool = False


class Leaf(NamedTuple):
    """A row of it stands for `every` steps. If it is `timed`, it has an entry for each of them.

    `every` is 0 if its rows cannot be matched with steps.
    """

    values: Any
    every: int = 1
    timed: bool = False


@dataclass
class Table:
    """One module's batch, with a part for each agent of each chunk where that is known."""

    parts: list[dict[str, Leaf]] = field(default_factory=list)
    lines: list[BatchLine] = field(default_factory=list)
    unbuilt: dict[int, int] = field(default_factory=dict)  # Rows outside the parts, by `every`.

    def shapes(self) -> dict[str, str]:
        """Each leaf's shape and dtype in the whole batch."""
        found: dict[str, list[Leaf]] = {}
        for part in self.parts:
            for name, leaf in part.items():
                found.setdefault(name, []).append(leaf)
        shapes = {}
        for name, leaves in found.items():
            values, rows = [leaf.values for leaf in leaves], None
            if np.ndim(values[0]):
                rows = sum(map(len, values)) + self.unbuilt.get(leaves[0].every, 0)
            shapes[name] = " or ".join(dict.fromkeys(trees.shape_text(x, rows) for x in values))
        return shapes


class Stage(NamedTuple):
    name: str
    tables: dict[Any, Table]
    error: Exception | None = None


def stage_of_draft(name: str, draft: Draft, whole: Sequence[Block]) -> Stage:
    """`whole` has the blocks of the whole batch, of which the draft may hold only some steps."""
    tables = {}
    for module_id in dict.fromkeys(block.module_id for block in draft.blocks):
        built, every = (
            [b for b in all_ if b.module_id == module_id] for all_ in (draft.blocks, whole)
        )
        parts = list(_parts(built, draft.modules.get(module_id)))
        sizes = {leaf.every for part in parts for leaf in part.values()}
        unbuilt = {size: sum(_rows(every, size)) - sum(_rows(built, size)) for size in sizes}
        tables[module_id] = Table(parts, list(_lines(built, every)), unbuilt)
    return Stage(name, tables)


def _rows(blocks: Sequence[Block], every: int) -> Iterator[int]:
    return (-(-block.steps // every) for block in blocks)


def _parts(blocks: list[Block], joined: dict[str, Any] | None) -> Iterator[dict[str, Leaf]]:
    """Each block's own columns, or once they are joined, its rows of the result."""
    taken: Counter[str] = Counter()
    for block in blocks:
        part = {}
        for key, column in (joined or block.columns).items():
            every, timed = steps_per_row(block, key)
            start = taken[key] if joined else 0
            taken[key] = stop = start - (-block.steps // every)
            for name, leaf in trees.flat_leaves({key: column}).items():
                part[name] = Leaf(leaf[start:stop], every, timed)
        yield part


def _lines(built: list[Block], whole: list[Block]) -> Iterator[BatchLine]:
    length = (built[0]._max_seq_len or 1) if built[0]._sequenced else 1
    firsts = dict(
        zip((b._agent for b in whole), accumulate(_rows(whole, length), initial=0), strict=False)
    )
    for index, block in enumerate(built):
        first = firsts[block._agent] + (block._start - block._agent.steps.start) // length
        for step in range(block._rows * length):
            row, t = first + step // length, step % length if block._sequenced else None
            cell = block._cell(step) if step < block.steps else None
            yield BatchLine(index, step, row, t, block.agent_id, cell, cell is None)


def stage_of_piece(piece: Piece) -> Stage:
    tables = {}
    for module_id, columns in piece.modules.items():
        leaves = trees.flat_leaves(columns)
        rows = max((len(leaf) for leaf in leaves.values() if np.ndim(leaf)), default=0)
        agents = piece.agents.get(module_id, [])
        agents = agents if len(agents) == rows else [None] * rows
        mask: Any = leaves.get("loss_mask")
        steps: Sequence[int | None] = range(mask.shape[1]) if np.ndim(mask) == 2 else [None]
        # A step that is only there to bootstrap from is masked too, but it is no padding.
        lengths: Any = leaves.get("seq_lens", ())
        lines = [
            BatchLine(
                0,
                row * len(steps) + (t or 0),
                row,
                t,
                agents[row],
                None,
                t is not None and not (t < lengths[row] if row < len(lengths) else mask[row][t]),
            )
            for row in range(min(rows, len(mask)) if np.ndim(mask) == 2 else rows)
            for t in steps
        ]
        untimed = ("seq_lens", "state_in", "next_state_in")
        part = {}
        for name, leaf in leaves.items():
            if np.ndim(mask) != 2 or name.startswith(untimed):
                part[name] = Leaf(leaf, len(steps))
            else:  # RLlib gives infos no time axis.
                fits = tuple(np.shape(leaf)[:2]) == tuple(mask.shape)
                part[name] = Leaf(leaf, len(steps), True) if fits else Leaf(leaf, 0)
        tables[module_id] = Table([part], lines)
    return Stage(piece.name, tables, piece.error)


def stand_in_note(session: Session) -> Markup | None:
    """For a recurrent agent, if the user's pipeline has no module to ask for states."""
    cursor = session.state.cursor
    if session.models.rl_module is None and cursor and "state_out" in cursor.lane.life.outputs:
        return markup.note(
            "This agent has a recurrent state, but a stateless module stands in, so the states and "
            "the time axis are missing here. Pass rl_module= to epviz.show."
        )
    return None


def position(stages: Sequence[Stage], chosen: int | None) -> int:
    """Of the stage to show: the last, unless the user has chosen another."""
    return len(stages) - 1 if chosen is None else min(chosen, len(stages) - 1)


def render(
    session: Session, stages: Sequence[Stage], chosen: int, module_id: Any, here: int | None
) -> Markup:
    """The stages to choose from, and a page of the chosen one. `here` is the cursor's line."""
    buttons = (
        markup.button("✕ " * bool(one.error) + one.name, "choose", "stage", i, active=i == chosen)
        for i, one in enumerate(stages)
    )
    stage, html = stages[chosen], markup.bar(markup.muted("after"), markup.muted("›").join(buttons))
    html += "" if stage.error is None else markup.failure(f"{stage.name} raised", stage.error)
    table = stage.tables.get(module_id)
    if table is None or not any(table.parts):
        return html + markup.aside("This module has no columns at this stage.")
    earlier = stages[chosen - 1].tables.get(module_id, Table()).shapes() if chosen else {}
    shapes = table.shapes()
    # What this stage added comes first, then the masks, so that they are seen without scrolling.
    names = sorted(shapes, key=lambda n: (n in earlier, n not in ("loss_mask", "seq_lens")))
    cells = Opener(session)
    shown, more = cells.pages.window("columns", len(names), MAX_LEAVES, "columns")
    names = names[shown.start : shown.stop]
    heads = ["row", "agent", "chunk", "env step"]
    traced = any(line.cell for line in table.lines[:1])
    if not traced:
        named = any(line.agent is not None or line.padding for line in table.lines)
        heads = heads[: 2 if named else 1]
    kinds = [
        trees.label(shapes[name]) + _change(name, shapes[name], earlier, stage) for name in names
    ]
    rows = [markup.row([*[""] * len(heads), *kinds], kind="epviz-shapes")]
    page = Page.of(session, len(table.lines), here or 0)
    for index in page.lines:
        line = table.lines[index]
        texts = _where(line)[: len(heads)] + [_value(cells, table, line, name) for name in names]
        kind = "epviz-padded" if line.padding else "epviz-here" if index == here else ""
        rows.append(markup.row(texts, *(("go", index) if line.cell else ()), kind=kind))
    html += more + markup.table([*heads, *names], rows)
    return html + page.footer(_summary(table, traced)) + cells.opened


def _change(name: str, shape: str, earlier: dict[str, str], stage: Stage) -> str:
    if earlier.get(name) == shape or stage.error:
        return ""
    return markup.tag("br") + markup.good("changed" if name in earlier else "new")


def _where(line: BatchLine) -> list[str]:
    row = f"{line.row:,}" if line.t is None else f"{line.row:,}, t={line.t}"
    agent = "" if line.agent is None else str(line.agent)
    if line.cell is None:
        return [row, "padding" if line.padding else agent, "", ""]
    return [row, agent, str(line.cell.episode_index + 1), f"{line.cell.env_t:,}"]


def _value(cells: Opener, table: Table, line: BatchLine, name: str) -> str:
    leaf, title = table.parts[line.part].get(name), f"{name} in row {_where(line)[0]}"
    if leaf is None:
        return markup.muted("none")
    if not (leaf.every and np.ndim(leaf.values)):  # Which of it belongs to this step is not known.
        return cells.link(
            "whole column", f"{name}, from row {_where(line)[0]}", lambda: cells.tree(leaf.values)
        )
    row, t = divmod(line.step, leaf.every)
    if t and not leaf.timed:
        return ""
    if row >= len(leaf.values):
        return markup.muted("none")
    return cells.value(leaf.values[row][t] if leaf.timed else leaf.values[row], title, 26)


def _summary(table: Table, traced: bool) -> str:
    text = count(len(table.lines), "step")
    if padded := sum(line.padding for line in table.lines):
        text += f", of which {padded:,} {'is' if padded == 1 else 'are'} padding"
    text += ". Click a row to move the cursor there." if traced else ""
    return text
