"""The zoo of seeded bugs keeps running, and its page lists the cases that it has."""

import re
from pathlib import Path

import pytest

from benchmarks.zoo.__main__ import CASES, bug_row, main
from epviz import Finding


def test_a_bug_is_named_and_its_capture_is_used_again(tmp_path, capsys):
    arguments = ["clipped-rewards", "dqn", "--steps", "200", "--folder", str(tmp_path)]
    main(arguments)
    printed, files = capsys.readouterr().out, set(tmp_path.rglob("*.epv"))
    assert "| `changed-reward` | 200 |  |" in printed
    assert "| dqn | CartPole | DQN | 200 | none | none | none |" in printed
    main(arguments)
    assert capsys.readouterr().out == printed and set(tmp_path.rglob("*.epv")) == files


def test_a_code_that_comes_and_goes_counts_from_when_it_stays():
    right, other = (Finding(code, "warning", "e", None, 0, "", "") for code in ("late-reward", "x"))
    case = CASES["scores-first"]
    found = {200: [right, other], 400: [], 800: [right], 1600: [right]}
    assert bug_row(case, found) == ["`late-reward`", "800", "`x`"]
    assert bug_row(case, {**found, 3200: []})[1] == "**not in 3,200**"


def test_every_case_makes_a_valid_config():
    for case in CASES.values():
        case.config().validate()


def test_the_page_has_a_row_for_each_case():
    page = (Path(__file__).parents[1] / "docs" / "zoo.md").read_text().split("## Seeded bugs")[1]
    assert re.findall(r"^\| ([a-z][a-z-]*) \|", page, re.M) == list(CASES)


def test_an_unknown_case_is_refused(capsys):
    with pytest.raises(SystemExit):
        main(["cartpol"])
    assert "there is no case cartpol" in capsys.readouterr().err
