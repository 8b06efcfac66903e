"""`d.find`, and the box in the toolbar."""

import random

import pytest

import epviz
from epviz.debugger.session import commands
from epviz.envs.examples import Rescue, TicTacToe
from tests.debugger.support import as_text, do, elements, press, screen
from tests.drawing.games import mission, solo


def matches(d, rule, **options):
    found = []
    while d.find(rule, **options):
        found.append((d.episode, *d.cursor))
    return found


def test_a_search_visits_each_match_once_by_env_step_and_then_by_agent():
    d = epviz.show(mission())
    paid = [(0, "carrier", 0), (0, "scout", 3), (0, "medic", 4), (0, "carrier", 5)]
    paid += [(0, "scout", 10), (0, "carrier", 12), (0, "scout", 13)]
    assert matches(d, "reward > 0") == paid
    assert d.cursor == ("scout", 13)
    assert matches(d, lambda step: step.reward > 0, backwards=True) == paid[-2::-1]


def test_the_very_first_step_is_found_but_not_the_one_that_the_cursor_was_put_on():
    d = epviz.show(mission())
    assert matches(d, "env_t == 0") == [(0, "scout", 0), (0, "carrier", 0)]
    d.cursor = "scout", 3
    assert matches(d, "agent_id == 'scout' and env_t in [3, 4]") == [(0, "scout", 4)]


@pytest.mark.parametrize("seed", range(4))
def test_a_search_finds_the_same_steps_in_cut_episodes_as_in_whole_ones(seed):
    games = epviz.record(Rescue(), episodes=3, seed=seed)
    wanted = sorted(
        (at, game.env_t_to_agent_t[agent].get().index(t), agent)
        for at, game in enumerate(games)
        for agent, life in game.agent_episodes.items()
        for t, reward in enumerate(life.get_rewards())
        if reward
    )
    cuts = [random.Random(seed).randrange(1, len(game)) for game in games]
    chunks = [part for game, at in zip(games, cuts, strict=True) for part in (game[:at], game[at:])]
    found = matches(epviz.show(chunks), "reward != 0")
    assert found == matches(epviz.show(games), "reward != 0")
    assert sorted((at, t, agent) for at, agent, t in found) == wanted != []


def test_a_search_keeps_to_what_is_left_of_a_sliced_episode():
    d = epviz.show([solo(0, 1), solo(0, 1, 2, 3, 4, 5)])
    d.episode, d.selection = 1, (3, 5)
    d.slice()
    d.episode = 0
    assert matches(d, "obs >= 1") == [(1, "agent", 3), (1, "agent", 4)]


def test_the_box_goes_on_across_episodes_and_says_where_it_ends():
    d = epviz.show(epviz.record(TicTacToe(), episodes=2, seed=0))
    do(d, "find", 1, {"rule": "env_t == 2"})
    press(d, "n")
    assert (d.episode, d.cursor[1]) == (1, 2)
    assert f"at env step 2 of episode {d.chunks[0].id_}" in as_text(screen(d).notice)
    press(d, "n")
    assert as_text(screen(d).notice) == "No step after the cursor matches, in 1 episode."
    press(d, "N")
    assert (d.episode, d.cursor[1]) == (0, 2)


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("rewrd < 0", "Did you mean 'reward'?"),
        ("reward = 0", "write == and not ="),
        ("obs.pos > 0", "Put any(...) or all(...) around them"),
        ("info.clok > 1", "No searched step has 'info/clok'."),
        ("__import__('os')", "There is no function '__import__'"),
        ("<b>", "Cannot read '<b>'"),
        (" ", "Type what to find"),
    ],
)
def test_a_bad_rule_explains_itself_and_stays_in_the_box(text, says):
    d = epviz.show(mission())
    do(d, "find", 1, {"rule": text})
    assert says in as_text(screen(d).notice)
    (box,) = (i for i in elements(screen(d).toolbar, "input") if i.get("name") == "rule")
    assert box.get("value") == text
    assert d.cursor == ("scout", 0)


def test_python_hears_of_a_name_that_no_step_has():
    with pytest.warns(UserWarning, match="No searched step has 'info/clok'"):
        assert epviz.show(mission()).find("info.clok") is False


def test_a_long_search_from_the_page_pauses_and_goes_on(monkeypatch):
    monkeypatch.setattr(commands, "PATIENCE_SECONDS", -1)
    d = epviz.show([solo(0, 0), solo(0, 0), solo(7, 0)])
    for searched in (1, 2):
        do(d, "find", 1, {"rule": "obs == 7"})
        assert f"in {searched} of 3 episodes. Search again" in as_text(screen(d).notice)
    do(d, "find", 1)
    assert d.episode == 2
