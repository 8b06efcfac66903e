import subprocess
import sys

import numpy as np
import plotly.graph_objects as go
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import epviz
from epviz.drawing import timeline
from epviz.drawing.briefs import brief, number
from epviz.drawing.figure import figure_of
from epviz.drawing.labels import agent_names
from epviz.drawing.lanes import Lanes
from epviz.drawing.layout import View, lay_out
from epviz.drawing.rows.kind import PILL_GAP_PX
from epviz.drawing.rows.marks import Marks
from epviz.envs.examples import TicTacToe
from tests import scripts
from tests.drawing.games import mission, scenario, solo, turns


def trace(figure, name):
    (found,) = (t for t in figure.data if t.name == name)
    return found


def lane_y(figure, agent, chunk=0):
    return [y for name, y in figure.layout.meta["lanes"] if name == agent][chunk]


def labels(figure, name, agent, chunk=0):
    """`{env_t: text}` of one kind of mark in one lane."""
    y, marks = lane_y(figure, agent, chunk), trace(figure, name)
    texts = [marks.text] * len(marks.x) if isinstance(marks.text, str) else marks.text
    return {
        x: text for x, at, text in zip(marks.x, marks.y, texts, strict=True) if 0 <= y - at < 25
    }


def spans(figure, name, agent, chunk=0):
    y, line = lane_y(figure, agent, chunk), trace(figure, name)
    return [line.x[i : i + 2] for i in range(0, len(line.x), 3) if line.y[i] == y]


def notes(figure):
    return [annotation.text for annotation in figure.layout.annotations]


@pytest.fixture(scope="module")
def cut():
    return timeline(mission().split([7], len_lookback_buffer=1))


def test_observations_carry_their_agent_step_and_gaps_are_skips(cut):
    assert isinstance(cut, go.Figure)
    assert labels(cut, "observation", "carrier") == {0: "0", 2: "1", 5: "2"}
    assert labels(cut, "skip", "carrier") == dict.fromkeys([1, 3, 4, 6, 7], "S")
    assert labels(cut, "observation", "carrier", 1) == {5: "2", 9: "3", 12: "4", 14: "5"}
    assert labels(cut, "lookback", "scout", 1) == {5: "5", 6: "6"}
    assert list(labels(cut, "skip", "medic", 1)) == [5, 7, 9]


def test_rewards_stand_where_they_were_paid(cut):
    assert labels(cut, "gain", "carrier") == {2: "▲+1", 6: "▲+0.5"}
    assert labels(cut, "loss", "carrier") == {7: "▼-1"}
    assert labels(cut, "gain", "medic") == {2: "▲+0.5", 6: "▲+1"}


def test_a_crossing_transition_hangs_up_to_the_edge(cut):
    assert spans(cut, "transition", "carrier") == [(0, 5)]
    assert spans(cut, "hanging", "carrier")[0] == (5, 7)
    assert spans(cut, "hanging", "carrier", 1) == [(5, 7)]
    assert spans(cut, "transition", "carrier", 1) == [(7, 14)]
    assert spans(cut, "lookback transition", "scout", 1) == [(5, 7)]


def test_a_slice_draws_the_transition_that_it_does_not_own_as_hanging():
    figure = timeline(mission().slice(slice(7, 14), len_lookback_buffer=0))
    assert spans(figure, "hanging", "carrier") == [(7, 9)]
    assert spans(figure, "transition", "carrier") == [(9, 14)]


def test_titles_pills_and_notes(cut):
    assert {
        "<b>chunk 1 · steps 0–7</b>",
        "<b>chunk 2 · steps 7–14</b>",
        "hanging end: action 0, reward -0.5",
        "hanging begin: action 0, reward -0.5",
        "hanging end: action 1, reward 0",
        "hanging begin: action 1, reward 0",
        "lookback 2 (asked 1, extended for carrier)",
        "paid before first observation: +0.5 (hanging begin)",
        "fast",
        "slow",
    } <= set(notes(cut))
    clipped = timeline(mission().split([2], len_lookback_buffer=9))
    assert "lookback 2 (asked 9, no more is held)" in notes(clipped)


def test_a_short_chunk_has_room_for_whole_pills():
    assert "hanging end: action 0, reward -0.5" in notes(timeline(mission()[6:7]))
    assert "hanging begin: action 0, reward 0.5" in notes(timeline(mission()[6:7]))


def test_endings_differ_in_shape_and_hover(cut):
    assert [list(facts) for facts in trace(cut, "terminated").customdata] == [
        ["medic", 10, "terminated"]
    ]
    assert [facts[:2] for facts in trace(cut, "truncated").customdata] == [
        ["scout", 14],
        ["carrier", 14],
    ]
    assert trace(cut, "hollow").x == trace(cut, "truncated").x


def test_legend_names_every_mark(cut):
    legend = " ".join(note for note in notes(cut) if "<span" in note)
    for word in ("observation", "transition", "SKIP_ENV_TS_TAG", "when paid", "hanging"):
        assert word in legend
    for word in ("lookback", "terminated", "truncated"):
        assert word in legend
    assert "inferred" not in legend


def test_rllib_episodes_say_that_reward_timing_is_inferred():
    figure = timeline(epviz.to_rllib(turns(2, 6)))
    assert any("reward timing is inferred" in note for note in notes(figure))


def test_violations_are_marked():
    mark = trace(timeline(scenario("paid_after_death")), "violation")
    assert [facts[0] for facts in mark.customdata] == ["after-done"]
    assert round(mark.x[0]) == 2


def test_a_violation_that_is_only_a_note_is_not_drawn_as_an_error():
    class Unseeded(TicTacToe):
        def reset(self):
            return super().reset()

    (episode,) = epviz.record(Unseeded(), seed=0)
    assert [finding.severity for finding in epviz.check(episode)] == ["info"]
    figure = timeline(episode)
    assert [facts[0] for facts in trace(figure, "info").customdata] == ["no-seed"]
    assert "violation" not in [drawn.name for drawn in figure.data]


def test_window_and_agents():
    figure = timeline(mission(), start=4, stop=9, agents=["medic", "carrier"])
    assert [name for name, _ in figure.layout.meta["lanes"]] == ["medic", "carrier"]
    assert labels(figure, "observation", "carrier") == {5: "2", 9: "3"}
    assert spans(figure, "transition", "carrier") == [(3.5, 9.5)]
    assert len(timeline(mission(), agents="medic").layout.meta["lanes"]) == 1


@pytest.mark.parametrize(
    ("source", "options", "error", "message"),
    [
        ([], {}, ValueError, "at least one episode"),
        (3, {}, TypeError, "got int"),
        (mission(), {"start": 9, "stop": 4}, ValueError, "start <= stop"),
        (mission(), {"start": 20}, ValueError, "0 to 14"),
        (mission(), {"agents": ["nurse"]}, ValueError, "'scout', 'carrier', 'medic', got 'nurse'"),
    ],
)
def test_bad_arguments(source, options, error, message):
    with pytest.raises(error, match=message):
        timeline(source, **options)


def test_ids_stay_text():
    figure = timeline(mission(("<b>x</b>", "$a$ %{y}", "&amp;")).split([7]))
    assert {"&lt;b&gt;x&lt;/b&gt;", "&#36;a&#36; &#37;{y}", "&amp;amp;"} <= set(notes(figure))
    assert trace(figure, "observation").customdata[0][0] == "&lt;b&gt;x&lt;/b&gt;"
    assert agent_names([7, "7", "007", ("a", 1), ""]) == {
        7: "7",
        "7": "'7'",
        "007": "007",
        ("a", 1): "('a', 1)",
        "": "''",
    }


def test_a_long_episode_is_binned_without_stripes_and_keeps_its_rare_events():
    def rewards(n):
        return np.select([np.arange(n) == 30_000, np.arange(n) == 40_000], [-2.5, np.nan])

    figure = timeline(turns(2, 100_000, rewards), agents=["p1"])
    assert set(trace(figure, "density").z[0][:-1]) == {50}
    assert [list(facts) for facts in trace(figure, "loss").customdata] == [["-2.5"]]
    assert abs(trace(figure, "loss").x[0] - 60_002) <= 1800
    assert abs(trace(figure, "odd").x[0] - 80_002) <= 1800
    assert "hanging end: action 0, reward 0" in notes(figure)
    assert not [t for t in figure.data if t.name in ("observation", "skip")]


def test_rewards_that_are_not_finite_or_not_scalar():
    assert labels(timeline(solo(0, 1, reward=np.inf)), "odd", "agent") == {1: "✕+inf"}
    vector = solo(0, 1, reward=np.array([1.0, 2.0]))
    assert labels(timeline(vector), "gain", "agent") == {1: "▲+3"}


def test_an_episode_with_no_steps_still_draws():
    assert "<b>chunk 1 · steps 0–0</b>" in notes(timeline(epviz.MultiAgentEpisode()))
    assert labels(timeline(solo(5)), "observation", "agent") == {0: "0"}


def test_lanes_that_are_left_out_are_announced():
    assert "The first 100 of 150 lanes" in notes(timeline(turns(150, 150)))[-1]


@pytest.mark.parametrize("width", [480, 800, 1400])
@pytest.mark.parametrize("steps", [(0, 7), (7, 11), (6, 7)])
def test_pills_fit_inside_the_plot(width, steps):
    lanes = Lanes([mission().slice(slice(*steps), len_lookback_buffer=1)])
    layout = lay_out(lanes, View(lanes.start, lanes.stop, width=width))
    pills = [pill for row in layout.rows for pill in row.pills]
    assert pills
    for pill in pills:
        tip = pill.x + pill.side * (PILL_GAP_PX + pill.width(layout.detail)) / layout.step_px
        assert layout.x_range[0] <= tip <= layout.x_range[1]


@settings(max_examples=60)
@given(scripts.scripts(min_steps=2), st.sampled_from(["lists", "numpy", "cpu"]), st.data())
def test_marks_equal_what_the_env_emitted(script, backend, data):
    at = data.draw(st.integers(0, len(script)))
    lanes = Lanes(scripts.play(script, backend=backend).split([at] if 0 < at < len(script) else []))
    layout = lay_out(lanes, View(lanes.start, lanes.stop))
    points, ledger = Marks(layout, layout.rows).points, scripts.Ledger(script)
    seen, paid = ({agent: {} for agent in script.agents} for _ in range(2))
    for row in layout.rows:
        for kinds, found in ((("observation", "lookback"), seen), (("gain", "loss"), paid)):
            marks = (p for kind in kinds for p in points[kind] if p.y == row.y)
            found[row.lane.agent].update({p.x: float(p.label) for p in marks})
    assert seen == {a: {t: k for k, t in enumerate(times)} for a, times in ledger.seen.items()}
    assert paid == {a: {t: r for t, r in parts.items() if r} for a, parts in ledger.paid.items()}
    go.Figure(figure_of(lanes, layout))  # plotly accepts every attribute.


def test_short_forms():
    assert [number(x) for x in (-0.0, 0.5, 12345.6, 1e-7)] == ["0", "0.5", "12,346", "1e-07"]
    assert brief({"a": np.array([1.5, 2]), "b": (1, "x")}, 40) == "{a: [1.5, 2], b: (1, 'x')}"
    assert brief(np.zeros((3, 9))) == "array(3, 9)"


def test_plotly_is_imported_only_to_draw():
    code = "import sys, epviz.drawing; assert not {'plotly', 'ipywidgets'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_module_that_has_its_agents_name_is_not_named_again():
    episode = epviz.MultiAgentEpisode(agent_module_ids={"pump": "pump", "vent": "shared"})
    episode.add_env_reset(observations={"pump": 0, "vent": 0})
    written = " ".join(notes(timeline(episode)))
    assert (written.count("pump"), written.count("shared")) == (1, 1)


def test_a_fraction_is_not_labelled_as_a_whole_action():
    actions = np.float32([[1.25], [2], [1.04], [12.5], [99.75]])
    episode = epviz.MultiAgentEpisode.from_arrays(
        observations={"a": np.zeros(6)}, actions={"a": actions}, rewards={"a": np.zeros(5)}
    )
    assert [*labels(timeline(episode), "action", "a").values()] == [
        "1.2",
        "2",
        "1.04",
        "12.5",
        "99.75",
    ]
