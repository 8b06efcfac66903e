"""Cuts, slices and replays do what the screen says, and the verdicts keep to what they cover."""

import json

import pytest

import epviz
from epviz import ViewRequirement
from epviz.debugger.panels import findings_panel
from tests.debugger.support import Page, as_text, click, do, elements, screen
from tests.debugger.test_evidence import report_of
from tests.debugger.test_files import captured
from tests.debugger.test_model_panels import counting

STACK = {"stack": ViewRequirement("obs", shift="-3:0")}
REPLAY = {"fragment_length": "4", "lookback": "1", "num_learners": "1"}


@pytest.mark.parametrize("button", ["Cut", "Slice"])
@pytest.mark.parametrize("text", ["-3", "2.5", ""])
def test_a_bad_lookback_stays_in_its_field_and_is_not_replaced_by_the_old_one(button, text):
    d = epviz.show(counting(12))
    d.cursor, d.selection = ("a", 6), (6, 9)
    do(d, "lookback", text)
    click(d, button)
    assert "for lookback, got" in as_text(screen(d).notice)
    assert [len(chunk) for chunk in d.chunks] == [12]
    *_, field = elements(screen(d).toolbar, "input")
    assert (field.get("value"), field.get("aria-invalid")) == (text, "true")
    do(d, "lookback", "4")
    click(d, button)
    assert d.chunks[-1].env_t_started == 6 and "len_lookback_buffer=4" in d.code


def test_b_can_be_sliced_to_the_length_of_a():
    d = epviz.show(counting(5), compare=counting(12))
    d.selection = (7, 10)
    with pytest.raises(ValueError, match="no chunk of a has"):
        d.slice()
    d.selection = (0, 5)
    d.slice()
    assert d._state.lanes.stop == 5
    d.selection = (0, 5)
    with pytest.raises(ValueError, match="Nothing to slice off"):
        d.slice()


def test_a_slice_that_is_redone_after_a_refresh_keeps_its_steps(tmp_path):
    whole = counting(12)
    epviz.save([whole[:4], whole[4:8]], tmp_path / "run.epv")
    d = epviz.show(tmp_path)
    d.selection = (2, 8)
    d.slice()
    d.undo()
    epviz.save([whole[:4], whole[4:]], tmp_path / "run.epv")
    d.refresh()
    d.redo()
    assert [(chunk.env_t_started, chunk.env_t) for chunk in d.chunks] == [(2, 4), (4, 8)]


def test_a_replay_says_when_its_views_are_no_longer_those_on_show():
    d = epviz.show(counting(12), compare=counting(12))
    Page(d, "What if").act("replay", REPLAY)
    assert "A replay is drawn in b's place" in Page(d, "Diff").text
    d.views = STACK
    for title in ("Findings", "What if"):
        assert "The views have changed" in (text := Page(d, title).text) and "✓" not in text
    (page := Page(d, "What if")).act("replay", REPLAY)
    assert "short-lookback" in page.text and "have changed" not in page.text


@pytest.mark.parametrize("kind", ["capture", "compared", "replay", "plain"])
def test_the_report_and_the_panel_clear_the_same_steps(tmp_path, kind):
    source = captured(tmp_path / "run", "nap", 9, 9) if kind[0] == "c" else counting(12)
    d = epviz.show(source, compare=counting(1) if kind == "compared" else None)
    steps = "env steps 1 to 3" if kind == "plain" else f"env steps 0 to {len(d.chunks[0])}"
    if kind == "replay":
        Page(d, "What if").act("replay", REPLAY)
    d.selection = (1, 3)
    d.slice()
    assert steps in Page(d, "Findings").text
    assert f"No findings in what was seen of {steps}." in report_of(d, tmp_path)[0]


def test_a_report_has_no_close_up_of_steps_that_were_sliced_off(tmp_path):
    run = captured(tmp_path / "run")
    d = epviz.show(run, compare=run)
    d.lookback, d.selection = 0, (2, 3)
    d.slice()
    text, figures = report_of(d, tmp_path)
    assert "These are the findings of a. error lost-transition at env step 1" in text
    assert len(figures) == 1


def test_a_table_goes_to_the_page_that_is_typed():
    d = epviz.show(counting(600))
    d.cursor = ("a", 300)
    page = Page(d, "Train batch")
    command = json.loads(elements(page.html, "input")[-1].get("data-change"))
    page.act(*command, "3")
    assert page.column("env step")[0] == "24"
    page.act(*command, "51")
    assert "from 1 to 50 for the page" in as_text(screen(d).notice)


def test_a_state_that_was_not_recorded_does_not_stop_the_checks():
    views = {"state_in_0": ViewRequirement("state_out_0", shift=-1)}
    assert epviz.show(counting(8), views).findings == []
    (finding,) = epviz.show(counting(8).split([4], 0), views).findings
    assert (finding.code, finding.env_t) == ("short-lookback", 4)


def test_in_bins_a_difference_does_not_cover_a_finding():
    a = counting(2000)
    a.set_rewards(new_data={"a": float("nan")}, at_indices=9)
    d = epviz.show(a, compare=counting(2000))
    traces = {trace.get("name"): trace for trace in json.loads(screen(d).figure)["data"]}
    apart = traces["error"]["x"][0] - traces["difference"]["x"][0]
    assert d._session.layout.bin_steps and apart * d._session.layout.step_px > 13


def test_every_finding_and_every_place_of_one_can_be_reached(monkeypatch):
    monkeypatch.setattr(findings_panel, "MAX_FINDINGS", 1)
    views = {**STACK, "other": ViewRequirement("actions", shift=-2)}
    page = Page(epviz.show(counting(60).split(range(3, 60, 3), 0), views), "Findings")
    first = page.text
    page.click("next ›")
    assert ("'stack'" in first) != ("'stack'" in page.text)
    page.click("57")
    assert page.debugger.cursor == ("a", 57)
