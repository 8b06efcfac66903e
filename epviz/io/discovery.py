"""Which files a path stands for, and what kind of file each is."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path, PurePath
from typing import Literal

from epviz.io.errors import LoadError
from epviz.io.formats.epv import container

Kind = Literal["epv", "pickle", "parquet", "json", "gzip", "zip"]
Sorter = Callable[[Iterable[str]], Iterable[str]]
"""Takes all of some paths at once, and gives them in natural order."""

HEAD_BYTES = 1024
_UNFINISHED = (".partial", ".part", ".tmp", ".crdownload")
_SIDECARS = ("__MACOSX", "__pycache__", "_SUCCESS", "_metadata", "_common_metadata")
_SIGNS: dict[Kind, re.Pattern[bytes]] = {
    "zip": re.compile(rb"PK(\x03\x04|\x05\x06)"),
    "gzip": re.compile(rb"\x1f\x8b"),
    "parquet": re.compile(rb"PAR1"),
    "pickle": re.compile(rb"\x80[\x02-\x0f]|\(+[ld]p\d|\(*[\]}]q|\(*c[\w.]+\n[\w.]+\n[pq(]"),
    "json": re.compile(rb"(\xef\xbb\xbf)?\s*([\[{]|\Z)|(\xff\xfe|\xfe\xff)[\0\s]*[\[{]"),
}
_FOREIGN = {
    rb"BZh\d|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|.{257}ustar": (
        "it is a tar, bzip2, xz, zstd or 7z archive. Unpack it, or use gzip or zip"
    ),
    rb"version \S+git-lfs": "it is a Git LFS pointer. Fetch the data with `git lfs pull`",
}


def kind_of(head: bytes) -> Kind:
    """The kind of a file that starts with these bytes, or ValueError."""
    if not head:
        raise ValueError("it is empty")
    if container.is_epv(head):
        return "epv"
    for kind, sign in _SIGNS.items():
        if sign.match(head):
            return kind
    for pattern, cause in _FOREIGN.items():
        if re.match(pattern, head, re.DOTALL):
            raise ValueError(cause)
    raise ValueError(
        "its format is unknown. Expected an .epv, pickle, Parquet, JSON, gzip or zip file, got "
        f"one that starts with {head[:16]!r}"
    )


def natural_order(path: str | PurePath) -> bytes:
    """A sort key that puts run-2 before run-10. It is bytes, so that a database can sort by it."""
    key = []
    for part in PurePath(path).parts:
        for at, run in enumerate(re.split(r"(\d{1,99})", part)):
            key.append(f"\0\1{len(str(int(run))):02}{int(run)}" if at % 2 else run)
        key.append(f"\0\0{part}\0")
    return "".join(key).encode(errors="surrogatepass")


def is_skipped(name: str) -> bool:
    """Whether a file or folder of this name is hidden, still being written, or a tool's note."""
    hidden = name.startswith(".") and name not in (".", "..")
    return hidden or name.endswith(_UNFINISHED) or name in _SIDECARS


def files_of(path: str | os.PathLike[str], problems: list[LoadError]) -> list[Path]:
    """The files that a file, folder or glob stands for. Unreadable folders go to `problems`."""
    return list(dict.fromkeys(walk(path, problems, partial(sorted, key=natural_order))))


def walk(path: str | os.PathLike[str], problems: list[LoadError], sort: Sorter) -> Iterator[Path]:
    """Like `files_of`, but one by one. A file that a glob reaches in two ways comes twice."""
    text = os.fsdecode(path)
    if "://" in text:
        raise ValueError(f"Expected a local path, got {text}. Download or mount it first.")
    target = Path(text).expanduser()
    if text and target.exists():
        return _walk(iter([target]), problems, sort)
    if not re.search(r"[*?\[]", text):
        raise FileNotFoundError(f"There is no file or folder {text!r}.")
    matches = glob.iglob(str(target), recursive=True)  # noqa: PTH207
    found = map(Path, sort(match for match in matches if not is_skipped(Path(match).name)))
    if (first := next(found, None)) is None:
        raise FileNotFoundError(f"No file matches {text}.")
    return _walk(chain([first], found), problems, sort)


def _walk(tops: Iterator[Path], problems: list[LoadError], sort: Sorter) -> Iterator[Path]:
    """Follows links, but enters each folder once."""
    waiting = [tops]
    seen: set[Path] = set()
    while waiting:
        if (path := next(waiting[-1], None)) is None:
            waiting.pop()
            continue
        try:
            if not path.is_dir():
                yield path
            elif (real := path.resolve()) not in seen:
                seen.add(real)
                with os.scandir(path) as children:
                    names = sort(child.name for child in children if not is_skipped(child.name))
                waiting.append(map(path.joinpath, names))
        except OSError as error:
            problems.append(LoadError(path, f"{error.strerror or error}."))
