"""Where things go: the view state, and the rows and scale that follow from it.

x is in env steps. y is in pixels, downwards from the top of the first chunk's title.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from epviz.drawing.labels import text_width
from epviz.drawing.lanes import Lane, Lanes
from epviz.drawing.rows import ROW_KINDS
from epviz.drawing.rows.kind import PILL_GAP_PX, Pill, Row, Slot
from epviz.drawing.signals import Extras
from epviz.drawing.theme import DARK, LIGHT, Palette

LANES_PER_PAGE = 20
MAX_ROWS = 30
MAX_CELLS = 900
MIN_STEP_PX = 4
ROOMY_STEP_PX = 40  # Pills are shortened only if they squeeze the steps below this.
MAX_STEP_PX = 110
TITLE_PX = 26
EDGE_PX = 26
RIGHT_MARGIN_PX = 4


@dataclass(frozen=True)
class View:
    """The env steps from `start` to `stop`, both shown, and one page of the chosen agents."""

    start: int
    stop: int
    agents: tuple[Hashable, ...] | None = None
    page: int = 0
    page_size: int = LANES_PER_PAGE
    width: int = 1100
    dark: bool = False
    observations: bool = False  # Whether hovers spell them out, for lack of a Step panel.
    search: str = ""  # Only lanes whose name or module contains it.
    grouped: bool = False  # Whether each chunk's lanes are sorted under a heading for each module.
    extras: Extras = field(default_factory=Extras)

    @property
    def is_narrow(self) -> bool:
        return self.width < 760


class ChunkBox(NamedTuple):
    """The chunk's title sits above `top`."""

    chunk: int
    top: int
    bottom: int


@dataclass(frozen=True)
class Layout:
    view: View
    boxes: list[ChunkBox]
    stack: list[Row]  # The rows of all kinds, from top to bottom.
    detail: int  # Which of each pill's texts there is room for.
    lane_count: int
    page: int
    lane_px: int
    label_px: int
    aside_px: int
    height: int
    step_px: float
    x_range: tuple[float, float]
    bin_steps: int  # 0 when each cell is drawn.

    @cached_property
    def rows(self) -> list[Row]:
        """The lanes' own rows."""
        return [row for row in self.stack if row.kind.is_lane]

    @property
    def colours(self) -> Palette:
        return DARK if self.view.dark else LIGHT

    @cached_property
    def bin_edges(self) -> list[int]:
        """In a binned view, the env step at which each bin starts, and the one after the last."""
        view, steps = self.view, self.bin_steps
        # Bins also break where a chunk's cells begin or end, so that none sticks out of its box.
        edges = set(range(view.start // steps * steps, view.stop, steps))
        edges.update(t for row in self.rows for t in (row.lane.first, row.lane.view.stop + 1))
        return [view.start, *sorted(t for t in edges if view.start < t <= view.stop), view.stop + 1]

    @property
    def radius(self) -> float:
        """Of an observation's circle, in pixels."""
        return 0 if self.bin_steps else min(11 if self.lane_px > 40 else 9, self.step_px * 0.42)

    def row_at(self, y: float) -> Row | None:
        near = (row for row in self.stack if row.name and abs(row.y - y) <= row.height * 0.65)
        return min(near, key=lambda row: abs(row.y - y), default=None)


def lanes_per_page(extras: Extras) -> int:
    """Fewer, the more signals each has."""
    return min(LANES_PER_PAGE, MAX_ROWS // (1 + len(extras.signals or ())))


def listed(lanes: Lanes, view: View) -> list[Lane]:
    """The lanes of all pages. If one page cannot hold them, chunks out of sight are left out."""
    groups = lanes.matching(view.agents, view.search, view.grouped)
    if sum(map(len, groups)) > view.page_size:
        groups = [
            group
            for group in groups
            if group and group[0].first <= view.stop and group[0].view.stop >= view.start
        ]
    return [lane for group in groups for lane in group]


def lay_out(lanes: Lanes, view: View) -> Layout:
    everything = listed(lanes, view)
    page = max(0, min(view.page, (len(everything) - 1) // view.page_size))
    shown = everything[page * view.page_size : (page + 1) * view.page_size]
    lane_px = 50 if len(shown) <= 9 else 38
    boxes, stack, height = _stack(lanes, shown, lane_px, view)

    named = [row for row in stack if row.name and not row.room]
    aside_px = 12 + max((row.indent + int(text_width(row.name, 13)) for row in named), default=0)
    asides = max((text_width(row.aside, 11) for row in named), default=0)
    roomy = (row.indent + int(text_width(row.name, 11)) + row.room for row in stack if row.room)
    label_px = max(aside_px + int(asides) + 4, 80 if view.is_narrow else 150, *roomy)
    plot_px = max(view.width - label_px - RIGHT_MARGIN_PX, 120)

    pills = [pill for row in stack for pill in row.pills]
    for detail in (2, 1, 0):
        left, step_px = _scale(pills, detail, view, plot_px)
        if step_px >= min(ROOMY_STEP_PX, 0.55 * plot_px / max(view.stop - view.start, 1)):
            break
    x0 = view.start - left / step_px
    cells = sum(max(min(ln.last, view.stop) - max(ln.first, view.start) + 1, 0) for ln in shown)
    bin_steps = 0
    if step_px < MIN_STEP_PX or cells > MAX_CELLS * max(1, len(shown) / LANES_PER_PAGE):
        bins = max(20, min(plot_px // 10, MAX_CELLS // max(len(shown), 1)))
        bin_steps = _round_bin((view.stop - view.start + 1) / bins)
    return Layout(
        view=view,
        boxes=boxes,
        stack=stack,
        detail=detail,
        lane_count=len(everything),
        page=page,
        lane_px=lane_px,
        label_px=label_px,
        aside_px=aside_px,
        height=height,
        step_px=step_px,
        x_range=(x0, x0 + plot_px / step_px),
        bin_steps=bin_steps,
    )


def _stack(
    lanes: Lanes, shown: list[Lane], lane_px: int, view: View
) -> tuple[list[ChunkBox], list[Row], int]:
    chunks: dict[int, list[Lane]] = {}
    if len(lanes.chunks) <= LANES_PER_PAGE:  # A chunk with no agent at all still gets its box.
        chunks = {index: [] for index, group in enumerate(lanes.by_chunk) if not group}
    for lane in shown:
        chunks.setdefault(lane.chunk, []).append(lane)
    boxes, stack, y = [], [], 0
    for chunk, group in sorted(chunks.items()):
        top = y = y + TITLE_PX + 6
        for above, lane in zip([None, *group], group, strict=False):
            slot = Slot(lanes, view, lane, above, lane_px)
            for kind in ROW_KINDS:
                for row in kind.rows(slot):
                    stack.append(row._replace(y=y + row.y))
                    y += row.height
        y = max(y, top + 20)
        boxes.append(ChunkBox(chunk, top, y))
        y += 6
    return boxes, stack, max(y + 2, 60)


def _scale(pills: list[Pill], detail: int, view: View, plot_px: int) -> tuple[float, float]:
    """The padding on the left, and the most pixels a step at which every pill still fits."""
    before, after = {0: float(EDGE_PX)}, {0: float(EDGE_PX)}
    for pill in pills:
        side, steps = (
            (before, pill.x - view.start) if pill.side < 0 else (after, view.stop - pill.x)
        )
        side[steps] = max(side.get(steps, 0), pill.width(detail) + PILL_GAP_PX + 8)
    span = max(view.stop - view.start, 1)
    step_px = min(
        (plot_px - left - right) / (span - i - j)
        for i, left in before.items()
        for j, right in after.items()
        if span > i + j
    )
    step_px = min(max(step_px, 0.2 * plot_px / span), MAX_STEP_PX)
    return max(px - steps * step_px for steps, px in before.items()), step_px


def _round_bin(least: float) -> int:
    """A bin width with many divisors, so that agents who take turns do not alias into stripes."""
    scale = 1
    while True:
        for steps in (2, 4, 6, 12, 18, 24, 36) if scale == 1 else (6, 12, 18, 24, 36):
            if steps * scale >= least:
                return steps * scale
        scale *= 10
