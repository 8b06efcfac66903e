"""What the wheel holds, and what importing it loads."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from epviz.course.lessons import course_files
from epviz.extras import require

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "epviz"


def python(*arguments, cwd=ROOT):
    done = subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_importing_and_recording_load_nothing_heavy():
    loaded = python(
        "-c",
        "import sys, epviz, epviz.envs.examples as games;"
        "epviz.record(games.Rescue()); print(*sys.modules)",
    ).split()
    assert "epviz.engine" in loaded
    heavy = {"plotly", "ipywidgets", "anywidget", "torch", "ray", "pettingzoo", "typer"}
    assert heavy & set(loaded) == set()


def test_the_wheel_is_complete(tmp_path):
    """The wheel is built from the source archive, so that is shown to be complete too."""
    python("-m", "build", "--no-isolation", "--outdir", str(tmp_path))
    (wheel,) = tmp_path.glob("epviz_rl-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
        archive.extractall(tmp_path / "site")
    sources = {
        path.relative_to(ROOT).as_posix()
        for path in PACKAGE.rglob("*")
        if path.suffix in (".py", ".js", ".css", ".html", ".typed")
    }
    assert {Path(name).suffix for name in sources} >= {".js", ".css", ".html", ".typed"}
    assert shipped >= sources | {f"epviz/notebooks/{name}" for name in course_files()}
    assert all(name.startswith("epviz/") for name in shipped)
    probe = "from epviz.course.lessons import course_folder; print(course_folder())"
    found = python("-c", probe, cwd=tmp_path / "site")
    assert Path(found.strip()) == tmp_path / "site" / "epviz" / "notebooks"


def test_require_gives_the_module():
    assert require("os.path", "dev") is sys.modules["os.path"]


def test_require_names_the_package_and_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pygame", None)
    with pytest.raises(ImportError, match=r'pip install "pygame-ce".*\.\[pettingzoo\]'):
        require("pygame", "pettingzoo")


def test_require_names_what_an_installed_package_lacks(tmp_path, monkeypatch):
    (tmp_path / "half_there.py").write_text("import its_missing_part")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ImportError, match="half_there, which needs its_missing_part"):
        require("half_there", "offline")
