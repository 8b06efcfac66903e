"""From the Run screen to a lost reward with the mouse alone, and following a run as it grows."""

import re

import pytest
from playwright.sync_api import expect

import epviz
from epviz.course.lessons import course_folder
from tests.browser.lab import PANEL
from tests.browser.test_scale import STICKING_OUT
from tests.debugger.runs import season

NIM = course_folder() / "nim-capture"


@pytest.fixture(scope="module")
def notebook(lab):
    opened = lab.open(f"import epviz\nd = epviz.show({str(NIM)!r})\nd", width=900, height=1600)
    yield opened
    assert opened.errors == []
    opened.close()


def test_one_click_goes_from_a_finding_to_the_lost_reward(notebook):
    view = notebook.run_screen()
    lost = [finding for finding in epviz.check(NIM) if finding.code == "lost-transition"]
    group = view.root.locator(".epviz-headline", has_text="lost-transition")
    expect(group.locator("td").nth(2)).to_have_text(f"-{len(lost)}")
    assert view.root.evaluate(STICKING_OUT) == []
    group.get_by_role("button", name="show").click()
    expect(view.panel.locator(".epviz-finding").first).to_contain_text(lost[0].message)
    place = lost[0].episode_id, (lost[0].agent_id, lost[0].env_t)
    notebook.wait_for("(d.chunks[0].id_, d.cursor)", place)
    view.settle()
    assert view.root.evaluate(STICKING_OUT) == []
    for box, least in ((".epviz-picker select", 350), (".epviz-find input", 200)):
        assert view.root.locator(box).bounding_box()["width"] > least
    view.tab("Rewards")
    view.panel.locator("tr[data-do]:visible", has_text="-1 ✗").click()
    expect(view.panel).to_contain_text("✗ lost")

    view.button("Run").click()
    group.get_by_title("List only these").click()
    rows = view.root.locator(".epviz-episodes tr[data-do]")
    expect(rows).to_have_count(len(lost))
    rows.last.click()
    notebook.wait_for("d.chunks[0].id_", lost[-1].episode_id)
    expect(view.root.locator(".epviz-account")).to_contain_text("RLlib lost 1 transition")
    view.button("Run").click()
    view.button("lost-transition ✕").click()


def test_a_drag_filters_and_a_click_on_a_chart_opens_an_episode(notebook):
    view = notebook.run_screen()
    view.drag_chart("0 total_reward", 2, 5)
    expect(view.root.get_by_label("where")).to_have_value("2 <= number <= 5")
    expect(view.root.locator(".epviz-episodes tr[data-do]")).to_have_count(4)
    view.page.mouse.move(*view.chart_point("0 total_reward", 3, 0), steps=3)
    expect(view.root.locator(".hoverlayer").first).to_contain_text("blue: -1 (n = 1)")
    view.root.get_by_label("add a chart").select_option(label="lost_reward")
    view.page.mouse.click(*view.chart_point("0 lost_reward", 3, -0.9))
    expect(view.root.locator(".epviz-account")).to_contain_text("reward -1 of blue")
    expect(view.root.locator(".epviz-picker")).to_contain_text("2 of 4 listed")


def test_following_fills_in_around_what_is_being_typed(notebook, tmp_path):
    epviz.save(season(25), tmp_path / "1.epv")
    notebook.run(f"d.chunks = {str(tmp_path)!r}")
    view = notebook.run_screen()
    view.button("Follow").click()
    expect(view.button("● Following")).to_be_visible()
    box = view.root.get_by_label("where")
    box.press_sequentially("iteration >")
    epviz.save(season(10, 25), tmp_path / "2.epv")
    expect(view.root.locator(".epviz-about")).to_contain_text("iterations 0 to 6")
    expect(view.root.locator(".xtick").nth(1)).to_have_text("6")
    view.page.keyboard.press("Enter")
    expect(view.root.get_by_role("alert")).to_contain_text("Cannot read 'iteration >'")
    view.page.keyboard.type(" 5\n")
    expect(view.root.locator(".epviz-count")).to_have_text("5 of 35")
    still = view.page.locator(".epviz-still")
    expect(still).to_contain_text("35 episodes")
    expect(still).to_be_hidden()
    notebook.reload()
    expect(notebook.run_screen().root.get_by_label("where")).to_have_value("iteration > 5")


def test_a_report_draws_its_charts_offline(lab, tmp_path):
    page, errors = lab.browser.new_page(offline=True), []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda line: line.type == "error" and errors.append(line.text))
    page.goto(epviz.show(NIM).export(tmp_path / "report.html").as_uri())
    expect(page.locator(".epviz-wrong")).to_contain_text("lost-transition")
    expect(page.locator(".epviz-chart").first.locator(".js-line").last).to_be_visible()
    assert errors == []
    page.close()


SLOW_LISTING = """\
import os, time, epviz
from epviz.io.loader import Pass

def slowly(self, number, members, add=Pass._add_file):
    while number == 3 and not os.path.exists("go on"):
        time.sleep(0.02)
    add(self, number, members)

Pass._add_file = slowly"""


def test_a_bar_shows_while_the_files_are_listed(lab):
    (lab.folder / "slow").mkdir()
    for part in range(6):
        epviz.save(season(5, 20 + 5 * part), lab.folder / "slow" / f"{part}.epv")
    notebook = lab.open(SLOW_LISTING, "")
    notebook.page.evaluate(  # It must not wait for the cell to end.
        f"""() => {{
            {PANEL}.model.cells.get(1).sharedModel.setSource('epviz.show("slow")');
            ({PANEL}).content.activeCellIndex = 1;
            window.jupyterapp.commands.execute("notebook:run-cell");
        }}"""
    )
    line = notebook.page.locator(".jp-OutputArea-output", has_text="Listing the episodes in slow")
    expect(line).to_contain_text(re.compile(r"… [345]\d%"))
    assert 0.3 <= float(line.locator("progress").get_attribute("value")) < 0.6
    (lab.folder / "go on").touch()
    expect(notebook.run_screen().root).to_contain_text("30 episodes")
    expect(line).to_have_count(0)
    notebook.close()
