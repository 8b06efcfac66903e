"""Reading pickles as data. Nothing that a file names is ever imported or called.

Python's containers and numpy's arrays are rebuilt, and torch tensors become arrays. Every other
object becomes a `StandIn`, and so does a reference from a value to itself, so that the result has
no cycles. Its depth, and its size with all shared references written out, are within `limits`.
"""

from __future__ import annotations

import collections
import io
import reprlib
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from gymnasium.spaces import GraphInstance

from epviz.engine.errors import UnsupportedError
from epviz.io import limits
from epviz.io.formats.contract import Tell, untold
from epviz.io.formats.pickles import ndarrays, opcodes
from epviz.io.formats.pickles.ndarrays import OBJECT_BYTES
from epviz.io.formats.pickles.opcodes import Name, Node

Storages = Callable[[str], bytes]
"""The bytes of a storage by its key, for a pickle that `torch.save` wrote."""

_NUMBERS = frozenset({type(None), bool, int, float})
_TEXTS = frozenset({str, bytes, bytearray})
_OLD_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
_RENAMED = {  # In 2020, Ray had its own version of numpy's function.
    "ray.cloudpickle.cloudpickle_fast._numpy_frombuffer": "numpy._frombuffer"
}
_FOLLOWED = ("ray.", "gym", "numpy.", "torch.", "builtins.", "collections.", "epviz.")
_MAX_STRANGERS = 5
"""Objects of other packages are followed this many deep. An info may hold a whole simulator."""
_DAMAGE = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)


class StandIn:
    """An object that was not rebuilt: the name of its class, and what it was to be made from."""

    __slots__ = ("args", "name", "state")

    def __init__(self, name: str, args: tuple[Any, ...] | None = None, state: Any = None) -> None:
        self.name, self.args, self.state = name, args, state

    @property
    def attributes(self) -> dict[Any, Any]:
        """Its `__dict__` and its slots."""
        parts = self.state if type(self.state) is tuple else (self.state,)
        return {k: v for part in parts if isinstance(part, dict) for k, v in part.items()}

    def __repr__(self) -> str:
        return _BRIEF.repr(self)


class _Brief(reprlib.Repr):
    def repr_StandIn(self, value: StandIn, level: int) -> str:
        if value.args is None:
            return value.name
        if level <= 3:
            return f"{value.name}(...)"
        parts = [self.repr1(arg, level - 1) for arg in value.args[:8]]
        named = [item for item in value.attributes.items() if type(item[0]) is str]
        parts += [f"{key[:40]}={self.repr1(item, level - 1)}" for key, item in named[:8]]
        more = ", ..." if max(len(named), len(value.args)) > 8 else ""
        return f"{value.name}({', '.join(parts)}{more})"


_BRIEF = _Brief()
_BRIEF.maxstring = _BRIEF.maxother = 80


def loads(data: bytes) -> Any:
    """The value of the pickle that `data` starts with.

    Raises:
        ValueError: It is damaged, or beyond a limit. The text can follow the name of a file.
    """
    return _next(io.BytesIO(data), _Builder(len(data)), untold)


def load_all(data: bytes, tell: Tell = untold, storages: Storages | None = None) -> Iterator[Any]:
    """The values of pickles that follow each other."""
    file, builder = io.BytesIO(data), _Builder(len(data), storages)
    end = len(data.rstrip(b"\r\n"))
    yield _next(file, builder, tell)
    while file.tell() < end:
        yield _next(file, builder, tell)


def _next(file: io.BytesIO, builder: _Builder, tell: Tell) -> Any:
    try:
        return builder.build_root(opcodes.parse(file, tell))
    except UnsupportedError:
        raise
    except _DAMAGE as error:
        detail = str(error) if isinstance(error, ValueError) else repr(error)
        raise ValueError(f"the pickle is cut short or damaged ({detail[:200]})") from error


class _Builder:
    """Turns a graph of nodes into values, and counts what they would cost if nothing was shared."""

    def __init__(self, size: int, storages: Storages | None = None) -> None:
        self._limit = limits.MAX_SHARED_BYTES + limits.MAX_GROWTH * size
        self._storages = storages
        self._stored: dict[str, Any] = {}
        self._spent = self._deepest = self._strangers = 0
        self._built: dict[int, tuple[Any, int, int]] = {}  # The value, its cost and its height.

    def build_root(self, node: Any) -> Any:
        self._built = {}
        return self._each([node], 0)[0]

    def _spend(self, size: int) -> None:
        self._spent += size
        if self._spent > self._limit:
            raise UnsupportedError(
                f"with its shared references written out, {limits.too_large(self._limit)}"
            )

    def _each(self, nodes: Any, depth: int) -> list[Any]:
        values, size = [], OBJECT_BYTES * len(nodes)
        for node in nodes:
            kind = type(node)
            if kind in _TEXTS:
                size += len(node)
            elif kind not in _NUMBERS:
                node = self._build(node, depth)
            values.append(node)
        self._spend(size)
        return values

    def _build(self, node: Any, depth: int) -> Any:
        known = self._built.get(id(node))
        if depth + (known[2] if known else 0) > limits.MAX_DEPTH:
            raise limits.too_deep()
        if known:
            self._spend(known[1])
            self._deepest = max(self._deepest, depth + known[2])
            return known[0]
        self._built[id(node)] = _CYCLE
        before, deepest, self._deepest = self._spent, self._deepest, depth
        value: Any
        if type(node) is list:
            value = self._each(node, depth + 1)
        elif type(node) is tuple:
            value = tuple(self._each(node, depth + 1))
        elif type(node) is Name:
            value = StandIn(_name(node))
        else:
            value = self._object(node, depth + 1)
        cost = 0 if _stays_shared(value) else self._spent - before
        self._built[id(node)] = value, cost, self._deepest - depth
        self._deepest = max(self._deepest, deepest)
        return value

    def _object(self, node: Node, depth: int) -> Any:
        if node.maker is opcodes.DICT and node.state is None:
            return self._dict(node, depth)
        name, args = _name(node.maker), node.args
        is_tuple = node.new and len(args) > 1  # A named tuple. The file lacks its fields' names.
        if name == "copyreg._reconstructor":
            is_tuple = _name(args[1]) == "builtins.tuple" and type(args[2]) is tuple
            given = () if args[2] is None else args[2:]
            name, args = _name(args[0]), args[2] if is_tuple else given
        elif name == "copyreg.__newobj__":
            name, args = _name(args[0]), args[1:]
        name = _RENAMED.get(name, name)
        if "cloudpickle" in name or name.startswith("dill."):  # Code, and all that it refers to.
            return StandIn(_name(node))
        stranger = not name.startswith(_FOLLOWED)
        if stranger and self._strangers >= _MAX_STRANGERS:
            return StandIn(f"{name}(...)")
        self._strangers += stranger
        *built, state = self._each((*args, node.state), depth)
        pairs = self._dict(node, depth) if node.pairs else {}
        items = self._each(node.items, depth) if node.items else []
        self._strangers -= stranger
        if name.startswith(("numpy.", "torch.", "pickle.")):
            value = self._array(name, built, state)
        else:
            value = _plain(name, built, state, pairs, items)
        if value is not NotImplemented:
            return value
        return tuple(built) if is_tuple and state is None else StandIn(name, tuple(built), state)

    def _dict(self, node: Node, depth: int) -> dict[Any, Any]:
        flat = self._each(node.pairs, depth)
        return dict(zip(flat[::2], flat[1::2], strict=True))

    def _array(self, name: str, args: list[Any], state: Any) -> Any:
        match name.rpartition(".")[2], args:
            case "dtype", [StandIn(name="numpy.record" | "numpy.rec.record"), *_]:
                return ndarrays.dtype_from("V0", state)  # The state has the fields and the size.
            case "dtype", [StandIn(), *_]:
                return NotImplemented
            case "dtype", [code, *_]:
                return ndarrays.dtype_from(code, state)
            case "_reconstruct" | "_frombuffer", _ if _has_foreign_dtype(state or args[1:]):
                return NotImplemented
            case "_reconstruct", _:
                if state is None:
                    raise ValueError("an array lacks its data")
                shape, dtype, fortran, data = state[-4:]
                return ndarrays.array_from(data, dtype, shape, bool(fortran), self._spend)
            case "_frombuffer", [data, dtype, shape, order, *axes]:
                array = ndarrays.array_from(data, dtype, shape, order == "F", self._spend)
                return array.transpose(axes[0]) if order == "K" and axes else array
            case "scalar", [np.dtype() as dtype, data] if not dtype.hasobject:
                return ndarrays.array_from(data, dtype, (), False, self._spend)[()]
            case "ndarray", _:
                raise ValueError("an array lacks its data")
            case "_load_from_bytes", [bytes(data)]:
                return ndarrays.storage_from(data, self._spend)
            case "persistent_id", [("storage", StandIn() as kind, str(key), *_)] if self._storages:
                if key not in self._stored:
                    kind_name = kind.name.rpartition(".")[2]
                    self._stored[key] = ndarrays.storage_values(kind_name, self._storages(key))
                    self._limit += limits.MAX_GROWTH * self._stored[key].nbytes
                return self._stored[key]
            case "_rebuild_tensor" | "_rebuild_tensor_v2", [storage, offset, shape, strides, *_]:
                return ndarrays.tensor_from(storage, offset, shape, strides, self._spend)
            case "_rebuild_parameter" | "_rebuild_parameter_with_state", [tensor, *_]:
                return tensor
        return NotImplemented


_CYCLE = StandIn("a reference to a value around this one"), 0, 0


def _plain(name: str, args: list[Any], state: Any, pairs: dict[Any, Any], items: list[Any]) -> Any:
    """A value of the standard library, or NotImplemented."""
    match name, args:
        case "collections.OrderedDict", [] | [list()]:
            return collections.OrderedDict([*(args[0] if args else ()), *pairs.items()])
        case "collections.defaultdict" | "builtins.dict", _:
            return pairs
        case "collections.Counter", [dict(counts)]:
            return counts
        case "collections.deque", _:
            return collections.deque([*(args[0] if args else ()), *items])
        case "builtins.set" | "builtins.frozenset", [] | [list() | tuple()]:
            members = [*(args[0] if args else ()), *items]
            return set(members) if name == "builtins.set" else frozenset(members)
        case "_codecs.encode", [str(text), "latin1"]:
            return text.encode("latin-1")
        case "builtins.bytes" | "builtins.bytearray", [] | [bytes()]:
            return (bytes if name == "builtins.bytes" else bytearray)(*args)
        case "builtins.complex", [float(real), float(imaginary)]:
            return complex(real, imaginary)
        case "uuid.UUID", [] if type(state) is dict:
            return uuid.UUID(int=state["int"])
        case "gymnasium.spaces.graph.GraphInstance", [_, _, _]:
            return GraphInstance(*args)
    return pairs or items or NotImplemented  # A subclass of dict or list keeps its content.


def _name(node: Any, hops: int = 4) -> str:
    """The dotted name of a class or function, also of one that was pickled by value."""
    if type(node) is Name:
        return f"{_OLD_MODULES.get(node.module, node.module[:200])}.{node.name[:200]}"
    if type(node) is not Node or not hops:
        return "unknown"
    maker = _name(node.maker, hops - 1)
    texts = [arg[:200] for arg in node.args[:3] if type(arg) is str]
    if maker == "builtins.getattr" and texts:
        return f"{_name(node.args[0], hops - 1)}.{texts[0]}"
    if "_make_skeleton" in maker and texts:
        return texts[0]
    return "function" if "function" in maker else maker


def _has_foreign_dtype(parts: Any) -> bool:
    return any(type(part) is StandIn for part in parts)


def _stays_shared(value: Any) -> bool:
    """Whether later references cost nothing: those to dtypes and to spaces without parts."""
    if type(value) is StandIn:
        return value.name.startswith("gym") and value.name.endswith(("Box", "Discrete", "Text"))
    return isinstance(value, np.dtype) and value.kind != "V"
