"""Single recorded values: copying them in, handing them out, and comparing them."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
from numpy import ndarray

from epviz.engine.leaves import Device, is_tensor, read_only, to_host

_NUMPY_NUMBERS = {np.dtype(code).type for code in "?" + np.typecodes["AllInteger"] + "efdg"}
NUMBERS = frozenset({int, float, bool, *_NUMPY_NUMBERS})
ATOMS = NUMBERS | {str, bytes, type(None), np.str_}
"""Types whose values cannot change, so that they need no copy."""
_NO_EQUALITY: Any = object.__eq__

Keys = tuple[Any, ...]
"""The keys and positions that lead to a part of a nested value."""
Parts = Iterable[tuple[Any, Any]] | None


def parts_of(value: Any) -> Parts:
    """The keys or positions of a dict, tuple or list, each with its part. None for a leaf."""
    if isinstance(value, dict):
        return value.items()
    return enumerate(value) if isinstance(value, (tuple, list)) else None


def named_parts(value: Any) -> Parts:
    """`parts_of` for showing: any mapping opens, fields have names, and a vector is one leaf."""
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return zip(value._fields, value, strict=True)
    return None if is_vector(value) else parts_of(value)


def is_vector(value: Any) -> bool:
    """Whether it is a list of numbers of one type."""
    kinds = set(map(type, value)) if isinstance(value, list) else set()
    return len(kinds) == 1 and issubclass(kinds.pop(), int | float | np.number)


def leaves_with_paths(
    value: Any,
    parts: Callable[[Any], Parts] = parts_of,
    *,
    depth: int | None = None,
    width: int | None = None,
) -> Iterator[tuple[Keys, Any]]:
    """Each leaf with the keys that lead to it. `parts` says what is a container.

    What lies `depth` keys down counts as a leaf, and a container gives its first `width` parts.

    >>> list(leaves_with_paths({"pos": (1, 2), "seen": True}))
    [(('pos', 0), 1), (('pos', 1), 2), (('seen',), True)]
    """
    found = None if depth == 0 else parts(value)
    if found is None:
        yield (), value
        return
    for key, part in islice(found, width):
        for keys, leaf in leaves_with_paths(part, parts, depth=depth and depth - 1, width=width):
            yield (key, *keys), leaf


def path_text(*keys: Any) -> str:
    """A path as users write it, such as `obs/pos`."""
    return "/".join(map(str, keys))


def descend(value: Any, path: list[str]) -> tuple[Any, list[str]]:
    """Follows a path as far as it goes: the part reached, and the rest. A key may hold slashes."""
    while path:
        names = names_in(value)
        taken = next((n for n in range(1, len(path) + 1) if "/".join(path[:n]) in names), 0)
        if not taken:
            break
        value, path = value[names["/".join(path[:taken])]], path[taken:]
    return value, path


def names_in(value: Any) -> dict[str, Any]:
    """The keys or positions of a container, by the text that addresses them."""
    if isinstance(value, Mapping):
        return {str(key): key for key in value}
    if isinstance(value, tuple | list):
        fields = {name: at for at, name in enumerate(getattr(value, "_fields", ()))}
        return {**{str(at): at for at in range(len(value))}, **fields}
    return {}


def rebuild(like: Any, children: Iterable[Any]) -> Any:
    """A dict, tuple, named tuple or list of the kind of `like`, with new children."""
    if isinstance(like, dict):
        kind = OrderedDict if isinstance(like, OrderedDict) else dict
        return kind(zip(like, children, strict=True))
    if isinstance(like, list):
        return list(children)
    return type(like)(*children) if hasattr(like, "_fields") else tuple(children)


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Maps over nested values. Unlike dm-tree, it takes dicts whose keys do not sort."""
    if type(value) is ndarray:
        return function(value)
    if isinstance(value, dict):
        return rebuild(value, [map_leaves(function, child) for child in value.values()])
    if isinstance(value, (tuple, list)):
        return rebuild(value, [map_leaves(function, child) for child in value])
    return function(value)


def leaves_of(value: Any) -> list[Any]:
    """The leaves that `map_leaves` visits."""
    if isinstance(value, (dict, tuple, list)):
        children = value.values() if isinstance(value, dict) else value
        return [leaf for child in children for leaf in leaves_of(child)]
    return [value]


def zip_leaves(function: Callable[[list[Any]], Any], values: Sequence[Any]) -> Any:
    """Calls `function` with the matching leaves of all values; ValueError if they do not match."""
    first, kinds = values[0], set(map(type, values))
    if kinds == {ndarray}:
        return function(list(values))
    if isinstance(first, dict):
        if not all(isinstance(value, dict) and value.keys() == first.keys() for value in values):
            raise ValueError("The values differ in their keys.")
        parts = [[value[key] for value in values] for key in first]
    elif isinstance(first, (tuple, list)):
        if not all(isinstance(value, (tuple, list)) for value in values):
            raise ValueError("The values differ in their nesting.")
        parts = [list(part) for part in zip(*values, strict=True)]
    else:
        if any(issubclass(kind, (dict, tuple, list)) for kind in kinds):
            raise ValueError("The values differ in their nesting.")
        return function(list(values))
    return rebuild(first, [zip_leaves(function, part) for part in parts])


def freeze(value: Any, devices: set[Device] | None = None) -> Any:
    """A private copy: arrays read-only, tensors detached. Adds the tensors' devices to `devices`.

    Envs reuse their buffers, so everything is copied when it is recorded. An object that refuses
    to be copied (a lock, an open file) is kept as it is.
    """
    kind = type(value)
    if kind is ndarray and not value.dtype.hasobject:
        value = value.copy()
        value.setflags(False)
        return value
    if kind in ATOMS:
        return value
    if kind is dict:
        return {key: freeze(child, devices) for key, child in value.items()}
    if isinstance(value, (dict, tuple, list)):
        children = value.values() if isinstance(value, dict) else value
        return rebuild(value, [freeze(child, devices) for child in children])
    if is_tensor(value):
        if devices is not None:
            devices.add(value.device)
        return value.detach().clone()
    own = _deep_copy(value)
    return value if own is value else read_only(own)


def thaw(value: Any) -> Any:
    """A frozen value in containers of its own, so that the caller cannot edit the record.

    Tensors and other objects cannot be made read-only, so they are copied.
    """
    kind = type(value)
    if kind is ndarray or kind in ATOMS:
        return value
    if kind is dict:
        return {key: thaw(child) for key, child in value.items()}
    return map_leaves(lambda leaf: leaf if type(leaf) is ndarray else freeze(leaf), value)


def copied(notes: Mapping[Any, Any] | None) -> dict[Any, Any]:
    """A deep copy of the user's own data, which stays editable. What refuses a copy is shared."""
    return {key: _deep_copy(value) for key, value in notes.items()} if notes else {}


def _deep_copy(value: Any) -> Any:
    try:
        return copy.deepcopy(value)
    except Exception:  # A foreign __deepcopy__ or __reduce__ can raise anything.
        return value


def device_in(value: Any) -> Device:
    """The device of the first tensor in a nested value, or None."""
    return next((leaf.device for leaf in leaves_of(value) if is_tensor(leaf)), None)


def on_host(value: Any) -> bool:
    """Whether a leaf can be read without waiting for a device."""
    return not is_tensor(value) or value.device.type == "cpu"


def same(a: Any, b: Any) -> bool:
    """Whether nothing on the host tells two values apart. NaN equals NaN.

    Tensors on other devices are compared by shape, so that no check waits for a device.
    """
    if a is b:
        return True
    if type(a) is ndarray and type(b) is ndarray and a.dtype == b.dtype != object:
        if a.shape == b.shape and a.tobytes() == b.tobytes():
            return True
    elif isinstance(a, dict) or isinstance(b, dict):
        both = isinstance(a, dict) and isinstance(b, dict)
        return both and a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    elif isinstance(a, (tuple, list)) or isinstance(b, (tuple, list)):
        sized = all(isinstance(x, (tuple, list)) or getattr(x, "ndim", 0) for x in (a, b))
        return sized and len(a) == len(b) and all(map(same, a, b))
    return _same_leaf(a, b)


def _same_leaf(a: Any, b: Any) -> bool:
    if type(a) in ATOMS and type(b) in ATOMS:
        return bool(a == b or (a != a and b != b))
    if not (on_host(a) and on_host(b)):
        return tuple(np.shape(a)) == tuple(np.shape(b))
    if type(a) is type(b) and type(a).__eq__ is _NO_EQUALITY:
        return True  # Copies of an object with no notion of equality.
    try:
        a, b = np.asarray(to_host(a)), np.asarray(to_host(b))
        if a.ndim and a.dtype == b.dtype == object:
            return a.shape == b.shape and all(map(same, a.flat, b.flat))
        return a.shape == b.shape and bool(np.all((a == b) | ((a != a) & (b != b))))
    except (TypeError, ValueError):
        return type(a) is type(b)
