"""Finding the few episodes of a run that have frames."""

import numpy as np
import pandas as pd
import pytest

import epviz
from epviz.engine.chunks import without_frames
from epviz.sources import episodes_of
from epviz.tables import tabling
from epviz.tables.table_files import write_table
from tests.debugger.support import click, screen
from tests.debugger.test_frame_pane import pictures
from tests.films import filmed, picture


@pytest.fixture(scope="module")
def run():
    """All have the same finding, and only the last but one has frames."""
    episodes = [filmed(4, id_=f"e{at}", rewards={2: np.nan}) for at in range(21)]
    return [one if one.id_ == "e19" else without_frames(one) for one in episodes]


def test_a_table_counts_frames_only_if_there_are_any(run, tmp_path, monkeypatch):
    assert "frames" not in epviz.table(run[:2])
    assert epviz.table(run[19].split([2])).frames.tolist() == [5]
    monkeypatch.setattr(tabling, "ROWS_AT_ONCE", 2)
    monkeypatch.setattr(tabling, "BATCH_CELLS", 1)
    epviz.save(run[16:], tmp_path / "a.epv")
    rows = tabling.TableRows("episode")
    write_table(tmp_path / "a.csv", rows.schema, rows.batches(episodes_of(tmp_path / "a.epv")))
    assert pd.read_csv(tmp_path / "a.csv").frames.tolist() == [0, 0, 0, 5, 0]


def test_the_run_screen_leads_to_them(run):
    d = epviz.show(run)
    d.where = "frames == 0"
    assert len(d.table) == 20
    d.where = "frames > 0"
    assert d.table.episode_id.tolist() == ["e19"]
    click(d, "with frames")
    assert d.episode == 19
    np.testing.assert_array_equal(pictures(screen(d).frame), [picture(d.cursor[1])])


def test_a_report_adds_one_that_shows_a_finding(run, tmp_path):
    d = epviz.show(run)
    assert len(d.table) == 21
    page = d.export(tmp_path / "a.html").read_text()
    assert "are shown, and 1 more with frames of a finding." in page
    assert len(pictures(page)) == 3
