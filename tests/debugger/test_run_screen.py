"""The Run screen: when it opens, and that its findings, charts and list are true."""

import json
import re

import numpy as np
import pandas as pd
import pytest

import epviz
from epviz.checks import Finding
from epviz.course.lessons import course_folder
from epviz.debugger.html import run_sections
from epviz.debugger.screen import still_of
from epviz.drawing.run_charts import chart_names
from tests.debugger.runs import checked, curves, duel, ids, listed, season, text
from tests.debugger.support import as_text, buttons, click, do, episodes, press, screen
from tests.engine.support import single
from tests.test_sharing import NASTY, body, export, figures, picture

NIM = course_folder() / "nim-capture"


def is_on_run(d):
    return bool(screen(d).sections) and not screen(d).figure


def add_chart(d, name):
    do(d, "add_chart", chart_names(d._session.whole.facts).index(name))


def test_a_capture_or_more_than_20_episodes_open_on_the_run():
    sources = season(20), season(21), NIM, epviz.load(NIM), epviz.load(NIM)[0]
    assert [is_on_run(epviz.show(one)) for one in sources] == [False, True, True, True, False]
    assert not is_on_run(epviz.show(season(21), compare=season(21)))


def test_python_shows_the_episode_that_it_moves_in_and_keys_leave_a_hidden_one_alone():
    d = epviz.show(season())
    press(d, "ArrowRight", "c", "]")
    assert (d.cursor, d.findings, len(d.chunks), d.episode) == (("red", 0), [], 1, 0)
    assert is_on_run(d)
    d.cursor = ("red", 1)
    d.cut()
    assert "chunk 2" in screen(d).figure
    click(d, "Run")
    assert is_on_run(d)
    d.episode = 0
    assert (is_on_run(d), len(d.chunks)) == (False, 2)


def test_an_episode_is_opened_by_its_id_or_the_start_of_that():
    d = epviz.show([duel(id_) for id_ in ("ab12", "ab", "1", "cd34", "ce56")])
    for which, index in (("ab", 1), ("ab1", 0), ("1", 2), (1, 1), ("cd", 3)):
        d.episode = which
        assert d.episode == index
    for which, says in (("c", "2 ids begin with 'c'"), ("x", "no episode 'x'")):
        with pytest.raises(ValueError, match=says):
            d.episode = which
    assert d.episode == 3


def test_a_group_says_how_much_it_touches_and_leads_to_the_step():
    d, table = checked(NIM), epviz.table(NIM)
    lost = table[table["findings"].str.contains("lost-transition")]
    share = f"{len(lost)} ({len(lost) / len(table):.0%})"
    assert f"{share} {lost['lost_reward'].sum():g} episode {lost.index[0] + 1} show" in text(d)
    assert "Seen: ✓ env steps ✓ RLlib's chunks Not seen: model inputs" in text(d)
    click(d, share)
    assert d.table.index.tolist() == lost.index.tolist()
    do(d, "show_group", buttons(screen(d).sections)[share][1])
    (finding,) = (one for one in d.findings if one.code == "lost-transition")
    assert (d.episode, d.cursor) == (lost.index[0], (finding.agent_id, finding.env_t))
    assert finding.message in as_text(screen(d).panel)
    click(d, "Run")
    click(d, "lost-transition ✕")
    assert len(d.table) == len(table)


def test_a_verdict_covers_only_what_was_checked():
    d = epviz.show(season())
    assert "No episode has been checked yet" in text(d) and "✓" not in text(d)
    assert "1 (3%) iteration 3 show" in text(checked(season()))
    assert "✓ Nothing is wrong in what was seen of 21 episodes" in text(
        checked([duel(n) for n in range(21)])
    )


def test_the_table_is_that_of_epviz_table_and_where_filters_everything():
    games = season()
    d, table = epviz.show(games), epviz.table(games)
    pd.testing.assert_frame_equal(d.table, table)
    d.where = "iteration >= 3 and return.red < 0"
    expected = table[(table["iteration"] >= 3) & (table["return/red"] < 0)]
    pd.testing.assert_frame_equal(d.table, expected)
    assert (ids(d), "5 of 30" in text(d)) == (expected["episode_id"].tolist(), True)
    assert d.find("reward < 0 and agent_id == 'red'")
    assert (d.episode, list(episodes(d)[0])) == (15, expected.index.tolist())
    press(d, "]")
    assert (d.episode, "2 of 5 listed" in text(d)) == (18, True)
    d.episode = 0
    assert "not listed" in text(d)
    press(d, "]")
    assert d.episode == 15


def test_where_from_python_waits_for_columns_that_are_not_known_yet():
    d = epviz.show(season())
    d.where = "last_info.fuel == 5"
    assert d.table["length"].unique().tolist() == [5]
    with pytest.raises(ValueError, match="Did you mean 'length'"):
        d.where = "lenght > 1"
    assert d.where == "last_info.fuel == 5"


def test_a_bad_where_stays_in_its_box_with_the_reason():
    d = checked(season())
    do(d, "where", {"where": "length == 2"})
    do(d, "where", {"where": "length = 3"})
    assert 'value="length = 3"' in screen(d).sections and "write == and not =" in text(d)
    assert (d.where, {row["length"] for row in listed(d)}) == ("length == 2", {"2"})
    click(d, "clear")
    assert (d.where, "write ==" in text(d)) == ("", False)


def test_each_side_has_its_return_in_the_list_and_the_picker(tmp_path):
    epviz.save(season(), tmp_path / "run.epv")
    unchecked = epviz.show(tmp_path)
    unchecked.episode = 1
    labels, chosen = episodes(unchecked)
    assert "red +1, blue -1" in chosen and "return 0" not in str(labels)
    for d in (checked(tmp_path), checked(season())):
        assert [(row["red"], row["blue"]) for row in listed(d)[:2]] == [("-1", "+1"), ("+1", "-1")]
        d.episode = 0
        assert "red +1, blue -1" in episodes(d)[0][2]


def test_sorts_and_pages():
    games = [*season(), duel("long", steps=40, iteration=2)]
    d = checked(games)
    firsts = {}
    for name in ("worst", "best", "oddest", "latest", "findings", "length"):
        click(d, name)
        firsts[name] = [id_.removeprefix("game-") for id_ in ids(d)[:2]]
    assert firsts == {
        "worst": ["00", "03"],
        "best": ["01", "02"],
        "oddest": ["17", "long"],
        "latest": ["29", "28"],
        "findings": ["17", "00"],
        "length": ["00", "04"],
    }
    click(d, "length ▴")
    click(d, "next ›")
    lengths = sorted(map(len, games), reverse=True)
    assert [int(row["length"]) for row in listed(d)] == lengths[10:20]
    click(d, "worst")
    assert "worst: the lowest return of red first" in text(d)
    do(d, "choose_side", 2)
    assert (ids(d)[0], "the lowest return of blue" in text(d)) == ("game-01", True)


def test_a_team_is_ranked_by_its_total_and_latest_goes_by_the_clock():
    d = checked([duel(n, n % 5, blue=n % 3, time=1e9 - n) for n in range(21)])
    click(d, "best")
    assert (listed(d)[0]["total"], "the highest total return" in text(d)) == ("+6", True)
    click(d, "latest")
    assert ids(d)[:2] == ["0", "1"]


def test_the_charts_are_what_pandas_makes_of_the_table_of_agents():
    games = [*season(), duel("eval", 7.0, 9, truncated=True, iteration=2, evaluation=True)]
    games.append(duel("cut", truncated=True, iteration=5))
    d, agents = checked(games), epviz.table(games, per="agent")
    training = agents[~agents["evaluation"]]
    add_chart(d, "last_info/fuel")
    for column in ("total_reward", "length", "last_info/fuel"):
        means = training.groupby(["module_id", "iteration"])[column].mean()
        assert curves(d, f"0 {column}")["red"] == pytest.approx(means["red"].to_dict(), rel=1e-4)
    assert curves(d, "0 total_reward")["blue, evaluation"] == {2: -7}
    lengths = training[training["module_id"] == "red"].groupby("iteration")["length"]
    low = json.loads(screen(d).charts["0 length"])["data"][0]["y"]
    assert low == pytest.approx((lengths.mean() - lengths.std(ddof=0)).clip(2).tolist(), rel=1e-4)
    assert curves(d, "0 ending")["truncated"] == {**dict.fromkeys(range(5), 0), 5: 16.7}
    zeros = 100 * lengths.size() / lengths.sum()
    assert curves(d, "0 actions")["0"] == pytest.approx(zeros.to_dict(), abs=0.06)
    assert list(curves(d, "1 actions")) == ["2"]
    assert "1 agent left out: no finite value" in text(d) and "training only" in text(d)
    add_chart(d, "last_info/mood")
    assert curves(d, "0 last_info/mood")["tired"][0] == 40
    click(d, "Close return")
    assert "0 total_reward" not in screen(d).charts


def test_one_shared_module_is_charted_by_agent():
    d = checked([duel(n, modules={"red": "both", "blue": "both"}) for n in range(21)])
    assert {name: y[1] for name, y in curves(d, "0 total_reward").items()} == {"red": 1, "blue": -1}
    click(d, "by module")
    assert curves(d, "0 total_reward") == {"both": dict.fromkeys(range(1, 22), 0)}


def test_continuous_actions_and_lone_agents_have_charts():
    arrays = {"observations": [0, 1, 2], "rewards": [1, 2], "len_lookback_buffer": 0}
    actions = [np.float32([0.5, 1]), np.float32([1.5, 1])]
    d = checked([epviz.SingleAgentEpisode(actions=actions, **arrays) for _ in range(21)])
    assert [curve[1] for curve in curves(d, "0 actions").values()] == [1]
    assert listed(d)[0]["return"] == "+3"


def test_a_drag_writes_where_and_a_click_opens_the_nearest_episode():
    d = checked(season())
    do(d, "drag_chart", 3.8, 1.2)
    assert (d.where, screen(d).band, len(d.table)) == ("1 <= iteration <= 4", [0.5, 4.5], 20)
    d.where = "length == 2 or length == 5"
    for _ in range(2):
        do(d, "drag_chart", -9, 2)
    assert d.where == "0 <= iteration <= 2 and (length == 2 or length == 5)"
    d.where = ""
    for key, x, y, episode in (("length", 1.2, 4.8, 7), ("length", 4, 2, 20), ("ending", 2, 9, 10)):
        click(d, "Run")
        do(d, "click_chart", key, 0, x, y)
        assert (d.episode, is_on_run(d)) == (episode, False)
    d = checked([duel(n) for n in range(21)])
    do(d, "drag_chart", 2, 4)
    assert (d.where, d.table.index.tolist()) == ("2 <= number <= 4", [1, 2, 3])


def test_trials_lie_over_each_other_until_one_is_chosen():
    d = checked([*season(15, trial="a"), *season(20, trial="b")])
    assert list(curves(d, "0 length")) == ["red · a", "blue · a", "red · b", "blue · b"]
    assert "What is wrong · 35 episodes checked" in text(d)
    assert "endings · a ✕" in text(d) and "actions · blue · b ✕" in text(d)
    do(d, "choose_trial", 1)
    assert (list(curves(d, "0 length")), set(d.table["trial"])) == (["red", "blue"], {"a"})
    assert "15 episodes of trial a" in text(d) and "What is wrong" not in text(d)
    do(d, "choose_trial", 2)
    assert "What is wrong · 20 episodes of trial b checked" in text(d) and "1 (5%)" in text(d)


def test_many_lines_and_iterations_stay_small_to_send():
    rng = np.random.default_rng(0)
    games = [duel(n, rng.random(), iteration=n, trial=f"t{n % 6}") for n in range(400)]
    d = checked(games)
    for name in ("info/fuel", "last_info/fuel", "errors", "last_info/mood"):
        add_chart(d, name)
    assert "the 8 with the most episodes, of 12 · 10 iterations a point" in text(d)
    assert len(json.dumps(screen(d))) < 100_000


def test_users_text_stays_text(tmp_path):
    modules = {"red": NASTY[:27], "blue": "<b>"}
    d = checked([duel(NASTY + str(n), modules=modules, trial=f"<i>{n % 2}") for n in range(21)])
    shown, report = screen(d), body(d.export(tmp_path / "report.html"))
    for page in (shown.toolbar + shown.sections, report):
        assert "&lt;i&gt;1" in page and "<i>" not in page and "<img" not in page
    assert "<" not in "".join(shown.charts.values()).replace("<extra></extra>", "")
    assert any("<b> · <i>0" in line for line in picture(still_of(d._session)["text/html"]))


def test_a_section_that_fails_leaves_the_others(monkeypatch):
    monkeypatch.setitem(run_sections.SECTIONS, "The map", lambda session: 1 / 0)
    d = checked(season())
    assert "The map could not be shown" in text(d) and len(listed(d)) == 10


def test_reports_start_with_the_overview(tmp_path):
    d = epviz.show(NIM)
    export(NIM, "-o", tmp_path / "command.html")
    for report in (d.export(tmp_path / "button.html"), tmp_path / "command.html"):
        head = as_text(body(report).partition("<h2>")[0])
        assert text(d).partition("What is wrong")[2].partition(" show ")[0] in head
        assert figures(report)[0] == json.loads(screen(d).charts["0 total_reward"])
        assert "data-do" not in body(report)
    d.where = "number == 3"
    report = body(d.export(tmp_path / "some.html"))
    assert "The list has the 1 with number == 3." in report
    assert report.count("<h2>") == 2  # That one, and the open one.


def test_the_still_picture_is_of_the_screen_on_show():
    d = checked(NIM)
    still = still_of(d._session)["text/html"]
    assert "lost-transition" in still and {"return", "endings"} <= set(picture(still))
    d.episode = 2
    assert "true episode" in " ".join(picture(still_of(d._session)["text/html"]))


def test_a_return_that_is_nan_is_not_shown_as_missing():
    games = [duel("nan", float("nan"), blue=2.0), duel("fine", blue=2.0), single([0, 1, 2])]
    click(d := checked(games), "Run")
    cells = [(row["red"], row["blue"], row["total"]) for row in listed(d)]
    assert cells[:2] == [("nan", "+2", "nan"), ("+1", "+2", "+3")] and cells[2][:2] == ("", "")
    click(d, "Episode")
    assert "red nan, blue +2" in episodes(d)[1]


def test_the_one_module_of_a_crowd_is_not_listed_beside_the_total():
    ants = [f"ant {n}" for n in range(9)]
    crowd = epviz.MultiAgentEpisode("crowd", agent_module_ids=dict.fromkeys(ants, "shared"))
    crowd.add_env_reset(observations=(each := dict.fromkeys(ants, 1)))
    crowd.add_env_step(each, each, each, terminateds={"__all__": True})
    do(d := checked(crowd), "show_run")
    assert list(listed(d)[0]) == ["episode", "length", "return", "ending", "findings"]
    assert listed(d)[0]["return"] == "+9"


def test_partial_episodes_are_kept_out_of_returns_lengths_and_oddness():
    games = [duel(f"whole {n}", steps=6 + n % 2, iteration=n // 2) for n in range(4)]
    running, _ = duel("running", steps=6, iteration=1).split([1])
    _, rotated = duel("rotated", 5.0, steps=6, iteration=0).split([5])
    click(d := checked([*games, running, rotated]), "Run")
    assert curves(d, "0 total_reward")["red"] == {0: 1, 1: 1}
    assert curves(d, "0 length")["red"] == {0: 6.5, 1: 6.5}
    assert text(d).count("2 partial episodes left out") == 2
    click(d, "oddest")
    assert ids(d)[-2:] == ["running", "rotated"]
    assert [row["ending"] for row in listed(d)[-3:]] == [
        *("terminated", "unfinished", "terminated, start missing")
    ]
    do(d := checked(running), "show_run")
    assert "of partial episodes only" in text(d) and curves(d, "0 length")["red"] == {1: 1}


def test_a_report_ranks_episodes_as_the_list_does(monkeypatch, tmp_path):
    severities = {"notes": ["info"] * 3, "warned": ["warning"], "clean": [], "bad": ["error"]}

    def found(record, views):
        id_ = record.own[0].id_
        return [Finding("time-map", kind, id_, "red", 0, "", "") for kind in severities[id_]]

    monkeypatch.setattr("epviz.checks.examiner.check_record", found)
    click(d := checked(list(map(duel, severities))), "Run")
    click(d, "findings")
    shown = re.findall(r"<h2>Episode \d of 4: (\w+)", body(d.export(tmp_path / "report.html")))
    assert shown == ids(d) == ["bad", "warned", "notes", "clean"]
