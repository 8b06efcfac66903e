"""What a kind of row must say, so that the layout and the figure need to know none of them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from epviz.drawing.labels import text_width
from epviz.drawing.lanes import Lane, Lanes
from epviz.drawing.traces import Spec

if TYPE_CHECKING:
    from epviz.drawing.layout import Layout, View

PILL_GAP_PX = 18

LegendEntry = tuple[list[tuple[str, str]], str]
"""Some glyphs, each with its colour, and what they mean."""


class Slot(NamedTuple):
    """A lane's place on the page."""

    lanes: Lanes
    view: View
    lane: Lane
    above: Lane | None  # The lane before it in its chunk's box.
    lane_px: int  # The height of a lane's own row, which is less on a crowded page.


class Pill(NamedTuple):
    """A boxed text beside env step `x`. The layout makes room for it."""

    x: int
    side: int  # -1 is to the left, and 1 to the right.
    texts: tuple[str, str, str]  # From the shortest to the fullest.
    hover: list[str]
    extra_gap: int = 0

    def width(self, detail: int) -> float:
        return max(text_width(line, 11) for line in self.texts[detail].split("\n")) + 16


class Row(NamedTuple):
    """A strip across the timeline. One with a `name` is labelled, and a click finds its lane."""

    kind: RowKind
    lane: Lane
    height: int
    y: int  # Of its label and marks. A kind counts from the row's top, and the layout moves it.
    name: str = ""
    aside: str = ""  # A second column of the label.
    pills: Sequence[Pill] = ()
    content: Any = None  # For the kind's own use.
    room: int = 0  # Pixels after the label, which the kind fills itself.

    @property
    def indent(self) -> int:
        return 12 if self.kind.is_lane else 24


class Drawn(NamedTuple):
    """Parts of a figure. Those made with `traces.py` show in still pictures too."""

    traces: Sequence[Spec] = ()
    notes: Sequence[Spec] = ()
    legend: Sequence[LegendEntry] = ()


class RowKind(ABC):
    is_lane = False  # Whether its rows have the cells on which the cursor and the flags sit.

    @abstractmethod
    def rows(self, slot: Slot) -> Iterable[Row]:
        """The rows that it adds for a lane, if any."""

    @abstractmethod
    def draw(self, lanes: Lanes, layout: Layout, rows: list[Row]) -> Drawn:
        """All its rows on the page, which may be none. It reads only the steps in view."""
