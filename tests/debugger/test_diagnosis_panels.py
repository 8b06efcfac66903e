"""The Findings, Rewards, What if and Diff panels."""

import copy
import importlib.util
import json

import gymnasium as gym
import numpy as np
import pytest

import epviz
from epviz import ViewRequirement
from epviz.rllib import sampling
from tests.debugger.support import (
    Page,
    buttons,
    click,
    elements,
    episodes,
    screen,
)
from tests.debugger.test_files import captured
from tests.debugger.test_model_panels import counting
from tests.engine.support import scenario, scenario_chunks, single


def marks(debugger, kind):
    """The env steps at which the timeline has marks of a kind."""
    traces = json.loads(screen(debugger).figure)["data"]
    return [round(x) for trace in traces if trace["name"] == kind for x in trace["x"]]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return captured(tmp_path_factory.mktemp("run"))


def test_a_lost_reward_is_counted_marked_and_a_click_goes_there(run):
    d = epviz.show(run)
    click(d, "Episode")
    assert "1 finding" in buttons(screen(d).toolbar)
    assert "Findings (1)" in buttons(screen(d).tabs)
    assert set(marks(d, "error")) == {1}
    click(d, "1 finding")
    assert d._session.panel.title == "Findings"
    page = Page(d, "Findings")
    assert "error lost-transition o at env step 1" in page.text
    assert "-1" in page.text
    assert "final observation" in page.text
    page.act("go", 0, 1)
    assert d.cursor == ("o", 1)
    assert d.findings == epviz.check(run)[:1]


def test_a_healthy_episode_says_so_and_stays_healthy_when_it_is_cut():
    d = epviz.show(scenario("turns"))
    d.cursor = ("x", 3)
    d.cut()
    assert "Nothing is wrong" in Page(d, "Findings").text
    assert "epviz-badge" not in screen(d).toolbar


def test_only_views_that_the_user_named_are_held_against_the_lookback():
    d = epviz.show(counting().split([3], len_lookback_buffer=0))
    assert d.findings == []
    page = Page(d, "Model input")
    page.click("+ add view")
    page.save(key="stack", source="obs", shift="-2:0")
    assert [(f.code, f.count) for f in d.findings] == [("short-lookback", 1)]
    d.views = {"obs": ViewRequirement()}
    assert d.findings == []


def test_the_picker_follows_the_list_when_that_is_sorted_by_findings():
    names = ["turns", "paid_early", "nap", "paid_after_death"]
    d = epviz.show([scenario(name, add="_record_step") for name in names])
    assert d.table["errors"].tolist() == [0, 0, 0, 1]
    for name in ("Run", "findings", "Episode"):
        click(d, name)
    options, _ = episodes(d)
    assert (list(options), options[3].endswith("1 error")) == ([3, 1, 0, 2], True)
    d.episode = 3
    click(d, "▶")
    assert d.episode == 1
    for name in ("Run", "episode", "Episode"):
        click(d, name)
    assert list(episodes(d)[0]) == [0, 1, 2, 3]


def test_a_long_episode_is_checked_on_request_and_its_finding_shows_in_the_bins():
    rewards = np.zeros(300_000)
    rewards[123_456] = np.nan
    long = epviz.MultiAgentEpisode.from_arrays(
        {"<b>a</b>": np.zeros(300_001)}, {"<b>a</b>": np.zeros(300_000, int)}, {"<b>a</b>": rewards}
    )
    d = epviz.show(long)
    page = Page(d, "Findings")
    assert "has not been checked yet" in page.text
    page.act("check")
    assert "non-finite <b>a</b>" in page.text
    assert "<b>a</b>" not in page.html
    assert len(marks(d, "error")) == 1
    page.act("go", 0, 123457)
    assert d.cursor == ("<b>a</b>", 123_457)
    assert d._session.layout.bin_steps == 0


def test_the_ledger_of_a_capture_shows_the_lost_reward(run):
    d = epviz.show(run)
    page = Page(d, "Rewards")
    assert page.rows()[:4] == [
        ["agent", "paid", "= handed on", "+ hanging", "+ lost"],
        ["x", "1", "1", "0", "0"],
        ["o", "-1", "0", "0", "-1 ✗"],
        ["all", "0", "1", "0", "-1"],
    ]
    assert page.rows()[-1][3:] == ["RLlib's chunk 2", "✓ handed on"]
    page.act(*json.loads(elements(page.html, "tr")[2].get("data-do")))
    paid_at, amount, action, holder, fate = page.rows()[-1]
    assert (paid_at, amount, holder, fate) == ("3", "-1", "none", "✗ lost")
    assert action.endswith("at env step 1")
    page.act(*json.loads(elements(page.html, "tr")[-1].get("data-do")))
    assert d.cursor == ("o", 3)


def test_the_ledger_counts_a_hanging_reward_once():
    d = epviz.show(scenario_chunks("nap", cuts=(2,), stop=4))
    d.cursor = ("b", 1)
    page = Page(d, "Rewards")
    assert page.row("b") == ["b", "15", "0", "15", "0"]
    assert page.rows()[-4:] == [
        [str(t), f"+{2 ** (t - 1)}", "100 at env step 0", "chunk 2", "… hanging"]
        for t in (1, 2, 3, 4)
    ]


def test_the_ledger_is_paged_around_the_cursor():
    d = epviz.show(counting(100))
    d.cursor = ("a", 50)
    page = Page(d, "Rewards")
    assert "49 to 60 of 100" in page.text
    page.click("later ›", times=4)
    assert page.rows()[-1][:2] == ["100", "+10,000"]


def replay(page, fragment, lookback=1, learners=1):
    settings = {"fragment_length": fragment, "lookback": lookback, "num_learners": learners}
    page.act("replay", {name: str(value) for name, value in settings.items()})


def test_what_if_shows_the_losers_reward_vanish_and_can_be_undone():
    source = scenario("no_final_observation")
    d = epviz.show(source)
    page = Page(d, "What if")
    replay(page, 2)
    assert "lost-transition o" in page.text
    for title in ("as it should be, chunk 2 · steps 2–3", "RLlib's chunk 2 · steps 2–3"):
        assert title in screen(d).figure
    assert d.chunks[1].get_rewards(env_steps=False)["o"] == [-1]
    assert Page(d, "Rewards").row("o") == ["o", "-1", "0", "0", "-1 ✗"]
    namespace = {"source": source}
    exec(d.code, namespace)
    assert [len(chunk) for chunk in namespace["chunks"]] == [2, 1]
    assert namespace["replayed"].findings == d.findings

    page = Page(d, "What if")
    replay(page, 3)
    assert "lost-transition" not in page.text
    page.click("Back to the episode")
    assert len(d._state.lanes.chunks) == 1


def test_what_if_gives_a_lone_agent_to_rllibs_single_agent_runner(monkeypatch):
    monkeypatch.setattr(sampling, "MultiAgentSampler", None)
    (source,) = epviz.record(gym.make("CartPole-v1"), seed=0, max_steps=5)
    d = epviz.show(source)
    replay(Page(d, "What if"), 2)
    assert [len(chunk) for chunk in d._state.lanes.beneath.chunks] == [2, 2, 1]
    assert "RLlib's chunk 3 · steps 4–5" in screen(d).figure
    assert d.findings == epviz.rllib.what_if(source, fragment_length=2).findings


def test_what_if_explains_bad_settings_and_a_missing_rllib(monkeypatch):
    page = Page(epviz.show(scenario("turns")), "What if")
    replay(page, 0)
    assert "Expected a whole number from 1 on for fragment length, got '0'" in page.text
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    page.debugger.cursor = ("x", 1)
    assert 'pip install "ray[rllib]"' in page.text


def test_two_episodes_share_a_cursor_and_their_differences_are_marked():
    a = scenario("turns")
    b = copy.copy(a)
    b.set_observations(new_data={"o": 99}, at_indices=1)
    b.set_rewards(new_data={"x": 16.001}, at_indices=2)
    d = epviz.show(a, compare=b)
    assert sorted(marks(d, "difference")) == [3, 3, 5, 5]
    page = Page(d, "Diff")
    assert page.rows()[1:] == [["3", "o", "obs", "3", "99"], ["5", "x", "rewards", "16", "16.001"]]
    page.act("go", 0)
    assert d.cursor == ("o", 3)
    assert sum(shape["name"] == "cursor" for shape in screen(d).overlay) == 2
    assert len(Page(epviz.show(a, compare=b, atol=0.01), "Diff").rows()) == 2


def test_equal_episodes_say_so_and_lists_are_paired():
    first = [epviz.SingleAgentEpisode(observations=[t], len_lookback_buffer=0) for t in (0, 1)]
    d = epviz.show(first, compare=[first[0], single([5])])
    page = Page(d, "Diff")
    assert "are equal" in page.text
    d.episode = 1
    assert page.rows()[1][2:] == ["obs", "1", "5"]
