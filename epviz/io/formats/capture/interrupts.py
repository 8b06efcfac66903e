"""Making Ctrl-C wait while a capture is halfway through a step or a file."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

# Timeouts raise from an alarm as Ctrl-C does from SIGINT. Windows has no alarm.
_NAMES = "SIGINT", "SIGALRM", "SIGTERM"
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


class Interrupts:
    """Puts off a signal's handler until the work in hand is done. A second signal does not wait."""

    def __init__(self) -> None:
        self._holding = False
        self._waiting: Callable[[], Any] | None = None

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """Only within this can signals be put off. They reach no thread but the main one."""
        main = threading.current_thread() is threading.main_thread()
        with contextlib.ExitStack() as stack:
            for number in _SIGNALS if main else ():
                if callable(theirs := signal.getsignal(number)):
                    ours = partial(self._arrive, theirs)
                    stack.callback(_restore, number, ours, theirs)
                    signal.signal(number, ours)
            yield

    def held(self, work: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Runs `work` to its end, and then the handler of a signal that came meanwhile."""
        return self._run(True, work, args, kwargs)

    def allowed(self, work: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Within `held`, runs what is not ours and may hang."""
        return self._run(False, work, args, kwargs)

    def _run(self, holding: bool, work: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        before = self._holding
        try:
            self._hold(holding)
            return work(*args, **kwargs)
        finally:
            self._hold(before)

    def _hold(self, holding: bool) -> None:
        self._holding = holding
        if not holding and self._waiting is not None:
            handler, self._waiting = self._waiting, None
            handler()

    def _arrive(self, handler: Callable[..., Any], *args: Any) -> None:
        if self._holding and self._waiting is None:
            self._waiting = partial(handler, *args)
        else:
            handler(*args)


def _restore(number: int, ours: Any, theirs: Any) -> None:
    if signal.getsignal(number) is ours:  # The env may have set a handler of its own.
        signal.signal(number, theirs)
