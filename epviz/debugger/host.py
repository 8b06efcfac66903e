"""The one widget: it carries commands from the page to Python, and screens back."""

from __future__ import annotations

import threading
import uuid
from collections import defaultdict
from typing import Any

import anywidget
import traitlets
from IPython.core.getipython import get_ipython
from IPython.display import display
from ipywidgets.widgets.widget import _instances
from plotly.offline import get_plotlyjs

from epviz.debugger.screen import Screen, static
from epviz.report.run_overview import RUN_CSS

_SCRIPTS = "sheet", "keys", "link", "jupyter", "overview", "timeline", "charts", "host"
_shown_by: defaultdict[str, set[Host]] = defaultdict(set)
"""The hosts in each notebook cell's output."""


class Host(anywidget.AnyWidget):
    """A subclass says what commands do, and what the screen is.

    The screen is widget state, so it comes back after a reload. plotly.js is not: the first host
    on a page asks for it, and the others share it.

    ipywidgets keeps every open widget alive. So a host opens only when it is shown, closes when its
    cell runs again, and opens anew if it is shown once more.
    """

    _esm = "\n".join(static(f"{name}.js") for name in _SCRIPTS)
    _css = static("host.css") + static("panels.css") + static("live.css") + RUN_CSS

    _id = traitlets.Unicode().tag(sync=True)
    _keys: traitlets.Dict[str, Any] = traitlets.Dict().tag(sync=True)

    def __init__(self, **traits: Any) -> None:
        # JupyterLab delivers commands on another thread than the one that runs cells.
        self._lock = threading.RLock()
        self.add_traits(**{f"_{part}": traitlets.Any().tag(sync=True) for part in Screen._fields})
        super().__init__(**traits)
        self.on_msg(type(self)._receive)
        self._draw()

    def _do(self, name: str, *arguments: Any) -> None:
        raise NotImplementedError

    def _screen(self) -> Screen:
        raise NotImplementedError

    def _opened(self) -> None:
        """The widget is about to be on a page."""

    def _draw(self) -> None:
        with self.hold_sync():
            for part, value in self._screen()._asdict().items():
                setattr(self, f"_{part}", str(value) if isinstance(value, str) else value)

    def _receive(self, message: dict[str, Any], _buffers: object = ()) -> None:
        """Each message is answered, which is how the page knows that the kernel is there."""
        name, *arguments = message["command"]
        try:
            if name not in ("ping", "library"):
                with self._lock:
                    self._do(name, *arguments)
                    self._draw()
        finally:
            library = [get_plotlyjs().encode()] if name == "library" else None
            self.send({"done": message["id"]}, library)

    def open(self) -> None:
        """Waits until something asks for `model_id`, as a display or a box does."""

    @property
    def model_id(self) -> str:
        """The id of the widget's model on the page."""
        with self._lock:
            if self.comm is None:
                self.__dict__.pop("_repr_mimebundle_", None)  # `close` has taken it away.
                self._model_id = self._id = uuid.uuid4().hex
                self.layout.open()
                super().open()
                self._opened()
            return self._model_id

    def close(self) -> None:
        """Takes the widget off the page and frees its models. Showing it again brings it back."""
        if self.comm is not None:
            super().close()
            self.layout.close()
            self.layout._model_id = None
            for hosts in _shown_by.values():
                hosts.discard(self)

    def _ipython_display_(self) -> None:
        data, metadata = anywidget.AnyWidget._repr_mimebundle_(self)  # type: ignore[misc]
        display(data, metadata=metadata, raw=True)
        shell = get_ipython()
        cell = getattr(shell, "parent_header", {}).get("metadata", {}).get("cellId")
        if shell is not None and cell:
            _shown_by[cell].add(self)
            shell.events.register("pre_run_cell", _close_output)


def _close_output(run: Any) -> None:
    """A cell that runs loses its output. Closes the hosts that were nowhere else."""
    for host in _shown_by.pop(run.cell_id, ()):
        holders = (
            widget.get_state([name for name in ("children", "outputs") if name in widget.keys])
            for widget in list(_instances.values())
        )
        elsewhere = any(host in hosts for hosts in _shown_by.values())
        if not elsewhere and not any(host.model_id in str(held) for held in holders):
            host.close()
