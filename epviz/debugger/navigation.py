"""The row of controls for long or crowded episodes. A small episode does without it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import ipywidgets as w

from epviz.debugger import jumps
from epviz.debugger.panels import Act
from epviz.debugger.parts import bar, button, group, on_value, set_visible
from epviz.debugger.state import State
from epviz.drawing import overview
from epviz.drawing.layout import Layout

FEW_AGENTS = 8


class Navigation:
    """Jumps to rewards, gaps and findings, and the search, grouping and pages of lanes."""

    def __init__(self, act: Act, to_finding: Callable[..., None]) -> None:
        def pair(noun: str, key: str, jump: Callable[..., None]) -> w.HBox:
            back = button(act, "‹", f"Previous {noun} (Shift+{key})", partial(jump, by=-1))
            on = button(act, f"{noun} ›", f"Next {noun} ({key})", partial(jump, by=1))
            return group(back, on).add_class("epviz-joined")

        self.jumps = group(
            w.Label("jump to"),
            pair("reward", "W", jumps.to_reward),
            pair("gap", "G", jumps.to_gap),
            pair("finding", "F", to_finding),
        )
        self.search = w.Text(placeholder="Find agent or module").add_class("epviz-search")
        on_value(self.search, act, State.search)
        self.grouped = w.ToggleButton(description="By module", tooltip="Group the lanes by module")
        on_value(self.grouped, act, State.group)
        self.lanes = w.Label()
        self.up = button(act, "▲", "Earlier lanes (Shift+↑)", lambda state: state.turn_page(-1))
        self.down = button(act, "▼", "Later lanes (Shift+↓)", lambda state: state.turn_page(1))
        self.tools = group(self.search, self.grouped, self.up, self.down, self.lanes)
        self.widget = bar(self.jumps, self.tools)

    def refresh(self, state: State, layout: Layout) -> None:
        view, total = state.view, layout.lane_count
        first = layout.page * view.page_size
        last = first + len(layout.rows)
        paged = total > view.page_size
        crowded = paged or len(state.lanes.names) > FEW_AGENTS or bool(view.search) or view.grouped
        self.search.value, self.grouped.value = view.search, view.grouped
        self.lanes.value = f"lanes {first + 1:,}–{last:,} of {total:,}" if total else "no lanes"
        self.up.disabled, self.down.disabled = first == 0, last >= total
        for arrow in (self.up, self.down):
            set_visible(arrow, paged)
        set_visible(self.grouped, view.grouped or len(state.lanes.modules) > 1)
        set_visible(self.tools, crowded)
        set_visible(self.widget, crowded or overview.is_needed(state.lanes, layout))
