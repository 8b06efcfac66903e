"""The one loop that checks a run, an episode at a time, here or on other machines."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from epviz.checks.examiner import Examiner
from epviz.checks.rules import rules_of
from epviz.checks.suite import check_stops, codes_in
from epviz.checks.summary import Outcome, RunSummary
from epviz.io.catalog import Entry
from epviz.io.index import StoredRead
from epviz.io.loader import index_of
from epviz.io.progress import Progress
from epviz.io.workers import Workers, in_order
from epviz.sources import Episodes
from epviz.wording import count

# A worker's batch is full when it reaches one of these. It always holds whole episodes.
BATCH_EPISODES = 64
BATCH_STEPS = 20_000
BATCH_BYTES = 4 << 20


def scan(
    paths: Iterable[str | os.PathLike[str]],
    views: Any = None,
    workers: Workers | None = None,
    progress: bool | None = False,
    ignore: Iterable[str] = (),
    rules: Any = None,
) -> RunSummary:
    """What `check` finds in some files, grouped across episodes. It raises as `index_of` does."""
    examiner = Examiner(views, rules=rules_of(rules))
    summary = RunSummary(codes_in(ignore, examiner.rules))
    index = index_of(paths, progress, workers)
    summary.files = index.files_read
    for problem in index.problems:
        summary.add_problem(problem)
    episodes = Episodes(index, "")
    summary.add_about_run(check_stops(episodes.stops))
    for outcome in outcomes(episodes, examiner, workers=workers, progress=progress):
        summary.add(outcome)
    return summary


def outcomes(
    episodes: Episodes,
    examine: Examiner,
    *,
    workers: Workers | None = None,
    progress: bool | None = False,
) -> Iterator[Outcome]:
    """The outcome of each episode, in order.

    Args:
        workers: They check batches of episodes. Without them, each is checked when it is asked for.
        progress: Whether to show a bar. With None it appears once checking takes long.
    """
    total = len(episodes)
    groups = map(episodes.entries, range(total))
    found: Iterator[Outcome] = map(examine, groups)
    if workers is not None:
        jobs = ((partial(_examine_all, examine, b), _files_of(b)) for b in _batches(groups))
        found = (outcome for wait in in_order(jobs, workers) for outcome in wait())
    with Progress(0, total, progress, f"Checking {count(total, 'episode')}") as bar:
        for done, outcome in enumerate(found, 1):
            bar.reach(done)
            yield outcome


def _batches(groups: Iterator[list[Entry]]) -> Iterator[list[list[Entry]]]:
    batch: list[list[Entry]] = []
    steps = size = 0
    for entries in groups:
        batch.append(entries)
        steps += sum(entry.stop - entry.start for entry in entries)
        size += sum(entry.read.size for entry in entries if isinstance(entry.read, StoredRead))
        if len(batch) >= BATCH_EPISODES or steps >= BATCH_STEPS or size >= BATCH_BYTES:
            yield batch
            batch, steps, size = [], 0, 0
    if batch:
        yield batch


def _files_of(batch: list[list[Entry]]) -> set[str]:
    return {file for entries in batch for entry in entries for file in entry.files}


def _examine_all(examine: Callable[..., Outcome], batch: list[list[Entry]]) -> list[Outcome]:
    return [examine(entries)._replace(error=None) for entries in batch]
