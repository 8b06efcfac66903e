"""Which rows follow from each other, for sources that may have been sampled or rearranged."""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from epviz.engine import leaves
from epviz.engine.leaves import Array
from epviz.engine.values import leaves_of, zip_leaves
from epviz.rollouts.layouts import AgentGroup, Mask, anywhere

SHUFFLED = 1 / 3
"""Where fewer neighbours than this share fit together, those that do fit by chance."""
_WIDTH = attrgetter("itemsize")


def unequal(one: Array, other: Array) -> Array:
    """Where two arrays differ by more than storing one in a shorter float would explain.

    Tensors are compared on their device. NaN equals NaN.
    """
    if leaves.is_tensor(one) or leaves.is_tensor(other):
        devices = (leaf.device for leaf in (one, other) if leaves.is_tensor(leaf))
        device = min(devices, key=lambda device: device.type == "cpu")
        one, other = leaves.move(one, device), leaves.move(other, device)
        if floats := [leaf.dtype for leaf in (one, other) if leaf.is_floating_point()]:
            one, other = (leaf.to(min(floats, key=_WIDTH)) for leaf in (one, other))
    elif one.dtype.hasobject or other.dtype.hasobject:
        alike = np.fromiter(map(np.array_equal, one.flat, other.flat), bool, one.size)
        return ~alike.reshape(one.shape)
    elif floats := [leaf.dtype for leaf in (one, other) if leaf.dtype.kind == "f"]:
        one, other = (leaf.astype(min(floats, key=_WIDTH), copy=False) for leaf in (one, other))
    return (one != other) & ((one == one) | (other == other))


def jumps_of(group: AgentGroup) -> Mask:
    """For `[T - 1, envs, agents]`, whether the next row's observation is not the one led to.

    Values that cannot be read are equal.
    """
    steps, *others = group.terminated.shape

    def differs(pair: list[Any]) -> Mask | None:
        return anywhere(unequal(pair[0][1:steps], pair[1][:-1]))

    found = leaves_of(zip_leaves(differs, [group.observations, group.next_observations]))
    none = np.zeros((steps - 1, *others), bool)
    return np.asarray(np.any([none, *(marks for marks in found if marks is not None)], 0))


def breaks_in(groups: Sequence[AgentGroup], done: Mask, apart: Mask) -> Mask:
    """The rows that do not go on from the row before, although that ended no episode.

    Args:
        apart: For each row but the first, whether something else says so, such as a counter.
    """
    running = ~done[:-1]
    jumps = np.any([apart, *(jumps_of(group).any(2) for group in groups)], 0) & running
    if (running & ~jumps).sum() < SHUFFLED * running.sum():
        jumps = running
    return np.concatenate([np.zeros_like(done[:1]), jumps])
