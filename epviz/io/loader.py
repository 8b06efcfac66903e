"""`load`: the episodes of files, folders, globs and archives, each file known by its content."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from epviz.engine.chunks import Chunk
from epviz.io import archives, discovery
from epviz.io.catalog import Entry, Loaded
from epviz.io.disk import size_of
from epviz.io.errors import LoadError, reporting
from epviz.io.formats import capture
from epviz.io.formats.epv import container, epv_files
from epviz.io.formats.offline.offline_files import OfflineReader
from epviz.io.formats.pickles.files import PickleFiles
from epviz.io.progress import Progress, watched
from epviz.io.unpacking import Source, Unpacker, renamed
from epviz.wording import printable

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def load(path: Paths, *, rllib_chunks: bool = False, progress: bool | None = None) -> Loaded:
    """The chunks of some files, as stored and in order. It needs no Ray, and runs no file's code.

    It reads `.epv` files, captures, pickles of RLlib's episodes, states and replay buffers, and
    RLlib's Parquet and JSON, also inside gzip and zip files. Where there are several files, those
    that cannot be read are listed in the result's `problems`, and one warning says so.

    Args:
        path: A file, a folder, a glob, or a list of those.
        rllib_chunks: For a capture, give the chunks that RLlib handed on, not the true episodes.
        progress: Whether to show progress. By default it appears once a load takes long.

    Returns:
        A sequence. Each access gives a new `MultiAgentEpisode` or `SingleAgentEpisode`.

    Raises:
        FileNotFoundError: A path does not exist, or a glob matches nothing.
        LoadError: No file can be read. It is a ValueError that gives the name and the cause.
    """
    return _load(path, progress, rllib_chunks)


def catalog(path: Paths, progress: bool | None = None) -> Loaded:
    """Like `load`, but with both a capture's true episodes and RLlib's chunks."""
    return _load(path, progress, None)


def _load(path: Any, progress: bool | None, handed_on: bool | None) -> Loaded:
    several = isinstance(path, Iterable) and not isinstance(path, str | bytes | os.PathLike)
    paths = list(path) if several else [path]
    for each in paths:
        if not isinstance(each, str | os.PathLike):
            raise TypeError(f"Expected a path or a list of paths, got {type(each).__name__}.")
    if not paths:
        raise ValueError("Expected at least one path to load, got none.")
    problems: list[LoadError] = []
    files = [file for each in paths for file in discovery.files_of(each, problems)]
    sizes = [size_of(file) for file in files]
    with Progress(len(files), sum(sizes), progress) as bar:
        reader = _Reader(bar, problems)
        reader.read(zip(files, sizes, strict=True))
        entries = reader.finish(handed_on or None)
    if not reader.files_read:
        if len(problems) == 1 and Path(problems[0].path) == Path(paths[0]).expanduser():
            raise problems[0]
        name = os.fspath(paths[0]) + (f" and {len(paths) - 1:,} more" if paths[1:] else "")
        cause = f"none of its files can be read.{_listed(problems)}"
        raise LoadError(name, cause if problems else "it holds no files.")
    if problems:
        count = f"{len(problems):,} of {len(problems) + reader.files_read:,}"
        text = f"{count} files could not be read. `epviz.load(path).problems` has them all."
        warnings.warn(text + _listed(problems), stacklevel=3)
    if handed_on is False:
        own, beside = ([e for e in entries if e.handed_on is side] for side in (False, True))
        return Loaded(own, problems, beside)
    return Loaded(entries, problems)


def _listed(problems: list[LoadError], most: int = 5) -> str:
    lines = [f"{problem.path}: {problem.cause}" for problem in problems[:most]]
    if len(problems) > most:
        lines.append(f"... and {len(problems) - most:,} more")
    return "".join(f"\n  {printable(line)}" for line in lines)


class _Reader(Unpacker):
    """Collects the entries of one load. A file that fails adds nothing but a problem."""

    def __init__(self, progress: Progress, problems: list[LoadError]) -> None:
        super().__init__(progress, problems)
        self._entries: list[Entry] = []
        self._captured: list[container.Record] = []
        self._captures_at = 0
        self._pickles = PickleFiles()
        self._offline = OfflineReader()

    def _take(self, source: Source, kind: discovery.Kind) -> None:
        self._entries += self._entries_of(source, kind)
        self.files_read += 1

    def finish(self, handed_on: bool | None) -> list[Entry]:
        """All entries; of a capture's, those with this `handed_on`, or all if it is None."""
        entries, at = self._entries, self._captures_at
        entries[at:at] = [e for e in self._capture_entries() if handed_on in (None, e.handed_on)]
        entries += self._offline.finish()
        if self._scratch is None:
            return entries
        return [replace(e, read=partial(_read_unpacked, self._scratch, e.read)) for e in entries]

    def _entries_of(self, source: Source, kind: discovery.Kind) -> list[Entry]:
        if kind == "epv":
            records = container.read_records(source.path)
            entries = [epv_files.entry_of(record) for record in records if not record.is_captured]
            if not self._captured:
                self._captures_at = len(self._entries)
            self._captured += [record for record in records if record.is_captured]
            return entries
        scale = source.share / max(source.path.stat().st_size, 1)

        def tell(position: int) -> None:
            self._progress.reach(source.done + min(position * scale, source.share))

        if kind == "pickle":
            return self._pickles.add(source.path, source.name, tell)
        add = self._offline.add_parquet if kind == "parquet" else self._offline.add_json
        with watched(source.path, tell) as file:
            return list(add(file, source.name))

    def _capture_entries(self) -> list[Entry]:
        """A capture's episodes span files, so a file that fails is left out of the next try."""
        records = self._captured
        while records:
            try:
                with reporting(str(records[0].path.parent)):
                    return capture.entries_of(records)
            except LoadError as error:
                self._problems.append(renamed(error, self._scratch))
                rest = [record for record in records if str(record.path) != error.path]
                rest = rest if len(rest) < len(records) else []
                self.files_read -= len({r.path for r in records}) - len({r.path for r in rest})
                records = rest
        return []


def _read_unpacked(scratch: archives.Scratch, read: Callable[[], Chunk]) -> Chunk:
    """An entry that reads through this keeps the temporary files alive."""
    try:
        return read()
    except LoadError as error:
        raise renamed(error, scratch) from error.__cause__
