"""The Model input and Train batch panels in real JupyterLab."""

import pytest
from playwright.sync_api import expect

SETUP = """\
import epviz
from epviz import ViewRequirement
from epviz.envs.examples import Rescue
(episode,) = epviz.record(Rescue(), seed=183, agent_to_module_mapping_fn=Rescue.module_for)
views = {"obs/hp": ViewRequirement(), "prev_actions": ViewRequirement("actions", shift=-1)}
d = epviz.show(episode.split([7]), views)
d
"""
SOURCES = "plot => plot.layout.shapes.filter(shape => shape.name === 'source').length"


@pytest.fixture(scope="module")
def notebook(lab):
    opened = lab.open(SETUP)
    yield opened
    assert opened.errors == []
    opened.close()


def test_a_view_is_added_and_compared_with_rllib(notebook):
    view = notebook.debugger()
    view.tab("Model input")
    view.click("carrier", 9, chunk=1)
    expect(view.panel).to_contain_text("carrier at env step 9, agent step 3, chunk 2")

    key = view.panel.get_by_label("key")
    for name in ("obs/hp", "prev_actions"):
        view.panel.locator("tr", has_text=name).get_by_role("button", name="edit").click()
        expect(key).to_have_value(name)
        expect(key).to_be_focused()
    view.button("+ add view").click()
    expect(key).to_have_value("")
    expect(key).to_be_focused()
    view.panel.get_by_label("key").fill("pos_stack")
    view.panel.get_by_label("source").press_sequentially("obs/pos")
    view.panel.get_by_label("shift").fill("-3:1")
    view.button("Save").click()
    expect(view.panel).to_contain_text("future")
    view.panel.get_by_label("shift").fill("-3:0")
    view.page.keyboard.press("Enter")
    expect(view.panel).to_contain_text("A lookback of 7 would keep them.")
    expect(view.panel.locator("td .epviz-missing")).to_have_count(2)
    view.page.wait_for_function(f"plot => ({SOURCES})(plot) === 4", arg=view.plot.element_handle())
    assert notebook.value("(d.views['pos_stack'].shift, list(views))") == (
        "-3:0",
        ["obs/hp", "prev_actions"],
    )

    view.click("scout", 3)
    notebook.run("d.views = {**views, 'stack': ViewRequirement('obs/pos', shift='-2:0')}")
    view.panel.get_by_label("compare").select_option(label="beside RLlib's AgentCollector")
    older, previous = notebook.value("[int(a) for a in episode.get_actions([1, 2])['scout']]")
    assert older != previous
    stale = view.panel.locator("tr", has_text="prev_actions")
    expect(stale.locator(".epviz-differs")).to_have_text(f"≠ {older}", timeout=90_000)
    expect(stale.locator(".epviz-recorded")).to_have_text(str(previous))


def test_the_batch_is_padded_and_a_row_moves_the_cursor(notebook):
    view = notebook.debugger()
    view.tab("Train batch")
    view.panel.get_by_label("module").focus()
    view.panel.get_by_label("module").select_option(label="slow")
    expect(view.panel.locator("table:visible")).to_contain_text("carrier")
    expect(view.panel.get_by_label("module")).to_be_focused()
    view.panel.get_by_label("max_seq_len").fill("4")
    view.page.keyboard.press("Enter")
    expect(view.panel).to_contain_text("loss_mask")
    expect(view.panel.locator(".epviz-padded").first).to_contain_text("padding")
    view.panel.locator("tr[data-do]", has_text="medic").first.click()
    notebook.wait_for("d.cursor", ("medic", 3))
    expect(view.panel.locator(".epviz-here")).to_contain_text("medic")
    view.button("observations").click()
    expect(view.panel).not_to_contain_text("loss_mask")


def test_a_cell_opens_without_moving_the_cursor(notebook):
    view = notebook.debugger()
    view.tab("Train batch")
    cursor = notebook.value("d.cursor")
    view.button("array(8, 8, 3)").last.click()
    expect(view.panel.locator(".epviz-opened img")).to_be_visible()
    assert notebook.value("d.cursor") == cursor
    view.button("close").click()
    expect(view.panel.locator(".epviz-opened")).to_have_count(0)
