"""A private Jupyter on loopback, and a real Chromium that drives the notebooks in it."""

import ast
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import nbformat
from playwright.sync_api import expect, sync_playwright

ROOT = Path(__file__).resolve().parents[2]
TIMEOUT_S = 60
QUIET_CHROMIUM = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
    "--disable-quic",
]
PANEL = "window.jupyterapp?.shell.currentWidget"


def chromium_path():
    """EPVIZ_CHROMIUM, else the one on PATH, else None for Playwright's own."""
    on_path = (shutil.which(name) for name in ("chromium", "chromium-browser", "google-chrome"))
    return os.environ.get("EPVIZ_CHROMIUM") or next(filter(None, on_path), None)


def listening_port(runtime_dir):
    """The port of the server that uses this folder, or None until it takes connections.

    Jupyter logs its address, and writes it to a file, before it listens.
    """
    for path in Path(runtime_dir).glob("jpserver-*.json"):
        with suppress(ValueError, OSError):
            port = json.loads(path.read_text())["port"]
            socket.create_connection(("127.0.0.1", port), timeout=5).close()
            return port
    return None


@contextmanager
def _server(folder):
    """Start JupyterLab with all of its state in `folder`, and yield its address and token."""
    token = secrets.token_hex(16)
    env = dict(os.environ)
    for name in (
        "JUPYTER_CONFIG_DIR",
        "JUPYTER_DATA_DIR",
        "JUPYTER_RUNTIME_DIR",
        "JUPYTERLAB_SETTINGS_DIR",
        "JUPYTERLAB_WORKSPACES_DIR",
        "IPYTHONDIR",
    ):
        env[name] = str(folder / name.lower())
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), env.get("PYTHONPATH")]))
    (folder / "notebooks").mkdir()
    # Answer the question about news beforehand: its pop-up would cover the debugger.
    settings = Path(env["JUPYTERLAB_SETTINGS_DIR"], "@jupyterlab", "apputils-extension")
    settings.mkdir(parents=True)
    (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')
    command = [
        *(sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root"),
        *("--ip=127.0.0.1", "--port=0", f"--IdentityProvider.token={token}"),
        f"--ServerApp.root_dir={folder / 'notebooks'}",
        "--LabApp.expose_app_in_browser=True",
        "--JupyterNotebookApp.expose_app_in_browser=True",
        "--LabApp.news_url=None",
        "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    log = folder / "server.log"
    with log.open("w") as output:
        process = subprocess.Popen(command, env=env, stdout=output, stderr=subprocess.STDOUT)
    try:
        deadline = time.monotonic() + TIMEOUT_S
        while not (port := listening_port(env["JUPYTER_RUNTIME_DIR"])):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"JupyterLab did not start:\n{log.read_text()}")
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}", token
    finally:
        process.terminate()
        try:
            process.wait(20)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


@contextmanager
def jupyterlab(folder):
    """Yield a `Lab` that keeps its files in the empty folder `folder`."""
    expect.set_options(timeout=20_000)
    with _server(Path(folder)) as (url, token), sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium_path(), args=QUIET_CHROMIUM)
        try:
            yield Lab(browser, url, token, Path(folder) / "notebooks")
        finally:
            browser.close()


class Lab:
    def __init__(self, browser, url, token, folder):
        self.browser, self.url, self.token, self.folder = browser, url, token, folder

    def open(self, *cells, width=1400, height=1300, scale=1, app="lab", prepare=None):
        """Write a notebook of these code cells, open it in a new page and run it.

        `app` is "lab" or "notebook". `prepare` gets the page before anything is loaded.
        """
        name = f"n{secrets.token_hex(4)}"
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(c) for c in cells])
        notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
        nbformat.write(notebook, self.folder / f"{name}.ipynb")
        page = self.browser.new_page(
            viewport={"width": width, "height": height}, device_scale_factor=scale
        )
        page.set_default_timeout(TIMEOUT_S * 1000)
        opened = Notebook(page)
        if prepare is not None:
            prepare(page)
        route = f"lab/workspaces/{name}/tree" if app == "lab" else "notebooks"
        page.goto(f"{self.url}/{route}/{name}.ipynb?token={self.token}")
        opened.wait_for_kernel()
        page.evaluate("window.jupyterapp.shell.collapseLeft()")
        opened.command("notebook:run-all-cells")
        return opened


class Notebook:
    """An open notebook. `errors` and `requests` list the page's exceptions and its URLs."""

    def __init__(self, page):
        self.page, self.errors, self.requests, self.devtools = page, [], [], None
        page.on("pageerror", self._note)
        page.on("request", lambda request: self.requests.append(request.url))
        page.on("dialog", lambda dialog: dialog.accept())

    def _note(self, error):
        # Notebook 7 raises this by itself as it starts, in a notebook with no widget too.
        if not ("reading 'schema'" in error.message and "notebook_core" in error.stack):
            self.errors.append(str(error))

    def wait_for_kernel(self):
        self.page.wait_for_function(
            f"""() => {{
                const kernel = {PANEL}?.sessionContext?.session?.kernel;
                return kernel?.connectionStatus === "connected" && kernel.status === "idle"
                    && !document.querySelector("#jupyterlab-splash");
            }}"""
        )

    def command(self, name, **args):
        script = "async ([name, args]) => { await window.jupyterapp.commands.execute(name, args) }"
        self.page.evaluate(script, [name, args])

    def set_theme(self, theme):
        self.command("apputils:change-theme", theme=f"JupyterLab {theme.title()}")
        light = str(theme == "light").lower()
        self.page.wait_for_selector(f"body[data-jp-theme-light={light}]", state="attached")
        self.page.wait_for_selector("#jupyterlab-splash", state="detached")

    def throttle(self, rate):
        """Makes the page's CPU so many times slower."""
        self.devtools = self.devtools or self.page.context.new_cdp_session(self.page)
        self.devtools.send("Emulation.setCPUThrottlingRate", {"rate": rate})

    def run_cell(self, index):
        self.page.evaluate(f"({PANEL}).content.activeCellIndex = {index}")
        self.command("notebook:run-cell")

    def cells(self):
        return self.page.evaluate(f"{PANEL}.model.toJSON().cells.map(c => [c.cell_type, c.source])")

    def reload(self):
        self.command("docmanager:save")
        self.page.reload()
        self.wait_for_kernel()

    def run(self, code, expression="None"):
        """Run `code` in the kernel, and return `expression`, whose repr must be a literal."""
        reply = self.page.evaluate(
            f"""([code, value]) => {{
                const kernel = {PANEL}.sessionContext.session.kernel;
                const request = {{code, user_expressions: {{value}}, store_history: false}};
                // Chromium holds the promise only weakly, and may collect it before it answers.
                return window.reply = new Promise((resolve, reject) => {{
                    setTimeout(() => reject(new Error("The kernel did not answer.")), 120_000);
                    kernel.requestExecute(request).done.then((r) => resolve(r.content), reject);
                }});
            }}""",
            [code, f"repr({expression})"],
        )
        result = reply["user_expressions"]["value"] if reply["status"] == "ok" else reply
        if result["status"] != "ok":
            raise RuntimeError(f"{result['ename']}: {result['evalue']}")
        return ast.literal_eval(ast.literal_eval(result["data"]["text/plain"]))

    def value(self, expression):
        return self.run("", expression)

    def wait_for(self, expression, expected):
        """Wait until the kernel's `expression` equals `expected`."""
        deadline = time.monotonic() + 20
        while (actual := self.value(expression)) != expected and time.monotonic() < deadline:
            time.sleep(0.05)
        assert actual == expected, f"{expression} is {actual!r}, not {expected!r}"

    def debugger(self, index=0):
        """The notebook's `index`-th debugger, once it is drawn at the page's width."""
        failures = self.page.locator('[data-mime-type="application/vnd.jupyter.error"]')
        assert not failures.all_inner_texts()
        view = DebuggerView(self.page, self.page.locator(".epviz").nth(index))
        view.settle()
        return view

    def run_screen(self):
        """The notebook's first debugger, once its Run screen has all episodes checked."""
        view = DebuggerView(self.page, self.page.locator(".epviz").first)
        view.root.locator(".epviz-drawn .main-svg").first.wait_for()
        expect(view.root.locator("progress")).to_have_count(0, timeout=TIMEOUT_S * 1000)
        return view

    def close(self):
        self.page.evaluate(f"{PANEL}.sessionContext.shutdown()")
        self.page.close()


class DebuggerView:
    """One debugger on the page, driven with the real mouse."""

    def __init__(self, page, root):
        self.page, self.root = page, root
        self.plot = root.locator(".epviz-plot")
        self.panel = root.get_by_role("tabpanel")

    def settle(self):
        """Wait until the kernel has laid the figure out for the width that it has on the page."""
        self.page.wait_for_function(
            "plot => plot.layout?.meta.width === plot.parentElement.clientWidth",
            arg=self.plot.element_handle(),
        )

    def button(self, name):
        return self.root.get_by_role("button", name=name, exact=True)

    def tab(self, name):
        self.root.get_by_role("tab", name=name).click()

    def point(self, agent, env_t, chunk=0):
        """The page's pixel for a cell. `chunk` counts the lanes that show this agent."""
        self.plot.scroll_into_view_if_needed()
        return self.plot.evaluate(
            """(plot, [agent, t, chunk]) => {
                const {xaxis, yaxis, meta} = plot._fullLayout;
                const [, y] = meta.lanes.filter(([name]) => name === agent)[chunk];
                const box = plot.getBoundingClientRect();
                return [
                    box.left + xaxis._offset + xaxis.l2p(t), box.top + yaxis._offset + yaxis.l2p(y),
                ];
            }""",
            [agent, env_t, chunk],
        )

    def click(self, agent, env_t, chunk=0):
        self.page.mouse.click(*self.point(agent, env_t, chunk))

    def hover(self, agent, env_t, chunk=0):
        self.page.mouse.move(*self.point(agent, env_t, chunk), steps=2)

    def chart_point(self, key, x, y):
        """The page's pixel for a point of one of the Run screen's charts."""
        plot = self.root.locator(f'[data-chart="{key}"] .js-plotly-plot')
        plot.scroll_into_view_if_needed()
        return plot.evaluate(
            """(plot, [x, y]) => {
                const {xaxis, yaxis} = plot._fullLayout;
                const box = plot.getBoundingClientRect();
                return [
                    box.left + xaxis._offset + xaxis.l2p(x), box.top + yaxis._offset + yaxis.l2p(y),
                ];
            }""",
            [x, y],
        )

    def drag_chart(self, key, start, stop, y=0):
        self.page.mouse.move(*self.chart_point(key, start, y))
        self.page.mouse.down()
        self.page.mouse.move(*self.chart_point(key, stop, y), steps=4)
        self.page.mouse.up()

    def drag(self, agent, start, stop, chunk=0):
        self.page.mouse.move(*self.point(agent, start, chunk))
        self.page.mouse.down()
        self.page.mouse.move(*self.point(agent, stop, chunk), steps=4)
        self.page.mouse.up()
