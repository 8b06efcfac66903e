"""The one loop that checks a run, an episode at a time, here or on other machines."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from epviz.checks.coverage import Coverage, coverage_of
from epviz.checks.findings import Finding
from epviz.checks.suite import check_record, check_stops, codes_in
from epviz.checks.summary import Outcome, RunSummary
from epviz.engine.chunks import Chunks
from epviz.io.catalog import Entry
from epviz.io.errors import LoadError, bare
from epviz.io.index import StoredRead
from epviz.io.loader import index_of
from epviz.io.progress import Progress
from epviz.io.workers import Workers, in_order
from epviz.sources import Episodes, episodes_of, record_of
from epviz.wording import count

# A worker's batch is full when it reaches one of these. It always holds whole episodes.
BATCH_EPISODES = 64
BATCH_STEPS = 20_000
BATCH_BYTES = 4 << 20

ViewsOf = Callable[[Chunks], Any]


class Findings(list[Finding]):
    """A list of findings.

    Attributes:
        not_seen: The stages that were not recorded, so that nothing is known about them.
        limits: Sentences on what else could not be checked.
    """

    not_seen: list[str]
    limits: list[str]


def check(source: Any, views: Any = None, *, ignore: Iterable[str] = ()) -> Findings:
    """What is wrong or suspect in some episodes: by episode, and in each the worst first.

    An episode that is still running, a record that starts midway and ordinary turn-based play are
    no faults. Repeats of a finding for one agent in one episode are grouped. The list's
    `not_seen` names what the source does not show.

    Args:
        source: Anything that `epviz.show` takes. Chunks with one id are checked together.
        views: The policies' views, as for `epviz.input_dict`, to check the lookback against.
        ignore: Codes of findings to leave out.

    Raises:
        LoadError: No file can be read. If only some cannot, a warning names them.
        ValueError: The views name a column or modules that an episode does not have.
    """
    ignored, episodes, coverage = codes_in(ignore), episodes_of(source), Coverage()
    findings = check_stops(episodes.stops)
    for outcome in outcomes(episodes, views):
        if outcome.error is not None:
            raise outcome.error
        findings += outcome.findings
        coverage.add(outcome.coverage)
    result = Findings(finding for finding in findings if finding.code not in ignored)
    result.not_seen, result.limits = coverage.not_seen, coverage.limits
    return result


def scan(
    paths: Iterable[str | os.PathLike[str]],
    views: Any = None,
    workers: Workers | None = None,
    progress: bool | None = False,
    ignore: Iterable[str] = (),
) -> RunSummary:
    """What `check` finds in some files, grouped across episodes. It raises as `index_of` does."""
    summary = RunSummary(codes_in(ignore))
    index = index_of(paths, progress, workers)
    summary.files = index.files_read
    for problem in index.problems:
        summary.add_problem(problem)
    episodes = Episodes(index, "")
    summary.add_about_run(check_stops(episodes.stops))
    for outcome in outcomes(episodes, views, workers=workers, progress=progress):
        summary.add(outcome)
    return summary


def outcomes(
    episodes: Episodes,
    views: Any = None,
    *,
    views_of: ViewsOf | None = None,
    workers: Workers | None = None,
    progress: bool | None = False,
) -> Iterator[Outcome]:
    """The outcome of each episode, in order. Nothing that goes wrong with one episode is raised.

    An episode that cannot be read whole is left out, since the rest would seem to have a gap. So is
    one that makes a check fail. One that the views do not fit is checked without them.

    Args:
        views_of: Gives the views for an episode's chunks, in place of `views`.
        workers: They check batches of episodes. Without them, each is checked when it is asked for.
        progress: Whether to show a bar. With None it appears once checking takes long.
    """
    total, examine = len(episodes), partial(_outcome, views, views_of)
    groups = map(episodes.entries, range(total))
    found: Iterator[Outcome] = map(examine, groups)
    if workers is not None:
        jobs = ((partial(_examine_all, examine, b), _files_of(b)) for b in _batches(groups))
        found = (outcome for wait in in_order(jobs, workers) for outcome in wait())
    with Progress(0, total, progress, f"Checking {count(total, 'episode')}") as bar:
        for done, outcome in enumerate(found, 1):
            bar.reach(done)
            yield outcome


def _outcome(views: Any, views_of: ViewsOf | None, entries: list[Entry]) -> Outcome:
    id_, misfit = entries[0].episode_id, None
    try:
        record = record_of(entries)
        own = record.own
        try:
            findings = check_record(record, views_of(own) if views_of else views)
        except ValueError as error:  # The second try raises too, unless the views are to blame.
            findings, misfit = check_record(record, None), error
        coverage = coverage_of(record)
    except LoadError as error:
        return Outcome(id_, problem=bare(error), error=error)
    except Exception as error:  # One odd episode must not cost the report on all the others.
        cause = f"episode {id_!r} cannot be checked ({type(error).__name__}: {error!s:.300})."
        return Outcome(id_, problem=LoadError(entries[0].source or id_, cause), error=error)
    spans = {(chunk.env_t_started, chunk.env_t) for chunk in own}
    steps = sum(stop - start for start, stop in spans)
    why = None if misfit is None else str(misfit)
    chunks = len(record.handed_on if record.is_captured else own)
    return Outcome(id_, findings, chunks, steps, coverage, misfit=why, error=misfit)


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
