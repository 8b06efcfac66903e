"""What the pointer and the keys do to the state."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from epviz.debugger import jumps
from epviz.debugger.state import State
from epviz.drawing.layout import Layout

_CELLS_AFTER_ZOOM = 30


def zoom_in(state: State) -> None:
    """Zoom to the selection if that shows less, or else halve the steps around the cursor."""
    selection, view = state.selection, state.view
    if selection is not None and selection[1] - selection[0] < view.stop - view.start:
        state.look(*selection)
    else:
        state.zoom(0.5)


def turn_episode(state: State, by: int) -> None:
    if 0 <= state.position + by < len(state.episodes):
        state.open(state.order[state.position + by])


def _everything(state: State) -> int:
    return state.lanes.stop - state.lanes.start + 1


KEYS: dict[str, Callable[[State], object]] = {
    "ArrowLeft": lambda state: state.step(-1),
    "ArrowRight": lambda state: state.step(1),
    "Shift+ArrowLeft": lambda state: state.extend_selection(-1),
    "Shift+ArrowRight": lambda state: state.extend_selection(1),
    "ArrowUp": lambda state: state.change_lane(-1),
    "ArrowDown": lambda state: state.change_lane(1),
    "Shift+ArrowUp": lambda state: state.turn_page(-1),
    "Shift+ArrowDown": lambda state: state.turn_page(1),
    "w": lambda state: jumps.to_reward(state, 1),
    "W": lambda state: jumps.to_reward(state, -1),
    "g": lambda state: jumps.to_gap(state, 1),
    "G": lambda state: jumps.to_gap(state, -1),
    "Home": lambda state: state.step(-_everything(state)),
    "End": lambda state: state.step(_everything(state)),
    "PageUp": lambda state: state.pan(-0.8),
    "PageDown": lambda state: state.pan(0.8),
    "Escape": lambda state: state.select(None),
    "+": zoom_in,
    "=": zoom_in,
    "-": lambda state: state.zoom(2),
    "0": State.fit,
    "s": State.slice,
    "c": State.cut,
    "j": State.concat,
    "u": State.undo,
    "r": State.redo,
    "[": lambda state: turn_episode(state, -1),
    "]": lambda state: turn_episode(state, 1),
}


def apply(state: State, layout: Layout, event: dict[str, Any]) -> None:
    """Apply an event from the page. `layout` is that of the figure on which it happened."""
    match event:
        case {"type": "page", "width": width, "dark": dark}:
            state.view = replace(state.view, width=max(int(width), 240), dark=bool(dark))
        case {"type": "click", "x": x, "y": y}:
            _click(state, layout, x, y)
        case {"type": "drag", "x0": x0, "x1": x1}:
            view = layout.view
            start, stop = sorted(max(view.start, min(round(x), view.stop)) for x in (x0, x1))
            if start < stop:
                state.select((start, stop))
            else:  # A click with an unsteady hand.
                _click(state, layout, x0, event["y"])
        case {"type": "wheel", "factor": factor, "shift": shift, "x": x}:
            state.zoom(factor, x)
            state.pan(shift)
        case {"type": "key", "key": key}:
            action = (event.get("shift") and KEYS.get(f"Shift+{key}")) or KEYS[key]
            action(state)


def _click(state: State, layout: Layout, x: float | None, y: float) -> None:
    """`x` is None on a lane's name. A click on a bin zooms in; one on no lane deselects."""
    row, view = layout.row_at(y), layout.view
    if row is None:
        state.select(None)
        return
    if x is None:
        state.point(row.lane, state.cursor.env_t if state.cursor else view.start)
        return
    state.point(row.lane, max(view.start, min(round(x), view.stop)))
    if layout.bin_steps and state.cursor is not None:
        reach = max(layout.bin_steps, min(_CELLS_AFTER_ZOOM, (view.stop - view.start) // 2) // 2)
        state.look(state.cursor.env_t - reach, state.cursor.env_t + reach)
