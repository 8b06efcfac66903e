"""The charts of a run: what each one counts, and what a click on it means.

A new one is a line in `CHARTS`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from epviz.drawing.action_names import NO_NAMES, ActionNames
from epviz.drawing.run_series import Binning, Line
from epviz.drawing.run_traces import bands, bar, chart_layout, curves
from epviz.drawing.theme import Palette
from epviz.drawing.traces import Spec
from epviz.io.discovery import natural_order
from epviz.tables.tally import ActionCounts, Positions, RunFacts
from epviz.wording import count, shorten

MAX_PLOTS = 4
"""Of one chart that needs a plot for each side."""
MAX_KINDS = 10

Misses = Callable[[int, float], tuple[Positions, NDArray[np.float64]]]
"""For a bin and a height: the rows of the agents there, and how far each is from the pointer."""


class RunPlot(NamedTuple):
    title: str
    hint: str
    figure: Spec
    misses: Misses
    legend: Sequence[tuple[str, str]] = ()  # Names and colours, if they are not the lines'.
    remark: str = ""

    def remarked(self, remark: str) -> RunPlot:
        return self._replace(remark=" · ".join(filter(None, [remark, self.remark])))


Chart = Callable[[RunFacts, Binning, Palette], Iterator[RunPlot]]


def column_chart(
    column: str, run: RunFacts, binning: Binning, palette: Palette, title: str = ""
) -> Iterator[RunPlot]:
    """Of a column of the agents' table. There is none while that column is missing or empty."""
    if column not in run.agents:
        return
    if run.agents[column].dtype.kind in "biuf":
        yield from _means(title or column, run.numbers(column, True), binning, palette)
    else:
        counts = run.memo(("counts", column), partial(_counted, *run.codes(column, True)))
        yield from _first_plots(list(_shares(title or column, counts, binning, palette)))


def _counted(codes: Positions, names: list[str]) -> ActionCounts:
    rows = np.flatnonzero(codes >= 0)
    return ActionCounts(rows, codes[rows], np.ones(len(rows)), [name or "none" for name in names])


def total_chart(
    column: str, run: RunFacts, binning: Binning, palette: Palette, title: str
) -> Iterator[RunPlot]:
    """Of a sum over an episode. Episodes that still run would make any run seem to collapse."""
    is_part = ~run.is_whole[run.owners] & (binning.cells < binning.size)
    whole = binning._replace(cells=np.where(is_part, binning.size, binning.cells))
    parts = len(np.unique(run.owners[is_part]))
    remark = f"{count(parts, 'partial episode')} left out" * bool(parts)
    if not (whole.cells < whole.size).any():
        whole, remark = binning, "of partial episodes only"
    for plot in column_chart(column, run, whole, palette, title):
        yield plot.remarked(remark)


def variance_chart(run: RunFacts, binning: Binning, palette: Palette) -> Iterator[RunPlot]:
    """Over all the steps of a bin. Within one episode the targets may hardly vary."""
    if not run.fits.any():
        return
    with np.errstate(all="ignore"):
        steps, *sums = (binning.sums(binning.cells, column) for column in run.fits.T)
        target, squares, error, errors = (total / steps for total in sums)
        spread = squares - target**2
        explained = np.maximum(1 - (errors - error**2) / spread, -1)
    explained[~(spread > 1e-12 * (1 + squares))] = np.nan
    hint = "How much of the variance of the Learner's value targets its values explain, at least -1"
    yield from _pooled("explained variance", hint, explained, steps, run, binning, palette)


def trained_chart(run: RunFacts, binning: Binning, palette: Palette) -> Iterator[RunPlot]:
    """Of all the steps. Those of unknown fate are just the ones that a buffer skips or drops."""
    is_known = ~np.isnan(run.numbers("trained", True))
    steps, held, unseen, known = (
        binning.sums(binning.cells, column)
        for column in (run.numbers("length", True), *run.fates.T, is_known.astype(float))
    )
    watched = {line.trial for line, own in zip(binning.lines, known, strict=True) if own.any()}
    is_drawn = np.zeros(steps.shape, bool)  # No evaluation, and no trial without its Learner.
    is_drawn[[line.trial in watched for line in binning.lines], 0] = True
    with np.errstate(all="ignore"):
        pooled = np.where(is_drawn, held / steps, np.nan)
    hint = "The share of all the steps that a train batch was seen to hold"
    lacking = int(unseen[is_drawn].sum())
    remark = f"at least: no Learner was seen to get {count(lacking, 'step')}" * bool(lacking)
    for plot in _pooled("steps trained on", hint, pooled, steps, run, binning, palette, "trained"):
        plot.figure["layout"]["yaxis"] |= {"range": [0, 1.04], "tickvals": [0, 0.5, 1]}
        plot.figure["layout"]["yaxis"] |= {"tickformat": ".0%"}
        yield plot.remarked(remark)


def _pooled(
    title: str,
    hint: str,
    values: NDArray[np.float64],
    steps: NDArray[np.float64],
    run: RunFacts,
    binning: Binning,
    palette: Palette,
    column: str = "explained_variance",
) -> Iterator[RunPlot]:
    """A figure for each bin, as `Binning.sums` has them. A click goes by each agent's `column`."""
    if np.isfinite(values).any():
        known, own = np.where(np.isfinite(values), steps, 0).astype(int), run.numbers(column, True)
        figure = {
            "data": curves(values, known, binning, palette),
            "layout": chart_layout(binning, palette),
        }
        yield RunPlot(title, hint, figure, partial(_misses, own, binning))


def action_chart(
    run: RunFacts, binning: Binning, palette: Palette, given: ActionNames = NO_NAMES
) -> Iterator[RunPlot]:
    """How often each discrete action was taken, and the mean of each continuous one."""
    rows, codes, counts, names = run.actions
    parts, plots = [name.rpartition("=")[0] for name in names], list[RunPlot]()
    for part in dict.fromkeys(parts):
        own = np.array([other == part for other in parts])
        kept = slice(None) if own.all() else own[codes]
        labels = [name.rpartition("=")[2] for name in names]
        taken = ActionCounts(rows[kept], codes[kept], counts[kept], labels)
        rename = None if given.is_empty else partial(_agreed_name, run, given, part)
        plots += _shares(f"actions {part}".strip(), taken, binning, palette, rename)
    for column in run.agents.columns:
        if column.partition("/")[0] == "action":
            having = np.flatnonzero(run.agents[column].notna())
            name = _agreed_name(run, given, column.partition("/")[2], "", having)
            plots += column_chart(column, run, binning, palette, f"action {name}" if name else "")
    return _first_plots(plots)


def _agreed_name(
    run: RunFacts, given: ActionNames, part: str, option: str, rows: Positions
) -> str | None:
    """Of a part's option, or of a Box's number, if all those agents have the same name for it."""
    if given.is_empty:
        return None
    agents = run.agents.iloc[rows][["agent_id", "module_id"]].drop_duplicates()
    keys = [key for key in (*part.split("/"), option) if key]
    names = {given.by_text(ids, keys) for ids in agents.itertuples(index=False)}
    return names.pop() if len(names) == 1 else None


CHARTS: dict[str, Chart] = {
    "total_reward": partial(total_chart, "total_reward", title="return"),
    "length": partial(total_chart, "length", title="length in agent steps"),
    "entropy": partial(column_chart, "entropy"),
    "explained_variance": variance_chart,
    "trained": trained_chart,
    "ending": partial(column_chart, "ending", title="endings"),
    "actions": action_chart,
}
"""Those that a run opens with, where it has their columns."""


def chart_names(run: RunFacts) -> list[str]:
    """All that can be drawn."""

    def names() -> list[str]:
        filled = run.agents.columns[run.agents.notna().any()]
        return [*dict.fromkeys([*CHARTS, *filled.drop(["agent_id", "module_id"], "ignore")])]

    return run.memo("charts", names)


def plots_of(
    name: str, run: RunFacts, binning: Binning, palette: Palette, given: ActionNames = NO_NAMES
) -> list[RunPlot]:
    """The names of actions change only the words in a plot."""
    chart = CHARTS.get(name) or partial(column_chart, name)
    key: Any = "plots", name, id(binning), palette  # The run keeps its binnings.
    if chart is action_chart and not given.is_empty:
        chart, key = partial(action_chart, given=given), (key, given)
    return run.memo(key, lambda: list(chart(run, binning, palette)))


def agent_at(
    plot: RunPlot, binning: Binning, x: float, y: float, preferred: NDArray[np.bool_]
) -> int | None:
    """The row of the agent that a click means: a `preferred` one, if the bin has any."""
    bins = sorted(range(binning.bins), key=lambda at: abs(at - binning.bin_at(x)))
    for rows, misses in (plot.misses(at, y) for at in bins):
        if len(rows):
            return int(rows[np.lexsort((misses, ~preferred[rows]))[0]])
    return None


def _first_plots(plots: list[RunPlot]) -> Iterator[RunPlot]:
    yield from plots[: MAX_PLOTS - 1]
    for last in plots[MAX_PLOTS - 1 : MAX_PLOTS]:
        more = len(plots) - MAX_PLOTS
        yield last.remarked(f"{more:,} more like it not drawn" * bool(more))


def _means(
    title: str, values: NDArray[np.float64], binning: Binning, palette: Palette
) -> Iterator[RunPlot]:
    """The band is a standard deviation each way, but never beyond the values that occur."""
    known = np.isfinite(values)
    cells, kept = (binning.cells, values) if known.all() else (binning.cells[known], values[known])
    sizes = binning.sums(cells)
    if not sizes.any():
        return
    with np.errstate(all="ignore"):
        centred = kept - kept[0]
        shift = binning.sums(cells, centred) / sizes
        squares = binning.sums(cells, np.square(centred, out=centred))
        spread = np.sqrt(np.maximum(squares / sizes - shift**2, 0))
    means, bounds = shift + kept[0], (kept.min(), kept.max())
    hint = "The mean for an agent in an episode, with a band of one standard deviation"
    figure = {
        "data": bands(means, spread, bounds, binning, palette)
        + curves(means, sizes, binning, palette),
        "layout": chart_layout(binning, palette),
    }
    remark = "" if known.all() else _left_out(binning.cells[~known], sizes, binning)
    yield RunPlot(title, hint, figure, partial(_misses, values, binning), remark=remark)


def _left_out(cells: Positions, sizes: np.ndarray, binning: Binning) -> str:
    """A side with no value at all is named. Often it has none by design, as with its actions."""
    lacking, is_drawn = binning.sums(cells).sum(axis=(1, 2)), sizes.any(axis=(1, 2))
    bare = [binning.lines[at].name for at in np.flatnonzero((lacking > 0) & ~is_drawn)]
    rest = int(lacking[is_drawn].sum())
    remarks = [f"nothing to draw for {', '.join(bare)}"] * bool(bare)
    remarks += [f"{count(rest, 'agent')} left out: no finite value"] * bool(rest)
    return " · ".join(remarks)


def _misses(
    values: NDArray[np.float64], binning: Binning, at: int, y: float
) -> tuple[Positions, NDArray[np.float64]]:
    is_drawn = np.isfinite(values) & (binning.cells < binning.size)
    rows = np.flatnonzero(is_drawn & (binning.cells % binning.bins == at))
    return rows, np.abs(values[rows] - y)


def _shares(
    title: str,
    counted: ActionCounts,
    binning: Binning,
    palette: Palette,
    rename: Callable[[str, Positions], str | None] | None = None,
) -> Iterator[RunPlot]:
    """Stacked bars for each line that differs. Evaluation counts only if alone.

    `rename` may have a better label for a kind, given the rows of the agents that a plot is about.
    """
    rows, codes, counts, names = counted
    cells, totals = binning.cells.take(rows), np.bincount(codes, counts, len(names))
    common = [code for code in np.argsort(-totals, kind="stable").tolist() if totals[code]]
    named = common if len(common) <= MAX_KINDS else common[: MAX_KINDS - 1]
    named.sort(key=lambda code: natural_order(names[code]))
    labels = [shorten(names[code], 20) for code in named] + ["others"] * (len(named) < len(common))
    ranks = np.full(len(names), len(named))
    ranks[named] = np.arange(len(named))
    size = binning.size + 1
    places = (ranks * size).take(codes)
    places += cells  # In a long run, each new array costs more than the sum.
    flat = np.bincount(places, counts, len(labels) * size).reshape(len(labels), size)
    sums = flat[:, :-1].reshape(len(labels), 2 * len(binning.lines), binning.bins)
    with np.errstate(all="ignore"):
        shares = 100 * sums / sums.sum(axis=0)

    def misses(series: int, at: int, y: float) -> tuple[Positions, NDArray[np.float64]]:
        kind = min(int(np.searchsorted(np.cumsum(shares[:, series, at]), y)), len(labels) - 1)
        here = np.flatnonzero(cells == series * binning.bins + at)
        return rows[here], -counts[here] * (ranks[codes[here]] == kind)

    filled = np.flatnonzero(sums.any(axis=(0, 2))).tolist()
    is_evaluation = all(series % 2 for series in filled)
    stage = ("evaluation only" if is_evaluation else "training only") * binning.has_evaluation
    own = [series for series in filled if series % 2 == is_evaluation]
    for alike, whose in _unlike(own, shares, binning).items():
        series, better = alike[0], {}
        used = np.flatnonzero(sums[:, series].any(axis=1)).tolist()
        if rename is not None:
            is_here = np.isin(cells // binning.bins, alike)
            for kind, code in enumerate(named):
                better[kind] = rename(names[code], rows[is_here & (codes == code)])
        legend = [(shorten(better.get(k) or labels[k], 20), palette.kinds[k]) for k in used]
        bars = [
            bar(label, colour, shares[kind, series], binning)
            for kind, (label, colour) in zip(used, legend, strict=True)
        ]
        layout: Spec = chart_layout(binning, palette) | {"barmode": "stack", "bargap": 0}
        layout["yaxis"] |= {"range": [0, 100], "tickvals": [0, 50, 100], "ticksuffix": "%"}
        figure, hint = {"data": bars, "layout": layout}, "The share of each"
        yield RunPlot(title + whose, hint, figure, partial(misses, series), legend, stage)


def _unlike(
    own: list[int], shares: NDArray[np.float64], binning: Binning
) -> dict[tuple[int, ...], str]:
    """The series that are alike, and so share a plot, with the end of that plot's title."""

    def are_alike(series: list[int], lines: Sequence[Line]) -> bool:
        same = (np.array_equal(shares[:, other], shares[:, series[0]], True) for other in series)
        return len(series) == len(lines) and all(same)

    lines, drawn = binning.lines, {}
    if own and are_alike(own, lines):
        return {tuple(own): ""}
    for trial in dict.fromkeys(lines[series // 2].trial for series in own):
        sides = [series for series in own if lines[series // 2].trial == trial]
        if are_alike(sides, [line for line in lines if line.trial == trial]):
            drawn[tuple(sides)] = f" · {shorten(trial, 28)}"
        else:
            drawn |= {(series,): f" · {lines[series // 2].name}" for series in sides}
    return drawn
