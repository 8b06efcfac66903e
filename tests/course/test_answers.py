"""The exercises' answers, against values worked out from the questions."""

import re

import numpy as np
import pytest

import epviz
from epviz import course
from epviz.course.exercises import EXERCISES
from epviz.course.lessons import COURIERS, course_files

S = "S"
BILLS = "        bills = dict.fromkeys(self.crashed, REPAIR)\n"
FARES = "        fares = {"
MOVED = [(BILLS, ""), (FARES, BILLS + FARES)]


def trained(*edits, shifts=12):
    """Lesson 8's run, after these edits to its file."""
    source, names = course_files()[COURIERS].decode(), {}
    for old, new in edits:
        assert source.count(old) == 1
        source = source.replace(old, new)
    exec(source, names)
    return names["train"](names["Couriers"](), shifts)


RIGHT = {
    1: {"time_map": [S, 0, S, S, 1, 2, S], "transitions": 2},
    2: {"begin": 2, "end": 2 + 4 + 8},
    3: {"in_slice": 2, "in_split": 3, "lookback": 4},
    4: {"shape": (1, 3, 2), "env_steps": [6, 9, 12], "lookback": 5},
    5: {"rows": 7 + 5 + 1, "sequences": 2 + 2 + 1, "padding": 1 + 3 + 3},
    6: {"games": [2, 3, 6, 9], "blue_trained": 5},
    7: {"whole": 31 - 20, "cut": 1 + 25 - 20, "truncated": 31 + 45 - 20},
    8: {"episode": 3, "env_step": 4, "unreported": 94, "fixed": trained(*MOVED)},
}


@pytest.mark.parametrize("lesson", EXERCISES)
def test_right_answers_pass_and_open_ones_do_not(lesson):
    assert course.answer(lesson, **RIGHT[lesson])
    first, *_ = RIGHT[lesson]
    verdict = course.answer(lesson, **RIGHT[lesson] | {first: None})
    assert not verdict
    assert repr(verdict).startswith(f"○ {first} is not answered yet.")


@pytest.mark.parametrize("lesson", EXERCISES)
def test_each_typical_mistake_gets_its_own_explanation(lesson, monkeypatch):
    questions = EXERCISES[lesson]()
    monkeypatch.setitem(EXERCISES, lesson, lambda: questions)
    for name, question in questions.items():
        assert len(question.mistakes) >= 2
        for wrong, why in [] if question.measure else question.mistakes:
            verdict = course.answer(lesson, **RIGHT[lesson] | {name: wrong})
            assert not verdict
            assert why in repr(verdict)


@pytest.mark.parametrize(
    ("lesson", "given", "explanation"),
    [
        (1, {"time_map": [S, 1, S, S, 4, 5, S]}, "Those numbers are env steps"),
        (1, {"transitions": 3}, "it hangs and is no transition"),
        (2, {"end": 12}, "it includes the hanging begin"),
        (2, {"end": 62}, "never holds a reward from later on"),
        (2, {"end": 1000}, "up to env step 4"),
        (3, {"lookback": 1}, "it grows"),
        (4, {"env_steps": [10, 11, 12]}, "A shift counts agent steps"),
        (5, {"sequences": 4}, "never mixes agents"),
        (6, {"blue_trained": 2}, "what the env paid"),
        (7, {"truncated": 11}, "takes the time limit for a termination"),
        (8, {"env_step": 5}, "where the error shows"),
        (8, {"fixed": True}, "Expected the list of episodes"),
        (8, {"fixed": []}, "Expected the list of episodes"),
        (2, {"begin": "two"}, "Expected a number"),
        (1, {"time_map": {"slow": 1}}, "Expected a list"),
    ],
)
def test_wrong_answers_are_explained(lesson, given, explanation):
    assert explanation in repr(course.answer(lesson, **given))


@pytest.mark.parametrize(
    ("edits", "explanation"),
    [
        ([], "The bug is still there"),
        ([("fares | bills", "fares")], "so has the bill"),
        ([(FARES, BILLS.replace(" = ", " |= ") + FARES)], "sent twice"),
        ([('"fast" and', '"never" and')], "Nobody crashes"),
        ([*MOVED, ("-10.0", "-1.0")], "pay it -10"),
    ],
)
def test_a_fix_that_only_hides_the_bug_is_explained(edits, explanation):
    assert re.search(f"✗ fixed.*{explanation}", repr(course.answer(8, fixed=trained(*edits))))


def test_the_fix_removes_the_error_and_the_couriers_stop_crashing():
    def crashes(run):
        return sum(a.is_terminated for shift in run for a in shift.agent_episodes.values())

    before, after = trained(shifts=200), trained(*MOVED, shifts=200)
    note = "terminated-and-truncated"
    assert {finding.code for finding in epviz.check(before)} == {"after-done", note}
    assert {finding.code for finding in epviz.check(after)} == {note}
    assert crashes(before[-50:]) > crashes(before[:50])
    assert crashes(after[-50:]) < crashes(after[:50]) / 3
    at_the_end = [
        agent
        for shift in before
        for agent in shift.agent_episodes.values()
        if agent.is_terminated and len(agent) == len(shift)
    ]
    assert course.answer(8, **RIGHT[8] | {"fixed": after, "unreported": len(at_the_end)})


def test_the_form_of_an_answer_does_not_matter():
    assert course.answer(1, time_map=("s", 0, "s", "s", 1, 2, "s"), transitions=np.int64(2))
    assert course.answer(6, games={9, 6, 3, 2}, blue_trained=np.array(5.0))


def test_an_answer_stays_text():
    assert "<script>" not in course.answer(2, begin="<script>")._repr_html_()


def test_an_unknown_lesson_or_part_is_named():
    with pytest.raises(ValueError, match="from 1 to 8, got 9"):
        course.answer(9)
    with pytest.raises(TypeError, match=r"\['begin', 'end'\], not for \['start'\]"):
        course.answer(2, start=2)
