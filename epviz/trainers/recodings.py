"""The harmless ways in which a trainer stores what an env gave or got, and how to undo each."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from epviz.engine.values import descend, leaves_with_paths, path_text
from epviz.engine.view import Values

Leaves = dict[str, NDArray[Any]]
"""Numeric arrays with a row for each step, by their path."""
Shape = tuple[int, ...]
Undo = Callable[[NDArray[Any]], NDArray[Any]]
"""Turns rows as a buffer has them into rows as the env had them."""


def numeric_leaves(values: Values, start: int, stop: int) -> Leaves:
    found = leaves_with_paths(values.on_host(start, stop))
    arrays = ((path_text(*keys), np.asarray(leaf)) for keys, leaf in found)
    return {path: leaf for path, leaf in arrays if leaf.dtype.kind in "biuf" and leaf.size}


def counterpart(path: str, true: Any, stored: Any) -> str | None:
    """The stored path of a true leaf. Trainers put keys of their own around the env's."""
    if path in stored:
        return path
    if len(true) == len(stored) == 1:
        return str(next(iter(stored)))
    tail = f"/{path or 'observation'}"
    found = [other for other in stored if f"/{other}".endswith(tail)]
    return found[0] if len(found) == 1 else None


def reshapings(stored: Shape, true: Shape) -> Iterator[Undo]:
    """Each that fits the shapes: as it is, one-hot, channels first, the newest of some frames."""
    size = int(np.prod(true))
    if stored == true or (np.prod(stored) == size and min(len(stored), len(true)) < 2):
        yield partial(_reshaped, true)
    if stored and stored[-1] > 1 and np.prod(stored[:-1]) == size:
        yield partial(_hot, true)
    orders = [tuple(range(len(stored)))]
    if len(stored) >= 3:
        orders.append((*range(len(stored) - 3), *np.roll(range(len(stored))[-3:], -1).tolist()))
    for order in orders:
        shape = tuple(stored[axis] for axis in order)
        frame = (1, *true) if len(shape) == len(true) + 1 else true
        if len(shape) == len(frame) and (order, stored) != (orders[0], true):
            wider = [(a, b) for a, b in zip(shape, frame, strict=True) if a != b]
            if len(wider) <= 1 and all(a % b == 0 for a, b in wider):
                yield partial(_newest, order, frame, true)


def action_undoings(stored: Shape, true: Shape, space: Any, path: str) -> Iterator[Undo]:
    """A Box action may also be stored before it was clipped, or on a scale from -1 to 1."""
    space = _space_at(space, path)
    bounds: list[Undo] = [np.asarray]
    if isinstance(space, spaces.Box) and space.shape == true:
        bounds.append(partial(np.clip, a_min=space.low, a_max=space.high))
        if space.is_bounded():
            bounds.append(partial(_unscaled, space))
    for reshape, bound in product(reshapings(stored, true), bounds):
        yield partial(_both, reshape, bound)


def _space_at(space: Any, path: str) -> Any:
    while path and isinstance(space, spaces.Dict | spaces.Tuple):
        key, _, path = path.partition("/")
        space = descend(space.spaces, [key])[0]
    return space


def _reshaped(shape: Shape, rows: NDArray[Any]) -> NDArray[Any]:
    return rows.reshape(len(rows), *shape)


def _newest(order: Shape, frame: Shape, true: Shape, rows: NDArray[Any]) -> NDArray[Any]:
    turned = rows.transpose(0, *(axis + 1 for axis in order))
    return _reshaped(true, turned[:, *(slice(-size, None) for size in frame)])


def _hot(true: Shape, rows: NDArray[Any]) -> NDArray[Any]:
    is_hot = (np.count_nonzero(rows, axis=-1) == 1) & (rows.max(-1) == 1)
    return _reshaped(true, np.where(is_hot, rows.argmax(-1), -1))


def _unscaled(space: spaces.Box, rows: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(space.low + (rows.clip(-1, 1) + 1) / 2 * (space.high - space.low))


def _both(first: Undo, second: Undo, rows: NDArray[Any]) -> NDArray[Any]:
    return second(first(rows))
