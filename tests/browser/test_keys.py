"""Keys, focus and forms: what is typed in a debugger stays in it."""

import pytest
from playwright.sync_api import expect

SETUP = """\
import epviz
from epviz.envs.examples import Rescue
modules = {"agent_to_module_mapping_fn": Rescue.module_for}
missions = epviz.record(Rescue(), episodes=3, seed=183, **modules)
views = {"obs/hp": epviz.ViewRequirement(), "obs/pos": epviz.ViewRequirement()}
runs = 0"""
# In the notebook these cut, delete, add, move, merge or retype cells, or restart the kernel.
HARMFUL = [*"xddabmyvz00ii1", "Shift+M", "Control+Shift+ArrowUp", "Control+Backspace", "Alt+Enter"]


@pytest.fixture(scope="module", params=["lab", "notebook"])
def notebook(lab, request):
    cells = SETUP, "d = epviz.show(missions, views)\nruns += 1\nd", "# The last cell."
    opened = lab.open(*cells, app=request.param)
    opened.debugger()
    yield opened
    assert opened.errors == []
    opened.close()


@pytest.fixture
def view(notebook):
    before = notebook.cells()
    notebook.run("d.chunks = missions; d.views = views")
    yield notebook.debugger()
    assert notebook.cells() == before
    expect(notebook.page.locator(".jp-Dialog")).to_have_count(0)


def test_keys_work_from_any_control_and_none_edits_the_notebook(notebook, view):
    keyboard = view.page.keyboard
    view.click("scout", 5)
    keyboard.press("C")
    expect(view.plot).to_contain_text("chunk 2")
    for redo in ("r", "R", "Shift+R", "Control+Shift+Z"):
        view.button("Undo").click()  # Which disables that button.
        expect(view.plot).not_to_contain_text("chunk 2")
        keyboard.press(redo)
        expect(view.plot).to_contain_text("chunk 2")
    controls = [
        view.button("Fit"),
        view.root.get_by_role("tab").first,
        view.panel.locator("h4").first,
    ]
    for env_t, control in enumerate(controls, 6):
        control.click(force=True)
        for key in (*HARMFUL, "ArrowRight"):
            keyboard.press(key)
        notebook.wait_for("d.cursor", ("scout", env_t))


def test_fields_and_lists_keep_their_own_keys(notebook, view):
    keyboard = view.page.keyboard
    view.root.get_by_label("episode", exact=True).focus()
    for key in ("ArrowDown", "ArrowDown", "x", "d", "d"):
        keyboard.press(key)
    notebook.wait_for("d.episode", 2)
    lookback = view.root.get_by_label("lookback")
    lookback.fill("")
    for key in ("1", "0", "ArrowUp", "Enter"):
        keyboard.press(key)
    notebook.wait_for("d.lookback", 11)
    lookback.fill("-4")
    keyboard.press("Tab")
    expect(view.root.get_by_role("alert")).to_contain_text("from 0 on for lookback, got '-4'")
    expect(lookback).to_have_value("-4")
    expect(lookback).to_have_attribute("aria-invalid", "true")
    expect(view.button("Undo")).to_be_focused()
    notebook.wait_for("d.lookback", 11)


def test_the_agent_filter_closes_on_escape_and_on_a_click_elsewhere(view):
    menu = view.root.locator(".epviz-popover")
    for close in (lambda: view.page.keyboard.press("Escape"), view.panel.locator("h4").last.click):
        view.button("agents ▾").click()
        expect(menu).to_be_visible()
        close()
        expect(menu).to_have_count(0)


def test_the_view_form_keeps_its_text_and_its_module(notebook, view):
    view.tab("Model input")
    view.panel.locator("tr", has_text="obs/hp").get_by_role("button", name="edit").click()
    view.panel.get_by_label("shift").fill("-2:0")
    view.click("medic", 0)  # Another module's agent, which has no input there.
    expect(view.panel).to_contain_text("medic has not observed yet")
    view.tab("Step")
    view.tab("Model input")
    expect(view.panel).to_contain_text("The view obs/hp of module fast")
    expect(view.panel.get_by_label("shift")).to_have_value("-2:0")
    view.button("Remove").click()
    expect(view.panel.locator("form")).to_have_count(0)
    assert notebook.value("list(d.views)") == ["obs/hp", "obs/pos"]
    assert notebook.run("d.cursor = ('scout', 0)", "list(d.views)") == ["obs/pos"]


def test_saving_and_running_work_as_usual(notebook, view):
    view.click("scout", 1)
    with view.page.expect_request(
        lambda request: request.method == "PUT" and ".ipynb" in request.url
    ):
        view.page.keyboard.press("Control+s")
    view.page.keyboard.press("Shift+Enter")
    notebook.wait_for("runs", 2)
