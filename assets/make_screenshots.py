"""Remakes the pictures in this folder, in a real JupyterLab.

Run it from the repository's root, with the development dependencies installed:

    python -m assets.make_screenshots
"""

import tempfile
from pathlib import Path

from playwright.sync_api import expect

from epviz.drawing.figure import figure_of
from epviz.drawing.lanes import Lanes
from epviz.drawing.layout import View, lay_out
from epviz.report.svg import svg_of
from tests.browser.lab import DebuggerView, jupyterlab
from tests.engine.support import scenario

CELL = """\
import epviz
from epviz.envs.examples import Rescue

modules = Rescue.module_for
missions = epviz.record(Rescue(), episodes=8, seed=181, agent_to_module_mapping_fn=modules)
d = epviz.show(missions)
d"""

# In this mission, two agents wait at step 7, and one of them has been paid meanwhile.
CUT = "d.episode = 2; d.cursor = ('scout', 7); d.cut()"
OBSERVES_AT = 9
CAPTURE = """\
from tests.debugger.test_files import captured
d.views = None
d.chunks = captured("run")
d.cursor = ("o", 1)"""
VIEWS = """\
d.views = {
    "obs/hp": epviz.ViewRequirement(),
    "pos_stack": epviz.ViewRequirement("obs/pos", shift="-3:0"),
    "prev_rewards": epviz.ViewRequirement("rewards", shift=-1),
}"""


def shoot(view: DebuggerView, name: str) -> None:
    view.page.wait_for_timeout(500)
    box = view.root.bounding_box()
    clip = {
        "x": box["x"] - 6,
        "y": box["y"] - 2,
        "width": box["width"] + 12,
        "height": box["height"] + 4,
    }
    view.page.screenshot(path=Path(__file__).parent / f"{name}.png", clip=clip)


def draw_concepts() -> None:
    nap = scenario("nap")
    for name, chunks in (("clocks", [nap]), ("slice", [nap[1:3]]), ("cut", nap.split([2]))):
        lanes = Lanes(chunks)
        figure = figure_of(lanes, lay_out(lanes, View(lanes.start, lanes.stop, width=900)))
        (Path(__file__).parent / f"concept-{name}.svg").write_text(svg_of(figure), "utf-8")


def main() -> None:
    draw_concepts()
    with tempfile.TemporaryDirectory() as folder, jupyterlab(folder) as lab:
        notebook = lab.open(CELL, width=1400, height=1300, scale=1.5)
        view = notebook.debugger()
        notebook.run(CUT)
        expect(view.plot).to_contain_text("chunk 2")
        view.click("carrier", OBSERVES_AT, chunk=1)
        expect(view.panel).to_contain_text(f"carrier at env step {OBSERVES_AT}")
        view.page.mouse.move(0, 0)
        view.page.evaluate("document.activeElement.blur()")
        title = view.plot.locator(".annotation-text", has_text="chunk 1")
        for theme, ink in (("dark", "rgb(230, 232, 235)"), ("light", "rgb(31, 35, 40)")):
            notebook.set_theme(theme)
            expect(title).to_have_css("fill", ink)
            view.settle()
            shoot(view, f"debugger-{theme}")
        notebook.run(VIEWS)
        view.tab("Model input")
        expect(view.panel).to_contain_text("no longer holds")
        shoot(view, "model-input")
        notebook.run(CAPTURE)
        view.button("1 finding").click()
        expect(view.panel).to_contain_text("lost-transition", timeout=90_000)
        view.page.mouse.move(0, 0)
        shoot(view, "findings")
        notebook.close()


if __name__ == "__main__":
    main()
