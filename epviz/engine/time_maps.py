"""`env_t_to_agent_t`: an agent's step at each env step, worked out when it is read."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from epviz.engine.buffer import InfiniteLookbackBuffer
from epviz.engine.columns import Column, Rows
from epviz.engine.lookups import ColumnLike, Indices
from epviz.engine.track import Track
from epviz.engine.window import Window

SKIP = "S"


def time_map(window: Window, track: Track) -> list[int | str]:
    """The agent step, or SKIP, at each env step from the start of the lookback to the end."""
    return list(TimeMap(window, track).data)


class TimeMap(InfiniteLookbackBuffer):
    """The map as it was when it was asked for. Editing it reaches no episode."""

    space = None

    def __init__(self, window: Window, track: Track) -> None:
        self._times, self._t0 = track.obs_t, track.t0
        self._origin, self._stop = window.start - window.lookback, window.stop
        self.lookback = window.lookback

    def get(self, indices: Indices = None, **options: Any) -> Any:
        # Env loops ask for the last entry at every step.
        if type(indices) is int and indices == -1 and not options and "_column" not in vars(self):
            times = self._times
            if times[-1] <= self._stop:
                return self._t0 + len(times) - 1 if times[-1] == self._stop else SKIP
        return super().get(indices, **options)

    @cached_property
    def _column(self) -> Column:  # type: ignore[override]
        """All entries, which only an edit needs."""
        return Rows(_Entries(self).read(0, self._stop - self._origin + 1))

    def _rows(self) -> tuple[ColumnLike, int, int]:
        source: ColumnLike = self._column if "_column" in vars(self) else _Entries(self)
        return source, 0, len(source)


class _Entries:
    """A time map's entries, read like a column."""

    packed = False

    def __init__(self, owner: TimeMap) -> None:
        self._owner = owner

    def __len__(self) -> int:
        return self._owner._stop - self._owner._origin + 1

    def item(self, row: int) -> Any:
        return self.read(row, row + 1)[0]

    def read(self, start: int, stop: int) -> list[int | str]:
        times, t0, since = self._owner._times, self._owner._t0, self._owner._origin + start
        entries: list[int | str] = [SKIP] * (stop - start)
        for row in range(bisect_left(times, since), bisect_left(times, since + stop - start)):
            entries[times[row] - since] = t0 + row
        return entries

    def take(self, rows: NDArray[np.intp]) -> list[Any]:
        return list(map(self.item, rows.tolist()))

    def assign(self, rows: Sequence[int], values: Sequence[Any]) -> None:
        self._owner._column.assign(rows, values)
