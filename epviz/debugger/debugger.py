"""The Debugger widget: it wires the state to the controls, the timeline and the panels."""

from __future__ import annotations

import contextlib
import operator
import os
import threading
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from html import escape
from pathlib import Path
from typing import Any

import ipywidgets
from IPython.core.getipython import get_ipython
from IPython.display import display

from epviz.checks import Finding
from epviz.debugger import gestures, jumps, keepsakes
from epviz.debugger.batch_panel import BatchPanel
from epviz.debugger.canvas import Canvas
from epviz.debugger.controls import MAX_LOOKBACK, Controls, FindingControls
from epviz.debugger.diagnosis import Diagnosis
from epviz.debugger.finding_panels import DiffPanel, FindingsPanel
from epviz.debugger.host import PlotlyHost, Sheet, static
from epviz.debugger.input_panel import InputPanel
from epviz.debugger.markup import error_line, failure
from epviz.debugger.models import Models
from epviz.debugger.navigation import Navigation
from epviz.debugger.panels import CodePanel, Tabs
from epviz.debugger.parts import set_visible
from epviz.debugger.rewards_panel import RewardsPanel
from epviz.debugger.state import State
from epviz.debugger.step_panel import StepPanel
from epviz.debugger.what_if_panel import WhatIfPanel
from epviz.engine.chunks import as_given
from epviz.sources import is_path
from epviz.views import ViewRequirement, merge_view_requirements
from epviz.wording import count


class Debugger(ipywidgets.VBox):
    """A timeline of episodes to click, slice, cut and concat. It works on copies.

    Whatever the page can do, Python can do too, with or without a browser. Env steps are absolute.
    An operation that is refused says why on the page, and raises ValueError when called from
    Python. It has then changed nothing.
    """

    def __init__(
        self, source: Any, models: Models | None = None, other: Any = None, **tolerance: float
    ) -> None:
        self._models = models or Models()
        self._diagnosis = Diagnosis(self._models, **tolerance)
        self._source, self._state = source, State(source, other)
        # JupyterLab delivers widget events on another thread than the one that runs cells.
        self._lock = threading.RLock()
        self._refreshing = False
        self._host = PlotlyHost(self._on_event)
        self._canvas = Canvas(self._host)
        models, diagnosis = self._models, self._diagnosis
        badge = FindingControls(self._act, diagnosis, lambda: self._tabs.show("Findings"))
        self._controls = Controls(
            self._act, self._toggle_play, lambda s: s.reload(self._source), badge
        )
        self._navigation = Navigation(self._act, self._to_finding)
        panels = [StepPanel(), InputPanel(models), BatchPanel(models), RewardsPanel()]
        panels += [FindingsPanel(diagnosis), *([DiffPanel(diagnosis)] if other is not None else [])]
        self._tabs = Tabs([*panels, WhatIfPanel(models), CodePanel(lambda: self.code)], self._act)
        self._message, self._help = Sheet(), Sheet().add_class("epviz-help")
        self._help.html = static("help.html")
        set_visible(self._help, False)
        self._controls.help.observe(lambda event: set_visible(self._help, event["new"]), "value")
        self._controls.export.on_click(lambda _: self._act(self._export_with_notice))
        self._picture, self._notice = keepsakes.Still(), ""
        rows = [*self._controls.rows, self._navigation.widget, self._help, self._message]
        super().__init__([*rows, self._host, self._tabs.widget])
        self.add_class("epviz")
        self._refresh("")

    def __repr__(self) -> str:
        state = self._state
        episode = f"episode {state.episode + 1} of {len(state.episodes)}"
        return f"<epviz Debugger: {episode}, {count(len(state.chunks), 'chunk')}>"

    def _ipython_display_(self) -> None:
        with self._lock:
            display(self._repr_mimebundle_(), raw=True)
            self._picture.show(self._state, self._diagnosis)

    @property
    def chunks(self) -> list[Any]:
        """Copies of the chunks that are shown. Setting it shows another source."""
        return [as_given(chunk) for chunk in self._state.chunks]

    @chunks.setter
    def chunks(self, source: Any) -> None:
        def replace_source(old: State) -> None:
            new = State(source, old.others)
            new.lookback = old.lookback
            new.view = replace(new.view, width=old.view.width, dark=old.view.dark)
            self._source, self._state = source, new

        self._run(replace_source)

    @property
    def cursor(self) -> tuple[Hashable, int] | None:
        """`(agent, env_t)`, or None if no agent has a step to show."""
        cursor = self._state.cursor
        return None if cursor is None else (cursor.lane.agent, cursor.env_t)

    @cursor.setter
    def cursor(self, cell: tuple[Hashable, int]) -> None:
        self._run(lambda state: state.place(*_pair(cell, "(agent, env_t)")))

    @property
    def selection(self) -> tuple[int, int] | None:
        """`(start, stop)`, or None."""
        return self._state.selection

    @selection.setter
    def selection(self, steps: tuple[int, int] | None) -> None:
        self._run(lambda s: s.select(None if steps is None else _pair(steps, "(start, stop)")))

    @property
    def lookback(self) -> int:
        """The env steps of lookback that `slice` and `cut` ask for."""
        return self._state.lookback

    @lookback.setter
    def lookback(self, steps: int) -> None:
        if not 0 <= operator.index(steps) <= MAX_LOOKBACK:
            raise ValueError(
                f"Expected a lookback of 0 to {MAX_LOOKBACK:,} env steps, got {steps}."
            )
        self._run(lambda state: setattr(state, "lookback", operator.index(steps)))

    @property
    def episode(self) -> int:
        """The index of the open episode, from 0. Each keeps its own history."""
        return self._state.episode

    @episode.setter
    def episode(self, index: int) -> None:
        self._run(lambda state: state.open(index))

    @property
    def agents(self) -> list[Hashable] | None:
        """The agents that are shown, or None for all."""
        agents = self._state.view.agents
        return None if agents is None else list(agents)

    @agents.setter
    def agents(self, agents: Iterable[Hashable] | None) -> None:
        self._run(lambda state: state.filter(agents))

    @property
    def views(self) -> dict[str, ViewRequirement]:
        """The views of the cursor's module, with the panel's edits. Set it as in `show`."""
        cursor = self._state.cursor
        module_id = None if cursor is None else cursor.lane.track.module_id
        return merge_view_requirements(self._models.views_of(module_id))

    @views.setter
    def views(self, views: Any) -> None:
        self._run(lambda _: self._models.use(views))

    @property
    def findings(self) -> list[Finding]:
        """The findings of the chunks that are shown."""
        self._run(lambda state: self._diagnosis.require(state.lanes))
        return list(self._diagnosis.findings or ())

    @property
    def code(self) -> str:
        """Python that rebuilds `chunks`.

        It starts from the path or the notebook's variable that `show` was given, or else from a
        variable named `source`.
        """
        if isinstance(self._source, str | os.PathLike):
            return self._state.code(repr(os.fspath(self._source)))
        shell = get_ipython()
        variables = list(shell.user_ns.items()) if shell is not None else []
        names = (name for name, value in variables if value is self._source and name[0] != "_")
        return self._state.code(next(names, "source"))

    def export(self, path: str | os.PathLike[str] | None = None) -> Path:
        """Write an offline HTML report of what is shown. By default it gets a free name here."""
        with self._lock:
            return keepsakes.export(self._state, self._diagnosis, path)

    def _export_with_notice(self, state: State) -> None:
        path = self.export()
        self._tell(f"Wrote {path}. It is in JupyterLab's file browser, to download or attach.")

    def _tell(self, text: str) -> None:
        self._notice = f'<div class="epviz-note" role="status">{escape(text)}</div>'

    def refresh(self) -> None:
        """Read the source again, for the files that a running capture has added since."""
        self._run(lambda state: state.reload(self._source))

    def slice(self) -> None:
        """Keep only the selected steps."""
        self._run(State.slice)

    def cut(self) -> None:
        """Split the chunk at the cursor into the two that an env runner would have made."""
        self._run(State.cut)

    def concat(self) -> None:
        """Join the chunks that the selection spans, or else all of them."""
        self._run(State.concat)

    def undo(self) -> None:
        """Take back the last slice, cut, concat or replay."""
        self._run(State.undo)

    def redo(self) -> None:
        """Do again what `undo` took back."""
        self._run(State.redo)

    def _run(self, change: Callable[[State], object], message: str = "") -> None:
        """Change the state and redraw. An error is shown in place, and raised."""
        with self._lock:
            if self._refreshing:  # A control that is being updated reports its own new value.
                return
            try:
                change(self._state)
            except jumps.NothingThereError as nothing:
                self._tell(str(nothing))
            except ValueError as refusal:
                message = error_line(str(refusal))
                raise
            except Exception as error:
                message = failure("That failed", error)
                raise
            finally:
                notice, self._notice = self._notice, ""
                self._refresh(message + notice)

    def _act(self, change: Callable[[State], object], message: str = "") -> None:
        """`_run` for events from the page, where nobody could catch the error that is shown."""
        with contextlib.suppress(Exception):
            self._run(change, message)

    def _on_event(self, event: dict[str, Any]) -> None:
        # A message can itself resize the page, by bringing up a scrollbar, so it outlasts that.
        message = self._message.html if event["type"] == "page" else ""
        self._act(lambda state: self._handle(state, event), message)

    def _handle(self, state: State, event: dict[str, Any]) -> None:
        if event["type"] == "tick":
            self._host.playing = self._host.playing and state.step(1)
        elif event.get("key") == " ":
            self._toggle_play(state)
        elif event.get("key") == "?":
            self._controls.help.value = not self._controls.help.value
        elif event.get("key") in ("f", "F"):
            self._to_finding(state, 1 if event["key"] == "f" else -1)
        elif event["type"] == "seek" and self._canvas.overview is not None:
            jumps.seek(state, self._canvas.overview, event["x"], event["reach"])
        elif self._canvas.layout is not None:
            gestures.apply(state, self._canvas.layout, event)

    def _to_finding(self, state: State, by: int) -> None:
        self._diagnosis.require(state.lanes)
        jumps.to_finding(state, self._diagnosis.flags, by)

    def _toggle_play(self, state: State) -> None:
        if not self._host.playing and not state.step(1):
            gestures.KEYS["Home"](state)
        self._host.playing = not self._host.playing

    def _refresh(self, message: str) -> None:
        state, self._refreshing = self._state, True
        self._diagnosis.update(state.lanes)
        self._tabs.refresh(state)
        try:
            self._canvas.draw(state, self._diagnosis.flags, self._tabs.open.lit)
            self._picture.renew(state, self._diagnosis)
        except Exception as error:
            message += failure("The timeline could not be drawn", error)
        try:
            self._controls.refresh(state, self._host.playing, is_path(self._source))
            if self._canvas.layout is not None:
                self._navigation.refresh(state, self._canvas.layout)
            self._message.html = message
            set_visible(self._message, bool(message))
            (self.add_class if state.view.dark else self.remove_class)("epviz-dark")
        finally:
            self._refreshing = False


def _pair(value: Any, form: str) -> tuple[Any, Any]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"Expected {form}, got {value!r}.")
    return value[0], value[1]


def show(
    source: Any,
    views: Any = None,
    *,
    compare: Any = None,
    rtol: float = 1e-6,
    atol: float = 1e-9,
    max_seq_len: Any = None,
    connectors: Any = None,
    rl_module: Any = None,
) -> Debugger:
    """The debugger for an episode, a list of episodes or chunks, a replay buffer, or files.

    They may be epviz's or RLlib's, single-agent or multi-agent. Leave the result as a cell's last
    value, or pass it to `display`. `source` is never changed.

    Args:
        source: What to show.
        views: For the Model input and Train batch panels; as for `epviz.input_dict`.
        compare: Another episode to draw under the same cursor, with the differences marked. Of
            several, each goes with the episode at the same position in `source`.
        rtol: The relative tolerance of that comparison, as for `epviz.diff`.
        atol: Its absolute tolerance.
        max_seq_len: As for `epviz.train_batch`.
        connectors: RLlib's env-to-module pipeline, its learner pipeline, or a list of both, which
            the panels can run piece by piece on copies.
        rl_module: The module that those pipelines are run with. By default a stateless stand-in.
    """
    models = Models(views, max_seq_len, connectors, rl_module)
    return Debugger(source, models, compare, rtol=rtol, atol=atol)
