"""A train batch under construction: what the stages read and write."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from epviz.engine import SingleAgentEpisode, leaves
from epviz.engine.chunks import Chunk
from epviz.engine.columns import Packed
from epviz.engine.errors import AgentID
from epviz.engine.values import device_in, leaves_of
from epviz.engine.view import AgentView
from epviz.views.inputs import MissingHistory
from epviz.views.view_sets import ViewSet, is_plain
from epviz.wording import named


class Cell(NamedTuple):
    """The observation that a row of a train batch starts from."""

    episode_index: int  # In the list that the batch was built from.
    episode_id: Any
    agent_id: AgentID
    agent_t: int
    env_t: int


@dataclass(slots=True, eq=False)
class Block:
    """The rows of one agent in one chunk.

    Attributes:
        episode: The chunk. A stage should read it and not change it.
        steps: The number of the agent's transitions.
        columns: Arrays with a row for each step, or after `time_axis` for each sequence. They may
            be read-only views: replace a column rather than writing into it.
    """

    episode: Chunk
    agent_id: AgentID
    module_id: Any
    steps: int
    _episode_index: int
    _agent: AgentView
    _start: int  # The agent step of the first row.
    _stop: int
    _views: ViewSet
    _max_seq_len: int | None
    columns: dict[str, Any] = field(default_factory=dict)
    _per_sequence: tuple[str, ...] = ()  # Columns that get no time axis.
    _sequenced: bool = False

    @property
    def agent_episode(self) -> SingleAgentEpisode:
        """The agent's part of the chunk, as a live view."""
        episode = self.episode
        if isinstance(episode, SingleAgentEpisode):
            return episode
        return episode.agent_episodes[self.agent_id]

    @property
    def _rows(self) -> int:
        return -(-self.steps // (self._max_seq_len or 1)) if self._sequenced else self.steps

    def _wants(self, key: str) -> bool:
        """Whether a column is still to be written, and no view of that name decides about it."""
        views = self._views
        return key not in self.columns and (key not in views or is_plain(key, views[key]))

    def _cell(self, step: int) -> Cell:
        agent_t = self._start + step
        ids = self._episode_index, self.episode.id_, self.agent_id
        return Cell(*ids, agent_t, self._agent.env_t(agent_t))

    def _expect_rows(self, key: str, *allowed: int) -> None:
        found = {len(leaf) if np.ndim(leaf) else -1 for leaf in leaves_of(self.columns[key])}
        if len(found) != 1 or not found <= set(allowed):
            got = "a single value" if found == {-1} else f"{sorted(found)}"
            raise ValueError(
                f"The column {key!r} of {named(self.agent_id)} in episode {self.episode.id_!r}: "
                f"expected {allowed[0]} rows, got {got}."
            )

    def _adopt(self, key: str) -> None:
        """Checks a column from a custom stage, and stacks it if it is a list of rows."""
        column = self.columns[key]
        if isinstance(column, list):
            stacked = Packed.from_rows(column, device_in(column))
            self.columns[key] = stacked.read(0, len(stacked))
        self._expect_rows(key, self._rows, -(-self.steps // (self._max_seq_len or 1)))

    def __repr__(self) -> str:
        return f"Block(agent {self.agent_id!r}, {self.steps} steps, columns {list(self.columns)})"


class Draft:
    """What a stage gets, and changes in place.

    Attributes:
        blocks: A `Block` for each agent of each chunk, in the order of the batch's rows. These
            hold the data up to the stage `batching`.
        modules: `{module: {column: array}}`, which holds the data from that stage on.
        missing: Where views got zeros in place of history.
    """

    def __init__(self, blocks: list[Block], device: leaves.Device) -> None:
        self.blocks = blocks
        self.modules: dict[Any, dict[str, Any]] = {}
        self.missing: list[MissingHistory] = []
        self._device = device
        self._groups: dict[Any, list[Block]] = {}
        self._batched = False


class TrainBatch(dict[Any, dict[str, Any]]):
    """`{module: {column: array}}`, whose rows can be traced back to the episodes.

    Attributes:
        missing: Where views got zeros in place of history, and the lookback that each needs.
    """

    missing: list[MissingHistory]
    _groups: dict[Any, list[Block]]

    @staticmethod
    def _of(draft: Draft) -> TrainBatch:
        """The constructor stays that of a dict, since dm-tree and the like call it."""
        batch = TrainBatch(draft.modules)
        batch.missing, batch._groups = draft.missing, draft._groups
        for block in draft.blocks:
            block.columns = {}  # Only the joined arrays stay alive.
        return batch

    def cell(self, module_id: Any, row: int, t: int = 0) -> Cell | None:
        """Where a row, or step `t` of a row with a time axis, came from. None for padding."""
        if module_id not in self._groups:
            raise KeyError(f"No agent has the module {module_id!r}, only {list(self._groups)}.")
        blocks = self._groups[module_id]
        total = sum(block._rows for block in blocks)
        length = (blocks[0]._max_seq_len or 1) if blocks[0]._sequenced else 1
        if not (-total <= row < total and 0 <= t < length):
            raise IndexError(
                f"The module {module_id!r} has {total} rows of {length} steps, so there is no "
                f"step {t} of row {row}."
            )
        row %= total
        for block in blocks:
            if row < block._rows:
                break
            row -= block._rows
        step = row * length + t
        return block._cell(step) if step < block.steps else None

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)
