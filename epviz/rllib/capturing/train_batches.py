"""Reading the rows out of a train batch, without changing what is learnt from it."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import tree
from numpy.typing import NDArray

from epviz.engine.leaves import is_array, to_host
from epviz.io.formats.capture.learner_rows import NUMBERS, fingerprints, row_type

_COLUMNS = {
    "reward": "rewards",
    "terminated": "terminateds",
    "truncated": "truncateds",
    "loss_mask": "loss_mask",
    "advantage": "advantages",
    "value_target": "value_targets",
}
_FINGERPRINTED = {"observation": "obs", "action": "actions"}

Columns = dict[str, NDArray[Any]]


def columns_of(batch: dict[str, Any], numbers: NDArray[np.int64], values: Any) -> Columns:
    """What one module's batch has for each of `numbers`, as flat copies on the host."""
    given = dict(dict.items(batch))  # A SampleBatch notes what is read.
    shape = numbers.shape
    if tuple(given["rewards"].shape[: len(shape)]) != shape:
        raise LookupError("a learner piece has added or dropped rows in only some columns")
    columns = {name: given.get(key) for name, key in _COLUMNS.items()} | {"value": values}
    found = {name: flat for name, c in columns.items() if (flat := scalars(c, shape)) is not None}
    if {"value", "value_target", "advantage"} <= found.keys():
        _unstandardise(found, numbers.ravel() > 0)

    def rows(leaf: Any) -> Any:
        if not is_array(leaf) or tuple(leaf.shape[: len(shape)]) != shape:
            return None
        return np.asarray(to_host(leaf)).reshape(numbers.size, -1)

    for name, key in _FINGERPRINTED.items():
        leaves = list(map(rows, tree.flatten(given.get(key))))
        if (sums := fingerprints(leaves, numbers.size)) is not None:
            found[name] = sums
    return found


def scalars(column: Any, shape: tuple[int, ...]) -> NDArray[Any] | None:
    is_there = is_array(column) and tuple(column.shape) in (shape, (*shape, 1))
    return np.asarray(to_host(column)).flatten() if is_there else None


def _unstandardise(columns: Columns, real: NDArray[np.bool_]) -> None:
    """Advantages that are not the standardised errors of the values are the user's, and stay."""
    errors = columns["value_target"] - columns["value"]
    with np.errstate(all="ignore"):
        own, given = (c[real] - c[real].mean(dtype=float) for c in (errors, columns["advantage"]))
        if not own @ given < 0.9999 * np.sqrt((own @ own) * (given @ given)):
            columns["advantage"] = errors


def by_number(columns: Columns, numbers: NDArray[np.int64], size: int) -> NDArray[np.void]:
    """The rows in the order of their numbers. One that the batch lacks has `times` 0."""
    table = np.zeros(size, row_type(("times", *columns)))
    at = numbers.ravel()
    table["times"][at] = 1
    for name, column in columns.items():
        if name in NUMBERS:
            table[name] = np.nan
        table[name][at] = column
    return table


def log_probabilities(module: Any, batch: Any) -> tuple[Any, bool]:
    """Those of the batch's actions, and whether the model drew noise or changed its buffers."""
    import torch

    given = tree.map_structure(lambda leaf: leaf, dict(dict.items(batch)))
    device = tree.flatten(given["actions"])[0].device
    with torch.no_grad(), _undone(module, device) as changes:
        inputs = module.forward_train(given).get("action_dist_inputs")
        logp = None
        if inputs is not None:
            logp = module.get_train_action_dist_cls().from_logits(inputs).logp(given["actions"])
    return logp, any(changes)


@contextlib.contextmanager
def _undone(module: Any, device: Any) -> Iterator[list[bool]]:
    """Puts back the random generators, and the attributes and buffers of each layer.

    Afterwards, the list that it gives says which generators and buffers had changed.
    """
    import torch

    generators: list[Any] = [
        (random.getstate, random.setstate),
        (np.random.get_state, np.random.set_state),
        (torch.get_rng_state, torch.set_rng_state),
    ]
    if device.type != "cpu":
        kind = getattr(torch, device.type)
        generators.append(
            (lambda: kind.get_rng_state(device), lambda state: kind.set_rng_state(state, device))
        )
    states = [get() for get, _ in generators]
    layers = [(layer, dict(vars(layer))) for layer in module.modules()]
    changes: list[bool] = []
    try:
        for layer, before in layers:
            copies = {k: v if v is None else v.clone() for k, v in before["_buffers"].items()}
            vars(layer)["_buffers"] = copies
        yield changes
        changes += (_differ(get(), old) for (get, _), old in zip(generators, states, strict=True))
        for layer, before in layers:
            changes += (_differ(layer._buffers.get(k), v) for k, v in before["_buffers"].items())
    finally:
        for layer, before in layers:
            vars(layer).clear()
            vars(layer).update(before)
        for (_, put), state in zip(generators, states, strict=True):
            put(state)


def _differ(one: Any, other: Any) -> bool:
    if is_array(one) and is_array(other):
        return one.shape != other.shape or bool((one != other).any())
    if isinstance(one, tuple) and any(map(is_array, one[:2])):
        return any(map(_differ, one, other))
    return bool(one != other)
