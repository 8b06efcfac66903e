"""Checking a whole run on a thread of its own, and keeping up with it while it grows."""

from __future__ import annotations

import atexit
import contextlib
import itertools
import os
import threading
import time
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from epviz.checks.examiner import Examiner
from epviz.checks.scan import outcomes
from epviz.drawing.run_charts import CHARTS, plots_of
from epviz.drawing.run_series import MAX_LINES, binning_of
from epviz.drawing.theme import DARK, LIGHT
from epviz.io.run_map import RunMap
from epviz.sources import Episodes
from epviz.tables.episode_list import ODDNESS, RECENCY, Sort, ranked
from epviz.tables.tally import RunFacts, Tally
from epviz.wording import shorten

TELL_SECONDS = 0.5
FOLLOW_SECONDS = 2.0
RESTS = 5
"""Summing a run up, or reading it again, waits so many times as long as it took the last time."""


def episodes_so_far(source: Any, progress: bool | None = None) -> Episodes:
    """Those in some paths, which may hold no file yet. What is unreadable is in `problems`."""
    paths = list(source) if isinstance(source, list | tuple) else [source]
    return Episodes(RunMap(paths, progress, repeats=True), name_of(source))


def name_of(source: Any) -> str:
    paths = source if isinstance(source, list | tuple) else [source]
    return shorten(", ".join(map(os.fspath, paths)), 300)


class Listener(NamedTuple):
    """Whoever shows the results."""

    lock: AbstractContextManager[Any]  # Checking pauses while another thread holds it.
    tell: Callable[[], object]  # There is news.


class Survey:
    """It touches nothing but its tally, and leaves its results to be picked up.

    Args:
        followed: Paths to read again and again. Without them it ends when all is checked.
        after: A stopped survey of the same tally, which has to end first.

    Attributes:
        progress: How many episodes are checked, and of how many.
        rested: Set while there is nothing to check.
        error: What ended it.
        trouble: Why the followed paths cannot be read just now.
    """

    def __init__(
        self,
        episodes: Episodes,
        tally: Tally,
        examiner: Examiner,
        listener: Listener,
        followed: Any = None,
        after: Survey | None = None,
    ) -> None:
        self._tally, self._examiner, self._listener = tally, examiner, listener
        self._episodes, self._followed, self._after = episodes, followed, after
        self._versions: list[Hashable] = []
        self._rest = 0.0
        self.facts: RunFacts | None = None
        self.progress = 0, len(episodes)
        self.error: Exception | None = None
        self.trouble = ""
        self.rested, self._stopped = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._work, name="epviz-survey", daemon=True)
        atexit.register(self._end)  # Else Python would close the index under it.
        self._thread.start()

    def stop(self) -> None:
        """It ends after the episode that it is at."""
        self._stopped.set()

    def _end(self) -> None:
        self.stop()
        self._thread.join(5)

    def _work(self) -> None:
        try:
            if self._after is not None:
                self._after._thread.join()
                self._after = None
            self._versions = self._episodes.versions()
            self._check()
            while self._followed is not None and self._wait_for_change():
                self._check()
        except Exception as error:
            self.error = error
            self._listener.tell()
        finally:
            self.rested.set()
            atexit.unregister(self._end)

    def _check(self) -> None:
        episodes, versions = self._episodes, self._versions
        lacking, total = self._tally.lacking(episodes.ids, versions), len(episodes)
        # Both turns are in CPU time, or on a busy machine summing up would crowd out checking.
        told, summed = time.monotonic(), time.thread_time()
        found = zip(lacking, outcomes(episodes.only(lacking), self._examiner), strict=True)
        for done, (at, outcome) in enumerate(found, total - len(lacking) + 1):
            self._tally.add(outcome, versions[at])
            with self._listener.lock:
                self.progress = done, total
            if self._stopped.is_set():
                return
            if time.monotonic() - told > TELL_SECONDS and done < total:
                if time.thread_time() - summed > self._rest:
                    self._sum_up()
                    summed = time.thread_time()
                self._listener.tell()
                told = time.monotonic()
        self.progress = total, total
        self._sum_up()
        self._listener.tell()
        self.rested.set()

    def _sum_up(self) -> None:
        began = time.thread_time()
        facts = self._tally.facts(self._episodes)
        with contextlib.suppress(Exception):  # What fails here fails again where it is shown.
            _prepare(facts)
        self.facts = facts
        self._rest = RESTS * (time.thread_time() - began)

    def _wait_for_change(self) -> bool:
        """False if it is stopped first."""
        while not self._stopped.wait(max(FOLLOW_SECONDS, self._rest)):
            old, began, trouble = self._episodes, time.thread_time(), self.trouble
            try:
                new = episodes_so_far(self._followed, progress=False).after(old)
                versions, self.trouble = new.versions(), ""
            except OSError as error:
                new, versions, self.trouble = old, self._versions, str(error)
            self._rest = RESTS * (time.thread_time() - began)
            if _marks(new, versions) != _marks(old, self._versions):
                self._episodes, self._versions = new, versions
                self.rested.clear()
                return True
            if self.trouble != trouble:
                self._listener.tell()
        return False


def _prepare(run: RunFacts) -> None:
    """Computes here what the screen's buttons ask for, so that no click waits for a long run."""
    trials = run.trials if 1 < len(run.trials) <= MAX_LINES else []
    for by, trial in itertools.product(("module", "agent"), (None, *trials)):
        for name, palette in itertools.product(CHARTS, (LIGHT, DARK)):
            plots_of(name, run, binning_of(run, by, trial), palette)
    for column in (ODDNESS, RECENCY, "findings"):
        ranked(run, Sort(column, True))


def _marks(episodes: Episodes, versions: list[Hashable]) -> object:
    return episodes.ids, versions, episodes.stops, list(map(str, episodes.problems))
