"""`show`, and the debugger that it returns: a session in a host, with Python's way to drive it."""

from __future__ import annotations

import os
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from IPython.display import DisplayHandle, display

from epviz.checks import Finding
from epviz.checks.suite import check_stops
from epviz.debugger.host import Host
from epviz.debugger.listing_bar import showing_progress
from epviz.debugger.screen import Screen, open_session, screen_of, still_of
from epviz.debugger.session import Session
from epviz.debugger.session.commands import KEYS
from epviz.debugger.session.models import Models
from epviz.debugger.session.state import State
from epviz.debugger.session.survey import Listener
from epviz.drawing.action_names import ActionNames
from epviz.drawing.scores import Scorer
from epviz.drawing.signals import Extras, chosen_signals, signal_names
from epviz.engine.chunks import as_given
from epviz.expressions import ExpressionError
from epviz.sources import is_path
from epviz.tables.episode_list import kept_by
from epviz.tables.tally import RunFacts
from epviz.views import ViewRequirement, merge_view_requirements
from epviz.wording import count

if TYPE_CHECKING:
    import pandas as pd


class Debugger(Host):
    """A run at a glance, and a timeline of each episode to slice, cut and concat, on copies.

    Whatever the page can do, Python can do too, with or without a browser. Env steps are absolute.
    An operation that is refused says why on the page, and raises ValueError when called from
    Python. It has then changed nothing. Whatever moves about in an episode or edits it also shows
    the Episode screen.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._still: dict[str, str] | None = None  # As the notebook has it.
        self._still_output: DisplayHandle | None = None
        self._page_keeps_still = False
        self._is_closed = False
        super().__init__(_keys=KEYS)
        # The thread that checks must not keep the debugger alive. `__del__` closes it.
        hear = weakref.WeakMethod(self._hear)
        session.whole.listener = Listener(self._lock, lambda: (method := hear()) and method())
        self._check_if_needed()

    def __repr__(self) -> str:
        if not self._session.has_episode:
            return "<epviz Debugger: no episode yet>"
        state = self._state
        place = repr(state.episode_id) if state.episode is None else state.episode + 1
        episode = f"episode {place} of {len(state.episodes)}"
        return f"<epviz Debugger: {episode}, {count(len(state.chunks), 'chunk')}>"

    @property
    def chunks(self) -> list[Any]:
        """Copies of the chunks that are shown. Setting it shows another source."""
        return [as_given(chunk) for chunk in self._state.chunks]

    @chunks.setter
    def chunks(self, source: Any) -> None:
        with showing_progress(source):
            self._change(lambda: self._session.load(source))

    @property
    def source(self) -> Any:
        """What was given to `show`."""
        return self._session.whole.source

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
    def episode(self) -> int | None:
        """The index of the open episode, from 0. Each keeps its own history.

        Set it to an index, to an id, or to as much of an id as tells it from the others. It is None
        if a followed capture has dropped the episode since it was opened.
        """
        return self._state.episode

    @episode.setter
    def episode(self, which: int | str) -> None:
        self._run(lambda state: state.open(which))

    @property
    def where(self) -> str:
        """A condition on the columns of `table`, such as "iteration >= 40". "" lists all episodes.

        The list, the picker and `find` keep to the episodes that meet it.
        """
        return self._session.whole.filter.where

    @where.setter
    def where(self, condition: str | None) -> None:
        if not isinstance(condition, str | None):
            raise TypeError(f"Expected text such as 'errors > 0', got {type(condition).__name__}.")
        choose = partial(self._session.whole.choose, where=(condition or "").strip(), group=None)
        try:
            self._change(choose)
        except ExpressionError:  # It may name a column that only later episodes have.
            self._wait()
            self._change(choose)

    @property
    def table(self) -> pd.DataFrame:
        """The rows of `epviz.table` for the listed episodes. It waits until all are checked.

        They are in the run's order, and their index is what `episode` takes.
        """
        facts = self._wait()
        return facts.table[kept_by(facts, self._session.whole.filter)].copy()

    @property
    def agents(self) -> list[Hashable] | None:
        """The agents that are shown, or None for all."""
        agents = self._state.view.agents
        return None if agents is None else list(agents)

    @agents.setter
    def agents(self, agents: Iterable[Hashable] | None) -> None:
        self._run(lambda state: state.filter(agents))

    @property
    def signals(self) -> list[str]:
        """The rows under each lane. Set it to None for the Learner's, where they are known.

        They are "value", "advantage", "trained", "entropy", "reward", and paths to numbers such as
        "outputs/action_logp" and "info/lives".
        """
        return list(chosen_signals(self._state.lanes, self._session.extras))

    @signals.setter
    def signals(self, names: Iterable[str] | None) -> None:
        def choose(_: State) -> None:
            self._session.extras = replace(self._session.extras, signals=signal_names(names))

        self._run(choose)

    @property
    def views(self) -> dict[str, ViewRequirement]:
        """The views of the cursor's module, with the panel's edits. Set it as in `show`."""
        return merge_view_requirements(self._session.models.views_of(self._state.module_id))

    @views.setter
    def views(self, views: Any) -> None:
        self._change(lambda: self._session.models.use(views))

    @property
    def findings(self) -> list[Finding]:
        """Those of the run as a whole and of the open episode, and what editing it has caused."""
        self._change(lambda: self._session.diagnosis.require(self._state))
        return [*check_stops(self._state.episodes.stops), *(self._session.diagnosis.findings or ())]

    @property
    def code(self) -> str:
        """Python that rebuilds `chunks`.

        It starts from the path that `show` was given, or from a variable of the notebook that holds
        the episode. Outside a notebook it starts from a variable named `source`.
        """
        return self._state.code()

    def export(self, path: str | os.PathLike[str] | None = None) -> Path:
        """Write an offline HTML report of what is shown. By default it gets a free name here.

        On the Run screen it waits until all episodes are checked, and starts with the overview.
        """
        if self._session.on_run:
            self._wait()
        with self._lock:
            return self._session.export(path)

    def refresh(self) -> None:
        """Read the source again, for the files that a running capture has added since."""
        self._change(self._session.reload)

    def find(self, rule: Callable[[Any], Any] | str, *, backwards: bool = False) -> bool:
        """Move the cursor to the next step that matches, in this episode or a later listed one.

        A rule is a function of one agent's step, or text such as "reward < 0". If no step matches,
        the cursor stays and the result is False.
        """
        if self._session.whole.is_arranged:
            self._wait()
        result = self._change(lambda: self._session.find(rule, -1 if backwards else 1))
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

    def close(self) -> None:
        """Takes the widget off the page, and stops checking. Showing it again brings it back."""
        self._is_closed = True
        self._session.whole.stop()
        super().close()

    @property
    def _state(self) -> State:
        return self._session.state

    def _run(self, change: Callable[[State], object]) -> None:
        """Changes the open episode, and shows it."""

        def change_and_show() -> None:
            change(self._state)
            self._session.on_run = False

        self._change(change_and_show)

    def _change(self, change: Callable[[], object]) -> Any:
        """Changes the session and redraws. An error is shown in place, and raised."""
        with self._lock:
            try:
                return self._session.run(change)
            finally:
                self._draw()

    def _wait(self) -> RunFacts:
        """Until the run is checked. The caller must not hold the lock."""
        while True:
            with self._lock:
                self._session.catch_up()
                whole = self._session.whole
                if whole.is_complete:
                    return whole.facts
                survey = whole.start(may_follow=not self._is_closed)
            if survey.error is not None:
                raise survey.error
            survey.rested.wait()

    def _hear(self) -> None:
        with self._lock:
            self._session.catch_up()
            self._draw()

    def _opened(self) -> None:
        if self._is_closed:
            self._is_closed = False
            self._session.whole.stop()  # One that began while it was closed does not follow.
        self._check_if_needed()

    def _check_if_needed(self) -> None:
        """On the Episode screen, the picker needs it to know the returns of episodes in files."""
        session, whole = self._session, self._session.whole
        has_picker = is_path(whole.source) and len(whole.episodes) > 1
        is_seen = session.on_run or whole.is_arranged or has_picker
        is_due = is_seen and self.comm is not None and not whole.is_complete
        if is_due or (whole.following and not self._is_closed):
            whole.start()

    def _do(self, name: str, *arguments: Any) -> None:
        if name == "keep_still":
            self._page_keeps_still, self._still = True, None
        else:
            self._session.do(name, *arguments, progress=lambda text: self.send({"status": text}))

    def _screen(self) -> Screen:
        return screen_of(self._session)

    def _draw(self) -> None:
        super()._draw()
        if self._session.whole.listener.lock is self._lock:  # Else it is still being built.
            self._check_if_needed()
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
    follow: bool = False,
    action_names: Any = None,
    gamma: float | None = None,
    lambda_: float | None = None,
    policy: Any = None,
) -> Debugger:
    """The debugger for an episode, a list of episodes or chunks, a replay buffer, or files.

    They may be epviz's or RLlib's, single-agent or multi-agent. Leave the result as a cell's last
    value, or pass it to `display`. `source` is never changed. A capture, or more than 20 episodes,
    opens on the Run screen.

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
        follow: Whether to keep up with files that training is still writing. There may be none yet.
        action_names: What to call the actions: a list, a dict by action, or an Enum. They may be
            nested as the action is, and be in a dict by agent or module id.
        gamma: For the advantages that the debugger computes. By default it is the run's.
        lambda_: Likewise.
        policy: Another policy to run on the recorded steps, for the Policy panel and the signals
            "policy/…". It is `epviz.rllib.policy(checkpoint)`, or any that `record` takes, and
            gets `views` as it would there.
    """
    models = Models(views, max_seq_len, connectors, rl_module)
    scorer = None if policy is None else Scorer(policy, views)
    extras = Extras(None, ActionNames(action_names), gamma, lambda_, scorer)
    with showing_progress(source):
        session = open_session(source, models, compare, follow, rtol=rtol, atol=atol)
        session.extras = extras
        session.catch_up()
        return Debugger(session)
