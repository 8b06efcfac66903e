"""`load`, and the one pass over files, folders, globs and archives that fills an index."""

from __future__ import annotations

import os
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, Protocol, TypeVar

from epviz.io import discovery, disk
from epviz.io.archives import Scratch, is_unpacked
from epviz.io.catalog import Entry, FileNote, Loaded, Stop, announce
from epviz.io.errors import LoadError, UnreadableWarning, bare, brief, reporting
from epviz.io.file_list import FileList, RunFile, needing_room
from epviz.io.formats.contract import Format, Fragment, Input
from epviz.io.formats.datasets import minari_folders
from epviz.io.index import Index, pickled
from epviz.io.progress import Progress
from epviz.io.workers import Job, Workers, in_order
from epviz.wording import printable

HELD_FILES = 8
"""So many files of a run stay readable if they are deleted or saved over meanwhile."""

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def load(path: Paths, *, rllib_chunks: bool = False, progress: bool | None = None) -> Loaded:
    """The chunks of some files, as stored and in order. It needs no Ray, and runs no file's code.

    It reads `.epv` files, captures, pickles of RLlib's episodes, states and replay buffers, RLlib's
    Parquet and JSON, Minari datasets, and npz and HDF5 files of steps, also inside gzip and zip
    files. Where there are several files, those that cannot be read are listed in the result's
    `problems`, and one warning says so. Another names what was left out of the others.

    Args:
        path: A file, a folder, a glob, or a list of those. Or a `MinariDataset`.
        rllib_chunks: For a capture, give the chunks that RLlib handed on, not the true episodes.
        progress: Whether to show progress. By default it appears once a load takes long.

    Returns:
        A sequence. Each access gives a new `MultiAgentEpisode` or `SingleAgentEpisode`.

    Raises:
        FileNotFoundError: A path does not exist, or a glob matches nothing.
        LoadError: No file can be read. It is a ValueError that gives the name and the cause.
    """
    if minari_folders.is_dataset(path):
        return minari_folders.loaded_from(path)
    index = readable(partial(index_of, progress=progress, repeats=True), path)
    listed = index.chunks("NOT is_truth AND NOT is_fed" if rllib_chunks else "NOT handed_on")
    beside = [] if rllib_chunks else index.chunks("handed_on")
    return Loaded(listed, index.problems, beside, index.stops, index.notes)


class _Listing(Protocol):
    problems: list[LoadError]
    files_read: int
    kept: list[object]


R = TypeVar("R", bound=_Listing)


def readable(open_paths: Callable[[list[Any]], R], path: Any) -> R:
    """Opens what `load` takes. It raises and warns as `load` does."""
    several = isinstance(path, Iterable) and not isinstance(path, str | bytes | os.PathLike)
    paths = list(path) if several else [path]
    for each in paths:
        if not isinstance(each, str | os.PathLike):
            raise TypeError(f"Expected a path or a list of paths, got {type(each).__name__}.")
    if not paths:
        raise ValueError("Expected at least one path to load, got none.")
    index = open_paths(paths)
    problems = index.problems
    if not index.files_read:
        index.kept.clear()  # The error's traceback keeps the index, but must not keep files open.
        if len(problems) == 1 and Path(problems[0].path) == Path(paths[0]).expanduser():
            raise problems[0]
        name = os.fspath(paths[0]) + (f" and {len(paths) - 1:,} more" if paths[1:] else "")
        cause = f"none of its files can be read.{_listed(problems)}"
        raise LoadError(name, cause if problems else "it holds no files.")
    if problems:
        count = f"{len(problems):,} of {len(problems) + index.files_read:,}"
        text = f"{count} files could not be read. `epviz.load(path).problems` has them all."
        warnings.warn(text + _listed(problems), UnreadableWarning, stacklevel=3)
    return index


def _listed(problems: list[LoadError], most: int = 5) -> str:
    lines = [f"{problem.path}: {brief(problem.cause)}" for problem in problems[:most]]
    if len(problems) > most:
        lines.append(f"... and {len(problems) - most:,} more")
    return "".join(f"\n  {printable(line)}" for line in lines)


def index_of(
    paths: Iterable[str | os.PathLike[str]], progress: bool | None = None, repeats: bool = False
) -> Index:
    """Lists the chunks of some files, folders or globs. What is unreadable is in its `problems`.

    Raises:
        FileNotFoundError: A path does not exist, or a glob matches nothing.
        ValueError: A path is a URL.
        OSError: There is no room for the index.
    """
    with needing_room():
        files = FileList(paths, repeats)
        with Progress(files.count, files.size, progress) as bar:
            index = Pass(bar, None).run(files.where())
    index.problems[:0] = files.problems
    announce(index.notes, stacklevel=4)
    return index


@dataclass
class Remarks:
    """What there is to say of one file, beside its chunks."""

    files_read: int = 1
    problems: list[LoadError] = field(default_factory=list)
    stops: list[Stop] = field(default_factory=list)
    notes: list[FileNote] = field(default_factory=list)


_Listed = Iterable[Entry | Fragment] | LoadError


class Pass:
    """Has each file listed by its format, and adds the listings to a new index, in order.

    Args:
        workers: They parse the files that have to be parsed whole.

    Attributes:
        remarks: By the number of each file whose remarks are not the default.
    """

    def __init__(self, bar: Progress, workers: Workers | None) -> None:
        self._index, self._bar, self._workers = Index(), bar, workers
        self._scratch = Scratch()
        self._held: list[disk.HeldFile | None] = []
        self._index.kept += self._scratch, self._held
        self.remarks: dict[int, Remarks] = {}

    def run(self, files: Iterable[RunFile]) -> Index:
        numbers: deque[int] = deque()  # Those of the jobs that are under way.
        try:
            waits = in_order(self._jobs(files, numbers), self._workers)
            for number, members in groupby(waits, lambda _: numbers.popleft()):
                self._add_file(number, members)
            self._index.finish()
        except BaseException:
            self._held.clear()
            raise
        return self._index

    def _add_file(self, number: int, members: Iterable[Callable[[], tuple[str, _Listed]]]) -> None:
        index = self._index
        read, problems, stops = index.files_read, len(index.problems), len(index.stops)
        notes = len(index.notes)
        for wait in members:
            self._add(number, *wait())
        remarks = Remarks(index.files_read - read, index.problems[problems:], index.stops[stops:])
        remarks.notes = index.notes[notes:]
        if remarks != Remarks():
            self.remarks[number] = remarks

    def _add(self, number: int, name: str, listed: _Listed) -> None:
        if isinstance(listed, LoadError):
            self._index.problems.append(listed)
            return
        try:
            with reporting(name):
                self._index.add(number, listed)
        except LoadError as error:
            self._index.problems.append(bare(error))

    def _jobs(
        self, files: Iterable[RunFile], numbers: deque[int]
    ) -> Iterator[Job[tuple[str, _Listed]]]:
        done = 0
        for file in files:
            self.remarks[file.number] = Remarks(0)  # It may turn out to be passed over.
            top = discovery.Found(Path(file.path), file.name, done, file.size)
            for at, found in enumerate(discovery.contents(top, self._scratch)):
                numbers.append(file.number)
                if not at:
                    del self.remarks[file.number]
                if isinstance(found, LoadError):
                    yield partial(_refused, found), None
                else:
                    yield self._job(*found)
            done += file.size
            self._bar.reach(done)

    def _job(self, kind: Format, file: discovery.Found) -> Job[tuple[str, _Listed]]:
        self._bar.reach(file.done)
        given = Input(file.path, file.name)
        if not kind.parsed_whole:
            if len(self._held) < HELD_FILES and not file.depth:
                self._held.append(disk.hold(given.path, given.name))
            return lambda: (given.name, _referring(kind, given)), None
        if self._workers is None:
            given = given._replace(tell=self._teller(file))
        return partial(_parsed, kind, given), [str(given.path)]

    def _teller(self, file: discovery.Found) -> Callable[[int], None]:
        scale = file.share / max(disk.stamp_at(str(file.path)).size, 1)
        return lambda position: self._bar.reach(file.done + min(position * scale, file.share))


def _refused(problem: LoadError) -> tuple[str, _Listed]:
    return problem.path, problem


def _referring(kind: Format, given: Input) -> Iterator[Entry | Fragment]:
    """The listing of a file whose entries will open it again."""
    for item in kind.entries(given):
        if isinstance(item, Entry):
            item = replace(item, source=given.name, files=(str(given.path),))
        yield item


def _parsed(kind: Format, given: Input) -> tuple[str, _Listed]:
    """All that a file holds, ready for the index, or why it cannot be read. A worker may run it."""
    try:
        with reporting(given.name):
            return given.name, [_packed(item, given.name) for item in kind.entries(given)]
    except LoadError as error:
        return _refused(bare(error))
    finally:
        if is_unpacked(given.path):
            given.path.unlink()


def _packed(item: Entry | Fragment, name: str) -> Entry | Fragment:
    return item if isinstance(item, Fragment) else replace(item, source=name, read=pickled(item))
