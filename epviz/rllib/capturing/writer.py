"""How one runner's records reach the disk: whole files, within the limit, or one warning."""

from __future__ import annotations

import io
import logging
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from epviz.io.disk import atomic
from epviz.io.formats.capture import RUN
from epviz.io.formats.epv.codec import Encoder
from epviz.io.formats.epv.container import Writer

INTERVAL = 2.0
"""The seconds that a step may stay in memory, and between files once the burst is spent."""
BURST = 200
"""How many files may follow each other at once. Tiny samples must not each make a file for ever."""
FILE_BYTES = 32 << 20


class Sink:
    """Gathers records in memory, and writes them as numbered files in the runner's own folder."""

    def __init__(
        self, folder: Path, max_bytes: int | None, settings: Callable[[], dict[str, Any]]
    ) -> None:
        self.folder, self._max_bytes, self._settings = folder, max_bytes, settings
        self.full = False
        self._usage = _Usage(folder.parent)
        # Files stay small beside the limit, so that little of it is left unused.
        self._file_bytes = FILE_BYTES if max_bytes is None else min(FILE_BYTES, max_bytes // 16)
        self._per_page = max(min(self._file_bytes // 8192, 64), 1)
        self._encoder = Encoder(self._unstorable)
        self._buffer = io.BytesIO()
        self._writer: Writer | None = None
        self._files = 0
        self._credit, self._credited = float(BURST), time.monotonic()
        self._timer: threading.Timer | None = None
        self._lock = threading.RLock()
        self._warned: set[str] = set()

    def add(self, records: Iterable[tuple[dict[str, Any], Any]]) -> None:
        """Copies some records, which go into the same file."""
        with self._lock:
            if self.full:
                return
            if self._writer is None:
                about = {"kind": RUN, "settings": self._settings()}
                self._buffer = io.BytesIO()
                self._writer = Writer(self._buffer, self._encoder, self._per_page)
                self._writer.add(about, None)
            for about, value in records:
                self._writer.add(about, value)
            if self._buffer.tell() >= self._file_bytes:
                self.flush()

    def flush_soon(self) -> None:
        """Writes now, or within `INTERVAL` if files have been coming faster than that."""
        with self._lock:
            if self._writer is None:
                return
            now = time.monotonic()
            self._credit = min(self._credit + (now - self._credited) / INTERVAL, BURST)
            self._credited = now
            if self._credit >= 1:
                self.flush()
            elif self._timer is None:
                self._timer = threading.Timer(INTERVAL, self.flush)
                self._timer.daemon = False  # Python waits for it on exit.
                self._timer.start()

    def flush(self) -> None:
        with self._lock:
            if self._timer is not None:
                self._timer.cancel()
            writer, self._writer, self._timer = self._writer, None, None
            if writer is None:
                return
            writer.close()
            self._credit = max(self._credit - 1, -1)
            try:
                self._write(self._buffer.getvalue())
            except OSError as error:
                self.warn(
                    "write",
                    f"cannot write to {self.folder.parent}: {error.strerror or error}. Training "
                    "goes on, and steps are left out until writing works again.",
                )
            self._buffer = io.BytesIO()

    def _write(self, data: bytes) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        if self._max_bytes is not None and self._usage.exceeds(self._max_bytes - len(data)):
            self.full = True
            self.warn(
                "limit",
                f"has stopped, since {self.folder.parent} has reached the limit of "
                f"{self._max_bytes:,} bytes. Training goes on. Raise `max_bytes` or `every`.",
            )
            return
        with atomic(self.folder / _name(self._files), durable=False) as file:
            file.write(data)
        self._files += 1

    def _unstorable(self, what: str) -> None:
        self.warn(what, f"cannot store {what}, and stores its repr instead.")

    def warn(self, topic: str, text: str) -> None:
        """Warns once for each topic. It never raises, even where warnings are errors."""
        if topic not in self._warned:
            self._warned.add(topic)
            try:
                warnings.warn(f"epviz capture {text}", RuntimeWarning, stacklevel=2)
            except RuntimeWarning as warning:
                logging.getLogger("epviz").warning("%s", warning)


def _name(number: int) -> str:
    return f"{number:08}.epv"


class _Usage:
    """The size of all runners' files. They are numbered, so only new ones need looking at."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._known: dict[str, tuple[int, int]] = {}  # By folder: the next number, and the bytes.

    def exceeds(self, size: int) -> bool:
        if self._total() <= size:
            return False
        self._known.clear()  # The user may have deleted some.
        return self._total() > size

    def _total(self) -> int:
        with os.scandir(self._root) as entries:
            folders = [entry.path for entry in entries if entry.is_dir()]
        self._known = {folder: self._measure(folder) for folder in folders}
        return sum(size for _, size in self._known.values())

    def _measure(self, folder: str) -> tuple[int, int]:
        number, size = self._known.get(folder, (0, 0))
        try:
            if not number:
                for file in Path(folder).glob("[0-9]" * 8 + ".epv"):
                    number, size = max(number, int(file.stem) + 1), size + file.stat().st_size
            while True:
                number, size = number + 1, size + Path(folder, _name(number)).stat().st_size
        except OSError:
            return number, size
