"""The tour's game of connect four, played with the mouse."""

import nbformat
from playwright.sync_api import expect

from tests.browser.lab import ROOT

TOUR = nbformat.read(ROOT / "notebooks" / "demo.ipynb", as_version=4)
GAME = next(cell.source for cell in TOUR.cells if cell.cell_type == "code")
ENDLESS = """\
import gymnasium

swing = epviz.debug(gymnasium.make("Pendulum-v1", max_episode_steps=10**9), seed=0)
swing"""
RED = "[int(a) for a in game.chunks[0].agent_episodes['player_0'].get_actions()]"


def test_play_hit_a_breakpoint_rewind_and_branch(lab):
    notebook = lab.open(GAME, ENDLESS, height=2400)
    view = notebook.debugger()
    status, board = (
        view.root.locator(".epviz-live-status"),
        view.root.locator(".epviz-frame-part img"),
    )
    expect(status).to_contain_text("env step 0 · player_0 to act")
    empty = board.get_attribute("src")

    # Each click is a move, and the opponent answers.
    for column, env_t in ((0, 2), (6, 4)):
        view.button(str(column)).click()
        expect(status).to_contain_text(f"env step {env_t} · player_0 to act")
    assert notebook.value(RED) == [0, 6]
    expect(board).not_to_have_attribute("src", empty)
    expect(view.plot.locator(".shape-label-text")).to_have_text(["you", "you"])

    box = view.root.get_by_role("textbox", name="breakpoint")
    box.fill("reward < 0")
    box.press("Enter")
    expect(view.button("Remove reward < 0")).to_be_visible()
    expect(box).to_have_value("")
    view.button("▶▶ Run").click()
    expect(status).to_contain_text("matches reward < 0")
    assert notebook.value("game.cursor == (game.stopped.agent, game.stopped.env_t)")

    view.root.press("Home")
    expect(view.panel).to_contain_text("at env step 0")
    view.click("player_0", 2)
    expect(view.panel).to_contain_text("player_0 at env step 2")
    view.button("Rewind to cursor").click()
    expect(view.plot).to_contain_text("old line")
    view.button("3").click()
    expect(status).to_contain_text("env step 4 · player_0 to act")
    assert notebook.value(RED) == [0, 3]
    view.tab("Diff")
    expect(view.panel.locator("tr").nth(1).locator("td")).to_have_text(
        ["2", "player_0", "actions", "3", "6"]
    )

    # A typed action is played, and an endless run goes on by itself until it is paused.
    view = notebook.debugger(1)
    status, field = view.root.locator(".epviz-live-status"), view.root.get_by_label("action")
    field.fill("1.5")
    field.press("Enter")
    expect(status).to_contain_text("env step 1 ·")
    assert notebook.value("swing.chunks[0].get_actions(0).tolist()") == [1.5]
    view.button("▶▶ Run").click()
    expect(status).to_contain_text("Running")
    for _ in range(2):
        expect(status).not_to_have_text(status.inner_text())
    view.button("❚❚ Pause").click()
    expect(status).to_contain_text("Paused")
    env_t = notebook.value("swing.env_t")
    expect(status).to_contain_text(f"env step {env_t:,} ·")
    view.page.keyboard.press(".")
    expect(status).to_contain_text(f"env step {env_t + 1:,} ·")
    assert notebook.errors == []
    notebook.close()
