"""Reading the rows out of a train batch."""

from __future__ import annotations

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
