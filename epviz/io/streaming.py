"""The episodes of any number of files, one at a time, each with all its chunks.

A first pass puts a part on the shelf for each chunk. For an `.epv` file that is a reference to the
chunk. Other files can only be read whole, so their chunks are put on the shelf themselves.
"""

from __future__ import annotations

import os
import pickle
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from epviz.io import discovery
from epviz.io.catalog import Entry
from epviz.io.disk import size_of
from epviz.io.errors import LoadError, reporting
from epviz.io.formats import capture
from epviz.io.formats.epv import container, epv_files, zip_layout
from epviz.io.formats.epv.container import Record
from epviz.io.formats.offline import offline_files as offline
from epviz.io.formats.offline.json_lines import json_records
from epviz.io.formats.offline.parquet import parquet_rows
from epviz.io.formats.offline.runs import StepRun
from epviz.io.formats.offline.steps import StoredStep
from epviz.io.formats.pickles import files as pickle_files
from epviz.io.progress import Progress
from epviz.io.shelf import Part, Shelf, packed
from epviz.io.unpacking import Source, Unpacker
from epviz.io.workers import InOrder, Workers

_Contents = tuple[list[Part], list[StoredStep]] | LoadError


class Stream(Unpacker):
    """Fills a shelf. Files out of archives last as long as this object."""

    def __init__(
        self, shelf: Shelf, workers: Workers, progress: Progress, problems: list[LoadError]
    ) -> None:
        super().__init__(progress, problems)
        self._shelf, self._queue = shelf, InOrder(workers)

    def fill(self) -> None:
        """Reads the shelf's files."""
        self.read(self._shelf.files())
        self._queue.drain()

    def _take(self, source: Source, kind: discovery.Kind) -> None:
        if kind == "epv":
            self._queue.drain()
            try:
                self._add_records(source, zip_layout.records_of(source.path))
            except zip_layout.OtherLayoutError:
                self._add_records(source, _listed_records(source))
            return
        path = source.path.absolute()
        call = partial(_contents, path, source.name, kind)
        self._queue.put(call, [str(path)], partial(self._shelve, source.name), source.depth > 0)
        if source.depth:
            self._queue.drain()

    def _shelve(self, name: str, contents: _Contents) -> None:
        if isinstance(contents, LoadError):
            self._problems.append(contents)
            return
        with self._noting(name), self._shelf.all_or_nothing():
            for part in contents[0]:
                self._shelf.add(part)
            self._shelf.add_steps(contents[1], name)
            self.files_read += 1

    def _add_records(self, source: Source, records: Iterable[Record]) -> None:
        settings: list[Record] = []
        file = str(source.path.absolute())
        with self._shelf.all_or_nothing():
            for record in records:
                held = [*settings, record] if record.is_captured else [record]
                _entries(held, {file: source.name})  # A damaged index refuses the whole file.
                about = record.about
                if about["kind"] == capture.RUN:
                    settings = [record]
                elif about["kind"] in (capture.STEPS, capture.CHUNK, *epv_files.KINDS):
                    steps = int(about["stop"]) - int(about["start"])
                    data = packed(source.name, held)
                    self._shelf.add(Part(str(about["id"]), steps, data, file, source.depth > 0))
        self.files_read += 1


def list_files(
    shelf: Shelf, paths: Iterable[str | os.PathLike[str]], problems: list[LoadError]
) -> None:
    """Notes on the shelf which files some paths stand for. It raises as `load` does."""
    for path in paths:
        for file in discovery.walk(path, problems, shelf.sorted):
            shelf.add_file(file, size_of(file))


def _listed_records(source: Source) -> list[Record]:
    try:
        return container.read_records(source.path)
    except LoadError as error:
        raise LoadError(source.name, error.cause) from error


def _contents(path: Path, name: str, kind: discovery.Kind) -> _Contents:
    """All that a pickle, Parquet or JSON file holds, or why it cannot be read."""
    steps: list[StoredStep] = []
    try:
        with reporting(name):
            if kind == "pickle":
                chunks = pickle_files.chunks_of(path)
            else:
                with path.open("rb") as file:
                    records = parquet_rows if kind == "parquet" else json_records
                    chunks, steps = offline.contents(records, file, name)
            return [Part(str(c.id_), len(c), packed(name, [c])) for c in chunks], steps
    except LoadError as error:
        return LoadError(error.path, error.cause)  # Its traceback would keep the file's data.


def entries_of(parts: Iterable[Part], names: dict[str, str]) -> list[Entry]:
    """The chunks of one episode.

    Args:
        names: Is told what the user calls each file that the entries' errors may name.
    """
    held = []
    for part in parts:
        name, values = pickle.loads(part.data)
        names[part.file or name] = name
        held += values
    return _entries(held, names)


def _entries(held: list[Any], names: dict[str, str]) -> list[Entry]:
    entries, captured = [], []
    try:
        for value in held:
            if isinstance(value, StepRun):
                entries.append(offline.entry_of(value))
            elif not isinstance(value, Record):
                entries.append(Entry.of(value))
            elif value.is_captured:
                captured.append(value)
            else:
                entries.append(epv_files.entry_of(value))
        return entries + capture.entries_of(captured)
    except LoadError as error:
        raise LoadError(names.get(error.path, error.path), error.cause) from error
