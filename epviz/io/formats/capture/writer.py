"""How a capture's records reach the disk: whole files, within the limit, or one warning."""

from __future__ import annotations

import contextlib
import io
import logging
import threading
import time
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from epviz.io.catalog import Stop
from epviz.io.disk import atomic
from epviz.io.formats.capture.folders import file_name, is_rotated_away, rotating_name
from epviz.io.formats.capture.settings import CLOSED, STOP
from epviz.io.formats.capture.usage import NOTE_BYTES, Usage
from epviz.io.formats.epv.codec import Encoder
from epviz.io.formats.epv.container import Writer
from epviz.io.formats.epv.packed import PackedWriter

INTERVAL = 2.0
"""The seconds that a step may stay in memory, and between files once the burst is spent."""
BURST = 200
"""How many files may follow each other at once. Tiny samples must not each make a file for ever."""
FILE_BYTES = 32 << 20


class Sink:
    """Gathers records in memory, and writes them as numbered files in the runner's own folder.

    Args:
        settings: Gives what holds for all records of a file, as plain JSON.
        run: Gives the run's eight hex digits. With it, the run's oldest files make room for new
            ones. Without it, writing stops at the limit.
    """

    def __init__(
        self,
        folder: Path,
        max_bytes: int | None,
        settings: Callable[[], dict[str, Any]],
        run: Callable[[], str] | None = None,
    ) -> None:
        self._run_of, self._run = run, ""
        self._common: dict[str, Any] = {}
        self.folder, self._max_bytes, self._settings = folder, max_bytes, settings
        self.full = False
        self._usage = Usage(folder.parent)
        # Files stay small beside the limit, so that little of it is left unused.
        self.file_bytes = FILE_BYTES if max_bytes is None else min(FILE_BYTES, max_bytes // 16)
        self._encoder = Encoder(self.unstorable)
        self._buffer = io.BytesIO()
        self._writer: PackedWriter | None = None
        self._files = self._notes = 0
        self._credit, self._credited = float(BURST), time.monotonic()
        self._timer: threading.Timer | None = None
        self._lock = threading.RLock()
        self._warned: set[str] = set()
        self._newest: str | None = None  # The id of the last episode that was added,
        self._written: str | None = None  # and of the last that reached the disk.
        self._outage: Stop | None = None

    def add(self, records: Iterable[tuple[Any, ...]]) -> None:
        """Copies some records, which go into the same file. Each is as `PackedWriter.add` takes."""
        with self._lock:
            if self.full:
                return
            if self._writer is None:
                if self._run_of is not None and not self._run:
                    self._run = self._run_of()
                    self.folder = self.folder.with_name(rotating_name(self.folder.name, self._run))
                self._common, self._buffer = self._settings(), io.BytesIO()
                self._writer = PackedWriter(self._buffer, self._encoder)
            for record in records:
                self._writer.add(*record)
                self._newest = record[0].get("id", self._newest)
            if self._writer.size >= self.file_bytes:
                self.flush()

    def close_episodes(self, keys: list[str]) -> None:
        """Says that these get no more records, which spares a reader from waiting for any."""
        with self._lock:
            if self._writer is not None and keys:
                self._writer.add({"kind": CLOSED, "keys": keys})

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
            self._credit = max(self._credit - 1, -1)
            try:
                self._write(writer)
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

    def _write(self, writer: PackedWriter) -> None:
        size = writer.finish(self._common) + NOTE_BYTES * (not self._files)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            has_room = self._find_room(size)
        finally:  # Only now is it known whether this file has cost an older one.
            writer.close(self._common | ({"rotated": True} if self._has_rotated() else {}))
        if not has_room:
            self._leave_out()
            return
        with atomic(self.folder / file_name(self._files), durable=False) as file:
            file.write(self._buffer.getvalue())
        self._files, self._written = self._files + 1, self._newest
        if self._outage is not None:
            self._note(self._outage._replace(resumed=_now()))
            self._outage, self._notes = None, self._notes + 1

    def _has_rotated(self) -> bool:
        """Another runner may be the one that has dropped this one's first file."""
        first = self.folder / file_name(0)
        return self._usage.has_dropped or (self._files > 0 and is_rotated_away(first))

    def _find_room(self, size: int) -> bool:
        if self._max_bytes is None:
            return True
        if not self._run:
            return not self._usage.exceeds(self._max_bytes - size)
        return self._usage.shrink_to(self._max_bytes - size, self._run)

    def _leave_out(self) -> None:
        """A run that rotates tries again with each file, since room may come."""
        reason = f"the folder had reached max_bytes={self._max_bytes:,}"
        text = f"has stopped, since {self.folder.parent} has reached the limit of "
        text += f"{self._max_bytes:,} bytes. Training goes on. Raise `max_bytes` or `every`."
        if self._run:
            reason += ", and dropping all files of its own run would not have made room"
            text += " Rotating cannot make room, since it drops only this run's own files."
        self.full = not self._run
        self._outage = self._outage or self._stop(reason)._replace(is_full=True)
        self._note(self._outage)
        self.warn("limit", text)

    def _stop(self, reason: str) -> Stop:
        return Stop(self.folder.name, _now(), reason, self._written)

    def _note(self, stop: Stop) -> None:
        """Says in a small file that steps are missing, if the disk takes that."""
        path = self.folder / f"stopped-{self._notes}.epv"
        with contextlib.suppress(OSError), atomic(path, durable=False) as file:
            writer = Writer(file, Encoder())
            writer.add({"kind": STOP, **stop._asdict()}, None)
            writer.close()

    def safely(self, work: Callable[..., Any], *args: Any) -> Any:
        """For the work on a Learner's rows. It gives None in place of raising."""
        try:
            return work(*args)
        except Exception as error:
            text = f"left out some of the Learner's rows after {error!r:.300}. Training goes on."
            self.warn("error", text)
            return None

    def unstorable(self, what: str) -> None:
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
