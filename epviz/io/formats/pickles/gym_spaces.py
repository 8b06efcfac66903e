"""Gymnasium spaces from the stand-ins of pickled ones.

A space is known by its attributes, not its name, so that subclasses and Gym's spaces work too.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces

from epviz.engine.rllib_layout.space_dicts import discrete, space_from_dict
from epviz.io.formats.pickles.unpickler import StandIn


class Spaces:
    """Builds the spaces of one file, each once."""

    def __init__(self) -> None:
        self._objects: dict[int, tuple[Any, Any]] = {}  # It keeps the stand-in, and so its id.
        self._described: dict[str, Any] = {}

    def of(self, value: Any) -> Any:
        """A space, or a dict of them by agent. None for a kind that Gymnasium does not have."""
        if isinstance(value, StandIn):
            if id(value) not in self._objects:
                self._objects[id(value)] = value, self._build(value.name, value.attributes)
            return self._objects[id(value)][1]
        if not isinstance(value, dict):
            return None
        if not isinstance(value.get("space"), str):
            return {_key(agent): self.of(space) for agent, space in value.items()}
        text = repr(value)
        if text not in self._described:
            self._described[text] = space_from_dict(value)
        return self._described[text]

    def _build(self, name: str, has: dict[Any, Any]) -> Any:
        match has:
            case {"low": np.ndarray() as low, "high": np.ndarray() as high}:
                return spaces.Box(low, high, low.shape, (has.get("dtype") or low.dtype).type)
            case {"nvec": nvec}:
                return spaces.MultiDiscrete(nvec, has["dtype"].type, start=has.get("start"))
            case {"n": n} if has.get("_shape", has.get("shape")):
                return spaces.MultiBinary(n)
            case {"n": n, "dtype": dtype}:
                return discrete(n, has.get("start", 0), dtype)
            case {"spaces": dict(parts)}:
                built = [(_key(key), self.of(part)) for key, part in parts.items()]
                return spaces.Dict(built) if _known(*(part for _, part in built)) else None
            case {"spaces": [*parts]}:
                kind = spaces.OneOf if name.endswith("OneOf") else spaces.Tuple
                children = [self.of(part) for part in parts]
                return kind(children) if _known(*children) else None
            case {"_char_list": characters, "max_length": most}:
                return spaces.Text(most, min_length=has["min_length"], charset="".join(characters))
            case {"feature_space": part} | {"child_space": part} if _known(self.of(part)):
                return spaces.Sequence(self.of(part), stack=bool(has.get("stack")))
            case {"node_space": nodes, "edge_space": edges} if _known(self.of(nodes)):
                return spaces.Graph(self.of(nodes), self.of(edges))
            case {"concentration": np.ndarray() as like, "dtype": dtype}:  # RLlib's Simplex.
                return spaces.Box(0.0, 1.0, like.shape, dtype.type)
        return None


def _known(*parts: Any) -> bool:
    return all(isinstance(part, spaces.Space) for part in parts)


def _key(key: Any) -> Any:
    return repr(key) if isinstance(key, StandIn) else key
