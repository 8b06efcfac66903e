"""Which frame the debugger and a report show, and how."""

import base64
import io
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from epviz.debugger.html.frame_pane import frame_pane
from epviz.debugger.screen import open_session, screen_of
from epviz.debugger.session.viewport import Cursor
from epviz.engine.chunks import add_frame, without_frames
from epviz.engine.film import Frame
from epviz.report import frame_html as shown
from epviz.report.frame_html import frame_html
from tests.films import filmed, picture


def pictures(html):
    found = re.findall(r'class="epviz-drawn-picture[^>]*;base64,([^"]+)"', html)
    return [np.array(Image.open(io.BytesIO(base64.b64decode(data)))) for data in found]


def pane_at(session, env_t, chunk=0):
    session.state.cursor = Cursor(session.state.lanes.by_chunk[chunk]["a"], env_t)
    return screen_of(session).frame


def test_the_frame_follows_the_cursor_through_edits():
    session = open_session(filmed(draw=lambda t: None if t == 4 else picture(t)))
    pane = pane_at(session, 3)
    assert "env step 3, as the env drew it" in pane
    np.testing.assert_array_equal(pictures(pane), [picture(3)])
    session.do("cut")
    np.testing.assert_array_equal(pictures(pane_at(session, 5, chunk=1)), [picture(5)])
    pane = pane_at(session, 4, chunk=1)
    assert "No frame was kept for this step." in pane
    assert "as the env drew it" not in pane


def test_a_compared_episode_shows_its_own_frames():
    session = open_session(filmed(), other=filmed(draw=lambda t: picture(t, 200), id_="other"))
    for chunk, name, shade in ((0, "a", 0), (1, "b", 200)):
        pane = pane_at(session, 2, chunk)
        assert f"{name}, env step 2" in pane
        np.testing.assert_array_equal(pictures(pane), [picture(2, shade)])
    session = open_session(filmed(), other=without_frames(filmed()))
    assert "No frame" in pane_at(session, 2, chunk=1)


def test_rllibs_chunks_show_the_frames_of_the_true_episode():
    session = open_session(Path(__file__).parents[1] / "data" / "version-2-frames")
    session.do("show_episode")
    lane = session.state.lanes.every[-1]
    assert not session.state.lanes.is_own(lane)
    session.state.cursor = Cursor(lane, 3)
    assert pictures(frame_pane(session))[0][0, 0, 0] == 3


def test_with_no_frames_there_is_no_pane_but_for_a_reason():
    session = open_session(without_frames(filmed()))
    assert frame_pane(session) == ""
    session.no_frames = "Set <render_mode>."
    assert "Set &lt;render_mode&gt;." in frame_pane(session)


def test_a_files_bytes_never_reach_the_page():
    episode, good = filmed(), Frame.of_pixels(picture(1)).packed()
    add_frame(episode, 1, Frame(8, 6, good + b"<script>alert(1)</script>"))
    add_frame(episode, 2, Frame(8, 6, b"<svg><script>alert(1)</script></svg>"))
    session = open_session(episode)
    (sent,) = re.findall('base64,([^"]+)', pane_at(session, 1))
    assert b"script" not in base64.b64decode(sent)
    assert "picture is damaged" in (pane := pane_at(session, 2))
    assert "<img" not in pane


def test_large_frames_are_shrunk_and_cut():
    noise = np.random.default_rng(0).integers(0, 256, (600, 900, 3), np.uint8)
    html = frame_html(Frame.of_pixels(noise), 300)
    assert pictures(html)[0].shape == (200, 300, 3)
    assert len(html) < 60_000
    for text in ("x" * 10**6, "x\n" * 10**5, "\x1b[31mx\x1b[32my" * 50 + "\n"):
        html = frame_html(Frame.of_text(text * (1 if len(text) > 999 else 999)), 300)
        assert len(html) < 400_000
        assert html.endswith("…</pre>")


@pytest.mark.parametrize(
    ("text", "html"),
    [
        ("<b> & co\r\n\tx", "&lt;b&gt; &amp; co\n        x"),
        ("\x1b[2J\x1b[H\x1bc\x1b[?25lS\x07\x1b(BF\x1b[", "SF"),
        ("\x1b]8;;javascript:alert(1)\x1b\\go\x1b]8;;\x1b\\\x1b]0;title\x07", "go"),
        ("a\x1b[1mb\nc\x1b[0md", "a<span bold>b</span>\n<span bold>c</span>d"),
        ("\x1b[38;2;1;2;3mx", "<span #010203>x</span>"),
        ("\x1b[38;5;999;48;2mx\x1b[m", "<span #eeeeee>x</span>"),
        ("\n[red]x[/red]", "\n[red]x[/red]"),
    ],
)
def test_text_keeps_its_colours_and_loses_other_codes(text, html):
    inner = re.fullmatch("<pre[^>]*>\n(.*)</pre>", frame_html(Frame.of_text(text), 1), re.S)[1]
    assert re.sub(r'style="[\w-]+: ([#\w]+)[^"]*"', r"\1", inner) == html


def test_a_report_has_the_frames_around_each_finding(tmp_path, monkeypatch):
    session = open_session(filmed(rewards={3: np.nan}))
    page = session.export(tmp_path / "a.html").read_text()
    (finding,) = session.diagnosis.findings
    around = range(finding.env_t - 1, finding.env_t + 2)
    np.testing.assert_array_equal(pictures(page), list(map(picture, around)))
    assert not pictures(open_session(filmed()).export(tmp_path / "a.html").read_text())
    monkeypatch.setattr(shown, "REPORT_BYTES", 100)
    page = session.export(tmp_path / "a.html").read_text()
    assert not pictures(page)
    assert "Its frames are left out" in page
