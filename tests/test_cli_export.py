"""Views in a report."""

import json

import pytest

import epviz
from epviz.report import page
from epviz.sources import episodes_of
from tests.debugger.runs import season
from tests.engine.support import single
from tests.test_sharing import body, export

VIEWS = {"frames": epviz.ViewRequirement("obs", shift="-3:0")}


@pytest.fixture
def run(tmp_path):
    epviz.save(single(list(range(9))).split([5]), tmp_path / "run.epv")
    return tmp_path / "run.epv"


def test_the_command_takes_views(run, tmp_path):
    report, views = tmp_path / "report.html", tmp_path / "views.json"
    assert "0 with errors" in export(run, "-o", report).output
    views.write_text(json.dumps({key: view.to_dict() for key, view in VIEWS.items()}))
    result = export(run, "-o", report, "--views", views)
    assert (result.exit_code, "1 with errors" in result.output) == (0, True)
    assert "len_lookback_buffer=3" in body(report)


def test_the_function_and_the_debugger_take_views(run, tmp_path):
    report = tmp_path / "report.html"
    page.export(episodes_of(run), report, 1, views=VIEWS, progress=False)
    assert "len_lookback_buffer=3" in body(report)
    shown = epviz.show(run, views=VIEWS).export(tmp_path / "shown.html")
    assert "len_lookback_buffer=3" in body(shown)


@pytest.mark.parametrize(
    ("content", "says", "written"),
    [
        ("{", "it is not JSON", False),
        ('{"last": {"data_col": "vf", "shift": -1}}', "The views do not fit episode", True),
    ],
)
def test_bad_views_exit_with_2(run, tmp_path, content, says, written):
    (tmp_path / "views.json").write_text(content)
    result = export(run, "-o", tmp_path / "report.html", "--views", tmp_path / "views.json")
    assert (result.exit_code, says in result.stderr) == (2, True)
    assert (tmp_path / "report.html").exists() == written


def test_a_run_with_no_findings_has_none_with_the_most(tmp_path):
    epviz.save(season(5), tmp_path / "run.epv")
    result = export(tmp_path / "run.epv", "-o", tmp_path / "report.html", "--episodes", 2)
    assert result.output.endswith("0 with errors. The first 2 are shown.\n")
