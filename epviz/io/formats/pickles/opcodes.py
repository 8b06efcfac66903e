"""A pickle's opcodes as a graph of plain nodes. Nothing is imported, called or even hashed.

The standard unpicklers cannot be used for this, whatever their `find_class`: they size their memo
and buffers as the file tells them, and hash keys that can take for ever or overflow the C stack.
"""

from __future__ import annotations

import pickletools
from typing import IO, Any, NamedTuple

from epviz.engine.errors import UnsupportedError
from epviz.io.formats.contract import Tell, untold


class Name(NamedTuple):
    """A class or function that the pickle refers to."""

    module: str
    name: str


class Node:
    """What calling `maker` with `args` would give, and all that the pickle then puts into it."""

    __slots__ = ("args", "items", "maker", "new", "pairs", "state")

    def __init__(self, maker: Any, args: Any = (), new: bool = False) -> None:
        self.maker, self.args = maker, args
        self.new = new  # The arguments go to the class's `__new__` alone.
        self.state: Any = None
        self.items: list[Any] = []
        self.pairs: list[Any] = []  # Keys and values in turn.


DICT, SET, FROZENSET = (Name("builtins", name) for name in ("dict", "set", "frozenset"))
PERSISTENT = Name("pickle", "persistent_id")

_LITERALS = frozenset(
    {"INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"}
    | {"STRING", "BINSTRING", "SHORT_BINSTRING", "BINBYTES", "SHORT_BINBYTES", "BINBYTES8"}
    | {"UNICODE", "SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8", "BYTEARRAY8", "NONE"}
)
_GETS = frozenset({"GET", "BINGET", "LONG_BINGET"})
_PUTS = frozenset({"PUT", "BINPUT", "LONG_BINPUT"})
_CONSTANTS = {"NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TUPLES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_MARKED = frozenset(
    {"TUPLE", "LIST", "DICT", "FROZENSET", "APPENDS", "SETITEMS", "ADDITEMS", "POP_MARK"}
    | {"INST", "OBJ"}
)


def parse(file: IO[bytes], tell: Tell = untold) -> Any:
    """The next pickle of a file in memory, as atoms, lists, tuples, `Name`s and `Node`s."""
    stack: list[Any] = []
    outer: list[list[Any]] = []
    memo: dict[int, Any] = {}
    for opcode, arg, position in pickletools.genops(file):
        code = opcode.name
        if code == "MEMOIZE":
            memo[len(memo)] = stack[-1]
        elif code in _LITERALS:
            stack.append(arg)
        elif code in _GETS:
            stack.append(memo[arg])  # type: ignore[index]
        elif code in _PUTS:
            memo[arg] = stack[-1]  # type: ignore[index]
        elif code == "MARK":
            outer.append(stack)
            stack = []
        elif code in _MARKED:
            items, stack = stack, outer.pop()
            _use_marked(code, arg, items, stack)
        elif code in _TUPLES:
            size = _TUPLES[code]
            if len(stack) < size:
                raise ValueError("a tuple lacks items")
            stack[-size:] = [tuple(stack[-size:])]
        elif code in _CONSTANTS:
            stack.append(_CONSTANTS[code])
        elif code == "POP" and not stack:
            stack = outer.pop()
        elif code == "FRAME":
            tell(position or 0)
        else:
            _step(code, arg, stack)
    return stack[-1]


def _step(code: str, arg: Any, stack: list[Any]) -> None:
    match code:
        case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
            if code == "NEWOBJ_EX":
                stack.pop()
            args = stack.pop()
            if type(args) is not tuple:
                raise ValueError("a call's arguments are not a tuple")
            stack[-1] = Node(stack[-1], args, code == "NEWOBJ")
        case "EMPTY_DICT":
            stack.append(Node(DICT))
        case "EMPTY_LIST":
            stack.append([])
        case "BUILD":
            state = stack.pop()
            _node(stack[-1]).state = state
        case "SETITEM":
            value, key = stack.pop(), stack.pop()
            _node(stack[-1]).pairs += key, value
        case "APPEND":
            item = stack.pop()
            _items(stack[-1]).append(item)
        case "STACK_GLOBAL":
            name, module = stack.pop(), stack.pop()
            if type(name) is not str or type(module) is not str:
                raise ValueError("a name is not text")
            stack.append(Name(module, name))
        case "GLOBAL":
            stack.append(Name(*arg.split(" ", 1)))
        case "EMPTY_SET":
            stack.append(Node(SET))
        case "POP":
            stack.pop()
        case "DUP":
            stack.append(stack[-1])
        case "BINPERSID" | "PERSID":
            stack.append(Node(PERSISTENT, (stack.pop() if code == "BINPERSID" else arg,)))
        case "EXT1" | "EXT2" | "EXT4":
            stack.append(Name("copyreg", f"extension_{arg}"))
        case "NEXT_BUFFER":
            raise UnsupportedError("its arrays were written out of band, and are not in the file")
        case "PROTO" if arg > 5:
            raise UnsupportedError(f"it has protocol {arg}, and epviz reads up to protocol 5")


def _use_marked(code: str, arg: Any, items: list[Any], stack: list[Any]) -> None:
    match code:
        case "TUPLE":
            stack.append(tuple(items))
        case "SETITEMS":
            _node(stack[-1]).pairs += items
        case "APPENDS" | "ADDITEMS":
            _items(stack[-1]).extend(items)
        case "LIST":
            stack.append(items)
        case "DICT":
            stack.append(Node(DICT))
            stack[-1].pairs = items
        case "FROZENSET":
            stack.append(Node(FROZENSET, (items,)))
        case "INST":
            stack.append(Node(Name(*arg.split(" ", 1)), tuple(items)))
        case "OBJ":
            stack.append(Node(items[0], tuple(items[1:])))


def _node(target: Any) -> Node:
    if type(target) is not Node:
        raise ValueError(f"it changes a {type(target).__name__} as if that were an object")
    return target


def _items(target: Any) -> list[Any]:
    return target if type(target) is list else _node(target).items
