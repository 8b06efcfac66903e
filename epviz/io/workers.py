"""Work that may run on other machines, and whose results are still taken in order."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, Protocol, TypeVar

from epviz.io.archives import is_unpacked

T = TypeVar("T")
Job = tuple[Callable[[], T], Collection[str] | None]
"""A call, and the files that it opens. With None for them, it is for this process alone."""


class Workers(Protocol):
    """Other processes. `width` is how many calls may be under way at once."""

    width: int

    def start(self, call: Callable[[], T], files: Collection[str]) -> Callable[[], T]:
        """Begins a picklable call that reads `files`. Returns a function that waits for it."""


def in_order(jobs: Iterable[Job[T]], workers: Workers | None) -> Iterator[Callable[[], T]]:
    """For each job, a function that gives its result. Workers get their jobs ahead of time."""
    waiting: deque[Callable[[], Any]] = deque()
    for call, files in jobs:
        if workers is None or files is None or any(map(is_unpacked, files)):
            waiting.append(call)
        else:
            waiting.append(workers.start(call, files))
        if workers is None or len(waiting) >= workers.width:
            yield waiting.popleft()
    while waiting:
        yield waiting.popleft()
