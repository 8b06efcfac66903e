"""Marks a learner's answers, and says why a wrong one is wrong."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

from epviz.course.exercises import EXERCISES
from epviz.course.lessons import Question
from epviz.engine import MultiAgentEpisode
from epviz.report.markup import bold, tag
from epviz.wording import count, shorten

_STYLES = {"right": ("✓", "#1f9d73"), "wrong": ("✗", "#e0524d"), "open": ("○", "#8b929c")}


class Mark(NamedTuple):
    state: str
    title: str
    text: str


@dataclass(frozen=True, repr=False)
class Verdict:
    """True if every part of the exercise is right."""

    _marks: dict[str, Mark]

    def __bool__(self) -> bool:
        return all(mark.state == "right" for mark in self._marks.values())

    def __repr__(self) -> str:
        return "\n".join(f"{_STYLES[m.state][0]} {m.title} {m.text}" for m in self._marks.values())

    def _repr_html_(self) -> str:
        return "".join(map(_html, self._marks.values()))


def _html(mark: Mark) -> str:
    sign, colour = _STYLES[mark.state]
    parts = enumerate(mark.text.split("`"))  # Every second part is code.
    text = (tag("code", "", part) if index % 2 else part for index, part in parts)
    title = bold(tag("span", "", sign, style=f"color: {colour}"), " ", mark.title)
    style = f"border-left: 3px solid {colour}; margin: 4px 0; padding: 2px 10px"
    return tag("div", "", title, " ", text, style=style)


def answer(lesson: int, **answers: Any) -> Verdict:
    """Marks the answers to a lesson's exercise. A part that is None or left out stays open.

    A wrong answer is explained, but the right one is not given away.
    """
    if lesson not in list(EXERCISES):
        raise ValueError(f"Expected a lesson from 1 to {len(EXERCISES)}, got {lesson!r}.")
    questions = EXERCISES[lesson]()
    if unknown := [name for name in answers if name not in questions]:
        raise TypeError(f"Lesson {lesson} asks for {list(questions)}, not for {unknown}.")
    return Verdict({name: _mark(name, q, answers.get(name)) for name, q in questions.items()})


def _mark(name: str, question: Question, given: Any) -> Mark:
    if given is None or given is ...:
        return Mark("open", f"{name} is not answered yet.", "Replace its `None`, and run the cell.")
    if question.measure is None:
        title = f"{name} = {shorten(repr(given), 60)}"
    elif isinstance(given, list) and {type(item) for item in given} == {MultiAgentEpisode}:
        title, given = f"{name}, a run of {count(len(given), 'episode')},", question.measure(given)
    else:
        return Mark("wrong", f"{name} is not it.", "Expected the list of episodes of a run.")
    value = _plain(given, question.ordered)
    if value == _plain(question.right, question.ordered):
        return Mark("right", f"{title} is right.", question.why)
    known = (why for wrong, why in question.mistakes if value == _plain(wrong, question.ordered))
    text = next(known, question.hint)
    wants_list = isinstance(question.right, list)
    if not isinstance(value, list if wants_list else float):
        text = f"Expected {'a list' if wants_list else 'a number'}. {question.hint}"
    return Mark("wrong", f"{title} is not it.", text)


def _plain(value: Any, ordered: bool) -> Any:
    """Tuples, arrays and tensors count as lists, all numbers as floats, and "s" as "S"."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, str):
        return value.upper()
    if isinstance(value, Iterable) and not isinstance(value, Mapping):
        items = [_plain(item, ordered) for item in value]
        return items if ordered else sorted(items, key=repr)
    return float(value) if isinstance(value, Real) else value
