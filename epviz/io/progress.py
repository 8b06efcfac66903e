"""A progress bar that appears only if a load turns out to be long."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from epviz.wording import count

DELAY_SECONDS = 2.0
watcher: ContextVar[Callable[[int, int], object] | None] = ContextVar("watcher", default=None)
"""While one is set, it is told how much is done and of how much, in place of a delayed bar."""


class Progress:
    """Counts the bytes of some files.

    Args:
        shown: True for a bar at once, None for one after DELAY_SECONDS, False for none.
        label: What to call the work, if `total` counts something other than bytes to load.
    """

    def __init__(self, files: int, total: int, shown: bool | None, label: str = "") -> None:
        self._in_bytes = not label
        self._label = label or f"Loading {count(files, 'file')}"
        self._watcher = watcher.get() if shown is None else None
        self._total, self._shown = total, False if self._watcher else shown
        self._done = 0
        self._bar: Any = None
        self._timer = threading.Timer(DELAY_SECONDS, self._show)
        self._timer.daemon = True

    def __enter__(self) -> Progress:
        if self._shown is None:
            self._timer.start()
        elif self._shown:
            self._show()
        return self

    def __exit__(self, *_: object) -> None:
        if self._shown is None:
            self._timer.cancel()
            self._timer.join()
        if self._bar is not None:
            self._bar.stop()

    def reach(self, done: float) -> None:
        self._done = max(self._done, int(done))
        if self._watcher is not None:
            self._watcher(self._done, self._total)
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=self._done)

    def _show(self) -> None:
        from rich import console, filesize, progress

        screen = console.Console(stderr=True)
        # A log has no use for a moving bar. The output of `!epviz` in a cell cannot erase one.
        can_erase = screen.is_terminal and "JPY_PARENT_PID" not in os.environ
        if not (can_erase or screen.is_jupyter):
            size = f" ({filesize.decimal(self._total)})" if self._in_bytes else ""
            screen.print(f"{self._label}{size}...", highlight=False)
            return
        bar = progress.Progress(
            *progress.Progress.get_default_columns()[:3],
            progress.TimeElapsedColumn(),
            console=screen,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        bar.add_task(self._label, total=self._total, completed=self._done)
        bar.start()
        self._bar = bar
