"""The `epviz` command, and the notebooks that it places."""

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
from epviz.cli.notebooks import place_course, place_notebook
from epviz.course.lessons import course_files
from epviz.envs.examples import TicTacToe
from tests.browser.lab import listening_port
from tests.debugger.test_following import until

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


def contents(folder):
    files = (path for path in folder.rglob("*") if path.suffix in (".ipynb", ".epv", ".py"))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def test_demo_copies_the_whole_course_once(demo, tmp_path):
    opened = [demo()[1][0] for _ in range(2)]
    assert opened == [str(tmp_path / "epviz-demo" / "demo.ipynb")] * 2
    assert [path.name for path in tmp_path.iterdir()] == ["epviz-demo"]
    assert contents(tmp_path / "epviz-demo") == course_files()
    assert len(epviz.load(tmp_path / "epviz-demo" / "nim-capture")) == 13


def test_demo_keeps_an_edited_lesson_and_restores_a_deleted_one(demo, tmp_path):
    demo()
    folder = tmp_path / "epviz-demo"
    (folder / "1-two-clocks.ipynb").write_text("my work")
    (folder / "3-chunks.ipynb").unlink()
    result, arguments = demo()
    assert arguments[0] == str(folder / "demo.ipynb")
    assert "Keeping your 1-two-clocks.ipynb." in result.output
    assert contents(folder) == course_files() | {"1-two-clocks.ipynb": b"my work"}


def test_demo_leaves_other_folders_alone(demo, tmp_path):
    demo()
    (tmp_path / "epviz-demo" / "3-chunks.ipynb").unlink()
    (tmp_path / "epviz-demo" / "3-chunks.ipynb").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "epviz-demo-2").write_text("my work")
    (tmp_path / "epviz-demo-3").mkdir()
    (tmp_path / "epviz-demo-4").symlink_to(tmp_path / "elsewhere")
    assert demo()[1][0] == str(tmp_path / "epviz-demo-5" / "demo.ipynb")
    assert (tmp_path / "epviz-demo-2").read_text() == "my work"
    assert list((tmp_path / "epviz-demo-3").iterdir()) == []
    assert not (tmp_path / "elsewhere").exists()


def test_a_new_edition_of_the_course_gets_a_new_folder(tmp_path):
    old, new = (place_course({"a.ipynb": text}, "course", tmp_path) for text in (b"old", b"new"))
    assert (contents(old), contents(new)) == ({"a.ipynb": b"old"}, {"a.ipynb": b"new"})


def test_a_learner_with_fewer_lessons_gets_all_and_is_told_where_their_work_is(demo, tmp_path):
    earlier = {name: text for name, text in course_files().items() if name[0] not in "78c"}
    old = place_course(earlier, "epviz-demo", tmp_path)
    (old / "1-two-clocks.ipynb").write_text("my work")
    result, arguments = demo()
    assert "Your earlier copy of the course stays in epviz-demo," in result.output
    assert contents(Path(arguments[0]).parent) == course_files()
    assert contents(old) == earlier | {"1-two-clocks.ipynb": b"my work"}


def test_a_single_notebook_overwrites_nothing(tmp_path):
    (tmp_path / "n.ipynb").write_text("my work")
    (tmp_path / "n-2.ipynb").mkdir()
    (tmp_path / "n-3.ipynb").symlink_to(tmp_path / "elsewhere")
    assert [place_notebook(b"ours", "n", tmp_path).name for _ in range(2)] == ["n-4.ipynb"] * 2
    assert (tmp_path / "n.ipynb").read_text() == "my work"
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
        while "/lab/tree/demo.ipynb" not in log.read_text() or not (
            port := listening_port(tmp_path / "runtime")
        ):
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        url = f"http://127.0.0.1:{port}/"
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"{url}api/contents/demo.ipynb?token=secret", timeout=60) as reply:
            served = json.load(reply)["content"]
    finally:
        server.terminate()
        server.wait(60)
    assert served["cells"][0]["source"].startswith("# epviz")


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


def test_show_follows_a_folder_that_is_not_there_yet(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    launched, names = [], {}
    monkeypatch.setattr(os, "execve", lambda program, command, env: launched.append(command[3]))
    assert CliRunner().invoke(cli.app, ["show", "runs/later", "--follow"]).exit_code == 0
    monkeypatch.chdir("/")  # The notebook may be put elsewhere.
    exec(nbformat.read(launched[0], as_version=4).cells[-1].source, names)
    assert len(names["d"].table) == 0
    (tmp_path / "runs" / "later").mkdir(parents=True)
    epviz.save(epviz.record(TicTacToe(), episodes=3, seed=0), tmp_path / "runs/later/1.epv")
    until(lambda: len(names["d"].table) == 3)
    names["d"].close()


def test_show_refuses_what_it_cannot_read_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("\x1b[31mnotes").write_text("no episodes")
    for name in ("\x1b[31mnotes", "absent"):
        result = CliRunner().invoke(cli.app, ["show", name], color=True)
        assert result.exit_code == 2
        assert name[-5:] in result.output
        assert "\x1b" not in result.output
    assert len(list(tmp_path.iterdir())) == 1
