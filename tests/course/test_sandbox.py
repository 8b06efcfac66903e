"""The sandbox, clicked through the buttons in its HTML, with no browser."""

import json
import random
import re
from html import unescape
from pathlib import Path

import pytest

import epviz
from epviz import course
from tests.debugger import support


def buttons(box):
    return support.buttons(box._panel)


def click(box, *names):
    for name in names:
        support.do(box, *buttons(box)[name])


def caches(box):
    return [
        "".join(span.itertext())
        for span in support.elements(box._panel, "span")
        if span.get("data-cache")
    ]


def test_clicks_change_the_time_map_and_both_caches():
    box = course.sandbox({"a": "o . +2 . o"}, cuts=2)
    assert caches(box) == ["–", "action 100 · reward 2", "action 100 · reward 2", "–"]
    click(box, "a observes at 1", "a is paid at 2", "a is paid at 3", "a observes at 4")
    assert box.episode.env_t_to_agent_t["a"].data == [0, 1, "S", "S", "S"]
    assert caches(box) == ["–", *["action 101 · reward 4"] * 2, "action 101 · reward 5"]
    assert re.findall(r"sb-map( sb-lookback)?[^>]*>(?:<span[^>]*>)?(\w)", box._panel) == [
        *[("", entry) for entry in "01S"],
        (" sb-lookback", "1"),
        *[("", "S")] * 3,
    ]


def test_the_lesson_on_hanging_values_says_what_its_sandbox_shows():
    path = Path(__file__).parents[2] / "notebooks" / "2-hanging-values.ipynb"
    cells = ["".join(cell["source"]) for cell in json.loads(path.read_text("utf-8"))["cells"]]
    names = {}
    exec(cells[1], names)
    box = names["box"]
    for cut in (1, 3, 4, 2):
        click(box, f"Cut at {cut}")
        assert caches(box)[3] == caches(box)[6] == f"action 100 · reward {2**cut - 1}"
    assert "belong to no action" not in box._panel
    click(box, "slow observes at 0")
    assert "to 3 in the first chunk and 31 in the second" in cells[3]
    assert caches(box)[2:4] + caches(box)[6:] == [
        *("no action · reward 3", "–", "no action · reward 31", "–")
    ]
    assert box.chunks[1].env_t_to_agent_t["slow"].data == [*"SSSS", 0]
    assert "it has not observed yet" in box._panel and "belong to no action" in box._panel
    click(box, "slow ends at 5")
    assert "its first observation is its last" in box._panel


def test_cuts_move_multiply_and_go():
    box = course.sandbox({"a": "o o o o o o o"})
    for name, lengths in [
        ("Cut at 2", [2, 4]),
        ("Cut at 5", [5, 1]),
        ("+ cut", [3, 2, 1]),
        ("Cut at 1", [1, 4, 1]),
        ("− step", [1, 4]),
        ("Remove the cut at 1", [5]),
        ("Undo", [1, 4]),
        ("Start over", [6]),
    ]:
        click(box, name)
        assert [len(chunk) for chunk in box.chunks] == lengths


def test_agents_steps_and_lookback_can_be_added():
    box = course.sandbox({"a": "o o o o"}, cuts=[2], lookback=0)
    click(box, "+ agent", "+ step", "agent 2 observes at 2", "Remove a", "More lookback")
    assert {a: m.data for a, m in box.episode.env_t_to_agent_t.items()} == {
        "agent 2": [0, "S", 1, "S", "S"]
    }
    assert box.chunks[1].env_t_to_agent_t["agent 2"].lookback == 1
    assert "Remove agent 2" not in buttons(box)


@pytest.mark.parametrize(
    ("row", "explanation", "codes"),
    [
        ("o oT o .", "env step 2: got another observation after it had finished", ["after-done"]),
        ("o oT . +1", "env step 3: got another reward", ["after-done"]),
        ("o . X .", "env step 2: was truncated while waiting", ["no-final-observation"]),
        ("o oT T .", "env step 2: cannot end, as it has already finished", []),
        (". T o o", "env step 1: cannot end, as it has not joined yet", []),
        ("o . . oT o", "env step 4: the episode ended at env step 3", []),
    ],
)
def test_a_bad_step_is_explained_in_place(row, explanation, codes):
    box = course.sandbox({"a": "o o o oT", "b": row})
    assert f"Agent 'b', {explanation}" in unescape(box._panel)
    assert box._panel.count("sb-bad") == 3
    assert [violation.code for violation in box.episode.violations] == codes


def test_a_sound_episode_has_no_complaint():
    box = course.sandbox({"a": "o o+1 . oX", "b": ". +2 o -1T"})
    assert "sb-bad" not in box._panel and "sb-problem" not in box._panel
    assert re.findall(r'sb-repeat">(\d)', box._panel) == ["1"]
    assert box.episode.get_return(include_hanging_rewards=True) == 2
    assert box.episode.get_truncateds()["a"] and box.episode.get_terminateds()["b"]


@pytest.mark.parametrize("seed", range(6))
def test_any_clicks_give_chunks_that_rejoin(seed):
    rng, box = random.Random(seed), course.sandbox(cuts=3)
    for _ in range(80):
        action = rng.choice(list(buttons(box).values()))
        support.do(box, *action)
        assert not epviz.diff(epviz.concat(box.chunks), box.episode), action


def test_a_click_on_a_cell_that_has_gone_changes_nothing():
    box = course.sandbox({"a": "o o"})
    before = box._panel
    for action in (["observes", 1, 0], ["reward", 0, 2], ["remove", "'b'"], ["cut", 1], ["undo"]):
        support.do(box, *action)
    assert box._panel == before


def test_names_stay_text():
    assert "<img" not in course.sandbox({'"><img src=x>': "o oT o"})._panel


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ({"a": "o 1"}, {}, "Agent 'a', env step 1: expected .* got '1'"),
        ({"a": "o+1 o"}, {}, "a reset only gives observations"),
        ({"a": "o"}, {}, "2 to 25 cells"),
        ({}, {}, "1 to 8 agents"),
        ({"a": ["o", "o"]}, {}, "a text for each agent"),
        ({"a": "o o o"}, {"cuts": [2]}, "before env step 2"),
        ({"a": "o o"}, {"lookback": -1}, "lookback of 0 to 24"),
    ],
)
def test_bad_arguments_are_named(rows, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        course.sandbox(rows, **options)


def test_clicks_that_come_before_the_next_redraw_all_count():
    box = course.sandbox({"a": "o o", "b": "o o", "c": "o o"})
    shown = buttons(box)
    for name in ("+ step", "More lookback", "Remove a") * 3:
        support.do(box, *shown[name])
    assert repr(box) == "<epviz Sandbox: 2 agents, 4 env steps>"
    assert "lookback − 4 +" in support.as_text(box._panel)
