"""The tabs under the timeline. A panel turns the state into HTML; only the open one is drawn."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from html import escape

import ipywidgets

from epviz.debugger.host import Sheet
from epviz.debugger.markup import guarded
from epviz.debugger.state import State
from epviz.drawing.overlay import Lit

Act = Callable[[Callable[[State], object]], None]
"""Runs a change of the state, shows its error if it raises, and redraws."""


class Panel(ABC):
    title: str
    lit: Sequence[Lit] = ()  # The cells that the last `render` wants ringed on the timeline.

    def label(self, state: State) -> str:
        """The text on its tab."""
        return self.title

    @abstractmethod
    def render(self, state: State) -> str: ...

    def react(self, name: str, value: str, state: State) -> None:
        """Handle the action `name=value`, which a click, a change or a form has reported."""
        raise ValueError(f"The {self.title} panel has no action {name!r}.")


class CodePanel(Panel):
    title = "Code"

    def __init__(self, code: Callable[[], str]) -> None:
        self._code = code

    def render(self, state: State) -> str:
        button = '<button class="epviz-copy" data-copy>Copy</button>'
        return f"<div>{button}<pre>{escape(self._code())}</pre></div>"


class Tabs:
    def __init__(self, panels: Sequence[Panel], act: Act) -> None:
        self.panels = panels
        self.sheets = [Sheet(partial(_react, act, panel)) for panel in panels]
        self.widget = ipywidgets.Tab(self.sheets, titles=[panel.title for panel in panels])
        self.widget.observe(lambda _: act(lambda state: None), "selected_index")

    @property
    def open(self) -> Panel:
        return self.panels[self.widget.selected_index or 0]

    def show(self, title: str) -> None:
        self.widget.selected_index = [panel.title for panel in self.panels].index(title)

    def refresh(self, state: State) -> None:
        index, panel = self.widget.selected_index or 0, self.open
        self.widget.titles = [each.label(state) for each in self.panels]
        self.sheets[index].html = guarded(f"The {panel.title} panel", lambda: panel.render(state))


def _react(act: Act, panel: Panel, action: str) -> None:
    name, _, value = action.partition("=")
    act(partial(panel.react, name, value))
