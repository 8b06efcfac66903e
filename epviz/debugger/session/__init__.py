"""The debugger as plain Python, with no widget. Commands go in, and `screen.py` draws it."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from markupsafe import Markup

from epviz.debugger.html.paging import Pages
from epviz.debugger.session.accounting import Balance, with_losses
from epviz.debugger.session.diagnosis import Diagnosis
from epviz.debugger.session.jumps import NothingThereError
from epviz.debugger.session.models import Models
from epviz.debugger.session.run_state import RunState, opens_on_run
from epviz.debugger.session.search import Result, Search
from epviz.debugger.session.state import State
from epviz.debugger.session.survey import episodes_so_far, name_of
from epviz.drawing.layout import Layout, View, lay_out
from epviz.drawing.overlay import Lit
from epviz.drawing.overview import Overview
from epviz.drawing.signals import Extras
from epviz.drawing.theme import DARK, LIGHT, Palette
from epviz.io.errors import LoadError
from epviz.report import page
from epviz.report.episode_section import Section
from epviz.sources import episodes_of, is_path
from epviz.tables.episode_list import Filter

T = TypeVar("T")
Command = Callable[..., object]
"""Takes the session and then the arguments that the page sent, and changes the session."""


class Sheet(NamedTuple):
    """What a panel shows, and the cells that it wants framed on the timeline."""

    html: Markup
    lit: Sequence[Lit] = ()


@dataclass(frozen=True, eq=False)
class Panel:
    """A tab under the timeline. Only its `commands` may change the session.

    Attributes:
        label: The text on its tab, if that is not the title. None leaves the tab out.
    """

    title: str
    render: Callable[[Session], Markup | Sheet]
    commands: Mapping[str, Command] = field(default_factory=dict)
    label: Callable[[Session], str | None] | None = None


def _ignore(text: str) -> None:
    pass


class CommandSets(NamedTuple):
    """Each screen hears its own, so that a stray key cannot edit an episode that is not shown."""

    shared: Mapping[str, Command]
    of_run: Mapping[str, Command]
    of_episode: Mapping[str, Command]


class Session:
    """One debugger: its episodes, models and findings, and what is open on the screen.

    Attributes:
        whole: The run, as `state` is the open episode.
        on_run: Whether the Run screen is shown, and not the Episode screen.
        has_opened: Whether that has ever been shown.
        notice: What the last command had to say: news as text, or the error that it raised.
        progress: Is told how far a long command has come.
    """

    name_of_whole = "Run"  # On the button that leads to the Run screen.

    def __init__(
        self,
        source: Any,
        other: Any,
        commands: CommandSets,
        panels: Sequence[Panel],
        models: Models,
        diagnosis: Diagnosis,
        follow: bool = False,
    ) -> None:
        self.models, self.diagnosis, self._other = models, diagnosis, other
        self.width, self.dark = View.width, View.dark
        self.extras = Extras()
        self._state: State | None = None
        self._begin(source, follow)
        self.panels, self.panel = panels, panels[0]
        self.playing, self.search = False, Search()
        self.no_frames: str | None = None  # Why a live env gives none.
        self.is_frame_large = False
        self.popup: str | None = None  # "agents", "signals" or "help"
        self.notice: str | Exception | None = None
        self.progress: Callable[[str], object] = _ignore
        self._commands = commands
        self._choices: dict[type, Any] = {}
        self._memos: dict[Hashable, tuple[Any, Any]] = {}
        self.catch_up()

    def _begin(self, source: Any, follow: bool) -> None:
        """Only a followed run may be empty, or not there yet."""
        if follow and is_path(source):
            try:
                episodes = episodes_so_far(source)
            except FileNotFoundError:
                episodes = episodes_of([])
                episodes.name = name_of(source)
            state = None
        else:
            state = State(source, self._other)
            source, episodes = state.source, state.episodes
        whole = RunState(source, episodes, self.models)
        whole.follow(follow)
        self._state, self.whole = state, whole
        is_compared = self._other is not None and len(episodes) > 0
        self.on_run = not is_compared and (follow or opens_on_run(source, episodes))
        self.has_opened = False

    @property
    def state(self) -> State:
        if self._state is None:
            raise ValueError(f"There is no episode in {self.whole.episodes.name} yet.")
        return self._state

    @property
    def has_episode(self) -> bool:
        return self._state is not None

    @property
    def pages(self) -> Pages:
        """Those of both screens. The run holds them, since a new filter turns its list back."""
        return self.whole.pages

    @property
    def palette(self) -> Palette:
        return DARK if self.dark else LIGHT

    def do(self, name: str, *arguments: Any, progress: Callable[[str], object] = _ignore) -> None:
        """Runs a command of the open panel, screen or whole debugger. An error is only shown."""
        notice, self.progress = self.notice, progress
        shared, of_run, of_episode = self._commands
        heard = (of_run, shared) if self.on_run else (self.panel.commands, of_episode, shared)
        command = next((commands[name] for commands in heard if name in commands), None)
        if command is not None:  # Else it was meant for a panel or a screen that has closed since.
            with contextlib.suppress(Exception):
                self.run(lambda: command(self, *arguments))
        self.progress = _ignore
        if name == "resize":  # A notice can itself cause one, by bringing up a scrollbar.
            self.notice = self.notice or notice

    def run(self, change: Callable[[], object]) -> Any:
        """Makes a change. An error is shown, and raised."""
        self.notice, view = None, self._state and self._state.view
        try:
            return change()
        except NothingThereError as nothing:
            self.notice = str(nothing)
            return None
        except Exception as error:
            self.notice = error
            raise
        finally:
            self.catch_up()
            # A panel also reads users' objects, which may be new.
            if self._state is not None and self._state.view == view:
                self._memos.pop("sheet", None)

    def catch_up(self) -> None:
        """Takes in what checking has found, and brings the open episode into line with it."""
        whole = self.whole
        whole.catch_up()
        if self._state is None and len(whole.episodes):
            with contextlib.suppress(LoadError):  # The next reading is another chance.
                self._state = State(whole.source, self._other, whole.episodes)
        if (state := self._state) is None:
            self.on_run = True
            return
        if state.episodes is not whole.episodes:
            state.keep_up(whole.episodes)
        if (state.view.width, state.view.dark) != (self.width, self.dark):
            state.view = replace(state.view, width=self.width, dark=self.dark)
        if state.view.extras != self.extras:
            state.decorate(self.extras)
        state.order = whole.order
        self.has_opened |= not self.on_run
        self.diagnosis.update(state)

    def load(self, source: Any) -> None:
        """Shows another source, with the same settings."""
        old, before = self._state, self.whole
        self._other = self._other if old is None else old.others
        self._begin(source, False)
        before.stop()
        self.whole.listener = before.listener
        if old is not None:
            self.state.lookback = old.lookback

    def reload(self) -> None:
        if self._state is None:
            self.whole.read_anew(episodes_so_far(self.whole.source))
        else:
            self._state.reload()
            self.whole.read_anew(self._state.episodes)

    def open_panel(self, title: str) -> None:
        (self.panel,) = (panel for panel in self.panels if panel.title == title)
        self.on_run = False

    def find(self, rule: Any, by: int = 1, patience: float = float("inf")) -> Result:
        result = self.search.find(self.state, rule, by, patience, self.progress)
        if self.whole.filter != Filter() and not (result.found or self.whole.is_complete):
            doubt = "The list is of the episodes that have been checked so far."
            result = result._replace(doubt=f"{result.doubt} {doubt}".strip())
        self.notice = f"{result.news} {result.doubt}".strip()
        self.on_run &= not result.found
        return result

    def choices(self, kind: type[T]) -> T:
        """What the user has chosen in a panel, as the panel's own frozen dataclass."""
        return self._choices.get(kind) or kind()

    def choose(self, kind: type[Any], **changes: Any) -> None:
        self._choices[kind] = replace(self.choices(kind), **changes)

    def memo(self, name: Hashable, inputs: Any, compute: Callable[[], T]) -> T:
        """`compute()`, which is done again only for other chunks or other `inputs`."""
        if self._memos.get("lanes", (None,))[0] is not self.state.lanes:
            self._memos = {"lanes": (self.state.lanes, None)}  # Old chunks are let go.
        if name not in self._memos or self._memos[name][0] != inputs:
            self._memos[name] = inputs, compute()
        result: T = self._memos[name][1]
        return result

    @property
    def panel_inputs(self) -> tuple[Any, ...]:
        """What a panel may depend on, beside the chunks. A move of the window is not among it."""
        state, view = self.state, replace(self.state.view, start=0, stop=0)
        known = self.models.version, self.diagnosis.findings, self.diagnosis.error
        chosen = dict(self._choices), dict(self.pages)
        return self.panel, state.cursor, state.selection, view, chosen, known

    @property
    def balance(self) -> Balance:
        """That of the last operation, and what RLlib lost."""
        state, found = self.state, self.diagnosis.findings
        return self.memo(
            "balance", found, lambda: with_losses(state.balance, state.record(), found)
        )

    @property
    def layout(self) -> Layout:
        """That of the timeline on the page, to which its clicks refer."""
        lanes, view = self.state.lanes, self.state.view
        return self.memo("layout", view, lambda: lay_out(lanes, view))

    @property
    def overview(self) -> Overview:
        flags = self.diagnosis.flags
        return self.memo("overview", flags, lambda: Overview(self.state.lanes, flags))

    def export(self, path: str | os.PathLike[str] | None = None) -> Path:
        if path is None:
            names = (f"epviz-report{f'-{n}' * (n > 1)}.html" for n in itertools.count(1))
            path = next(name for name in names if not os.path.lexists(name))
        target = Path(path).expanduser().absolute()
        page.require_report_path(target)
        if self.on_run:
            whole, opened = self.whole, [self._section()] if self.has_episode else []
            chosen = whole.filter, whole.charts, whole.by
            page.write_run(target, whole.facts, *chosen, also=opened, extras=self.extras)
            return target
        state, section, error = self.state, self._section(), self.diagnosis.error
        notes = [f"Source: {state.episodes.name}.", self.balance.text]
        notes += map(str, (*state.episodes.stops, *state.episodes.notes[:20]))
        notes += [] if error is None else [f"It could not be checked: {error}"]
        page.write(target, [section], notes)
        return target

    def _section(self) -> Section:
        state, found = self.state, self.diagnosis
        found.update(state, asked=True)
        verdict = found.findings, found.coverage, found.flags
        is_compared = state.lanes.beneath.is_another and found.error is None
        differences = found.differences if is_compared else None
        return Section(state.title, state.lanes, *verdict, state.view, differences)
