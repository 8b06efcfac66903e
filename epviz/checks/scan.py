"""Checking files that need not fit in memory, here or on other machines."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from epviz.checks.suite import check_episode
from epviz.checks.summary import Case, Outcome, RunSummary
from epviz.io import streaming
from epviz.io.errors import LoadError
from epviz.io.progress import Progress
from epviz.io.shelf import Part, Shelf
from epviz.io.workers import InOrder, Workers
from epviz.sources import Episodes
from epviz.wording import count

# A batch is full when it reaches one of these. It always holds whole episodes.
BATCH_EPISODES = 64
BATCH_STEPS = 20_000
BATCH_BYTES = 4 << 20

Batch = list[list[Part]]


def scan(
    paths: Iterable[str | os.PathLike[str]],
    views: Any = None,
    workers: Workers | None = None,
    progress: bool | None = False,
) -> RunSummary:
    """What `check` finds in some files, folders or globs, grouped across episodes.

    Files that cannot be read are listed in the result, and the others are still checked.

    Raises:
        FileNotFoundError: A path does not exist, or a glob matches nothing.
        ValueError: A path is a URL.
        sqlite3.Error: The temporary index cannot be written.
    """
    workers, summary = workers or Workers(), RunSummary()
    problems: list[LoadError] = []
    with contextlib.closing(Shelf()) as shelf:
        streaming.list_files(shelf, paths, problems)
        with Progress(*shelf.count_files(), progress) as bar:
            stream = streaming.Stream(shelf, workers, bar, problems)
            stream.fill()
        summary.files = stream.files_read
        for problem in problems:
            summary.add_problem(problem.path, problem.cause)
        total = shelf.finish()
        with Progress(0, total, progress, f"Checking {count(total, 'episode')}") as bar:

            def take(outcomes: list[Outcome]) -> None:
                for outcome in outcomes:
                    summary.add(outcome)
                bar.reach(summary.episodes + summary.skipped)

            queue = InOrder(workers)
            for batch in _batches(shelf.episodes()):
                parts = [part for episode in batch for part in episode]
                files = {part.file for part in parts if part.file}
                here = any(part.local for part in parts)
                queue.put(partial(_check_batch, batch, views), files, take, here)
            queue.drain()
    return summary


def _batches(episodes: Iterable[list[Part]]) -> Iterator[Batch]:
    batch: Batch = []
    steps = size = 0
    for parts in episodes:
        batch.append(parts)
        steps += sum(part.steps for part in parts)
        size += sum(len(part.data) for part in parts)
        if len(batch) >= BATCH_EPISODES or steps >= BATCH_STEPS or size >= BATCH_BYTES:
            yield batch
            batch, steps, size = [], 0, 0
    if batch:
        yield batch


def _check_batch(batch: Batch, views: Any) -> list[Outcome]:
    return [_outcome(parts, views) for parts in batch]


def _outcome(parts: list[Part], views: Any) -> Outcome:
    """An episode with a damaged chunk is left out, since the rest would seem to have a gap."""
    id_ = parts[0].episode_id
    names: dict[str, str] = {}
    try:
        episodes = Episodes(streaming.entries_of(parts, names))
        own, handed_on = episodes[0], episodes.handed_on(0)
        try:
            findings, misfit = check_episode(own, handed_on, views), None
        except ValueError as error:  # The second try raises too, unless the views are to blame.
            findings, misfit = check_episode(own, handed_on), str(error)
    except LoadError as error:
        return Outcome(id_, problem=(names.get(error.path, error.path), error.cause))
    except Exception as error:  # One odd episode must not cost the report on all the others.
        cause = f"episode {id_!r} cannot be checked ({type(error).__name__}: {error!s:.300})."
        return Outcome(id_, problem=(next(iter(names.values()), id_), cause))
    spans = {(chunk._window.start, chunk._window.stop) for chunk in own}
    steps = sum(stop - start for start, stop in spans)
    return Outcome(
        id_, len(handed_on or own), int(steps), tuple(map(Case.of, findings)), None, misfit
    )
