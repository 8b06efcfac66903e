"""The manual's examples run, its links lead somewhere, and its pictures are used."""

import ast
import doctest
import importlib
import re
import textwrap
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
INDEX = ROOT / "docs" / "README.md"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCED = re.compile(r"^[ >]*(`{3,}|~{3,})([^\n]*)\n(.*?)^[ >]*\1", re.M | re.S)
PYTHON = {"python", "py", "python3"}
NOT_PYTHON = {"", "json", "sh", "text", "toml", "yaml"}


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def blocks_in(text):
    return [(label.strip(), textwrap.dedent(code)) for _, label, code in FENCED.findall(text)]


def examples_in(text):
    return [code for label, code in blocks_in(text) if label in PYTHON]


def reads_as_python(code):
    try:
        nodes = ast.walk(ast.parse(code))
    except SyntaxError:
        return ">>> " in code
    return any(isinstance(node, ast.Call | ast.Import | ast.ImportFrom) for node in nodes)


def dodgers_in(text):
    """The blocks that may be Python, and that their fence keeps from being run."""
    others = [(label, code) for label, code in blocks_in(text) if label not in PYTHON]
    return [code for label, code in others if label not in NOT_PYTHON or reads_as_python(code)]


def prose_of(page):
    return FENCED.sub("", page.read_text("utf-8"))


def links_of(page):
    """The file and the anchor of each link that stays within the project."""
    prose = re.sub(r"`[^`]*`", "", prose_of(page))
    links = [link.partition("#") for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose)]
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in links]


def anchors_of(page):
    """The anchors that GitHub gives the headings. It numbers those that come again."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.M)
    titles = [re.sub(r"\]\([^)]*\)", "", heading).lower() for heading in headings]
    counts = Counter(re.sub(r"[^\w\- ]", "", title).replace(" ", "-") for title in titles)
    return {f"{slug}-{n}" if n else slug for slug, count in counts.items() for n in range(count)}


@pytest.fixture
def checkpoint(page, tmp_path):
    """The page on checkpoints asks its reader to bring one."""
    if page.name == "checkpoints.md":
        from tests.rllib.checkpoints import saved, small

        saved(small(env="CartPole-v1"), tmp_path / "checkpoint")


@pytest.mark.usefixtures("checkpoint")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples_in(page.read_text("utf-8"))], ids=name_of
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for example in examples_in(page.read_text("utf-8")):
        exec(compile(example, page.name, "exec"), namespace)


def test_no_example_dodges_the_run():
    assert [code for page in PAGES for code in dodgers_in(page.read_text("utf-8"))] == []


@pytest.mark.parametrize("indent", ["", "   "])
@pytest.mark.parametrize("fence", ["```", "````", "~~~"])
def test_a_block_of_python_is_either_run_or_refused(indent, fence):
    for label in ("python", "py", "python3", "Python", "pycon", "py title=a", "text", ""):
        text = textwrap.indent(f"{fence}{label}\nf()\n{fence}\n", indent)
        assert (examples_in if label in PYTHON else dodgers_in)(text) == ["f()\n"]


def test_links_exist():
    broken = [
        (name_of(page), path.name, anchor)
        for page in PAGES
        for path, anchor in links_of(page)
        if not path.exists() or (anchor and anchor not in anchors_of(path))
    ]
    assert broken == []


def test_every_picture_is_used():
    pictures = {path for path in (ROOT / "assets").iterdir() if path.suffix in (".png", ".svg")}
    assert pictures
    assert pictures - {path for page in PAGES for path, _ in links_of(page)} == set()


def test_the_index_lists_every_page():
    assert set(PAGES) - {path for path, _ in links_of(INDEX)} == {INDEX}


def test_docstring_examples():
    files = [path for path in (ROOT / "epviz").rglob("*.py") if ">>>" in path.read_text("utf-8")]
    names = [".".join(path.relative_to(ROOT).with_suffix("").parts) for path in files]
    results = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0
