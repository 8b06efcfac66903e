"""A new kind of row is one class and one line, and the still picture keeps text as text."""

import base64
import re
from xml.etree import ElementTree

import plotly.graph_objects as go
import pytest

from epviz.drawing import traces
from epviz.drawing.figure import figure_of
from epviz.drawing.lanes import Lanes
from epviz.drawing.layout import View, lay_out
from epviz.drawing.overlay import overlay_of
from epviz.drawing.rows import ROW_KINDS
from epviz.drawing.rows.kind import Drawn, Row, RowKind
from epviz.report.stills import still
from epviz.report.svg import svg_of
from tests.drawing.games import mission, turns


class ValueLine(RowKind):
    """The output "vf" as a line that rises by a pixel for each unit, over a band."""

    def rows(self, slot):
        if "vf" in slot.lane.life.outputs:
            yield Row(self, slot.lane, height=30, y=15, name="value <v>")

    def draw(self, lanes, layout, rows):
        view, paths, bands = layout.view, [], []
        for row in rows:
            life = row.lane.life
            values = life.outputs["vf"]
            steps = [t for t in life.steps_within(view.start, view.stop) if t in values.steps]
            paths.append([(life.env_t(t), row.y - values[t]) for t in steps])
            bands.append([(view.start, row.y), (view.stop, row.y), (view.stop, row.y + 2)])
        drawn = [traces.areas("band", bands, "wheat"), traces.lines("value", paths, "teal")]
        return Drawn(drawn, legend=[([("∿", "teal")], "value & co")] if rows else [])


@pytest.fixture
def with_values():
    ROW_KINDS.append(ValueLine())
    yield
    ROW_KINDS.pop()


def drawn(episode, **view):
    lanes = Lanes([episode])
    layout = lay_out(lanes, View(**{"start": 0, "stop": 5, **view}))
    return layout, figure_of(lanes, layout)


def texts(svg):
    elements = ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")
    return ["".join(element.itertext()) for element in elements]


def test_rows_stack_under_their_lane(with_values):
    layout, _ = drawn(mission(), grouped=True)
    assert [(type(row.kind).__name__, row.lane.agent, row.y) for row in layout.stack] == [
        ("ModuleHeading", "scout", 44),
        ("LaneRow", "scout", 83),
        ("ValueLine", "scout", 117),
        ("ModuleHeading", "carrier", 144),
        ("LaneRow", "carrier", 183),
        ("ValueLine", "carrier", 217),
        ("LaneRow", "medic", 263),
        ("OrphanNote", "medic", 285),
        ("ValueLine", "medic", 311),
    ]
    assert [row.y for row in layout.rows] == [83, 183, 263]
    assert layout.boxes == [(0, 32, 326)]


def test_clicks_the_cursor_and_pages_go_by_lanes(with_values):
    layout, _ = drawn(mission(), page_size=2)
    assert (layout.lane_count, len(layout.stack)) == (3, 4)
    assert [layout.row_at(y).lane.agent for y in (63, 105, 143, 185)] == 2 * ["scout"] + 2 * [
        "carrier"
    ]
    shapes = overlay_of(layout, layout.row_at(185).lane, 2, None)
    assert [shape["yanchor"] for shape in shapes if shape["name"] == "cursor"] == [143]


def test_a_kind_is_drawn_in_the_figure(with_values):
    figure = go.Figure(drawn(mission(), agents=("carrier",))[1])
    (line,) = (trace for trace in figure.data if trace.name == "value")
    assert (line.x, line.y) == ((0, 2, 5, None), (96.75, 94.75, 91.75, None))
    notes = {note.text: note.y for note in figure.layout.annotations}
    assert notes["value &lt;v&gt;"] == 97
    assert any('<span style="color:teal">∿</span> value &amp; co' in text for text in notes)


def test_a_kind_is_drawn_in_the_still_picture(with_values):
    svg = svg_of(drawn(mission(), agents=("carrier",))[1])
    paths = {(e.get("stroke"), e.get("fill")): e.get("d") for e in ElementTree.fromstring(svg)}
    assert paths["teal", None] == "M176 121L396 119L726 116"
    assert paths[None, "wheat"] == "M176 121L726 121L726 123"
    assert "value <v>" in texts(svg)
    assert any("∿ value & co" in text for text in texts(svg))


def test_a_kind_with_no_rows_changes_nothing():
    _, before = drawn(turns(2, 5))
    ROW_KINDS.append(ValueLine())
    try:
        assert drawn(turns(2, 5))[1] == before
    finally:
        ROW_KINDS.pop()


def test_a_still_picture_keeps_text_as_text():
    ids = "<b>x</b>", "$a$ \"%{y}'", "&amp;\x01"
    html = still(Lanes([mission(ids)]), View(0, 14), "<i>&")
    assert html.__html__().startswith("<div>&lt;i&gt;&amp;</div><img ")
    svg = base64.b64decode(re.search('base64,(.*?)"', html)[1])
    assert {*ids[:2], "&amp;\ufffd"} <= set(texts(svg))
