"""Chunks and a view -> lanes -> layout -> rows -> a plotly figure. All pure functions."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from epviz.drawing.action_names import ActionNames
from epviz.drawing.figure import figure_of
from epviz.drawing.lanes import Beneath, Lanes
from epviz.drawing.layout import View, lay_out
from epviz.drawing.learnt import Learnt
from epviz.drawing.signals import Extras, signal_names
from epviz.sources import episodes_of

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

__all__ = ["timeline"]

_MAX_LANES = 100


def timeline(
    source: Any,
    *,
    start: int | None = None,
    stop: int | None = None,
    agents: Iterable[Hashable] | None = None,
    width: int = 1100,
    dark: bool = False,
    signals: Iterable[str] | None = None,
    action_names: Any = None,
    gamma: float | None = None,
    lambda_: float | None = None,
) -> Figure:
    """The debugger's timeline as a plotly Figure. It needs no browser.

    Args:
        source: Anything that `epviz.show` takes. All its chunks and episodes are stacked.
        start: The first absolute env step to draw. By default the earliest, lookback included.
        stop: The last one. A long range is binned.
        agents: The agents to draw, in this order. By default all.
        width: In pixels.
        dark: Whether to use the colours of the dark theme.
        signals: The rows under each lane, as for the debugger's `signals`.
        action_names: As for `epviz.show`.
        gamma: As for `epviz.show`.
        lambda_: As for `epviz.show`.
    """
    import plotly.graph_objects as go

    episodes = episodes_of(source)
    records = list(map(episodes.record, range(len(episodes))))
    chunks = [chunk for record in records for chunk in record.own]
    learnings = list(map(Learnt, records))
    if not chunks:
        raise ValueError("Expected at least one episode to draw, got none.")
    extras = Extras(signal_names(signals), ActionNames(action_names), gamma, lambda_)
    lanes = Lanes(chunks, Beneath.of(records[0]) if len(records) == 1 else None, learnings)
    first = lanes.start if start is None else max(operator.index(start), lanes.start)
    last = lanes.stop if stop is None else min(operator.index(stop), lanes.stop)
    if first > last:
        raise ValueError(
            f"Expected start <= stop, within env steps {lanes.start} to {lanes.stop}, "
            f"got start={start} and stop={stop}."
        )
    view = View(first, last, page_size=_MAX_LANES, width=width, dark=dark, observations=True)
    view = replace(view, extras=extras)
    if agents is not None:
        view = replace(view, agents=lanes.chosen(agents))
    layout = lay_out(lanes, view)
    figure = go.Figure(figure_of(lanes, layout))
    figure.update_layout(template="none")
    if layout.lane_count > _MAX_LANES:
        figure.add_annotation(
            text=f"The first {_MAX_LANES} of {layout.lane_count:,} lanes. Choose with agents=[…].",
            x=1,
            xref="paper",
            y=8,
            showarrow=False,
        )
    return figure
