"""Finding a lost reward in real JupyterLab, the way that a user would."""

from playwright.sync_api import expect

SETUP = """\
import epviz
from tests.engine.support import scenario
d = epviz.show([scenario("no_final_observation"), scenario("paid_after_death", add="_record_step")])
d
"""


def test_pick_from_the_list_jump_and_replay(lab):
    notebook = lab.open(SETUP)
    view = notebook.debugger()
    view.button("Run").click()
    view.root.locator(".epviz-episodes tr", has_text="after-done").click()
    view.button("1 finding").click()
    view.panel.locator(".epviz-finding", has_text="after-done").click()
    notebook.wait_for("(d.episode, d.cursor)", (1, ("b", 1)))

    view.button("◀").click()
    view.tab("What if")
    view.panel.get_by_label("fragment length").fill("2")
    view.button("Replay through RLlib").click()
    expect(view.plot).to_contain_text("RLlib's chunk 2", timeout=90_000)
    expect(view.panel.locator(".epviz-finding:visible")).to_contain_text("lost-transition")
    view.tab("Rewards")
    view.panel.locator("tr[data-do]:visible", has_text="-1 ✗").click()
    expect(view.panel).to_contain_text("✗ lost")
    view.button("Undo").click()
    expect(view.plot).not_to_contain_text("RLlib's chunk")
    assert notebook.errors == []
    notebook.close()
