"""The `epviz` command, and the notebook that it opens."""

import json
import os
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from typer.testing import CliRunner

import epviz
from epviz import cli
from epviz.envs.examples import TicTacToe

DEMO = Path(__file__).parents[1] / "notebooks" / "demo.ipynb"


@pytest.fixture
def demo(tmp_path, monkeypatch):
    """Runs `epviz demo` in an empty folder, and gives JupyterLab's arguments in its place."""
    monkeypatch.chdir(tmp_path)
    launched = []
    monkeypatch.setattr(os, "execve", lambda program, command, env: launched.append(command[3:]))

    def run(*arguments):
        result = CliRunner().invoke(cli.app, ["demo", *arguments], catch_exceptions=False)
        return result, launched.pop() if launched else None

    return run


@pytest.fixture
def own_jupyter(tmp_path, monkeypatch):
    """Keeps the developer's Jupyter settings and kernels out of a test."""
    for name in ("CONFIG", "DATA", "RUNTIME"):
        monkeypatch.setenv(f"JUPYTER_{name}_DIR", str(tmp_path / name.lower()))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))


def test_demo_reuses_an_untouched_copy(demo, tmp_path):
    opened = [demo()[1][0] for _ in range(2)]
    assert opened == [str(tmp_path / "epviz-demo.ipynb")] * 2
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [DEMO.read_bytes()]


def test_demo_overwrites_nothing(demo, tmp_path):
    (tmp_path / "epviz-demo.ipynb").write_text("my work")
    (tmp_path / "epviz-demo-2.ipynb").mkdir()
    (tmp_path / "epviz-demo-3.ipynb").symlink_to(tmp_path / "elsewhere")
    _, arguments = demo()
    assert arguments[0] == str(tmp_path / "epviz-demo-4.ipynb")
    assert (tmp_path / "epviz-demo.ipynb").read_text() == "my work"
    assert not (tmp_path / "elsewhere").exists()


def test_demo_falls_back_to_a_temporary_folder(demo, tmp_path, monkeypatch):
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    (tmp_path / "gone").rmdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    result, arguments = demo()
    assert "temporary folder" in result.output
    assert Path(arguments[0]).read_bytes() == DEMO.read_bytes()


def test_demo_names_a_folder_that_it_cannot_write(demo, tmp_path):
    (tmp_path / "[b]file").touch()
    result, arguments = demo("--dir", "[b]file/inside")
    assert (result.exit_code, arguments) == (1, None)
    assert "Cannot write the notebook to [b]file/inside" in result.output


def test_the_users_options_replace_ours(demo):
    ours = demo()[1]
    theirs = demo("--", "--LabApp.extension_manager", "pypi", "--notebook-dir=..")[1]
    assert "--LabApp.extension_manager=readonly" in ours
    assert "--LabApp.news_url=None" in theirs
    assert not [a for a in theirs if "readonly" in a or "root_dir" in a or "default_url" in a]
    assert theirs[-3:] == ["--LabApp.extension_manager", "pypi", "--notebook-dir=.."]


def test_demo_really_serves_its_notebook(tmp_path, own_jupyter):
    folder = tmp_path / "a new folder"
    lab = ["--no-browser", "--ip=127.0.0.1", "--port=0", "--IdentityProvider.token=secret"]
    command = [sys.executable, "-m", "epviz", "demo", "--dir", str(folder), "--", *lab]
    log = tmp_path / "log"
    with log.open("w") as output:
        server = subprocess.Popen(command, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 120
        while "/lab/tree/epviz-demo.ipynb" not in log.read_text():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        url = json.loads((tmp_path / "runtime" / f"jpserver-{server.pid}.json").read_text())["url"]
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"{url}api/contents/epviz-demo.ipynb?token=secret", timeout=60) as reply:
            served = json.load(reply)["content"]
    finally:
        server.terminate()
        server.wait(60)
    assert served["cells"][0]["source"].startswith("# epviz")


def test_the_notebook_is_stored_without_outputs():
    notebook = nbformat.read(DEMO, as_version=4)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


@pytest.mark.parametrize(
    ("set_up", "players"),
    [("", "['player_1', 'player_2']"), ("sys.modules['pettingzoo'] = None", "['o', 'x']")],
    ids=["with PettingZoo", "without"],
)
def test_the_notebook_runs(set_up, players, tmp_path, own_jupyter):
    notebook = nbformat.read(DEMO, as_version=4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(f"import sys\n{set_up}"))
    probe = "print(sorted(games[0].agent_ids), [len(chunk) for chunk in rescue.chunks])"
    notebook.cells.append(nbformat.v4.new_code_cell(probe))
    NotebookClient(notebook, timeout=180, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert outputs[-1].text == f"{players} [7, 7]\n"
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []


def test_show_opens_a_notebook_on_the_path(tmp_path, monkeypatch, own_jupyter):
    monkeypatch.chdir(tmp_path)
    launched = []
    monkeypatch.setattr(os, "execve", lambda program, command, env: launched.append(command[3:]))
    awkward = 'it\'s "a" run\n.epv'
    epviz.save(epviz.record(TicTacToe(), episodes=3, seed=0), awkward)
    result = CliRunner().invoke(cli.app, ["show", awkward, "--", "--port=0"])
    assert (result.exit_code, launched[0][-1]) == (0, "--port=0")
    notebook = nbformat.read(launched[0][0], as_version=4)
    NotebookClient(notebook, resources={"metadata": {"path": str(DEMO.parents[1])}}).execute()
    assert "Episode 1 of 3" in notebook.cells[-1].outputs[-1]["data"]["text/plain"]


def test_show_refuses_what_it_cannot_read_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("\x1b[31mnotes").write_text("no episodes")
    for name in ("\x1b[31mnotes", "absent"):
        result = CliRunner().invoke(cli.app, ["show", name], color=True)
        assert result.exit_code == 2
        assert name[-5:] in result.output
        assert "\x1b" not in result.output
    assert len(list(tmp_path.iterdir())) == 1
