"""The small language of `where`, the search box and rules: comparisons and arithmetic on names.

It is a subset of Python's syntax, and this module interprets it. Nothing reaches `eval`, and an
expression can only read the values that it is given.
"""

from __future__ import annotations

import ast
import difflib
import inspect
import keyword
import operator
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from epviz.wording import shorten

MAX_LENGTH = 1000

Reference = tuple[Any, ...]
"""A name, and the keys that follow it: `info.pos[0]` is ("info", "pos", 0)."""
Lookup = Callable[[Reference], Any]
_Node = Callable[[Lookup], Any]

_TOKENS = re.compile(
    r"""(?P<text>"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|`(?P<name>[^`]*)`"""
    r"|(?<![\w.])(?P<path>[^\W\d]\w*(?:/\w+)*)|(?<=\.)(?P<key>[^\W\d]\w*)|[\s\ufeff]"
)
_SLIPS = {
    r"=>|=<": "write >= and <=, in that order",
    r"<>|!==|===": "to compare, write == or !=",
    r"(?<![=!<>])=(?!=)": "to compare, write == and not =",
    r"&&|\|\||!(?!=)|\b(AND|OR|NOT)\b": "write `and`, `or` and `not`, in lower case",
    r"^\s*$": "it is empty",
}
_SYNTAX = "and", "or", "not", "in", "not in", "compare"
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
_ORDERS = ast.Lt, ast.LtE, ast.Gt, ast.GtE
_CONSTANTS = {"nan": np.nan, "inf": np.inf, "true": True, "false": False}


class ExpressionError(ValueError):
    """What is wrong with an expression, in words for whoever typed it."""


class Computed(NamedTuple):
    """A key that is itself worked out, as `action` is in `observation.mask[action]`."""

    text: str
    value: _Node

    def __str__(self) -> str:
        return self.text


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
        operations: The functions that it may call, and how "isnull" and the words of `_SYNTAX`
            work on its values. "and" and "or" get an iterator, so that they can stop early.
            "compare" gets an operator and its two sides.
        path_length: How many of the first words of something like `info/fuel/2` are one name.
            The rest divides it.
        require: Raises ExpressionError for a reference that cannot be looked up.
    """

    def __init__(
        self,
        text: str,
        operations: Mapping[str, Callable[..., Any]],
        path_length: Callable[[list[str]], int],
        require: Callable[[Reference], object],
    ) -> None:
        if len(text) > MAX_LENGTH:
            raise ExpressionError(f"Expected at most {MAX_LENGTH:,} characters, got {len(text):,}.")
        self.text, self._operations = text, operations
        self._path_length, self._require = path_length, require
        self.references: list[Reference] = []
        self._quoted: dict[str, str] = {}
        source = _TOKENS.sub(self._name_for, " ".join(text.splitlines())).strip()
        try:
            self._root = self._condition(ast.parse(source, mode="eval").body)
        except (SyntaxError, RecursionError, MemoryError) as error:
            cause = getattr(error, "msg", "it is nested too deep").partition(". ")[0]
            bare = _TOKENS.sub(lambda m: "x" if m["text"] or m["name"] else m[0], text)
            cause = next((say for slip, say in _SLIPS.items() if re.search(slip, bare)), cause)
            raise ExpressionError(f"Cannot read {shorten(text, 80)!r}: {cause}.") from None

    def __call__(self, lookup: Lookup) -> Any:
        return self._root(lookup)

    def _name_for(self, match: re.Match[str]) -> str:
        """Plain names in place of those that Python would refuse, divide or normalise."""
        if match["name"] is not None:
            return self._stand_in(match["name"])
        if key := match["key"]:
            return self._stand_in(key) if keyword.iskeyword(key) or not key.isascii() else key
        if not match["path"]:
            return match["text"] or " "
        words, names = match["path"].split("/"), []
        while words:
            length = self._path_length(words)
            name, words = "/".join(words[:length]), words[length:]
            is_plain = length == 1 and name != "return" and name.isascii()
            names.append(name if is_plain else self._stand_in(name))
        return "/".join(names)

    def _stand_in(self, name: str) -> str:
        self._quoted[plain := f"_quoted_{len(self._quoted)}_"] = name
        return f" {plain} "

    def _typed(self, node: ast.expr) -> str:
        return re.sub(r"_quoted_\d+_", lambda m: self._quoted.get(m[0], m[0]), ast.unparse(node))

    def _condition(self, node: ast.expr) -> _Node:
        """A list would always count as true, and `x < 0,5` is one."""
        if isinstance(node, ast.List | ast.Tuple | ast.Set):
            raise ExpressionError(
                f"{shorten(self.text, 80)!r} has a list in place of a condition. Write numbers as "
                "0.5 and 1000, and join conditions with `and` or `or`."
            )
        return self._build(node)

    def _build(self, node: ast.expr) -> _Node:
        match node:
            case ast.Constant(value=int() | float() | str() | None as value):
                return lambda _: value
            case ast.Name(id=name) if name in _CONSTANTS:
                return lambda _: _CONSTANTS[name]
            case ast.Name() | ast.Attribute() | ast.Subscript():
                self._require(reference := self._reference(node))
                self.references.append(reference)
                return lambda lookup: lookup(reference)
            case ast.List(elts=items) | ast.Tuple(elts=items) | ast.Set(elts=items):
                return self._apply(lambda *values: list(values), *items)
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                negate, test = self._operations["not"], self._condition(operand)
                return lambda lookup: negate(test(lookup))
            case ast.UnaryOp(op=op, operand=operand) if type(op) in _ARITHMETIC:
                return self._apply(partial(_calculate, _ARITHMETIC[type(op)]), operand)
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _ARITHMETIC:
                return self._apply(partial(_calculate, _ARITHMETIC[type(op)]), left, right)
            case ast.BoolOp(op=op, values=values):
                return self._join(type(op).__name__.lower(), list(map(self._condition, values)))
            case ast.Compare(left=left, ops=ops, comparators=rest):
                parts = list(map(self._compare, [left, *rest], ops, rest))
                return self._join("and", parts) if parts[1:] else parts[0]
            case ast.Call(func=ast.Name(id=name), args=[_, *_] as arguments, keywords=[]):
                return self._apply(self._function(name, arguments), *arguments)
            case ast.BinOp(op=ast.BitAnd() | ast.BitOr()) | ast.UnaryOp(op=ast.Invert()):
                raise ExpressionError("Write `and`, `or` and `not` in place of &, | and ~.")
        raise self._refusal(node)

    def _function(self, name: str, arguments: list[ast.expr]) -> Callable[..., Any]:
        require_known(name, [f for f in self._operations if f not in _SYNTAX], "function")
        try:
            inspect.signature(function := self._operations[name]).bind(*arguments)
        except TypeError:
            raise ExpressionError(f"{name}() takes one value, got {len(arguments)}.") from None
        return function

    def _apply(self, function: Callable[..., Any], *nodes: ast.expr) -> _Node:
        parts = list(map(self._build, nodes))
        return lambda lookup: function(*[part(lookup) for part in parts])

    def _join(self, word: str, parts: list[_Node]) -> _Node:
        function = self._operations[word]
        return lambda lookup: function(part(lookup) for part in parts)

    def _compare(self, left: ast.expr, op: ast.cmpop, right: ast.expr) -> _Node:
        kinds: dict[type, type] = {ast.Is: ast.Eq, ast.IsNot: ast.NotEq}
        kind = kinds.get(type(op), type(op))
        if kind in (ast.In, ast.NotIn):
            return self._apply(self._operations["in" if kind is ast.In else "not in"], left, right)
        for one, other in ((left, right), (right, left)):
            match other:
                case ast.Name(id="nan"):
                    raise ExpressionError("Nothing compares with nan. Write isnan(x).")
                case ast.Constant(value=None) if kind in (ast.Eq, ast.NotEq):
                    is_null, negate = self._operations["isnull"], self._operations["not"]
                    test = is_null if kind is ast.Eq else lambda x: negate(is_null(x))  # noqa: B023
                    return self._apply(test, one)
        if isinstance(right, ast.Name) and right.id not in _CONSTANTS and kind not in _ORDERS:
            try:
                self._require(self._reference(right))
            except ExpressionError as error:
                hint = f"If it is text, write {self._typed(right)!r} with the quotes."
                raise ExpressionError(f"{error} {hint}") from None
        return self._apply(partial(self._operations["compare"], _COMPARISONS[kind]), left, right)

    def _reference(self, node: ast.expr) -> Reference:
        match node:
            case ast.Name(id=name):
                return (self._quoted.get(name, name),)
            case ast.Attribute(value=value, attr=key):
                return *self._reference(value), self._quoted.get(key, key)
            case ast.Subscript(value=value, slice=index):
                parts = index.elts if isinstance(index, ast.Tuple) else [index]
                keys = tuple(map(self._key, parts))
                # After a slice, the next key is for the next axis, so they have to stay together.
                is_joint = any(isinstance(key, slice) for key in keys[:-1])
                return *self._reference(value), *([keys] if is_joint else keys)
        raise self._refusal(node)

    def _key(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=int() | str() as key):
                return key
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() as key)):
                return -key
            case ast.Slice(lower=lower, upper=upper, step=None):
                ends = [None if end is None else self._key(end) for end in (lower, upper)]
                if all(isinstance(end, int | None) for end in ends):
                    return slice(*ends)
        return Computed(self._typed(node), self._build(node))

    def _refusal(self, node: ast.expr) -> ExpressionError:
        return ExpressionError(
            f"Cannot use {shorten(self._typed(node), 60)!r}. An expression has names, numbers, "
            "text, lists, arithmetic, comparisons, `in`, `and`, `or`, `not`, and functions such "
            "as abs(x)."
        )


def _calculate(function: Callable[..., Any], *values: Any) -> Any:
    return function(*map(widened, values))


def widened(value: Any) -> Any:
    """In a type that has room for arithmetic. As a uint8, 3 - 5 would be 254."""
    if isinstance(value, str | bytes | list | tuple | bool):
        value = np.asarray(value)
    dtype = getattr(value, "dtype", None)
    kind, size = getattr(dtype, "kind", ""), getattr(dtype, "itemsize", 8)
    if kind in ("O", "S", "U", "T"):  # Times a large number, text would fill the memory.
        raise TypeError("arithmetic takes numbers")
    if kind == "b" or (kind in ("i", "u") and size < 8):
        return value.astype(np.int64 if isinstance(dtype, np.dtype) else "Int64")
    return value.astype(float) if kind == "u" or (kind == "f" and size < 4) else value
