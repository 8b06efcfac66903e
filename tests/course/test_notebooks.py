"""The notebooks run from a learner's copy, on the base install and with the extras."""

import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_notebook

from epviz.cli.notebooks import place_course
from epviz.course.exercises import EXERCISES, PUZZLES
from epviz.course.lessons import course_files

FILES = course_files()
NOTEBOOKS = {
    name: nbformat.reads(content.decode(), as_version=4)
    for name, content in FILES.items()
    if name.endswith(".ipynb")
}
LESSONS = {int(name[0]): name for name in NOTEBOOKS if name[0].isdigit()}
EXTRAS = ["ray", "torch", "pettingzoo", "pygame", "pyarrow", "msgpack", "lz4"]
# Run after a notebook's own cells, to look at what they left.
PROBES = {
    "demo.ipynb": "print(sorted(games[0].agent_ids), [len(chunk) for chunk in rescue.chunks])",
    LESSONS[4]: "print(epviz.input_dict(d.chunks[1], policy, agent_id='carrier', env_t=9).missing)",
    LESSONS[5]: "print('learned:', wins > 0.7)",
    LESSONS[6]: "print([(f.code, f.agent_id, f.env_t) for f in d.findings])",
    LESSONS[8]: "print(sorted({f.code for f in epviz.check(after) if f.severity == 'error'}))",
}


def text_of(name):
    return "\n".join(cell.source for cell in NOTEBOOKS[name].cells)


def run(names, set_up, folder):
    """What each notebook shows. They share a kernel, which is slow to start, but no variables."""
    cells = [new_code_cell(set_up)]
    for name in names:
        own = [cell.source for cell in NOTEBOOKS[name].cells if cell.cell_type == "code"]
        sources = ["%reset -f", *own, PROBES.get(name, "")]
        cells += [new_code_cell(source, metadata={"of": name}) for source in sources]
    copy = place_course(FILES, "course", folder)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
            patch.setenv(name, str(folder / name.lower()))
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
        client = NotebookClient(new_notebook(cells=cells), timeout=180)
        done = client.execute(cwd=str(copy))
    shown = dict.fromkeys(names, "")
    for cell in done.cells:
        for output in cell.outputs:
            assert output.get("name") != "stderr", output.text
            shown[cell.metadata.of] += output.get("text") or output.data.get("text/plain", "")
    return shown


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    set_up = f"import sys; sys.modules.update(dict.fromkeys({EXTRAS}))"
    return run(NOTEBOOKS, set_up, tmp_path_factory.mktemp("base"))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("demo.ipynb", ["PettingZoo or pygame is not installed", "['o', 'x'] [7, 7]"]),
        (LESSONS[1], ["by env steps:   {'fast': 5}", "'slow': 3}", "'slow': [3.0, 4.0]"]),
        (LESSONS[2], ["without the begin:   28.0", "[3.0, 31.0]  joined: 31.0"]),
        (LESSONS[3], ["slices: [[], [4.0, 8.0]]", "split: [[], [3.0, 4.0, 8.0]]", "again 15.0"]),
        (LESSONS[4], ["trail: (1, 4, 2)", "agent step -1: padding", "lookback=7"]),
        (LESSONS[5], ["Skipped: this cell needs torch", "learned: True"]),
        (LESSONS[6], ["RLlib kept +4", "this cell needs RLlib", "('lost-transition', 'blue', 3)"]),
        (
            LESSONS[7],
            ["[0.0, 0.0, 0.0, 6.0, 6.0, 6.0]", "0.375, 0.75, 1.5", "[-6.0, -7.0, -8.0, -9.0]"],
        ),
        (LESSONS[8], ["['after-done']"]),
    ],
)
def test_on_the_base_install_each_shows_what_its_text_says(base, name, expected):
    assert [text for text in expected if text not in base[name]] == []
    assert ("is not answered yet" in base[name]) == (name != "demo.ipynb")


def test_the_cells_that_need_extras_run_with_them(tmp_path):
    tagged = [n for n, book in NOTEBOOKS.items() if any("tags" in c.metadata for c in book.cells)]
    shown = run(tagged, "", tmp_path)
    assert "Skipped" not in "".join(shown.values())
    assert "['player_1', 'player_2'] [7, 7]" in shown["demo.ipynb"]
    assert "and their gradient, on" in shown[LESSONS[5]]
    assert "add up to 1.0\nfindings: ['lost-transition']" in shown[LESSONS[6]]


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_notebook_has_no_outputs_and_no_dead_link(name):
    nbformat.validate(NOTEBOOKS[name])
    assert not any(c.get("outputs") or c.get("execution_count") for c in NOTEBOOKS[name].cells)
    links = set(re.findall(r"\]\(([\w-]+\.(?:ipynb|py))\)", text_of(name)))
    assert links and links <= set(FILES)
    assert name != "demo.ipynb" or links == set(LESSONS.values())


@pytest.mark.parametrize("lesson", EXERCISES)
def test_a_lesson_asks_what_the_checker_marks(lesson):
    text = text_of(LESSONS[lesson])
    parts = ", ".join(f"{name}=None" for name in EXERCISES[lesson]())
    assert f"course.answer({lesson}, {parts})" in text
    lines = [line.split() for line in text.splitlines()]
    assert all([agent, *row.split()] in lines for agent, row in PUZZLES.get(lesson, {}).items())
