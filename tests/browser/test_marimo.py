"""The debugger and the sandbox in marimo's editor, which keeps widgets in shadow roots."""

import os
import socket
import subprocess
import sys
import time
from contextlib import suppress

import pytest
from playwright.sync_api import expect

from tests.browser.lab import ROOT, TIMEOUT_S, DebuggerView

APP = """\
import marimo

app = marimo.App(width="full")


@app.cell
def _():
    import epviz
    from tests.drawing.games import mission

    epviz.show(mission())
    return (epviz,)


@app.cell
def _(epviz):
    epviz.course.sandbox({"a": "o o"})
    return
"""
SETTINGS = '[runtime]\nauto_instantiate = true\n[display]\ntheme = "dark"\n'


@pytest.fixture
def address(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    (tmp_path / ".marimo.toml").write_text(SETTINGS)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    homes = dict.fromkeys(
        ("HOME", "XDG_CONFIG_HOME", "XDG_STATE_HOME", "XDG_CACHE_HOME"), str(tmp_path)
    )
    command = [sys.executable, "-m", "marimo", "edit", "app.py"]
    command += ["--headless", "--skip-update-check"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--token-password", tmp_path.name]
    server = subprocess.Popen(
        command, cwd=tmp_path, env={**os.environ, **homes, "PYTHONPATH": str(ROOT)}
    )
    try:
        deadline = time.monotonic() + TIMEOUT_S
        while server.poll() is None and time.monotonic() < deadline:
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.terminate()
        server.wait(20)


def test_the_debugger_and_the_sandbox_work(lab, address, tmp_path):
    page = lab.browser.new_page(viewport={"width": 1300, "height": 1600})
    page.set_default_timeout(TIMEOUT_S * 1000)
    page.route(lambda url: not url.startswith(address), lambda route: route.abort())
    page.goto(f"{address}/?access_token={tmp_path.name}")
    view = DebuggerView(page, page.locator(".epviz").first)
    view.settle()
    title = view.plot.locator(".annotation-text", has_text="chunk 1")
    expect(title).to_have_css("fill", "rgb(230, 232, 235)")
    view.click("carrier", 7)
    has_moved = "plot => plot.layout.shapes.some((shape) => shape.xanchor === 7)"
    page.wait_for_function(has_moved, arg=view.plot.element_handle())
    label, (x, y) = view.plot.locator(".hovertext"), view.point("carrier", 5)
    for move in range(60):  # plotly shows it on a move, and a redraw takes it away until the next.
        page.mouse.move(x + move % 2, y)
        page.wait_for_timeout(250)
        if move > 3 and label.count():
            break
    expect(label).to_contain_text("agent step 2")
    view.button("Cut").click()
    expect(view.plot).to_contain_text("chunk 2 · steps 7–14")
    for key in ("x", "d", "d", "Backspace", "ArrowRight", "ArrowRight"):
        page.keyboard.press(key)
    expect(view.panel).to_contain_text("carrier at env step 9, agent step 3, chunk 2")
    view.tab("Model input")
    view.button("+ add view").click()
    expect(view.panel.get_by_label("key")).to_be_focused()
    page.keyboard.type("rewards\n")
    expect(view.panel.locator("tr", has_text="you")).to_contain_text("rewards")

    sandbox = page.locator(".epviz-sandbox")
    sandbox.get_by_role("button", name="+ step").click()
    expect(sandbox.get_by_label("a observes at 2")).to_be_visible()
    expect(sandbox.locator(".sb-step").first).to_have_css("border-radius", "50%")

    page.reload()
    view.settle()
    view.click("scout", 3)
    expect(view.panel).to_contain_text("scout at env step 3, agent step 3, chunk 1")
    expect(page.locator(".epviz")).to_have_count(2)
    page.close()
