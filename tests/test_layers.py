"""What may import and touch what: the layers, the three seams, and the names."""

import ast
from collections import Counter
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "epviz"
# A layer imports only from itself and from those before it.
LAYERS = [
    "extras",
    "wording",
    "expressions",
    "engine",
    "views",
    "envs",
    "rollouts",
    "io",
    "trainers",
    "sources",
    "checks",
    "live",
    "wrappers",
    "tables",
    "rllib",
    "testing",
    "drawing",
    "report",
    "debugger",
    "course",
    "cli",
]
TREES = {
    path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_text(encoding="utf-8"))
    for path in PACKAGE.rglob("*.py")
}


@cache
def imports(file):
    """The dotted names that a file imports anywhere, through `require` too."""
    return set(imported_in(file))


def imported_in(file):
    package = ["epviz", *file.split("/")[:-1]]
    for node in ast.walk(TREES[file]):
        match node:
            case ast.Import():
                yield from (alias.name for alias in node.names)
            case ast.ImportFrom():
                base = package[: len(package) + 1 - node.level] if node.level else ()
                module = ".".join([*base, *filter(None, [node.module])])
                yield from (f"{module}.{alias.name}" for alias in node.names)
            case ast.Call(func=ast.Name(id="require"), args=[ast.Constant(value=name), *_]):
                yield name


def importers(*modules):
    """The files that import one of these modules, or anything in it."""
    prefixes = tuple(f"{module}." for module in modules)
    return {file for file in TREES for name in imports(file) if f"{name}.".startswith(prefixes)}


def users(*attributes):
    """The files that read or set an attribute of one of these names."""
    return {
        file
        for file, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and node.attr in attributes
    }


def layers_of(files):
    return {file.partition("/")[0].removesuffix(".py") for file in files}


def test_imports_point_one_way():
    assert layers_of(TREES) == {*LAYERS, "__init__", "__main__"}
    for rank, layer in enumerate(LAYERS):
        assert layers_of(importers(f"epviz.{layer}")).isdisjoint(LAYERS[:rank]), layer
    public = importers("epviz") - importers(*(f"epviz.{layer}" for layer in LAYERS))
    assert layers_of(public) <= {"cli"}


def test_only_the_rllib_layer_imports_ray():
    assert layers_of(importers("ray")) == {"rllib"}


def test_only_the_engine_touches_its_storage():
    storage = "track", "window", "stamps", "joins", "lookups", "track_buffers", "states"
    assert layers_of(importers(*(f"epviz.engine.{name}" for name in storage))) == {"engine"}
    private = "_window", "_track", "_readable", "_writable", "tracks", "obs_t", "act_t", "reward_t"
    assert layers_of(users(*private)) == {"engine"}


def test_a_run_is_read_and_checked_in_one_way():
    assert importers("epviz.io.formats.FORMATS") == {"io/discovery.py"}
    assert users("knows_file", "knows_zip", "knows_folder") == {"io/discovery.py"}
    assert users("executescript", "executemany") == {
        f"io/{name}.py" for name in ("file_list", "index", "tracer", "run_map", "cache")
    }
    # Beside the loop, three places check one episode that they have made themselves.
    assert importers("epviz.checks.suite.check_episode", "epviz.checks.suite.check_record") == {
        "checks/examiner.py",
        "debugger/session/diagnosis.py",
        "live/breakpoints.py",
        "rllib/replaying.py",
    }


def test_only_the_host_imports_a_widget_library():
    assert importers("anywidget", "ipywidgets", "traitlets") == {"debugger/host.py"}
    assert importers("epviz.debugger.host") == {"debugger/widget.py", "course/playground.py"}


def test_html_is_escaped_by_type():
    # plotly's text is not HTML, and has escapes of its own.
    assert importers("html.escape") == {"drawing/traces.py"}


def test_no_two_modules_or_classes_share_a_name():
    modules = Counter(Path(file).stem for file in TREES if not file.endswith("__init__.py"))
    # Users' pickles name both `engine.errors` and `io.errors`.
    assert {name: n for name, n in modules.items() if n > 1} == {"errors": 2}
    nodes = (node for tree in TREES.values() for node in ast.walk(tree))
    classes = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, n in classes.items() if n > 1] == []
