"""DataFrames from columns of plain values, with the same types however a run is batched."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

MAX_EXTRA = 256
"""The most columns that a table has beside its fixed ones."""
TEXT, WHOLE, REAL, FLAG, TIME, OTHER = "string", "Int64", "float64", "boolean", "time", "object"
FRAMES = "frames"
"""The one fixed column that a table has only if some row is not 0 in it."""
_WIDENING = FLAG, WHOLE, REAL
_KINDS = {bool: FLAG, int: WHOLE, float: REAL, str: TEXT}

Cells = dict[str, list[Any]]
"""Columns of equal length, in which None is unknown."""


def cells_of(rows: Sequence[Mapping[str, Any]]) -> Cells:
    names = dict.fromkeys(chain.from_iterable(rows))
    return {name: [row.get(name) for row in rows] for name in names}


def size_of(cells: Cells) -> int:
    return len(next(iter(cells.values()), ()))


def joined(parts: Sequence[Cells]) -> Cells:
    """The rows of each part in turn, with the columns of all."""
    cells: Cells = {name: [] for part in parts for name in part}
    for part in parts:
        size = size_of(part)
        for name, values in cells.items():
            values += part.get(name) or [None] * size
    return cells


class Schema:
    """The columns seen so far, each with the narrowest kind that holds all its values.

    Args:
        fixed: The columns that are always there, with the kind that each has while it is empty.

    Attributes:
        left_out: Some of the columns for which there was no room.
    """

    def __init__(self, fixed: Mapping[str, str]) -> None:
        self._fixed = fixed
        self._found: dict[str, str | None] = dict.fromkeys(fixed)
        self._has_frames = False
        self.left_out: list[str] = []

    @property
    def kinds(self) -> dict[str, str]:
        kinds = {name: kind or self._fixed.get(name, REAL) for name, kind in self._found.items()}
        if not self._has_frames:
            kinds.pop(FRAMES, None)
        return kinds | {name: kind for name, kind in self._fixed.items() if kind == TIME}

    def admit(self, cells: Cells) -> Cells:
        """Widens itself for these cells, and gives those that it has room for."""
        self._has_frames |= any(cells.get(FRAMES, ()))
        for name, values in cells.items():
            if name not in self._found and len(self._found) >= len(self._fixed) + MAX_EXTRA:
                self.left_out += [name] * (len(self.left_out) < 3 and name not in self.left_out)
                continue
            types = set(map(type, values)) - {type(None)}
            kinds = {_KINDS.get(kind, OTHER) for kind in types}
            if int in types and any(type(v) is int and abs(v) >> 63 for v in values):
                kinds.add(OTHER)
            if self._fixed.get(name) == REAL:
                kinds.add(REAL)
            self._found[name] = _widest(filter(None, [self._found.get(name), *kinds]))
        return {name: values for name, values in cells.items() if name in self._found}

    def frame(self, batches: Sequence[Cells]) -> pd.DataFrame:
        """Of cells that it has admitted."""
        import pandas as pd  # It takes half a second, which `import epviz` need not wait for.

        columns, cells = {}, joined(batches)
        size = size_of(cells)
        for name, kind in self.kinds.items():
            values = cells.pop(name, None) or [None] * size
            if kind == WHOLE and bool in set(map(type, values)):
                values = [value if value is None else int(value) for value in values]
            if kind == TEXT:  # Arrow, which holds pandas' text, takes no lone surrogate.
                values = [v if v is None or v.isascii() else encodable(v) for v in values]
            column = pd.Series(values, dtype=REAL if kind == TIME else kind)
            columns[encodable(name)] = _times(column) if kind == TIME else column
        return pd.DataFrame(columns, copy=False)


def _widest(kinds: Iterable[str]) -> str | None:
    found = set(kinds)
    if len(found) <= 1:
        return next(iter(found), None)
    return max(found, key=_WIDENING.index) if found.issubset(_WIDENING) else OTHER


def encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _times(seconds: pd.Series) -> pd.Series:
    import pandas as pd

    return pd.to_datetime((seconds * 1000).round(), unit="ms", utc=True).dt.as_unit("ms")


def frame_of(cells: Cells, fixed: Mapping[str, str]) -> pd.DataFrame:
    """A whole table from one batch."""
    schema = Schema(fixed)
    return schema.frame([schema.admit(cells)])
