"""The timeline on the page. It sends only the parts of the picture that have changed."""

from __future__ import annotations

from collections.abc import Sequence

from epviz.debugger.host import PlotlyHost
from epviz.debugger.viewport import Viewport
from epviz.drawing import overview
from epviz.drawing.figure import figure_of
from epviz.drawing.lanes import Flag, Lanes
from epviz.drawing.layout import Layout, lay_out
from epviz.drawing.overlay import Lit, overlay_of


class Canvas:
    """`layout` and `overview` are those on the page, to which its events refer."""

    def __init__(self, host: PlotlyHost) -> None:
        self._host = host
        self._drawn: tuple[Lanes, tuple[Flag, ...]] | None = None
        self.layout: Layout | None = None
        self.overview: overview.Overview | None = None

    def draw(self, state: Viewport, flags: tuple[Flag, ...], lit: Sequence[Lit]) -> None:
        host, lanes, view = self._host, state.lanes, state.view
        other_data = self._drawn != (lanes, flags)
        with host.hold_sync():
            if other_data or self.layout is None or self.layout.view != view:
                layout = lay_out(lanes, view)
                host.draw(figure_of(lanes, layout, flags))
                host.window = [view.start, view.stop] if overview.is_needed(lanes, layout) else []
                self.layout = layout
            if other_data:
                # This also indexes every lane's rewards, so that no later window has to.
                self.overview = overview.Overview(lanes, flags)
                host.overview = self.overview.drawing()
                self._drawn = lanes, flags
            lane, env_t = state.cursor or (None, 0)
            twins = lanes.beneath.is_another
            host.overlay = overlay_of(self.layout, lane, env_t, state.selection, lit, twins)
