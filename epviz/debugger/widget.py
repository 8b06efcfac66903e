"""`show`, and the debugger that it returns: a session in a host, with Python's way to drive it."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from typing import Any

from IPython.display import DisplayHandle, display

from epviz.checks import Finding
from epviz.checks.suite import check_stops
from epviz.debugger.host import Host
from epviz.debugger.screen import Screen, open_session, screen_of, still_of
from epviz.debugger.session import Session
from epviz.debugger.session.commands import KEYS, reload
from epviz.debugger.session.models import Models
from epviz.debugger.session.state import State
from epviz.engine.chunks import as_given
from epviz.views import ViewRequirement, merge_view_requirements
from epviz.wording import count


class Debugger(Host):
    """A timeline of episodes to click, slice, cut and concat. It works on copies.

    Whatever the page can do, Python can do too, with or without a browser. Env steps are absolute.
    An operation that is refused says why on the page, and raises ValueError when called from
    Python. It has then changed nothing.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._still: dict[str, str] | None = None  # As the notebook has it.
        self._still_output: DisplayHandle | None = None
        self._page_keeps_still = False
        super().__init__(_keys=KEYS)

    def __repr__(self) -> str:
        state = self._state
        episode = f"episode {state.episode + 1} of {len(state.episodes)}"
        return f"<epviz Debugger: {episode}, {count(len(state.chunks), 'chunk')}>"

    @property
    def chunks(self) -> list[Any]:
        """Copies of the chunks that are shown. Setting it shows another source."""
        return [as_given(chunk) for chunk in self._state.chunks]

    @chunks.setter
    def chunks(self, source: Any) -> None:
        self._run(lambda _: self._session.load(source))

    @property
    def source(self) -> Any:
        """What was given to `show`."""
        return self._state.source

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
        self._run(lambda state: state.set_lookback(steps))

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
        return merge_view_requirements(self._session.models.views_of(self._state.module_id))

    @views.setter
    def views(self, views: Any) -> None:
        self._run(lambda _: self._session.models.use(views))

    @property
    def findings(self) -> list[Finding]:
        """Those of the run as a whole and of the open episode, and what editing it has caused."""
        self._run(lambda state: self._session.diagnosis.require(state))
        return [*check_stops(self._state.episodes.stops), *(self._session.diagnosis.findings or ())]

    @property
    def code(self) -> str:
        """Python that rebuilds `chunks`.

        It starts from the path that `show` was given, or from a variable of the notebook that holds
        the episode. Outside a notebook it starts from a variable named `source`.
        """
        return self._state.code()

    def export(self, path: str | os.PathLike[str] | None = None) -> Path:
        """Write an offline HTML report of what is shown. By default it gets a free name here."""
        with self._lock:
            return self._session.export(path)

    def refresh(self) -> None:
        """Read the source again, for the files that a running capture has added since."""
        self._run(lambda _: reload(self._session))

    def find(self, rule: Callable[[Any], Any] | str, *, backwards: bool = False) -> bool:
        """Move the cursor to the next step that matches, in this episode or a later one.

        A rule is a function of one agent's step, or text such as "reward < 0". If no step matches,
        the cursor stays and the result is False.
        """
        result = self._run(lambda _: self._session.find(rule, -1 if backwards else 1))
        if result.doubt:
            warnings.warn(f"{result.news} {result.doubt}", stacklevel=2)
        return bool(result.found)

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

    @property
    def _state(self) -> State:
        return self._session.state

    def _run(self, change: Callable[[State], object]) -> Any:
        """Changes the state and redraws. An error is shown in place, and raised."""
        with self._lock:
            try:
                return self._session.run(lambda: change(self._state))
            finally:
                self._draw()

    def _do(self, name: str, *arguments: Any) -> None:
        if name == "keep_still":
            self._page_keeps_still, self._still = True, None
        else:
            self._session.do(name, *arguments, progress=lambda text: self.send({"status": text}))

    def _screen(self) -> Screen:
        return screen_of(self._session)

    def _draw(self) -> None:
        super()._draw()
        if self._still_output is not None and self._still is not still_of(self._session):
            self._still = still_of(self._session)
            if self._page_keeps_still:  # After a reload, only the page can find the output.
                self.send({"still": self._still})
            else:
                self._still_output.update(self._still, raw=True)

    def _ipython_display_(self) -> None:
        """The still picture is an output of its own: beside a widget, JupyterLab ignores it."""
        with self._lock:
            super()._ipython_display_()
            self._still, earlier = still_of(self._session), self._still_output
            display_id = True if earlier is None else earlier.display_id
            self._still_output = display(self._still, raw=True, display_id=display_id)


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
    return Debugger(open_session(source, models, compare, rtol=rtol, atol=atol))
