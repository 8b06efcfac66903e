"""How one runner's records reach the disk: whole files, within the limit, or one warning."""

from __future__ import annotations

import contextlib
import io
import logging
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from epviz.io.catalog import Stop
from epviz.io.disk import atomic
from epviz.io.formats.capture import RUN, STOP
from epviz.io.formats.epv.codec import Encoder
from epviz.io.formats.epv.container import Writer

INTERVAL = 2.0
"""The seconds that a step may stay in memory, and between files once the burst is spent."""
BURST = 200
"""How many files may follow each other at once. Tiny samples must not each make a file for ever."""
FILE_BYTES = 32 << 20
NOTE_BYTES = 1024
"""The room that is left for the note that a runner has stopped."""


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
        self._files = self._notes = 0
        self._credit, self._credited = float(BURST), time.monotonic()
        self._timer: threading.Timer | None = None
        self._lock = threading.RLock()
        self._warned: set[str] = set()
        self._newest: str | None = None  # The id of the last episode that was added,
        self._written: str | None = None  # and of the last that reached the disk.
        self._outage: Stop | None = None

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
            for record in records:
                self._writer.add(*record)
                self._newest = record[0].get("id", self._newest)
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
                reason = f"it could not write ({error.strerror or error})"
                self._outage = self._outage or self._stop(reason)
                self._note(self._outage)
                self.warn(
                    "write",
                    f"cannot write to {self.folder.parent}: {error.strerror or error}. Training "
                    "goes on, and steps are left out until writing works again.",
                )
            self._buffer = io.BytesIO()

    def _write(self, data: bytes) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        size = len(data) + NOTE_BYTES
        if self._max_bytes is not None and self._usage.exceeds(self._max_bytes - size):
            self.full = True
            stop = self._stop(f"the folder had reached max_bytes={self._max_bytes:,}")
            self._note(stop._replace(is_full=True))
            self.warn(
                "limit",
                f"has stopped, since {self.folder.parent} has reached the limit of "
                f"{self._max_bytes:,} bytes. Training goes on. Raise `max_bytes` or `every`.",
            )
            return
        with atomic(self.folder / _name(self._files), durable=False) as file:
            file.write(data)
        self._files, self._written = self._files + 1, self._newest
        if self._outage is not None:
            self._note(self._outage._replace(resumed=_now()))
            self._outage, self._notes = None, self._notes + 1

    def _stop(self, reason: str) -> Stop:
        return Stop(self.folder.name, _now(), reason, self._written)

    def _note(self, stop: Stop) -> None:
        """Says in a small file that steps are missing, if the disk takes that."""
        path = self.folder / f"stopped-{self._notes}.epv"
        with contextlib.suppress(OSError), atomic(path, durable=False) as file:
            writer = Writer(file, Encoder())
            writer.add({"kind": STOP, **stop._asdict()}, None)
            writer.close()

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


def _now() -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime())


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
