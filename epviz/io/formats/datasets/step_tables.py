"""Columns with a row for each step, of which any episode can be read by itself."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from epviz.engine.chunks import Chunk, note_violations
from epviz.engine.errors import violation
from epviz.io import limits
from epviz.io.formats.datasets import members
from epviz.io.formats.datasets.members import Nest, batched, mapped, named_leaves
from epviz.rollouts.continuity import unequal
from epviz.rollouts.places import PLACE
from epviz.rollouts.splitting import SAME_STEP, split


class EpisodeRows(NamedTuple):
    """The rows of one episode, and how it began and ended."""

    start: int
    stop: int
    terminated: bool
    truncated: bool
    start_seen: bool
    ending_known: bool
    shift: int = 0  # Its observations lie so many rows further down.


@dataclass
class StepTable:
    """`rewards` is an array, and the other columns are nests of members."""

    observations: Nest
    actions: Nest
    rewards: NDArray[Any]
    next_observations: Nest = None
    has_finals: bool = False  # Each episode has one more observation than it has steps.
    infos: Nest = None
    outputs: dict[str, Nest] = field(default_factory=dict)
    first_row: int = 0  # The steps of the file's earlier tables.

    def episode(self, run: EpisodeRows, prefix: str, allowance: limits.Allowance) -> Chunk:
        def read(nest: Nest, rows: slice = slice(run.start, run.stop)) -> Nest:
            return (
                None if nest is None else mapped(batched, members.read_rows(nest, rows, allowance))
            )

        def one_env(nest: Nest) -> Nest:
            return None if nest is None else mapped(lambda column: column[:, None], nest)

        seen = read(
            self.observations, slice(run.start + run.shift, run.stop + run.shift + self.has_finals)
        )
        following = read(self.next_observations)
        if self.has_finals:
            following, seen = _rows(seen, slice(1, None)), _rows(seen, slice(-1))
        is_last = np.arange(run.start, run.stop) == run.stop - 1
        ((chunk, _, _),) = split(
            *map(one_env, (seen, read(self.actions), self.rewards[run.start : run.stop])),
            *map(one_env, (is_last & run.terminated, is_last & run.truncated)),
            autoreset=SAME_STEP,
            next_observations=one_env(following),
            outputs=one_env(read(self.outputs)),
            starts=run.start_seen,
            breaks=False,  # Gaps are reported below, by the file's rows.
            id_prefix=prefix,
            endings_known=run.ending_known,
        )
        chunk.custom_data[PLACE]["first_row"] = self.first_row + run.start
        if self.infos is not None:
            _add_infos(chunk, members.read_rows(self.infos, slice(run.start, run.stop), allowance))
        if self.next_observations is not None:
            gaps = jumps(_rows(following, slice(-1)), _rows(seen, slice(1, None)))
            if len(rows := np.flatnonzero(gaps)):
                problem = _JUMP.format(run.start + rows[0], run.start + rows[0] + 1)
                data = {"rows": run.start + rows, "next_observations": _rows(following, rows)}
                note_violations(
                    chunk,
                    [violation("observation-mismatch", None, int(rows[0]) + 1, problem, data)],
                )
        return chunk


_JUMP = (
    "the next observation in row {:,} of the file is not the observation in row {:,}, and no flag "
    "ends the episode between them."
)


def _rows(nest: Nest, rows: Any) -> Nest:
    return mapped(lambda column: column[rows], nest)


def _add_infos(chunk: Any, stored: Nest) -> None:
    """Whole dicts are what `step` returned. Columns describe their row's observation, as D4RL's."""
    given, are_results = members.by_row(stored, len(chunk)), not isinstance(stored, dict)
    for env_t, info in enumerate(given, are_results):
        if info:
            chunk.infos[env_t] = {**info, **chunk.infos[env_t]}


def jumps(following: Nest, seen: Nest) -> NDArray[np.bool_]:
    """The rows in which two columns differ."""
    by_path, found = dict(named_leaves(seen)), np.zeros(1, bool)
    for path, left in named_leaves(following):
        found = found | unequal(left, by_path[path]).any(tuple(range(1, left.ndim)))
    return found
