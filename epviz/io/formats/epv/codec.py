"""Python values as JSON plus flat arrays, and back. docs/files.md describes the encoding.

Decoding builds only the types that are named here. It imports and calls nothing that a file names.
"""

from __future__ import annotations

import collections
import enum
import importlib.util
import math
import sys
import uuid
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from epviz.engine import leaves
from epviz.engine.rllib_layout.space_dicts import space_from_dict, space_to_dict
from epviz.extras import require
from epviz.io.limits import MAX_DEPTH
from epviz.io.surroundings import looks_around

_WORTH_BORROWING = 1024  # Bytes. Smaller arrays are quicker to copy than to write one by one.
_CODES = ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")
DTYPES = {code: np.dtype(f"<{code}") for code in _CODES}
"""Those that have a pool or a column of their own."""
_POOL_OF = {dtype: dtype.name for dtype in DTYPES.values()}
_PLAIN = frozenset({type(None), bool, int, str})
_TEXT = frozenset({str})
_NESTED = frozenset({dict, list})
_NO_KEYS = (Mapping, list, set, collections.deque, np.ndarray)
_NAMESPACES = (type(sys), type)
_COLLECTIONS: dict[str, Callable[[Any], Any]] = {
    "list": list,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "deque": collections.deque,
}


class Unstored(str):
    """The repr of a value that a capture could not store."""

    __slots__ = ()

    def __repr__(self) -> str:
        return f"<not stored: {self}>"


class UnstorableError(ValueError):
    """A value that the format has no place for. `path` leads to it from the encoded value."""

    def __init__(self, what: str) -> None:
        super().__init__(what)
        self.what = what
        self.path: list[Any] = []


class Pool:
    """The bytes of arrays of one dtype, one after the other."""

    def __init__(self) -> None:
        self.size = 0
        self._parts: list[bytearray | NDArray[Any]] = []

    def add(self, array: NDArray[Any], borrow: bool) -> None:
        if borrow and array.nbytes >= _WORTH_BORROWING:
            self._parts.append(array)
        elif self._parts and isinstance(last := self._parts[-1], bytearray):
            last += array.tobytes()
        else:
            self._parts.append(bytearray(array.tobytes()))
        self.size += array.nbytes

    def add_bytes(self, data: bytes) -> None:
        if len(data) < _WORTH_BORROWING and self._parts and type(self._parts[-1]) is bytearray:
            self._parts[-1] += data
            self.size += len(data)
        else:
            self.add(np.frombuffer(data, np.uint8), borrow=True)

    def blocks(self) -> Iterator[Any]:
        """Its bytes in order, as buffers."""
        for part in self._parts:
            yield part if isinstance(part, bytearray) else part.ravel().view(np.uint8).data


class Encoder:
    """Turns values into JSON-ready data, and copies their arrays into a pool for each dtype.

    Args:
        on_unstorable: If given, it is told of each value that cannot be stored, whose repr is
            stored instead. Otherwise such a value raises `UnstorableError`.
        borrow: Large arrays are not copied, and must not change until they have been taken.
    """

    def __init__(
        self, on_unstorable: Callable[[str], None] | None = None, borrow: bool = False
    ) -> None:
        self._on_unstorable, self._borrow = on_unstorable, borrow
        self._pools: dict[str, Pool] = {}
        self._spaces: list[Any] = []
        self._space_numbers: dict[int, int] = {}
        self._described: dict[int, tuple[Any, Any]] = {}  # It keeps the space, and so its id.

    @property
    def size(self) -> int:
        return sum(pool.size for pool in self._pools.values())

    def take(self) -> tuple[dict[str, NDArray[Any]], list[Any]]:
        """`take_pools`, as the arguments of a `Decoder`."""
        pools, table = self.take_pools()
        joined = {name: bytearray().join(pool.blocks()) for name, pool in pools.items()}
        return {name: np.frombuffer(data, name) for name, data in joined.items()}, table

    def take_pools(self) -> tuple[dict[str, Pool], list[Any]]:
        """The pools and the table of spaces for all that was encoded since the last call."""
        pools, table = self._pools, self._spaces
        self._pools, self._spaces, self._space_numbers = {}, [], {}
        if len(self._described) > 1000:
            self._described.clear()
        return pools, table

    def encode(self, value: Any, depth: int = 0) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if kind is float:
            return value if math.isfinite(value) else ["float", repr(value)]
        if depth > MAX_DEPTH:
            raise UnstorableError(f"a value nested over {MAX_DEPTH} deep, or inside itself")
        if kind is np.ndarray and value.dtype in _POOL_OF:
            return ["array", *self._pool(value)]
        if kind is dict and _TEXT.issuperset(map(type, value)):
            if _PLAIN.issuperset(map(type, value.values())):
                return value.copy()
            return dict(zip(value, self._each(value, value.values(), depth), strict=True))
        if kind is list:
            return self._list(value, depth)
        if (number := self._space_numbers.get(id(value))) is not None:
            return ["space", number]
        return self._other(value, depth)

    def _each(self, keys: Any, values: Any, depth: int) -> list[Any]:
        done: list[Any] = []
        try:
            for value in values:
                done.append(value if type(value) in _PLAIN else self.encode(value, depth + 1))
        except UnstorableError as error:
            error.path.insert(0, len(done) if keys is None else list(keys)[len(done)])
            raise
        return done

    def _pool(self, array: NDArray[Any]) -> tuple[str, tuple[int, ...], int]:
        """Adds an array to its pool: the dtype's name, the shape, and the offset in the pool."""
        name = _POOL_OF.get(array.dtype)
        if (pool := self._pools.get(name or "uint8")) is None:
            pool = self._pools[name or "uint8"] = Pool()
        offset = pool.size // (array.itemsize if name else 1)
        pool.add(array, self._borrow)
        return name or array.dtype.str, array.shape, offset

    def _list(self, value: list[Any], depth: int) -> Any:
        kinds = set(map(type, value))
        if kinds <= _PLAIN or (kinds == {float} and all(map(math.isfinite, value))):
            return ["plain", list(value)]
        if len(kinds) == 1 and isinstance(first := value[0], np.ndarray | np.generic):
            layouts = {(row.dtype, row.shape) for row in value}
            is_row = isinstance(first, np.generic) or (type(first) is np.ndarray and first.ndim)
            if is_row and len(layouts) == 1 and first.dtype in _POOL_OF and first.size:
                if not (self._borrow and first.nbytes >= _WORTH_BORROWING):
                    return ["rows", *self._pool(np.array(value))]
                (name, shape, offset), *_ = map(self._pool, value)
                return ["rows", name, (len(value), *shape), offset]
        return ["list", *self._each(None, value, depth)]

    def _other(self, value: Any, depth: int) -> Any:
        if isinstance(value, spaces.Space):
            return self._space(value, depth)
        if isinstance(value, Mapping):
            self._require_hashable(value)
            tag = "ordered" if isinstance(value, collections.OrderedDict) else "dict"
            return [tag, self._each(value, value, depth), self._each(value, value.values(), depth)]
        if isinstance(value, np.ndarray | np.generic):
            return self._numpy(value, depth)
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            parts = self._each(value._fields, value, depth)
            return ["named", type(value).__name__, list(value._fields), parts]
        for tag, kind in _COLLECTIONS.items():
            if isinstance(value, kind):  # type: ignore[arg-type]
                if tag.endswith("set"):
                    self._require_hashable(value)
                return [tag, *self._each(None, value, depth)]
        if leaves.is_tensor(value):
            return self._tensor(value)
        if isinstance(value, Unstored):
            return ["unstored", str(value)]
        if isinstance(value, bytes | bytearray):
            return ["bytes", *self._pool(np.frombuffer(value, np.uint8))]
        if isinstance(value, complex):
            return ["complex", repr(value)]
        if isinstance(value, enum.Enum) and type(value).__members__.get(value.name) is value:
            return ["enum", type(value).__module__, type(value).__qualname__, value.name]
        if isinstance(value, uuid.UUID):
            return ["uuid", value.hex]
        if isinstance(value, str):  # A subclass of text or of a number is stored as what it equals.
            return str.__str__(value)
        if isinstance(value, int | float):
            return self.encode(int(value) if isinstance(value, int) else float(value))
        return self._unstorable(value)

    def _require_hashable(self, keys: Any) -> None:
        """A hashable kind of dict or list would come back as a plain one, which is no key."""
        for key in keys:
            if isinstance(key, tuple):
                self._require_hashable(key)
            elif type(key) not in _PLAIN and isinstance(key, _NO_KEYS):
                raise UnstorableError(f"a container with a {type(key).__qualname__} as a key")

    def _numpy(self, value: Any, depth: int) -> Any:
        array = np.asarray(value)
        if array.dtype.kind == "O":
            return ["objects", array.shape, self._each(None, array.ravel(), depth)]
        if array.dtype.kind not in "biufcmMSU" or isinstance(value, np.ma.MaskedArray):
            return self._unstorable(value)
        return ["scalar" if isinstance(value, np.generic) else "array", *self._pool(array)]

    def _tensor(self, value: Any) -> Any:
        torch = sys.modules["torch"]
        if value.device.type == "meta" or value.layout != torch.strided or value.is_quantized:
            return self._unstorable(value, "a meta, sparse or quantized tensor")
        value = value.detach().cpu().resolve_conj().contiguous()
        name = str(value.dtype).removeprefix("torch.")
        try:
            bits = value.numpy()
        except TypeError:  # numpy lacks the type, so its bits are stored.
            bits = value.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[value.element_size()])
            bits = bits.numpy()
        return ["tensor", name, *self._pool(bits)]

    def _space(self, space: Any, depth: int) -> Any:
        if id(space) not in self._described:
            try:
                description = _description(space, depth)
            except ValueError:
                self._unstorable(space)
                description = None
            self._described[id(space)] = space, description
        if id(space) not in self._space_numbers:
            self._space_numbers[id(space)] = len(self._spaces)
            self._spaces.append(self._described[id(space)][1])
        return ["space", self._space_numbers[id(space)]]

    def _unstorable(self, value: Any, what: str | None = None) -> Any:
        what = what or f"a {type(value).__module__}.{type(value).__qualname__}"
        if self._on_unstorable is None:
            raise UnstorableError(what)
        self._on_unstorable(what)
        try:
            return ["unstored", repr(value)[:1000]]
        except Exception:
            return ["unstored", what]


def _description(space: Any, depth: int) -> Any:
    """Raises ValueError unless the space can be read back from it."""
    description = Encoder().encode(space_to_dict(space), depth)
    try:
        Decoder({}, [description]).decode(["space", 0])
    except (TypeError, LookupError, AssertionError) as error:
        raise ValueError(str(error)) from error
    return description


class Decoder:
    """Reverses an `Encoder`. Malformed data raises ValueError, TypeError or a LookupError."""

    def __init__(self, pools: Mapping[str, NDArray[Any]], spaces_table: list[Any]) -> None:
        self._pools, self._table = pools, spaces_table
        self._spaces: dict[int, Any] = {}

    def decode(self, data: Any, depth: int = 0) -> Any:
        if (kind := type(data)) not in _NESTED:
            return data
        if depth > 2 * MAX_DEPTH:
            raise ValueError(f"a value is nested over {MAX_DEPTH} deep")
        if kind is dict:
            found = data.copy()
            for key, item in data.items():
                if type(item) in _NESTED:
                    found[key] = self.decode(item, depth + 1)
            return found
        match data:
            case ["space", number] if type(number) is int:
                if number not in self._spaces:
                    self._spaces[number] = self.space(self._table[number], depth + 1)
                return self._spaces[number]
            case ["plain", list(items)]:
                return list(items)
            case ["array", *where]:
                return self._array(*where)
            case ["rows", *where] if (rows := self._array(*where)).size:
                return list(rows)
            case ["scalar", *where]:
                return self._array(*where)[()]
            case [str(tag), *items] if tag in _COLLECTIONS:
                return _COLLECTIONS[tag](self._each(items, depth))
            case ["dict" | "ordered" as tag, keys, values]:
                pairs = zip(self._each(keys, depth), self._each(values, depth), strict=True)
                return dict(pairs) if tag == "dict" else collections.OrderedDict(pairs)
            case ["objects", shape, items]:
                return leaves.objects(self._each(items, depth)).reshape(shape)
            case ["named", str(name), fields, items]:
                return _named_tuple(name, tuple(fields))(*self._each(items, depth))
            case ["tensor", str(name), *where]:
                return _tensor(name, self._array(*where))
            case ["enum", str(module), str(name), str(member)]:
                return _enum_member(module, name, member)
            case ["bytes", *where]:
                return self._array(*where).tobytes()
            case ["float" | "complex" | "uuid" | "unstored" as tag, str(text)]:
                return _FROM_TEXT[tag](text)
        raise ValueError(f"a value has the unknown form {str(data)[:60]}")

    def space(self, description: Any, depth: int) -> Any:
        return space_from_dict(self.decode(description, depth))

    def _each(self, items: Any, depth: int) -> list[Any]:
        return [self.decode(item, depth + 1) if type(item) in _NESTED else item for item in items]

    def _array(self, name: str, shape: list[int], offset: int) -> NDArray[Any]:
        dtype, count = np.dtype(name), math.prod(shape)
        if dtype.kind not in "biufcmMSU" or not dtype.itemsize or min([offset, *shape]) < 0:
            raise ValueError(f"an array has the dtype {name!r} and the shape {shape}")
        if dtype in _POOL_OF:
            return self._pools[_POOL_OF[dtype]][offset : offset + count].reshape(shape)
        raw = self._pools["uint8"][offset : offset + count * dtype.itemsize]
        return raw.view(dtype).reshape(shape)


_FROM_TEXT: dict[str, Callable[[str], Any]] = {
    "float": float,
    "complex": complex,
    "uuid": uuid.UUID,
    "unstored": Unstored,
}


@lru_cache(maxsize=256)
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    if (name, fields) == ("GraphInstance", spaces.GraphInstance._fields):
        return spaces.GraphInstance
    return type(name, (_Named,), {"_fields": fields, "__slots__": ()})


class _Named(tuple[Any, ...]):
    """A stand-in for a named tuple. `collections.namedtuple` would compile the field names."""

    __slots__ = ()
    _fields: tuple[str, ...] = ()

    def __new__(cls, *items: Any) -> _Named:
        return super().__new__(cls, items)

    def __getattr__(self, name: str) -> Any:
        if name not in self._fields:
            raise AttributeError(name)
        return self[self._fields.index(name)]

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild_named, (type(self).__name__, self._fields, tuple(self))


def _rebuild_named(name: str, fields: tuple[str, ...], items: tuple[Any, ...]) -> Any:
    return _named_tuple(name, fields)(*items)


@looks_around
def _enum_member(module: str, kind: str, member: str) -> Any:
    """The member if its enum is already defined, and else its name. Only dicts are looked into."""
    holder: Any = sys.modules.get(module)
    for name in kind.split("."):
        holder = vars(holder).get(name) if type(holder) in _NAMESPACES else None
    members = (
        vars(holder).get("_member_map_", {}) if issubclass(type(holder), enum.EnumType) else {}
    )
    return members.get(member, f"{kind}.{member}")


def _tensor(name: str, bits: NDArray[Any]) -> Any:
    """A CPU tensor. Without torch, a numpy array: the file must open all the same."""
    if importlib.util.find_spec("torch") is None:
        if name == "bfloat16":
            return (bits.astype(np.int32) << 16).view(np.float32)
        if name == bits.dtype.name:
            return bits
    torch = require("torch", "torch")
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"a tensor has the unknown dtype {name!r}")
    return torch.from_numpy(bits.copy()).view(dtype)
