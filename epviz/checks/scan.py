"""The one loop that checks a run, an episode at a time, here or on other machines."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from epviz.checks.examiner import Examiner
from epviz.checks.outcome_cache import Examined, OutcomeCache
from epviz.checks.read_ahead import read_ahead
from epviz.checks.rules import rules_of
from epviz.checks.suite import check_stops, codes_in
from epviz.checks.summary import Outcome, RunSummary
from epviz.io.cache import Label
from epviz.io.catalog import Entry
from epviz.io.index import StoredRead
from epviz.io.progress import Progress
from epviz.io.run_map import RunMap
from epviz.io.workers import Job, Workers, in_order
from epviz.sources import Episodes
from epviz.wording import count

# A batch is full when it reaches one of these. It always holds whole episodes.
BATCH_EPISODES = 64
BATCH_STEPS = 20_000
BATCH_BYTES = 4 << 20
BATCH_CACHED = 256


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
    run = RunMap(list(paths), progress, workers)
    summary.files = run.files_read
    for problem in run.problems:
        summary.add_problem(problem)
    episodes = Episodes(run, "")
    summary.add_about_run(check_stops(episodes.stops))
    for outcome in outcomes(episodes, examiner, workers=workers, progress=progress):
        summary.add(outcome)
    summary.conclude(episodes)
    return summary


def outcomes(
    episodes: Episodes,
    examine: Examiner,
    *,
    workers: Workers | None = None,
    progress: bool | None = False,
) -> Iterator[Outcome]:
    """The outcome of each episode, in order: from the cache, or else by checking it.

    Args:
        workers: They check batches of episodes. Without them, each is checked when it is asked for,
            and short ones are read a little earlier.
        progress: Whether to show a bar. With None it appears once checking takes long.
    """
    total, cache = len(episodes), OutcomeCache(episodes, examine)
    found = _here(episodes, cache) if workers is None else _spread(episodes, cache, workers)
    with cache, Progress(0, total, progress, f"Checking {count(total, 'episode')}") as bar:
        for done, outcome in enumerate(found, 1):
            bar.reach(done)
            # It depends on what else is in the source, so it cannot be cached with the episode.
            if outcome.stamp.trial is None and (name := episodes.trial_names.get(outcome.capture)):
                outcome = outcome._replace(stamp=outcome.stamp._replace(trial=name))
            yield outcome


def _here(episodes: Episodes, cache: OutcomeCache) -> Iterator[Outcome]:
    for batch in _batches(episodes, cache):
        yield from batch.outcomes(_examine_each(cache.examine, batch.entries), cache)


@dataclass
class _Batch:
    """Consecutive episodes. A worker gets the entries of those that have no outcome yet."""

    known: list[tuple[Label, Outcome | None]] = field(default_factory=list)
    entries: list[list[Entry]] = field(default_factory=list)

    def outcomes(self, examined: Iterable[Examined], cache: OutcomeCache) -> Iterator[Outcome]:
        """All, in order. `examined` has one for each of `entries`, and the cache keeps those."""
        fresh = iter(examined)
        for label, known in self.known:
            yield known or cache.keep(label, next(fresh))


def _spread(episodes: Episodes, cache: OutcomeCache, workers: Workers) -> Iterator[Outcome]:
    under_way: deque[_Batch] = deque()

    def job(batch: _Batch) -> Job[list[Examined]]:
        under_way.append(batch)
        files = {file for entries in batch.entries for entry in entries for file in entry.files}
        return partial(_examine_all, cache.examine, batch.entries), files if batch.entries else None

    for wait in in_order(map(job, _batches(episodes, cache)), workers):
        yield from under_way.popleft().outcomes(wait(), cache)


def _batches(episodes: Episodes, cache: OutcomeCache) -> Iterator[_Batch]:
    batch, steps, size = _Batch(), 0, 0
    for at, (label, known) in enumerate(cache.each()):
        batch.known.append((label, known))
        if known is None:
            batch.entries.append(entries := episodes.entries(at))
            steps += sum(entry.stop - entry.start for entry in entries)
            size += sum(entry.read.size for entry in entries if isinstance(entry.read, StoredRead))
        is_long = len(batch.entries) >= BATCH_EPISODES or len(batch.known) >= BATCH_CACHED
        if is_long or steps >= BATCH_STEPS or size >= BATCH_BYTES:
            yield batch
            batch, steps, size = _Batch(), 0, 0
    if batch.known:
        yield batch


def _examine_all(examine: Callable[..., Examined], batch: list[list[Entry]]) -> list[Examined]:
    examined = _examine_each(examine, batch)
    return [(outcome._replace(error=None), noted) for outcome, noted in examined]


def _examine_each(examine: Callable[..., Examined], batch: list[list[Entry]]) -> Iterator[Examined]:
    for entries, noted_early in read_ahead(batch):
        outcome, noted = examine(entries)
        yield outcome, noted_early | noted
