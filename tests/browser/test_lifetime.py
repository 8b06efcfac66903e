"""A debugger through slow pages, lost messages, reloads, reruns and the end of its kernel."""

import base64
import re

import nbformat
from playwright.sync_api import expect

from tests.browser.lab import PANEL

SETUP = """\
import gc, ipywidgets, epviz
from ipywidgets.widgets.widget import _instances as models
from tests.drawing.games import mission"""
SHOW = "d = epviz.show(mission())\nd"

# The two deadlines that a slow page misses, made to be missed every time: anywidget's for a model
# to start, and the widget manager's for a model to be restored.
TOO_SLOW = """{
    const timeout = AbortSignal.timeout;
    AbortSignal.timeout = (ms) => timeout.call(AbortSignal, ms === 2000 ? 0 : ms);
    const later = window.setTimeout;
    window.setTimeout = (work, ms, ...rest) =>
        later(work, new Error().stack.includes("get_model") ? 5000 : ms, ...rest);
}"""

BUSY_UNTIL_FILE = """
import os, time
def slow_draw():
    while not os.path.exists({path!r}):
        time.sleep(0.05)
    type(d)._draw(d)
d._draw = slow_draw"""


def is_live(notebook, index=0):
    notebook.page.locator(".epviz").nth(index).scroll_into_view_if_needed()
    view = notebook.debugger(index)
    view.click("carrier", 9)
    expect(view.panel).to_contain_text("carrier at env step 9, agent step 3")


def test_two_debuggers_draw_after_a_restart_on_a_slow_page(lab):
    notebook = lab.open(SETUP, SHOW, "ipywidgets.HBox([epviz.show(mission())])", height=2000)
    notebook.debugger(1)
    old = notebook.page.locator(".epviz").first.element_handle()
    notebook.throttle(3)
    notebook.page.evaluate(f"{PANEL}.sessionContext.restartKernel()")
    notebook.wait_for_kernel()
    notebook.command("notebook:run-all-cells")
    old.wait_for_element_state("hidden")
    for index in (0, 1):
        is_live(notebook, index)

    notebook.throttle(1)
    notebook.page.add_init_script(TOO_SLOW)
    notebook.reload()
    for index in (0, 1):
        is_live(notebook, index)
    notebook.close()


def test_plotly_is_asked_for_again_and_a_stopped_kernel_is_named(lab, tmp_path):
    lose_the_first = """
from epviz.debugger.host import Host
libraries, send = [], Host.send
def lossy(self, content, buffers=None):
    libraries.extend(buffers or ())
    if not buffers or len(libraries) > 1:
        send(self, content, buffers)
Host.send = lossy"""
    notebook = lab.open(SETUP + lose_the_first, SHOW)
    is_live(notebook)
    assert notebook.value("len(libraries)") == 2

    view, status = notebook.debugger(), notebook.page.locator(".epviz-status")
    notebook.run(BUSY_UNTIL_FILE.format(path=str(tmp_path / "go")))
    view.button("›").click()
    expect(status).to_contain_text("Waiting for the kernel")
    (tmp_path / "go").touch()
    expect(view.panel).to_contain_text("carrier at env step 10")
    expect(status).to_have_text("")

    notebook.page.evaluate(f"{PANEL}.sessionContext.shutdown()")
    view.button("›").click()
    expect(status).to_contain_text("The kernel has stopped")
    assert notebook.errors == []
    notebook.page.close()


def test_models_are_freed_when_a_cell_runs_again(lab):
    notebook = lab.open(
        SETUP, SHOW, "boxed = epviz.show(mission())\nipywidgets.Box([boxed])", "boxed"
    )
    notebook.debugger()
    before = notebook.run("first = d", "len(models)")
    for cell in (1, 1, 1, 3):
        notebook.run_cell(cell)
    assert notebook.value("(len(models), first.comm, d is first)") == (before, None, False)
    for index in (0, 1):
        is_live(notebook, index)
    assert notebook.run("d.close()", "len(models)") == before - 2
    notebook.page.locator(".jp-Cell").nth(1).scroll_into_view_if_needed()
    expect(notebook.page.locator(".epviz-still").first).to_be_visible()

    notebook.run("mission, epviz.show = (lambda: None), (lambda _: first)")
    notebook.run_cell(1)
    is_live(notebook)
    assert notebook.value("first.cursor") == ("carrier", 9)
    notebook.close()


def test_the_saved_picture_is_the_present_one_after_a_reload(lab):
    notebook = lab.open(SETUP, SHOW)
    still = notebook.page.locator(".epviz-still img")

    def saved_after(code):
        before = still.get_attribute("src")
        notebook.run(code)
        expect(still).not_to_have_attribute("src", before)
        notebook.command("docmanager:save")
        name = notebook.page.url.partition("?")[0].rpartition("/")[2]
        _, picture = nbformat.read(lab.folder / name, as_version=4).cells[1].outputs
        return base64.b64decode(re.search(r'base64,([^"]+)', picture.data["text/html"])[1]).decode()

    notebook.debugger()
    assert "chunk 2 · steps 7–14" in saved_after("d.cursor = ('scout', 7); d.cut()")
    notebook.reload()
    notebook.debugger()
    notebook.wait_for("d._page_keeps_still", True)
    assert "chunk 2 · steps 7–10" in saved_after("d.selection = (3, 10); d.slice()")
    expect(still).to_be_hidden()
    notebook.close()


def test_a_narrow_page_keeps_buttons_still_and_tables_whole_and_outlives_a_second_view(lab):
    notebook = lab.open(SETUP, SHOW, "box = ipywidgets.Box()\nbox", width=900, height=1800)
    view = notebook.debugger()
    place = view.button("Undo").bounding_box()
    notebook.run("d.cursor = ('scout', 7); d.cut(); d.selection = (3, 10); d.slice()")
    expect(view.root).to_contain_text("outside")
    assert view.button("Undo").bounding_box() == place
    view.tab("Rewards")
    expect(view.panel).to_contain_text("Totals")
    tables = view.panel.locator(".epviz-scroll")
    assert tables.evaluate_all("all => all.map((t) => t.scrollWidth - t.clientWidth)") == [0, 0]

    width = notebook.value("d._state.view.width")
    notebook.run("box.layout.width = '450px'; box.children = [d]")
    notebook.wait_for("d._state.view.width < 450", True)
    notebook.run("box.children = []")
    notebook.wait_for("d._state.view.width", width)
    notebook.close()
