"""How a run's agents fall into the series and the bins that all its charts share."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from epviz.tables.episode_list import NUMBER
from epviz.tables.tally import Positions, RunFacts
from epviz.wording import count, shorten

MAX_LINES = 8
MAX_BINS = 80
MAX_POINTS = 320
"""Of all the lines of one chart."""
EPISODES_IN_A_BIN = 8


class Line(NamedTuple):
    """A side in a trial. Series `2 * i` is line `i` in training, and `2 * i + 1` in evaluation."""

    name: str
    side: int
    trial: str


class Binning(NamedTuple):
    """Bin `i` has the `width` whole values of the axis from `first + i * width` on."""

    axis: str  # "iteration" or NUMBER
    first: int
    last: int
    width: int
    by: str  # "module" or "agent"
    lines: list[Line]
    cells: Positions  # For each of the run's agents: series * bins + bin, or `size` if left out.
    has_evaluation: bool
    remarks: list[str]

    @property
    def bins(self) -> int:
        return (self.last - self.first) // self.width + 1

    @property
    def size(self) -> int:
        return 2 * len(self.lines) * self.bins

    def sums(self, cells: Positions, weights: NDArray[np.float64] | None = None) -> np.ndarray:
        """By line, then training or evaluation, then bin."""
        totals = np.bincount(cells, weights, self.size + 1)
        return totals[: self.size].reshape(len(self.lines), 2, self.bins)

    def bin_at(self, x: float) -> int:
        return min(max((round(x) - self.first) // self.width, 0), self.bins - 1)


def axis_of(run: RunFacts) -> tuple[str, NDArray[np.float64]]:
    """Iterations if the run has several, and else the episodes' order."""

    def choose() -> tuple[str, NDArray[np.float64]]:
        iterations = run.numbers("iteration")
        if len(iterations) and np.fmin.reduce(iterations) < np.fmax.reduce(iterations):
            return "iteration", iterations
        return NUMBER, np.arange(1.0, len(iterations) + 1)

    return run.memo("axis", choose)


def natural_side(run: RunFacts) -> str:
    """Under one shared module, the winner's and the loser's return would cancel out."""
    modules, agents = (run.codes(f"{by}_id", True)[1] for by in ("module", "agent"))
    return "agent" if len(modules) <= 1 and len(agents) <= MAX_LINES else "module"


def binning_of(run: RunFacts, by: str | None = None, trial: str | None = None) -> Binning:
    """Without a `trial`, each has lines of its own."""
    side = by or natural_side(run)
    return run.memo(("binning", side, trial), lambda: _binning(run, side, trial))


def _binning(run: RunFacts, by: str, trial: str | None) -> Binning:
    (axis, xs), chosen, remarks = axis_of(run), run.in_trial(trial), []
    placed = chosen & ~np.isnan(xs)
    if lacking := np.count_nonzero(chosen & ~placed & (run.codes("ending")[0] >= 0)):
        remarks.append(f"{count(int(lacking), 'episode')} with no iteration left out")
    first, last = (int(xs[placed].min()), int(xs[placed].max())) if placed.any() else (0, 0)
    (sides, side_names), (trials, trial_names) = run.codes(f"{by}_id", True), run.codes("trial")
    side_names, trial_names = [f"no {by}", *side_names], ["no trial", *trial_names]
    # Pair 0 is for the agents that are left out.
    pairs = (np.where(placed, trials + 2, 0)[run.owners]) * len(side_names) + sides + 1
    sizes = np.bincount(pairs, minlength=len(side_names))
    sizes[: len(side_names)] = 0
    present = np.flatnonzero(sizes)
    drawn = np.sort(present[np.argsort(-sizes[present], kind="stable")[:MAX_LINES]]).tolist()
    if len(present) > MAX_LINES:
        remarks.append(f"the {MAX_LINES} with the most episodes, of {len(present):,}")
    named = [divmod(pair, len(side_names)) for pair in drawn]
    trials_drawn, sides_drawn = (sorted({pair[at] for pair in named}) for at in (0, 1))
    lines = []
    for at, side in named:
        parts = [side_names[side]] * (len(sides_drawn) > 1 or len(trials_drawn) == 1)
        parts += [trial_names[at - 1]] * (len(trials_drawn) > 1)
        name = " · ".join(shorten(part, 28) for part in parts)
        lines.append(Line(name, sides_drawn.index(side), trial_names[at - 1]))
    span, most = last - first + 1, min(MAX_BINS, MAX_POINTS // max(len(lines), 1))
    if axis == NUMBER:
        most = min(most, MAX_BINS // 2, max(span // EPISODES_IN_A_BIN, 24))  # Else it is noise.
    width = math.ceil(span / most)
    if axis == NUMBER and len(run.codes("runner")[1]) > 1:
        remarks.append("in the order of the files, runner by runner")
    if width > 1:
        remarks.append(f"{count(width, 'episode' if axis == NUMBER else axis)} a point")
    bins = (span - 1) // width + 1
    is_evaluation = run.numbers("evaluation") == 1
    within = np.where(placed, xs - first, 0).astype(np.intp) // width + bins * is_evaluation
    starts = np.full(len(sizes), 2 * len(lines) * bins)
    starts[drawn] = np.arange(len(lines)) * 2 * bins
    cells = np.minimum(starts[pairs] + within[run.owners], 2 * len(lines) * bins)
    has_evaluation = bool((is_evaluation & placed).any())
    return Binning(axis, first, last, width, by, lines, cells, has_evaluation, remarks)
