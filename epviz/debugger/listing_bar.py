"""What a cell shows while `show` is still listing a run's files."""

from __future__ import annotations

import contextlib
import contextvars
import threading
from collections.abc import Iterator
from typing import Any

from IPython.core.getipython import get_ipython
from IPython.display import DisplayHandle

from epviz.debugger.session.survey import name_of
from epviz.io.progress import watcher
from epviz.report.markup import tag
from epviz.sources import is_path

PAINT_SECONDS = 0.25


@contextlib.contextmanager
def showing_progress(source: Any) -> Iterator[None]:
    """In a notebook, a line with a bar stands in the output for as long as this takes."""
    if not is_path(source) or not hasattr(get_ipython(), "kernel"):
        yield
        return
    share, is_over = [0.0], threading.Event()

    def note(done: int, total: int) -> None:
        share[0] = done / max(total, 1)

    def paint() -> None:
        output, is_shown = DisplayHandle(), False
        while not is_over.wait(PAINT_SECONDS):
            (output.update if is_shown else output.display)(_line(source, share[0]), raw=True)
            is_shown = True
        if is_shown:
            output.update({"text/plain": ""}, raw=True)

    # The context tells the kernel whose output it is.
    painter = threading.Thread(target=contextvars.copy_context().run, args=(paint,), daemon=True)
    painter.start()
    token = watcher.set(note)
    try:
        yield
    finally:
        watcher.reset(token)
        is_over.set()
        painter.join()


def _line(source: Any, share: float) -> dict[str, str]:
    """Finding the files comes before reading them, and indexing after. Neither has a measure."""
    is_measured = 0 < share < 1
    text = f"Listing the episodes in {name_of(source)}…" + f" {int(100 * share)}%" * is_measured
    bar = tag("progress", value=f"{share:.3f}" if is_measured else None)
    return {"text/html": str(tag("div", "epviz-listing", bar, " ", text)), "text/plain": text}
