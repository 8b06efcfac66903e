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

from epviz.debugger.session.accounting import Balance, with_losses
from epviz.debugger.session.diagnosis import Diagnosis
from epviz.debugger.session.jumps import NothingThereError
from epviz.debugger.session.models import Models
from epviz.debugger.session.search import Result, Search
from epviz.debugger.session.state import State
from epviz.drawing.layout import Layout, lay_out
from epviz.drawing.overlay import Lit
from epviz.drawing.overview import Overview
from epviz.report import page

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


class Session:
    """One debugger: its episodes, models and findings, and what is open on the screen.

    Attributes:
        notice: What the last command had to say: news as text, or the error that it raised.
        progress: Is told how far a long command has come.
    """

    def __init__(
        self,
        state: State,
        commands: Mapping[str, Command],
        panels: Sequence[Panel],
        models: Models,
        diagnosis: Diagnosis,
    ) -> None:
        self.state, self.models, self.diagnosis = state, models, diagnosis
        self.panels, self.panel = panels, panels[0]
        self.playing, self.search = False, Search()
        self.popup: str | None = None  # "agents" or "help"
        self.notice: str | Exception | None = None
        self.progress: Callable[[str], object] = _ignore
        self._commands = commands
        self._choices: dict[type, Any] = {}
        self._memos: dict[Hashable, tuple[Any, Any]] = {}
        diagnosis.update(state)

    def do(self, name: str, *arguments: Any, progress: Callable[[str], object] = _ignore) -> None:
        """Runs a command of the open panel or of the whole debugger. An error is only shown."""
        notice, self.progress = self.notice, progress
        command = self.panel.commands.get(name) or self._commands.get(name)
        if command is not None:  # Else it was meant for a panel that has closed since.
            with contextlib.suppress(Exception):
                self.run(lambda: command(self, *arguments))
        self.progress = _ignore
        if name == "resize":  # A notice can itself cause one, by bringing up a scrollbar.
            self.notice = self.notice or notice

    def run(self, change: Callable[[], object]) -> Any:
        """Makes a change. An error is shown, and raised."""
        self.notice, view = None, self.state.view
        try:
            return change()
        except NothingThereError as nothing:
            self.notice = str(nothing)
            return None
        except Exception as error:
            self.notice = error
            raise
        finally:
            self.diagnosis.update(self.state)
            if self.state.view == view:  # A panel also reads users' objects, which may be new.
                self._memos.pop("sheet", None)

    def load(self, source: Any) -> None:
        """Shows another source, with the same settings."""
        old, new = self.state, State(source, self.state.others)
        new.view = replace(new.view, width=old.view.width, dark=old.view.dark)
        self.state, new.lookback = new, old.lookback

    def find(self, rule: Any, by: int = 1, patience: float = float("inf")) -> Result:
        result = self.search.find(self.state, rule, by, patience, self.progress)
        self.notice = f"{result.news} {result.doubt}".strip()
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
        return self.panel, state.cursor, state.selection, view, dict(self._choices), known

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
        target, state, found = Path(path).expanduser().absolute(), self.state, self.diagnosis
        page.require_report_path(target)
        found.update(state, asked=True)
        notes = [f"Source: {state.episodes.name}.", self.balance.text]
        notes += map(str, state.episodes.stops)
        notes += [] if found.error is None else [f"It could not be checked: {found.error}"]
        verdict = found.findings, found.coverage, found.flags
        is_compared = state.lanes.beneath.is_another and found.error is None
        differences = found.differences if is_compared else None
        section = page.Section(state.title, state.lanes, *verdict, state.view, differences)
        page.write(target, [section], notes)
        return target
