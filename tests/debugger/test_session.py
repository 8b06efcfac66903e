"""The session with no widget, the contract of panels, and the host's life without a page."""

import copy
import gc
import subprocess
import sys
import weakref
from dataclasses import dataclass

import ipywidgets
import pytest
from ipywidgets.widgets.widget import _instances as models
from markupsafe import Markup

import epviz
from epviz.debugger import screen as screens
from epviz.debugger.panels import PANELS
from epviz.debugger.screen import open_session, screen_of
from epviz.debugger.session import Panel
from epviz.debugger.session.commands import COMMANDS
from epviz.report import markup
from tests.debugger.support import Page, as_text, click, elements, screen
from tests.drawing.games import mission
from tests.engine.support import scenario

HOSTILE = "<img src=x onerror='alert(1)'>\"&"


def test_a_session_takes_commands_and_draws_with_no_widget_library():
    script = """
import sys, epviz
from epviz.debugger.screen import open_session, screen_of
from epviz.envs.examples import Rescue
session = open_session(epviz.record(Rescue(), seed=183))
for command in [("step", 3), ("cut",), *(("tab", panel.title) for panel in session.panels)]:
    session.do(*command)
    assert "epviz-error" not in screen_of(session).panel
print(len(session.state.chunks), {"anywidget", "ipywidgets", "comm"} & set(sys.modules))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "2 set()\n", done.stderr


def facts(session):
    """All that a command may change, two objects deep. Memos are not among it."""
    parts = session, session.state, session.diagnosis, session.state.history
    found = [
        {k: copy.copy(v) if type(v) in (list, dict) else v for k, v in vars(p).items()}
        for p in parts
    ]
    del found[0]["_memos"]
    return found, session.models.version, [chunk.get_rewards() for chunk in session.state.chunks]


@pytest.mark.parametrize("title", [panel.title for panel in PANELS])
def test_drawing_a_panel_changes_nothing(title):
    session = open_session(mission(), other=mission()[:9])
    for command in (("step", 7), ("cut",), ("tab", title), ("page", 1, 0, 1)):
        session.do(*command)
    before, first = facts(session), screen_of(session)
    assert screen_of(session) == first
    assert facts(session) == before


@dataclass(frozen=True)
class Tally:
    clicks: int = 0


def add(session, by):
    session.choose(Tally, clicks=session.choices(Tally).clicks + by)


def tally(session):
    text = f"{session.choices(Tally).clicks} at step {session.state.cursor.env_t}"
    return markup.bar(text, markup.button("more", "add", 2))


def test_a_new_panel_is_one_object_in_the_list(monkeypatch):
    monkeypatch.setattr(screens, "PANELS", (*PANELS, Panel("Tally", tally, {"add": add})))
    d = epviz.show(mission())
    d.cursor = ("scout", 4)
    click(d, "Tally")
    Page(d, "Tally").click("more", times=3)
    assert Page(d, "Tally").text == "6 at step 4 more"


def test_only_markup_is_not_escaped():
    html = markup.tag("p", HOSTILE, HOSTILE, [Markup("<i>a</i>"), None], title=HOSTILE)
    (paragraph,) = elements(html, "p")
    assert paragraph.attrib == {"class": HOSTILE, "title": HOSTILE}
    assert (paragraph.text, [child.tag for child in paragraph]) == (HOSTILE, ["i"])


@pytest.mark.parametrize("title", [panel.title for panel in PANELS])
def test_users_text_stays_text_on_the_whole_screen(title):
    def game(word):
        return epviz.MultiAgentEpisode(
            HOSTILE,
            observations=[{HOSTILE: {HOSTILE: t}} for t in range(3)],
            infos=[{HOSTILE: {HOSTILE: word}}] * 3,
            actions=[{HOSTILE: 0}] * 2,
            rewards=[{HOSTILE: float("nan")}] * 2,
            extra_model_outputs=[{HOSTILE: {HOSTILE: 1.0}}] * 2,
            agent_to_module_mapping_fn=lambda *_: HOSTILE,
            len_lookback_buffer=0,
        )

    d = epviz.show(game(HOSTILE), compare=game("other"))
    Page(d, title).act("toggle", "agents")
    shown = screen(d)
    page = shown.toolbar + shown.navigation + shown.notice + shown.tabs + shown.panel
    assert "&lt;img src=x" in page
    assert "<img src=x" not in page + shown.figure


def test_the_run_screen_checks_an_episode_that_the_views_do_not_fit():
    d = epviz.show([scenario("turns"), mission()], {"fast": {"obs": epviz.ViewRequirement()}})
    assert d.table["errors"].tolist() == [0, 0]
    click(d, "Run")
    assert "The views do not fit episode turns" in screen(d).sections


def test_a_debugger_has_two_models_from_when_it_is_shown_until_it_is_closed():
    before = len(models)
    d = epviz.show(mission())
    d.close()
    box = ipywidgets.Box([d := epviz.show(mission())])
    assert box.get_state("children") == {"children": [f"IPY_MODEL_{d.model_id}"]}
    box.children = []
    for widget in (box.layout, box, d):
        widget.close()
    assert len(models) == before
    alive = weakref.ref(d._session)
    del d, widget
    gc.collect()
    assert alive() is None


def test_the_still_picture_follows_the_findings():
    d = epviz.show(mission().split([7]))
    before = screens.still_of(d._session)
    d.views = {"frames": epviz.ViewRequirement("obs", shift="-3:0")}
    assert screens.still_of(d._session) != before


def test_only_a_move_of_the_window_keeps_the_panel(monkeypatch):
    outside = iter("abc")
    monkeypatch.setattr(screens, "PANELS", [Panel("Next", lambda _: markup.bar(next(outside)))])
    session = open_session(mission())
    texts = []
    for command in (("fit",), ("look", 0, 6), ("tab", "Next")):
        session.do(*command)
        texts.append(as_text(screen_of(session).panel))
    assert texts == ["a", "a", "b"]


def test_no_command_hides_another_of_the_same_name():
    shared, of_run, of_episode = map(set, COMMANDS)
    assert not shared & (of_run | of_episode)
    assert not (shared | of_episode) & {name for panel in PANELS for name in panel.commands}
