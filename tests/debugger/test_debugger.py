"""The debugger, driven from Python with no browser."""

import json
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import epviz
from epviz import show
from epviz.debugger.session import accounting
from epviz.debugger.session.operations import Cut
from epviz.debugger.session.state import State
from tests import scripts
from tests.debugger.support import (
    do,
    episodes,
    press,
    screen,
)
from tests.drawing.games import mission, turns


def edges(chunks):
    return [(chunk.env_t_started, chunk.env_t) for chunk in chunks]


def contents(chunks):
    """Everything that the chunks hold, in values that compare with `==`."""
    return [
        (
            chunk.id_,
            (window := chunk._window).start,
            window.stop,
            window.lookback,
            {
                agent: [
                    (track.t0, track.first, track.back, track.end),
                    [list(times) for times in (track.obs_t, track.act_t, track.reward_t)],
                    [
                        scripts.plain([column.item(i) for i in range(len(column))])
                        for column in (track.observations, track.actions, track.rewards)
                    ],
                ]
                for agent, track in window.tracks.items()
            },
        )
        for chunk in chunks
    ]


def replayed(code, source):
    names = {"source": source}
    exec(code, names)
    return names["chunks"]


def cut_at(d, *steps):
    for env_t in steps:
        d.cursor = (d.cursor[0], env_t)
        d.cut()
    return d


def window(d):
    return d._state.view.start, d._state.view.stop


def test_cut_concat_undo_redo():
    d = cut_at(show(mission()), 7)
    assert edges(d.chunks) == [(0, 7), (7, 14)]
    assert d.chunks[1].hanging_begin["carrier"].reward == -0.5
    assert d._state.balance == ("transitions 23 = 11 + 12 · all 9 reward accounted for", True)
    d.concat()
    assert contents(d.chunks) == contents([mission()])
    assert d._state.balance.text == "transitions 11 + 12 = 23 · all 9 reward accounted for"
    d.undo()
    d.undo()
    assert d._state.balance == ("transitions 23 · reward 9", None)
    d.redo()
    assert edges(d.chunks) == [(0, 7), (7, 14)]
    cut_at(d, 3)
    with pytest.raises(ValueError, match="Nothing to redo"):
        d.redo()


def test_slice_accounts_for_what_it_leaves_out():
    d = show(mission())
    d.selection, d.lookback = (3, 10), 2
    d.slice()
    assert contents(d.chunks) == contents([mission().slice(slice(3, 10), len_lookback_buffer=2)])
    assert d._state.balance == (
        "transitions 23 = 12 kept + 1 crossing + 10 outside · reward 9 = 2.5 kept + 6.5 outside",
        True,
    )
    assert d.selection is None
    assert window(d) == (1, 10)


def test_slice_and_concat_work_on_the_selected_chunks():
    d = cut_at(show(mission()), 3, 7, 11)
    d.selection = (4, 9)
    d.concat()
    assert edges(d.chunks) == [(0, 3), (3, 11), (11, 14)]
    d.selection = (1, 12)
    d.slice()
    assert edges(d.chunks) == [(1, 3), (3, 11), (11, 12)]
    assert contents(replayed(d.code, mission())) == contents(d.chunks)


def test_concat_of_slices_restores_the_crossing_transitions():
    d = show([mission()[0:7], mission()[7:14]])
    d.concat()
    assert d._state.balance.text.startswith("transitions 11 + 10 + 2 crossing = 23 ")


def test_the_account_notices_a_loss():
    whole, cut = [mission()], Cut(0, 7, 7, 1)
    assert accounting.account(whole, cut.apply(whole)[:1], cut) == (
        "transitions 23 ≠ 11 · reward of scout: 4 before, 1 after",
        False,
    )
    swapped = cut.apply(whole)
    swapped[0].agent_episodes["scout"].set_rewards(new_data=1.0, at_indices=0)
    swapped[0].agent_episodes["carrier"].set_rewards(new_data=0.0, at_indices=0)
    assert accounting.account(whole, swapped, cut).balanced is False


@settings(max_examples=120)
@given(scripts.scripts(min_steps=3), st.sampled_from(["lists", "numpy", "cpu"]), st.data())
def test_any_operations_balance_replay_and_undo(script, backend, data):
    episode = scripts.play(script, backend=backend)
    state, original = State(episode), contents([episode])
    assert accounting._tally(state.chunks).reward == scripts.Ledger(script).total_paid()
    steps = st.integers(0, len(script))
    for name in data.draw(st.lists(st.sampled_from(["cut", "cut", "slice", "concat"]), max_size=5)):
        state.lookback = data.draw(st.integers(0, 3))
        state.step(data.draw(steps) - state.cursor.env_t)
        try:
            state.select(sorted((data.draw(steps), data.draw(steps))) if name == "slice" else None)
            getattr(state, name)()
        except ValueError as refusal:
            assert not isinstance(refusal, epviz.EpisodeError)
        assert state.balance.balanced is not False, state.balance.text
        if state.cursor is None:
            break
    assert contents(replayed(state.code(), episode)) == contents(state.chunks)
    while state.history.done:
        state.undo()
    assert contents(state.chunks) == contents([episode]) == original


@pytest.mark.parametrize("ids", [("<b>x</b>", "a'\"\nimport os", "\\"), (7, "7", ("team", 1))])
def test_code_replays_with_awkward_ids(ids):
    episode = mission(ids)
    episode.id_ = "'''\nraise SystemExit"
    source = [turns(2, 4), episode]
    d = show(source)
    d.episode, d.cursor = 1, (ids[2], 7)
    cut_at(d, 7, 9).concat()
    d.selection = (2, 12)
    d.slice()
    assert d.cursor == (ids[2], 9)
    assert contents(replayed(d.code, source)) == contents(d.chunks)


def test_rllib_episodes_are_shown_and_replayed():
    source = [epviz.to_rllib(chunk) for chunk in turns(2, 8).split([4])]
    d = cut_at(show(source), 6)
    d.concat()
    assert d._state.balance.balanced
    assert contents(replayed(d.code, source)) == contents(d.chunks)
    assert edges(source) == [(0, 4), (4, 8)]
    assert "inferred" in screen(d).panel


def test_the_users_objects_never_change():
    chunks = mission().split([7])
    before = pickle.dumps(chunks)
    d = show(chunks)
    d.chunks[0].concat_episode(d.chunks[1])
    d.chunks[0].agent_episodes["scout"].set_rewards(new_data=99.0, at_indices=0)
    assert contents(d.chunks) == contents(chunks)
    d.concat()
    assert pickle.dumps(chunks) == before


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        ("slice", "Nothing is selected"),
        ("cut", "it is an edge of chunk 1. Put the cursor on a step from 1 to 13"),
        ("concat", "only one chunk"),
        ("undo", "Nothing to undo"),
    ],
)
def test_a_refusal_is_raised_and_shown_until_the_next_action(operation, message):
    d = show(mission())
    with pytest.raises(ValueError, match=message):
        getattr(d, operation)()
    do(d, "resize", 900, False)
    assert message in screen(d).notice
    assert edges(d.chunks) == [(0, 14)]
    press(d, "ArrowRight")
    assert screen(d).notice == ""


def test_the_engines_refusal_is_shown_and_changes_nothing():
    d = show([mission()[0:4], mission()[6:9]])
    press(d, "j")
    assert "there is a gap" in screen(d).notice
    assert edges(d.chunks) == [(0, 4), (6, 9)]
    assert not d._state.history.done


@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("cursor", ("nurse", 1), ValueError, "got 'nurse'"),
        ("cursor", ("medic", 11), ValueError, r"\(0 to 10\), got 11"),
        ("cursor", 3, TypeError, r"\(agent, env_t\)"),
        ("selection", (5, 5), ValueError, "start < stop"),
        ("selection", (0, 15), ValueError, "<= 14"),
        ("selection", (0.5, 3), TypeError, "float"),
        ("lookback", -1, ValueError, "got -1"),
        ("episode", 1, IndexError, "from 0 to 0"),
        ("agents", ["nurse"], ValueError, "got 'nurse'"),
        ("chunks", [], ValueError, "at least one"),
    ],
)
def test_bad_settings_change_nothing(name, value, error, message):
    d = show(mission())
    with pytest.raises(error, match=message):
        setattr(d, name, value)
    assert (d.cursor, d.selection, d.lookback, d.agents) == (("scout", 0), None, 1, None)
    assert edges(d.chunks) == [(0, 14)]


def test_setting_chunks_shows_another_source():
    d = cut_at(show(mission()), 7)
    d.chunks = turns(2, 4)
    assert (edges(d.chunks), d.cursor) == ([(0, 4)], ("p0", 0))
    assert "split" not in d.code


def test_each_episode_keeps_its_history():
    d = cut_at(show([mission(), turns(2, 6)]), 7)
    press(d, "]")
    assert (d.episode, edges(d.chunks)) == (1, [(0, 6)])
    do(d, "open", 0)
    assert edges(d.chunks) == [(0, 7), (7, 14)]
    sides = "scout +4, carrier +5.5, medic -0.5"
    assert episodes(d)[1] == f"episode 1 of 2 · mission · {sides} · 14 steps"


def test_the_picker_lists_only_nearby_episodes():
    d = show([turns(1, 2) for _ in range(300)])
    do(d, "show_episode")
    do(d, "open_number", "222")
    assert d.episode == 221
    assert list(episodes(d)[0]) == list(range(199, 251))


def test_keys_walk_through_lanes_and_chunks():
    d = cut_at(show(mission()), 7)
    press(d, "Home")
    assert (d.cursor, d._state.cursor.lane.chunk) == (("scout", 0), 0)
    press(d, *["ArrowRight"] * 8, "ArrowDown", "ArrowDown")
    assert (d.cursor, d._state.cursor.lane.chunk) == (("medic", 8), 1)
    press(d, "End", "ArrowRight")
    assert d.cursor == ("medic", 10)
    press(d, "ArrowLeft", "ArrowLeft", "ArrowLeft", "ArrowRight", shift=True)
    assert d.selection == (8, 10)
    press(d, "Escape")
    assert d.selection is None


def test_play_stops_at_the_end_and_starts_over():
    d = show(mission())
    d.cursor = ("scout", 12)
    press(d, " ")
    for _ in range(3):
        do(d, "tick")
    assert (d.cursor, screen(d).playing) == (("scout", 14), False)
    press(d, " ")
    assert (d.cursor, screen(d).playing) == (("scout", 0), True)


def test_filter_moves_the_cursor_to_a_shown_agent():
    d = show(mission())
    do(d, "show_agents", [1, 2])
    assert d.agents == ["carrier", "medic"]
    assert d.cursor == ("carrier", 0)
    assert [row.lane.name for row in d._session.layout.rows] == ["carrier", "medic"]
    d.cursor = ("scout", 3)
    assert "scout" in d.agents


def test_a_click_on_a_bin_zooms_in_and_the_view_follows_the_cursor():
    d = show(turns(2, 100_000))
    for _ in range(3):
        if d._session.layout.bin_steps:
            do(d, "click", 50_000.2, d._session.layout.rows[1].y)
    assert (d.cursor, d._session.layout.bin_steps) == (("p1", 50_000), 0)
    d.cursor = ("p0", 70_000)
    assert window(d)[0] < 70_000 < window(d)[1] < 70_100
    press(d, "0")
    d.selection = (10, 30)
    press(d, "+")
    assert window(d) == (10, 30)


@pytest.mark.parametrize(("agents", "steps"), [(8, 1_000_000), (1000, 1000), (1, 5000), (20, 5000)])
def test_any_window_is_small_to_send(agents, steps):
    d = show(turns(agents, steps, np.random.default_rng(0).standard_normal))
    d.cursor = (f"p{agents - 1}", steps - 1)
    assert d._session.layout.rows[-1].lane.name == f"p{agents - 1}"
    while window(d)[1] - window(d)[0] > 4:
        assert len(screen(d).figure.encode()) < 100_000
        do(d, "zoom", 0.7)


def test_moving_the_cursor_sends_no_new_figure():
    d = show(mission())
    changed = []
    d.observe(lambda change: changed.append(change["name"]))
    d.cursor = ("carrier", 9)
    assert changed == ["_overlay", "_panel"]
    ring = screen(d).overlay[-1]
    lanes = dict(json.loads(screen(d).figure)["layout"]["meta"]["lanes"])
    assert (ring["xanchor"], ring["yanchor"]) == (9, lanes["carrier"])


def test_history_holds_no_episode_data():
    d = cut_at(show(turns(2, 100_000)), 10, 50_000)
    d.concat()
    assert len(pickle.dumps(d._state.history)) < 1000


def test_a_timeline_that_fails_leaves_the_rest_working(monkeypatch):
    monkeypatch.setattr("epviz.debugger.screen.figure_of", lambda *_: 1 / 0)
    d = cut_at(show(mission()), 7)
    assert "The timeline could not be drawn: ZeroDivisionError" in screen(d).notice
    assert "at env step 7" in screen(d).panel


def test_an_episode_with_no_agents():
    d = show(epviz.MultiAgentEpisode())
    for key in ("ArrowRight", "ArrowDown", "+", "-", " ", "End"):
        press(d, key)
        assert screen(d).notice == ""
    assert d.cursor is None
    with pytest.raises(ValueError, match="no agent has a step"):
        d.cut()
