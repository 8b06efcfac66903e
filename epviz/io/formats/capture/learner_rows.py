"""The record of what a Learner made of one chunk, on RLlib's own clocks. It needs no Ray."""

from __future__ import annotations

import zlib
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import tree
from numpy.typing import NDArray

from epviz.engine.errors import AgentID
from epviz.io.catalog import Entry
from epviz.io.formats.capture.records import fail
from epviz.io.formats.epv import packed
from epviz.io.formats.epv.column_codec import ColumnWriter
from epviz.io.formats.epv.packed import Spot

NUMBERS = "reward", "value", "advantage", "value_target", "logp"
FLAGS = "terminated", "truncated", "loss_mask"
_TYPES = {
    **dict.fromkeys(("times", "agent_t", "observation", "action"), "<u4"),
    **dict.fromkeys(NUMBERS, "<f4"),
    **dict.fromkeys(FLAGS, "?"),
}
_BLOCK_VALUES = 1 << 20


class AgentRows(NamedTuple):
    """One agent's rows.

    Attributes:
        rows: With `agent_t`, those steps. Otherwise its last steps up to the end of the chunk.
        facts: The fields of `Trained` that hold for all rows, as plain JSON.
    """

    agent_id: AgentID
    module_id: Any
    rows: NDArray[np.void]
    facts: dict[str, Any]


class Fed(NamedTuple):
    """One chunk in one train batch, or the replayed steps of one episode in several."""

    name: tuple[str, int, int]  # Only the copies of a record share it.
    start: int
    stop: int  # Both are 0 for replayed steps.
    agents: list[AgentRows]


@lru_cache(maxsize=64)
def row_type(names: tuple[str, ...]) -> np.dtype[np.void]:
    return np.dtype([(name, _TYPES[name]) for name in names])


def fingerprints(batch: Any, count: int) -> NDArray[np.uint32] | None:
    """The CRC-32 of each row's leaves as float32. None unless all are `count` rows of numbers."""
    leaves = [batch] if type(batch) is np.ndarray else tree.flatten(batch)
    sums = [0] * count
    for leaf in leaves:
        if not isinstance(leaf, np.ndarray) or leaf.dtype.kind not in "biuf":
            return None
        if leaf.shape[:1] != (count,):
            return None
        if leaf.size:
            rows = leaf.reshape(count, -1)
            step = max(_BLOCK_VALUES // rows.shape[1], 1)
            for at in range(0, count, step):
                block = np.ascontiguousarray(rows[at : at + step], "<f4")
                each = block.view(f"V{block.strides[0]}").ravel().tolist()
                sums[at : at + step] = map(zlib.crc32, each, sums[at : at + step])
    return np.array(sums, np.uint32) if leaves else None


def write_rows(agents: list[AgentRows], columns: ColumnWriter) -> list[Any]:
    """With its first argument, a `Fill`."""
    encode, raw = columns.encode, columns.raw
    return [
        [encode(agent), encode(module), rows.dtype.names, len(rows), raw(rows.tobytes()), facts]
        for agent, module, rows, facts in agents
    ]


def rows_entry(episode_id: str, start: int, stop: int, tag: str, spot: Spot) -> Entry:
    """It goes along with a true episode of its id, and is no episode without one."""
    return Entry(
        episode_id,
        start,
        stop,
        None,
        partial(_read, tag, start, stop, spot),
        handed_on=True,
        source=packed.name_of(spot),
        files=(packed.path_of(spot),),
        is_stray=True,
        is_fed=True,
    )


def _read(tag: str, start: int, stop: int, spot: Spot) -> Fed:
    try:
        line, columns = packed.read(spot)
        agents = []
        for agent, module, names, count, offset, facts in line:
            kind = row_type(tuple(names))
            if "times" not in names or ("agent_t" in names) != (start == stop):
                raise ValueError(f"a Learner's rows have the columns {names}")
            rows = np.frombuffer(columns.raw(offset, count * kind.itemsize), kind)
            ids = columns.decode(agent), columns.decode(module)
            agents.append(AgentRows(*ids, rows, _facts(facts)))
        return Fed((tag, spot[1][0], spot[2]), start, stop, agents)
    except Exception as error:
        fail(spot, error)


_FACTS = {
    **dict.fromkeys(("iteration", "weights_version"), int),
    **dict.fromkeys(("gamma", "lambda_", "next_value"), float),
    "is_noisy": bool,
}


def _facts(stored: dict[str, Any]) -> dict[str, Any]:
    """Those of a later release are passed over."""
    return {name: _FACTS[name](value) for name, value in stored.items() if name in _FACTS}
