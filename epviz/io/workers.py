"""Work that may run elsewhere, and whose results are still taken in order."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")


class Workers:
    """This process alone. A subclass has others do the work."""

    width = 1
    """How many calls may be under way at once."""

    def start(self, call: Callable[[], T], files: Collection[str]) -> Callable[[], T]:
        """Begins a picklable call that reads `files`. Returns a function that waits for it."""
        return call


class InOrder:
    """Starts calls ahead of time, and hands on their results in the order of the calls."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._waiting: deque[Callable[[], None]] = deque()

    def put(
        self, call: Callable[[], T], files: Collection[str], take: Callable[[T], None], here: bool
    ) -> None:
        """With `here`, this process makes the call, when its turn comes."""
        self._waiting.append(
            partial(_hand_on, call if here else self._workers.start(call, files), take)
        )
        self.drain(self._workers.width - 1)

    def drain(self, leave: int = 0) -> None:
        while len(self._waiting) > leave:
            self._waiting.popleft()()


def _hand_on(wait: Callable[[], Any], take: Callable[[Any], None]) -> None:
    take(wait())
