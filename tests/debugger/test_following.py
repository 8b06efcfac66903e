"""Checking in the background, and keeping up with a run that grows and loses its oldest files."""

import gc
import threading
import time

import ipywidgets
import pandas as pd
import pytest

import epviz
from epviz.checks.examiner import Examiner
from epviz.debugger.session import survey
from tests.debugger.runs import checked, duel, ids, season, text
from tests.debugger.support import click, do, episodes, screen
from tests.test_sharing import body


@pytest.fixture(autouse=True)
def hasty(monkeypatch):
    monkeypatch.setattr(survey, "FOLLOW_SECONDS", 0.02)
    monkeypatch.setattr(survey, "TELL_SECONDS", 0)
    monkeypatch.setattr(survey, "RESTS", 0)


@pytest.fixture
def examined(monkeypatch):
    """The ids that have been checked. Checking waits at game-12 until `go` is set."""

    class Examined(list):
        go, waits = threading.Event(), threading.Event()

    seen, examine = Examined(), Examiner.__call__

    def slowly(self, entries):
        if entries[0].episode_id == "game-12":
            seen.waits.set()
            seen.go.wait(20)
        seen.append(entries[0].episode_id)
        return examine(self, entries)

    monkeypatch.setattr(Examiner, "__call__", slowly)
    yield seen
    seen.go.set()


def until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def until_there_are(d, episodes):
    whole = d._session.whole
    until(lambda: whole.is_complete and len(whole.episodes) == episodes)
    with d._lock:  # The screen has been drawn.
        pass


def test_it_fills_in_and_claims_no_more_than_it_has_checked(examined, tmp_path):
    d = epviz.show(season())
    assert ("checked 0 of 30" in d._toolbar, ids(d)[0], examined) == (True, "game-00", [])
    ipywidgets.Box([d])
    until(lambda: "checked 12 of 30" in d._toolbar)
    assert "no finding in the 12 episodes checked so far" in text(d) and "✓ Nothing" not in text(d)
    do(d, "where", {"where": "length == 2"})
    assert "3 of 12 checked so far" in text(d)
    assert "The other 18 had not been checked yet" in body(d._session.export(tmp_path / "r.html"))
    examined.go.set()
    until(lambda: "8 of 30" in d._sections)
    assert "What is wrong · 30 episodes checked" in text(d) and "<progress" not in d._toolbar
    d.close()


def test_closing_stops_the_thread_and_the_table_is_still_there(examined):
    ipywidgets.Box([d := epviz.show(season())])
    until(examined.waits.is_set)
    thread = d._session.whole.survey._thread
    d.close()
    examined.go.set()
    thread.join(20)
    assert (thread.is_alive(), len(examined)) == (False, 13)
    assert (len(d.table), len(examined)) == (30, 30)


def test_a_debugger_that_is_dropped_stops_following(tmp_path):
    d = epviz.show(tmp_path, follow=True)
    thread = d._session.whole.survey._thread
    del d
    until(lambda: gc.collect() >= 0 and not thread.is_alive())


def test_it_waits_for_a_folder_that_is_not_there_yet(tmp_path):
    d = epviz.show(tmp_path / "run", follow=True)
    assert "Waiting for the first episode" in text(d) and "could not be shown" not in text(d)
    assert (len(d.table), repr(d)) == (0, "<epviz Debugger: no episode yet>")
    with pytest.raises(ValueError, match=r"no episode in .*run yet"):
        d.cut()
    until(lambda: "There is no file or folder" in d._toolbar)
    (tmp_path / "run").mkdir()
    epviz.save(season(3), tmp_path / "run" / "1.epv")
    until_there_are(d, 3)
    assert (ids(d), "Waiting" in d._toolbar) == (["game-00", "game-01", "game-02"], False)
    assert d.cursor == ("red", 0)
    d.close()


def test_following_keeps_the_place_and_checks_only_what_is_new(examined, tmp_path):
    examined.go.set()
    epviz.save(season(10), tmp_path / "1.epv")
    epviz.save(season(30, 10), tmp_path / "2.epv")
    d = checked(tmp_path)
    d.where = "length > 2"
    for name in ("length", "next ›", "Follow"):
        click(d, name)
    do(d, "type_where", {"where": "half typ"})
    d.episode, d.cursor = "game-23", ("blue", 2)
    d.cut()
    epviz.save(season(5, 40), tmp_path / "0.epv")
    until_there_are(d, 45)
    assert (d.episode, len(examined)) == (23, 45)
    (tmp_path / "1.epv").unlink()
    until_there_are(d, 35)
    assert (d.episode, d.cursor, len(d.chunks), len(examined)) == (13, ("blue", 2), 2, 45)
    click(d, "Run")
    assert d.where == "length > 2" and 'value="half typ"' in screen(d).sections
    assert ids(d) == d.table.sort_values("length", kind="stable")["episode_id"].tolist()[10:20]

    (tmp_path / "2.epv").unlink()
    until_there_are(d, 5)
    click(d, "Episode")
    assert (d.episode, d.cursor, len(d.chunks)) == (None, ("blue", 2), 2)
    assert episodes(d)[1] == "game-23 · no longer in the files"
    click(d, "▶")
    assert d.chunks[0].id_ == "game-41"
    thread = d._session.whole.survey._thread
    click(d, "● Following")
    until(lambda: not thread.is_alive())


def test_an_episode_that_grows_is_shown_and_checked_again(tmp_path):
    first, second = duel("one", steps=5).split([2])
    epviz.save(first, tmp_path / "1.epv")
    d = checked(tmp_path, follow=True)
    d.cursor = ("blue", 1)
    epviz.save(second, tmp_path / "2.epv")
    until(lambda: "red +1" in d._toolbar)
    assert (d.cursor, len(d.chunks)) == (("blue", 1), 2)
    pd.testing.assert_frame_equal(d.table, epviz.table(tmp_path))
    d.close()


def test_other_views_have_the_run_checked_again():
    d = checked([chunk for game in season(21) for chunk in game.split([1], len_lookback_buffer=0)])
    assert "short-lookback" not in text(d)
    d.views = {"frames": epviz.ViewRequirement("obs", shift="-3:0")}
    assert d.table["findings"].str.contains("short-lookback").all()


def test_episodes_in_memory_cannot_be_followed():
    with pytest.raises(ValueError, match="Only files can be followed"):
        epviz.show(season(2), follow=True)


def test_a_failure_of_the_thread_is_shown_and_raised(monkeypatch):
    monkeypatch.setattr(survey, "outcomes", lambda *_: 1 / 0)
    d = epviz.show(season())
    with pytest.raises(ZeroDivisionError):
        len(d.table)
    assert "Checking the run has stopped: ZeroDivisionError" in text(d)
