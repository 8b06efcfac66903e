"""The pieces that toolbars are made of."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ipywidgets as w

from epviz.debugger.panels import Act
from epviz.debugger.state import State


def bar(*children: w.Widget) -> Any:
    return w.HBox(children).add_class("epviz-bar")


def group(*children: w.Widget) -> Any:
    return w.HBox(children).add_class("epviz-group")


def set_visible(widget: w.DOMWidget, visible: bool) -> None:
    widget.layout.display = None if visible else "none"


def button(act: Act, label: str, tooltip: str, change: Callable[[State], object]) -> w.Button:
    made = w.Button(description=label, tooltip=tooltip)
    made.on_click(lambda _: act(change))
    return made


def on_value(widget: w.Widget, act: Act, change: Callable[[State, Any], object]) -> None:
    widget.observe(lambda event: act(lambda state: change(state, event["new"])), "value")
