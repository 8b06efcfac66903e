"""An action as text in fields, one for each leaf of its space, and the way back."""

from __future__ import annotations

import ast
import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from epviz.drawing.briefs import brief
from epviz.engine.leaves import to_host
from epviz.engine.values import Keys, path_text
from epviz.wording import count, shorten

MAX_NUMBERS = 100
"""A field for more numbers than this starts empty."""

_ARRAYS = spaces.Box, spaces.MultiDiscrete, spaces.MultiBinary
Namer = Callable[[Keys, int], str | None]
"""Gives the user's name for an option of the part of the action at a path."""


class Blank(NamedTuple):
    """One leaf of an action space. `default` is the policy's value there, or None."""

    path: Keys
    space: Any
    default: Any

    @property
    def name(self) -> str:
        return path_text(*self.path) or "action"

    @property
    def text(self) -> str:
        """The default, as a user would type it."""
        if self.default is None:
            return ""
        if isinstance(self.space, spaces.Text):
            return str(self.default)
        value = to_host(self.default)
        if not isinstance(self.space, (spaces.Discrete, *_ARRAYS)):
            return repr(value.tolist() if isinstance(value, np.ndarray | np.generic) else value)
        numbers = np.ravel(value)
        numbers = numbers.astype(int) if numbers.dtype == bool else numbers
        return ", ".join(map(_digits, numbers)) if numbers.size <= MAX_NUMBERS else ""

    @property
    def expects(self) -> str:
        if isinstance(self.space, spaces.Text):
            return f"text of {self.space.min_length} to {self.space.max_length} characters"
        if not isinstance(self.space, (spaces.Discrete, *_ARRAYS)):
            return "a Python literal" + f" in {shorten(str(self.space), 60)}" * (
                self.space is not None
            )
        low, high = _bounds(self.space)
        noun = "number" if np.issubdtype(self.space.dtype, np.floating) else "whole number"
        amount = f"a {noun}" if low.size == 1 else count(low.size, noun)
        ends = (brief(end.flat[0] if (end == end.flat[0]).all() else end) for end in (low, high))
        return f"{amount} from {' to '.join(ends)}" if low.size else "nothing"

    def read(self, text: str, namer: Namer) -> Any:
        """A field that is empty, or as it was, keeps the policy's value to the last digit."""
        if self.default is not None and text in ("", self.text):
            return self.default
        with contextlib.suppress(ValueError, SyntaxError, TypeError, ArithmeticError):
            value = self._parse(text, namer)
            if self.space is None or self.space.contains(value):
                return value
        where = f" for {self.name}" * bool(self.path)
        raise ValueError(f"Expected {self.expects}{where}, got {shorten(text, 60)!r}.")

    def _parse(self, text: str, namer: Namer) -> Any:
        space = self.space
        if isinstance(space, spaces.Text):
            return text
        if isinstance(space, spaces.Discrete):
            if re.fullmatch(r"\s*[+-]?\d+\s*", text):
                return int(text)
            options = range(int(space.start), int(space.start) + int(space.n))
            return next((o for o in options if namer(self.path, o) == text.strip()), None)
        if not isinstance(space, _ARRAYS):
            return ast.literal_eval(text.strip())
        words = re.findall(r"[^\s,\[\]()]+", text.replace("−", "-"))
        is_float = np.issubdtype(space.dtype, np.floating)
        with np.errstate(over="raise"):
            numbers = np.array([(float if is_float else int)(word) for word in words], space.dtype)
        return np.full(space.shape, numbers[0]) if len(words) == 1 else numbers.reshape(space.shape)


def blanks_of(space: Any, default: Any, path: Keys = ()) -> Iterator[Blank]:
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        yield Blank(path, space, default)
        return
    for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
        try:
            value = default[key]
        except (TypeError, LookupError):  # The policy gave none, or one of another form.
            value = None
        yield from blanks_of(part, value, (*path, key))


def action_from(space: Any, default: Any, texts: Mapping[str, str], namer: Namer) -> Any:
    """The action whose leaves are in `texts`, under their positions. ValueError names a bad one."""
    leaves = enumerate(blanks_of(space, default))
    return _nested(space, iter([one.read(texts.get(str(at), ""), namer) for at, one in leaves]))


def _nested(space: Any, leaves: Iterator[Any]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _nested(part, leaves) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_nested(part, leaves) for part in space)
    return next(leaves)


def _digits(number: Any) -> str:
    return f"{number:.4g}" if isinstance(number, np.floating) else str(number)


def _bounds(space: Any) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(space, spaces.Box):
        return space.low.ravel() * 1, space.high.ravel() * 1
    if isinstance(space, spaces.MultiBinary):
        return np.zeros(space.shape, int).ravel(), np.ones(1, int)
    sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return np.ravel(space.start), np.ravel(space.start + sizes - 1)
