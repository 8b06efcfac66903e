"""The sandbox in JupyterLab, under the real mouse."""

import pytest
from playwright.sync_api import expect

CELL = """
from epviz import course
box = course.sandbox({"a": "o o o o o", "b": "o . . . o"}, cuts=[1])
box
"""


@pytest.fixture(scope="module")
def shared(lab):
    opened = lab.open(CELL)
    yield opened
    opened.close()


@pytest.fixture
def notebook(shared):
    """With a new sandbox."""
    old = shared.page.locator(".epviz-sandbox").element_handle()
    shared.run_cell(0)
    old.wait_for_element_state("hidden")
    yield shared
    assert shared.errors == []


def test_an_episode_is_written_by_clicking(notebook):
    box = notebook.page.locator(".epviz-sandbox")

    def click(name):
        box.get_by_role("button", name=name, exact=True).click()

    click("b is paid at 2")
    expect(box.get_by_label("b is paid at 2")).to_have_text("+1")
    click("Cut at 3")
    expect(box.locator("[data-cache=begin]").last).to_have_text("action 100 · reward 1")
    expect(box.locator("[data-cache=end]").nth(1)).to_have_text("action 100 · reward 1")
    click("b observes at 3")
    expect(box.locator("[data-cache=begin]").last).to_have_text("–")
    expect(box.locator(".sb-result").nth(1).locator(".sb-map")).to_have_text(["0", "S", "S", "1"])

    click("a ends at 3")
    expect(box.get_by_role("alert")).to_contain_text("env step 4: got another observation")
    click("Undo")
    expect(box.get_by_role("alert")).to_have_count(0)
    assert notebook.value("box.episode.env_t_to_agent_t['b'].data") == [0, "S", "S", 1, 2]
    assert notebook.value("[len(chunk) for chunk in box.chunks]") == [3, 1]


def test_the_keyboard_stays_on_its_button_through_an_edit(notebook):
    box, keyboard = notebook.page.locator(".epviz-sandbox"), notebook.page.keyboard
    paid = box.get_by_label("b is paid at 2")
    paid.focus()
    for text in ("+1", "+2"):
        keyboard.press("Space")
        expect(paid).to_have_text(text)
        expect(paid).to_be_focused()
    keyboard.press("Enter")
    expect(paid).to_have_text("+4")
    longer = box.get_by_role("button", name="+ step")
    longer.focus()
    keyboard.press("Space")
    expect(box.get_by_label("b is paid at 5")).to_be_visible()
    expect(longer).to_be_focused()

    undo = box.get_by_role("button", name="Undo")
    undo.focus()
    for text in ("+4", "+2", "+1", ""):
        keyboard.press("Enter")
        expect(box.get_by_label("b is paid at 5")).to_have_count(0)
        expect(paid).to_have_text(text)
    expect(undo).to_be_disabled()
    expect(undo).to_be_focused()
    cells = notebook.page.locator(".jp-Cell")
    before = cells.count()
    for key in ("Enter", "b", "x", "x"):
        keyboard.press(key)
    assert notebook.value("[len(chunk) for chunk in box.chunks]") == [1, 3]
    expect(cells).to_have_count(before)


def test_quick_clicks_count_and_the_hanging_end_stays_in_sight(notebook):
    notebook.page.set_viewport_size({"width": 900, "height": 1300})
    box = notebook.page.locator(".epviz-sandbox")
    box.get_by_role("button", name="+ step").click(click_count=3)
    notebook.wait_for("len(box.episode)", 7)
    for _ in range(12):
        box.get_by_role("button", name="+ step").click()
    expect(box.get_by_label("a ends at 19")).to_be_attached()
    frame, end = box.bounding_box(), box.locator(".sb-hanging[data-cache=end]").last.bounding_box()
    assert frame["x"] < end["x"] < end["x"] + end["width"] < frame["x"] + frame["width"]
