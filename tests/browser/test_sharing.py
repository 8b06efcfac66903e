"""A report and a saved notebook in a real browser."""

import nbformat
from playwright.sync_api import expect

import epviz
from tests.debugger.runs import season
from tests.engine.support import scenario
from tests.test_sharing import nasty

SETUP = """\
import epviz
from tests.engine.support import scenario
d = epviz.show(scenario("nap"))
d
"""


def test_a_report_works_offline_with_hover_values(lab, tmp_path):
    report = epviz.show(scenario("paid_early")).export(tmp_path / "report.html")
    hostile = epviz.show(nasty()).export(tmp_path / "hostile.html")
    page, requests, errors = lab.browser.new_page(offline=True), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda line: line.type == "error" and errors.append(line.text))
    page.goto(report.as_uri())
    expect(page.locator(".finding")).to_contain_text("orphan-reward")
    cell = page.locator(".figure .textpoint", has_text="2").first.bounding_box()
    page.mouse.move(cell["x"] + cell["width"] / 2, cell["y"] + cell["height"] / 2, steps=3)
    expect(page.locator(".hovertext")).to_contain_text("sees 2")
    expect(page.locator(".hovertext")).to_contain_text("action 102")
    page.goto(hostile.as_uri())
    expect(page.locator(".figure")).to_contain_text("</script><img")
    assert page.evaluate("window.hacked") is None
    assert (requests, errors) == ([report.as_uri(), hostile.as_uri()], [])
    page.close()


def test_a_saved_notebook_shows_a_picture_without_its_kernel(lab):
    notebook = lab.open(SETUP, 'scenario("turns")')
    view, page = notebook.debugger(), notebook.page
    still = page.locator(".epviz-still img")
    expect(page.locator(".jp-OutputArea img:visible")).to_have_count(1)  # The episode's.
    before = still.get_attribute("src")
    view.click("a", 2)
    view.button("Cut").click()
    expect(still).not_to_have_attribute("src", before)
    expect(still).to_be_hidden()
    notebook.command("docmanager:save")
    saved = lab.folder / page.url.partition("?")[0].rpartition("/")[2]
    notebook.close()
    assert saved.stat().st_size < 60_000

    untrusted = nbformat.read(saved, as_version=4)
    untrusted.cells[0].source += "\n# Someone else's copy."
    nbformat.write(untrusted, lab.folder / "copy.ipynb")
    page = lab.browser.new_page()
    page.goto(f"{lab.url}/lab/workspaces/copy/tree/copy.ipynb?token={lab.token}")
    still = page.locator(".jp-OutputArea img").first
    expect(still).to_be_visible(timeout=90_000)
    assert still.evaluate("image => image.naturalWidth") > 500
    page.close()


def test_a_narrow_report_keeps_the_findings_of_its_list_in_view(lab, tmp_path):
    d = epviz.show(season(3, trial="a-name-as-long-as-an-id-of-rllibs"))
    d._session.on_run = True
    report = d.export(tmp_path / "report.html")
    page = lab.browser.new_page(viewport={"width": 600, "height": 900})
    page.goto(report.as_uri())
    findings = page.locator(".epviz-episodes th").last.bounding_box()
    assert findings["x"] + findings["width"] <= 600
    assert page.evaluate("document.documentElement.scrollWidth") <= 600
    page.close()


def test_a_reports_timeline_follows_the_width_of_the_window(lab, tmp_path):
    report = epviz.show(scenario("paid_early")).export(tmp_path / "report.html")
    page = lab.browser.new_page()
    page.goto(report.as_uri())
    figure = page.locator(".figure").first
    for width in (900, 1000, 1400):
        page.set_viewport_size({"width": width, "height": 900})
        room = figure.evaluate("figure => figure.clientWidth")
        expect(figure.locator(".main-svg").first).to_have_attribute("width", str(room))
        edges = "notes => notes.map(note => note.getBoundingClientRect().right)"
        right = max(figure.locator(".annotation").evaluate_all(edges))
        assert right <= figure.bounding_box()["x"] + room
    page.close()
