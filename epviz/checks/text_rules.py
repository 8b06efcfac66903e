"""Rules that are typed: what their names, comparisons and functions mean for a step."""

from __future__ import annotations

import operator
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from functools import partial
from typing import Any

import numpy as np

from epviz.checks.agent_step import FIELDS, AgentStep
from epviz.engine.leaves import to_host
from epviz.engine.values import descend, leaves_of, names_in
from epviz.expressions import (
    Computed,
    Expression,
    Reference,
    require_known,
    widened,
)

_SHORT = {"obs": "observation", "next_obs": "next_observation"}


class _Lacking:
    """What a step lacks. Nothing that is said of it is true."""

    def _itself(self, *_: Any, **__: Any) -> Any:
        return self

    __array_ufunc__ = __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = _itself

    def __bool__(self) -> bool:
        return False


_ABSENT = _Lacking()


def truth(value: Any) -> bool:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if (size := np.size(value := to_host(value))) != 1 and isinstance(value, np.ndarray):
        raise ValueError(f"it gives {size} values, not one. Put any(...) or all(...) around them")
    return bool(value)


def _on_values(function: Callable[..., Any]) -> Callable[..., Any]:
    def applied(*values: Any) -> Any:
        return _ABSENT if any(value is _ABSENT for value in values) else function(*values)

    return applied


def _numbers(*values: Any) -> Any:
    """All the numbers in some nested values, without the text and objects beside them."""
    leaves = (np.ravel(to_host(leaf)) for leaf in leaves_of(values))
    found = [leaf for leaf in leaves if leaf.dtype.kind in "biufc"]
    return np.concatenate(found) if found else np.zeros(0)


def _over_leaves(function: Callable[[Any], Any], needs_some: bool) -> Callable[..., Any]:
    def applied(*values: Any) -> Any:
        numbers = _numbers(*values)
        return _ABSENT if needs_some and not numbers.size else function(numbers)

    return _on_values(applied)


def _absolute(value: Any) -> Any:
    return np.abs(widened(_numbers(value) if isinstance(value, dict | tuple | list) else value))


def _compare(compare: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    if left is _ABSENT or right is _ABSENT:
        return _ABSENT
    left, right = _beside(left, right), _beside(right, left)
    if isinstance(left, str) != isinstance(right, str) and compare not in _EQUALITIES:
        raise TypeError("text is neither less nor more than a number")
    return compare(left, right)


def _beside(value: Any, other: Any) -> Any:
    """A value in the form in which it compares with another as it reads."""
    if isinstance(value, Enum) and not isinstance(other, Enum):
        return value.name if isinstance(other, str) and other != value.value else value.value
    if not isinstance(value, list | tuple) or isinstance(other, str | dict):
        return value
    if isinstance(other, list | tuple):
        return list(value)
    is_real = isinstance(other, np.ndarray) and other.dtype.kind == "f"
    return np.asarray(value, other.dtype if is_real else None)  # As a float32, 0.1 is not 0.1.


def _contains(item: Any, items: Any) -> Any:
    if item is _ABSENT and isinstance(items, list) and any(each is None for each in items):
        return True
    if item is _ABSENT or items is _ABSENT:
        return _ABSENT
    if not isinstance(items, list | tuple):
        return item in items
    pairs = ((_beside(item, each), _beside(each, item)) for each in items)
    return any(_is_same(*pair) for pair in pairs)


def _is_same(left: Any, right: Any) -> bool:
    has_array = isinstance(left, np.ndarray) or isinstance(right, np.ndarray)
    return bool(np.array_equal(left, right) if has_array else left == right)


_EQUALITIES = operator.eq, operator.ne
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "and": lambda values: all(map(truth, values)),
    "or": lambda values: any(map(truth, values)),
    "not": lambda value: not truth(value),
    "in": _contains,
    "not in": _on_values(lambda item, items: not _contains(item, items)),
    "compare": _compare,
    "isnull": lambda value: value is None or value is _ABSENT,
    "isnan": _over_leaves(lambda numbers: np.isnan(numbers).any(), False),
    "abs": lambda value: value if value is _ABSENT else _absolute(value),
    "len": lambda value: value if value is _ABSENT else len(value),
    **{f.__name__: _over_leaves(f, False) for f in (np.any, np.all, np.sum)},
    **{f.__name__: _over_leaves(f, True) for f in (np.min, np.max, np.mean)},
}


class TextRule:
    """A rule that was typed, such as `reward < 0 and info.crashed`.

    Attributes:
        names: The parts of fields that it has looked for, and whether any step had each.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self._condition = Expression(text, _OPERATIONS, _path_length, _require_field)
        parts = (each for each in self._condition.references if each[1:] or "/" in each[0])
        self._unseen = {_text_of(reference): reference for reference in parts}
        self.names: dict[str, bool] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return TextRule, (self.text,)

    def __call__(self, step: AgentStep) -> Any:
        if self._unseen:
            self._look_for_unseen(step)
        return self._condition(partial(_look_up, step))

    def _look_for_unseen(self, step: AgentStep) -> None:
        """In every step, since `and` and `or` may stop before they come to a name."""
        for text, reference in list(self._unseen.items()):
            self.names[text] = _has(step, reference)
            if self.names[text]:
                del self._unseen[text]
            elif text.startswith("info/") and _has(step, (f"next_{reference[0]}", *reference[1:])):
                self.names[f"next_{text}"] = True


def _require_field(reference: Reference) -> None:
    field = reference[0].partition("/")[0]
    require_known(_SHORT.get(field, field), FIELDS, "field")


def _path_length(words: list[str]) -> int:
    is_nested = words[0].removeprefix("next_") in ("info", "obs", "observation", "outputs")
    # `action/move` is a column of the table of steps, and `action/2` is half the action.
    is_part = words[0] == "action" and words[1:] and not words[1][0].isdigit()
    return len(words) if is_nested or (is_part and words[1] not in FIELDS) else 1


def _text_of(reference: Reference) -> str:
    return "/".join(map(str, reference))


def _has(step: AgentStep, reference: Reference) -> bool:
    with suppress(Exception):  # The rule may guard a key that cannot be worked out in each step.
        return _held(step, reference) is not _ABSENT
    return False


def _look_up(step: AgentStep, reference: Reference) -> Any:
    value = _held(step, reference)
    return _ABSENT if value is None else to_host(value)


def _held(step: AgentStep, reference: Reference) -> Any:
    name, *path = reference[0].split("/")
    value, path = descend(getattr(step, _SHORT.get(name, name)), path)
    for key in (*path, *reference[1:]):
        if (value := _part(to_host(value), _worked_out(step, key))) is _ABSENT:
            break
    return value


def _worked_out(step: AgentStep, key: Any) -> Any:
    if isinstance(key, Computed):
        return np.asarray(key.value(partial(_look_up, step))).item()
    return tuple(_worked_out(step, each) for each in key) if isinstance(key, tuple) else key


def _part(value: Any, key: Any) -> Any:
    """Only containers are looked into, and never an object's attributes."""
    if isinstance(value, np.ndarray) and isinstance(key, str) and key.isdecimal():
        key = int(key)
    if isinstance(value, np.ndarray | tuple | list) and isinstance(key, int | slice | tuple):
        try:
            if isinstance(key, tuple):
                return np.asarray(value)[key]
            return value[int(key) if isinstance(key, bool) else key]
        except IndexError:
            return _ABSENT
    names = names_in(value)
    return value[names[str(key)]] if str(key) in names else _ABSENT
