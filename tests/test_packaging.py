"""What the wheel holds, and what imports what."""

import ast
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from epviz.course.lessons import course_files
from epviz.extras import require

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "epviz"
# A layer imports only from itself and from those before it.
LAYERS = [
    "extras",
    "wording",
    "engine",
    "views",
    "envs",
    "io",
    "sources",
    "checks",
    "rllib",
    "testing",
    "drawing",
    "report",
    "debugger",
    "course",
    "cli",
]


def python(*arguments, cwd=ROOT):
    done = subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def imports(path):
    """The dotted names that a file imports anywhere, through `require` too."""
    package = path.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        match node:
            case ast.Import():
                yield from (alias.name for alias in node.names)
            case ast.ImportFrom():
                base = package[: len(package) + 1 - node.level] if node.level else ()
                module = ".".join([*base, *filter(None, [node.module])])
                yield from (f"{module}.{alias.name}" for alias in node.names)
            case ast.Call(func=ast.Name(id="require"), args=[ast.Constant(value=name), *_]):
                yield name


@pytest.fixture(scope="module")
def imported():
    """(layer, file, imported name) for the whole package, its two entry points aside."""
    return [
        (path.relative_to(PACKAGE).parts[0].removesuffix(".py"), path.name, name)
        for path in PACKAGE.rglob("*.py")
        if path not in (PACKAGE / "__init__.py", PACKAGE / "__main__.py")
        for name in imports(path)
    ]


def test_imports_point_one_way(imported):
    assert {layer for layer, _, _ in imported} <= set(LAYERS)
    inner = [row for row in imported if row[2].partition(".")[0] == "epviz"]
    assert inner
    wrong = [
        (layer, file, name)
        for layer, file, name in inner
        if layer != "cli" and [*name.split("."), ""][1] not in LAYERS[: LAYERS.index(layer) + 1]
    ]
    assert wrong == []


def test_only_the_rllib_layer_imports_ray(imported):
    assert {layer for layer, _, name in imported if name.partition(".")[0] == "ray"} <= {"rllib"}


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
        if path.suffix in (".py", ".js", ".css", ".typed")
    }
    assert {Path(name).suffix for name in sources} >= {".js", ".css", ".typed"}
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
