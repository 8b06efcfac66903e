"""Keeps what an info merely refers to, such as the env's whole world, out of the record."""

import gc
import sys
from collections import deque
from collections.abc import Mapping
from enum import Enum
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from gymnasium import Space

from epviz.engine.leaves import is_array, is_object
from epviz.engine.values import ATOMS, leaves_of, map_leaves
from epviz.wording import shorten

MAX_OBJECT_BYTES = 1 << 18
_PLAIN: tuple[Any, ...] = (*ATOMS, bytearray, Space)
_DATA: tuple[Any, ...] = (*_PLAIN, list, tuple, set, frozenset, deque, Mapping)
_NOT_COPIED = (type, ModuleType, FunctionType, BuiltinFunctionType, Enum)


def without_large_objects(info: Any) -> Any:
    """The info with a repr for each large object, or the very same info if it has none."""
    large = {id(leaf) for leaf in leaves_of(info) if _is_large_object(leaf)}
    return map_leaves(lambda v: _text(v) if id(v) in large else v, info) if large else info


def _is_large_object(leaf: Any) -> bool:
    """Whether a deep copy would be large. Data that a file can hold is kept at any size."""
    if type(leaf) in ATOMS:
        return False
    size, seen, pending = 0, {}, [(leaf, False)]  # Each with whether it lies inside an object.
    while pending and size <= MAX_OBJECT_BYTES:
        part, inside = pending.pop()
        if id(part) in seen or isinstance(part, _NOT_COPIED):
            continue
        seen[id(part)] = part  # Kept, so that nothing else gets its id.
        if is_array(part):
            size += part.nbytes if inside else 0
            held = part.flat if is_object(part) else ()
        elif inside or not isinstance(part, _DATA):
            size, inside = size + sys.getsizeof(part), True
            held = gc.get_referents(part) if size <= MAX_OBJECT_BYTES else ()
        else:
            held = () if isinstance(part, _PLAIN) else part
            held = held.items() if isinstance(held, Mapping) else held
        pending += [(child, inside) for child in held]
    return size > MAX_OBJECT_BYTES


def _text(value: Any) -> str:
    try:
        return f"<not stored: {shorten(repr(value), 1000)}>"
    except Exception:  # A foreign __repr__ can raise anything.
        return f"<not stored: {object.__repr__(value)}>"
