"""Which files and folders a path stands for, what is packed in them, and the format of each."""

from __future__ import annotations

import glob
import gzip
import io
import os
import re
import stat
import zipfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path, PurePath, PurePosixPath
from typing import IO, NamedTuple

from epviz.io import archives, limits
from epviz.io.disk import FileStamp, stamp_at
from epviz.io.errors import LoadError, bare, reporting
from epviz.io.formats import FORMATS
from epviz.io.formats.capture.folders import is_rotated_away
from epviz.io.formats.contract import HEAD_BYTES, Format
from epviz.wording import printable

Sorter = Callable[[Iterable[str]], Iterable[str]]
"""Takes all of some paths at once, and gives them in natural order."""

_Walked = Iterator[tuple[str, FileStamp]]

_DIGITS, _SEPARATORS = re.compile(r"(\d{1,99})"), re.compile(r"[/\\:]|^\.?$")
_UNFINISHED = (".partial", ".part", ".tmp", ".crdownload")
_SIDECARS = (
    *("__MACOSX", "__pycache__", "_SUCCESS", "_metadata", "_common_metadata"),
    "namespace_metadata.json",
)
_REPORT = re.compile(
    rb"<!doctype html>.*<title>epviz report</title>"
    rb"|(\xef\xbb\xbf)?episode_id,(agent_id,module_id,)?(trial,iteration|env_t,agent_t),",
    re.DOTALL,
)
_FOREIGN = {
    rb"BZh\d|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|.{257}ustar": (
        "it is a tar, bzip2, xz, zstd or 7z archive. Unpack it, or use gzip or zip"
    ),
    rb"version \S+git-lfs": "it is a Git LFS pointer. Fetch the data with `git lfs pull`",
}


def natural_order(path: str) -> bytes:
    """A sort key that puts run-2 before run-10. It is bytes, so that a database can sort by it."""
    key = []
    for part in PurePath(path).parts if _SEPARATORS.search(path) else [path]:
        runs = _DIGITS.split(part)
        for at in range(1, len(runs), 2):
            number = str(int(runs[at]))
            runs[at] = f"\0\1{len(number):02}{number}"
        key += runs
        key.append(f"\0\0{part}\0")
    return "".join(key).encode(errors="surrogatepass")


def format_names() -> list[str]:
    return [kind.name for kind in FORMATS]


def is_skipped(name: str) -> bool:
    """Whether a file or folder of this name is hidden, still being written, or a tool's note."""
    hidden = name.startswith(".") and name not in (".", "..")
    return hidden or name.endswith(_UNFINISHED) or name in _SIDECARS


def is_checkpoint(folder: Path) -> bool:
    """Whether an RLlib Algorithm was saved there."""
    return any((folder / f"algorithm_state.{kind}").is_file() for kind in ("pkl", "msgpack"))


def walk(path: str | os.PathLike[str], problems: list[LoadError], sort: Sorter) -> _Walked:
    """The files that a file, folder or glob stands for, and the folders that a format knows.

    A file that a glob reaches in two ways comes twice. Unreadable folders go to `problems`.
    """
    text = os.fsdecode(path)
    if "://" in text:
        raise ValueError(f"Expected a local path, got {text!r}. Download or mount it first.")
    target = Path(text).expanduser()
    if text and is_checkpoint(target):
        raise LoadError(
            text,
            "it is an RLlib checkpoint, which holds a policy and no episodes. To play it, pass "
            "epviz.rllib.policy(path) as the policy of record, debug or show. That runs its code.",
        )
    if text and target.exists():
        return _walk(iter([str(target)]), problems, sort)
    if not re.search(r"[*?\[]", text):
        raise FileNotFoundError(f"There is no file or folder {text!r}.")
    matches = glob.iglob(str(target), recursive=True)  # noqa: PTH207
    names = sort(match for match in matches if not is_skipped(Path(match).name))
    found = (str(Path(name)) for name in names)
    if (first := next(found, None)) is None:
        raise FileNotFoundError(f"No file matches {printable(text)}.")
    return _walk(chain([first], found), problems, sort)


def _walk(tops: Iterator[str], problems: list[LoadError], sort: Sorter) -> _Walked:
    """Follows links, but enters each folder once. Paths stay text, which is far quicker."""
    waiting = [tops]
    seen: set[Path] = set()
    whole: Path | None = None  # A glob may also match what is inside a format's folder.
    while waiting:
        if (name := next(waiting[-1], None)) is None:
            waiting.pop()
            continue
        if whole is not None and Path(name).is_relative_to(whole):
            continue
        try:
            status = os.stat(name)  # noqa: PTH116
        except OSError:  # Reading it will report the cause.
            status = None
        try:
            if status is None or not stat.S_ISDIR(status.st_mode):
                yield name, stamp_at(name, status)
            elif (real := (path := Path(name)).resolve()) not in seen:
                seen.add(real)
                if any(kind.knows_folder(path) for kind in FORMATS):
                    whole = path
                    yield name, stamp_at(name, status)
                    continue
                with os.scandir(path) as children:
                    names = sort(child.name for child in children if not is_skipped(child.name))
                waiting.append(map(str(path / "_")[:-1].__add__, names))
        except OSError as error:
            problems.append(LoadError(name, f"{error.strerror or error}."))


class Found(NamedTuple):
    """A file, which may have come out of `depth` archives, and its share of the progress bar."""

    path: Path
    name: str
    done: float
    share: float
    depth: int = 0


_Contents = Iterator[tuple[Format, Found] | LoadError]


def contents(file: Found, scratch: archives.Scratch) -> _Contents:
    """What `walk` gave, with its format. An archive gives each file in it, or why it cannot."""
    unpacker = _Unpacker(scratch, limits.archive_allowance(int(file.share)))
    return _noting(file.name, unpacker.contents(file))


def _noting(name: str, found: _Contents) -> _Contents:
    try:
        with reporting(name):
            yield from found
    except LoadError as error:
        if not is_rotated_away(error.path):
            yield bare(error)


def _format_of(head: bytes, stream: IO[bytes]) -> Format | None:
    """The format of a file that starts with `head`, None for an archive, or ValueError."""
    if not head:
        raise ValueError("it is empty")
    known = next((kind for kind in FORMATS if kind.knows_file(head)), None)
    if head.startswith((archives.GZIP, *archives.ZIP)):
        return known
    for pattern, cause in _FOREIGN.items():
        if known is None and re.match(pattern, head, re.DOTALL):
            raise ValueError(cause)
    if known := next((kind for kind in FORMATS if kind.knows_stream(stream)), known):
        return known
    names = ", ".join(format_names())
    raise ValueError(
        f"its format is unknown. Expected an {names}, gzip or zip file, got one that starts with "
        f"{head[:16]!r}"
    )


class _Unpacker(NamedTuple):
    """Opens one file on disk, and the archives inside it."""

    scratch: archives.Scratch
    allowance: limits.Allowance

    def contents(self, file: Found) -> _Contents:
        mode = file.path.stat().st_mode
        if stat.S_ISDIR(mode):
            yield from [(kind, file) for kind in FORMATS if kind.knows_folder(file.path)][:1]
            return
        if not stat.S_ISREG(mode):
            raise ValueError("it is a pipe or a device, not a file")
        with file.path.open("rb") as stream:
            head = stream.read(HEAD_BYTES)
            if _REPORT.match(head):  # Users keep a run's report and tables beside its files.
                return
            kind = _format_of(head, stream)
        if kind is not None:
            yield kind, file
        elif head.startswith(archives.GZIP):
            yield from self._unpacked(partial(gzip.open, file.path), file)
            if file.depth:
                file.path.unlink()
        else:
            yield from self._zip(file)

    def _zip(self, file: Found) -> _Contents:
        with zipfile.ZipFile(file.path) as archive:
            names = archive.namelist()
            if (kind := next((k for k in FORMATS if k.knows_zip(names)), None)) is None:
                yield from self._members(archive, file)
                return
        yield kind, file

    def _members(self, archive: zipfile.ZipFile, file: Found) -> _Contents:
        """Those that would be read if the archive were a folder, in that order."""
        members = [
            member
            for member in archive.infolist()
            if not member.filename.endswith("/")
            and not any(map(is_skipped, PurePosixPath(member.filename).parts))
        ]
        if not members:
            raise ValueError("it holds no files")
        self.allowance.check(sum(member.file_size for member in members))
        members.sort(key=lambda member: natural_order(member.filename))
        share = file.share / len(members)
        names = [member.filename for member in members]
        is_unread = {folder: True for kind in FORMATS for folder in kind.folders_in(names)}
        for number, member in enumerate(members):
            around = map(str, reversed(PurePosixPath(member.filename).parents))
            folder = next((each for each in around if each in is_unread), None)
            name = f"{file.name}/{folder or member.filename}".removesuffix("/.")
            part = file._replace(name=name, done=file.done + number * share, share=share)
            if folder is None:
                opener = partial(archives.open_member, archive, member)
                yield from _noting(name, self._unpacked(opener, part))
            elif is_unread[folder]:
                is_unread[folder] = False
                yield from _noting(name, self._folder(archive, folder, part))

    def _folder(self, archive: zipfile.ZipFile, folder: str, file: Found) -> _Contents:
        path = self.scratch.extract(archive, folder, self.allowance)
        yield from self.contents(file._replace(path=path, depth=file.depth + 1))

    def _unpacked(self, opener: Callable[[], IO[bytes] | gzip.GzipFile], file: Found) -> _Contents:
        with opener() as stream:
            if file.depth >= limits.MAX_ARCHIVE_DEPTH:
                raise ValueError(
                    f"its archives are nested deeper than the limit of {limits.MAX_ARCHIVE_DEPTH}"
                )
            first = stream.read(1 << 17)
            if _REPORT.match(head := first[:HEAD_BYTES]):
                return
            _format_of(head, io.BytesIO(first))  # A file of no known format is not worth unpacking.
            blocks = chain([first], iter(partial(stream.read, 1 << 20), b""))
            path = self.scratch.write(blocks, self.allowance)
        yield from self.contents(file._replace(path=path, depth=file.depth + 1))
