"""An episode's values as plain arrays and short fingerprints, for the checks of a whole run."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from epviz.checks.across import MAX_NOTED
from epviz.checks.digest import host_leaves
from epviz.checks.findings import Evidence
from epviz.engine.view import AgentView, Values

Table = dict[tuple[Any, ...], NDArray[Any]]
"""For each leaf, by its keys, an array with a flat row for each step."""


def table_of(values: Values, steps: range, with_text: bool = True) -> Table:
    """Text becomes a number. It is empty if a leaf holds anything else that is no number."""
    table = {}
    try:
        leaves = host_leaves(values, steps)
    except ValueError:  # They have no values to read, as on torch's meta device.
        return {}
    for keys, leaf in leaves:
        if leaf.dtype.kind not in "biuf":
            items = leaf.ravel().tolist()
            if not (with_text and all(isinstance(item, str | bytes | None) for item in items)):
                return {}
            leaf = np.array([zlib.crc32(ascii(item).encode()) for item in items], np.int64)
        if leaf.size:
            table[keys] = leaf.reshape(len(steps), -1)
    return table


def fingerprint(table: Table, rows: int | slice = slice(None), before: int = 0) -> int:
    """Equal for equal values in any process, unlike `hash`. `before` is one to build on."""
    for leaf in table.values():
        before = zlib.crc32(leaf[rows].tobytes(), before)
    return before


def differing(table: Table, row: int) -> NDArray[np.bool_]:
    """Whether each row is another than that one."""
    first, *others = ((leaf != leaf[row]).any(1) for leaf in table.values())
    for other in others:
        first |= other
    return np.asarray(first)


def actors(episode: Evidence, most: int = MAX_NOTED) -> Iterable[list[AgentView]]:
    """The first few agents that complete a step, each in the chunks in which it does."""

    def each() -> Iterator[list[AgentView]]:
        for lives in episode.lives.values():
            if acting := [life for life in lives if life.steps and not life.pruned]:
                yield acting

    return islice(each(), most)


def scalars_of(values: Values, steps: range) -> NDArray[np.float64] | None:
    """None unless each of the steps has one number."""
    is_held = values.steps.start <= steps.start and steps.stop <= values.steps.stop
    leaf = table_of(values, steps, with_text=False).get(()) if is_held else None
    return None if leaf is None or leaf.shape[1] != 1 else leaf[:, 0].astype(float)


def rewards_of(life: AgentView, steps: range) -> NDArray[np.float64] | None:
    return scalars_of(Values(life.rewards(steps.start, steps.stop), steps.start), steps)
