"""From a file to the files that hold episodes: itself, or those that are packed inside it."""

from __future__ import annotations

import abc
import contextlib
import gzip
import stat
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from epviz.io import archives, discovery, limits
from epviz.io.errors import LoadError, reporting
from epviz.io.progress import Progress


@dataclass(frozen=True)
class Source:
    """A file to read, which may have come out of an archive, and its part of the progress bar."""

    path: Path
    name: str
    allowance: archives.Allowance
    done: float
    share: float
    depth: int = 0


class Unpacker(abc.ABC):
    """Hands each file that is no archive to `_take`. What fails is noted in `problems`.

    Attributes:
        files_read: Those inside archives count one by one.
    """

    def __init__(self, progress: Progress, problems: list[LoadError]) -> None:
        self._progress, self._problems = progress, problems
        self.files_read = 0
        self._scratch: archives.Scratch | None = None

    @abc.abstractmethod
    def _take(self, source: Source, kind: discovery.Kind) -> None:
        """Reads one file. If it is JSON out of an archive, it is deleted afterwards."""

    def read(self, files: Iterable[tuple[Path, int]]) -> None:
        """Takes files with their sizes, which add up to the progress bar's total."""
        done = 0
        for path, size in files:
            self._add(Source(path, str(path), archives.Allowance(size), done, size))
            done += size
            self._progress.reach(done)

    def _add(self, source: Source) -> None:
        with self._noting(source.name):
            if not stat.S_ISREG(source.path.stat().st_mode):
                raise ValueError("it is a pipe or a device, not a file")
            with source.path.open("rb") as file:
                kind = discovery.kind_of(file.read(discovery.HEAD_BYTES))
            if kind == "gzip":
                with gzip.open(source.path) as stream:
                    inner = self._unpack(stream, source)
                self._add(inner)
            elif kind == "zip":
                self._add_zip(source)
            else:
                self._take(source, kind)
            if source.depth and kind in ("gzip", "json"):
                source.path.unlink()

    @contextlib.contextmanager
    def _noting(self, name: str) -> Iterator[None]:
        try:
            with reporting(name):
                yield
        except LoadError as error:
            self._problems.append(renamed(error, self._scratch))

    def _add_zip(self, source: Source) -> None:
        with zipfile.ZipFile(source.path) as archive:
            if archives.torch_folder(archive) is not None:
                self._take(source, "pickle")
                return
            members = archives.members(archive)
            if not members:
                raise ValueError("it holds no files")
            source.allowance.check(sum(member.file_size for member in members))
            share = source.share / len(members)
            for number, member in enumerate(members):
                name, done = f"{source.name}/{member.filename}", source.done + number * share
                with self._noting(name), archives.open_member(archive, member) as stream:
                    part = replace(source, name=name, done=done, share=share)
                    self._add(self._unpack(stream, part))
                self._progress.reach(done + share)

    def _unpack(self, stream: Any, source: Source) -> Source:
        if source.depth >= limits.MAX_ARCHIVE_DEPTH:
            raise ValueError(
                f"its archives are nested deeper than the limit of {limits.MAX_ARCHIVE_DEPTH}"
            )
        self._scratch = self._scratch or archives.Scratch()
        path = self._scratch.unpack(stream, source.name, source.allowance)
        return replace(source, path=path, depth=source.depth + 1)


def renamed(error: LoadError, scratch: archives.Scratch | None) -> LoadError:
    """The error under the name of the archive's member, if it names a temporary file."""
    if scratch is None or error.path not in scratch.names:
        return error
    return LoadError(scratch.names[error.path], error.cause)
