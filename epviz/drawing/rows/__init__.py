"""The kinds of row that the timeline is built from. `kind.py` has their contract."""

from epviz.drawing.rows.captions import ModuleHeading, OrphanNote
from epviz.drawing.rows.kind import RowKind
from epviz.drawing.rows.lane_row import LaneRow

ROW_KINDS: list[RowKind] = [  # For each lane, from top to bottom.
    ModuleHeading(),
    LaneRow(),
    OrphanNote(),
]
