"""What Gymnasium spaces say about nested values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from epviz.engine import leaves
from epviz.engine.values import rebuild


def space_for(spaces_by_agent: Any, agent_id: Any) -> Any:
    """An agent's space from a dict of spaces, or the one space that all agents share."""
    return spaces_by_agent.get(agent_id) if hasattr(spaces_by_agent, "get") else spaces_by_agent


def map_space(function: Callable[[Any], Any], space: Any) -> Any:
    """Nested values with `function` of each leaf space, in the structure of `space`."""
    if isinstance(space, spaces.Dict | dict):
        return {key: map_space(function, part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple | tuple):
        return tuple(map_space(function, part) for part in space)
    return function(space)


def map_with_space(function: Callable[[Any, Any], Any], value: Any, space: Any) -> Any:
    """Calls `function(leaf, its space)`, with None where the value has left its space."""
    if isinstance(value, dict):
        known = space if isinstance(space, spaces.Dict | dict) else {}
        parts = [known.get(key) for key in value]
        children = list(value.values())
    elif isinstance(value, (tuple, list)) and getattr(space, "shape", None) is None:
        matches = isinstance(space, spaces.Tuple | tuple) and len(space) == len(value)
        parts = list(space) if matches else [None] * len(value)
        children = list(value)
    else:
        return function(value, space)
    pairs = zip(children, parts, strict=True)
    return rebuild(value, [map_with_space(function, child, part) for child, part in pairs])


def shape_and_dtype(space: Any, one_hot: bool) -> tuple[tuple[int, ...], Any] | None:
    """The shape and dtype of a leaf space's values, if they have a fixed one."""
    if one_hot and isinstance(space, spaces.Discrete):
        return (int(space.n),), np.float32
    if one_hot and isinstance(space, spaces.MultiDiscrete):
        return (int(space.nvec.sum()),), np.float32
    if getattr(space, "shape", None) is None or space.dtype is None:
        return None
    return space.shape, space.dtype


def empty_batch(space: Any, device: leaves.Device) -> Any:
    """No rows, in the shapes that the space promises: an empty column knows none itself."""

    def empty(part: Any) -> Any:
        shape, dtype = shape_and_dtype(part, False) or ((), float if part is None else object)
        return leaves.move(np.zeros((0, *shape), dtype), device)

    return map_space(empty, space)
