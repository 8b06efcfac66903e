"""The commands of the toolbar, the pointer and the keys. Panels bring their own."""

from __future__ import annotations

from dataclasses import replace
from functools import wraps
from typing import Any

from epviz.debugger.session import Command, CommandSets, Session, jumps
from epviz.debugger.session.run_commands import RUN_COMMANDS
from epviz.debugger.session.search import PATIENCE_SECONDS
from epviz.debugger.session.state import State
from epviz.drawing.signals import chosen_signals, signal_names

_CELLS_AFTER_ZOOM = 30

KEYS: dict[str, tuple[Any, ...]] = {
    "arrowleft": ("step", -1),
    "arrowright": ("step", 1),
    "shift+arrowleft": ("extend_selection", -1),
    "shift+arrowright": ("extend_selection", 1),
    "arrowup": ("change_lane", -1),
    "arrowdown": ("change_lane", 1),
    "shift+arrowup": ("turn_page", -1),
    "shift+arrowdown": ("turn_page", 1),
    "w": ("to_reward", 1),
    "shift+w": ("to_reward", -1),
    "g": ("to_gap", 1),
    "shift+g": ("to_gap", -1),
    "f": ("to_finding", 1),
    "shift+f": ("to_finding", -1),
    "n": ("find", 1),
    "shift+n": ("find", -1),
    "home": ("to_end", -1),
    "end": ("to_end", 1),
    "pageup": ("pan", -0.8),
    "pagedown": ("pan", 0.8),
    " ": ("play",),
    "escape": ("escape",),
    "+": ("zoom_in",),
    "=": ("zoom_in",),
    "-": ("zoom", 2),
    "0": ("fit",),
    "s": ("slice",),
    "c": ("cut",),
    "j": ("concat",),
    "u": ("undo",),
    "ctrl+z": ("undo",),
    "r": ("redo",),
    "ctrl+shift+z": ("redo",),
    "[": ("turn_episode", -1),
    "]": ("turn_episode", 1),
    "?": ("toggle", "help"),
}
"""In lower case. A key with Shift that is not listed does what it does without."""


def whole_number(text: str, what: str, least: int, most: int = 10**9) -> int:
    """What the user typed into a field."""
    if not (text.strip().isdecimal() and least <= int(text) <= most):
        until = "on" if most == 10**9 else f"to {most:,}"
        raise ValueError(f"Expected a whole number from {least} {until} for {what}, got {text!r}.")
    return int(text)


# Commands of the state alone


def zoom_in(state: State) -> None:
    """Zoom to the selection if that shows less, or else halve the steps around the cursor."""
    selection, view = state.selection, state.view
    if selection is not None and selection[1] - selection[0] < view.stop - view.start:
        state.look(*selection)
    else:
        state.zoom(0.5)


def to_end(state: State, by: int) -> None:
    state.step(by * (state.lanes.stop - state.lanes.start + 1))


def wheel(state: State, factor: float, x: float, shift: float) -> None:
    state.zoom(factor, x)
    state.pan(shift)


def open_number(state: State, text: str) -> None:
    state.open(whole_number(text, "the episode", 1, len(state.episodes)) - 1)


def lookback(state: State, text: str) -> None:
    """A bad one stays in its field, and the page neither cuts nor slices until it is put right."""
    state.bad_lookback = text
    state.set_lookback(whole_number(text, "lookback", 0))


def _with_lookback(operation: Command) -> Command:
    @wraps(operation)
    def checked(state: State) -> None:
        if state.bad_lookback is not None:
            lookback(state, state.bad_lookback)
        operation(state)

    return checked


def show_agents(state: State, positions: list[int]) -> None:
    """By position, since an id can be anything."""
    agents = list(state.lanes.names)
    state.filter([agents[position] for position in positions])


# Commands of the session


def click(session: Session, x: float | None, y: float) -> None:
    """`x` is None on a lane's name. A click on a bin zooms in; one on no lane deselects."""
    state, layout = session.state, session.layout
    row, view = layout.row_at(y), layout.view
    if row is None:
        state.select(None)
    elif x is None:
        state.point(row.lane, state.cursor.env_t if state.cursor else view.start)
    else:
        state.point(row.lane, max(view.start, min(round(x), view.stop)))
        if layout.bin_steps and state.cursor is not None:
            reach = max(
                layout.bin_steps, min(_CELLS_AFTER_ZOOM, (view.stop - view.start) // 2) // 2
            )
            state.look(state.cursor.env_t - reach, state.cursor.env_t + reach)


def drag(session: Session, x0: float, x1: float, y: float) -> None:
    view = session.state.view
    start, stop = sorted(max(view.start, min(round(x), view.stop)) for x in (x0, x1))
    if start < stop:
        session.state.select((start, stop))
    else:  # A click with an unsteady hand.
        click(session, x0, y)


def seek(session: Session, x: float, reach: float) -> None:
    jumps.seek(session.state, session.overview, x, reach)


def to_finding(session: Session, by: int) -> None:
    session.diagnosis.require(session.state)
    jumps.to_finding(session.state, session.diagnosis.flags, by)


def type_rule(session: Session, fields: dict[str, str]) -> None:
    session.search.text = fields["rule"]


def find(session: Session, by: int, fields: dict[str, str] | None = None) -> None:
    if fields is not None:
        type_rule(session, fields)
    if not session.search.text.strip():
        raise ValueError("Type what to find, such as: reward < 0 and agent_id == 'red'")
    session.find(session.search.text, by, PATIENCE_SECONDS)


def play(session: Session) -> None:
    if not session.playing and not session.state.step(1):
        to_end(session.state, -1)
    session.playing = not session.playing


def tick(session: Session) -> None:
    session.playing = session.playing and session.state.step(1)


def toggle(session: Session, popup: str) -> None:
    session.popup = None if session.popup == popup else popup


def dismiss(session: Session) -> None:
    session.popup = None


def escape(session: Session) -> None:
    if session.popup is None and not session.on_run:
        session.state.select(None)
    dismiss(session)


def show_all_agents(session: Session) -> None:
    session.state.filter(None)
    dismiss(session)


def resize_frame(session: Session) -> None:
    session.is_frame_large = not session.is_frame_large


def toggle_signal(session: Session, name: str) -> None:
    shown = chosen_signals(session.state.lanes, session.extras)
    names = [other for other in shown if other != name] + [name] * (name not in shown)
    session.extras = replace(session.extras, signals=signal_names(names))


def set_discount(session: Session, is_lambda: bool, text: str) -> None:
    """An empty field goes back to what was recorded."""
    name = "lambda_" if is_lambda else "gamma"
    try:
        number: Any = float(text) if text.strip() else None
    except ValueError:
        raise ValueError(f"Expected a {name} from 0 to 1, got {text!r}.") from None
    session.extras = replace(session.extras, **{name: number})


def resize(session: Session, width: float, dark: bool) -> None:
    session.width, session.dark = max(int(width), 240), dark


def tab(session: Session, title: str) -> None:
    session.open_panel(title)


def turn(session: Session, key: str, by: int, last: int) -> None:
    session.pages.turn(key, by, last)


def turn_to(session: Session, key: str, text: str) -> None:
    session.pages.turn_to(key, text)


def show_run(session: Session) -> None:
    session.on_run, session.playing, session.popup = True, False, None


def show_episode(session: Session) -> None:
    """The first time, that is the list's first."""
    state = session.state
    if not session.has_opened and len(state.order) and state.position != 0:
        state.open(state.order[0])
    session.on_run, session.popup = False, None


def toggle_following(session: Session) -> None:
    session.whole.follow(not session.whole.following)


def export(session: Session) -> None:
    path = session.export()
    session.notice = f"Wrote {path}. It is in the file browser, to download or attach."


def _on_state(change: Command) -> Command:
    return lambda session, *arguments: change(session.state, *arguments)


_OF_STATE: tuple[Command, ...] = (
    *(State.step, State.extend_selection, State.change_lane, State.turn_page, State.turn_episode),
    *(State.look, State.pan, State.zoom, State.fit, State.search, State.group, State.open),
    *map(_with_lookback, (State.slice, State.cut)),
    *(State.concat, State.undo, State.redo, State.leave_replay),
    *(jumps.to_reward, jumps.to_gap, to_end, zoom_in, wheel),
    *(open_number, lookback, show_agents),
)
_OF_SESSION: tuple[Command, ...] = (
    *(click, drag, seek, to_finding, play, tick, show_all_agents, find, type_rule),
    *(resize_frame, toggle_signal, set_discount),
)
_SHARED: tuple[Command, ...] = (
    *(toggle, dismiss, escape, resize, tab, turn, turn_to, show_run, show_episode),
    *(toggle_following, Session.reload, export),
)
COMMANDS = CommandSets(
    {f.__name__: f for f in _SHARED},
    RUN_COMMANDS,
    {f.__name__: _on_state(f) for f in _OF_STATE} | {f.__name__: f for f in _OF_SESSION},
)
