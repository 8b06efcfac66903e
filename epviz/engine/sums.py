"""Sums of reward events on the host."""

from __future__ import annotations

from array import array
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from epviz.engine import leaves
from epviz.engine.columns import Column, Rows, add_up
from epviz.engine.values import NUMBERS, map_leaves

BLOCK = 4096
"""Events are summed in blocks, so that a sum has the same bits however often it was asked for."""


def total(rewards: Column, events: range) -> Any:
    """The sum of some reward events: a float, or an array for vector rewards."""
    if len(events) <= BLOCK:
        return _block_total(rewards, events.start, events.stop)
    blocks = (_block_total(rewards, at, min(at + BLOCK, events.stop)) for at in events[::BLOCK])
    summed = 0.0
    for block in blocks:  # Python's `sum` rounds in another way from 3.12 on.
        summed = summed + block
    return summed


def net(summed: float, terms: Callable[[], ArrayLike]) -> float:
    """A sum, or 0 if it is only what rounding left of terms that cancel, as in 0.1 + 0.2 - 0.3."""
    is_residue = 0 < abs(summed) < 1e-9 and abs(summed) < 1e-14 * np.abs(terms()).sum()
    return 0.0 if is_residue else summed


def _block_total(rewards: Column, start: int, stop: int) -> Any:
    if start >= stop:
        return 0.0
    part = rewards.read(start, stop)
    if type(part) is np.ndarray and part.ndim == 1 and part.dtype.kind == "f":
        return float(np.add.reduce(part, 0, np.float64))
    if type(part) is list and NUMBERS.issuperset(map(type, part)):
        return float(np.add.reduce(part, 0, np.float64))
    part = map_leaves(leaves.to_host, part)
    try:
        summed = np.sum(part, axis=0, dtype=np.float64)
    except ValueError:  # Rewards of several shapes, such as 1.0 and array([1.0]).
        summed = np.asarray(add_up(part), np.float64)
    return float(summed.item()) if summed.size == 1 else summed


class RunningTotal:
    """`total` from one event on, for a column that only grows. Each event is read once."""

    __slots__ = ("_state",)

    def __init__(self, start: int) -> None:
        # The event it has reached, the total there, that of the full blocks, and the open block.
        # They are replaced as one, so an interrupt or another thread finds them fitting.
        self._state = start, 0.0, 0.0, array("d")

    def up_to(self, rewards: Column, stop: int) -> float | None:
        """None if some reward is a vector, or `stop` has been passed."""
        reached, summed, closed, block = self._state
        if stop <= reached:
            return summed if stop == reached else None
        new: Any = rewards[reached:stop] if type(rewards) is Rows else None
        if new is None or not NUMBERS.issuperset(map(type, new)):
            new = _scalars(rewards, reached, stop)
        if new is None:
            return None
        block = block + array("d", new)
        if len(block) >= BLOCK:
            full = len(block) // BLOCK * BLOCK
            for part in np.frombuffer(block)[:full].reshape(-1, BLOCK):
                closed += float(np.add.reduce(part))
            block = block[full:]
        summed = closed + float(np.add.reduce(np.frombuffer(block)))
        self._state = stop, summed, closed, block
        return summed


def _scalars(rewards: Column, start: int, stop: int) -> bytes | None:
    """Events as float64, if each is one number."""
    try:
        values = np.asarray(map_leaves(leaves.to_host, rewards.read(start, stop)))
    except ValueError:
        return None
    scalar = values.size == stop - start and values.dtype.kind in "biuf"
    return values.astype(np.float64).tobytes() if scalar else None


def amounts(rewards: Column, events: range) -> NDArray[np.float64]:
    """Reward events as floats. A vector counts as its sum."""
    if not events:
        return np.zeros(0)
    values = rewards.read(events.start, events.stop)
    if type(values) is np.ndarray and values.ndim == 1 and values.dtype.kind in "biuf":
        return values.astype(np.float64)
    values = leaves.to_host(values)
    if isinstance(values, list) or values.dtype == object:
        try:
            values = np.array(values, dtype=np.float64)
        except (TypeError, ValueError, RuntimeError):  # Tensors, or a mix of shapes.
            values = np.array([np.sum(leaves.to_host(value)) for value in values], np.float64)
    if values.ndim == 1 and values.dtype.kind != "c":
        return values.astype(np.float64)
    return values.reshape(len(events), -1).sum(axis=1, dtype=np.float64)
