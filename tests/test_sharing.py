"""Reports, and the pictures that a saved notebook keeps."""

import base64
import html
import json
import re
import xml.etree.ElementTree as ET
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import epviz
from epviz import cli
from epviz.debugger.screen import still_of
from epviz.envs.examples import Rescue
from tests.debugger.support import click, screen
from tests.engine.support import scenario, single

LOST = Path(__file__).parent / "data" / "rllib" / "ma_lost_reward_chunks.pkl"
NASTY = '</script><img src="x" onerror="window.hacked=1">\x00&'


def body(path):
    return path.read_text().partition("<script>")[0]


def figures(path):
    return [
        json.loads(html.unescape(text)) for text in re.findall('data-figure="(.*?)"', body(path))
    ]


def picture(markup):
    """The texts of the SVG in a still, which must be well-formed."""
    root = ET.fromstring(base64.b64decode(re.search('base64,(.*?)"', markup)[1]))
    return ["".join(text.itertext()) for text in root.iter("{http://www.w3.org/2000/svg}text")]


def nasty():
    episode = epviz.MultiAgentEpisode(NASTY)
    episode.add_env_reset(observations={NASTY: NASTY})
    episode.add_env_step({}, {NASTY: NASTY}, {NASTY: np.nan})
    return episode


def long_episode(steps=50_000):
    rewards = np.zeros(steps)
    rewards[30_000] = np.inf
    return epviz.MultiAgentEpisode.from_arrays(
        {"a": np.arange(steps + 1)}, {"a": np.zeros(steps, int)}, {"a": rewards}
    )


def export(*arguments):
    return CliRunner().invoke(cli.app, ["export", *map(str, arguments)], catch_exceptions=False)


def test_a_report_has_the_timeline_and_the_findings(tmp_path):
    result = export(LOST, "-o", tmp_path / "report.html")
    assert (result.exit_code, "1 episode checked, 1 with errors" in result.output) == (0, True)
    assert "lost-transition" in body(tmp_path / "report.html")
    (figure,) = figures(tmp_path / "report.html")
    assert {"observation", "hanging", "error"} <= {trace["name"] for trace in figure["data"]}


def test_the_worst_episodes_are_chosen_and_bad_files_are_listed(tmp_path):
    run = tmp_path / "run"
    run.mkdir()
    names = ["turns", "nap", "paid_early", "paid_after_death"]
    epviz.save([scenario(name, add="_record_step") for name in names], run / "a.epv")
    (run / "b.epv").write_bytes(b"\0")
    export(run, "-o", tmp_path / "report.html", "--episodes", 2)
    text = body(tmp_path / "report.html")
    assert re.findall("<h2>(.*?)</h2>", text) == [
        "Episode 4 of 4: paid_after_death",
        "Episode 3 of 4: paid_early",
    ]
    assert "b.epv" in text


def test_a_long_episode_gets_a_close_up_of_its_finding(tmp_path):
    epviz.show(long_episode()).export(tmp_path / "report.html")
    whole, close = figures(tmp_path / "report.html")
    assert "density" in {trace["name"] for trace in whole["data"]}
    cells = next(trace for trace in close["data"] if trace["name"] == "observation")
    assert "30001" in cells["customdata"][cells["x"].index(30_001)][2]


def test_export_overwrites_only_html_and_names_what_is_wrong(tmp_path):
    run = tmp_path / "run.epv"
    epviz.save(single([0, 1]), run)
    before = run.read_bytes()
    for arguments, problem in (
        ((run, "-o", run), "ends in .html"),
        ((run, "-o", tmp_path / "absent" / "r.html"), "no folder"),
        ((tmp_path / "nothing", "-o", tmp_path / "r.html"), "nothing"),
    ):
        result = export(*arguments)
        assert (result.exit_code, problem in result.output) == (2, True)
    assert (list(tmp_path.iterdir()), run.read_bytes()) == ([run], before)


def test_the_button_exports_what_is_shown_under_a_free_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("epviz-report.html").write_text("mine")
    d = epviz.show(scenario("nap"))
    d.cursor = ("a", 2)
    d.cut()
    click(d, "Export")
    assert Path("epviz-report.html").read_text() == "mine"
    assert "epviz-report-2.html" in screen(d).notice
    assert "hanging end: action 100, reward 3" in str(figures(Path("epviz-report-2.html")))


def test_users_text_stays_text(tmp_path):
    report = epviz.show(nasty()).export(tmp_path / "report.html")
    assert "<img" not in body(report)
    still = nasty()._repr_html_()
    assert still.count("<img") == 1
    assert any(text.startswith("</script><img") for text in picture(still))


def test_an_episode_shows_a_compact_timeline():
    texts = picture(scenario("nap")[1:3]._repr_html_())
    assert "hanging begin: action 100, reward 1" in texts
    assert texts.count("S") == 3
    assert "agent" in picture(single([0, 1])._repr_html_())
    assert epviz.MultiAgentEpisode()._repr_html_() is None


@pytest.mark.parametrize(
    "make",
    [
        lambda: epviz.record(Rescue(), seed=0)[0],
        long_episode,
        lambda: epviz.MultiAgentEpisode.from_arrays(
            *({a: np.ones(size) for a in range(500)} for size in (61, 60, 60))
        ),
    ],
)
def test_stills_are_small(make):
    episode = make()
    assert len(episode._repr_html_()) < 100_000
    d = epviz.show(episode)
    assert len(still_of(d._session)["text/html"]) < 100_000
