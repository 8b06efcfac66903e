"""How much the captures in a folder take, and which files make room when a run rotates."""

from __future__ import annotations

import contextlib
import heapq
import os
from collections import deque
from itertools import repeat
from pathlib import Path
from typing import NamedTuple

from epviz.io.formats.capture.folders import file_name, file_number, rotating_run

NOTE_BYTES = 1024
"""The room that is left for each writer's note that it has stopped."""


class _Stored(NamedTuple):
    time: int
    number: int
    size: int


class _Folder:
    """One writer's files. They come and go in order, so only the two ends need looking at."""

    def __init__(self, path: Path) -> None:
        self.path, self.run = path, rotating_run(path.name)
        self.files: deque[_Stored] = deque()
        self.size = 0

    def update(self) -> None:
        while self.files and not os.path.exists(self._at(self.files[0].number)):  # noqa: PTH110
            self.size -= self.files.popleft().size
        if self.files:
            while self._add(self.files[-1].number + 1):
                pass
            return
        with contextlib.suppress(OSError):
            numbers = (file_number(file.name) for file in self.path.iterdir())
            for number in sorted(number for number in numbers if number is not None):
                self._add(number)

    def _add(self, number: int) -> bool:
        try:
            status = os.stat(self._at(number))  # noqa: PTH116
        except OSError:
            return False
        self.files.append(_Stored(status.st_mtime_ns, number, status.st_size))
        self.size += status.st_size
        return True

    def drop_oldest(self) -> None:
        # Another runner may be as quick.
        Path(self._at(self.files[0].number)).unlink(missing_ok=True)
        self.size -= self.files.popleft().size

    def _at(self, number: int) -> str:
        """Each writer looks into all folders before each file, and a `Path` is slow to make."""
        return f"{self.path}{os.sep}{file_name(number)}"


class Usage:
    """The size of all writers' files.

    Attributes:
        has_dropped: Whether `shrink_to` has deleted a file.
    """

    def __init__(self, root: Path) -> None:
        self._root = root
        self._folders: dict[str, _Folder] = {}
        self.has_dropped = False

    def exceeds(self, size: int) -> bool:
        if self._total() <= size:
            return False
        self._folders.clear()  # The user may have deleted some in the middle.
        return self._total() > size

    def shrink_to(self, size: int, run: str) -> bool:
        """Deletes a run's oldest files until all fit. If they cannot, it deletes none."""
        excess = self._total() - size
        own = [f for f in self._folders.values() if f.run == run and not f.path.is_symlink()]
        if excess > sum(folder.size for folder in own):
            return not self.exceeds(size)
        # The merge keeps the order within a folder, whatever the clock did.
        queues = (zip(folder.files, repeat(folder), strict=False) for folder in own)
        doomed = []
        for file, folder in heapq.merge(*queues, key=lambda pair: pair[0].time):
            if excess <= 0:
                break
            doomed.append(folder)
            excess -= file.size
        for folder in doomed:
            folder.drop_oldest()
            self.has_dropped = True
        return True

    def _total(self) -> int:
        with os.scandir(self._root) as entries:
            paths = [entry.path for entry in entries if entry.is_dir()]
        self._folders = {path: self._folders.get(path) or _Folder(Path(path)) for path in paths}
        for folder in self._folders.values():
            folder.update()
        return sum(folder.size + NOTE_BYTES for folder in self._folders.values() if folder.files)
