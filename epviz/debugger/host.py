"""The two custom widgets: one that hosts plotly.js, and one that shows a panel's HTML."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import anywidget
import traitlets
from plotly.offline import get_plotlyjs


def static(name: str) -> str:
    return (Path(__file__).parent / "static" / name).read_text(encoding="utf-8")


class PlotlyHost(anywidget.AnyWidget):
    """Draws a figure, and hands the page's events to `on_event`.

    The figure is widget state, so it comes back after a reload. plotly.js is not: the first host
    on a page asks the kernel for it, and the others share it. The overlay (cursor and selection)
    travels apart from the figure, so that a step of the cursor sends a few hundred bytes. So does
    the `window` on the overview strip, which is hidden while that is empty.
    """

    _esm = static("overview.js") + static("host.js")
    _css = static("palette.css") + static("debugger.css")

    figure = traitlets.Unicode().tag(sync=True)
    overlay: traitlets.List[dict[str, Any]] = traitlets.List().tag(sync=True)
    overview: traitlets.Dict[str, Any] = traitlets.Dict().tag(sync=True)
    window: traitlets.List[int] = traitlets.List().tag(sync=True)
    playing = traitlets.Bool(False).tag(sync=True)

    def __init__(self, on_event: Callable[[dict[str, Any]], None]) -> None:
        super().__init__()
        self._on_event = on_event
        self.on_msg(self._receive)

    def draw(self, figure: dict[str, Any]) -> None:
        self.figure = json.dumps(figure, separators=(",", ":"), ensure_ascii=False, allow_nan=False)

    def _receive(self, _widget: object, event: dict[str, Any], _buffers: object) -> None:
        if event["type"] == "library":
            self.send({"type": "library"}, [get_plotlyjs().encode()])
            return
        self._on_event(event)
        if event["type"] == "tick":
            self.send({"type": "tock"})
        elif event["type"] == "seek":
            self.send({"type": "sought"})


class Sheet(anywidget.AnyWidget):
    """Shows HTML, keeps its folds, and reports clicks, changes and submitted forms."""

    _esm = static("sheet.js")

    html = traitlets.Unicode().tag(sync=True)

    def __init__(self, on_action: Callable[[str], None] | None = None) -> None:
        super().__init__()
        if on_action is not None:
            self.on_msg(lambda _widget, message, _buffers: on_action(message["action"]))
