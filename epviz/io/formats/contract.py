"""What a format of files or folders has to provide. `FORMATS` lists the ones that are in use."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple, Protocol, TypeVar

from epviz.io.catalog import Entry, FileNote, Stop

HEAD_BYTES = 1024

Placed = tuple[int, Entry]
"""An entry, after its place in the order of the run's chunks."""
Tell = Callable[[int], None]
"""Is told now and then how many bytes of a file have been read."""


def untold(position: int) -> None:
    """The `Tell` of a file that has no progress bar."""


class Input(NamedTuple):
    """A file or folder to list. One out of an archive has a temporary `path`."""

    path: Path  # It is absolute.
    name: str  # What the user calls it, for messages.
    tell: Tell = untold


class Format(abc.ABC):
    """Recognises its files or folders by their content, and lists their chunks.

    Attributes:
        name: For the message that names the known formats.
        parsed_whole: Listing has to parse all of a file, so each entry carries its chunk's data.
            The file is then never opened again, and another machine may do the listing.
    """

    name: str
    parsed_whole = False

    def knows_file(self, head: bytes) -> bool:
        """Whether a file is of this format, from its first `HEAD_BYTES`."""
        return False

    def knows_stream(self, stream: IO[bytes]) -> bool:
        """The same, for a format whose files may start with anything. It may seek."""
        return False

    def knows_zip(self, members: list[str]) -> bool:
        """Whether a zip file with these members is of this format. Other zips are unpacked."""
        return False

    def knows_folder(self, folder: Path) -> bool:
        """Whether a folder is of this format. Other folders are searched for files."""
        return False

    def folders_in(self, members: list[str]) -> Iterable[str]:
        """Those folders of a zip file that `knows_folder` would know. Each is unpacked whole."""
        return ()

    @abc.abstractmethod
    def entries(self, given: Input) -> Iterable[Entry | Fragment]:
        """The chunks in order. Each entry's `read` reads one chunk, and must be picklable.

        Both this and `read` raise ValueError for bad data, with a cause that can follow the name
        of the file. A file that raises here adds nothing to the run.
        """


class Fragment(abc.ABC):
    """What a file holds of chunks that may span several files.

    When a file changes, only the files that share a key with it are joined again. So what comes of
    a key may depend only on the fragments that ask for it. A fragment that asks for something with
    no key is free of that rule, and any change then has all such files joined again.
    """

    @abc.abstractmethod
    def join(self, joint: Joint) -> Iterable[Placed]:
        """Adds to the unfinished chunks, and gives those that no later file can add to."""


@dataclass
class Noted(Fragment):
    """Tells the user what was left out of a file that could be read."""

    note: FileNote

    def join(self, joint: Joint) -> Iterable[Placed]:
        joint.notes.append(self.note)
        return ()


class Unfinished:
    """What waits for fragments of later files. It is pickled meanwhile."""

    def entries(self) -> Iterable[Placed]:
        """Its chunks, once there are no more files."""
        return ()


U = TypeVar("U", bound=Unfinished)


class Joint(Protocol):
    """Where the fragments of a run meet, in the order of their files."""

    stops: list[Stop]
    notes: list[FileNote]

    def unfinished(self, kind: type[U], key: str | None = None) -> U:
        """What is kept under a key, to be changed in place. At first it is `kind()`."""

    def next_place(self) -> int:
        """The place of a chunk that begins now."""
