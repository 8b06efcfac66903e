"""Where things go: the view state, and the rows and scale that follow from it.

x is in env steps. y is in pixels, downwards from the top of the first chunk's title.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from epviz.drawing.briefs import brief
from epviz.drawing.labels import text_width
from epviz.drawing.lanes import Lane, Lanes
from epviz.engine.track import Hanging
from epviz.wording import count, shorten

LANES_PER_PAGE = 20
MAX_CELLS = 900
MIN_STEP_PX = 4
ROOMY_STEP_PX = 40  # Pills are shortened only if they squeeze the steps below this.
MAX_STEP_PX = 110
TITLE_PX = 26
NOTE_PX = 14
HEADING_PX = 20
EDGE_PX = 26
PILL_GAP_PX = 18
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


class Row(NamedTuple):
    lane: Lane
    y: int
    name: str
    module: str
    heading: str = ""  # Written above the first lane of a group.


class Block(NamedTuple):
    """A chunk's box. Its title sits above `top`."""

    chunk: int
    top: int
    bottom: int
    rows: list[Row]


class Pill(NamedTuple):
    """A hanging value, written beside env step `x`: to the left for side -1, else to the right."""

    row: Row
    x: int
    side: int
    hanging: Hanging
    text: str


@dataclass(frozen=True)
class Layout:
    view: View
    blocks: list[Block]
    pills: list[Pill]
    lane_count: int
    page: int
    lane_px: int
    label_px: int
    module_px: int
    height: int
    step_px: float
    x_range: tuple[float, float]
    bin_steps: int  # 0 when each cell is drawn.

    @property
    def rows(self) -> list[Row]:
        return [row for block in self.blocks for row in block.rows]

    @property
    def radius(self) -> float:
        """Of an observation's circle, in pixels."""
        return 0 if self.bin_steps else min(11 if self.lane_px > 40 else 9, self.step_px * 0.42)

    def row_at(self, y: float) -> Row | None:
        nearest = min(self.rows, key=lambda row: abs(row.y - y), default=None)
        return nearest if nearest and abs(nearest.y - y) <= self.lane_px * 0.65 else None


def listed(lanes: Lanes, view: View) -> list[Lane]:
    """The lanes of all pages. If one page cannot hold them, chunks out of sight are left out."""
    groups = lanes.matching(view.agents, view.search, view.grouped)
    if sum(map(len, groups)) > view.page_size:
        groups = [
            group
            for group in groups
            if group and group[0].first <= view.stop and group[0].window.stop >= view.start
        ]
    return [lane for group in groups for lane in group]


def lay_out(lanes: Lanes, view: View) -> Layout:
    everything = listed(lanes, view)
    page = max(0, min(view.page, (len(everything) - 1) // view.page_size))
    shown = everything[page * view.page_size : (page + 1) * view.page_size]
    lane_px = 50 if len(shown) <= 9 else 38
    blocks, height = _stack(lanes, shown, lane_px, view)
    rows = [row for block in blocks for row in block.rows]

    module_px = 24 + int(max((text_width(row.name, 13) for row in rows), default=0))
    modules = max((text_width(row.module, 11) for row in rows), default=0)
    label_px = max(module_px + int(modules) + 4, 80 if view.width < 760 else 150)
    plot_px = max(view.width - label_px - RIGHT_MARGIN_PX, 120)

    for detail in (2, 1, 0):
        pills = _pills(rows, view, detail)
        left, step_px = _scale(pills, view, plot_px)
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
        blocks=blocks,
        pills=pills,
        lane_count=len(everything),
        page=page,
        lane_px=lane_px,
        label_px=label_px,
        module_px=module_px,
        height=height,
        step_px=step_px,
        x_range=(x0, x0 + plot_px / step_px),
        bin_steps=bin_steps,
    )


def has_orphans(lane: Lane) -> bool:
    return lane.unseen_at_start and lane.hanging_begin is not None


def _stack(lanes: Lanes, shown: list[Lane], lane_px: int, view: View) -> tuple[list[Block], int]:
    narrow = view.width < 760
    chunks: dict[int, list[Lane]] = {}
    if len(lanes.chunks) <= LANES_PER_PAGE:  # A chunk with no agent at all still gets its box.
        chunks = {index: [] for index, group in enumerate(lanes.by_chunk) if not group}
    for lane in shown:
        chunks.setdefault(lane.chunk, []).append(lane)
    blocks, y = [], 0
    for chunk in sorted(chunks):
        top = y = y + TITLE_PX + 6
        rows: list[Row] = []
        for lane in chunks[chunk]:
            name = shorten(lane.name, 12 if narrow else 22)
            module = "" if narrow or view.grouped else shorten(lane.module, 14)
            heading = ""
            if view.grouped and (not rows or rows[-1].lane.module != lane.module):
                heading = shorten(lane.module or "default module", 40)
                if view.agents is None and not view.search:
                    heading += f" · {count(lanes.modules[lane.module], 'agent')}"
                y += HEADING_PX
            rows.append(Row(lane, y + int(lane_px * 0.62), name, module, heading))
            y += lane_px + (NOTE_PX if has_orphans(lane) else 0)
        y = max(y, top + 20)
        blocks.append(Block(chunk, top, y, rows))
        y += 6
    return blocks, max(y + 2, 60)


def _pills(rows: list[Row], view: View, detail: int) -> list[Pill]:
    pills = []
    for row in rows:
        lane = row.lane
        begin = None if lane.unseen_at_start else lane.hanging_begin
        for hanging, x, side in ((begin, lane.first, -1), (lane.hanging_end, lane.last, 1)):
            if hanging is None or not view.start <= x <= view.stop:
                continue
            action = "no action" if hanging.action is None else f"action {brief(hanging.action)}"
            values = f"{action}, reward {brief(hanging.reward)}"
            title = "hanging begin" if side < 0 else "hanging end"
            text = ("hanging", f"{title}:\n{values}", f"{title}: {values}")[detail]
            pills.append(Pill(row, x, side, hanging, text))
    return pills


def pill_width(pill: Pill) -> float:
    return max(text_width(line, 11) for line in pill.text.split("\n")) + 16


def _scale(pills: list[Pill], view: View, plot_px: int) -> tuple[float, float]:
    """The padding on the left, and the most pixels a step at which every pill still fits."""
    before, after = {0: float(EDGE_PX)}, {0: float(EDGE_PX)}
    for pill in pills:
        side, steps = (
            (before, pill.x - view.start) if pill.side < 0 else (after, view.stop - pill.x)
        )
        side[steps] = max(side.get(steps, 0), pill_width(pill) + PILL_GAP_PX + 8)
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
