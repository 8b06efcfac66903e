"""The frame beside the timeline, in JupyterLab."""

from playwright.sync_api import expect

CELL = """
import epviz
from tests.films import filmed, picture
d = epviz.show(filmed(4, draw=lambda t: None if t == 2 else picture(t)))
d
"""
STEP_DRAWN = """image => {
    const context = new OffscreenCanvas(1, 1).getContext("2d");
    context.drawImage(image, 0, 0);
    return context.getImageData(0, 0, 1, 1).data[0];
}"""
WATCH = """root => {
    window.places = new Set();
    const look = () => {
        const parts = root.querySelectorAll(".epviz-timeline, .epviz-film, .epviz-tabs");
        const boxes = [...parts].map((p) => [p.offsetLeft, p.offsetWidth, p.offsetHeight]);
        window.places.add(JSON.stringify(boxes));
        requestAnimationFrame(look);
    };
    look();
}"""


def test_the_frame_follows_the_cursor_and_play_and_moves_nothing(lab):
    notebook = lab.open(CELL, width=900)
    try:
        view = notebook.debugger()
        pane, image = view.root.locator(".epviz-film"), view.root.locator(".epviz-film img")
        plot, box, root = (part.bounding_box() for part in (view.plot, pane, view.root))
        assert plot["x"] + plot["width"] <= box["x"] < plot["x"] + plot["width"] + 20
        assert box["x"] + box["width"] <= root["x"] + root["width"]
        view.root.evaluate(WATCH)

        view.click("a", 2)
        expect(pane).to_contain_text("No frame was kept for this step.")
        view.click("b", 1)
        expect(pane).to_contain_text("env step 1, as the env drew it")
        assert image.evaluate(STEP_DRAWN) == 1
        view.root.locator(".epviz-play").click()
        expect(pane).to_contain_text("env step 4, as the env drew it")
        assert image.evaluate(STEP_DRAWN) == 4
        assert notebook.page.evaluate("window.places.size") == 1

        for name, is_large in (("Make the frame larger", True), ("Make the frame smaller", False)):
            view.button(name).click()
            expect(view.button(name)).to_have_count(0)
            view.settle()
            now, timeline = image.bounding_box(), view.plot.bounding_box()
            assert (now["width"] > 2 * box["width"]) == is_large
            assert (now["y"] + now["height"] < timeline["y"]) == is_large
        assert not notebook.errors
    finally:
        notebook.close()
