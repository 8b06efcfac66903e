"""The small language of `where`, the search box and rules: comparisons and arithmetic on names.

It is a subset of Python's syntax, and this module interprets it. Nothing reaches `eval`, and an
expression can only read the values that it is given.
"""

from __future__ import annotations

import ast
import difflib
import operator
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from epviz.wording import shorten

MAX_LENGTH = 1000

Reference = tuple[Any, ...]
"""A name, and the keys that follow it: `info.pos[0]` is ("info", "pos", 0)."""
Lookup = Callable[[Reference], Any]
_Node = Callable[[Lookup], Any]

_QUOTED = re.compile(
    r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|`([^`]*)`|(?<![\w.])([^\W\d]\w*(?:/\w+)*)"""
)
_ARITHMETIC: dict[type, Callable[..., Any]] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.true_divide,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod,
    ast.Pow: np.float_power,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
}
_COMPARISONS: dict[type, Callable[..., Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_CONSTANTS = {"nan": np.nan, "inf": np.inf, "true": True, "false": False}


class ExpressionError(ValueError):
    """What is wrong with an expression, in words for whoever typed it."""


def require_known(name: str, known: Collection[str], noun: str) -> None:
    if name not in known:
        close = difflib.get_close_matches(name, known, 1)
        hint = f"Did you mean {close[0]!r}?" if close else f"There are: {_some(known)}."
        raise ExpressionError(f"There is no {noun} {shorten(name, 60)!r}. {hint}")


def _some(names: Iterable[str]) -> str:
    return shorten(", ".join(names), 400)


class Expression:
    """A condition that has been parsed. Call it with a function that looks its references up.

    Args:
        operations: The functions that it may call, and how "and", "or", "not", "in" and "isnull"
            work on its values. "and" and "or" get an iterator, so that they can stop early.
        is_path: Whether something like `info/fuel` is one name, and not a division.
    """

    def __init__(
        self,
        text: str,
        operations: Mapping[str, Callable[..., Any]],
        is_path: Callable[[str], bool],
    ) -> None:
        if len(text) > MAX_LENGTH:
            raise ExpressionError(f"Expected at most {MAX_LENGTH:,} characters, got {len(text):,}.")
        self.text, self._operations, self._is_path = text, operations, is_path
        self.references: list[Reference] = []
        self._quoted: dict[str, str] = {}
        source = _QUOTED.sub(self._name_for, " ".join(text.splitlines())).strip()
        try:
            self._root = self._build(ast.parse(source, mode="eval").body)
        except (SyntaxError, RecursionError, MemoryError) as error:
            cause = getattr(error, "msg", "it is nested too deep").partition(". ")[0]
            if re.search(r"(?<![=!<>])=(?!=)", _QUOTED.sub("x", text)):
                cause = "to compare, write == and not ="
            raise ExpressionError(f"Cannot read {shorten(text, 80)!r}: {cause}.") from None

    def __call__(self, lookup: Lookup) -> Any:
        return self._root(lookup)

    def _name_for(self, match: re.Match[str]) -> str:
        """Names that Python takes, for a path, a name in backticks and the word "return"."""
        if match[1] is not None:
            return match[0]
        if match[2] is not None or ("/" in match[0] and self._is_path(match[0])):
            return self._stand_in(match[0].strip("`"))
        return "/".join(self._stand_in(w) if w == "return" else w for w in match[0].split("/"))

    def _stand_in(self, name: str) -> str:
        self._quoted[plain := f"_quoted_{len(self._quoted)}_"] = name
        return f" {plain} "

    def _build(self, node: ast.expr) -> _Node:
        match node:
            case ast.Constant(value=int() | float() | str() | None as value):
                return lambda _: value
            case ast.Name(id=name) if name in _CONSTANTS:
                return lambda _: _CONSTANTS[name]
            case ast.Name() | ast.Attribute() | ast.Subscript():
                self.references.append(reference := self._reference(node))
                return lambda lookup: lookup(reference)
            case ast.List(elts=items) | ast.Tuple(elts=items) | ast.Set(elts=items):
                return self._apply(lambda *values: list(values), *items)
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return self._apply(self._operations["not"], operand)
            case ast.UnaryOp(op=op, operand=operand) if type(op) in _ARITHMETIC:
                return self._apply(partial(_calculate, _ARITHMETIC[type(op)]), operand)
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _ARITHMETIC:
                return self._apply(partial(_calculate, _ARITHMETIC[type(op)]), left, right)
            case ast.BoolOp(op=op, values=values):
                return self._join(type(op).__name__.lower(), list(map(self._build, values)))
            case ast.Compare(left=left, ops=ops, comparators=rest):
                parts = list(map(self._compare, [left, *rest], ops, rest))
                return self._join("and", parts) if parts[1:] else parts[0]
            case ast.Call(func=ast.Name(id=name), args=[_, *_] as arguments, keywords=[]):
                functions = [f for f in self._operations if f not in ("and", "or", "not", "in")]
                require_known(name, functions, "function")
                return self._apply(self._operations[name], *arguments)
            case ast.BinOp(op=ast.BitAnd() | ast.BitOr()) | ast.UnaryOp(op=ast.Invert()):
                raise ExpressionError("Write `and`, `or` and `not` in place of &, | and ~.")
        raise _refusal(node)

    def _apply(self, function: Callable[..., Any], *nodes: ast.expr) -> _Node:
        parts = list(map(self._build, nodes))
        return lambda lookup: function(*[part(lookup) for part in parts])

    def _join(self, word: str, parts: list[_Node]) -> _Node:
        function = self._operations[word]
        return lambda lookup: function(part(lookup) for part in parts)

    def _compare(self, left: ast.expr, op: ast.cmpop, right: ast.expr) -> _Node:
        is_none = isinstance(right, ast.Constant) and right.value is None
        if is_none and isinstance(op, ast.Is | ast.IsNot | ast.Eq | ast.NotEq):
            test = self._apply(self._operations["isnull"], left)
        elif isinstance(op, ast.In | ast.NotIn):
            test = self._apply(self._operations["in"], left, right)
        else:
            kinds: dict[type, type] = {ast.Is: ast.Eq, ast.IsNot: ast.NotEq}
            return self._apply(_COMPARISONS[kinds.get(type(op), type(op))], left, right)
        if isinstance(op, ast.IsNot | ast.NotEq | ast.NotIn):
            return lambda lookup: self._operations["not"](test(lookup))
        return test

    def _reference(self, node: ast.expr) -> Reference:
        match node:
            case ast.Name(id=name):
                return (self._quoted.get(name, name),)
            case ast.Attribute(value=value, attr=key):
                return *self._reference(value), self._quoted.get(key, key)
            case ast.Subscript(value=value, slice=index):
                keys = index.elts if isinstance(index, ast.Tuple) else [index]
                return *self._reference(value), *map(_key, keys)
        raise _refusal(node)


def _calculate(function: Callable[..., Any], *values: Any) -> Any:
    """Times a large number, text would fill the memory."""
    for value in values:
        is_plain = isinstance(value, str | bytes | list | tuple)
        dtype = np.asarray(value).dtype if is_plain else getattr(value, "dtype", None)
        if getattr(dtype, "kind", "f") in "OSUT":
            raise TypeError("arithmetic takes numbers")
    return function(*values)


def _key(node: ast.expr) -> Any:
    match node:
        case ast.Constant(value=int() | str() as key):
            return key
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() as key)):
            return -key
        case ast.Name(id=name):
            return Named(name)
        case ast.Slice(lower=lower, upper=upper, step=None):
            ends = [None if end is None else _key(end) for end in (lower, upper)]
            if all(isinstance(end, int | None) for end in ends):
                return slice(*ends)
    raise _refusal(node)


class Named(str):
    """A key that is itself looked up, as `action` is in `observation.mask[action]`."""

    __slots__ = ()


def _refusal(node: ast.expr) -> ExpressionError:
    return ExpressionError(
        f"Cannot use {shorten(ast.unparse(node), 60)!r}. An expression has names, numbers, text, "
        "lists, arithmetic, comparisons, `in`, `and`, `or`, `not`, and functions such as abs(x)."
    )
