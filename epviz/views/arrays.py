"""Batches for a model, in numpy or torch: read from columns, padded and joined."""

from __future__ import annotations

from functools import lru_cache
from math import prod
from typing import Any

import numpy as np
from numpy import ndarray

from epviz.engine import leaves
from epviz.engine.columns import Packed
from epviz.engine.values import device_in, map_leaves, zip_leaves
from epviz.engine.view import AgentView, Values

_FLOAT32 = np.dtype(np.float32)


def narrow(leaf: Any) -> Any:
    """float64 becomes float32 on its way to a model, as in RLlib."""
    if type(leaf) is ndarray:
        return leaf.astype(_FLOAT32) if leaf.dtype.char == "d" else leaf
    return leaf.float() if leaf.is_floating_point() and leaf.element_size() == 8 else leaf


def batch_of(values: Values, start: int, stop: int, device: Any) -> Any:
    """Some agent steps as arrays for a model: a view, if they are packed and need no narrowing."""
    batch = values.batch(start, stop, device)
    if type(batch) is ndarray and batch.dtype.char != "d":
        return batch
    return map_leaves(narrow, batch)


def stacked(rows: list[Any], device: Any) -> Any:
    """A list of values as arrays for a model."""
    return map_leaves(narrow, Packed.from_rows(rows, device).read(0, len(rows)))


def rewards_of(agent: AgentView, start: int, stop: int) -> Any:
    """Transition rewards, as float32 whatever they were paid in."""
    column, device = agent.rewards(start, stop), agent.device
    rewards: Any = (column if column.packed else column.pack(device)).read(0, stop - start)
    if type(rewards) is ndarray and rewards.dtype.hasobject:  # Such as 1.0 beside array([1.0]).
        if len(sizes := {prod(np.shape(reward)) for reward in rewards}) > 1:
            raise ValueError(
                f"Expected rewards of one size from env step {agent.env_t(start)} on, got the "
                f"sizes {sorted(sizes)}. `epviz.check` names the agent and the step."
            )
        flat = (
            reward.reshape(-1) if leaves.is_array(reward) else np.ravel(reward)
            for reward in rewards
        )
        rewards = leaves.stack(list(flat), device).squeeze(-1 if sizes == {1} else ())
    if device is not None:
        return rewards.float()
    return rewards if rewards.dtype is _FLOAT32 else rewards.astype(_FLOAT32)


def zeros(like: Any, size: int, infos: bool = False) -> Any:
    """`size` rows of zeros in the structure of a batch. Objects are None, or empty `infos`."""

    def blank(leaf: Any) -> Any:
        shape = (size, *leaf.shape[1:])
        if leaves.is_object(leaf):
            blanks: list[Any] = [{} if infos else None for _ in range(prod(shape))]
            return leaves.objects(blanks).reshape(shape)
        return np.zeros(shape, leaf.dtype) if type(leaf) is ndarray else leaf.new_zeros(shape)

    return map_leaves(blank, like)


def repeat(row: Any, size: int) -> Any:
    return map_leaves(lambda leaf: leaves.take(leaf, np.zeros(size, np.intp)), row)


def holding(leaf: Any, fill: Any) -> Any:
    """A leaf in a type that holds `fill` too, so that a view has one type, padded or not."""
    if (whole := _whole_number_type(leaf.dtype)) is None:
        return leaf
    wide = leaves.full(np.empty((0, *np.shape(fill)), whole), (0,), fill).dtype
    if wide == whole:
        return leaf
    like = np.empty(0, np.float32 if wide.kind == "f" else wide)
    return cast(leaf, leaves.move(like, leaves.device_of(leaf)))


@lru_cache(maxsize=64)  # numpy takes longer to name a type than to copy a column.
def _whole_number_type(dtype: Any) -> np.dtype[Any] | None:
    """numpy's type for a numpy or torch type of ints or bools. None for any other."""
    name = str(dtype).removeprefix("torch.")
    return np.dtype(name) if name.startswith(("int", "uint", "bool")) else None


def cast(leaf: Any, like: Any) -> Any:
    return leaf.to(like.dtype) if leaves.is_tensor(leaf) else leaf.astype(like.dtype, copy=False)


def concatenate(parts: list[Any]) -> Any:
    """One leaf of several batches. If it is ragged in some, it becomes objects in all."""
    return leaves.concatenate(_alike(parts))


def _alike(parts: list[Any]) -> list[Any]:
    dtype = parts[0].dtype
    for part in parts:
        if part.dtype is not dtype:
            break
    else:
        return parts
    if axes := next((part.ndim for part in parts if leaves.is_object(part)), 0):
        return [_as_objects(part, axes) for part in parts]
    device = device_in(parts)  # Some may be on the host, as flags are, while others are tensors.
    parts = [leaves.move(part, device) for part in parts]
    if device is None and {part.dtype.char for part in parts} & {"f", "d"} == {"f"}:
        return [part.astype(np.float32, copy=False) for part in parts]  # Not numpy's float64.
    return parts


def _as_objects(leaf: Any, axes: int) -> Any:
    rows = leaf.reshape(prod(leaf.shape[:axes]), *leaf.shape[axes:])
    return leaves.objects(list(leaves.clone(rows))).reshape(leaf.shape[:axes])


def join(parts: list[Any]) -> Any:
    """Batches one after the other. Where their rows differ in shape, those become objects."""
    try:
        return zip_leaves(concatenate, parts)
    except (ValueError, RuntimeError):
        return restack(parts)


def restack(parts: list[Any]) -> Any:
    """A copy of the rows of several batches, stacked anew."""
    rows = [row for part in parts for row in Packed.from_batch(part, device_in(part)).rows()]
    return Packed.from_rows(rows, device_in(rows)).take(np.arange(len(rows)))


def side_by_side(parts: list[Any]) -> Any:
    """Batches of one length along a new second axis."""
    try:
        return zip_leaves(lambda each: leaves.side_by_side(_alike(each)), parts)
    except (ValueError, RuntimeError):
        count = len(parts)
        return map_leaves(
            lambda leaf: leaf.reshape(count, -1, *leaf.shape[1:]).swapaxes(0, 1), restack(parts)
        )
