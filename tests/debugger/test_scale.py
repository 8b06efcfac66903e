"""Long and crowded episodes: the overview, jumps, finding lanes, and the history's memory."""

import json
import pickle

import numpy as np
import pytest

import epviz
from benchmarks.debugger import cost, crowd, look, shown, windows
from epviz.debugger.session import operations
from epviz.debugger.session.operations import Rerun
from epviz.debugger.session.state import State
from tests.debugger.support import (
    buttons,
    click,
    do,
    elements,
    press,
    screen,
)
from tests.debugger.test_debugger import cut_at, edges, window
from tests.drawing.games import mission, turns


def needles():
    """Of 100,000 steps, "a" is paid at 30,001 and gets a NaN at 60,001; "b" ends at 80,000.

    "b" waits from 40,000 to 40,010, and the episode is cut in the middle of that.
    """
    env_t = {"a": np.arange(100_001), "b": np.r_[0:40_001, 40_010:80_001]}
    rewards = {agent: np.zeros(len(t) - 1) for agent, t in env_t.items()}
    rewards["a"][[30_000, 60_000]] = 2, np.nan
    episode = epviz.MultiAgentEpisode.from_arrays(
        {agent: t.astype(np.float32) for agent, t in env_t.items()},
        {agent: np.zeros(len(t) - 1, int) for agent, t in env_t.items()},
        rewards,
        env_t=env_t,
        terminateds={"b": True},
    )
    return episode.split([40_005])


def visit(d, key):
    """The cells that a key goes to, until it has nowhere to go."""
    cells = []
    for _ in range(50):
        press(d, key)
        if "There is no" in screen(d).notice:
            return cells
        cells.append(d.cursor)
    raise AssertionError(f"The jump never ends: {cells}")


def names(d):
    return [name for name, _ in json.loads(screen(d).figure)["layout"]["meta"]["lanes"]]


def layers(d):
    return {layer["kind"]: layer["path"] for layer in screen(d).overview["layers"]}


def test_a_binned_view_and_the_overview_keep_rare_events():
    d = epviz.show(needles())
    figure = json.loads(screen(d).figure)
    at = {trace["name"]: trace["x"] for trace in figure["data"]}
    steps = d._session.layout.bin_steps
    assert steps > 1000
    for kind, env_t in {"gain": 30_001, "error": 60_001, "terminated": 80_000}.items():
        assert at[kind] == [pytest.approx(env_t, abs=steps)]
    pills = [(n["text"][:11], n["x"]) for n in figure["layout"]["annotations"] if "width" in n]
    assert pills == [("hanging end", 40_005), ("hanging beg", 40_000)]
    assert layers(d) == {
        "reward": "M120.0 20v-9h4.0V20zM240.0 20v-9h4.0V20z",
        "cut": "M160.5 0v20",
        "ending": "M319.5 10v10",
        "error": "M240.5 0v9",
    }


def test_the_end_of_the_shorter_of_two_episodes_is_no_cut():
    d = epviz.show(turns(2, 399), compare=turns(2, 200))
    press(d, "+")
    assert "cut" not in layers(d)
    d.cursor = "p0", 100
    d.cut()
    assert layers(d)["cut"] == "M100.5 0v20"


def test_a_small_episode_has_no_overview_and_no_third_row_until_it_is_zoomed():
    d = epviz.show(mission())
    assert (screen(d).window, screen(d).navigation) == (None, "")
    press(d, "+")
    assert (screen(d).window, "reward ›" in screen(d).navigation) == ([0, 7], True)
    assert "Find agent" not in screen(d).navigation


def test_the_overview_moves_the_window_and_snaps_to_marks():
    d = epviz.show(needles())
    do(d, "seek", 20_000.2, 500)
    assert (window(d), d.cursor) == ((15_000, 25_000), ("a", 20_000))
    do(d, "seek", 80_300, 500)
    assert (window(d), d.cursor) == ((75_000, 85_000), ("b", 80_000))
    do(d, "seek", 99_999, 0)  # Beyond the end of "b".
    assert screen(d).window == [90_000, 100_000]


@pytest.mark.parametrize("cuts", [(), (7,), (3, 6, 10)])
def test_jumps_visit_each_reward_and_gap_once_across_cuts(cuts):
    d = cut_at(epviz.show(mission()), *cuts)
    d.agents, d.cursor = ["carrier"], ("carrier", 0)
    assert [t for _, t in visit(d, "w")] == [2, 6, 7, 9, 14]
    assert [t for _, t in visit(d, "G")] == [13, 10, 6, 3, 1]
    assert [t for _, t in visit(d, "g")] == [3, 6, 10, 13]
    assert [t for _, t in visit(d, "W")] == [9, 7, 6, 2]
    assert 'role="status"' in screen(d).notice
    d.agents, d.cursor = ["medic"], ("medic", 10)
    assert [t for _, t in visit(d, "G")] == [9, 7, 5, 0]


def test_jumps_find_needles_in_other_lanes_and_zoom_in():
    d = epviz.show(needles())
    assert visit(d, "g") == [("b", 40_001)]
    assert (window(d), d._session.layout.bin_steps) == ((39_986, 40_016), 0)
    assert visit(d, "W") == [("a", 30_001)]
    assert visit(d, "f") == [("a", 60_001)]


def test_a_jump_checks_a_long_episode_and_visits_its_findings_in_order():
    d = epviz.show(turns(2, 300_000, lambda n: np.where(np.arange(n) == 70_000, np.nan, 0)))
    assert "error" not in layers(d)
    assert visit(d, "f") == [("p0", 140_001), ("p1", 140_002)]
    assert visit(d, "F") == [("p0", 140_001)]
    assert "error" in layers(d)


def test_lanes_are_paged_searched_and_grouped():
    d = epviz.show(crowd(50, 10))

    def lanes():
        return elements(screen(d).navigation, "span")[-1].text

    press(d, "ArrowDown", "ArrowDown", shift=True)
    assert (names(d)[0], lanes()) == ("agent_40", "lanes 41–50 of 50")
    d.cursor = ("agent_3", 4)
    do(d, "search", "nobody")
    assert (names(d), lanes(), d.cursor) == ([], "no lanes", ("agent_3", 4))
    for tab in buttons(screen(d).tabs):
        click(d, tab)
        assert "could not be" not in screen(d).panel + screen(d).notice
    do(d, "search", "T_4")
    assert (names(d), d.cursor[1]) == (["agent_4", *(f"agent_{i}" for i in range(40, 50))], 4)
    do(d, "search", "team_2")
    assert names(d) == [f"agent_{i}" for i in range(2, 50, 4)]
    d.cursor = ("agent_0", 0)
    assert elements(screen(d).navigation, "input")[0].get("value") == ""
    click(d, "By module")
    assert names(d) == [f"agent_{i}" for i in (*range(0, 50, 4), *range(1, 28, 4))]
    assert "<b>team_1 · 13 agents</b>" in screen(d).figure
    press(d, "ArrowDown")
    assert d.cursor == ("agent_4", 0)


@pytest.mark.parametrize("size", [(8, 50_000), (300, 200)])
def test_no_window_sends_100_kb(size):
    d = shown(crowd(*size))
    sizes = [cost(lambda at=at: look(d, *at))[1] for at in windows(size[1])]
    assert 10 < max(sizes) < 100


def test_the_history_holds_no_data_and_a_failed_replay_changes_nothing(monkeypatch):
    def edited(steps):
        state = State(crowd(2, steps))
        state.place("agent_0", 5)
        state.cut()
        state.replay(Rerun(steps // 2, 1, 1))
        state.undo()
        state.redo()
        assert len(state.lanes.beneath.chunks) == 2
        return state

    short, long = edited(20), edited(200)
    assert len(pickle.dumps(short.history)) == len(pickle.dumps(long.history)) < 500

    def refuse(*args, **kwargs):
        raise ValueError("refused")

    monkeypatch.setattr(operations, "what_if", refuse)
    with pytest.raises(ValueError, match="refused"):
        short.replay(Rerun(4, 1, 1))
    assert (edges(short.chunks), len(short.history.done)) == ([(0, 10), (10, 20)], 2)
