"""Long and crowded episodes in real JupyterLab, in a narrow window."""

import pytest
from playwright.sync_api import expect

SETUP = """\
import epviz
from benchmarks.debugger import crowd
from tests.debugger.test_scale import needles
"""
STICKING_OUT = """root => {
    const edge = root.getBoundingClientRect().right + 1;
    return [...root.querySelectorAll("button, input, select, .epviz-caption *")]
        .filter((part) => part.getBoundingClientRect().right > edge)
        .map((part) => part.outerHTML);
}"""


@pytest.fixture(scope="module")
def notebook(lab):
    opened = lab.open(SETUP, "d = epviz.show(needles())\nd", width=700, height=1600)
    yield opened
    assert opened.errors == []
    opened.close()


def test_the_overview_and_the_jumps(notebook):
    view = notebook.debugger()
    mouse, steps = view.page.mouse, view.root.locator(".epviz-steps")
    expect(view.root.locator(".epviz-legend")).to_have_text("rewardscutendingerror")
    box = view.root.locator(".epviz-strip").bounding_box()

    def at(share):
        return box["x"] + share * box["width"], box["y"] + 10

    mouse.click(*at(0.803))
    expect(steps).to_contain_text("75,000–85,000")
    expect(view.panel).to_contain_text("b is terminated here")
    mouse.down()
    mouse.move(*at(0.203), steps=8)
    mouse.up()
    notebook.wait_for("abs(d._state.view.start - 15_000) < 300", True)
    frame = view.root.locator(".epviz-window").bounding_box()
    assert frame["x"] == pytest.approx(at(0.15)[0], abs=3)

    view.page.keyboard.press("g")
    expect(view.panel).to_contain_text("b at env step 40,001, skipped")
    view.page.keyboard.press("Shift+W")
    expect(view.panel).to_contain_text("a at env step 30,001")
    view.button("finding ›").click()
    expect(view.panel).to_contain_text("a at env step 60,001")
    view.button("finding ›").click()
    expect(view.root.get_by_role("status")).to_have_text("There is no finding after the cursor.")


def test_search_and_grouping_fit_a_narrow_window(notebook):
    view = notebook.debugger()
    notebook.run("d.chunks = [crowd(1000, 30), *(crowd(2, 5) for _ in range(60))]")
    view.button("Episode").click()
    expect(view.root).to_contain_text("lanes 1–20 of 1,000")
    view.button("By module").click()
    expect(view.plot).to_contain_text("team_0 · 250 agents")
    assert view.root.evaluate(STICKING_OUT) == []
    view.root.get_by_placeholder("Find agent or module").press_sequentially("agent_99")
    expect(view.root).to_contain_text("lanes 1–11 of 11")
    view.click("agent_997", 0)
    expect(view.panel).to_contain_text("agent_997 at env step 0")
    view.root.get_by_placeholder("Find agent or module").fill("")
    view.button("By module").click()
    notebook.wait_for("d._state.view.grouped", False)
    notebook.run("d.episode = 1")
    expect(view.root.locator(".epviz-overview")).to_be_hidden()
    expect(view.button("reward ›")).to_be_hidden()
