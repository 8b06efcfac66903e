"""The plotly traces and the layout that a run's charts are made of, as plain dicts."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from epviz.drawing.run_series import Binning
from epviz.drawing.theme import CLEAR, FONT, Palette
from epviz.drawing.traces import Spec, for_plotly
from epviz.tables.episode_list import NUMBER

HEIGHT = 150
DASHES = "solid", "dash", "dot", "dashdot"


def _rounded(values: NDArray[np.float64]) -> list[float | None]:
    return [float(f"{v:.5g}") if abs(v) < np.inf else None for v in values.tolist()]


def bands(
    means: NDArray[np.float64],
    spread: NDArray[np.float64],
    bounds: tuple[float, float],
    binning: Binning,
    palette: Palette,
) -> list[Spec]:
    """Around each line's training curve: `spread` each way, within the `bounds`."""
    edges = []
    for at in range(len(binning.lines)):
        colour, mean = palette.series[at], means[at, 0]
        if np.any(spread[at, 0] > 0):
            edge = {**_along(binning), "mode": "lines", "line": {"width": 0}, "hoverinfo": "skip"}
            low, high = (np.clip(mean + by * spread[at, 0], *bounds) for by in (-1, 1))
            fill = {"fill": "tonexty", "fillcolor": _faint(colour, len(binning.lines))}
            edges += [edge | {"y": _rounded(low)}, edge | fill | {"y": _rounded(high)}]
    return edges


def curves(
    means: NDArray[np.float64], sizes: NDArray[Any], binning: Binning, palette: Palette
) -> list[Spec]:
    drawn = []
    for at, line in enumerate(binning.lines):
        colour = palette.series[at]
        for is_evaluation in np.flatnonzero(sizes[at].any(axis=1)).tolist():
            name = for_plotly(line.name) + ", evaluation" * is_evaluation
            is_sparse = bool(np.count_nonzero(sizes[at, 0]) < 12)
            curve = {
                "name": name,
                "y": _rounded(means[at, is_evaluation]),
                "customdata": sizes[at, is_evaluation].tolist(),
                "hovertemplate": f"{name}: %{{y:.4~g}} (n = %{{customdata:,}})<extra></extra>",
                "mode": "markers" if is_evaluation else "lines" + "+markers" * is_sparse,
                "line": {"color": colour, "width": 1.6, "dash": DASHES[line.side % len(DASHES)]},
                "marker": {"color": colour, "size": 4},
                "cliponaxis": False,
            }
            if is_evaluation:
                curve["marker"] = {"color": colour, "size": 7, "symbol": "diamond-open"}
            drawn.append(_along(binning) | curve)
    return drawn


def bar(label: str, colour: str, shares: NDArray[np.float64], binning: Binning) -> Spec:
    return {
        **_along(binning, "bar"),
        "name": for_plotly(label),
        "y": _rounded(shares.round(1)),
        "width": binning.width,
        "marker": {"color": colour, "line": {"width": 0}},
        "hovertemplate": f"{for_plotly(label)}: %{{y}}<extra></extra>",
    }


def _along(binning: Binning, kind: str = "scatter") -> dict[str, Any]:
    steps = {"type": kind, "x0": binning.first + (binning.width - 1) / 2, "dx": binning.width}
    return steps | ({"connectgaps": True} if kind == "scatter" else {})


def _faint(colour: str, lines: int) -> str:
    red, green, blue = bytes.fromhex(colour[1:])
    return f"rgba({red},{green},{blue},{0.16 if lines <= 2 else 0.07})"


def chart_layout(binning: Binning, palette: Palette) -> Spec:
    first, last = binning.first, binning.last
    axis: Spec = {"fixedrange": True, "gridcolor": palette.grid, "zerolinecolor": palette.outline}
    axis |= {"ticklabeloverflow": "allow", "ticklabelstandoff": 5}
    ticks, text = sorted({first, last}), "episode" if binning.axis == NUMBER else binning.axis
    name = {"text": text * (first < last), "xref": "paper", "yref": "paper"}  # Between the ticks.
    return {
        "height": HEIGHT,
        "margin": {"l": 42, "r": 20, "t": 8, "b": 22},
        "font": {"family": FONT, "size": 11, "color": palette.muted},
        "paper_bgcolor": CLEAR,
        "plot_bgcolor": CLEAR,
        "showlegend": False,
        "dragmode": False,
        "hovermode": "x unified",
        "hoverlabel": {"bgcolor": palette.page, "font": {"color": palette.text, "size": 11}},
        "xaxis": {
            "fixedrange": True,
            "range": [first - 0.5, first + binning.bins * binning.width - 0.5],
            "tickvals": ticks,
            "tickformat": ",d",
            "hoverformat": ",.1~f",
            "ticklabeloverflow": "allow",
            "showgrid": False,
            "zeroline": False,
            "spikethickness": 1,
        },
        "annotations": [name | {"x": 0.5, "y": 0, "yanchor": "top", "showarrow": False}],
        "yaxis": axis | {"nticks": 5, "automargin": True},
    }
