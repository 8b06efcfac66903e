"""The overview strip: the whole episode on one line, with the events of all its lanes."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from epviz.checks.violations import is_harmless
from epviz.drawing.lanes import Flag, Lanes
from epviz.drawing.layout import Layout

COLUMNS = 400
REWARD_BINS = 100
HEIGHT = 20

# Each kind of landmark, back to front: its name in the key, its top and its height.
_KINDS = {
    "cut": ("cut", 0, HEIGHT),
    "ending": ("ending", 10, 10),
    "difference": ("difference", 0, 9),
    "info": ("note", 0, 9),
    "warning": ("warning", 0, 9),
    "error": ("error", 0, 9),
}


class Landmark(NamedTuple):
    env_t: int
    kind: str
    agent: Hashable  # None for a cut.


def is_needed(lanes: Lanes, layout: Layout) -> bool:
    """Whether some cell is out of sight: beyond the window, in a bin or on another page."""
    view = layout.view
    whole = view.start <= lanes.start and lanes.stop <= view.stop
    return not whole or bool(layout.bin_steps) or layout.lane_count > view.page_size


def _cuts(lanes: Lanes) -> list[int]:
    """Where the shorter of two episodes stops is no cut of the longer."""
    own = len(lanes.own) if lanes.beneath.is_another else len(lanes.views)
    episodes = lanes.views[:own], lanes.views[own:]
    edges = (sorted({t for c in chunks for t in (c.start, c.stop)}) for chunks in episodes)
    return sorted({t for its in edges for t in its[1:-1]})


class Overview:
    """Built once for a set of chunks, so that moving the window costs nothing here."""

    def __init__(self, lanes: Lanes, flags: Sequence[Flag]) -> None:
        self.start, self.stop = lanes.start, lanes.stop
        marks = [Landmark(flag.env_t, flag.kind, flag.agent) for flag in flags]
        for v in (violation for chunk in lanes.views for violation in chunk.violations):
            marks.append(Landmark(v.env_t, "info" if is_harmless(v) else "error", v.agent_id))
        marks += (Landmark(ln.last, "ending", ln.agent) for ln in lanes.every if ln.life.end)
        marks += (Landmark(t, "cut", None) for t in _cuts(lanes))
        self.landmarks = [mark for mark in marks if self.start <= mark.env_t <= self.stop]

        bins = min(REWARD_BINS, self.stop - self.start + 1)
        bounds = np.linspace(self.start, self.stop + 1, bins + 1).round().astype(np.int64)
        self.rewards = np.zeros(bins, np.int64)  # The number of rewards in each bin.
        self._paid: list[tuple[Hashable, np.ndarray]] = []
        for lane in lanes.every:
            if lanes.is_own(lane):
                own = np.maximum(bounds, lane.view.start + 1) if lane.chunk else bounds
                for paid in lane.reward_times:
                    self._paid.append((lane.agent, paid))
                    before = paid.searchsorted(own)
                    self.rewards += before[1:] - before[:-1]

    def nearest(self, env_t: float, reach: float) -> Landmark | None:
        """The closest landmark within `reach` env steps, or else reward of a bar in reach."""
        near = [mark for mark in self.landmarks if abs(mark.env_t - env_t) <= reach]
        if not near:
            bar = (self.stop - self.start + 1) / len(self.rewards)
            first = self.start + (env_t - reach - self.start + 0.5) // bar * bar
            last = self.start + ((env_t + reach - self.start + 0.5) // bar + 1) * bar
            for agent, paid in self._paid:
                at = int(paid.searchsorted(env_t))
                times = paid[max(at - 1, 0) : at + 1].tolist()
                near += (Landmark(t, "reward", agent) for t in times if first - 1 <= t <= last)
        return min(near, key=lambda mark: abs(mark.env_t - env_t), default=None)

    def drawing(self) -> dict[str, object]:
        """What the page draws: an SVG path for each kind, in a box of `size`."""
        layers = [("reward", "rewards", self._reward_path())]
        for kind, (name, top, height) in _KINDS.items():
            columns = self._columns(mark.env_t for mark in self.landmarks if mark.kind == kind)
            layers.append((kind, name, "".join(f"M{x}.5 {top}v{height}" for x in columns)))
        return {
            "start": self.start,
            "stop": self.stop,
            "size": [COLUMNS, HEIGHT],
            "layers": [{"kind": k, "name": name, "path": path} for k, name, path in layers if path],
        }

    def _columns(self, env_ts: Iterable[int]) -> list[int]:
        cells = self.stop - self.start + 1
        return sorted({int((t - self.start + 0.5) * COLUMNS / cells) for t in env_ts})

    def _reward_path(self) -> str:
        """Bars for the number of rewards. A bin with a single one still shows."""
        width, most = COLUMNS / len(self.rewards), self.rewards.max()
        return "".join(
            f"M{i * width:.1f} {HEIGHT}v-{3 + round(6 * n / most)}h{width:.1f}V{HEIGHT}z"
            for i, n in enumerate(self.rewards.tolist())
            if n
        )
