"""Reading several small episodes in a row, before any of them is checked.

Reading and checking each run through much code once for an episode. Doing one of them for a while
keeps that code in the processor's caches, which counts where episodes are short.
"""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

from epviz.engine.chunks import Chunk
from epviz.io.catalog import Entry
from epviz.io.surroundings import LookUps, with_look_ups

STEPS = 512
"""The most env steps that wait to be checked, summed over their chunks."""
SECONDS = 0.03
"""Reading stops after so long too, since a few steps may hold a great deal."""


def read_ahead(episodes: Iterable[list[Entry]]) -> Iterator[tuple[list[Entry], LookUps]]:
    """Entries that read as the given ones do, and what was looked up in reading them early."""
    waiting: deque[tuple[list[Entry], LookUps]] = deque()
    steps, due = 0, time.thread_time() + SECONDS
    for entries in episodes:
        size = sum(max(entry.stop - entry.start, 1) for entry in entries)
        if steps + size > STEPS or time.thread_time() > due:
            while waiting:
                yield waiting.popleft()
            steps, due = 0, time.thread_time() + SECONDS
        steps += size
        waiting.append((entries, {}) if size > STEPS else with_look_ups(_read_early, entries))
    while waiting:
        yield waiting.popleft()


def _read_early(entries: list[Entry]) -> list[Entry]:
    early = []
    with contextlib.suppress(Exception):  # It is raised again when the episode has its turn.
        for entry in entries:
            early.append(replace(entry, read=partial(_once, [entry.read()], entry)))
    return early + entries[len(early) :]


def _once(held: list[Chunk], entry: Entry) -> Chunk:
    """Each read must give a new copy."""
    return held.pop() if held else entry.read()
