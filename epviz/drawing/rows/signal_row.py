"""A signal under a lane: a line, or bars, on the lane's axis and a scale of its own."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from epviz.drawing import traces
from epviz.drawing.labels import text_width
from epviz.drawing.lanes import Lanes
from epviz.drawing.rows.kind import Drawn, LegendEntry, Row, RowKind, Slot
from epviz.drawing.signals import INFO, OUTPUTS, Points, Signal, chosen_signals, signal_of
from epviz.drawing.traces import Point, Spec, for_plotly
from epviz.wording import shorten

if TYPE_CHECKING:
    from epviz.drawing.layout import Layout

MAX_POINTS = 1100
"""Of all the curves on a page. A bin counts as two."""
_POINTS_A_ROW = 16  # What a row's label and scale weigh in a message.
MAX_BARS = 240
_SCALE_PX = 44
_HOVER = "<b>%{meta}</b> at env step %{x:,}<br>%{customdata}<extra></extra>"


class SignalRow(RowKind):
    def rows(self, slot: Slot) -> Iterator[Row]:
        lanes, lane, extras = slot.lanes, slot.lane, slot.view.extras
        if not (lanes.is_own(lane) or lanes.beneath.is_another):
            return
        for name in chosen_signals(lanes, extras):
            if (signal := signal_of(lanes, lane, name, extras)) is not None:
                height = 52 if name == "advantage" and slot.lane_px > 40 else 36
                label = shorten(name.removeprefix(OUTPUTS).removeprefix(INFO), 16)
                content = name, signal
                yield Row(self, lane, height, height // 2, label, content=content, room=_SCALE_PX)

    def draw(self, lanes: Lanes, layout: Layout, rows: list[Row]) -> Drawn:
        if not rows:
            return Drawn()
        view, plot = layout.view, _Plotter(layout)
        curves = sum(1 + bool(row.content[1].beside) for row in rows)
        budget = MAX_POINTS - _POINTS_A_ROW * len(rows)
        most = max(min(budget // curves, view.width // 3), 16)
        shown: list[list[Points]] = []
        scales: dict[tuple[Hashable, str], list[float]] = defaultdict(list)
        for row in rows:
            name, signal = row.content
            window = max(view.start, row.lane.first), view.stop, most
            shown.append(
                [c.within(*window) for c in (signal.curve, signal.beside) if c is not None]
            )
            # An agent's chunks share a scale, so that they can be compared.
            ends = [x for p in shown[-1] if len(p.x) for x in (p.low.min(), p.high.max())]
            scales[row.lane.agent, name] += [*ends, 0.0] if signal.as_bars else ends
        has_room = sum(len(p.x) for pair in shown for p in pair) <= MAX_BARS
        for row, pair in zip(rows, shown, strict=True):
            ends = scales[row.lane.agent, row.content[0]] or [0.0]
            plot.add(row, pair, float(min(ends)), float(max(ends)), has_room, most)
        return plot.drawn()


class _Plotter:
    """Gathers the rows' marks, so that a page has the same few traces however many there are."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self.colours = layout, layout.colours
        self.paths: dict[str, list[list[tuple[float, float]]]] = defaultdict(list)
        self.curves: dict[tuple[str, str], dict[str, list[Any]]] = {}
        self.marks: dict[str, list[Point]] = defaultdict(list)
        self.notes: list[Spec] = []
        self.legend: dict[str, list[tuple[str, str]]] = {}
        self.are_marks_close = False

    def add(
        self, row: Row, pair: list[Points], low: float, high: float, has_room: bool, most: int
    ) -> None:
        name, signal = row.content
        layout, reach = self.layout, row.height / 2 - 6
        middle, half = low / 2 + high / 2, high / 2 - low / 2

        def height(numbers: Any) -> Any:
            return np.round(row.y - (numbers - middle) * (reach / half if half else 0), 1).tolist()

        start, stop = max(layout.view.start, row.lane.first), min(layout.view.stop, row.lane.last)
        zero = height(np.float64(0)) if low <= 0 <= high else None
        if start <= stop:
            x0, x1, y0, y1 = start, stop, row.y - reach - 4, row.y + reach + 4
            self.paths["ground"].append([(x0, y0), (x1, y0), (x1, y1), (x0, y1)])
            self.paths["zero"] += [] if zero is None else [[(x0, zero), (x1, zero)]]
        gaps = [np.diff(points.x).min(initial=8) for points in pair]
        bar_px = min(10, (min(gaps) * layout.step_px - 3) / len(pair) - 1)
        is_binned = any(points.is_binned for points in pair)
        as_bars = signal.as_bars and has_room and bar_px >= 3 and not is_binned
        for is_beside, points in enumerate(pair):
            x, y = points.x.astype(np.int64).tolist(), height(points.y)
            texts = [f"{value:.4g}" for value in points.y.tolist()]
            if as_bars:
                side = 0 if len(pair) == 1 else 1 if is_beside else -1
                self._bars(x, y, points, zero or 0, side, bar_px)
            elif points.is_binned:
                ends = zip(texts, points.low.tolist(), points.high.tolist(), strict=True)
                texts = [f"mean {text} ({a:.3g} to {b:.3g})" for text, a, b in ends]
                if not is_beside:
                    edge = zip(
                        x + x[::-1], height(np.r_[points.high, points.low[::-1]]), strict=True
                    )
                    self.paths["range"].append([(at, round(level)) for at, level in edge])
            is_dotted = has_room and (min(gaps) * layout.step_px >= 10 or len(x) == 1)
            style = (
                "bars" if as_bars else "beside" if is_beside else "dots" if is_dotted else "line"
            )
            title = row.name + f", {signal.beside_is}" * is_beside
            curve = self.curves.setdefault((style, title), {"x": [], "y": [], "customdata": []})
            for key, column in ("x", x), ("y", y), ("customdata", texts):
                curve[key] += [*column, None] if x else []
        self._mark(row, signal, start, stop, most, as_bars)
        self._explain(name, signal, as_bars, is_binned)
        if any(len(points.x) for points in pair):
            ticks = ("<br>" * (2 + (row.height > 40))).join(
                dict.fromkeys(f"{end + 0.0:.3g}" for end in (high, low))
            )
            scale = traces.label(ticks, layout, layout.label_px - 2, row.y, self.colours.muted, 9)
            self.notes.append(scale | {"xanchor": "right", "align": "right"})

    def _bars(
        self, x: list[int], y: list[float], points: Points, zero: float, side: int, px: float
    ) -> None:
        left = {-1: -px - 1, 0: -px / 2, 1: 1}[side]
        for at, top, value in zip(x, y, points.y.tolist(), strict=True):
            if value:
                x0, x1 = (round(at + dx / self.layout.step_px, 3) for dx in (left, left + px))
                top = min(top, zero - 1.5) if value > 0 else max(top, zero + 1.5)
                kind = "hollow" if side > 0 else "up" if value > 0 else "down"
                self.paths[kind].append([(x0, zero), (x0, top), (x1, top), (x1, zero)])

    def _mark(
        self, row: Row, signal: Signal, start: int, stop: int, most: int, as_bars: bool
    ) -> None:
        """In a crowded window, the first of each stretch stands for the others."""
        first, end = signal.marked.searchsorted([start, stop + 1]).tolist()
        marked = signal.marked[first:end]
        if len(marked) > most:
            firsts = marked.searchsorted(np.linspace(start, stop, most, endpoint=False))
            marked = marked[np.unique(firsts[firsts < len(marked)])]
        room = np.diff(marked).min(initial=10**9) * self.layout.step_px
        is_tight = min(room, self.layout.step_px * 1.5) < text_width(signal.mark, 11) + 30
        self.are_marks_close |= bool(len(marked) and (is_tight or not as_bars))
        self.marks[signal.mark] += [Point(env_t, row.y, "", (env_t,)) for env_t in marked.tolist()]

    def _explain(self, name: str, signal: Signal, as_bars: bool, is_binned: bool) -> None:
        colours, line = self.colours, [("─", self.colours.text)]
        if signal.meaning:
            bars = [("■", colours.green), ("■", colours.red)]
            self.legend.setdefault(f"{name}: {signal.meaning}", bars if as_bars else line)
        if signal.beside:
            glyph = "□" if as_bars else "╍╍"
            self.legend.setdefault(signal.beside_means, [(glyph, colours.violet)])
        if is_binned:
            self.legend["a signal's mean and range in each bin"] = [*line, ("■", colours.faded)]

    def drawn(self) -> Drawn:
        colours, paths = self.colours, self.paths
        drawn = [
            traces.areas("signal ground", paths["ground"], colours.strip),
            traces.areas("signal range", paths["range"], colours.band),
            traces.lines("signal zero", paths["zero"], colours.outline, width=0.6),
            traces.areas("signal above zero", paths["up"], colours.green),
            traces.areas("signal below zero", paths["down"], colours.red),
            traces.lines("signal beside", paths["hollow"], colours.violet, width=1.3),
            *(self._curve(style, title, data) for (style, title), data in self.curves.items()),
        ]
        legend: list[LegendEntry] = [(glyphs, text) for text, glyphs in self.legend.items()]
        for text, marks in self.marks.items():
            if not marks:
                continue
            step_px, hover = self.layout.step_px, text + " at env step %{customdata[0]:,}"
            cross = traces.points(text, marks, hover, -5 / step_px)
            drawn.append(cross | {"marker": traces.marker("x", 8, colours.red)})
            left = self.layout.x_range[0] + (text_width(text, 11) + 10) / step_px
            if self.are_marks_close or min(mark.x for mark in marks) < left:
                legend.append(([("✕", colours.red)], text))
            else:
                words = traces.points(text, marks, "", -(text_width(text, 11) / 2 + 12) / step_px)
                font = {"size": 11, "color": colours.red}
                drawn.append(words | {"mode": "text", "text": text, "textfont": font})
                drawn[-1] |= {"hoverinfo": "skip", "hovertemplate": None}
        return Drawn(drawn, self.notes, legend)

    def _curve(self, style: str, title: str, data: dict[str, list[Any]]) -> Spec:
        """Bars are drawn already, so theirs only carries the hover."""
        colour = self.colours.violet if style == "beside" else self.colours.text
        dash = "4px,3px" if style == "beside" else "solid"
        trace: Spec = {**traces.lines(for_plotly(title), [], colour, dash, 1.2), **data}
        trace |= {"meta": trace["name"], "hoverinfo": "all", "hovertemplate": _HOVER}
        trace["mode"] = {"bars": "none", "dots": "lines+markers"}.get(style, "lines")
        return trace | {"marker": traces.marker("circle", 4, colour)}
