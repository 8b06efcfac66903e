"""The kinds of row that the timeline is built from. `kind.py` has their contract."""

from epviz.drawing.rows.captions import ModuleHeading, OrphanNote
from epviz.drawing.rows.kind import RowKind
from epviz.drawing.rows.lane_row import LaneRow
from epviz.drawing.rows.signal_row import SignalRow

ROW_KINDS: list[RowKind] = [  # For each lane, from top to bottom.
    ModuleHeading(),
    LaneRow(),
    OrphanNote(),
    SignalRow(),
]
