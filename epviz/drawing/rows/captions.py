"""Rows that are one line of text: a heading above a module's lanes, and a note under a lane."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from epviz.drawing import traces
from epviz.drawing.briefs import brief
from epviz.drawing.lanes import Lanes
from epviz.drawing.rows.kind import Drawn, Row, RowKind, Slot
from epviz.wording import count, shorten

if TYPE_CHECKING:
    from epviz.drawing.layout import Layout


class ModuleHeading(RowKind):
    def rows(self, slot: Slot) -> Iterator[Row]:
        view, lane = slot.view, slot.lane
        if view.grouped and (slot.above is None or slot.above.module != lane.module):
            text = shorten(lane.module or "default module", 40)
            if view.agents is None and not view.search:
                text += f" · {count(slot.lanes.modules[lane.module], 'agent')}"
            yield Row(self, lane, height=20, y=12, content=f"<b>{traces.for_plotly(text)}</b>")

    def draw(self, lanes: Lanes, layout: Layout, rows: list[Row]) -> Drawn:
        muted = layout.colours.muted
        return Drawn(notes=[traces.label(row.content, layout, 6, row.y, muted, 12) for row in rows])


class OrphanNote(RowKind):
    """What an agent was paid before its first observation."""

    def rows(self, slot: Slot) -> Iterator[Row]:
        if slot.lane.unseen_at_start and (begin := slot.lane.hanging_begin) is not None:
            paid = brief(begin.reward)
            sign = "+" if paid[0].isdigit() else ""
            text = f"paid before first observation: {sign}{paid} (hanging begin)"
            yield Row(self, slot.lane, height=14, y=3 if slot.lane_px > 40 else 7, content=text)

    def draw(self, lanes: Lanes, layout: Layout, rows: list[Row]) -> Drawn:
        notes = []
        for row in rows:
            if layout.view.start <= row.lane.last:
                x = max(row.lane.first, layout.view.start) + 3 / layout.step_px
                notes.append(
                    traces.fitted(row.content, layout, x, row.y, layout.colours.amber_text)
                )
        return Drawn(notes=notes)
