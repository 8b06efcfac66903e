"""Gymnasium spaces as plain data, in the layout of RLlib's states."""

from __future__ import annotations

import base64
import io
import math
import tokenize
import zlib
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from epviz.engine.errors import UnsupportedError

MAX_BOUND_BYTES = 1 << 28
"""The unpacked size allowed for one array of a space's bounds: 64 million float32 values."""


def space_to_dict(space: Any) -> dict[str, Any] | None:
    """JSON-ready data for a space. RLlib reads all kinds but Sequence, Graph and OneOf."""
    match space:
        case None:
            return None
        case spaces.Box():
            bounds = {"low": _encode(space.low), "high": _encode(space.high)}
            return {"space": "box", **bounds, "shape": space.shape, "dtype": _dtype(space)}
        case spaces.Discrete():
            data: dict[str, Any] = {
                "space": "discrete",
                "n": int(space.n),
                "start": int(space.start),
            }
            return data if space.dtype == np.int64 else {**data, "dtype": _dtype(space)}
        case spaces.MultiBinary():
            return {"space": "multi-binary", "n": np.asarray(space.n).tolist()}
        case spaces.MultiDiscrete():
            data = {"space": "multi-discrete", "nvec": _encode(space.nvec), "dtype": _dtype(space)}
            return {**data, "start": space.start.tolist()} if space.start.any() else data
        case spaces.Tuple() | spaces.OneOf():
            kind = "tuple" if isinstance(space, spaces.Tuple) else "one-of"
            return {"space": kind, "spaces": [space_to_dict(part) for part in space.spaces]}
        case spaces.Dict():
            return {"space": "dict", "spaces": {k: space_to_dict(v) for k, v in space.items()}}
        case spaces.Text():
            lengths = {"min_length": space.min_length, "max_length": space.max_length}
            return {"space": "text", **lengths, "charset": "".join(space.character_list)}
        case spaces.Sequence():
            feature = space_to_dict(space.feature_space)
            return {"space": "sequence", "feature_space": feature, "stack": space.stack}
        case spaces.Graph():
            nodes, edges = space_to_dict(space.node_space), space_to_dict(space.edge_space)
            return {"space": "graph", "node_space": nodes, "edge_space": edges}
    raise ValueError(f"Expected one of Gymnasium's spaces, got {type(space).__name__}.")


def portable_space(space: Any) -> Any:
    """A space as plain data; a custom space, which has no such form, as it is."""
    try:
        return space_to_dict(space)
    except ValueError:
        return space


def space_from_dict(data: Any) -> Any:
    """Reverses `space_to_dict`, ours or RLlib's. A space or None passes through."""
    if data is None or isinstance(data, spaces.Space):
        return data
    match data.get("space"):
        case "box":
            low, high = _decode(data["low"]), _decode(data["high"])
            return spaces.Box(low, high, tuple(data["shape"]), np.dtype(data["dtype"]).type)
        case "discrete":
            return discrete(data["n"], data.get("start", 0), data.get("dtype", np.int64))
        case "multi-binary":
            return spaces.MultiBinary(data["n"])
        case "multi-discrete":
            dtype = np.dtype(data["dtype"]).type
            return spaces.MultiDiscrete(_decode(data["nvec"]), dtype, start=data.get("start"))
        case "tuple":
            return spaces.Tuple([space_from_dict(part) for part in data["spaces"]])
        case "one-of":
            return spaces.OneOf([space_from_dict(part) for part in data["spaces"]])
        case "dict":
            return spaces.Dict([(k, space_from_dict(v)) for k, v in data["spaces"].items()])
        case "text":
            given = data["charset"]  # Its order numbers the characters. RLlib stores a bare set.
            charset = "".join(sorted(given) if isinstance(given, set | frozenset) else given)
            return spaces.Text(data["max_length"], min_length=data["min_length"], charset=charset)
        case "sequence":
            return spaces.Sequence(space_from_dict(data["feature_space"]), stack=data["stack"])
        case "graph":
            nodes, edges = space_from_dict(data["node_space"]), space_from_dict(data["edge_space"])
            return spaces.Graph(nodes, edges)
        case "simplex":  # RLlib's own spaces become the nearest that Gymnasium has.
            if math.prod(map(int, data["shape"])) * 8 > MAX_BOUND_BYTES:
                raise _too_large()
            return spaces.Box(0.0, 1.0, tuple(data["shape"]), np.dtype(data["dtype"]).type)
        case "repeated":
            return spaces.Sequence(space_from_dict(data["child_space"]))
        case "flex_dict":
            return spaces.Dict([(k, space_from_dict(v)) for k, v in data.items() if k != "space"])
    raise ValueError(f"Expected the description of a space, got the kind {data.get('space')!r}.")


def discrete(n: Any, start: Any, dtype: Any) -> Any:
    """Older versions of Gymnasium take no dtype, but newer ones' files must open all the same."""
    space: Any = spaces.Discrete(n, start=start)
    if (dtype := np.dtype(dtype)).kind not in "iu":
        raise ValueError(f"Expected whole numbers in a Discrete space, got {dtype}.")
    space.dtype, space.n, space.start = dtype, dtype.type(n), dtype.type(start)
    return space


def _too_large() -> UnsupportedError:
    return UnsupportedError(f"a space's bounds exceed the limit of {MAX_BOUND_BYTES:,} bytes")


def _dtype(space: Any) -> str:
    return np.dtype(space.dtype).str


def _encode(array: NDArray[Any]) -> str:
    file = io.BytesIO()
    np.save(file, array, allow_pickle=False)
    return base64.b64encode(zlib.compress(file.getvalue())).decode("ascii")


def _decode(text: str) -> NDArray[Any]:
    unpacker = zlib.decompressobj()
    try:
        raw = unpacker.decompress(base64.b64decode(text), MAX_BOUND_BYTES)
        if not unpacker.eof:
            full = len(raw) == MAX_BOUND_BYTES
            raise _too_large() if full else ValueError("A space's bounds are cut short.")
        file = io.BytesIO(raw)
        np.lib.format.read_magic(file)
        shape, by_column, dtype = np.lib.format.read_array_header_1_0(file)
    except (zlib.error, SyntaxError, tokenize.TokenError) as error:
        raise ValueError(f"A space's bounds are damaged ({error}).") from error
    if math.prod(shape) * max(dtype.itemsize, 1) > len(raw):
        raise ValueError(f"A space's bounds of shape {shape} lack their data.")
    flat = np.frombuffer(raw, dtype, math.prod(shape), file.tell())  # It refuses objects.
    return flat.reshape(shape, order="F" if by_column else "C").copy()
