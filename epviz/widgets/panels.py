"""The tabs under the timeline. A panel turns the state into HTML; only the open one is drawn."""

from __future__ import annotations

import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from html import escape

import ipywidgets

from epviz.timeline.figure import Lit
from epviz.widgets.host import Sheet
from epviz.widgets.state import State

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

    def react(self, action: str, state: State) -> None:
        """Handle a click on an element whose `data-action` is `action`."""
        raise ValueError(f"The {self.title} panel has no action {action!r}.")


class CodePanel(Panel):
    title = "Code"

    def __init__(self, code: Callable[[], str]) -> None:
        self._code = code

    def render(self, state: State) -> str:
        button = '<button class="epviz-copy" data-copy>Copy</button>'
        return f"<div>{button}<pre>{escape(self._code())}</pre></div>"


def failure(what: str, error: Exception) -> str:
    """An error as HTML, with its traceback folded away."""
    trace = escape("".join(traceback.format_exception(error)))
    return (
        f'<div class="epviz-error">{escape(f"{what}: {type(error).__name__}: {error}")}'
        f'<details data-fold="trace"><summary>traceback</summary><pre>{trace}</pre></details></div>'
    )


def guarded(what: str, render: Callable[[], str]) -> str:
    """The HTML, or the error that odd data caused, so that everything around it goes on."""
    try:
        return render()
    except Exception as error:
        return failure(f"{what} could not be shown", error)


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
    act(partial(panel.react, action))
