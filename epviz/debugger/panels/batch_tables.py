"""A batch after one stage of a pipeline, ours or RLlib's, as tables of columns and rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from markupsafe import Markup

from epviz.debugger.html import markup, trees
from epviz.debugger.panels.pager import Page
from epviz.debugger.session import Session
from epviz.rllib.connectors import Piece
from epviz.views.draft import Block, Cell, Draft
from epviz.wording import count

MAX_LEAVES = 24


class BatchLine(NamedTuple):
    """One step of a batch: a row, or with a time axis one entry of a row."""

    part: int
    row_in_part: int
    row: int
    t: int | None
    agent: Any
    cell: Cell | None = None
    padding: bool = False


@dataclass
class Table:
    """One module's batch. Before the blocks are joined it has a part for each."""

    parts: list[dict[str, Any]] = field(default_factory=list)
    lines: list[BatchLine] = field(default_factory=list)
    untimed: frozenset[str] = frozenset()  # The leaves with one entry for each sequence.

    def shapes(self) -> dict[str, str]:
        """Each leaf's shape and dtype, with the rows of all parts counted."""
        found: dict[str, list[Any]] = {}
        for part in self.parts:
            for name, leaf in part.items():
                found.setdefault(name, []).append(leaf)
        shapes = {}
        for name, leaves in found.items():
            rows = sum(map(len, leaves)) if np.ndim(leaves[0]) else None
            shapes[name] = " or ".join(dict.fromkeys(trees.shape_text(x, rows) for x in leaves))
        return shapes


class Stage(NamedTuple):
    name: str
    tables: dict[Any, Table]
    error: Exception | None = None


def stage_of_draft(name: str, draft: Draft) -> Stage:
    groups: dict[Any, list[Block]] = {}
    for block in draft.blocks:
        groups.setdefault(block.module_id, []).append(block)
    tables = {}
    for module_id, blocks in groups.items():
        joined = module_id in draft.modules
        parts = [draft.modules[module_id]] if joined else [block.columns for block in blocks]
        per_sequence = {"seq_lens", *blocks[0]._per_sequence}
        untimed = trees.flat_leaves({key: v for key, v in parts[0].items() if key in per_sequence})
        tables[module_id] = Table(
            list(map(trees.flat_leaves, parts)), list(_lines(blocks, joined)), frozenset(untimed)
        )
    return Stage(name, tables)


def _lines(blocks: list[Block], joined: bool) -> Iterator[BatchLine]:
    first = 0
    for index, block in enumerate(blocks):
        length = (block._max_seq_len or 1) if block._sequenced else 1
        for step in range(block._rows * length):
            row, t = divmod(step, length)
            cell = block._cell(step) if step < block.steps else None
            where = (0, first + row) if joined else (index, row)
            at = t if block._sequenced else None
            yield BatchLine(*where, first + row, at, block.agent_id, cell, cell is None)
        first += block._rows


def stage_of_piece(piece: Piece) -> Stage:
    tables = {}
    for module_id, columns in piece.modules.items():
        leaves = trees.flat_leaves(columns)
        rows = max((len(leaf) for leaf in leaves.values() if np.ndim(leaf)), default=0)
        agents = piece.agents.get(module_id, [])
        agents = agents if len(agents) == rows else [None] * rows
        mask: Any = leaves.get("loss_mask")
        steps: Sequence[int | None] = range(mask.shape[1]) if np.ndim(mask) == 2 else [None]
        lines = [
            BatchLine(0, row, row, t, agents[row], None, t is not None and not mask[row][t])
            for row in range(min(rows, len(mask)) if np.ndim(mask) == 2 else rows)
            for t in steps
        ]
        untimed = (n for n in leaves if n.startswith(("seq_lens", "state_in", "next_state_in")))
        tables[module_id] = Table([leaves], lines, frozenset(untimed))
    return Stage(piece.name, tables, piece.error)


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
    names = names[:MAX_LEAVES]
    heads = ["row", "agent", "chunk", "env step"]
    traced = any(line.cell for line in table.lines[:1])
    if not traced:
        named = any(line.agent is not None or line.padding for line in table.lines)
        heads = heads[: 2 if named else 1]
    kinds = [
        markup.code(shapes[name]) + _change(name, shapes[name], earlier, stage) for name in names
    ]
    rows = [markup.row([*[""] * len(heads), *kinds], kind="epviz-shapes")]
    page = Page.of(session, len(table.lines), here or 0)
    for index in page.lines:
        line = table.lines[index]
        cells = _where(line)[: len(heads)] + [_value(table, line, name) for name in names]
        kind = "epviz-padded" if line.padding else "epviz-here" if index == here else ""
        rows.append(markup.row(cells, *(("go", index) if line.cell else ()), kind=kind))
    html += markup.table([*heads, *names], rows)
    summary = _summary(table, len(shapes) - len(names), traced)
    return html + page.footer(summary)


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


def _value(table: Table, line: BatchLine, name: str) -> str:
    leaf = table.parts[line.part].get(name)
    if leaf is None or not np.ndim(leaf) or line.row_in_part >= len(leaf):
        return markup.muted("none")
    value = leaf[line.row_in_part]
    if name in table.untimed and line.t:
        return ""
    if line.t is not None and name not in table.untimed and len(np.shape(value)) > 0:
        value = value[line.t]
    return markup.code(trees.value_text(value, 26)[0])


def _summary(table: Table, hidden: int, traced: bool) -> str:
    text = count(len(table.lines), "step")
    if padded := sum(line.padding for line in table.lines):
        text += f", of which {padded:,} are padding"
    text += f"; {hidden:,} more leaves are not shown" if hidden else ""
    text += ". Click a row to move the cursor there." if traced else ""
    return text
