"""Real JupyterLab and the real mouse. Each check looks at both the page and the kernel."""

import pytest
from playwright.sync_api import expect

SETUP = """\
import numpy as np
import epviz
from pettingzoo.classic import tictactoe_v3
from tests.drawing.games import mission, solo, turns
games = epviz.record(tictactoe_v3.env(), episodes=3, seed=1)
"""
EDGES = "[(c.env_t_started, c.env_t) for c in d.chunks]"
LANES = "[[row.lane.name, row.y] for row in d._session.layout.rows]"
COUNT_LOADS = """\
from epviz.debugger import host
loads, read = [], host.get_plotlyjs
host.get_plotlyjs = lambda: loads.append(1) or read()
"""


@pytest.fixture(scope="module")
def notebook(lab):
    opened = lab.open(SETUP, "d = epviz.show(games)\nd", "other = epviz.show(mission())\nother")
    opened.debugger()
    yield opened
    opened.close()


@pytest.fixture
def show(notebook):
    """Puts a new source into the first debugger, which the kernel knows as `d`."""

    def show(source):
        notebook.run(f"source = {source}; d.chunks = source; d.lookback = 1")
        view = notebook.debugger()
        view.tab("Step")
        view.page.wait_for_function(
            "([plot, lanes]) => JSON.stringify(plot.layout.meta.lanes) === JSON.stringify(lanes)",
            arg=[view.plot.element_handle(), notebook.value(LANES)],
        )
        return view

    yield show
    assert notebook.errors == []


def test_click_select_slice_cut_concat_and_undo_on_a_pettingzoo_game(notebook, show):
    view = show("games")
    steps = notebook.value("len(games[0])")
    account = view.root.locator(".epviz-account")

    view.click("player_2", 3)
    expect(view.panel).to_contain_text("player_2 at env step 3, agent step 1, chunk 1")
    expect(view.panel).to_contain_text("(3, 3, 2) int8")
    assert notebook.value("d.cursor") == ("player_2", 3)
    view.click("player_1", 3)
    expect(view.panel).to_contain_text("waiting for the next one, which comes at env step 4")

    view.button("Cut").click()
    expect(view.plot).to_contain_text(f"chunk 2 · steps 3–{steps}")
    action = notebook.value("int(games[0].agent_episodes['player_1'].get_actions(1))")
    expect(view.plot).to_contain_text(f"hanging end: action {action}, reward 0")
    expect(view.plot).to_contain_text(f"hanging begin: action {action}, reward 0")
    expect(account).to_contain_text(f"✓ transitions {steps} = 2 + {steps - 2}")
    assert notebook.value(EDGES) == [(0, 3), (3, steps)]

    view.button("Concat").click()
    expect(view.plot).not_to_contain_text("chunk 2")
    assert notebook.value(EDGES) == [(0, steps)]

    view.drag("player_1", 4, 1)
    notebook.wait_for("d.selection", (1, 4))
    view.click("player_1", 2)  # Inside the selection, which must not swallow the click.
    expect(view.panel).to_contain_text("player_1 at env step 2")
    view.button("Slice").click()
    expect(view.plot).to_contain_text("chunk 1 · steps 1–4")
    assert notebook.value(EDGES) == [(1, 4)]

    view.tab("Code")
    expect(view.panel).to_contain_text(
        f"chunks_of(games, episode={notebook.value('games[0].id_')!r})"
    )
    code = view.panel.locator("pre:visible").inner_text()
    assert notebook.run(code, EDGES.replace("d.chunks", "chunks")) == [(1, 4)]

    view.button("Undo").click()
    view.button("Undo").click()
    expect(view.plot).to_contain_text("chunk 2")
    assert notebook.value(EDGES) == [(0, 3), (3, steps)]
    view.button("Redo").click()
    expect(view.plot).not_to_contain_text("chunk 2")
    assert notebook.value("(len(games[0]), games[0].env_t_started)") == (steps, 0)


def test_refusal_lookback_and_hover(notebook, show):
    view = show("mission()")
    view.button("Slice").click()
    expect(view.root.get_by_role("alert")).to_contain_text("Nothing is selected")
    view.hover("carrier", 5)
    expect(view.plot.locator(".hovertext")).to_contain_text("agent step 2action 0, until 9")
    view.click("carrier", 7)
    expect(view.root.get_by_role("alert")).to_have_count(0)
    view.root.locator("input[type=number]:visible").fill("4")
    view.button("Cut").click()
    expect(view.plot).to_contain_text("lookback 4")
    view.click("scout", 4, chunk=1)
    expect(view.panel).to_contain_text("Lookback: this chunk's own steps start at env step 7")
    assert notebook.value("d.lookback") == 4


def test_keys_and_play_stay_inside_the_debugger(notebook, show):
    view = show("mission()")
    view.click("scout", 5)
    for key in ("ArrowRight", "ArrowRight", "ArrowDown", "c"):
        view.page.keyboard.press(key)
    expect(view.plot).to_contain_text("lookback 2 (asked 1, extended for carrier)")
    assert notebook.value("d.cursor") == ("carrier", 7)
    view.page.keyboard.press("Control+z")
    notebook.wait_for(EDGES, [(0, 14)])
    for key in "dd":  # JupyterLab's shortcut for deleting the cell.
        view.page.keyboard.press(key)
    view.click("scout", 11)
    view.button("▶ Play").click()
    expect(view.panel).to_contain_text("scout at env step 14")
    expect(view.button("▶ Play")).to_be_visible()
    expect(view.page.locator(".jp-Cell")).to_have_count(3)
    assert notebook.value("other.cursor") == ("scout", 0)


def test_picker_filter_and_ids_as_text(notebook, show):
    view = show("[games[0], mission(('<b>x</b>', '$y$', 7))]")
    view.root.locator(".epviz-picker select").select_option(index=1)
    expect(view.plot).to_contain_text("<b>x</b>")
    expect(view.plot).to_contain_text("$y$")
    expect(view.panel).to_contain_text("<b>x</b> at env step 0")
    view.hover("<b>x</b>", 3)
    expect(view.plot.locator(".hovertext")).to_contain_text("<b>x</b> · env step 3")
    view.button("agents ▾").click()
    view.root.locator("select[multiple] option").nth(2).click()
    expect(view.plot).not_to_contain_text("<b>x</b>")
    assert notebook.value("(d.episode, d.agents)") == (1, [7])
    view.button("Show all").click()
    expect(view.plot).to_contain_text("<b>x</b>")


def test_images_folds_and_a_leaf_over_time(show):
    frame = "np.full((20, 20, 3), (200, t, 50), np.uint8)"
    view = show(f"solo(*({{'deep': {{'hp': t}}, 'rgb': {frame}}} for t in range(5)))")
    view.panel.get_by_role("button", name="over time").last.click()
    expect(view.panel).to_contain_text("obs/rgb over time")
    view.panel.locator("summary", has_text="deep").click()
    view.click("agent", 3)
    expect(view.panel).to_contain_text("agent at env step 3")
    expect(view.panel.get_by_text("hp", exact=True)).to_be_hidden()
    view.panel.locator("img").hover(position={"x": 2, "y": 10})
    expect(view.panel).to_contain_text("[1, 0] = 200, 3, 50")


def test_the_signals_menu_adds_a_row(notebook, show):
    view = show("mission()")
    view.button("signals ▾").click()
    view.root.get_by_role("checkbox", name="reward").click()
    notebook.wait_for("d.signals", ["reward"])
    expect(view.root.get_by_role("checkbox", name="reward")).to_be_checked()
    expect(
        view.plot.locator(".annotation-text").get_by_text("reward", exact=True)
    ).not_to_have_count(0)
    view.page.keyboard.press("Escape")
    expect(view.root.get_by_role("checkbox")).to_have_count(0)
    notebook.run("d.signals = None")


def test_a_long_episode_is_binned_and_zooms(notebook, show):
    view = show("turns(2, 1_000_000)")
    expect(view.plot).to_contain_text("in bins of")
    view.hover("p1", 500_000)
    view.page.keyboard.down("Control")
    view.page.mouse.wheel(0, -100)
    view.page.keyboard.up("Control")
    notebook.wait_for("d._state.view.start > 100_000", True)
    while notebook.value("d._session.layout.bin_steps"):
        start, stop = notebook.value("d._session.layout.x_range")
        view.page.wait_for_function(
            "([plot, x]) => plot.layout.xaxis.range[0] === x",
            arg=[view.plot.element_handle(), start],
        )
        view.click("p1", (start + stop) / 2)
        notebook.wait_for(f"d._session.layout.x_range[0] > {start}", True)
    expect(view.plot).to_contain_text("observation (agent step)")
    view.button("Fit").click()
    expect(view.plot).to_contain_text("in bins of")


def test_theme_resize_and_reload(lab, notebook, show):
    view = show("mission()")
    title = view.plot.locator(".annotation-text", has_text="chunk 1")
    expect(title).to_have_css("fill", "rgb(31, 35, 40)")
    notebook.set_theme("dark")
    expect(title).to_have_css("fill", "rgb(230, 232, 235)")
    view.page.set_viewport_size({"width": 1000, "height": 1300})
    notebook.wait_for("d._state.view.width < 1000", True)
    view.root.evaluate("root => root.style.display = 'none'")  # As in a tab in the background.
    notebook.run("d.cursor = ('carrier', 7); d.cut()")
    expect(view.root).to_contain_text("23 = 11 + 12")
    view.root.evaluate("root => root.style.display = ''")
    expect(view.plot).to_contain_text("chunk 2")
    notebook.run(COUNT_LOADS)

    notebook.throttle(3)
    notebook.reload()
    view = notebook.debugger()
    expect(view.plot).to_contain_text("chunk 2 · steps 7–14")
    view.click("carrier", 9, chunk=1)
    expect(view.panel).to_contain_text("carrier at env step 9, agent step 3, chunk 2")
    assert notebook.value("d.cursor") == ("carrier", 9)
    view.page.locator(".jp-Cell").last.scroll_into_view_if_needed()
    notebook.debugger(1)
    notebook.throttle(1)
    assert notebook.value("len(loads)") == 1
    assert [
        url for url in notebook.requests if not url.startswith((lab.url, "blob:", "data:"))
    ] == []


def test_no_cursor_line_is_left_behind_when_shapes_go(lab):
    notebook = lab.open(
        "import epviz\nfrom epviz.envs.examples import Rescue\n"
        "d = epviz.show(epviz.record(Rescue(), seed=183)[0].split([3, 6, 9]))\nd"
    )
    view = notebook.debugger()
    expect(view.plot).to_contain_text("chunk 4")
    view.button("Concat").click()
    expect(view.plot).not_to_contain_text("chunk 2")
    # The chunk's box, the cursor's line and its ring.
    expect(view.plot.locator(".shapelayer path")).to_have_count(3)
    notebook.close()


def test_a_capture_has_two_toolbar_rows_and_is_readable_on_any_ground(lab):
    notebook = lab.open(
        "import epviz\nfrom epviz.course.lessons import course_folder\n"
        "d = epviz.show(course_folder() / 'nim-capture')\nd.episode = 2\nd",
        width=1000,
    )
    view = notebook.debugger()
    expect(view.button("1 finding")).to_be_visible()
    boxes = [
        control.bounding_box()
        for control in view.root.locator(".epviz-bar :is(button, select)").all()
    ]
    frame = view.root.bounding_box()
    assert len({round(box["y"]) for box in boxes}) == 2
    assert max(box["x"] + box["width"] for box in boxes) <= frame["x"] + frame["width"]

    # VS Code says that its theme is dark, but gives widgets a white ground.
    notebook.set_theme("dark")
    expect(view.root).to_have_css("color", "rgb(230, 232, 235)")
    view.root.evaluate(
        """root => {
            root.parentElement.style.background = "white";
            document.body.dataset.vscodeThemeKind = "vscode-dark";
        }"""
    )
    expect(view.root).to_have_css("color", "rgb(31, 35, 40)")
    expect(view.root).to_have_css("background-color", "rgb(255, 255, 255)")
    expect(view.plot.locator(".annotation-text", has_text="true episode")).to_have_css(
        "fill", "rgb(31, 35, 40)"
    )
    notebook.close()
